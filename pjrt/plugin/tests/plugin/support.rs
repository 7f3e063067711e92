//! What the tests share: clients of the shared library, and the modules of `tests/fixtures`.

use std::env;
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};

use ebbtide::{
    BoxError, Client, ClientBuilder, CompileCache, HostArray, HostCallback, LoadOptions,
    LoadedExecutable, Result, StableHlo, ValueType,
};

// `make.py` has the text of these modules.
pub(crate) const ADD: &[u8] = include_bytes!("../fixtures/add.mlirbc");
pub(crate) const PINNED: &[u8] = include_bytes!("../fixtures/pinned.mlirbc");
pub(crate) const EXCHANGE: &[u8] = include_bytes!("../fixtures/exchange.mlirbc");
pub(crate) const UNKNOWN_CALL: &[u8] = include_bytes!("../fixtures/unknown-call.mlirbc");

/// A builder for a client of the plugin, with no options.
pub(crate) fn plain_builder() -> ClientBuilder {
    // Cargo puts the shared library beside the test's program.
    let name = format!("{DLL_PREFIX}ebbtide_pjrt_plugin{DLL_SUFFIX}");
    let path = env::current_exe().unwrap().with_file_name(name);
    // SAFETY: the library is this package's own plugin.
    unsafe { Client::builder().plugin(path) }
}

/// A builder for a client with two devices on the CPU.
pub(crate) fn builder() -> ClientBuilder {
    plain_builder().plugin_option("platform", "cpu").device_count(2)
}

pub(crate) fn client() -> Result<Client> {
    let client = builder().build()?;
    client.set_compile_cache(CompileCache::off()).map(|()| client)
}

pub(crate) fn load(client: &Client, code: &[u8]) -> Result<LoadedExecutable> {
    client.compile_and_load(&StableHlo::new(code), LoadOptions::new())
}

/// A callback for [`EXCHANGE`], which answers with what `answer` makes of the values that are sent.
pub(crate) fn answering(
    answer: impl Fn(&[u32]) -> Result<Vec<u32>, BoxError> + Send + Sync + 'static,
) -> LoadOptions {
    let vector = ValueType::of::<u32>([4]).unwrap();
    let callback = HostCallback::send_recv([(1, vector.clone())], [(2, vector)], move |call| {
        let sent = call.operands[0].as_ref().ok_or("no operand")?;
        Ok(vec![HostArray::new(&answer(sent.as_slice()?)?, [4])?])
    });
    LoadOptions::new().callback(callback)
}
