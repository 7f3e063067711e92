//! Executables at the client level.

use std::any::Any;
use std::sync::Arc;

use crate::contract::client::{Buffer, Kernel, Span, Stream};
use crate::contract::driver::Region;
use crate::contract::replay::Step;
use crate::contract::{HostCallback, MemoryKind, Result, ValueType};
use crate::time::Future;

/// What an executable takes, makes and needs, on each of its devices.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Description {
    /// Its name.
    pub name: String,
    /// Its inputs.
    pub parameters: Vec<ValueType>,
    /// The indices of the inputs that an execution takes over, in rising order.
    pub donated: Vec<usize>,
    /// Its outputs.
    pub outputs: Vec<ValueType>,
    /// The memory of one execution.
    pub memory: MemoryNeeds,
    /// The bytes of its compiled code.
    pub code_size: u64,
}

/// The memory that one execution needs on one device, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryNeeds {
    /// Of the inputs.
    pub argument_bytes: u64,
    /// Of the outputs.
    pub output_bytes: u64,
    /// Of the outputs that are made in donated inputs.
    pub alias_bytes: u64,
    /// Of the scratch memory for temporaries.
    pub temp_bytes: u64,
    /// Of the constants, which all executions share.
    pub constant_bytes: u64,
}

impl MemoryNeeds {
    /// All that is in use while it runs.
    pub fn peak_bytes(&self) -> u64 {
        let all = [self.argument_bytes, self.output_bytes, self.temp_bytes, self.constant_bytes];
        all.into_iter().fold(0, u64::saturating_add).saturating_sub(self.alias_bytes)
    }
}

/// One device's share of an execution.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Shard<'a> {
    /// The position of the stream's device among those that the executable was loaded for.
    pub index: usize,
    /// The stream to run on.
    pub stream: &'a dyn Stream,
    /// The inputs.
    pub args: &'a [Span<'a>],
}

impl<'a> Shard<'a> {
    /// One with these fields.
    #[inline]
    pub fn new(index: usize, stream: &'a dyn Stream, args: &'a [Span<'a>]) -> Self {
        Self { index, stream, args }
    }
}

/// What one [`Shard`] makes.
#[non_exhaustive]
pub struct Outputs {
    /// A buffer for each output, and the space of the stream's device that it is in.
    pub buffers: Vec<(MemoryKind, Arc<dyn Buffer>)>,
    /// The end of the execution.
    pub future: Future,
}

impl Outputs {
    /// One with these fields.
    #[inline]
    pub fn new(buffers: Vec<(MemoryKind, Arc<dyn Buffer>)>, future: Future) -> Self {
        Self { buffers, future }
    }
}

/// A loaded executable. Its callbacks live until it has been dropped and its work has ended.
pub trait Executable: Any + Send + Sync {
    /// Starts an execution on each shard's stream. Donated inputs are deleted; one that is exported
    /// or is only part of its buffer is refused.
    ///
    /// # Safety
    /// The streams and buffers are this client's, and the shards' indices are right and differ. The
    /// inputs are on their stream's device and have the parameters' types. A donated one is writable,
    /// and its buffer appears nowhere else in the call.
    unsafe fn execute(&self, shards: &[Shard<'_>]) -> Result<Vec<Outputs>>;

    /// Whether the runtime is known to keep its callbacks and kernels for no execution.
    #[doc(hidden)]
    fn is_idle(&self) -> bool {
        false
    }
}

/// The ability of a [`Client`](crate::client::Client) to run graphs of kernels.
pub trait Graphs: Send + Sync {
    /// Makes a graph ready to run on each of `devices`, which differ.
    ///
    /// # Safety
    /// The kernels are this client's. Every region lies within its binding, and each step keeps the
    /// contract of its [`Stream`] method, where only fresh outputs, the scratch memory and donated
    /// inputs are writable.
    unsafe fn load_schedule(
        &self,
        schedule: Schedule,
        devices: &[usize],
    ) -> Result<Arc<dyn Executable>>;
}

/// A graph with its memory planned.
///
/// Its regions lie in *bindings*, which are numbered in this order: the inputs, the fresh outputs,
/// the scratch memory, the constants.
#[doc(hidden)]
pub struct Schedule {
    /// What happens to each input.
    pub inputs: Vec<Input>,
    /// Where each output comes from.
    pub outputs: Vec<Output>,
    /// The size of the scratch memory.
    pub scratch_bytes: u64,
    /// The contents of the constants' binding, which is only read.
    pub constants: Vec<u8>,
    /// The work, in order, each with what errors call it.
    pub stages: Vec<(String, Stage)>,
    /// How many arrays on the host the stages name.
    pub slots: usize,
}

/// What an execution does with an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Input {
    /// It only reads it.
    Read,
    /// It may write it, and deletes it.
    Donated,
}

/// Where an output's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Output {
    /// A new buffer of this many bytes.
    Fresh(u64),
    /// The donated input with this index.
    Donated(usize),
}

/// One step of a [`Schedule`].
#[doc(hidden)]
pub enum Stage {
    /// Work for the device.
    Device(Step<Arc<dyn Kernel>>),
    /// Work for the host, which later steps wait for.
    Host(HostStep),
}

/// Work on an execution's *slots*, each of which holds an array on the host or nothing.
#[doc(hidden)]
pub enum HostStep {
    /// Copies a region, which holds a value of this type, into a slot.
    Download(Region<usize>, ValueType, usize),
    /// Calls a function with the contents of some slots, which it empties.
    Call {
        /// The function.
        callback: HostCallback,
        /// The slot of each operand that has data.
        operands: Vec<Option<usize>>,
        /// The types that it must return.
        results: Vec<ValueType>,
        /// The slot of each of those.
        slots: Vec<usize>,
    },
    /// Copies a slot, which it empties, to a region of the same size.
    Upload(usize, Region<usize>),
}
