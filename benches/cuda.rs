//! Benchmarks of the CUDA backend, each beside a baseline that does the same work more directly,
//! mostly with raw calls of the driver. They need a GPU. `cargo xtask bench` prints the ratios.
#![allow(missing_docs, reason = "criterion's macros")]

use std::ffi::CString;
use std::hint::black_box;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{self, CUfunction, CUmodule, CUstream};
use ebbtide::{Array, Client, Graph, Grid, LoadOptions, MemoryKind, Source, Stream};
use ebbtide_backend_cuda::Nvrtc;

const KERNELS: &str = include_str!("cuda.cu");
const LAUNCHES: usize = 1000;
const NODES: usize = 100;
const LARGE: usize = 256 << 20;

/// Calls a function of the driver directly, and requires success.
macro_rules! raw {
    ($name:ident($($arg:expr),*)) => {
        // SAFETY: the benchmarks pass live handles, and memory of the size that they name.
        unsafe { sys::$name($($arg),*) }.result().unwrap()
    };
}

fn load(client: &Client, entry: &str) -> ebbtide::Kernel {
    // SAFETY: `churn` and `next` get an element for each thread of a block.
    client.kernel(unsafe { Source::cuda(KERNELS) }.entry(entry)).unwrap()
}

/// Times each of `functions`, as one group of benchmarks.
fn compare(criterion: &mut Criterion, name: &str, functions: &[(&str, &dyn Fn())]) {
    let mut group = criterion.benchmark_group(name);
    group.sample_size(20).sampling_mode(SamplingMode::Flat);
    for (name, function) in functions {
        group.bench_function(*name, |bencher| bencher.iter(function));
    }
}

/// Loads the kernel `entry` with raw calls. The caller unloads the module.
fn load_raw(entry: &str) -> (CUmodule, CUfunction) {
    let mut module = null_mut();
    let mut function = null_mut();
    let mut version = 0;
    raw!(cuDriverGetVersion(&raw mut version));
    let [major, minor] = [
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    ]
    .map(|attribute| {
        let mut value = 0;
        raw!(cuDeviceGetAttribute(&raw mut value, attribute, 0));
        value as u32
    });
    let nvrtc = Nvrtc::find(version as u32 / 1000, 10 * major + minor).unwrap();
    let image = nvrtc.compile(KERNELS, Some(entry), &[], 10 * major + minor).unwrap().image;
    let name = CString::new(entry).unwrap();
    raw!(cuModuleLoadDataEx(&raw mut module, image.as_ptr().cast(), 0, null_mut(), null_mut()));
    raw!(cuModuleGetFunction(&raw mut function, module, name.as_ptr()));
    (module, function)
}

/// A run of launches of an empty kernel, and the wait for them.
fn launches(criterion: &mut Criterion, ours: &Stream, theirs: CUstream) {
    let nothing = load(ours.client(), "nothing");
    let (module, function) = load_raw("nothing");
    let ebbtide = || {
        (0..LAUNCHES).for_each(|_| _ = ours.launch(&nothing, 32, ()).unwrap());
        ours.synchronize().unwrap();
    };
    let baseline = || {
        (0..LAUNCHES).for_each(|_| {
            raw!(cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, theirs, null_mut(), null_mut()))
        });
        raw!(cuStreamSynchronize(theirs));
    };
    compare(criterion, "cuda_launches", &[("ebbtide", &ebbtide), ("baseline", &baseline)]);
    raw!(cuModuleUnload(module));
}

