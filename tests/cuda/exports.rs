//! Tests of what happens to an exported array's memory while its consumer's work is unfinished.

use std::time::Duration;

use cudarc::driver::sys::CUstream;
use ebbtide::ErrorKind::{InvalidArgument, Timeout};
use ebbtide::{Array, Client, Export, Graph, LoadOptions, Result};
use ebbtide_testkit::conformance::Target;
use ebbtide_testkit::{Gate, TIMEOUT, assert_fails, eventually};

use crate::target::{Cuda, cu, enter, foreign_stream, on_cuda, stall_natively};

const BRIEFLY: Duration = Duration::from_millis(50);
const LEN: usize = 256;

/// Has `stream` set the exported bytes to 7, once the result is dropped.
fn write_later(stream: CUstream, export: &Export) -> Box<dyn Send> {
    let stall = stall_natively(stream);
    cu!(cuMemsetD8Async(export.address() as u64, 7, LEN, stream));
    stall
}

/// Releases `export` on other code's `stream`.
fn release_on(client: &Client, export: Export, stream: CUstream) -> Result<()> {
    // SAFETY: the tests destroy a stream only after this has queued its one command there.
    export.release_on(&unsafe { client.device(0)?.adopt_stream(stream as u64) }?)
}

fn bytes_pending(client: &Client) -> usize {
    client.device(0).and_then(|it| it.memory_stats()).unwrap().bytes_pending as usize
}

fn idle_array(client: &Client) -> Result<Array> {
    let x = client.stream()?.zeros::<u8>([LEN])?;
    x.block_until_ready().map(|()| x)
}

#[test]
fn a_dropped_export_follows_any_stream_even_if_the_one_it_was_made_for_is_gone() -> Result<()> {
    on_cuda(|client, _| {
        let _entered = enter(0);
        let named = foreign_stream();
        let used = foreign_stream();
        // SAFETY: the stream is live during the call.
        let export = unsafe { idle_array(client)?.export_to(named as u64) }?;
        cu!(cuStreamDestroy_v2(named));
        let writing = write_later(used, &export);
        cu!(cuStreamDestroy_v2(used));
        drop(export);
        std::thread::sleep(BRIEFLY);
        assert_eq!(bytes_pending(client), LEN);
        drop(writing);
        eventually("the memory returns", || bytes_pending(client) == 0);
        Ok(())
    })
}

#[test]
fn an_export_that_is_released_on_a_stream_follows_that_stream_alone() -> Result<()> {
    on_cuda(|client, _| {
        let _entered = enter(0);
        let theirs = foreign_stream();
        let busy = foreign_stream();
        let export = idle_array(client)?.export()?;
        let writing = write_later(theirs, &export);
        release_on(client, export, theirs)?;
        std::thread::sleep(BRIEFLY);
        assert_eq!(bytes_pending(client), LEN);
        drop(writing);
        eventually("the memory returns", || bytes_pending(client) == 0);

        let export = idle_array(client)?.export()?;
        let unrelated = stall_natively(busy);
        // SAFETY: the stream is destroyed only after its work.
        let unrelated_end = unsafe { client.device(0)?.adopt_stream(busy as u64) }?.mark()?;
        release_on(client, export, theirs)?;
        eventually("the memory returns beside other work", || bytes_pending(client) == 0);
        assert!(!unrelated_end.is_ready());
        drop(unrelated);
        unrelated_end.wait()?;
        cu!(cuStreamDestroy_v2(theirs));
        cu!(cuStreamDestroy_v2(busy));
        Ok(())
    })
}

#[test]
fn one_export_that_is_only_dropped_makes_the_memory_follow_the_whole_device() -> Result<()> {
    for is_dropped_first in [false, true] {
        on_cuda(|client, stream| {
            let _entered = enter(0);
            let theirs = foreign_stream();
            let x = idle_array(client)?;
            let released = x.export()?;
            let mut dropped = Some(x.export()?);
            let writing = write_later(theirs, &released);
            drop(x);
            dropped.take_if(|_| is_dropped_first);
            released.release_on(stream)?;
            drop(dropped);
            std::thread::sleep(BRIEFLY);
            assert_eq!(bytes_pending(client), LEN);
            drop(writing);
            eventually("the memory returns", || bytes_pending(client) == 0);
            cu!(cuStreamDestroy_v2(theirs));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_release_waits_until_the_device_has_the_streams_work() -> Result<()> {
    on_cuda(|client, stream| {
        let export = idle_array(client)?.export()?;
        let gate = Gate::default();
        stream.call(gate.pass())?;
        std::thread::scope(|scope| {
            let releasing = scope.spawn(|| export.release_on(stream));
            std::thread::sleep(BRIEFLY);
            let was_early = releasing.is_finished();
            drop(gate);
            assert!(!was_early, "the driver might yet have refused the held work");
            releasing.join().unwrap()
        })
    })
}

#[test]
fn a_donation_follows_the_stream_that_an_export_was_released_on() -> Result<()> {
    on_cuda(|client, stream| {
        let _entered = enter(0);
        let mut graph = Graph::new("donate");
        let donated = graph.parameter::<u8>([LEN])?;
        graph.donate(&donated)?;
        graph.fill(&donated, 1u8);
        graph.result(&donated);
        let loaded = client.compile_and_load(&graph, LoadOptions::new())?;

        let theirs = foreign_stream();
        let x = idle_array(client)?;
        let export = x.export()?;
        let writing = write_later(theirs, &export);
        release_on(client, export, theirs)?;
        let execution = stream.execute(&loaded, &[&x])?;
        assert_fails(execution.future.wait_timeout(BRIEFLY), Timeout, "");
        drop(writing);
        assert_eq!(execution.outputs[0].to_vec::<u8>()?, [1; LEN]);
        cu!(cuStreamDestroy_v2(theirs));
        Ok(())
    })
}

#[test]
fn an_export_cannot_be_released_on_another_clients_stream() -> Result<()> {
    on_cuda(|client, _| {
        let other = Cuda.builder().build()?;
        let export = idle_array(client)?.export()?;
        assert_fails(export.release_on(&other.stream()?), InvalidArgument, "a stream of that");
        eventually("the memory returns", || bytes_pending(client) == 0);
        other.close(TIMEOUT)
    })
}
