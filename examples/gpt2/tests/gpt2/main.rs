//! The tests of the GPT-2 example. They download the model, unless the hub's cache has it.

mod batching;
mod command;
mod reference;
mod serving;
mod tiny;
mod transcript;

use std::sync::LazyLock;

use ebbtide::{Client, ClientBuilder};
use gpt2::{Checkpoint, Files};

/// The bytes of distilgpt2's 81,912,576 parameters.
const WEIGHTS: u64 = 4 * 81_912_576;

static FILES: LazyLock<Files> = LazyLock::new(|| Files::from_hub().unwrap());
static CHECKPOINT: LazyLock<Checkpoint> = LazyLock::new(|| Checkpoint::open(&FILES).unwrap());

/// A client of the platform in `GPT2_TEST_PLATFORM`, or else of the CPU.
fn client(builder: ClientBuilder) -> ebbtide::Result<Client> {
    builder.platform(&std::env::var("GPT2_TEST_PLATFORM").unwrap_or("cpu".to_owned())).build()
}
