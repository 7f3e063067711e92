//! Runs of commands that a queue is given again and again, each time on other memory.
//!
//! Where a command has a slab, a step has the index of a *binding*: one of the regions that come with
//! each replay.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::contract::Scalar;
use crate::contract::driver::{Arg, Command, Driver, Region, SharedKernel};
use crate::contract::kernel::{Access, Grid};
use crate::time::Offloaded;

/// A [`Command`] over bindings, under the same conditions. `K` refers to a kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Step<K> {
    /// See [`Command::Fill`].
    Fill {
        /// What to write.
        dst: Region<usize>,
        /// What to write there.
        value: Scalar,
    },
    /// See [`Command::Copy`].
    Copy {
        /// What to read.
        src: Region<usize>,
        /// What to write.
        dst: Region<usize>,
    },
    /// See [`Command::Launch`].
    Launch {
        /// The kernel.
        kernel: K,
        /// Not empty.
        grid: Grid,
        /// They match the kernel's signature.
        args: Vec<Arg<usize>>,
    },
}

impl<K> Step<K> {
    /// The memory that it touches, and how.
    pub fn accesses(&self) -> impl Iterator<Item = (Region<usize>, Access)> {
        let (fixed, args): (_, &[_]) = match self {
            Self::Fill { dst, .. } => ([None, Some((*dst, Access::Overwrite))], &[]),
            Self::Copy { src, dst } => {
                ([Some((*src, Access::Read)), Some((*dst, Access::Overwrite))], &[])
            }
            Self::Launch { args, .. } => ([None, None], args),
        };
        fixed.into_iter().flatten().chain(args.iter().filter_map(Arg::array))
    }
}

impl Region<usize> {
    /// The memory that this part of a binding is, in one replay.
    #[inline]
    pub fn bind<S: Copy>(&self, bindings: &[Arg<S>]) -> Region<S> {
        let (binding, _) = bindings[self.slab].array().expect("a binding is an array");
        binding.part(self.offset, self.len)
    }
}

impl<K: Send> Step<Arc<Offloaded<K>>> {
    /// Gives `take` the command that this step is, in one replay.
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
        }
    }
}

/// A sequence that a queue may keep for as long as it needs, and drop anywhere.
pub type SharedSequence<D> = Arc<Offloaded<Sequence<D>>>;

/// Steps that run in order, on one device but perhaps on several of its queues at once.
pub struct Sequence<D: Driver> {
    /// The driver's own. It is dropped before the steps' kernels.
    pub recording: D::Recording,
    steps: Vec<Step<SharedKernel<D>>>,
    uses: Vec<(usize, Access)>,
}

impl<D: Driver> Sequence<D> {
    /// A sequence of at least one step, whose kernels are prepared and whose launches are checked.
    pub fn new(steps: Vec<Step<SharedKernel<D>>>) -> Self {
        let accesses = steps.iter().flat_map(Step::accesses);
        let mut uses: Vec<_> = accesses.map(|(at, access)| (at.slab, !access.writes())).collect();
        uses.sort_unstable();
        uses.dedup_by_key(|(binding, _)| *binding);
        let access = |only_read| if only_read { Access::Read } else { Access::ReadWrite };
        let uses = uses.into_iter().map(|(binding, only_read)| (binding, access(only_read)));
        Self { recording: D::Recording::default(), uses: uses.collect(), steps }
    }

    /// Its steps.
    #[inline]
    pub fn steps(&self) -> &[Step<SharedKernel<D>>] {
        &self.steps
    }

    /// The bindings that its steps touch, in rising order, and whether any writes them.
    #[inline]
    pub fn uses(&self) -> &[(usize, Access)] {
        &self.uses
    }
}
