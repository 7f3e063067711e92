//! The proof that programs written for a release still work.
//!
//! `tests/released/` has two files for each release: a Rust program that uses all of its API, and the
//! listing of its Python API.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use super::{document, json_of};
use crate::mpi;
use crate::python::Venv;
use crate::shell::{LIBRARIES, cargo, export, root, run};

const PYTHON_SUFFIX: &str = ".python.txt";

fn folder() -> PathBuf {
    root().join("tests/released")
}

/// Fails if the code, or `xtask/api/python.txt`, has lost or changed anything that was released.
pub(super) fn check(venv: &Venv) -> Result<()> {
    run(&mut cargo(&format!("check --quiet {} --test released", mpi::workspace())))
        .context("a Rust program written for a release no longer compiles")?;
    for entry in fs::read_dir(folder())? {
        let listing = entry?.path();
        if listing.to_string_lossy().ends_with(PYTHON_SUFFIX) {
            let mut compare = venv.python("../xtask/src/api/compare_python.py");
            run(compare.arg(&listing).arg("../xtask/api/python.txt"))
                .context("a Python program written for a release would no longer work")?;
        }
    }
    Ok(())
}

/// Writes the files for the release at `commit`.
pub(crate) fn freeze(commit: &str) -> Result<()> {
    let tree = export(commit)?;
    let documented = tree.join("target");
    document(&tree, &documented)?;
    let files = LIBRARIES.map(|package| json_of(package, &documented));

    let mut generate = Venv::required()?.python("../xtask/src/api/downstream.py");
    // An older release has fewer crates.
    generate.args(files.iter().filter(|file| file.exists()));
    let program = generate.stderr(Stdio::inherit()).output()?;
    ensure!(program.status.success(), "writing the program ended with {}", program.status);
    fs::write(folder().join(format!("{commit}.rs")), program.stdout)?;

    let listings = ["xtask/api/python.txt", "api/python.txt"].map(|path| tree.join(path));
    let listing = listings.iter().find(|path| path.exists()).context("no Python listing")?;
    fs::copy(listing, folder().join(format!("{commit}{PYTHON_SUFFIX}")))?;
    println!("Add {commit}.rs as a module to tests/released/main.rs.");
    Ok(())
}
