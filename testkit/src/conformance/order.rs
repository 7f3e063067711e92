//! Scenarios about the order of work on different streams. Commands that use the same array must
//! take effect in the order in which they were issued, with no explicit wait by the user.

use std::thread;
use std::time::Duration;

use ebbtide::{ErrorKind, Future, Result, with_execution_stream_id};

use super::{Case, Rig, Stall, ramp, values};
use crate::{TIMEOUT, assert_fails};

const N: usize = 1000;

/// Checks that work on a new stream finishes while a callback stalls another stream. It checks
/// nothing for [`Stall::Device`], since a busy device may delay all its streams.
fn unrelated_work_finishes(rig: &Rig, how: Stall) -> Result<()> {
    if how == Stall::Callback {
        let stream = rig.client.stream()?;
        let x = stream.zeros::<u32>([N])?;
        stream.launch(&rig.increase, N, (&x, 3u32))?;
        assert_eq!(values(&x)?, [3; N]);
    }
    Ok(())
}

pub fn a_stalled_reader_of_a_slice_sees_it_after_every_handle_is_dropped(
    case: &Case,
) -> Result<()> {
    for how in Stall::BOTH {
        let rig @ Rig { a, b, .. } = &case.rig()?;
        let x = a.put(ramp(0, 2 * N), [2 * N])?;
        let out = b.empty::<u32>([N])?;
        let stall = case.stall(b, how)?;
        let slice = x.slice(N..)?;
        let read = b.launch(&rig.add, N, (&slice, &slice, &out))?;
        drop((x, slice));
        // If the dropped array's memory were reused early, one of these fills would overwrite it.
        let mut overwrites = Vec::new();
        for _ in 0..8 {
            overwrites.push(a.fill(&a.empty::<u32>([2 * N])?, u32::MAX)?);
        }
        if how == Stall::Callback {
            Future::join(overwrites).wait_timeout(TIMEOUT)?;
        }
        unrelated_work_finishes(rig, how)?;
        assert!(!read.is_ready());
        drop(stall);
        assert_eq!(values(&out)?, ramp(N as u32, N).iter().map(|x| 2 * x).collect::<Vec<_>>());
    }
    Ok(())
}

pub fn a_write_waits_for_every_reader(case: &Case) -> Result<()> {
    for (how, stalled_reads_first) in
        Stall::BOTH.into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let rig @ Rig { a, b, .. } = &case.rig()?;
        let c = rig.client.stream()?;
        let x = a.put(ramp(0, N), [N])?;
        let stall = case.stall(b, how)?;
        let readers = if stalled_reads_first { [b, &c] } else { [&c, b] };
        let copies = [readers[0].copy_of(&x)?, readers[1].copy_of(&x)?];
        let write = a.fill(&x, 7u32)?;
        unrelated_work_finishes(rig, how)?;
        assert_fails(write.wait_timeout(Duration::from_millis(20)), ErrorKind::Timeout, "");
        drop(stall);
        assert_eq!([values(&copies[0])?, values(&copies[1])?], [ramp(0, N), ramp(0, N)]);
        assert_eq!(values(&x)?, [7; N]);
    }
    Ok(())
}

pub fn a_second_read_sees_a_write_in_between(case: &Case) -> Result<()> {
    for (how, stall_writer) in Stall::BOTH.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let rig @ Rig { a, b, .. } = &case.rig()?;
        let x = a.put(ramp(0, N), [N])?;
        let stall = case.stall(if stall_writer { a } else { b }, how)?;
        let before = b.copy_of(&x)?;
        a.launch(&rig.increase, N, (&x, 5u32))?;
        let after = b.copy_of(&x)?;
        unrelated_work_finishes(rig, how)?;
        assert!(!after.is_ready()?);
        drop(stall);
        assert_eq!((values(&before)?, values(&after)?), (ramp(0, N), ramp(5, N)));
    }
    Ok(())
}

pub fn a_read_back_has_the_value_at_its_call(case: &Case) -> Result<()> {
    let Rig { a, b, increase, .. } = &case.rig()?;
    let x = a.put(ramp(0, N), [N])?;
    let stall = case.stall(a, Stall::Callback)?;
    a.launch(increase, N, (&x, 1u32))?;
    let read = x.read::<u32>()?;
    b.fill(&x, 9u32)?;
    drop((x, stall));
    assert_eq!(pollster::block_on(read)?, ramp(1, N));
    Ok(())
}

pub fn a_recycled_block_keeps_its_old_uses_on_another_stream(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let Rig { a, b, .. } = &case.rig()?;
        let x = a.put(ramp(0, N), [N])?;
        let kept = a.empty::<u32>([N])?;
        let stall = case.stall(a, how)?;
        a.copy(&x, &kept)?;
        drop(x);
        let recycled = a.empty::<u32>([N])?;
        b.fill(&recycled, 1u32)?;
        thread::sleep(Duration::from_millis(10));
        drop(stall);
        assert_eq!((values(&kept)?, values(&recycled)?), (ramp(0, N), vec![1; N]));
    }
    Ok(())
}

pub fn threads_that_submit_crosswise_lose_no_update(case: &Case) -> Result<()> {
    let Rig { a, b, add, increase, .. } = &case.rig()?;
    let x = a.zeros::<u32>([16])?;
    let y = b.zeros::<u32>([16])?;
    let work = |stream: &ebbtide::Stream, first, second| -> Result<()> {
        for round in 0..500 {
            stream.launch(increase, 16, (first, 1u32))?;
            stream.launch(add, 16, (first, second, &stream.empty::<u32>([16])?))?;
            stream.launch(increase, 16, (second, 2u32))?;
            if round % 50 == 0 {
                stream.call(|| ())?;
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| work(b, &y, &x));
        work(a, &x, &y).and(other.join().unwrap())
    })?;
    assert_eq!((values(&x)?, values(&y)?), (vec![1500; 16], vec![1500; 16]));
    Ok(())
}

pub fn a_stream_can_wait_for_a_future_of_another_client(case: &Case) -> Result<()> {
    let ours = case.rig()?;
    let theirs = case.rig()?;
    let stall = case.stall(&theirs.a, Stall::Callback)?;
    ours.a.wait_for(&theirs.a.call(|| ())?)?;
    let x = ours.a.zeros::<u32>([N])?;
    assert_fails(x.ready()?.wait_timeout(Duration::from_millis(20)), ErrorKind::Timeout, "");
    drop(stall);
    assert_eq!(values(&x)?, [0; N]);
    Ok(())
}

pub fn each_execution_stream_id_has_its_own_stream(case: &Case) -> Result<()> {
    let Rig { client, .. } = &case.rig()?;
    let stall =
        with_execution_stream_id(7, || case.stall(&client.current_stream()?, Stall::Callback))?;
    let zeros_on = |id| with_execution_stream_id(id, || client.zeros::<u32>([N]));
    let stalled = thread::scope(|scope| scope.spawn(|| zeros_on(7)).join().unwrap())?;
    for free in [zeros_on(8)?, client.zeros::<u32>([N])?] {
        assert_eq!(values(&free)?, [0; N]);
    }
    assert!(!stalled.is_ready()?);
    drop(stall);
    assert_eq!(values(&stalled)?, [0; N]);
    Ok(())
}
