//! Tests that need the stand-in, whose settings imitate other drivers, other machines and faults,
//! and whose counts show which calls the backend makes.

mod binaries;
mod executables;
mod exports;
mod fills;
mod fork;
mod libraries;
mod pages;
mod refusals;
mod replay;
mod signal_guard;
mod strictness;

use std::process::Command;
use std::time::Duration;

use ebbtide::ErrorKind::{Compile, InvalidArgument, OutOfMemory, Unavailable, Unsupported};
use ebbtide::{Client, Result, Source};
use ebbtide_testkit::conformance::{Target, ramp};
use ebbtide_testkit::{alone, assert_fails, eventually, release_soon};

use crate::kernels::{PLAIN, SAXPY, check_saxpy, compiled, ptx};
use crate::sharing::{current_context, exercise};
use crate::target::{Cuda, cu, enter, foreign_stream, on_cuda, set, setting, source};

mod conformance {
    use crate::target::Cuda;

    ebbtide_testkit::conformance!(only [device_loss] for Cuda);
}

#[test]
fn copies_between_devices_go_through_the_host_only_without_peer_access() -> Result<()> {
    for peer_access in [0, 1] {
        let _setting = setting(c"peer_access", peer_access);
        on_cuda(|client, stream| {
            set(c"peer_copies", 0);
            let x = stream.empty::<u32>([1000])?;
            let stall = Cuda.occupy(stream)?;
            stream.fill(&x, 5u32)?;
            let far = x.copy_to(&client.device(1)?.default_memory())?;
            drop((x, stall));
            assert_eq!(
                (far.to_vec::<u32>()?, set(c"peer_copies", 0)),
                (vec![5; 1000], peer_access)
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn another_devices_context_stays_current_and_its_stream_is_refused() -> Result<()> {
    on_cuda(|client, _| {
        let _entered = enter(1);
        let theirs = foreign_stream();
        let before = current_context();
        exercise(client, 0)?;
        assert_eq!(current_context(), before);
        // SAFETY: the stream is live.
        assert_fails(
            unsafe { client.device(0)?.adopt_stream(theirs as u64) },
            InvalidArgument,
            "of cuda:0",
        );
        cu!(cuStreamDestroy_v2(theirs));
        Ok(())
    })
}

#[test]
fn only_the_devices_in_use_get_a_context() -> Result<()> {
    on_cuda(|client, _| {
        assert_eq!((client.device_count(), set(c"contexts", 0)), (2, 0));
        exercise(client, 1)?;
        assert_eq!(set(c"contexts", 0), 1);
        Ok(())
    })
}

#[test]
fn another_threads_graph_capture_is_left_alone() -> Result<()> {
    let _setting = setting(c"capturing", 1);
    on_cuda(|client, _| exercise(client, 0))
}

#[test]
fn a_kernel_whose_unloading_waits_for_the_device_delays_no_completion() -> Result<()> {
    on_cuda(|client, stream| {
        let increase = client.kernel(Cuda.increase())?;
        let x = stream.zeros::<u32>([1])?;
        let busy = client.stream()?;
        let long_stall = Cuda.occupy(&busy)?;
        let long_work = busy.mark()?;
        let short_stall = Cuda.occupy(stream)?;
        stream.launch(&increase, 1, (&x, 1u32))?;
        set(c"unloads", 0);
        // The stream's queue now has the last references to this kernel and to the short stall's.
        drop(increase);
        drop(short_stall);
        eventually("an unloading begins", || set(c"unloads", 0) > 0);
        stream.fill(&x, 2u32)?.wait()?;
        assert!(!long_work.is_ready());
        drop(long_stall);
        Ok(())
    })
}

#[test]
fn a_download_ends_while_an_upload_is_under_way() -> Result<()> {
    on_cuda(|client, stream| {
        let old = stream.put(ramp(0, 8), [8])?;
        old.block_until_ready()?;
        let held = setting(c"hold_uploads", 1);
        let held = release_soon(move || drop(held));
        let new = client.stream()?.put(ramp(1, 8), [8])?;
        assert_eq!(old.to_vec::<u32>()?, ramp(0, 8));
        assert!(!new.is_ready()?);
        drop(held);
        assert_eq!(new.to_vec::<u32>()?, ramp(1, 8));
        Ok(())
    })
}

#[test]
fn a_kernel_that_finds_the_gpu_full_of_cached_memory_gets_room() -> Result<()> {
    let _setting = setting(c"memory", 66 << 20);
    on_cuda(|client, stream| {
        let x = stream.zeros::<u32>([1])?;
        stream.zeros::<u8>([64 << 20])?.block_until_ready()?;
        stream.launch(&client.kernel(Cuda.increase())?, 1, (&x, 1u32))?;
        assert_eq!(
            (x.to_vec::<u32>()?, client.device(0)?.memory_stats()?.bytes_reserved),
            (vec![1], 2 << 20)
        );
        Ok(())
    })
}

#[test]
fn launches_share_pooled_events_and_finish_with_no_further_call() -> Result<()> {
    on_cuda(|client, stream| {
        let increase = client.kernel(Cuda.increase())?;
        let x = stream.zeros::<u32>([1])?;
        let counts =
            || [c"launches", c"records", c"events", c"context_records"].map(|it| set(it, 0));
        counts();
        for _ in 0..20 {
            let stall = Cuda.occupy(stream)?;
            (0..499).try_for_each(|_| stream.launch(&increase, 1, (&x, 1u32)).map(drop))?;
            drop(stall);
            eventually("the launches finish", || x.is_ready().unwrap());
        }
        client.collect_garbage()?;
        let [launches, records, events, context_records] = counts();
        // Each stall releases an export, which takes an event that is none of the stream's.
        let events = events - context_records;
        assert!(
            launches == 10_000 && records <= 120 && events <= 6,
            "{launches} {records} {events}"
        );
        assert_eq!(x.to_vec::<u32>()?, [20 * 499]);
        Ok(())
    })
}

#[test]
fn an_upload_from_ordinary_memory_ends_while_its_stream_computes() -> Result<()> {
    on_cuda(|_, stream| {
        let data = ramp(0, 5 << 20);
        let stall = Cuda.occupy(stream)?;
        let computed = stream.mark()?;
        stream.put(&data, [data.len()])?.ready()?.wait_timeout(Duration::from_secs(2))?;
        assert!(!computed.is_ready());
        drop(stall);
        Ok(())
    })
}

#[test]
fn when_the_driver_is_out_of_memory_the_cache_goes_first_and_the_client_stays_usable() -> Result<()>
{
    let _setting = setting(c"memory", 100 << 20);
    on_cuda(|client, stream| {
        stream.zeros::<u8>([60 << 20])?;
        let kept = stream.zeros::<u8>([70 << 20])?;
        assert_fails(stream.zeros::<u8>([60 << 20]), OutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY");
        drop(kept);
        exercise(client, 0)
    })
}

#[test]
fn a_cubin_is_used_where_nvrtc_knows_the_gpu_and_refused_for_another() -> Result<()> {
    let _setting = setting(c"capability", 90);
    // SAFETY: `check_saxpy` gives it arrays of the size that it names.
    on_cuda(|client, _| unsafe {
        check_saxpy(client, source(PLAIN, "saxpy").flag("-lineinfo"))?;
        check_saxpy(client, Source::cubin(&compiled(&["-lineinfo"])?))?;
        let older = Source::cubin(&compiled(&["-lineinfo", "-arch=sm_75"])?);
        assert_fails(client.kernel(older), Compile, "(sm_90) cannot load the kernel");
        Ok(())
    })
}

#[test]
fn a_driver_before_12_4_needs_the_entry_and_parameters_of_ptx() -> Result<()> {
    let _setting = setting(c"version", 12_020);
    on_cuda(|client, _| {
        assert_eq!(client.platform_version(), "CUDA 12.2");
        assert_fails(client.kernel(ptx()?), Unsupported, "a kernel's entry");
        assert_fails(client.kernel(ptx()?.entry("saxpy")), Unsupported, "a kernel's params");
        // The NVRTC at hand is version 13, whose output this driver could not load.
        assert_fails(client.kernel(Cuda.add()), Unavailable, "nvidia-cuda-nvrtc-cu12");
        // SAFETY: `SAXPY` has the kernel's parameters.
        check_saxpy(client, unsafe { ptx()?.entry("saxpy").params(&SAXPY) })
    })
}

#[test]
fn an_old_driver_or_no_gpu_is_a_clear_error() {
    for (name, value, text) in [
        (c"version", 11_080, "the driver is for CUDA 11.8"),
        (c"devices", 0, "CUDA_ERROR_NO_DEVICE"),
    ] {
        let _setting = setting(name, value);
        assert_fails(Cuda.builder().build(), Unavailable, text);
    }
}

#[test]
fn a_library_that_lacks_a_function_is_a_clear_error() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("cuda.c"), "int cuInit(int flags) { return 0; }").unwrap();
    let built = Command::new("cc")
        .args(["-shared", "-o", "libcuda.so", "cuda.c"])
        .current_dir(&folder)
        .status();
    assert!(built.unwrap().success());
    alone(&[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())], || {
        assert_fails(
            Client::builder().platform("cuda").build(),
            Unavailable,
            "no function cuDriverGetVersion",
        );
        Ok(())
    });
}
