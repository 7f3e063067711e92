//! Why a module was refused.

use std::fmt;

use crate::Location;

/// The result of reading or verifying a module.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The bytes are not MLIR bytecode, or they are cut short or damaged.
    Malformed,
    /// The module breaks a rule of StableHLO, or its functions are recursive.
    Invalid,
    /// The module may be valid, but it uses something that the IR cannot express.
    Unsupported,
    /// The module is past one of the limits of size, depth and expansion.
    LimitExceeded,
}

/// A refusal. Its text starts with the user's source line, if the module records one.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    location: Location,
}

impl Error {
    /// An error with no location yet.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), location: Location::default() }))
    }

    /// Places the error at `location`, unless it already has a source line. So each enclosing
    /// operation may offer its own, and the innermost one that is known stays.
    #[must_use]
    pub fn at(mut self, location: &Location) -> Self {
        let own = &mut self.0.location;
        if own.source.is_none() {
            own.source.clone_from(&location.source);
        }
        if own.name.is_none() {
            own.name.clone_from(&location.name);
        }
        self
    }

    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Where the operation at fault came from.
    pub fn location(&self) -> &Location {
        &self.0.location
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.location.is_known() {
            write!(f, "{}: ", self.0.location)?;
        }
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}
