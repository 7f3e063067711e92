//! Turns CUDA C++, PTX or a cubin into a [`Binary`].
//!
//! A driver has a compiler for the architectures of its GPUs. [`compiler_for`] makes one with no
//! driver, to compile ahead of time. CUDA C++ goes through [`Nvrtc`]; PTX and cubins are only
//! checked and wrapped.

use std::sync::{Arc, OnceLock, Weak};

use ebbtide_runtime_core::compiler::{Cache, Compiler, Entry, compile_alone};
use ebbtide_runtime_core::kernel::{Code, Param, Signature, Source};
use ebbtide_runtime_core::support::parallel;
use ebbtide_runtime_core::{Result, check_interrupt, ensure, error};

use crate::binary::{Binary, Image};
use crate::entry::only_entry;
use crate::machine::Machine;
use crate::module::Module;
use crate::nvrtc::Nvrtc;
use crate::options::CudaOptions;
use crate::{image, target};

/// The latest major version of NVRTC to look for, where no driver sets a limit.
const NEWEST_NVRTC: u32 = 13;

/// A compiler for `target`, such as `sm_90` or `sm_80,sm_90`, that needs no driver and no GPU.
///
/// It loads NVRTC when it first meets CUDA C++. The source of PTX or of a cubin must name its entry
/// and its parameters, since there is no driver to ask for them.
pub fn compiler_for(target: &str, options: CudaOptions) -> Result<Arc<dyn Compiler>> {
    Ok(Arc::new(CudaCompiler::new(target::parse(target)?, options, None)))
}

pub(crate) struct CudaCompiler {
    /// The capabilities as a target's name, such as `sm_80,sm_90`.
    target: String,
    /// The compute capabilities to compile for, in rising order. There is at least one.
    capabilities: Vec<u32>,
    options: CudaOptions,
    /// The latest major version of NVRTC whose output the driver can load.
    newest_nvrtc: u32,
    nvrtc: OnceLock<Nvrtc>,
    /// The GPUs, if the compiler belongs to a driver. The reference is weak so that a compiler
    /// which outlives its client keeps no context alive.
    machine: Weak<Machine>,
}

impl CudaCompiler {
    pub(crate) fn new(
        capabilities: Vec<u32>,
        options: CudaOptions,
        machine: Option<&Arc<Machine>>,
    ) -> Self {
        Self {
            target: target::name(capabilities.iter().copied()),
            capabilities,
            options,
            newest_nvrtc: machine.map_or(NEWEST_NVRTC, |it| it.api.version / 1000),
            nvrtc: OnceLock::new(),
            machine: machine.map(Arc::downgrade).unwrap_or_default(),
        }
    }

    /// Finds NVRTC at the first call. A failure is not remembered, so a later call searches again.
    fn nvrtc(&self) -> Result<&Nvrtc> {
        if let Some(nvrtc) = self.nvrtc.get() {
            return Ok(nvrtc);
        }
        let folders = &self.options.library_folders;
        // SAFETY: the caller of `add_library_folder` has promised that any NVRTC there is NVIDIA's.
        let found = unsafe { Nvrtc::find_in(folders, self.newest_nvrtc, self.capabilities[0]) }?;
        Ok(self.nvrtc.get_or_init(|| found))
    }

    /// Compiles `source`, or checks and wraps it if it is compiled already.
    pub(crate) fn build(&self, source: &Source) -> Result<Binary> {
        let binary = match &source.code {
            Code::Cuda(code) => self.compile_cuda(code, source),
            Code::Ptx(text) => self.wrap(image::from_ptx(text)?, source),
            Code::Cubin(bytes) => self.wrap(image::from_cubin(bytes)?, source),
            Code::Binary(bytes) => Binary::from_bytes(bytes),
            other => Err(error!(
                Unsupported,
                "the cuda backend runs CUDA C++, PTX and cubins, not {other}"
            )),
        }?;
        binary.check().map(|()| binary)
    }

