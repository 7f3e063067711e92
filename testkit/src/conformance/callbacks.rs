//! Scenarios about host callbacks and destructors. Such user code may call back into the runtime,
//! and must never hang it.
//!
//! Work is *behind* a callback if it cannot start until the callback returns: it is later on the
//! same stream, or depends on work that is. A callback that waits for such work gets
//! `WouldDeadlock`.

use std::error::Error as _;
use std::sync::{Arc, Barrier, Mutex, mpsc};

use ebbtide::ErrorKind::{CallbackFailed, OutOfMemory, WouldDeadlock};
use ebbtide::{Array, Future, Result, Stream};

use super::{Case, Rig, Stall, ramp, values};
use crate::tools::once_waiting;
use crate::{Gate, TIMEOUT, Tracked, assert_fails, on_drop};

/// Runs `callback` on `stream`, and returns a function that waits for its result.
fn call_for_result<R: Send + 'static>(
    stream: &Stream,
    callback: impl FnOnce() -> R + Send + 'static,
) -> Result<impl FnOnce() -> R> {
    let (sender, receiver) = mpsc::channel();
    stream.call(move || _ = sender.send(callback()))?;
    Ok(move || receiver.recv_timeout(TIMEOUT).expect("the callback hangs"))
}

pub fn callbacks_run_in_stream_order(case: &Case) -> Result<()> {
    let Rig { a, increase, .. } = &case.rig()?;
    let x = a.zeros::<u32>([1])?;
    let seen = Arc::new(Mutex::new(Vec::new()));
    for _ in 0..50 {
        a.launch(increase, 1, (&x, 1u32))?;
        let snapshot = a.copy_of(&x)?;
        let seen = seen.clone();
        a.try_call(move || {
            assert!(snapshot.is_ready()?);
            seen.lock().unwrap().extend(snapshot.to_vec::<u32>()?);
            Ok(())
        })?;
    }
    a.synchronize_timeout(TIMEOUT)?;
    assert_eq!(*seen.lock().unwrap(), ramp(1, 50));
    Ok(())
}

pub fn blocked_callbacks_delay_only_their_dependants(case: &Case) -> Result<()> {
    const STREAMS: usize = 24;
    let Rig { client, .. } = &case.rig()?;
    // No callback returns until all have started, so each needs a thread of its own.
    let all_running = Arc::new(Barrier::new(STREAMS));
    let meet = |_| {
        let all_running = all_running.clone();
        client.stream()?.call(move || _ = all_running.wait())
    };
    Future::join((0..STREAMS).map(meet).collect::<Result<Vec<_>>>()?).wait_timeout(TIMEOUT)
}

pub fn a_failed_callback_is_reported_once_and_the_stream_goes_on(case: &Case) -> Result<()> {
    let Rig { client, a, b, .. } = &case.rig()?;
    let seen = a.try_call(|| Err(std::fmt::Error.into()))?.wait().unwrap_err();
    assert!(
        seen.kind() == CallbackFailed && seen.source().is_some_and(|it| it.is::<std::fmt::Error>())
    );
    a.synchronize()?;
    a.call(|| panic!("on purpose"))?;
    assert_eq!(values(&a.zeros::<u32>([2])?)?, [0; 2]);
    b.synchronize()?;
    assert_fails(client.synchronize(), CallbackFailed, "panicked: on purpose");
    a.synchronize().and(client.synchronize())
}

/// Does what user code must be able to do: allocates, drops, and reads an array on another stream.
fn use_the_runtime(other: &Stream, array: &Array) -> Result<Vec<u32>> {
    drop(other.zeros::<u32>([4096])?);
    other.client().trim()?;
    other.copy_of(array)?.to_vec()
}

