//! What one run of the preprocessor tells about a source: its expanded text, and all that the
//! compile cache needs to know.

use std::fs;
use std::time::{Duration, SystemTime};

use ebbtide_runtime_core::{ErrorKind, Result};
use sha2::{Digest, Sha256};

use super::compilation::{Compilation, MAX_TEXT, OPTIONS};
use super::target::Target;

/// The longest by which a file system's time of change may lag behind the clock.
const CLOCK_GRAIN: Duration = Duration::from_secs(2);

/// The files that generate code for a library, and so decide its contents too.
const GENERATORS: [&str; 6] = [
    include_str!("prelude.h"),
    include_str!("entry.h"),
    include_str!("glue.rs"),
    include_str!("lex.rs"),
    include_str!("merge.rs"),
    include_str!("names.rs"),
];

pub(super) struct Survey {
    /// The preprocessor's output, with the definitions of all macros.
    pub(super) text: String,
    /// A hash of the compiler and of the text. It is `None` if a build may depend on files that the
    /// hash does not cover.
    pub(super) dependencies: Option<Vec<u8>>,
    /// What [`Compilation::identify_compiler`] said before the preprocessor ran.
    compiler: String,
    began: SystemTime,
}

/// A line such as `# 1 "file" 1 3`, with which the preprocessor says where its next line is from.
struct Marker<'a> {
    file: &'a str,
    /// They have 1 on entering a file, 2 on returning from one, and 3 for a header of the system.
    flags: &'a str,
}

impl<'a> Marker<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (number, rest) = line.strip_prefix("# ")?.split_once(" \"")?;
        let (file, flags) = rest.rsplit_once('"')?;
        number.parse::<u64>().is_ok().then_some(Self { file, flags })
    }
}

impl Survey {
    /// Preprocesses the source of `compilation`. Returns `None` if the preprocessor rejects it. A
    /// build will then fail too, and report why.
    pub(super) fn of(compilation: &Compilation<'_>) -> Result<Option<Self>> {
        let began = SystemTime::now();
        let compiler = compilation.identify_compiler();
        let output = match compilation.preprocess() {
            Err(error) if error.kind() == ErrorKind::Compile => return Ok(None),
            other => other?,
        };
        let processor = compilation.asks_for_native().then(|| Target::native().name);
        let release = env!("CARGO_PKG_VERSION");
        let settings = (release, OPTIONS, &compiler, &output.version, processor);
        let mut hash = Sha256::new().chain_update(format!("{settings:?}"));
        GENERATORS.iter().for_each(|file| hash.update(file));
        // The markers are left out, because they name the temporary folder.
        let is_marker = |line| str::from_utf8(line).ok().and_then(Marker::parse).is_some();
        let lines = output.text.split_inclusive(|&byte| byte == b'\n');
        lines.filter(|line| !is_marker(line)).for_each(|line| hash.update(line));

        let text = String::from_utf8_lossy(&output.text).into_owned();
        // Inline assembly can read files that the preprocessor never sees.
        let reads_files = [".incbin", ".include"].iter().any(|it| text.contains(it));
        let is_whole = (1..MAX_TEXT).contains(&(output.text.len() as u64));
        let is_complete = is_whole && !reads_files && compilation.is_self_contained();
        let dependencies = is_complete.then(|| hash.finalize().to_vec());
        Ok(Some(Self { text, dependencies, compiler, began }))
    }

    /// Returns the source's own lines, without those that came from its headers.
    pub(super) fn own_code(&self) -> String {
        let mut depth = 0;
        let is_own = |line: &&str| {
            match Marker::parse(line).and_then(|it| it.flags.split_whitespace().next()) {
                Some("1") => depth += 1,
                Some("2") => depth -= 1,
                _ => {}
            }
            depth == 0
        };
        self.text.split_inclusive('\n').filter(is_own).collect()
    }

    /// The markers at which a header begins. Names such as `<built-in>` are not files.
    fn headers(&self) -> impl Iterator<Item = Marker<'_>> {
        let markers = self.text.lines().filter_map(Marker::parse);
        markers.filter(|it| it.flags.starts_with(" 1") && !it.file.starts_with('<'))
    }

    pub(super) fn has_only_system_headers(&self) -> bool {
        self.headers().all(|it| it.flags.contains('3'))
    }

    /// Whether the dependencies are still what they were, now that `compilation`, which has the
    /// same source and flags, has been built. If a header or the compiler changed in between, the
    /// library is not what they stand for, and must not be cached.
    ///
    /// Usually only the system's headers are involved, and their times show that none has changed.
    /// In every other case the preprocessor runs again.
    pub(super) fn still_holds(&self, compilation: &Compilation<'_>) -> bool {
        let is_old = |header: Marker<'_>| {
            let age = changed_at(header.file).and_then(|it| self.began.duration_since(it).ok());
            age.is_some_and(|age| age > CLOCK_GRAIN)
        };
        let is_evident = self.has_only_system_headers()
            && !compilation.has_header_folders()
            && self.headers().all(is_old)
            && self.compiler == compilation.identify_compiler();
        let is_same = |again: Self| again.dependencies == self.dependencies;
        is_evident || Self::of(compilation).ok().flatten().is_some_and(is_same)
    }
}

/// When the file at `path` was last written or replaced. On Unix, no program can set that time
/// back.
fn changed_at(path: &str) -> Option<SystemTime> {
    let about = fs::metadata(path).ok()?;
    cfg_select! {
        unix => {
            let seconds = std::os::unix::fs::MetadataExt::ctime(&about).try_into().ok()?;
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
        }
        _ => { about.modified().ok() }
    }
}
