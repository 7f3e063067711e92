//! The operations. Their meaning is that of <https://openxla.org/stablehlo/spec>.

use std::sync::Arc;

use crate::{
    Accuracy, Attribute, Attributes, BinaryOp, ConvolutionDimensions, Direction, DotDimensions,
    FunctionId, GatherDimensions, Literal, Padding, Region, ScatterDimensions, UnaryOp, Value,
    WindowAxis,
};

/// What an operation computes. Every version of an op in the bytecode becomes the same variant, so
/// a variant gains fields as StableHLO grows, and a pattern for one must end in `..`.
///
/// An op has one result, and its operands and result are tensors, unless its variant says
/// otherwise. What the result's type already tells, such as the shape of a `reshape`, has no field.
///
/// The region that combines elements in a reduction, a scatter or the like takes scalars: the
/// accumulated ones, and then the new ones. Their types may be wider than the inputs' elements,
/// which are then converted first.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Op {
    /// A constant.
    Constant(Literal),
    /// Each element is its own index along `axis`.
    #[non_exhaustive]
    Iota { axis: usize },

    /// A function of each element.
    #[non_exhaustive]
    Unary { op: UnaryOp, operand: Value, accuracy: Accuracy },
    /// A function of each pair of elements. The operands have one type.
    #[non_exhaustive]
    Binary { op: BinaryOp, lhs: Value, rhs: Value },
    /// `lhs * rhs + addend`, rounded once. The operands have one type.
    #[non_exhaustive]
    Fma { lhs: Value, rhs: Value, addend: Value },
    /// A comparison. With `total_order`, floats are ordered as by `f64::total_cmp`.
    #[non_exhaustive]
    Compare { direction: Direction, total_order: bool, lhs: Value, rhs: Value },
    /// A choice for each element. `condition` may be a scalar.
    #[non_exhaustive]
    Select { condition: Value, on_true: Value, on_false: Value },
    /// `min(max(operand, min), max)`. Either bound may be a scalar.
    #[non_exhaustive]
    Clamp { min: Value, operand: Value, max: Value },
    /// The same numbers, in the result's element type.
    #[non_exhaustive]
    Convert { operand: Value },
    /// The same bits. If the widths differ, the narrower type has one more axis, at the end.
    #[non_exhaustive]
    Bitcast { operand: Value },
    /// Rounds to a narrower float format, and back.
    #[non_exhaustive]
    ReducePrecision { operand: Value, exponent_bits: usize, mantissa_bits: usize },

    /// `broadcast_in_dim`, and the older `broadcast`. The operand's axis `i` is the result's
    /// `axes[i]`, and has that size or size 1. The axes may be in any order.
    #[non_exhaustive]
    Broadcast { operand: Value, axes: Vec<usize> },
    /// The same elements in row-major order, in the result's shape.
    #[non_exhaustive]
    Reshape { operand: Value },
    /// The result's axis `i` is the operand's `permutation[i]`.
    #[non_exhaustive]
    Transpose { operand: Value, permutation: Vec<usize> },
    /// Reverses the order along each of `axes`.
    #[non_exhaustive]
    Reverse { operand: Value, axes: Vec<usize> },
    /// Along each axis, the elements from `starts` to before `limits`, in steps of `strides`.
    #[non_exhaustive]
    Slice { operand: Value, starts: Vec<usize>, limits: Vec<usize>, strides: Vec<usize> },
    /// A slice with a scalar start for each axis. Starts are clamped so that the slice fits.
    #[non_exhaustive]
    DynamicSlice { operand: Value, starts: Vec<Value>, sizes: Vec<usize> },
    /// The operand with a part replaced. Starts are clamped so that the update fits.
    #[non_exhaustive]
    DynamicUpdateSlice { operand: Value, update: Value, starts: Vec<Value> },
    /// Joins one or more tensors along `axis`.
    #[non_exhaustive]
    Concatenate { inputs: Vec<Value>, axis: usize },
    /// Pads each axis with the scalar `value`.
    #[non_exhaustive]
    Pad { operand: Value, value: Value, padding: Vec<Padding> },
    /// Slices at many starts, each clamped so that the slice fits.
    #[non_exhaustive]
    Gather {
        operand: Value,
        indices: Value,
        dimensions: GatherDimensions,
        slice_sizes: Vec<usize>,
        indices_are_sorted: bool,
    },
    /// Combines updates into the inputs, and skips what is out of bounds. One result for each
    /// input.
    #[non_exhaustive]
    Scatter {
        inputs: Vec<Value>,
        indices: Value,
        updates: Vec<Value>,
        dimensions: ScatterDimensions,
        indices_are_sorted: bool,
        unique_indices: bool,
        body: Region,
    },
    /// The size of an axis, as an `i32` scalar.
    #[non_exhaustive]
    DimensionSize { operand: Value, axis: usize },

    /// `dot_general`, and the older `dot`. Both operands and the result may differ in element type.
    #[non_exhaustive]
    Dot {
        lhs: Value,
        rhs: Value,
        dimensions: DotDimensions,
        precision: [Precision; 2],
        algorithm: Option<DotAlgorithm>,
    },
    /// A convolution of `lhs` with the kernel `rhs`. The window has an entry for each spatial axis.
    /// The operands have one element type, and the result may have another.
    #[non_exhaustive]
    Convolution {
        lhs: Value,
        rhs: Value,
        dimensions: Box<ConvolutionDimensions>,
        window: Vec<WindowAxis>,
        feature_groups: usize,
        batch_groups: usize,
        precision: [Precision; 2],
    },
    /// A Fourier transform over the last one to three axes. `lengths` are those of the signal.
    #[non_exhaustive]
    Fft { operand: Value, kind: FftKind, lengths: Vec<usize> },
    /// The Cholesky factor of each matrix in the last two axes.
    #[non_exhaustive]
    Cholesky { operand: Value, lower: bool },
    /// Solves `op(a) * x = b` if `left_side`, and otherwise `x * op(a) = b`.
    #[non_exhaustive]
    TriangularSolve {
        a: Value,
        b: Value,
        left_side: bool,
        lower: bool,
        unit_diagonal: bool,
        transpose_a: Transpose,
    },
    /// Normalizes with a given mean and variance.
    #[non_exhaustive]
    BatchNormInference {
        operand: Value,
        scale: Value,
        offset: Value,
        mean: Value,
        variance: Value,
        epsilon: f64,
        feature_axis: usize,
    },
    /// Normalizes. The results are the output, the mean and the variance.
    #[non_exhaustive]
    BatchNormTraining {
        operand: Value,
        scale: Value,
        offset: Value,
        epsilon: f64,
        feature_axis: usize,
    },
    /// The results are the gradients of the operand, the scale and the offset.
    #[non_exhaustive]
    BatchNormGrad {
        operand: Value,
        scale: Value,
        mean: Value,
        variance: Value,
        grad_output: Value,
        epsilon: f64,
        feature_axis: usize,
    },

    /// Reduces over `axes`, which may be in any order. One result for each input.
    #[non_exhaustive]
    Reduce { inputs: Vec<Value>, inits: Vec<Value>, axes: Vec<usize>, body: Region },
    /// Reduces each window, which has an entry for every axis. One result for each input.
    #[non_exhaustive]
    ReduceWindow { inputs: Vec<Value>, inits: Vec<Value>, window: Vec<WindowAxis>, body: Region },
    /// Adds each element of `source` at the place that `select` picks in its window of `operand`.
    #[non_exhaustive]
    SelectAndScatter {
        operand: Value,
        source: Value,
        init: Value,
        window: Vec<WindowAxis>,
        select: Region,
        scatter: Region,
    },
    /// Sorts the inputs together. The comparator takes two scalars of the first input, then two of
    /// the second, and so on. One result for each input.
    #[non_exhaustive]
    Sort { inputs: Vec<Value>, axis: usize, is_stable: bool, comparator: Region },
    /// Applies a function of scalars to each element.
    #[non_exhaustive]
    Map { inputs: Vec<Value>, body: Region },

    /// The results are the next state, and random bits.
    #[non_exhaustive]
    RngBitGenerator { algorithm: RngAlgorithm, state: Value },
    /// Random numbers from a hidden state. `shape` holds the result's dimensions.
    #[non_exhaustive]
    Rng { distribution: Distribution, a: Value, b: Value, shape: Value },

    /// A loop. Both regions take the carried values, which are of any types and are the results.
    #[non_exhaustive]
    While { inits: Vec<Value>, condition: Region, body: Region },
    /// Runs one of two regions, which take nothing. Its results are that region's, of any types.
    #[non_exhaustive]
    If { condition: Value, on_true: Region, on_false: Region },
    /// Like `If`, by an `i32` scalar. An index that is out of range picks the last branch.
    #[non_exhaustive]
    Case { index: Value, branches: Vec<Region> },
    /// Calls a function. Its arguments and results are of any types.
    #[non_exhaustive]
    Call { callee: FunctionId, arguments: Vec<Value> },
    /// A named op, such as `chlo.top_k`, that means the same as a call of `decomposition`.
    #[non_exhaustive]
    Composite {
        name: Arc<str>,
        version: i64,
        attributes: Attributes,
        decomposition: FunctionId,
        arguments: Vec<Value>,
    },
    /// Runs `body` on the arguments, and has its results. It stands for Shardy's named computation,
    /// and for a manual computation that splits nothing.
    #[non_exhaustive]
    Scope { arguments: Vec<Value>, body: Region },
    /// A call of something outside the module. Its operands and results are of any types,
    /// unchecked.
    CustomCall(Box<CustomCall>),

    /// The operand itself, of any type. It stands for Shardy's constraints and the casts around
    /// them.
    #[non_exhaustive]
    Identity { operand: Value },
    /// The operands themselves, of any types, as one result each. Nothing should be moved across
    /// it.
    #[non_exhaustive]
    OptimizationBarrier { operands: Vec<Value> },
    /// Makes a tuple.
    #[non_exhaustive]
    Tuple { elements: Vec<Value> },
    /// Takes one element of a tuple.
    #[non_exhaustive]
    TupleElement { tuple: Value, index: usize },
    /// A token that follows the given ones. `create_token` is this with none.
    #[non_exhaustive]
    AfterAll { tokens: Vec<Value> },
    /// Sends values of any types. The result is a token.
    #[non_exhaustive]
    Send { inputs: Vec<Value>, token: Value, channel: Channel },
    /// The results are the values received, and then a token.
    #[non_exhaustive]
    Recv { token: Value, channel: Channel },

    /// The number of this replica, as a `ui32` scalar.
    ReplicaId,
    /// The number of this partition, as a `ui32` scalar.
    PartitionId,
    /// Reduces each operand across a group of devices. One result for each operand.
    #[non_exhaustive]
    AllReduce { operands: Vec<Value>, groups: Groups, body: Region },
    /// Joins each operand across a group along `axis`. One result for each operand.
    #[non_exhaustive]
    AllGather { operands: Vec<Value>, axis: usize, groups: Groups },
    /// Splits each operand, exchanges the parts and joins them. One result for each operand.
    #[non_exhaustive]
    AllToAll {
        operands: Vec<Value>,
        split_axis: usize,
        concat_axis: usize,
        split_count: usize,
        groups: Groups,
    },
    /// Reduces across a group, and keeps this device's part along `axis`.
    #[non_exhaustive]
    ReduceScatter { operand: Value, axis: usize, groups: Groups, body: Region },
    /// The operand of the group's first device. A device that is in no group gets zeros.
    #[non_exhaustive]
    CollectiveBroadcast { operand: Value, groups: Groups },
    /// Sends from the first device of each pair to the second. A device that gets nothing has
    /// zeros.
    #[non_exhaustive]
    CollectivePermute { operand: Value, pairs: Vec<[usize; 2]> },

    /// An op that the IR cannot express, under its name in the bytecode, with the functions that it
    /// is known to call. `read` refuses a module that has one.
    #[non_exhaustive]
    Unknown { name: Arc<str>, operands: Vec<Value>, regions: Vec<Region>, callees: Vec<FunctionId> },
}

