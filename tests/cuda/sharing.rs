//! Tests of sharing a process with other CUDA code: its contexts, streams and memory.

use std::ptr;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUstream;
use ebbtide::ErrorKind::{Interrupted, InvalidArgument, Timeout, Unavailable, Unsupported};
use ebbtide::{Client, DType, MemoryKind, RawMemory, Result, interruptible};
use ebbtide_testkit::conformance::{Target, ramp};
use ebbtide_testkit::{Gate, Tracked, alone, assert_fails, eventually};

use crate::target::{Cuda, cu, enter, foreign_stream, on_cuda};

const BRIEFLY: Duration = Duration::from_millis(30);

pub(crate) fn current_context() -> u64 {
    let mut context = ptr::null_mut();
    cu!(cuCtxGetCurrent(&raw mut context));
    context as u64
}

/// Allocates, uploads, compiles, launches, reads and frees.
pub(crate) fn exercise(client: &Client, device: usize) -> Result<()> {
    let stream = client.device(device)?.stream()?;
    let x = stream.put(ramp(0, 8), [8])?;
    stream.launch(&client.kernel(Cuda.increase())?, 8, (&x, 1u32))?;
    assert_eq!(x.to_vec::<u32>()?, ramp(1, 8));
    drop(x);
    client.collect_garbage()?;
    client.trim().map(drop)
}

#[test]
fn it_uses_the_primary_context_and_leaves_the_threads_own_as_it_was() -> Result<()> {
    on_cuda(|client, _| {
        exercise(client, 0)?;
        assert_eq!(current_context(), 0);
        let _entered = enter(0);
        let device = client.device(0)?;
        exercise(client, 0)?;
        assert_eq!(device.native_handle("CUcontext")?, current_context());
        assert_eq!((device.native_handle("CUdevice")?, client.platform()), (0, "gpu"));
        assert_fails(device.native_handle("VkDevice"), Unsupported, "cuda:0 has no");
        assert_eq!(Client::new()?.raw_platform(), "cuda");
        Ok(())
    })
}

#[test]
fn our_stream_is_handed_out_once_it_has_all_its_work() -> Result<()> {
    on_cuda(|_, stream| {
        let _entered = enter(0);
        let x = stream.empty::<u8>([8])?;
        let gate = Gate::default();
        let export = x.export()?;
        stream.call(gate.pass())?;
        stream.fill(&x, 1u8)?;
        assert_fails(interruptible(|| true, || stream.native_handle()), Interrupted, "");
        drop(gate);
        cu!(cuMemsetD8Async(export.address() as u64, 2, 4, stream.native_handle()? as CUstream));
        stream.mark()?.wait()?;
        assert_eq!(x.to_vec::<u8>()?, [2, 2, 2, 2, 1, 1, 1, 1]);
        Ok(())
    })
}

#[test]
fn an_adopted_stream_orders_our_work_with_its_own_and_is_not_destroyed() -> Result<()> {
    let entered = enter(0);
    let theirs = foreign_stream();
    let client = Cuda.builder().build()?;
    let device = client.device(0)?;
    let ours = client.stream()?;
    // SAFETY: `theirs` outlives the client, and 0 and 2 are CUDA's names for its default streams.
    let [adopted, default, per_thread] =
        [theirs as u64, 0, 2].map(|it| unsafe { device.adopt_stream(it) });
    let adopted = adopted?;
    let default = default?;
    let x = ours.empty::<u8>([4])?;
    assert_fails(per_thread, InvalidArgument, "per-thread");
    let export = x.export()?;
    let stall = Cuda.occupy(&ours)?;
    ours.fill(&x, 1u8)?;
    adopted.fill(&x.slice(..3)?, 2u8)?;
    assert_eq!(adopted.native_handle()?, theirs as u64);
    cu!(cuMemsetD8Async(export.address() as u64, 3, 2, theirs));
    adopted.fill(&x.slice(..1)?, 4u8)?;
    drop((adopted, stall));
    assert_eq!(default.copy_of(&x)?.to_vec::<u8>()?, [4, 3, 2, 1]);
    assert_ne!(client.stream()?.native_handle()?, theirs as u64);

    drop((x, export, default, ours, device));
    client.close(ebbtide_testkit::TIMEOUT)?;
    drop(client);
    cu!(cuStreamSynchronize(theirs));
    cu!(cuStreamDestroy_v2(theirs));
    drop(entered);
    Cuda.verify();
    Ok(())
}

