//! Tests of the engine that need the simulator, because they inject faults or look at which
//! commands and waits reach the driver.
#![cfg(not(ebbtide_loom))]

use std::ops::Range;

use ebbtide::ErrorKind::{
    CallbackFailed, DeviceLost, Driver, KernelFailed, LimitExceeded, OutOfMemory,
};
use ebbtide::{Client, CollectorKind, Future, MemoryKind, Result, Source, interruptible};
use ebbtide_testkit::{Fault, Gate, Sim, SimOptions, TIMEOUT, assert_fails, eventually};

fn start(options: SimOptions) -> (Sim, Client) {
    let sim = Sim::new(options);
    let client = sim.builder().build().unwrap();
    (sim, client)
}

fn manual() -> SimOptions {
    SimOptions::new().manual(true)
}

fn discrete() -> SimOptions {
    SimOptions::new().discrete(true)
}

#[test]
fn a_wait_that_is_implied_is_skipped() -> Result<()> {
    let (sim, client) = start(manual());
    let a = client.stream()?;
    let b = client.stream()?;
    let x = a.zeros::<u8>([8])?;
    let y = a.zeros::<u8>([8])?;
    // The first copy waits for the later of the two fills, which implies the earlier one. So the
    // five commands need only one wait.
    let _copies = [b.copy_of(&y)?, b.copy_of(&x)?, b.copy_of(&y)?];
    assert_eq!((sim.submissions(), sim.waits()), (5, 1));
    sim.run();
    Ok(())
}

#[test]
fn work_behind_a_callback_does_not_reach_the_driver_even_through_other_streams() -> Result<()> {
    let (sim, client) = start(SimOptions::default());
    let first = client.stream()?;
    let gate = Gate::default();
    first.call(gate.pass())?;
    let mut x = first.zeros::<u8>([8])?;
    for _ in 0..300 {
        x = client.stream()?.copy_of(&x)?;
    }
    assert_eq!(sim.submissions(), 0);
    drop(gate);
    x.ready()?.wait_timeout(TIMEOUT)?;
    assert_eq!((sim.submissions(), sim.take_violations()), (301, vec![]));
    Ok(())
}

#[test]
fn a_failure_follows_the_data_until_it_is_overwritten() -> Result<()> {
    for (fault, held) in
        [Fault::Submit, Fault::Execute].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let (sim, client) = start(SimOptions::new().manual(!held));
        let a = client.stream()?;
        let b = client.stream()?;
        let gate = Gate::default();
        if held {
            a.call(gate.pass())?;
        }
        sim.inject(fault);
        let x = a.zeros::<u8>([8])?;
        let y = b.copy_of(&x)?;
        let unrelated = b.zeros::<u8>([8])?;
        b.fill(&x.slice(..4)?, 1u8)?;
        let partly = b.copy_of(&x)?;
        b.fill(&x, 2u8)?;
        drop(gate);
        sim.run();
        assert_fails(b.synchronize(), Driver, "injected");
        client.synchronize()?;
        for failed in [y.to_vec::<u8>(), partly.to_vec(), a.copy_of(&y)?.to_vec()] {
            assert_fails(failed, Driver, "injected");
        }
        assert_eq!((unrelated.to_vec::<u8>()?, x.to_vec::<u8>()?), (vec![0; 8], vec![2; 8]));
    }
    Ok(())
}

#[test]
fn a_failure_crosses_devices_and_a_forgotten_read_does_not_swallow_it() -> Result<()> {
    let (_sim, client) = start(discrete());
    let broken =
        client.kernel(Source::closure("broken", |_: Range<usize>, _: &mut [u8]| panic!("no")))?;
    let x = client.empty::<u8>([8])?;
    client.current_stream()?.launch(&broken, 1, &x)?;
    let read = x.read::<u8>()?;
    let far = client.device(1)?.stream()?.copy_of(&x)?;
    eventually("the read has ended", || read.future().is_ready());
    assert_fails(client.synchronize(), KernelFailed, "`broken` panicked: no");
    client.synchronize()?;
    assert_fails(far.to_vec::<u8>(), KernelFailed, "`broken`");
    Ok(())
}

#[test]
fn a_recycled_stream_reports_its_own_failures_and_not_its_last_users() -> Result<()> {
    let (_sim, client) = start(SimOptions::default());
    for _ in 0..100 {
        let failed = client.stream()?.try_call(|| Err("old".into()))?;
        eventually("it has failed", || failed.is_ready());
    }
    let stream = client.stream()?;
    stream.try_call(|| Err("new".into()))?;
    assert_fails(stream.synchronize(), CallbackFailed, "new");
    stream.synchronize()?;
    assert_fails(client.synchronize(), CallbackFailed, "old");
    Ok(())
}

#[test]
fn each_device_has_its_own_limit_on_streams() -> Result<()> {
    let (_sim, client) = start(manual());
    let mut streams = (0..4096).map(|_| client.stream()).collect::<Result<Vec<_>>>()?;
    assert_fails(client.stream(), LimitExceeded, "4096 streams");
    client.device(1)?.stream()?;
    streams.pop();
    client.stream().map(drop)
}

#[test]
fn a_refusal_by_the_driver_changes_nothing() -> Result<()> {
    let (sim, client) = start(SimOptions::default());
    let x = client.put([1u8, 2], [2])?;
    sim.inject(Fault::Queue);
    assert_fails(client.current_stream()?.fill(&x, 0u8), Driver, "making a queue");
    sim.inject(Fault::Allocate);
    assert_eq!(client.zeros::<u8>([30 << 20])?.size(), 30 << 20);
    assert_eq!(x.copy_to(x.memory())?.to_vec::<u8>()?, [1, 2]);
    Ok(())
}

