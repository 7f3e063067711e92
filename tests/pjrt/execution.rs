//! Tests of compiling modules and running them: arguments, donation, several devices and
//! interrupts.

use std::time::Duration;

use ebbtide::ErrorKind::{Closed, Interrupted, InvalidArgument, Timeout};
use ebbtide::{Array, LoadOptions, MemoryKind, Result, StableHlo, ValueType, interruptible};
use ebbtide_testkit::conformance::{ramp, values};
use ebbtide_testkit::{Gate, TIMEOUT, assert_fails, in_child};

use crate::support::*;

#[test]
fn a_module_describes_itself_and_runs() -> Result<()> {
    let client = client()?;
    let double = load(&client, &double("2x3xui32", ""))?;
    let types = [ValueType::of::<u32>([2, 3])?];
    assert_eq!(
        (double.name(), double.parameter_shapes(), double.output_shapes()),
        ("double", &types[..], &types[..])
    );
    let needs = double.memory_needs();
    assert_eq!((needs.argument_bytes, needs.output_bytes, double.donated()), (24, 24, &[][..]));
    let x = client.put(ramp(0, 6), [2, 3])?;
    assert_eq!(values(&run(&double, &[&run(&double, &[&x])?])?)?, [0, 4, 8, 12, 16, 20]);
    assert_eq!(values(&run(&double, &[&client.empty::<u32>([2, 3])?])?)?, [0; 6]);
    assert_eq!(client.live_executables()?, [double]);
    Ok(())
}

#[test]
fn a_module_may_have_no_parameter_no_output_tokens_and_empty_arrays() -> Result<()> {
    let client = client()?;
    assert!(load(&client, "func.func @main() { return }")?.execute(&[])?.future.wait().is_ok());
    let text = "func.func @main(%t: !stablehlo.token, %x: tensor<2x0xf32>) -> (!stablehlo.token, tensor<2x0xf32>) {
        return %t, %x : !stablehlo.token, tensor<2x0xf32> }";
    let pass = load(&client, text)?;
    assert!(pass.parameter_shapes()[0].is_token() && pass.output_shapes()[0].is_token());
    let first =
        pass.execute(&[&client.zeros::<bool>([0])?, &client.zeros::<f32>([2, 0])?])?.outputs;
    let second = pass.execute(&[&first[0], &first[1]])?.outputs;
    assert_eq!((second[0].to_vec::<bool>()?, second[1].to_vec::<f32>()?), (vec![], vec![]));
    Ok(())
}

#[test]
fn slices_reshapes_and_other_memories_give_the_right_values() -> Result<()> {
    for client in both_clients()? {
        let double = load(&client, &double("2x2xui32", ""))?;
        let x = client.put(ramp(0, 12), [12])?;
        assert_eq!(values(&run(&double, &[&x.reshape([6, 2])?.slice(3..5)?])?)?, [12, 14, 16, 18]);
        for &kind in MemoryKind::ALL {
            let y = client.stream()?.with_memory(kind)?.put(ramp(1, 4), [4])?;
            let doubled = run(&double, &[&y.reshape([2, 2])?])?;
            assert_eq!(values(&doubled.slice(1..)?)?, [6, 8]);
        }
    }
    Ok(())
}

#[test]
fn a_donated_array_is_deleted_and_its_memory_becomes_the_output() -> Result<()> {
    let client = client()?;
    let double = load(&client, &double("4xui32", DONATED))?;
    let x = client.put(ramp(0, 4), [4])?;
    assert_eq!((double.donated(), double.memory_needs().alias_bytes), (&[0][..], 16));
    let export = x.export()?;
    let address = export.address();
    assert_fails(run(&double, &[&x]), InvalidArgument, "exported");
    drop(export);
    let y = run(&double, &[&x])?;
    assert!(x.is_deleted());
    assert_eq!((values(&y)?, y.unsafe_buffer_pointer()?), (vec![0, 2, 4, 6], address));
    assert_fails(run(&double, &[&x]), InvalidArgument, "deleted");

    let square = client.put(ramp(0, 4), [2, 2])?;
    assert_eq!(values(&run(&double, &[&square.reshape([4])?])?)?, [0, 2, 4, 6]);
    let long = client.put(ramp(0, 8), [8])?;
    assert_fails(run(&double, &[&long.slice(4..)?]), InvalidArgument, "part of an array");
    assert!(square.is_deleted() && !long.is_deleted());
    Ok(())
}

