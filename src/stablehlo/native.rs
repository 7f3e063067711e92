//! Compiling StableHLO for a native platform, where it becomes an ordinary graph.

use ebbtide_lower::{Choices, Device, Lowered, Target};
use ebbtide_runtime_core::module::ModuleOptions;
use ebbtide_runtime_core::{Workers, ensure};

use super::{no_stablehlo, tuning};
use crate::executable::CompileFor;
use crate::{Executable, Graph, Param, Result, Source};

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
        CompileFor::Client(client) => Some(client.device_from_local_hardware_id(devices[0])?),
        CompileFor::Topology(_) => None,
    };
    let described = match &device {
        Some(device) => Device::from_limits(target, device.limits()?)
            .with_memory(device.memory_stats()?.bytes_limit),
        None => Device::new(target),
    };

    let lower = |choices: Choices| {
        let code = code.clone();
        let passes = move || ebbtide_lower::lower_with(&code, described, &choices);
        Workers::new()
            .run_abandonable(passes)
            .map_err(|it| it.within("the module does not compile"))
    };
    let mut lowered = lower(Choices::new())?;
    if let Some(device) = &device {
        let choices = tuning::settle(device, described, &lowered.contests)?;
        if !choices.is_empty() {
            lowered = lower(choices)?;
        }
    }
    compile_graph(lowered, compile_for, devices[0])
}

/// Compiles the kernels of a lowered module, and plans its graph for the local device `device`.
pub(super) fn compile_graph(
    Lowered { graph, kernels, .. }: Lowered,
    compile_for: CompileFor<'_>,
    device: usize,
) -> Result<Executable> {
    let mut sources = Vec::new();
    for (name, kernel) in kernels {
        // SAFETY: a printed kernel stays within the arrays that it declares, and every launch of
        // the graph gives it those. Its flags are the printer's own.
        let mut source = unsafe { Source::printed(kernel.source(&name)?) };
        for (index, param) in kernel.params().into_iter().enumerate() {
            if let Param::Array { access, .. } = param {
                // SAFETY: the kernel does no more to an array than it states.
                source = unsafe { source.access(index, access) };
            }
        }
        sources.push(source);
    }
    Graph::with_sources(graph, sources).compile_for_device(compile_for, device)
}
