//! Tests of the host callbacks that a module reaches through custom calls. Those that it reaches by
//! send and recv need the mock plugin, and are tested in `plugins`.

use std::error::Error as _;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;

use ebbtide::ErrorKind::{CallbackFailed, InvalidArgument, Unsupported, WouldDeadlock};
use ebbtide::{Array, HostArray, HostCallback, LoadOptions, Result, StableHlo};
use ebbtide_testkit::conformance::{ramp, values};
use ebbtide_testkit::{Gate, TIMEOUT, assert_fails, eventually, on_drop};

use crate::support::*;

#[test]
fn callbacks_are_found_by_index_and_get_no_data_for_a_token() -> Result<()> {
    const PRINT_AND_CALL: &str = r#"
    func.func @main(%t: !stablehlo.token, %x: tensor<4xui32>) -> (!stablehlo.token, tensor<4xui32>) {
      %0 = stablehlo.custom_call @xla_ffi_python_cpu_callback(%x)
        {api_version = 4 : i32, backend_config = {index = 1 : ui64}} : (tensor<4xui32>) -> tensor<4xui32>
      %1 = stablehlo.custom_call @xla_ffi_python_cpu_callback(%t, %0)
        {api_version = 4 : i32, backend_config = {index = 0 : ui64}, has_side_effect = true}
        : (!stablehlo.token, tensor<4xui32>) -> !stablehlo.token
      return %1, %0 : !stablehlo.token, tensor<4xui32>
    }"#;
    let client = client()?;
    let (sender, printed) = mpsc::channel();
    let print = HostCallback::new(move |call| {
        sender.send((call.operands, thread::current().name().map(str::to_owned)))?;
        Ok(Vec::new())
    });
    let compiled = client.compile(&StableHlo::new(PRINT_AND_CALL))?;
    let one = LoadOptions::new().callback(print);
    assert_fails(
        client.load(&compiled, one.clone()),
        InvalidArgument,
        "callback 1, which is not among the 1",
    );
    let output = one.clone().callback(HostCallback::output(1, 1, |_| Ok(())));
    assert_fails(client.load(&compiled, output), Unsupported, "callback 1 has a role");
    let both = client.load(&compiled, one.callback(adding(10)))?;
    let made = both.execute(&[&client.zeros::<bool>([0])?, &client.put(ramp(0, 4), [4])?])?;
    assert_eq!(values(&made.outputs[1])?, ramp(10, 4));
    let operands = vec![None, Some(HostArray::new(&ramp(10, 4), [4])?)];
    assert_eq!(printed.try_recv(), Ok((operands, Some("ebbtide-worker".to_owned()))));
    Ok(())
}

#[test]
fn a_failed_callback_fails_all_that_reads_its_output_and_is_reported_once() -> Result<()> {
    let client = client()?;
    let x = client.put(ramp(0, 4), [4])?;
    let double = load(&client, &double("4xui32", ""))?;
    let failing = load_calling(&client, CALL, HostCallback::new(|_| Err(std::fmt::Error.into())))?;
    let y = run(&double, &[&run(&failing, &[&x])?])?;
    let copy = client.stream()?.copy_of(&y)?;
    assert_fails(client.synchronize(), CallbackFailed, "");
    client.synchronize()?;
    for error in [values(&y).unwrap_err(), copy.to_vec::<u32>().unwrap_err()] {
        assert!(error.source().is_some_and(|it| it.is::<std::fmt::Error>()), "{error:?}");
    }
    client.current_stream()?.fill(&y.slice(1..)?, 1u32)?;
    assert_fails(y.export(), CallbackFailed, "");
    client.current_stream()?.fill(&y, 1u32)?;
    assert_eq!(values(&run(&double, &[&y])?)?, [2; 4]);

    let wrong = HostCallback::new(|_| Ok(vec![HostArray::new(&[1u32; 5], [5])?]));
    for (callback, text) in [
        (wrong, "uint32[5], not uint32[4]"),
        (HostCallback::new(|_| panic!("on purpose")), "on purpose"),
    ] {
        assert_fails(
            values(&run(&load_calling(&client, CALL, callback)?, &[&x])?),
            CallbackFailed,
            text,
        );
    }
    Ok(())
}

