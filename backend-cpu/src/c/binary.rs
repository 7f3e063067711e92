//! The stored form of a library of C kernels, and the loading of one.
//!
//! A binary consists of a magic string, the format's version, the system and the target that it was
//! compiled for, the signatures, and a shared library. Version 1 has one signature, and version 2
//! has a list with one for each entry. The compile cache and serialized executables hold these, so
//! later releases have to go on reading them.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use ebbtide_runtime_core::kernel::{MAX_PARAMS, Param, Signature};
use ebbtide_runtime_core::process::keeping_float_mode;
use ebbtide_runtime_core::wire::{Reader, Writer, malformed};
use ebbtide_runtime_core::{Error, Result, ensure, error};
use libloading::Library;
use tempfile::TempDir;

use super::compilation::temporary_folder;
use super::{glue, multiply, target};
use crate::kernel::{CFunction, HostKernel, OpaqueArrays};

const MAGIC: &[u8] = b"ebbtide cpu kernel";
/// The version of a binary with one entry, which every release reads.
const SINGLE: u64 = 1;
/// The version of a binary with several entries.
const VERSION: u64 = 2;

fn system() -> String {
    format!("{ARCH}-{OS}")
}

pub(super) fn write(target: &str, signatures: &[Signature], library: &[u8]) -> Result<Vec<u8>> {
    let mut out = Writer::default();
    let version = if signatures.len() == 1 { SINGLE } else { VERSION };
    out.bytes(MAGIC).tag(version).put(&system()).bytes(target.as_bytes());
    match signatures {
        [only] => out.put(only),
        all => out.list(all),
    };
    out.bytes(library).finish()
}

/// Returns the signatures and the library of a binary, or refuses it if this machine cannot run it.
fn read(binary: &[u8]) -> Result<(Vec<Signature>, &[u8])> {
    let mut input = Reader(binary);
    let is_ours = input.bytes().is_ok_and(|magic| magic == MAGIC);
    ensure!(is_ours, InvalidArgument, "this is not a kernel that the cpu backend compiled");
    let version: u64 = input.get()?;
    ensure!(
        (SINGLE..=VERSION).contains(&version),
        Unsupported,
        "the kernel has format {version}, and this release reads up to {VERSION}; compile it again"
    );
    let (made_for, target): (String, String) = input.get()?;
    let signatures: Vec<Signature> =
        if version == SINGLE { vec![input.get()?] } else { input.get()? };
    let library = input.bytes()?;
    input.finish()?;
    let is_c = |it: &Param| {
        matches!(it, Param::Scalar(_) | Param::Opaque(1..) | Param::Array { split: false, .. })
    };
    let is_valid = |it: &Signature| it.params.len() <= MAX_PARAMS && it.params.iter().all(is_c);
    if !signatures.iter().all(is_valid) {
        return Err(malformed("no C kernel has such parameters"));
    }
    let here = system();
    ensure!(
        made_for == here,
        Unsupported,
        "the kernel was compiled for {made_for:?}, and this is {here}; compile it again"
    );
    target::check(&target)?;
    Ok((signatures, library))
}

/// Returns the error for a library in `folder` that the system refused to load. Where the `cause`
/// suggests that programs may not run from that folder, the error says what to do.
fn explain(cause: &str, folder: &Path) -> Error {
    if !cause.contains("failed to map segment") {
        return error!(Compile, "the kernel could not be loaded: {cause}");
    }
    error!(
        Unavailable,
        "the kernel could not be loaded: {cause}. Probably {} is mounted noexec; \
         set TMPDIR to a folder where programs may run",
        folder.parent().unwrap_or(folder).display()
    )
}

/// A library that stays loaded until this is dropped.
struct Loaded {
    _library: Library,
    /// Windows cannot remove the file of a loaded library. So there the folder is kept, and is
    /// dropped after the field above.
    _folder: Option<TempDir>,
}

/// Loads the first entry of a binary.
///
/// # Safety
/// As for [`load_entries`].
pub(crate) unsafe fn load(binary: &[u8]) -> Result<HostKernel> {
    // SAFETY: the caller vouches for the binary's code.
    Ok(unsafe { load_entries(binary, &[0]) }?.remove(0))
}

