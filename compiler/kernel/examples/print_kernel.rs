//! Builds a softmax over rows, and prints it as IR, as C and as CUDA C++. For SPIR-V it tells the
//! size of the module.

use ebbtide_kernel::{Builder, DType, Kernel, Launch, Target};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::kernel::Code;

/// An item is a row. The elements are `bfloat16`, and the sums are `float32`.
fn softmax(target: Target, rows: u64, columns: u64) -> Result<Kernel> {
    let b = Builder::new(target, Launch::Items(rows));
    let x = b.input(DType::Bf16, rows * columns);
    let y = b.output(DType::Bf16, rows * columns);
    let start = b.item() * columns;
    let element = |column| x.load(start + column).convert(DType::F32);

    let greatest = b.variable(b.constant(DType::F32, f64::NEG_INFINITY));
    b.repeat(columns, |column| greatest.set(greatest.get().max(element(column))));
    let weight = |column| (element(column) - greatest.get()).exp();
    let sum = b.variable(b.constant(DType::F32, 0));
    b.repeat(columns, |column| sum.set(sum.get() + weight(column)));
    b.repeat(columns, |column| {
        y.store(start + column, (weight(column) / sum.get()).convert(DType::Bf16));
    });
    b.finish()
}

fn main() -> Result<()> {
    println!("{}", softmax(Target::C, 1000, 64)?);
    for target in [Target::C, Target::Cuda, Target::SpirV] {
        let kernel = softmax(target, 1000, 64)?;
        match kernel.source("softmax")?.code {
            Code::C(text) | Code::Cuda(text) => println!("{text}"),
            Code::SpirV(bytes) => println!("{} bytes of SPIR-V", bytes.len()),
            other => println!("{other}"),
        }
        println!("For {target:?}, launch it with {:?}.\n", kernel.grid());
    }
    Ok(())
}
