//! Sorting, by a bitonic network that works on the elements' positions.
//!
//! It takes n log² n comparisons. Positions break ties, so every sort is stable. A network only
//! ever swaps, so the result is a permutation even if the comparator is inconsistent.

use ebbtide_kernel::DType;

use super::around_axis;
use super::movement::iota;
use crate::flow::{Dataflow, Lambda, Tensor};

/// For each pass of the network, the bits in which a position differs from its partner's.
///
/// A merge starts by pairing mirrored positions, so every swap puts the lesser element first. The
/// positions past the end then act as the greatest elements, and need not exist.
fn partner_masks(length: usize) -> Vec<u64> {
    let mut masks = Vec::new();
    for merge in 1..=length.next_power_of_two().ilog2() {
        masks.push((1 << merge) - 1);
        masks.extend((0..merge - 1).rev().map(|bit| 1 << bit));
    }
    masks
}

/// The positions along the middle axis of `keys`, in sorted order. `is_less` takes two elements of
/// the first key, then two of the second, and so on.
pub(super) fn argsort(
    flow: &mut Dataflow,
    keys: Vec<Tensor>,
    dims: [usize; 3],
    is_less: Lambda,
) -> Tensor {
    let length = dims[1];
    let index_dtype = flow.index_dtype();
    let order_dtype = if i32::try_from(length).is_ok() { DType::I32 } else { DType::I64 };
    let masks = partner_masks(length);
    let unsorted = iota(flow, order_dtype, &dims, 1);
    flow.repeat(masks.len(), &[unsorted], |flow, pass, order| {
        flow.update(order, &dims, move |code, item, targets| {
            let [outer, position, inner] = item.fixed();
            let mask = code.builder.table(index_dtype, &masks).load(code.scalar(pass).re);
            let (partner, exists) = code.clamp(position ^ mask, length - 1);
            code.builder.when(exists & position.lt(partner), || {
                let places = [item.flat, code.index_in(unsorted, [outer, partner, inner]).flat];
                let [first, second] = places.map(|place| targets[0].load(place));
                let comes_before = |pair: [_; 2]| {
                    let pair = pair.map(|it| code.clamp(it, length - 1).0);
                    let elements = |&key: &Tensor| pair.map(|it| code.at(key, [outer, it, inner]));
                    code.apply(&is_less, &keys.iter().flat_map(elements).collect::<Vec<_>>())[0].re
                };
                let breaks_tie = second.re.lt(first.re) & !comes_before([first.re, second.re]);
                code.builder.when(comes_before([second.re, first.re]) | breaks_tie, || {
                    targets[0].store(places[0], second);
                    targets[0].store(places[1], first);
                });
            });
        })
    })[0]
}

/// Sorts `inputs` together along `axis`, by comparing `keys` as in [`argsort`].
pub(crate) fn sort(
    flow: &mut Dataflow,
    inputs: &[Tensor],
    keys: &[Tensor],
    axis: usize,
    is_less: Lambda,
) -> Vec<Tensor> {
    let dims = flow.dims(inputs[0]);
    let (_, three) = around_axis(flow, inputs[0], axis);
    let keys = keys.iter().map(|&key| flow.reshape(key, &three)).collect();
    let order = argsort(flow, keys, three, is_less);
    let permute = |&input: &Tensor| {
        let input = flow.reshape(input, &three);
        let sorted = flow.formula(input.dtype, &three, move |code, index| {
            let [outer, _, inner] = index.fixed();
            let (source, _) = code.clamp(code.read(order, index).re, three[1] - 1);
            code.at(input, [outer, source, inner])
        });
        flow.reshape(sorted, &dims)
    };
    inputs.iter().map(permute).collect()
}
