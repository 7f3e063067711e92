//! Prints the kernels that a module becomes: `lower_module [FILE]`.

use ebbtide_lower::{Device, Target, lower};

const SAMPLE: &[u8] = include_bytes!("../tests/fixtures/chain.mlirbc");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bytecode = std::env::args_os().nth(1).map_or(Ok(SAMPLE.to_vec()), std::fs::read)?;
    println!("{}", lower(&bytecode, Device::new(Target::Cuda))?);
    Ok(())
}
