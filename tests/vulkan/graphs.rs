//! Tests of graphs: the reuse of their recorded command buffers, and compiling them with no device.

use std::{env, fs};

use ebbtide::ErrorKind::{LimitExceeded, Unavailable, Unsupported};
use ebbtide::{
    Array, Client, Complex, Graph, GraphKernel, LoadOptions, LoadedExecutable, Result, Source,
    Stream, Topology,
};
use ebbtide_testkit::conformance::{Target, ramp};
use ebbtide_testkit::{assert_fails, in_child};

use crate::target::{Vulkan, on_vulkan};

/// How many steps [`chain`] has between its first and its last.
const MIDDLE: u32 = 20;

/// A graph that computes `2 * (2 * x + MIDDLE)`. Only its first step reads `x`, and only its last
/// writes the result.
fn chain(target: &Vulkan<false>) -> Result<Graph> {
    let mut graph = Graph::new("chain");
    let [add, increase] = [target.add(), target.increase()].map(GraphKernel::from);
    let x = graph.parameter::<u32>([64])?;
    let sum = graph.temporary::<u32>([64])?;
    let y = graph.temporary::<u32>([64])?;
    graph.launch(&add, 64, (&x, &x, &sum));
    (0..MIDDLE).for_each(|_| graph.launch(&increase, 64, (&sum, 1u32)));
    graph.launch(&add, 64, (&sum, &sum, &y));
    graph.result(&y);
    Ok(graph)
}

/// The result of [`chain`] for an input whose elements are all `x`.
fn chained(x: u32) -> [u32; 64] {
    [2 * (2 * x + MIDDLE); 64]
}

fn load(stream: &Stream, graph: &Graph) -> Result<LoadedExecutable> {
    stream.client().compile_and_load(graph, LoadOptions::new())
}

/// Executes `chain` on a new input whose elements are all `x`. Returns the input and the output.
fn run(stream: &Stream, chain: &LoadedExecutable, x: u32) -> Result<(Array, Array)> {
    let input = stream.put([x; 64], [64])?;
    let output = stream.execute(chain, &[&input])?.outputs.remove(0);
    Ok((input, output))
}

#[test]
fn new_inputs_and_outputs_reuse_the_recording_of_the_steps_between_them() -> Result<()> {
    on_vulkan(|target, stream| {
        let chain = load(stream, &chain(target)?)?;
        let runs = |range: std::ops::Range<u32>| range.map(|x| run(stream, &chain, x));
        let mut kept = runs(0..10).collect::<Result<Vec<_>>>()?;
        let probe = &target.probe;
        let busy = target.occupy(stream)?;
        // The device is busy, so all these executions are pending at once, and outlive their
        // executable. Each takes over the block of temporaries from the one before. On an idle
        // device, a new input might take that block instead.
        kept.extend(runs(10..15).collect::<Result<Vec<_>>>()?);
        let recordings = probe.recordings();
        let reused = probe.reused_steps();
        kept.extend(runs(15..45).collect::<Result<Vec<_>>>()?);
        drop((chain, busy));
        for (x, (_, output)) in (0..).zip(&kept) {
            assert_eq!(output.to_vec::<u32>()?, chained(x));
        }
        assert_eq!(probe.recordings(), recordings, "{probe:?}");
        assert_eq!(probe.reused_steps() - reused, 30 * u64::from(MIDDLE), "{probe:?}");
        Ok(())
    })
}

#[test]
fn a_recording_is_ordered_with_the_eager_commands_around_it() -> Result<()> {
    on_vulkan(|target, stream| {
        let increase = stream.client().kernel(target.increase())?;
        let mut graph = Graph::new("g");
        let x = graph.parameter::<u32>([64])?;
        graph.donate(&x)?;
        (0..5).for_each(|_| graph.launch(&increase, 64, (&x, 1u32)));
        graph.result(&x);
        let five = load(stream, &graph)?;
        let mut x = stream.zeros::<u32>([64])?;
        let mut round = || {
            stream.launch(&increase, 64, (&x, 100u32))?;
            x = stream.execute(&five, &[&x])?.outputs.remove(0);
            Ok(())
        };
        let busy = target.occupy(stream)?;
        (0..3).try_for_each(|_| round())?;
        let barriers = target.probe.barriers();
        let reused = target.probe.reused_steps();
        (0..10).try_for_each(|_| round())?;
        // The layer may not see into a recording, so count the barriers. Each round needs one
        // before the recording and one after it.
        assert_eq!(target.probe.barriers() - barriers, 20);
        assert_eq!(target.probe.reused_steps() - reused, 50);
        drop(busy);
        assert_eq!(x.to_vec::<u32>()?, [13 * 105; 64]);
        Ok(())
    })
}

