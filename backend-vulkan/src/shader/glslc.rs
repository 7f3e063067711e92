//! Runs the machine's compiler of GLSL, for the shaders that naga cannot read.
//!
//! That is the program in `$EBBTIDE_GLSLC`, or else `glslc`, or else `glslangValidator`. It is
//! started directly, with no shell, and its input and output are files in a temporary folder.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read as _};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use ebbtide_runtime_core::{Error, Result, check_interrupt, ensure, error, sync};
use tempfile::TempDir;

/// The most bytes of text that a shader may have.
const MAX_SOURCE: usize = 16 << 20;
/// The most bytes of the compiler's messages that an error quotes.
const MAX_LOG: u64 = 16 << 10;
/// The most bytes of the compiler's output that are read.
const MAX_OUTPUT: u64 = 64 << 20;
/// The compiler learns the shader's stage from this name.
const SOURCE_FILE: &str = "shader.comp";

fn no_files(cause: io::Error) -> Error {
    error!(Unavailable, "the GLSL compiler's temporary files cannot be used: {cause}")
}

/// Finds the file that a program's name stands for.
fn find(program: &Path) -> Option<PathBuf> {
    if program.components().count() > 1 {
        return program.is_file().then(|| program.to_owned());
    }
    let mut with_suffix = OsString::from(program);
    with_suffix.push(env::consts::EXE_SUFFIX);
    let folders = env::var_os("PATH")?;
    let paths = env::split_paths(&folders).flat_map(|it| [it.join(program), it.join(&with_suffix)]);
    paths.into_iter().find(|path| path.is_file())
}

/// One shader, in a folder of its own, and the compiler for it.
pub(super) struct Compilation<'a> {
    program: PathBuf,
    /// Whether the program takes the options of `glslangValidator`, and not those of `glslc`.
    is_glslang: bool,
    text: &'a str,
    flags: &'a [String],
    folder: TempDir,
}

impl<'a> Compilation<'a> {
    pub(super) fn new(text: &'a str, flags: &'a [String]) -> Result<Self> {
        let size = text.len();
        ensure!(
            size <= MAX_SOURCE,
            LimitExceeded,
            "GLSL of {size} bytes; the limit is {MAX_SOURCE}"
        );
        let program = match env::var_os("EBBTIDE_GLSLC").filter(|it| !it.is_empty()) {
            Some(name) => find(name.as_ref()).ok_or_else(|| {
                error!(Unavailable, "EBBTIDE_GLSLC names {name:?}, and there is no such program")
            })?,
            None => (["glslc", "glslangValidator"].into_iter().find_map(|it| find(it.as_ref())))
                .ok_or_else(|| {
                    error!(
                        Unavailable,
                        "unchecked GLSL needs glslc or glslangValidator; install one, or name it \
                         in EBBTIDE_GLSLC"
                    )
                })?,
        };
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let is_glslang = name.contains("glslang");
        let folder = tempfile::Builder::new().prefix("ebbtide-").tempdir().map_err(no_files)?;
        let text = text.trim_start_matches('\u{feff}');
        fs::write(folder.path().join(SOURCE_FILE), text).map_err(no_files)?;
        Ok(Self { program, is_glslang, text, flags, folder })
    }

    /// Returns the shader's SPIR-V.
    pub(super) fn compile(&self) -> Result<Vec<u8>> {
        self.run(&[])
    }

    /// Describes the compiler and the files that the shader includes. Returns `None` if the result
    /// may depend on anything else.
    pub(super) fn dependencies(&self) -> Result<Option<Vec<u8>>> {
        let names_no_file = |flag: &String| {
            ["-D", "-U", "-I", "-O", "-g", "-w", "--target-"].iter().any(|it| flag.starts_with(it))
        };
        // The word may be split over lines that end in a backslash.
        let includes = self.text.replace(['\\', '\r', '\n'], "").contains("include");
        // `glslangValidator` cannot preprocess a shader as it would for Vulkan.
        if !self.flags.iter().all(names_no_file) || (includes && self.is_glslang) {
            return Ok(None);
        }
        let Ok(about) = fs::metadata(&self.program) else { return Ok(None) };
        let identity = (self.program.canonicalize().ok(), about.len(), about.modified().ok());
        let mut described = format!("{identity:?}").into_bytes();
        if includes {
            let expanded = self.run(&["-E"])?;
            if expanded.len() as u64 == MAX_OUTPUT {
                return Ok(None);
            }
            described.extend(self.without_folder(&expanded).bytes());
        }
        Ok(Some(described))
    }

    /// Runs the compiler with `options` and the user's flags, and returns what it has written.
    fn run(&self, options: &[&str]) -> Result<Vec<u8>> {
        let [source, output, log] =
            [SOURCE_FILE, "output", "log"].map(|it| self.folder.path().join(it));
        let mut command = Command::new(&self.program);
        if !self.flags.iter().any(|flag| flag.starts_with("--target-env")) {
            match self.is_glslang {
                true => command.args(["--target-env", "vulkan1.2"]),
                false => command.arg("--target-env=vulkan1.2"),
            };
        }
        command.args(options).args(self.flags).arg("-o").arg(&output).arg(source);
        let messages = File::create(&log).map_err(no_files)?;
        command.stdin(Stdio::null()).stdout(messages.try_clone().map_err(no_files)?);
        let program = self.program.display();
        let child = (command.stderr(messages).spawn())
            .map_err(|cause| error!(Unavailable, "could not run `{program}`: {cause}"))?;
        let succeeded = wait(child)?.is_none_or(|status| status.success());
        match read_at_most(&output, MAX_OUTPUT) {
            Ok(written) if succeeded && !written.is_empty() => Ok(written),
            _ => {
                let log = self.without_folder(&read_at_most(&log, MAX_LOG).unwrap_or_default());
                Err(error!(Compile, "`{program}` refused the GLSL:\n{}", log.trim_end()))
            }
        }
    }

    /// Removes the name of the temporary folder, which differs each time, from the compiler's text.
    fn without_folder(&self, text: &[u8]) -> String {
        let folder = self.folder.path().join("");
        String::from_utf8_lossy(text).replace(&*folder.to_string_lossy(), "")
    }
}

/// Waits for the compiler, and kills it if the wait is interrupted.
///
/// Returns `None` if the exit status is lost, as it is in a program that ignores `SIGCHLD`.
fn wait(mut child: Child) -> Result<Option<ExitStatus>> {
    loop {
        let period = check_interrupt().inspect_err(|_| {
            let _ = child.kill().and_then(|()| child.wait());
        })?;
        let Some(period) = period else { return Ok(child.wait().ok()) };
        match child.try_wait() {
            Ok(None) => sync::sleep(period.min(Duration::from_millis(2))),
            ended => return Ok(ended.ok().flatten()),
        }
    }
}

fn read_at_most(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}
