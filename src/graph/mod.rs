//! Graphs: kernels, copies and callbacks over declared values, to be compiled into an executable.

mod body;
mod check;
mod compiled;
mod memory;
mod plan;
mod schedule;
mod stored;
mod value;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use ebbtide_runtime_core::{ensure, error};

use self::body::{Body, Node, Operand, Storage, View};
pub(crate) use self::compiled::read;
pub use self::plan::{Plan, PlannedBuffer, PlannedValue};
use self::value::Origin;
pub use self::value::{GraphKernel, Value};
use crate::launch::Given;
use crate::{Args, Element, Error, Grid, HostArray, Result, Scalar, ValueType};

/// A program of kernel launches, copies and host callbacks, which run in the order they are added.
///
/// Adding a node never fails: [`Client::compile`](crate::Client::compile) reports the first mistake,
/// with the node's number, counted from 0. A graph has at most 2²⁰ nodes and as many values, and
/// 65,536 parameters and as many results.
pub struct Graph {
    identity: Arc<()>,
    body: Body,
    kernels: Vec<Origin>,
    /// The index of each kernel, by its address.
    known: HashMap<usize, usize>,
    /// The first use of another graph's value.
    mistake: Option<Error>,
}

impl Graph {
    /// An empty graph.
    pub fn new(name: &str) -> Self {
        let body = Body { name: name.to_owned(), ..Body::default() };
        Self {
            identity: Arc::new(()),
            body,
            kernels: Vec::new(),
            known: HashMap::new(),
            mistake: None,
        }
    }

    fn declare(&mut self, storage: Storage) -> Value {
        let value_type = storage.value_type().clone();
        let view = View { storage: self.body.storages.len(), offset: 0, value_type };
        self.body.storages.push(storage);
        Value { graph: self.identity.clone(), view }
    }

    /// The next input. It can only be read, unless it is [donated](Self::donate).
    pub fn parameter<T: Element>(&mut self, shape: impl AsRef<[usize]>) -> Result<Value> {
        Ok(self.parameter_of(ValueType::of::<T>(shape)?))
    }

    /// Like [`parameter`](Self::parameter), for a type known only at run time, or a token.
    pub fn parameter_of(&mut self, value_type: ValueType) -> Value {
        self.declare(Storage::Parameter { value_type, donated: false })
    }

    /// Makes each execution take over the array that it is given for `parameter`, which then reads as
    /// deleted. The graph may write it and return it, or use its memory for other values.
    pub fn donate(&mut self, parameter: &Value) -> Result<()> {
        let ours = Arc::ptr_eq(&parameter.graph, &self.identity);
        ensure!(ours, InvalidArgument, "cannot donate a value of another graph");
        let Storage::Parameter { donated, .. } = &mut self.body.storages[parameter.view.storage]
        else {
            return Err(error!(
                InvalidArgument,
                "cannot donate {}: it is no parameter", parameter.view
            ));
        };
        *donated = true;
        Ok(())
    }

    /// A copy of `data`, which is part of the executable and can only be read.
    pub fn constant<T: Element>(
        &mut self,
        data: &[T],
        shape: impl AsRef<[usize]>,
    ) -> Result<Value> {
        Ok(self.constant_of(HostArray::new(data, shape)?))
    }

    /// Like [`constant`](Self::constant), for a dtype known only at run time.
    pub fn constant_of(&mut self, array: HostArray) -> Value {
        self.declare(Storage::Constant(Arc::new(array)))
    }

    /// A value for nodes to write and read. It starts stale, and has memory only from its first use to
    /// its last.
    pub fn temporary<T: Element>(&mut self, shape: impl AsRef<[usize]>) -> Result<Value> {
        Ok(self.temporary_of(ValueType::of::<T>(shape)?))
    }

    /// Like [`temporary`](Self::temporary), for a type known only at run time.
    pub fn temporary_of(&mut self, value_type: ValueType) -> Value {
        self.declare(Storage::Temporary(value_type))
    }

