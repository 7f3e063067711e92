//! Loaded kernels.

mod compile;
mod portable;
mod source;

use std::fmt;
use std::sync::Arc;

use ebbtide_runtime_core::kernel::{self, Code, MAX_PARAMS, Signature};
use ebbtide_runtime_core::process::Uninherited;
use ebbtide_runtime_core::{client, ensure, error};

pub(crate) use self::portable::Portable;
pub use self::source::Source;
use crate::{Access, Client, Param, Result};

/// A loaded kernel, for [`Stream::launch`](crate::Stream::launch) on any device of its client.
#[derive(Clone)]
pub struct Kernel(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    pub(crate) backend: Uninherited<Arc<dyn client::Kernel>>,
    pub(crate) signature: Signature,
    pub(crate) may_overlap: bool,
    pub(crate) client: Client,
    /// What would load it again, in any process.
    binary: Option<Arc<[u8]>>,
}

/// A signature with the accesses that the user has declared.
fn refine(mut signature: Signature, declared: &[(usize, Access)]) -> Result<Signature> {
    let Signature { name, params, .. } = &mut signature;
    let count = params.len();
    ensure!(count <= MAX_PARAMS, LimitExceeded, "`{name}` has over {MAX_PARAMS} parameters");
    for &(index, declared) in declared {
        match params.get_mut(index) {
            Some(param @ Param::Opaque(Param::ADDRESS_SIZE)) => {
                *param = Param::array(None, declared)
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

impl Kernel {
    pub(crate) fn load(client: &Client, source: Source) -> Result<Self> {
        source.check()?;
        let (Source { mut source, access, may_overlap }, live) = (source, client.live()?);
        let is_compiled = matches!(source.code, Code::Binary(_) | Code::Native(..));
        if let Some(compiler) = live.backend.compiler().filter(|_| !is_compiled) {
            let around = source.around.take();
            // SAFETY: every `Source` is safe code or has been vouched for.
            let (binary, _) =
                unsafe { compile::compile(compiler, client.compile_cache()?, source) }?;
            source = kernel::Source::new(Code::Binary(binary));
            source.around = around;
        }
        let binary = match (&source.code, &source.around) {
            (Code::Binary(binary), None) => Some(binary.clone()),
            _ => None,
        };
        // SAFETY: as above.
        let backend = unsafe { live.backend.load_kernel(source) }?;
        let signature = refine(backend.signature().clone(), &access)?;
        let (backend, client) = (Uninherited::new(backend), client.clone());
        Ok(Self(Arc::new(Loaded { backend, signature, may_overlap, client, binary })))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.signature.name
    }

    /// Whether the runtime has let go of every launch of it. That follows soon after they end.
    #[doc(hidden)]
    pub fn is_idle(&self) -> bool {
        self.0.backend.get().is_ok_and(|kernel| kernel.is_idle())
    }

    /// What it takes, in order.
    pub fn params(&self) -> &[Param] {
        &self.0.signature.params
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({})", self.name())
    }
}
