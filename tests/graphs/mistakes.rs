//! Mistakes are refused when a graph is compiled or loaded, and the error names the node.

use std::ops::Range;

use ebbtide::ErrorKind::{Compile, InvalidArgument, LimitExceeded, Unavailable, Unsupported};
use ebbtide::{Graph, Grid, HostCallback, LoadOptions, Result, Source, Topology, Value, ValueType};
use ebbtide_testkit::assert_fails;

use crate::{combine, cpu};

/// A graph with no mistake yet, and its four values: a parameter `%0`, a constant `%1`, a temporary
/// `%2` that node 0 fills, and a temporary `%3` that nothing has written.
fn started() -> Result<(Graph, [Value; 4])> {
    let mut graph = Graph::new("faulty");
    let given = graph.parameter::<u8>([8])?;
    let constant = graph.constant(&[0u8; 8], [8])?;
    let written = graph.temporary::<u8>([8])?;
    let blank = graph.temporary::<u8>([8])?;
    graph.fill(&written, 1u8);
    Ok((graph, [given, constant, written, blank]))
}

#[test]
fn a_mistake_in_a_node_is_refused_at_compile_time() -> Result<()> {
    let client = cpu()?;
    let kernel = &combine(&client)?;
    let foreign_kernel = &combine(&cpu()?)?;
    let foreign_value = &started()?.1[0];
    let closure = || Source::closure("inline", |_: Range<usize>| ());
    // Each mistake gets the graph and its values: the parameter `x`, the constant `c`, the written
    // temporary `w` and the blank one `b`.
    type Mistake<'a> = &'a dyn Fn(&mut Graph, &[Value; 4]);
    let mistakes: &[(Mistake, &str)] = &[
        (
            &|g, [x, _, _, b]| g.launch(kernel, 1, (x, b, b)),
            "node 1 (launch `combine`): argument 1: it reads %3 uint8[8], not all of which has \
             been written",
        ),
        (&|g, [_, _, w, b]| g.copy(b, w), "node 1 (copy): it reads %3"),
        (&|g, [.., b]| g.send(1, b), "node 1 (send on channel 1): it reads %3"),
        (&|g, [.., b]| g.call(0, &[b], &[]), "node 1 (call of callback 0): it reads %3"),
        (&|g, [.., b]| g.output(5, &[None, Some(b)]), "node 1 (output to callback 5): it reads %3"),
        (&|g, [.., b]| g.result(b), "result 0: it reads %3"),
        (
            &|g, [x, _, _, b]| (g.launch(kernel, 0, (x, x, b)), g.result(b)).1,
            "result 0: it reads %3",
        ),
        (
            &|g, [_, _, w, b]| {
                [0..3, 4..8].into_iter().for_each(|range| g.fill(&b.slice(range).unwrap(), 0u8));
                g.copy(b, w);
            },
            "node 3 (copy): it reads %3",
        ),
        (
            &|g, [x, _, _, b]| g.copy(&x.reshape([2, 4]).unwrap(), b),
            "node 1 (copy): cannot copy %0 uint8[2, 4] to %3 uint8[8]",
        ),
        (
            &|g, [_, _, w, _]| g.copy(&w.slice(..5).unwrap(), &w.slice(3..).unwrap()),
            "node 1 (copy): its source overlaps",
        ),
        (&|g, [.., b]| g.fill(b, 1f32), "node 1 (fill): %3 uint8[8] is not of float32"),
        (&|g, [x, ..]| g.fill(x, 1u8), "node 1 (fill): it writes %0 uint8[8], a parameter; donate"),
        (
            &|g, [x, c, ..]| g.launch(kernel, 1, (x, x, c)),
            "argument 2: it writes %1 uint8[8], a constant",
        ),
        (
            &|g, [x, ..]| g.launch(kernel, 1, x),
            "node 1 (launch `combine`): `combine` takes 3 arguments, not 1",
        ),
        (
            &|g, [x, _, _, b]| g.launch(kernel, 1, (x, 1u8, b)),
            "argument 1: expected an array of uint8, got a scalar of uint8",
        ),
        (
            &|g, [x, _, _, b]| g.launch(kernel, 3, (x, x, b)),
            "argument 2: uint8[8] cannot be shared evenly",
        ),
        (&|g, [x, _, w, _]| g.launch(kernel, 1, (w, x, w)), "argument 2: it overlaps argument 0"),
        (
            &|g, [x, _, _, b]| {
                let token = g.token();
                g.launch(kernel, 1, (x, &token, b))
            },
            "argument 1: a kernel takes no token",
        ),
        (
            &|g, [x, _, _, b]| (g.send(7, x), g.recv(7, b)).1,
            "node 2 (recv on channel 7): node 1 has that channel already",
        ),
        (&|g, [.., b]| g.copy(foreign_value, b), "node 1 has a value of another graph"),
        (&|g, _| g.result(foreign_value), "result 0 has a value of another graph"),
        (
            &|g, [x, _, _, b]| g.launch(foreign_kernel, 1, (x, x, b)),
            "node 1 (launch): its kernel is of another client",
        ),
        (
            &|g, _| g.launch(closure(), 1, ()),
            "node 1 (launch): its kernel is a function of this process",
        ),
    ];
    for (mistake, text) in mistakes {
        let (mut graph, values) = started()?;
        mistake(&mut graph, &values);
        assert_fails(client.compile(&graph), InvalidArgument, "graph `faulty`: ");
        assert_fails(client.compile(&graph), InvalidArgument, text);
    }
    let (mut graph, [_, constant, ..]) = started()?;
    assert_fails(graph.donate(&constant), InvalidArgument, "no parameter");
    assert_fails(graph.donate(foreign_value), InvalidArgument, "another graph");
    Ok(())
}

