//! Converts the values of custom calls between the module's layouts and the row-major order that
//! callbacks use. XLA does not tell a handler the layouts, so they are read from the module's HLO.

use std::collections::{BTreeMap, HashMap};

use ebbtide_runtime_core::{Result, ValueType, ensure};

use crate::proto;

/// Identifies one operand or result of the calls of a callback.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// The callback's index.
    callback: usize,
    /// The value's position in a list of the call's operands followed by its results.
    position: usize,
    /// The value's dimensions. Two calls of one callback may pass values of different shapes.
    dims: Vec<usize>,
}

/// For each value that is not row-major, its axes, starting with the one that varies fastest.
#[derive(Default)]
pub(crate) struct Layouts(BTreeMap<Key, Vec<usize>>);

impl Layouts {
    /// Finds the layouts of a module's calls. It fails if two calls that the handler could not tell
    /// apart have different layouts.
    pub(crate) fn of(hlo: &proto::Hlo) -> Result<Self> {
        let mut orders = BTreeMap::<Key, Option<Vec<usize>>>::new();
        let sizes = |numbers: &[i64]| numbers.iter().map(|&it| it as usize).collect::<Vec<_>>();
        for proto::Computation { instructions } in &hlo.computations {
            let shapes: HashMap<_, _> = instructions.iter().map(|it| (it.id, &it.shape)).collect();
            for call in instructions {
                let Some(index) = call.callback_index() else { continue };
                let operands = call.operand_ids.iter().filter_map(|id| shapes.get(id).copied());
                let values = operands.chain([&call.shape]).flat_map(proto::Shape::leaves);
                for (position, shape) in values.enumerate() {
                    let order =
                        (!shape.is_row_major()).then(|| sizes(&shape.layout.minor_to_major));
                    let key = Key { callback: index, position, dims: sizes(&shape.dims) };
                    let known = orders.entry(key);
                    ensure!(
                        *known.or_insert(order.clone()) == order,
                        Unsupported,
                        "callback {index} is called with two layouts of one value; give each call \
                         a callback of its own"
                    );
                }
            }
        }
        Ok(Self(orders.into_iter().filter_map(|(key, order)| Some((key, order?))).collect()))
    }

    /// Splits a value into pieces that are contiguous in both layouts, and calls `copy` for each.
    /// That gets the piece's offset in the row-major value, its offset in the module's layout, and
    /// its length, all in bytes.
    pub(super) fn for_each_piece(
        &self,
        callback: usize,
        position: usize,
        value_type: &ValueType,
        mut copy: impl FnMut(usize, usize, usize),
    ) {
        let dims = value_type.shape();
        let size = value_type.dtype().size();
        let Some(order) = self.0.get(&Key { callback, position, dims: dims.to_vec() }) else {
            return copy(0, 0, value_type.size_in_bytes());
        };
        let strides: Vec<usize> = (1..=dims.len()).map(|at| dims[at..].iter().product()).collect();
        for in_module in 0..value_type.size() {
            let mut rest = in_module;
            let mut row_major = 0;
            for &axis in order {
                row_major += rest % dims[axis] * strides[axis];
                rest /= dims[axis];
            }
            copy(row_major * size, in_module * size, size);
        }
    }
}
