//! Virtual environments under `target/`, and the Python package's tests and lints in them.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use crate::cuda::StandIn;
use crate::mpi::workspace;
use crate::shell::{
    capture, cargo, has_micromamba, install_once, is_installed, micromamba, prepend, python, root,
    run, scrubbed, target,
};
use crate::vulkan::Lavapipe;

const BASICS: &str = "maturin==1.16.0 numpy==2.4.6 pytest==9.2.0";
/// The linters, and the libraries that tests and benchmarks set beside ours.
const EXTRAS: &str = "mypy==2.5.0 ruff==0.17.8 jax==0.10.2 ml_dtypes==0.7.0 numba==0.68.1 wgpu==0.33.0 \
     xla-cpu-pjrt==0.0.1 mpi4py==4.1.2 absl-py==2.5.1";
const IREE: &str = "jax==0.10.2 iree-base-compiler==3.14.0 iree-base-runtime==3.14.0";
const MODELS: &str = "jax==0.10.2 flax==0.12.8 optax==0.2.9 keras==3.15.1 tokenizers==0.22.2 \
     huggingface_hub==1.33.0 safetensors==0.8.0 kagglehub==1.0.3 sentencepiece==0.2.3 regex psutil";
/// It would bring TensorFlow with it, which its models do not need under JAX.
const KERAS_HUB: &str = "keras-hub==0.32.0";
/// The newest JAX needs a newer Python than the package does.
const NEWEST_JAX: &str = "jax==0.12.2 absl-py==2.5.1 pytest==9.2.0";
const FOR_NEWEST_JAX: &str = "python=3.12";
const FREE_THREADED: &str = "python-freethreading=3.14";

const REMOVE_PACKAGE: &str = "
import pathlib, shutil, sys, sysconfig
home = pathlib.Path(sysconfig.get_path('platlib'), 'ebbtide')
shutil.rmtree(home, ignore_errors=True)
home.with_name('jax_plugins').joinpath('ebbtide_plugin.py').unlink(missing_ok=True)
";
const PLACE_PACKAGE: &str = "
shutil.copytree('python/ebbtide', home)
shutil.copytree('python/jax_plugins', home.with_name('jax_plugins'), dirs_exist_ok=True)
shutil.copy(sys.argv[1], home / ('_native' + sysconfig.get_config_var('EXT_SUFFIX')))
";

pub(crate) const REMEDY: &str = "apt-get install gcc python3-venv, for Python 3.11 or later";

/// A virtual environment.
pub(crate) struct Venv(PathBuf);

impl Venv {
    pub(crate) fn create(folder: PathBuf, mut base: Command, packages: &str) -> Result<Self> {
        let venv = Self(folder);
        install_once(&venv.0, packages, || {
            run(base.args(["-m", "venv"]).arg(&venv.0))?;
            run(venv.pip_install().args(packages.split(' ')))
        })?;
        Ok(venv)
    }

    /// The environment with every package, on the machine's Python. Returns `None` if that Python
    /// is too old or has no `venv`.
    pub(crate) fn main() -> Result<Option<Self>> {
        let check = "import ensurepip, sys; sys.exit(sys.version_info < (3, 11))";
        if !python().args(["-c", check]).output().is_ok_and(|it| it.status.success()) {
            return Ok(None);
        }
        Self::create(target().join("python/main"), python(), &format!("{BASICS} {EXTRAS}"))
            .map(Some)
    }

    pub(crate) fn required() -> Result<Self> {
        Self::main()?.with_context(|| format!("this needs Python: {REMEDY}"))
    }

    pub(crate) fn with_iree() -> Result<Self> {
        Self::create(target().join("python/iree"), python(), &format!("{BASICS} {IREE}"))
    }

    pub(crate) fn for_models() -> Result<Self> {
        let packages = format!("{BASICS} {MODELS}");
        let venv = Self::create(target().join("python/models"), python(), &packages)?;
        run(venv.pip_install().args(["--no-deps", KERAS_HUB]))?;
        Ok(venv)
    }

    /// An environment on a Python from conda-forge, or `None` if there is no way to install that.
    fn on_own_python(name: &str, python: &str, packages: &str) -> Result<Option<Self>> {
        let prefix = target().join(format!("python/{name}-base"));
        if !is_installed(&prefix, python) && !has_micromamba() {
            return Ok(None);
        }
        micromamba(&prefix, &[python])?;
        let base = Command::new(prefix.join("bin/python"));
        Self::create(target().join("python").join(name), base, packages).map(Some)
    }

    pub(crate) fn free_threaded() -> Result<Option<Self>> {
        Self::on_own_python("free-threaded", FREE_THREADED, BASICS)
    }

    pub(crate) fn newest_jax() -> Result<Option<Self>> {
        Self::on_own_python("newest-jax", FOR_NEWEST_JAX, NEWEST_JAX)
    }

    fn programs(&self) -> PathBuf {
        self.0.join(if cfg!(windows) { "Scripts" } else { "bin" })
    }

    /// A command for the environment's Python, in the folder `pybind`, with `words` as its
    /// arguments.
    pub(crate) fn python(&self, words: &str) -> Command {
        let mut command = scrubbed(self.programs().join("python"));
        prepend(&mut command, "PATH", &self.programs());
        command
            .args(words.split_whitespace())
            .current_dir(root().join("pybind"))
            .env_remove("PYTHONPATH");
        // The tests start hundreds of processes, which would each compile NumPy or JAX again if
        // the user has switched Python's cache off. This cache also keeps the checkout clean.
        command.env_remove("PYTHONDONTWRITEBYTECODE");
        command.env("PYTHONPYCACHEPREFIX", target().join("python/bytecode"));
        command
    }

