//! Checks the names of the CUDA functions that we use against NVIDIA's own driver and header.
//!
//! The stand-in exports whatever we have written in it, so it cannot show that a function exists.
//! NVIDIA's `libcuda` runs nothing without a GPU, but its table of symbols can be read anywhere.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use elf::ElfBytes;
use elf::endian::LittleEndian;

use crate::cuda::StandIn;
use crate::shell::{has_micromamba, is_installed, micromamba, root, target};

/// The versions of conda-forge's `cuda-compat-impl`, which are the drivers of CUDA 12.9 and 13.2.
const DRIVERS: [&str; 2] = ["575.57.08", "595.45.04"];

/// The folders whose Rust code calls or imitates the driver.
const FOLDERS: [&str; 4] = ["backend-cuda", "benches", "testkit/cuda", "tests/cuda"];

/// The functions whose old version we use on purpose, since drivers before 12.8 lack the new one.
const OLD_ON_PURPOSE: [&str; 1] = ["cuEventElapsedTime"];

/// Installs the drivers, and returns their libraries, or `None` if they cannot be had here.
pub(crate) fn install_drivers() -> Result<Option<Vec<PathBuf>>> {
    let mut libraries = Vec::new();
    for version in DRIVERS {
        let prefix = target().join("cuda").join(format!("driver-{version}"));
        let package = format!("cuda-compat-impl={version}");
        if !is_installed(&prefix, &package) && !has_micromamba() {
            return Ok(None);
        }
        micromamba(&prefix, &[&package])?;
        libraries.push(prefix.join("cuda-compat/libcuda.so.1"));
    }
    Ok(Some(libraries))
}

/// Checks every name, and returns how many there are, or `None` if the check cannot run here.
pub(crate) fn check() -> Result<Option<usize>> {
    let Some((libraries, wheels)) = install_drivers()?.zip(StandIn::install_nvrtc()?) else {
        return Ok(None);
    };
    let mut used = BTreeSet::new();
    FOLDERS.iter().try_for_each(|folder| gather_names(&root().join(folder), &mut used))?;
    ensure!(used.contains("cuLaunchKernel"), "no call of the driver was found in {FOLDERS:?}");
    for library in libraries {
        let exported = exported_names(&library).with_context(|| library.display().to_string())?;
        let missing: Vec<_> = used.difference(&exported).collect();
        ensure!(missing.is_empty(), "{} has none of {missing:?}", library.display());
    }
    let header = fs::read_to_string(wheels.join("nvidia/cu13/include/cuda.h"))?;
    let replaced = replaced_names(&header);
    let is_outdated = |name: &&str| replaced.contains(name) && !OLD_ON_PURPOSE.contains(name);
    let outdated: Vec<_> = used.iter().map(String::as_str).filter(is_outdated).collect();
    ensure!(outdated.is_empty(), "cuda.h gives {outdated:?} a suffix such as _v2; use that name");
    Ok(Some(used.len()))
}

/// Adds the driver's names in the Rust files under `folder` to `names`.
fn gather_names(folder: &Path, names: &mut BTreeSet<String>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() && !path.ends_with("target") {
            gather_names(&path, names)?;
        } else if path.extension().is_some_and(|it| it == "rs") {
            names.extend(names_in(&fs::read_to_string(path)?).map(str::to_owned));
        }
    }
    Ok(())
}

/// The words of `code`, outside its comments, that are spelt like a function of the driver.
fn names_in(code: &str) -> impl Iterator<Item = &str> {
    let lines = code.lines().filter_map(|line| line.split("//").next());
    let words = lines.flat_map(|line| line.split(|it: char| !it.is_alphanumeric() && it != '_'));
    words.filter(|word| matches!(word.as_bytes(), [b'c', b'u', b'A'..=b'Z', b'a'..=b'z', ..]))
}

/// The symbols that the shared library at `path` defines.
fn exported_names(path: &Path) -> Result<BTreeSet<String>> {
    let bytes = fs::read(path)?;
    let file = ElfBytes::<LittleEndian>::minimal_parse(&bytes)?;
    let (symbols, strings) = file.dynamic_symbol_table()?.context("it exports nothing")?;
    let defined = symbols.iter().filter(|symbol| !symbol.is_undefined());
    defined.map(|symbol| Ok(strings.get(symbol.st_name as usize)?.to_owned())).collect()
}

/// The names that `header` redefines as a later version. The driver still exports each, but with
/// the parameters or the behaviour of an old release.
fn replaced_names(header: &str) -> BTreeSet<&str> {
    let definitions = header.lines().filter(|line| line.trim_start().starts_with("#define"));
    let replaced = definitions.filter_map(|line| {
        let mut names = names_in(line);
        let name = names.next()?;
        names.next()?.strip_prefix(name)?.starts_with("_v").then_some(name)
    });
    replaced.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_found_in_calls_and_strings_but_not_in_comments() {
        let code = "call!(cuInit(0)); find!(\"cuMemAlloc_v2\") // cuGone\ncurrent(\"cuBLAS\")";
        assert_eq!(names_in(code).collect::<Vec<_>>(), ["cuInit", "cuMemAlloc_v2"]);
    }

    #[test]
    fn a_name_is_replaced_only_by_a_later_version() {
        let header = "#define cuOld cuOld_v2\n #define cuWrapped WRAP(cuWrapped_v3)\n\
            #define cuSame WRAP(cuSame)\nint cuOther(cuOther_v2);";
        assert_eq!(replaced_names(header), BTreeSet::from(["cuOld", "cuWrapped"]));
    }
}
