//! Tests on XLA's CUDA plugin, which `PJRT_NAMES_AND_LIBRARY_PATHS` must name `xla-cuda`. The one
//! whose name starts with `on_a_gpu` also needs a GPU, and the GPU bundle runs it.

use ebbtide::{
    Client, CompileCache, Executable, LoadOptions, MemoryKind, Result, StableHlo, Topology,
    ValueType,
};
use ebbtide_testkit::conformance::{ramp, values};

use crate::support::*;

#[test]
fn on_a_gpu_a_stored_module_runs_on_views_and_donations() -> Result<()> {
    let client =
        uncached(Client::builder().platform("xla-cuda").plugin_option("preallocate", false))?;
    let bytes = client.compile(&StableHlo::new(double("4xui32", DONATED)))?.serialize()?;
    // SAFETY: this test has just serialized these bytes.
    let double = unsafe { client.deserialize_executable(&bytes, LoadOptions::new()) }?;
    let stream = client.current_stream()?;
    let x = client.put(ramp(0, 8), [8])?;
    stream.fill(&x.slice(7..)?, 50u32)?;
    let y = run(&double, &[&run(&double, &[&stream.copy_of(&x.slice(4..)?)?])?])?;
    let pinned = y.copy_to(&y.device().memory(MemoryKind::PinnedHost)?)?;
    assert_eq!((values(&pinned)?, values(&y.slice(3..)?)?), (vec![16, 20, 24, 200], vec![200]));
    assert!(client.platform() == "gpu" && y.device().memory_stats()?.bytes_in_use > 0);
    client.synchronize()
}

/// XLA's `GpuTargetConfigProto` for an H100, with what its compiler needs.
const H100: &str = r#"
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
"#;

#[test]
fn a_module_compiles_for_a_topology_with_no_gpu() -> Result<()> {
    let options =
        [("target_config".to_owned(), H100.into()), ("topology".to_owned(), "1x1x1".into())];
    let h100 =
        Topology::of_plugin("xla-cuda", "", &options)?.with_compile_cache(CompileCache::off());
    let bytes = h100.compile(&StableHlo::new(double("2x3xf32", DONATED)))?.serialize()?;
    // SAFETY: this test has just serialized these bytes.
    let stored = unsafe { Executable::deserialize(&bytes) }?;
    assert_eq!((stored.raw_platform(), stored.donated()), ("cuda", &[0][..]));
    assert_eq!(stored.parameter_shapes(), [ValueType::of::<f32>([2, 3])?]);
    Ok(())
}
