//! Tests of arrays on a plugin: lent, aliased and exported memory, copies between memories, and the
//! operations that a plugin cannot do.

use std::ops::Range;

use ebbtide::ErrorKind::{InvalidArgument, Unsupported};
use ebbtide::{DType, RawMemory, Result, Source};
use ebbtide_testkit::conformance::{ramp, values};
use ebbtide_testkit::{Gate, Tracked, assert_fails, eventually, on_drop};

use crate::support::*;

#[test]
fn a_lent_owner_comes_back_on_a_worker_while_the_program_sleeps() -> Result<()> {
    for len in [4, 1 << 22] {
        let client = client()?;
        let (sender, dropped_on) = std::sync::mpsc::channel();
        let witness =
            on_drop(move || _ = sender.send(std::thread::current().name().map(str::to_owned)));
        let x =
            client.current_stream()?.put_lent(Tracked(ramp(0, len), Box::new(witness)), [len])?;
        assert_eq!(
            dropped_on.recv_timeout(ebbtide_testkit::TIMEOUT),
            Ok(Some("ebbtide-worker".into()))
        );
        assert!(values(&x)? == ramp(0, len));
    }
    Ok(())
}

/// Makes memory that holds the numbers 0 to 15, `offset` bytes past a multiple of 64. It also
/// returns the address, and a function that tells whether the memory's owner has been dropped.
fn lend(offset: usize) -> (RawMemory, usize, impl Fn() -> bool) {
    let (mut owner, released) = Tracked::new(vec![0; 64]);
    let skipped = owner.0.as_ptr().align_offset(64) + offset / 4;
    owner.0[skipped..][..16].copy_from_slice(&ramp(0, 16));
    let address = owner.0[skipped..].as_mut_ptr();
    // SAFETY: the range lies in the owner's vector, which nothing else touches.
    (unsafe { RawMemory::from_raw(address.cast(), 64, true, owner) }, address.addr(), released)
}

#[test]
fn an_alias_is_the_owners_memory_at_any_address_until_its_uses_end() -> Result<()> {
    let client = client()?;
    let stream = client.current_stream()?;
    let double = load(&client, &double("16xui32", ""))?;
    for offset in [0, 4, 16] {
        let (memory, address, released) = lend(offset);
        let gate = Gate::default();
        let x = stream.alias_raw(memory, DType::U32, [16])?;
        assert_eq!((x.unsafe_buffer_pointer()?, x.version()?), (address, None));
        // SAFETY: no work uses the array, and it keeps the memory alive.
        unsafe { (x.unsafe_buffer_pointer()? as *mut u32).write(50) };
        stream.fill(&x.slice(15..)?, 60u32)?;
        stream.call(gate.pass())?;
        let y = run(&double, &[&x])?;
        drop(x);
        assert!(!released());
        drop(gate);
        let expected = [vec![100], (1..15).map(|it| 2 * it).collect(), vec![120]].concat();
        assert_eq!(values(&y)?, expected, "at {offset}");
        eventually("the owner is dropped", released);
    }
    Ok(())
}

#[test]
fn a_devices_own_allocation_is_used_in_place_and_never_written() -> Result<()> {
    let client = uncached(builder(true))?;
    let (memory, address, released) = lend(0);
    let stream = client.current_stream()?;
    // SAFETY: the device is a CPU, so host memory is in its address space.
    let x = unsafe { stream.alias_native(memory, DType::U32, [16]) }?;
    assert_eq!(x.unsafe_buffer_pointer()?, address);
    assert_fails(stream.fill(&x, 1u32), Unsupported, "shared with other code");
    let y = run(&load(&client, &double("16xui32", DONATED))?, &[&x])?;
    assert_eq!(values(&y.slice(14..)?)?, [28, 30]);
    eventually("the owner is dropped", released);
    Ok(())
}

#[test]
fn an_export_sees_later_writes_and_pins_past_a_delete() -> Result<()> {
    let client = client()?;
    let stream = client.current_stream()?;
    let double = load(&client, &double("4xui32", ""))?;
    let x = run(&double, &[&client.put(ramp(0, 4), [4])?])?;
    assert!(x.version()?.is_some());
    let export = x.export()?;
    // SAFETY: the export keeps four numbers there, and no work is in flight when this is called.
    let seen = || unsafe { (export.address() as *const [u32; 4]).read() };
    assert_eq!((seen(), x.version()?, x.is_idle()), ([0, 2, 4, 6], None, false));
    stream.fill(&x, 7u32)?.wait()?;
    assert_eq!(values(&run(&double, &[&x])?)?, [14; 4]);
    x.delete();
    let _others = (0..64).map(|_| client.put([1u32; 4], [4])).collect::<Result<Vec<_>>>()?;
    assert_eq!(seen(), [7; 4]);
    Ok(())
}

