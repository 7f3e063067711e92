//! Scenarios about library calls: kernels whose body is a function of the host, which works on the
//! native stream. They are the group `library_calls`.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use ebbtide::ErrorKind::{CallbackFailed, InvalidArgument, Unsupported, WouldDeadlock};
use ebbtide::{
    Access, BoxError, Client, DType, Graph, Grid, Kernel, LibraryArg, LibraryCall, LoadOptions,
    Param, Result, Scalar, Source,
};

use super::memory::{BRIEFLY, stats};
use super::{Case, Rig, Stall, Target, ramp, values};
use crate::{Gate, TIMEOUT, assert_fails, eventually, on_drop};

const LEN: usize = 256;

/// A [`Target`] that makes library calls.
pub trait CallsLibraries: Target {
    /// Whether the function only queues its work, and so is called before its inputs are ready.
    const QUEUES_WORK: bool;

    /// A function that acts as a native library would, on the first device of `client`. It copies
    /// a call's first argument to its second. They are arrays of the same size, which is not zero.
    fn native_copy(client: &Client) -> Result<impl Fn(&LibraryCall) + Send + Sync + 'static>;
}

/// A library call `(src, dst, k)` that copies `src` to `dst`, and then calls `then`.
pub(super) fn copy_and<T: CallsLibraries>(
    client: &Client,
    then: impl Fn(&mut LibraryCall) -> Result<(), BoxError> + Send + Sync + 'static,
) -> Result<Kernel> {
    let copy = T::native_copy(client)?;
    let params = [
        Param::array(DType::U32, Access::Read),
        Param::array(DType::U32, Access::Overwrite),
        Param::Scalar(DType::U32),
    ];
    let function = move |call: &mut LibraryCall| {
        copy(call);
        then(call)
    };
    // SAFETY: the scenarios launch it on arrays of one size, which is all that the copy needs.
    client.kernel(unsafe { Source::library_call("native_copy", &params, function) })
}

pub fn a_library_call_keeps_its_place_though_everything_is_dropped<T: CallsLibraries>(
    case: &Case<T>,
) -> Result<()> {
    for how in Stall::BOTH {
        let Rig { client, a, b, increase, .. } = &case.rig()?;
        let (sender, events) = mpsc::channel();
        let report = |event: &'static str| {
            let sender = sender.clone();
            move || _ = sender.send((event, thread::current().id()))
        };
        let owned = on_drop(report("dropped"));
        let kept = Mutex::new(Some(on_drop(report("dropped"))));
        let called = report("called");
        let copy = copy_and::<T>(client, move |call| {
            let _owned = &owned;
            assert_eq!((call.device, call.size, call.scalar::<u32>(2)?), (0, 7, 9));
            let (LibraryArg::Memory { bytes, .. } | LibraryArg::Buffer { bytes, .. }) =
                call.args[0]
            else {
                panic!("the first argument is {:?}", call.args[0])
            };
            assert_eq!(bytes, 4 * (LEN as u64 - 64));
            call.keep(kept.lock().unwrap().take());
            called();
            Ok(())
        })?;
        let x = a.put(ramp(0, LEN), [LEN])?;
        let y = b.zeros::<u32>([LEN])?;
        y.block_until_ready()?;
        let stall = case.stall(a, how)?;
        a.launch(increase, LEN, (&x, 1u32))?;
        let done = b.launch(&copy, 7, (&x.slice(64..)?, &y.slice(..LEN - 64)?, 9u32))?;
        a.fill(&x, 0u32)?;
        b.launch(increase, LEN, (&y, 1u32))?;
        drop((x, copy));

        // A function that only queues work does not wait for the device, but outlives that work.
        let mut expected = vec!["called", "dropped", "dropped"];
        if T::QUEUES_WORK && how == Stall::Device {
            assert_eq!(events.recv_timeout(TIMEOUT).unwrap().0, expected.remove(0));
        }
        assert!(events.recv_timeout(BRIEFLY).is_err() && !done.is_ready());
        drop(stall);
        assert_eq!(values(&y)?, [ramp(66, LEN - 64), vec![1; 64]].concat());
        for expected in expected {
            let (event, on) = events.recv_timeout(TIMEOUT).unwrap();
            assert!(event == expected && on != thread::current().id());
        }
        // Nothing is pinned, so the source's memory comes back.
        client.collect_garbage()?;
        assert_eq!(stats(client).bytes_in_use, 4 * LEN as u64);
    }
    Ok(())
}