/// A call of something that the module does not define.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CustomCall {
    /// The name of what is called, such as `Qr`.
    pub target: Arc<str>,
    /// Its operands.
    pub operands: Vec<Value>,
    /// Whether it must run even if nothing uses its results.
    pub has_side_effect: bool,
    /// A string or a dictionary for the target. JAX often puts a dictionary in the operation's
    /// attribute `mhlo.backend_config` instead.
    pub config: Attribute,
    /// XLA's number for the calling convention. Its typed FFI is 4.
    pub api_version: u64,
    /// The functions that the target may call.
    pub callees: Vec<FunctionId>,
    /// For each operand, its axes from the fastest to the slowest. Empty if none are asked for.
    pub operand_layouts: Vec<Vec<usize>>,
    /// The same for the results.
    pub result_layouts: Vec<Vec<usize>>,
    /// The results that share memory with operands.
    pub aliases: Vec<Alias>,
}

/// A result of a custom call that shares memory with an operand.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Alias {
    /// The path to the result. Several results count as one tuple.
    pub result_path: Vec<usize>,
    /// The operand's index.
    pub operand: usize,
    /// The path within that operand, if it is a tuple.
    pub operand_path: Vec<usize>,
}

/// The channel of a send or a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Channel {
    /// Its number.
    pub id: i64,
    /// Whether the other end is the host, and not another device.
    pub is_host_transfer: bool,
}

