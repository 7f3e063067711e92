//! Runs the system's C compiler on one source, to preprocess it or to build a library from it.
//!
//! The compiler is started directly, with no shell, and its input and output are files in a
//! temporary folder.

use std::env;
use std::fs::{self, File};
use std::io::{self, Read as _};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use ebbtide_runtime_core::{Error, Result, check_interrupt, error, sync};
use tempfile::TempDir;

use super::program;
use super::target::Target;

/// The most bytes of the compiler's messages that an error quotes.
const MAX_LOG: usize = 16 << 10;

/// The most bytes of the preprocessor's output that are read.
pub(super) const MAX_TEXT: u64 = 64 << 20;

/// The options that every kernel is compiled with. The user's flags come later, and so override
/// them. On Windows all code can be moved and no symbol is exported unless it asks, and Clang there
/// refuses `-fPIC`.
pub(super) const OPTIONS: &[&str] =
    if cfg!(windows) { &["-O3"] } else { &["-O3", "-fPIC", "-fvisibility=hidden"] };

/// The result of [`Compilation::preprocess`].
pub(super) struct Preprocessed {
    /// The source with its headers and the definitions of all macros, cut off at [`MAX_TEXT`]
    /// bytes.
    pub(super) text: Vec<u8>,
    /// What the compiler said of its version.
    pub(super) version: String,
}

/// One source, in a temporary folder of its own, and the settings to compile it with.
pub(super) struct Compilation<'a> {
    /// The compiler's program and its first arguments.
    compiler: Vec<String>,
    target: &'a Target,
    flags: &'a [String],
    folder: TempDir,
}

/// Makes a folder that is removed when the result is dropped.
pub(super) fn temporary_folder() -> Result<TempDir> {
    let folder = tempfile::Builder::new().prefix("ebbtide-").tempdir();
    folder.map_err(|cause| error!(Unavailable, "no temporary folder for a C kernel: {cause}"))
}

fn no_files(cause: io::Error) -> Error {
    error!(Unavailable, "could not use the temporary folder to compile in: {cause}")
}

impl<'a> Compilation<'a> {
    /// Writes `code` to the file `kernel.c` in a new folder.
    pub(super) fn new(code: &str, target: &'a Target, flags: &'a [String]) -> Result<Self> {
        let compiler = program::command_line();
        let compilation = Self { compiler, target, flags, folder: temporary_folder()? };
        let text = format!("#line 1 \"kernel.c\"\n{code}\n");
        fs::write(compilation.path("kernel.c"), text).map_err(no_files).map(|()| compilation)
    }

