//! The commands that a queue runs, and their operands.

use std::sync::Arc;

use super::Driver;
use crate::contract::kernel::{Access, Grid};
use crate::contract::replay::SharedSequence;
use crate::contract::{Error, Scalar};
use crate::time::Offloaded;

/// A range of a slab.
#[derive(Clone, Copy, Debug)]
pub struct Region<S> {
    /// The slab, or in a step of a [sequence](crate::replay) the index of a binding.
    pub slab: S,
    /// The position of the region's first byte in the slab.
    pub offset: u64,
    /// The number of bytes.
    pub len: u64,
}

impl<S: Copy> Region<S> {
    /// The `len` bytes from `offset` on within this region.
    #[inline]
    pub fn part(&self, offset: u64, len: u64) -> Self {
        debug_assert!(offset + len <= self.len);
        Self { slab: self.slab, offset: self.offset + offset, len }
    }
}

/// An argument of a launch.
#[derive(Clone, Copy, Debug)]
pub enum Arg<S> {
    /// An array, aligned for its dtype and perhaps empty, and what the kernel does with it.
    Array(Region<S>, Access),
    /// A scalar.
    Scalar(Scalar),
}

impl<S: Copy> Arg<S> {
    /// The argument's region and access, if it is an array.
    #[inline]
    pub fn array(&self) -> Option<(Region<S>, Access)> {
        match *self {
            Self::Array(region, access) => Some((region, access)),
            Self::Scalar(_) => None,
        }
    }
}

/// A shared handle to a loaded kernel. A queue clones it to keep the kernel alive while a launch is
/// in flight. It may be dropped anywhere, because the kernel's destructor runs on a worker.
pub type SharedKernel<D> = Arc<Offloaded<<D as Driver>::Kernel>>;

/// One piece of work for a queue. Later releases may add kinds, so a driver refuses any kind that
/// it does not know with [`unsupported`](Self::unsupported).
#[non_exhaustive]
pub enum Command<'a, D: Driver> {
    /// Repeats `value` over a region that is not empty.
    Fill {
        /// The region to write. Its offset and length are multiples of the value's size.
        dst: Region<D::Slab>,
        /// The value of each element.
        value: Scalar,
    },
    /// Copies between two regions of one length, which are not empty and do not overlap.
    Copy {
        /// The region to read.
        src: Region<D::Slab>,
        /// The region to write.
        dst: Region<D::Slab>,
    },
    /// Runs a kernel.
    Launch {
        /// The kernel.
        kernel: &'a SharedKernel<D>,
        /// The size of the launch, which is not empty.
        grid: Grid,
        /// The arguments, which match the kernel's signature. A struct is several of them, as
        /// [`by_value`](crate::contract::by_value) explains.
        args: &'a [Arg<D::Slab>],
    },
    /// Runs the steps of a sequence in order, as one command. The queue may stop at a step that
    /// fails. [`Step::bind`](crate::replay::Step::bind) turns each step into an ordinary command.
    Replay {
        /// The sequence, which is for this queue's device.
        sequence: &'a SharedSequence<D>,
        /// The memory that the steps refer to by index. Each binding is an array, perhaps empty, in
        /// a space of [full reach](crate::Reach::Full). A binding that is written overlaps no
        /// other. After the arrays come the graph's scalars, if it has any.
        bindings: &'a [Arg<D::Slab>],
    },
    /// Touches no memory. Its tick completes after the earlier commands and after its waits.
    Barrier,
}

impl<D: Driver> Command<'_, D> {
    /// The error for a kind of command that a driver does not know.
    #[cold]
    pub fn unsupported(&self) -> Error {
        crate::error!(Unsupported, "the driver does not know this kind of command; update it")
    }
}

impl<D: Driver> Clone for Command<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Driver> Copy for Command<'_, D> {}

impl<D: Driver> Command<'_, D> {
    /// The regions that the command touches, and how it uses each.
    pub fn accesses(&self) -> impl Iterator<Item = (Region<D::Slab>, Access)> {
        let (fixed, args): (_, &[_]) = match *self {
            Self::Fill { dst, .. } => ([None, Some((dst, Access::Overwrite))], &[]),
            Self::Copy { src, dst } => {
                ([Some((src, Access::Read)), Some((dst, Access::Overwrite))], &[])
            }
            Self::Launch { args, .. } | Self::Replay { bindings: args, .. } => ([None, None], args),
            Self::Barrier => ([None, None], &[]),
        };
        fixed.into_iter().flatten().chain(args.iter().filter_map(Arg::array))
    }
}