/// One launch of a short kernel and the wait for it. At these lengths, a waiter that sleeps between
/// polls or wakes late adds the most.
fn waits(criterion: &mut Criterion, ours: &Stream, theirs: CUstream) {
    let churn = load(ours.client(), "churn");
    let (module, function) = load_raw("churn");
    let out = ours.zeros::<f32>([32]).unwrap();
    let raw_out = ours.zeros::<f32>([32]).unwrap();
    ours.synchronize().unwrap();
    let address = raw_out.unsafe_buffer_pointer().unwrap() as u64;
    let run_raw = |mut rounds: u32| {
        let mut address = address;
        let mut args = [(&raw mut address).cast(), (&raw mut rounds).cast()];
        raw!(cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, theirs, args.as_mut_ptr(), null_mut()));
        raw!(cuStreamSynchronize(theirs));
    };
    let fastest = |rounds: u32| {
        let time = |_| {
            let start = Instant::now();
            run_raw(rounds);
            start.elapsed()
        };
        (0..20).map(time).min().unwrap()
    };
    let grid = Grid::Blocks { grid: [1; 3], block: [32, 1, 1], shared_bytes: 0 };
    for micros in [50, 150, 500] {
        // The kernel's own length is what it takes beyond a launch of no rounds.
        let wanted = fastest(0) + Duration::from_micros(micros);
        let mut rounds = 64;
        while fastest(rounds) < wanted {
            rounds += rounds / 16;
        }
        let ebbtide = || ours.launch(&churn, grid, (&out, rounds)).unwrap().wait().unwrap();
        let baseline = || run_raw(rounds);
        let name = format!("cuda_wait_{micros}us");
        compare(criterion, &name, &[("ebbtide", &ebbtide), ("baseline", &baseline)]);
    }
    raw!(cuModuleUnload(module));
}

/// A fill with an 8-byte value and the wait for it. The driver has no such call, so the baseline
/// sets as many bytes to a 4-byte value.
fn fills(criterion: &mut Criterion, ours: &Stream, theirs: CUstream) {
    // Its halves differ, so no narrower fill can stand in for it.
    const VALUE: u64 = 0x0123_4567_89ab_cdef;
    for (name, bytes) in [("cuda_fill_small", 4 << 10), ("cuda_fill_large", LARGE)] {
        let array = ours.zeros::<u64>([bytes / 8]).unwrap();
        let ebbtide = || ours.fill(&array, VALUE).and_then(|it| it.wait()).unwrap();
        ebbtide();
        assert!(array.to_vec::<u64>().unwrap().iter().all(|&it| it == VALUE));
        let address = array.unsafe_buffer_pointer().unwrap() as u64;
        let baseline = || {
            raw!(cuMemsetD32Async(address, VALUE as u32, bytes / 4, theirs));
            raw!(cuStreamSynchronize(theirs));
        };
        compare(criterion, name, &[("ebbtide", &ebbtide), ("baseline", &baseline)]);
    }
}

/// The host's time to enqueue a chain of kernels from a new input to a new output, as one
/// executable. The baseline launches the kernels one by one, on intermediate arrays that are made
/// beforehand.
fn graphs(criterion: &mut Criterion, stream: &Stream) {
    let next = load(stream.client(), "next");
    let mut graph = Graph::new("chain");
    let mut value = graph.parameter::<u32>([32]).unwrap();
    for _ in 0..NODES {
        let result = graph.temporary::<u32>([32]).unwrap();
        graph.launch(&next, 32, (&value, &result));
        value = result;
    }
    graph.result(&value);
    let loaded = stream.client().compile_and_load(&graph, LoadOptions::new()).unwrap();
    let zeros = || stream.zeros::<u32>([32]).unwrap();
    let inputs = [(); 4].map(|()| zeros());
    let between = [(); 2].map(|()| zeros());
    let ebbtide = |input: &Array| stream.execute(&loaded, &[input]).unwrap().outputs[0].clone();
    let baseline = |input: &Array| {
        let output = stream.empty::<u32>([32]).unwrap();
        let targets = between.iter().cycle().take(NODES - 1).chain([&output]);
        targets.fold(input, |src, dst| stream.launch(&next, 32, (src, dst)).map(|_| dst).unwrap());
        output
    };
    let mut group = criterion.benchmark_group("cuda_graph");
    group.sample_size(20).sampling_mode(SamplingMode::Flat);
    for (name, enqueue) in
        [("ebbtide", &ebbtide as &dyn Fn(&Array) -> Array), ("baseline", &baseline)]
    {
        assert_eq!(enqueue(&inputs[0]).to_vec::<u32>().unwrap(), [NODES as u32; 32]);
        // A round makes too few calls to fill a queue, so none waits for the GPU. Their outputs all
        // live at once and so differ in address, which makes each execution update its graph.
        let round = || {
            let start = Instant::now();
            let _outputs = inputs.each_ref().map(enqueue);
            let took = start.elapsed();
            stream.synchronize().unwrap();
            took / inputs.len() as u32
        };
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|rounds| (0..rounds).map(|_| round()).sum::<Duration>())
        });
    }
}

