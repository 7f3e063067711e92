//! Clients, and small modules.

use std::env;
use std::path::PathBuf;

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

/// Four devices, whose memory may be `opaque` to the host as a GPU's is.
pub(crate) fn builder(opaque: bool) -> ClientBuilder {
    if !opaque {
        return Client::builder().platform("xla-cpu").device_count(4);
    }
    // SAFETY: it is XLA's plugin.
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

/// Its only output.
pub(crate) fn run(executable: &LoadedExecutable, args: &[&Array]) -> Result<Array> {
    Ok(executable.execute(args)?.outputs.remove(0))
}

/// Runs it on all its devices, each with one argument, and reads each one's first output.
pub(crate) fn run_on_all(
    executable: &LoadedExecutable,
    inputs: &[[u32; 4]],
) -> Result<Vec<Vec<u32>>> {
    let streams: Vec<_> =
        executable.local_devices().iter().map(|it| it.stream()).collect::<Result<_>>()?;
    let arrays: Vec<_> =
        streams.iter().zip(inputs).map(|(on, it)| on.put(it, [4])).collect::<Result<_>>()?;
    let args: Vec<_> = arrays.iter().map(|it| [it]).collect();
    // Backwards, since shards may come in any order.
    let shards: Vec<_> = streams.iter().zip(&args).map(|(on, it)| (on, &it[..])).rev().collect();
    executable.execute_sharded(&shards)?.iter().rev().map(|it| it.outputs[0].to_vec()).collect()
}

/// `x + x`, of a tensor such as `2x3xui32`, with these attributes on the parameter.
pub(crate) fn double(tensor: &str, attributes: &str) -> String {
    format!(
        "module @double {{ func.func @main(%x: tensor<{tensor}> {{{attributes}}}) -> tensor<{tensor}> {{
           %0 = stablehlo.add %x, %x : tensor<{tensor}>
           return %0 : tensor<{tensor}>
         }} }}"
    )
}

pub(crate) const DONATED: &str = "tf.aliasing_output = 0 : i32";

/// What callback 0 makes of `x`, as `jax.pure_callback` asks for it.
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

/// The sum over two replicas.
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

/// Reverses eight numbers, of which each of two partitions has half.
pub(crate) const SHARDED: &str = r#"
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["x"=2]>
  func.func @main(%x: tensor<8xui32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
      -> (tensor<8xui32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
    %0 = stablehlo.reverse %x, dims = [0] : tensor<8xui32>
    return %0 : tensor<8xui32>
  }
}"#;

/// Counts to `n`, one at a time and in a way that cannot be optimised out.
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
