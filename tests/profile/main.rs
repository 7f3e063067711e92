//! Call sites, heap profiles, recordings and spans.

mod executables;
mod holders;
mod pprof;
mod recording;
mod sites;
mod spans;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use ebbtide::{Client, ClientBuilder, Frame, Stack};

const KIB: usize = 1 << 10;

fn cpu() -> ClientBuilder {
    Client::builder().platform("cpu")
}

/// Stands in for a language binding's stack. In debug builds it panics if it is used or dropped
/// under a lock of the runtime.
struct Script(Vec<Frame>);

/// A stack of these functions, innermost first. The function `f` at position `n`, counted from 1,
/// is at line `n` of `f.py`.
fn script(functions: &[&str]) -> Arc<Script> {
    let frame =
        |(name, line): (&&str, u32)| Frame::new(format!("{name}.py"), (*name).to_owned(), line);
    Arc::new(Script(functions.iter().zip(1..).map(frame).collect()))
}

impl Stack for Script {
    fn key(&self) -> u64 {
        ebbtide_runtime_core::sync::assert_unlocked();
        BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.0)
    }

    fn frames(&self) -> Vec<Frame> {
        ebbtide_runtime_core::sync::assert_unlocked();
        self.0.clone()
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        ebbtide_runtime_core::sync::assert_unlocked();
    }
}
