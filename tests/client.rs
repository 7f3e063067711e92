//! Building a client, and what it says about itself.

use std::ops::Range;
use std::time::Duration;

use ebbtide::ErrorKind::{InvalidArgument, InvalidSetting, Unavailable, Unsupported};
use ebbtide::{Array, Client, MemoryKind, Result, Source, Threshold};
use ebbtide_backend_cpu::{CpuDriver, CpuOptions};
use ebbtide_engine::{Engine, Options};
use ebbtide_testkit::{Gate, assert_fails, eventually};

#[test]
fn devices_and_memories_describe_themselves() -> Result<()> {
    let client =
        Client::builder().platform("cpu").device_count(300).memory_limit(1 << 20).build()?;
    let devices = client.devices();
    let last = client.device(299)?;
    assert_eq!((client.platform(), devices.len(), &devices[299]), ("cpu", 300, &last));
    let names: Vec<_> = last.addressable_memories().iter().map(ToString::to_string).collect();
    assert_eq!(names, ["cpu:299:device", "cpu:299:pinned_host", "cpu:299:unpinned_host"]);

    let x = client.put([1.5f32; 100], [10, 10])?.copy_to(&last.memory(MemoryKind::Device)?)?;
    assert_eq!(format!("{x:?}"), "Array(float32[10, 10] in cpu:299:device)");
    let stats = last.memory_stats()?;
    assert_eq!((stats.num_allocs, stats.bytes_in_use, stats.largest_alloc_size), (1, 448, 448));
    assert_eq!(
        (stats.bytes_limit, stats.largest_free_block_bytes),
        (1 << 20, stats.bytes_reserved - 448)
    );
    Ok(())
}

#[test]
fn a_bad_setting_is_named() {
    let builder = || Client::builder().platform("cpu");
    let cases = [
        (builder().memory_limit(0), "memory_limit is 0; it must be at least 1 byte"),
        (builder().device_count(0), "device_count"),
        (builder().device_count(usize::MAX), "from 1 to 4096"),
        (builder().threads(0), "threads"),
        (builder().run_ahead_commands(0), "run_ahead_commands"),
        (builder().run_ahead_bytes(0), "run_ahead_bytes"),
        (builder().gc_fraction(f64::NAN), "fraction NaN"),
        (
            builder().threads(1).driver(CpuDriver::new(CpuOptions::default()).unwrap()),
            "cpu platform only",
        ),
    ];
    cases.into_iter().for_each(|(it, text)| assert_fails(it.build(), InvalidSetting, text));
    assert_fails(Client::builder().platform("abacus").build(), Unavailable, "\"cpu\"");
}

#[test]
fn extreme_settings_work() -> Result<()> {
    let builder =
        Client::builder().platform("cpu").memory_limit(u64::MAX).gc_idle_after(Duration::MAX);
    let builder = builder.run_ahead_commands(u64::MAX).run_ahead_bytes(u64::MAX);
    let client = builder.gc_threshold(Threshold::Bytes(u64::MAX)).build()?;
    assert_eq!(client.zeros::<u8>([3])?.to_vec::<u8>()?, [0; 3]);
    client.synchronize_timeout(Duration::MAX)?;
    client.close(Duration::MAX)
}

#[test]
fn the_facade_wraps_any_implementation_of_the_client_level() -> Result<()> {
    let runtime = || Engine::new(CpuDriver::new(CpuOptions::default())?, Options::default());
    let client = Client::builder().runtime(runtime()?).build()?;
    assert_eq!(client.put(vec![1u8, 2], [2])?.to_vec::<u8>()?, [1, 2]);
    assert_fails(client.trim(), Unsupported, "manages its own memory");
    let limited = Client::builder().runtime(runtime()?).memory_limit(1 << 20);
    assert_fails(limited.build(), InvalidSetting, "no other option");
    Ok(())
}

/// This compiles only if every handle is `Send`, `Sync` and `'static`.
const _: fn() = || {
    use ebbtide::{Array, Device, Error, Export, Future, Kernel, Memory, Readback, Stream};
    fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Client, Device, Memory, Array, Stream, Kernel, Future)>();
    shareable::<(Readback<u8>, Export, Error)>();
};

