//! What a command does, less its arguments.

use std::sync::Arc;

use ebbtide_runtime_core::client::Callback;
use ebbtide_runtime_core::driver::{Arg, Driver, SharedKernel};
use ebbtide_runtime_core::kernel::Grid;
use ebbtide_runtime_core::replay::SharedSequence;
use ebbtide_runtime_core::{Error, Offloaded, Result};

/// The runtime's own work on the host, which gets the command's arguments.
pub(crate) type Job<D> = Box<dyn FnOnce(&[Arg<<D as Driver>::Slab>]) -> Result<()> + Send>;

pub(crate) enum Work<'a, D: Driver> {
    Device(OpRef<'a, D>),
    Callback(Offloaded<Callback>),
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
pub(crate) type OwnedOp<D> = Op<SharedKernel<D>, SharedSequence<D>>;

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

pub(crate) enum HeldStep<D: Driver> {
    Submit(OwnedOp<D>, Arc<[Arg<D::Slab>]>),
    Call(Offloaded<Callback>),
    Run(Offloaded<Job<D>>, Arc<[Arg<D::Slab>]>),
    /// The callback or job is running.
    Busy,
    /// It has failed, but nobody knows yet.
    Fail(Error),
    /// Nothing is left to do but to complete the tick, after all that it follows.
    Retire,
}

impl<D: Driver> HeldStep<D> {
    pub(crate) fn new(work: Work<'_, D>, args: impl FnOnce() -> Arc<[Arg<D::Slab>]>) -> Self {
        match work {
            Work::Device(op) => Self::Submit(op.map(|&it| it.clone(), |&it| it.clone()), args()),
            Work::Callback(callback) => Self::Call(callback),
            Work::Job(job) => Self::Run(job, args()),
            Work::Marker => Self::Retire,
        }
    }
}
