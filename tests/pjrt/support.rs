//! What the tests share: clients of the plugin, small modules, callbacks, and a C compiler.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use ebbtide::{
    Array, Client, ClientBuilder, CompileCache, HostArray, HostCallback, LoadOptions,
    LoadedExecutable, Result, StableHlo,
};
use ebbtide_backend_pjrt::Plugin;
use ebbtide_testkit::Gate;

pub(crate) fn plugin_path(name: &str) -> PathBuf {
    let listed = env::var("PJRT_NAMES_AND_LIBRARY_PATHS").unwrap_or_default();
    let path = listed.split(',').find_map(|it| it.strip_prefix(name)?.strip_prefix(':'));
    path.unwrap_or_else(|| panic!("PJRT_NAMES_AND_LIBRARY_PATHS has no {name}")).into()
}

/// The folder with `pjrt_c_api.h`, which comes with XLA's CPU plugin.
pub(crate) fn plugin_include() -> PathBuf {
    plugin_path("xla-cpu").with_file_name("include")
}

/// Runs the C compiler on `source` in `folder`, with the plugin's header on its include path.
pub(crate) fn cc(source: &str, arguments: &[&str], folder: &Path) -> Output {
    fs::write(folder.join("source.c"), source).unwrap();
    let compiler = env::var("CC").unwrap_or("cc".to_owned());
    let mut words = compiler.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or("cc"));
    command.args(words).arg("-I").arg(plugin_include());
    command.arg("source.c").args(arguments).current_dir(folder).output().unwrap()
}

/// A builder for a client with four devices. If it is `opaque`, the client reaches their memory
/// only through the plugin, as it would a GPU's.
pub(crate) fn builder(opaque: bool) -> ClientBuilder {
    if !opaque {
        return Client::builder().platform("xla-cpu").device_count(4);
    }
    // SAFETY: the library is XLA's CPU plugin.
    let plugin = unsafe { Plugin::open(plugin_path("xla-cpu")) }.unwrap();
    let options = [("cpu_device_count".to_owned(), 4.into())];
    Client::builder().runtime(plugin.opaque_client(&options).unwrap())
}

pub(crate) fn uncached(builder: ClientBuilder) -> Result<Client> {
    let client = builder.build()?;
    client.set_compile_cache(CompileCache::off()).map(|()| client)
}

pub(crate) fn client() -> Result<Client> {
    uncached(builder(false))
}

/// One client whose memory the host can see, and one whose memory is opaque.
pub(crate) fn both_clients() -> Result<[Client; 2]> {
    Ok([client()?, uncached(builder(true))?])
}

pub(crate) fn load(client: &Client, text: &str) -> Result<LoadedExecutable> {
    client.compile_and_load(&StableHlo::new(text), LoadOptions::new())
}

pub(crate) fn load_calling(
    client: &Client,
    text: &str,
    callback: HostCallback,
) -> Result<LoadedExecutable> {
    client.compile_and_load(&StableHlo::new(text), LoadOptions::new().callback(callback))
}

/// Runs an executable, and returns its first output.
pub(crate) fn run(executable: &LoadedExecutable, args: &[&Array]) -> Result<Array> {
    Ok(executable.execute(args)?.outputs.remove(0))
}

/// Runs an executable with one input on each of its devices, and reads each device's first output.
pub(crate) fn run_on_all(
    executable: &LoadedExecutable,
    inputs: &[[u32; 4]],
) -> Result<Vec<Vec<u32>>> {
    let streams: Vec<_> =
        executable.local_devices().iter().map(|it| it.stream()).collect::<Result<_>>()?;
    let arrays: Vec<_> =
        streams.iter().zip(inputs).map(|(on, it)| on.put(it, [4])).collect::<Result<_>>()?;
    let args: Vec<_> = arrays.iter().map(|it| [it]).collect();
    // The shards are given backwards, to test that they may come in any order.
    let shards: Vec<_> = streams.iter().zip(&args).map(|(on, it)| (on, &it[..])).rev().collect();
    executable.execute_sharded(&shards)?.iter().rev().map(|it| it.outputs[0].to_vec()).collect()
}

