//! Tests of the verifier. Each breaks one thing in a valid module.

use ebbtide_stablehlo::ErrorKind::{Invalid, Unsupported};
use ebbtide_stablehlo::*;

use crate::support::*;

/// Changes the type of each result of each operation in turn, and returns the ops that then pass.
/// Whatever follows the operation is removed, so that only its own rule can notice.
fn ops_that_allow(change: impl Fn(&mut TensorType)) -> Vec<String> {
    let mut allowing = Vec::new();
    for valid in SUPPORTED.map(module) {
        for (at, function) in valid.functions.iter().enumerate() {
            for (index, operation) in function.body.operations.iter().enumerate() {
                let mut shortened = function.clone();
                shortened.name = "shortened".into();
                shortened.body.operations.truncate(index + 1);
                shortened.body.returned.clear();
                shortened.results.clear();
                shortened
                    .parameters
                    .iter_mut()
                    .for_each(|it| it.attributes = Attributes::default());
                let mut module = valid.clone();
                module.functions.push(shortened);
                module.verify().unwrap_or_else(|error| panic!("function {at}: {error}"));
                for result in &operation.results {
                    let mut module = module.clone();
                    let types = &mut module.functions.last_mut().unwrap().types;
                    match &mut types[result.0] {
                        Type::Tensor(tensor) => change(tensor),
                        other => *other = Type::Tuple([].into()),
                    }
                    if module.verify().is_ok() {
                        allowing.push(operation.op.name().to_owned());
                    }
                }
            }
        }
    }
    allowing.sort();
    allowing.dedup();
    allowing
}

#[test]
fn every_op_fixes_the_shape_of_its_results_unless_they_are_its_choice() {
    let allowing = ops_that_allow(|ty| ty.dims = [&ty.dims[..], &[7]].concat().into());
    assert_eq!(allowing, ["broadcast_in_dim", "custom_call", "iota", "recv", "rng_bit_generator"]);
}

#[test]
fn every_op_fixes_the_elements_of_its_results_unless_they_are_its_choice() {
    let allowing = ops_that_allow(|ty| ty.element = Element::I16);
    let free = [
        "convert",
        "convolution",
        "custom_call",
        "dot_general",
        "iota",
        "recv",
        "rng_bit_generator",
    ];
    assert_eq!(allowing, free);
}

/// Breaks the first op of a name in a fixture, and checks the error.
macro_rules! refused {
    ($fixture:literal, $name:literal, $pattern:pat => $change:expr, $text:literal) => {
        let mut broken = module($fixture);
        let $pattern = &mut operation(&mut broken, $name).op else { panic!($name) };
        $change;
        assert_fails(broken.verify(), Invalid, &format!("{} in @", $name));
        assert_fails(broken.verify(), Invalid, $text);
    };
}

#[test]
fn wrong_operands_of_elementwise_ops_are_refused() {
    // In this fixture, %0 is a vector of floats and %1 a vector of integers.
    let [floats, integers] = [Value(0), Value(1)];
    refused!("elementwise", "popcnt",
        Op::Unary { operand, .. } => *operand = floats, "not defined");
    refused!("elementwise", "complex", Op::Binary { rhs, .. } => *rhs = integers, "element type");
    refused!("elementwise", "compare", Op::Compare { rhs, .. } => *rhs = integers, "element type");
    refused!("elementwise", "select",
        Op::Select { condition, .. } => *condition = floats, "choose");
    refused!("elementwise", "clamp", Op::Clamp { max, .. } => *max = integers, "cannot bound");
    refused!("elementwise", "reduce_precision",
        Op::ReducePrecision { exponent_bits, .. } => *exponent_bits = 0, "no float has");
}

