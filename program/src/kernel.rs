//! Compiled kernels: compiling them through the cache, and what a graph keeps of one.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use ebbtide_runtime_core::compiler::{Cache, Compiler, Entry};
use ebbtide_runtime_core::kernel::{Code, Source};
use ebbtide_runtime_core::wire::{Reader, Writer};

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
    /// Which entry of its binary the kernel is. It is 0 unless the binary is a library of several.
    pub entry: usize,
    pub(crate) code: KernelCode,
}

#[derive(Clone)]
pub(crate) enum KernelCode {
    Binary(Arc<[u8]>),
    /// A function of this process, known only by the id that its owner gave it.
    InProcess(usize),
}

impl CompiledKernel {
    /// A kernel whose `binary` a backend's [`Compiler`] has made.
    pub fn new(binary: impl Into<Arc<[u8]>>, signature: Signature) -> Self {
        Self { signature, may_overlap: false, entry: 0, code: KernelCode::Binary(binary.into()) }
    }

    /// A kernel that exists only in this process, such as a Rust closure. A graph that has one can
    /// be planned and scheduled, but not serialized.
    ///
    /// `id` stands for the code in a [fingerprint](crate::CompiledProgram::fingerprint), so it
    /// should differ from that of every other such kernel that is alive.
    pub fn in_process(id: usize, signature: Signature) -> Self {
        Self { signature, may_overlap: false, entry: 0, code: KernelCode::InProcess(id) }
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

/// Returns the kernel of `source`. It comes from `cache` if that has it. Otherwise `compiler` makes
/// it, and it is added to the cache.
///
/// # Safety
/// The caller vouches for the source's flags, which can make a compiler run any code.
pub unsafe fn compile_kernel(
    compiler: &dyn Compiler,
    source: &Source,
    cache: &CompileCache,
) -> Result<CompiledKernel> {
    // SAFETY: the caller vouches for the source's flags.
    unsafe { compile_kernels(compiler, &[source], cache) }?.remove(0)
}

/// Compiles many sources through `cache`, and returns the kernel or the error of each. It fails as
/// a whole only if it is interrupted.
///
/// Equal sources are compiled once and the others in parallel. Several kernels may share a binary.
///
/// # Safety
/// The caller vouches for the sources' flags, which can make a compiler run any code.
pub unsafe fn compile_kernels(
    compiler: &dyn Compiler,
    sources: &[&Source],
    cache: &CompileCache,
) -> Result<Vec<Result<CompiledKernel>>> {
    let mut distinct = Vec::new();
    let mut known = HashMap::new();
    let mut positions = Vec::new();
    for &source in sources {
        let next = distinct.len();
        let position = identify(source).map_or(next, |key| *known.entry(key).or_insert(next));
        if position == next {
            distinct.push(source);
        }
        positions.push(position);
    }
    let binaries = BinaryCache { cache, target: compiler.target() };
    let binaries = cache.folder().map(|_| &binaries as &dyn Cache);
    // SAFETY: the caller vouches for the sources' flags.
    let entries = unsafe { compiler.compile_batch(&distinct, binaries) }?;
    let kernel = |position: usize| {
        let Entry { binary, index, signature, .. } = entries[position].clone()?;
        Ok(CompiledKernel { entry: index, ..CompiledKernel::new(binary, signature) })
    };
    Ok(positions.into_iter().map(kernel).collect())
}

/// Hashes a source's code and options. Returns `None` for a form of code that is not compiled.
fn identify(source: &Source) -> Option<Key> {
    let code = match &source.code {
        Code::C(text)
        | Code::Wgsl(text)
        | Code::Glsl(text)
        | Code::UncheckedGlsl(text)
        | Code::Cuda(text)
        | Code::Ptx(text) => text.as_bytes(),
        Code::SpirV(bytes) | Code::Cubin(bytes) => bytes,
        _ => return None,
    };
    let mut options = Writer::default();
    options.put(&source.code.to_string()).put(&source.entry).put(&source.flags).put(&source.params);
    for (key, value) in &source.constants {
        options.put(key).put(value);
    }
    Some(Key::new(&[&options.finish().ok()?, code]))
}

/// The part of a compile cache that holds the binaries for one target.
struct BinaryCache<'a> {
    cache: &'a CompileCache,
    target: &'a str,
}

impl BinaryCache<'_> {
    fn key(&self, sources: &[&Source], dependencies: &[u8]) -> Option<Key> {
        let sources = sources.iter().map(|source| Some(identify(source)?.0));
        let sources = sources.collect::<Option<Vec<_>>>()?;
        Some(Key::new(&[b"library", self.target.as_bytes(), dependencies, sources.as_flattened()]))
    }
}

impl Cache for BinaryCache<'_> {
    fn get(&self, sources: &[&Source], dependencies: &[u8]) -> Option<Vec<Entry>> {
        let contents = self.cache.get(self.key(sources, dependencies)?)?;
        let mut input = Reader(&contents);
        let binary = input.bytes().ok()?;
        let entries = Entry::all_of(binary, input.get().ok()?).ok()?;
        (entries.len() == sources.len()).then_some(entries)
    }

    fn put(&self, sources: &[&Source], dependencies: &[u8], entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        let signatures: Vec<_> = entries.iter().map(|entry| entry.signature.clone()).collect();
        let contents = Writer::default().bytes(&first.binary).put(&signatures).finish();
        if let Some((key, contents)) = self.key(sources, dependencies).zip(contents.ok()) {
            self.cache.put(key, &contents);
        }
    }
}
