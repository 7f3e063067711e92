//! Kernels: compiling a [`Source`], and loading the result on a client.
//!
//! A kernel has three forms. A `Source` is what the user gives. A [`Kernel`] is loaded on one
//! client, and can be launched. A [`CompiledKernel`] is what a graph keeps: a binary and a
//! signature, which belong to no client and can be stored. This file converts between them.

mod source;

use std::fmt;
use std::sync::Arc;

use ebbtide_program::launch::check_signature;
use ebbtide_program::{CompiledKernel, compile_kernel};
use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::kernel::{self, Code, Signature};
use ebbtide_runtime_core::process::Uninherited;
use ebbtide_runtime_core::{Workers, client, ensure, error};

pub use self::source::Source;
use crate::{Access, Client, CompileCache, Param, Result, Topology};

/// A loaded kernel, for [`Stream::launch`](crate::Stream::launch) on any device of its client.
#[derive(Clone)]
pub struct Kernel(pub(crate) Arc<KernelInner>);

pub(crate) struct KernelInner {
    pub(crate) backend: Uninherited<Arc<dyn client::Kernel>>,
    /// The signature that the backend reported, with the accesses that the user has declared.
    pub(crate) signature: Signature,
    /// Whether an argument that the kernel writes may overlap another.
    pub(crate) may_overlap: bool,
    pub(crate) client: Client,
    /// The binary from which any process can load the kernel again. A kernel has none if it is a
    /// function of this process, or is wrapped in one, or if its backend has no separate compiler.
    binary: Option<Arc<[u8]>>,
}

impl Kernel {
    /// Loads `source` on `client`. If the backend has a compiler, the source goes through that and
    /// the compile cache first, and the backend loads the binary.
    pub(crate) fn load(client: &Client, source: Source) -> Result<Self> {
        source.check()?;
        let Source { mut source, access, may_overlap } = source;
        let live = client.live()?;
        let is_compiled = matches!(source.code, Code::Binary(_) | Code::Native(..));
        if let Some(compiler) = live.backend.compiler().filter(|_| !is_compiled) {
            let around = source.around.take();
            // SAFETY: a `Source` gets flags only through the unsafe method `Source::flag`.
            let (binary, _) =
                unsafe { compile_interruptibly(compiler, source, client.compile_cache()?) }?;
            source = kernel::Source::new(Code::Binary(binary));
            source.around = around;
        }
        let binary = match &source.code {
            Code::Binary(binary) if source.around.is_none() => Some(binary.clone()),
            _ => None,
        };
        // SAFETY: a `Source` is safe code, or the caller of its unsafe constructor has vouched for
        // it. The same then holds for a binary that was compiled from it.
        let backend = unsafe { live.backend.load_kernel(source) }?;
        let signature = with_declared_access(backend.signature().clone(), &access)?;
        Ok(Self(Arc::new(KernelInner {
            backend: Uninherited::new(backend),
            signature,
            may_overlap,
            client: client.clone(),
            binary,
        })))
    }

    /// Loads a graph's kernel on `client`, from its binary. It fails unless the loaded kernel has
    /// the parameters of `compiled`, since the graph was checked against those.
    ///
    /// # Safety
    /// The client's devices can run the binary's target. The binary is safe code or has been
    /// vouched for, with the accesses and the overlap that `compiled` states.
    pub(crate) unsafe fn load_compiled(client: &Client, compiled: &CompiledKernel) -> Result<Self> {
        let binary = compiled.binary().ok_or_else(|| {
            error!(
                InvalidArgument,
                "its kernel is a function that only the client which loaded it can run"
            )
        })?;
        // The binary knows only the accesses that its source stated, and not those that the user
        // declared afterwards. So all of them are declared again.
        let params = &compiled.signature.params;
        let access = params.iter().enumerate().filter_map(|(index, param)| match param {
            Param::Array { access, .. } => Some((index, *access)),
            _ => None,
        });
        let source = Source {
            source: kernel::Source::new(Code::Binary(binary.clone())),
            access: access.collect(),
            may_overlap: compiled.may_overlap,
        };
        let kernel = Self::load(client, source)?;
        let matches = kernel.params() == params;
        ensure!(matches, InvalidArgument, "its kernel's code takes other arguments");
        Ok(kernel)
    }

    /// The kernel as a graph keeps it.
    pub(crate) fn to_compiled(&self) -> CompiledKernel {
        let signature = self.0.signature.clone();
        let mut compiled = match &self.0.binary {
            Some(binary) => CompiledKernel::new(binary.clone(), signature),
            None => CompiledKernel::in_process(self.id(), signature),
        };
        compiled.may_overlap = self.0.may_overlap;
        compiled
    }

    /// A number that clones share, and that no other kernel has while this one is alive.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.0.signature.name
    }

    /// Whether the runtime no longer keeps the kernel for any launch. That becomes true soon after
    /// its last launch has ended.
    #[doc(hidden)]
    pub fn is_idle(&self) -> bool {
        self.0.backend.get().is_ok_and(|kernel| kernel.is_idle())
    }

    /// The kernel's parameters, in order.
    pub fn params(&self) -> &[Param] {
        &self.0.signature.params
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({})", self.name())
    }
}

impl Source {
    /// Compiles the source for `topology`, and loads it nowhere.
    pub(crate) fn compile_for(self, topology: &Topology) -> Result<CompiledKernel> {
        self.check()?;
        let Self { source, access, may_overlap } = self;
        let compiler = topology.kernel_compiler()?.clone();
        // SAFETY: a `Source` gets flags only through the unsafe method `Source::flag`.
        let (binary, signature) =
            unsafe { compile_interruptibly(compiler, source, topology.cache.clone()) }?;
        let mut compiled = CompiledKernel::new(binary, with_declared_access(signature, &access)?);
        compiled.may_overlap = may_overlap;
        Ok(compiled)
    }
}

/// Returns the binary and the signature of `source`, through the cache. If the calling thread is
/// interrupted, this returns at once, and the compiler is left to finish on a worker thread.
///
/// # Safety
/// The caller vouches for the source's flags, which can make a compiler run any code.
unsafe fn compile_interruptibly(
    compiler: Arc<dyn Compiler>,
    source: kernel::Source,
    cache: CompileCache,
) -> Result<(Arc<[u8]>, Signature)> {
    // SAFETY: the caller vouches for the source's flags.
    Workers::new().run_abandonable(move || unsafe { compile_kernel(&*compiler, &source, &cache) })
}

/// Checks a signature that a backend has reported, and applies what [`Source::access`] has
/// declared: for each pair, the access of the argument with that index.
fn with_declared_access(
    mut signature: Signature,
    declared: &[(usize, Access)],
) -> Result<Signature> {
    check_signature(&signature)?;
    let Signature { name, params, .. } = &mut signature;
    for &(index, declared) in declared {
        match params.get_mut(index) {
            // Declaring an access also says that a parameter of an address's size is an array.
            Some(param @ Param::Opaque(Param::ADDRESS_SIZE)) => {
                *param = Param::array(None, declared);
            }
            Some(Param::Array { access, .. }) => *access = declared,
            _ => {
                return Err(error!(
                    InvalidArgument,
                    "`{name}` has no array argument {index} to set the access of"
                ));
            }
        }
    }
    Ok(signature)
}
