//! Which GPUs a machine has, and the settings with which each platform may reach them.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::prepend;

pub(super) const NVIDIA: &str = "NVIDIA";
/// The makers of GPUs, by their PCI ids. A server's display chip for its console is none of these.
const VENDORS: [(&str, &str); 3] = [("0x10de", NVIDIA), ("0x1002", "AMD"), ("0x8086", "Intel")];
/// A device whose name contains one of these is not hardware.
const SOFTWARE: [&str; 3] = ["llvmpipe", "SwiftShader", "stand-in"];
/// Where some container runtimes mount NVIDIA's driver. No loader looks there by itself.
const MOUNTED_DRIVER: &str = "usr/local/nvidia";

/// What the runner reads of the machine. Tests make their own.
#[derive(Clone, Copy)]
pub(super) struct Machine<'a> {
    /// The root of its files.
    pub(super) root: &'a Path,
    /// Whether the user has named the Vulkan driver to test.
    pub(super) has_chosen_driver: bool,
}

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The makers of the GPUs that the kernel shows under `root`. This asks no driver's library, so it
/// also finds a GPU that Ebbtide fails to reach.
pub(super) fn gpu_vendors(root: &Path) -> BTreeSet<&'static str> {
    let mut vendors = BTreeSet::new();
    for device in entries(root.join("sys/bus/pci/devices")) {
        let read = |name| fs::read_to_string(device.join(name)).unwrap_or_default();
        // Class 3 holds the display controllers, which include GPUs that have no display.
        if read("class").starts_with("0x03") {
            let vendor = read("vendor");
            vendors.extend(VENDORS.iter().find(|it| it.0 == vendor.trim()).map(|it| it.1));
        }
    }
    // A sandbox may hide the PCI bus, but it has to pass the device's node in.
    let is_nvidia_node = |path: PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok())
    };
    if entries(root.join("dev")).any(is_nvidia_node) {
        vendors.insert(NVIDIA);
    }
    vendors
}

/// The devices in the output of the example `devices`. Tests run on the first.
pub(super) fn listed_devices(platform: &str, output: &str) -> Vec<String> {
    let is_device = |line: &&str| {
        let rest = line.strip_prefix(platform).and_then(|it| it.strip_prefix(':'));
        rest.is_some_and(|it| it.starts_with(|first: char| first.is_ascii_digit()))
    };
    output.lines().filter(is_device).map(str::to_owned).collect()
}

pub(super) fn is_hardware(device: &str) -> bool {
    !SOFTWARE.iter().any(|it| device.contains(it))
}

/// One way to reach a platform's driver.
#[derive(Clone, Default)]
pub(super) struct Setup {
    pub(super) name: String,
    /// Folders to put on the library path.
    libraries: Vec<PathBuf>,
    variables: Vec<(&'static str, OsString)>,
}

impl Setup {
    pub(super) fn apply(&self, command: &mut Command) {
        for folder in &self.libraries {
            prepend(command, "LD_LIBRARY_PATH", folder);
        }
        command.envs(self.variables.iter().cloned());
    }
}

/// The setups to try for `platform`, beginning with the machine as it is. `bundle` is the unpacked
/// bundle, to which this may add manifests.
pub(super) fn setups(platform: &str, machine: &Machine<'_>, bundle: &Path) -> Result<Vec<Setup>> {
    let root = machine.root;
    let mut setups = vec![Setup { name: "the machine's own setup".to_owned(), ..Setup::default() }];
    if platform != "vulkan" {
        return Ok(setups);
    }
    let mounted = root.join(MOUNTED_DRIVER);
    let libraries = vec![mounted.join("lib"), mounted.join("lib64"), bundle.join("lib")];
    // NVIDIA's Vulkan driver starts through EGL. The bundle's libEGL has to be told where the
    // machine keeps the manifests of that.
    let egl_folders = ["etc", "usr/share"].map(|it| root.join(it).join("glvnd/egl_vendor.d"));
    setups.push(Setup {
        name: "the bundle's loader".to_owned(),
        libraries: libraries.clone(),
        variables: vec![("__EGL_VENDOR_LIBRARY_DIRS", std::env::join_paths(egl_folders)?)],
    });

    // The setups below would replace the user's choice, and so test another GPU.
    if machine.has_chosen_driver {
        return Ok(setups);
    }

    // A container often has NVIDIA's libraries, but their manifests elsewhere or not at all.
    let write_manifest = |name: &str, library: &str| -> Result<PathBuf> {
        let path = bundle.join(name);
        let driver = serde_json::json!({"library_path": library, "api_version": "1.3.0"});
        let manifest = serde_json::json!({"file_format_version": "1.0.0", "ICD": driver});
        fs::write(&path, manifest.to_string())?;
        Ok(path)
    };
    let mut egl_manifest = mounted.join("share/glvnd/egl_vendor.d/10_nvidia.json");
    if !egl_manifest.exists() {
        egl_manifest = write_manifest("egl_vendor.json", "libEGL_nvidia.so.0")?;
    }
    let mut manifests: Vec<_> = entries(mounted.join("share/vulkan/icd.d")).collect();
    manifests.sort();
    // Both libraries hold the Vulkan driver. The second needs no library of X11.
    manifests.push(write_manifest("nvidia_glx_icd.json", "libGLX_nvidia.so.0")?);
    manifests.push(write_manifest("nvidia_egl_icd.json", "libEGL_nvidia.so.0")?);
    setups.extend(manifests.into_iter().map(|manifest| Setup {
        name: format!("the bundle's loader and {}", manifest.display()),
        libraries: libraries.clone(),
        variables: vec![
            ("VK_DRIVER_FILES", manifest.into()),
            ("__EGL_VENDOR_LIBRARY_FILENAMES", egl_manifest.clone().into()),
        ],
    }));
    Ok(setups)
}