/// The sets of devices that take part in a collective together.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Groups {
    /// The devices of each group. With no groups, all devices form one.
    Listed(Vec<Vec<usize>>),
    /// The groups lie along axes of a mesh, so each device is in one.
    MeshAxes,
}

/// How exactly a product should treat an operand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Precision {
    #[default]
    Default,
    High,
    Highest,
}

/// The arithmetic that a `dot_general` asks for. Types have their names in StableHLO's text,
/// since one of them, `tf32`, is no tensor's element.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DotAlgorithm {
    /// The types that the two operands are rounded to.
    pub operand_types: [&'static str; 2],
    /// The type of the sums.
    pub accumulation_type: &'static str,
    /// How many parts each operand is split into.
    pub components: [usize; 2],
    /// How many products of parts are made.
    pub products: usize,
    /// Whether some sums may be less exact.
    pub allows_imprecise_accumulation: bool,
}

/// Which Fourier transform is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FftKind {
    /// Complex to complex.
    Forward,
    /// Complex to complex, and divided by the number of points.
    Inverse,
    /// Real to complex. The last axis keeps `length / 2 + 1` elements.
    RealForward,
    /// The inverse of that.
    RealInverse,
}

/// What a triangular solve does to its matrix first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transpose {
    /// Nothing.
    None,
    /// It transposes it.
    Plain,
    /// It transposes and conjugates it.
    Adjoint,
}

/// The generator of random bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum RngAlgorithm {
    Default,
    ThreeFry,
    Philox,
}

/// The distribution of [`Op::Rng`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Distribution {
    /// From `a` to before `b`.
    Uniform,
    /// With mean `a` and standard deviation `b`.
    Normal,
}
