//! Scenarios which check that memory is never reused early and always comes back, and what an
//! allocation does when memory is short.
//!
//! Memory is *pending* when its array has been dropped but the memory has not yet been released,
//! usually because queued work still uses it. Several scenarios use `interruptible(|| true, ..)` to
//! learn whether a call would block: it fails with `Interrupted` if so.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use ebbtide::{Client, ErrorKind, MemoryStats, Result, Threshold, interruptible};

use super::{Case, Rig, Stall, ramp, values};
use crate::tools::once_waiting;
use crate::{TIMEOUT, Tracked, assert_fails, eventually};

const MIB: usize = 1 << 20;
/// How long to wait for something that must not happen.
pub(super) const BRIEFLY: Duration = Duration::from_millis(30);

/// The statistics of the first device's default memory space.
pub(super) fn stats(client: &Client) -> MemoryStats {
    client.device(0).and_then(|device| device.memory_stats()).unwrap()
}

pub fn memory_outlives_the_stream_that_uses_it(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let Rig { client, a, b, increase, .. } = case.rig()?;
        let x = a.put(ramp(0, 1024), [1024])?;
        let stall = case.stall(&b, how)?;
        let used = b.launch(&increase, 1024, (&x, 1u32))?;
        let before = stats(&client).bytes_in_use;
        drop((b, x));
        let now = stats(&client);
        assert!(now.bytes_in_use == before - 4096 && now.bytes_pending >= 4096, "{now:?}");
        if how == Stall::Callback {
            assert_eq!(values(&client.stream()?.zeros::<u32>([4])?)?, [0; 4]);
        }
        drop(stall);
        used.wait_timeout(TIMEOUT)?;
        eventually("the memory returns", || stats(&client).bytes_pending == 0);
    }
    Ok(())
}

pub fn changing_the_source_of_an_upload_has_no_effect(case: &Case) -> Result<()> {
    const LEN: usize = 64 * MIB / 4;
    for how in Stall::BOTH {
        let Rig { a, .. } = &case.rig()?;
        let mut source = vec![5u32; LEN];
        let overwritten = a.empty::<u32>([LEN])?;
        source[LEN - 1] = 6;
        let stall = case.stall(a, how)?;
        let uploaded = a.put(&source, [LEN])?;
        a.write(&overwritten, &source)?;
        source.fill(0);
        drop(stall);
        for array in [uploaded, overwritten] {
            array.read_into(&mut source)?;
            assert!(source[..LEN - 1].iter().all(|&it| it == 5) && source[LEN - 1] == 6);
        }
    }
    Ok(())
}

pub fn a_timeout_frees_nothing_and_a_later_wait_succeeds(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let Rig { client, a, .. } = &case.rig()?;
        let x = a.put(ramp(0, 1024), [1024])?;
        let stall = case.stall(a, how)?;
        let copy = a.copy_of(&x)?;
        drop(x);
        assert_fails(copy.ready()?.wait_timeout(BRIEFLY), ErrorKind::Timeout, "timed out");
        assert_fails(a.synchronize_timeout(Duration::ZERO), ErrorKind::Timeout, "");
        assert_fails(client.synchronize_timeout(Duration::ZERO), ErrorKind::Timeout, "");
        assert_fails(interruptible(|| true, || copy.to_vec::<u32>()), ErrorKind::Interrupted, "");
        client.trim()?;
        // On CUDA, `trim` waits for the device when it frees a slab. The stall then ends by itself
        // (see `release_soon`), so the copy may have finished and its source been released.
        let stall_has_ended =
            client.raw_platform() == "cuda" && how == Stall::Device && copy.is_ready()?;
        assert!(stats(client).bytes_pending >= 4096 || stall_has_ended);
        drop(stall);
        copy.ready()?.wait_timeout(TIMEOUT)?;
        assert_eq!(copy.to_vec::<u32>()?, ramp(0, 1024));
    }
    Ok(())
}

pub fn memory_and_lent_owners_return_while_the_program_sleeps(case: &Case) -> Result<()> {
    for threshold in [0, 1 << 30] {
        let Rig { client, a, .. } =
            &case.rig_with(|it| it.gc_threshold(Threshold::Bytes(threshold)))?;
        let (owner, released) = Tracked::new(ramp(0, 3 * MIB));
        drop(a.put_lent(owner, [3 * MIB])?);
        a.write(&a.empty::<u32>([MIB])?, &ramp(0, MIB)[..])?;
        eventually("the owner is dropped", &released);
        for memory in client.device(0)?.addressable_memories() {
            let unreturned =
                || memory.stats().map(|it| it.bytes_in_use + it.bytes_pending).unwrap();
            eventually("nothing is pending", || unreturned() == 0);
        }
    }
    Ok(())
}

