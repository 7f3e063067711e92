//! Models of the facade's own shared state. `cargo xtask loom` runs them.
#![cfg(ebbtide_loom)]

mod cluster;
mod recording;
