//! A graph's library calls. Each is a command of its own, between the replays of the device's other
//! steps, so no driver ever records one.

use std::sync::Arc;

use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::client::Kernel;
use ebbtide_runtime_core::driver::{Arg, Driver};
use ebbtide_runtime_core::executable::{Operands, Varying};
use ebbtide_runtime_core::kernel::Grid;
use ebbtide_runtime_core::replay::Step;

use crate::api::library::{Launch, Library, Waiting};
use crate::runtime::Handle;
use crate::sequencer::Work;

/// One launch of a library call, whose arguments lie in an execution's bindings.
pub(super) struct LibraryStep {
    pub(super) library: Library,
    /// The size and the arguments. They have no changes if the step does not vary.
    pub(super) operands: Varying<()>,
}

impl LibraryStep {
    /// The library call that `step` is, if it is one.
    pub(super) fn of(step: &Step<Arc<dyn Kernel>>) -> Result<Option<Arc<Self>>> {
        let (fixed, changes) = match step {
            Step::Varying(varying) => (&varying.step, &varying.changes[..]),
            _ => (step, &[][..]),
        };
        let Step::Launch { kernel, grid, args } = fixed else { return Ok(None) };
        let Some(library) = Library::of(&**kernel) else { return Ok(None) };
        library.size_of(*grid)?;
        let step = Step::Launch { kernel: (), grid: *grid, args: args.clone() };
        let operands = Varying { step, changes: changes.to_vec() };
        Ok(Some(Arc::new(Self { library: library.clone(), operands })))
    }

    /// The work of the command that makes this call. Its arguments must be the bindings.
    pub(super) fn work<'a, D: Driver>(
        self: &Arc<Self>,
        runtime: &Handle<D>,
        waiting: Waiting,
    ) -> Work<'a, D> {
        let this = self.clone();
        self.library.work(runtime, waiting, move |bindings| {
            let Operands { grid, args } = this.operands.resolve(bindings);
            let Grid::Items(size) = grid else { unreachable!("`of` refuses it") };
            let bind = |arg: &Arg<usize>| match *arg {
                Arg::Array(region, access) => Arg::Array(region.bind(bindings), access),
                Arg::Scalar(value) => Arg::Scalar(value),
            };
            Launch { size, args: args.iter().map(bind).collect() }
        })
    }
}
