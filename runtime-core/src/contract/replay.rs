//! Sequences of commands that a queue is given again and again, each time on other memory.
//!
//! The engine turns the device's work in a graph into [`Sequence`]s, and submits each as one
//! [`Command::Replay`]. A simple driver runs the steps one by one, with [`Step::bind`]. A driver
//! that can do better records them once, as a CUDA graph say, and keeps that in
//! [`Sequence::recording`].
//!
//! A step cannot name its memory, since that differs between replays. So where a command has a
//! slab, a step has the index of a *binding*: one of the regions that come with each replay.
//!
//! A graph may also take scalars, which come as further bindings. A step that depends on them
//! [varies](Step::varies), and a driver that records must bind it anew for each replay. It
//! says that it does with [`Driver::replays_varying_steps`].

use std::sync::Arc;

use smallvec::SmallVec;

use crate::contract::Scalar;
use crate::contract::driver::{Arg, Command, Driver, Region, SharedKernel};
use crate::contract::kernel::{Access, Grid};
use crate::contract::schedule::varying::{Operands, Varying};
use crate::time::Offloaded;

/// A [`Command`] whose regions lie in bindings. It meets the same conditions as the command of the
/// same name. `K` is a handle to a kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Step<K> {
    /// See [`Command::Fill`].
    Fill {
        /// The region to write.
        dst: Region<usize>,
        /// The value of each element.
        value: Scalar,
    },
    /// See [`Command::Copy`].
    Copy {
        /// The region to read.
        src: Region<usize>,
        /// The region to write.
        dst: Region<usize>,
    },
    /// See [`Command::Launch`].
    Launch {
        /// The kernel.
        kernel: K,
        /// The size of the launch, which is not empty.
        grid: Grid,
        /// The arguments, which match the kernel's signature.
        args: Vec<Arg<usize>>,
    },
    /// A step that depends on the scalars among the bindings. [`bind`](Self::bind) makes a
    /// [`Command::Barrier`] of it in a replay in which it has nothing to do.
    Varying(Box<Varying<K>>),
}

impl<K> Step<K> {
    /// Whether the step's command may differ between two replays on the same memory.
    #[inline]
    pub fn varies(&self) -> bool {
        matches!(self, Self::Varying(_))
    }

    /// The regions that the step may touch, and how it uses each.
    pub fn accesses(&self) -> impl Iterator<Item = (Region<usize>, Access)> {
        let step = if let Self::Varying(varying) = self { &varying.step } else { self };
        let (fixed, args): (_, &[_]) = match step {
            Self::Fill { dst, .. } => ([None, Some((*dst, Access::Overwrite))], &[]),
            Self::Copy { src, dst } => {
                ([Some((*src, Access::Read)), Some((*dst, Access::Overwrite))], &[])
            }
            Self::Launch { args, .. } => ([None, None], args),
            Self::Varying(_) => unreachable!("a varying step holds a fixed one"),
        };
        fixed.into_iter().flatten().chain(args.iter().filter_map(Arg::array))
    }
}

impl Region<usize> {
    /// Resolves this part of a binding to a region of a slab, given the bindings of one replay.
    #[inline]
    pub fn bind<S: Copy>(&self, bindings: &[Arg<S>]) -> Region<S> {
        let (binding, _) = bindings[self.slab].array().expect("a binding is an array");
        binding.part(self.offset, self.len)
    }
}

impl<K: Send> Step<Arc<Offloaded<K>>> {
    /// Resolves this step to a command, given the bindings of one replay, and calls `take` with it.
    #[inline]
    pub fn bind<D: Driver<Kernel = K>, R>(
        &self,
        bindings: &[Arg<D::Slab>],
        take: impl FnOnce(Command<'_, D>) -> R,
    ) -> R {
        match self {
            Self::Fill { dst, value } => {
                take(Command::Fill { dst: dst.bind(bindings), value: *value })
            }
            Self::Copy { src, dst } => {
                take(Command::Copy { src: src.bind(bindings), dst: dst.bind(bindings) })
            }
            Self::Launch { kernel, grid, args } => {
                let bind = |arg: &Arg<usize>| match *arg {
                    Arg::Array(region, access) => Arg::Array(region.bind(bindings), access),
                    Arg::Scalar(value) => Arg::Scalar(value),
                };
                let args: SmallVec<[_; 16]> = args.iter().map(bind).collect();
                take(Command::Launch { kernel, grid: *grid, args: &args })
            }
            Self::Varying(varying) => bind_varying(varying, bindings, take),
        }
    }
}

/// The part of [`Step::bind`] for a varying step. It is kept out of line, so that other steps do
/// not pay for it.
#[inline(never)]
fn bind_varying<D: Driver, R>(
    varying: &Varying<SharedKernel<D>>,
    bindings: &[Arg<D::Slab>],
    take: impl FnOnce(Command<'_, D>) -> R,
) -> R {
    let Operands { grid, args } = varying.resolve(bindings);
    let bind = |arg: &Arg<usize>| match *arg {
        Arg::Array(region, access) => Arg::Array(region.bind(bindings), access),
        Arg::Scalar(value) => Arg::Scalar(value),
    };
    let args: SmallVec<[_; 16]> = args.iter().map(bind).collect();
    take(match (&varying.step, &args[..]) {
        (Step::Launch { kernel, .. }, args) if !grid.is_empty() => {
            Command::Launch { kernel, grid, args }
        }
        (Step::Copy { .. }, &[Arg::Array(src, _), Arg::Array(dst, _)]) if dst.len > 0 => {
            Command::Copy { src, dst }
        }
        (Step::Fill { .. }, &[Arg::Array(dst, _), Arg::Scalar(value)]) if dst.len > 0 => {
            Command::Fill { dst, value }
        }
        _ => Command::Barrier,
    })
}

/// A shared handle to a sequence. A queue clones it to keep the sequence alive while a replay is in
/// flight. It may be dropped anywhere, because the sequence's destructor runs on a worker.
pub type SharedSequence<D> = Arc<Offloaded<Sequence<D>>>;

/// Steps that run in order, on one device but perhaps on several of its queues at once.
pub struct Sequence<D: Driver> {
    /// Whatever the driver keeps to replay the steps cheaply. It starts as the default value, and
    /// is dropped before the steps' kernels.
    pub recording: D::Recording,
    steps: Vec<Step<SharedKernel<D>>>,
    uses: Vec<(usize, Access)>,
}

impl<D: Driver> Sequence<D> {
    /// Makes a sequence of at least one step. Each launch must already have passed
    /// [`Driver::prepare`] and [`Driver::check_launch`].
    pub fn new(steps: Vec<Step<SharedKernel<D>>>) -> Self {
        let accesses = steps.iter().flat_map(Step::accesses);
        let mut uses: Vec<_> = accesses.map(|(at, access)| (at.slab, !access.writes())).collect();
        // False sorts first, so the entry that is kept for a binding is a write if there is one.
        uses.sort_unstable();
        uses.dedup_by_key(|(binding, _)| *binding);
        let access = |only_read| if only_read { Access::Read } else { Access::ReadWrite };
        let uses = uses.into_iter().map(|(binding, only_read)| (binding, access(only_read)));
        Self { recording: D::Recording::default(), uses: uses.collect(), steps }
    }

    /// The steps, in order.
    #[inline]
    pub fn steps(&self) -> &[Step<SharedKernel<D>>] {
        &self.steps
    }

    /// The index of each binding that the steps touch, in rising order. The access is `ReadWrite`
    /// if any step writes that binding, and otherwise `Read`.
    #[inline]
    pub fn uses(&self) -> &[(usize, Access)] {
        &self.uses
    }
}
