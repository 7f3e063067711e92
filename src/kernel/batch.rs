//! Compiling and loading any number of kernels at once.
//!
//! The functions here return a result for each kernel, so that the caller can say which one failed.
//! They fail as a whole only if the client is closed or the thread is interrupted.

use std::collections::HashMap;
use std::sync::Arc;

use ebbtide_program::{CompiledKernel, compile_kernels};
use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::kernel::{self, Code};
use ebbtide_runtime_core::process::Uninherited;
use ebbtide_runtime_core::{Workers, client, ensure, error};

use super::{Kernel, KernelInner, Source, with_declared_access};
use crate::profile::span;
use crate::{Client, CompileCache, Param, Result, Topology};

impl Client {
    /// Compiles or loads several kernels, and returns them in the order of `sources`.
    ///
    /// This is much faster than a call of [`kernel`](Self::kernel) for each. Equal sources are
    /// compiled once, the others in parallel, and small C sources as one library. An error is that
    /// of the first source that fails, and has its index.
    pub fn kernels(&self, sources: impl IntoIterator<Item = Source>) -> Result<Vec<Kernel>> {
        let _span = span!("compile", kind = "kernel");
        let loaded = load_sources(self, sources.into_iter().collect())?.into_iter().enumerate();
        loaded
            .map(|(index, it)| it.map_err(|it| it.within(format_args!("source {index}"))))
            .collect()
    }
}

/// A kernel that needs no more compiling.
struct Loadable {
    source: Source,
    /// If the source's code is a binary, which of its entries the kernel is.
    entry: usize,
}

impl Loadable {
    fn binary(&self) -> Option<&Arc<[u8]>> {
        match &self.source.source.code {
            Code::Binary(binary) => Some(binary),
            _ => None,
        }
    }
}

/// Loads `sources` on `client`. If the backend has a compiler, they go through that and the compile
/// cache first, and the backend loads the binaries.
pub(crate) fn load_sources(client: &Client, sources: Vec<Source>) -> Result<Vec<Result<Kernel>>> {
    let compiler = client.live()?.backend.compiler();
    let mut kernels = Vec::new();
    let mut uncompiled = Vec::new();
    let mut positions = Vec::new();
    for mut source in sources {
        let checked = source.check();
        let is_compiled = matches!(source.source.code, Code::Binary(_) | Code::Native(..));
        if checked.is_ok() && compiler.is_some() && !is_compiled {
            // The compiler takes the code and its options, and the wrapper stays behind.
            let mut rest = kernel::Source::new(Code::Binary(Arc::default()));
            rest.around = source.source.around.take();
            uncompiled.push(std::mem::replace(&mut source.source, rest));
            positions.push(kernels.len());
        }
        kernels.push(checked.map(|()| Loadable { source, entry: 0 }));
    }
    if let Some(compiler) = compiler.filter(|_| !uncompiled.is_empty()) {
        // SAFETY: a `Source` gets flags only through the unsafe method `Source::flag`.
        let compiled = unsafe { compile(compiler, uncompiled, client.compile_cache()?) }?;
        for (position, compiled) in positions.into_iter().zip(compiled) {
            match (&mut kernels[position], compiled) {
                (Ok(kernel), Ok(compiled)) => {
                    kernel.source.source.code = code_of(&compiled)?;
                    kernel.entry = compiled.entry;
                }
                (kernel, Err(error)) => *kernel = Err(error),
                (Err(_), Ok(_)) => {}
            }
        }
    }
    // SAFETY: a `Source` is safe code, or the caller of its unsafe constructor has vouched for it.
    // The same then holds for a binary that was compiled from such sources.
    unsafe { load(client, kernels) }
}

/// Loads a graph's kernels on `client`, from their binaries. A kernel fails unless it has the
/// parameters that the graph states, since the graph was checked against those.
///
/// # Safety
/// The client's devices can run the binaries' target. Each binary is safe code or has been vouched
/// for, with the accesses and the overlap that its kernel states.
pub(crate) unsafe fn load_compiled(
    client: &Client,
    kernels: &[&CompiledKernel],
) -> Result<Vec<Result<Kernel>>> {
    let prepare = |compiled: &&CompiledKernel| {
        // The binary knows only the accesses that its source stated, and not those that the user
        // declared afterwards. So all of them are declared again.
        let params = compiled.signature.params.iter().enumerate();
        let access = params.filter_map(|(index, param)| match param {
            Param::Array { access, .. } => Some((index, *access)),
            _ => None,
        });
        let source = Source {
            source: kernel::Source::new(code_of(compiled)?),
            access: access.collect(),
            may_overlap: compiled.may_overlap,
            takes_constants: false,
        };
        Ok(Loadable { source, entry: compiled.entry })
    };
    // SAFETY: the caller vouches for the binaries and their target.
    let loaded = unsafe { load(client, kernels.iter().map(prepare).collect()) }?;
    let checked = loaded.into_iter().zip(kernels).map(|(kernel, compiled)| {
        let kernel = kernel?;
        let matches = kernel.params() == compiled.signature.params;
        ensure!(matches, InvalidArgument, "its kernel's code takes other arguments");
        Ok(kernel)
    });
    Ok(checked.collect())
}

