//! Compiles a kernel's source to SPIR-V and a layout, with the naga library. It needs no device.
//!
//! Each module imports only those that are listed after it.
//!
//! | Module | Its job |
//! |---|---|
//! | this one | The [`Compiler`], which runs `translate` on a thread with a large stack |
//! | `binary` | Writes and reads a compiled shader's stored form |
//! | `translate` | Takes source through naga, and through the modules below |
//! | `compiled` | [`Shader`], the result |
//! | `text_limits` | Refuses text that naga could not safely parse |
//! | `module_limits` | Refuses a parsed module that a Vulkan driver might not survive |
//! | `features` | Finds the optional features that a shader needs |
//! | `reflect` | Derives the kernel's parameters from the shader's bindings |

mod binary;
mod compiled;
mod features;
mod module_limits;
mod reflect;
mod text_limits;
mod translate;

use std::any::TypeId;
use std::sync::{Arc, mpsc};

use ebbtide_runtime_core::compiler::Compiler;
use ebbtide_runtime_core::kernel::{Code, Signature, Source};
use ebbtide_runtime_core::{Promise, Result, Workers, catch_panic, ensure, error};
use naga::Module;

pub(crate) use self::compiled::Shader;
pub(crate) use self::reflect::{Binding, Block};
use self::translate::{translate, unsupported_code};

/// The size of the compiling thread's stack. It is enough for any text within `text_limits`, even
/// in a debug build. The system only reserves it, and pages that are never touched cost nothing.
const STACK: usize = 256 << 20;

/// The only target. The optional features that a shader needs beyond it are stored in its binary.
const TARGET: &str = "vulkan1.2";

/// Returns the compiler of WGSL, GLSL and SPIR-V for `target`, which must be `vulkan1.2`. It needs
/// neither a device nor Vulkan itself.
pub fn compiler_for(target: &str) -> Result<Arc<dyn Compiler>> {
    ensure!(
        target == TARGET,
        Unsupported,
        "the vulkan backend has no target {target:?}; compile for {TARGET:?}"
    );
    Ok(Arc::new(NagaCompiler))
}

pub(crate) struct NagaCompiler;

impl Compiler for NagaCompiler {
    fn target(&self) -> &str {
        TARGET
    }

    unsafe fn dependencies(&self, _source: &Source) -> Result<Option<Vec<u8>>> {
        // naga does not tell its version, but the id of a type changes with its crate's version.
        let releases = format!("{:?} {}", TypeId::of::<Module>(), env!("CARGO_PKG_VERSION"));
        // The output also depends on the options and checks in this folder, so list every file
        // here.
        let sources = [
            include_str!("mod.rs"),
            include_str!("binary.rs"),
            include_str!("compiled.rs"),
            include_str!("features.rs"),
            include_str!("module_limits.rs"),
            include_str!("reflect.rs"),
            include_str!("text_limits.rs"),
            include_str!("translate.rs"),
        ];
        Ok(Some((releases + &sources.concat()).into_bytes()))
    }

    unsafe fn compile(&self, source: &Source) -> Result<(Vec<u8>, Signature)> {
        let shader = compile(source)?;
        Ok((shader.to_binary()?, shader.signature()))
    }
}

/// Compiles `source` on a thread of its own. That thread has a large enough stack for naga's
/// recursion, and the caller's wait for it can be interrupted.
fn compile(source: &Source) -> Result<Shader> {
    ensure!(source.flags.is_empty(), Unsupported, "Vulkan kernels take no compiler flags");
    // The thread outlives this call if the wait is interrupted, so it gets its own copy of the
    // code.
    let code = match &source.code {
        Code::Wgsl(text) => Code::Wgsl(text.clone()),
        Code::Glsl(text) => Code::Glsl(text.clone()),
        Code::SpirV(bytes) => Code::SpirV(bytes.clone()),
        other => return Err(unsupported_code(other)),
    };
    let entry = source.entry.clone();
    // The channel carries the result. The promise is there because a wait for a future, unlike one
    // for a channel, can be interrupted.
    let (sender, receiver) = mpsc::channel();
    let promise = Promise::new(&Workers::new(), &[]);
    let done = promise.future();
    let work = move || {
        let shader = catch_panic(|| translate(&code, entry.as_deref()));
        let _ = sender
            .send(shader.unwrap_or_else(|panic| Err(error!(Compile, "naga gave up: {panic}"))));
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
