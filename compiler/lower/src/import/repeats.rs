//! Finds reductions and products that repeat earlier ones, as the mean within JAX's `var` does.
//!
//! Cheap operations are only recognised as equal, and are still added again. Sharing one of those
//! could make it worth storing, which would cost more than computing it twice.

use std::collections::HashMap;
use std::rc::Rc;

use ebbtide_kernel::DType;
use ebbtide_stablehlo::{Op, Operation};

use super::operations::only_operation;
use crate::flow::{BlockId, Dataflow, Slot, Tensor};

/// What is equal for two tensors only if their elements are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Contents {
    Splat([u64; 2]),
    Of(Slot),
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Key {
    block: BlockId,
    /// The operation, apart from its operands.
    description: String,
    operands: Vec<(Contents, DType, Rc<[usize]>)>,
    result: (DType, Rc<[usize]>),
}

#[derive(Default)]
pub(crate) struct Repeats {
    results: HashMap<Key, Tensor>,
    /// For a result that repeats an earlier one, that one.
    originals: HashMap<Slot, Slot>,
}

fn describe(op: &Op) -> Option<String> {
    Some(match op {
        Op::Unary { op, .. } => format!("{op:?}"),
        Op::Binary { op, .. } => format!("{op:?}"),
        Op::Convert { .. } => "convert".to_owned(),
        Op::Broadcast { axes, .. } => format!("broadcast {axes:?}"),
        Op::Transpose { permutation, .. } => format!("transpose {permutation:?}"),
        Op::Dot { dimensions, .. } => format!("{dimensions:?}"),
        Op::Reduce { axes, body, .. } => format!("reduce {axes:?} {:?}", only_operation(body)?),
        _ => return None,
    })
}

impl Repeats {
    /// Returns `None` for an operation that is never compared.
    pub(super) fn key(
        flow: &Dataflow,
        operation: &Operation,
        operands: &[Tensor],
        result: (DType, Rc<[usize]>),
    ) -> Option<Key> {
        let description = describe(&operation.op)?;
        let identify = |&tensor: &Tensor| {
            let slot = flow.repeats.originals.get(&tensor.slot).copied().unwrap_or(tensor.slot);
            let contents = flow.splat_bits(tensor).map_or(Contents::Of(slot), Contents::Splat);
            (contents, tensor.dtype, flow.dims(tensor))
        };
        let operands = operands.iter().map(identify).collect();
        Some(Key { block: flow.current_block(), description, operands, result })
    }

    /// The result of an equal operation, if that is worth sharing.
    pub(super) fn find(&self, key: &Key, op: &Op) -> Option<Tensor> {
        self.results.get(key).copied().filter(|_| matches!(op, Op::Reduce { .. } | Op::Dot { .. }))
    }

    pub(super) fn note(&mut self, key: Key, result: Tensor) {
        let first = self.results.entry(key).or_insert(result).slot;
        let original = self.originals.get(&first).copied().unwrap_or(first);
        self.originals.insert(result.slot, original);
    }

    /// Keeps later operations apart from the earlier ones. `jax.checkpoint` asks for that, to
    /// compute a result again and not keep it.
    pub(super) fn forget(&mut self) {
        self.results.clear();
    }
}
