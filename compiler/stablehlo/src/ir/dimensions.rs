//! The dimension numbers of the ops that have many. An *axis* is the index of a dimension.

/// Which axes of a `dot_general`'s operands are paired. The result has the batch axes, then the
/// other axes of `lhs`, then the other axes of `rhs`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DotDimensions {
    /// The batch axes of `lhs`.
    pub lhs_batching: Vec<usize>,
    /// The matching axes of `rhs`.
    pub rhs_batching: Vec<usize>,
    /// The axes of `lhs` that are summed over.
    pub lhs_contracting: Vec<usize>,
    /// The matching axes of `rhs`.
    pub rhs_contracting: Vec<usize>,
}

/// The role of each axis of a convolution's input, kernel and output.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ConvolutionDimensions {
    pub input_batch: usize,
    pub input_feature: usize,
    pub input_spatial: Vec<usize>,
    pub kernel_input_feature: usize,
    pub kernel_output_feature: usize,
    pub kernel_spatial: Vec<usize>,
    pub output_batch: usize,
    pub output_feature: usize,
    pub output_spatial: Vec<usize>,
}

/// How a `gather` maps indices. The fields have the specification's names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GatherDimensions {
    /// The axes of the result that run within a slice, in increasing order.
    pub offset_dims: Vec<usize>,
    /// The axes of the operand that the result lacks, in increasing order.
    pub collapsed_slice_dims: Vec<usize>,
    /// The batch axes of the operand, in increasing order.
    pub operand_batching_dims: Vec<usize>,
    /// The matching axes of the indices.
    pub start_indices_batching_dims: Vec<usize>,
    /// The axis of the operand that each entry of an index vector is for.
    pub start_index_map: Vec<usize>,
    /// The axis of the indices that holds the vectors. If it is their rank, each has one entry.
    pub index_vector_dim: usize,
}

/// How a `scatter` maps indices. The fields have the specification's names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ScatterDimensions {
    /// The axes of the updates that run within a window, in increasing order.
    pub update_window_dims: Vec<usize>,
    /// The axes of the inputs that the updates lack, in increasing order.
    pub inserted_window_dims: Vec<usize>,
    /// The batch axes of the inputs, in increasing order.
    pub input_batching_dims: Vec<usize>,
    /// The matching axes of the indices.
    pub scatter_indices_batching_dims: Vec<usize>,
    /// The axis of the inputs that each entry of an index vector is for.
    pub scatter_dims_to_operand_dims: Vec<usize>,
    /// The axis of the indices that holds the vectors. If it is their rank, each has one entry.
    pub index_vector_dim: usize,
}

/// How a window moves along one axis. The dilated and padded sizes fit an `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowAxis {
    /// The window's size before dilation. It is at least 1. For a convolution it is the kernel's.
    pub size: usize,
    /// The step from one window to the next. It is at least 1.
    pub stride: usize,
    /// The padding before the dilated input. A negative amount removes elements.
    pub low: i64,
    /// The padding after it.
    pub high: i64,
    /// The distance between the input's elements. It is at least 1.
    pub base_dilation: usize,
    /// The distance between the window's elements. It is at least 1.
    pub window_dilation: usize,
    /// Whether the window is read backwards. Only a convolution's may be.
    pub reversed: bool,
}

/// How `pad` changes one axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Padding {
    /// The elements added at the start. A negative amount removes some.
    pub low: i64,
    /// The elements added at the end. A negative amount removes some.
    pub high: i64,
    /// The elements added between each two, before the ends are changed.
    pub interior: usize,
}
