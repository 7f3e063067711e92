//! The tests of the GPT-2 example. They download the model, unless the hub's cache has it.

mod command;
mod reference;

use std::sync::LazyLock;

use gpt2::Files;

static FILES: LazyLock<Files> = LazyLock::new(|| Files::from_hub().unwrap());