#[test]
fn a_full_driver_gets_back_the_cache_of_other_spaces() -> Result<()> {
    let (sim, client) = start(SimOptions::default());
    sim.set_memory_cap(50 << 20);
    client.current_stream()?.with_memory(MemoryKind::PinnedHost)?.empty::<u8>([40 << 20])?;
    let _kept = client.empty::<u8>([40 << 20])?;
    assert_fails(client.empty::<u8>([40 << 20]), OutOfMemory, "the simulator is full");
    Ok(())
}

#[test]
fn staging_memory_is_bounded_whatever_the_size_of_the_transfer() -> Result<()> {
    let (_sim, client) = start(discrete());
    let data: Vec<u32> = (0..25_000_001).collect();
    assert!(client.put(&data, [data.len()])?.to_vec::<u32>()? == data);
    let staging = client.device(0)?.memory(MemoryKind::PinnedHost)?.stats()?;
    assert!(
        staging.peak_bytes_in_use <= 12 << 20 && staging.peak_bytes_reserved <= 32 << 20,
        "{staging:?}"
    );
    Ok(())
}

#[test]
fn a_read_does_not_wait_for_staging_memory_that_is_held_behind_it() -> Result<()> {
    let (_sim, client) = start(discrete().capacity(1 << 20));
    let stream = client.stream()?;
    let gate = Gate::default();
    let data = vec![1u8; 64 << 10];
    stream.call(gate.pass())?;
    let x = stream.zeros::<u8>([data.len()])?;
    let read = x.read::<u8>()?;
    let writes = (0..16).map(|_| stream.write(&x, &data)).collect::<Result<Vec<_>>>()?;
    drop(gate);
    Future::join(writes).wait_timeout(TIMEOUT)?;
    assert_fails(read.wait(), OutOfMemory, "pinned_host");
    Ok(())
}

#[test]
fn a_loss_in_the_middle_of_a_staged_read_hangs_nothing() -> Result<()> {
    let (sim, client) = start(discrete().manual(true));
    let read = client.empty::<u8>([8])?.read::<u8>()?;
    eventually("the copy is submitted", || sim.submissions() == 1);
    sim.lose_device(0);
    assert_fails(read.wait(), DeviceLost, "");
    let deadline = std::time::Instant::now() + TIMEOUT;
    let collected =
        interruptible(|| std::time::Instant::now() > deadline, || client.collect_garbage());
    assert_fails(collected, DeviceLost, "");
    client.close(TIMEOUT)?;
    sim.assert_clean();
    Ok(())
}

#[test]
fn a_lost_device_leaves_the_others_working() -> Result<()> {
    let (sim, client) = start(manual());
    let near = client.stream()?;
    let far = client.device(1)?.stream()?;
    let shared = far.put([7u8], [1])?;
    let lost = near.copy_of(&shared)?;
    let dependent = far.copy_of(&lost)?;
    sim.inject(Fault::LostAtSubmit);
    assert_fails(near.zeros::<u8>([1])?.block_until_ready(), DeviceLost, "at submission");
    assert_fails(dependent.block_until_ready(), DeviceLost, "");
    // The lost device may still be reading `shared`, so its memory can be neither overwritten nor
    // reused.
    assert_fails(far.fill(&shared, 0u8)?.wait(), DeviceLost, "");
    drop(shared);
    let fresh = far.zeros::<u8>([1])?;
    sim.run();
    assert_eq!(fresh.to_vec::<u8>()?, [0]);
    assert_eq!((far.device().memory_stats()?.bytes_pending, sim.take_violations()), (64, vec![]));
    Ok(())
}

#[test]
fn an_exported_block_is_reused_only_after_the_whole_device_is_synchronised() -> Result<()> {
    let (sim, client) = start(discrete().manual(true));
    let x = client.zeros::<u8>([8])?;
    // An export of device memory waits only until the last write has been submitted, not until it
    // has completed.
    let export = x.export()?;
    assert!(!x.is_ready()?);
    sim.run();
    drop(x);
    client.collect_garbage()?;
    assert_eq!(sim.device_synchronizations(), 0);
    drop(export);
    client.collect_garbage()?;
    assert_eq!(sim.device_synchronizations(), 1);
    Ok(())
}

#[test]
fn settings_change_at_run_time_and_the_side_stream_is_reachable() -> Result<()> {
    let (_sim, client) = start(SimOptions::default());
    let device = client.device(0)?;
    let mut settings = client.gc_settings()?;
    let collectors = || {
        device.addressable_memories().iter().map(|it| it.collector()).collect::<Result<Vec<_>>>()
    };
    use CollectorKind::{DefaultStream, Immediate, SideStream, StreamOrdered};
    assert_eq!(collectors()?, [StreamOrdered, Immediate, Immediate]);
    settings.fast = false;
    client.set_gc_settings(settings)?;
    assert_eq!(collectors()?, [DefaultStream, Immediate, Immediate]);
    settings.collector = Some(SideStream);
    client.set_gc_settings(settings)?;

    let gate = Gate::default();
    device.side_stream()?.call(gate.pass())?;
    client.zeros::<u8>([64])?.block_until_ready()?;
    assert_eq!(device.memory_stats()?.bytes_pending, 64);
    drop(gate);
    eventually("the side stream releases", || device.memory_stats().unwrap().bytes_pending == 0);
    Ok(())
}
