//! The transformer, as kernel launches on one stream.
//!
//! Each temporary array is dropped while the kernels that use it may still be queued, and the
//! runtime keeps its memory until they are done with it. Results are read back only once for each
//! token, as its logits.

use std::ops::Range;

use anyhow::ensure;
use ebbtide::{Array, Result, Stream};

use crate::config::Config;
use crate::kernels::Kernels;
use crate::weights::{Affine, Block, Weights};

/// The most tokens of a prompt that go through the layers at once. This bounds the temporaries.
const BATCH: usize = 32;

/// A model on a device.
pub struct Model {
    stream: Stream,
    config: Config,
    kernels: Kernels,
    weights: Weights,
}

/// A layer's keys and values, with a row for each position.
struct Cache {
    keys: Array,
    values: Array,
}

fn rows(matrix: &Array) -> usize {
    matrix.shape()[0]
}

impl Model {
    pub(crate) fn new(stream: &Stream, config: Config, weights: Weights) -> anyhow::Result<Self> {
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
    pub fn generate(&self, prompt: &[u32], count: usize) -> anyhow::Result<Generation<'_>> {
        self.config.check_request(prompt, count)?;
        // The last token never goes through the model, so the caches need no row for it.
        let empty = || self.stream.empty::<f32>([prompt.len() + count - 1, self.config.width]);
        let cache = |_| Ok(Cache { keys: empty()?, values: empty()? });
        let caches = (0..self.config.layers).map(cache).collect::<Result<_>>()?;
        Ok(Generation { model: self, caches, cached: 0, unread: prompt.to_vec(), left: count })
    }

    /// Adds `addend` to `x`, or to each of its rows.
    fn add(&self, addend: &Array, x: &Array) -> Result<()> {
        self.stream.launch(&self.kernels.add, x.size(), (addend, x, addend.size() as u32)).map(drop)
    }

    fn product(&self, x: &Array, weight: &Array, out: &Array) -> Result<()> {
        let args = (x, weight, out, weight.shape()[1] as u32, rows(weight) as u32);
        self.stream.launch(&self.kernels.product, out.size(), args).map(drop)
    }

    /// Applies a linear layer to `x`, but computes only the range `outputs` of its outputs.
    fn project(&self, layer: &Affine, outputs: Range<usize>, x: &Array, out: &Array) -> Result<()> {
        self.product(x, &layer.weight.slice(outputs.clone())?, out)?;
        self.add(&layer.bias.slice(outputs)?, out)
    }

    fn linear(&self, layer: &Affine, x: &Array) -> Result<Array> {
        let out = self.stream.empty::<f32>([rows(x), rows(&layer.weight)])?;
        self.project(layer, 0..rows(&layer.weight), x, &out)?;
        Ok(out)
    }

    fn normalize(&self, layer: &Affine, x: &Array) -> Result<Array> {
        let Config { width, epsilon, .. } = self.config;
        let out = self.stream.empty::<f32>(x.shape())?;
        let args = (x, &layer.weight, &layer.bias, &out, width as u32, epsilon);
        self.stream.launch(&self.kernels.normalize, rows(x), args)?;
        Ok(out)
    }

    /// Returns a row for each token: the sum of its embedding and that of its position in `at`.
    fn embed(&self, tokens: &[u32], at: Range<usize>) -> Result<Array> {
        let Weights { embedding, part_rows, positions, .. } = &self.weights;
        let x = self.stream.copy_of(&positions.slice(at)?)?;
        for (index, token) in tokens.iter().map(|&it| it as usize).enumerate() {
            let part = &embedding[token / part_rows];
            let row = token % part_rows;
            self.add(&part.row(row)?, &x.row(index)?)?;
        }
        Ok(x)
    }

