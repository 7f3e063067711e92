//! What graphs do alike on every backend: their checks, plans, stored form and cache.
#![cfg(not(ebbtide_loom))]

mod batches;
mod cache;
mod compiler;
mod control;
#[path = "../fixtures/mod.rs"]
mod fixtures;
mod mistakes;
mod plans;
mod stored;

use std::ops::Range;

use ebbtide::{Client, Kernel, Result, Source};

fn cpu() -> Result<Client> {
    Client::builder().platform("cpu").device_count(2).memory_limit(64 << 20).build()
}

/// A kernel that reads two arrays of bytes, of any sizes, and fills a third with the sum of them
/// all.
fn combine(client: &Client) -> Result<Kernel> {
    client.kernel(Source::closure(
        "combine",
        |_: Range<usize>, a: &[u8], b: &[u8], out: &mut [u8]| {
            out.fill(a.iter().chain(b).fold(0, |sum, it| it.wrapping_add(sum)));
        },
    ))
}