/// Compiles `sources` for `topology`, and loads them nowhere.
pub(crate) fn compile_for(
    topology: &Topology,
    sources: Vec<Source>,
) -> Result<Vec<Result<CompiledKernel>>> {
    let compiler = topology.kernel_compiler()?.clone();
    let mut uncompiled = Vec::new();
    let mut declarations = Vec::new();
    for source in sources {
        declarations.push(source.check().map(|()| {
            uncompiled.push(source.source);
            (source.access, source.may_overlap)
        }));
    }
    // SAFETY: a `Source` gets flags only through the unsafe method `Source::flag`.
    let mut compiled =
        unsafe { compile(compiler, uncompiled, topology.cache.clone()) }?.into_iter();
    let kernels = declarations.into_iter().map(|declared| {
        let (access, may_overlap) = declared?;
        let mut kernel = compiled.next().expect("each source has a result")?;
        kernel.signature = with_declared_access(kernel.signature, &access)?;
        kernel.may_overlap = may_overlap;
        Ok(kernel)
    });
    Ok(kernels.collect())
}

fn code_of(compiled: &CompiledKernel) -> Result<Code> {
    compiled.binary().cloned().map(Code::Binary).ok_or_else(|| {
        error!(
            InvalidArgument,
            "its kernel is a function that only the client which loaded it can run"
        )
    })
}

/// Compiles `sources` through the cache. If the calling thread is interrupted, this returns at
/// once, and the compiler is left to end on a worker thread.
///
/// # Safety
/// The caller vouches for the sources' flags, which can make a compiler run any code.
unsafe fn compile(
    compiler: Arc<dyn Compiler>,
    sources: Vec<kernel::Source>,
    cache: CompileCache,
) -> Result<Vec<Result<CompiledKernel>>> {
    Workers::new().run_abandonable(move || {
        let sources: Vec<_> = sources.iter().collect();
        // SAFETY: the caller vouches for the sources' flags.
        unsafe { compile_kernels(&*compiler, &sources, &cache) }
    })
}

/// Opens each binary that is more than one plain kernel, once. Returns the code to load for each
/// kernel of such a binary, by the kernel's position.
///
/// # Safety
/// The binaries are safe code or have been vouched for, since opening one may run it.
unsafe fn open_libraries(
    compiler: Option<&dyn Compiler>,
    kernels: &[Result<Loadable>],
) -> HashMap<usize, Result<Code>> {
    let mut users = HashMap::<_, Vec<_>>::new();
    for (position, kernel) in kernels.iter().enumerate() {
        let Ok(kernel) = kernel else { continue };
        let Some(binary) = kernel.binary() else { continue };
        users.entry(binary.as_ptr()).or_default().push((position, kernel));
    }
    let mut codes = HashMap::new();
    for users in users.into_values() {
        let entries: Vec<_> = users.iter().map(|(_, kernel)| kernel.entry).collect();
        let is_library = entries.iter().any(|&entry| entry > 0);
        let Some(binary) = users[0].1.binary().filter(|_| is_library) else { continue };
        let opened = match compiler {
            // SAFETY: the caller vouches for the binary.
            Some(compiler) => unsafe { compiler.open(binary, &entries) },
            None => Err(error!(Unsupported, "this backend loads no libraries of kernels")),
        };
        let positions = users.iter().map(|(position, _)| *position);
        match opened {
            Ok(opened) => codes.extend(positions.zip(opened.into_iter().map(Ok))),
            Err(error) => codes.extend(positions.map(|position| (position, Err(error.clone())))),
        }
    }
    codes
}

/// Loads `kernels` on `client`. Those that are the same entry of the same binary are loaded once.
///
/// # Safety
/// The code of each is safe or has been vouched for, and suits the client's devices.
unsafe fn load(client: &Client, kernels: Vec<Result<Loadable>>) -> Result<Vec<Result<Kernel>>> {
    let backend = &client.live()?.backend;
    // SAFETY: the caller vouches for the code.
    let mut opened = unsafe { open_libraries(backend.compiler().as_deref(), &kernels) };
    // The keys are a binary's address and an entry. All the binaries were alive at once, so no two
    // have the same address.
    let mut loaded = HashMap::<_, Arc<dyn client::Kernel>>::new();
    let kernels = kernels.into_iter().enumerate().map(|(position, kernel)| {
        let kernel = kernel?;
        let entry = kernel.entry;
        let binary = kernel.binary().filter(|_| kernel.source.source.around.is_none()).cloned();
        let key = binary.as_ref().map(|binary| (binary.as_ptr(), entry));
        let Source { mut source, access, may_overlap, .. } = kernel.source;
        if let Some(code) = opened.remove(&position) {
            source.code = code?;
        }
        let inner = match key.and_then(|key| loaded.get(&key)) {
            Some(same) => same.clone(),
            // SAFETY: the caller vouches for the code.
            None => unsafe { backend.load_kernel(source) }?,
        };
        loaded.extend(key.map(|key| (key, inner.clone())));
        Ok(Kernel(Arc::new(KernelInner {
            signature: with_declared_access(inner.signature().clone(), &access)?,
            backend: Uninherited::new(inner),
            may_overlap,
            client: client.clone(),
            binary,
            entry,
        })))
    });
    Ok(kernels.collect())
}