#[test]
fn an_arrays_version_and_idleness_follow_its_uses() -> Result<()> {
    let stream = Client::builder().platform("cpu").build()?.stream()?;
    let x = stream.put([1u8, 2], [2])?;
    let gate = ebbtide_testkit::Gate::default();
    let first = x.version()?;
    stream.call(gate.pass())?;
    stream.copy_of(&x)?;
    assert!(first.is_some() && x.version()? == first && !x.is_idle());
    drop(gate);
    stream.fill(&x.slice(1..)?, 3u8)?.wait()?;
    assert!(x.version()? != first && x.is_idle());
    let export = x.export()?;
    assert!(x.version()?.is_none() && !x.is_idle());
    drop(export);

    let mut bytes = [0; 3];
    assert_fails(x.read_bytes_into(&mut bytes), InvalidArgument, "into 3 bytes");
    x.read_bytes_into(&mut bytes[..2])?;
    assert_eq!(bytes, [1, 3, 0]);
    let read_only = ebbtide::RawMemory::read_only(vec![0u8; 2]);
    assert_fails(x.read_raw(read_only), InvalidArgument, "read-only");
    Ok(())
}

#[test]
fn a_row_is_a_view_without_the_leading_axis() -> Result<()> {
    let x = Client::builder().platform("cpu").build()?.put([1, 2, 3, 4, 5, 6], [3, 2])?;
    assert_eq!((x.row(2)?.shape(), x.row(2)?.to_vec::<i32>()?), (&[2][..], vec![5, 6]));
    assert_eq!(x.row(1)?.row(1)?.to_vec::<i32>()?, [4]);
    assert_fails(x.row(3), InvalidArgument, "not within the leading axis");
    assert_fails(x.row(0)?.row(0)?.row(0), InvalidArgument, "no axis");
    Ok(())
}

#[test]
fn of_several_sources_the_backends_own_is_loaded() -> Result<()> {
    let client = Client::builder().platform("cpu").build()?;
    let foreign = || ebbtide::Source::wgsl("");
    let own = ebbtide::Source::closure("own", |_: std::ops::Range<usize>| ());
    assert_eq!(client.kernel_from([foreign(), own])?.name(), "own");
    assert_fails(client.kernel_from([foreign()]), Unsupported, "not WGSL");
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_trim_on_the_cpu_gives_the_system_the_pages_between_live_arrays() -> Result<()> {
    const MIB: usize = 1 << 20;
    let client = Client::builder().platform("cpu").build()?;
    let stream = client.current_stream()?;
    let [before, hole, after] = [3, 10, 3].map(|it| stream.put(vec![7u8; it * MIB], [it * MIB]));
    let middle = (hole?.unsafe_buffer_pointer()? + 5 * MIB).next_multiple_of(MIB);
    let is_resident = || {
        let mut flags = 0u8;
        // SAFETY: the address is of a page within the slab, and the call writes one byte for it.
        assert_eq!(unsafe { libc::mincore(middle as _, 1, &raw mut flags) }, 0);
        flags & 1 == 1
    };
    client.collect_garbage()?;
    assert!(is_resident());
    assert_eq!((client.trim()?, is_resident()), (8 * MIB as u64, false));
    for array in [before?, after?] {
        assert!(array.to_vec::<u8>()?.iter().all(|&it| it == 7));
    }
    Ok(())
}

/// The CPU has no wait for the whole device, so only the release's stream orders the consumer's work.
#[test]
fn memory_follows_the_stream_of_a_release_however_else_the_array_was_shared() -> Result<()> {
    let drop_an_export = |x: &Array| x.export().map(drop);
    let take_its_address = |x: &Array| x.unsafe_buffer_pointer().map(drop);
    let ways: [fn(&Array) -> Result<()>; 2] = [drop_an_export, take_its_address];
    for (share, is_shared_first) in ways.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let client = Client::builder().platform("cpu").build()?;
        let pending = || client.device(0).and_then(|it| it.memory_stats()).unwrap().bytes_pending;
        let gate = Gate::default();
        let pass = gate.pass();
        let slow = client.kernel(Source::closure("slow", move |_: Range<usize>, _: u32| pass()))?;
        let x = client.zeros::<u8>([256])?;
        x.block_until_ready()?;

        if is_shared_first {
            share(&x)?;
        }
        let export = x.export()?;
        let consumer = client.stream()?;
        consumer.launch(&slow, 1, (0u32,))?;
        export.release_on(&consumer)?;
        if !is_shared_first {
            share(&x)?;
        }
        drop(x);
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(pending(), 256, "the memory came back while the consumer was running");
        drop(gate);
        eventually("the memory comes back", || pending() == 0);
    }
    Ok(())
}
