//! Which steps of a sequence are worth recording together, and the recordings of each such run.
//!
//! Note [Runs]: a recording fixes the regions of its bindings. A binding *varies* once it has been
//! given a second region, and steps that follow each other and touch the same varying bindings are a
//! run. So weights that stay in place cut nothing, and a new input costs only the steps that read it.
//! A run is recorded the second time that it meets the same regions. Regions are told apart by their
//! slabs' serials, which never recur, so the recording for a freed slab can never be found again.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

/// Fewer steps than this cost no more to issue one by one.
const MIN_STEPS: usize = 4;
/// Only this many of the longest runs are recorded.
const MAX_RUNS: usize = 64;
/// The most sets of regions that a run remembers.
const MAX_VARIANTS: usize = 16;

/// A slab's serial, an offset and a length.
pub(super) type Place = [u64; 3];
type Key = SmallVec<[Place; 2]>;

/// Steps that may be recorded as a `T`.
pub(super) struct Run<T> {
    pub(super) steps: Range<usize>,
    varying: SmallVec<[usize; 4]>,
    /// By queue family and the places of `varying`, the last used first.
    variants: Vec<(u32, Key, Option<T>)>,
}

impl<T> Run<T> {
    /// Where its recording for these places belongs, unless they are new to it.
    pub(super) fn slot(
        &mut self,
        family: u32,
        place: impl Fn(usize) -> Place,
    ) -> Option<&mut Option<T>> {
        let key: Key = self.varying.iter().map(|&binding| place(binding)).collect();
        let Some(index) = self.variants.iter().position(|it| it.0 == family && it.1 == key) else {
            self.variants.truncate(MAX_VARIANTS - 1);
            self.variants.insert(0, (family, key, None));
            return None;
        };
        self.variants[..=index].rotate_right(1);
        Some(&mut self.variants[0].2)
    }
}

/// See Note [Runs].
pub(super) struct Runs<T> {
    /// Each binding that has not varied, in rising order, with its place. None before the first cut.
    steady: Option<Vec<(usize, Place)>>,
    runs: Vec<Run<T>>,
}

impl<T> Default for Runs<T> {
    fn default() -> Self {
        Self { steady: None, runs: Vec::new() }
    }
}

impl<T> Runs<T> {
    /// The runs for a replay that has each of `bindings`, which rise, at its `place`. They are in
    /// order, and need not cover all steps. `steps` has the bindings that each step touches, or none
    /// for one that cannot be recorded.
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

    /// Replays steps whose bindings are in the slabs `serials`. Gives each run's steps, and whether
    /// it had a recording, which must be one for those slabs.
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
        // An input, scratch with a weight for each step, and an output.
        let mut steps = vec![vec![0, 1]];
        steps.extend((3..12).map(|weight| vec![1, weight]).chain([vec![1, 2]]));
        let (mut runs, mut serials) = (Runs::default(), Vec::from_iter(0..12));
        for recorded in [false, false, true] {
            assert_eq!(replay(&mut runs, &steps, &serials, 0), [(0..11, recorded)]);
        }
        for (call, recorded) in [(20, false), (30, false), (40, true)] {
            (serials[0], serials[2]) = (call, call + 1);
            assert_eq!(replay(&mut runs, &steps, &serials, 0), [(1..10, recorded)]);
        }
        assert_eq!(replay(&mut runs, &steps, &serials, 1), [(1..10, false)]);
        (steps[5], serials[1]) = (Vec::new(), 50);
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
