#![doc = include_str!("../README.md")]
//!
//! ## Code map
//!
//! `state` has all the driver's objects under one lock, and the macro that exports a function.
//! `context`, `memory`, `pages`, `stream`, `launch` and `graph` each define one family of those
//! objects and export the driver's functions for it, so they and `state` refer to each other.
//! `capture` lets other code capture a stream, `guard` catches the host's uses of memory in flight,
//! and `ptx` runs kernels on the host.
#![cfg(target_os = "linux")]
#![allow(non_snake_case, clippy::too_many_arguments, reason = "the functions are those of cuda.h")]

mod capture;
mod context;
mod graph;
mod guard;
mod launch;
mod memory;
mod pages;
mod ptx;
mod state;
mod stream;