#[test]
fn a_callback_outlives_its_executable_until_the_work_ends() -> Result<()> {
    let client = client()?;
    let gate = Gate::default();
    let (sender, dropped) = mpsc::channel();
    let inner = gated(&gate);
    let witness = on_drop(move || _ = sender.send(()));
    let callback = HostCallback::new(move |call| (&witness, inner.invoke_unchecked(call)).1);
    let executable = load_calling(&client, CALL, callback)?;
    let y = run(&executable, &[&client.put(ramp(0, 4), [4])?])?;
    assert!(!executable.is_idle());
    drop((executable, client));
    assert!(!y.is_ready()? && dropped.try_recv().is_err());
    drop(gate);
    assert_eq!(values(&y)?, ramp(0, 4));
    eventually("the callback is dropped", || dropped.try_recv().is_ok());
    Ok(())
}

#[test]
fn a_callback_may_use_the_runtime_but_not_wait_for_what_is_behind_it() -> Result<()> {
    let client = client()?;
    let own_output = Arc::new(OnceLock::<Array>::new());
    let gate = Gate::default();
    let everywhere = LoadOptions::new().devices(client.devices());
    let double = client.compile_and_load(&StableHlo::new(double("4xui32", "")), everywhere)?;
    let (sender, answers) = mpsc::channel();
    let output = own_output.clone();
    let pass = gate.pass();
    let callback = HostCallback::new(move |call| {
        pass();
        let double_on = |device| {
            let stream = double.client().device(device)?.stream()?;
            let x = stream.copy_of(&stream.put(ramp(0, 4), [4])?)?;
            assert_eq!(x.to_vec::<u32>()?, ramp(0, 4));
            stream.execute(&double, &[&x])?.outputs[0].to_vec::<u32>()
        };
        sender.send([double_on(1), double_on(0), output.wait().to_vec()])?;
        Ok(call.operands.into_iter().flatten().collect())
    });
    let y = run(&load_calling(&client, CALL, callback)?, &[&client.put(ramp(5, 4), [4])?])?;
    own_output.set(y.clone()).unwrap();
    drop(gate);
    let [elsewhere, same_device, itself] =
        answers.recv_timeout(TIMEOUT).expect("the callback hangs");
    assert_eq!((elsewhere?, values(&y)?), (vec![0, 2, 4, 6], ramp(5, 4)));
    assert_fails(same_device, WouldDeadlock, "");
    assert_fails(itself, WouldDeadlock, "");
    Ok(())
}

#[test]
fn each_replica_calls_back_with_its_number() -> Result<()> {
    let client = client()?;
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = seen.clone();
    let callback = HostCallback::new(move |call| {
        noted.lock().unwrap().push(call.partition);
        adding(call.replica as u32).invoke_unchecked(call)
    });
    let module = StableHlo::new(CALL).num_replicas(2).device_assignment([2, 1]);
    let executable = client.compile_and_load(&module, LoadOptions::new().callback(callback))?;
    assert_eq!(run_on_all(&executable, &[[10; 4], [20; 4]])?, [[10; 4], [21; 4]]);
    assert_eq!(*seen.lock().unwrap(), [0, 0]);
    Ok(())
}

