//! Held arrays, symbols, loops and branches: their mistakes, their plans and their failures.

use std::ops::Range;

use ebbtide::ErrorKind::{self, InvalidArgument, KernelFailed, LimitExceeded};
use ebbtide::{
    DType, Executable, Graph, HostCallback, Kernel, LoadOptions, Result, Scalar, Source, Symbol,
    Value, ValueType,
};
use ebbtide_testkit::assert_fails;

use crate::cpu;

fn set(_: Range<usize>, out: &mut [u8], value: u8) {
    assert!(value != 200, "it will not write 200");
    out.fill(value);
}

/// What a faulty graph is built from.
struct Parts {
    /// An integer from 0 to 8.
    n: Symbol,
    /// A temporary of 16 bytes, which has been written.
    bytes: Value,
    set: Kernel,
}

/// Asserts that a graph is refused, when `build` makes it or when it is compiled or loaded.
#[track_caller]
fn refused(kind: ErrorKind, text: &str, build: impl FnOnce(&mut Graph, &Parts) -> Result<()>) {
    let attempt = || {
        let client = cpu()?;
        let mut graph = Graph::new("faulty");
        let n = graph.integer(0..=8)?;
        let bytes = graph.temporary::<u8>([16])?;
        graph.fill(&bytes, 0u8);
        build(&mut graph, &Parts { n, bytes, set: client.kernel(Source::closure("set", set))? })?;
        let channel = |number| [(number, ValueType::of::<u8>([16]).unwrap())];
        let exchange = HostCallback::send_recv(channel(0), channel(1), |_| unreachable!());
        client.compile_and_load(&graph, LoadOptions::new().callback(exchange))
    };
    assert_fails(attempt(), kind, text);
}

#[test]
fn a_view_that_could_leave_its_value_or_lose_its_alignment_is_refused() {
    let view = |text, make: fn(&Value, &Symbol) -> Result<Value>| {
        refused(InvalidArgument, text, |_, it| make(&it.bytes, &it.n).map(drop));
    };
    view("the range 8..17 is not within", |bytes, n| bytes.slice_at(n, 9));
    view("the start: it runs from -1 to 7", |bytes, n| bytes.slice_at(n - 1, 1));
    view("a divisor must be positive", |bytes, n| bytes.slice_at(n / n, 1));
    view("whose length varies", |bytes, n| bytes.slice_at(0, n)?.slice(..1));
    view("it moves in steps of 1 bytes", |bytes, n| bytes.slice_at(n, 4)?.view(DType::U32));
    view("it starts at byte 1", |bytes, _| bytes.slice(1..5)?.view(DType::U32));
    view("of another graph", |bytes, _| bytes.slice_at(Graph::new("other").integer(0..=1)?, 1));
}

#[test]
fn a_launch_that_could_be_wrong_for_some_value_is_refused() {
    let with = |kind, text, argument: fn(&mut Graph, &Symbol) -> Symbol| {
        refused(kind, text, |graph, it| {
            let argument = argument(graph, &it.n);
            graph.launch(&it.set, 16, (&it.bytes, &argument));
            Ok(())
        });
    };
    with(InvalidArgument, "uint8, got an integer from 0 to 256", |_, n| n * 32);
    with(InvalidArgument, "got a scalar of float32", |graph, _| graph.scalar::<f32>());
    with(InvalidArgument, "a scalar with no bounds", |graph, _| graph.scalar::<u8>() + 1);
    with(LimitExceeded, "may overflow 64 bits", |_, n| n * i64::MAX);
    with(LimitExceeded, "the limit is 255", |_, n| (0..1000).fold(n.clone(), |it, _| it.max(&it)));
    with(InvalidArgument, "a loop's index outside that loop", |graph, n| {
        let mut leaked = n.clone();
        let leak = |_: &mut _, index: &Symbol| {
            leaked = index.clone();
            Ok(())
        };
        graph.repeat(2, leak).unwrap();
        leaked
    });
    refused(InvalidArgument, "cannot always be shared evenly", |graph, it| {
        graph.launch_sized(&it.set, &it.n, (&it.bytes, 1u8));
        Ok(())
    });
    refused(InvalidArgument, "its source overlaps its destination", |graph, it| {
        graph.copy(&it.bytes.slice_at(&it.n, 4)?, &it.bytes.slice(11..15)?);
        Ok(())
    });
    refused(InvalidArgument, "cannot copy", |graph, it| {
        graph.copy(&it.bytes.slice_at(0, &it.n)?, &it.bytes.slice(8..)?);
        Ok(())
    });
}

