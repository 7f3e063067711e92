//! The table from each of StableHLO's operations to the function that writes it.

use ebbtide_kernel::DType;
use ebbtide_runtime_core::{Result, error};
use ebbtide_stablehlo::{BinaryOp, Groups, Op, Operation, Region, Type, Value};

use super::types::{self, leaves};
use super::{Repeats, Scope, token};
use crate::flow::{Dataflow, Lambda, Reducer, Tensor};
use crate::ops::elementwise::{self, map, maximum, minimum};
use crate::ops::indexing::{self, Scatter};
use crate::ops::products::{self, Convolution};
use crate::ops::triangular::{self, System};
use crate::ops::{fft, fold, movement, random, sort, windows};

impl Scope<'_> {
    /// Adds `operation`, and returns the tensors of its results.
    pub(super) fn operation(
        &mut self,
        flow: &mut Dataflow,
        operation: &Operation,
    ) -> Result<Vec<Tensor>> {
        let last_result = self.leaf_types(&operation.results).pop().unwrap_or(&Type::Token);
        let (dtype, dims) = types::tensor_type(flow, last_result);
        let operands = self.tensors(&operation.op.operands());
        let key = Repeats::key(flow, operation, &operands, (dtype, dims.clone()));
        if let Some(result) = key.as_ref().and_then(|key| flow.repeats.find(key, &operation.op)) {
            return Ok(vec![result]);
        }
        let results = match self.plain_operation(flow, &operation.op, dtype, &dims) {
            Some(result) => vec![result],
            None => self.other_operation(flow, operation, operands, dtype, &dims)?,
        };
        if let Some(key) = key {
            flow.repeats.note(key, results[0]);
        }
        Ok(results)
    }

    /// Adds an operation that is not [plain](Self::plain_operation). Its last result has this type.
    fn other_operation(
        &mut self,
        flow: &mut Dataflow,
        operation: &Operation,
        operands: Vec<Tensor>,
        dtype: DType,
        dims: &[usize],
    ) -> Result<Vec<Tensor>> {
        Ok(match &operation.op {
            Op::Reduce { inputs, inits, axes, body, .. } => {
                let reducer = self.reducer(flow, inits, body);
                fold::reduce(flow, self.tensors(inputs), axes, &reducer)
            }
            Op::ReduceWindow { inputs, inits, window, body, .. } => {
                let reducer = self.reducer(flow, inits, body);
                windows::reduce_window(flow, self.tensors(inputs), dims, window, &reducer)
            }
            Op::SelectAndScatter { init, window, select, scatter, .. } => {
                let select = self.lambda(flow, select);
                let reducer = self.reducer(flow, &[*init], scatter);
                let [operand, source] = [operands[0], operands[1]];
                vec![windows::select_and_scatter(flow, operand, source, window, select, &reducer)]
            }
            Op::Scatter { inputs, indices, updates, dimensions, unique_indices, body, .. } => {
                let scatter = Scatter {
                    inputs: &self.tensors(inputs),
                    indices: self.tensor(*indices),
                    updates: self.tensors(updates),
                    numbers: dimensions,
                    is_unique: *unique_indices,
                    combine: self.lambda(flow, body),
                };
                indexing::scatter(flow, scatter)
            }
            Op::Sort { axis, comparator, .. } => self.sort(flow, &operands, *axis, comparator),
            Op::Map { body, .. } => {
                let function = self.lambda(flow, body);
                flow.formulas(&[dtype], dims, move |code, index| {
                    let elements: Vec<_> =
                        operands.iter().map(|&it| code.read(it, index)).collect();
                    code.apply(&function, &elements)
                })
            }
            Op::RngBitGenerator { algorithm, .. } => {
                random::random_bits(flow, *algorithm, operands[0], dtype, dims)
            }

            Op::While { condition, body, .. } => self.repeat(flow, &operands, condition, body),
            Op::If { on_true, on_false, .. } => {
                self.branch(flow, operands[0], &[on_false, on_true])
            }
            Op::Case { .. } => self.branch(flow, operands[0], &operation.op.regions()),
            Op::Composite { name, .. }
                if &**name == "chlo.erf" && self.is_float_map(operation, dtype) =>
            {
                vec![map(flow, dtype, [operands[0]], |[x]| x.re.erf().into())]
            }
            Op::Call { callee, .. } | Op::Composite { decomposition: callee, .. } => {
                self.call(flow, self.module.function(*callee), &operands)
            }
            Op::Scope { body, .. } => self.region(flow, body, &operands),
            Op::CustomCall(call) => return self.custom_call(flow, operation, call),
            Op::Send { inputs, channel, .. } => return self.send(flow, inputs, *channel),
            Op::Recv { channel, .. } => return self.receive(flow, &operation.results, *channel),

            Op::OptimizationBarrier { .. } => {
                flow.repeats.forget();
                operands
            }
            Op::Identity { .. } | Op::Tuple { .. } => operands,
            Op::TupleElement { tuple, index, .. } => {
                let Type::Tuple(elements) = self.function.type_of(*tuple) else {
                    unreachable!("the module is verified");
                };
                let skipped = elements[..*index].iter().flat_map(leaves).count();
                operands[skipped..][..leaves(&elements[*index]).len()].to_vec()
            }
            Op::AfterAll { .. } => vec![token(flow)],

            // The program runs on one device, which is every group's only member.
            Op::ReplicaId | Op::PartitionId => vec![flow.zeros(dtype, &[])],
            Op::CollectivePermute { pairs, .. } if pairs.is_empty() => {
                vec![flow.zeros(dtype, dims)]
            }
            Op::CollectivePermute { pairs, .. } if pairs[..] == [[0, 0]] => operands,
            Op::AllReduce { groups, .. }
            | Op::AllGather { groups, .. }
            | Op::AllToAll { groups, .. }
            | Op::ReduceScatter { groups, .. }
            | Op::CollectiveBroadcast { groups, .. }
                if is_one_device(groups) && self.keeps_types(operation) =>
            {
                operands
            }
            _ => return Err(error!(Unsupported, "the compiler does not have this operation")),
        })
    }

    /// Adds an operation that has one result of this type and no region, or else returns `None`.
    fn plain_operation(
        &self,
        flow: &mut Dataflow,
        op: &Op,
        dtype: DType,
        dims: &[usize],
    ) -> Option<Tensor> {
        let of = |value: &Value| self.tensor(*value);
        Some(match op {
            Op::Constant(literal) => types::constant(flow, literal, dtype),
            Op::Iota { axis, .. } => movement::iota(flow, dtype, dims, *axis),
            Op::DimensionSize { operand, axis, .. } => {
                let size = flow.dims(of(operand))[*axis];
                flow.array(dtype, [], move |code, []| code.number(dtype, size))
            }

            Op::Unary { op, operand, .. } => elementwise::unary(flow, *op, of(operand), dtype),
            Op::Binary { op, lhs, rhs, .. } => {
                elementwise::binary(flow, *op, [lhs, rhs].map(of), dtype)
            }
            Op::Fma { lhs, rhs, addend, .. } => {
                map(flow, dtype, [lhs, rhs, addend].map(of), |[a, b, c]| match a.im {
                    None => a.re.mul_add(b.re, c.re).into(),
                    Some(_) => a * b + c,
                })
            }
            Op::Compare { direction, total_order, lhs, rhs, .. } => {
                elementwise::compare(flow, *direction, *total_order, [lhs, rhs].map(of))
            }
            Op::Select { condition, on_true, on_false, .. } => {
                let operands = [condition, on_true, on_false].map(of);
                map(flow, dtype, operands, |[condition, a, b]| a.when(condition.re, b))
            }
            Op::Clamp { min, operand, max, .. } => {
                let operands = [min, operand, max].map(of);
                map(flow, dtype, operands, |[low, x, high]| minimum(maximum(x, low), high))
            }
            Op::Convert { operand, .. } => elementwise::convert(flow, of(operand), dtype),
            Op::Bitcast { operand, .. } => elementwise::bitcast(flow, of(operand), dtype, dims),
            Op::ReducePrecision { operand, exponent_bits, mantissa_bits, .. } => {
                let [exponent, mantissa] =
                    [exponent_bits, mantissa_bits].map(|&it| it.min(64) as u32);
                map(flow, dtype, [of(operand)], move |[x]| {
                    x.re.reduce_precision(exponent, mantissa).into()
                })
            }

            Op::Broadcast { operand, axes, .. } => {
                movement::broadcast(flow, of(operand), dims, axes)
            }
            Op::Reshape { operand, .. } => flow.reshape(of(operand), dims),
            Op::Transpose { operand, permutation, .. } => {
                movement::transpose(flow, of(operand), permutation)
            }
            Op::Reverse { operand, axes, .. } => movement::reverse(flow, of(operand), axes),
            Op::Slice { operand, starts, strides, .. } => {
                movement::slice(flow, of(operand), dims, starts, strides)
            }
            Op::Concatenate { inputs, axis, .. } => {
                movement::concatenate(flow, &self.tensors(inputs), *axis)
            }
            Op::Pad { operand, value, padding, .. } => {
                movement::pad(flow, of(operand), of(value), dims, padding)
            }
            Op::DynamicSlice { operand, starts, sizes, .. } => {
                indexing::dynamic_slice(flow, of(operand), self.tensors(starts), sizes.clone())
            }
            Op::DynamicUpdateSlice { operand, update, starts, .. } => {
                indexing::dynamic_update_slice(flow, of(operand), of(update), self.tensors(starts))
            }
            Op::Gather { operand, indices, dimensions, slice_sizes, .. } => {
                indexing::gather(flow, of(operand), of(indices), dims, dimensions, slice_sizes)
            }

            Op::Dot { lhs, rhs, dimensions, .. } => {
                products::dot(flow, [lhs, rhs].map(of), dtype, dims, dimensions)
            }
            Op::Convolution {
                lhs, rhs, dimensions, window, feature_groups, batch_groups, ..
            } => {
                let convolution = Convolution {
                    input: of(lhs),
                    kernel: of(rhs),
                    numbers: dimensions,
                    window,
                    feature_groups: *feature_groups,
                    batch_groups: *batch_groups,
                };
                products::convolution(flow, convolution, dtype, dims)
            }
            Op::Fft { operand, kind, lengths, .. } => {
                fft::fft(flow, of(operand), *kind, lengths, dtype, dims)
            }
            Op::Cholesky { operand, lower, .. } => triangular::cholesky(flow, of(operand), *lower),
            Op::TriangularSolve { a, b, left_side, lower, unit_diagonal, transpose_a, .. } => {
                let system = System {
                    is_left: *left_side,
                    is_lower: *lower,
                    has_unit_diagonal: *unit_diagonal,
                    transpose: *transpose_a,
                };
                triangular::solve(flow, of(a), of(b), system)
            }
            _ => return None,
        })
    }

    /// The results of a product and of the `next` operation, if that swaps its rows and columns, as
    /// it does in the gradient of a layer's weights. Swapping the factors saves a pass over memory.
    pub(super) fn swapped_product(
        &self,
        flow: &mut Dataflow,
        product: &Operation,
        next: &Operation,
    ) -> Option<[Tensor; 2]> {
        let (Op::Dot { lhs, rhs, dimensions, .. }, Op::Transpose { operand, permutation, .. }) =
            (&product.op, &next.op)
        else {
            return None;
        };
        let [lhs, rhs] = [lhs, rhs].map(|&it| self.tensor(it));
        let batch = dimensions.lhs_batching.len();
        let [lhs_end, rhs_end] =
            [lhs, rhs].map(|it| flow.dims(it).len() - dimensions.lhs_contracting.len());
        let swap = |end: usize| (0..batch).chain(end..permutation.len()).chain(batch..end);
        (product.results == [*operand] && swap(lhs_end).eq(permutation.iter().copied()))
            .then_some(())?;

        let mut numbers = dimensions.clone();
        std::mem::swap(&mut numbers.lhs_batching, &mut numbers.rhs_batching);
        std::mem::swap(&mut numbers.lhs_contracting, &mut numbers.rhs_contracting);
        let (dtype, dims) = types::tensor_type(flow, self.function.type_of(next.results[0]));
        let transposed = products::dot(flow, [rhs, lhs], dtype, &dims, &numbers);
        Some([movement::transpose(flow, transposed, &Vec::from_iter(swap(rhs_end))), transposed])
    }

    /// Whether `operation` takes one tensor of the float `dtype`, and gives one like it.
    fn is_float_map(&self, operation: &Operation, dtype: DType) -> bool {
        let is_float = matches!(dtype, DType::F16 | DType::Bf16 | DType::F32 | DType::F64);
        is_float && self.leaf_types(&operation.results).len() == 1 && self.keeps_types(operation)
    }

    pub(super) fn keeps_types(&self, operation: &Operation) -> bool {
        self.leaf_types(&operation.op.operands()) == self.leaf_types(&operation.results)
    }

    fn parameter_dtypes(&self, flow: &mut Dataflow, region: &Region) -> Vec<DType> {
        let types = self.leaf_types(&region.parameters);
        types.into_iter().map(|ty| types::tensor_type(flow, ty).0).collect()
    }

    fn lambda(&mut self, flow: &mut Dataflow, region: &Region) -> Lambda {
        let dtypes = self.parameter_dtypes(flow, region);
        flow.lambda(&dtypes, |flow, arguments| self.region(flow, region, arguments))
    }

    fn reducer(&mut self, flow: &mut Dataflow, inits: &[Value], body: &Region) -> Reducer {
        Reducer::new(self.tensors(inits), self.lambda(flow, body), only_operation(body))
    }

    /// Sorts by only those inputs that the comparator looks at, since each takes a binding.
    pub(super) fn sort(
        &mut self,
        flow: &mut Dataflow,
        inputs: &[Tensor],
        axis: usize,
        comparator: &Region,
    ) -> Vec<Tensor> {
        let is_key = |pair: &[Value]| pair.iter().any(|&value| is_used_in(comparator, value));
        let key_count = comparator.parameters.chunks(2).rposition(is_key).map_or(0, |it| it + 1);
        let dtypes = self.parameter_dtypes(flow, comparator);
        let (key_dtypes, others) = dtypes.split_at(2 * key_count);
        let is_less = flow.lambda(key_dtypes, |flow, keys| {
            let unused = others.iter().map(|&dtype| flow.zeros(dtype, &[]));
            let arguments: Vec<_> = keys.iter().copied().chain(unused).collect();
            self.region(flow, comparator, &arguments)
        });
        sort::sort(flow, inputs, &inputs[..key_count], axis, is_less)
    }
}

/// The operation that `region` returns, if that takes its two parameters in order, and is all it has.
pub(super) fn only_operation(region: &Region) -> Option<BinaryOp> {
    let [Operation { op: Op::Binary { op, lhs, rhs, .. }, results, .. }] = &region.operations[..]
    else {
        return None;
    };
    (region.parameters == [*lhs, *rhs] && region.returned == *results).then_some(*op)
}

fn is_used_in(region: &Region, value: Value) -> bool {
    let uses = |operation: &Operation| {
        operation.op.operands().contains(&value)
            || operation.op.regions().iter().any(|inner| is_used_in(inner, value))
    };
    region.returned.contains(&value) || region.operations.iter().any(uses)
}

fn is_one_device(groups: &Groups) -> bool {
    match groups {
        Groups::Listed(groups) => groups.iter().flatten().all(|&it| it == 0),
        _ => true,
    }
}