pub fn a_library_call_that_fails_marks_its_outputs_alone<T: CallsLibraries>(
    case: &Case<T>,
) -> Result<()> {
    let Rig { client, a, b, increase, .. } = &case.rig()?;
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let copy = copy_and::<T>(client, move |call| {
        counted.fetch_add(1, Ordering::SeqCst);
        match call.scalar::<u32>(2)? {
            0 => Ok(()),
            1 => Err("the library said no".into()),
            2 => std::panic::resume_unwind(Box::new("the library broke")),
            _ => Ok(call.scalar::<f32>(2).map(drop)?),
        }
    })?;
    let x = a.put(ramp(0, LEN), [LEN])?;
    let y = a.empty::<u32>([LEN])?;
    let z = a.empty::<u32>([LEN])?;
    for (how, text) in [
        (1u32, "the library call `native_copy` failed: the library said no"),
        (2, "the library call `native_copy` panicked: the library broke"),
        (3, "argument 2 is not a scalar of float32: it is a scalar of uint32"),
    ] {
        calls.store(0, Ordering::SeqCst);
        let failed = a.launch(&copy, 1, (&x, &y, how))?;
        b.launch(&copy, 1, (&y, &z, 0u32))?;
        assert_fails(values(&z), CallbackFailed, text);
        assert_fails(failed.wait(), CallbackFailed, text);
        assert_eq!(calls.load(Ordering::SeqCst), 1, "a call with a failed input is skipped");
        a.launch(&copy, 1, (&x, &y, 0u32))?;
        a.launch(increase, LEN, (&y, 1u32))?;
        assert_eq!((values(&x)?, values(&y)?), (ramp(0, LEN), ramp(1, LEN)));
    }

    assert_fails(a.launch(&copy, 1, (&x, &y)), InvalidArgument, "takes 3 arguments, not 2");
    assert_fails(a.launch(&copy, 1, (&x, &x, 0u32)), InvalidArgument, "overlaps");
    assert_fails(a.launch(&copy, Grid::Groups([1; 3]), (&x, &y, 0u32)), Unsupported, "give a size");
    a.launch(&copy, 0, (&x, &y, 1u32))?.wait()
}

pub fn a_library_call_may_block_and_use_the_runtime<T: CallsLibraries>(
    case: &Case<T>,
) -> Result<()> {
    let Rig { client, a, b, increase, .. } = &case.rig()?;
    let gate = Gate::default();
    let pass = gate.pass();
    let own = a.clone();
    let other = b.clone();
    let copy = copy_and::<T>(client, move |_| {
        pass();
        assert_eq!(values(&other.zeros::<u32>([1])?)?, [0]);
        assert_fails(own.mark()?.wait(), WouldDeadlock, "");
        Ok(())
    })?;
    let x = a.put(ramp(0, LEN), [LEN])?;
    let y = a.empty::<u32>([LEN])?;
    let done = a.launch(&copy, 1, (&x, &y, 0u32))?;
    let unrelated = b.put(ramp(0, LEN), [LEN])?;
    b.launch(increase, LEN, (&unrelated, 1u32))?;
    assert_eq!(values(&unrelated)?, ramp(1, LEN));
    assert!(!done.is_ready());
    drop(gate);
    assert_eq!(values(&y)?, ramp(0, LEN));
    Ok(())
}