#[test]
fn a_faulty_loop_or_branch_is_refused() {
    fn nest(graph: &mut Graph, depth: usize) -> Result<()> {
        if depth == 0 { Ok(()) } else { graph.repeat(1, |graph, _| nest(graph, depth - 1)) }
    }
    refused(LimitExceeded, "nest at most 32 deep", |graph, _| nest(graph, 33));
    refused(InvalidArgument, "its count: it runs from -1", |graph, it| {
        graph.repeat(&it.n - 1, |_, _| Ok(()))
    });
    refused(InvalidArgument, "a single bool or integer", |graph, it| {
        graph.repeat_while(&it.bytes, |_| Ok(()))
    });
    refused(InvalidArgument, "use a temporary", |graph, it| {
        graph.branch(&it.bytes.slice_at(&it.n, 1)?, 1, |_, _| Ok(()))
    });
    refused(InvalidArgument, "cases, not 0", |graph, it| graph.branch(&it.bytes, 0, |_, _| Ok(())));
    refused(InvalidArgument, "not in the same loop or case", |graph, it| {
        graph.send(0, &it.bytes);
        graph.repeat(2, |graph, _| {
            graph.recv(1, &it.bytes);
            Ok(())
        })
    });
}

#[test]
fn only_the_temporaries_of_one_iteration_share_memory_within_a_loop() -> Result<()> {
    const SIZE: usize = 1024;
    let scratch_bytes = |declared_inside: bool| {
        let mut graph = Graph::new("loop");
        let outer = [graph.temporary::<u8>([SIZE])?, graph.temporary::<u8>([SIZE])?];
        graph.repeat(2, |graph, _| {
            let inner = [graph.temporary::<u8>([SIZE])?, graph.temporary::<u8>([SIZE])?];
            let used = if declared_inside { &inner } else { &outer };
            used.iter().for_each(|value| graph.fill(value, 0u8));
            Ok(())
        })?;
        cpu()?.compile(&graph).map(|it| it.memory_needs().temp_bytes as usize)
    };
    assert_eq!([scratch_bytes(true)?, scratch_bytes(false)?], [SIZE, 2 * SIZE]);
    Ok(())
}

#[test]
fn a_kernel_that_fails_in_a_loop_ends_it_and_is_reported_once() -> Result<()> {
    let client = cpu()?;
    let set = client.kernel(Source::closure("set", set))?;
    let mut graph = Graph::new("doomed");
    let out = graph.temporary::<u8>([1])?;
    graph.repeat(i64::MAX, |graph, index| {
        graph.launch(&set, 1, (&out, &(index % 256)));
        Ok(())
    })?;
    client.compile_and_load(&graph, LoadOptions::new())?.execute(&[])?;
    assert_fails(client.synchronize(), KernelFailed, "it will not write 200");
    client.synchronize()
}