#[test]
fn a_value_written_in_pieces_can_be_read_whole() -> Result<()> {
    let client = cpu()?;
    let (mut graph, [.., blank]) = started()?;
    for (range, value) in [(5..8, 3u8), (0..2, 1), (1..5, 2)] {
        graph.fill(&blank.slice(range)?, value);
    }
    graph.result(&blank);
    let outputs = client
        .compile_and_load(&graph, LoadOptions::new())?
        .execute(&[&client.empty::<u8>([8])?])?
        .outputs;
    assert_eq!(outputs[0].to_vec::<u8>()?, [1, 2, 2, 2, 2, 3, 3, 3]);
    Ok(())
}

#[test]
fn a_missing_or_mismatched_callback_is_refused_at_load_time() -> Result<()> {
    let client = cpu()?;
    let (mut graph, [given, _, written, blank]) = started()?;
    graph.send(1, &given);
    graph.recv(2, &blank);
    graph.send(3, &written);
    graph.output(4, &[Some(&blank), None]);
    graph.call(3, &[], &[]);
    let executable = client.compile(&graph)?;
    let bytes = ValueType::of::<u8>([8])?;
    let send_recv = |sends: &[u16], recvs: &[u16]| {
        let [sends, recvs] = [sends, recvs]
            .map(|it| it.iter().map(|&channel| (channel, bytes.clone())).collect::<Vec<_>>());
        HostCallback::send_recv(sends, recvs, |_| unreachable!())
    };
    let output = |id, operands| HostCallback::output(id, operands, |_| unreachable!());
    let load = |callbacks: Vec<_>| {
        client.load(
            &executable,
            callbacks.into_iter().fold(LoadOptions::new(), LoadOptions::callback),
        )
    };
    // The two callbacks that the sends and the recv need, and then `more`.
    let with =
        |more: &[HostCallback]| [&[send_recv(&[1], &[2]), send_recv(&[3], &[])], more].concat();
    let plain = HostCallback::new(|_| unreachable!());
    for (callbacks, text) in [
        (
            vec![],
            "cannot load `faulty`: node 1 (send on channel 1): no callback has an operand on that \
             channel",
        ),
        (vec![send_recv(&[1, 2], &[])], "node 2 (recv on channel 2): no callback has a result"),
        (
            vec![send_recv(&[1, 3], &[2])],
            "node 2 (recv on channel 2): not all of its callback's operands have been sent",
        ),
        (
            vec![HostCallback::send_recv([(1, ValueType::token())], [], |_| unreachable!())],
            "node 1 (send on channel 1): it has %0 uint8[8], and its callback token",
        ),
        (with(&[send_recv(&[], &[3])]), "callback 2: channel 3 is taken already"),
        (with(&[output(5, 2)]), "node 4 (output to callback 4): no output callback has that id"),
        (
            with(&[output(4, 1)]),
            "node 4 (output to callback 4): it has 2 operands, and its callback 1",
        ),
        (with(&[output(4, 2), output(4, 2)]), "callback 3: an earlier one has the id 4 too"),
        (
            with(&[output(4, 2), output(5, 0)]),
            "node 5 (call of callback 3): no plain callback has that position",
        ),
        (
            vec![send_recv(&[1], &[2]), send_recv(&[3, 9], &[]), output(4, 2), plain.clone()],
            "node 3 (send on channel 3): its callback has operands that nothing sends",
        ),
    ] {
        assert_fails(load(callbacks), InvalidArgument, text);
    }
    assert_fails(load(with(&[output(4, usize::MAX)])), LimitExceeded, "over 65536 operands");
    load(with(&[output(4, 2), plain])).map(drop)
}