    /// Runs the preprocessor on the source.
    pub(super) fn preprocess(&self) -> Result<Preprocessed> {
        // `-dD` keeps the macros, and `-v` saves a run of the compiler to ask for its version.
        self.run("stdout", |command| {
            command.args(OPTIONS).args(self.target.flag).args(["-E", "-dD", "-v"]);
            command.arg(self.path("kernel.c")).args(self.flags)
        })?;
        let mut text = Vec::new();
        File::open(self.path("stdout"))
            .and_then(|file| file.take(MAX_TEXT).read_to_end(&mut text))
            .map_err(no_files)?;
        let log = fs::read(self.path("log")).map_err(no_files)?;
        // A line that names the source has the temporary folder in it, and so never repeats.
        let is_version = |line: &&str| line.contains("ersion") && !line.contains("kernel.c");
        let version = String::from_utf8_lossy(&log).lines().filter(is_version).collect();
        Ok(Preprocessed { text, version })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The flags that the user gave, with the kernel or in `CC`.
    fn user_flags(&self) -> impl Iterator<Item = &str> {
        let words = self.compiler.iter().skip_while(|it| !it.starts_with(['-', '@']));
        words.chain(self.flags).map(String::as_str)
    }

    /// Whether the user's flags tie the library to this processor, whatever the target.
    pub(super) fn asks_for_native(&self) -> bool {
        self.user_flags().any(|flag| flag.ends_with("=native") || flag.contains("=native+"))
    }

    /// Runs the compiler with the arguments that `add` gives it, to make the file `product`. Its
    /// standard output goes to the file `stdout`.
    ///
    /// If the compiler's exit status is lost, it counts as having succeeded if `product` is not
    /// empty.
    fn run(&self, product: &str, add: impl FnOnce(&mut Command) -> &mut Command) -> Result<()> {
        let mut command = Command::new(&self.compiler[0]);
        let [stdout, log] = ["stdout", "log"].map(|it| File::create(self.path(it)));
        add(command.args(&self.compiler[1..])).stdin(Stdio::null());
        command.stdout(stdout.map_err(no_files)?).stderr(log.map_err(no_files)?);
        let child = command.spawn().map_err(|cause| {
            error!(
                Unavailable,
                "could not run the C compiler `{}`: {cause}; install one or set CC",
                self.compiler.join(" ")
            )
        })?;
        let status = wait(child)?;
        let has_product = || fs::metadata(self.path(product)).is_ok_and(|it| it.len() > 0);
        if !status.map_or_else(has_product, |it| it.success()) {
            let status = status.map(|it| format!(" ({it})")).unwrap_or_default();
            let log = fs::read(self.path("log")).unwrap_or_default();
            let log = String::from_utf8_lossy(&log[..log.len().min(MAX_LOG)]);
            return Err(error!(Compile, "the C compiler failed{status}:\n{}", log.trim_end()));
        }
        Ok(())
    }

    /// Compiles and links the source followed by `glue`, and returns the bytes of the shared
    /// library.
    pub(super) fn link(&self, glue: &str) -> Result<Vec<u8>> {
        // The source has a file of its own so that a comment which it leaves open cannot swallow
        // the glue.
        let text = format!("{}#include \"kernel.c\"\n{glue}", include_str!("prelude.h"));
        fs::write(self.path("entry.c"), text).map_err(no_files)?;
        let output = self.path("kernel.so");
        // With this flag, a call to a missing function is an error now. Without it, the process
        // would abort at the first launch. The linkers of macOS and Windows need no flag for that.
        let strict = cfg!(target_os = "linux").then_some("-Wl,-z,defs");
        // On Windows the mathematical functions are in the C library.
        let mathematics = cfg!(not(windows)).then_some("-lm");
        self.run("kernel.so", |command| {
            command.args(OPTIONS).args(self.target.flag).arg("-shared").args(strict);
            command
                .arg("-o")
                .arg(&output)
                .arg(self.path("entry.c"))
                .args(self.flags)
                .args(mathematics)
        })?;
        fs::read(output).map_err(|cause| error!(Compile, "the C compiler made no library: {cause}"))
    }

    /// Describes the compiler's command and the files that it names.
    pub(super) fn identify_compiler(&self) -> String {
        let programs: Vec<_> = self.compiler.iter().map(|it| program::identify(it)).collect();
        format!("{:?} {programs:?}", self.compiler)
    }

    /// Whether a build reads nothing that the preprocessor does not show, as far as the flags tell.
    pub(super) fn is_self_contained(&self) -> bool {
        are_self_contained(self.user_flags())
    }

    /// Whether the user has added folders to search for headers, in which a new file could take the
    /// place of one of the system's.
    pub(super) fn has_header_folders(&self) -> bool {
        let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
        self.user_flags().any(|flag| flag.starts_with("-I") || flag.starts_with("-i"))
            || ["CPATH", "C_INCLUDE_PATH"].into_iter().any(is_set)
    }
}

/// Whether all the flags are known to bring in no input beyond what the preprocessor's output
/// shows. An unknown flag counts as one that may.
fn are_self_contained<'a>(mut flags: impl Iterator<Item = &'a str>) -> bool {
    // These take a value, and affect only the preprocessor. The first three may be joined to it.
    const WITH_VALUE: [&str; 7] =
        ["-D", "-U", "-I", "-include", "-isystem", "-iquote", "-idirafter"];
    const ALONE: [&str; 6] = ["-w", "-lm", "-pthread", "-pipe", "-ansi", "-pedantic"];
    // A flag with one of these prefixes is harmless, unless it contains one of `FOR_FILES`.
    const FAMILIES: [&str; 6] = ["-O", "-std=", "-W", "-m", "-g", "-f"];
    const FOR_FILES: [&str; 11] = [
        "plugin",
        "profile",
        "list",
        "module",
        "use-ld",
        "llvm",
        "toolchain",
        "/",
        "\\",
        "Wl,",
        "Wa,",
    ];
    while let Some(flag) = flags.next() {
        let begins = |prefixes: &[&str]| prefixes.iter().any(|it| flag.starts_with(it));
        if WITH_VALUE.contains(&flag) {
            flags.next();
        } else if !begins(&WITH_VALUE[..3]) && !ALONE.contains(&flag) {
            let names_files =
                flag.starts_with("-Wp,") || FOR_FILES.iter().any(|it| flag.contains(it));
            if names_files || !begins(&FAMILIES) {
                return false;
            }
        }
    }
    true
}

/// Waits for the compiler, and kills it if the wait is interrupted.
///
/// Returns `None` if the exit status is lost, as it is in a program that ignores `SIGCHLD` or reaps
/// its children itself.
fn wait(mut child: Child) -> Result<Option<ExitStatus>> {
    loop {
        match check_interrupt() {
            Ok(None) => return Ok(child.wait().ok()),
            Ok(Some(period)) => match child.try_wait() {
                Ok(None) => sync::sleep(period.min(Duration::from_millis(2))),
                ended => return Ok(ended.ok().flatten()),
            },
            Err(interrupted) => {
                let _ = child.kill().and_then(|()| child.wait());
                return Err(interrupted);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_that_name_other_inputs_are_told_from_those_that_do_not() {
        let judge = |flags: &str| are_self_contained(flags.split_whitespace());
        assert!(judge("-O2 -DA=b/c -I /x -include y.h -ffast-math -march=native -Wall -lm -g"));
        let others =
            ["-lz", "x.o", "@more", "-fplugin=p", "-Wl,-Tx", "-L.", "-fprofile-use", "-B."];
        assert!(!others.iter().any(|flag| judge(&format!("-O2 {flag}"))));
    }
}
