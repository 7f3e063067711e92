//! Sends each op to its rule, and has what the rules share.
//!
//! A broken rule is `Invalid`. But StableHLO's own verifier accepts some programs that its
//! specification does not, mostly ones that mix element types. Other compilers may take those, so
//! they are only `Unsupported`.

use crate::error::{ensure, error};
use crate::{
    Element, ElementKind, Function, Module, Op, Operation, Result, TensorType, Type, Value,
};

/// The rules for one operation. All its values and callees exist.
pub(super) struct Rules<'a> {
    pub(super) module: &'a Module,
    pub(super) function: &'a Function,
    pub(super) operation: &'a Operation,
}

pub(super) const INTEGER: &[ElementKind] = &[ElementKind::Signed, ElementKind::Unsigned];
pub(super) const FLOAT: &[ElementKind] = &[ElementKind::Float];
pub(super) const INEXACT: &[ElementKind] = &[ElementKind::Float, ElementKind::Complex];
pub(super) const NUMBER: &[ElementKind] =
    &[ElementKind::Signed, ElementKind::Unsigned, ElementKind::Float, ElementKind::Complex];

pub(super) fn expect_kind(ty: &TensorType, kinds: &[ElementKind]) -> Result<()> {
    ensure!(kinds.contains(&ty.element.kind()), Invalid, "it is not defined for a {ty}");
    Ok(())
}

/// Checks that two tensors have one element type, where StableHLO's own verifier does not.
pub(super) fn prefer_same_element(one: &TensorType, other: &TensorType) -> Result<()> {
    ensure!(one.element == other.element, Unsupported, "it mixes a {one} with a {other}");
    Ok(())
}

pub(super) fn expect_axis(axis: usize, ty: &TensorType) -> Result<()> {
    ensure!(axis < ty.rank(), Invalid, "a {ty} has no axis {axis}");
    Ok(())
}

/// Checks that the lists together name only axes of a tensor, and none twice.
pub(super) fn expect_distinct_axes(lists: &[&[usize]], ty: &TensorType, what: &str) -> Result<()> {
    let mut seen = 0u64;
    for &axis in lists.iter().copied().flatten() {
        ensure!(axis < ty.rank(), Invalid, "its {what} name axis {axis}, which a {ty} lacks");
        ensure!(seen >> axis & 1 == 0, Invalid, "its {what} name axis {axis} twice");
        seen |= 1 << axis;
    }
    Ok(())
}

/// Checks that a list has an entry for each axis of a tensor.
pub(super) fn expect_one_per_axis(len: usize, ty: &TensorType, what: &str) -> Result<()> {
    ensure!(len == ty.rank(), Invalid, "it has {len} {what} for a {ty}");
    Ok(())
}

/// The sizes of the axes that none of the lists names.
pub(super) fn dims_without(dims: &[usize], lists: &[&[usize]]) -> Vec<usize> {
    let is_kept = |axis: &usize| !lists.iter().any(|list| list.contains(axis));
    (0..dims.len()).filter(is_kept).map(|axis| dims[axis]).collect()
}

pub(super) fn scalar(element: Element) -> Type {
    Type::Tensor(TensorType::new(element, &[]))
}

/// Checks that values have exactly these types. `what` is the word for one of them.
pub(super) fn expect_types<'t>(
    function: &Function,
    values: &[Value],
    expected: impl ExactSizeIterator<Item = &'t Type>,
    what: &str,
) -> Result<()> {
    let count = expected.len();
    ensure!(values.len() == count, Invalid, "it has {} {what}s, not {count}", values.len());
    for (index, (&value, expected)) in values.iter().zip(expected).enumerate() {
        match (function.type_of(value), expected) {
            (found, expected) if found == expected => {}
            (unknown @ Type::Unknown(_), _) | (_, unknown @ Type::Unknown(_)) => {
                return Err(error!(Unsupported, "the type {unknown} is not supported"));
            }
            (found, _) => {
                return Err(error!(
                    Invalid,
                    "{what} {index} is a {found}, but must be a {expected}"
                ));
            }
        }
    }
    Ok(())
}

