//! The ops that are known, and the names of their properties.
//!
//! A file stores an operation's properties without names, in the alphabetical order of their names.
//! So each version of an op needs a row here. `ops` then asks for properties by name, whatever the
//! version, and has a default for those that older versions lack.

use crate::{BinaryOp, UnaryOp};

/// No op that is known has a longer name.
const LONGEST_NAME: usize = 64;

/// How one version of an op is stored.
#[derive(Clone, Copy)]
pub(super) struct Layout<'a> {
    /// The op's name, without its dialect and its version.
    pub(super) op: &'a str,
    /// The names of its properties, separated by spaces. One that may be absent ends with `?`.
    /// MLIR's own ops have no versions, so for them there is a list for each form that they have
    /// had. There, `_` stands for a property that is not needed.
    pub(super) forms: &'static [&'static str],
}

pub(super) fn layout<'a>(dialect: &[u8], name: &'a [u8]) -> Option<Layout<'a>> {
    // This runs for every operation, so it must not read all of a huge name.
    if name.len() > LONGEST_NAME {
        return None;
    }
    let name = str::from_utf8(name).ok()?;
    if dialect == b"vhlo" {
        let (op, version) = name.rsplit_once("_v")?;
        return Some(Layout { op, forms: vhlo(op, version.parse().ok()?)? });
    }
    let (op, forms): (_, &[_]) = match (dialect, name) {
        (b"builtin", "module") => ("module", &["sym_name? sym_visibility?", "sym_name? _? _?"]),
        (b"func", "func") => (
            "func",
            &[
                "arg_attrs? function_type res_attrs? sym_name sym_visibility?",
                "arg_attrs? function_type no_inline? res_attrs? sym_name sym_visibility?",
                "arg_attrs? function_type no_inline? res_attrs? sym_name _? _?",
            ],
        ),
        (b"func", "call") => (
            "call",
            &[
                "callee",
                "callee no_inline?",
                "arg_attrs? callee res_attrs?",
                "arg_attrs? callee no_inline? res_attrs?",
            ],
        ),
        (b"stablehlo", "composite") => {
            ("composite", &["composite_attributes? decomposition name version?"])
        }
        // The properties of the rest are not needed, so they are not read.
        (b"func" | b"stablehlo" | b"mhlo" | b"sdy", "return") => ("return", &[]),
        (b"builtin", "unrealized_conversion_cast") => ("identity", &[]),
        (b"sdy", "sharding_constraint" | "reshard" | "propagation_barrier" | "data_flow_edge") => {
            ("identity", &[])
        }
        (b"sdy", "manual_computation" | "named_computation") => ("scope", &[]),
        (b"sdy", "mesh" | "sharding_group") => ("hint", &[]),
        _ => return None,
    };
    Some(Layout { op, forms })
}