pub fn a_graph_makes_its_library_calls_at_every_execution<T: CallsLibraries>(
    case: &Case<T>,
) -> Result<()> {
    let Rig { client, a, b, increase, .. } = &case.rig()?;
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let copy = copy_and::<T>(client, move |call| {
        assert_eq!(call.size, u64::from(call.scalar::<u32>(2)?));
        match counted.fetch_add(1, Ordering::SeqCst) {
            31 => Err("the library said no".into()),
            _ => Ok(()),
        }
    })?;
    // Library calls come first, in a row after some kernels, and last.
    let mut graph = Graph::new("layers");
    let mut value = graph.parameter::<u32>([LEN])?;
    for (size, kernels) in [(1u32, 3), (2, 0), (3, 3), (4, 0)] {
        let next = graph.temporary::<u32>([LEN])?;
        graph.launch(&copy, size as usize, (&value, &next, size));
        (0..kernels).for_each(|_| graph.launch(increase, LEN, (&next, 1u32)));
        value = next;
    }
    graph.result(&value);
    let executable = client.compile(&graph)?;
    assert_fails(executable.serialize(), Unsupported, "native_copy");
    let loaded = client.load(&executable, LoadOptions::new())?;
    drop((graph, executable, copy));

    let mut x = a.put(ramp(0, LEN), [LEN])?;
    let stall = case.stall(a, Stall::Device)?;
    for round in 0..7 {
        x = [a, b][round % 2].execute(&loaded, &[&x])?.outputs.remove(0);
    }
    drop(stall);
    assert_eq!(values(&x)?, ramp(42, LEN));
    assert_fails(values(&a.execute(&loaded, &[&x])?.outputs[0]), CallbackFailed, "said no");
    let last = a.execute(&loaded, &[&x])?.outputs.remove(0);
    drop(loaded);
    assert_eq!(values(&last)?, ramp(48, LEN));
    eventually("the function is dropped", || Arc::strong_count(&calls) == 1);
    assert_eq!(calls.load(Ordering::SeqCst), 36);
    Ok(())
}

pub fn a_library_call_in_a_loop_gets_each_iterations_arguments<T: CallsLibraries>(
    case: &Case<T>,
) -> Result<()> {
    let Rig { client, a, increase, .. } = &case.rig()?;
    let sizes = Arc::new(Mutex::new(Vec::new()));
    let seen = sizes.clone();
    let own = a.clone();
    let copy = copy_and::<T>(client, move |call| {
        seen.lock().unwrap().push(call.size);
        Ok(if call.scalar::<u32>(2)? == 0 { Ok(()) } else { own.mark()?.wait() }?)
    })?;
    // Each iteration but the first, whose size is 0, copies the counter to a row of the table.
    let table = a.zeros::<u32>([100, 64])?;
    let mut graph = Graph::new("rows");
    let count = graph.integer(0..=100)?;
    let waits = graph.scalar::<u32>();
    let rows = graph.hold_mut(&table);
    let counter = graph.temporary::<u32>([64])?;
    graph.fill(&counter, 0u32);
    graph.repeat(&count, |graph, index| {
        graph.launch(increase, 64, (&counter, 1u32));
        graph.launch_sized(&copy, index, (&counter, &rows.slice_at(index, 1)?, &waits));
        Ok(())
    })?;
    let loaded = client.compile_and_load(&graph, LoadOptions::new())?;
    let run =
        |count: u32, waits: u32| a.execute_with(&loaded, &[], &[count, waits].map(Scalar::new));

    run(100, 0)?;
    let row = |index: u32| [if index == 0 { 0 } else { index + 1 }; 64];
    assert_eq!(values(&table)?, Vec::from_iter((0..100).flat_map(row)));
    assert_eq!(*sizes.lock().unwrap(), Vec::from_iter(1..100));
    assert_fails(run(3, 1)?.future.wait(), CallbackFailed, "may not wait");
    assert_eq!(sizes.lock().unwrap().len(), 100, "nothing is called after a failure");
    Ok(())
}
