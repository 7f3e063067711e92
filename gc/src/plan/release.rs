//! When a graph frees each of its temporaries.

use std::cmp::Reverse;

use ebbtide_runtime_core::{Result, ensure};

use crate::{Settings, Threshold};

/// A value that only a graph's own steps use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Temporary {
    /// Its size.
    pub bytes: u64,
    /// The index of the last step that uses it.
    pub last_use: usize,
}

impl Temporary {
    /// One of that size and last use.
    pub fn new(bytes: u64, last_use: usize) -> Self {
        Self { bytes, last_use }
    }
}

/// For each of a graph's temporaries, the step after which it is freed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReleasePlan(Vec<usize>);

impl ReleasePlan {
    /// Plans a graph of `steps` steps.
    ///
    /// Temporaries are taken largest first while the bytes taken are below the settings' fraction
    /// of their total. Those are freed after their last use and the others after the last step, as
    /// all are when the threshold is off.
    pub fn new(steps: usize, temporaries: &[Temporary], settings: &Settings) -> Result<Self> {
        settings.validate()?;
        for (index, &Temporary { last_use, .. }) in temporaries.iter().enumerate() {
            ensure!(
                last_use < steps,
                InvalidArgument,
                "temporary {index} is last used by step {last_use} of a graph with {steps} steps"
            );
        }
        let fraction = if settings.threshold == Threshold::Off { 0.0 } else { settings.fraction };
        let total: f64 = temporaries.iter().map(|temporary| temporary.bytes as f64).sum();
        let mut largest_first: Vec<_> = temporaries.iter().enumerate().collect();
        largest_first.sort_by_key(|(_, temporary)| Reverse(temporary.bytes));

        let mut after = vec![steps.saturating_sub(1); temporaries.len()];
        let mut taken = 0.0;
        for (index, temporary) in largest_first {
            if fraction < 1.0 && taken >= fraction * total {
                break;
            }
            after[index] = temporary.last_use;
            taken += temporary.bytes as f64;
        }
        Ok(Self(after))
    }

    /// The step after which each temporary is freed, in the order they were given.
    pub fn free_after(&self) -> &[usize] {
        &self.0
    }
}
