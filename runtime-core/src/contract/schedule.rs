//! The form in which a graph of kernels crosses the client level: `ebbtide-program` makes a
//! [`Schedule`], and `ebbtide-engine` runs it.

use std::sync::Arc;

use crate::contract::client::Kernel;
use crate::contract::driver::Region;
use crate::contract::replay::Step;
use crate::contract::{HostCallback, ValueType};

/// A graph with its memory planned and its work put in order.
///
/// **Only `ebbtide-program`, which makes schedules, and `ebbtide-engine`, which runs them, share
/// this type and its parts** ([`Input`], [`Output`], [`Stage`] and [`HostStep`]). They gain fields
/// and variants as graphs gain features, so use one version of both crates, and do not build or
/// take apart a schedule elsewhere. A driver never sees one: it gets the device's work as
/// [sequences](crate::replay).
///
/// A schedule names no buffers, since each execution has its own. Its regions lie in *bindings*,
/// which are numbered in this order: the inputs, the fresh outputs, the scratch memory, the
/// constants.
pub struct Schedule {
    /// What happens to each input.
    pub inputs: Vec<Input>,
    /// Where each output comes from.
    pub outputs: Vec<Output>,
    /// The size of the scratch memory, the one block that holds all the temporaries of an
    /// execution.
    pub scratch_bytes: u64,
    /// The contents of the constants' binding, which is only read.
    pub constants: Vec<u8>,
    /// The work, in order. Each stage comes with the name by which errors refer to it.
    pub stages: Vec<(String, Stage)>,
    /// How many slots the [`HostStep`]s use.
    pub slots: usize,
}

/// What an execution does with an input. It is part of a [`Schedule`], and may change with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// The execution only reads the input.
    Read,
    /// The execution takes the input over: it may write the memory, and the caller's buffer is
    /// deleted.
    Donated,
}

/// Where an output's memory comes from. It is part of a [`Schedule`], and may change with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// A new buffer of this many bytes.
    Fresh(u64),
    /// The donated input with this index.
    Donated(usize),
}

/// One step of a [`Schedule`]. It may change with that type.
pub enum Stage {
    /// Work for the device.
    Device(Step<Arc<dyn Kernel>>),
    /// Work for the host, which later steps wait for.
    Host(HostStep),
}

/// Work for the host. It is part of a [`Schedule`], and may change with it.
///
/// Host steps pass data through an execution's numbered *slots*, each of which holds one array on
/// the host or nothing. A callback thus becomes downloads, a call, and uploads.
pub enum HostStep {
    /// Copies the region, which holds a value of the given type, into the slot with the given
    /// number.
    Download(Region<usize>, ValueType, usize),
    /// Calls a function with the arrays in some slots, and leaves those slots empty.
    Call {
        /// The function.
        callback: HostCallback,
        /// The slot of each operand, or `None` for an operand that has no data.
        operands: Vec<Option<usize>>,
        /// The types that the function must return.
        results: Vec<ValueType>,
        /// The slot that receives each result.
        slots: Vec<usize>,
    },
    /// Copies the slot with the given number to a region of the same size, and leaves the slot
    /// empty.
    Upload(usize, Region<usize>),
}
