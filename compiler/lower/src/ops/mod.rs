//! The operations on tensors, each written as formulas and updates of the dataflow.
//!
//! They take their shapes on trust, since the module has been verified.

pub(crate) mod eigh;
pub(crate) mod elementwise;
pub(crate) mod fft;
pub(crate) mod fold;
pub(crate) mod indexing;
pub(crate) mod movement;
pub(crate) mod products;
pub(crate) mod qr;
pub(crate) mod random;
pub(crate) mod scan;
pub(crate) mod sort;
pub(crate) mod triangular;
pub(crate) mod windows;

use crate::flow::{Dataflow, Tensor, count_of};

/// The entries of `list` at `positions`.
pub(crate) fn pick<T: Copy>(list: &[T], positions: &[usize]) -> Vec<T> {
    positions.iter().map(|&position| list[position]).collect()
}

/// Writes `entries` into `list`, at `positions`.
pub(crate) fn place<T: Copy>(list: &mut [T], positions: &[usize], entries: &[T]) {
    positions.iter().zip(entries).for_each(|(&position, &entry)| list[position] = entry);
}

/// The axes below `rank` that are in none of `lists`, in order.
fn other_axes(rank: usize, lists: &[&[usize]]) -> Vec<usize> {
    (0..rank).filter(|axis| !lists.iter().any(|list| list.contains(axis))).collect()
}

/// Sees a tensor as three axes: all those before `axis`, that one, and all those after it.
fn around_axis(flow: &mut Dataflow, tensor: Tensor, axis: usize) -> (Tensor, [usize; 3]) {
    let dims = flow.dims(tensor);
    let three = [count_of(&dims[..axis]), dims[axis], count_of(&dims[axis + 1..])];
    (flow.reshape(tensor, &three), three)
}

/// Sees a tensor of two or more axes as a list of matrices.
fn as_matrices(flow: &mut Dataflow, tensor: Tensor) -> (Tensor, [usize; 3]) {
    let row_axis = flow.dims(tensor).len() - 2;
    around_axis(flow, tensor, row_axis)
}
