//! Compiling and loading StableHLO modules.
//!
//! A PJRT plugin compiles a module whole. This file reaches it only through the traits of
//! [`ebbtide_runtime_core::module`], and leaves caching and storing to [`CompiledModule`]. Finding
//! and opening plugins is in `plugins`. On the other platforms, `native` makes a graph of a module.

#[cfg(feature = "stablehlo")]
mod native;
pub(crate) mod plugins;
#[cfg(feature = "stablehlo")]
mod tuning;

use std::fmt;
use std::sync::Arc;

use ebbtide_program::{CompiledModule, CompiledProgram, Payload};
pub use ebbtide_runtime_core::module::OptionValue;
use ebbtide_runtime_core::module::{ModuleCompiler, ModuleOptions};
use ebbtide_runtime_core::{ensure, error, executable, wire};

pub use self::plugins::{plugin_platforms, register_plugin};
use crate::executable::{CompileFor, LocalParts, Toolchain, sealed};
use crate::{Bytes, CallbackRole, Client, Error, Executable, HostCallback, Result, Topology};

/// A StableHLO module, and how to spread it over devices, for a client to
/// [compile](Client::compile). Clones are cheap.
#[derive(Clone)]
#[must_use]
pub struct StableHlo {
    /// A copy of the user's code. If the host had no room for one, this is the error, which
    /// compiling reports.
    code: Result<Arc<[u8]>>,
    options: ModuleOptions,
}

impl StableHlo {
    /// A module with a function `main`, as MLIR bytecode. A PJRT plugin also reads text.
    pub fn new(code: impl AsRef<[u8]>) -> Self {
        Self { code: wire::share(code.as_ref()), options: ModuleOptions::default() }
    }

    /// Sets how many replicas, or copies of the module, run side by side. The default is the
    /// `mhlo.num_replicas` in the module's text, or one.
    pub fn num_replicas(mut self, count: usize) -> Self {
        self.options.replicas = Some(count);
        self
    }

    /// Sets how many devices share the work of each replica, as the module's shardings say. The
    /// default is the `mhlo.num_partitions` in the module's text, or one.
    pub fn num_partitions(mut self, count: usize) -> Self {
        self.options.partitions = Some(count);
        self
    }

    /// Chooses the devices by their `local_hardware_id`: one for each partition of the first
    /// replica, then of the second, and so on. The default is the first devices, in order.
    pub fn device_assignment(mut self, ids: impl IntoIterator<Item = usize>) -> Self {
        self.options.devices = Some(ids.into_iter().collect());
        self
    }
}

impl fmt::Debug for StableHlo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = Bytes(self.code.as_ref().map_or(0, |code| code.len() as u64));
        write!(f, "StableHlo({size}, {:?})", self.options)
    }
}

/// The error for a platform that cannot compile modules, or cannot run those of a plugin.
fn no_stablehlo(platform: &str) -> Error {
    error!(
        Unsupported,
        "of the native platforms, cpu, cuda and vulkan compile modules, and only with the cargo \
         feature `stablehlo`. {platform} is no PJRT plugin; for a plugin's executables and \
         topologies, use the platform \"xla-cpu\" or another plugin"
    )
}

/// The plugin's compiler, or `None` on a native platform.
fn module_compiler(compile_for: CompileFor<'_>) -> Result<Option<&dyn ModuleCompiler>> {
    Ok(match compile_for {
        CompileFor::Client(client) => client.live()?.backend.modules().map(|it| it as _),
        CompileFor::Topology(topology) => match &topology.toolchain {
            Toolchain::Modules(compiler) => Some(&**compiler),
            Toolchain::Kernels(_) => None,
        },
    })
}

fn version(compile_for: CompileFor<'_>) -> Result<Option<[u32; 3]>> {
    match module_compiler(compile_for)? {
        Some(compiler) => Ok(compiler.stablehlo_version()),
        #[cfg(feature = "stablehlo")]
        None => native::target(compile_for).map(|_| Some(native::VERSION)),
        #[cfg(not(feature = "stablehlo"))]
        None => Err(no_stablehlo(compile_for.platform())),
    }
}

impl Client {
    /// The version of StableHLO that modules should be written for, or `None` if the client's
    /// plugin does not say. It fails as unsupported if the client compiles no modules.
    pub fn stablehlo_version(&self) -> Result<Option<[u32; 3]>> {
        version(CompileFor::Client(self))
    }
}

impl Topology {
    /// Like [`Client::stablehlo_version`].
    pub fn stablehlo_version(&self) -> Result<Option<[u32; 3]>> {
        version(CompileFor::Topology(self))
    }
}

impl sealed::Program for StableHlo {
    fn compile(&self, compile_for: CompileFor<'_>) -> Result<Executable> {
        let code = self.code.clone()?;
        let Some(compiler) = module_compiler(compile_for)? else {
            #[cfg(feature = "stablehlo")]
            return native::compile(code, &self.options, compile_for);
            #[cfg(not(feature = "stablehlo"))]
            return Err(no_stablehlo(compile_for.platform()));
        };
        let cache = match compile_for {
            CompileFor::Client(client) => client.compile_cache()?,
            CompileFor::Topology(topology) => topology.cache.clone(),
        };
        let module = CompiledModule::compile(compiler, code.clone(), &self.options, &cache)?;
        let payload = Payload::Module(module);
        let program = CompiledProgram::new(compile_for.platform(), compiler.target(), payload);
        let callback_count = compiler.count_callbacks(&code);
        Ok(Executable::new(program, LocalParts { callback_count, ..LocalParts::default() }))
    }
}

/// Makes `module` ready to run on `devices`, which are local devices of `client` and all differ.
/// `callback_count` is how many callbacks the module finds by their positions, if that is known.
///
/// # Safety
/// If the module was deserialized, its bytes are what a compiler made.
pub(crate) unsafe fn load(
    module: &CompiledModule,
    callback_count: Option<usize>,
    client: &Client,
    devices: &[usize],
    callbacks: &[HostCallback],
) -> Result<Arc<dyn executable::Executable>> {
    let backend = client.live()?.backend.modules();
    let backend = backend.ok_or_else(|| no_stablehlo(client.raw_platform()))?;
    // Too many callbacks suggest that the user has numbered them as the Python source has them. The
    // module would then call the wrong ones, and nothing else would notice.
    if let Some(wanted @ 1..) = callback_count
        && let Some(last) = callbacks.iter().rposition(|it| *it.role() == CallbackRole::Indexed)
    {
        ensure!(
            last < wanted,
            InvalidArgument,
            "the module has {wanted} host callbacks, but is given {}. JAX leaves out those whose \
             results are unused, and does not number the others in the order of the source",
            last + 1
        );
    }
    let module = module.for_backend(backend)?;
    // SAFETY: the caller vouches that a compiler made the module.
    unsafe { backend.load_module(module, devices, callbacks.to_vec()) }
}
