//! Tests that what a program says arrives in the right fields, and what becomes of the unknown.

use std::collections::HashSet;
use std::mem;

use ebbtide_stablehlo::ErrorKind::{Invalid, Malformed, Unsupported};
use ebbtide_stablehlo::*;

use crate::support::*;

#[test]
fn a_training_step_prints_as_it_was_written() {
    let expected = r#"module @jit_step {mhlo.num_partitions = 1, mhlo.num_replicas = 1}

func @main(%0: tensor<3x2xf32> {tf.aliasing_output = 0}, %1: tensor<4x3xf32>) -> (tensor<3x2xf32> {jax.result_info = "result"}) {
  %2 = constant 0.5 : tensor<f32>
  %3 = constant 0.0 : tensor<f32>
  %4 = dot_general %1, %0 contracting=[1]x[0] : tensor<4x2xf32>
  %5 = tanh %4 : tensor<4x2xf32>
  %6 = reduce %5, %3 axes=[0] : tensor<2xf32>
    (%12: tensor<f32>, %13: tensor<f32>) {
      %14 = add %12, %13 : tensor<f32>
      return %14
    }
  %7 = broadcast_in_dim %2 axes=[] : tensor<2xf32>
  %8 = multiply %7, %6 : tensor<2xf32>
  %9 = broadcast_in_dim %8 axes=[1] : tensor<1x2xf32>
  %10 = broadcast_in_dim %9 axes=[0, 1] : tensor<3x2xf32>
  %11 = subtract %0, %10 : tensor<3x2xf32>
  return %11
}
"#;
    assert_eq!(module("step").to_string(), expected);
}

#[test]
fn the_fixtures_have_every_variant_of_op() {
    let mut variants = HashSet::new();
    for module in SUPPORTED.map(module) {
        let mut regions: Vec<_> = module.functions.iter().map(|it| &it.body).collect();
        while let Some(region) = regions.pop() {
            for operation in &region.operations {
                variants.insert(mem::discriminant(&operation.op));
                regions.extend(operation.op.regions());
            }
        }
    }
    assert_eq!(variants.len(), 60);
}

#[test]
fn an_operation_knows_the_users_source_line() {
    let mut step = module("step");
    let location = operation(&mut step, "tanh").location.clone();
    let script = include_str!("../fixtures/make.py");
    let line = script.lines().position(|it| it.contains("jnp.tanh(")).unwrap() + 1;
    let shown = format!("make.py:{line}:13 (jit(step)/tanh)");
    assert_eq!(location.to_string(), shown);
    assert!(format!("{step:#}").contains(&format!("tanh %4 : tensor<4x2xf32>  // {shown}\n")));
}

#[test]
fn the_signature_tells_donation_and_memory_kinds() {
    let step = module("step");
    assert_eq!(step.version, Some(Version(1, 24, 0)));
    assert_eq!([step.replicas(), step.partitions()], [Some(1); 2]);
    let [weights, inputs] = &step.main().unwrap().parameters[..] else { panic!() };
    assert!(weights.is_donated() && weights.aliased_result() == Some(0));
    assert!(!inputs.is_donated() && inputs.memory_kind().is_none());

    let pinned = module("pinned");
    assert_eq!(pinned.main().unwrap().parameters[0].memory_kind(), Some("pinned_host"));
}

#[test]
fn constants_have_whole_bytes_for_each_element() {
    let constants = module("constants");
    let literal = |operation: &Operation| match &operation.op {
        Op::Constant(literal) => literal.clone(),
        other => panic!("{other:?}"),
    };
    let literals: Vec<_> = constants.functions[0].body.operations.iter().map(literal).collect();
    let [thirds, ones, int4, complex, bf16, empty] = &literals[..] else { panic!() };
    assert_eq!(**thirds.bytes(), [1, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0]);
    assert!(ones.is_splat() && ones.element(8) == [1] && !thirds.is_splat());
    assert_eq!(**int4.bytes(), [8, 15, 7]);
    assert_eq!([0, 1, 2].map(|index| int4.integer(index)), [-8, -1, 7].map(Some));
    assert_eq!(complex.element(1), [3f32.to_le_bytes(), (-4f32).to_le_bytes()].concat());
    assert_eq!(complex.to_string(), "[(1.0, 2.0), (3.0, -4.0)]");
    assert_eq!(**bf16.bytes(), [0xc0, 0x3f, 0x00, 0xc0]);
    assert_eq!(bf16.integer(0), None);
    assert!(empty.bytes().is_empty() && *empty.ty().dims == [0, 3]);
}

