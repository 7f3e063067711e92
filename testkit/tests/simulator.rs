//! Checks that the simulator reports violations of the driver contract, as other tests rely on it
//! to do. This test takes the engine's place, and breaks the contract on purpose.
#![cfg(not(ebbtide_loom))]

use std::sync::Arc;

use ebbtide_runtime_core::driver::{Command, Driver, Progress, Queue, Region};
use ebbtide_runtime_core::{Error, MemoryId, MemoryKind, Scalar, Tick};
use ebbtide_testkit::{Sim, SimOptions};

struct IgnoredProgress;

impl Progress for IgnoredProgress {
    fn complete(&self, _: Tick) {}
    fn fail(&self, _: Tick, _: Error) {}
    fn lose(&self, _: Error) {}
    fn is_doomed(&self, _: Tick) -> bool {
        false
    }
}

#[test]
fn breaches_of_the_driver_contract_are_reported() {
    let sim = Sim::new(SimOptions::new().manual(true));
    let driver = sim.driver();
    let [a, b, c] = [(); 3].map(|()| driver.queue(0, Arc::new(IgnoredProgress)).unwrap());
    let slab = driver.allocate(MemoryId { device: 0, kind: MemoryKind::Device }, 64).unwrap();
    let part = |offset, len| Region { slab, offset, len };
    let fill = |offset, len| Command::Fill { dst: part(offset, len), value: Scalar::new(1u8) };
    // Expects exactly one new violation, which contains `text`, or none if `text` is empty.
    let expect = |text: &str| {
        let found = sim.take_violations();
        assert!(
            found.len() == usize::from(!text.is_empty()) && found.concat().contains(text),
            "{found:?}"
        );
    };
    // SAFETY: with a manual clock nothing runs at the same time, and the simulator neither touches
    // nor frees memory where it reports that doing so would be wrong.
    unsafe {
        a.submit(1, &[], fill(0, 8)).unwrap();
        b.submit(1, &[], fill(8, 8)).unwrap();
        a.flush(1);
        b.submit(2, &[(&a, 1)], Command::Barrier).unwrap();
        b.flush(2);
        c.submit(1, &[(&b, 2)], fill(0, 16)).unwrap();
        expect("");
        a.submit(2, &[], fill(7, 1)).unwrap();
        expect("tick 2 of queue 0 is unordered");
        b.submit(3, &[(&a, 2)], Command::Barrier).unwrap();
        expect("would park the device");
        driver.read(part(0, 1), &mut 0).unwrap();
        expect("the host is unordered");
        driver.free(slab);
        expect("freed while in flight");
        c.submit(2, &[], fill(32, 8)).unwrap();
        expect("uses freed or missing memory");
    }
}
