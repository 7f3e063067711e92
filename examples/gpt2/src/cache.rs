//! The paged KV cache, and the list of its free pages.

use ebbtide::ErrorKind::{Interrupted, WouldDeadlock};
use ebbtide::{Array, Result, Stream};

use crate::config::Config;

/// The positions whose keys and values one page holds. The GPUs' kernels have the same number.
pub const PAGE_TOKENS: usize = 16;

/// The pages that a request takes if its prompt has `prompt_tokens` tokens and it asks for `count`
/// more.
pub fn pages_for(prompt_tokens: usize, count: usize) -> usize {
    // The last token never goes through the model, so it needs no room.
    prompt_tokens.saturating_add(count).saturating_sub(1).div_ceil(PAGE_TOKENS)
}

/// Waits for the work that writes `arrays`, and returns its failure. An error is one of the wait
/// itself, which says nothing of the arrays.
fn failure_of(arrays: &[Array]) -> Result<Option<ebbtide::Error>> {
    match arrays.iter().try_for_each(Array::block_until_ready) {
        Err(error) if matches!(error.kind(), Interrupted | WouldDeadlock) => Err(error),
        outcome => Ok(outcome.err()),
    }
}

/// The keys and values of all requests. A page has the same number in every layer.
pub(crate) struct Cache {
    /// Each layer's array, of shape `[page, slot, key or value, width]`. The layers do not share
    /// one, since an array is spilled whole.
    pub(crate) layers: Vec<Array>,
    pub(crate) pages: usize,
    free: Vec<usize>,
}

impl Cache {
    pub(crate) fn new(stream: &Stream, config: &Config, pages: usize) -> Result<Self> {
        let layer = |_| stream.zeros::<f32>([pages, PAGE_TOKENS, 2, config.width]);
        let layers = (0..config.layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { layers, pages, free: (0..pages).collect() })
    }

    pub(crate) fn free_pages(&self) -> usize {
        self.free.len()
    }

    /// Takes `count` pages off the free list, if it has that many.
    pub(crate) fn take(&mut self, count: usize) -> Option<Vec<usize>> {
        let left = self.free.len().checked_sub(count)?;
        Some(self.free.split_off(left))
    }

    /// Puts pages back on the free list. They keep their contents, which the next owner overwrites
    /// before it reads them.
    pub(crate) fn give_back(&mut self, pages: Vec<usize>) {
        self.free.extend(pages);
    }

    /// A view of `page` in each layer.
    pub(crate) fn views(&self, page: usize) -> Result<Vec<Array>> {
        self.layers.iter().map(|layer| layer.row(page)).collect()
    }

    /// Waits for the work that writes the cache. Returns each page for which that work has failed,
    /// with the cause.
    pub(crate) fn failed_pages(&self) -> Result<Vec<(usize, ebbtide::Error)>> {
        let mut failed = Vec::new();
        if failure_of(&self.layers)?.is_some() {
            for page in 0..self.pages {
                failed.extend(failure_of(&self.views(page)?)?.map(|cause| (page, cause)));
            }
        }
        Ok(failed)
    }

    /// Overwrites a page, which clears the marks that a failure has left on it.
    pub(crate) fn wipe(&self, stream: &Stream, page: usize) -> Result<()> {
        self.views(page)?.iter().try_for_each(|view| stream.fill(view, 0f32).map(drop))
    }
}
