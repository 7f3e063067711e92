//! The guards of the public API.
//!
//! The listings in `xtask/api/` show today's API, so that a change's diff shows what it adds. They
//! cannot tell whether a released item has only moved or is gone; [`released`] proves that.

pub(crate) mod released;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::mpi;
use crate::python::Venv;
use crate::shell::{LIBRARIES, cargo, root, run, target};

/// Has rustdoc describe the workspace at `tree` in JSON, with `built` as the target folder.
fn document(tree: &Path, built: &Path) -> Result<()> {
    ensure!(mpi::is_present(), "this needs MPI: {}", mpi::REMEDY);
    // Rustdoc's JSON is unstable, and `public-api` reads that of the workspace's `rust-version`.
    run(cargo(&format!("doc --quiet {} --no-deps", mpi::workspace()))
        .current_dir(tree)
        .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_TARGET_DIR", built))
}

fn json_of(package: &str, built: &Path) -> PathBuf {
    built.join(format!("doc/{}.json", package.replace('-', "_")))
}

fn rust_listing(json: PathBuf) -> Result<String> {
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    // These two traits follow from private fields, and no stable program can name them.
    let is_incidental =
        |line: &String| ["::Freeze for", "::UnsafeUnpin for"].iter().any(|it| line.contains(it));
    let lines = api.items().map(|item| format!("{item}\n"));
    Ok(lines.filter(|line| !is_incidental(line)).collect())
}

/// Fails where a listing differs from the code, or with `update` rewrites it. Either way it then
/// fails if anything that was released is broken.
pub(crate) fn compare(update: bool) -> Result<()> {
    // Build scripts watch `RUSTC_BOOTSTRAP`, so in the tests' target folder all would be built again.
    let built = target().join("api");
    document(&root(), &built)?;
    let venv = Venv::required()?;
    let mut listings = vec![("python", venv.api()?)];
    for package in LIBRARIES {
        listings.push((package, rust_listing(json_of(package, &built))?));
    }
    let mut differing = Vec::new();
    for (name, listing) in listings {
        let path = root().join(format!("xtask/api/{name}.txt"));
        let recorded = fs::read_to_string(&path).unwrap_or_default();
        if update {
            fs::write(path, listing)?;
        } else if recorded != listing {
            let old: BTreeSet<_> = recorded.lines().collect();
            let new: BTreeSet<_> = listing.lines().collect();
            old.difference(&new).for_each(|line| println!("{name}: - {line}"));
            new.difference(&old).for_each(|line| println!("{name}: + {line}"));
            differing.push(name);
        }
    }
    ensure!(
        differing.is_empty(),
        "the API of {} has changed. If that is meant, run `cargo xtask api --update`",
        differing.join(" and ")
    );
    released::check(&venv)
}
