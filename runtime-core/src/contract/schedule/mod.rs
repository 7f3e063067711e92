//! The form in which a graph of kernels crosses the client level: `ebbtide-program` makes a
//! [`Schedule`], and `ebbtide-engine` runs it.

pub(super) mod formula;
pub(super) mod varying;

use std::sync::Arc;

use self::formula::Formula;
use crate::contract::client::Kernel;
use crate::contract::driver::Region;
use crate::contract::replay::Step;
use crate::contract::{DType, HostCallback, ValueType};

/// A graph with its memory planned and its work put in order.
///
/// Take one from `ebbtide-program`, and give it to the same version of `ebbtide-engine`. Only those
/// two crates see its contents, which are hidden because they change as graphs gain features. A
/// driver never sees one: it gets the device's work as [sequences](crate::replay).
//
// A schedule names no buffers, since each execution has its own. Its regions lie in *bindings*,
// which are numbered in this order: the inputs, the fresh outputs, the scratch memory, the
// constants. The call's scalars follow those, and then the index of each counted loop that is
// running, outermost first.
pub struct Schedule {
    /// What happens to each input. The arrays that the graph holds are inputs too, and come last.
    #[doc(hidden)]
    pub inputs: Vec<Input>,
    /// The inputs that are viewed as a wider dtype than their own, each with that dtype. An
    /// execution is refused if such an input is not aligned for it.
    #[doc(hidden)]
    pub widened: Vec<(usize, DType)>,
    /// Where each output comes from.
    #[doc(hidden)]
    pub outputs: Vec<Output>,
    /// The size of the scratch memory, the one block that holds all the temporaries of an
    /// execution.
    #[doc(hidden)]
    pub scratch_bytes: u64,
    /// The contents of the constants' binding, which is only read.
    #[doc(hidden)]
    pub constants: Vec<u8>,
    /// The work.
    #[doc(hidden)]
    pub stages: Stages,
    /// How many slots the [`HostStep`]s use.
    #[doc(hidden)]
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
    /// The execution may write the input, which stays the caller's.
    Updated,
}

/// Where an output's memory comes from. It is part of a [`Schedule`], and may change with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// A new buffer of this many bytes.
    Fresh(u64),
    /// The donated input with this index.
    Donated(usize),
}

/// Stages in the order in which they run, each with the name by which errors refer to it.
pub type Stages = Vec<(String, Stage)>;

/// One step of a [`Schedule`]. It may change with that type.
pub enum Stage {
    /// Work for the device.
    Device(Step<Arc<dyn Kernel>>),
    /// Work for the host, which later steps wait for.
    Host(HostStep),
    /// A loop whose count is known when it starts.
    Repeat {
        /// The number of iterations.
        count: Formula,
        /// The greatest value that `count` can have.
        most: u64,
        /// The binding of the loop's index.
        index: usize,
        /// One iteration.
        body: Stages,
    },
    /// A loop that runs its body for as long as the selector is not zero.
    While(Selector, Stages),
    /// Runs the case whose position is the selector's value, or the last if there is no such case.
    Branch(Selector, Vec<Stages>),
}

/// One bool or integer in a binding, which decides what runs next. It is part of a [`Schedule`],
/// and may change with it.
#[derive(Clone, Copy)]
pub struct Selector {
    /// Where the element lies.
    pub region: Region<usize>,
    /// Its type.
    pub dtype: DType,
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
