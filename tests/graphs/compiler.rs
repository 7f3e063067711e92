//! A compiler's path: a graph is built and stored with `ebbtide_program` and a backend's compiler,
//! with no client, and only then does the `ebbtide` crate load and run it.

use ebbtide::{LoadOptions, Result};
use ebbtide_program::{
    Arg, CompileCache, CompiledProgram, GcSettings, Graph, HostArray, Payload, Scalar, ValueType,
    compile_kernel,
};
use ebbtide_runtime_core::kernel::{Code, Source};

const TARGET: &str = if cfg!(target_arch = "aarch64") { "armv8-a" } else { "x86-64" };

const AXPY: &str = "
    #include <stddef.h>
    void axpy(size_t begin, size_t end, float a, const float *x, const float *y, float *out) {
        for (size_t i = begin; i < end; i++) out[i] = a * x[i] + y[i];
    }";

/// A stored program that maps `x` to `3 * (2 * x + bias) + bias`, where `bias` is `[10, 20, 30]`.
fn compile() -> Result<Vec<u8>> {
    let vector = ValueType::of::<f32>([3])?;
    let mut graph = Graph::new("two layers");
    let bias = graph.constant(HostArray::new(&[10f32, 20.0, 30.0], [3])?);
    let mut x = graph.parameter(vector.clone());
    for factor in [2f32, 3.0] {
        let out = graph.temporary(vector.clone());
        let factor = Arg::Scalar(Scalar::new(factor));
        graph.launch(0, 3, [factor, Arg::Array(&x), Arg::Array(&bias), Arg::Array(&out)]);
        x = out;
    }
    graph.result(&x);

    let compiler = ebbtide_backend_cpu::compiler_for(TARGET)?;
    let source = Source::new(Code::C(AXPY.to_owned()));
    // SAFETY: the source has no flags.
    let kernel = unsafe { compile_kernel(&*compiler, &source, &CompileCache::off()) }?;
    let planned = graph.plan(vec![kernel], &GcSettings::default())?;
    CompiledProgram::new("cpu", compiler.target(), Payload::Graph(planned)).serialize()
}

#[test]
fn a_graph_that_was_built_and_stored_without_a_client_runs_on_one() -> Result<()> {
    let file = compile()?;
    let client = crate::cpu()?;
    // SAFETY: the file was made just now, and each launch in it has as many items as its arrays.
    let loaded = unsafe { client.deserialize_executable(&file, LoadOptions::new()) }?;
    let outputs = loaded.execute(&[&client.put([1f32, 2.0, 3.0], [3])?])?.outputs;
    assert_eq!(outputs[0].to_vec::<f32>()?, [46.0, 92.0, 138.0]);
    assert_eq!(loaded.serialize()?, file);
    Ok(())
}
