//! Uses the engine directly, without the `ebbtide` crate: one stream uploads some bytes, and
//! another copies a part of them. The engine orders the copy after the upload by itself.

use std::mem::MaybeUninit;

use ebbtide_backend_cpu::{CpuDriver, CpuOptions};
use ebbtide_engine::{Engine, Options};
use ebbtide_runtime_core::client::{Client, HostData, Span};
use ebbtide_runtime_core::{MemoryKind, RawMemory, Result, ValueType};

fn main() -> Result<()> {
    let engine = Engine::new(CpuDriver::new(CpuOptions::default())?, Options::default())?;
    let upload = engine.new_stream(0)?;
    let compute = engine.new_stream(0)?;
    let name = HostData::Lent(RawMemory::read_only(*b"ebbtide"));
    let src = upload.put(MemoryKind::Device, &ValueType::of::<u8>([7])?, name)?;
    let dst = compute.allocate(MemoryKind::Device, &ValueType::of::<u8>([4])?)?;

    let tail = Span { buffer: &*src, offset: 3, len: 4 };
    // SAFETY: both spans lie within buffers of this engine, and have the same length.
    unsafe { compute.copy(tail, Span { buffer: &*dst, offset: 0, len: 4 }) }?;
    // The copy may still be running, but the memory is not reused until it has completed.
    drop(src);

    let mut bytes = [MaybeUninit::uninit(); 4];
    // SAFETY: the buffer has four bytes, and a read that succeeds initialises them.
    let bytes = unsafe { dst.read(0, &mut bytes).map(|()| bytes.map(|byte| byte.assume_init())) }?;
    println!("{}", String::from_utf8_lossy(&bytes));
    engine.close().wait()
}
