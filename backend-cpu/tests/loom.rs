//! A loom model of the CPU queue's sleeping and waking. `cargo xtask loom` runs it.
#![cfg(ebbtide_loom)]

use std::sync::{Arc, Mutex};

use ebbtide_backend_cpu::{CpuDriver, CpuOptions};
use ebbtide_runtime_core::driver::{Command, Driver, Progress, Queue};
use ebbtide_runtime_core::sync::model;
use ebbtide_runtime_core::{Error, Tick, Timeline, Workers};

/// Receives one queue's reports.
struct Reports {
    queue_name: char,
    /// Follows the queue's completions, so that the test can wait for one.
    timeline: Arc<Timeline>,
    /// The completions of all queues, in the order that they were reported.
    log: Arc<Mutex<Vec<(char, Tick)>>>,
}

impl Progress for Reports {
    fn complete(&self, tick: Tick) {
        self.log.lock().unwrap().push((self.queue_name, tick));
        self.timeline.complete(tick);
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
        let driver = CpuDriver::new(options).unwrap();
        let log = Arc::new(Mutex::new(Vec::new()));
        let [(a, _), (b, b_done)] = ['a', 'b'].map(|queue_name| {
            let timeline = Timeline::new(&Workers::new());
            let reports =
                Arc::new(Reports { queue_name, timeline: timeline.clone(), log: log.clone() });
            (driver.queue(0, reports).unwrap(), timeline)
        });
        // SAFETY: each queue's ticks rise, the awaited tick is submitted before the command that
        // waits for it, and barriers touch no memory.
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
