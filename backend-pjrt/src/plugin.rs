//! The entry point of this crate: opening a plugin, and making clients and topologies from it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ebbtide_runtime_core::module::{ModuleCompiler, OptionValue};
use ebbtide_runtime_core::{Result, error};

use crate::callbacks;
use crate::client::PjrtClient;
use crate::compiler::Compiler;
use crate::library::{self, Library};

/// A PJRT plugin. Its library stays loaded until the process ends, since its threads may run until
/// then.
#[derive(Clone, Copy)]
pub struct Plugin(&'static Library);

impl Plugin {
    /// Loads the library at `path`, or finds it already loaded, and checks its version.
    ///
    /// # Safety
    /// Loading runs the library's code, which must be sound. If the library has a `GetPjrtApi`, it
    /// must keep PJRT's contracts with every option and module that it is given.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        library::check_process()?;
        let path = path.as_ref();
        // SAFETY: the caller vouches for the library's code.
        unsafe { Library::load(path, callbacks::custom_call::handler) }.map(Self).map_err(|cause| {
            error!(Unavailable, "cannot use {} as a PJRT plugin: {cause}", path.display())
        })
    }

    /// Starts a client, with options that the plugin defines.
    pub fn client(self, options: &[(String, OptionValue)]) -> Result<PjrtClient> {
        PjrtClient::new(self.0, options, false)
    }

    /// Starts a client that reaches a CPU's memory only through the plugin, as it would a GPU's.
    /// Tests use it to run the code for GPUs on a machine that has none.
    #[doc(hidden)]
    pub fn opaque_client(self, options: &[(String, OptionValue)]) -> Result<PjrtClient> {
        PjrtClient::new(self.0, options, true)
    }

    /// Makes a compiler for devices that need not be present. The plugin defines the name and the
    /// options.
    pub fn topology(
        self,
        name: &str,
        options: &[(String, OptionValue)],
    ) -> Result<Arc<dyn ModuleCompiler>> {
        Ok(Arc::new(Compiler::for_topology(self.0, name, options)?))
    }

    /// The newest version of StableHLO that the plugin reads, if it says.
    pub fn stablehlo_version(self) -> Option<[u32; 3]> {
        self.0.stablehlo_version()
    }
}

impl fmt::Debug for Plugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plugin(PJRT 0.{})", self.0.api.minor_version)
    }
}
