//! Compiling StableHLO for a native platform, where it becomes an ordinary graph.

use ebbtide_lower::{Device, Lowered, Target};
use ebbtide_runtime_core::module::ModuleOptions;
use ebbtide_runtime_core::{Workers, ensure};

use super::no_stablehlo;
use crate::executable::CompileFor;
use crate::{Executable, Graph, Result, Source};

pub(super) const VERSION: [u32; 3] = ebbtide_lower::STABLEHLO_VERSION;

/// The language of the platform's kernels. A driver from another crate has none that is known.
pub(super) fn target(compile_for: CompileFor<'_>) -> Result<Target> {
    match compile_for.platform() {
        "cpu" => Ok(Target::C),
        "cuda" => Ok(Target::Cuda),
        "vulkan" => Ok(Target::SpirV),
        other => Err(no_stablehlo(other)),
    }
}

pub(super) fn compile(
    code: std::sync::Arc<[u8]>,
    options: &ModuleOptions,
    compile_for: CompileFor<'_>,
) -> Result<Executable> {
    let target = target(compile_for)?;
    let platform = compile_for.platform();
    ensure!(
        !str::from_utf8(&code).is_ok_and(|text| text.contains("func.func")),
        Unsupported,
        "the native platform {platform} reads StableHLO as bytecode, and this is text; convert it \
         with jaxlib's `serialize_portable_artifact_str`, or use the platform \"xla-cpu\""
    );
    let devices = options.devices.as_deref().unwrap_or(&[0]);
    ensure!(
        [options.replicas.unwrap_or(1), options.partitions.unwrap_or(1), devices.len()] == [1; 3],
        Unsupported,
        "the native platform {platform} compiles a module for one replica and one partition"
    );
    let device = match compile_for {
        CompileFor::Client(client) => {
            Device::with_limits(target, client.device_from_local_hardware_id(devices[0])?.limits()?)
        }
        CompileFor::Topology(_) => Device::new(target),
    };

    let lowered = Workers::new().run_abandonable(move || ebbtide_lower::lower(&code, device));
    let Lowered { graph, kernels, .. } =
        lowered.map_err(|error| error.within("the module does not compile"))?;
    let mut sources = Vec::new();
    for (name, kernel) in kernels {
        // SAFETY: a printed kernel stays within the arrays that it declares, and every launch of
        // the graph gives it those. Its flags are the printer's own.
        sources.push(unsafe { Source::printed(kernel.source(&name)?) });
    }
    Graph::with_sources(graph, sources).compile_for_device(compile_for, devices[0])
}
