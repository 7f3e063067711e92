//! Builds one library, through the cache: from one source, or from several that are merged.

use ebbtide_runtime_core::compiler::{Cache, Entry};
use ebbtide_runtime_core::kernel::{Code, Signature, Source};
use ebbtide_runtime_core::{Error, Result, ensure, error};

use super::compilation::Compilation;
use super::glue::{self, Glue};
use super::merge::Mergeable;
use super::survey::Survey;
use super::target::Target;
use super::{binary, scan};

/// The most bytes of C source that a kernel may have.
const MAX_SOURCE: usize = 16 << 20;

/// The error for a kind of code that this backend does not run.
pub(crate) fn unsupported_code(code: &Code) -> Error {
    error!(Unsupported, "the cpu backend runs Rust closures, C functions and C source, not {code}")
}

/// Returns the text of `source`, or refuses it if it is not C or is too long.
pub(super) fn code_of(source: &Source) -> Result<&str> {
    let Code::C(code) = &source.code else { return Err(unsupported_code(&source.code)) };
    let size = code.len();
    ensure!(
        size <= MAX_SOURCE,
        LimitExceeded,
        "C source of {size} bytes; the limit is {MAX_SOURCE}"
    );
    Ok(code.trim_start_matches('\u{feff}'))
}

/// A source that is ready to be merged.
pub(super) struct Member<'a> {
    pub(super) source: &'a Source,
    pub(super) code: Mergeable,
}

/// What all the libraries of a batch are built with.
#[derive(Clone, Copy)]
pub(super) struct Builder<'a> {
    pub(super) target: &'a Target,
    pub(super) cache: Option<&'a dyn Cache>,
}

impl Builder<'_> {
    /// Builds a library whose only entry is that of `source`.
    pub(super) fn alone(self, source: &Source) -> Result<Vec<Entry>> {
        let code = code_of(source)?;
        let compilation = Compilation::new(code, self.target, &source.flags)?;
        let has_conditionals = scan::has_conditionals(code);
        let may_cache = self.cache.is_some() && compilation.is_self_contained();
        let survey = if may_cache || has_conditionals { Survey::of(&compilation)? } else { None };
        self.cached(&[source], survey.as_ref(), &compilation, || {
            let expanded = survey.as_ref().filter(|_| has_conditionals).map(Survey::own_code);
            let function =
                scan::find_entry(expanded.as_deref().unwrap_or(code), source.entry.as_deref());
            // Link before reporting a missing entry. If the text is not valid C at all, the
            // compiler's own message is the more useful one.
            let library =
                compilation.link(&function.as_ref().map(glue::alone).unwrap_or_default())?;
            let function = function?;
            let signatures =
                glue::read_signatures(&library, &[(&function.name, function.params.len())])?;
            Ok((library, signatures))
        })
    }

    /// Builds a library with an entry for each of `members`. They all have the same flags and
    /// begin with `includes`, of which `survey` was made.
    pub(super) fn merged(
        self,
        members: &[&Member<'_>],
        includes: &str,
        survey: &Survey,
    ) -> Result<Vec<Entry>> {
        let sources: Vec<_> = members.iter().map(|member| member.source).collect();
        let compilation = Compilation::new(includes, self.target, &sources[0].flags)?;
        self.cached(&sources, Some(survey), &compilation, || {
            let mut glue = Glue::new();
            let mut functions = Vec::new();
            for (index, Member { code, .. }) in members.iter().enumerate() {
                let prefix = format!("ebbtide_{index}_");
                let renamed = code.renamed(&prefix);
                let function = scan::find_entry(&renamed, Some(&(prefix + &code.entry)))?;
                glue.add_merged(&renamed, &function);
                functions.push((code.entry.as_str(), function.params.len()));
            }
            let library = compilation.link(&glue.finish())?;
            let signatures = glue::read_signatures(&library, &functions)?;
            Ok((library, signatures))
        })
    }

    /// Returns the entries for `sources` from the cache, or else calls `build` for a shared library
    /// and its signatures, and stores those.
    fn cached(
        self,
        sources: &[&Source],
        survey: Option<&Survey>,
        compilation: &Compilation<'_>,
        build: impl FnOnce() -> Result<(Vec<u8>, Vec<Signature>)>,
    ) -> Result<Vec<Entry>> {
        let slot = self.cache.zip(survey.and_then(|it| it.dependencies.as_deref()));
        if let Some(hit) = slot.and_then(|(cache, dependencies)| cache.get(sources, dependencies)) {
            return Ok(hit);
        }
        let (library, signatures) = build()?;
        let target = if compilation.asks_for_native() { &Target::native() } else { self.target };
        let binary = binary::write(&target.name, &signatures, &library)?;
        let entries = Entry::all_of(&binary, signatures)?;
        if let Some((cache, dependencies)) = slot
            && survey.is_some_and(|it| it.still_holds(compilation))
        {
            cache.put(sources, dependencies, &entries);
        }
        Ok(entries)
    }
}