#[test]
fn a_donation_and_a_write_wait_for_a_stalled_reader() -> Result<()> {
    for client in both_clients()? {
        let reading = load(&client, &double("4xui32", ""))?;
        let donating = load(&client, &double("4xui32", DONATED))?;
        let stalled = client.stream()?;
        let gate = Gate::default();
        let x = client.put(ramp(0, 4), [4])?;
        let y = client.put(ramp(4, 4), [4])?;
        stalled.call(gate.pass())?;
        let read = [stalled.execute(&reading, &[&x])?, stalled.execute(&reading, &[&y])?];
        let donated = client.stream()?.execute(&donating, &[&x])?;
        let written = client.stream()?.fill(&y.slice(1..)?, 9u32)?;
        assert_eq!(values(&run(&reading, &[&client.put(ramp(1, 4), [4])?])?)?, [2, 4, 6, 8]);
        assert!(!donated.future.is_ready() && !written.is_ready());
        drop((gate, reading, donating, stalled));
        assert_eq!(values(&read[0].outputs[0])?, [0, 2, 4, 6]);
        assert_eq!(values(&read[1].outputs[0])?, [8, 10, 12, 14]);
        assert_eq!(
            (values(&donated.outputs[0])?, values(&y)?),
            (vec![0, 2, 4, 6], vec![4, 9, 9, 9])
        );
    }
    Ok(())
}

#[test]
fn threads_that_run_far_ahead_lose_no_step() -> Result<()> {
    const STEP: &str = "func.func @main(%x: tensor<4096xui32> {tf.aliasing_output = 0 : i32}) -> tensor<4096xui32> {
        %one = stablehlo.constant dense<1> : tensor<4096xui32>
        %0 = stablehlo.add %x, %one : tensor<4096xui32>
        return %0 : tensor<4096xui32> }";
    let client = client()?;
    let step = load(&client, STEP)?;
    let streams = [client.stream()?, client.stream()?];
    let count = || {
        let next = |x: Array, round: usize| {
            Ok(streams[round / 7 % 2].execute(&step, &[&x])?.outputs.remove(0))
        };
        (0..3000).try_fold(client.zeros::<u32>([4096])?, next).and_then(|x| x.to_vec::<u32>())
    };
    let (ours, theirs) = std::thread::scope(|scope| {
        let other = scope.spawn(count);
        (count(), other.join().unwrap())
    });
    assert!(ours? == [3000; 4096] && theirs? == [3000; 4096]);
    client.close(TIMEOUT)?;
    assert_fails(load(&client, STEP), Closed, "closed");
    Ok(())
}

#[test]
fn replicas_reduce_across_the_devices_that_they_are_assigned() -> Result<()> {
    let client = client()?;
    let inputs = [[1, 2, 3, 4], [10, 20, 30, 40]];
    let compiled = client.compile(&StableHlo::new(ALL_REDUCE).device_assignment([3, 1]))?;
    let assigned = LoadOptions::new();
    let moved = LoadOptions::new().devices([client.device(0)?, client.device(2)?]);
    for (options, ids) in [(assigned, [3, 1]), (moved, [0, 2])] {
        let sum = client.load(&compiled, options)?;
        assert!(sum.local_devices().iter().map(|it| it.id()).eq(ids));
        assert_eq!(run_on_all(&sum, &inputs)?, [[11, 22, 33, 44]; 2]);
        assert_fails(run_on_all(&sum, &inputs[..1]), InvalidArgument, "on 2 devices at once");
    }
    let three = LoadOptions::new().devices(client.devices().into_iter().take(3));
    assert_fails(client.load(&compiled, three), InvalidArgument, "for 2 devices, but 3");
    Ok(())
}

