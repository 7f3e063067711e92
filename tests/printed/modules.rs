//! Tests of StableHLO modules that are compiled for the backend. `compiler/lower/tests/fixtures`
//! has their sources, and `cargo xtask jax` compares the operations with XLA's.

use ebbtide::ErrorKind::{InvalidArgument, Unsupported};
use ebbtide::{
    Array, Client, HostArray, HostCallback, LoadOptions, LoadedExecutable, Result, StableHlo,
};
use ebbtide_testkit::assert_fails;

use crate::run_printed;

macro_rules! module {
    ($name:literal) => {
        StableHlo::new(include_bytes!(concat!(
            "../../compiler/lower/tests/fixtures/",
            $name,
            ".mlirbc"
        )))
    };
}

fn on_backend(test: impl FnOnce(&Client) -> Result<()>) {
    run_printed(|backend| test(&backend.client).unwrap());
}

fn load(client: &Client, module: &StableHlo) -> Result<LoadedExecutable> {
    client.compile_and_load(module, LoadOptions::new())
}

fn run(executable: &LoadedExecutable, args: &[&Array]) -> Result<Array> {
    Ok(executable.execute(args)?.outputs.remove(0))
}

#[test]
fn a_module_runs_and_is_stored_like_any_graph() {
    on_backend(|client| {
        let bytes = client.compile(&module!("chain"))?.serialize()?;
        // SAFETY: this test has just serialized these bytes.
        let chain = unsafe { client.deserialize_executable(&bytes, LoadOptions::new()) }?;
        let x = client.put([0.1f32, 0.2, 0.3, 0.4, 0.5, 0.6], [3, 2])?;
        let bias = client.put([0f32, -1.0, -2.0], [3])?;
        let results = run(&chain, &[&x, &bias])?.to_vec::<f32>()?;
        assert_eq!(results.len(), 5);
        for (result, sum) in results.into_iter().zip([-0.2f32, -0.8, 0.2, -0.4, -1.0]) {
            assert!((result - sum.tanh()).abs() < 1e-6, "tanh({sum}) is not {result}");
        }
        Ok(())
    });
}

#[test]
fn loops_and_branches_follow_the_data() {
    on_backend(|client| {
        let collatz = load(client, &module!("collatz"))?;
        for (start, steps) in [(1, 0), (27, 111)] {
            assert_eq!(run(&collatz, &[&client.put([start], [])?])?.to_vec::<i32>()?, [steps]);
        }
        Ok(())
    });
}

#[test]
fn a_donated_array_is_updated_at_a_clamped_index() {
    on_backend(|client| {
        let poke = load(client, &module!("poke"))?;
        let x = client.put(vec![1i32; 100_000], [100_000])?;
        let y = run(&poke, &[&x, &client.put([i32::MAX], [])?])?;
        assert!(x.is_deleted());
        assert_eq!(y.slice(99_997..)?.to_vec::<i32>()?, [1, 10, 10]);
        Ok(())
    });
}

#[test]
fn a_module_from_the_cpu_calls_its_host_callback() {
    on_backend(|client| {
        let swap = HostCallback::new(|call| {
            let given = call.operands[0].as_ref().unwrap().as_slice::<f32>()?;
            Ok(vec![HostArray::new(&[given[1], given[0]], [2])?])
        });
        let loaded =
            client.compile_and_load(&module!("callback"), LoadOptions::new().callback(swap))?;
        assert_eq!(run(&loaded, &[&client.put([1f32, 2.0], [2])?])?.to_vec::<f32>()?, [6.0, 4.0]);
        Ok(())
    });
}

#[test]
fn what_cannot_be_compiled_is_refused_with_its_cause() {
    on_backend(|client| {
        let text = StableHlo::new("func.func @main() { return }");
        assert_fails(client.compile(&text), Unsupported, "serialize_portable_artifact_str");
        assert_fails(client.compile(&StableHlo::new([0; 9])), InvalidArgument, "bytecode");
        assert_fails(client.compile(&module!("eig")), Unsupported, "make.py:");
        let split = module!("chain").num_partitions(2);
        assert_fails(client.compile(&split), Unsupported, "one partition");
        Ok(())
    });
}