    /// A token, for a callback's operand or result. As a result of the graph it is an empty array that
    /// is ready when the execution has ended, and orders any execution that it is given to.
    pub fn token(&mut self) -> Value {
        self.temporary_of(ValueType::token())
    }

    fn view(&mut self, value: &Value, (place, index): (&str, usize)) -> View {
        if !Arc::ptr_eq(&value.graph, &self.identity) && self.mistake.is_none() {
            self.mistake =
                Some(error!(InvalidArgument, "{place} {index} has a value of another graph"));
        }
        value.view.clone()
    }

    fn operand(&mut self, value: &Value) -> View {
        self.view(value, ("node", self.body.nodes.len()))
    }

    /// Adds what [`Stream::launch`](crate::Stream::launch) does. An array that the kernel may write
    /// counts as written afterwards.
    pub fn launch<'a>(
        &mut self,
        kernel: impl Into<GraphKernel>,
        size: impl Into<Grid>,
        args: impl Args<'a, Value>,
    ) {
        let (GraphKernel(origin), args) = (kernel.into(), args.into_args());
        let kernel = *self.known.entry(origin.address()).or_insert_with(|| {
            self.kernels.push(origin);
            self.kernels.len() - 1
        });
        let args = args.as_ref().iter().map(|arg| match arg.0 {
            Given::Array(value) => Operand::Array(self.operand(value)),
            Given::Scalar(value) => Operand::Scalar(value),
        });
        let node = Node::Launch { kernel, grid: size.into(), args: args.collect() };
        self.body.nodes.push(node);
    }

    /// Adds a copy between two values of one dtype and shape.
    pub fn copy(&mut self, src: &Value, dst: &Value) {
        let node = Node::Copy { src: self.operand(src), dst: self.operand(dst) };
        self.body.nodes.push(node);
    }

    /// Adds a node that sets every element of `dst` to `value`.
    pub fn fill<T: Element>(&mut self, dst: &Value, value: T) {
        self.fill_scalar(dst, Scalar::new(value));
    }

    /// Like [`fill`](Self::fill), for a dtype known only at run time.
    pub fn fill_scalar(&mut self, dst: &Value, value: Scalar) {
        let node = Node::Fill { dst: self.operand(dst), value };
        self.body.nodes.push(node);
    }

    /// Adds a node that sends a copy of `src` to the [callback](crate::HostCallback::send_recv) that
    /// has `channel`. A channel serves one node.
    pub fn send(&mut self, channel: u16, src: &Value) {
        let node = Node::Send { channel, src: self.operand(src) };
        self.body.nodes.push(node);
    }

    /// Adds a node that overwrites `dst` with the result that a callback has for `channel`.
    pub fn recv(&mut self, channel: u16, dst: &Value) {
        let node = Node::Recv { channel, dst: self.operand(dst) };
        self.body.nodes.push(node);
    }

    /// Adds a call of the [callback](crate::HostCallback::new) at this position among those given at
    /// load time. It gets copies of `operands`, and what it returns overwrites `results`.
    pub fn call(&mut self, callback: usize, operands: &[&Value], results: &[&Value]) {
        let [operands, results] =
            [operands, results].map(|values| values.iter().map(|it| self.operand(it)).collect());
        self.body.nodes.push(Node::Call { callback, operands, results });
    }

    /// Adds a call of the [output callback](crate::HostCallback::output) with this id. Operands that
    /// are none here, or past the end, are missing there.
    pub fn output(&mut self, id: u64, operands: &[Option<&Value>]) {
        let operands = operands.iter().map(|value| value.map(|it| self.operand(it))).collect();
        self.body.nodes.push(Node::Output { id, operands });
    }

    /// Makes `value`, as it is after the last node, the next output.
    pub fn result(&mut self, value: &Value) {
        let view = self.view(value, ("result", self.body.results.len()));
        self.body.results.push(view);
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({}, {} nodes)", self.body.name, self.body.nodes.len())
    }
}
