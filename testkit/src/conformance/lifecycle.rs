//! Scenarios about shutting down: dropping or closing a client, and exiting the process, while work
//! is still queued.

use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use ebbtide::{Array, ErrorKind, Result};

use super::{Case, Rig, Stall, ramp, values};
use crate::{TIMEOUT, Tracked, assert_fails, eventually};

pub fn queued_work_finishes_after_every_handle_is_dropped(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let (owner, released) = Tracked::new(ramp(0, 1024));
        let stream = case.builder().build()?.stream()?;
        let stall = case.stall(&stream, how)?;
        let copied = stream.copy_of(&stream.put_lent(owner, [1024])?)?.ready()?;
        let called = stream.call(|| ())?;
        drop(stream);
        assert!(!copied.is_ready() && !called.is_ready());
        drop(stall);
        copied.wait_timeout(TIMEOUT).and(called.wait_timeout(TIMEOUT))?;
        eventually("the owner is dropped", released);
    }
    Ok(())
}

pub fn close_refuses_new_work_and_waits_for_the_old(case: &Case) -> Result<()> {
    let Rig { client, a, .. } = &case.rig()?;
    let stall = case.stall(a, Stall::Callback)?;
    let x = a.copy_of(&a.put(ramp(0, 8), [8])?)?;
    let read = x.read::<u32>()?;
    let (sender, receiver) = mpsc::channel();
    let inside = x.clone();
    let own = client.clone();
    a.call(move || _ = sender.send((inside.to_vec::<u32>(), own.close(TIMEOUT))))?;
    assert_fails(client.close(Duration::from_millis(10)), ErrorKind::Timeout, "");
    for refused in [a.zeros::<u32>([1]).err(), x.to_vec::<u32>().err(), client.stream().err()] {
        assert_fails(refused.map_or(Ok(()), Err), ErrorKind::Closed, "closed");
    }
    drop((x, stall));
    client.close(TIMEOUT)?;
    let (seen, closed) = receiver.try_recv().expect("the callback has run");
    assert_eq!((seen?, read.wait()?), (ramp(0, 8), ramp(0, 8)));
    assert_fails(closed, ErrorKind::WouldDeadlock, "shutdown");
    Ok(())
}

pub fn an_array_keeps_its_client_running(case: &Case) -> Result<()> {
    let x = case.builder().build()?.put(ramp(0, 8), [8])?;
    assert_eq!(values(&x.copy_to(x.memory())?)?, ramp(0, 8));
    Ok(())
}

/// This scenario runs itself again in a child process, which exits in the middle of its work.
pub fn the_process_exits_with_global_arrays_and_queued_work(case: &Case) -> Result<()> {
    const STATUS: &str = "exiting with work queued";
    static GLOBAL: OnceLock<Array> = OnceLock::new();

    // An exit abandons work on purpose, which a sanitizer would call a leak.
    let Some(output) = crate::in_child(&[("ASAN_OPTIONS", "detect_leaks=0")]) else {
        let Rig { client, a, b, increase, .. } = &case.rig()?;
        let x = GLOBAL.get_or_init(|| a.zeros::<u32>([4096]).unwrap());
        let busy = client.stream()?;
        let _stall = case.stall(a, Stall::Callback)?;
        a.launch(increase, 4096, (x, 1u32))?;
        b.copy_of(x)?;
        // This callback is behind the stall, so the exit must cancel it and not run it.
        b.call(|| std::process::abort())?;
        for _ in 0..300 {
            busy.launch(increase, 1 << 16, (&busy.put(ramp(0, 1 << 16), [1 << 16])?, 1u32))?;
        }
        println!("{STATUS}");
        std::process::exit(0);
    };
    let reached = String::from_utf8_lossy(&output.stdout).contains(STATUS);
    assert!(output.status.success() && reached, "{output:?}");
    Ok(())
}
