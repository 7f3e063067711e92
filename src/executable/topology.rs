//! Compiling ahead of time, for devices that need not be present.
//!
//! A [`Topology`] stands in for a client: it has a backend's compiler and a compile cache, but no
//! device. This file makes those of the native platforms, and `stablehlo::plugins` those of
//! plugins.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::error;
use ebbtide_runtime_core::module::ModuleCompiler;

use super::{CompileFor, Executable, Program};
use crate::{CompileCache, Result};

/// A description of a kind of device, to compile for with none present.
#[derive(Clone)]
pub struct Topology {
    pub(crate) platform: String,
    pub(crate) toolchain: Toolchain,
    pub(crate) cache: CompileCache,
}

/// The compiler that a topology has, which decides the kind of program that it takes.
#[derive(Clone)]
pub(crate) enum Toolchain {
    /// A native platform's, for the kernels of graphs.
    Kernels(Arc<dyn Compiler>),
    /// A PJRT plugin's, for StableHLO.
    Modules(Arc<dyn ModuleCompiler>),
}

impl Topology {
    /// Describes a native platform's devices, such as `("cuda", "sm_90")`,
    /// `("vulkan", "vulkan1.2")` or `("cpu", "x86-64-v3")`.
    pub fn new(platform: &str, target: &str) -> Result<Self> {
        // SAFETY: the list of folders is empty, so there is no library to vouch for.
        unsafe { Self::with_library_folders(platform, target, &[]) }
    }

    /// Like [`new`](Self::new), with folders to look for NVRTC in first.
    ///
    /// # Safety
    /// As for [`ClientBuilder::library_folder`](crate::ClientBuilder::library_folder): libraries
    /// in the folders will be loaded and run, and the caller vouches for them.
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
                for folder in folders {
                    // SAFETY: the caller vouches for the libraries in the folder.
                    unsafe { options.add_library_folder(folder.clone()) };
                }
                ebbtide_backend_cuda::compiler_for(target, options)
            }
            #[cfg(feature = "vulkan")]
            "vulkan" => ebbtide_backend_vulkan::compiler_for(target),
            _ => Err(error!(Unavailable, "this build cannot compile kernels for {platform:?}")),
        };
        let toolchain = Toolchain::Kernels(compiler?);
        let cache = CompileCache::from_env()?;
        Ok(Self { platform: platform.to_owned(), toolchain, cache })
    }

    /// Uses `cache` in place of the one that [`CompileCache::from_env`] gives.
    #[must_use]
    pub fn with_compile_cache(self, cache: CompileCache) -> Self {
        Self { cache, ..self }
    }

    /// The backend that the topology describes, as
    /// [`Client::raw_platform`](crate::Client::raw_platform) names it.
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

    /// Compiles a program. A graph's kernels must be [`Source`](crate::Source)s, and its memory is
    /// planned under the garbage settings that the environment variables give.
    #[track_caller]
    pub fn compile(&self, program: &impl Program) -> Result<Executable> {
        CompileFor::Topology(self).compile(program)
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