#[test]
fn an_export_to_a_stream_orders_it_after_the_write_without_waiting_for_the_device() -> Result<()> {
    on_cuda(|_, stream| {
        let _entered = enter(0);
        let theirs = foreign_stream();
        let x = stream.zeros::<u8>([4])?;
        let seen = stream.with_memory(MemoryKind::PinnedHost)?.put([0u8; 4], [4])?;
        let target = seen.export()?;
        let stall = Cuda.occupy(stream)?;
        let written = stream.fill(&x, 7u8)?;
        // SAFETY: the stream is live.
        let export = unsafe { x.export_to(theirs as u64) }?;
        cu!(cuMemcpyAsync(target.address() as u64, export.address() as u64, 4, theirs));
        // The consumer releases the export while its copy is still queued.
        drop((x, export));
        assert_fails(written.wait_timeout(BRIEFLY), Timeout, "");
        drop(stall);
        cu!(cuStreamSynchronize(theirs));
        cu!(cuStreamDestroy_v2(theirs));
        assert_eq!(seen.to_vec::<u8>()?, [7; 4]);
        Ok(())
    })
}

#[test]
fn foreign_device_memory_becomes_an_array_whose_readers_follow_its_stream() -> Result<()> {
    on_cuda(|client, stream| {
        let _entered = enter(0);
        let mut address = 0;
        let other = client.stream()?;
        cu!(cuMemAlloc_v2(&raw mut address, 16));
        let (owner, released) = Tracked::new(Vec::new());
        // SAFETY: the valid memory is freed only after its owner has been dropped, and the other
        // imports are refused.
        let import = |address: u64, len: usize, owner: Option<Tracked>| unsafe {
            stream.alias_native(
                RawMemory::from_raw(address as _, 4 * len, true, owner),
                DType::U32,
                [len],
            )
        };
        assert_fails(
            import([0u32; 4].as_ptr() as u64, 4, None),
            InvalidArgument,
            "not device memory",
        );
        assert_fails(import(address, 1 << 40, None), InvalidArgument, "not device memory");
        assert_fails(import(address + 1, 1, None), InvalidArgument, "not aligned");

        let stall = Cuda.occupy(stream)?;
        cu!(cuMemsetD32Async(address, 9, 4, stream.native_handle()? as CUstream));
        let copy = other.copy_of(&import(address, 4, Some(owner))?)?;
        assert_fails(copy.ready()?.wait_timeout(BRIEFLY), Timeout, "");
        assert!(!released());
        drop(stall);
        assert_eq!(copy.to_vec::<u32>()?, [9; 4]);
        eventually("the owner is dropped", released);
        cu!(cuMemFree_v2(address));
        Ok(())
    })
}

#[test]
#[cfg(unix)]
fn a_forked_child_is_told_that_it_cannot_use_cuda_and_gets_the_cpu() {
    alone(&[("VK_DRIVER_FILES", "/no/such/driver.json")], || {
        on_cuda(|client, stream| {
            let x = stream.put(ramp(0, 4), [4])?;
            let mut status = -1;
            // SAFETY: the child uses only the runtime, which allows it, and never returns.
            unsafe {
                match libc::fork() {
                    0 => {
                        let inherited = x
                            .to_vec::<u32>()
                            .is_err_and(|it| it.kind() == ebbtide::ErrorKind::Forked);
                        drop(x);
                        let fresh = Client::builder().platform("cuda").build();
                        let told = fresh.is_err_and(|it| {
                            it.kind() == Unavailable && it.to_string().contains("forked")
                        });
                        let cpu = Client::new().is_ok_and(|it| it.platform() == "cpu");
                        libc::_exit(i32::from(!(inherited && told && cpu)))
                    }
                    child => libc::waitpid(child, &mut status, 0),
                }
            };
            assert_eq!(status, 0);
            exercise(client, 0)
        })
    });
}

