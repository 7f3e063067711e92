//! Executables at the client level: whole programs that are loaded once and executed many times.
//!
//! An [`Executable`] comes from a graph of kernels, through [`Graphs`], or from a StableHLO module,
//! through [`Modules`](crate::module::Modules).

use std::any::Any;
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use super::schedule::Schedule;
pub use super::schedule::formula::Operator;
pub use super::schedule::varying::Varying;
// The parts of a schedule are hidden, because they change as graphs gain features.
#[doc(hidden)]
pub use super::schedule::{
    HostStep, Input, Output, Selector, Stage, Stages,
    formula::{Bounds, Formula, Term, integer_of, scalar_of},
    varying::{Change, Field, Operands},
};
use crate::contract::client::{Buffer, Span, Stream};
use crate::contract::{DType, Error, MemoryKind, Result, Scalar, ValueType};
use crate::time::Future;

/// What an executable takes, makes and needs, on each of its devices.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Description {
    /// The executable's name.
    pub name: String,
    /// The type of each input.
    pub parameters: Vec<ValueType>,
    /// The indices of the inputs that an execution takes over, in rising order.
    pub donated: Vec<usize>,
    /// The type of each output.
    pub outputs: Vec<ValueType>,
    /// The memory of one execution.
    pub memory: MemoryNeeds,
    /// The bytes of its compiled code.
    pub code_size: u64,
    /// The scalars that each call gives it.
    pub scalars: Vec<ScalarParameter>,
    /// The existing arrays that it is loaded with.
    pub held: Vec<HeldArray>,
}

/// What an executable accepts as one of its scalars.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScalarParameter {
    /// A value within this range, of any integer dtype.
    Integer(RangeInclusive<i64>),
    /// Any value of exactly this dtype.
    Typed(DType),
}

/// An existing array that a graph uses in place.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeldArray {
    /// The array's dtype and shape.
    pub value_type: ValueType,
    /// Whether executions may write it.
    pub writable: bool,
}

impl HeldArray {
    /// Describes a held array.
    pub fn new(value_type: ValueType, writable: bool) -> Self {
        Self { value_type, writable }
    }
}

/// The memory that one execution needs on one device, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryNeeds {
    /// The size of the inputs, and of the arrays that a graph holds.
    pub argument_bytes: u64,
    /// The size of the outputs.
    pub output_bytes: u64,
    /// The size of the outputs that reuse the memory of donated inputs. These bytes are counted in
    /// both `argument_bytes` and `output_bytes`.
    pub alias_bytes: u64,
    /// The size of the scratch memory, which holds the temporaries.
    pub temp_bytes: u64,
    /// The size of the constants, which all executions share.
    pub constant_bytes: u64,
}

impl MemoryNeeds {
    /// The bytes that are in use during an execution, with reused inputs counted once.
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
    /// The inputs, and then the arrays that the executable holds.
    pub args: &'a [Span<'a>],
    /// The scalars.
    pub scalars: &'a [Scalar],
}

impl<'a> Shard<'a> {
    /// A shard with these fields, and no scalars.
    #[inline]
    pub fn new(index: usize, stream: &'a dyn Stream, args: &'a [Span<'a>]) -> Self {
        Self { index, stream, args, scalars: &[] }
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
    /// The outputs in `buffers`, of an execution that ends with `future`.
    #[inline]
    pub fn new(buffers: Vec<(MemoryKind, Arc<dyn Buffer>)>, future: Future) -> Self {
        Self { buffers, future }
    }
}

/// How an executable's runs of device work have reached the device. Only CUDA has graphs of its
/// own, so on the other backends every count is zero.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReplayStats {
    /// How many runs have been launched as one native graph.
    pub graph_launches: u64,
    /// How many native graphs have been built.
    pub graph_builds: u64,
    /// How many runs have been queued step by step, because the driver refused their graph.
    pub fallbacks: u64,
    /// Why a graph was refused or had to be built again, if that has happened.
    pub last_error: Option<Error>,
}

impl std::iter::Sum for ReplayStats {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |total, next| Self {
            graph_launches: total.graph_launches + next.graph_launches,
            graph_builds: total.graph_builds + next.graph_builds,
            fallbacks: total.fallbacks + next.fallbacks,
            last_error: next.last_error.or(total.last_error),
        })
    }
}

/// A loaded executable. Its callbacks live until it has been dropped and its work has ended.
pub trait Executable: Any + Send + Sync {
    /// Starts an execution on each shard's stream. Donated inputs are deleted. A donation is
    /// refused if its buffer is exported, or if the input is only a part of its buffer.
    ///
    /// # Safety
    /// - The streams and buffers belong to the client that loaded the executable.
    /// - Each shard's index is that of its stream's device, and no two shards have the same one.
    /// - The inputs are on their stream's device, and have the types of the parameters.
    /// - A donated input is writable, and its buffer appears nowhere else in the call.
    /// - The held arrays are on the stream's device too, and are as the [`Description`] says. One
    ///   that may be written is writable, and overlaps no other array of the shard.
    /// - The scalars are as the description says, each within its range.
    unsafe fn execute(&self, shards: &[Shard<'_>]) -> Result<Vec<Outputs>>;

    /// Whether it is known that no execution still keeps the executable's callbacks and kernels
    /// alive. It serves the same purpose as [`Buffer::is_idle`], and false is always a safe answer.
    fn is_idle(&self) -> bool {
        false
    }

    /// How the work that the devices have been given so far has reached them.
    fn replay_stats(&self) -> ReplayStats {
        ReplayStats::default()
    }
}

/// The ability of a [`Client`](crate::client::Client) to run graphs of kernels. `ebbtide-engine`
/// implements it for every driver. See [`Schedule`] before implementing it elsewhere.
pub trait Graphs: Send + Sync {
    /// Makes a graph ready to run on each of `devices`, in which no device appears twice.
    ///
    /// # Safety
    /// - The kernels are this client's, and every region lies within its binding.
    /// - Each step meets the safety conditions of the [`Stream`] method of the same name. Only
    ///   fresh outputs, the scratch memory, and donated or updated inputs count as writable.
    /// - Both hold for all values of the scalars that [`Executable::execute`] may be given.
    unsafe fn load_schedule(
        &self,
        schedule: Schedule,
        devices: &[usize],
    ) -> Result<Arc<dyn Executable>>;
}
