//! Does what a compiler would: builds a graph, plans its memory and stores it, with no device.
//!
//! The graph applies four layers to a vector. The example prints its plan, shows what the plan
//! would need if no temporary were freed early, stores the graph and reads it back, and ends with a
//! mistake that the checks refuse.

use ebbtide_program::{
    Access, Arg, CompiledKernel, CompiledProgram, DType, GcSettings, Graph, HostArray, Param,
    Payload, Result, Scalar, Signature, ValueType,
};

const WIDTH: usize = 1024;
/// The position of the only kernel in the list that `kernels` returns.
const LAYER: usize = 0;

/// A kernel that computes `y = weights * x + bias`. To get a real binary, pass a backend's compiler
/// to `compile_kernel`. Planning and storing never look inside one, so any bytes will do here.
fn kernels() -> Vec<CompiledKernel> {
    let params = vec![
        Param::array(DType::F32, Access::Read),
        Param::array(DType::F32, Access::Read),
        Param::Scalar(DType::F32),
        Param::array(DType::F32, Access::Overwrite),
    ];
    vec![CompiledKernel::new(&b"machine code"[..], Signature::new("layer", params))]
}

fn layers(count: usize) -> Result<Graph> {
    let vector = ValueType::of::<f32>([WIDTH])?;
    let mut graph = Graph::new("layers");
    let weights = graph.constant(HostArray::new(&[0.5f32; WIDTH], [WIDTH])?);
    let mut x = graph.parameter(vector.clone());
    // The caller gives the input up, so the plan can put the output in its buffer.
    graph.donate(&x)?;
    for _ in 0..count {
        let y = graph.temporary(vector.clone());
        let bias = Arg::Scalar(Scalar::new(1f32));
        graph.launch(LAYER, WIDTH, [Arg::Array(&weights), Arg::Array(&x), bias, Arg::Array(&y)]);
        x = y;
    }
    graph.result(&x);
    Ok(graph)
}

fn main() -> Result<()> {
    let mut graph = layers(4)?;
    let planned = graph.plan(kernels(), &GcSettings::default())?;
    println!("{}\n", planned.plan());

    let mut keep_all = GcSettings::default();
    keep_all.fraction = 0.0;
    println!(
        "scratch memory: {} bytes, or {} if every temporary is kept to the end",
        planned.description().memory.temp_bytes,
        graph.plan(kernels(), &keep_all)?.description().memory.temp_bytes
    );

    // With a real binary, `ebbtide::Executable::deserialize` and `Client::load` would run this.
    let bytes = CompiledProgram::new("cuda", "sm_90", Payload::Graph(planned)).serialize()?;
    let read = CompiledProgram::deserialize(&bytes)?;
    println!("stored in {} bytes, with the fingerprint {}", bytes.len(), read.fingerprint()?);

    let unwritten = graph.temporary(ValueType::of::<f32>([WIDTH])?);
    graph.result(&unwritten);
    let refused = graph.plan(kernels(), &GcSettings::default());
    println!("refused: {}", refused.expect_err("a result has to be written"));
    Ok(())
}
