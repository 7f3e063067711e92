//! The kinds of command. A command is a [`Work`], which says what to do, and a list of arguments,
//! which says what memory it uses and how.
//!
//! Hazards, failures and run-ahead depend only on the arguments, so a new kind of command needs no
//! code for them. The crate's documentation lists the places to change.

use std::sync::Arc;

use ebbtide_runtime_core::client::Callback;
use ebbtide_runtime_core::contract::library::LibraryMode;
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{Arg, Driver, SharedKernel};
use ebbtide_runtime_core::kernel::Grid;
use ebbtide_runtime_core::replay::SharedSequence;
use ebbtide_runtime_core::{Error, Offloaded, Point, Result};

/// The runtime's own work on the host, such as a copy that the device cannot do. It gets the
/// command's arguments as regions of memory.
pub(crate) type Job<D> = Box<dyn FnOnce(&[Arg<<D as Driver>::Slab>]) -> Result<()> + Send>;

/// The job that makes a library call. It gets the command's point too. In the mode `OnStream`, it
/// has submitted the command's tick to the driver if it succeeds.
pub(crate) type LibraryJob<D> =
    Box<dyn FnOnce(&Point, &[Arg<<D as Driver>::Slab>]) -> Result<()> + Send>;

/// What a command does, and where.
pub(crate) enum Work<'a, D: Driver> {
    /// Work for the driver's queue.
    Device(OpRef<'a, D>),
    /// The user's host callback, which a worker runs. It has no arguments.
    Callback(Offloaded<Callback>),
    /// A job, which a worker runs unless one of its inputs has failed.
    Job(Offloaded<Job<D>>),
    /// A library call, whose job a worker runs unless one of its inputs has failed. In the mode
    /// `OnStream` it must have no waits, so it is never the first of its series.
    Library(LibraryMode, Offloaded<LibraryJob<D>>),
    /// No work: the tick completes once its waits and the earlier ticks have. Issuing it neither
    /// blocks nor calls the driver, so a collector may do so while a buffer is being dropped.
    Marker,
}

/// An operation of the device. `K` refers to a kernel, `S` to a sequence of steps and `T` to
/// timestamps: by reference in an [`OpRef`], and by ownership in an [`OwnedOp`].
#[derive(Clone, Copy)]
pub(crate) enum Op<K, S, T> {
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
    /// A barrier that also reads the device's clock.
    Timestamp(T),
}

/// An operation as it is issued. Borrowing spares a direct submission any reference counting.
pub(crate) type OpRef<'a, D> = Op<&'a SharedKernel<D>, &'a SharedSequence<D>, &'a Arc<Timestamps>>;
/// An operation that is held, and so outlives the call that issued it.
pub(crate) type OwnedOp<D> = Op<SharedKernel<D>, SharedSequence<D>, Arc<Timestamps>>;

impl<K, S, T> Op<K, S, T> {
    /// Converts between the borrowed and the owned form.
    #[inline]
    pub(super) fn map<'a, K2, S2, T2>(
        &'a self,
        kernel: impl FnOnce(&'a K) -> K2,
        sequence: impl FnOnce(&'a S) -> S2,
        timestamps: impl FnOnce(&'a T) -> T2,
    ) -> Op<K2, S2, T2> {
        match self {
            Self::Fill => Op::Fill,
            Self::Copy => Op::Copy,
            Self::Launch(it, grid) => Op::Launch(kernel(it), *grid),
            Self::Replay(it) => Op::Replay(sequence(it)),
            Self::Barrier => Op::Barrier,
            Self::Timestamp(it) => Op::Timestamp(timestamps(it)),
        }
    }
}

/// What is to be done next for a held command. It starts as one of the first four, or as `Retire`
/// for a marker.
pub(crate) enum HeldStep<D: Driver> {
    /// Hand this operation and its arguments to the driver.
    Submit(OwnedOp<D>, Arc<[Arg<D::Slab>]>),
    /// Have a worker run the user's callback.
    Call(Offloaded<Callback>),
    /// Have a worker run this job with these arguments.
    Run(Offloaded<Job<D>>, Arc<[Arg<D::Slab>]>),
    /// Have a worker run this library call's job with these arguments.
    CallLibrary(LibraryMode, Offloaded<LibraryJob<D>>, Arc<[Arg<D::Slab>]>),
    /// Count the tick as submitted, because its job has given it to the driver.
    Submitted,
    /// Nothing: a worker is running the callback or job, or the device's loss is being reported.
    Busy,
    /// Record and spread this failure of the command, and then retire it.
    Fail(Error),
    /// Give the driver a barrier as the tick, because it has queued a part of the failed command.
    FollowPart,
    /// Complete the tick on the host, once its waits and the earlier ticks have completed.
    Retire,
}

impl<D: Driver> HeldStep<D> {
    /// The first step of `work`. It calls `args` only if the step needs its own copy of them.
    pub(crate) fn new(work: Work<'_, D>, args: impl FnOnce() -> Arc<[Arg<D::Slab>]>) -> Self {
        match work {
            Work::Device(op) => {
                Self::Submit(op.map(|&it| it.clone(), |&it| it.clone(), |&it| it.clone()), args())
            }
            Work::Callback(callback) => Self::Call(callback),
            Work::Job(job) => Self::Run(job, args()),
            Work::Library(mode, job) => Self::CallLibrary(mode, job, args()),
            Work::Marker => Self::Retire,
        }
    }

    /// Whether the step needs its inputs, and so is skipped if one of them has failed.
    pub(super) fn reads_inputs(&self) -> bool {
        matches!(self, Self::Submit(..) | Self::Run(..) | Self::CallLibrary(..))
    }

    /// Whether the command ends on the device. The driver then orders it after earlier work, which
    /// need not have completed.
    pub(super) fn is_for_device(&self) -> bool {
        matches!(
            self,
            Self::Submit(..)
                | Self::CallLibrary(LibraryMode::OnStream, ..)
                | Self::Submitted
                | Self::FollowPart
        )
    }
}
