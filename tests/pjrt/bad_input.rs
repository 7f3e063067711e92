//! Tests that a user's mistakes become errors. Many of them would end the process if they reached
//! XLA.

use ebbtide::ErrorKind::{
    self, Compile, InvalidArgument, InvalidSetting, LimitExceeded, OutOfMemory, Unsupported,
};
use ebbtide::{Client, LoadOptions, Result, StableHlo};
use ebbtide_testkit::assert_fails;
use ebbtide_testkit::conformance::values;

use crate::support::*;

/// A module that returns its parameter, which has the type `of` and these `attributes`.
fn identity(of: &str, attributes: &str) -> StableHlo {
    StableHlo::new(format!(
        "func.func @main(%x: {of} {{{attributes}}}) -> {of} {{ return %x : {of} }}"
    ))
}

/// Checks that each module fails with its kind of error and its text, and that the client still
/// works.
fn assert_refused(
    cases: impl IntoIterator<Item = (StableHlo, ErrorKind, &'static str)>,
) -> Result<()> {
    let client = client()?;
    for (module, kind, text) in cases {
        assert_fails(client.compile_and_load(&module, LoadOptions::new()), kind, text);
    }
    assert_eq!(
        values(&run(&load(&client, &double("ui32", ""))?, &[&client.put([4u32], [])?])?)?,
        [8]
    );
    Ok(())
}

#[test]
fn options_that_do_not_fit_the_devices_or_the_module_are_refused() -> Result<()> {
    let plain = || StableHlo::new(double("4xui32", ""));
    assert_refused([
        (plain().num_replicas(0), InvalidArgument, "at least one"),
        (plain().num_partitions(0), InvalidArgument, "at least one"),
        (plain().num_replicas(5), InvalidArgument, "need 5 devices"),
        (
            plain().num_replicas(usize::MAX).num_partitions(usize::MAX),
            InvalidArgument,
            "there are 4",
        ),
        (plain().device_assignment([]), InvalidArgument, "0 are assigned"),
        (plain().device_assignment([4]), InvalidArgument, "no device 4"),
        (plain().num_replicas(2).device_assignment([1, 1]), InvalidArgument, "assigned twice"),
        (StableHlo::new(SHARDED).num_partitions(1), InvalidArgument, "is for 2 partitions"),
        (StableHlo::new(ALL_REDUCE).num_replicas(3), InvalidArgument, "is for 2 replicas"),
    ])
}

#[test]
fn what_is_no_module_is_refused() -> Result<()> {
    let deep = format!("module attributes {{a.b = {}}} {{}}", "[".repeat(100_000));
    assert_refused([
        (StableHlo::new(""), Compile, "neither StableHLO text"),
        (StableHlo::new([0x0a, 0xff, 0]), Compile, "neither StableHLO text"),
        (StableHlo::new("def main(): pass"), Compile, "reads StableHLO up to 1.13.3"),
        (StableHlo::new("module {}"), Compile, ""),
        (StableHlo::new(deep), LimitExceeded, "more than 200 deep"),
        (
            StableHlo::new(b"ML\xefR\x0dStableHLO_v9.1.0\0\x01"),
            Compile,
            "is StableHLO 9.1.0, but the plugin reads up to 1.13.3",
        ),
        (
            StableHlo::new(CALL.replace("xla_ffi_python_cpu_callback", "lapack_sgetrf_ffi")),
            Unsupported,
            "lapack_sgetrf_ffi",
        ),
    ])
}

#[test]
fn values_that_no_array_can_hold_and_infeeds_are_refused() -> Result<()> {
    const INFEED: &str = r#"func.func @main(%t: !stablehlo.token) -> tensor<f32> {
        %0:2 = "stablehlo.infeed"(%t) : (!stablehlo.token) -> (tensor<f32>, !stablehlo.token)
        return %0#0 : tensor<f32> }"#;
    assert_refused([
        (identity("tensor<4xi2>", ""), Unsupported, "parameter 0: it is of an element type"),
        (identity("tensor<?xf32, #stablehlo.bounds<4>>", ""), Unsupported, "dynamic"),
        (StableHlo::new(INFEED), Unsupported, "no infeed"),
        (identity("tensor<2x3xf32>", "mhlo.layout_mode = \"{0,1}\""), Unsupported, "row-major"),
        (identity("tensor<?xf32>", ""), Compile, ""),
    ])
}

#[test]
fn wrong_arguments_and_settings_are_refused() -> Result<()> {
    let client = client()?;
    let double = load(&client, &double("4xui32", ""))?;
    assert_fails(run(&double, &[]), InvalidArgument, "takes 1 arguments");
    assert_fails(run(&double, &[]), InvalidArgument, "keep_unused");
    assert_fails(run(&double, &[&client.zeros::<f32>([4])?]), InvalidArgument, "got float32[4]");
    let far = client.device(1)?.current_stream()?.zeros::<u32>([4])?;
    assert_fails(run(&double, &[&far]), InvalidArgument, "copy_to");
    assert_fails(client.empty::<u8>([1 << 50]), OutOfMemory, "1.00 PiB");
    for count in [0, usize::MAX] {
        assert_fails(builder(false).device_count(count).build(), InvalidSetting, "from 1 to 1024");
    }
    let xla = || Client::builder().platform("xla-cpu");
    assert_fails(
        xla().plugin_option("cpu_device_count", "two").build(),
        InvalidSetting,
        "whole number",
    );
    assert_fails(xla().memory_limit(1 << 30).build(), InvalidSetting, "manages its own memory");
    assert_fails(
        Client::builder().platform("cpu").plugin_option("a", 1).build(),
        InvalidSetting,
        "plugins only",
    );
    Ok(())
}

#[test]
fn text_that_would_crash_the_compiler_is_refused() -> Result<()> {
    let calling = |caller: &str, callee: &str| {
        format!("func.func @{caller}() {{ func.call @{callee}() : () -> () return }} // @main\n")
    };
    let chain = |depth: usize| {
        let links = (0..depth).map(|it| calling(&format!("f{it}"), &format!("f{}", it + 1)));
        let last = format!("func.func @f{depth}() {{ \"func.return\"() : () -> () }}");
        StableHlo::new(calling("main", "f0") + &links.collect::<String>() + &last)
    };
    client()?.compile(&chain(150))?;
    assert_refused([
        (
            StableHlo::new("func.func private @main(tensor<f32>) -> tensor<f32>"),
            Compile,
            "@main has no body",
        ),
        (StableHlo::new(calling("main", "f") + &calling("f", "main")), Compile, "recursion"),
        (
            StableHlo::new("func.func @main() { call@main() : () -> () return }"),
            Compile,
            "recursion",
        ),
        (
            StableHlo::new(
                r#"func.func @main() { "func.call"() {callee = @main} : () -> () return }"#,
            ),
            Compile,
            "recursion",
        ),
        (chain(20_000), LimitExceeded, "calls nest more than 200 deep"),
        (identity("tensor<4000000000000x4000000000000xf32>", ""), LimitExceeded, "overflows"),
    ])
}

#[test]
fn what_crashes_xla_is_found_however_it_is_spelt() -> Result<()> {
    let module = |text: &str| StableHlo::new(text.replace('T', "tensor<f32>"));
    let main =
        |body: &str| module(&format!("func.func @main(%a: T) -> T {{ {body}\n return %0 : T }}"));
    let generic = |body: &str| {
        module(&format!(
            r#""func.func"() ({{ {body} }}) {{function_type = (T) -> T, "sym_name" = "m\61in"}} : () -> ()"#
        ))
    };
    let recursive = [
        module("func.func\t@main(%a: T) -> T { %0 = call @main(%a) : (T) -> T\n return %0 : T }"),
        module("func.func//\r@main(%a: T) -> T { %0 = call @main(%a) : (T) -> T\n return %0 : T }"),
        main(r#"%0 = call @"m\61in"(%a) : (T) -> T"#),
        main(r#"%0 = stablehlo.composite "a.b" %a {decomposition = @main} : (T) -> T"#),
        generic(
            r#"^b(%a: T): %0 = "func.call"(%a) {callee = @main} : (T) -> T  "func.return"(%0) : (T) -> ()"#,
        ),
        module(
            r#"#f = @main func.func @main(%a: T) -> T { %0 = "func.call"(%a) {callee = #f} : (T) -> T  return %0 : T }"#,
        ),
    ];
    let empty =
        [generic(""), module("func.func private @main(%return: T) -> T attributes {return}")];
    let huge = ["tensor <4294967296x4294967296xf32>", "tensor< 4294967296 x 4294967296 x f32>"];
    assert_refused(
        (recursive.map(|it| (it, Compile, "recursion in @main")).into_iter())
            .chain(empty.map(|it| (it, Compile, "no body")))
            .chain(huge.map(|it| (identity(it, ""), LimitExceeded, "overflows"))),
    )
}

#[test]
fn names_that_only_look_like_a_fault_are_let_through() -> Result<()> {
    let text = "\u{feff}// func.func @gone()\r\nfunc.func @main(%call: tensor<f32>) -> tensor<f32>
        attributes {a.note = \"call @main tensor<9999999999x9999999999xf32>\"} {
          return %call : tensor<f32> }";
    load(&client()?, text).map(drop)
}

/// One of the modules in bytecode that the verifier's own tests use.
fn bytecode(name: &str) -> Vec<u8> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/compiler/stablehlo/tests/fixtures");
    std::fs::read(format!("{folder}/{name}.mlirbc")).unwrap()
}

#[test]
fn bytecode_that_is_recursive_invalid_or_damaged_is_refused() -> Result<()> {
    let module = |name| StableHlo::new(bytecode(name));
    assert_refused([
        (module("recursive"), Compile, "model.py:9:1: the recursion in @main"),
        (module("plain-recursive"), Compile, "model.py:9:1: the recursion in @main"),
        (module("no-body"), Compile, "@main has no body"),
        (module("no-callee"), Compile, "there is no function @gone"),
        (module("wrong-axis"), Compile, "model.py:4:2: reverse in @main: its dimensions name"),
        (StableHlo::new(&bytecode("reverse")[..100]), Compile, "cut short or damaged"),
    ])
}

#[test]
fn valid_bytecode_reaches_the_plugin_whether_or_not_the_verifier_knows_it() -> Result<()> {
    let client = client()?;
    let load = |name| client.compile_and_load(&StableHlo::new(bytecode(name)), LoadOptions::new());
    let x = client.put([1f32, 2.0, 3.0, 4.0], [4])?;
    assert_eq!(run(&load("reverse")?, &[&x])?.to_vec::<f32>()?, [4.0, 3.0, 2.0, 1.0]);
    // The verifier does not know this op.
    assert_eq!(run(&load("einsum")?, &[&x])?.to_vec::<f32>()?[4..8], [2.0, 4.0, 6.0, 8.0]);
    // It is the plugin that refuses a newer version and a dynamic shape.
    assert_fails(load("newest"), Compile, "vhlo.");
    assert_fails(load("bounded"), Unsupported, "the PJRT plugin reports");
    Ok(())
}
