//! Decides which steps of a sequence are worth recording together, and keeps their recordings. This
//! is only bookkeeping; `replay` makes the Vulkan calls.
//!
//! Note [Runs]: a command buffer fixes the regions that its steps touch, but a sequence may be
//! given other regions on each replay. A binding is said to *vary* once it has been given a second
//! region. A *run* is a stretch of consecutive steps that all touch the same varying bindings. So
//! weights that stay in place do not cut the sequence, and an input at a new address affects only
//! the steps that read it.
//!
//! A run is recorded the second time that it meets the same regions, so regions that never recur
//! cost no recording. Regions are told apart by their slabs' serial numbers, which never recur. The
//! recording for a freed slab can therefore never be found again.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

/// A run of fewer steps than this costs no more to issue step by step, so it is not recorded.
const MIN_STEPS: usize = 4;
/// Only this many of the longest runs are recorded.
const MAX_RUNS: usize = 64;
/// The most [`Variant`]s that a run remembers.
const MAX_VARIANTS: usize = 16;

/// Where a binding lies in one replay: its slab's serial number, its offset and its length.
pub(super) type Place = [u64; 3];

/// Consecutive steps that may be recorded together. `T` is the type of a recording.
pub(super) struct Run<T> {
    /// The indices of the steps in their sequence.
    pub(super) steps: Range<usize>,
    /// The varying bindings that each of the steps touches.
    varying: SmallVec<[usize; 4]>,
    /// The most recently used comes first.
    variants: Vec<Variant<T>>,
}

/// A queue family and a set of regions that a run has been replayed with.
struct Variant<T> {
    family: u32,
    /// The place of each of the run's varying bindings.
    places: SmallVec<[Place; 2]>,
    recording: Option<T>,
}

impl<T> Run<T> {
    /// Looks up the run's recording for a queue family, with each binding at its `place`.
    ///
    /// The first time that the run meets these places, it only remembers them, and returns `None`.
    /// After that it returns the slot for their recording, which is empty until the caller fills
    /// it.
    pub(super) fn slot(
        &mut self,
        family: u32,
        place: impl Fn(usize) -> Place,
    ) -> Option<&mut Option<T>> {
        let places: SmallVec<[Place; 2]> =
            self.varying.iter().map(|&binding| place(binding)).collect();
        let Some(index) =
            self.variants.iter().position(|it| it.family == family && it.places == places)
        else {
            self.variants.truncate(MAX_VARIANTS - 1);
            self.variants.insert(0, Variant { family, places, recording: None });
            return None;
        };
        self.variants[..=index].rotate_right(1);
        Some(&mut self.variants[0].recording)
    }
}

/// The runs of one sequence. See Note [Runs].
pub(super) struct Runs<T> {
    /// Each binding that has not varied yet, in rising order, with the place that it has always
    /// had. This is `None` before the first replay.
    steady: Option<Vec<(usize, Place)>>,
    runs: Vec<Run<T>>,
}

impl<T> Default for Runs<T> {
    fn default() -> Self {
        Self { steady: None, runs: Vec::new() }
    }
}

impl<T> Runs<T> {
    /// Returns the runs for a replay, in order. They need not cover all the steps.
    ///
    /// `bindings` gives the indices of the sequence's bindings in rising order, and `place` says
    /// where each lies this time. `steps` gives the bindings that each step touches, or `None` for
    /// a step that cannot be recorded.
    ///
    /// If a binding varies for the first time, the sequence is cut into runs afresh, and all
    /// recordings are dropped.
    pub(super) fn update(
        &mut self,
        bindings: impl Iterator<Item = usize>,
        place: impl Fn(usize) -> Place,
        steps: impl Iterator<Item = Option<impl Iterator<Item = usize>>>,
    ) -> &mut [Run<T>] {
        let before = self.steady.as_ref().map(Vec::len);
        let steady =
            self.steady.get_or_insert_with(|| bindings.map(|it| (it, place(it))).collect());
        steady.retain(|&(binding, first)| place(binding) == first);
        if before != Some(steady.len()) {
            let varies = |binding: &usize| steady.binary_search_by_key(binding, |it| it.0).is_err();
            self.runs = cut(steps.map(|touched| Some(touched?.filter(varies).collect())));
        }
        &mut self.runs
    }
}

