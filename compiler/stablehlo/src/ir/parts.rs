//! What every op has, for passes that treat all ops alike.

use crate::{FunctionId, Op, Region, Value};

impl Op {
    /// Its name in StableHLO's text, without the dialect.
    pub fn name(&self) -> &str {
        match self {
            Self::Constant(_) => "constant",
            Self::Iota { .. } => "iota",
            Self::Unary { op, .. } => op.name(),
            Self::Binary { op, .. } => op.name(),
            Self::Fma { .. } => "fma",
            Self::Compare { .. } => "compare",
            Self::Select { .. } => "select",
            Self::Clamp { .. } => "clamp",
            Self::Convert { .. } => "convert",
            Self::Bitcast { .. } => "bitcast_convert",
            Self::ReducePrecision { .. } => "reduce_precision",
            Self::Broadcast { .. } => "broadcast_in_dim",
            Self::Reshape { .. } => "reshape",
            Self::Transpose { .. } => "transpose",
            Self::Reverse { .. } => "reverse",
            Self::Slice { .. } => "slice",
            Self::DynamicSlice { .. } => "dynamic_slice",
            Self::DynamicUpdateSlice { .. } => "dynamic_update_slice",
            Self::Concatenate { .. } => "concatenate",
            Self::Pad { .. } => "pad",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::DimensionSize { .. } => "get_dimension_size",
            Self::Dot { .. } => "dot_general",
            Self::Convolution { .. } => "convolution",
            Self::Fft { .. } => "fft",
            Self::Cholesky { .. } => "cholesky",
            Self::TriangularSolve { .. } => "triangular_solve",
            Self::BatchNormInference { .. } => "batch_norm_inference",
            Self::BatchNormTraining { .. } => "batch_norm_training",
            Self::BatchNormGrad { .. } => "batch_norm_grad",
            Self::Reduce { .. } => "reduce",
            Self::ReduceWindow { .. } => "reduce_window",
            Self::SelectAndScatter { .. } => "select_and_scatter",
            Self::Sort { .. } => "sort",
            Self::Map { .. } => "map",
            Self::RngBitGenerator { .. } => "rng_bit_generator",
            Self::Rng { .. } => "rng",
            Self::While { .. } => "while",
            Self::If { .. } => "if",
            Self::Case { .. } => "case",
            Self::Call { .. } => "call",
            Self::Composite { .. } => "composite",
            Self::Scope { .. } => "scope",
            Self::CustomCall(_) => "custom_call",
            Self::Identity { .. } => "identity",
            Self::OptimizationBarrier { .. } => "optimization_barrier",
            Self::Tuple { .. } => "tuple",
            Self::TupleElement { .. } => "get_tuple_element",
            Self::AfterAll { .. } => "after_all",
            Self::Send { .. } => "send",
            Self::Recv { .. } => "recv",
            Self::ReplicaId => "replica_id",
            Self::PartitionId => "partition_id",
            Self::AllReduce { .. } => "all_reduce",
            Self::AllGather { .. } => "all_gather",
            Self::AllToAll { .. } => "all_to_all",
            Self::ReduceScatter { .. } => "reduce_scatter",
            Self::CollectiveBroadcast { .. } => "collective_broadcast",
            Self::CollectivePermute { .. } => "collective_permute",
            Self::Unknown { name, .. } => name,
        }
    }