pub fn peak_memory_is_bounded_on_a_slow_stream(case: &Case) -> Result<()> {
    let Rig { client, a, b, increase, .. } = &case.rig_with(|it| it.run_ahead_commands(128))?;
    for step in 0..100_000 {
        if step % 10_000 == 0 {
            b.call(|| thread::sleep(BRIEFLY))?;
        }
        // The array is allocated on `a` and used on `b`. So `a` cannot reuse the block while it is
        // pending, and only the limit on run-ahead can bound the memory.
        b.launch(increase, 1, (&a.empty::<u32>([1024])?.slice(..1)?, 1u32))?;
    }
    let stats = stats(client);
    assert!(
        stats.num_allocs >= 100_000 && stats.peak_bytes_reserved <= 4 * MIB as u64,
        "{stats:?}"
    );
    Ok(())
}

pub fn run_ahead_is_bounded_in_commands_and_in_bytes(case: &Case) -> Result<()> {
    let Rig { client, a, b, .. } =
        &case.rig_with(|it| it.run_ahead_commands(8).run_ahead_bytes(10_000))?;
    let stalls = [case.stall(a, Stall::Callback)?, case.stall(b, Stall::Callback)?];
    let x = a.empty::<u8>([1])?;
    // A buffer counts towards a stream's bytes of run-ahead at its first use on that stream. These
    // arrays have been used on another stream already, and must still count on `b`.
    let upload = client.stream()?;
    let batch = || upload.zeros::<u8>([3000]).and_then(|it| it.block_until_ready().map(|()| it));
    let batches = std::cell::RefCell::new((0..5).map(|_| batch()).collect::<Result<Vec<_>>>()?);
    // Counts how many commands can be issued before one would block. The stall counts as a command.
    let room = |issue: &dyn Fn() -> Result<()>| {
        let refusal = (0..).find_map(|count| Some(count).zip(interruptible(|| true, issue).err()));
        refusal.map(|(count, error)| (count, error.kind()))
    };
    assert_eq!(room(&|| a.fill(&x, 1u8).map(drop)), Some((7, ErrorKind::Interrupted)));
    assert_eq!(
        room(&|| b.fill(&batches.borrow_mut().remove(0), 1u8).map(drop)),
        Some((3, ErrorKind::Interrupted))
    );
    drop(stalls);
    b.zeros::<u8>([50_000])?.block_until_ready()?;
    a.fill(&x, 2u8)?.wait()
}

pub fn an_allocation_waits_for_pending_frees(case: &Case) -> Result<()> {
    for (how, threshold) in Stall::BOTH.into_iter().zip([Threshold::Bytes(0), Threshold::Off]) {
        let rig = case.rig_with(|it| it.memory_limit(10 * MIB as u64).gc_threshold(threshold))?;
        let stall = case.stall(&rig.b, how)?;
        drop(rig.b.zeros::<u8>([6 * MIB])?);
        let allocate = || rig.a.empty::<u8>([6 * MIB]);
        assert_fails(interruptible(|| true, allocate), ErrorKind::Interrupted, "");
        once_waiting(|| drop(stall), allocate)?;
        assert!(stats(&rig.client).peak_bytes_reserved <= 10 * MIB as u64);
        rig.client.collect_garbage()?;
    }
    Ok(())
}

pub fn an_allocation_takes_whichever_pending_free_ends_first(case: &Case) -> Result<()> {
    let Rig { client, a, b, .. } = &case.rig_with(|it| it.memory_limit(10 * MIB as u64))?;
    let _for_ever = case.stall(b, Stall::Callback)?;
    drop(b.zeros::<u8>([4 * MIB])?);
    let stall = case.stall(a, Stall::Callback)?;
    drop(a.zeros::<u8>([4 * MIB])?);
    once_waiting(|| drop(stall), || client.empty::<u8>([5 * MIB])).map(drop)
}

