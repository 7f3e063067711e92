//! Compiled kernels: compiling one through the cache, and what a graph keeps of one.

use std::fmt;
use std::sync::Arc;

use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::kernel::{Code, Source};
use ebbtide_runtime_core::wire::{self, Reader, Writer};

use crate::cache::Key;
use crate::{CompileCache, Result, Signature};

/// A kernel as a graph keeps it: its code, and the signature that its launches are checked against.
#[derive(Clone)]
#[non_exhaustive]
pub struct CompiledKernel {
    /// The kernel's name and parameters, with what it does to each array.
    pub signature: Signature,
    /// Whether an argument that the kernel writes may overlap another. It is false at first.
    pub may_overlap: bool,
    pub(crate) code: KernelCode,
}

#[derive(Clone)]
pub(crate) enum KernelCode {
    Binary(Arc<[u8]>),
    /// A function of this process, known only by the id that its owner gave it.
    InProcess(usize),
}

impl CompiledKernel {
    /// A kernel whose `binary` a backend's [`Compiler`] has made, as [`compile_kernel`] returns it.
    pub fn new(binary: impl Into<Arc<[u8]>>, signature: Signature) -> Self {
        Self { signature, may_overlap: false, code: KernelCode::Binary(binary.into()) }
    }

    /// A kernel that exists only in this process, such as a Rust closure. A graph that has one can
    /// be planned and scheduled, but not serialized.
    ///
    /// `id` stands for the code in a [fingerprint](crate::CompiledProgram::fingerprint), so it
    /// should differ from that of every other such kernel that is alive.
    pub fn in_process(id: usize, signature: Signature) -> Self {
        Self { signature, may_overlap: false, code: KernelCode::InProcess(id) }
    }

    /// The kernel's binary, or `None` if the kernel exists only [in this
    /// process](Self::in_process).
    pub fn binary(&self) -> Option<&Arc<[u8]>> {
        match &self.code {
            KernelCode::Binary(binary) => Some(binary),
            KernelCode::InProcess(_) => None,
        }
    }
}

impl fmt::Debug for CompiledKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompiledKernel({})", self.signature.name)
    }
}

/// Returns the binary and the signature of `source`. They come from `cache` if it has them.
/// Otherwise `compiler` makes them, and they are added to the cache.
///
/// # Safety
/// The caller vouches for the source's flags, which can make a compiler run any code.
pub unsafe fn compile_kernel(
    compiler: &dyn Compiler,
    source: &Source,
    cache: &CompileCache,
) -> Result<(Arc<[u8]>, Signature)> {
    let find_key = || match cache.folder() {
        // SAFETY: the caller vouches for the source's flags.
        Some(_) => unsafe { cache_key(compiler, source) },
        None => Ok(None),
    };
    let key = find_key()?;
    if let Some(hit) = key.and_then(|key| read_entry(&cache.get(key)?).ok()) {
        return Ok(hit);
    }
    // SAFETY: the caller vouches for the source's flags.
    let (binary, signature) = unsafe { compiler.compile(source) }?;
    // An included header, or the compiler itself, may have changed during the compile. The binary
    // might then not be what the key stands for, so it is stored only if the key is still the same.
    if let Some(key) = key.filter(|_| find_key().ok() == Some(key)) {
        cache.put(key, &Writer::default().bytes(&binary).put(&signature).finish()?);
    }
    Ok((wire::share(&binary)?, signature))
}

/// The key of the cache's entry for `source`. It is `None` if the binary must not be cached,
/// because not everything that it depends on is known.
///
/// # Safety
/// The caller vouches for the source's flags, since finding the dependencies may run the compiler.
unsafe fn cache_key(compiler: &dyn Compiler, source: &Source) -> Result<Option<Key>> {
    let code = match &source.code {
        Code::C(text)
        | Code::Wgsl(text)
        | Code::Glsl(text)
        | Code::Cuda(text)
        | Code::Ptx(text) => text.as_bytes(),
        Code::SpirV(bytes) | Code::Cubin(bytes) => bytes,
        _ => return Ok(None),
    };
    let mut options = Writer::default();
    options.put(&source.code.to_string()).put(&source.entry).put(&source.flags).put(&source.params);
    // SAFETY: the caller vouches for the source's flags.
    let dependencies = unsafe { compiler.dependencies(source) }?;
    let options = options.finish()?;
    Ok(dependencies.map(|dependencies| {
        Key::new(&[b"kernel", compiler.target().as_bytes(), &dependencies, &options, code])
    }))
}

fn read_entry(entry: &[u8]) -> Result<(Arc<[u8]>, Signature)> {
    let mut input = Reader(entry);
    let binary = wire::share(input.bytes()?)?;
    let signature = input.get()?;
    Ok((binary, signature))
}
