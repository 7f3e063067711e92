//! Squares four numbers on the PJRT plugin whose path is the first argument.

use std::mem::MaybeUninit;

use ebbtide_backend_pjrt::Plugin;
use ebbtide_runtime_core::client::{Client, HostData, Span};
use ebbtide_runtime_core::executable::Shard;
use ebbtide_runtime_core::module::ModuleOptions;
use ebbtide_runtime_core::{BoxError, ValueType};

const SQUARE: &str = "
func.func @main(%x: tensor<4xui8>) -> tensor<4xui8> {
  %0 = stablehlo.multiply %x, %x : tensor<4xui8>
  return %0 : tensor<4xui8>
}";

fn main() -> Result<(), BoxError> {
    let path = std::env::args_os().nth(1).ok_or("give the path of a PJRT plugin")?;
    // SAFETY: the user who names a plugin on the command line vouches for its code.
    let client = unsafe { Plugin::open(path) }?.client(&[])?;
    let modules = client.modules().ok_or("no compiler")?;
    let stream = client.default_stream(0)?;
    let module = modules.compile(SQUARE.as_bytes().into(), &ModuleOptions::default())?;
    let memory = client.info().devices[0].memories[0].kind;
    let x = stream.put(memory, &ValueType::of::<u8>([4])?, HostData::Borrowed(&[1, 2, 3, 4]))?;
    let args = &[Span { buffer: &*x, offset: 0, len: 4 }];
    let mut squares = [MaybeUninit::new(0); 4];
    // SAFETY: the module was just compiled, and the argument has its parameter's type. The output
    // has four bytes, so the read stays within it and initialises all of `squares`.
    let squares = unsafe {
        let executable = modules.load_module(module, &[0], Vec::new())?;
        let outputs = executable.execute(&[Shard::new(0, &*stream, args)])?;
        outputs[0].buffers[0].1.read(0, &mut squares)?;
        squares.map(|it| it.assume_init())
    };
    println!("{}: {squares:?}", modules.target());
    Ok(())
}
