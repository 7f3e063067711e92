//! Compiling CUDA C++ with NVRTC, NVIDIA's compiler library.
//!
//! - `find` lists the places where the library may be, and `library` loads and runs it.
//! - `signature` adds `prelude.cuh` to the source, and learns the kernel's parameters.
//! - `dependencies` tells the compile cache what a result depends on.
//! - `signal_guard` keeps NVRTC from changing the program's signal handlers.

mod dependencies;
mod find;
mod library;
#[cfg(all(target_os = "linux", not(ebbtide_loom)))]
mod signal_guard;
mod signature;

use std::fmt;
use std::path::PathBuf;

use ebbtide_runtime_core::kernel::Signature;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::wire::Writer;
use ebbtide_runtime_core::{Result, ensure, error};

use self::library::Library;
use crate::entry::only_entry;

const MAX_SOURCE: usize = 16 << 20;

/// NVIDIA's compiler library. It needs no GPU and no driver.
pub struct Nvrtc {
    library: Library,
    /// The path by which the library was found. Its headers are looked for near it.
    path: PathBuf,
    /// The path, size and time of the library's file when it was loaded, if those are known.
    stamp: Option<Vec<u8>>,
}

/// One kernel, compiled for one architecture.
#[derive(Debug)]
#[non_exhaustive]
pub struct Compiled {
    /// A cubin. For an architecture that NVRTC does not know, it is PTX with a final zero byte.
    pub image: Vec<u8>,
    /// The kernel's name in the image.
    pub symbol: String,
    /// The arguments that the kernel takes.
    pub signature: Signature,
    /// Whether a parameter of type `ebbtide::items`, which gets the launch's size, comes before
    /// those.
    pub takes_items: bool,
}

impl Nvrtc {
    /// Finds an NVRTC of version 12 to `newest_major` that can compile for `capability`, which is
    /// 90 for `sm_90`. Pass the driver's major version as `newest_major`, since a driver cannot
    /// load the output of a later one.
    ///
    /// If `EBBTIDE_NVRTC` names the library or a folder, only that is tried. Otherwise the search
    /// covers the toolkits, the wheels of the Pythons that the environment points to, and the
    /// loader's path.
    ///
    /// On Linux this patches the library's import of `signal`, unless `EBBTIDE_NVRTC_SIGNAL_GUARD`
    /// is `off`.
    pub fn find(newest_major: u32, capability: u32) -> Result<Self> {
        // SAFETY: the list of folders is empty, so there is nothing to vouch for.
        unsafe { Self::find_in(&[], newest_major, capability) }
    }

    /// Like [`find`](Self::find), but searches `folders` before the usual places. Each may be the
    /// folder that holds the library, the root of a toolkit, or a `site-packages`.
    ///
    /// # Safety
    /// Any library there that is named like NVRTC must be NVIDIA's, since it will be loaded and
    /// run.
    pub unsafe fn find_in(folders: &[PathBuf], newest_major: u32, capability: u32) -> Result<Self> {
        #[cfg(all(target_os = "linux", not(ebbtide_loom)))]
        let guard_signals = signal_guard::is_switched_on()?;
        // An exit must not run the destructors of a library that is still being loaded.
        let _call = NativeCall::begin_long()?;
        let mut refusals = String::new();
        for path in find::candidates(folders, newest_major) {
            let refusal = match Library::open(&path) {
                Ok(library) if library.version.0 > newest_major => {
                    "it is newer than the driver".to_owned()
                }
                Ok(library) if library.architectures.iter().all(|&it| it > capability) => {
                    format!("it cannot compile for sm_{capability}")
                }
                Ok(library) => {
                    #[cfg(all(target_os = "linux", not(ebbtide_loom)))]
                    if guard_signals {
                        // SAFETY: the address is in NVRTC, which `Library::open` never unloads.
                        unsafe { signal_guard::install(library.code_address()) };
                    }
                    let mut stamp = Writer::default();
                    let known =
                        library.file.as_ref().and_then(|it| dependencies::stamp(it, &mut stamp));
                    return Ok(Self {
                        library,
                        path,
                        stamp: known.and_then(|_| stamp.finish().ok()),
                    });
                }
                // A bare name that the loader cannot open is not worth a line of the error.
                Err(_) if !path.is_file() => continue,
                Err(cause) => cause,
            };
            refusals += &format!("\n  {}: {refusal}", path.display());
        }
        let wheel = if newest_major > 12 && capability >= 75 {
            "nvidia-cuda-nvrtc"
        } else {
            "nvidia-cuda-nvrtc-cu12"
        };
        Err(error!(
            Unavailable,
            "CUDA C++ needs NVRTC, and no usable one was found; install the CUDA toolkit or \
             `pip install {wheel}`, or set {} to the library{refusals}",
            find::VARIABLE
        ))
    }

