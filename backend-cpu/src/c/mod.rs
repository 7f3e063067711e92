//! Kernels from C source, which the system's compiler builds into a shared library.
//!
//! Only the name of the entry function and the text of each parameter are read from the source. The
//! C compiler itself reports the parameters' types, in a table that the generated glue adds to the
//! library. So typedefs and macros work without this crate understanding them.
//!
//! Each module imports only those that are listed after it.
//!
//! | Module | Its job |
//! |---|---|
//! | this one | The [`Compiler`], which puts the steps below together |
//! | `binary` | Writes a compiled kernel's stored form, and loads it |
//! | `compilation` | Runs the C compiler, and hashes what its output depends on |
//! | `glue` | Generates the C code around the entry, with `entry.h`, and reads its table back |
//! | `scan` | Finds the entry in the source |
//! | `target` | Names the processors that a kernel can be compiled for |

mod binary;
mod compilation;
mod glue;
mod scan;
mod target;

use std::sync::Arc;

use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::kernel::{Code, Signature, Source};
use ebbtide_runtime_core::{Error, ErrorKind, Result, ensure, error};

pub(crate) use self::binary::load;
use self::compilation::Compilation;
use self::target::Target;
pub(crate) use self::target::check as check_target;

/// The most bytes of C source that a kernel may have.
const MAX_SOURCE: usize = 16 << 20;

/// Returns the compiler of C source for `target`. It needs no client or device.
///
/// On x86-64 the portable targets are `x86-64` and `x86-64-v2` to `x86-64-v4`, and on 64-bit ARM
/// there is `armv8-a`. One more target stands for exactly this machine's processor, and is the one
/// that the driver's own compiler has.
pub fn compiler_for(target: &str) -> Result<Arc<dyn Compiler>> {
    Ok(Arc::new(CCompiler(Target::named(target)?)))
}

/// What is known of a kernel's entry function before it is compiled.
struct EntryFunction {
    name: String,
    /// The number of its parameters, counting `begin` and `end`.
    param_count: usize,
}

pub(crate) struct CCompiler(Target);

impl CCompiler {
    pub(crate) fn native() -> Self {
        Self(Target::native())
    }

    /// Writes `source` and its glue to a temporary folder, ready to be compiled.
    ///
    /// Failing to find the entry does not fail this call. The glue is then empty and the error is
    /// the second result, so that the caller can first see whether the C compiler has a better
    /// explanation.
    fn prepare<'a>(
        &'a self,
        source: &'a Source,
    ) -> Result<(Compilation<'a>, Result<EntryFunction>)> {
        let Code::C(code) = &source.code else { return Err(unsupported_code(&source.code)) };
        let size = code.len();
        ensure!(
            size <= MAX_SOURCE,
            LimitExceeded,
            "C source of {size} bytes; the limit is {MAX_SOURCE}"
        );
        let code = code.trim_start_matches('\u{feff}');
        let compilation = Compilation::new(code, &self.0, &source.flags)?;
        let expanded = match scan::has_conditionals(code).then(|| compilation.expanded_code()) {
            // If the preprocessor rejects the code, linking will fail too, and report why.
            Some(Err(error)) if error.kind() == ErrorKind::Compile => None,
            other => other.transpose()?,
        };
        let function =
            scan::find_entry(expanded.as_deref().unwrap_or(code), source.entry.as_deref());
        compilation.add_glue(&function.as_ref().map(glue::generate).unwrap_or_default())?;
        let entry =
            function.map(|it| EntryFunction { name: it.name, param_count: it.params.len() });
        Ok((compilation, entry))
    }
}

impl Compiler for CCompiler {
    fn target(&self) -> &str {
        &self.0.name
    }

    unsafe fn dependencies(&self, source: &Source) -> Result<Option<Vec<u8>>> {
        match self.prepare(source)?.0.dependencies() {
            // The kernel is then not cached. If it is really at fault, `compile` will report why.
            Err(error) if error.kind() == ErrorKind::Compile => Ok(None),
            other => other,
        }
    }

    unsafe fn compile(&self, source: &Source) -> Result<(Vec<u8>, Signature)> {
        let (compilation, entry) = self.prepare(source)?;
        // Link before reporting a missing entry. If the text is not valid C at all, the compiler's
        // own message is the more useful one.
        let library = compilation.link()?;
        let entry = entry?;
        let signature = glue::read_signature(&library, &entry.name, entry.param_count)?;
        let target = if compilation.asks_for_native() { &Target::native() } else { &self.0 };
        Ok((binary::write(&target.name, &signature, &library)?, signature))
    }
}

/// The error for a kind of code that this backend does not run.
pub(crate) fn unsupported_code(code: &Code) -> Error {
    error!(Unsupported, "the cpu backend runs Rust closures, C functions and C source, not {code}")
}
