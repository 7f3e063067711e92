//! Times a tiny execution and the wait for it on XLA's CPU plugin, once through Ebbtide and once
//! through the plugin's C API alone. It needs the platform `xla-cpu`, which `cargo xtask bench`
//! provides.
#![allow(missing_docs, reason = "criterion's macros")]

use criterion::{Criterion, criterion_group, criterion_main};
use ebbtide::{Client, CompileCache, LoadOptions, StableHlo};
use ebbtide_pjrt_sys::{self as sys, Arguments, Handle, init};

const ADD: &str = "
func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.add %a, %b : tensor<4xf32>
  return %0 : tensor<4xf32>
}";
static DATA: [f32; 4] = [1.0, 2.0, 3.0, 4.0];
static DIMS: [i64; 1] = [4];
/// A `CompileOptionsProto` for one replica of one partition.
const OPTIONS: [u8; 6] = [0x1a, 0x04, 0x20, 0x01, 0x28, 0x01];

/// The module and its arguments, made directly through the C API on the same plugin client.
struct Baseline {
    api: *const sys::Api,
    executable: Handle<sys::LoadedExecutable>,
    arguments: [Handle<sys::Buffer>; 2],
}

/// # Safety
/// `api` must be a loaded plugin's table, and the arguments must keep their function's contract.
#[inline]
unsafe fn call<A>(api: *const sys::Api, mut arguments: A) -> A
where
    A: Arguments<Function = sys::Function<A>>,
{
    // SAFETY: the caller promises a live table and valid arguments.
    let error = unsafe { A::function(api).expect(A::NAME)(&mut arguments) };
    assert!(error.is_null(), "{} failed", A::NAME);
    arguments
}

impl Baseline {
    fn new(ours: &Client) -> Self {
        let address = |name| ours.devices()[0].native_handle(name).unwrap();
        let api = address("PJRT_Api") as *const sys::Api;
        let client = Handle(address("PJRT_Client") as *mut sys::Client);
        let device = Handle(address("PJRT_Device") as *mut sys::Device);
        let program = init!(sys::Program {
            code: ADD.as_ptr().cast_mut(),
            code_size: ADD.len(),
            format: "mlir".as_ptr(),
            format_size: 4,
        });
        let compile = init!(sys::Client_Compile {
            client,
            program: &raw const program,
            compile_options: OPTIONS.as_ptr(),
            compile_options_size: OPTIONS.len(),
        });
        let upload = init!(sys::Client_BufferFromHostBuffer {
            client,
            device,
            data: DATA.as_ptr().cast(),
            r#type: sys::Buffer_Type::F32,
            dims: DIMS.as_ptr(),
            num_dims: 1,
        });
        // SAFETY: the handles are those of a live client, and all other pointers outlive the calls.
        unsafe {
            let arguments = [upload; 2].map(|it| call(api, it).buffer);
            Self { api, executable: call(api, compile).executable, arguments }
        }
    }

    fn execute_and_wait(&self) {
        let mut buffer = Handle::NULL;
        let mut event = Handle::NULL;
        let mut options = sys::ExecuteOptions::new();
        let argument_list = self.arguments.as_ptr();
        let output_list = &raw mut buffer;
        let execute = init!(sys::LoadedExecutable_Execute {
            executable: self.executable,
            options: &raw mut options,
            argument_lists: &raw const argument_list,
            num_devices: 1,
            num_args: 2,
            output_lists: &raw const output_list,
            device_complete_events: &raw mut event,
        });
        // SAFETY: the lists have the module's lengths, and each result is destroyed once.
        unsafe {
            call(self.api, execute);
            call(self.api, init!(sys::Event_Await { event }));
            call(self.api, init!(sys::Event_Destroy { event }));
            call(self.api, init!(sys::Buffer_Destroy { buffer }));
        }
    }
}

fn execute(criterion: &mut Criterion) {
    let client = Client::builder().platform("xla-cpu").build().unwrap();
    client.set_compile_cache(CompileCache::off()).unwrap();
    let add = client.compile_and_load(&StableHlo::new(ADD), LoadOptions::new()).unwrap();
    let stream = client.current_stream().unwrap();
    let baseline = Baseline::new(&client);
    let [a, b] = [DATA; 2].map(|data| stream.put(data, [4]).unwrap());
    let ours = || {
        let execution = stream.execute(&add, &[&a, &b]).unwrap();
        execution.future.wait().unwrap();
        execution
    };
    assert_eq!(ours().outputs[0].to_vec::<f32>().unwrap(), DATA.map(|it| 2.0 * it));
    let mut group = criterion.benchmark_group("pjrt_execute");
    group.bench_function("ebbtide", |bencher| bencher.iter(ours));
    group.bench_function("baseline", |bencher| bencher.iter(|| baseline.execute_and_wait()));
}

criterion_group!(benches, execute);
criterion_main!(benches);
