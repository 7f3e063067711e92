//! A tiny execute and wait on XLA's CPU plugin, beside the same calls to its C API. It needs the
//! platform `xla-cpu`, which `cargo xtask bench` provides.
#![allow(missing_docs, reason = "criterion's macros")]

use std::ptr;

use criterion::{Criterion, criterion_group, criterion_main};
use ebbtide::{Client, CompileCache, LoadOptions, StableHlo};
use ebbtide_backend_pjrt::sys::{self, Arguments, Handle};

const ADD: &str = "
func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.add %a, %b : tensor<4xf32>
  return %0 : tensor<4xf32>
}";
static DATA: [f32; 4] = [1.0, 2.0, 3.0, 4.0];
static DIMS: [i64; 1] = [4];
/// A `CompileOptionsProto` for one replica of one partition.
const OPTIONS: [u8; 6] = [0x1a, 0x04, 0x20, 0x01, 0x28, 0x01];
const F32: u32 = 11;

/// The module and its arguments, on the same client but with nothing of ours in between.
struct Bare {
    api: *const sys::Api,
    executable: Handle,
    arguments: [Handle; 2],
}

/// # Safety
/// The arguments keep their function's contract.
#[inline]
unsafe fn call<A: Arguments>(api: *const sys::Api, mut arguments: A) -> A {
    // SAFETY: the caller's promise, and the plugin has every function that is used here.
    let error =
        unsafe { (*api.add(1).cast::<sys::Function>().add(A::SLOT))((&raw mut arguments).cast()) };
    assert!(error.0.is_null(), "{} failed", A::NAME);
    arguments
}

impl Bare {
    fn new(ours: &Client) -> Self {
        let [api, client, device] = ["PJRT_Api", "PJRT_Client", "PJRT_Device"]
            .map(|name| Handle(ours.devices()[0].native_handle(name).unwrap() as _));
        let (api, code, format) = (api.0.cast(), ADD.as_ptr(), "mlir".as_ptr());
        let program = sys::Program {
            code,
            code_size: ADD.len(),
            format,
            format_size: 4,
            ..Default::default()
        };
        let compile = sys::Client_Compile {
            client,
            program: &raw const program,
            compile_options: OPTIONS.as_ptr(),
            compile_options_size: OPTIONS.len(),
            ..Default::default()
        };
        let (data, dims) = (DATA.as_ptr().cast(), DIMS.as_ptr());
        let upload = || sys::Client_BufferFromHostBuffer {
            client,
            device,
            data,
            r#type: F32,
            dims,
            num_dims: 1,
            ..Default::default()
        };
        // SAFETY: the handles are of a live client, and the rest outlives the calls.
        unsafe {
            let arguments = [upload(), upload()].map(|it| call(api, it).buffer);
            Self { api, executable: call(api, compile).executable, arguments }
        }
    }

    fn execute_and_wait(&self) {
        let (mut buffer, mut event) = (Handle::default(), Handle::default());
        let (mut options, ins, outs) =
            (sys::ExecuteOptions::default(), self.arguments.as_ptr(), &raw mut buffer);
        let execute = sys::LoadedExecutable_Execute {
            executable: self.executable,
            options: &raw mut options,
            argument_lists: ptr::from_ref(&ins),
            num_devices: 1,
            num_args: 2,
            output_lists: ptr::from_ref(&outs),
            device_complete_events: &raw mut event,
            ..Default::default()
        };
        // SAFETY: the lists have the module's lengths, and each result is destroyed once.
        unsafe {
            call(self.api, execute);
            call(self.api, sys::Event_Await { event, ..Default::default() });
            call(self.api, sys::Event_Destroy { event, ..Default::default() });
            call(self.api, sys::Buffer_Destroy { buffer, ..Default::default() });
        }
    }
}

fn execute(criterion: &mut Criterion) {
    let client = Client::builder().platform("xla-cpu").build().unwrap();
    client.set_compile_cache(CompileCache::off()).unwrap();
    let add = client.compile_and_load(&StableHlo::new(ADD), LoadOptions::new()).unwrap();
    let (stream, bare) = (client.current_stream().unwrap(), Bare::new(&client));
    let [a, b] = [DATA; 2].map(|data| stream.put(data, [4]).unwrap());
    let ours = || {
        let execution = stream.execute(&add, &[&a, &b]).unwrap();
        execution.future.wait().unwrap();
        execution
    };
    assert_eq!(ours().outputs[0].to_vec::<f32>().unwrap(), DATA.map(|it| 2.0 * it));
    let mut group = criterion.benchmark_group("pjrt_execute");
    group.bench_function("ebbtide", |bencher| bencher.iter(ours));
    group.bench_function("baseline", |bencher| bencher.iter(|| bare.execute_and_wait()));
}

criterion_group!(benches, execute);
criterion_main!(benches);
