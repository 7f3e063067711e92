//! The [`Target`]s that need no special hardware: the CPU backend and the simulator. Those of the
//! other backends are beside their tests, in `tests/` at the root of the repository.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use ebbtide::{
    Access, Client, ClientBuilder, DType, Grid, LibraryArg, LibraryCall, Param, Result, Source,
    Stream,
};

use super::{CallsLibraries, Limited, Losable, Target, Trial};
use crate::{Gate, Sim, SimOptions};

fn add() -> Source {
    Source::closure("add", |at: Range<usize>, a: &[u32], b: &[u32], out: &mut [u32]| {
        at.zip(out).for_each(|(index, out)| *out = a[index].wrapping_add(b[index]));
    })
}

fn increase() -> Source {
    Source::closure("increase", |_: Range<usize>, x: &mut [u32], k: u32| {
        x.iter_mut().for_each(|x| *x = x.wrapping_add(k));
    })
}

/// Copies a library call's first argument to its second, where the host can address both.
fn copy_on_host(call: &LibraryCall) {
    let LibraryArg::Memory { bytes, .. } = call.args[0] else { panic!("it has no address") };
    let src = call.pointer::<u8>(0).unwrap();
    let dst = call.pointer::<u8>(1).unwrap();
    // SAFETY: the launch has sole use of `dst`, which is as long as `src`.
    unsafe { src.copy_to(dst, bytes as usize) }
}

/// The kernel and the grid for a trial on the host, which has no workgroups.
fn on_host(trial: Trial) -> (Source, Grid) {
    unsafe extern "C" fn set_first(_begin: usize, _end: usize, args: *const *mut c_void) {
        // SAFETY: a trial's first argument is an array of at least one `u32`.
        unsafe { args.read().cast::<u32>().write(1) }
    }
    let mut params = vec![Param::array(DType::U32, Access::Read); trial.arrays];
    params[0] = Param::array(DType::U32, Access::ReadWrite);
    // SAFETY: the function writes only its first array, and the grid has one item.
    (unsafe { Source::c_function("trial", set_first, &params) }, Grid::Items(1))
}

/// The CPU backend, with two devices.
#[derive(Default)]
pub struct Cpu;

impl Target for Cpu {
    fn builder(&self) -> ClientBuilder {
        Client::builder().platform("cpu").device_count(2)
    }

    fn add(&self) -> Source {
        add()
    }

    fn increase(&self) -> Source {
        increase()
    }

    fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>> {
        let gate = Gate::default();
        let pass = gate.pass();
        let long =
            stream.client().kernel(Source::closure("long", move |_: Range<usize>| pass()))?;
        stream.launch(&long, 1, ())?;
        Ok(Box::new(gate))
    }
}

impl CallsLibraries for Cpu {
    const QUEUES_WORK: bool = false;

    fn native_copy(_: &Client) -> Result<impl Fn(&LibraryCall) + Send + Sync + 'static> {
        Ok(copy_on_host)
    }
}

/// The simulator. If `DISCRETE`, it acts as a discrete graphics card with growable slabs, and
/// otherwise as a machine with unified memory and slabs of a fixed size.
pub struct Simulated<const DISCRETE: bool> {
    /// The simulator's controls.
    pub sim: Sim,
    /// Counts the calls of `occupy`. The simulator blocks kernels by name, so each needs its own.
    stalls: AtomicUsize,
}

impl<const DISCRETE: bool> Default for Simulated<DISCRETE> {
    fn default() -> Self {
        let options = SimOptions::new().discrete(DISCRETE);
        let sim = Sim::new(if DISCRETE { options.page_size(16 << 10) } else { options });
        Self { sim, stalls: AtomicUsize::new(0) }
    }
}

impl<const DISCRETE: bool> Target for Simulated<DISCRETE> {
    fn builder(&self) -> ClientBuilder {
        self.sim.builder()
    }

    fn add(&self) -> Source {
        add()
    }

    fn increase(&self) -> Source {
        increase()
    }

    fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>> {
        let name = format!("long {}", self.stalls.fetch_add(1, Ordering::SeqCst));
        let blocked = self.sim.block_kernel(&name);
        let long = stream.client().kernel(Source::closure(&name, |_: Range<usize>| ()))?;
        stream.launch(&long, 1, ())?;
        Ok(Box::new(blocked))
    }

    fn verify(&self) {
        crate::eventually("the simulator has its slabs back", || self.sim.allocated_bytes() == 0);
        self.sim.assert_clean();
    }
}

impl<const DISCRETE: bool> Losable for Simulated<DISCRETE> {
    fn lose(&self) {
        self.sim.lose_device(0);
    }
}

impl<const DISCRETE: bool> CallsLibraries for Simulated<DISCRETE> {
    const QUEUES_WORK: bool = false;

    fn native_copy(_: &Client) -> Result<impl Fn(&LibraryCall) + Send + Sync + 'static> {
        Ok(copy_on_host)
    }
}

impl Limited for Cpu {
    fn trial(&self, trial: Trial) -> (Source, Grid) {
        on_host(trial)
    }
}

impl<const DISCRETE: bool> Limited for Simulated<DISCRETE> {
    fn trial(&self, trial: Trial) -> (Source, Grid) {
        on_host(trial)
    }
}