    /// Compiles CUDA C++ once for each capability. The parameters must come out the same each time.
    fn compile_cuda(&self, code: &str, Source { entry, flags, .. }: &Source) -> Result<Binary> {
        let nvrtc = self.nvrtc()?;
        let mut images = Vec::new();
        let mut first = None;
        for &capability in &self.capabilities {
            let built = nvrtc.compile(code, entry.as_deref(), flags, capability)?;
            let (signature, takes_items) =
                first.get_or_insert_with(|| (built.signature.clone(), built.takes_items));
            ensure!(
                (&signature.params, *takes_items) == (&built.signature.params, built.takes_items),
                Compile,
                "the kernel's parameters differ between the architectures {}",
                self.target
            );
            let capability = Some(capability);
            images.push(Image { capability, symbol: built.symbol, code: built.image });
        }
        let (signature, takes_items) = first.expect("there is an architecture");
        Ok(Binary { signature, takes_items, nvrtc: Some(nvrtc.major_version()), images })
    }

    /// Makes a binary of the user's own PTX or cubin, `code`, which [`image`] has checked.
    fn wrap(&self, code: Vec<u8>, source: &Source) -> Result<Binary> {
        ensure!(source.flags.is_empty(), InvalidArgument, "PTX and cubins take no compiler flags");
        let (symbol, params) = match (&source.entry, &source.params) {
            (Some(entry), Some(params)) => (entry.clone(), params.clone()),
            _ => self.reflect(&code, source)?,
        };
        let signature = Signature::new(&symbol, params);
        let images = vec![Image { capability: None, symbol, code }];
        Ok(Binary { signature, takes_items: false, nvrtc: None, images })
    }

    /// Loads `code` on a GPU, and asks the driver for the entry or the parameters that `source`
    /// leaves out. Returns the entry's symbol and its parameters.
    fn reflect(&self, code: &[u8], source: &Source) -> Result<(String, Vec<Param>)> {
        let missing = if source.entry.is_none() { "entry" } else { "params" };
        let cannot = |who| {
            error!(Unsupported, "{who} cannot tell a kernel's {missing}; give that with the source")
        };
        let machine = self.machine.upgrade().ok_or_else(|| cannot("a compiler with no GPU"))?;
        // SAFETY: `code` comes from `image`, which returns only whole cubins and terminated PTX.
        let module = unsafe { Module::load(machine.devices_in_use()?[0], code) }?;
        let reflection =
            machine.api.reflection.ok_or_else(|| cannot("a driver before CUDA 12.4"))?;
        let symbol = match &source.entry {
            Some(entry) => entry.clone(),
            None => only_entry(module.entries(&reflection)?)?,
        };
        let sizes = module.function(&symbol)?.param_sizes(&reflection)?;
        let opaque = || sizes.into_iter().map(Param::Opaque).collect();
        Ok((symbol, source.params.clone().unwrap_or_else(opaque)))
    }
}

impl Compiler for CudaCompiler {
    fn target(&self) -> &str {
        &self.target
    }

    unsafe fn dependencies(&self, source: &Source) -> Result<Option<Vec<u8>>> {
        match &source.code {
            Code::Cuda(code) => Ok(self.nvrtc()?.dependencies(code, &source.flags)),
            _ => Ok(None),
        }
    }

    unsafe fn compile(&self, source: &Source) -> Result<(Vec<u8>, Signature)> {
        self.build(source).and_then(|binary| Ok((binary.to_bytes()?, binary.signature)))
    }

    unsafe fn compile_batch(
        &self,
        sources: &[&Source],
        cache: Option<&dyn Cache>,
    ) -> Result<Vec<Result<Entry>>> {
        // SAFETY: the caller trusts the flags of every source.
        let compile = |source: &&Source| unsafe { compile_alone(self, source, cache) };
        if Nvrtc::may_run_in_parallel() {
            return parallel::map(sources, compile);
        }
        sources.iter().map(|source| check_interrupt().map(|_| compile(source))).collect()
    }
}