/// A module that returns `x + x`, for a `tensor` such as `2x3xui32`. The parameter gets
/// `attributes`.
pub(crate) fn double(tensor: &str, attributes: &str) -> String {
    format!(
        "module @double {{ func.func @main(%x: tensor<{tensor}> {{{attributes}}}) -> tensor<{tensor}> {{
           %0 = stablehlo.add %x, %x : tensor<{tensor}>
           return %0 : tensor<{tensor}>
         }} }}"
    )
}

/// The attribute that marks a parameter as donated to the first output.
pub(crate) const DONATED: &str = "tf.aliasing_output = 0 : i32";

/// A module that returns what callback 0 makes of `x`, written as `jax.pure_callback` would.
pub(crate) const CALL: &str = r#"
func.func @main(%x: tensor<4xui32>) -> tensor<4xui32> {
  %0 = stablehlo.custom_call @xla_ffi_python_cpu_callback(%x)
    {api_version = 4 : i32, backend_config = {index = 0 : ui64}} : (tensor<4xui32>) -> tensor<4xui32>
  return %0 : tensor<4xui32>
}"#;

/// A callback for [`CALL`] that returns its operand once `gate` is open.
pub(crate) fn gated(gate: &Gate) -> HostCallback {
    let pass = gate.pass();
    HostCallback::new(move |call| {
        pass();
        Ok(call.operands.into_iter().flatten().collect())
    })
}

/// A callback for [`CALL`] that adds `amount`.
pub(crate) fn adding(amount: u32) -> HostCallback {
    HostCallback::new(move |call| {
        let x = call.operands[0].as_ref().ok_or("no operand")?.as_slice::<u32>()?;
        Ok(vec![HostArray::new(&x.iter().map(|it| it + amount).collect::<Vec<_>>(), [4])?])
    })
}

/// A module that gives each of two replicas the sum of both their inputs.
pub(crate) const ALL_REDUCE: &str = r#"
module attributes {mhlo.num_replicas = 2 : i32} {
  func.func @main(%x: tensor<4xui32>) -> tensor<4xui32> {
    %0 = "stablehlo.all_reduce"(%x) ({
      ^bb0(%a: tensor<ui32>, %b: tensor<ui32>):
        %sum = stablehlo.add %a, %b : tensor<ui32>
        stablehlo.return %sum : tensor<ui32>
    }) {replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<4xui32>) -> tensor<4xui32>
    return %0 : tensor<4xui32>
  }
}"#;

/// A module that reverses eight numbers, of which each of two partitions has half.
pub(crate) const SHARDED: &str = r#"
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["x"=2]>
  func.func @main(%x: tensor<8xui32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
      -> (tensor<8xui32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
    %0 = stablehlo.reverse %x, dims = [0] : tensor<8xui32>
    return %0 : tensor<8xui32>
  }
}"#;

/// A module that counts to `n`, one step at a time and in a way that cannot be optimised out.
pub(crate) const LOOP: &str = r#"
func.func @main(%n: tensor<ui32>) -> tensor<ui32> {
  %zero = stablehlo.constant dense<0> : tensor<ui32>
  %one = stablehlo.constant dense<1> : tensor<ui32>
  %0:2 = stablehlo.while(%i = %zero, %hash = %one) : tensor<ui32>, tensor<ui32>
  cond {
    %more = stablehlo.compare LT, %i, %n : (tensor<ui32>, tensor<ui32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.add %i, %one : tensor<ui32>
    %square = stablehlo.multiply %hash, %hash : tensor<ui32>
    %mixed = stablehlo.add %square, %i : tensor<ui32>
    stablehlo.return %next, %mixed : tensor<ui32>, tensor<ui32>
  }
  return %0#1 : tensor<ui32>
}"#;
