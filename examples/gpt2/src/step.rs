//! One execution of the graph: its inputs, and the tokens that its logits choose.

use std::ops::Range;

use anyhow::{Result, ensure};
use ebbtide::{LoadedExecutable, Scalar};

use crate::cache::PAGE_TOKENS;
use crate::graph::Bounds;
use crate::model::{Choice, Model};

/// The rows of one step. `graph.rs` says what rows and picks are.
pub(crate) struct Step {
    bounds: Bounds,
    tokens: Vec<u32>,
    positions: Vec<u32>,
    slots: Vec<u32>,
    tables: Vec<u32>,
    picked: Vec<u32>,
}

impl Step {
    pub(crate) fn new(bounds: Bounds) -> Self {
        Self {
            bounds,
            tokens: Vec::new(),
            positions: Vec::new(),
            slots: Vec::new(),
            tables: Vec::new(),
            picked: Vec::new(),
        }
    }

    /// Adds a row for each of the `positions` of a request that has these `tokens` and `pages`. The
    /// row of its last token is picked.
    pub(crate) fn add(&mut self, tokens: &[u32], pages: &[usize], positions: Range<usize>) {
        for position in positions {
            if position + 1 == tokens.len() {
                self.picked.push(self.tokens.len() as u32);
            }
            let slot = pages[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
            self.tokens.push(tokens[position]);
            self.positions.push(position as u32);
            self.slots.push(slot as u32);
            self.tables.extend(pages.iter().map(|page| (page * PAGE_TOKENS) as u32));
            self.tables.resize(self.tokens.len() * self.bounds.pages, 0);
        }
    }

    /// Executes `graph` and waits for it. Returns the outcome for each pick, in order.
    pub(crate) fn run(
        self,
        model: &Model,
        graph: &LoadedExecutable,
    ) -> Result<Vec<Result<Choice>>> {
        let Model { stream, config, weights, .. } = model;
        let Bounds { rows, pages, .. } = self.bounds;
        // A kernel that looked the tokens up would need every part of the embedding on the device.
        let embeddings = stream.empty::<f32>([rows, config.width])?;
        for (row, token) in self.tokens.iter().map(|&it| it as usize).enumerate() {
            let part = &weights.embedding[token / weights.part_rows];
            stream.copy(&part.row(token % weights.part_rows)?, &embeddings.row(row)?)?;
        }
        let put_padded = |mut numbers: Vec<u32>, shape: &[usize]| {
            numbers.resize(shape.iter().product(), 0);
            stream.put(&numbers, shape)
        };
        let picks = self.picked.len();
        let args = [
            &embeddings,
            &put_padded(self.positions, &[rows])?,
            &put_padded(self.slots, &[rows])?,
            &put_padded(self.tables, &[rows, pages])?,
            &put_padded(self.picked, &[self.bounds.picks])?,
        ];
        let scalars = [self.tokens.len(), picks].map(|it| Scalar::new(it as u32));
        let execution = stream.execute_with(graph, &args, &scalars)?;
        // A step with no picks has no logits to read, but its failure must still be noticed.
        execution.outputs[0].block_until_ready()?;
        let logits = execution.outputs[0].slice(..config.vocabulary * picks)?.to_vec::<f32>()?;
        Ok((0..picks).map(|pick| choose(logits[pick..].iter().copied().step_by(picks))).collect())
    }
}

/// The first of the tokens that have the greatest logit.
fn choose(logits: impl Iterator<Item = f32>) -> Result<Choice> {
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
    Ok(best)
}
