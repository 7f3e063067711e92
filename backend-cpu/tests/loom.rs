//! A model of the CPU queue. `cargo xtask loom` runs it.
#![cfg(ebbtide_loom)]

use std::sync::{Arc, Mutex};

use ebbtide_backend_cpu::{CpuDriver, CpuOptions};
use ebbtide_runtime_core::driver::{Command, Driver, Progress, Queue};
use ebbtide_runtime_core::sync::model;
use ebbtide_runtime_core::{Error, Tick, Timeline, Workers};

/// Logs each completion, with its queue's name.
struct Reports(char, Arc<Timeline>, Arc<Mutex<Vec<(char, Tick)>>>);

impl Progress for Reports {
    fn complete(&self, tick: Tick) {
        self.2.lock().unwrap().push((self.0, tick));
        self.1.complete(tick);
    }

    fn fail(&self, _: Tick, error: Error) {
        panic!("{error}");
    }

    fn is_doomed(&self, _: Tick) -> bool {
        false
    }

    fn lose(&self, error: Error) {
        panic!("{error}");
    }
}

#[test]
fn submission_against_a_thread_going_to_sleep_loses_no_command() {
    model(2, || {
        let mut options = CpuOptions::default();
        options.threads = Some(1);
        let (driver, log) = (CpuDriver::new(options).unwrap(), Arc::new(Mutex::new(Vec::new())));
        let [(a, _), (b, b_done)] = ['a', 'b'].map(|name| {
            let timeline = Timeline::new(&Workers::new());
            let reports = Arc::new(Reports(name, timeline.clone(), log.clone()));
            (driver.queue(0, reports).unwrap(), timeline)
        });
        // SAFETY: the ticks rise, the wait has been submitted, and barriers touch no memory.
        unsafe {
            a.submit(1, &[], Command::Barrier).unwrap();
            a.submit(2, &[], Command::Barrier).unwrap();
            b.submit(1, &[(&a, 2)], Command::Barrier).unwrap();
        }
        b_done.point(1).wait(None).unwrap();
        a.stop();
        b.stop();
        assert_eq!(*log.lock().unwrap(), [('a', 1), ('a', 2), ('b', 1)]);
    });
}
