//! Models of a queue's batching, over a fake device.

use std::sync::{Arc, Mutex};

use ebbtide_runtime_core::batching::{Batcher, Hardware};
use ebbtide_runtime_core::driver::Progress;
use ebbtide_runtime_core::sync::{model, spawn};
use ebbtide_runtime_core::{Error, ErrorKind, Result, Tick, Timeline, Workers, ensure};

/// Finishes every batch at once, and refuses one that has the tick `fatal`.
struct Fake {
    submitted: Mutex<Vec<Tick>>,
    collected: Mutex<Vec<Tick>>,
    fatal: Tick,
}

impl Hardware for Fake {
    type Batch = Vec<Tick>;
    type History = ();

    fn open(&self, spare: Option<Vec<Tick>>) -> Result<Vec<Tick>> {
        Ok(spare.unwrap_or_default())
    }

    fn submit(&self, batch: &mut Vec<Tick>, tick: Tick) -> Result<()> {
        assert_eq!(batch.last(), Some(&tick));
        ensure!(!batch.contains(&self.fatal), DeviceLost, "gone");
        self.submitted.lock().unwrap().extend(&*batch);
        Ok(())
    }

    fn wait(&self, tick: Tick) -> Result<Tick> {
        assert!(self.submitted.lock().unwrap().contains(&tick));
        Ok(tick)
    }

    fn drain(&self, _last: Option<Tick>) {}

    fn collect(&self, batch: &mut Vec<Tick>) {
        // The yield lets a waiter run here, if it has been woken too early.
        loom::thread::yield_now();
        self.collected.lock().unwrap().extend(&*batch);
    }

    fn clear(&self, batch: &mut Vec<Tick>) {
        batch.clear();
    }
}

struct Reports(Arc<Timeline>);

impl Progress for Reports {
    fn complete(&self, tick: Tick) {
        self.0.complete(tick);
    }

    fn fail(&self, _: Tick, error: Error) {
        panic!("{error}");
    }

    fn is_doomed(&self, _: Tick) -> bool {
        false
    }

    fn lose(&self, error: Error) {
        self.0.lose(&error);
    }
}

fn start(fatal: Tick) -> (Arc<Batcher<Fake>>, Arc<Timeline>) {
    let fake = Fake { submitted: Mutex::default(), collected: Mutex::default(), fatal };
    let timeline = Timeline::new(&Workers::new());
    (Arc::new(Batcher::start(fake, Arc::new(Reports(timeline.clone()))).unwrap()), timeline)
}

fn record(queue: &Batcher<Fake>, tick: Tick) -> Result<()> {
    queue.record(tick, false, |batch, ()| {
        batch.push(tick);
        Ok(())
    })
}

#[test]
fn recording_against_completion_leaves_no_batch_open() {
    model(4, || {
        let (queue, timeline) = start(0);
        (1..=3).for_each(|tick| record(&queue, tick).unwrap());
        timeline.point(3).wait(None).unwrap();
        queue.stop();
        assert_eq!(*queue.hardware().submitted.lock().unwrap(), [1, 2, 3]);
    });
}

#[test]
fn a_flush_against_recording_has_submitted_when_it_returns() {
    model(3, || {
        let (queue, timeline) = start(0);
        (1..=2).for_each(|tick| record(&queue, tick).unwrap());
        let producer = queue.clone();
        let consumer = spawn("consumer", move || {
            producer.flush(2);
            assert!(producer.hardware().submitted.lock().unwrap().contains(&2));
        });
        record(&queue, 3).unwrap();
        consumer.unwrap().join().unwrap();
        timeline.point(3).wait(None).unwrap();
        queue.stop();
    });
}

#[test]
fn a_failed_submit_on_any_thread_is_reported_as_a_loss() {
    model(4, || {
        let (queue, timeline) = start(2);
        (1..=3).for_each(|tick| _ = record(&queue, tick));
        assert_eq!(timeline.point(2).wait(None).unwrap_err().kind(), ErrorKind::DeviceLost);
        queue.stop();
        assert_eq!(*queue.hardware().submitted.lock().unwrap(), [1]);
    });
}

#[test]
fn a_batch_is_collected_before_its_ticks_complete() {
    model(3, || {
        let (queue, timeline) = start(0);
        (1..=2).for_each(|tick| record(&queue, tick).unwrap());
        timeline.point(2).wait(None).unwrap();
        assert_eq!(*queue.hardware().collected.lock().unwrap(), [1, 2]);
        queue.stop();
    });
}
