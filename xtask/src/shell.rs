//! Running commands in the workspace.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// The packages that users depend on.
pub(crate) const LIBRARIES: [&str; 17] = [
    "ebbtide",
    "ebbtide-refmgr",
    "ebbtide-runtime-core",
    "ebbtide-gc",
    "ebbtide-program",
    "ebbtide-profile",
    "ebbtide-kernel",
    "ebbtide-lower",
    "ebbtide-engine",
    "ebbtide-pjrt-sys",
    "ebbtide-pjrt-plugin",
    "ebbtide-stablehlo",
    "ebbtide-backend-cpu",
    "ebbtide-backend-cuda",
    "ebbtide-backend-pjrt",
    "ebbtide-backend-vulkan",
    "ebbtide-testkit",
];

pub(crate) fn root() -> PathBuf {
    // The variable is read at run time too, since a checkout may be moved together with its built
    // files.
    let here = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&here).parent().expect("xtask is in the workspace").to_owned()
}

pub(crate) fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// A command for `program` that gets none of the user's settings for Ebbtide, and leaves the user's
/// compile cache alone.
pub(crate) fn scrubbed(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if ["EBBTIDE_", "FLAGS_", "LOOM_"].iter().any(|it| name.to_string_lossy().starts_with(it)) {
            command.env_remove(name);
        }
    }
    command.env("EBBTIDE_CACHE_DIR", target().join("compile-cache"));
    command
}

/// A cargo command in the workspace's root, with `words` split at spaces as its arguments.
pub(crate) fn cargo(words: &str) -> Command {
    let mut command = scrubbed(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root()).args(words.split_whitespace());
    command
}

/// Puts `folder` first on the search path in the variable `name`, for `command`.
pub(crate) fn prepend<'a>(command: &'a mut Command, name: &str, folder: &Path) -> &'a mut Command {
    let set =
        command.get_envs().find(|(it, _)| *it == name).map(|(_, it)| it.map(ToOwned::to_owned));
    let mut path = folder.as_os_str().to_owned();
    if let Some(rest) = set.unwrap_or_else(|| env::var_os(name)).filter(|it| !it.is_empty()) {
        path.extend([OsStr::new(if cfg!(windows) { ";" } else { ":" }), &rest]);
    }
    command.env(name, path)
}

/// Cargo with these words, for the workspace at `tree`, with the `sync` shims switched to loom.
pub(crate) fn loom(words: &str, tree: &Path) -> Command {
    let built = if tree == root() { target().join("loom") } else { tree.with_extension("built") };
    let mut command = cargo(words);
    command.current_dir(tree).args(["--profile", "loom", "--target-dir"]).arg(built);
    command.env("RUSTFLAGS", "--cfg ebbtide_loom");
    // Every schedule builds and drops the same objects, so glibc does well to keep their memory.
    let limits = ["trim_threshold=1073741824", "mmap_threshold=33554432", "tcache_count=4096"];
    command.env("GLIBC_TUNABLES", limits.map(|it| format!("glibc.malloc.{it}")).join(":"));
    command
}

