//! Scenarios for abilities that only some backends have: a second device, using host memory in
//! place (aliasing), sharing memory by address (exports), and losing a device. A backend asks for
//! them by naming their groups in [`conformance!`](crate::conformance!).

use std::sync::mpsc;
use std::time::Duration;

use ebbtide::ErrorKind::{DeviceLost, Interrupted, InvalidArgument, Unsupported};
use ebbtide::{Future, Result, interruptible};

use super::memory::stats;
use super::{Case, Losable, Rig, Stall, ramp, values};
use crate::tools::once_waiting;
use crate::{TIMEOUT, Tracked, assert_fails, eventually};

pub fn copies_between_devices_keep_their_order(case: &Case) -> Result<()> {
    for how in Stall::BOTH {
        let Rig { client, a, increase, .. } = &case.rig()?;
        let far = client.device(1)?.stream()?;
        let x = a.put(ramp(0, 1000), [1000])?;
        assert_fails(far.launch(increase, 1000, (&x, 1u32)), InvalidArgument, "copy_to");
        let stall = case.stall(a, how)?;
        a.launch(increase, 1000, (&x, 1u32))?;
        let there = far.copy_of(&x)?;
        a.fill(&x, 0u32)?;
        far.launch(increase, 1000, (&there, 1u32))?;
        let back = there.copy_to(x.memory())?;
        assert_eq!((client.device(1)?.live_arrays()?.len(), client.live_arrays()?.len()), (1, 3));
        drop((x, there, stall));
        assert_eq!(values(&back)?, ramp(2, 1000));
    }
    let Rig { client, a, .. } = &case.rig()?;
    for from in client.device(0)?.addressable_memories() {
        for to in client.device(1)?.addressable_memories() {
            let x = a.with_memory(from.kind())?.put(ramp(0, 1000), [1000])?;
            assert_eq!(values(&x.copy_to(&to)?)?, ramp(0, 1000), "from {from} to {to}");
        }
    }
    Ok(())
}

pub fn an_alias_is_the_owners_memory_until_its_uses_end(case: &Case) -> Result<()> {
    let Rig { client, a, increase, .. } = &case.rig()?;
    let (owner, released) = Tracked::new(ramp(0, 1000));
    let address = owner.0.as_ptr().addr();
    let x = a.alias_mut(owner, [1000])?;
    assert_eq!(
        (x.slice(1..)?.unsafe_buffer_pointer()?, stats(client).bytes_in_use),
        (address + 4, 0)
    );
    let stall = case.stall(a, Stall::Device)?;
    a.launch(increase, 1000, (&x, 1u32))?;
    let copy = a.copy_of(&x)?;
    drop(x);
    std::thread::sleep(Duration::from_millis(20));
    assert!(!released());
    drop(stall);
    assert_eq!(values(&copy)?, ramp(1, 1000));
    eventually("the owner is dropped", released);

    let read_only = a.alias(ramp(0, 4), [4])?.reshape([2, 2])?;
    assert_fails(a.fill(&read_only, 1u32), InvalidArgument, "read-only");
    assert_fails(a.launch(increase, 4, (&read_only, 1u32)), InvalidArgument, "read-only");
    assert_eq!(values(&read_only)?, ramp(0, 4));
    Ok(())
}

pub fn an_alias_is_refused_and_not_copied(case: &Case) -> Result<()> {
    let (owner, released) = Tracked::new(ramp(0, 4));
    assert_fails(case.rig()?.a.alias(owner, [4]), Unsupported, "copy it instead");
    eventually("the owner is dropped", released);
    Ok(())
}

pub fn a_writable_export_follows_earlier_reads(case: &Case) -> Result<()> {
    let Rig { a, b, .. } = &case.rig()?;
    let x = a.put(ramp(0, 4), [4])?;
    x.block_until_ready()?;
    let stall = case.stall(b, Stall::Callback)?;
    let copy = b.copy_of(&x)?;
    once_waiting(|| drop(stall), || x.export())?;
    assert_eq!(values(&copy)?, ramp(0, 4));

    // A callback exports `x` while a read of `x` is queued behind that callback. The export must
    // not wait for the read, which cannot start until the callback returns.
    let stall = case.stall(b, Stall::Callback)?;
    let theirs = x.clone();
    let exported = b.try_call(move || Ok(theirs.export().map(drop)?))?;
    b.copy(&x, &copy)?;
    drop(stall);
    exported.wait()
}

pub fn an_export_waits_for_the_write_and_pins_past_a_delete(case: &Case) -> Result<()> {
    let Rig { client, a, .. } = &case.rig()?;
    let stall = case.stall(a, Stall::Callback)?;
    let x = a.zeros::<u32>([1024])?;
    assert_fails(interruptible(|| true, || x.export()), Interrupted, "");
    let export = once_waiting(|| drop(stall), || x.export())?;
    x.delete();
    client.collect_garbage()?;
    assert_eq!(stats(client).bytes_in_use, 4096);
    drop(export);
    client.collect_garbage()?;
    assert_eq!(stats(client).bytes_in_use + stats(client).bytes_pending, 0);
    Ok(())
}

pub fn a_lost_device_fails_each_future_once_and_keeps_its_memory<T: Losable>(
    case: &Case<T>,
) -> Result<()> {
    let Rig { client, a, b, increase, .. } = &case.rig()?;
    case.expect_quarantine();
    let x = a.zeros::<u32>([1024])?;
    let early = x.ready()?;
    early.wait()?;
    let stall = case.stall(a, Stall::Device)?;
    let (owner, released) = Tracked::new(ramp(0, 1024));
    let lent = a.put_lent(owner, [1024])?;
    // A backend may have copied the data at once. If it has not, the lost device may still be
    // reading it, so the owner must live until the client is closed.
    let borrowed_by_device = !released();
    let mut futures = Vec::<Future>::new();
    for _ in 0..25 {
        futures.extend([a.launch(increase, 1024, (&x, 1u32))?, b.copy(&lent, &x)?, b.call(|| ())?]);
        futures.push(x.read::<u32>()?.future().clone());
    }
    let (sender, outcomes) = mpsc::channel();
    for (index, future) in futures.iter().enumerate() {
        let sender = sender.clone();
        future.on_ready(move |result| _ = sender.send((index, result.map_err(|it| it.kind()))));
    }
    drop(sender);

    case.target.lose();
    let mut outcomes: Vec<_> = outcomes.iter().collect();
    outcomes.sort_by_key(|&(index, _)| index);
    assert_eq!(outcomes, (0..100).map(|index| (index, Err(DeviceLost))).collect::<Vec<_>>());
    for refused in [a.zeros::<u32>([1]).err(), x.to_vec::<u32>().err(), b.synchronize().err()] {
        assert_fails(refused.map_or(Ok(()), Err), DeviceLost, "");
    }
    assert_fails(client.synchronize(), DeviceLost, "");
    drop((x, lent, stall));
    client.trim()?;
    assert!(stats(client).bytes_pending >= 4096 && released() != borrowed_by_device);

    client.close(TIMEOUT)?;
    assert!(released());
    assert_fails(futures[0].wait(), DeviceLost, "");
    early.wait()
}
