//! Launches that Vulkan cannot describe as they are: those with too many workgroups for one axis,
//! and those on arrays whose lengths a driver would round up.

use ebbtide::ErrorKind::{InvalidArgument, LimitExceeded};
use ebbtide::{F16, Graph, GraphKernel, Grid, LoadOptions, Result, Scalar, Source};
use ebbtide_testkit::assert_fails;
use ebbtide_testkit::conformance::ramp;

use crate::devices::{on_device, on_plain_device};

/// Counts each invocation that sees consistent built-in values, in its element of `seen`. It has
/// atomics, so an invocation too many would be counted in the last element.
const COUNT: &str = "
    @group(0) @binding(0) var<storage, read_write> seen: array<atomic<u32>>;
    var<immediate> groups: u32;
    var<workgroup> first: u32;
    @compute @workgroup_size(2) fn count(
        @builtin(global_invocation_id) id: vec3u,
        @builtin(workgroup_id) group: vec3u,
        @builtin(num_workgroups) all_groups: vec3u,
        @builtin(local_invocation_index) local: u32,
    ) {
        if local == 0 { first = id.x; }
        workgroupBarrier();
        let is_right = all(all_groups == vec3(groups, 1, 1))
            && all(group == vec3(id.x / 2, 0, 0))
            && all(id == vec3(first + local, 0, 0));
        atomicAdd(&seen[id.x], select(100u, 1u, is_right));
    }";

#[test]
fn a_launch_by_size_runs_each_workgroup_once_however_many_there_are() -> Result<()> {
    on_plain_device(|stream| {
        let count = stream.client().kernel(Source::wgsl(COUNT))?;
        for groups in [65_535, 65_536, 65_537, 3 * 65_535 + 2] {
            let seen = stream.zeros::<u32>([2 * groups])?;
            stream.launch(&count, 2 * groups - 1, (&seen, groups as u32))?;
            assert!(seen.to_vec::<u32>()? == vec![1; 2 * groups], "{groups} workgroups");
        }
        let seen = stream.zeros::<u32>([1])?;
        let too_many = stream.launch(&count, Grid::Items((1 << 32) + 1), (&seen, 0u32));
        assert_fails(too_many, LimitExceeded, "workgroups");
        Ok(())
    })
}

#[test]
fn glsl_covers_an_image_of_2048_by_2048() -> Result<()> {
    const NUMBER: &str = "#version 450
        layout(local_size_x = 64) in;
        layout(binding = 0) buffer Y { uint y[]; };
        void main() { y[gl_GlobalInvocationID.x] = gl_GlobalInvocationID.x; }";
    on_plain_device(|stream| {
        let y = stream.zeros::<u32>([2048, 2048])?;
        stream.launch(&stream.client().kernel(Source::glsl(NUMBER))?, y.size(), &y)?;
        assert!(y.to_vec::<u32>()? == ramp(0, y.size()));
        Ok(())
    })
}

#[test]
fn a_graph_has_long_launches_of_fixed_and_of_varying_size() -> Result<()> {
    const GROUPS: usize = 65_537;
    on_plain_device(|stream| {
        let seen = stream.zeros::<u32>([2 * GROUPS])?;
        let count = GraphKernel::from(Source::wgsl(COUNT));
        let mut graph = Graph::new("long");
        let held = graph.hold_mut(&seen);
        let groups = graph.integer(0..=GROUPS as i64)?;
        // Four steps make a run, which the second execution records and the third reuses.
        (0..4).for_each(|_| graph.launch(&count, 2 * GROUPS, (&held, GROUPS as u32)));
        graph.launch_sized(&count, &groups * 2, (&held.slice_at(0, &groups * 2)?, &groups));
        let loaded = stream.client().compile_and_load(&graph, LoadOptions::new())?;
        for groups in [0, 5, GROUPS as i64] {
            stream.execute_with(&loaded, &[], &[Scalar::new(groups)])?;
        }
        assert!(seen.to_vec::<u32>()? == [vec![14; 10], vec![13; 2 * GROUPS - 10]].concat());
        Ok(())
    })
}

#[test]
fn a_call_that_empties_an_array_which_its_shader_needs_fails() -> Result<()> {
    on_plain_device(|stream| {
        let mut graph = Graph::new("short");
        let seen = graph.temporary::<u32>([2])?;
        let length = graph.integer(0..=2)?;
        graph.fill(&seen, 0u32);
        graph.launch(Source::wgsl(COUNT), 2, (&seen.slice_at(0, &length)?, 1u32));
        graph.result(&seen);
        let loaded = stream.client().compile_and_load(&graph, LoadOptions::new())?;
        let run = |length: i64| {
            stream.execute_with(&loaded, &[], &[Scalar::new(length)])?.outputs[0].to_vec::<u32>()
        };
        assert_fails(run(0), InvalidArgument, "has 0 bytes, and needs 4");
        assert_eq!(run(2)?, [1, 1]);
        Ok(())
    })
}

#[test]
fn a_shader_sees_true_lengths_where_the_driver_rounds_them_up() -> Result<()> {
    const MEASURE: &str = "enable f16;
        struct Tagged { tag: f16, rest: array<f16> }
        @group(0) @binding(0) var<storage> halves: array<f16>;
        @group(0) @binding(1) var<storage> words: array<u32>;
        @group(0) @binding(2) var<storage> tagged: Tagged;
        @group(0) @binding(3) var<storage, read_write> out: array<vec4u>;
        @compute @workgroup_size(1) fn measure(@builtin(global_invocation_id) id: vec3u) {
            let lengths = vec3(arrayLength(&halves), arrayLength(&words), arrayLength(&tagged.rest));
            out[id.x + 2 * id.y + 4 * id.z] = vec4(lengths, u32(halves[3]));
        }";
    on_device(
        |options| options.round_bindings = true,
        |stream| {
            let measure = stream.client().kernel(Source::wgsl(MEASURE))?;
            let halves = stream.put([F16::from_f32(7.0); 4], [4])?;
            let words = stream.put([9u32; 4], [4])?;
            for lengths in [[4, 4, 3], [3, 4, 3], [0, 4, 3], [4, 0, 3], [4, 4, 2], [1, 0, 0]] {
                let out = stream.zeros::<u32>([8, 4])?;
                let plain = halves.slice(..lengths[0])?;
                let words = words.slice(..lengths[1])?;
                let tagged = halves.slice(..=lengths[2])?;
                stream.launch(&measure, Grid::Groups([2; 3]), (&plain, &words, &tagged, &out))?;
                let mut expected = lengths.map(|it| it as u32).to_vec();
                expected.push(if lengths[0] == 4 { 7 } else { 0 });
                assert_eq!(out.to_vec::<u32>()?, expected.repeat(8));
            }
            Ok(())
        },
    )
}
