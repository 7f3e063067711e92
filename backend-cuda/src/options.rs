//! What a user can set when making a driver or a compiler.

use std::path::PathBuf;

/// The options of a [`CudaDriver`](crate::CudaDriver).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CudaOptions {
    pub(crate) library_folders: Vec<PathBuf>,
}

impl CudaOptions {
    /// Adds a folder in which to look for NVRTC before the usual places. It may be the folder that
    /// holds the library, the root of a CUDA toolkit, or a Python `site-packages`.
    ///
    /// # Safety
    /// Any library there that is named like NVRTC must be NVIDIA's, since it will be loaded and
    /// run.
    pub unsafe fn add_library_folder(&mut self, folder: PathBuf) {
        self.library_folders.push(folder);
    }
}