fn vhlo(op: &str, version: u32) -> Option<&'static [&'static str]> {
    Some(match (op, version) {
        ("exp2" | "log2", 1) => &["result_accuracy"],
        (_, 1) if UnaryOp::from_name(op).is_some() || BinaryOp::from_name(op).is_some() => &[""],
        (
            "cbrt"
            | "cosine"
            | "exponential"
            | "exponential_minus_one"
            | "log"
            | "log_plus_one"
            | "logistic"
            | "rsqrt"
            | "sine"
            | "sqrt"
            | "tan"
            | "tanh",
            2,
        ) => &["result_accuracy"],
        (
            "after_all"
            | "bitcast_convert"
            | "case"
            | "clamp"
            | "convert"
            | "create_token"
            | "dynamic_update_slice"
            | "fma"
            | "if"
            | "optimization_barrier"
            | "partition_id"
            | "replica_id"
            | "reshape"
            | "return"
            | "select"
            | "tuple"
            | "while",
            1,
        ) => &[""],
        ("all_gather", 1 | 2) => {
            &["all_gather_dim channel_id replica_groups use_global_device_ids"]
        }
        ("all_reduce", 1 | 2) => &["channel_id replica_groups use_global_device_ids"],
        ("all_to_all", 1 | 2) => {
            &["channel_id concat_dimension replica_groups split_count split_dimension"]
        }
        ("batch_norm_grad" | "batch_norm_inference" | "batch_norm_training", 1) => {
            &["epsilon feature_index"]
        }
        ("broadcast", 1) => &["broadcast_sizes"],
        ("broadcast_in_dim", 1) => &["broadcast_dimensions"],
        ("call", 1) => &["callee"],
        ("cholesky", 1) => &["lower"],
        ("collective_broadcast", 1) => &["channel_id replica_groups"],
        ("collective_broadcast", 2) => &["channel_id has_dynamic_root replica_groups"],
        ("collective_permute", 1) => &["channel_id source_target_pairs"],
        ("compare", 1) => &["compare_type comparison_direction"],
        ("composite", 1 | 2) => &["composite_attributes decomposition name version"],
        ("concatenate" | "get_dimension_size", 1) => &["dimension"],
        ("constant", 1) => &["value"],
        ("convolution", 1) => &["batch_group_count feature_group_count input_batch_dimension \
             input_feature_dimension input_spatial_dimensions kernel_input_feature_dimension \
             kernel_output_feature_dimension kernel_spatial_dimensions lhs_dilation \
             output_batch_dimension output_feature_dimension output_spatial_dimensions padding \
             precision_config rhs_dilation window_reversal window_strides"],
        ("custom_call", 1) => &["api_version backend_config call_target_name called_computations \
             has_side_effect operand_layouts output_operand_aliases result_layouts"],
        ("custom_call", 2) => &["api_version backend_config call_target_name called_computations \
             has_side_effect operand_layouts output_operand_aliases result_layouts result_tilings"],
        ("dot", 1) => &["precision_config"],
        ("dot_general", 1) => &["lhs_batching_dimensions lhs_contracting_dimensions \
             precision_config rhs_batching_dimensions rhs_contracting_dimensions"],
        ("dot_general", 2) => &["accumulation_type allow_imprecise_accumulation \
             lhs_batching_dimensions lhs_component_count lhs_contracting_dimensions \
             lhs_precision_type num_primitive_operations precision_config rhs_batching_dimensions \
             rhs_component_count rhs_contracting_dimensions rhs_precision_type"],
        ("dot_general", 3) => &["accumulation_type allow_imprecise_accumulation \
             block_scaling_config lhs_batching_dimensions lhs_component_count \
             lhs_contracting_dimensions lhs_precision_type num_primitive_operations \
             precision_config rhs_batching_dimensions rhs_component_count \
             rhs_contracting_dimensions rhs_precision_type sparsity_config"],
        ("dynamic_slice", 1) => &["slice_sizes"],
        ("fft", 1) => &["fft_length fft_type"],
        ("func", 1) => &["arg_attrs function_type res_attrs sym_name sym_visibility"],
        ("gather", 1) => &["collapsed_slice_dims index_vector_dim indices_are_sorted offset_dims \
             slice_sizes start_index_map"],
        ("gather", 2) => &["collapsed_slice_dims index_vector_dim indices_are_sorted offset_dims \
             operand_batching_dims slice_sizes start_index_map start_indices_batching_dims"],
        ("get_tuple_element", 1) => &["index"],
        ("iota", 1) => &["iota_dimension"],
        ("map" | "reduce" | "reverse", 1) => &["dimensions"],
        ("pad", 1) => &["edge_padding_high edge_padding_low interior_padding"],
        ("recv" | "send", 1) => &["channel_id channel_type is_host_transfer"],
        ("recv" | "send", 2) => &["channel_id channel_type is_host_transfer source_target_pairs"],
        ("reduce_precision", 1) => &["exponent_bits mantissa_bits"],
        ("reduce_scatter", 1) => {
            &["channel_id replica_groups scatter_dimension use_global_device_ids"]
        }
        ("reduce_window", 1) => {
            &["base_dilations padding window_dilations window_dimensions window_strides"]
        }
        ("rng", 1) => &["rng_distribution"],
        ("rng_bit_generator", 1) => &["rng_algorithm"],
        ("scatter", 1) => &["index_vector_dim indices_are_sorted inserted_window_dims \
             scatter_dims_to_operand_dims unique_indices update_window_dims"],
        ("scatter", 2) => &["index_vector_dim indices_are_sorted input_batching_dims \
             inserted_window_dims scatter_dims_to_operand_dims scatter_indices_batching_dims \
             unique_indices update_window_dims"],
        ("select_and_scatter", 1) => &["padding window_dimensions window_strides"],
        ("slice", 1) => &["limit_indices start_indices strides"],
        ("sort", 1) => &["dimension is_stable"],
        ("transpose", 1) => &["permutation"],
        ("triangular_solve", 1) => &["left_side lower transpose_a unit_diagonal"],
        _ => return None,
    })
}