/// Loads a binary once, and returns a kernel for each of the indices in `entries`. The system loads
/// libraries only from files, so this writes a temporary one.
///
/// # Safety
/// Loading the library runs its constructors, so the caller must vouch for the binary's code.
pub(super) unsafe fn load_entries(binary: &[u8], entries: &[usize]) -> Result<Vec<HostKernel>> {
    let (signatures, library) = read(binary)?;
    let count = signatures.len();
    if let Some(entry) = entries.iter().find(|&&entry| entry >= count) {
        return Err(malformed(format_args!("a library of {count} kernels has no entry {entry}")));
    }
    let folder = temporary_folder()?;
    let path = folder.path().join("kernel.so");
    fs::write(&path, library)
        .map_err(|cause| error!(Unavailable, "could not write the kernel to load it: {cause}"))?;
    let unloadable = |cause: libloading::Error| {
        let detail = std::error::Error::source(&cause).map(|it| format!(": {it}"));
        explain(&format!("{cause}{}", detail.unwrap_or_default()), folder.path())
    };
    // SAFETY: the caller vouches for the library's code, which includes its constructors.
    let library = keeping_float_mode(|| unsafe { Library::new(&path) }).map_err(unloadable)?;
    // SAFETY: the library was built with `prelude.h`, and none of its kernels has been called.
    unsafe { multiply::provide(&library) }?;
    let function = |&entry: &usize| {
        let symbol = glue::symbol(entry);
        // SAFETY: `entry.h` defines this symbol with the type `CFunction`. The kernel keeps the
        // library loaded for as long as it can call the function.
        unsafe { library.get::<CFunction>(symbol.as_str()) }.map(|it| *it).map_err(unloadable)
    };
    let functions = entries.iter().map(function).collect::<Result<Vec<_>>>()?;
    let loaded = Arc::new(Loaded { _library: library, _folder: cfg!(windows).then_some(folder) });
    let kernel = |(&entry, function): (&usize, _)| {
        let signature = signatures[entry].clone();
        HostKernel::c_function_in(loaded.clone(), signature, function, OpaqueArrays::AddressByValue)
    };
    Ok(entries.iter().zip(functions).map(kernel).collect())
}

#[cfg(test)]
mod tests {
    use ebbtide_runtime_core::DType;

    use super::target::Target;
    use super::*;

    #[test]
    fn a_folder_where_nothing_may_run_is_named() {
        let cause = "kernel.so: failed to map segment from shared object";
        let error = explain(cause, Path::new("/scratch/ebbtide-1")).to_string();
        assert!(error.contains("/scratch is mounted noexec; set TMPDIR"), "{error}");
    }

    #[test]
    fn a_cut_longer_newer_or_foreign_binary_is_refused() {
        let signature = |param| vec![Signature::new("f", vec![param])];
        let here = Target::native().name;
        let good = signature(Param::Scalar(DType::F32));
        let binary = write(&here, &good, b"not a library").unwrap();
        assert_eq!(read(&binary).unwrap(), (good.clone(), &b"not a library"[..]));
        assert!((0..binary.len()).all(|len| read(&binary[..len]).is_err()));
        let altered = |at: usize| {
            let mut binary = binary.clone();
            binary[at] += 2;
            binary
        };
        let cases = [
            ([&binary[..], &[0]].concat(), "follow its end"),
            (altered(8), "not a kernel"),
            (altered(8 + MAGIC.len()), "format 3"),
            (altered(24 + MAGIC.len()), "was compiled for"),
            (write(&format!("{here}0"), &good, b"").unwrap(), "has no target"),
            (write(&here, &signature(Param::Opaque(0)), b"").unwrap(), "such parameters"),
            (write(&here, &[], b"").unwrap(), "has no entry 0"),
            (binary.clone(), "could not be loaded"),
        ];
        for (binary, text) in cases {
            // SAFETY: none of these binaries holds a real library, so no code is run.
            let error = unsafe { load(&binary) }.unwrap_err().to_string();
            assert!(error.contains(text), "{error}");
        }
    }
}
