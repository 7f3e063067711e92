//! Continuous batching: requests join and leave a batch between the steps of one graph.

use std::collections::VecDeque;
use std::mem;

use anyhow::{Error, Result, ensure};
use ebbtide::{Array, LoadOptions, LoadedExecutable};

use crate::cache::{Cache, PAGE_TOKENS, pages_for};
use crate::graph::{self, Bounds};
use crate::model::{Choice, Model};
use crate::step::Step;

/// The most requests that may run at once.
const MAX_BATCH: usize = 64;
/// The rows that a step has for prompts, beyond one for each request. This bounds the temporaries,
/// and how long a new prompt delays the other requests' next tokens.
const PROMPT_ROWS: usize = 31;

/// Names a request among those of one [`Server`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(u64);

/// What a step has done for one request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    pub request: RequestId,
    /// The request's next token, or why it has failed.
    pub choice: Result<Choice>,
    /// Whether the request has ended with this, and given back its pages. A failure always ends it.
    pub is_last: bool,
}

struct Request {
    id: RequestId,
    /// The prompt, and the tokens that have been chosen since.
    tokens: Vec<u32>,
    /// How many of the tokens the cache holds. That is never all of them.
    cached: usize,
    /// How many more tokens may be generated.
    left: usize,
    /// The request's pages, in order of position. It has none while it waits.
    pages: Vec<usize>,
}

/// Generates tokens for many requests at once. [`Model::serve`] makes one.
///
/// Requests start in the order of their submission, each as soon as the batch has room and enough
/// pages are free for its whole length. Each gets the tokens and logits that it would get alone.
pub struct Server<'a> {
    model: &'a Model,
    cache: Cache,
    graph: LoadedExecutable,
    bounds: Bounds,
    waiting: VecDeque<Request>,
    running: Vec<Request>,
    /// The events that no step has returned yet. They outlast a step that fails.
    events: Vec<Event>,
    submitted: u64,
}

impl<'a> Server<'a> {
    pub(crate) fn new(model: &'a Model, batch: usize, pages: usize) -> Result<Self> {
        let Model { stream, config, .. } = model;
        ensure!(
            (1..=MAX_BATCH).contains(&batch),
            "the batch is {batch}, and must be from 1 to {MAX_BATCH}"
        );
        // The GPUs' kernels index a layer of the cache with 32 bits.
        let most = u32::MAX as usize / (PAGE_TOKENS * 2 * config.width);
        ensure!((1..=most).contains(&pages), "the cache has {pages} pages, and needs 1 to {most}");
        let bounds = Bounds {
            rows: batch + PROMPT_ROWS,
            picks: batch,
            pages: pages.min(config.context.div_ceil(PAGE_TOKENS)),
        };
        let cache = Cache::new(stream, config, pages)?;
        let graph = graph::build(model, &cache, bounds)?;
        let options = LoadOptions::new().devices([stream.device().clone()]);
        Ok(Self {
            model,
            cache,
            graph: stream.client().compile_and_load(&graph, options)?,
            bounds,
            waiting: VecDeque::new(),
            running: Vec::new(),
            events: Vec::new(),
            submitted: 0,
        })
    }

    /// Queues a request to continue `prompt`. It ends after `count` tokens, or after the end-of-text
    /// token if that comes sooner.
    pub fn submit(&mut self, prompt: &[u32], count: usize) -> Result<RequestId> {
        self.model.config.check_request(prompt, count)?;
        let needed = pages_for(prompt.len(), count);
        ensure!(
            needed <= self.cache.pages,
            "the prompt's {} tokens and {count} new ones need {needed} pages, and the cache has {}; \
             shorten the request, or give the cache more pages",
            prompt.len(),
            self.cache.pages
        );
        let id = RequestId(self.submitted);
        self.submitted += 1;
        let tokens = prompt.to_vec();
        self.waiting.push_back(Request { id, tokens, cached: 0, left: count, pages: Vec::new() });
        Ok(id)
    }

