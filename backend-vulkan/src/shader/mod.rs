//! Compiles a kernel's source to SPIR-V and a layout. It needs no device.
//!
//! Each module imports only those that are listed after it.
//!
//! | Module | Its job |
//! |---|---|
//! | this one | The [`Compiler`], which picks the route for each kind of code |
//! | `loaded` | Checks a compiled shader against a device, and gives its code for one |
//! | `binary` | Writes and reads a compiled shader's stored form |
//! | `translate` | Takes WGSL and GLSL through the naga library, which adds bounds checks |
//! | `text_limits` | Refuses text that naga could not safely parse |
//! | `module_limits` | Refuses a parsed module that a Vulkan driver might not survive |
//! | `reflect` | Derives the kernel's parameters from what naga has parsed |
//! | `glslc` | Takes unchecked GLSL through the machine's compiler |
//! | `spirv/` | Reads and changes SPIR-V |
//! | `constants` | Matches the user's constants with the shader's |
//! | `compiled` | [`Shader`], the result |
//! | `layout` | A kernel's parameters, and where their arguments go |

mod binary;
mod compiled;
mod constants;
mod glslc;
mod layout;
mod loaded;
mod module_limits;
mod reflect;
mod spirv;
mod text_limits;
mod translate;

use std::any::TypeId;
use std::sync::{Arc, mpsc};

use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::kernel::{Code, Signature, Source};
use ebbtide_runtime_core::{Promise, Result, Workers, ensure, error};
use naga::Module;

pub(crate) use self::compiled::Shader;
use self::glslc::Compilation;
pub(crate) use self::layout::{Binding, Block, Passing};
pub(crate) use self::loaded::Needs;
pub(crate) use self::spirv::corrected::LengthQuery;
pub(crate) use self::spirv::needs::FULL_SUBGROUPS;
use self::translate::{translate, unsupported_code};

/// The size of the compiling thread's stack. It is enough for any text within `text_limits`, even
/// in a debug build. The system only reserves it, and pages that are never touched cost nothing.
const STACK: usize = 256 << 20;

/// The only target. The optional features that a shader needs beyond it are checked at loading.
const TARGET: &str = "vulkan1.2";

/// Returns the compiler of WGSL, GLSL and SPIR-V for `target`, which must be `vulkan1.2`. It needs
/// neither a device nor Vulkan itself.
pub fn compiler_for(target: &str) -> Result<Arc<dyn Compiler>> {
    ensure!(
        target == TARGET,
        Unsupported,
        "the vulkan backend has no target {target:?}; compile for {TARGET:?}"
    );
    Ok(Arc::new(ShaderCompiler))
}

pub(crate) struct ShaderCompiler;

impl Compiler for ShaderCompiler {
    fn target(&self) -> &str {
        TARGET
    }

    unsafe fn dependencies(&self, source: &Source) -> Result<Option<Vec<u8>>> {
        // naga does not tell its version, but the id of a type changes with its crate's version.
        let releases = format!("{:?} {}", TypeId::of::<Module>(), env!("CARGO_PKG_VERSION"));
        // The output also depends on the options and checks in this folder, so list every file
        // that compiling runs.
        let sources = [
            include_str!("mod.rs"),
            include_str!("binary.rs"),
            include_str!("compiled.rs"),
            include_str!("constants.rs"),
            include_str!("glslc.rs"),
            include_str!("layout.rs"),
            include_str!("spirv/mod.rs"),
            include_str!("spirv/module.rs"),
            include_str!("spirv/reflect.rs"),
            include_str!("spirv/repair.rs"),
            include_str!("spirv/types.rs"),
            include_str!("spirv/values.rs"),
            include_str!("module_limits.rs"),
            include_str!("reflect.rs"),
            include_str!("text_limits.rs"),
            include_str!("translate.rs"),
        ];
        let ours = (releases + &sources.concat()).into_bytes();
        let Code::UncheckedGlsl(text) = &source.code else { return Ok(Some(ours)) };
        let theirs = Compilation::new(text, &source.flags)?.dependencies()?;
        Ok(theirs.map(|theirs| [ours, theirs].concat()))
    }

    unsafe fn compile(&self, source: &Source) -> Result<(Vec<u8>, Signature)> {
        let load = |module: &[u8]| spirv::load(module, source.entry.as_deref(), &source.constants);
        let shader = match &source.code {
            Code::UncheckedGlsl(text) => load(&Compilation::new(text, &source.flags)?.compile()?)?,
            code if !source.flags.is_empty() => {
                return Err(error!(Unsupported, "{code} for Vulkan takes no compiler flags"));
            }
            Code::SpirV(module) => load(module)?,
            _ => compile_checked(source)?,
        };
        Ok((shader.to_binary()?, shader.signature()))
    }
}

/// Compiles WGSL or GLSL on a thread of its own. That thread has a large enough stack for naga's
/// recursion, and the caller's wait for it can be interrupted.
fn compile_checked(source: &Source) -> Result<Shader> {
    // The thread outlives this call if the wait is interrupted, so it gets its own copy of the
    // code.
    let code = match &source.code {
        Code::Wgsl(text) => Code::Wgsl(text.clone()),
        Code::Glsl(text) => Code::Glsl(text.clone()),
        other => return Err(unsupported_code(other)),
    };
    let entry = source.entry.clone();
    let constants = source.constants.clone();
    // The channel carries the result. The promise is there because a wait for a future, unlike one
    // for a channel, can be interrupted.
    let (sender, receiver) = mpsc::channel();
    let promise = Promise::new(&Workers::new(), &[]);
    let done = promise.future();
    let work = move || {
        let _ = sender.send(translate(&code, entry.as_deref(), &constants));
        promise.finish(Ok(()));
    };
    // The `sync` shim cannot set a thread's stack size. Going around it hides nothing from loom,
    // since no model compiles a shader.
    #[allow(clippy::disallowed_types)]
    let thread = std::thread::Builder::new().name("ebbtide-compile".to_owned()).stack_size(STACK);
    thread.spawn(work).map_err(|cause| error!(Unavailable, "no thread to compile on: {cause}"))?;
    done.wait()?;
    receiver.recv().expect("sent before the promise was finished")
}
