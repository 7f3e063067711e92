//! Building graphs: launches, copies, fills and host callbacks, to be compiled into an executable.
//!
//! The graph itself is an [`ebbtide_program::Graph`], and that crate does all the checking and
//! planning. What this module adds is what that crate cannot know: kernels that are loaded on a
//! client or are still source (`compile`), and loading the result on a client's devices (`load`).
//! `symbol` and `control` have scalars, loops and branches.

mod compile;
mod control;
mod load;
mod symbol;
mod value;

use std::collections::HashMap;
use std::fmt;

use ebbtide_program as program;

pub(crate) use self::load::load;
pub use self::symbol::{GraphGrid, Symbol};
use self::value::KernelOrigin;
pub use self::value::{GraphKernel, Value};
use crate::launch::ArgKind;
use crate::{Args, Array, Element, Grid, HostArray, Result, Scalar, ValueType};

/// A program of kernel launches, copies and host callbacks, which run in the order they are added,
/// and of loops and branches over those.
///
/// Adding a node never fails: [`Client::compile`](crate::Client::compile) reports the first
/// mistake, with the node's number, counted from 0. A graph has at most 2²⁰ nodes and as many
/// values, and 65,536 each of parameters, held arrays, scalars and results. Its loops and branches
/// nest at most 32 deep.
pub struct Graph {
    inner: program::Graph,
    /// Each kernel that is launched, once. The nodes refer to kernels by their positions here.
    kernels: Vec<KernelOrigin>,
    /// The position in `kernels` of each kernel, by its [id](KernelOrigin::id).
    kernel_positions: HashMap<usize, usize>,
    /// The arrays that the graph holds, in order.
    held: Vec<Array>,
}

impl Graph {
    /// An empty graph.
    pub fn new(name: &str) -> Self {
        let inner = program::Graph::new(name);
        Self { inner, kernels: Vec::new(), kernel_positions: HashMap::new(), held: Vec::new() }
    }

    /// Declares the next input. Nodes can only read it, unless it is [donated](Self::donate).
    pub fn parameter<T: Element>(&mut self, shape: impl AsRef<[usize]>) -> Result<Value> {
        Ok(self.parameter_of(ValueType::of::<T>(shape)?))
    }

    /// Like [`parameter`](Self::parameter), for a type known only at run time, or a token.
    pub fn parameter_of(&mut self, value_type: ValueType) -> Value {
        Value(self.inner.parameter(value_type))
    }

    /// Makes each execution take over the array that it is given for `parameter`, which then reads
    /// as deleted. The graph may write the parameter and return it, or use its memory for other
    /// values.
    pub fn donate(&mut self, parameter: &Value) -> Result<()> {
        self.inner.donate(&parameter.0)
    }

    /// Declares a value that is `array` itself, and not a copy. Nodes can only read it.
    ///
    /// Each execution uses the array as if it were an argument, and so sees the writes that were
    /// issued before it. The graph and its executables keep the array alive. A serialized executable
    /// has only its type: see [`LoadOptions::arrays`](crate::LoadOptions::arrays).
    pub fn hold(&mut self, array: &Array) -> Value {
        self.hold_as(array, false)
    }

    /// Like [`hold`](Self::hold), but nodes may also write the array. It must overlap no other held
    /// array, and no argument. If an execution fails, so does reading the array.
    pub fn hold_mut(&mut self, array: &Array) -> Value {
        self.hold_as(array, true)
    }

    fn hold_as(&mut self, array: &Array, writable: bool) -> Value {
        self.held.push(array.clone());
        Value(self.inner.hold(array.layout().value_type.clone(), writable))
    }

    /// Declares a copy of `data`, which is part of the executable. Nodes can only read it.
    pub fn constant<T: Element>(
        &mut self,
        data: &[T],
        shape: impl AsRef<[usize]>,
    ) -> Result<Value> {
        Ok(self.constant_of(HostArray::new(data, shape)?))
    }

    /// Like [`constant`](Self::constant), for a dtype known only at run time.
    pub fn constant_of(&mut self, array: HostArray) -> Value {
        Value(self.inner.constant(array))
    }

    /// Declares a value that nodes write and then read. Until it is written it holds whatever its
    /// memory held before. It needs memory only from its first use to its last.
    pub fn temporary<T: Element>(&mut self, shape: impl AsRef<[usize]>) -> Result<Value> {
        Ok(self.temporary_of(ValueType::of::<T>(shape)?))
    }

    /// Like [`temporary`](Self::temporary), for a type known only at run time.
    pub fn temporary_of(&mut self, value_type: ValueType) -> Value {
        Value(self.inner.temporary(value_type))
    }

