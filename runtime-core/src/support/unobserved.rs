//! The failures that `synchronize` has yet to report.
//!
//! The user may never wait on the future of work that fails. So that the failure does not go
//! unnoticed, a stream remembers it here until the user has seen it, through a future, an array or
//! `synchronize`.

use crate::contract::Error;
use crate::support::ForeignException;
use crate::time::{Failure, Tick};

/// The most distinct causes that a stream keeps. Further failures are still reported by their
/// futures and arrays, but not by `synchronize`.
const LIMIT: usize = 1024;

/// One stream's failures that the user has not seen, each with the first tick that it failed.
#[derive(Default)]
pub struct Unobserved(Vec<(Tick, Failure)>);

impl Unobserved {
    /// Records that `tick` failed. A cause that is listed already only has its first tick updated,
    /// and a new one is left out if the list is full.
    pub fn remember(&mut self, tick: Tick, failure: &Failure) {
        self.forget_observed();
        if let Some((first, _)) = self.0.iter_mut().find(|(_, known)| known.is(failure)) {
            *first = tick.min(*first);
        } else if self.0.len() < LIMIT {
            self.0.push((tick, failure.clone()));
        } else if let Some(exception) = ForeignException::behind(&failure.peek()) {
            exception.drop_keeper();
        }
    }

    /// Moves the failures of `other` into this list.
    pub fn absorb(&mut self, other: &mut Self) {
        other.0.drain(..).for_each(|(tick, failure)| self.remember(tick, &failure));
    }

    /// Whether there is nothing to report.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|(_, failure)| failure.is_observed())
    }

    /// Takes the earliest unseen failure at or before `tick`, and marks it as shown to the user.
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
