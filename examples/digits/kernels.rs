//! The network's kernels. The CPU's versions are here, Vulkan's are in `kernels.wgsl`, and CUDA's
//! are in `kernels.cu`.
//!
//! A launch covers a number of *items*, which the CPU backend divides among threads. Each call of a
//! kernel gets a range of items, the whole of each array that it only reads, and those items' share
//! of each array that it writes.

use std::ops::Range;

use ebbtide::{Client, Kernel, Result, Source};

use crate::data::CLASSES;

pub(crate) struct Kernels {
    pub(crate) product: Kernel,
    pub(crate) activate: Kernel,
    pub(crate) cross_entropy: Kernel,
    pub(crate) mask: Kernel,
    pub(crate) update: Kernel,
}

impl Kernels {
    /// Loads each kernel from whichever of its three sources the client's backend can run.
    pub(crate) fn load(client: &Client) -> Result<Self> {
        let load = |on_cpu: Source, name| {
            // SAFETY: the network launches each kernel with arrays of the sizes that it indexes.
            let cuda = unsafe { Source::cuda(include_str!("kernels.cu")) };
            let wgsl = Source::wgsl(include_str!("kernels.wgsl"));
            client.kernel_from([on_cpu, wgsl.entry(name), cuda.entry(name)])
        };
        macro_rules! kernels {
            ($($name:ident),*) => {
                Self {$(
                    $name: load(Source::closure(stringify!($name), $name), stringify!($name))?
                ),*}
            };
        }
        Ok(kernels!(product, activate, cross_entropy, mask, update))
    }
}

/// A matrix product, with one item for each element of `out`. Each operand has two strides, `down`
/// between its rows and `across` between its columns, so that it can be read transposed.
#[expect(clippy::too_many_arguments)]
fn product(
    items: Range<usize>,
    a: &[f32],
    b: &[f32],
    out: &mut [f32],
    inner: u32,
    columns: u32,
    a_down: u32,
    a_across: u32,
    b_down: u32,
    b_across: u32,
) {
    for (item, out) in items.zip(out) {
        let row = item as u32 / columns;
        let column = item as u32 % columns;
        let term = |k| {
            a[(row * a_down + k * a_across) as usize] * b[(k * b_down + column * b_across) as usize]
        };
        *out = (0..inner).map(term).sum();
    }
}

/// Adds `bias` to each row of `x`, and raises each element to at least `floor`.
fn activate(items: Range<usize>, bias: &[f32], x: &mut [f32], floor: f32, columns: u32) {
    items.zip(x).for_each(|(item, x)| *x = floor.max(*x + bias[item % columns as usize]));
}

/// The softmax cross-entropy, with one item for each row. It writes the row's loss to `losses`, and
/// overwrites its scores with the gradient of that loss times `weight`.
fn cross_entropy(
    rows: Range<usize>,
    labels: &[u32],
    scores: &mut [f32],
    losses: &mut [f32],
    weight: f32,
) {
    for ((&label, scores), loss) in labels[rows].iter().zip(scores.chunks_mut(CLASSES)).zip(losses)
    {
        let top = scores.iter().copied().fold(f32::MIN, f32::max);
        let log_total = top + scores.iter().map(|score| (score - top).exp()).sum::<f32>().ln();
        *loss = log_total - scores[label as usize];
        for (class, score) in (0..).zip(scores) {
            *score = ((*score - log_total).exp() - f32::from(class == label)) * weight;
        }
    }
}

/// The backward pass of a ReLU: zeroes the gradient `slope` wherever the output was not positive.
fn mask(items: Range<usize>, active: &[f32], slope: &mut [f32]) {
    active[items].iter().zip(slope).for_each(|(active, slope)| *slope *= f32::from(*active > 0.0));
}

/// Moves `values` against their gradient, by the learning rate.
fn update(items: Range<usize>, gradient: &[f32], values: &mut [f32], rate: f32) {
    gradient[items].iter().zip(values).for_each(|(gradient, value)| *value -= rate * gradient);
}
