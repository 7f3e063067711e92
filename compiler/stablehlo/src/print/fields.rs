//! Prints the fields of an op that are neither values, regions nor callees.

use std::fmt::{self, Display, Formatter};

use super::{separated, trailing};
use crate::{Accuracy, CustomCall, Op, Precision, WindowAxis};

/// Writes each variable as ` name=value`.
macro_rules! show {
    ($f:ident, $($field:ident),*) => {
        write!($f, concat!($(" ", stringify!($field), "={:?}"),*), $($field),*)
    };
}

/// Shows the size, and whatever else differs from the default.
impl Display for WindowAxis {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { size, stride, low, high, base_dilation, window_dilation, reversed } = *self;
        write!(f, "{size}")?;
        if stride != 1 {
            show!(f, stride)?;
        }
        if low != 0 || high != 0 {
            show!(f, low, high)?;
        }
        if base_dilation != 1 || window_dilation != 1 {
            show!(f, base_dilation, window_dilation)?;
        }
        if reversed {
            f.write_str(" reversed")?;
        }
        Ok(())
    }
}

fn show_window(f: &mut Formatter<'_>, window: &[WindowAxis]) -> fmt::Result {
    write!(f, " window=[{}]", separated(window.iter()))
}

fn show_precision(f: &mut Formatter<'_>, precision: &[Precision; 2]) -> fmt::Result {
    if *precision == [Precision::Default; 2] { Ok(()) } else { show!(f, precision) }
}

fn show_custom_call(f: &mut Formatter<'_>, call: &CustomCall) -> fmt::Result {
    let CustomCall { target, has_side_effect, api_version, config, aliases, .. } = call;
    let CustomCall { operand_layouts, result_layouts, .. } = call;
    show!(f, target, has_side_effect, api_version)?;
    write!(f, " config={config}")?;
    if !operand_layouts.is_empty() || !result_layouts.is_empty() {
        show!(f, operand_layouts, result_layouts)?;
    }
    if aliases.is_empty() { Ok(()) } else { show!(f, aliases) }
}

pub(super) fn show(f: &mut Formatter<'_>, op: &Op) -> fmt::Result {
    match op {
        Op::Constant(literal) => write!(f, " {literal}"),
        Op::Iota { axis } | Op::Concatenate { axis, .. } | Op::DimensionSize { axis, .. } => {
            show!(f, axis)
        }
        Op::Unary { accuracy, .. } if *accuracy != Accuracy::Default => show!(f, accuracy),
        Op::Compare { direction, total_order, .. } => {
            write!(f, " {}{}", direction.name(), if *total_order { " total_order" } else { "" })
        }
        Op::ReducePrecision { exponent_bits, mantissa_bits, .. } => {
            show!(f, exponent_bits, mantissa_bits)
        }
        Op::Broadcast { axes, .. } | Op::Reverse { axes, .. } | Op::Reduce { axes, .. } => {
            show!(f, axes)
        }
        Op::Transpose { permutation, .. } => show!(f, permutation),
        Op::Slice { starts, limits, strides, .. } => show!(f, starts, limits, strides),
        Op::DynamicSlice { sizes, .. } => show!(f, sizes),
        Op::Pad { padding, .. } => show!(f, padding),
        Op::Gather { dimensions, slice_sizes, indices_are_sorted, .. } => {
            show!(f, dimensions, slice_sizes, indices_are_sorted)
        }
        Op::Scatter { dimensions, indices_are_sorted, unique_indices, .. } => {
            show!(f, dimensions, indices_are_sorted, unique_indices)
        }
        Op::Dot { dimensions, precision, algorithm, .. } => {
            if !dimensions.lhs_batching.is_empty() || !dimensions.rhs_batching.is_empty() {
                write!(f, " batching={:?}x{:?}", dimensions.lhs_batching, dimensions.rhs_batching)?;
            }
            let lhs = &dimensions.lhs_contracting;
            write!(f, " contracting={lhs:?}x{:?}", dimensions.rhs_contracting)?;
            show_precision(f, precision)?;
            algorithm.as_ref().map_or(Ok(()), |algorithm| show!(f, algorithm))
        }
        Op::Convolution { dimensions, window, feature_groups, batch_groups, precision, .. } => {
            show_window(f, window)?;
            show!(f, feature_groups, batch_groups, dimensions)?;
            show_precision(f, precision)
        }
        Op::Fft { kind, lengths, .. } => show!(f, kind, lengths),
        Op::Cholesky { lower, .. } => show!(f, lower),
        Op::TriangularSolve { left_side, lower, unit_diagonal, transpose_a, .. } => {
            show!(f, left_side, lower, unit_diagonal, transpose_a)
        }
        Op::BatchNormInference { epsilon, feature_axis, .. }
        | Op::BatchNormTraining { epsilon, feature_axis, .. }
        | Op::BatchNormGrad { epsilon, feature_axis, .. } => show!(f, epsilon, feature_axis),
        Op::ReduceWindow { window, .. } | Op::SelectAndScatter { window, .. } => {
            show_window(f, window)
        }
        Op::Sort { axis, is_stable, .. } => show!(f, axis, is_stable),
        Op::RngBitGenerator { algorithm, .. } => show!(f, algorithm),
        Op::Rng { distribution, .. } => show!(f, distribution),
        Op::Composite { name, version, attributes, .. } => {
            show!(f, name, version)?;
            write!(f, "{}", trailing(attributes))
        }
        Op::CustomCall(call) => show_custom_call(f, call),
        Op::TupleElement { index, .. } => show!(f, index),
        Op::Send { channel, .. } | Op::Recv { channel, .. } => show!(f, channel),
        Op::AllReduce { groups, .. } | Op::CollectiveBroadcast { groups, .. } => show!(f, groups),
        Op::AllGather { axis, groups, .. } | Op::ReduceScatter { axis, groups, .. } => {
            show!(f, axis, groups)
        }
        Op::AllToAll { split_axis, concat_axis, split_count, groups, .. } => {
            show!(f, split_axis, concat_axis, split_count, groups)
        }
        Op::CollectivePermute { pairs, .. } => show!(f, pairs),
        _ => Ok(()),
    }
}
