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
    /// Whether it is for a limit that only this reader has, so that another may take the module.
    is_beyond_reader: bool,
}

/// Makes an error of a kind, from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)*))
    };
}

/// Returns an error of a kind, unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        if !$condition {
            return Err($crate::error::error!($kind, $($message)*));
        }
    };
}

pub(crate) use {ensure, error};

/// The error for a limit that only this reader has.
pub(crate) fn beyond_reader(message: String) -> Error {
    let mut error = Error::new(ErrorKind::LimitExceeded, message);
    error.0.is_beyond_reader = true;
    error
}

impl Error {
    /// An error with no location yet.
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        let location = Location::default();
        Self(Box::new(Details { kind, message, location, is_beyond_reader: false }))
    }

    /// Places the error at `location`, unless it already has a source line. So each enclosing
    /// operation may offer its own, and the innermost one that is known stays.
    #[must_use]
    pub(crate) fn at(mut self, location: &Location) -> Self {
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

    /// Whether the module may be fine for a compiler that knows more than this crate.
    pub(crate) fn is_inconclusive(&self) -> bool {
        self.0.kind == ErrorKind::Unsupported || self.0.is_beyond_reader
    }

    /// Puts the name of what is at fault before the message.
    pub(crate) fn about(mut self, subject: impl fmt::Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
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
