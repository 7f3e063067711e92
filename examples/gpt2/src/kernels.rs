//! The model's kernels. The CPU's versions are here, Vulkan's are in `kernels.wgsl`, and CUDA's are
//! in `kernels.cu`.
//!
//! A launch covers a number of *items*, which the CPU backend divides among threads. Each call of a
//! kernel gets a range of items, the whole of each array that it only reads, and those items' share
//! of each array that it writes.

use std::ops::Range;

use ebbtide::{Client, Kernel, Result, Source};

macro_rules! kernels {
    ($($name:ident),*) => {
        pub(crate) struct Kernels {
            $(pub(crate) $name: Kernel),*
        }

        impl Kernels {
            pub(crate) fn load(client: &Client) -> Result<Self> {
                Ok(Self {
                    $($name: load(
                        client,
                        stringify!($name),
                        Source::closure(stringify!($name), $name),
                    )?),*
                })
            }
        }
    };
}

kernels!(add, product, normalize, gelu, score, softmax, mix_values);

/// Loads a kernel from whichever of its three sources the client's backend can run.
fn load(client: &Client, name: &str, on_cpu: Source) -> Result<Kernel> {
    client.kernel_from([
        on_cpu,
        Source::wgsl(include_str!("kernels.wgsl")).entry(name),
        // SAFETY: the kernels stay within their arrays, because the model takes the sizes that it
        // passes from the arrays, or from the settings that the arrays were checked against. Each
        // row of a matrix is a multiple of 16 bytes, as the loads of `float4` require.
        unsafe { Source::cuda(include_str!("kernels.cu")) }.entry(name),
    ])
}

/// The `index`th run of `length` elements.
fn run(array: &[f32], index: usize, length: usize) -> &[f32] {
    &array[index * length..][..length]
}

/// The dot product. It keeps 16 separate sums, which lets the compiler use SIMD instructions.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<16>();
    let (b, b_rest) = b.as_chunks::<16>();
    let mut lanes = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane]);
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

/// Adds `addend`, which has `period` elements, to each run of `period` elements in `x`.
fn add(items: Range<usize>, addend: &[f32], x: &mut [f32], period: u32) {
    let addends = addend[items.start % period as usize..].iter().chain(addend.iter().cycle());
    x.iter_mut().zip(addends).for_each(|(x, addend)| *x += addend);
}

/// Multiplies `x` by the transpose of `weight`, with one item for each element of `out`.
fn product(
    items: Range<usize>,
    x: &[f32],
    weight: &[f32],
    out: &mut [f32],
    inputs: u32,
    outputs: u32,
) {
    let inputs = inputs as usize;
    let outputs = outputs as usize;
    for (item, out) in items.zip(out) {
        *out = dot(run(x, item / outputs, inputs), run(weight, item % outputs, inputs));
    }
}

/// Layer normalisation, with one item for each row.
fn normalize(
    rows: Range<usize>,
    x: &[f32],
    gain: &[f32],
    bias: &[f32],
    out: &mut [f32],
    width: u32,
    epsilon: f32,
) {
    for (row, out) in rows.zip(out.chunks_mut(width as usize)) {
        let x = run(x, row, out.len());
        let mean = x.iter().sum::<f32>() / width as f32;
        let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / width as f32;
        let scale = (variance + epsilon).sqrt().recip();
        for (column, out) in out.iter_mut().enumerate() {
            *out = (x[column] - mean) * scale * gain[column] + bias[column];
        }
    }
}

/// GELU's approximation by tanh, written as the sigmoid that it equals.
fn gelu(_: Range<usize>, x: &mut [f32]) {
    for x in x {
        *x /= 1.0 + (-1.595_769 * (*x + 0.044_715 * x.powi(3))).exp();
    }
}

/// Computes attention scores, with one item for each element of `out`, whose shape is `[query,
/// head, position]`.
///
/// Each head has `each` columns, and there are keys for `seen` positions. Query 0 is at position
/// `first`. A key at a later position than its query gets a score so low that softmax ignores it.
#[expect(clippy::too_many_arguments)]
fn score(
    items: Range<usize>,
    queries: &[f32],
    keys: &[f32],
    out: &mut [f32],
    heads: u32,
    each: u32,
    seen: u32,
    first: u32,
) {
    let [heads, each, seen, first] = [heads, each, seen, first].map(|it| it as usize);
    for (item, out) in items.zip(out) {
        let row = item / seen;
        let position = item % seen;
        let query = run(queries, row, each);
        let key = run(keys, position * heads + row % heads, each);
        let visible = position <= first + row / heads;
        *out = if visible { dot(query, key) / (each as f32).sqrt() } else { -1e30 };
    }
}

/// Turns each row of `seen` scores into shares that sum to 1, with one item for each row.
fn softmax(_: Range<usize>, scores: &mut [f32], seen: u32) {
    for row in scores.chunks_mut(seen as usize) {
        let top = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter_mut().for_each(|it| *it = (*it - top).exp());
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|it| *it /= total);
    }
}

/// Sums each head's values over the positions, weighted by their shares from [`softmax`]. There is
/// one item for each element of `out`.
fn mix_values(
    items: Range<usize>,
    shares: &[f32],
    values: &[f32],
    out: &mut [f32],
    heads: u32,
    each: u32,
    seen: u32,
) {
    let width = (heads * each) as usize;
    let each = each as usize;
    for (item, out) in items.zip(out) {
        let column = values[item % width..].iter().step_by(width);
        *out = run(shares, item / each, seen as usize).iter().zip(column).map(|(a, b)| a * b).sum();
    }
}
