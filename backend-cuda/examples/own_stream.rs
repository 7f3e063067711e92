//! Uses `ebbtide-gc` alone, on a cudarc stream of your own.
//!
//! Each of 200 steps allocates a temporary of 20 MiB, queues work on it, and drops it while the
//! stream may still be using it. The collector knows when each can be used again, so a pool of at
//! most 64 MiB serves them all.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result, sys};
use ebbtide_gc::{
    Collector, Error, ErrorKind, ExternalTimeline, Frontier, Garbage, Policy, Pool, PoolOptions,
    Result, SlabSource, Tick, Timeline, Workers,
};

const STEPS: usize = 200;
const TEMPORARY: usize = 20 << 20;

fn failed(cause: DriverError) -> Error {
    let full = cause.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    Error::new(if full { ErrorKind::OutOfMemory } else { ErrorKind::Driver }, cause.to_string())
}

/// Numbers the steps of a stream from 1, and records an event after each to see when it completes.
struct Steps {
    stream: Arc<CudaStream>,
    issued: AtomicU64,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// How many steps are known to have completed.
    completed: Tick,
    /// The events of the other steps, oldest first.
    events: VecDeque<CudaEvent>,
}

impl Steps {
    fn end_step(&self) -> Result<()> {
        let event = self.stream.record_event(None).map_err(failed)?;
        self.progress.lock().unwrap().events.push_back(event);
        self.issued.fetch_add(1, SeqCst);
        Ok(())
    }
}

impl ExternalTimeline for Steps {
    fn issued(&self) -> Tick {
        self.issued.load(SeqCst)
    }

    fn completed(&self) -> Result<Tick> {
        let Progress { completed, events } = &mut *self.progress.lock().unwrap();
        while let Some(event) = events.front()
            && event.try_is_complete().map_err(failed)?
        {
            events.pop_front();
            *completed += 1;
        }
        Ok(*completed)
    }
}

/// Where the pool gets its memory from.
struct DeviceMemory(Arc<CudaContext>);

impl SlabSource for DeviceMemory {
    type Slab = sys::CUdeviceptr;

    fn allocate(&self, bytes: u64) -> Result<Self::Slab> {
        // SAFETY: the context is current, and the memory is written before it is read.
        self.0
            .bind_to_thread()
            .and_then(|()| unsafe { result::malloc_sync(bytes as usize) })
            .map_err(failed)
    }

    fn free(&self, slab: Self::Slab, _bytes: u64) {
        // SAFETY: the pool frees a slab once, when the stream has finished with it.
        self.0
            .record_err(self.0.bind_to_thread().and_then(|()| unsafe { result::free_sync(slab) }));
    }
}

fn main() -> Result<()> {
    // SAFETY: this only tries to load the system's driver, without which cudarc would panic.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::new(ErrorKind::Unavailable, "this example needs NVIDIA's driver"));
    }
    let context = CudaContext::new(0).map_err(failed)?;
    let stream = context.new_stream().map_err(failed)?;
    let raw = stream.cu_stream();
    let steps = Arc::new(Steps { stream, issued: AtomicU64::new(0), progress: Mutex::default() });
    let timeline = Timeline::external(&Workers::new(), steps.clone());
    let mut options = PoolOptions::default();
    options.limit = 64 << 20;
    let pool = Pool::new(DeviceMemory(context), options)?;
    let collector = Collector::builder(Policy::StreamOrdered).build();
    let allocate = |bytes| pool.allocate_or_reclaim(bytes as u64, Some(&timeline), &collector, &[]);

    let (results, _) = allocate(STEPS)?;
    let first = results.slab() + results.offset();
    for step in 0..STEPS {
        let (temporary, mut uses) = allocate(TEMPORARY)?;
        let at = temporary.slab() + temporary.offset();
        // SAFETY: both ranges lie in blocks that the pool has given to this stream.
        unsafe {
            result::memset_d8_async(at, step as u8, TEMPORARY, raw).map_err(failed)?;
            let last = at + TEMPORARY as u64 - 1;
            sys::cuMemcpyAsync(first + step as u64, last, 1, raw).result().map_err(failed)?;
        }
        steps.end_step()?;
        uses.join(&[timeline.latest()]);
        collector.add(Garbage::block(temporary, uses));
    }
    timeline.latest().wait(None)?;
    let mut seen = [0u8; STEPS];
    // SAFETY: the stream has finished, and the block of results is as long as `seen`.
    unsafe { result::memcpy_dtoh_sync(&mut seen, first) }.map_err(failed)?;
    assert_eq!(seen, std::array::from_fn(|step| step as u8));

    results.free(Frontier::new());
    pool.trim();
    let stats = pool.stats();
    println!("{STEPS} temporaries of 20 MiB took {} MiB", stats.peak_bytes_reserved >> 20);
    assert_eq!(stats.bytes_reserved, 0);
    Ok(())
}
