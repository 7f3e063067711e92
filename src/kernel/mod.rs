//! Kernels: compiling a [`Source`], and loading the result on a client.
//!
//! A kernel has three forms. A `Source` is what the user gives. A [`Kernel`] is loaded on one
//! client, and can be launched. A [`CompiledKernel`] is what a graph keeps: a binary and a
//! signature, which belong to no client and can be stored. `batch` converts between them.

mod batch;
mod source;

use std::fmt;
use std::sync::Arc;

use ebbtide_program::CompiledKernel;
use ebbtide_program::launch::check_signature;
use ebbtide_runtime_core::kernel::Signature;
use ebbtide_runtime_core::process::Uninherited;
use ebbtide_runtime_core::{client, error};

pub(crate) use self::batch::{compile_for, load_compiled, load_sources};
pub use self::source::Source;
use crate::{Access, Client, Param, Result};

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
    /// Which entry of the binary the kernel is.
    entry: usize,
}

impl Kernel {
    /// Compiles `source` if it needs that, and loads it on `client`.
    pub(crate) fn load(client: &Client, source: Source) -> Result<Self> {
        load_sources(client, vec![source])?.remove(0)
    }

    /// The kernel as a graph keeps it.
    pub(crate) fn to_compiled(&self) -> CompiledKernel {
        let signature = self.0.signature.clone();
        let mut compiled = match &self.0.binary {
            Some(binary) => CompiledKernel::new(binary.clone(), signature),
            None => CompiledKernel::in_process(self.id(), signature),
        };
        compiled.may_overlap = self.0.may_overlap;
        compiled.entry = self.0.entry;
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
