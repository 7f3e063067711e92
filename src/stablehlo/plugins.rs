//! Finding PJRT plugins by name, and opening them as a client or a topology.
//!
//! A plugin gets its name from [`register_plugin`] or from an environment variable, and that name
//! then works wherever a platform's does. This is the only file of the crate that uses the PJRT
//! backend. In a build without that backend, the names are still listed, but opening one fails.

use std::collections::BTreeMap;
use std::env::{self, consts::DLL_SUFFIX};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

#[cfg(feature = "pjrt")]
use ebbtide_backend_pjrt::Plugin;
use ebbtide_runtime_core::module::ModuleCompiler;
use ebbtide_runtime_core::sync::Swap;
use ebbtide_runtime_core::{client, ensure, error};

use super::{OptionValue, no_stablehlo};
use crate::builder::BUILT;
use crate::executable::Toolchain;
use crate::{CompileCache, Error, Result, Topology};

/// The variable in which JAX, too, looks for plugins.
const VARIABLE: &str = "PJRT_NAMES_AND_LIBRARY_PATHS";

/// What stands between a name and its path in that variable, as for JAX.
const SEPARATOR: char = if cfg!(windows) { ';' } else { ':' };
/// The prefix that tells a plugin from a native platform of the same name.
const PREFIX: &str = "pjrt-";

/// The path of each plugin that [`register_plugin`] has been given, by its platform's name.
static REGISTERED: LazyLock<Swap<BTreeMap<String, PathBuf>>> =
    LazyLock::new(|| Swap::new(BTreeMap::new()));

fn platform_name(name: &str) -> String {
    let is_native = ["cpu", "cuda", "vulkan", "gpu"].contains(&name);
    format!("{}{name}", if is_native { PREFIX } else { "" })
}

/// Makes the PJRT plugin at `path` a platform called `name`. The plugin is loaded when first used.
///
/// The names `cpu`, `cuda`, `vulkan` and `gpu` are taken, and get a prefix, as in `pjrt-cuda`. A
/// later call with the same name replaces this plugin, and so does an entry of that name in
/// `PJRT_NAMES_AND_LIBRARY_PATHS`.
///
/// # Safety
/// As for [`ClientBuilder::plugin`](crate::ClientBuilder::plugin): the library at `path` will be
/// loaded and run, and the caller vouches that it is a sound PJRT plugin.
pub unsafe fn register_plugin(name: &str, path: impl AsRef<Path>) {
    // The path is made absolute now, since the process may change its working directory.
    let path = std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().to_owned());
    REGISTERED.update(|old| {
        old.clone().into_iter().chain([(platform_name(name), path.clone())]).collect()
    });
}

/// The path of every known plugin, by its platform's name. The variable is read at each call.
fn all() -> Result<BTreeMap<String, PathBuf>> {
    let mut all = BTreeMap::clone(&REGISTERED.load());
    let listed = env::var_os(VARIABLE).unwrap_or_default();
    let listed =
        listed.to_str().ok_or_else(|| error!(InvalidSetting, "{VARIABLE} is not UTF-8"))?;
    for entry in listed.split(',').map(str::trim).filter(|it| !it.is_empty()) {
        let (name, path) = entry.split_once(SEPARATOR).unwrap_or_default();
        ensure!(
            !name.is_empty() && !path.is_empty(),
            InvalidSetting,
            "{VARIABLE} has the entry {entry:?}; write name{SEPARATOR}/path/to/plugin{DLL_SUFFIX}, \
             with commas between"
        );
        all.insert(platform_name(name), path.into());
    }
    Ok(all)
}

/// The platforms that [`register_plugin`] and `PJRT_NAMES_AND_LIBRARY_PATHS` have added, in
/// alphabetical order.
pub fn plugin_platforms() -> Result<Vec<String>> {
    Ok(all()?.into_keys().collect())
}

/// The path of the plugin called `platform`, or `None` if that is a native platform or unknown.
pub(crate) fn find(platform: &str) -> Result<Option<PathBuf>> {
    if BUILT.contains(&platform) { Ok(None) } else { Ok(all()?.remove(platform)) }
}

/// The error for a platform that is neither built in nor a known plugin.
pub(crate) fn unknown(platform: &str) -> Error {
    let plugins = plugin_platforms().unwrap_or_default();
    let others = match platform {
        "xla-cpu" => format!(
            ". It is the PJRT plugin in the wheel xla-cpu-pjrt: install ebbtide[xla] for Python, \
             or set {VARIABLE}=xla-cpu{SEPARATOR}/path/to/xla_cpu_pjrt{DLL_SUFFIX}"
        ),
        "cpu" | "cuda" | "vulkan" => format!(". Turn on the cargo feature `{platform}`"),
        _ if plugins.is_empty() => String::new(),
        _ => format!(", and the PJRT plugins {plugins:?}"),
    };
    error!(Unavailable, "there is no platform {platform:?}; this build has {BUILT:?}{others}")
}

#[cfg(not(feature = "pjrt"))]
fn no_pjrt_backend() -> Error {
    error!(Unavailable, "this build has no PJRT backend; turn on the cargo feature `pjrt`")
}

/// Opens the plugin at `path`, and creates a client of it.
///
/// # Safety
/// The caller vouches that the library at `path` is a sound PJRT plugin.
#[cfg_attr(not(feature = "pjrt"), expect(unused_variables))]
pub(crate) unsafe fn client(
    path: &Path,
    options: &[(String, OptionValue)],
) -> Result<Arc<dyn client::Client>> {
    cfg_select! {
        // SAFETY: the caller vouches for the library.
        feature = "pjrt" => Ok(Arc::new(unsafe { Plugin::open(path) }?.client(options)?)),
        _ => Err(no_pjrt_backend()),
    }
}

impl Topology {
    /// Describes devices of one of the [`plugin_platforms`], to compile StableHLO for. The plugin
    /// defines what `target` and `options` may be. Not every plugin can compile without devices.
    pub fn of_plugin(
        platform: &str,
        target: &str,
        options: &[(String, OptionValue)],
    ) -> Result<Self> {
        let path = find(platform)?.ok_or_else(|| match BUILT.contains(&platform) {
            true => no_stablehlo(platform),
            false => unknown(platform),
        })?;
        // SAFETY: the path comes from the unsafe `register_plugin`, whose caller has vouched for
        // it, or from the environment, which is trusted as it is for the process's other libraries.
        unsafe { Self::from_plugin(path, target, options) }
    }

    /// Like [`of_plugin`](Self::of_plugin), for the plugin at `path`.
    ///
    /// # Safety
    /// As for [`ClientBuilder::plugin`](crate::ClientBuilder::plugin): the library at `path` is
    /// loaded and run, and the caller vouches that it is a sound PJRT plugin.
    #[cfg_attr(not(feature = "pjrt"), expect(unused_variables))]
    pub unsafe fn from_plugin(
        path: impl AsRef<Path>,
        target: &str,
        options: &[(String, OptionValue)],
    ) -> Result<Self> {
        let compiler: Result<Arc<dyn ModuleCompiler>> = cfg_select! {
            // SAFETY: the caller vouches for the library.
            feature = "pjrt" => unsafe { Plugin::open(path) }?.topology(target, options),
            _ => Err(no_pjrt_backend()),
        };
        let compiler = compiler.map_err(|it| it.within("cannot describe the topology"))?;
        let platform = compiler.platform().to_owned();
        let cache = CompileCache::from_env()?;
        Ok(Self { platform, toolchain: Toolchain::Modules(compiler), cache })
    }
}
