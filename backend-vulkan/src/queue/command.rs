//! Prepared commands: what `prepare` and `replay` produce, and `record` writes into a batch.

use std::sync::Arc;

use ash::vk;
use smallvec::SmallVec;

use super::batch::Batch;
use super::hazards::RegionAccess;
use crate::memory::SlabRegion;

/// A command that has all the memory and descriptors that it needs, so that recording it cannot
/// fail. It is valid only in the batch that it was prepared for, which keeps those alive.
#[expect(clippy::large_enum_variant, reason = "a launch is the usual one, and must not allocate")]
pub(super) enum Prepared {
    /// A command that only waits, which its batch does for it.
    Nothing,
    Copy {
        src: SlabRegion,
        dst: SlabRegion,
    },
    /// A fill with a value that no 4-byte word can express. `pattern` holds the first bytes of the
    /// result, and copies spread them over `dst`.
    Repeat {
        pattern: SlabRegion,
        dst: SlabRegion,
    },
    /// A fill of the aligned region `words` with `word`. `edges` has the source and the destination
    /// of a copy for each of the odd ends before and after that region.
    Fill {
        words: SlabRegion,
        word: u32,
        edges: Vec<(SlabRegion, SlabRegion)>,
    },
    Launch(PreparedLaunch),
    /// Several steps of a sequence, which are already in a secondary command buffer.
    Run(Arc<RecordedRun>),
}

pub(super) struct PreparedLaunch {
    pub(super) pipeline: vk::Pipeline,
    pub(super) layout: vk::PipelineLayout,
    /// The descriptor set, or null if the kernel has no bindings.
    pub(super) set: vk::DescriptorSet,
    pub(super) push_constants: SmallVec<[u8; 128]>,
    /// The number of workgroups along each axis.
    pub(super) groups: [u32; 3],
    /// The region of each array argument. For a copied argument, that is the copy.
    pub(super) accesses: SmallVec<[RegionAccess; 6]>,
    pub(super) copies: Vec<ArgumentCopy>,
}

/// An argument that is copied before its launch. See Note [Argument copies] in `scratch.rs`.
pub(super) struct ArgumentCopy {
    pub(super) original: SlabRegion,
    pub(super) copy: SlabRegion,
    /// Whether the kernel may write the copy, which must then be copied back.
    pub(super) written: bool,
}

/// A secondary command buffer with the steps of one run, and the barriers between them. The `runs`
/// module says what a run is.
///
/// Any number of batches of one queue family may execute it at once, because it writes only the
/// sequence's bindings, whose accesses the engine orders.
pub(super) struct RecordedRun {
    pub(super) batch: Batch,
    /// Regions that together cover everything that the steps touch in the bindings.
    pub(super) accesses: Vec<RegionAccess>,
}