#[test]
fn a_launch_that_the_device_cannot_make_and_wrong_devices_are_refused_at_load_time() -> Result<()> {
    let client = cpu()?;
    let (mut graph, [given, _, _, blank]) = started()?;
    let executable = client.compile(&graph)?;
    let first = client.device(0)?;
    for (devices, text) in [
        (vec![], "is empty"),
        (vec![first.clone(), first], "cpu:0 is listed twice"),
        (cpu()?.devices(), "another client"),
    ] {
        assert_fails(
            client.load(&executable, LoadOptions::new().devices(devices)),
            InvalidArgument,
            text,
        );
    }
    graph.launch(&combine(&client)?, Grid::Groups([1; 3]), (&given, &given, &blank));
    let loaded = client.compile_and_load(&graph, LoadOptions::new());
    assert_fails(
        loaded,
        Unsupported,
        "node 1 (launch `combine`): the cpu backend has no workgroups",
    );
    Ok(())
}

#[test]
fn a_topology_takes_only_sources_of_its_own_language() -> Result<()> {
    assert_fails(Topology::new("abacus", "v1"), Unavailable, "abacus");
    let topology = Topology::new("vulkan", "vulkan1.2")?;
    let (mut graph, [given, _, _, blank]) = started()?;
    graph.launch(&combine(&cpu()?)?, 1, (&given, &given, &blank));
    assert_fails(topology.compile(&graph), InvalidArgument, "give the graph its source");
    let mut graph = started()?.0;
    graph.launch(Source::wgsl("fn"), 1, ());
    assert_fails(topology.compile(&graph), Compile, "node 1 (launch): ");
    assert_fails(cpu()?.compile(&graph), Unsupported, "node 1 (launch): ");
    Ok(())
}

#[test]
fn sizes_past_the_limits_are_refused() -> Result<()> {
    let client = cpu()?;
    let mut graph = Graph::new("wide");
    (0..=1 << 16).for_each(|_| _ = graph.parameter_of(ValueType::token()));
    assert_fails(client.compile(&graph), LimitExceeded, "65537 parameters; the limit is 65536");
    let mut graph = Graph::new("vast");
    assert_fails(graph.temporary::<u32>([usize::MAX / 4]), LimitExceeded, "overflows");
    for _ in 0..5 {
        let value = graph.temporary::<u8>([usize::MAX / 4])?;
        graph.fill(&value, 0u8);
    }
    assert_fails(client.compile(&graph), LimitExceeded, "add up to more than");
    Ok(())
}