    /// Compiles the kernel `entry` of `code` for `capability`. With no `entry`, the code must have
    /// exactly one kernel, and an extra compilation finds its name. An error has the compiler's
    /// log.
    pub fn compile(
        &self,
        code: &str,
        entry: Option<&str>,
        flags: &[String],
        capability: u32,
    ) -> Result<Compiled> {
        let size = code.len();
        ensure!(
            size <= MAX_SOURCE,
            LimitExceeded,
            "CUDA source of {size} bytes; the limit is {MAX_SOURCE}"
        );
        let code = signature::with_prelude(code);
        let entry = match entry {
            Some(entry) => entry.to_owned(),
            None => {
                let ptx =
                    self.library.run(&code, &self.options(flags, capability, false)?, &[])?.ptx;
                only_entry(signature::entries(&String::from_utf8_lossy(&ptx)))?
            }
        };
        let expressions = signature::name_expressions(&entry)?;
        let mut output =
            self.library.run(&code, &self.options(flags, capability, true)?, &expressions)?;
        let (signature, takes_items) = signature::read(&entry, &output.names[1])?;
        ensure!(
            output.ptx.last() == Some(&0),
            Compile,
            "with these flags NVRTC makes nothing to load"
        );
        let image = if output.cubin.is_empty() { output.ptx } else { output.cubin };
        Ok(Compiled { image, symbol: output.names.swap_remove(0), signature, takes_items })
    }

    /// Whether compilations may overlap. With the signal guard off they should not, since one could
    /// take another's temporary signal handlers for the program's, and put those back for good.
    pub(crate) fn may_run_in_parallel() -> bool {
        cfg_select! {
            all(target_os = "linux", not(ebbtide_loom)) => {
                signal_guard::is_switched_on().unwrap_or(true)
            }
            _ => true,
        }
    }

    pub(crate) fn major_version(&self) -> u32 {
        self.library.version.0
    }

    /// See [`Compiler::dependencies`](ebbtide_runtime_core::compiler::Compiler::dependencies).
    pub(crate) fn dependencies(&self, code: &str, flags: &[String]) -> Option<Vec<u8>> {
        (code.len() <= MAX_SOURCE).then_some(())?;
        let mut out = Writer::default();
        out.raw(self.stamp.as_ref()?).put(&self.library.version).put(&signature::with_prelude(""));
        out.bytes(env!("CARGO_PKG_VERSION").as_bytes());
        dependencies::headers(code, flags, find::headers(&self.path), &mut out)?;
        out.finish().ok()
    }

    /// The compiler's options: the user's `flags`, an architecture unless those name one, and the
    /// folders of NVRTC's headers.
    ///
    /// With `binary`, the options ask for a cubin if NVRTC knows `capability` exactly, since a
    /// driver of an earlier minor version than NVRTC's can load its cubins but not its PTX.
    /// Otherwise they ask for PTX, for the newest architecture that NVRTC knows up to `capability`.
    fn options(&self, flags: &[String], capability: u32, binary: bool) -> Result<Vec<String>> {
        let mut options = flags.to_vec();
        if !flags
            .iter()
            .any(|flag| flag.starts_with("-arch") || flag.starts_with("--gpu-architecture"))
        {
            let known =
                self.library.architectures.iter().filter(|&&known| known <= capability).max();
            let known = known.ok_or_else(|| {
                error!(Unsupported, "{self:?} cannot compile for sm_{capability}")
            })?;
            let form = if binary && *known == capability { "sm" } else { "compute" };
            options.push(format!("--gpu-architecture={form}_{known}"));
        }
        // From 12.9 on, NVRTC uses the driver's cache, for which it starts the driver. A child that
        // was forked afterwards could then not use CUDA, though nothing of ours had loaded it.
        if self.library.version >= (12, 9) {
            options.push("--no-cache".to_owned());
        }
        options.extend(find::headers(&self.path).iter().map(|it| format!("-I{}", it.display())));
        Ok(options)
    }
}

impl fmt::Debug for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVRTC {}.{}", self.library.version.0, self.library.version.1)
    }
}
