//! The Python package's wheel and sdist, and a check of each way to install it.

use std::ffi::OsString;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::python::Venv;
use crate::shell::{capture, python, root, run, target};

const MAX_INSTALLED: u64 = 20 << 20;

/// Uses the package, and prints the bytes that it takes.
const TRIAL: &str = r#"
import ebbtide, importlib.metadata, numpy, pathlib
folder = pathlib.Path(ebbtide.__file__).parent
assert (folder / "py.typed").exists() and (folder / "_native.pyi").exists()
assert [it for it in importlib.metadata.requires("ebbtide") if "extra" not in it] == ["numpy>=1.26"]
assert any(it.startswith("xla-cpu-pjrt") for it in importlib.metadata.requires("ebbtide"))
assert (folder.parent / "jax_plugins/ebbtide_plugin.py").exists()
assert numpy.asarray(ebbtide.Client("cpu").put([1, 2]).copy()).tolist() == [1, 2]
print(sum(it.locate().stat().st_size for it in importlib.metadata.files("ebbtide")))
"#;

pub(crate) fn build(check: bool) -> Result<()> {
    let venv = Venv::required()?;
    let folder = target().join("wheels");
    let wheel = venv.wheel(&folder)?;
    let sdist = venv.maturin("sdist", &folder)?;
    println!("{}\n{}", wheel.display(), sdist.display());
    let ways: [OsString; 4] = [
        wheel.into(),
        sdist.into(),
        root().join("pybind").into(),
        format!("git+file://{}#subdirectory=pybind", root().display()).into(),
    ];
    for way in ways.iter().filter(|_| check) {
        let outside = env::temp_dir().join(format!("ebbtide-trial-{}", std::process::id()));
        let trial = Venv::create(outside.clone(), python(), "numpy")?;
        // With our target folder, the package's dependencies are not built again for each way.
        run(trial
            .pip_install()
            .arg("--no-cache-dir")
            .arg(way)
            .current_dir(&outside)
            .env("CARGO_TARGET_DIR", target()))?;
        let bytes: u64 = capture(trial.python("-c").arg(TRIAL).current_dir(&outside))?
            .lines()
            .last()
            .unwrap_or_default()
            .parse()?;
        fs::remove_dir_all(&outside)?;
        println!(
            "{}: it works, and takes {:.1} MiB",
            way.display(),
            bytes as f64 / f64::from(1 << 20)
        );
        ensure!(bytes < MAX_INSTALLED, "it takes {bytes} bytes; the limit is {MAX_INSTALLED}");
    }
    Ok(())
}
