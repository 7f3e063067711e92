//! One folder that checks and measures a GPU machine, which needs no toolchain and no network.

pub(crate) mod run;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::bench::peers;
use crate::python::Venv;
use crate::shell::{cargo, root, run, target};

const MAX_BYTES: u64 = 60 << 20;

const SCRIPT: &str = r#"#!/bin/sh
# Checks and measures Ebbtide on this machine's GPUs. Logs go to the folder "logs".
here=$(cd "$(dirname "$0")" && pwd)
tar -xzf "$here/bin.tar.gz" -C "$here" || exit
exec "$here/bin/xtask" run-bundle "$here" "$@"
"#;

/// Runs a cargo command that builds one program, and returns that.
fn built(mut command: Command) -> Result<PathBuf> {
    let output = command
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    let messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let programs =
        messages.filter_map(|message| Some(message.ok()?["executable"].as_str()?.into()));
    programs.last().with_context(|| format!("{command:?} built no program"))
}

fn size(path: &Path) -> Result<u64> {
    match path.is_dir() {
        true => fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum(),
        false => Ok(path.metadata()?.len()),
    }
}

pub(crate) fn make() -> Result<()> {
    let folder = target().join("bundle");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(folder.join("bin"))?;
    // The tests keep their debug assertions, which check the order of locks.
    let programs = [
        ("xtask", cargo("build --package ebbtide-xtask")),
        ("test-cuda", cargo("test --no-run --workspace --test cuda")),
        ("test-vulkan", cargo("test --no-run --workspace --test vulkan")),
        ("test-pjrt", cargo("test --no-run --workspace --test pjrt")),
        ("test-digits", cargo("test --no-run --workspace --example digits")),
        ("devices", cargo("build --workspace --example devices")),
        ("own-cuda", cargo("build --workspace --example own_stream")),
        ("own-vulkan", cargo("build --workspace --example own_vk_queue")),
        ("bench-cuda", cargo("bench --no-run --package ebbtide --bench cuda")),
        ("bench-vulkan", peers(cargo, "bench --no-run --bench vulkan")),
        ("bench-vulkan-graph", peers(cargo, "bench --no-run --bench vulkan_graph")),
    ];
    for (name, command) in programs {
        run(Command::new("strip")
            .arg(built(command)?)
            .arg("-o")
            .arg(folder.join("bin").join(name)))?;
    }
    // Each program has its own copy of the runtime, and uncompressed they would pass the bundle's
    // size limit.
    run(Command::new("tar").args(["-czf", "bin.tar.gz", "bin"]).current_dir(&folder))?;
    fs::remove_dir_all(folder.join("bin"))?;
    let venv = Venv::required()?;
    let package = folder.join("python");
    let wheel = venv.wheel(&target().join("wheels"))?;
    run(venv.python("-m zipfile --extract").args([&wheel, &package]))?;
    for part in ["tests", "benches"] {
        fs::create_dir(package.join(part))?;
        for entry in fs::read_dir(root().join("pybind").join(part))? {
            let path = entry?.path();
            if let Some(name) = path.file_name().filter(|_| path.is_file()) {
                fs::copy(&path, package.join(part).join(name))?;
            }
        }
    }
    let script = folder.join("run.sh");
    fs::write(&script, SCRIPT)?;
    run(Command::new("chmod").arg("+x").arg(&script))?;
    let bytes = size(&folder)?;
    ensure!(bytes < MAX_BYTES, "the bundle has {bytes} bytes; the limit is {MAX_BYTES}");
    println!(
        "{} has {} MiB; copy it to a GPU machine and start run.sh",
        folder.display(),
        bytes >> 20
    );
    Ok(())
}
