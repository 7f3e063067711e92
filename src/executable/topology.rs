//! Compiling for devices that are not there.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::error;

use super::{Executable, Program, Site};
use crate::{CompileCache, Result, stablehlo};

/// A description of a kind of device, to compile for with none present.
#[derive(Clone)]
pub struct Topology {
    pub(crate) platform: String,
    pub(crate) toolchain: Toolchain,
    pub(crate) cache: CompileCache,
}

#[derive(Clone)]
pub(crate) enum Toolchain {
    Kernels(Arc<dyn Compiler>),
    Modules(stablehlo::PluginTopology),
}

impl Topology {
    /// Describes a native platform's devices: `("cuda", "sm_90")`, `("vulkan", "vulkan1.2")` or
    /// `("cpu", "x86-64-v3")`, say.
    pub fn new(platform: &str, target: &str) -> Result<Self> {
        // SAFETY: there is no folder.
        unsafe { Self::with_library_folders(platform, target, &[]) }
    }

    /// Like [`new`](Self::new), with folders to look for NVRTC in first.
    ///
    /// # Safety
    /// As for [`ClientBuilder::library_folder`](crate::ClientBuilder::library_folder).
    #[allow(unused_variables, reason = "a build may have no backend")]
    #[doc(hidden)]
    pub unsafe fn with_library_folders(
        platform: &str,
        target: &str,
        folders: &[PathBuf],
    ) -> Result<Self> {
        let compiler = match platform {
            #[cfg(feature = "cpu")]
            "cpu" => ebbtide_backend_cpu::compiler_for(target),
            #[cfg(feature = "cuda")]
            "cuda" => {
                let mut options = ebbtide_backend_cuda::CudaOptions::default();
                // SAFETY: the caller's promise.
                folders.iter().for_each(|it| unsafe { options.add_library_folder(it.clone()) });
                ebbtide_backend_cuda::compiler_for(target, options)
            }
            #[cfg(feature = "vulkan")]
            "vulkan" => ebbtide_backend_vulkan::compiler_for(target),
            _ => Err(error!(Unavailable, "this build cannot compile kernels for {platform:?}")),
        };
        let (toolchain, cache) = (Toolchain::Kernels(compiler?), CompileCache::from_env()?);
        Ok(Self { platform: platform.to_owned(), toolchain, cache })
    }

    /// Uses `cache` in place of the environment's.
    #[must_use]
    pub fn with_compile_cache(self, cache: CompileCache) -> Self {
        Self { cache, ..self }
    }

    /// The backend that it is of, as [`Client::raw_platform`](crate::Client::raw_platform) names it.
    pub fn raw_platform(&self) -> &str {
        &self.platform
    }

    pub(crate) fn kernel_compiler(&self) -> Result<&Arc<dyn Compiler>> {
        match &self.toolchain {
            Toolchain::Kernels(compiler) => Ok(compiler),
            Toolchain::Modules(_) => {
                Err(error!(Unsupported, "a plugin's topology compiles only StableHLO"))
            }
        }
    }

    /// Compiles a program. A graph's kernels must be sources, and its memory is planned under the
    /// environment's garbage settings.
    #[track_caller]
    pub fn compile(&self, program: &impl Program) -> Result<Executable> {
        Site::Topology(self).compile(program)
    }
}

impl fmt::Debug for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kernel_compiler() {
            Ok(compiler) => write!(f, "Topology({}, {})", self.platform, compiler.target()),
            Err(_) => write!(f, "Topology({})", self.platform),
        }
    }
}