#[test]
fn arrays_move_between_all_devices_and_memories() -> Result<()> {
    for (client, len) in both_clients()?.iter().flat_map(|it| [(it, 10), (it, 100_000)]) {
        let memories = [0, 3].map(|id| client.device(id).unwrap().addressable_memories()).concat();
        assert_eq!(memories.len(), 6);
        for (from, to) in memories.iter().flat_map(|from| memories.iter().map(move |to| (from, to)))
        {
            let stream = from.device().current_stream()?.with_memory(from.kind())?;
            let x = stream.put(ramp(1, len), [len])?;
            let y = x.copy_to(to)?;
            stream.fill(&x.slice(1..)?, 0u32)?;
            assert!(y.memory() == to && values(&y)? == ramp(1, len), "from {from} to {to}");
        }
    }
    Ok(())
}

#[test]
fn what_a_plugin_cannot_do_is_unsupported() -> Result<()> {
    let other = client()?;
    let client = client()?;
    let device = client.device(0)?;
    let kernel = Source::closure("idle", |_: Range<usize>| ());
    assert_fails(client.kernel(kernel), Unsupported, "no kernels");
    // SAFETY: the function does nothing.
    let library_call = unsafe { Source::library_call("idle", &[], |_| Ok(())) };
    assert_fails(client.kernel(library_call), Unsupported, "no kernels");
    assert_fails(client.stream()?.timestamp(), Unsupported, "cannot read its device's clock");
    assert_fails(device.memory_stats(), Unsupported, "no statistics");
    assert_fails(client.collect_garbage(), Unsupported, "manages its own memory");
    assert_fails(client.stream()?.native_handle(), Unsupported, "no native streams");
    assert_fails(device.native_handle("CUcontext"), Unsupported, "no native handle");
    let double = load(&client, &double("4xui32", ""))?;
    assert_fails(run(&double, &[&other.zeros::<u32>([4])?]), InvalidArgument, "another client");
    Ok(())
}

#[test]
fn a_module_takes_and_is_donated_a_view_as_another_dtype() -> Result<()> {
    for client in both_clients()? {
        let bytes = client.put([1u32, 2, 3, 4].map(u32::to_ne_bytes).concat(), [16])?;
        let words = bytes.view(DType::U32)?;
        for donation in ["", "tf.aliasing_output = 0 : i32"] {
            let double = load(&client, &double("4xui32", donation))?;
            assert_eq!(values(&run(&double, &[&words])?)?, [2, 4, 6, 8]);
        }
        assert!(bytes.is_deleted());
    }
    Ok(())
}

#[test]
fn packed_integers_are_computed_on_but_neither_shared_nor_viewed() -> Result<()> {
    for client in both_clients()? {
        let stream = client.current_stream()?;
        let double = load(&client, &double("5xui4", ""))?;
        let bytes = client.put([1u8, 2, 3, 0xf4, 7], [5])?;
        let doubled = run(&double, &[&bytes.view(DType::U4)?])?;
        assert_eq!(doubled.to_bytes()?, [2, 4, 6, 8, 14]);
        assert_eq!(doubled.slice(1..4)?.to_bytes()?, [4, 6, 8]);
        assert_fails(doubled.export(), Unsupported, "two to a byte");
        let memory = RawMemory::read_only(vec![1u8; 5]);
        assert_fails(stream.alias_raw(memory, DType::U4, [5]), Unsupported, "two to a byte");
        assert_fails(doubled.view(DType::U8), Unsupported, "does not keep uint4 as plain bytes");
        assert_fails(client.put([true], [1])?.view(DType::U8), Unsupported, "does not keep bool");
        assert_fails(stream.empty_of(DType::F8E5M3Fnu, [1]), Unsupported, "no float8_e5m3fnu");
    }
    Ok(())
}

#[test]
fn a_plugins_only_stated_limit_is_the_size_of_an_array() -> Result<()> {
    let client = client()?;
    let limits = client.device(0)?.limits()?.clone();
    let mut expected = ebbtide::Limits::default();
    expected.max_array_bytes = limits.max_array_bytes;
    assert_eq!(limits, expected);
    assert!(limits.max_array_bytes > 1 << 20);
    let too_large = client.empty::<u8>([limits.max_array_bytes as usize + 1]);
    assert_fails(too_large, ebbtide::ErrorKind::OutOfMemory, "there are only");
    Ok(())
}