impl<'a> Rules<'a> {
    pub(super) fn tensor(&self, value: Value) -> Result<&'a TensorType> {
        let ty = self.function.type_of(value);
        ty.as_tensor().ok_or_else(|| error!(Invalid, "it has a {ty} where it needs a tensor"))
    }

    /// The types of one or more tensors that have one shape.
    pub(super) fn same_shaped(&self, values: &[Value]) -> Result<Vec<&'a TensorType>> {
        let types = values.iter().map(|&it| self.tensor(it)).collect::<Result<Vec<_>>>()?;
        let first = types.first().ok_or_else(|| error!(Invalid, "it has no inputs"))?;
        for other in &types {
            ensure!(other.dims == first.dims, Invalid, "a {first} and a {other} differ in shape");
        }
        Ok(types)
    }

    /// The one type that several tensors have.
    pub(super) fn same_typed(&self, values: &[Value]) -> Result<&'a TensorType> {
        let types = self.same_shaped(values)?;
        let first = types[0];
        for other in types {
            ensure!(other == first, Invalid, "a {first} and a {other} differ in element type");
        }
        Ok(first)
    }

    /// The types of the results, which must be `count` tensors.
    pub(super) fn results(&self, count: usize) -> Result<Vec<&'a TensorType>> {
        let results = &self.operation.results;
        ensure!(results.len() == count, Invalid, "it has {} results, not {count}", results.len());
        results.iter().map(|&value| self.tensor(value)).collect()
    }

    pub(super) fn result(&self) -> Result<&'a TensorType> {
        Ok(self.results(1)?[0])
    }

    pub(super) fn types_of(&self, values: &[Value]) -> impl ExactSizeIterator<Item = &'a Type> {
        values.iter().map(|&value| self.function.type_of(value))
    }

    pub(super) fn expect<'t>(
        &self,
        values: &[Value],
        expected: impl IntoIterator<Item = &'t Type, IntoIter: ExactSizeIterator>,
        what: &str,
    ) -> Result<()> {
        expect_types(self.function, values, expected.into_iter(), what)
    }

    pub(super) fn expect_results<'t>(
        &self,
        expected: impl IntoIterator<Item = &'t Type, IntoIter: ExactSizeIterator>,
    ) -> Result<()> {
        self.expect(&self.operation.results, expected, "result")
    }

    /// Checks that the one result has these elements and dimensions.
    pub(super) fn expect_result(&self, element: Element, dims: &[usize]) -> Result<()> {
        self.expect_results([&Type::Tensor(TensorType::new(element, dims))])
    }

    /// Checks that the one result has these dimensions, whatever its elements.
    pub(super) fn expect_result_dims(&self, dims: &[usize]) -> Result<()> {
        self.expect_result(self.result()?.element, dims)
    }

    pub(super) fn check(&self) -> Result<()> {
        match &self.operation.op {
            Op::Constant(literal) => self.expect_results([&Type::Tensor(literal.ty().clone())]),
            Op::Iota { axis } => {
                expect_kind(self.result()?, NUMBER)?;
                expect_axis(*axis, self.result()?)
            }
            Op::Unary { op, operand, .. } => self.unary(*op, *operand),
            Op::Binary { op, lhs, rhs } => self.binary(*op, *lhs, *rhs),
            Op::Fma { lhs, rhs, addend } => {
                let ty = self.same_typed(&[*lhs, *rhs, *addend])?;
                expect_kind(ty, FLOAT)?;
                self.expect_result(ty.element, &ty.dims)
            }
            Op::Compare { lhs, rhs, total_order, .. } => self.compare(*lhs, *rhs, *total_order),
            Op::Select { condition, on_true, on_false } => {
                self.select(*condition, *on_true, *on_false)
            }
            Op::Clamp { min, operand, max } => self.clamp(*operand, [*min, *max]),
            Op::Convert { operand } => self.expect_result_dims(&self.tensor(*operand)?.dims),
            Op::Bitcast { operand } => self.bitcast(*operand),
            Op::ReducePrecision { operand, exponent_bits, mantissa_bits } => {
                self.reduce_precision(*operand, *exponent_bits, *mantissa_bits)
            }

            Op::Broadcast { operand, axes } => self.broadcast(*operand, axes),
            Op::Reshape { operand } => self.reshape(*operand),
            Op::Transpose { operand, permutation } => self.transpose(*operand, permutation),
            Op::Reverse { operand, axes } => {
                let ty = self.tensor(*operand)?;
                expect_distinct_axes(&[axes], ty, "dimensions")?;
                self.expect_result(ty.element, &ty.dims)
            }
            Op::Slice { operand, starts, limits, strides } => {
                self.slice(*operand, starts, limits, strides)
            }
            Op::DynamicSlice { operand, starts, sizes } => {
                self.dynamic_slice(*operand, starts, sizes)
            }
            Op::DynamicUpdateSlice { operand, update, starts } => {
                self.dynamic_update_slice(*operand, *update, starts)
            }
            Op::Concatenate { inputs, axis } => self.concatenate(inputs, *axis),
            Op::Pad { operand, value, padding } => self.pad(*operand, *value, padding),
            Op::Gather { operand, indices, dimensions, slice_sizes, .. } => {
                self.gather(*operand, *indices, dimensions, slice_sizes)
            }
            Op::Scatter { inputs, indices, updates, dimensions, body, .. } => {
                self.scatter(inputs, *indices, updates, dimensions, body)
            }
            Op::DimensionSize { operand, axis } => {
                expect_axis(*axis, self.tensor(*operand)?)?;
                self.expect_result(Element::I32, &[])
            }

            Op::Dot { lhs, rhs, dimensions, .. } => self.dot(*lhs, *rhs, dimensions),
            Op::Convolution {
                lhs, rhs, dimensions, window, feature_groups, batch_groups, ..
            } => self.convolution(*lhs, *rhs, dimensions, window, *feature_groups, *batch_groups),
            Op::Fft { operand, kind, lengths } => self.fft(*operand, *kind, lengths),
            Op::Cholesky { operand, .. } => {
                let ty = self.square_matrices(*operand)?;
                self.expect_result(ty.element, &ty.dims)
            }
            Op::TriangularSolve { a, b, left_side, .. } => {
                self.triangular_solve(*a, *b, *left_side)
            }
            Op::BatchNormInference {
                operand, scale, offset, mean, variance, feature_axis, ..
            } => {
                self.batch_norm(&[*operand], &[*scale, *offset, *mean, *variance], *feature_axis, 1)
            }
            Op::BatchNormTraining { operand, scale, offset, feature_axis, .. } => {
                self.batch_norm(&[*operand], &[*scale, *offset], *feature_axis, 3)
            }
            Op::BatchNormGrad {
                operand, scale, mean, variance, grad_output, feature_axis, ..
            } => {
                let whole = [*operand, *grad_output];
                self.batch_norm(&whole, &[*scale, *mean, *variance], *feature_axis, 3)
            }

            Op::Reduce { inputs, inits, axes, body } => self.reduce(inputs, inits, axes, body),
            Op::ReduceWindow { inputs, inits, window, body } => {
                self.reduce_window(inputs, inits, window, body)
            }
            Op::SelectAndScatter { operand, source, init, window, select, scatter } => {
                self.select_and_scatter(*operand, *source, *init, window, select, scatter)
            }
            Op::Sort { inputs, axis, comparator, .. } => self.sort(inputs, *axis, comparator),
            Op::Map { inputs, body } => self.map(inputs, body),
            Op::RngBitGenerator { algorithm, state } => self.rng_bit_generator(*algorithm, *state),
            Op::Rng { distribution, a, b, shape } => self.rng(*distribution, [*a, *b], *shape),

            Op::While { inits, condition, body } => self.while_loop(inits, condition, body),
            Op::If { condition, on_true, on_false } => {
                self.branches(*condition, Element::Bool, [on_true, on_false])
            }
            Op::Case { index, branches } => {
                ensure!(!branches.is_empty(), Invalid, "it has no branches");
                self.branches(*index, Element::I32, branches)
            }
            Op::Call { callee, arguments }
            | Op::Composite { decomposition: callee, arguments, .. } => {
                self.call(*callee, arguments)
            }
            Op::Scope { arguments, body } => {
                self.expect(&body.parameters, self.types_of(arguments), "region parameter")?;
                self.expect_results(self.types_of(&body.returned))
            }
            Op::CustomCall(call) => self.custom_call(call),
            Op::Identity { operand } => self.expect_results(self.types_of(&[*operand])),
            Op::OptimizationBarrier { operands } => self.expect_results(self.types_of(operands)),
            Op::Tuple { elements } => {
                self.expect_results([&Type::Tuple(self.types_of(elements).cloned().collect())])
            }
            Op::TupleElement { tuple, index } => self.tuple_element(*tuple, *index),
            Op::AfterAll { tokens } => {
                self.expect(tokens, tokens.iter().map(|_| &Type::Token), "operand")?;
                self.expect_results([&Type::Token])
            }
            Op::Send { token, .. } => {
                self.expect(&[*token], [&Type::Token], "token")?;
                self.expect_results([&Type::Token])
            }
            Op::Recv { token, .. } => {
                self.expect(&[*token], [&Type::Token], "token")?;
                let last = self.types_of(&self.operation.results).last();
                ensure!(last == Some(&Type::Token), Invalid, "its last result is not a token");
                Ok(())
            }

            Op::ReplicaId | Op::PartitionId => self.expect_result(Element::U32, &[]),
            Op::AllReduce { operands, groups, body } => self.all_reduce(operands, groups, body),
            Op::AllGather { operands, axis, groups } => self.all_gather(operands, *axis, groups),
            Op::AllToAll { operands, split_axis, concat_axis, split_count, groups } => {
                self.all_to_all(operands, *split_axis, *concat_axis, *split_count, groups)
            }
            Op::ReduceScatter { operand, axis, groups, body } => {
                self.reduce_scatter(*operand, *axis, groups, body)
            }
            Op::CollectiveBroadcast { operand, groups } => {
                self.collective_broadcast(*operand, groups)
            }
            Op::CollectivePermute { operand, pairs } => self.collective_permute(*operand, pairs),
            Op::Unknown { .. } => Ok(()),
        }
    }
}