#[test]
fn elementwise_ops_keep_their_options() {
    let tolerance = Accuracy::Tolerance { absolute: 0.25, relative: 0.0, ulps: 2 };
    let exponential = op("elementwise", "exponential");
    assert_is!(exponential, Op::Unary { accuracy, .. } if *accuracy == tolerance);
    assert_is!(
        op("elementwise", "compare"),
        Op::Compare { direction: Direction::Lt, total_order: false, lhs: Value(0), .. }
    );
    assert_is!(
        op("elementwise", "reduce_precision"),
        Op::ReducePrecision { exponent_bits: 5, mantissa_bits: 10, .. }
    );
    let Op::Sort { axis: 1, is_stable: true, comparator, .. } = op("reductions", "sort") else {
        panic!()
    };
    assert_is!(
        comparator.operations[0].op,
        Op::Compare { direction: Direction::Gt, total_order: true, .. }
    );
}

#[test]
fn ops_that_move_elements_keep_their_dimension_numbers() {
    let Op::Slice { starts, limits, strides, .. } = op("movement", "slice") else { panic!() };
    assert_eq!([starts, limits, strides], [[0, 1, 0], [2, 3, 4], [1, 1, 3]]);
    let Op::Pad { padding, .. } = op("movement", "pad") else { panic!() };
    assert_eq!(padding[0], Padding { low: 1, high: -1, interior: 0 });
    assert_eq!(padding[1], Padding { low: 0, high: 2, interior: 1 });

    let Op::Gather { dimensions, slice_sizes, .. } = op("movement", "gather") else { panic!() };
    assert_eq!(slice_sizes, [1, 1, 2]);
    assert_eq!(dimensions.start_index_map, [1, 2]);
    assert_eq!([dimensions.offset_dims, dimensions.collapsed_slice_dims], [[2], [1]]);
    assert_eq!(
        [dimensions.operand_batching_dims, dimensions.start_indices_batching_dims],
        [[0]; 2]
    );

    let Op::Scatter { dimensions, .. } = op("movement", "scatter") else { panic!() };
    assert_eq!(dimensions.update_window_dims, [1]);
    assert_eq!(dimensions.inserted_window_dims, [0, 1]);
}

