//! Uses the CPU driver directly, with no engine: one slab, one queue and one kernel.
//!
//! With no engine, the program itself has to number its commands and to keep their memory valid.

use std::ops::Range;
use std::sync::{Arc, mpsc};

use ebbtide_backend_cpu::{CpuDriver, CpuOptions, HostKernel};
use ebbtide_runtime_core::driver::{Arg, Command, Driver, Progress, Queue, Region};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::{Error, MemoryId, MemoryKind, Offloaded, Result, Tick, Workers};

/// Passes on what the queue reports, from its thread to the main one.
struct Reports(mpsc::Sender<Result<Tick>>);

impl Progress for Reports {
    fn complete(&self, tick: Tick) {
        let _ = self.0.send(Ok(tick));
    }

    fn fail(&self, _tick: Tick, error: Error) {
        let _ = self.0.send(Err(error));
    }

    fn is_doomed(&self, _tick: Tick) -> bool {
        false
    }

    fn lose(&self, error: Error) {
        let _ = self.0.send(Err(error));
    }
}

fn main() -> Result<()> {
    let driver = CpuDriver::new(CpuOptions::default())?;
    let (sender, reports) = mpsc::channel();
    let queue = driver.queue(0, Arc::new(Reports(sender)))?;
    let slab = driver.allocate(MemoryId { device: 0, kind: MemoryKind::Device }, 8)?;
    let region = Region { slab, offset: 0, len: 8 };
    let squares = HostKernel::closure("squares", |items: Range<usize>, out: &mut [u8]| {
        items.zip(out).for_each(|(index, out)| *out = (index * index) as u8);
    });
    let kernel = &Arc::new(Offloaded::new(squares, &Workers::new()));
    let args = &[Arg::Array(region, Access::ReadWrite)];

    let mut result = [0u8; 8];
    // SAFETY: the argument matches the kernel's signature. The slab is read and freed only after
    // the queue has reported that the launch is complete.
    unsafe {
        queue.submit(1, &[], Command::Launch { kernel, grid: Grid::Items(8), args })?;
        reports.recv().expect("the queue is running")?;
        driver.read(region, result.as_mut_ptr())?;
        queue.stop();
        driver.free(slab);
    }
    println!("{result:?}");
    Ok(())
}
