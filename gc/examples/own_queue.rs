//! The pool and a collector over a queue and an allocator of the user's own. A thread and some
//! numbers stand in for a CUDA stream and its memory.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ebbtide_gc::{
    Collector, ExternalTimeline, Garbage, Policy, Pool, PoolOptions, Result, SlabSource, Tick,
    Timeline, Workers,
};

#[derive(Default)]
struct Queue {
    submitted: AtomicU64,
    finished: AtomicU64,
}

impl ExternalTimeline for Queue {
    fn issued(&self) -> Tick {
        self.submitted.load(Ordering::SeqCst)
    }

    fn completed(&self) -> Result<Tick> {
        Ok(self.finished.load(Ordering::SeqCst))
    }
}

#[derive(Default)]
struct AddressSpace(AtomicU64);

impl SlabSource for AddressSpace {
    type Slab = u64;

    fn allocate(&self, bytes: u64) -> Result<u64> {
        println!("allocate a slab of {bytes} bytes");
        Ok(self.0.fetch_add(bytes, Ordering::SeqCst))
    }

    fn free(&self, address: u64, _bytes: u64) {
        println!("free the slab at {address:#x}");
    }
}

fn main() -> Result<()> {
    let queue = Arc::new(Queue::default());
    let (submit, work) = mpsc::channel();
    let device = queue.clone();
    thread::spawn(move || {
        for tick in work {
            thread::sleep(Duration::from_millis(1));
            device.finished.store(tick, Ordering::SeqCst);
        }
    });

    let stream = Timeline::external(&Workers::new(), queue.clone());
    let mut options = PoolOptions::default();
    options.limit = 64 << 20;
    let pool = Pool::new(AddressSpace::default(), options)?;
    let collector = Collector::builder(Policy::Immediate).build();

    // 100 temporaries of 20 MiB under a limit of 64 MiB: an allocation waits for an earlier one.
    for _ in 0..100 {
        let (block, mut uses) =
            pool.allocate_or_reclaim(20 << 20, Some(&stream), &collector, &[])?;
        let _ = submit.send(queue.submitted.fetch_add(1, Ordering::SeqCst) + 1);
        uses.join(&[stream.latest()]);
        collector.add(Garbage::block(block, uses));
    }
    stream.latest().wait(None)?;
    collector.wait(None)?;
    pool.trim();
    println!("{:#?}", pool.stats());
    Ok(())
}