#[test]
fn products_and_windows_keep_their_dimension_numbers() {
    let Op::Convolution { dimensions, window, feature_groups: 2, batch_groups: 1, .. } =
        op("linear", "convolution")
    else {
        panic!()
    };
    let expected = WindowAxis {
        size: 3,
        stride: 2,
        low: 1,
        high: 3,
        base_dilation: 1,
        window_dilation: 2,
        reversed: false,
    };
    assert_eq!(window, [expected]);
    assert_eq!([dimensions.input_feature, dimensions.output_feature], [2, 1]);
    assert_eq!([dimensions.kernel_output_feature, dimensions.kernel_input_feature], [0, 1]);

    assert_is!(
        op("linear", "dot_general"),
        Op::Dot { precision: [Precision::Highest, Precision::Highest], algorithm: None, .. }
    );
    let text = module("linear").to_string();
    assert!(text.contains(r#"operand_types: ["tf32", "tf32"], accumulation_type: "f32""#));
    assert!(text.contains("components: [1, 1], products: 3"));
    assert_is!(op("linear", "fft"), Op::Fft { kind: FftKind::RealForward, .. });
    assert_is!(
        op("linear", "triangular_solve"),
        Op::TriangularSolve {
            left_side: true,
            lower: false,
            unit_diagonal: false,
            transpose_a: Transpose::Plain,
            ..
        }
    );
    let Op::ReduceWindow { window, .. } = op("reductions", "reduce_window") else { panic!() };
    assert_eq!(window[1], WindowAxis { low: 2, high: 0, window_dilation: 1, ..expected });
    assert_is!(
        op("reductions", "rng_bit_generator"),
        Op::RngBitGenerator { algorithm: RngAlgorithm::Philox, .. }
    );
}

#[test]
fn composites_custom_calls_and_channels_keep_their_details() {
    let Op::Composite { name, attributes, decomposition, .. } = op("reductions", "composite")
    else {
        panic!()
    };
    assert_eq!((&*name, attributes.integer("k")), ("chlo.top_k", Some(2)));
    assert_eq!(&*module("reductions").function(decomposition).name, "chlo.top_k.impl");

    let Op::CustomCall(call) = op("rare", "custom_call") else { panic!() };
    assert_eq!((&*call.target, call.api_version), ("scale", 4));
    assert_is!(call.config, Attribute::Dictionary(config) if config.integer("by") == Some(-3));
    assert_eq!(call.operand_layouts, [vec![], vec![0, 1]]);
    assert_eq!(call.result_layouts, [[1, 0]]);
    assert_is!(call.aliases[..], [Alias { operand: 1, .. }]);

    assert_is!(
        op("rare", "send"),
        Op::Send { channel: Channel { id: 5, is_host_transfer: true, .. }, .. }
    );
    assert_is!(op("rare", "recv"), Op::Recv { channel: Channel { id: 6, .. }, .. });
}

#[test]
fn older_ops_become_the_general_ones() {
    assert_is!(op("rare", "broadcast_in_dim"), Op::Broadcast { axes, .. } if *axes == [1]);
    let Op::Dot { dimensions, .. } = op("rare", "dot_general") else { panic!() };
    assert_eq!([dimensions.lhs_contracting, dimensions.rhs_contracting], [[1], [0]]);
}

#[test]
fn every_version_of_the_format_and_of_the_ops_gives_the_same_module() {
    let usual = module("portable-1.24.0");
    for (version, format) in [("0.9.0", 0), ("0.12.0", 3), ("0.14.0", 4)] {
        let name = format!("portable-{version}");
        assert_eq!(fixture(&name)[4] >> 1, format);
        let older = module(&name);
        assert_eq!(older.version.unwrap().to_string(), version);
        assert_eq!(older.functions, usual.functions);
        assert_eq!(older.name, usual.name);
    }
}

#[test]
fn the_newest_ops_are_read() {
    let newest = module("newest");
    assert_eq!(newest.version, Some(NEWEST_VERSION));
    let names: Vec<_> = newest.functions[0].body.operations.iter().map(|it| it.op.name()).collect();
    assert_eq!(names, ["fma", "exp2", "log2", "dot_general"]);
}

#[test]
fn shardings_for_one_device_change_nothing() {
    let sharded = module("sharded");
    let main = sharded.main().unwrap();
    assert_eq!(main.body.operations.len(), 3);
    assert!(main.body.operations.iter().all(|it| matches!(it.op, Op::Identity { .. })));
    assert!(main.types.iter().all(|ty| ty.to_string() == "tensor<4xf8E5M2>"));
    assert_is!(op("manual", "scope"), Op::Scope { .. });
}

#[test]
fn what_is_unknown_is_refused_by_read_but_passes_check() {
    let cases = [
        // The op has no location, so the error has that of the call which leads to it.
        (fixture("einsum"), "model.py:7:3: vhlo.einsum_v1 in @outer: the op is not supported"),
        (fixture("bounded"), "has a dynamic shape"),
        (fixture("dynamic"), "tensor<?xf32> has a dynamic shape"),
        (fixture("split"), "sdy.manual_computation (it splits its operands over several devices)"),
        (
            fixture("plain"),
            "model.py:4:2: stablehlo.reverse in @main: the op is not in the versioned",
        ),
        (
            replaced(&fixture("step"), "tanh_v2", "tanh_v9"),
            "(jit(step)/tanh): vhlo.tanh_v9 in @main",
        ),
        (replaced(&fixture("step"), "func_v1", "func_v2"), "vhlo.func_v2"),
        (replaced(&fixture("step"), "return_v1", "return_v2"), "ends with vhlo.return_v2"),
        (replaced(&fixture("step"), "R\x0dStable", "R\x0fStable"), "format is version 7"),
    ];
    for (bytes, text) in cases {
        assert_fails(read(&bytes), Unsupported, text);
        check(&bytes).unwrap();
    }
    let text = decode(&fixture("einsum")).unwrap().to_string();
    assert!(text.contains("%1 = vhlo.einsum_v1 %0, %0 : tensor<4x4xf32>"), "{text}");
}

#[test]
fn check_finds_faults_beside_what_is_unknown() {
    let cases = [
        ("recursive", "model.py:9:1: the recursion in @main"),
        ("plain-recursive", "model.py:9:1: the recursion in @main"),
        ("no-body", "@main has no body"),
        ("no-callee", "there is no function @gone"),
        ("wrong-axis", "model.py:4:2: reverse in @main: its dimensions name axis 3"),
    ];
    for (name, text) in cases {
        assert_fails(check(&fixture(name)), Invalid, text);
        assert!(read(&fixture(name)).is_err());
    }
}

#[test]
fn check_holds_a_newer_version_only_to_its_structure() {
    let wrong = fixture("wrong-axis");
    let producer = wrong[5..].split(|&byte| byte == 0).next().unwrap();
    let newer = [&wrong[..5], b"StableHLO_v2.0.0", &wrong[5 + producer.len()..]].concat();
    check(&newer).unwrap();
    assert_fails(read(&newer), Invalid, "axis 3");
    assert_fails(check(&replaced(&fixture("recursive"), "_v1.13", "_v2.13")), Invalid, "recursion");
}

#[test]
fn text_is_told_from_bytecode() {
    let text = b"func.func @main() { return }";
    assert!(!is_bytecode(text) && is_bytecode(&fixture("step")));
    assert_fails(read(text), Malformed, "serialize_portable_artifact_str");
}
