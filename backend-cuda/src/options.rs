//! x

use std::path::PathBuf;

/// The options of a [`CudaDriver`](crate::CudaDriver).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CudaOptions {
    pub(crate) library_folders: Vec<PathBuf>,
}

impl CudaOptions {
    /// Adds a folder to look for NVRTC in first. It is the library's own, a toolkit's, or a
    /// Python `site-packages`.
    ///
    /// # Safety
    /// A library there that is named like NVRTC is NVIDIA's.
    pub unsafe fn add_library_folder(&mut self, folder: PathBuf) {
        self.library_folders.push(folder);
    }
}