#[test]
fn wrong_axes_and_bounds_are_refused() {
    refused!("movement", "iota", Op::Iota { axis, .. } => *axis = 2, "has no axis 2");
    refused!("movement", "transpose",
        Op::Transpose { permutation, .. } => permutation[0] = 0, "axis 0 twice");
    refused!("movement", "reverse", Op::Reverse { axes, .. } => axes[0] = usize::MAX, "lacks");
    refused!("movement", "slice", Op::Slice { limits, .. } => limits[2] = 5, "0:5:3 is no slice");
    refused!("movement", "slice", Op::Slice { strides, .. } => strides[0] = 0, "0:2:0 is no slice");
    refused!("movement", "slice", Op::Slice { starts, .. } => starts[0] = 3, "3:2:1 is no slice");
    refused!("movement", "dynamic_slice",
        Op::DynamicSlice { sizes, .. } => sizes[0] = 3, "not fit");
    refused!("movement", "dynamic_update_slice",
        Op::DynamicUpdateSlice { starts, .. } => starts.truncate(2), "2 starts");
    refused!("movement", "concatenate",
        Op::Concatenate { inputs, .. } => inputs.clear(), "no inputs");
    refused!("movement", "pad", Op::Pad { padding, .. } => padding[0].low = -9, "one of -8");
    refused!("movement", "pad",
        Op::Pad { padding, .. } => padding[1].interior = usize::MAX, "size");
    refused!("rare", "broadcast_in_dim",
        Op::Broadcast { axes, .. } => axes[0] = 0, "not broadcast");
}

#[test]
fn wrong_dimension_numbers_of_gather_and_scatter_are_refused() {
    refused!("movement", "gather",
        Op::Gather { slice_sizes, .. } => slice_sizes[1] = 2, "leaves out");
    refused!("movement", "gather",
        Op::Gather { slice_sizes, .. } => slice_sizes[2] = 3, "not hold");
    refused!("movement", "gather", Op::Gather { slice_sizes, .. } => slice_sizes[2] = 5, "not fit");
    refused!("movement", "gather",
        Op::Gather { dimensions, .. } => dimensions.index_vector_dim = 4, "index_vector_dim is 4");
    refused!("movement", "gather",
        Op::Gather { dimensions, .. } => dimensions.start_index_map[0] = 0, "axis 0 twice");
    refused!("movement", "gather",
        Op::Gather { dimensions, .. } => dimensions.start_indices_batching_dims[0] = 1, "differ");
    refused!("movement", "scatter",
        Op::Scatter { dimensions, .. } => dimensions.inserted_window_dims.reverse(),
        "not in order");
    refused!("movement", "scatter",
        Op::Scatter { dimensions, .. } => dimensions.inserted_window_dims[1] = 2, "does not fit");
    refused!("movement", "scatter",
        Op::Scatter { dimensions, .. } => dimensions.scatter_dims_to_operand_dims.clear(),
        "maps 0");
}

#[test]
fn wrong_products_windows_and_transforms_are_refused() {
    refused!("step", "dot_general",
        Op::Dot { dimensions, .. } => dimensions.rhs_contracting[0] = 1, "do not match");
    refused!("linear", "convolution",
        Op::Convolution { feature_groups, .. } => *feature_groups = 0, "groups");
    refused!("linear", "convolution",
        Op::Convolution { batch_groups, .. } => *batch_groups = 2, "groups");
    refused!("linear", "convolution",
        Op::Convolution { window, .. } => window[0].size = 2, "kernel");
    refused!("linear", "convolution",
        Op::Convolution { dimensions, .. } => dimensions.output_batch = 1, "axis 1 twice");
    refused!("linear", "fft", Op::Fft { lengths, .. } => lengths[0] = 5, "lacks the lengths [5]");
    refused!("linear", "fft", Op::Fft { lengths, .. } => lengths.clear(), "0 axes");
    refused!("linear", "cholesky", Op::Cholesky { operand, .. } => *operand = Value(0), "square");
    refused!("linear", "triangular_solve",
        Op::TriangularSolve { b, .. } => *b = Value(0), "system");
    refused!("reductions", "reduce_window",
        Op::ReduceWindow { window, .. } => window[0].stride = 0, "zero");
    refused!("reductions", "reduce_window",
        Op::ReduceWindow { window, .. } => window[0].high = i64::MAX, "overflows");
    refused!("reductions", "select_and_scatter",
        Op::SelectAndScatter { window, .. } => window[1].stride = 1, "[4, 5] windows");
    refused!("rare", "batch_norm_grad",
        Op::BatchNormGrad { feature_axis, .. } => *feature_axis = 0, "must be a tensor<2xf32>");
}

