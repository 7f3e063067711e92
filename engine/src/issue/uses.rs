//! From a command's arguments to the buffers that it uses, and on to the regions that the driver
//! gets.
//!
//! Several arguments may be parts of one buffer, which must be locked only once. And all threads
//! must lock buffers in the same order. So the arguments are merged into a sorted list of [`Use`]s.

use std::ops::{Deref, Range};
use std::ptr;

use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::client::{Arg, Span};
use ebbtide_runtime_core::driver::{self, Driver};
use ebbtide_runtime_core::kernel::Access;
use ebbtide_runtime_core::sync::MutexGuard;
use smallvec::SmallVec;

use crate::buffer::{Buffer, BufferState};

/// A command with up to this many arguments needs no heap allocation for these lists.
const INLINE_ARGS: usize = 16;

/// What a command does with one buffer, taking all its arguments together.
pub(super) struct Use<'a, D: Driver> {
    pub(super) buffer: &'a Buffer<D>,
    /// Some argument may write to the buffer.
    pub(super) writes: bool,
    /// Some argument may depend on the buffer's old contents.
    pub(super) reads: bool,
}

/// A command's uses, sorted by [`Buffer::lock_order`]. It dereferences to the slice of them.
pub(super) struct Uses<'a, D: Driver> {
    list: SmallVec<[Use<'a, D>; INLINE_ARGS]>,
    /// The command's arguments, if any of them is only a part of its buffer. The list then says too
    /// little, and the command is ordered [argument by argument](Self::parts).
    args_with_parts: Option<&'a [Arg<'a>]>,
}

/// What one argument does with some bytes of a buffer.
pub(super) struct Part {
    /// The index of the buffer among the [`Uses`].
    pub(super) index: usize,
    pub(super) bytes: Range<u64>,
    pub(super) access: Access,
}

impl<D: Driver> Uses<'_, D> {
    #[inline]
    pub(super) fn new() -> Self {
        Self { list: SmallVec::new(), args_with_parts: None }
    }

    /// Whether every array among the arguments is the whole of its buffer.
    #[inline]
    pub(super) fn are_whole(&self) -> bool {
        self.args_with_parts.is_none()
    }

    /// Each array among the arguments, for a command whose uses are not [whole](Self::are_whole).
    pub(super) fn parts(&self) -> impl Iterator<Item = Part> {
        self.args_with_parts.unwrap_or_default().iter().filter_map(|arg| match arg {
            Arg::Array(span, access) => Some(Part {
                index: index_of(self, span),
                bytes: span.offset..span.offset + span.len,
                access: *access,
            }),
            Arg::Scalar(_) => None,
        })
    }
}

impl<'a, D: Driver> Deref for Uses<'a, D> {
    type Target = [Use<'a, D>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.list
    }
}

/// The locked state of each buffer, in the same order as the [`Uses`].
pub(super) type Locked<'a, D> = SmallVec<[MutexGuard<'a, BufferState<D>>; INLINE_ARGS]>;

/// A command's arguments as the driver takes them, in their original order.
pub(super) type Resolved<D> = SmallVec<[driver::Arg<<D as Driver>::Slab>; INLINE_ARGS]>;

/// The index in `uses` at which the buffer with this [lock order](Buffer::lock_order) is, or would
/// be inserted.
#[inline]
pub(super) fn position<D: Driver>(uses: &Uses<'_, D>, order: usize) -> usize {
    let is_before = |it: &Use<'_, D>| it.buffer.lock_order() < order;
    // A list that has outgrown its inline storage is long enough for a binary search to pay.
    match uses.list.spilled() {
        true => uses.partition_point(is_before),
        false => uses.iter().take_while(|it| is_before(it)).count(),
    }
}

/// The index in `uses` of the buffer of `span`, which is among them.
#[inline(always)]
fn index_of<D: Driver>(uses: &Uses<'_, D>, span: &Span<'_>) -> usize {
    // Outside loom the lock order is the buffer's address, which needs no downcast.
    let order = match cfg!(ebbtide_loom) {
        true => Buffer::<D>::of(span).map_or(0, Buffer::lock_order),
        false => ptr::from_ref(span.buffer).addr(),
    };
    position(uses, order)
}

/// Fills `uses` with the buffers of `args`, each once, in the order in which they are to be locked.
/// Fails if a buffer belongs to another backend.
#[inline(always)]
pub(super) fn gather_uses<'a, D: Driver>(
    args: &'a [Arg<'a>],
    uses: &mut Uses<'a, D>,
) -> Result<()> {
    for arg in args {
        let Arg::Array(span, access) = arg else { continue };
        let buffer = Buffer::<D>::of(span)?;
        let index = position(uses, buffer.lock_order());
        if !uses.get(index).is_some_and(|it| ptr::eq(it.buffer, buffer)) {
            uses.list.insert(index, Use { buffer, writes: false, reads: false });
        }
        let it = &mut uses.list[index];
        it.writes |= access.writes();
        it.reads |= *access != Access::Overwrite;
        if span.len != buffer.len {
            uses.args_with_parts = Some(args);
        }
    }
    Ok(())
}

/// Fills `resolved` with `args` as the driver takes them. A buffer may move, so its region can be
/// read only now that it is locked.
#[inline(always)]
pub(super) fn resolve<D: Driver>(
    args: &[Arg<'_>],
    uses: &Uses<'_, D>,
    buffers: &Locked<'_, D>,
    resolved: &mut Resolved<D>,
) {
    for arg in args {
        resolved.push(match *arg {
            Arg::Scalar(value) => driver::Arg::Scalar(value),
            Arg::Array(span, access) => {
                let region = buffers[index_of(uses, &span)].region;
                driver::Arg::Array(region.part(span.offset, span.len), access)
            }
        });
    }
}
