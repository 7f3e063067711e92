//! Edge cases of the engine, on the simulator: a wait that is made during another wait, very many
//! failures or reads at once, and arrays that are deleted or outlive their client's `close`.
#![cfg(not(ebbtide_loom))]

use std::cell::Cell;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use ebbtide::ErrorKind::{CallbackFailed, Driver, InvalidArgument, WouldDeadlock};
use ebbtide::{Array, Client, Graph, LoadOptions, Result, Source, Stream, interruptible};
use ebbtide_testkit::{Fault, Gate, Sim, SimOptions, TIMEOUT, assert_fails, eventually};

/// Makes a simulated client whose limit on run-ahead is too high for any test here to reach.
fn start() -> Result<(Sim, Client, Stream)> {
    let sim = Sim::new(SimOptions::new());
    let client = sim.builder().run_ahead_commands(1 << 20).build()?;
    let stream = client.stream()?;
    Ok((sim, client, stream))
}

#[test]
fn an_interrupt_hook_that_waits_for_its_own_read_is_told() -> Result<()> {
    // The hook runs while its thread is blocked in a read of `x`, as a signal handler would. Each
    // of these handlers waits for something that must follow that read.
    let handlers: [fn(&Stream, &Array) -> Result<()>; 3] = [
        |stream, x| stream.fill(x, 2u32)?.wait_timeout(TIMEOUT),
        |stream, x| {
            x.delete();
            stream.client().collect_garbage()
        },
        |stream, _| {
            // A shutdown that has already ended needs no wait, so this keeps it from ending.
            let gate = Gate::default();
            stream.call(gate.pass())?;
            stream.client().close(TIMEOUT)
        },
    ];
    for handler in handlers {
        let (_sim, _client, stream) = start()?;
        let gate = Gate::default();
        stream.call(gate.pass())?;
        let x = stream.zeros::<u32>([4])?;
        let gate = Cell::new(Some(gate));
        let hook = || {
            if let Some(gate) = gate.take() {
                drop(gate);
                assert_fails(handler(&stream, &x), WouldDeadlock, "signal handler");
            }
            false
        };
        assert_eq!(interruptible(hook, || x.to_vec::<u32>())?, [0; 4]);
    }
    Ok(())
}

#[test]
fn a_callback_that_polls_for_work_behind_it_is_told() -> Result<()> {
    let (_sim, _client, stream) = start()?;
    let own = stream.clone();
    let called = stream.call(move || {
        let polled = pin!(own.mark().unwrap()).poll(&mut Context::from_waker(Waker::noop()));
        assert!(matches!(polled, Poll::Ready(Err(error)) if error.kind() == WouldDeadlock));
    });
    called?.wait()
}

#[test]
fn a_stream_keeps_1024_failures_and_lets_go_of_all_once_they_are_reported() -> Result<()> {
    /// An error that holds a reference count, so that the test can see when it is dropped.
    #[derive(Debug)]
    struct Holding(#[expect(dead_code)] Arc<()>);
    impl std::fmt::Display for Holding {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("planned")
        }
    }
    impl std::error::Error for Holding {}

    let (_sim, client, stream) = start()?;
    let witness = Arc::new(());
    let gate = Gate::default();
    stream.call(gate.pass())?;
    for cause in (0..1100).map(|_| Holding(witness.clone())) {
        stream.try_call(|| Err(cause.into()))?;
    }
    drop(gate);
    (0..1024).for_each(|_| assert_fails(client.synchronize(), CallbackFailed, "planned"));
    client.synchronize()?;
    eventually("the causes are dropped", || Arc::strong_count(&witness) == 1);
    Ok(())
}

#[test]
fn a_failure_reaches_the_end_of_a_long_chain_over_two_streams() -> Result<()> {
    let (sim, client, stream) = start()?;
    let streams = [client.stream()?, stream];
    let gate = Gate::default();
    streams[1].call(gate.pass())?;
    sim.inject(Fault::Execute);
    let mut x = streams[1].zeros::<u32>([1])?;
    for on in streams.iter().cycle().take(20_000) {
        x = on.copy_of(&x)?;
    }
    drop(gate);
    assert_fails(x.block_until_ready(), Driver, "injected");
    Ok(())
}

#[test]
fn a_write_follows_each_of_many_reads_by_the_host() -> Result<()> {
    let (_sim, _client, stream) = start()?;
    let gate = Gate::default();
    stream.call(gate.pass())?;
    let x = stream.zeros::<u32>([4])?;
    let reads = (0..1000).map(|_| x.read::<u32>()).collect::<Result<Vec<_>>>()?;
    stream.fill(&x, 1u32)?;
    drop(gate);
    for read in reads {
        assert_eq!(read.wait()?, [0; 4]);
    }
    assert_eq!(x.to_vec::<u32>()?, [1; 4]);
    Ok(())
}

#[test]
fn an_array_that_is_dropped_after_a_close_goes_back_to_the_driver() -> Result<()> {
    let (sim, client, stream) = start()?;
    let x = stream.zeros::<u8>([1 << 20])?;
    client.close(TIMEOUT)?;
    drop(x);
    eventually("the memory is back", || sim.allocated_bytes() == 0);
    Ok(())
}

#[test]
fn the_refusal_of_a_deleted_array_names_the_argument() -> Result<()> {
    let (_sim, client, stream) = start()?;
    let kept = stream.zeros::<u32>([4])?;
    let gone = stream.zeros::<u32>([4])?;
    gone.delete();
    let text = "argument 1 of `pair`: the array has been deleted";

    let kernel =
        client.kernel(Source::closure("pair", |_: Range<usize>, _: &[u32], _: &[u32]| {}))?;
    assert_fails(stream.launch(&kernel, 4, (&kept, &gone)), InvalidArgument, text);
    assert_fails(stream.launch(&kernel, 0, (&kept, &gone)), InvalidArgument, text);

    let mut graph = Graph::new("pair");
    let first = graph.parameter::<u32>([4])?;
    let second = graph.parameter::<u32>([4])?;
    graph.launch(&kernel, 4, (&first, &second));
    let executable = client.compile_and_load(&graph, LoadOptions::new())?;
    assert_fails(stream.execute(&executable, &[&kept, &gone]), InvalidArgument, text);
    Ok(())
}
