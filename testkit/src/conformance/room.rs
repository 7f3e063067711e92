//! Scenarios about waiting for room in a stream, or for memory, without blocking a thread.

use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Waker};
use std::thread;

use ebbtide::ErrorKind::{Closed, InvalidArgument, LimitExceeded, OutOfMemory};
use ebbtide::{Result, Threshold, interruptible};
use pollster::block_on;

use super::memory::{BRIEFLY, stats};
use super::{Case, Rig, Stall};
use crate::{TIMEOUT, assert_fails};

const MIB: usize = 1 << 20;

/// Whether `wait` is unfinished, both now and a moment later.
fn stays_pending(wait: &mut (impl Future + Unpin)) -> bool {
    let mut is_pending =
        || Pin::new(&mut *wait).poll(&mut Context::from_waker(Waker::noop())).is_pending();
    is_pending() && {
        thread::sleep(BRIEFLY);
        is_pending()
    }
}

/// Runs `call`, which fails with `Interrupted` if it blocks.
fn without_blocking<R>(call: impl FnOnce() -> Result<R>) -> Result<R> {
    interruptible(|| true, call)
}

pub fn a_task_can_wait_for_room_in_a_full_stream(case: &Case) -> Result<()> {
    /// The default bound on a stream's unfinished commands.
    const BOUND: u64 = 1024;
    let Rig { client, a, .. } = &case.rig()?;
    let stall = case.stall(a, Stall::Callback)?;
    // The failure of the work in the way is not the waiter's.
    (2..BOUND).try_for_each(|_| a.try_call(|| Err("planned".into())).map(drop))?;
    block_on(a.until_room(1, 0))?;
    assert!(stays_pending(&mut a.until_room(2, 0)));
    without_blocking(|| a.mark())?;
    let mut one = a.until_room(1, 0);
    let mut all = a.until_room(BOUND, 0);
    assert!(stays_pending(&mut one) && stays_pending(&mut all));
    assert!(stays_pending(&mut a.until_memory(4)));
    let full = a.clone();
    let in_callback = client.stream()?.try_call(move || Ok(block_on(full.until_room(1, 0))?))?;
    in_callback.wait_timeout(TIMEOUT)?;

    drop(stall);
    block_on(one).and(block_on(all))?;
    let stall = case.stall(a, Stall::Callback)?;
    without_blocking(|| (1..BOUND).try_for_each(|_| a.mark().map(drop)))?;
    drop(stall);
    assert_fails(block_on(a.until_room(BOUND + 1, 0)), InvalidArgument, "1025 commands");
    client.close(TIMEOUT)?;
    assert_fails(block_on(a.until_room(1, 0)), Closed, "");
    Ok(())
}

pub fn a_task_can_wait_for_the_bound_in_bytes(case: &Case) -> Result<()> {
    let Rig { a, .. } = &case.rig_with(|it| it.run_ahead_bytes(1000))?;
    let stall = case.stall(a, Stall::Callback)?;
    a.zeros::<u8>([600])?;
    block_on(a.until_room(1, 400))?;
    let mut wait = a.until_room(1, 401);
    assert!(stays_pending(&mut wait));
    drop(stall);
    block_on(wait).and(block_on(a.until_room(1, u64::MAX)))
}

pub fn a_task_can_wait_for_the_memory_of_dropped_arrays(case: &Case) -> Result<()> {
    for (how, threshold) in Stall::BOTH.into_iter().zip([Threshold::Bytes(0), Threshold::Off]) {
        let Rig { client, a, b, .. } =
            &case.rig_with(|it| it.memory_limit(10 * MIB as u64).gc_threshold(threshold))?;
        let stall = case.stall(b, how)?;
        drop(b.zeros::<u8>([6 * MIB])?);
        let mut first = a.until_memory(6 * MIB as u64);
        let mut second = a.until_memory(6 * MIB as u64);
        assert!(stays_pending(&mut first) && stays_pending(&mut second));
        assert_fails(block_on(a.until_memory(11 * MIB as u64)), OutOfMemory, "");
        assert_fails(block_on(a.until_memory(u64::MAX)), LimitExceeded, "");
        drop(stall);
        block_on(first)?;
        let taken = without_blocking(|| a.empty::<u8>([6 * MIB]))?;
        // The second waiter looks again, and so finds that the first has taken the memory.
        assert_fails(block_on(second), OutOfMemory, "");
        drop(taken);
        client.collect_garbage()?;
    }
    Ok(())
}

pub fn a_task_that_waits_for_memory_notices_a_later_drop(case: &Case) -> Result<()> {
    let Rig { a, b, .. } = &case.rig_with(|it| it.memory_limit(10 * MIB as u64))?;
    let _for_ever = case.stall(b, Stall::Callback)?;
    drop(b.zeros::<u8>([4 * MIB])?);
    let live = a.empty::<u8>([4 * MIB])?;
    let mut wait = a.until_memory(4 * MIB as u64);
    assert!(stays_pending(&mut wait));
    drop(live);
    block_on(wait)
}

pub fn a_task_can_wait_while_a_busy_array_is_spilled(case: &Case) -> Result<()> {
    let Rig { client, a, b, .. } = &case.rig_with(|it| it.memory_limit(MIB as u64).spill(true))?;
    let stall = case.stall(b, Stall::Callback)?;
    let busy = b.zeros::<u8>([MIB / 4 * 3])?;
    let mut wait = a.until_memory(MIB as u64 / 2);
    assert!(stays_pending(&mut wait));
    drop(stall);
    block_on(wait)?;
    assert_eq!(stats(client).bytes_spilled, busy.size_in_bytes() as u64);
    without_blocking(|| a.empty::<u8>([MIB / 2]))?;
    assert!(busy.to_vec::<u8>()?.iter().all(|&it| it == 0));
    Ok(())
}
