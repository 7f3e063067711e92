//! Memory that a queue allocates for itself, outside the engine's pool and its limit.
//!
//! There are two kinds: [`Constants`] that the host writes for a command, and [`ArgumentScratch`].
//!
//! Note [Argument copies]: a user may pass a slice at any offset to a kernel, but Vulkan binds a
//! buffer only at aligned offsets. Such an argument, and any other for which `Passing::needs_copy`
//! is true, is copied to scratch memory before the dispatch. The kernel is bound to the copy, and
//! if it may write the copy, that is copied back afterwards.

use std::sync::{Arc, Weak};

use ebbtide_runtime_core::driver::Region;
use ebbtide_runtime_core::{MemoryKind, Result, ensure};

use crate::choices::MAX_ALIGNMENT;
use crate::device::Device;
use crate::memory::SlabRegion;

/// The size of an ordinary scratch slab. A larger one is a multiple of this, or the largest slab
/// that the device allows.
const CHUNK: u64 = 256 << 10;
/// The alignment of everything in a scratch slab, which suits every device.
pub(super) const ALIGNMENT: u64 = MAX_ALIGNMENT;

/// Returns the size of a slab for `needed` bytes that replaces one of `previous` bytes. It is at
/// most `largest`, which must not be less than `needed`.
fn grown_size(needed: u64, previous: u64, largest: u64) -> u64 {
    // Batches in flight may still hold the smaller slabs. Growing by at least half each time keeps
    // their total within a small multiple of the new one.
    needed.max(previous + previous / 2).next_multiple_of(CHUNK).min(largest)
}

/// A slab that is freed when this is dropped. Each batch that uses it holds an `Arc` of it.
pub(super) struct Scratch {
    pub(super) whole: SlabRegion,
    device: Arc<Device>,
}

impl Scratch {
    /// Allocates `len` bytes in the memory space `kind`.
    fn new(device: &Arc<Device>, kind: MemoryKind, len: u64) -> Result<Self> {
        let whole = Region { slab: device.allocate(kind, len)?, offset: 0, len };
        device.probe.count_scratch_made(len);
        Ok(Self { whole, device: device.clone() })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.device.probe.count_scratch_freed(self.whole.len);
        // SAFETY: this device allocated the slab. Every batch that uses it keeps it alive until
        // that batch has finished, so no work uses it now.
        unsafe { self.device.free(self.whole.slab) }
    }
}

/// Pinned host memory for uniform blocks and the patterns of fills.
///
/// Constants are placed one after another in a slab. When that is full, a new slab takes its place,
/// and the old one lives on for as long as a batch keeps it.
#[derive(Default)]
pub(super) struct Constants {
    slab: Option<Arc<Scratch>>,
    /// How many bytes of `slab` are taken.
    used: u64,
}

impl Constants {
    /// Copies `bytes` into a slab, where they stay until a [`rewind`](Self::rewind). Returns their
    /// region, and the slab, which the caller must keep alive while the region is in use.
    pub(super) fn add(
        &mut self,
        device: &Arc<Device>,
        bytes: &[u8],
    ) -> Result<(SlabRegion, Arc<Scratch>)> {
        let len = bytes.len() as u64;
        let slab = match &self.slab {
            Some(slab) if self.used + len <= slab.whole.len => slab,
            _ => {
                let slab =
                    Scratch::new(device, MemoryKind::PinnedHost, len.next_multiple_of(CHUNK))?;
                self.used = 0;
                self.slab.insert(Arc::new(slab))
            }
        };
        let region = slab.whole.part(self.used, len);
        self.used += len.next_multiple_of(ALIGNMENT);
        // SAFETY: pinned memory is mapped, and the region is as long as `bytes`. Constants start at
        // multiples of `ALIGNMENT`, so no other one shares the region's atoms.
        unsafe { device.write(bytes.as_ptr(), region) }.map(|()| (region, slab.clone()))
    }

    /// Starts filling the slab from its beginning again. No unfinished work may still read it.
    pub(super) fn rewind(&mut self) {
        self.used = 0;
    }
}

/// Device memory for copies of a launch's arguments. See Note [Argument copies].
///
/// All of a queue's launches use the same slab, and barriers keep them from doing so at once.
#[derive(Default)]
pub(super) struct ArgumentScratch {
    /// The slab in use. The reference is weak, so that a large slab is freed as soon as the batches
    /// that use it have finished.
    current: Weak<Scratch>,
    /// The same slab if it has the ordinary size, which is small enough to keep for later launches.
    kept: Option<Arc<Scratch>>,
}

impl ArgumentScratch {
    /// Returns a slab of at least `len` bytes, which the caller must keep alive while it is in use.
    pub(super) fn room_for(&mut self, device: &Arc<Device>, len: u64) -> Result<Arc<Scratch>> {
        let current = self.current.upgrade();
        let size = current.as_ref().map_or(0, |it| it.whole.len);
        if let Some(current) = current.filter(|_| size >= len) {
            return Ok(current);
        }
        let largest = device.adapter.space(MemoryKind::Device)?.max_allocation;
        ensure!(
            len <= largest,
            LimitExceeded,
            "the launch's unaligned arguments must be copied to {len} bytes of scratch memory, and \
             {} allocates at most {largest} at once; start the slices at multiples of {} bytes",
            device.adapter.name,
            device.adapter.limits.min_storage_buffer_offset_alignment
        );
        let size = grown_size(len, size, largest);
        let scratch = Arc::new(Scratch::new(device, MemoryKind::Device, size)?);
        self.current = Arc::downgrade(&scratch);
        self.kept = Some(scratch.clone()).filter(|it| it.whole.len == CHUNK);
        Ok(scratch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scratch_grows_by_half_in_whole_chunks_but_never_past_the_largest_slab() {
        let largest = (4 << 30) - ALIGNMENT;
        assert_eq!(grown_size(1, 0, largest), CHUNK);
        assert_eq!(grown_size(4 * CHUNK + 1, 4 * CHUNK, largest), 6 * CHUNK);
        assert_eq!(grown_size((3 << 30) + 1, 3 << 30, largest), largest);
        assert_eq!(grown_size(largest - 1, 0, largest), largest);
    }
}
