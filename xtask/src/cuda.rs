//! The stand-in for the CUDA driver, and the real NVRTC, under `target/`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{cargo, install_once, prepend, python, run, target};

/// The first wheel has NVRTC, and the second the headers that kernels include, such as
/// `cuda_fp16.h`.
const WHEELS: [&str; 2] = ["nvidia-cuda-nvrtc==13.0.88", "nvidia-cuda-runtime==13.0.96"];

pub(crate) const REMEDY: &str = "apt-get install gcc python3-pip, on Linux";

pub(crate) struct StandIn {
    /// The folder with `libcuda.so`.
    pub(crate) driver: PathBuf,
    pub(crate) nvrtc: PathBuf,
}

impl StandIn {
    /// Installs NVRTC and returns its folder, or `None` if the stand-in cannot be had on this
    /// machine.
    pub(crate) fn install_nvrtc() -> Result<Option<PathBuf>> {
        let has_pip =
            python().args(["-m", "pip", "--version"]).output().is_ok_and(|it| it.status.success());
        if !cfg!(target_os = "linux") || !has_pip || !crate::shell::has_c_compiler() {
            return Ok(None);
        }
        let nvrtc = target().join("cuda/wheels");
        install_once(&nvrtc, &WHEELS.join(" "), || {
            let mut pip = python();
            pip.args([
                "-m",
                "pip",
                "install",
                "--quiet",
                "--no-deps",
                "--disable-pip-version-check",
            ]);
            run(pip.args(WHEELS).arg("--target").arg(&nvrtc))
        })?;
        Ok(Some(nvrtc))
    }

    /// Builds the stand-in and installs NVRTC. Returns `None` if they cannot be had on this
    /// machine.
    pub(crate) fn install() -> Result<Option<Self>> {
        let Some(nvrtc) = Self::install_nvrtc()? else { return Ok(None) };
        let driver = target().join("cuda/stand-in");
        run(&mut cargo("build --quiet --package ebbtide-testkit-cuda"))?;
        fs::create_dir_all(&driver)?;
        let lock = fs::File::create(driver.with_added_extension("lock"))?;
        lock.lock()?;
        fs::copy(target().join("debug/libcuda_stand_in.so"), driver.join("next"))?;
        fs::rename(driver.join("next"), driver.join("libcuda.so"))?;
        Ok(Some(Self { driver, nvrtc }))
    }

    /// Makes `command` and its children find the stand-in in place of any real driver.
    pub(crate) fn provide<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        prepend(command, "LD_LIBRARY_PATH", &self.driver).env("EBBTIDE_NVRTC", &self.nvrtc)
    }
}
