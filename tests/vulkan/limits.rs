//! The limits and features that a Vulkan device states. The conformance suite checks most of the
//! limits, with the kernels that are written here.

use ebbtide::ErrorKind::{LimitExceeded, Unsupported};
use ebbtide::{Arg, Array, Feature, Graph, Grid, Kernel, LoadOptions, Result, Source, Stream};
use ebbtide_testkit::conformance::{Limited, Trial};
use ebbtide_testkit::{assert_fails, eventually};

use crate::target::{Vulkan, on_vulkan};

impl<const STAGED: bool> Limited for Vulkan<STAGED> {
    fn trial(&self, trial: Trial) -> (Source, Grid) {
        let mut globals =
            "@group(0) @binding(0) var<storage, read_write> out: array<u32>;".to_owned();
        let mut body = String::new();
        for index in 1..trial.arrays {
            globals += &format!("@group(0) @binding({index}) var<storage> in{index}: u32;");
            body += &format!("_ = in{index};");
        }
        if trial.shared_bytes > 0 {
            globals += &format!("var<workgroup> tile: array<u32, {}>;", trial.shared_bytes / 4);
            body += "tile[0] = 1u;";
        }
        let [x, y, z] = trial.size;
        let code = format!(
            "{globals} @compute @workgroup_size({x}, {y}, {z}) fn main() {{ {body} out[0] = 1u; }}"
        );
        (Source::wgsl(&code), Grid::Groups(trial.count))
    }
}

#[test]
fn a_shader_loads_just_if_the_device_states_its_features() -> Result<()> {
    on_vulkan(|_, stream| {
        let limits = stream.device().limits()?;
        for (feature, prefix, element, statement) in [
            (Feature::F16, "enable f16;", "f16", "x += 1"),
            (Feature::F64, "enable wgpu_f64;", "f64", "x += 1"),
            (Feature::I64, "", "u64", "x += 1"),
            (Feature::I64Atomics, "", "atomic<u64>", "atomicAdd(&x, 1lu)"),
            (Feature::Subgroups, "", "u32", "x = subgroupAdd(x)"),
        ] {
            let loaded = stream.client().kernel(Source::wgsl(&format!(
                "{prefix} @group(0) @binding(0) var<storage, read_write> x: {element};
                 @compute @workgroup_size(1) fn main() {{ {statement}; }}"
            )));
            assert_eq!(loaded.is_ok(), limits.has(feature), "{feature}: {loaded:?}");
        }
        Ok(())
    })
}

/// Makes a kernel that adds the first element of each input to its output, and an array. Copies of
/// that array for all the inputs would not fit in one allocation. Returns the count of inputs too.
fn sum_of_too_much(stream: &Stream) -> Result<(Kernel, Array, usize)> {
    let limits = stream.device().limits()?;
    let binding = limits.max_binding_bytes.unwrap();
    let inputs = (limits.max_array_bytes / binding + 1) as usize;
    let mut code = "@group(0) @binding(0) var<storage, read_write> out: u32;".to_owned();
    let mut body = String::new();
    for index in 1..=inputs {
        code += &format!("@group(0) @binding({index}) var<storage> in{index}: array<u32>;");
        body += &format!("out += in{index}[0];");
    }
    code += &format!("@compute @workgroup_size(1) fn main() {{ {body} }}");
    let sum = stream.client().kernel(Source::wgsl(&code))?;
    let large = stream.empty::<u32>([binding as usize / 4 + 1])?;
    Ok((sum, large, inputs))
}

/// One slice is given as every argument, so the test needs little memory.
#[test]
fn copies_of_arguments_past_the_largest_allocation_are_refused_on_lavapipe() -> Result<()> {
    on_vulkan(|_, stream| {
        let (sum, large, inputs) = sum_of_too_much(stream)?;
        let launch = |input: &Array| {
            let out = stream.zeros::<u32>([])?;
            let mut args = vec![Arg::from(&out)];
            args.resize(1 + inputs, Arg::from(input));
            stream.launch(&sum, 1, &args[..])?.wait()?;
            out.to_vec::<u32>()
        };
        assert_fails(launch(&large.slice(1..)?), LimitExceeded, "scratch memory");
        stream.fill(&large.slice(..2)?, 3u32)?;
        assert_eq!(launch(&large.slice(1..2)?)?, [3 * inputs as u32]);
        Ok(())
    })
}

#[test]
fn a_refused_execution_keeps_no_scratch_memory_on_lavapipe() -> Result<()> {
    const MODEST: usize = 1 << 20;
    on_vulkan(|target, stream| {
        let (sum, large, inputs) = sum_of_too_much(stream)?;
        let arguments = [large.slice(1..=MODEST)?, large.slice(1..)?];
        let mut graph = Graph::new("the second launch is refused");
        let out = graph.temporary::<u32>([])?;
        graph.fill(&out, 0u32);
        // A refused stall must not leave the queue with a wait on its semaphore.
        let marker = target.probe.begin_stall();
        let stalling = graph.temporary::<u64>([])?;
        graph.fill(&stalling, marker);
        for argument in &arguments {
            let input = graph.parameter::<u32>([argument.size()])?;
            let mut args = vec![Arg::from(&out)];
            args.resize(1 + inputs, Arg::from(&input));
            graph.launch(&sum, 1, &args[..]);
        }
        graph.result(&out);
        let loaded = stream.client().compile_and_load(&graph, LoadOptions::new())?;
        let ended = stream.execute(&loaded, &arguments.each_ref())?.future.wait();
        assert_fails(ended, LimitExceeded, "scratch memory");
        eventually("the first launch's copies are freed", || {
            target.probe.scratch_bytes() < MODEST as u64
        });
        target.probe.end_stall(marker);
        stream.fill(&large.slice(..1)?, 1u32)?.wait()
    })
}

#[test]
fn a_shader_sees_the_stated_subgroup_size() -> Result<()> {
    on_vulkan(|_, stream| {
        let kernel = stream.client().kernel(Source::wgsl(
            "@group(0) @binding(0) var<storage, read_write> out: u32;
             @compute @workgroup_size(64) fn main(@builtin(subgroup_size) size: u32) {
                 out = size;
             }",
        ))?;
        let out = stream.zeros::<u32>([])?;
        stream.launch(&kernel, 1, &out)?;
        assert_eq!(Some(out.to_vec::<u32>()?[0]), stream.device().limits()?.subgroup_size);
        Ok(())
    })
}

/// Views that overlap show whether they are bound in place, since copies of them are refused.
#[test]
fn a_view_at_the_stated_alignment_is_bound_in_place() -> Result<()> {
    on_vulkan(|_, stream| {
        let code = "@group(0) @binding(0) var<storage, read_write> a: u32;
                    @group(0) @binding(1) var<storage, read_write> b: u32;
                    @compute @workgroup_size(1) fn main() { a = b; }";
        // SAFETY: the shader has one thread, so it cannot race with itself.
        let kernel = stream.client().kernel(unsafe { Source::wgsl(code).allow_overlap() })?;
        let step = stream.device().limits()?.binding_alignment.unwrap() as usize / 4;
        let array = stream.zeros::<u32>([1024])?;
        stream.launch(&kernel, 1, (&array, &array.slice(step..)?))?;
        if step > 1 {
            let launched = stream.launch(&kernel, 1, (&array, &array.slice(step / 2..)?));
            assert_fails(launched, Unsupported, "not aligned");
        }
        Ok(())
    })
}
