//! Choices that are made once, as by timing, and then hold for the process and for later ones.

use std::collections::BTreeMap;

use ebbtide_runtime_core::sync::Swap;

use crate::cache::Key;
use crate::{CompileCache, Result};

/// The number that has been chosen for each question. It is only for the `ebbtide` crate.
pub struct SettledChoices(Swap<BTreeMap<String, usize>>);

impl Default for SettledChoices {
    fn default() -> Self {
        Self(Swap::new(BTreeMap::new()))
    }
}

impl SettledChoices {
    /// The answer to `question`, from here, or else from `cache`, or else from `choose`. Threads that
    /// choose at the same time all get the answer of the first to finish.
    pub fn get(
        &self,
        question: &str,
        cache: &CompileCache,
        choose: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        if !self.0.load().contains_key(question) {
            let answer = stored_or_chosen(question, cache, choose)?;
            self.0.update(|known| {
                let mut known = known.clone();
                known.entry(question.to_owned()).or_insert(answer);
                known
            });
        }
        Ok(self.0.load()[question])
    }
}

fn stored_or_chosen(
    question: &str,
    cache: &CompileCache,
    choose: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let key = Key::new(&[b"choice", question.as_bytes()]);
    let stored = || Some(usize::from_le_bytes(cache.get(key)?.try_into().ok()?));
    if let Some(answer) = stored() {
        return Ok(answer);
    }
    let answer = choose()?;
    // Another process may have chosen meanwhile, and already run with its choice.
    Ok(stored().unwrap_or_else(|| {
        cache.put(key, &answer.to_le_bytes());
        answer
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_process_finds_the_choice_in_the_cache() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let cache = CompileCache::new(folder.path(), 1 << 20);
        let ask = |question, answer| SettledChoices::default().get(question, &cache, || Ok(answer));
        assert_eq!([ask("tiles", 3)?, ask("tiles", 1)?, ask("rows", 1)?], [3, 3, 1]);
        Ok(())
    }
}