#[test]
fn partitions_each_take_and_make_their_shard() -> Result<()> {
    const GSPMD: &str = r#"
    func.func @main(%x: tensor<8xui32> {mhlo.sharding = "{devices=[2]<=[2]}"})
        -> (tensor<8xui32> {mhlo.sharding = "{devices=[2]<=[2]}"}) {
      %0 = stablehlo.reverse %x, dims = [0] : tensor<8xui32>
      return %0 : tensor<8xui32>
    }"#;
    let client = client()?;
    for module in
        [StableHlo::new(SHARDED), StableHlo::new(GSPMD).num_partitions(2).device_assignment([2, 0])]
    {
        let reverse = client.compile_and_load(&module, LoadOptions::new())?;
        assert_eq!(reverse.parameter_shapes(), [ValueType::of::<u32>([4])?]);
        assert_eq!(
            run_on_all(&reverse, &[[0, 1, 2, 3], [4, 5, 6, 7]])?,
            [[7, 6, 5, 4], [3, 2, 1, 0]]
        );
    }
    Ok(())
}

#[test]
fn a_module_for_one_device_runs_on_each_that_it_is_loaded_on() -> Result<()> {
    let client = client()?;
    let options = LoadOptions::new().devices([client.device(2)?, client.device(0)?]);
    let double = client.compile_and_load(&StableHlo::new(double("4xui32", "")), options)?;
    assert_eq!(run_on_all(&double, &[[1; 4], [2; 4]])?, [[2; 4], [4; 4]]);
    assert_eq!(run_on_all(&double, &[[3; 4]])?, [[6; 4]]);
    Ok(())
}

#[test]
fn a_compile_and_a_full_stream_can_be_interrupted() -> Result<()> {
    let client = client()?;
    let gate = Gate::default();
    let asked = std::cell::Cell::new(false);
    let text = double("4xui32", "");
    assert_fails(interruptible(|| asked.replace(true), || load(&client, &text)), Interrupted, "");
    let double = load(&client, &text)?;
    let x = client.put(ramp(0, 4), [4])?;
    client.current_stream()?.call(gate.pass())?;
    let refused = (0..2000).position(|_| interruptible(|| true, || run(&double, &[&x])).is_err());
    assert_eq!(refused, Some(1023));
    drop(gate);
    client.synchronize_timeout(TIMEOUT)
}

#[test]
fn a_long_loop_blocks_neither_its_caller_nor_the_exit() -> Result<()> {
    const STATUS: &str = "exiting with work in flight";
    if let Some(output) = in_child(&[]) {
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stdout).contains(STATUS),
            "{output:?}"
        );
        return Ok(());
    }
    let client = client()?;
    let gate = Gate::default();
    let count = load(&client, LOOP)?;
    assert_eq!(values(&run(&count, &[&client.put([3u32], [])?])?)?, [6]);
    let far = client.device(1)?;
    let options = LoadOptions::new().callback(gated(&gate)).devices([far.clone()]);
    let blocked = client.compile_and_load(&StableHlo::new(CALL), options)?;
    let _blocked = run(&blocked, &[&far.current_stream()?.zeros::<u32>([4])?])?;
    let long = run(&count, &[&client.put([u32::MAX], [])?])?;
    assert_fails(long.ready()?.wait_timeout(Duration::from_millis(20)), Timeout, "");
    assert_fails(interruptible(|| true, || long.to_vec::<u32>()), Interrupted, "");
    client.current_stream()?.call(|| std::process::abort())?;
    println!("{STATUS}");
    std::process::exit(0)
}

#[test]
fn min_and_max_keep_a_nan() -> Result<()> {
    let client = client()?;
    let x = client.put([f32::NAN, 1.0], [2])?;
    let y = client.put([1.0, f32::NAN], [2])?;
    for operation in ["minimum", "maximum"] {
        let text = format!(
            "func.func @main(%x: T, %y: T) -> T {{ %0 = stablehlo.{operation} %x, %y : T
               return %0 : T }}"
        );
        let result = run(&load(&client, &text.replace('T', "tensor<2xf32>"))?, &[&x, &y])?;
        assert!(result.to_vec::<f32>()?.iter().all(|it| it.is_nan()), "{operation}");
    }
    Ok(())
}
