//! Serialized executables: whole, damaged by accident, and forged.
//!
//! A *forged* file has been edited and then given a right checksum again, so that only the checks
//! of its contents stand between it and a device.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ebbtide::ErrorKind::{CallbackFailed, InvalidArgument, Unsupported};
use ebbtide::{
    Executable, Graph, HostArray, HostCallback, LoadOptions, Result, Source, Topology, ValueType,
};
use ebbtide_testkit::{TIMEOUT, alone, assert_fails};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sha2::{Digest, Sha256};

use crate::{cpu, fixtures};

const CPU: &[u8] = include_bytes!("../fixtures/v1-cpu-x86-64-linux.ebbtide");
const CUDA: &[u8] = include_bytes!("../fixtures/v1-cuda-sm_90.ebbtide");
const VULKAN: &[u8] = include_bytes!("../fixtures/v1-vulkan1.2.ebbtide");

thread_local! {
    /// The bytes that this thread has ever allocated, whether or not it has freed them.
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// The system's allocator, which also adds to [`ALLOCATED`].
struct Counting;

// SAFETY: every request goes unchanged to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().saturating_add(layout.size()));
        // SAFETY: the caller guarantees that the layout's size is not zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller guarantees that `alloc` returned this address for this layout.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Deserializes `file`, and asserts that doing so allocates at most a fixed multiple of its size.
fn read(file: &[u8]) -> Result<Executable> {
    let before = ALLOCATED.get();
    // SAFETY: the tests load an altered file only if it has no kernel.
    let read = unsafe { Executable::deserialize(file) };
    let allocated = ALLOCATED.get() - before;
    assert!(allocated <= 4096 + 64 * file.len(), "{allocated} bytes for a file of {}", file.len());
    read
}

/// Makes the size and the checksum in an edited file right again.
fn forged(mut file: Vec<u8>) -> Vec<u8> {
    let size = file.len();
    file[16..24].copy_from_slice(&(size as u64).to_le_bytes());
    let checksum = Sha256::digest(&file[..size - 32]);
    file[size - 32..].copy_from_slice(&checksum);
    file
}

/// A serialized graph that has no kernel, and maps `x` to `[x[1], 7, 7, x[3]]` and `[1, 2]`. The
/// second result passes through a callback that has a serializer, and should echo its operand.
fn without_kernels() -> Result<Vec<u8>> {
    let mut graph = Graph::new("plain");
    let pair = ValueType::of::<u16>([2])?;
    let x = graph.parameter::<u16>([4])?;
    let constant = graph.constant(&[1u16, 2], [2])?;
    let received = graph.temporary_of(pair.clone());
    graph.donate(&x)?;
    graph.copy(&x.slice(1..2)?, &x.slice(..1)?);
    graph.fill(&x.slice(1..3)?, 7u16);
    graph.send(1, &constant);
    graph.recv(2, &received);
    graph.result(&x);
    graph.result(&received);
    let callback = HostCallback::send_recv([(1, pair.clone())], [(2, pair)], |_| unreachable!());
    let options = LoadOptions::new().callback(callback.with_serializer(|| Ok(b"echo".to_vec())));
    cpu()?.compile_and_load(&graph, options)?.serialize()
}

/// Options that bind each saved callback to a function which returns its operands.
fn with_echoes(executable: &Executable) -> LoadOptions {
    let echo =
        |call: ebbtide::Call| Ok(call.operands.into_iter().flatten().collect::<Vec<HostArray>>());
    executable
        .saved_callbacks()
        .iter()
        .map(|saved| saved.bind(echo))
        .fold(LoadOptions::new(), LoadOptions::callback)
}

#[test]
fn a_file_runs_in_another_process_with_its_callback_bound_again() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plain");
    let file = without_kernels()?;
    std::fs::write(&path, &file).unwrap();
    let fingerprint = read(&file)?.fingerprint()?.to_owned();
    alone(&[("FILE", path.to_str().unwrap()), ("FINGERPRINT", &fingerprint)], || {
        let variable = |name| std::env::var(name).unwrap();
        let client = cpu()?;
        let file = std::fs::read(variable("FILE")).unwrap();
        let executable = read(&file)?;
        assert_eq!(executable.fingerprint()?, variable("FINGERPRINT"));
        assert_eq!(executable.saved_callbacks()[0].bytes(), b"echo");
        assert_fails(
            client.load(&executable, LoadOptions::new()),
            InvalidArgument,
            "no callback has",
        );
        let loaded = client.load(&executable, with_echoes(&executable))?;
        let outputs = loaded.execute(&[&client.put([10u16, 11, 12, 13], [4])?])?.outputs;
        assert_eq!(
            (outputs[0].to_vec::<u16>()?, outputs[1].to_vec::<u16>()?),
            (vec![11, 7, 7, 13], vec![1, 2])
        );
        assert_eq!((&loaded.serialize()?, &executable.serialize()?), (&file, &file));
        Ok(())
    });
    Ok(())
}

