//! Where NVRTC may be: in a CUDA toolkit, in one of NVIDIA's Python wheels, or on the loader's
//! path.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The environment variable that names the library, or the only folder to search for it.
pub(super) const VARIABLE: &str = "EBBTIDE_NVRTC";

/// Where the library may lie within a folder that is searched: in the folder itself, as in a
/// toolkit, or as in a `site-packages`.
const SUBFOLDERS: &[&str] = &[
    "",
    "lib64",
    "lib",
    "bin",
    "bin/x64",
    "Library/bin",
    "nvidia/cu13/lib",
    "nvidia/cu13/bin/x86_64",
    "nvidia/cuda_nvrtc/lib",
    "nvidia/cuda_nvrtc/bin",
];

fn file_name(major: u32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

/// The files of `folder` whose names start with `prefix`.
fn starting_with(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The folders to search when the user names none: the toolkits, and then the packages of each
/// Python that the environment points to.
fn usual_folders() -> Vec<PathBuf> {
    let variables = |names: &[&str]| -> Vec<PathBuf> {
        let values: Vec<_> = names.iter().filter_map(env::var_os).collect();
        values.iter().flat_map(env::split_paths).filter(|path| path.is_absolute()).collect()
    };
    let mut pythons = variables(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
    let programs = variables(&["PATH"]).into_iter().filter(|bin| bin.join("python3").exists());
    pythons.extend(programs.filter_map(|bin| Some(bin.parent()?.to_owned())));
    pythons.extend(variables(&["HOME"]).iter().map(|home| home.join(".local")));
    let versions = pythons.iter().flat_map(|prefix| starting_with(&prefix.join("lib"), "python3"));

    let mut folders = variables(&["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]);
    folders.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    folders.extend(variables(&["PYTHONPATH"]));
    if cfg!(windows) {
        // There, Python's program is in its prefix, and its packages' folder has no version.
        let mut prefixes = variables(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
        prefixes
            .extend(variables(&["PATH"]).into_iter().filter(|it| it.join("python.exe").exists()));
        folders.extend(prefixes.iter().map(|prefix| prefix.join("Lib/site-packages")));
    }
    folders.extend(versions.flat_map(|it| [it.join("site-packages"), it.join("dist-packages")]));
    folders
}

/// The libraries to try, in order, starting with those in the folders `first`. An entry that is a
/// bare file name is left to the system's loader to find.
pub(super) fn candidates(first: &[PathBuf], newest_major: u32) -> Vec<PathBuf> {
    let names: Vec<_> = (12..=newest_major.min(99)).rev().map(file_name).collect();
    let search = |folders: &[PathBuf]| -> Vec<PathBuf> {
        let places = folders.iter().flat_map(|folder| SUBFOLDERS.iter().map(|it| folder.join(it)));
        let files = places.flat_map(|place| names.iter().map(move |name| place.join(name)));
        files.filter(|file| file.is_file()).collect()
    };
    match env::var_os(VARIABLE).filter(|it| !it.is_empty()).map(PathBuf::from) {
        Some(file) if file.is_file() => vec![std::path::absolute(&file).unwrap_or(file)],
        Some(folder) => search(&[folder]),
        None => {
            [search(first), search(&usual_folders()), names.iter().map(PathBuf::from).collect()]
                .concat()
        }
    }
}

/// The `nvrtc-builtins` libraries beside `library`. NVRTC opens them by name, and the loader would
/// not look in that folder, so they have to be loaded first.
pub(super) fn builtins(library: &Path) -> Vec<PathBuf> {
    let folder = library.parent().filter(|folder| !folder.as_os_str().is_empty());
    let prefix = if cfg!(windows) { "nvrtc-builtins64" } else { "libnvrtc-builtins.so." };
    folder.map(|folder| starting_with(folder, prefix)).unwrap_or_default()
}

/// The folders with `cuda_fp16.h` and the like that belong to `library`.
pub(super) fn headers(library: &Path) -> Vec<PathBuf> {
    let places =
        ["../include", "../include/cccl", "../../cuda_runtime/include", "../../cuda_cccl/include"];
    let folder = library.parent().filter(|folder| !folder.as_os_str().is_empty());
    // From CUDA 13 on, the DLLs are one level deeper, in a folder that names the architecture.
    let is_deeper = |folder: &&Path| folder.ends_with("bin/x64") || folder.ends_with("bin/x86_64");
    let folder = folder.filter(is_deeper).and_then(Path::parent).or(folder);
    let folders = folder.into_iter().flat_map(|folder| places.map(|place| folder.join(place)));
    folders.filter(|folder| folder.is_dir()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_found_in_the_layouts_of_linux_and_windows() {
        let toolkit = tempfile::tempdir().unwrap();
        let include = toolkit.path().join("include");
        fs::create_dir(&include).unwrap();
        for place in ["lib", "bin", "bin/x64", "bin/x86_64"].map(|it| toolkit.path().join(it)) {
            fs::create_dir_all(&place).unwrap();
            let found = headers(&place.join(file_name(13)));
            let found: Vec<_> = found.iter().map(|it| it.canonicalize().unwrap()).collect();
            assert_eq!(found, [include.canonicalize().unwrap()], "{place:?}");
        }
    }
}