#[test]
fn the_host_follows_other_codes_work_on_a_shared_stream() -> Result<()> {
    extern "C" fn sleep_briefly(_: *mut std::ffi::c_void) {
        std::thread::sleep(BRIEFLY);
    }
    on_cuda(|_, stream| {
        let _entered = enter(0);
        let x = stream.zeros::<u8>([4])?;
        let export = x.export()?;
        let raw = stream.native_handle()? as CUstream;
        let slowly_set = |value| {
            cu!(cuLaunchHostFunc(raw, Some(sleep_briefly), ptr::null_mut()));
            cu!(cuMemsetD8Async(export.address() as u64, value, 4, raw));
        };
        stream.synchronize()?;
        slowly_set(1);
        assert_eq!(
            stream.with_memory(MemoryKind::UnpinnedHost)?.copy_of(&x)?.to_vec::<u8>()?,
            [1; 4]
        );
        slowly_set(2);
        stream.call(|| ())?.wait()?;
        assert_eq!(x.to_vec::<u8>()?, [2; 4]);
        slowly_set(3);
        stream.synchronize()?;
        assert_eq!(x.to_vec::<u8>()?, [3; 4]);

        let mut pinned = ptr::null_mut();
        cu!(cuMemHostAlloc(&raw mut pinned, 4, 3));
        slowly_set(4);
        cu!(cuMemcpyAsync(pinned as u64, export.address() as u64, 4, raw));
        // SAFETY: the memory is pinned, and is freed only after the array's only read.
        let alias = unsafe {
            let memory = RawMemory::from_raw(pinned.cast(), 4, false, ());
            stream.with_memory(MemoryKind::PinnedHost)?.alias_native(memory, DType::U8, [4])
        };
        assert_eq!(alias?.to_vec::<u8>()?, [4; 4]);
        cu!(cuMemFreeHost(pinned));
        Ok(())
    })
}

#[test]
fn adopted_streams_may_be_destroyed_at_once_and_do_not_pile_up() -> Result<()> {
    on_cuda(|client, stream| {
        let _entered = enter(0);
        let x = stream.empty::<u8>([4])?;
        for _ in 0..4200 {
            let theirs = foreign_stream();
            // SAFETY: the stream is destroyed only after its work.
            let adopted = unsafe { client.device(0)?.adopt_stream(theirs as u64) }?;
            (0..3).try_for_each(|value| adopted.fill(&x, value as u8).map(drop))?;
            drop(adopted);
            cu!(cuStreamSynchronize(theirs));
            cu!(cuStreamDestroy_v2(theirs));
        }
        assert_eq!(x.to_vec::<u8>()?, [2; 4]);
        Ok(())
    })
}

#[test]
fn a_timed_wait_ends_on_time_on_a_shared_or_adopted_stream_that_is_as_far_ahead_as_it_may_be()
-> Result<()> {
    const WINDOW: u64 = 8;
    let entered = enter(0);
    let theirs = foreign_stream();
    let client = Cuda.builder().run_ahead_commands(WINDOW).build()?;
    // SAFETY: the stream outlives the client.
    for stream in [client.stream()?, unsafe { client.device(0)?.adopt_stream(theirs as u64) }?] {
        let x = stream.zeros::<u8>([4])?;
        stream.native_handle()?;
        let stall = Cuda.occupy(&stream)?;
        // Queue fills until one has to wait for room in the run-ahead window.
        let start = Instant::now();
        let mut queued = 0;
        let fill = || (0..2 * WINDOW).try_for_each(|_| stream.fill(&x, 1u8).map(|_| queued += 1));
        assert_fails(interruptible(|| start.elapsed() > 5 * BRIEFLY, fill), Interrupted, "");
        assert!((1..=WINDOW).contains(&queued), "{queued}");
        // If the timed wait first waited for room, it would outlast the stall, which ends by itself
        // after a few seconds, and would then succeed.
        for _ in 0..3 {
            assert_fails(stream.synchronize_timeout(BRIEFLY), Timeout, "");
        }
        assert!(!x.is_ready()?);
        drop(stall);
        stream.synchronize()?;
    }
    client.close(ebbtide_testkit::TIMEOUT)?;
    drop(client);
    cu!(cuStreamDestroy_v2(theirs));
    drop(entered);
    Cuda.verify();
    Ok(())
}
