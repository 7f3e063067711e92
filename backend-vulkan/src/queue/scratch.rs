//! Memory that a queue needs for itself.

use std::sync::{Arc, Weak};

use ebbtide_runtime_core::driver::Region;
use ebbtide_runtime_core::{MemoryKind, Result};

use crate::VulkanSlab;
use crate::device::Device;

/// The size of an ordinary scratch slab.
pub(super) const CHUNK: u64 = 256 << 10;
/// No device asks for more alignment, of a binding or of a flush.
pub(super) const ALIGNMENT: u64 = 256;

/// A slab that the batches which use it hold.
pub(crate) struct Scratch {
    pub(super) whole: Region<VulkanSlab>,
    device: Arc<Device>,
}

impl Scratch {
    /// At least `len` bytes.
    pub(super) fn new(device: &Arc<Device>, kind: MemoryKind, len: u64) -> Result<Self> {
        let len = len.next_multiple_of(CHUNK);
        let whole = Region { slab: device.allocate(kind, len)?, offset: 0, len };
        Ok(Self { whole, device: device.clone() })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: no unfinished batch holds it.
        unsafe { self.device.free(self.whole.slab) }
    }
}

/// Host memory for uniforms and the patterns of fills, taken from one slab after another.
#[derive(Default)]
pub(crate) struct Constants {
    slab: Option<Arc<Scratch>>,
    used: u64,
}

impl Constants {
    /// Memory that holds `bytes` until a [`rewind`](Self::rewind), and the slab to keep for it.
    pub(super) fn add(
        &mut self,
        device: &Arc<Device>,
        bytes: &[u8],
    ) -> Result<(Region<VulkanSlab>, Arc<Scratch>)> {
        let len = bytes.len() as u64;
        let slab = match &self.slab {
            Some(slab) if self.used + len <= slab.whole.len => slab,
            _ => {
                let slab = Scratch::new(device, MemoryKind::PinnedHost, len)?;
                self.used = 0;
                self.slab.insert(Arc::new(slab))
            }
        };
        let region = slab.whole.part(self.used, len);
        self.used += len.next_multiple_of(ALIGNMENT);
        // SAFETY: the region is mapped, as long as the bytes, and in atoms of its own.
        unsafe { device.write(bytes.as_ptr(), region) }.map(|()| (region, slab.clone()))
    }

    /// Takes its slab from the start again, once no work reads it.
    pub(super) fn rewind(&mut self) {
        self.used = 0;
    }
}

/// Where a launch puts copies of arguments that cannot be bound where they lie. All of a queue's
/// launches share one slab, ordered by barriers. A large one goes when they have finished.
#[derive(Default)]
pub(crate) struct StandIns {
    current: Weak<Scratch>,
    kept: Option<Arc<Scratch>>,
}

impl StandIns {
    pub(super) fn room_for(&mut self, device: &Arc<Device>, len: u64) -> Result<Arc<Scratch>> {
        let current = self.current.upgrade();
        let size = current.as_ref().map_or(0, |it| it.whole.len);
        if let Some(current) = current.filter(|_| size >= len) {
            return Ok(current);
        }
        // Growing by half bounds what the outgrown ones add up to.
        let scratch = Arc::new(Scratch::new(device, MemoryKind::Device, len.max(size + size / 2))?);
        self.current = Arc::downgrade(&scratch);
        self.kept = Some(scratch.clone()).filter(|it| it.whole.len == CHUNK);
        Ok(scratch)
    }
}
