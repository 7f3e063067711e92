//! The driver level with no engine: one slab, one queue, one kernel.

use std::ops::Range;
use std::sync::{Arc, mpsc};

use ebbtide_backend_cpu::{CpuDriver, CpuOptions, HostKernel};
use ebbtide_runtime_core::driver::{Arg, Command, Driver, Progress, Queue, Region};
use ebbtide_runtime_core::kernel::{Access, Grid};
use ebbtide_runtime_core::{Error, MemoryId, MemoryKind, Offloaded, Result, Tick, Workers};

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
    let (driver, (sender, reports)) = (CpuDriver::new(CpuOptions::default())?, mpsc::channel());
    let queue = driver.queue(0, Arc::new(Reports(sender)))?;
    let slab = driver.allocate(MemoryId { device: 0, kind: MemoryKind::Device }, 8)?;
    let region = Region { slab, offset: 0, len: 8 };
    let squares = HostKernel::closure("squares", |items: Range<usize>, out: &mut [u8]| {
        items.zip(out).for_each(|(index, out)| *out = (index * index) as u8);
    });
    let kernel = &Arc::new(Offloaded::new(squares, &Workers::new()));
    let args = &[Arg::Array(region, Access::ReadWrite)];

    let mut result = [0u8; 8];
    // SAFETY: the argument matches the kernel, and the slab is read and freed after its report.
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