    /// Computes attention for the rows of `x`, which are at the positions `at`. Their keys and
    /// values are written to `cache`.
    fn attend(&self, block: &Block, cache: &Cache, x: &Array, at: Range<usize>) -> Result<Array> {
        let Self { stream, kernels, .. } = self;
        let Config { width, heads, .. } = self.config;
        let queries = stream.empty::<f32>(x.shape())?;
        let keys = cache.keys.slice(at.clone())?;
        let values = cache.values.slice(at.clone())?;
        for (third, out) in [&queries, &keys, &values].into_iter().enumerate() {
            self.project(&block.attention_in, third * width..(third + 1) * width, x, out)?;
        }

        let scores = stream.empty::<f32>([at.len(), heads, at.end])?;
        let mixed = stream.empty::<f32>(x.shape())?;
        let [each, heads, first, seen] =
            [width / heads, heads, at.start, at.end].map(|it| it as u32);
        let args = (&queries, &cache.keys, &scores, heads, each, seen, first);
        stream.launch(&kernels.score, scores.size(), args)?;
        stream.launch(&kernels.softmax, scores.size() / at.end, (&scores, seen))?;
        let args = (&scores, &cache.values, &mixed, heads, each, seen);
        stream.launch(&kernels.mix_values, mixed.size(), args)?;
        self.linear(&block.attention_out, &mixed)
    }

    /// Runs `tokens` through the layers, where the caches already hold `cached` earlier tokens.
    /// Returns the last token's row of the result.
    fn advance(&self, caches: &[Cache], cached: usize, tokens: &[u32]) -> Result<Array> {
        let at = cached..cached + tokens.len();
        let x = self.embed(tokens, at.clone())?;
        for (block, cache) in self.weights.blocks.iter().zip(caches) {
            let normal = self.normalize(&block.attention_norm, &x)?;
            self.add(&self.attend(block, cache, &normal, at.clone())?, &x)?;
            let hidden = self.linear(&block.mlp_in, &self.normalize(&block.mlp_norm, &x)?)?;
            self.stream.launch(&self.kernels.gelu, hidden.size(), &hidden)?;
            self.add(&self.linear(&block.mlp_out, &hidden)?, &x)?;
        }
        x.slice(tokens.len() - 1..)
    }

    /// Returns the score of every token in the vocabulary as the next one. This waits for the
    /// device.
    fn logits(&self, row: &Array) -> Result<Vec<f32>> {
        let Weights { embedding, part_rows, final_norm, .. } = &self.weights;
        let normal = self.normalize(final_norm, row)?;
        let logits = self.stream.empty::<f32>([self.config.vocabulary])?;
        for (first, part) in (0..).step_by(*part_rows).zip(embedding) {
            self.product(&normal, part, &logits.slice(first..first + rows(part))?)?;
        }
        logits.to_vec()
    }
}

/// A generated token, and the logit that it won with.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub token: u32,
    pub logit: f32,
}

/// The tokens of [`Model::generate`], each computed when it is asked for. An error ends them.
pub struct Generation<'a> {
    model: &'a Model,
    caches: Vec<Cache>,
    /// How many positions the caches hold.
    cached: usize,
    /// The tokens that have not been through the model yet: at first the prompt, and then the
    /// latest choice. It is never empty.
    unread: Vec<u32>,
    /// How many more tokens may be generated.
    left: usize,
}

impl Generation<'_> {
    fn choose(&mut self) -> anyhow::Result<Choice> {
        let mut last = None;
        for batch in self.unread.chunks(BATCH) {
            last = Some(self.model.advance(&self.caches, self.cached, batch)?);
            self.cached += batch.len();
        }
        let logits = self.model.logits(&last.expect("there is an unread token"))?;
        let mut best = Choice { token: 0, logit: f32::MIN };
        for (token, logit) in (0..).zip(logits) {
            ensure!(
                logit.is_finite(),
                "token {token} got a logit of {logit}, so the weights are damaged; get them again"
            );
            if logit > best.logit {
                best = Choice { token, logit };
            }
        }
        self.unread = vec![best.token];
        Ok(best)
    }
}

impl Iterator for Generation<'_> {
    type Item = anyhow::Result<Choice>;

    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        let choice = self.choose();
        if !choice.as_ref().is_ok_and(|it| Some(it.token) != self.model.config.end_of_text) {
            self.left = 0;
        }
        Some(choice)
    }
}
