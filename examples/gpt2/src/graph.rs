//! The transformer as one graph, which serves every step of a server.
//!
//! A step has a *row* for each token that goes through the layers, whichever request it is of. A
//! row is *picked* if it is its request's latest, and only those get logits. The numbers of rows and
//! of picks are scalars of the call. The graph holds the weights and the cache, and copies neither.

use ebbtide::{Graph, Result, Symbol, Value};

use crate::cache::{Cache, PAGE_TOKENS};
use crate::config::Config;
use crate::kernels::Kernels;
use crate::model::Model;
use crate::weights::{Affine, Block, Weights};

/// The most that a step may have of each thing. The graph's memory is planned for these.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub(crate) rows: usize,
    pub(crate) picks: usize,
    /// The pages of one request.
    pub(crate) pages: usize,
}

/// A number of rows that each call gives, and the greatest that it may be.
#[derive(Clone)]
struct Count {
    now: Symbol,
    most: usize,
}

/// A temporary with room for the greatest number of rows. Kernels read it whole, and write it
/// through a view of the rows that are in use.
struct Matrix {
    whole: Value,
    rows: Count,
    width: usize,
}

impl Matrix {
    /// The number of elements that are in use.
    fn size(&self) -> Symbol {
        &self.rows.now * self.width
    }

    /// The view for a launch that has an item for each element.
    fn elements(&self) -> Result<Value> {
        self.whole.reshape([self.whole.size()])?.slice_at(0, self.size())
    }

    /// The view for a launch that has an item for each row.
    fn in_rows(&self) -> Result<Value> {
        self.whole.slice_at(0, &self.rows.now)
    }
}

struct Builder<'a> {
    graph: Graph,
    config: &'a Config,
    kernels: &'a Kernels,
    /// Each row's position in its request.
    positions: Value,
    /// The slot of the cache that each row's key and value go to.
    slots: Value,
    /// For each row, the first slot of each of its request's pages.
    tables: Value,
}