#[test]
fn held_arrays_are_checked_at_load_and_against_the_arguments() -> Result<()> {
    let client = cpu()?;
    let both = client.put([1u8, 2, 3, 4], [4])?;
    let source = both.slice(..2)?;
    let target = both.slice(2..)?;
    let mut graph = Graph::new("held");
    graph.parameter::<u8>([2])?;
    let from = graph.hold(&source);
    let to = graph.hold_mut(&target);
    graph.copy(&from, &to);
    let executable = client.compile(&graph)?;
    let load = |arrays: [_; 2]| client.load(&executable, LoadOptions::new().arrays(arrays));
    assert_fails(load([source.clone(), both.slice(1..3)?]), InvalidArgument, "0 and 1 overlap");
    assert_fails(load([both.clone(), target.clone()]), InvalidArgument, "expected uint8[2]");
    let loaded = client.load(&executable, LoadOptions::new())?;
    assert_fails(loaded.execute(&[&target]), InvalidArgument, "overlaps held array 1");
    loaded.execute(&[&source])?;
    assert_eq!(both.to_vec::<u8>()?, [1, 2, 1, 2]);

    // Each replica has arrays of its own.
    let devices = client.local_devices();
    let on_both = || LoadOptions::new().devices(devices.clone());
    assert_fails(client.load(&executable, on_both()), InvalidArgument, "and is given 2");
    let far = devices[1].current_stream()?;
    let far_source = far.put([8u8, 9], [2])?;
    let far_target = far.zeros::<u8>([2])?;
    let arrays = [source.clone(), target.clone(), far_source.clone(), far_target.clone()];
    far.execute(&client.load(&executable, on_both().arrays(arrays))?, &[&far_source])?;
    assert_eq!(far_target.to_vec::<u8>()?, [8, 9]);

    both.delete();
    assert!(loaded.execute(&[&client.zeros::<u8>([2])?]).is_err());
    graph.fill(&from, 0u8);
    assert_fails(client.compile(&graph), InvalidArgument, "held only for reading");
    Ok(())
}

/// A graph with every part that format version 2 has added, for the kernel `set`.
fn version_2(set: Source) -> Result<Graph> {
    let mut graph = Graph::new("fixture");
    let state = graph.hold_mut(&cpu()?.zeros::<u8>([8])?);
    let count = graph.integer(0..=3)?;
    let mark = graph.scalar::<u8>();
    let set = ebbtide::GraphKernel::from(set);
    let flag = graph.temporary::<u8>([])?;
    graph.repeat(&count, |graph, index| {
        graph.launch(&set, 1, (&state.slice_at(index, 1)?, &((index * 7 + 3) / 2 % 5).max(2)));
        Ok(())
    })?;
    graph.fill(&flag, 1u8);
    graph.repeat_while(&flag, |graph| {
        graph.branch(&flag, 2, |graph, case| {
            let len = (&count - 1).max(0).min(2);
            graph.launch_sized(&set, &len, (&state.slice_at(4 + 2 * case, &len)?, &mark));
            Ok(())
        })?;
        graph.fill(&flag, 0u8);
        Ok(())
    })?;
    graph.result(&state.view(DType::U32)?);
    Ok(graph)
}

#[test]
fn the_file_of_version_2_is_written_back_unchanged_and_runs_with_its_arrays() -> Result<()> {
    let client = cpu()?;
    let code = "void set(long long begin, long long end, unsigned char *out, unsigned char value) {
        for (long long i = begin; i < end; i++) out[i] = value;
    }";
    // SAFETY: the kernel writes one byte for each item, and each launch has that many.
    let graph = version_2(unsafe { Source::c(code) })?;
    let fresh = client.compile(&graph)?.serialize()?;
    assert_eq!(fresh[8], 2);
    let stored = include_bytes!("../fixtures/v2-cpu-x86-64-linux.ebbtide");
    for file in [&fresh[..], stored] {
        // SAFETY: both files hold the kernel above.
        let executable = unsafe { Executable::deserialize(file) }?;
        assert!(executable.serialize()? == file);
        assert_fails(client.load(&executable, LoadOptions::new()), InvalidArgument, "is given 0");
        let state = client.zeros::<u8>([8])?;
        let loaded = client.load(&executable, LoadOptions::new().arrays([state.clone()]));
        if file == stored && !cfg!(all(target_arch = "x86_64", target_os = "linux")) {
            assert!(loaded.is_err(), "a file for another target was loaded");
            continue;
        }
        let outputs = loaded?.execute_with(&[], &[Scalar::new(3), Scalar::new(9u8)])?.outputs;
        assert_eq!(state.to_vec::<u8>()?, [2, 2, 3, 0, 0, 0, 9, 9]);
        assert_eq!(outputs[0].to_vec::<u32>()?, [0x0003_0202, 0x0909_0000]);
    }
    Ok(())
}
