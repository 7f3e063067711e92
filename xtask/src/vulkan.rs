//! A Vulkan driver and validation layer under `target/`, the same on every machine.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{cargo, has, has_micromamba, is_installed, micromamba, prepend, target};

/// These come from conda-forge, because Debian's validation layer does not see hazards between
/// dispatches.
const PACKAGES: [&str; 3] =
    ["mesa-lavapipe=26.2", "vulkan-validation-layers=1.4.341", "libvulkan-loader"];

pub(crate) const REMEDY: &str =
    "put micromamba on PATH (conda install -c conda-forge micromamba), on Linux";

pub(crate) const COMPILERS_REMEDY: &str = "install glslc, glslang-tools and spirv-tools";

/// Whether the machine has the programs that the tests of SPIR-V and unchecked GLSL run.
pub(crate) fn has_shader_compilers() -> bool {
    ["glslc", "glslangValidator", "spirv-as"].into_iter().all(has)
}

pub(crate) struct Lavapipe {
    prefix: PathBuf,
    manifest: PathBuf,
}

impl Lavapipe {
    /// Installs the packages. Returns `None` if they are not there yet and cannot be installed on
    /// this machine.
    pub(crate) fn install() -> Result<Option<Self>> {
        let prefix = target().join("vulkan");
        if !is_installed(&prefix, &PACKAGES.join(" ")) && !has_micromamba() {
            return Ok(None);
        }
        micromamba(&prefix, &PACKAGES)?;
        let manifest = fs::read_dir(prefix.join("share/vulkan/icd.d"))?.next();
        Ok(Some(Self { manifest: manifest.context("lavapipe has no manifest")??.path(), prefix }))
    }

    /// Makes `command` and its children see lavapipe as the only driver.
    pub(crate) fn provide<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        prepend(command, "LD_LIBRARY_PATH", &self.prefix.join("lib"))
            .env("VK_DRIVER_FILES", &self.manifest)
    }

    /// Makes `command` see lavapipe beside the machine's own drivers.
    pub(crate) fn offer<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        self.provide(command)
            .env_remove("VK_DRIVER_FILES")
            .env("VK_ADD_DRIVER_FILES", &self.manifest)
    }

    /// Cargo, whose programs see lavapipe as the only driver, and the layer.
    pub(crate) fn cargo(&self, words: &str) -> Command {
        let mut command = self.as_fallback(words);
        self.offer_layer(command.env("VK_DRIVER_FILES", &self.manifest));
        command
    }

    fn offer_layer<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("VK_LAYER_PATH", self.prefix.join("share/vulkan/explicit_layer.d"));
        // Without this the layer silently ignores what shaders access.
        command.env("VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "true")
    }

    /// Makes `command` use lavapipe under the layer, which ends the process at its first error.
    pub(crate) fn validate<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        self.offer_layer(self.provide(command))
            .env("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
            .env("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "true")
            .env(
                "VK_KHRONOS_VALIDATION_DEBUG_ACTION",
                "VK_DBG_LAYER_ACTION_LOG_MSG,VK_DBG_LAYER_ACTION_BREAK",
            )
    }

    /// Cargo, whose programs see lavapipe beside the machine's own drivers.
    pub(crate) fn as_fallback(&self, words: &str) -> Command {
        // The library path is set through a runner, so that the compiler and linker keep the
        // system's libraries.
        let libraries = format!("LD_LIBRARY_PATH={}", self.prefix.join("lib").display());
        let runner =
            format!("target.'cfg(all())'.runner={}", serde_json::json!(["env", libraries]));
        let mut command = cargo(words);
        command.args(["--config", &runner]).env("VK_ADD_DRIVER_FILES", &self.manifest);
        command
    }
}
