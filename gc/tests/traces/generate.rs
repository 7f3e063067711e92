//! Seeded traces of a transformer that is trained or served. The seed picks its shape.

use fastrand::Rng;

use super::trace::{Event, Trace};

/// Makes a trace from a seed.
type Generator = fn(u64) -> Trace;

const KINDS: [(&str, Generator); 4] = [
    ("training-fixed-shapes", fixed_shapes),
    ("training-varying-lengths", varying_lengths),
    ("decoding-growing-cache", growing_cache),
    ("prefill-varying-lengths", prefill),
];

/// Three traces of each kind, with their names.
pub(crate) fn all() -> impl Iterator<Item = (String, Trace)> {
    KINDS.into_iter().flat_map(|(kind, generate)| {
        (1..=3).map(move |seed| (format!("{kind}-{seed}"), generate(seed)))
    })
}

struct Model {
    trace: Trace,
    random: Rng,
    layers: u64,
    heads: u64,
    /// The bytes of one token's activations.
    row: u64,
    /// The bytes of one token's activations within the feed-forward part.
    wide_row: u64,
    /// The bytes of one token's logits.
    logits_row: u64,
    /// The bytes of each of a layer's weights.
    weights: Vec<u64>,
}

impl Model {
    /// Starts a trace, in which `copies` of each weight have been allocated.
    fn new(seed: u64, copies: usize) -> Self {
        let mut random = Rng::with_seed(seed);
        let heads = random.u64(12..=32);
        let width = 64 * heads;
        let row = 2 * random.u64(1..=2) * width;
        let wide_row = row * random.u64(8..=12) / 3;
        let logits_row = row / width * random.u64(10_000..=32_000);
        let weights = [vec![row; 2], vec![width * row; 4], vec![width * wide_row; 3]].concat();
        let layers = random.u64(12..=24);
        let mut trace = Trace::default();
        for _ in 0..copies {
            trace.allocate(width * logits_row);
            (0..layers).flat_map(|_| &weights).for_each(|&bytes| _ = trace.allocate(bytes));
        }
        Self { trace, random, layers, heads, row, wide_row, logits_row, weights }
    }

    /// The bytes of what one layer computes, in order.
    fn activations(&self, batch: u64, length: u64, context: u64) -> [u64; 12] {
        let tokens = batch * length;
        let row = tokens * self.row;
        let wide = tokens * self.wide_row;
        let scores = 2 * tokens * self.heads * context;
        [4 * tokens, row, row, row, row, scores, scores, row, 4 * tokens, wide, wide, row]
    }

    /// Runs the steps, the first half of which are the warm-up.
    fn run(mut self, steps: u64, mut step: impl FnMut(&mut Self, u64)) -> Trace {
        for index in 0..steps {
            if index == steps / 2 {
                self.trace.events.push(Event::EndWarmUp);
            }
            step(&mut self, index);
            self.trace.events.push(Event::EndStep);
        }
        self.trace
    }

    /// The forward pass keeps most of what it computes, and the backward pass frees that as it makes
    /// the gradients.
    fn train(&mut self, batch: u64, length: u64) {
        let activations = self.activations(batch, length, length);
        let trace = &mut self.trace;
        let mut saved = Vec::new();
        for _ in 0..self.layers {
            for (index, &bytes) in activations.iter().enumerate() {
                let temporary = (index % 3 == 0).then(|| trace.allocate(bytes));
                saved.push((trace.allocate(bytes), bytes));
                temporary.into_iter().for_each(|it| trace.free(it));
            }
        }
        let logits = [(); 2].map(|()| trace.allocate(batch * length * self.logits_row));
        let mut flowing = trace.allocate(batch * length * self.row);
        logits.into_iter().for_each(|it| trace.free(it));
        let mut gradients = Vec::new();
        for layer in saved.chunks(activations.len()).rev() {
            let mut weights = self.weights.iter().rev();
            for &(block, bytes) in layer.iter().rev() {
                let next = trace.allocate(bytes);
                gradients.extend(weights.next().map(|&bytes| (trace.allocate(bytes), bytes)));
                trace.free(std::mem::replace(&mut flowing, next));
                trace.free(block);
            }
        }
        trace.free(flowing);
        for (gradient, bytes) in gradients {
            let update = trace.allocate(bytes);
            trace.free(update);
            trace.free(gradient);
        }
    }

    /// Runs every layer, keeping only each one's keys and values. Those are copied to longer blocks,
    /// which replace the ones in `cache`.
    fn infer(&mut self, batch: u64, length: u64, context: u64, cache: &mut Vec<usize>) {
        let mut earlier = std::mem::take(cache).into_iter();
        let mut recent = std::collections::VecDeque::new();
        for _ in 0..self.layers {
            for (index, bytes) in self.activations(batch, length, context).into_iter().enumerate() {
                recent.push_back(self.trace.allocate(bytes));
                if matches!(index, 3 | 4) {
                    cache.push(self.trace.allocate(batch * context * self.row));
                    earlier.next().into_iter().for_each(|it| self.trace.free(it));
                }
                if recent.len() > 3 {
                    recent.pop_front().into_iter().for_each(|it| self.trace.free(it));
                }
            }
        }
        recent.push_back(self.trace.allocate(batch * self.logits_row));
        recent.into_iter().for_each(|it| self.trace.free(it));
    }
}

fn fixed_shapes(seed: u64) -> Trace {
    let mut model = Model::new(seed, 3);
    let batch = model.random.u64(1..=8);
    let length = 128 << model.random.u64(0..=3);
    model.run(10, |model, _| model.train(batch, length))
}

fn varying_lengths(seed: u64) -> Trace {
    let mut model = Model::new(seed, 3);
    let batch = model.random.u64(2..=8);
    model.run(100, |model, _| {
        let length = model.random.u64(128..=1024);
        model.train(batch, length);
    })
}

fn growing_cache(seed: u64) -> Trace {
    let mut model = Model::new(seed, 1);
    let batch = model.random.u64(1..=8);
    let prompt = model.random.u64(1..=256);
    let mut cache = Vec::new();
    model.run(600, |model, step| model.infer(batch, 1, prompt + step, &mut cache))
}

fn prefill(seed: u64) -> Trace {
    Model::new(seed, 1).run(200, |model, _| {
        let length = model.random.u64(16..=1024);
        let mut cache = Vec::new();
        model.infer(1, length, length, &mut cache);
        cache.into_iter().for_each(|it| model.trace.free(it));
    })
}
