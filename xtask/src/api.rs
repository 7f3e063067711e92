//! The listings of the public API in `xtask/api/`, which every release has to keep.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};

use crate::mpi;
use crate::python::Venv;
use crate::shell::{LIBRARIES, cargo, root, run, target};

fn rust(package: &str) -> Result<String> {
    let json = target().join(format!("api/doc/{}.json", package.replace('-', "_")));
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    // These follow from what is private, and nobody builds on them.
    let is_incidental =
        |line: &String| ["::Freeze for", "::UnsafeUnpin for"].iter().any(|it| line.contains(it));
    let lines = api.items().map(|item| format!("{item}\n"));
    Ok(lines.filter(|line| !is_incidental(line)).collect())
}

/// Fails where a listing differs from the code, or with `update` rewrites it.
pub(crate) fn compare(update: bool) -> Result<()> {
    ensure!(mpi::is_present(), "this needs MPI: {}", mpi::REMEDY);
    // Rustdoc's JSON is unstable, and `public-api` reads that of the workspace's `rust-version`.
    run(cargo(&format!("doc --quiet {} --no-deps", mpi::workspace()))
        .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json")
        .env("RUSTC_BOOTSTRAP", "1")
        // Build scripts watch that variable, so beside the tests it would have them all built again.
        .env("CARGO_TARGET_DIR", target().join("api")))?;
    let mut listings = vec![("python", Venv::required()?.api()?)];
    for package in LIBRARIES {
        listings.push((package, rust(package)?));
    }
    let mut differing = Vec::new();
    for (name, listing) in listings {
        let path = root().join(format!("xtask/api/{name}.txt"));
        let recorded = fs::read_to_string(&path).unwrap_or_default();
        if update {
            fs::create_dir_all(root().join("xtask/api"))?;
            fs::write(path, listing)?;
        } else if recorded != listing {
            let [old, new] = [&recorded, &listing].map(|it| it.lines().collect::<BTreeSet<_>>());
            old.difference(&new).for_each(|line| println!("{name}: - {line}"));
            new.difference(&old).for_each(|line| println!("{name}: + {line}"));
            differing.push(name);
        }
    }
    ensure!(
        differing.is_empty(),
        "the API of {} has changed. If no program can break, run `cargo xtask api --update`",
        differing.join(" and ")
    );
    Ok(())
}