pub fn callbacks_and_destructors_may_use_the_runtime(case: &Case) -> Result<()> {
    let Rig { client, a, b, .. } = &case.rig()?;
    let (sender, results) = mpsc::channel();
    let work = || {
        let b = b.clone();
        let x = b.put(ramp(0, 8), [8]).unwrap();
        let sender = sender.clone();
        move || {
            let read = use_the_runtime(&b, &x);
            _ = sender.send((read, b.client().collect_garbage()));
        }
    };
    let check = || {
        let (read, collected) = results.recv_timeout(TIMEOUT).expect("user code hangs");
        assert_eq!(read.unwrap(), ramp(0, 8));
        assert!(
            collected.as_ref().err().is_none_or(|it| it.kind() == WouldDeadlock),
            "{collected:?}"
        );
    };
    // The same work runs in four places: a callback, the destructor of lent host data, the
    // destructor of a value that a callback captured, and a future's `on_ready` handler.
    a.call(work())?;
    check();
    drop(a.put_lent(Tracked(ramp(0, 8), Box::new(on_drop(work()))), [8])?);
    check();
    let unused = on_drop(work());
    a.call(move || _ = &unused)?;
    check();
    let on_ready = work();
    client.zeros::<u32>([8])?.ready()?.on_ready(move |_| on_ready());
    check();
    Ok(())
}

pub fn a_callback_cannot_wait_for_what_is_behind_it(case: &Case) -> Result<()> {
    let Rig { client, a, b, .. } = &case.rig()?;
    let own = a.clone();
    let (sender, receiver) = mpsc::channel::<Array>();
    let waits = call_for_result(a, move || {
        let behind = receiver.recv().unwrap();
        [
            own.zeros::<u32>([1]).unwrap().block_until_ready(),
            own.synchronize(),
            own.client().synchronize(),
            behind.to_vec::<u32>().map(drop),
            behind.read::<u32>().unwrap().wait().map(drop),
        ]
    })?;
    // This array is behind the callback only indirectly, through held work on two other streams.
    let behind = client.stream()?.copy_of(&b.copy_of(&a.zeros::<u32>([4])?)?)?;
    sender.send(behind.clone()).unwrap();
    waits().into_iter().for_each(|wait| assert_fails(wait, WouldDeadlock, "cannot finish until"));
    assert_eq!(values(&behind)?, [0; 4]);
    Ok(())
}

pub fn callbacks_that_wait_crosswise_do_not_hang(case: &Case) -> Result<()> {
    let one = case.rig()?;
    let two = case.rig()?;
    // Each callback waits for the other's stream: first within one client, and then across two.
    for (a, b) in [(&one.a, &one.b), (&one.a, &two.a)] {
        let gate = Gate::default();
        let wait_for = |other: &Stream| {
            let other = other.clone();
            let pass = gate.pass();
            move || {
                pass();
                other.synchronize()
            }
        };
        let answers = [call_for_result(a, wait_for(b))?, call_for_result(b, wait_for(a))?];
        drop(gate);
        let errors: Vec<_> =
            answers.into_iter().filter_map(|it| Some(it().err()?.kind())).collect();
        assert!(
            !errors.is_empty() && errors.iter().all(|&kind| kind == WouldDeadlock),
            "{errors:?}"
        );
    }
    Ok(())
}

pub fn a_callback_may_launch_into_a_full_queue(case: &Case) -> Result<()> {
    let Rig { a, increase, .. } = &case.rig_with(|it| it.run_ahead_commands(4))?;
    let x = a.zeros::<u32>([1])?;
    let own = a.clone();
    let kernel = increase.clone();
    let target = x.clone();
    let launched = call_for_result(a, move || {
        (0..100).try_for_each(|_| own.launch(&kernel, 1, (&target, 1u32)).map(drop))
    })?;
    launched()?;
    assert_eq!(values(&x)?, [100]);
    Ok(())
}

pub fn a_callback_does_not_wait_for_frees_behind_it(case: &Case) -> Result<()> {
    let Rig { a, b, .. } = &case.rig_with(|it| it.memory_limit(1 << 20))?;
    let gate = Gate::default();
    let other = b.clone();
    let pass = gate.pass();
    let allocation = call_for_result(a, move || {
        pass();
        other.empty::<u8>([700_000])
    })?;
    drop((a.zeros::<u8>([700_000])?, gate));
    assert_fails(allocation(), OutOfMemory, "pending");
    b.zeros::<u8>([700_000])?.block_until_ready()
}

pub fn a_callback_may_wait_for_stalled_work_that_is_not_behind_it(case: &Case) -> Result<()> {
    let Rig { a, b, .. } = &case.rig()?;
    let stall = case.stall(b, Stall::Callback)?;
    let x = b.zeros::<u32>([4])?;
    let read = call_for_result(a, move || once_waiting(|| drop(stall), || x.to_vec::<u32>()))?;
    assert_eq!(read()?, [0; 4]);
    Ok(())
}