    /// Ends a request, which then has no further events. Does nothing if it has ended already.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|request| request.id != id);
        self.events.retain(|event| event.request != id);
        self.remove(id);
    }

    /// Whether every request has ended, and its last event has been returned.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty() && self.events.is_empty()
    }

    /// How many pages no request has.
    pub fn free_pages(&self) -> usize {
        self.cache.free_pages()
    }

    /// Views of a running request's keys and values, for each of its pages and within that for each
    /// layer. Each has the shape `[PAGE_TOKENS, 2, width]`. There are none if it is not running.
    ///
    /// Until the request ends, any stream may read or change them between steps. If such a change
    /// fails, the next step fails this request and no other.
    pub fn pages_of(&self, id: RequestId) -> Result<Vec<Array>> {
        let request = self.running.iter().find(|request| request.id == id);
        let mut views = Vec::new();
        for &page in request.iter().flat_map(|request| &request.pages) {
            views.extend(self.cache.views(page)?);
        }
        Ok(views)
    }

    /// Starts the requests that there is room for, executes the graph once, and waits for it. Each
    /// running request gets a token, unless some of its prompt is still left to read.
    ///
    /// A request's own failure is an event. An error is a failure of the whole step, such as a lack
    /// of memory. After one, the next step fails the requests whose pages were spoilt, and tries
    /// the others again.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        self.clear_failures()?;
        self.admit();
        if !self.running.is_empty() {
            self.advance()?;
        }
        Ok(mem::take(&mut self.events))
    }

    /// Takes a request out of the batch, and frees its pages.
    fn remove(&mut self, id: RequestId) {
        for request in self.running.extract_if(.., |request| request.id == id) {
            self.cache.give_back(request.pages);
        }
    }

    /// Fails the owner of each page that is marked as failed, and then overwrites those pages. The
    /// graph uses the whole cache, so one mark that was left would fail it for every request.
    fn clear_failures(&mut self) -> Result<()> {
        for (page, cause) in self.cache.failed_pages()? {
            if let Some(owner) = self.running.iter().find(|it| it.pages.contains(&page)) {
                let request = owner.id;
                let error = Error::new(cause).context("the request's keys and values are lost");
                self.events.push(Event { request, choice: Err(error), is_last: true });
                self.remove(request);
            }
            self.cache.wipe(&self.model.stream, page)?;
        }
        Ok(())
    }

    fn admit(&mut self) {
        while self.running.len() < self.bounds.picks
            && let Some(next) = self.waiting.front_mut()
            && let Some(pages) = self.cache.take(pages_for(next.tokens.len(), next.left))
        {
            next.pages = pages;
            self.running.extend(self.waiting.pop_front());
        }
    }

    fn advance(&mut self) -> Result<()> {
        // Every request gets one row, and the oldest prompts get the rows that are left.
        let mut spare_rows = self.bounds.rows - self.running.len();
        let mut step = Step::new(self.bounds);
        let mut ends = Vec::new();
        for Request { tokens, cached, pages, .. } in &self.running {
            let extra_rows = spare_rows.min(tokens.len() - cached - 1);
            spare_rows -= extra_rows;
            let end = cached + 1 + extra_rows;
            step.add(tokens, pages, *cached..end);
            ends.push(end);
        }
        let mut choices = step.run(self.model, &self.graph)?.into_iter();

        let mut ended = Vec::new();
        for (request, end) in self.running.iter_mut().zip(ends) {
            request.cached = end;
            if end < request.tokens.len() {
                continue;
            }
            let choice = choices.next().expect("the row of a request's last token is picked");
            let token = choice.as_ref().ok().map(|choice| choice.token);
            request.tokens.extend(token);
            request.left -= 1;
            let is_last =
                request.left == 0 || token.is_none() || token == self.model.config.end_of_text;
            ended.extend(is_last.then_some(request.id));
            self.events.push(Event { request: request.id, choice, is_last });
        }
        ended.into_iter().for_each(|id| self.remove(id));
        Ok(())
    }
}