/// Cuts a sequence into runs, and keeps the longest. `steps` gives the varying bindings that each
/// step touches, or `None` for a step that cannot be recorded.
fn cut<T>(steps: impl Iterator<Item = Option<SmallVec<[usize; 4]>>>) -> Vec<Run<T>> {
    let mut runs = Vec::<Run<T>>::new();
    for (index, varying) in steps.enumerate() {
        let Some(mut varying) = varying else { continue };
        varying.sort_unstable();
        varying.dedup();
        match runs.last_mut() {
            Some(run) if run.steps.end == index && run.varying == varying => run.steps.end += 1,
            _ => runs.push(Run { steps: index..index + 1, varying, variants: Vec::new() }),
        }
    }
    runs.retain(|run| run.steps.len() >= MIN_STEPS);
    runs.sort_by_key(|run| Reverse(run.steps.len()));
    runs.truncate(MAX_RUNS);
    runs.sort_by_key(|run| run.steps.start);
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates a replay in which binding `i` lies in the slab `serials[i]`. An empty step is one
    /// that cannot be recorded.
    ///
    /// Returns each run's steps and whether it had a recording. A recording here is the list of the
    /// slabs and the family that it was made for, and one that is found must match this replay.
    fn replay(
        runs: &mut Runs<Vec<u64>>,
        steps: &[Vec<usize>],
        serials: &[u64],
        family: u32,
    ) -> Vec<(Range<usize>, bool)> {
        let place = |binding: usize| [serials[binding], 0, 4];
        let touched = steps.iter().map(|it| (!it.is_empty()).then(|| it.iter().copied()));
        let visit = |run: &mut Run<Vec<u64>>| {
            let range = run.steps.clone();
            let used = steps[range.clone()].iter().flatten().map(|&binding| serials[binding]);
            let used: Vec<_> = used.chain([family.into()]).collect();
            let old = run.slot(family, place).and_then(|slot| slot.replace(used.clone()));
            (range, old.inspect(|old| assert_eq!(*old, used)).is_some())
        };
        runs.update(0..serials.len(), place, touched).iter_mut().map(visit).collect()
    }

    #[test]
    fn only_bindings_that_have_varied_and_steps_that_cannot_be_recorded_cut_a_sequence() {
        // Binding 0 is the input, 1 is scratch memory, 2 is the output, and the rest are weights.
        let mut steps = vec![vec![0, 1]];
        steps.extend((3..12).map(|weight| vec![1, weight]).chain([vec![1, 2]]));
        let mut runs = Runs::default();
        let mut serials = Vec::from_iter(0..12);
        for recorded in [false, false, true] {
            assert_eq!(replay(&mut runs, &steps, &serials, 0), [(0..11, recorded)]);
        }
        for (call, recorded) in [(20, false), (30, false), (40, true)] {
            serials[0] = call;
            serials[2] = call + 1;
            assert_eq!(replay(&mut runs, &steps, &serials, 0), [(1..10, recorded)]);
        }
        assert_eq!(replay(&mut runs, &steps, &serials, 1), [(1..10, false)]);
        steps[5] = Vec::new();
        serials[1] = 50;
        assert_eq!(replay(&mut runs, &steps, &serials, 0), [(1..5, false), (6..10, false)]);
    }

    #[test]
    fn recordings_are_bounded_and_the_least_recently_used_goes() {
        let steps: Vec<_> = (0..1000).map(|step| vec![step / 5 % 2]).collect();
        let mut runs = Runs::default();
        let mut hit = |serial| replay(&mut runs, &steps, &[serial; 2], 0)[0].1;
        for serial in 0..100 {
            assert_eq!([hit(serial), hit(serial), hit(serial)], [false, false, true]);
            assert_eq!(hit(1000), serial > 1);
        }
        assert!(hit(90) && !hit(50));
        let kept = runs.runs.iter().map(|run| run.variants.len());
        assert_eq!(kept.sum::<usize>(), MAX_RUNS * MAX_VARIANTS);
    }
}
