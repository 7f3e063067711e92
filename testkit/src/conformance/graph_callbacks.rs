//! Scenarios about host callbacks that are nodes of a graph: what they receive, and what happens
//! when they fail, block or call back into the runtime.

use std::sync::{Arc, Mutex, mpsc};

use ebbtide::ErrorKind::{CallbackFailed, Timeout, WouldDeadlock};
use ebbtide::{
    BoxError, Call, Graph, HostArray, HostCallback, LoadOptions, LoadedExecutable, Result,
    ValueType,
};

use super::memory::BRIEFLY;
use super::{Case, Rig, ramp, values};
use crate::{Gate, TIMEOUT, assert_fails, eventually};

const LEN: usize = 100;

/// The values that a callback has received, with `None` for a token or an absent operand.
fn operands(call: &Call) -> Vec<Option<Vec<u32>>> {
    let values = |array: &HostArray| array.as_slice().unwrap().to_vec();
    call.operands.iter().map(|it| it.as_ref().map(values)).collect()
}

/// An executable that takes `x` and returns `f(x + 1) + 1`, where `f` is a host callback.
fn around(
    Rig { client, increase, .. }: &Rig,
    f: impl Fn(Call) -> Result<Vec<HostArray>, BoxError> + Send + Sync + 'static,
) -> Result<LoadedExecutable> {
    let mut graph = Graph::new("around");
    let x = graph.parameter::<u32>([LEN])?;
    let y = graph.temporary::<u32>([LEN])?;
    graph.copy(&x, &y);
    graph.launch(increase, LEN, (&y, 1u32));
    graph.call(0, &[&y], &[&y]);
    graph.launch(increase, LEN, (&y, 1u32));
    graph.result(&y);
    client.compile_and_load(&graph, LoadOptions::new().callback(HostCallback::new(f)))
}

/// A callback that returns its operands unchanged.
fn echo(call: Call) -> Result<Vec<HostArray>, BoxError> {
    Ok(call.operands.into_iter().flatten().collect())
}

pub fn callbacks_get_what_was_sent_then_and_none_for_tokens_and_gaps(case: &Case) -> Result<()> {
    let Rig { client, a, increase, .. } = &case.rig()?;
    let array = ValueType::of::<u32>([LEN])?;
    let token = ValueType::token();
    let mut graph = Graph::new("exchange");
    let x = graph.parameter_of(array.clone());
    let given = graph.parameter_of(token.clone());
    let y = graph.temporary_of(array.clone());
    let made = graph.token();
    graph.donate(&x)?;
    graph.send(2, &x);
    graph.launch(increase, LEN, (&x, 1u32));
    graph.send(65_535, &given);
    graph.send(1, &x);
    graph.launch(increase, LEN, (&x, 1u32));
    graph.recv(4, &made);
    graph.recv(3, &y);
    graph.launch(increase, LEN, (&y, 1u32));
    graph.output(7, &[None, Some(&y.slice(98..)?), Some(&made)]);
    [&x, &y, &made].into_iter().for_each(|value| graph.result(value));

    let (exchanges, seen) = mpsc::channel();
    let outputs = exchanges.clone();
    let sends = [(1, array.clone()), (2, array.clone()), (65_535, token.clone())];
    let exchange = HostCallback::send_recv(sends, [(3, array), (4, token)], move |call| {
        exchanges.send(operands(&call))?;
        Ok(vec![HostArray::new(&ramp(50, LEN), [LEN])?, HostArray::token()])
    });
    let output = HostCallback::output(7, 4, move |call| Ok(outputs.send(operands(&call))?));
    let executable =
        client.compile_and_load(&graph, LoadOptions::new().callback(output).callback(exchange))?;
    let outputs =
        a.execute(&executable, &[&a.put(ramp(0, LEN), [LEN])?, &a.empty::<bool>([0])?])?.outputs;
    outputs[2].ready()?.wait_timeout(TIMEOUT)?;
    assert_eq!(
        seen.try_iter().collect::<Vec<_>>(),
        [
            vec![Some(ramp(1, LEN)), Some(ramp(0, LEN)), None],
            vec![None, Some(vec![149, 150]), None, None]
        ]
    );
    assert_eq!((values(&outputs[0])?, values(&outputs[1])?), (ramp(2, LEN), ramp(51, LEN)));
    Ok(())
}

