//! Tests of defragmenting and spilling, on the simulator.
//!
//! The conformance suite runs its slow scenarios about moves under the stream-ordered collector
//! only, so this file runs them under the other three. The remaining tests need injected faults, a
//! manual clock or a particular layout of memory.
#![cfg(not(ebbtide_loom))]

use std::ops::Range;

use ebbtide::{Client, ErrorKind, Result, Source, Stream, interruptible};
use ebbtide_testkit::conformance::moves::{self, check, numbered, scattered, stats};
use ebbtide_testkit::conformance::{CollectorKind, Simulated, run, values};
use ebbtide_testkit::{Fault, Sim, SimOptions, TIMEOUT, assert_fails};

/// Makes a test of each named scenario of `conformance::moves`.
macro_rules! scenarios {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let name = concat!(module_path!(), "::", stringify!($name));
            run::<Simulated<false>>(name, CollectorKind::SideStream, |it| moves::$name(it));
            run::<Simulated<true>>(name, CollectorKind::Immediate, |it| moves::$name(it));
            run::<Simulated<true>>(name, CollectorKind::DefaultStream, |it| moves::$name(it));
        }
    )*};
}

scenarios! {
    a_full_pool_with_every_other_block_freed_has_room_for_one_large_array
    a_large_block_that_others_have_split_can_be_had_again
    defragmenting_returns_the_holes_and_follows_earlier_work
    defragmenting_does_not_wait_for_a_stalled_stream_or_for_its_caller
    an_allocation_moves_other_arrays_and_does_not_wait_for_a_stalled_stream
    threads_work_on_while_their_arrays_move
    cold_arrays_spill_and_unchanged_ones_are_copied_out_once
    a_sweep_a_little_larger_than_the_limit_moves_little
    a_command_whose_own_arrays_do_not_fit_is_refused
    threads_that_each_need_most_of_the_memory_take_turns
    an_executable_replays_after_its_arrays_and_constants_have_moved
    an_array_whose_address_is_known_never_moves
}

const LIMIT: usize = 1 << 16;

/// Runs `body` on a simulated client that spills. Then checks that the client closes, that all
/// memory has come back, and that the driver contract was kept.
fn simulate(manual: bool, body: impl FnOnce(&Sim, &Client, &Stream) -> Result<()>) -> Result<()> {
    let sim = Sim::new(SimOptions::new().manual(manual));
    let client = sim.builder().memory_limit(LIMIT as u64).spill(true).build()?;
    body(&sim, &client, &client.stream()?)?;
    client.close(TIMEOUT)?;
    sim.assert_clean();
    Ok(())
}

