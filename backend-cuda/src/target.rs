//! Targets, which name the GPUs that code is compiled for: `sm_90`, or `sm_80,sm_90` for several.
//!
//! The number in a name is a *compute capability*: ten times the major version of the architecture,
//! plus the minor one.

use ebbtide_runtime_core::{Result, error};

const MAX_ARCHITECTURES: usize = 32;

/// The capabilities in `target`, in rising order.
pub(crate) fn parse(target: &str) -> Result<Vec<u32>> {
    let capability = |name: &str| {
        let capability: u32 = name.strip_prefix("sm_")?.parse().ok()?;
        ((50..1000).contains(&capability) && name == self::name([capability])).then_some(capability)
    };
    let all: Option<Vec<_>> =
        target.split(',').take(MAX_ARCHITECTURES + 1).map(capability).collect();
    all.filter(|all| all.len() <= MAX_ARCHITECTURES).map(distinct).ok_or_else(|| {
        error!(
            InvalidArgument,
            "`{target:.64}` is not a target of cuda; name an architecture from sm_50 on, like \
             `sm_90`, or up to {MAX_ARCHITECTURES}, like `sm_80,sm_90`"
        )
    })
}

/// Sorts `capabilities`, and drops the repeats.
pub(crate) fn distinct(mut capabilities: Vec<u32>) -> Vec<u32> {
    capabilities.sort_unstable();
    capabilities.dedup();
    capabilities
}

/// The target that consists of `capabilities`.
pub(crate) fn name(capabilities: impl IntoIterator<Item = u32>) -> String {
    capabilities.into_iter().map(|it| format!("sm_{it}")).collect::<Vec<_>>().join(",")
}

/// Whether code for the capability `compiled_for` runs on a GPU of capability `gpu`. A cubin runs
/// on the same major architecture, from its own minor version on.
pub(crate) fn runs_on(compiled_for: u32, gpu: u32) -> bool {
    compiled_for / 10 == gpu / 10 && compiled_for <= gpu
}
