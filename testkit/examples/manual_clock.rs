//! Shows the simulator's manual clock. An array is dropped while a copy of it is still queued. The
//! program then runs one command at a time, and prints how much memory is pending: dropped, but not
//! yet released.

use ebbtide::Result;
use ebbtide_testkit::{Sim, SimOptions};

fn main() -> Result<()> {
    let sim = Sim::new(SimOptions::new().manual(true));
    let client = sim.builder().build()?;
    let first = client.stream()?;
    let second = client.stream()?;
    let copy = second.copy_of(&first.zeros::<f32>([1024])?)?;
    loop {
        let pending = client.device(0)?.memory_stats()?.bytes_pending;
        println!("ready: {}, pending: {pending} bytes", copy.is_ready()?);
        if !sim.step() {
            break;
        }
    }
    println!("violations: {:?}", sim.take_violations());
    Ok(())
}