#[test]
fn the_files_of_version_1_are_read_and_written_back_unchanged() -> Result<()> {
    for (file, platform) in [(CPU, "cpu"), (CUDA, "cuda"), (VULKAN, "vulkan")] {
        let executable = read(file)?;
        assert_eq!((executable.raw_platform(), executable.name()), (platform, "fixture"));
        assert!(executable.code_size() > 0 && executable.serialize()? == file);
    }
    Ok(())
}

#[test]
fn the_cpu_file_of_version_1_runs_on_its_target_and_is_refused_elsewhere() -> Result<()> {
    let ran = fixtures::run_version_1(&cpu()?, CPU);
    assert_eq!(ran.is_ok(), cfg!(all(target_arch = "x86_64", target_os = "linux")), "{ran:?}");
    Ok(())
}

#[test]
fn a_file_for_another_platform_names_both() -> Result<()> {
    let loaded = cpu()?.load(&read(CUDA)?, LoadOptions::new());
    assert_fails(
        loaded,
        InvalidArgument,
        "it is for the target cuda sm_90, and this client is cpu",
    );
    Ok(())
}

#[test]
fn a_file_that_is_cut_altered_newer_or_something_else_is_refused() -> Result<()> {
    let file = without_kernels()?;
    for size in 1..file.len() {
        assert_fails(read(&file[..size]), InvalidArgument, "is cut short");
    }
    for bit in 24 * 8..file.len() * 8 {
        let mut altered = file.clone();
        altered[bit / 8] ^= 1 << (bit % 8);
        assert_fails(read(&altered), InvalidArgument, "its checksum is wrong");
    }
    assert_fails(read(&[&file[..], b"\n"].concat()), InvalidArgument, "has been altered");
    let mut newer = file.clone();
    newer[8] = 3;
    assert_fails(read(&newer), Unsupported, "format version 3, and this release reads up to 2");
    for other in [&b""[..], b"\x7fELF", &[0; 4096], &file[1..]] {
        assert_fails(read(other), InvalidArgument, "not a serialized executable");
    }
    Ok(())
}

#[test]
fn a_serializer_that_fails_is_reported() -> Result<()> {
    let callback = HostCallback::new(|_| Ok(Vec::new())).with_serializer(|| Err("no ink".into()));
    let loaded =
        cpu()?.compile_and_load(&Graph::new("empty"), LoadOptions::new().callback(callback))?;
    assert_fails(loaded.serialize(), CallbackFailed, "the serializer of callback 0 failed: no ink");
    Ok(())
}

#[test]
fn compiling_twice_for_a_topology_gives_the_same_bytes() -> Result<()> {
    let mut graph = Graph::new("twice");
    graph.launch(Source::wgsl("@compute @workgroup_size(1) fn main() {}"), 1, ());
    let topology =
        Topology::new("vulkan", "vulkan1.2")?.with_compile_cache(ebbtide::CompileCache::off());
    assert_eq!(topology.compile(&graph)?.serialize()?, topology.compile(&graph)?.serialize()?);
    Ok(())
}

