//! Compiling kernels as a step separate from loading them, so that the result can be stored.
//!
//! A backend that offers a [`Compiler`] gets the compile cache and serialized executables from the
//! layers above it. Those layers always ask for a batch of sources. A compiler that knows only how
//! to compile one gets them in parallel, and one that can do better may put several kernels in one
//! binary. Such a binary is a *library*, and each of its kernels an [`Entry`].

use std::sync::Arc;

use crate::contract::Result;
use crate::contract::kernel::{Code, Signature, Source};
use crate::ensure;
use crate::support::{parallel, wire};

/// One kernel of a binary.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The binary, which all its entries share.
    pub binary: Arc<[u8]>,
    /// The kernel's position among the binary's entries.
    pub index: usize,
    /// The kernel's name and parameters.
    pub signature: Signature,
}

impl Entry {
    /// The entries of `binary`, which has a kernel for each of `signatures`. It fails only if the
    /// host has no room for a copy of the binary.
    pub fn all_of(binary: &[u8], signatures: Vec<Signature>) -> Result<Vec<Self>> {
        let binary = wire::share(binary)?;
        let entries = signatures.into_iter().enumerate();
        Ok(entries
            .map(|(index, signature)| Self { binary: binary.clone(), index, signature })
            .collect())
    }
}

/// The compile cache, as a [`Compiler`] sees it. It keeps a binary under the compiler's target, the
/// sources that the binary was made from, and its [dependencies](Compiler::dependencies).
pub trait Cache: Sync {
    /// Returns an entry for each of `sources`, if the cache has their binary.
    fn get(&self, sources: &[&Source], dependencies: &[u8]) -> Option<Vec<Entry>>;

    /// Stores a binary if it can. `entries` are all that the binary has, one for each of `sources`.
    ///
    /// The caller must have made sure that the dependencies did not change while it compiled.
    fn put(&self, sources: &[&Source], dependencies: &[u8], entries: &[Entry]);
}

/// Turns a kernel's source into a [`Code::Binary`] for one target.
///
/// Binaries are stored in serialized executables, so a backend must go on loading those that its
/// earlier releases made.
pub trait Compiler: Send + Sync {
    /// The name of the hardware that its binaries run on, such as `sm_90`, in at most 256 bytes.
    fn target(&self) -> &str;

    /// Describes everything besides the source and the target that the binary for `source` depends
    /// on, such as the compiler's version and the files that the source includes. The bytes are
    /// part of the compile cache's key, so they must change whenever the binary might.
    ///
    /// Returns `None` if that cannot be known, and then the binary must not be cached.
    ///
    /// # Safety
    /// This may run the compiler, so as for [`compile`](Self::compile) the caller must trust the
    /// source's flags.
    unsafe fn dependencies(&self, source: &Source) -> Result<Option<Vec<u8>>>;

    /// Compiles `source` to a binary, without running any of it. Fails with `Unsupported` for a
    /// form of code that this compiler does not take.
    ///
    /// # Safety
    /// The flags in `source` can make a compiler run any code, so the caller must trust them.
    unsafe fn compile(&self, source: &Source) -> Result<(Vec<u8>, Signature)>;

    /// Compiles `sources`, through `cache` if there is one, and returns the entry or the error of
    /// each. A source must mean and report what it would alone, whatever the others are. The call
    /// fails as a whole only if it is interrupted.
    ///
    /// By default each source gets a binary of its own, from [`compile_alone`] on all the cores.
    ///
    /// # Safety
    /// As for [`compile`](Self::compile), for every source.
    unsafe fn compile_batch(
        &self,
        sources: &[&Source],
        cache: Option<&dyn Cache>,
    ) -> Result<Vec<Result<Entry>>> {
        // SAFETY: the caller trusts the flags of every source.
        parallel::map(sources, |source| unsafe { compile_alone(self, source, cache) })
    }

    /// Returns the code that the backend should load for each of `entries`, which are indices of
    /// entries of `binary`. This is where a backend loads a library once for all its kernels.
    ///
    /// A binary that is loaded without this call stands for its first entry. So only a compiler
    /// that makes libraries has to implement it.
    ///
    /// # Safety
    /// Opening a library may run its code, which the caller must trust.
    unsafe fn open(&self, binary: &Arc<[u8]>, entries: &[usize]) -> Result<Vec<Code>> {
        let code = |&entry: &usize| {
            ensure!(entry == 0, InvalidArgument, "the binary has one entry, and no entry {entry}");
            Ok(Code::Binary(binary.clone()))
        };
        entries.iter().map(code).collect()
    }
}

/// Returns the only entry of a binary for `source`. It comes from `cache` if that has it. Otherwise
/// [`Compiler::compile`] makes it, and it is added to the cache.
///
/// # Safety
/// The flags in `source` can make a compiler run any code, so the caller must trust them.
pub unsafe fn compile_alone(
    compiler: &(impl Compiler + ?Sized),
    source: &Source,
    cache: Option<&dyn Cache>,
) -> Result<Entry> {
    // SAFETY: the caller trusts the source's flags.
    let find_dependencies = || unsafe { compiler.dependencies(source) };
    let dependencies = if cache.is_some() { find_dependencies()? } else { None };
    let slot = cache.zip(dependencies.as_deref());
    if let Some(hit) = slot.and_then(|(cache, it)| cache.get(&[source], it)?.pop()) {
        return Ok(hit);
    }
    // SAFETY: the caller trusts the source's flags.
    let (binary, signature) = unsafe { compiler.compile(source) }?;
    let entry = Entry { binary: wire::share(&binary)?, index: 0, signature };
    // An included header, or the compiler itself, may have changed during the compile. The binary
    // would then not be what the dependencies stand for.
    if let Some((cache, before)) = slot
        && find_dependencies().is_ok_and(|now| now == dependencies)
    {
        cache.put(&[source], before, std::slice::from_ref(&entry));
    }
    Ok(entry)
}
