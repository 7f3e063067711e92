//! Divides a batch of sources among libraries, and builds those in parallel.
//!
//! A *family* is the sources that have the same flags and the same includes. Its headers are
//! preprocessed once, and those of its sources that can be merged make one library for each core.
//! If such a library fails to build, it is split until each bad source is alone. So an error is
//! always the one that its source gets by itself, and the other sources still compile.

use std::collections::BTreeMap;

use ebbtide_runtime_core::compiler::Entry;
use ebbtide_runtime_core::kernel::Source;
use ebbtide_runtime_core::support::parallel;
use ebbtide_runtime_core::{ErrorKind, Result};

use super::build::{Builder, Member, code_of};
use super::compilation::Compilation;
use super::merge::{Mergeable, Parts};
use super::names::Names;
use super::survey::Survey;

/// The fewest sources that are worth another run of the compiler, on another core.
const MIN_MEMBERS: usize = 4;
/// The most sources in one library. It bounds the compiler's memory, and what one change rebuilds.
const MAX_MEMBERS: usize = 256;
/// Into how many parts a library that failed is split.
const SPLIT: usize = 8;

struct Family<'a> {
    includes: &'a str,
    survey: Survey,
    /// The sources that can be merged, by their positions in the batch.
    members: BTreeMap<usize, Member<'a>>,
}

impl<'a> Family<'a> {
    /// Makes a family of those `candidates` that can be merged. They are positions in `sources`,
    /// each with that source's parts. Returns `None` if their flags or headers rule merging out.
    fn new(
        builder: Builder<'_>,
        sources: &[&'a Source],
        candidates: &[(usize, &'a Parts)],
    ) -> Option<Self> {
        let (first, Parts { includes, .. }) = candidates[0];
        // An error here is not lost: each source meets it again when it is compiled alone.
        let compilation = Compilation::new(includes, builder.target, &sources[first].flags).ok()?;
        compilation.is_self_contained().then_some(())?;
        let survey = Survey::of(&compilation).ok()??;
        (survey.dependencies.is_some() && survey.has_only_system_headers()).then_some(())?;
        let names = Names::of_headers(&survey.text)?;
        let members = candidates.iter().filter_map(|&(position, parts)| {
            let source = sources[position];
            let code = Mergeable::new(parts, source.entry.as_deref(), &names)?;
            Some((position, Member { source, code }))
        });
        let members = members.collect();
        Some(Self { includes, survey, members })
    }
}

/// A library to build.
struct Job<'a> {
    /// The positions of its sources in the batch.
    positions: Vec<usize>,
    /// The family of the sources, if there are several.
    family: Option<&'a Family<'a>>,
}

impl<'a> Job<'a> {
    /// Divides some members of `family` evenly among at most `count` libraries.
    fn divide(family: &'a Family<'a>, positions: &[usize], count: usize) -> Vec<Self> {
        let job = |part: &[usize]| Self {
            positions: part.to_vec(),
            family: Some(family).filter(|_| part.len() > 1),
        };
        positions.chunks(positions.len().div_ceil(count).max(1)).map(job).collect()
    }

    fn run(&self, builder: Builder<'_>, sources: &[&Source]) -> Result<Vec<Entry>> {
        let Some(family) = self.family else { return builder.alone(sources[self.positions[0]]) };
        let members: Vec<_> = self.positions.iter().map(|it| &family.members[it]).collect();
        builder.merged(&members, family.includes, &family.survey)
    }
}

/// Returns the entry or the error of each source. It fails as a whole only if it is interrupted.
pub(super) fn compile(builder: Builder<'_>, sources: &[&Source]) -> Result<Vec<Result<Entry>>> {
    let parts: Vec<_> = sources.iter().map(|source| Parts::of(code_of(source).ok()?)).collect();
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (position, parts) in parts.iter().enumerate() {
        let Some(parts) = parts else { continue };
        let key = (&sources[position].flags, &parts.includes);
        alike.entry(key).or_default().push((position, parts));
    }
    let alike: Vec<_> = alike.into_values().filter(|candidates| candidates.len() > 1).collect();
    let families = parallel::map(&alike, |candidates| Family::new(builder, sources, candidates))?;

    let mut jobs = Vec::new();
    let mut is_alone = vec![true; sources.len()];
    for family in families.iter().flatten() {
        let positions: Vec<_> = family.members.keys().copied().collect();
        positions.iter().for_each(|&position| is_alone[position] = false);
        let count = (positions.len() / MIN_MEMBERS).clamp(1, parallel::width());
        let count = count.max(positions.len().div_ceil(MAX_MEMBERS));
        jobs.extend(Job::divide(family, &positions, count));
    }
    let alone = (0..sources.len()).filter(|&position| is_alone[position]);
    jobs.extend(alone.map(|position| Job { positions: vec![position], family: None }));

    let mut results = BTreeMap::new();
    while !jobs.is_empty() {
        let built = parallel::map(&jobs, |job| job.run(builder, sources))?;
        for (Job { positions, family }, built) in std::mem::take(&mut jobs).into_iter().zip(built) {
            match (built, family) {
                (Ok(entries), _) => {
                    results.extend(positions.into_iter().zip(entries.into_iter().map(Ok)));
                }
                (Err(error), Some(family)) if error.kind() == ErrorKind::Compile => {
                    jobs.extend(Job::divide(family, &positions, SPLIT));
                }
                (Err(error), _) => {
                    results.extend(positions.into_iter().map(|it| (it, Err(error.clone()))));
                }
            }
        }
    }
    Ok(results.into_values().collect())
}
