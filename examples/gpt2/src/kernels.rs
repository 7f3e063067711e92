//! The model's kernels. The CPU's versions are here and in `product.rs`, Vulkan's are in
//! `kernels.wgsl`, and CUDA's are in `kernels.cu`.
//!
//! A launch covers a number of *items*, which the CPU backend divides among threads. Each call of a
//! kernel gets a range of items, the whole of each array that it only reads, and those items' share
//! of each array that it writes.

use std::ops::Range;

use ebbtide::{Client, Kernel, Result, Source};

use crate::cache::PAGE_TOKENS;
use crate::product::product;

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

kernels!(add, gather, product, transpose_add, normalize, gelu, store, score, softmax, mix_values);

/// Loads a kernel from whichever of its three sources the client's backend can run.
fn load(client: &Client, name: &str, on_cpu: Source) -> Result<Kernel> {
    client.kernel_from([
        on_cpu,
        Source::wgsl(include_str!("kernels.wgsl")).entry(name),
        // SAFETY: the kernels stay within their arrays, because the model takes the sizes that it
        // passes from the arrays, or from the settings that the arrays were checked against. The
        // server gives only positions, pages and rows that exist. Each row of a matrix is a
        // multiple of 16 bytes, as the loads of `float4` require.
        unsafe { Source::cuda(include_str!("kernels.cu")) }.entry(name),
    ])
}

/// The `index`th run of `length` elements.
pub(crate) fn run(array: &[f32], index: usize, length: usize) -> &[f32] {
    &array[index * length..][..length]
}

/// The dot product. It keeps 16 separate sums, which lets the compiler use SIMD instructions.
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<16>();
    let (b, b_rest) = b.as_chunks::<16>();
    let mut lanes = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane]);
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

/// Cuts the elements `items` of a matrix with rows of `width` at the ends of its rows. `each` is
/// given every piece's row, its first column, and its part of `out`.
fn for_pieces(
    items: Range<usize>,
    mut out: &mut [f32],
    width: usize,
    mut each: impl FnMut(usize, usize, &mut [f32]),
) {
    let mut column = items.start % width;
    for row in items.start / width..items.end.div_ceil(width) {
        let (piece, rest) = out.split_at_mut(out.len().min(width - column));
        each(row, column, piece);
        out = rest;
        column = 0;
    }
}

/// Adds `addend` to `x`, with one item for each element.
fn add(items: Range<usize>, addend: &[f32], x: &mut [f32]) {
    x.iter_mut().zip(&addend[items]).for_each(|(x, addend)| *x += addend);
}

/// Copies the rows of `table` that `indices` names, with one item for each element of `out`.
fn gather(items: Range<usize>, indices: &[u32], table: &[f32], out: &mut [f32], width: u32) {
    let width = width as usize;
    for_pieces(items, out, width, |row, column, out| {
        out.copy_from_slice(&run(table, indices[row] as usize, width)[column..][..out.len()]);
    });
}

/// Transposes a [`product`] to have `rows` rows of `width`, and adds `bias` to each. There is one
/// item for each element of `out`.
fn transpose_add(
    items: Range<usize>,
    x: &[f32],
    bias: &[f32],
    out: &mut [f32],
    width: u32,
    rows: u32,
) {
    for_pieces(items, out, width as usize, |row, first, out| {
        for (column, out) in (first..).zip(out) {
            *out = x[column * rows as usize + row] + bias[column];
        }
    });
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

/// Copies each row's key and value, which follow its query in `projected`, to its slot of the cache.
///
/// An item can write only its own share of an array. So there is one for each slot of the cache,
/// which looks for the row that goes there.
fn store(
    items: Range<usize>,
    slots: &[u32],
    projected: &[f32],
    cache: &mut [f32],
    width: u32,
    rows: u32,
) {
    let width = width as usize;
    for (slot, out) in items.zip(cache.chunks_mut(2 * width)) {
        if let Some(row) = slots[..rows as usize].iter().position(|&it| it as usize == slot) {
            out.copy_from_slice(&run(projected, row, 3 * width)[width..]);
        }
    }
}

/// The slot of the cache that holds a position of a request. `pages` has the first slot of each
/// of its pages.
fn slot_of(pages: &[u32], position: usize) -> usize {
    pages[position / PAGE_TOKENS] as usize + position % PAGE_TOKENS
}

/// Computes attention scores, with one item for each element of `out`, whose shape is `[row, head,
/// span]`. Each head has `each` columns, and each row of `tables` covers `span` positions.
///
/// This kernel and the next two use only the positions up to a row's own. The later slots of its
/// pages may hold anything that an earlier request left there.
#[expect(clippy::too_many_arguments)]
fn score(
    items: Range<usize>,
    positions: &[u32],
    tables: &[u32],
    projected: &[f32],
    cache: &[f32],
    out: &mut [f32],
    heads: u32,
    each: u32,
    span: u32,
) {
    let [heads, each, span] = [heads, each, span].map(|it| it as usize);
    for_pieces(items, out, span, |head_row, first, out| {
        let row = head_row / heads;
        let head = head_row % heads;
        let pages = &tables[row * span / PAGE_TOKENS..];
        let query = run(projected, row * 3 * heads + head, each);
        for (position, out) in (first..=positions[row] as usize).zip(out) {
            let key = run(cache, slot_of(pages, position) * 2 * heads + head, each);
            *out = dot(query, key) / (each as f32).sqrt();
        }
    });
}

/// Turns the scores of each head of each row into shares that sum to 1, with one item for each.
fn softmax(items: Range<usize>, positions: &[u32], scores: &mut [f32], heads: u32, span: u32) {
    for (head_row, scores) in items.zip(scores.chunks_mut(span as usize)) {
        let seen = &mut scores[..=positions[head_row / heads as usize] as usize];
        let top = seen.iter().copied().fold(f32::MIN, f32::max);
        seen.iter_mut().for_each(|it| *it = (*it - top).exp());
        let total: f32 = seen.iter().sum();
        seen.iter_mut().for_each(|it| *it /= total);
    }
}

/// Sums each head's values over the positions, weighted by their shares from [`softmax`]. There is
/// one item for each element of `out`.
#[expect(clippy::too_many_arguments)]
fn mix_values(
    items: Range<usize>,
    positions: &[u32],
    tables: &[u32],
    shares: &[f32],
    cache: &[f32],
    out: &mut [f32],
    heads: u32,
    each: u32,
    span: u32,
) {
    let [heads, each, span] = [heads, each, span].map(|it| it as usize);
    for_pieces(items, out, each, |head_row, first, out| {
        let row = head_row / heads;
        let head = head_row % heads;
        let pages = &tables[row * span / PAGE_TOKENS..];
        let shares = &run(shares, head_row, span)[..=positions[row] as usize];
        out.fill(0.0);
        for (position, share) in shares.iter().enumerate() {
            let value = run(cache, (slot_of(pages, position) * 2 + 1) * heads + head, each);
            out.iter_mut().zip(&value[first..]).for_each(|(out, value)| *out += share * value);
        }
    });
}