    /// Names the folder of jaxlib's headers to `command`. The PJRT tests compare our declarations of
    /// XLA's FFI with them.
    pub(crate) fn provide_ffi_headers(&self, command: &mut Command) -> Result<()> {
        let find = "import sysconfig; print(sysconfig.get_path('platlib'), end='')";
        let packages = String::from_utf8(self.python("-c").arg(find).output()?.stdout)?;
        command.env("XLA_FFI_INCLUDE", Path::new(&packages).join("jaxlib/include"));
        Ok(())
    }

    pub(crate) fn pip_install(&self) -> Command {
        self.python("-m pip install --quiet --no-compile --disable-pip-version-check")
    }

    /// Runs maturin, and returns the one file that it made in `folder`.
    pub(crate) fn maturin(&self, words: &str, folder: &Path) -> Result<PathBuf> {
        let staging = folder.join("new");
        if staging.exists() {
            std::fs::remove_dir_all(&staging)?;
        }
        run(self.python(&format!("-m maturin {words} --out")).arg(&staging))?;
        let made = std::fs::read_dir(&staging)?.next().context("maturin made nothing")??;
        std::fs::rename(made.path(), folder.join(made.file_name()))?;
        std::fs::remove_dir(staging)?;
        Ok(folder.join(made.file_name()))
    }

    pub(crate) fn wheel(&self, folder: &Path) -> Result<PathBuf> {
        self.maturin("build --quiet --locked --release --interpreter python", folder)
    }

    /// Builds the package's optimised wheel, and installs that.
    pub(crate) fn install_wheel(&self) -> Result<()> {
        let wheel = self.wheel(&self.0.join("wheels"))?;
        // What `install_for_tests` has left would come before the wheel's module.
        run(self.python("-c").arg(REMOVE_PACKAGE))?;
        run(self.pip_install().args(["--force-reinstall", "--no-deps"]).arg(wheel))
    }

    /// Puts the package in place with no wheel. Maturin would build every crate again, with other
    /// features than the workspace's tests have.
    pub(crate) fn install_for_tests(&self) -> Result<()> {
        self.install_build_for(self)
    }

    /// Like [`install_for_tests`](Self::install_for_tests), with the module that is built for
    /// `other`. One that was built for a Python with a GIL serves all such Pythons.
    ///
    /// It does so only once in a run, since another suite may be using the environment.
    pub(crate) fn install_build_for(&self, other: &Self) -> Result<()> {
        // All the builds write one file, so they take turns under this lock too.
        static INSTALLED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
        let mut installed = INSTALLED.lock().expect("no suite panics");
        if installed.contains(&self.0) {
            return Ok(());
        }
        let words = format!("build --quiet {} --exclude ebbtide-testkit-cuda", workspace());
        // With an example, the crates get the features that they have in tests.
        let mut build = cargo(&format!("{words} --lib --example devices"));
        build.env("PYO3_PYTHON", other.programs().join("python"));
        run(build.env("PYO3_BUILD_EXTENSION_MODULE", "1"))?;
        let library = target().join(format!("debug/{DLL_PREFIX}_native{DLL_SUFFIX}"));
        run(self.python("-c").arg([REMOVE_PACKAGE, PLACE_PACKAGE].concat()).arg(library))?;
        installed.push(self.0.clone());
        Ok(())
    }

    /// The listing of the package's public API.
    pub(crate) fn api(&self) -> Result<String> {
        self.install_for_tests()?;
        let mut list = self.python("../xtask/src/api/list_python.py");
        let listed = list.stderr(Stdio::inherit()).output()?;
        ensure!(listed.status.success(), "listing the API ended with {}", listed.status);
        Ok(String::from_utf8(listed.stdout)?)
    }

    /// Runs pytest, and returns how many tests passed. The GPU backends are included where their
    /// own suites can run.
    pub(crate) fn test(&self, args: &[&str]) -> Result<usize> {
        self.install_for_tests()?;
        let mut pytest = self.python("-m pytest --quiet");
        let mut platforms = "cpu".to_owned();
        if let Some(lavapipe) = Lavapipe::install()? {
            lavapipe.provide(&mut pytest);
            platforms += ",vulkan";
        }
        if let Some(stand_in) = StandIn::install()? {
            stand_in.provide(&mut pytest);
            platforms += ",cuda";
        }
        // NumPy's idle threads spin, in each of hundreds of processes.
        pytest.env("OPENBLAS_NUM_THREADS", "1");
        count_passes(&capture(pytest.args(["--platforms", &platforms]).args(args))?)
    }

    pub(crate) fn lint(&self) -> Result<()> {
        run(&mut self.python("-m ruff check .."))?;
        run(&mut self.python("-m ruff format --check .."))?;
        run(&mut self.python("-m mypy"))?;
        self.install_for_tests()?;
        run(&mut self.python("-m mypy.stubtest ebbtide --mypy-config-file pyproject.toml"))
    }
}

/// Reads pytest's last line. A skip is a failure.
pub(crate) fn count_passes(log: &str) -> Result<usize> {
    let summary = log.lines().rfind(|line| line.contains(" passed")).context("no test passed")?;
    ensure!(!summary.contains("skipped") && !summary.contains("xfail"), "{summary}");
    summary.split(' ').next().and_then(|count| count.parse().ok()).context(summary.to_owned())
}
