//! Prints a StableHLO module with the source line of each operation, verifies it, and counts the
//! multiplications in its matrix products. With no argument it uses a small training step from JAX.
//!
//! `cargo run -p ebbtide-stablehlo --example print_module -- [FILE]`

use std::error::Error;
use std::process::ExitCode;
use std::{env, fs};

use ebbtide_stablehlo::{Function, Module, Op, Region};

const SAMPLE: &[u8] = include_bytes!("../tests/fixtures/step.mlirbc");

/// The multiplications in the `dot_general`s that a region has itself or in its own regions.
fn multiplications(function: &Function, region: &Region) -> f64 {
    let mut count = 0.0;
    for operation in &region.operations {
        if let Op::Dot { lhs, dimensions, .. } = &operation.op {
            // The module is verified, so these axes exist and there is one result.
            let dims = &function.tensor(*lhs).dims;
            let terms: usize = dimensions.lhs_contracting.iter().map(|&axis| dims[axis]).product();
            count += terms as f64 * function.tensor(operation.results[0]).count() as f64;
        }
        for inner in operation.op.regions() {
            count += multiplications(function, inner);
        }
    }
    count
}

fn run() -> Result<(), Box<dyn Error>> {
    let bytes = match env::args_os().nth(1) {
        Some(path) => fs::read(&path).map_err(|cause| format!("{}: {cause}", path.display()))?,
        None => SAMPLE.to_vec(),
    };
    // `read` would do both steps. Taking them apart shows a module that is then refused.
    let module: Module = ebbtide_stablehlo::decode(&bytes)?;
    println!("{module:#}");
    module.verify()?;
    for function in &module.functions {
        let count = multiplications(function, &function.body);
        println!("@{} is valid, and its products take {count} multiplications", function.name);
    }
    Ok(())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