    /// Its operands, in the specification's order. The values that its regions use are not listed.
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Self::Constant(_) | Self::Iota { .. } | Self::ReplicaId | Self::PartitionId => vec![],
            Self::Unary { operand, .. }
            | Self::Convert { operand }
            | Self::Bitcast { operand }
            | Self::ReducePrecision { operand, .. }
            | Self::Broadcast { operand, .. }
            | Self::Reshape { operand }
            | Self::Transpose { operand, .. }
            | Self::Reverse { operand, .. }
            | Self::Slice { operand, .. }
            | Self::DimensionSize { operand, .. }
            | Self::Fft { operand, .. }
            | Self::Cholesky { operand, .. }
            | Self::RngBitGenerator { state: operand, .. }
            | Self::If { condition: operand, .. }
            | Self::Case { index: operand, .. }
            | Self::Identity { operand }
            | Self::TupleElement { tuple: operand, .. }
            | Self::Recv { token: operand, .. }
            | Self::ReduceScatter { operand, .. }
            | Self::CollectiveBroadcast { operand, .. }
            | Self::CollectivePermute { operand, .. } => vec![*operand],
            Self::Binary { lhs, rhs, .. }
            | Self::Compare { lhs, rhs, .. }
            | Self::Dot { lhs, rhs, .. }
            | Self::Convolution { lhs, rhs, .. } => vec![*lhs, *rhs],
            Self::Pad { operand, value, .. } => vec![*operand, *value],
            Self::Gather { operand, indices, .. } => vec![*operand, *indices],
            Self::TriangularSolve { a, b, .. } => vec![*a, *b],
            Self::Fma { lhs, rhs, addend } => vec![*lhs, *rhs, *addend],
            Self::Select { condition, on_true, on_false } => vec![*condition, *on_true, *on_false],
            Self::Clamp { min, operand, max } => vec![*min, *operand, *max],
            Self::SelectAndScatter { operand, source, init, .. } => vec![*operand, *source, *init],
            Self::Rng { a, b, shape, .. } => vec![*a, *b, *shape],
            Self::BatchNormInference { operand, scale, offset, mean, variance, .. } => {
                vec![*operand, *scale, *offset, *mean, *variance]
            }
            Self::BatchNormTraining { operand, scale, offset, .. } => {
                vec![*operand, *scale, *offset]
            }
            Self::BatchNormGrad { operand, scale, mean, variance, grad_output, .. } => {
                vec![*operand, *scale, *mean, *variance, *grad_output]
            }
            Self::DynamicSlice { operand, starts, .. } => [&[*operand], &starts[..]].concat(),
            Self::DynamicUpdateSlice { operand, update, starts } => {
                [&[*operand, *update], &starts[..]].concat()
            }
            Self::Scatter { inputs, indices, updates, .. } => {
                [&inputs[..], &[*indices], &updates[..]].concat()
            }
            Self::Reduce { inputs, inits, .. } | Self::ReduceWindow { inputs, inits, .. } => {
                [&inputs[..], &inits[..]].concat()
            }
            Self::Send { inputs, token, .. } => [&inputs[..], &[*token]].concat(),
            Self::CustomCall(call) => call.operands.clone(),
            Self::Concatenate { inputs: operands, .. }
            | Self::Sort { inputs: operands, .. }
            | Self::Map { inputs: operands, .. }
            | Self::While { inits: operands, .. }
            | Self::Call { arguments: operands, .. }
            | Self::Composite { arguments: operands, .. }
            | Self::Scope { arguments: operands, .. }
            | Self::OptimizationBarrier { operands }
            | Self::Tuple { elements: operands }
            | Self::AfterAll { tokens: operands }
            | Self::AllReduce { operands, .. }
            | Self::AllGather { operands, .. }
            | Self::AllToAll { operands, .. }
            | Self::Unknown { operands, .. } => operands.clone(),
        }
    }

    /// Its regions, in the specification's order.
    pub fn regions(&self) -> Vec<&Region> {
        match self {
            Self::Scatter { body, .. }
            | Self::Reduce { body, .. }
            | Self::ReduceWindow { body, .. }
            | Self::Sort { comparator: body, .. }
            | Self::Map { body, .. }
            | Self::Scope { body, .. }
            | Self::AllReduce { body, .. }
            | Self::ReduceScatter { body, .. } => vec![body],
            Self::SelectAndScatter { select, scatter, .. } => vec![select, scatter],
            Self::While { condition, body, .. } => vec![condition, body],
            Self::If { on_true, on_false, .. } => vec![on_true, on_false],
            Self::Case { branches: regions, .. } | Self::Unknown { regions, .. } => {
                regions.iter().collect()
            }
            _ => vec![],
        }
    }

    /// The functions that it may call. Those that its regions call are not listed.
    pub fn callees(&self) -> &[FunctionId] {
        match self {
            Self::Call { callee, .. } | Self::Composite { decomposition: callee, .. } => {
                std::slice::from_ref(callee)
            }
            Self::CustomCall(call) => &call.callees,
            Self::Unknown { callees, .. } => callees,
            _ => &[],
        }
    }
}