pub fn a_callback_is_called_again_each_time_that_its_channels_are_used(case: &Case) -> Result<()> {
    let Rig { client, a, increase, .. } = &case.rig()?;
    let array = ValueType::of::<u32>([LEN])?;
    let mut graph = Graph::new("again");
    let x = graph.parameter_of(array.clone());
    let y = graph.temporary_of(array.clone());
    graph.copy(&x, &y);
    let exchange = |graph: &mut Graph| {
        graph.send(1, &y);
        graph.launch(increase, LEN, (&y, 100u32));
        graph.recv(2, &y);
        graph.launch(increase, LEN, (&y, 1u32));
    };
    exchange(&mut graph);
    exchange(&mut graph);
    graph.repeat(2, |graph, _| {
        exchange(graph);
        Ok(())
    })?;
    graph.result(&y);
    let callback = HostCallback::send_recv([(1, array.clone())], [(2, array)], echo);
    let loaded = client.compile_and_load(&graph, LoadOptions::new().callback(callback))?;
    let x = a.put(vec![0u32; LEN], [LEN])?;
    assert_eq!(values(&a.execute(&loaded, &[&x])?.outputs[0])?, [4; LEN]);
    Ok(())
}

pub fn a_callback_that_fails_or_returns_the_wrong_thing_fails_its_execution_alone(
    case: &Case,
) -> Result<()> {
    let rig @ Rig { a, b, .. } = &case.rig()?;
    let executable = around(rig, |call| match operands(&call)[0].as_ref().unwrap()[0] {
        1 => Err("out of patience".into()),
        2 => std::panic::resume_unwind(Box::new("out of order")),
        3 => Ok(Vec::new()),
        4 => Ok(vec![HostArray::new(&[0u32; LEN], [LEN, 1])?]),
        5 => Ok(vec![HostArray::new(&[0i32; LEN], [LEN])?]),
        _ => echo(call),
    })?;
    let run = |first| a.execute(&executable, &[&a.put(ramp(first, LEN), [LEN])?]);
    for (first, text) in (0..).zip([
        "node 2 (call of callback 0) failed: out of patience",
        "panicked: out of order",
        "returned 0 results, not 1",
        "result 0 is uint32[100, 1], not uint32[100]",
        "result 0 is int32[100], not uint32[100]",
    ]) {
        let failed = run(first)?;
        let next = run(10)?;
        let dependant = b.execute(&executable, &[&failed.outputs[0]])?;
        assert_eq!(values(&next.outputs[0])?, ramp(12, LEN));
        assert_fails(failed.future.wait(), CallbackFailed, text);
        assert_fails(values(&failed.outputs[0]), CallbackFailed, text);
        assert_fails(values(&dependant.outputs[0]), CallbackFailed, text);
    }
    a.client().synchronize()
}

pub fn a_blocked_callback_outlives_its_executable_and_delays_only_its_dependants(
    case: &Case,
) -> Result<()> {
    let rig @ Rig { a, b, .. } = &case.rig()?;
    let gate = Gate::default();
    let witness = Arc::new(());
    let pass = gate.pass();
    let kept = witness.clone();
    let executable = around(rig, move |call| {
        let _kept = &kept;
        if operands(&call)[0] == Some(ramp(1, LEN)) {
            pass();
        }
        echo(call)
    })?;
    let x = a.put(ramp(0, LEN), [LEN])?;
    let blocked = a.execute(&executable, &[&x])?;
    assert_eq!(
        values(&b.execute(&executable, &[&b.put(ramp(5, LEN), [LEN])?])?.outputs[0])?,
        ramp(7, LEN)
    );
    let overwritten = b.fill(&x, 0u32)?;
    assert!(!executable.is_idle());
    drop(executable);
    assert_fails(overwritten.wait_timeout(BRIEFLY), Timeout, "");
    assert_eq!(Arc::strong_count(&witness), 2);
    drop(gate);
    assert_eq!(values(&blocked.outputs[0])?, ramp(2, LEN));
    eventually("the callback is released", || Arc::strong_count(&witness) == 1);
    Ok(())
}

pub fn a_graphs_callback_may_execute_but_cannot_wait_for_its_own_output(case: &Case) -> Result<()> {
    let rig @ Rig { a, b, .. } = &case.rig()?;
    let inner = around(rig, echo)?;
    let other = b.clone();
    let (sender, own_output) = mpsc::channel::<ebbtide::Array>();
    let own_output = Mutex::new(own_output);
    let outer = around(rig, move |call| {
        assert_fails(own_output.lock().unwrap().recv()?.to_vec::<u32>(), WouldDeadlock, "");
        let x = other.put(operands(&call).remove(0).ok_or("no operand")?, [LEN])?;
        Ok(vec![HostArray::new(&values(&other.execute(&inner, &[&x])?.outputs[0])?, [LEN])?])
    })?;
    let output = a.execute(&outer, &[&a.put(ramp(0, LEN), [LEN])?])?.outputs.remove(0);
    sender.send(output.clone()).unwrap();
    assert_eq!(values(&output)?, ramp(4, LEN));
    Ok(())
}
