//! Where an operation came from.

use std::fmt;
use std::sync::Arc;

/// What a module records of the origin of an operation. It is cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Location {
    /// The name that the framework gave it, such as `jit(step)/dot_general`.
    pub name: Option<Arc<str>>,
    /// The innermost frame of its traceback. JAX leaves out its own frames, so this is the user's.
    pub source: Option<SourceLine>,
}

/// A place in a source file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SourceLine {
    /// The file's path, as the producer knew it.
    pub file: Arc<str>,
    /// The line, counted from 1.
    pub line: u64,
    /// The column, as the producer counts it.
    pub column: u64,
}

impl Location {
    /// Whether there is anything to show.
    pub fn is_known(&self) -> bool {
        self.name.is_some() || self.source.is_some()
    }
}

/// Shows `train.py:12:8 (jit(step)/dot_general)`, or whichever part is known.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.source, &self.name) {
            (Some(source), Some(name)) => write!(f, "{source} ({name:.200})"),
            (Some(source), None) => write!(f, "{source}"),
            (None, Some(name)) => write!(f, "{name:.200}"),
            (None, None) => f.write_str("an unknown place"),
        }
    }
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.400}:{}:{}", self.file, self.line, self.column)
    }
}