#[test]
fn several_streams_replay_one_executable_at_once() -> Result<()> {
    on_vulkan(|target, stream| {
        let chain = load(stream, &chain(target)?)?;
        let work = |first: u32| {
            let stream = stream.client().stream()?;
            (first..first + 20).try_for_each(|x| {
                run(&stream, &chain, x)?.1.to_vec::<u32>().map(|y| assert_eq!(y, chained(x)))
            })
        };
        std::thread::scope(|scope| {
            let threads = [0, 100, 200].map(|first| scope.spawn(move || work(first)));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        assert!(target.probe.reused_steps() > 0, "{:?}", target.probe);
        Ok(())
    })
}

#[test]
fn a_recording_is_not_run_once_a_trim_has_freed_its_slabs() -> Result<()> {
    on_vulkan(|target, stream| {
        let client = stream.client();
        let mut graph = Graph::new("large");
        let increase = client.kernel(target.increase())?;
        let large = graph.temporary::<u32>([4 << 20])?;
        let head = large.slice(..64)?;
        let y = graph.temporary::<u32>([64])?;
        graph.fill(&large, 7u32);
        (0..5).for_each(|_| graph.launch(&increase, 64, (&head, 1u32)));
        graph.copy(&head, &y);
        graph.result(&y);
        let large = load(stream, &graph)?;
        for _ in 0..3 {
            let recordings = target.probe.recordings();
            for _ in 0..5 {
                assert_eq!(stream.execute(&large, &[])?.outputs[0].to_vec::<u32>()?, [12; 64]);
            }
            assert!(target.probe.recordings() > recordings);
            client.synchronize()?;
            assert!(client.trim()? >= 16 << 20);
        }
        Ok(())
    })
}

#[test]
fn unaligned_slices_and_odd_fills_give_the_same_when_replayed() -> Result<()> {
    on_vulkan(|target, stream| {
        let add = stream.client().kernel(target.add())?;
        let mut graph = Graph::new("odd");
        let x = graph.parameter::<u32>([64])?;
        let wide = Complex { re: 1.5f64, im: -2.0 };
        let bytes = graph.temporary::<u8>([23])?;
        let pairs = graph.temporary::<Complex<f64>>([999])?;
        let sums = graph.temporary::<u32>([64])?;
        graph.fill(&bytes, 1u8);
        graph.fill(&bytes.slice(1..22)?, 2u8);
        graph.fill(&bytes.slice(5..7)?, 3u8);
        graph.fill(&bytes.slice(9..20)?, 4u8);
        graph.fill(&pairs, Complex::<f64>::default());
        (1..4).try_for_each(|at| pairs.slice(at..998).map(|part| graph.fill(&part, wide)))?;
        // These launches need copies of their arguments only when the graph's input is unaligned.
        (0..4).for_each(|_| graph.launch(&add, 64, (&x, &x, &sums)));
        graph.launch(&add, 9, (&x.slice(1..10)?, &x.slice(2..11)?, &sums.slice(3..12)?));
        [&bytes, &pairs, &sums].into_iter().for_each(|value| graph.result(value));

        let odd = load(stream, &graph)?;
        let all = stream.put(ramp(0, 200), [200])?;
        for start in [0, 0, 0, 64, 64, 64, 1, 1, 1, 0] {
            let outputs = stream.execute(&odd, &[&all.slice(start..start + 64)?])?.outputs;
            let expected = [&[1][..], &[2; 4], &[3; 2], &[2; 2], &[4; 11], &[2; 2], &[1]];
            assert_eq!(outputs[0].to_vec::<u8>()?, expected.concat());
            let pairs = outputs[1].to_vec::<Complex<f64>>()?;
            let zero = Complex::default();
            assert!(pairs == [&[zero][..], &[wide; 997], &[zero]].concat());
            let sum =
                |at: usize| (2 * (start + at) - 3 * usize::from((3..12).contains(&at))) as u32;
            assert_eq!(outputs[2].to_vec::<u32>()?, Vec::from_iter((0..64).map(sum)));
            // Spoil the outputs, so that the next replay passes only if it writes them all again.
            stream.fill(&outputs[0], 9u8)?;
            stream.fill(&outputs[1], wide)?;
            stream.fill(&outputs[2], 9u32)?;
            drop(outputs);
            stream.client().synchronize()?;
            stream.client().collect_garbage()?;
            // This merges the free blocks, so that the next outputs lie where these did.
            stream.client().trim()?;
        }
        assert!(target.probe.reused_steps() >= 8, "{:?}", target.probe);
        Ok(())
    })
}

#[test]
fn a_process_with_no_vulkan_driver_compiles_for_one_that_has() -> Result<()> {
    const FILE: &str = "VULKAN_TEST_EXECUTABLE";
    let file = tempfile::NamedTempFile::new().unwrap();
    let hidden = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].map(|it| (it, "/no/such/driver.json"));
    let ours = [(FILE, file.path().to_str().unwrap()), ("EBBTIDE_CACHE_SIZE", "off")];
    // The `else` branch runs in the child process, which can find no Vulkan driver.
    let Some(child) = in_child(&[hidden, ours].concat()) else {
        assert_fails(Client::builder().platform("vulkan").build(), Unavailable, "Vulkan");
        let compiled =
            Topology::new("vulkan", "vulkan1.2")?.compile(&chain(&Vulkan::default())?)?;
        fs::write(env::var(FILE).unwrap(), compiled.serialize()?).unwrap();
        return Ok(());
    };
    assert!(child.status.success(), "{child:?}");
    on_vulkan(|_, stream| {
        let bytes = fs::read(&file).unwrap();
        // SAFETY: the child process compiled these bytes from WGSL, which is safe.
        let chain = unsafe { stream.client().deserialize_executable(&bytes, LoadOptions::new()) }?;
        assert_eq!(run(stream, &chain, 3)?.1.to_vec::<u32>()?, chained(3));
        Ok(())
    })
}

#[test]
fn a_target_is_checked_when_compiling_and_the_limits_of_a_device_when_loading() -> Result<()> {
    assert_fails(Topology::new("vulkan", "vulkan9"), Unsupported, "vulkan1.2");
    let mut graph = Graph::new("wide");
    graph.launch(Source::wgsl("@compute @workgroup_size(4096) fn f() {}"), 1, ());
    let wide = Topology::new("vulkan", "vulkan1.2")?.compile(&graph)?;
    on_vulkan(|_, stream| {
        assert_fails(stream.client().load(&wide, LoadOptions::new()), LimitExceeded, "4096");
        Ok(())
    })
}

#[test]
fn more_unrecorded_steps_than_a_batch_has_descriptor_sets_all_get_their_own() -> Result<()> {
    on_vulkan(|target, stream| {
        let add = GraphKernel::from(target.add());
        let mut graph = Graph::new("rows");
        let x = graph.parameter::<u32>([1100, 64])?;
        let y = graph.temporary::<u32>([1100, 64])?;
        for row in 0..1100 {
            let x = x.slice(row..=row)?;
            graph.launch(&add, 64, (&x, &x, &y.slice(row..=row)?));
        }
        graph.result(&y);
        let rows = load(stream, &graph)?;
        let mut kept = Vec::new();
        for first in 0..3 {
            let x = stream.put(ramp(first, 1100 * 64), [1100, 64])?;
            let y = stream.execute(&rows, &[&x])?.outputs.remove(0);
            assert!(y.to_vec::<u32>()?.into_iter().eq(x.to_vec::<u32>()?.iter().map(|x| 2 * x)));
            kept.push((x, y));
        }
        assert_eq!(target.probe.recordings(), 0);
        Ok(())
    })
}

#[test]
fn with_no_memory_for_a_recording_the_steps_run_one_by_one() -> Result<()> {
    on_vulkan(|target, stream| {
        let loaded = stream.client().compile_and_load(&chain(target)?, LoadOptions::new())?;
        target.probe.refuse_recordings();
        let x = stream.put([3u32; 64], [64])?;
        for _ in 0..6 {
            assert_eq!(stream.execute(&loaded, &[&x])?.outputs[0].to_vec::<u32>()?, chained(3));
        }
        assert_eq!(target.probe.recordings(), 0);
        Ok(())
    })
}

#[test]
fn the_file_of_version_1_runs() -> Result<()> {
    let file = include_bytes!("../fixtures/v1-vulkan1.2.ebbtide");
    on_vulkan(|_, stream| crate::fixtures::run_version_1(stream.client(), file))
}
