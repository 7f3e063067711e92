//! What modules become, with no device. The facade's `tests/printed/modules.rs` runs them.

use std::path::Path;

use ebbtide_lower::{Device, Lowered, Target, lower};
use ebbtide_program::{CompiledKernel, GcSettings, PlannedGraph, Signature};
use ebbtide_runtime_core::contract::Limits;
use ebbtide_runtime_core::{ErrorKind, Result};
use proptest::prelude::*;

const TARGETS: [Target; 3] = [Target::C, Target::Cuda, Target::SpirV];

/// A fixture of this crate's, or else of the reader's.
fn fixture(name: &str) -> Vec<u8> {
    let folders = ["tests/fixtures", "../stablehlo/tests/fixtures"];
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |folder| std::fs::read(root.join(folder).join(format!("{name}.mlirbc"))).ok();
    folders.into_iter().find_map(read).expect("the fixture exists")
}

fn plan(lowered: &Lowered) -> Result<PlannedGraph> {
    let kernels = lowered.kernels.iter().map(|(name, kernel)| {
        CompiledKernel::new(name.as_bytes(), Signature::new(name, kernel.params()))
    });
    lowered.graph.plan(kernels.collect(), &GcSettings::default())
}

#[test]
fn elementwise_work_and_moves_fuse_into_one_kernel() -> Result<()> {
    for target in TARGETS {
        let lowered = lower(&fixture("chain"), Device::new(target))?;
        assert_eq!(lowered.kernels.len(), 1);
        assert_eq!(plan(&lowered)?.description().memory.temp_bytes, 0);
    }
    Ok(())
}

#[test]
fn a_norm_and_a_softmax_make_one_pass_over_memory() -> Result<()> {
    for target in TARGETS {
        let lowered = lower(&fixture("normalize"), Device::new(target))?;
        assert_eq!(lowered.kernels.len(), 1);
        assert_eq!(plan(&lowered)?.description().memory.temp_bytes, 0);
    }
    Ok(())
}

#[test]
fn work_that_would_fill_the_device_is_launched_on_batches_of_rows() -> Result<()> {
    for target in TARGETS {
        let lowered = lower(&fixture("normalize"), Device::new(target).with_memory(3 << 20))?;
        // The last batch is shorter, and so has a kernel of its own.
        assert_eq!(lowered.kernels.len(), 2);
        let largest = lowered.kernels.iter().map(|it| it.1.array_bytes().iter().sum::<u64>()).max();
        assert_eq!(largest, Some(3 << 17));
        plan(&lowered)?;
    }
    Ok(())
}

#[test]
fn halves_are_multiplied_by_cooperative_matrices_where_there_are_any() -> Result<()> {
    let mut limits = Limits::default();
    limits.subgroup_size = Some(32);
    limits.max_workgroup_threads = Some(1024);
    limits.max_shared_bytes = Some(48 << 10);
    for size in [None, Some([16; 3]), Some([16, 8, 16])] {
        limits.half_matrix_size = size;
        let lowered = lower(&fixture("halves"), Device::from_limits(Target::SpirV, &limits))?;
        assert_eq!(lowered.to_string().contains("accumulate"), size.is_some());
        assert_eq!(lowered.contests[0].variants(), 4 + usize::from(size.is_some()));
    }
    Ok(())
}

#[test]
fn equal_layers_share_one_kernel_with_their_activation_fused() -> Result<()> {
    assert_eq!(lower(&fixture("layers"), Device::new(Target::Cuda))?.kernels.len(), 1);
    Ok(())
}

#[test]
fn a_scan_and_an_update_of_a_donated_array_work_in_place() -> Result<()> {
    for name in ["stack", "poke"] {
        let planned = plan(&lower(&fixture(name), Device::new(Target::SpirV))?)?;
        let memory = planned.description().memory;
        assert!(memory.peak_bytes() < memory.output_bytes + 8192, "{name} needs {memory:?}");
    }
    Ok(())
}

#[test]
fn elementwise_steps_overwrite_a_donated_or_carried_array() -> Result<()> {
    let planned = plan(&lower(&fixture("descend"), Device::new(Target::C))?)?;
    let memory = planned.description().memory;
    assert_eq!(memory.peak_bytes(), memory.argument_bytes, "{memory:?}");
    Ok(())
}

#[test]
fn an_array_past_the_binding_limit_is_bound_in_pieces() -> Result<()> {
    let mut limits = Limits::default();
    limits.max_binding_bytes = Some(300_000);
    let lowered = lower(&fixture("poke"), Device::from_limits(Target::SpirV, &limits))?;
    let sizes = lowered.kernels.iter().flat_map(|(_, kernel)| kernel.array_bytes());
    assert_eq!(sizes.max(), Some(256 << 10));
    plan(&lowered).map(drop)
}

#[test]
fn a_refusal_names_what_is_missing_and_the_source_line() {
    let device = Device::from_limits(Target::SpirV, &Limits::default());
    for (name, words) in [
        ("eig", ["make.py:", "custom call lapack_sgeev_ffi"]),
        ("tiny_floats", ["make.py:", "no type f4E2M1FN"]),
        ("doubles", ["make.py:", "no arithmetic on float64"]),
    ] {
        let error = lower(&fixture(name), device).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(words.iter().all(|it| error.to_string().contains(it)), "{error}");
    }
}

#[test]
fn a_small_module_that_stands_for_a_huge_reducer_is_refused() {
    let error = lower(&fixture("long_reducer"), Device::new(Target::C)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{error}");
}

#[test]
fn a_constant_is_stored_once_however_often_it_is_needed() -> Result<()> {
    let planned = plan(&lower(&fixture("reused_constant"), Device::new(Target::C))?)?;
    assert_eq!(planned.description().memory.constant_bytes, 64 * 8);
    Ok(())
}

const VALID: [&str; 12] = [
    "callback",
    "collatz",
    "constants",
    "control",
    "elementwise",
    "halves",
    "linear",
    "movement",
    "newest",
    "normalize",
    "reductions",
    "stack",
];

#[test]
fn every_kind_of_operation_gives_a_graph_that_passes_its_checks() -> Result<()> {
    for (name, target) in VALID.into_iter().flat_map(|name| TARGETS.map(|it| (name, it))) {
        let lowered = lower(&fixture(name), Device::new(target)).map_err(|it| it.within(name))?;
        plan(&lowered).map_err(|it| it.within(name))?;
        lowered.kernels.iter().try_for_each(|(name, kernel)| kernel.source(name).map(drop))?;
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_altered_module_is_refused_or_gives_a_valid_graph(
        name in prop::sample::select(&VALID[..]),
        target in prop::sample::select(&TARGETS[..]),
        position in any::<prop::sample::Index>(),
        change in prop_oneof![Just(2), Just(4), Just(254), any::<u8>()],
    ) {
        let mut bytes = fixture(name);
        let byte = position.get_mut(&mut bytes);
        *byte = byte.wrapping_add(change);
        if let Ok(lowered) = lower(&bytes, Device::new(target))
            && let Err(error) = plan(&lowered)
        {
            prop_assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{}", error);
        }
    }
}
