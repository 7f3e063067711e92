//! Runs PTX on the host: translates it to C, builds that with the system's compiler, and loads it.
//!
//! `module` translates the structure of the code and `instruction` each instruction. `runtime.h`
//! has the loops that run a kernel's threads.

mod instruction;
mod module;

use std::collections::HashMap;
use std::ffi::CString;
use std::mem::ManuallyDrop;
use std::process::Command;
use std::sync::atomic::AtomicU32;
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

/// One launch, in the layout of the `Launch` of `runtime.h`.
#[repr(C)]
pub(crate) struct Launch {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    /// The device's sticky error. The kernel ends early once this is not 0.
    pub(crate) stop: &'static AtomicU32,
    pub(crate) params: *const *const u8,
}

/// One kernel of a module, as a host function.
pub(crate) struct Entry {
    pub(crate) name: CString,
    pub(crate) param_sizes: Vec<usize>,
    /// The bytes of the kernel's static shared memory.
    pub(crate) shared_bytes: u32,
    pub(crate) max_threads: u32,
    /// Runs a whole launch, and returns nonzero if a thread has trapped.
    pub(crate) run: unsafe extern "C" fn(&Launch) -> i32,
}

/// The kernels of `text`, or what is wrong with it. Each text is built once, and never unloaded.
pub(crate) fn load(text: &str) -> Result<&'static [Entry], String> {
    static BUILT: LazyLock<Mutex<HashMap<String, &[Entry]>>> = LazyLock::new(Mutex::default);
    let mut built = BUILT.lock().unwrap();
    if !built.contains_key(text) {
        built.insert(text.to_owned(), build(text).map_err(|it| it.to_string())?.leak());
    }
    Ok(built[text])
}

fn build(text: &str) -> Result<Vec<Entry>, Box<dyn std::error::Error>> {
    let (code, kernels) = module::translate(text)?;
    let folder = tempfile::tempdir()?;
    let input = folder.path().join("module.c");
    let output = folder.path().join("module.so");
    fs::write(&input, [include_str!("runtime.h"), &code].concat())?;
    let compiler =
        env::var("CC").ok().filter(|it| !it.trim().is_empty()).unwrap_or("cc".to_owned());
    let mut words = compiler.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).args(["-O1", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-w"]);
    command.arg(if cfg!(target_arch = "x86_64") { "-march=native" } else { "-mcpu=native" });
    let compiled =
        command.args(["-fPIC", "-shared", "-o"]).args([&output, &input]).arg("-lm").output()?;
    if !compiled.status.success() {
        return Err(String::from_utf8_lossy(&compiled.stderr).into());
    }
    // SAFETY: the library has just been built from the translation, which has no constructors.
    let library = ManuallyDrop::new(unsafe { libloading::Library::new(&output) }?);
    let entry = |(index, kernel): (usize, module::Kernel)| {
        let module::Kernel { name, param_sizes, shared_bytes, max_threads } = kernel;
        // SAFETY: `translate` defines each entry with this type.
        let run = *unsafe { library.get(&*format!("entry{index}")) }?;
        Ok(Entry { name: CString::new(name)?, param_sizes, shared_bytes, max_threads, run })
    };
    kernels.into_iter().enumerate().map(entry).collect()
}
