//! What a compilation reads besides its source, for the key of the compile cache.
//!
//! NVRTC does not report which files it has read. So a kernel is cached only if its source and
//! flags clearly reach no files other than NVRTC's own headers, and the key then has the size and
//! time of all of those. In any doubt these functions return none, and the kernel is compiled every
//! time.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::time::UNIX_EPOCH;

use ebbtide_runtime_core::wire::Writer;

/// The most files and folders to look at. Looking at more would take about as long as compiling.
const MAX_FILES: usize = 20_000;

/// The flags that are known to name no file, without their dashes and values.
const SELF_CONTAINED: &str = "arch gpu-architecture std define-macro undefine-macro lineinfo \
    generate-line-info G device-debug dopt use_fast_math fmad ftz prec-div prec-sqrt maxrregcount \
    extra-device-vectorization restrict default-device device-as-default-execution-space \
    device-int128 device-float128 minimal Ofc Ofast-compile w disable-warnings diag-suppress";

fn is_self_contained(flag: &str) -> bool {
    let name = flag.trim_start_matches('-').split('=').next().unwrap_or_default();
    let known = flag.starts_with("-D")
        || flag.starts_with("-U")
        || SELF_CONTAINED.split(' ').any(|it| it == name);
    known && !flag.contains(char::is_whitespace)
}

/// The headers that `code` may include, or none unless each is a relative name in angle brackets,
/// like `<cuda/atomic>`. A name in quotes could be any file, since NVRTC looks for it in the
/// working folder first.
fn includes(code: &str) -> Option<Vec<PathBuf>> {
    // Trigraphs can spell a `#` or join lines.
    if code.contains("??=") || code.contains("??/") {
        return None;
    }
    let mut lines = String::new();
    let mut headers = Vec::new();
    // Join the lines that end in a backslash, as the preprocessor does.
    for line in code.split_inclusive('\n') {
        lines += line.trim_end().strip_suffix('\\').unwrap_or(line);
    }
    let code = lines;
    for (at, word) in ["include", "import", "embed"].iter().flat_map(|it| code.match_indices(it)) {
        let before = code[..at].trim_end();
        // `%:` is another spelling of `#`, and a comment may stand between `#` and the word.
        if ["#", "%:", "*/", "__has_"].iter().any(|it| before.ends_with(it)) {
            let after = code[at + word.len()..].trim_start_matches([' ', '\t', '(']);
            let name = Path::new(after.strip_prefix('<')?.split_once('>')?.0);
            name.components().all(|it| matches!(it, Component::Normal(_))).then_some(())?;
            headers.push(name.to_owned());
        }
    }
    Some(headers)
}

/// Writes the file's path, size and time of change to `out`, and returns whether it is a folder.
pub(super) fn stamp(path: &Path, out: &mut Writer) -> Option<bool> {
    let found = fs::metadata(path).ok()?;
    let changed = found.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
    out.bytes(path.as_os_str().as_encoded_bytes());
    out.put(&found.len()).put(&changed.as_secs()).put(&changed.subsec_nanos());
    Some(found.is_dir())
}

/// Writes to `out` a [`stamp`] of every file under `folders`, unless `code` includes nothing.
/// Returns none if `code` or `flags` might read a file elsewhere, or if there are too many files.
pub(super) fn headers(
    code: &str,
    flags: &[String],
    mut folders: Vec<PathBuf>,
    out: &mut Writer,
) -> Option<()> {
    flags.iter().all(|flag| is_self_contained(flag)).then_some(())?;
    let headers = includes(code)?;
    let is_in_folders = |header| folders.iter().any(|folder| folder.join(header).is_file());
    headers.iter().all(is_in_folders).then_some(())?;
    if headers.is_empty() {
        return Some(());
    }
    for _ in 0..MAX_FILES {
        let Some(path) = folders.pop() else { return Some(()) };
        // A broken link cannot be included.
        if path.exists() && stamp(&path, out)? {
            let entries = fs::read_dir(path).ok()?;
            let first = folders.len();
            folders.extend(entries.flatten().map(|entry| entry.path()));
            folders[first..].sort();
        }
    }
    None
}
