//! Keeps the kernels of queued launches alive until those have run.

use std::sync::Arc;

use ebbtide_runtime_core::driver::{Driver, SharedKernel};

/// A launch looks for its kernel among this many of the batch's latest.
const SHARED_KERNELS: usize = 4;

/// The kernels of a batch, each with the number of its launches that have yet to run. Launches that
/// share an entry spare both threads a change of the kernel's reference count.
pub(crate) struct Kernels<D: Driver>(Vec<(Option<SharedKernel<D>>, usize)>);

impl<D: Driver> Kernels<D> {
    pub(crate) fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity))
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// Counts a launch of `kernel`, and returns the index of its entry.
    #[inline]
    pub(crate) fn add(&mut self, kernel: &SharedKernel<D>) -> usize {
        let start = self.0.len().saturating_sub(SHARED_KERNELS);
        let is_it =
            |(kept, _): &(Option<_>, _)| kept.as_ref().is_some_and(|it| Arc::ptr_eq(it, kernel));
        if let Some(found) = self.0[start..].iter().rposition(is_it) {
            self.0[start + found].1 += 1;
            return start + found;
        }
        self.0.push((Some(kernel.clone()), 1));
        self.0.len() - 1
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> &SharedKernel<D> {
        self.0[index].0.as_ref().expect("it has a launch left")
    }

    /// Counts a launch as over, and lets go of its kernel if that was the last.
    #[inline]
    pub(crate) fn finish(&mut self, index: usize) {
        let (kernel, launches) = &mut self.0[index];
        *launches -= 1;
        if *launches == 0 {
            *kernel = None;
        }
    }
}
