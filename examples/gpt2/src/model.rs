//! A model on a device, and generation for a single prompt.

use anyhow::Result;
use ebbtide::Stream;

use crate::cache::pages_for;
use crate::config::Config;
use crate::kernels::Kernels;
use crate::server::Server;
use crate::weights::Weights;

/// A model on a device.
pub struct Model {
    pub(crate) stream: Stream,
    pub(crate) config: Config,
    pub(crate) kernels: Kernels,
    pub(crate) weights: Weights,
}

impl Model {
    pub(crate) fn new(stream: &Stream, config: Config, weights: Weights) -> Result<Self> {
        let kernels = Kernels::load(stream.client())?;
        // Wait for the weights' uploads, so that their time does not count towards the first token.
        stream.synchronize()?;
        Ok(Self { stream: stream.clone(), config, kernels, weights })
    }

    /// The size of the model's weights.
    pub fn size_in_bytes(&self) -> usize {
        self.weights.size_in_bytes()
    }

    /// Returns an iterator that continues `prompt` with the likeliest next token. It ends after
    /// `count` tokens, or after the end-of-text token if that comes sooner.
    pub fn generate(&self, prompt: &[u32], count: usize) -> Result<Generation<'_>> {
        self.config.check_request(prompt, count)?;
        let mut server = self.serve(1, pages_for(prompt.len(), count))?;
        server.submit(prompt, count)?;
        Ok(Generation { server: Some(server) })
    }

    /// Returns a server that runs up to `batch` requests at once, from 1 to 64. They share a cache
    /// of this many `pages`, of which [`pages_for`] says how many each takes.
    pub fn serve(&self, batch: usize, pages: usize) -> Result<Server<'_>> {
        Server::new(self, batch, pages)
    }
}

/// A generated token, and the logit that it won with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub token: u32,
    pub logit: f32,
}

/// The tokens of [`Model::generate`], each computed when it is asked for. An error ends them.
pub struct Generation<'a> {
    /// A server that has only this request. It is dropped when the request ends.
    server: Option<Server<'a>>,
}

impl Iterator for Generation<'_> {
    type Item = Result<Choice>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut server = self.server.take()?;
        // A long prompt takes several steps, and only the last of them has an event.
        loop {
            match server.step().map(|mut events| events.pop()) {
                Ok(None) => {}
                Ok(Some(event)) => {
                    self.server = (!event.is_last).then_some(server);
                    return Some(event.choice);
                }
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
