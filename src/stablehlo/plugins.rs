//! PJRT plugins, by name and by path.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

#[cfg(feature = "pjrt")]
use ebbtide_backend_pjrt::Plugin;
use ebbtide_runtime_core::sync::Swap;
use ebbtide_runtime_core::{client, ensure, error};

use super::{OptionValue, PluginTopology};
use crate::builder::BUILT;
use crate::executable::Toolchain;
use crate::{CompileCache, Error, Result, Topology};

const VARIABLE: &str = "PJRT_NAMES_AND_LIBRARY_PATHS";
/// Goes before a plugin's name where that is a native platform's too.
const PREFIX: &str = "pjrt-";

static REGISTERED: LazyLock<Swap<BTreeMap<String, PathBuf>>> =
    LazyLock::new(|| Swap::new(BTreeMap::new()));

fn platform_name(name: &str) -> String {
    let is_native = ["cpu", "cuda", "vulkan", "gpu"].contains(&name);
    format!("{}{name}", if is_native { PREFIX } else { "" })
}

/// Makes the PJRT plugin at `path` a platform called `name`, or `pjrt-cuda` for `cuda` and the other
/// native names. It is loaded when first used. A later call or `PJRT_NAMES_AND_LIBRARY_PATHS` may
/// give the name to another.
///
/// # Safety
/// As for [`ClientBuilder::plugin`](crate::ClientBuilder::plugin).
pub unsafe fn register_plugin(name: &str, path: impl AsRef<Path>) {
    // The process may change its working directory later.
    let path = std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().to_owned());
    REGISTERED.update(|old| {
        old.clone().into_iter().chain([(platform_name(name), path.clone())]).collect()
    });
}

fn all() -> Result<BTreeMap<String, PathBuf>> {
    let (mut all, listed) =
        (BTreeMap::clone(&REGISTERED.load()), env::var_os(VARIABLE).unwrap_or_default());
    let listed =
        listed.to_str().ok_or_else(|| error!(InvalidSetting, "{VARIABLE} is not UTF-8"))?;
    for entry in listed.split(',').map(str::trim).filter(|it| !it.is_empty()) {
        let (name, path) =
            entry.split_once(if cfg!(windows) { ';' } else { ':' }).unwrap_or_default();
        ensure!(
            !name.is_empty() && !path.is_empty(),
            InvalidSetting,
            "{VARIABLE} has the entry {entry:?}; write name:/path/to/plugin.so, with commas between"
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

pub(crate) fn find(platform: &str) -> Result<Option<PathBuf>> {
    if BUILT.contains(&platform) { Ok(None) } else { Ok(all()?.remove(platform)) }
}

pub(crate) fn unknown(platform: &str) -> Error {
    let plugins = plugin_platforms().unwrap_or_default();
    let others = match platform {
        "xla-cpu" => format!(
            ". It is the PJRT plugin in the wheel xla-cpu-pjrt: install ebbtide[xla] for Python, \
             or set {VARIABLE}=xla-cpu:/path/to/xla_cpu_pjrt.so"
        ),
        _ if plugins.is_empty() => String::new(),
        _ => format!(", and the PJRT plugins {plugins:?}"),
    };
    error!(Unavailable, "there is no platform {platform:?}; this build has {BUILT:?}{others}")
}

#[cfg(not(feature = "pjrt"))]
pub(super) fn left_out() -> Error {
    error!(Unavailable, "this build has no PJRT backend; turn on the cargo feature `pjrt`")
}

/// # Safety
/// As for [`ClientBuilder::plugin`](crate::ClientBuilder::plugin).
#[cfg_attr(not(feature = "pjrt"), expect(unused_variables))]
pub(crate) unsafe fn client(
    path: &Path,
    options: &[(String, OptionValue)],
) -> Result<Arc<dyn client::Client>> {
    cfg_select! {
        // SAFETY: the caller's promise.
        feature = "pjrt" => Ok(Arc::new(unsafe { Plugin::open(path) }?.client(options)?)),
        _ => Err(left_out()),
    }
}

impl Topology {
    /// Describes devices of one of the [`plugin_platforms`], to compile StableHLO for. The plugin
    /// defines the `target` and the `options`; not every plugin can do this.
    pub fn of_plugin(
        platform: &str,
        target: &str,
        options: &[(String, OptionValue)],
    ) -> Result<Self> {
        let path = find(platform)?.ok_or_else(|| match BUILT.contains(&platform) {
            true => super::native(platform),
            false => unknown(platform),
        })?;
        // SAFETY: whoever named the path has vouched for it.
        unsafe { Self::from_plugin(path, target, options) }
    }

    /// Like [`of_plugin`](Self::of_plugin), for the plugin at `path`.
    ///
    /// # Safety
    /// As for [`ClientBuilder::plugin`](crate::ClientBuilder::plugin).
    #[cfg_attr(not(feature = "pjrt"), expect(unused_variables))]
    pub unsafe fn from_plugin(
        path: impl AsRef<Path>,
        target: &str,
        options: &[(String, OptionValue)],
    ) -> Result<Self> {
        let compiler: Result<PluginTopology> = cfg_select! {
            // SAFETY: the caller's promise.
            feature = "pjrt" => unsafe { Plugin::open(path) }?.topology(target, options),
            _ => Err(left_out()),
        };
        let compiler = compiler.map_err(|it| it.within("cannot describe the topology"))?;
        let (platform, cache) = (compiler.platform().to_owned(), CompileCache::from_env()?);
        Ok(Self { platform, toolchain: Toolchain::Modules(compiler), cache })
    }
}
