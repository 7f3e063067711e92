//! Kernels from CUDA C++, compiled by NVRTC.

mod dependencies;
mod find;
mod library;
#[cfg(any(target_os = "linux", ebbtide_loom))]
#[cfg_attr(not(ebbtide_loom), allow(unreachable_pub))]
pub mod process_lock;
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
    path: PathBuf,
    /// The state of its file when it was loaded, if that is known.
    stamp: Option<Vec<u8>>,
}

/// One kernel, compiled for one architecture.
#[derive(Debug)]
#[non_exhaustive]
pub struct Compiled {
    /// A cubin, or PTX with a terminator for an architecture that is newer than the compiler.
    pub image: Vec<u8>,
    /// The kernel's name in the image.
    pub symbol: String,
    /// The arguments that it takes.
    pub signature: Signature,
    /// Whether a parameter for the launch's size comes before those.
    pub takes_items: bool,
}

impl Nvrtc {
    /// Finds an NVRTC of version 12 to `newest_major` that can compile for `capability`, as in
    /// `sm_90`. A driver cannot load the output of a later major version than its own.
    ///
    /// If `EBBTIDE_NVRTC` names the library or a folder, only that is tried. Otherwise it looks in
    /// the toolkits, in the wheels of the Pythons that the environment points to, and on the loader's
    /// path.
    pub fn find(newest_major: u32, capability: u32) -> Result<Self> {
        // SAFETY: there is no folder.
        unsafe { Self::find_in(&[], newest_major, capability) }
    }

    /// Like [`find`](Self::find), with `folders` before the usual places. Each is the library's own,
    /// a toolkit's or a `site-packages`.
    ///
    /// # Safety
    /// A library there that is named like NVRTC is NVIDIA's.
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

    /// Compiles the kernel `entry` of `code`, or its only one, for `capability`. An error has the
    /// compiler's log.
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

    /// A `binary` is asked for where NVRTC knows the architecture, since a driver of an earlier
    /// minor version loads that, but not PTX.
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
        options.extend(find::headers(&self.path).iter().map(|it| format!("-I{}", it.display())));
        Ok(options)
    }
}

impl fmt::Debug for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVRTC {}.{}", self.library.version.0, self.library.version.1)
    }
}