    /// Declares a token: a value with no data, to be a callback's operand or result.
    ///
    /// As a result of the graph, a token is an empty array that is ready when the execution has
    /// ended. Another execution that takes the array therefore runs after this one.
    pub fn token(&mut self) -> Value {
        self.temporary_of(ValueType::token())
    }

    /// Adds a launch, with arguments like those of [`Stream::launch`](crate::Stream::launch).
    /// Afterwards each array that the kernel may write counts as written.
    ///
    /// A `&Symbol` can stand for a scalar. An integer then takes its parameter's dtype, which must
    /// be able to hold all its values.
    pub fn launch<'a>(
        &mut self,
        kernel: impl Into<GraphKernel>,
        size: impl Into<Grid>,
        args: impl Args<'a, Value>,
    ) {
        self.add_launch(kernel.into(), size.into(), &[], args);
    }

    /// Like [`launch`](Self::launch), with a size that is worked out in each execution. If it is
    /// zero, nothing runs.
    pub fn launch_sized<'a>(
        &mut self,
        kernel: impl Into<GraphKernel>,
        size: impl Into<GraphGrid>,
        args: impl Args<'a, Value>,
    ) {
        let (grid, counts) = match size.into() {
            GraphGrid::Items(items) => (Grid::Items(0), vec![items]),
            GraphGrid::Groups(groups) => (Grid::Groups([0; 3]), groups.into()),
            GraphGrid::Blocks { grid, block, shared_bytes } => {
                (Grid::Blocks { grid: [0; 3], block, shared_bytes }, grid.into())
            }
        };
        let counts: Vec<_> = counts.iter().map(|count| &count.0).collect();
        self.add_launch(kernel.into(), grid, &counts, args);
    }

    fn add_launch<'a>(
        &mut self,
        GraphKernel(origin): GraphKernel,
        grid: Grid,
        counts: &[&program::Symbol],
        args: impl Args<'a, Value>,
    ) {
        let args = args.into_args();
        let position = *self.kernel_positions.entry(origin.id()).or_insert_with(|| {
            self.kernels.push(origin);
            self.kernels.len() - 1
        });
        let args = args.as_ref().iter().map(|arg| match arg.0 {
            ArgKind::Array(value) => program::Arg::Array(&value.0),
            ArgKind::Scalar(value) => program::Arg::Scalar(value),
            ArgKind::Struct(bytes) => program::Arg::Struct(bytes),
            ArgKind::Symbol(symbol) => program::Arg::Symbol(&symbol.0),
        });
        self.inner.launch_sized(position, grid, counts, args);
    }

    /// Adds a copy between two values that have the same dtype and shape, and do not overlap.
    pub fn copy(&mut self, src: &Value, dst: &Value) {
        self.inner.copy(&src.0, &dst.0);
    }

    /// Adds a node that sets every element of `dst` to `value`.
    pub fn fill<T: Element>(&mut self, dst: &Value, value: T) {
        self.fill_scalar(dst, Scalar::new(value));
    }

    /// Like [`fill`](Self::fill), for a dtype known only at run time.
    pub fn fill_scalar(&mut self, dst: &Value, value: Scalar) {
        self.inner.fill(&dst.0, value);
    }

    /// Adds a node that sends a copy of `src` to the [callback](crate::HostCallback::send_recv)
    /// that has an operand on `channel`. Using a channel again starts another call.
    pub fn send(&mut self, channel: u16, src: &Value) {
        self.inner.send(channel, &src.0);
    }

    /// Adds a node that overwrites `dst` with the result that a callback has for `channel`.
    pub fn recv(&mut self, channel: u16, dst: &Value) {
        self.inner.recv(channel, &dst.0);
    }

    /// Adds a call of the [callback](crate::HostCallback::new) that has the position `callback`
    /// among those given at load time. The callback gets copies of `operands`, and what it returns
    /// overwrites `results`.
    pub fn call(&mut self, callback: usize, operands: &[&Value], results: &[&Value]) {
        let operands = operands.iter().map(|value| &value.0);
        let results = results.iter().map(|value| &value.0);
        self.inner.call(callback, operands, results);
    }

    /// Adds a call of the [output callback](crate::HostCallback::output) that has this id. The
    /// callback gets `None` for each operand that is `None` here, or is past the end of the list.
    pub fn output(&mut self, id: u64, operands: &[Option<&Value>]) {
        self.inner.output(id, operands.iter().map(|operand| operand.map(|value| &value.0)));
    }

    /// Makes `value`, as it is after the last node, the next output.
    pub fn result(&mut self, value: &Value) {
        self.inner.result(&value.0);
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
