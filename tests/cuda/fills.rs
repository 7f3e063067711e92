//! Tests of fills with values of 8 and 16 bytes, for which CUDA has no call.

use ebbtide::{
    Client, Complex, DType, Graph, LoadOptions, Param, RawMemory, Result, Source, Stream,
};

use crate::target::on_cuda;

const WORD: u64 = 0x0102_0304_0506_0708;

/// Fills parts of arrays in four commands, and then in a graph of two fills that runs twice.
pub(crate) fn check_wide_fills(client: &Client, stream: &Stream) -> Result<()> {
    for len in [1, 1001] {
        let x = stream.zeros::<u64>([len + 2])?;
        stream.fill(&x.slice(1..=len)?, WORD)?;
        assert_eq!(x.to_vec::<u64>()?, [vec![0], vec![WORD; len], vec![0]].concat());
    }
    // In other code's memory, a complex number need only be aligned for its parts.
    let parts = stream.zeros::<f32>([8])?;
    let export = parts.export()?;
    let second = std::ptr::with_exposed_provenance_mut(export.address() + 4);
    // SAFETY: the export keeps the memory, and the fill ends before `parts` is used again.
    let shifted = unsafe {
        stream.alias_native(RawMemory::from_raw(second, 24, true, export), DType::C64, [3])
    }?;
    stream.fill(&shifted, Complex { re: 1f32, im: 2.0 })?.wait()?;
    assert_eq!(parts.to_vec::<f32>()?, [0.0, 1.0, 2.0, 1.0, 2.0, 1.0, 2.0, 0.0]);
    let wide = Complex { re: 0.1f64, im: -0.3 };
    let parts = stream.zeros::<f64>([8])?;
    stream.fill(&parts.slice(2..6)?.view(DType::C128)?, wide)?;
    assert_eq!(parts.to_vec::<f64>()?, [0.0, 0.0, 0.1, -0.3, 0.1, -0.3, 0.0, 0.0]);

    // This is more than the fill's kernel has threads, so each thread writes several times.
    let long = (1 << 20) + 3;
    let mut graph = Graph::new("fills");
    let words = graph.temporary::<u64>([3])?;
    let numbers = graph.temporary::<Complex<f64>>([long])?;
    graph.fill(&words, WORD);
    graph.fill(&numbers, wide);
    graph.result(&words);
    graph.result(&numbers);
    let loaded = client.compile_and_load(&graph, LoadOptions::new())?;
    for execution in [stream.execute(&loaded, &[])?, stream.execute(&loaded, &[])?] {
        assert_eq!(execution.outputs[0].to_vec::<u64>()?, [WORD; 3]);
        assert!(execution.outputs[1].to_vec::<Complex<f64>>()? == vec![wide; long]);
    }
    Ok(())
}

#[test]
fn wide_values_fill_exactly_their_range_at_any_alignment() -> Result<()> {
    on_cuda(check_wide_fills)
}

/// The backend does without its kernel if the driver refuses it. This shows the driver's reason.
#[test]
fn the_driver_compiles_the_kernel_for_wide_fills() -> Result<()> {
    // SAFETY: the kernel is only loaded.
    let source = unsafe { Source::ptx(include_str!("../../backend-cuda/src/fill.ptx")) };
    on_cuda(|client, _| {
        assert_eq!(client.kernel(source)?.params(), [8, 8, 16].map(Param::Opaque));
        Ok(())
    })
}
