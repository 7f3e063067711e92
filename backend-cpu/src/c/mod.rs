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
//! | this one | The [`Compiler`] |
//! | `batch` | Divides many sources among libraries, and builds those in parallel |
//! | `build` | Builds one library through the cache, by putting the steps below together |
//! | `binary` | Writes a library's stored form, and loads it |
//! | `multiply` | Gives a loaded library the built-in product of matrices |
//! | `survey` | Hashes what a build depends on, from the preprocessor's output |
//! | `compilation` | Runs the C compiler, with `prelude.h` before the source |
//! | `program` | Finds the C compiler |
//! | `glue` | Generates the C code around each entry, with `entry.h`, and reads its table back |
//! | `merge` | Renames a source's words, so that it can share a file with others |
//! | `names` | Tells a source's own words from those of the language and the headers |
//! | `lex` | Splits C into lines of tokens |
//! | `scan` | Finds the entry in the source |
//! | `target` | Names the processors that a kernel can be compiled for |

mod batch;
mod binary;
mod build;
mod compilation;
mod glue;
mod lex;
mod merge;
mod multiply;
mod names;
mod program;
mod scan;
mod survey;
mod target;

use std::sync::Arc;

use ebbtide_runtime_core::compiler::{Cache, Compiler, Entry};
use ebbtide_runtime_core::kernel::{Code, Signature, Source};
use ebbtide_runtime_core::{Result, wire};

pub(crate) use self::binary::load;
pub(crate) use self::build::unsupported_code;
use self::build::{Builder, code_of};
use self::compilation::Compilation;
use self::survey::Survey;
use self::target::Target;
pub(crate) use self::target::check as check_target;

/// Returns the compiler of C source for `target`. It needs no client or device.
///
/// On x86-64 the portable targets are `x86-64` and `x86-64-v2` to `x86-64-v4`, and on 64-bit ARM
/// there is `armv8-a`. One more target stands for exactly this machine's processor, and is the one
/// that the driver's own compiler has.
pub fn compiler_for(target: &str) -> Result<Arc<dyn Compiler>> {
    Ok(Arc::new(CCompiler(Target::named(target)?)))
}

pub(crate) struct CCompiler(Target);

impl CCompiler {
    pub(crate) fn native() -> Self {
        Self(Target::native())
    }
}

impl Compiler for CCompiler {
    fn target(&self) -> &str {
        &self.0.name
    }

    unsafe fn dependencies(&self, source: &Source) -> Result<Option<Vec<u8>>> {
        let compilation = Compilation::new(code_of(source)?, &self.0, &source.flags)?;
        Ok(Survey::of(&compilation)?.and_then(|survey| survey.dependencies))
    }

    unsafe fn compile(&self, source: &Source) -> Result<(Vec<u8>, Signature)> {
        let entry = Builder { target: &self.0, cache: None }.alone(source)?.remove(0);
        Ok((wire::copy(&entry.binary)?, entry.signature))
    }

    unsafe fn compile_batch(
        &self,
        sources: &[&Source],
        cache: Option<&dyn Cache>,
    ) -> Result<Vec<Result<Entry>>> {
        batch::compile(Builder { target: &self.0, cache }, sources)
    }

    unsafe fn open(&self, binary: &Arc<[u8]>, entries: &[usize]) -> Result<Vec<Code>> {
        // SAFETY: the caller trusts the library's code.
        let kernels = unsafe { binary::load_entries(binary, entries) }?;
        Ok(kernels.into_iter().map(Code::from).collect())
    }
}
