//! The failures that `synchronize` has yet to report.

use std::any::Any;
use std::fmt;

use crate::contract::Error;
use crate::time::sync::{Mutex, Rank};
use crate::time::{Failure, Tick};

/// The most distinct causes that a stream keeps. Futures and arrays report later ones all the same.
const LIMIT: usize = 1024;

/// One stream's failures that the user has not seen, each with the first tick that it failed.
#[derive(Default)]
pub struct Unobserved(Vec<(Tick, Failure)>);

impl Unobserved {
    /// Keeps a failure, unless it has the cause already or is full.
    pub fn remember(&mut self, tick: Tick, failure: &Failure) {
        self.forget_observed();
        if let Some((first, _)) = self.0.iter_mut().find(|(_, known)| known.is(failure)) {
            *first = tick.min(*first);
        } else if self.0.len() < LIMIT {
            self.0.push((tick, failure.clone()));
        } else if let Some(exception) = ForeignException::behind(&failure.peek()) {
            drop(exception.keeper.lock().take());
        }
    }

    /// Takes over the failures of `other`.
    pub fn absorb(&mut self, other: &mut Self) {
        other.0.drain(..).for_each(|(tick, failure)| self.remember(tick, &failure));
    }

    /// Whether there is nothing to report.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|(_, failure)| failure.is_observed())
    }

    /// Takes the earliest failure up to `tick`, to show it to the user.
    pub fn take(&mut self, tick: Tick) -> Option<Error> {
        self.0.sort_by_key(|&(at, _)| at);
        let mut due = self.0.iter().take_while(|&&(at, _)| at <= tick);
        let error = due.find_map(|(_, failure)| failure.observe_first());
        self.forget_observed();
        error
    }

    fn forget_observed(&mut self) {
        self.0.retain(|(_, failure)| !failure.is_observed());
    }
}

/// The error of a callback in another language, whose exception a binding keeps for `synchronize`.
pub struct ForeignException {
    description: String,
    handle: Box<dyn Any + Send + Sync>,
    keeper: Mutex<Option<Box<dyn Send>>>,
}

impl ForeignException {
    /// `handle` leads the binding to the exception. `keeper` is dropped, perhaps under a lock, once
    /// it is known that no `synchronize` will report this.
    pub fn new(
        description: String,
        handle: impl Any + Send + Sync,
        keeper: impl Send + 'static,
    ) -> Self {
        let keeper = Mutex::new(Rank::Leaf, Some(Box::new(keeper) as _));
        Self { description, handle: Box::new(handle), keeper }
    }

    /// The one that caused `error`, if any did.
    pub fn behind(error: &Error) -> Option<&Self> {
        std::error::Error::source(error)?.downcast_ref()
    }

    /// Its handle, if that is a `T`.
    pub fn handle<T: Any>(&self) -> Option<&T> {
        self.handle.downcast_ref()
    }
}

impl fmt::Display for ForeignException {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

impl fmt::Debug for ForeignException {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for ForeignException {}