#[test]
fn a_move_that_fails_leaves_the_old_copy_and_is_reported_once() -> Result<()> {
    for fault in [Fault::TransferSubmit, Fault::TransferExecute] {
        simulate(false, |sim, client, stream| {
            let kept = scattered(stream, 64, 1024)?;
            let defragment = || client.defragment().map(drop);
            let spill = || stream.empty::<u8>([LIMIT]).map(drop);
            let bring_back = || stream.copy_of(&kept[0].0).map(drop);
            for attempt in [&defragment as &dyn Fn() -> Result<()>, &spill, &bring_back] {
                sim.inject(fault);
                assert_fails(attempt(), ErrorKind::Driver, "injected");
                client.synchronize()?;
                check(&kept, 0)?;
                attempt()?;
                check(&kept, 0)?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn an_interrupted_move_changes_nothing_and_keeps_its_blocks_until_the_copy_ends() -> Result<()> {
    simulate(true, |sim, client, stream| {
        let kept = scattered(stream, 64, 1024)?;
        assert_fails(interruptible(|| true, || client.defragment()), ErrorKind::Interrupted, "");
        let spill = || stream.empty::<u8>([LIMIT]);
        assert_fails(interruptible(|| true, spill), ErrorKind::Interrupted, "");
        let stats = stats(client);
        assert_eq!((stats.bytes_in_use, stats.bytes_spilled), (32 * 1024, 0));
        assert!(stats.bytes_pending > 0);
        client.trim()?;
        sim.run();
        check(&kept, 0)
    })
}

#[test]
fn an_interrupt_hook_that_needs_a_move_during_one_is_told() -> Result<()> {
    simulate(true, |sim, client, stream| {
        let kept = scattered(stream, 64, 1024)?;
        let hook = || {
            assert_fails(stream.empty::<u8>([LIMIT]), ErrorKind::WouldDeadlock, "");
            sim.run();
            false
        };
        assert!(interruptible(hook, || client.defragment())? > 0);
        check(&kept, 0)
    })
}

#[test]
fn a_failure_mark_and_a_version_survive_every_move() -> Result<()> {
    simulate(false, |_, client, stream| {
        let fail = |_: Range<usize>, _: &mut [u32]| std::panic::resume_unwind(Box::new("planned"));
        let fail = client.kernel(Source::closure("fail", fail))?;
        let kept = scattered(stream, 4, 1024)?;
        let failed = &kept[0].0;
        let sound = &kept[1].0;
        assert_fails(stream.launch(&fail, 1, (failed,))?.wait(), ErrorKind::KernelFailed, "");
        stream.fill(sound, 7u32)?.wait()?;
        let version = sound.version()?;
        let unchanged = || {
            assert_fails(failed.to_vec::<u32>(), ErrorKind::KernelFailed, "");
            assert!(version.is_some() && sound.version().unwrap() == version);
        };
        assert_eq!(client.defragment()?, 2048);
        unchanged();
        drop(stream.empty::<u8>([LIMIT])?);
        unchanged();
        assert_fails(values(&stream.copy_of(failed)?), ErrorKind::KernelFailed, "");
        assert_eq!(values(&stream.copy_of(sound)?)?, [7; 256]);
        assert_eq!(stats(client).bytes_moved_in, 2048);
        unchanged();
        Ok(())
    })
}

#[test]
fn a_host_with_no_room_fails_the_allocation_and_loses_nothing() -> Result<()> {
    simulate(false, |sim, _, stream| {
        let kept = numbered(stream, [LIMIT / 4; 4])?;
        sim.set_memory_cap(sim.allocated_bytes());
        assert_fails(stream.empty::<u8>([1]), ErrorKind::OutOfMemory, "spilling an array");
        check(&kept, 0)
    })
}

#[test]
fn a_request_that_the_driver_refuses_does_not_wait_to_close_holes_that_are_too_small() -> Result<()>
{
    let sim = Sim::new(SimOptions::default());
    let client = sim.builder().build()?;
    let stream = client.stream()?;
    let gate = ebbtide_testkit::Gate::default();
    stream.call(gate.pass())?;
    let _busy = stream.zeros::<u8>([64])?;
    sim.set_memory_cap(sim.allocated_bytes());
    let deadline = std::time::Instant::now() + TIMEOUT;
    let late = || std::time::Instant::now() > deadline;
    let refused = interruptible(late, || client.empty::<u8>([100 << 20]));
    assert_fails(refused, ErrorKind::OutOfMemory, "the driver refused");
    Ok(())
}

#[test]
fn a_callback_gets_an_error_when_only_arrays_behind_it_could_spill() -> Result<()> {
    simulate(false, |_, _, stream| {
        let x = stream.empty::<u8>([LIMIT])?;
        let gate = ebbtide_testkit::Gate::default();
        let own = stream.clone();
        let pass = gate.pass();
        let called = stream.call(move || {
            pass();
            assert_fails(own.empty::<u8>([1]), ErrorKind::OutOfMemory, "");
        })?;
        stream.fill(&x, 1u8)?;
        drop(gate);
        called.wait_timeout(TIMEOUT)
    })
}

#[test]
fn copies_on_the_host_of_arrays_that_have_come_back_make_room_for_others() -> Result<()> {
    // Every memory space holds 8 of the 12 arrays. So the host has room for those that do not fit
    // on the device, but not for a copy of each.
    let sim = Sim::new(SimOptions::new().capacity(LIMIT as u64));
    let client = sim.builder().spill(true).build()?;
    let stream = client.stream()?;
    let arrays = numbered(&stream, vec![LIMIT / 8; 12])?;
    assert_eq!(arrays.len(), 12);
    for _ in 0..4 {
        // A write brings an array back to the device, and makes its copy on the host stale. This
        // one stores the value that the first element already has, so `check` still applies.
        arrays.iter().try_for_each(|(x, first)| stream.fill(&x.slice(..1)?, *first)?.wait())?;
    }
    check(&arrays, 0)
}

#[test]
fn a_request_that_pinned_slabs_rule_out_moves_nothing_and_blames_no_spilled_array() -> Result<()> {
    simulate(false, |_, client, stream| {
        let cold = stream.zeros::<u8>([LIMIT / 2])?;
        let small = numbered(stream, vec![256; LIMIT * 3 / 4 / 256])?;
        let exports =
            small.iter().step_by(16).map(|it| it.0.export()).collect::<Result<Vec<_>>>()?;
        let before = stats(client);
        assert!(before.bytes_spilled >= cold.size() as u64);
        let error = stream.empty::<u8>([LIMIT * 3 / 4]).unwrap_err().to_string();
        assert!(
            error.contains("pinned by exports") && !error.contains("in 1 buffer at"),
            "{error}"
        );
        assert_eq!(stats(client).bytes_moved_out, before.bytes_moved_out);
        drop(exports);
        Ok(())
    })
}

#[test]
fn an_export_keeps_only_its_own_pages_from_being_compacted() -> Result<()> {
    let sim = Sim::new(SimOptions::new().page_size(1024));
    let client = sim.builder().memory_limit(LIMIT as u64).build()?;
    let stream = client.stream()?;
    let kept = scattered(&stream, LIMIT / 2560, 2560)?;
    let _export = kept[0].0.export()?;
    drop(stream.empty::<u8>([LIMIT * 45 / 100])?);
    check(&kept, 0)
}

#[test]
fn one_defragmentation_leaves_nothing_for_a_second() -> Result<()> {
    let sim = Sim::new(SimOptions::new().page_size(1024));
    let client = sim.builder().memory_limit(32 << 20).build()?;
    let kept = scattered(&client.stream()?, 111, 300_000)?;
    assert!(client.defragment()? > 0);
    assert_eq!(client.defragment()?, 0);
    check(&kept, 0)
}
