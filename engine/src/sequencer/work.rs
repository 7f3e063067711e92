//! What a command does, less its arguments.

use ebbtide_runtime_core::client::Callback;
use ebbtide_runtime_core::driver::{Arg, Driver, SharedKernel};
use ebbtide_runtime_core::kernel::Grid;
use ebbtide_runtime_core::replay::SharedSequence;
use ebbtide_runtime_core::{Offloaded, Result};

/// The runtime's own work on the host, which gets the command's arguments.
pub(crate) type Job<D> = Box<dyn FnOnce(&[Arg<<D as Driver>::Slab>]) -> Result<()> + Send>;

pub(crate) enum Work<'a, D: Driver> {
    Device(OpRef<'a, D>),
    Host(Offloaded<Callback>),
    Job(Offloaded<Job<D>>),
    /// Completes on the host when its waits have. Issuing it neither blocks nor calls the driver.
    Marker,
}

/// A command for the driver. `K` refers to a kernel, and `S` to a sequence.
#[derive(Clone, Copy)]
pub(crate) enum Op<K, S> {
    /// Takes the destination and the value.
    Fill,
    /// Takes the source and the destination.
    Copy,
    Launch(K, Grid),
    /// Takes the bindings.
    Replay(S),
    Barrier,
}

pub(crate) type OpRef<'a, D> = Op<&'a SharedKernel<D>, &'a SharedSequence<D>>;
pub(super) type OwnedOp<D> = Op<SharedKernel<D>, SharedSequence<D>>;

impl<K, S> Op<K, S> {
    #[inline]
    pub(super) fn map<'a, L, T>(
        &'a self,
        kernel: impl FnOnce(&'a K) -> L,
        sequence: impl FnOnce(&'a S) -> T,
    ) -> Op<L, T> {
        match self {
            Self::Fill => Op::Fill,
            Self::Copy => Op::Copy,
            Self::Launch(it, grid) => Op::Launch(kernel(it), *grid),
            Self::Replay(it) => Op::Replay(sequence(it)),
            Self::Barrier => Op::Barrier,
        }
    }
}
