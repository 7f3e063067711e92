//! XLA's CPU plugin, under `target/`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{has_c_compiler, install_once, python, run, target};

const WHEEL: &str = "xla-cpu-pjrt==0.0.1";

pub(crate) const REMEDY: &str = "apt-get install gcc python3-pip, on x86-64 Linux";

pub(crate) struct XlaCpu(pub(crate) PathBuf);

/// Makes the plugin at `path` the platform `name`, and the only one, for `command` and its children.
pub(crate) fn provide<'a>(command: &'a mut Command, name: &str, path: &Path) -> &'a mut Command {
    command.env("PJRT_NAMES_AND_LIBRARY_PATHS", format!("{name}:{}", path.display()))
}

impl XlaCpu {
    /// Installs the plugin. Returns `None` if it cannot be had on this machine.
    pub(crate) fn install() -> Result<Option<Self>> {
        let pip = |words: &str| {
            let mut pip = python();
            pip.args(["-m", "pip"]).args(words.split(' '));
            pip
        };
        let has_wheel = cfg!(all(target_os = "linux", target_arch = "x86_64"));
        if !has_wheel
            || !has_c_compiler()
            || !pip("--version").output().is_ok_and(|it| it.status.success())
        {
            return Ok(None);
        }
        let folder = target().join("pjrt");
        install_once(&folder, WHEEL, || {
            run(pip("install --quiet --no-deps --disable-pip-version-check --target")
                .arg(&folder)
                .arg(WHEEL))
        })?;
        Ok(Some(Self(folder.join("xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"))))
    }

    /// Makes the plugin the platform `xla-cpu` for `command`.
    pub(crate) fn provide<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        provide(command, "xla-cpu", &self.0)
    }
}

/// The CUDA plugin that came with the machine's JAX, if any did. JAX is not imported.
pub(crate) fn find_cuda_plugin() -> Option<PathBuf> {
    const FIND: &str = "import importlib.util, pathlib
for folder in importlib.util.find_spec('jax_plugins').submodule_search_locations:
    for plugin in pathlib.Path(folder).glob('xla_cuda*/xla_cuda_plugin.so'):
        print(plugin)";
    let found = python().args(["-c", FIND]).output().ok()?.stdout;
    String::from_utf8(found).ok()?.lines().max().map(PathBuf::from)
}