#[test]
fn a_callback_that_fails_on_one_replica_does_not_strand_the_other_in_a_collective() -> Result<()> {
    let call = "%c = stablehlo.custom_call @xla_ffi_python_cpu_callback(%x)
        {api_version = 4 : i32, backend_config = {index = 0 : ui64}} : (tensor<4xui32>) -> tensor<4xui32>";
    let text = ALL_REDUCE.replace(
        r#"%0 = "stablehlo.all_reduce"(%x)"#,
        &format!(r#"{call} %0 = "stablehlo.all_reduce"(%c)"#),
    );
    let callback = HostCallback::new(|call| match call.replica {
        0 => Ok(call.operands.into_iter().flatten().collect()),
        _ => Err("only here".into()),
    });
    let executable = client()?.compile_and_load(
        &StableHlo::new(text).num_replicas(2),
        LoadOptions::new().callback(callback),
    )?;
    assert_fails(run_on_all(&executable, &[[1; 4], [2; 4]]), CallbackFailed, "only here");
    Ok(())
}

#[test]
fn a_callback_that_waits_for_an_execution_issued_just_after_its_own_is_told() -> Result<()> {
    let client = client()?;
    let (sender, later) = mpsc::channel::<Array>();
    let (answer, answers) = mpsc::channel();
    let later = Mutex::new(later);
    let callback = HostCallback::new(move |call| {
        answer.send(later.lock().unwrap().recv()?.to_vec::<u32>())?;
        Ok(call.operands.into_iter().flatten().collect())
    });
    let calling = load_calling(&client, CALL, callback)?;
    let double = load(&client, &double("4xui32", ""))?;
    let x = client.put(ramp(0, 4), [4])?;
    let first = client.stream()?;
    let second = client.stream()?;
    for _ in 0..20 {
        first.execute(&calling, &[&x])?;
        let y = second.execute(&double, &[&x])?.outputs.remove(0);
        sender.send(y.clone()).unwrap();
        assert_fails(answers.recv_timeout(TIMEOUT).expect("the callback hangs"), WouldDeadlock, "");
        assert_eq!(values(&y)?, [0, 2, 4, 6]);
    }
    Ok(())
}

#[test]
fn a_callback_gets_and_gives_rows_whatever_the_layouts_of_its_call() -> Result<()> {
    const TEXT: &str = "func.func @main(%x: T) -> T {
        %0 = stablehlo.custom_call @xla_ffi_python_cpu_callback(%x) {api_version = 4 : i32,
          backend_config = {index = 0 : ui64}, operand_layouts = [dense<[0, 2, 1]> : tensor<3xindex>],
          result_layouts = [dense<[1, 0, 2]> : tensor<3xindex>]} : (T) -> T
        return %0 : T }";
    let callback = HostCallback::new(|call| {
        assert_eq!(call.operands[0].as_ref().unwrap().as_slice::<u32>()?, ramp(0, 24));
        Ok(vec![ebbtide::HostArray::new(&ramp(100, 24), [2, 3, 4])?])
    });
    let client = client()?;
    let module = load_calling(&client, &TEXT.replace('T', "tensor<2x3x4xui32>"), callback)?;
    assert_eq!(values(&run(&module, &[&client.put(ramp(0, 24), [2, 3, 4])?])?)?, ramp(100, 24));
    Ok(())
}

#[test]
fn more_callbacks_than_a_module_has_are_refused() -> Result<()> {
    let options = LoadOptions::new().callback(adding(1)).callback(adding(2));
    let loaded = client()?.compile_and_load(&StableHlo::new(CALL), options);
    assert_fails(loaded, InvalidArgument, "has 1 host callbacks, but is given 2");
    Ok(())
}

#[test]
fn an_interrupt_hook_that_waits_for_its_own_read_is_told() -> Result<()> {
    let client = client()?;
    let gate = Gate::default();
    let x = run(&load_calling(&client, CALL, gated(&gate))?, &[&client.put(ramp(0, 4), [4])?])?;
    let gate = std::cell::Cell::new(Some(gate));
    let hook = || {
        if let Some(gate) = gate.take() {
            drop(gate);
            assert_fails(client.close(ebbtide_testkit::TIMEOUT), WouldDeadlock, "");
        }
        false
    };
    assert_eq!(ebbtide::interruptible(hook, || x.to_vec::<u32>())?, ramp(0, 4));
    Ok(())
}