impl Builder<'_> {
    fn matrix(&mut self, rows: &Count, width: usize) -> Result<Matrix> {
        let whole = self.graph.temporary::<f32>([rows.most, width])?;
        Ok(Matrix { whole, rows: rows.clone(), width })
    }

    fn add(&mut self, addend: &Value, x: &Matrix) -> Result<()> {
        self.graph.launch_sized(&self.kernels.add, x.size(), (addend, &x.elements()?));
        Ok(())
    }

    /// Returns the rows of `table` that the first `count` of `indices` name.
    fn gather(&mut self, table: &Value, indices: &Value, count: &Count) -> Result<Matrix> {
        let out = self.matrix(count, table.shape()[1])?;
        let args = (indices, table, &out.elements()?, out.width as u32);
        self.graph.launch_sized(&self.kernels.gather, out.size(), args);
        Ok(out)
    }

    /// Multiplies `weight` by the transpose of `x`, into the start of the vector `out`.
    fn product(&mut self, x: &Matrix, weight: &Value, out: &Value) -> Result<()> {
        let size = &x.rows.now * weight.shape()[0];
        let args = (&x.whole, weight, &out.slice_at(0, &size)?, x.width as u32, &x.rows.now);
        self.graph.launch_sized(&self.kernels.product, size, args);
        Ok(())
    }

    fn linear(&mut self, layer: &Affine, x: &Matrix) -> Result<Matrix> {
        let weight = self.graph.hold(&layer.weight);
        let bias = self.graph.hold(&layer.bias);
        let out = self.matrix(&x.rows, bias.size())?;
        let transposed = self.graph.temporary::<f32>([out.whole.size()])?;
        self.product(x, &weight, &transposed)?;
        let args = (&transposed, &bias, &out.elements()?, out.width as u32, &x.rows.now);
        self.graph.launch_sized(&self.kernels.transpose_add, out.size(), args);
        Ok(out)
    }

    fn normalize(&mut self, layer: &Affine, x: &Matrix) -> Result<Matrix> {
        let gain = self.graph.hold(&layer.weight);
        let bias = self.graph.hold(&layer.bias);
        let out = self.matrix(&x.rows, x.width)?;
        let args = (&x.whole, &gain, &bias, &out.in_rows()?, x.width as u32, self.config.epsilon);
        self.graph.launch_sized(&self.kernels.normalize, &x.rows.now, args);
        Ok(out)
    }

    /// Computes attention for rows that each have a query, a key and a value. The keys and values
    /// are stored in `cache` first, so a row sees the earlier rows of its request in the same step.
    fn attend(&mut self, projected: &Matrix, cache: &Value) -> Result<Matrix> {
        let Config { width, heads, .. } = *self.config;
        let rows = &projected.rows;
        let span = self.tables.shape()[1] * PAGE_TOKENS;
        let head_rows = Count { now: &rows.now * heads, most: rows.most * heads };
        let scores = self.matrix(&head_rows, span)?;
        let mixed = self.matrix(rows, width)?;

        let Self { graph, kernels, positions, slots, tables, .. } = self;
        let [each, heads, span] = [width / heads, heads, span].map(|it| it as u32);
        let args = (&*slots, &projected.whole, cache, width as u32, &rows.now);
        graph.launch(&kernels.store, cache.shape()[0] * PAGE_TOKENS, args);
        let out = scores.elements()?;
        let args = (&*positions, &*tables, &projected.whole, cache, &out, heads, each, span);
        graph.launch_sized(&kernels.score, scores.size(), args);
        let args = (&*positions, &scores.in_rows()?, heads, span);
        graph.launch_sized(&kernels.softmax, head_rows.now, args);
        let out = mixed.elements()?;
        let args = (&*positions, &*tables, &scores.whole, cache, &out, heads, each, span);
        graph.launch_sized(&kernels.mix_values, mixed.size(), args);
        Ok(mixed)
    }

    /// Updates `x` with one block of the transformer.
    fn block(&mut self, block: &Block, cache: &Value, x: &Matrix) -> Result<()> {
        let normal = self.normalize(&block.attention_norm, x)?;
        let projected = self.linear(&block.attention_in, &normal)?;
        let mixed = self.attend(&projected, cache)?;
        let change = self.linear(&block.attention_out, &mixed)?;
        self.add(&change.whole, x)?;

        let normal = self.normalize(&block.mlp_norm, x)?;
        let hidden = self.linear(&block.mlp_in, &normal)?;
        self.graph.launch_sized(&self.kernels.gelu, hidden.size(), &hidden.elements()?);
        let change = self.linear(&block.mlp_out, &hidden)?;
        self.add(&change.whole, x)
    }

    /// Returns the logits of the rows of `x`, as a vector of shape `[token, row]` with room to spare.
    fn logits(&mut self, weights: &Weights, x: &Matrix) -> Result<Value> {
        let normal = self.normalize(&weights.final_norm, x)?;
        let logits = self.graph.temporary::<f32>([self.config.vocabulary * x.rows.most])?;
        for (first, part) in (0..).step_by(weights.part_rows).zip(&weights.embedding) {
            let part = self.graph.hold(part);
            let out = logits.slice_at(&x.rows.now * first, part.shape()[0] * x.rows.most)?;
            self.product(&normal, &part, &out)?;
        }
        Ok(logits)
    }
}

/// Builds the graph.
///
/// Its scalars are the numbers of rows and of picks. Its parameters are the rows' token embeddings,
/// positions, slots and page tables, and then the indices of the picked rows. Its result starts
/// with the logits, in the shape `[token, pick]`.
pub(crate) fn build(model: &Model, cache: &Cache, bounds: Bounds) -> Result<Graph> {
    let Model { config, kernels, weights, .. } = model;
    let mut graph = Graph::new("gpt2 step");
    let rows = Count { now: graph.integer(0..=bounds.rows as i64)?, most: bounds.rows };
    let picks = Count { now: graph.integer(0..=bounds.picks as i64)?, most: bounds.picks };
    let embeddings = graph.parameter::<f32>([bounds.rows, config.width])?;
    let positions = graph.parameter::<u32>([bounds.rows])?;
    let slots = graph.parameter::<u32>([bounds.rows])?;
    let tables = graph.parameter::<u32>([bounds.rows, bounds.pages])?;
    let picked = graph.parameter::<u32>([bounds.picks])?;
    let position_table = graph.hold(&weights.positions);

    let mut builder =
        Builder { graph, config, kernels, positions: positions.clone(), slots, tables };
    let x = builder.gather(&position_table, &positions, &rows)?;
    builder.add(&embeddings, &x)?;
    for (block, layer) in weights.blocks.iter().zip(&cache.layers) {
        let layer = builder.graph.hold_mut(layer);
        builder.block(block, &layer, &x)?;
    }
    let latest = builder.gather(&x.whole, &picked, &picks)?;
    let logits = builder.logits(weights, &latest)?;
    builder.graph.result(&logits);
    Ok(builder.graph)
}