pub fn a_waiting_allocation_takes_memory_that_is_freed_meanwhile(case: &Case) -> Result<()> {
    for threshold in [Threshold::Bytes(0), Threshold::Off] {
        let Rig { a, b, .. } =
            &case.rig_with(|it| it.memory_limit(10 * MIB as u64).gc_threshold(threshold))?;
        let stall = case.stall(b, Stall::Callback)?;
        drop(b.zeros::<u8>([4 * MIB])?);
        let live = a.empty::<u8>([4 * MIB])?;
        once_waiting(|| drop(live), || a.empty::<u8>([4 * MIB]))?;
        drop(stall);
        a.client().collect_garbage()?;
    }
    Ok(())
}

pub fn small_arrays_do_not_pin_a_large_freed_block(case: &Case) -> Result<()> {
    const LIMIT: usize = 100 * MIB;
    for pieces in [1, 5, 500] {
        let Rig { a, .. } = &case.rig_with(|it| it.memory_limit(LIMIT as u64))?;
        a.empty::<u8>([LIMIT * 6 / 10])?;
        let small = (0..pieces).map(|_| a.zeros::<u8>([LIMIT / 20 / pieces]));
        let _small = small.collect::<Result<Vec<_>>>()?;
        a.empty::<u8>([LIMIT * 6 / 10])?;
        a.empty::<u8>([LIMIT * 8 / 10])?;
    }
    Ok(())
}

pub fn a_stream_splits_and_merges_large_blocks_that_it_has_in_flight(case: &Case) -> Result<()> {
    let Rig { client, a, .. } = &case.rig_with(|it| it.memory_limit(64 * MIB as u64))?;
    let stall = case.stall(a, Stall::Callback)?;
    drop(a.zeros::<u8>([60 * MIB])?);
    let calls = stats(client).num_driver_allocs;
    // An allocation that had to wait would be interrupted.
    let zeros = |bytes| interruptible(|| true, || a.zeros::<u8>([bytes]));
    drop([zeros(30 * MIB)?, zeros(20 * MIB)?]);
    let merged = zeros(55 * MIB)?;
    assert_eq!((stats(client).num_driver_allocs, stats(client).num_driver_frees), (calls, 0));
    drop(stall);
    merged.block_until_ready()
}

pub fn sizes_in_rotation_soon_need_no_driver_call(case: &Case) -> Result<()> {
    for growable in [true, false] {
        let Rig { client, a, .. } = &case.rig_with(|it| it.growable_slabs(growable))?;
        let round = || {
            for mebibytes in [5, 6, 7] {
                a.zeros::<u8>([mebibytes * MIB])?.block_until_ready()?;
                client.collect_garbage()?;
            }
            Ok::<_, ebbtide::Error>(stats(client))
        };
        let warm = round()?;
        round()?;
        let end = round()?;
        assert!(warm.num_driver_allocs > 0 && end.bytes_reserved <= 8 * MIB as u64, "{end:?}");
        assert_eq!(end.num_driver_allocs, warm.num_driver_allocs);
        assert_eq!(end.num_driver_frees, warm.num_driver_frees);
    }
    Ok(())
}

pub fn out_of_memory_comes_after_the_hook_and_leaves_the_client_usable(case: &Case) -> Result<()> {
    let Rig { client, a, .. } = &case.rig_with(|it| it.memory_limit(8 * MIB as u64))?;
    let cache = Arc::new(Mutex::new(Some(a.zeros::<u8>([5 * MIB])?)));
    let explained = "4.00 MiB requested, but the limit is 8.00 MiB; 5.00 MiB is live";
    assert_fails(a.empty::<u8>([4 * MIB]), ErrorKind::OutOfMemory, explained);
    let own = a.clone();
    client.set_out_of_memory_hook(move || {
        assert_fails(own.empty::<u8>([4 * MIB]), ErrorKind::OutOfMemory, "");
        cache.lock().unwrap().take();
    })?;
    assert_eq!(values(&a.zeros::<u32>([MIB])?)?.len(), MIB);
    Ok(())
}

pub fn with_collection_off_garbage_waits_for_a_collect(case: &Case) -> Result<()> {
    let Rig { client, a, .. } = &case.rig_with(|it| it.gc_threshold(Threshold::Off))?;
    a.zeros::<u8>([4096])?.block_until_ready()?;
    thread::sleep(BRIEFLY);
    assert_eq!((stats(client).bytes_in_use, stats(client).bytes_pending), (0, 4096));
    client.collect_garbage()?;
    assert_eq!(stats(client).bytes_pending, 0);
    assert!(client.trim()? > 0);
    assert_eq!(stats(client).bytes_reserved, 0);
    Ok(())
}
