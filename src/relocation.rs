//! The public calls for seeing where buffers lie, and for moving them by defragmenting or spilling.
//!
//! The engine does the moving. A backend that manages its own memory supports none of this.

pub use ebbtide_gc::{BlockMap, BlockState, SlabMap};

use crate::{Client, ClientBuilder, Memory, Result};

impl Memory {
    /// A map of the space's slabs, which are the large allocations that it has taken from the
    /// driver, and of the blocks within them. Allocations wait while the map is made.
    pub fn slabs(&self) -> Result<Vec<SlabMap>> {
        self.device().client().reclamation()?.slabs(self.local()?)
    }
}

impl Client {
    /// Moves arrays closer together, gives the memory that this frees back to the system, and
    /// returns how many bytes were moved. Other threads may go on working meanwhile, and an error
    /// loses no data.
    ///
    /// It waits for the work issued so far. It stops waiting for a stream that finishes nothing for
    /// 100 ms, or whose work is itself waiting for the caller. The arrays that such a stream uses
    /// stay where they are. So do arrays that are exported, have given out their pointer, or alias
    /// other memory.
    ///
    /// You rarely need to call this: an allocation that would fail from fragmentation does as much
    /// of it as it needs.
    pub fn defragment(&self) -> Result<u64> {
        self.reclamation()?.defragment().inspect(|_| self.note_release())
    }
}

impl ClientBuilder {
    /// Sets whether arrays that have not been used lately move to pinned host memory when a
    /// device's default memory runs out. An array comes back when a command next uses it, and the
    /// call that issues that command waits for the copy. Spilling is off by default.
    pub fn spill(self, spill: bool) -> Self {
        self.tune(|it| it.engine.spill = spill)
    }
}
