//! The limits and features that a CUDA device states. The conformance suite checks the limits, with
//! the kernels that are written here.

use ebbtide::{Feature, Grid, Result, Source};
use ebbtide_testkit::conformance::{Limited, Target, Trial};

use crate::target::{Cuda, source};

impl Limited for Cuda {
    fn trial(&self, trial: Trial) -> (Source, Grid) {
        let inputs = ", const unsigned *".repeat(trial.arrays - 1);
        let code = format!("__global__ void trial(unsigned *out{inputs}) {{ *out = 1; }}");
        let Trial { count: grid, size: block, shared_bytes, .. } = trial;
        (source(&code, "trial"), Grid::Blocks { grid, block, shared_bytes })
    }
}

#[test]
fn a_gpu_has_warps_of_32_threads_and_wide_arithmetic() -> Result<()> {
    let client = Cuda.builder().build()?;
    let limits = client.device(0)?.limits()?.clone();
    assert_eq!(limits.subgroup_size, Some(32));
    assert!(
        [Feature::Subgroups, Feature::F64, Feature::I64Atomics].map(|it| limits.has(it))
            == [true; 3]
    );
    client.close(ebbtide_testkit::TIMEOUT)
}
