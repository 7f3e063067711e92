//! Loads a plugin's library, once in a process, and keeps what is known about it.

use std::ffi::OsString;
use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, mem};

use ebbtide_pjrt_sys::{self as sys, xla_ffi};
use ebbtide_runtime_core::module::OptionValue;
use ebbtide_runtime_core::process::{Generation, NativeCall, keeping_float_mode};
use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{Result, ensure, error};

use crate::api::{Api, call, list};
use crate::ffi_extension::FfiExtension;
use crate::named_values;

/// A plugin that has been loaded and initialized. It is never unloaded.
pub(crate) struct Library {
    pub(crate) api: Api,
    /// What the plugin says about itself.
    pub(crate) attributes: Vec<(String, OptionValue)>,
    /// The error is reported only to those who load a module that needs the extension.
    pub(crate) ffi: Result<FfiExtension>,
    /// The file's path, size and time of change, which tell this build of the plugin from others.
    file: String,
}

/// All the plugins that have been loaded.
struct Registry {
    /// The process that first tried to load one.
    process: Generation,
    /// This is `std`'s mutex, because it belongs to the process and to no client. It is the first
    /// lock that a child takes if it was forked before any plugin was loaded. See Note [Locks and
    /// fork].
    libraries: Mutex<Vec<&'static Library>>,
}

static REGISTRY: LazyLock<Registry> = LazyLock::new(|| Registry {
    process: Generation::current(),
    libraries: Mutex::new(Rank::Registry, Vec::new()),
});

/// Fails in a child that was forked after a plugin was loaded. A plugin keeps pools of threads for
/// the whole process, and such a child has none of them.
pub(crate) fn check_process() -> Result<()> {
    ensure!(
        REGISTRY.process.is_current(),
        Forked,
        "a PJRT plugin was loaded before this process forked, and its threads are gone; \
         spawn the process instead, or fork before the first plugin is loaded"
    );
    Ok(())
}

impl Library {
    /// Loads the plugin at `path` and registers `handler` with it, or finds it already loaded. Call
    /// [`check_process`] first.
    ///
    /// # Safety
    /// The library's initializers must be sound to run. If it has a `GetPjrtApi`, it must keep
    /// PJRT's contracts.
    pub(crate) unsafe fn load(path: &Path, handler: xla_ffi::Handler) -> Result<&'static Self> {
        let unusable = |cause: std::io::Error| error!(Unavailable, "{cause}");
        let path = fs::canonicalize(path).map_err(unusable)?;
        let file = fs::metadata(&path).map_err(unusable)?;
        ensure!(file.is_file(), Unavailable, "it is not a file");
        let _call = NativeCall::begin_long()?;
        let mut libraries = REGISTRY.libraries.lock();
        // SAFETY: the caller promises that the library's initializers are sound.
        let opened = keeping_float_mode(|| unsafe { libloading::Library::new(&path) });
        let opened = opened.map_err(|cause| {
            let detail = std::error::Error::source(&cause).unwrap_or(&cause);
            error!(Unavailable, "it is no library that this system can load ({detail})")
        })?;
        // SAFETY: the caller promises that a symbol of this name is PJRT's entry point.
        let entry = unsafe { opened.get::<sys::GetPjrtApi>("GetPjrtApi") };
        let entry = *entry.map_err(|_| error!(Unavailable, "it has no function GetPjrtApi"))?;
        mem::forget(opened);
        // SAFETY: the table comes from `GetPjrtApi`, and the library will never be unloaded.
        let api = unsafe { Api::new(entry()) }?;
        if let Some(known) = libraries.iter().find(|it| it.api.address() == api.address()) {
            return Ok(known);
        }
        // SAFETY: neither function has inputs, and the attributes live as long as the library.
        let attributes = unsafe {
            call!(api, Plugin_Initialize {})?;
            let all = call!(api, Plugin_Attributes {})?;
            named_values::decode(list(all.attributes, all.num_attributes))
        };
        let file = format!("{path:?} {} {:?}", file.len(), file.modified().ok());
        let ffi = FfiExtension::register(api, handler);
        let library = &*Box::leak(Box::new(Self { api, attributes, ffi, file }));
        NativeCall::precede_exit_handlers();
        libraries.push(library);
        Ok(library)
    }

    /// The newest version of StableHLO that the plugin reads, if it says.
    pub(crate) fn stablehlo_version(&self) -> Option<[u32; 3]> {
        match &self.attributes.iter().find(|it| it.0 == "stablehlo_current_version")?.1 {
            OptionValue::Ints(parts) => {
                Some(<[i64; 3]>::try_from(&parts[..]).ok()?.map(|it| it as u32))
            }
            _ => None,
        }
    }

    /// Names the plugins that can load what this one compiles for `platform`, as in
    /// `cpu (PJRT 0.81, StableHLO 1.13.3)`.
    pub(crate) fn target_family(&self, platform: &str) -> String {
        let stablehlo =
            self.stablehlo_version().map(|[a, b, c]| format!(", StableHLO {a}.{b}.{c}"));
        format!("{platform} (PJRT 0.{}{})", self.api.minor_version, stablehlo.unwrap_or_default())
    }

    /// The plugin's part of a key in the compile cache: its file, and XLA's flags.
    pub(crate) fn identity(&self) -> String {
        // A plugin reads the variable only once, for its first client. So the first value that was
        // seen here goes into the key, beside the present one.
        static FLAGS: LazyLock<Option<OsString>> = LazyLock::new(|| env::var_os("XLA_FLAGS"));
        format!("{} {:?} {:?}", self.file, *FLAGS, env::var_os("XLA_FLAGS"))
    }
}