/// One change to a file: some bytes are removed, and the eight bytes of a number take their place.
#[derive(Debug)]
struct Edit {
    place: prop::sample::Index,
    removed: usize,
    number: u64,
}

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let number = prop_oneof![
        4 => 0..9u64,
        1 => 0..5000u64,
        1 => (0..64).prop_map(|bit| 1u64 << bit),
        1 => Just(u64::MAX),
        1 => any::<u64>(),
    ];
    let removed = prop_oneof![8 => Just(8), 1 => 0..40usize];
    let edit = (any::<prop::sample::Index>(), removed, number)
        .prop_map(|(place, removed, number)| Edit { place, removed, number });
    proptest::collection::vec(edit, 1..3)
}

/// Forges a file with these edits. Each is made where the bytes look like the start of a small
/// number, so that most edited files still parse, and reach the checks.
fn edit(file: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut file = file.to_vec();
    for Edit { place, removed, number } in edits {
        let is_small =
            |&at: &usize| file[at + 1..at + 8] == [0; 7] && (file[at] != 0 || file[at - 1] == 0);
        let places: Vec<_> = (24..file.len() - 72).filter(is_small).collect();
        let at = *place.get(&places);
        file.splice(at..at + removed, number.to_le_bytes());
    }
    forged(file)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_forged_file_is_read_or_refused_in_bounded_memory(edits in edits()) {
        if let Ok(executable) = read(&edit(VULKAN, &edits)) {
            executable.plan()?.to_string();
            let again = read(&executable.serialize()?)?;
            prop_assert_eq!(again.memory_needs(), executable.memory_needs());
        }
    }
}

/// The forged graphs run on the simulator, which reports any step that reaches outside its buffers.
#[test]
fn whatever_is_read_from_a_forged_file_keeps_within_its_memory() -> Result<()> {
    let sim = ebbtide_testkit::Sim::new(Default::default());
    let client = sim.builder().memory_limit(1 << 20).build()?;
    let file = without_kernels()?;
    // Change the platform that the file names to the simulator.
    let at = file.windows(3).position(|it| it == b"cpu").unwrap();
    let file = [&file[..at], b"sim", &file[at + 3..]].concat();
    let ran = Cell::new(0);
    let refused = Cell::new(0);
    let config = ProptestConfig {
        cases: 5000,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest!(config, |(edits in edits())| {
        let run = || {
            let executable = read(&edit(&file, &edits))?;
            let stream = client.current_stream()?;
            let types = executable.parameter_shapes();
            let inputs = types.iter().map(|it| stream.empty_of(it.dtype(), it.shape()));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let loaded = client.load(&executable, with_echoes(&executable))?;
            loaded.execute(&inputs.iter().collect::<Vec<_>>())?.future.wait_timeout(TIMEOUT)
        };
        let result = run();
        prop_assert!(!result.as_ref().is_err_and(|it| it.kind() == ebbtide::ErrorKind::Timeout));
        if result.is_ok() { &ran } else { &refused }.update(|count| count + 1);
    });
    assert!(ran.get() > 100 && refused.get() > 100, "{ran:?} ran, {refused:?} were refused");
    client.close(TIMEOUT)?;
    sim.assert_clean();
    Ok(())
}

#[test]
fn long_names_and_missing_operands_take_no_memory_for_each_node() -> Result<()> {
    let client = cpu()?;
    let mut graph = Graph::new("wasteful");
    let kernel =
        client.kernel(Source::closure(&"x".repeat(1 << 20), |_: std::ops::Range<usize>| ()))?;
    for _ in 0..1000 {
        graph.launch(&kernel, 1, ());
        graph.output(0, &[]);
    }
    let options = LoadOptions::new().callback(HostCallback::output(0, 1 << 16, |_| Ok(())));
    let before = ALLOCATED.get();
    client.compile_and_load(&graph, options)?.plan()?;
    assert!(ALLOCATED.get() - before < 16 << 20);
    Ok(())
}