pub(crate) fn run(command: &mut Command) -> Result<()> {
    if HELD_BACK.with_borrow(Option::is_some) {
        return capture(command).map(drop);
    }
    let status = command.status().with_context(|| format!("could not start {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

pub(crate) fn python() -> Command {
    Command::new(env::var_os("PYTHON").unwrap_or("python3".into()))
}

/// Whether `program` can be started.
pub(crate) fn has(program: impl AsRef<OsStr>) -> bool {
    Command::new(program).arg("--version").output().is_ok()
}

pub(crate) fn has_c_compiler() -> bool {
    let compiler = env::var("CC").unwrap_or_default();
    has(compiler.split_whitespace().next().unwrap_or("cc"))
}

/// Whether `folder` holds what [`install_once`] put there for `what`.
pub(crate) fn is_installed(folder: &Path, what: &str) -> bool {
    fs::read_to_string(folder.join("installed"))
        .is_ok_and(|it| it == format!("{what} in {folder:?}"))
}

/// Has `install` make `folder` afresh, unless it already holds `what`.
pub(crate) fn install_once(
    folder: &Path,
    what: &str,
    install: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // Suites run side by side and several need the same things, so a file lock makes them take
    // turns.
    fs::create_dir_all(folder.with_file_name(""))?;
    let lock = fs::File::create(folder.with_added_extension("lock"))?;
    lock.lock()?;
    if !is_installed(folder, what) {
        if folder.exists() {
            fs::remove_dir_all(folder)?;
        }
        install()?;
        fs::write(folder.join("installed"), format!("{what} in {folder:?}"))?;
    }
    Ok(())
}

/// Unpacks the files of `commit` under the target folder, and returns where.
pub(crate) fn export(commit: &str) -> Result<PathBuf> {
    let git = || {
        let mut git = Command::new("git");
        git.current_dir(root());
        git
    };
    let name = format!("{commit}^{{commit}}");
    let found = git().args(["rev-parse", "--verify", "--end-of-options", &name]).output()?;
    ensure!(found.status.success(), "this checkout has no commit {commit:?}");
    let hash = str::from_utf8(&found.stdout)?.trim();
    let tree = target().join("commits").join(hash);
    install_once(&tree, hash, || {
        let archive = tree.with_added_extension("tar");
        run(git().args(["archive", hash, "--output"]).arg(&archive))?;
        fs::create_dir(&tree)?;
        run(Command::new("tar").arg("-xf").arg(&archive).current_dir(&tree))?;
        Ok(fs::remove_file(archive)?)
    })?;
    Ok(tree)
}

pub(crate) fn has_micromamba() -> bool {
    cfg!(target_os = "linux") && has("micromamba")
}

/// Installs packages of conda-forge in `prefix`, unless they are there.
pub(crate) fn micromamba(prefix: &Path, packages: &[&str]) -> Result<()> {
    install_once(prefix, &packages.join(" "), || {
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]);
        run(create.arg(prefix).args(packages))
    })
}

/// Installs the sources of Rust's standard library, for `-Zbuild-std`, and returns their folder.
pub(crate) fn rust_sources() -> Result<PathBuf> {
    ensure!(has_micromamba(), "this needs Rust's sources: {}", crate::vulkan::REMEDY);
    let prefix = target().join("rust-src");
    micromamba(&prefix, &[concat!("rust-src=", env!("CARGO_PKG_RUST_VERSION"))])?;
    Ok(prefix.join("lib/rustlib/src/rust/library"))
}

/// Reads from a test harness's output how many tests passed. It fails if none did, or if any was
/// ignored, because a suite that cannot run has to say so in the table.
pub(crate) fn count_tests(log: &str) -> Result<usize> {
    let count = |word| -> usize {
        let results = log.lines().filter(|line| line.starts_with("test result: "));
        results
            .filter_map(|line| line.split_once(word)?.0.rsplit(' ').next()?.parse::<usize>().ok())
            .sum()
    };
    let passed = count(" passed");
    let ignored = count(" ignored");
    ensure!(passed > 0 && ignored == 0, "{passed} tests ran and {ignored} were ignored");
    Ok(passed)
}

/// Runs tests, and returns how many passed.
pub(crate) fn run_tests(command: &mut Command) -> Result<usize> {
    count_tests(&capture(command)?)
}

thread_local! {
    /// What this thread's commands have printed, if that is being held back.
    static HELD_BACK: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Runs `body`, and returns what its commands print instead of showing that.
pub(crate) fn holding_back<R>(body: impl FnOnce() -> R) -> (R, String) {
    HELD_BACK.set(Some(String::new()));
    (body(), HELD_BACK.take().unwrap_or_default())
}

/// Runs a command, and returns what it prints as well as showing it.
pub(crate) fn capture(command: &mut Command) -> Result<String> {
    let (output, writer) = io::pipe()?;
    let started = command.stdout(writer.try_clone()?).stderr(writer).spawn();
    // `command` keeps its own copies of the pipe's writing end, and reading ends only once those
    // are closed too.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = started.with_context(|| format!("could not start {command:?}"))?;
    let mut log = String::new();
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned() + "\n";
        HELD_BACK.with_borrow_mut(|held| match held {
            Some(held) => *held += &line,
            None => print!("{line}"),
        });
        log += &line;
    }
    let status = child.wait()?;
    ensure!(status.success(), "{:?} ended with {status}", command.get_program());
    Ok(log)
}