#[test]
fn wrong_regions_calls_and_groups_are_refused() {
    refused!("step", "reduce", Op::Reduce { body, .. } => body.returned.clear(), "returns 0");
    refused!("step", "reduce", Op::Reduce { inits, .. } => inits.clear(), "one initial value");
    refused!("reductions", "sort",
        Op::Sort { inputs, .. } => inputs.reverse(), "region parameter 0");
    refused!("control", "while",
        Op::While { body, .. } => body.returned.swap(0, 1), "body result 0");
    refused!("control", "while",
        Op::While { condition, .. } => condition.returned[0] = Value(1), "must be a tensor<i1>");
    refused!("rare", "if",
        Op::If { on_false, .. } => on_false.returned[0] = Value(1), "branch result");
    refused!("rare", "get_tuple_element",
        Op::TupleElement { index, .. } => *index = 2, "no element 2");
    refused!("rare", "send", Op::Send { token, .. } => *token = Value(0), "must be a token");
    refused!("rare", "custom_call", Op::CustomCall(call) => call.aliases[0].operand = 0, "alias");
    refused!("rare", "custom_call", Op::CustomCall(call) => call.result_layouts[0][0] = 0, "twice");
    refused!("rare", "all_to_all", Op::AllToAll { split_count, .. } => *split_count = 3, "3 parts");
    refused!("rare", "collective_permute",
        Op::CollectivePermute { pairs, .. } => pairs[0][1] = 0, "twice");
    refused!("linear", "call", Op::Call { arguments, .. } => arguments[0] = Value(0), "argument 0");
    refused!("linear", "call", Op::Call { callee, .. } => *callee = FunctionId(99), "no function");
}

#[test]
fn a_value_is_usable_only_after_its_definition_and_within_its_region() {
    // In this fixture, %5 is the result of `tanh`, %6 that of `reduce`, and %14 is in its region.
    refused!("step", "tanh", Op::Unary { operand, .. } => *operand = Value(5), "%5 is used where");
    refused!("step", "tanh",
        Op::Unary { operand, .. } => *operand = Value(99), "%99 is used where");
    refused!("step", "multiply", Op::Binary { lhs, .. } => *lhs = Value(14), "%14 is used where");

    let mut step = module("step");
    let Op::Reduce { body, .. } = &mut operation(&mut step, "reduce").op else { panic!() };
    body.returned[0] = Value(6);
    assert_fails(step.verify(), Invalid, "%6 is used where it is not defined");

    let mut step = module("step");
    operation(&mut step, "tanh").results[0] = Value(4);
    assert_fails(step.verify(), Invalid, "%4 has no type, or is defined twice");
}

#[test]
fn a_function_must_keep_to_its_signature() {
    let mut step = module("step");
    step.functions[0].body.returned[0] = Value(1);
    assert_fails(step.verify(), Invalid, "@main: result 0 is a tensor<4x3xf32>, but must be");

    let mut step = module("step");
    let alias = ("tf.aliasing_output".into(), Attribute::Integer(1));
    step.functions[0].parameters[0].attributes = [alias].into_iter().collect();
    assert_fails(step.verify(), Invalid, "donated to result 1");

    let mut step = module("step");
    step.functions.push(step.functions[0].clone());
    assert_fails(step.verify(), Invalid, "two functions are called @main");
}

#[test]
fn a_reduction_may_accumulate_in_a_wider_type_but_not_in_a_narrower_one() {
    let accumulating_in = |element| {
        let mut step = module("step");
        let main = &mut step.functions[0];
        main.body.operations.truncate(5);
        main.body.returned = vec![Value(0)];
        for number in [6, 12, 13, 14] {
            let Type::Tensor(ty) = &mut main.types[number] else { panic!() };
            ty.element = element;
        }
        step.verify()
    };
    accumulating_in(Element::F64).unwrap();
    assert_fails(accumulating_in(Element::F16), Unsupported, "combines a tensor<f16>");
}
