//! The kinds of command. A command is a [`Work`], which says what to do, and a list of arguments,
//! which says what memory it uses and how.
//!
//! Hazards, failures and run-ahead depend only on the arguments, so a new kind of command needs no
//! code for them. The crate's documentation lists the places to change.

use std::sync::Arc;

use ebbtide_runtime_core::client::Callback;
use ebbtide_runtime_core::driver::{Arg, Driver, SharedKernel};
use ebbtide_runtime_core::kernel::Grid;
use ebbtide_runtime_core::replay::SharedSequence;
use ebbtide_runtime_core::{Error, Offloaded, Result};

/// The runtime's own work on the host, such as a copy that the device cannot do. It gets the
/// command's arguments as regions of memory.
pub(crate) type Job<D> = Box<dyn FnOnce(&[Arg<<D as Driver>::Slab>]) -> Result<()> + Send>;

/// What a command does, and where.
pub(crate) enum Work<'a, D: Driver> {
    /// Work for the driver's queue.
    Device(OpRef<'a, D>),
    /// The user's host callback, which a worker runs. It has no arguments.
    Callback(Offloaded<Callback>),
    /// A job, which a worker runs unless one of its inputs has failed.
    Job(Offloaded<Job<D>>),
    /// No work: the tick completes once its waits and the earlier ticks have. Issuing it neither
    /// blocks nor calls the driver, so a collector may do so while a buffer is being dropped.
    Marker,
}

/// An operation of the device. `K` refers to a kernel and `S` to a sequence of steps: by reference
/// in an [`OpRef`], and by ownership in an [`OwnedOp`].
#[derive(Clone, Copy)]
pub(crate) enum Op<K, S> {
    /// Its arguments are the destination and the value.
    Fill,
    /// Its arguments are the source and the destination.
    Copy,
    /// Its arguments are the kernel's.
    Launch(K, Grid),
    /// Runs a part of a graph. Its arguments are the bindings that the steps refer to.
    Replay(S),
    /// Does nothing, but takes a tick and has waits like any other command.
    Barrier,
}

/// An operation as it is issued. Borrowing spares a direct submission any reference counting.
pub(crate) type OpRef<'a, D> = Op<&'a SharedKernel<D>, &'a SharedSequence<D>>;
/// An operation that is held, and so outlives the call that issued it.
pub(crate) type OwnedOp<D> = Op<SharedKernel<D>, SharedSequence<D>>;

impl<K, S> Op<K, S> {
    /// Converts between the borrowed and the owned form.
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

/// What is to be done next for a held command. It starts as one of the first three, or as `Retire`
/// for a marker.
pub(crate) enum HeldStep<D: Driver> {
    /// Hand this operation and its arguments to the driver.
    Submit(OwnedOp<D>, Arc<[Arg<D::Slab>]>),
    /// Have a worker run the user's callback.
    Call(Offloaded<Callback>),
    /// Have a worker run this job with these arguments.
    Run(Offloaded<Job<D>>, Arc<[Arg<D::Slab>]>),
    /// Nothing: a worker is running the callback or job, or the device's loss is being reported.
    Busy,
    /// Record and spread this failure of the command, and then retire it.
    Fail(Error),
    /// Complete the tick on the host, once its waits and the earlier ticks have completed.
    Retire,
}

impl<D: Driver> HeldStep<D> {
    /// The first step of `work`. It calls `args` only if the step needs its own copy of them.
    pub(crate) fn new(work: Work<'_, D>, args: impl FnOnce() -> Arc<[Arg<D::Slab>]>) -> Self {
        match work {
            Work::Device(op) => Self::Submit(op.map(|&it| it.clone(), |&it| it.clone()), args()),
            Work::Callback(callback) => Self::Call(callback),
            Work::Job(job) => Self::Run(job, args()),
            Work::Marker => Self::Retire,
        }
    }
}