/// An allocation and its drop, beside the driver's own stream-ordered allocator.
fn allocations(criterion: &mut Criterion, ours: &Stream, theirs: CUstream) {
    let ebbtide = || _ = black_box(ours.empty::<u8>([64 << 10]).unwrap());
    // Nothing synchronises between the rounds, so the driver's pool keeps its memory as ours does.
    let baseline = || {
        let mut address = 0;
        raw!(cuMemAllocAsync(&raw mut address, 64 << 10, theirs));
        raw!(cuMemFreeAsync(address, theirs));
    };
    compare(criterion, "cuda_allocate", &[("ebbtide", &ebbtide), ("baseline", &baseline)]);
}

/// Large copies between pinned memory and the device, in each direction.
fn copies(criterion: &mut Criterion, ours: &Stream, theirs: CUstream) {
    let pinned = ours.with_memory(MemoryKind::PinnedHost).and_then(|it| it.zeros::<u8>([LARGE]));
    let pinned = pinned.unwrap();
    let device = ours.zeros::<u8>([LARGE]).unwrap();
    ours.synchronize().unwrap();
    for (name, src, dst) in [("cuda_upload", &pinned, &device), ("cuda_download", &device, &pinned)]
    {
        let [from, to] = [src, dst].map(|it| it.unsafe_buffer_pointer().unwrap() as u64);
        let ebbtide = || ours.copy(src, dst).and_then(|it| it.wait()).unwrap();
        let baseline = || {
            raw!(cuMemcpyAsync(to, from, LARGE, theirs));
            raw!(cuStreamSynchronize(theirs));
        };
        compare(criterion, name, &[("ebbtide", &ebbtide), ("baseline", &baseline)]);
    }
}

/// An upload while a kernel runs, beside each of the two alone.
fn overlap(criterion: &mut Criterion, stream: &Stream) {
    let churn = load(stream.client(), "churn");
    let data = vec![1u8; LARGE];
    let out = stream.empty::<f32>([256]).unwrap();
    let grid = Grid::Blocks { grid: [128, 1, 1], block: [256, 1, 1], shared_bytes: 0 };
    let start_compute = |rounds: u32| stream.launch(&churn, grid, (&out, rounds)).unwrap();
    let upload = || stream.put(&data, [LARGE]).and_then(|it| it.block_until_ready()).unwrap();
    let time = |work: &dyn Fn()| {
        work();
        let start = Instant::now();
        work();
        start.elapsed()
    };
    // Lengthen the kernel until it takes about as long as the upload, when overlap matters most.
    let wanted = time(&upload);
    let mut rounds = 16;
    while time(&|| start_compute(rounds).wait().unwrap()) < wanted {
        rounds += rounds / 4;
    }
    let both = || {
        let computed = start_compute(rounds);
        upload();
        computed.wait().unwrap();
    };
    let compute = || start_compute(rounds).wait().unwrap();
    compare(
        criterion,
        "cuda_overlap",
        &[("ebbtide", &both), ("upload", &upload), ("compute", &compute)],
    );
}

fn cuda(criterion: &mut Criterion) {
    let client = Client::builder().platform("cuda").build().unwrap();
    let ours = client.stream().unwrap();
    let mut theirs = null_mut();
    let context = ours.device().native_handle("CUcontext").unwrap();
    raw!(cuCtxPushCurrent_v2(context as _));
    raw!(cuStreamCreate(&raw mut theirs, 1));
    launches(criterion, &ours, theirs);
    waits(criterion, &ours, theirs);
    fills(criterion, &ours, theirs);
    graphs(criterion, &ours);
    allocations(criterion, &ours, theirs);
    copies(criterion, &ours, theirs);
    overlap(criterion, &ours);
    raw!(cuStreamDestroy_v2(theirs));
    raw!(cuCtxPopCurrent_v2(&mut null_mut()));
}

criterion_group!(benches, cuda);
criterion_main!(benches);
