//! Tests of streams that other code captures as CUDA graphs.

use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use ebbtide::ErrorKind::{CallbackFailed, Unavailable};
use ebbtide::{Access, Client, LibraryCall, Param, Result, Source, Stream};
use ebbtide_testkit::conformance::Target;
use ebbtide_testkit::{Gate, TIMEOUT, assert_fails, eventually, release_soon};

use crate::target::{
    Cuda, cu, enter, foreign_stream, on_cuda, queue_host_function, stall_natively,
};

/// Runs `body` while `stream` is being captured, and requires that the capture stays valid.
fn capturing<R>(stream: CUstream, body: impl FnOnce() -> R) -> R {
    cu!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    let result = body();
    let mut graph = ptr::null_mut();
    cu!(cuStreamEndCapture(stream, &raw mut graph));
    cu!(cuGraphDestroy(graph));
    result
}

/// Checks that `stream`, whose handle is `raw`, refuses work during a capture and recovers.
fn check_refusals(client: &Client, stream: &Stream, raw: CUstream) -> Result<()> {
    let increase = client.kernel(Cuda.increase())?;
    let x = stream.put([1u32], [1])?;
    let other = client.stream()?;
    let stall = stall_natively(raw);
    (0..8).try_for_each(|_| stream.launch(&increase, 1, (&x, 1u32)).map(drop))?;
    capturing(raw, || {
        // Work from before the capture ends during it.
        drop(stall);
        assert_eq!(other.copy_of(&x)?.to_vec::<u32>()?, [9]);
        assert_fails(stream.fill(&x, 0u32), Unavailable, "is being captured");
        assert_fails(stream.launch(&increase, 1, (&x, 1u32)), Unavailable, "is being captured");
        assert_fails(stream.synchronize(), Unavailable, "is being captured");
        Ok(())
    })?;
    stream.launch(&increase, 1, (&x, 1u32))?;
    assert_eq!(x.to_vec::<u32>()?, [10]);
    stream.synchronize()
}

#[test]
fn an_adopted_stream_refuses_work_while_it_is_captured() -> Result<()> {
    on_cuda(|client, _| {
        let _entered = enter(0);
        let theirs = foreign_stream();
        // SAFETY: the stream is destroyed only after its work.
        let adopted = unsafe { client.device(0)?.adopt_stream(theirs as u64) }?;
        check_refusals(client, &adopted, theirs)?;
        drop(adopted);
        cu!(cuStreamDestroy_v2(theirs));
        Ok(())
    })
}

#[test]
fn a_stream_whose_handle_was_given_out_refuses_work_while_it_is_captured() -> Result<()> {
    on_cuda(|client, stream| {
        let _entered = enter(0);
        check_refusals(client, stream, stream.native_handle()? as CUstream)
    })
}

#[test]
fn a_held_command_that_meets_a_capture_fails_alone() -> Result<()> {
    on_cuda(|_, stream| {
        let _entered = enter(0);
        let x = stream.zeros::<u32>([1])?;
        let raw = stream.native_handle()? as CUstream;
        let gate = Gate::default();
        stream.call(gate.pass())?;
        let filled = stream.fill(&x, 1u32)?;
        capturing(raw, || {
            drop(gate);
            assert_fails(filled.wait_timeout(TIMEOUT), Unavailable, "is being captured");
        });
        stream.fill(&x, 2u32)?;
        assert_eq!(x.to_vec::<u32>()?, [2]);
        Ok(())
    })
}

#[test]
fn an_export_to_a_captured_stream_waits_on_the_host() -> Result<()> {
    on_cuda(|_, stream| {
        let _entered = enter(0);
        let theirs = foreign_stream();
        let x = stream.zeros::<u32>([1])?;
        let stall = stall_natively(stream.native_handle()? as CUstream);
        let written = stream.fill(&x, 1u32)?;
        let export = capturing(theirs, || {
            let ender = std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(50));
                drop(stall);
            });
            // SAFETY: the stream is live.
            let export = unsafe { x.export_to(theirs as u64) };
            let was_written = written.is_ready();
            ender.join().unwrap();
            export.map(|export| (export, was_written))
        });
        cu!(cuStreamDestroy_v2(theirs));
        assert!(export?.1);
        Ok(())
    })
}

#[test]
fn a_library_call_may_capture_its_stream_while_earlier_work_ends() -> Result<()> {
    on_cuda(|client, stream| {
        let gate = Gate::default();
        let pass = gate.pass();
        let (began, has_begun) = std::sync::mpsc::channel();
        let function = move |call: &mut LibraryCall| {
            capturing(call.stream as CUstream, || {
                began.send(()).unwrap();
                pass.clone()();
            });
            Ok(())
        };
        let params = [Param::array(None, Access::Read)];
        // SAFETY: the function queues no work.
        let kernel =
            client.kernel(unsafe { Source::library_call("capture", &params, function) })?;
        let x = stream.zeros::<u32>([1])?;
        let stall = Gate::default();
        let pass = stall.pass();
        let stall = release_soon(move || drop(stall));
        let function = move |call: &mut LibraryCall| {
            queue_host_function(call.stream as CUstream, pass.clone());
            Ok(())
        };
        // SAFETY: the work touches no memory, and is on the given stream.
        let stalling =
            client.kernel(unsafe { Source::library_call("stall", &params, function) })?;
        stream.launch(&stalling, 1, &x)?;
        let fills = (0..8u32).map(|it| stream.fill(&x, it)).collect::<Result<Vec<_>>>()?;
        // From now on, the stream is checked for captures.
        stream.native_handle()?;
        let called = stream.launch(&kernel, 1, &x)?;
        has_begun.recv_timeout(TIMEOUT).unwrap();
        let later = stream.fill(&x, 8u32)?;
        drop(stall);
        eventually("the earlier work ends", || fills[7].is_ready());
        drop(gate);
        called.wait()?;
        later.wait()?;
        assert_eq!(x.to_vec::<u32>()?, [8]);
        Ok(())
    })
}

#[test]
fn a_library_call_that_leaves_a_capture_open_fails_alone() -> Result<()> {
    on_cuda(|client, stream| {
        let x = stream.zeros::<u32>([1])?;
        for (fails, kind, words) in
            [(true, CallbackFailed, "planned"), (false, Unavailable, "open")]
        {
            let function = move |call: &mut LibraryCall| {
                cu!(cuStreamBeginCapture_v2(
                    call.stream as CUstream,
                    CU_STREAM_CAPTURE_MODE_GLOBAL
                ));
                if fails { Err("planned".into()) } else { Ok(()) }
            };
            // SAFETY: the function queues no work.
            let kernel = client.kernel(unsafe { Source::library_call("leave", &[], function) })?;
            assert_fails(stream.launch(&kernel, 1, ())?.wait_timeout(TIMEOUT), kind, words);
            stream.fill(&x, 7u32)?;
            assert_eq!(x.to_vec::<u32>()?, [7]);
        }
        Ok(())
    })
}
