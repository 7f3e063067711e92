//! Loading a planned graph on a client: its kernels first, and then its schedule.

use std::sync::Arc;

use ebbtide_program::{CompiledKernel, PlannedGraph};
use ebbtide_runtime_core::executable;

use crate::{Client, HostCallback, Kernel, Result, kernel};

/// Makes `graph` ready to run on `devices`, which are local devices of `client` and all differ.
///
/// `target` is what the graph's binaries run on. `kernels` has the graph's kernels as they were
/// loaded when it was compiled for a client, and is empty if it was not.
///
/// # Safety
/// Every kernel of the graph is safe code, or has been vouched for with the signature that the
/// graph has for it. If `kernels` is not empty, the graph was planned with exactly those.
pub(crate) unsafe fn load(
    graph: &PlannedGraph,
    target: &str,
    kernels: &[Kernel],
    client: &Client,
    devices: &[usize],
    callbacks: &[HostCallback],
) -> Result<Arc<dyn executable::Executable>> {
    let backend = &client.live()?.backend;
    let already_loaded = |index: usize| kernels.get(index).filter(|it| it.0.client == *client);

    let missing = graph.kernels().iter().enumerate();
    let missing = missing.filter(|(index, _)| already_loaded(*index).is_none());
    let missing: Vec<_> = missing.map(|(_, kernel)| kernel).collect();
    // The target matters only if some kernel has to be loaded from its binary.
    if missing.iter().any(|kernel| kernel.binary().is_some()) {
        devices.iter().try_for_each(|&device| backend.check_target(device, target))?;
    }
    // SAFETY: the caller vouches for the graph's kernels, and the target has been checked.
    let mut newly_loaded = unsafe { kernel::load_compiled(client, &missing) }?.into_iter();

    let load_kernel = |index, _: &CompiledKernel| {
        let kernel = match already_loaded(index) {
            Some(kernel) => kernel.clone(),
            None => newly_loaded.next().expect("the kernels are asked for in order")?,
        };
        kernel.0.backend.get().cloned()
    };
    let schedule = graph.schedule(load_kernel, callbacks)?;
    // SAFETY: each kernel is loaded on this client, and has the signature that the graph was
    // checked against. So every step keeps the contract of its command, and the plan keeps each
    // value within its binding and apart from the values that are live with it. See
    // Note [Only checked graphs].
    unsafe { client.graphs()?.load_schedule(schedule, devices) }
}
