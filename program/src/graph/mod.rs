//! Graphs: launches, copies, fills, host callbacks, loops and branches over declared values.
//!
//! This file has the builder, [`Graph`], which only records what it is told in a [`Body`].
//! [`Graph::plan`] then checks the body (`check`), gives each value its memory (`memory`), and
//! returns a [`PlannedGraph`] (`planned`). That can be shown (`plan`), stored (`stored`), or turned
//! into steps for a backend (`schedule`, `steps`).
//!
//! `symbol` has the scalars that are known only during an execution, and `ranges` finds which
//! values they can take. `control` has the builder's methods for them, and for loops and branches.

mod body;
mod check;
mod control;
mod memory;
mod plan;
mod planned;
mod ranges;
mod schedule;
mod steps;
mod stored;
mod symbol;
mod value;

use std::fmt;
use std::sync::Arc;

use ebbtide_gc::Threshold;
use ebbtide_runtime_core::{ensure, error};

use self::body::{Body, Node, Operand, Storage, View};
pub use self::plan::{Plan, PlannedBuffer, PlannedValue};
pub use self::planned::PlannedGraph;
pub use self::symbol::Symbol;
pub use self::value::{Arg, Value};
use crate::{CompiledKernel, Error, GcSettings, Grid, HostArray, Result, Scalar, ValueType};

/// A program that is being built. Its nodes run in the order in which they are added, and change
/// its values in place.
///
/// Adding a node never fails: [`plan`](Self::plan) reports the first mistake, with the node's
/// number, counted from 0. A graph has at most 2²⁰ nodes and as many values, and 65,536 each of
/// parameters, held arrays, scalars and results. Its loops and branches nest at most 32 deep.
pub struct Graph {
    /// Each of the graph's values has a clone of this, whose address tells whose the value is.
    identity: Arc<()>,
    body: Body,
    /// The first mistake that the body cannot show, such as the use of another graph's value, whose
    /// number would pass for one of this graph's.
    mistake: Option<Error>,
}

impl Graph {
    /// An empty graph.
    pub fn new(name: &str) -> Self {
        let body = Body { name: name.to_owned(), ..Body::default() };
        Self { identity: Arc::new(()), body, mistake: None }
    }

    /// The graph's name.
    pub fn name(&self) -> &str {
        &self.body.name
    }

    /// Declares the next input. Nodes can only read it, unless it is [donated](Self::donate).
    pub fn parameter(&mut self, value_type: ValueType) -> Value {
        self.declare(Storage::Parameter { value_type, donated: false })
    }

    /// Makes each execution take over the array that it is given for `parameter`. The graph may
    /// then write the parameter and return it, or use its memory for other values.
    pub fn donate(&mut self, parameter: &Value) -> Result<()> {
        ensure!(self.owns(parameter), InvalidArgument, "cannot donate a value of another graph");
        let view = &parameter.view;
        let Storage::Parameter { donated, .. } = &mut self.body.storages[view.storage] else {
            return Err(error!(InvalidArgument, "cannot donate {view}: it is no parameter"));
        };
        *donated = true;
        Ok(())
    }

    /// Declares the next of the existing arrays that the graph is loaded with, and uses in place.
    /// Nodes can write it only if it is `writable`.
    pub fn hold(&mut self, value_type: ValueType, writable: bool) -> Value {
        self.declare(Storage::Held { value_type, writable })
    }

    /// Declares data that is part of the program. Nodes can only read it.
    pub fn constant(&mut self, array: HostArray) -> Value {
        self.declare(Storage::Constant(Arc::new(array)))
    }

    /// Declares a value that nodes write and then read. It needs memory only from its first use to
    /// its last. A temporary that is a token can be read without having been written.
    ///
    /// One that is declared in a loop, and used only there, loses its contents between iterations.
    pub fn temporary(&mut self, value_type: ValueType) -> Value {
        self.declare(Storage::Temporary(value_type))
    }

    /// Adds a launch of the kernel that has the position `kernel` in the list given to
    /// [`plan`](Self::plan). Afterwards each array that the kernel may write counts as written.
    pub fn launch<'a>(
        &mut self,
        kernel: usize,
        size: impl Into<Grid>,
        args: impl IntoIterator<Item = Arg<'a>>,
    ) {
        self.launch_sized(kernel, size.into(), &[], args);
    }

    /// Like [`launch`](Self::launch), with `counts` in place of the counts in `grid`: one of items,
    /// or three of groups or blocks. If there are no `counts`, the grid stays as it is.
    pub fn launch_sized<'a>(
        &mut self,
        kernel: usize,
        grid: Grid,
        counts: &[&Symbol],
        args: impl IntoIterator<Item = Arg<'a>>,
    ) {
        let counts = counts.iter().map(|count| self.formula_of(count)).collect();
        let args = args.into_iter().map(|arg| match arg {
            Arg::Array(value) => Operand::Array(self.operand(value)),
            Arg::Scalar(value) => Operand::Scalar(value),
            Arg::Struct(bytes) => Operand::Struct(bytes.to_vec()),
            Arg::Symbol(symbol) => Operand::Symbol(self.formula_of(symbol)),
        });
        let node = Node::Launch { kernel, grid, counts, args: args.collect() };
        self.body.nodes.push(node);
    }

    /// Adds a copy between two values that have the same dtype and shape, and do not overlap.
    pub fn copy(&mut self, src: &Value, dst: &Value) {
        let node = Node::Copy { src: self.operand(src), dst: self.operand(dst) };
        self.body.nodes.push(node);
    }

    /// Adds a node that sets every element of `dst` to `value`.
    pub fn fill(&mut self, dst: &Value, value: Scalar) {
        let node = Node::Fill { dst: self.operand(dst), value };
        self.body.nodes.push(node);
    }

    /// Adds a node that sends a copy of `src` to the [callback](crate::HostCallback::send_recv)
    /// that has an operand on `channel`. Using a channel again starts another call.
    pub fn send(&mut self, channel: u16, src: &Value) {
        let node = Node::Send { channel, src: self.operand(src) };
        self.body.nodes.push(node);
    }

    /// Adds a node that overwrites `dst` with the result that a callback has for `channel`.
    pub fn recv(&mut self, channel: u16, dst: &Value) {
        let node = Node::Recv { channel, dst: self.operand(dst) };
        self.body.nodes.push(node);
    }

    /// Adds a call of the [callback](crate::HostCallback::new) that has the position `callback` in
    /// the list given to [`PlannedGraph::schedule`]. The callback gets copies of `operands`, and
    /// what it returns overwrites `results`.
    pub fn call<'a>(
        &mut self,
        callback: usize,
        operands: impl IntoIterator<Item = &'a Value>,
        results: impl IntoIterator<Item = &'a Value>,
    ) {
        let operands = operands.into_iter().map(|value| self.operand(value)).collect();
        let results = results.into_iter().map(|value| self.operand(value)).collect();
        self.body.nodes.push(Node::Call { callback, operands, results });
    }

    /// Adds a call of the [output callback](crate::HostCallback::output) that has this id. The
    /// callback gets `None` for each operand that is `None` here, or is past the end of the list.
    pub fn output<'a>(&mut self, id: u64, operands: impl IntoIterator<Item = Option<&'a Value>>) {
        let operands = operands.into_iter().map(|value| Some(self.operand(value?))).collect();
        self.body.nodes.push(Node::Output { id, operands });
    }

    /// Makes `value`, as it is after the last node, the next output.
    pub fn result(&mut self, value: &Value) {
        let view = self.view_of(value, "result", self.body.results.len());
        self.body.results.push(view);
    }

    /// Checks that the graph uses no value of another graph and no faulty symbol, and is within
    /// the limits on its size.
    ///
    /// [`plan`](Self::plan) does this too. It is quick and needs no kernel, so it can be done
    /// before time is spent on compiling those.
    // Hidden because only the `ebbtide` crate needs it, which compiles a graph's kernels for it.
    #[doc(hidden)]
    pub fn precheck(&self) -> Result<()> {
        match &self.mistake {
            Some(error) => Err(error.clone()),
            None => check::check_size(&self.body),
        }
    }

    /// Names the first node that launches `kernel`, as in `node 3 (launch)`, for the message of an
    /// error in compiling that kernel.
    // Hidden because only the `ebbtide` crate needs it, and the wording may change.
    #[doc(hidden)]
    pub fn first_launch_of(&self, kernel: usize) -> String {
        self.body.first_launch_of(kernel, &[])
    }

    /// Checks the graph against the `kernels` that its launches refer to, and plans its memory.
    ///
    /// The settings' `fraction` is the share of the temporaries' bytes that are free for other
    /// values after their last use. With the `threshold` off, none are.
    pub fn plan(
        &self,
        kernels: Vec<CompiledKernel>,
        settings: &GcSettings,
    ) -> Result<PlannedGraph> {
        self.precheck()?;
        let fraction = if settings.threshold == Threshold::Off { 0.0 } else { settings.fraction };
        PlannedGraph::new(self.body.clone(), kernels, fraction)
    }

    fn declare(&mut self, storage: Storage) -> Value {
        let value_type = storage.value_type().clone();
        let view = View::whole(self.body.storages.len(), value_type);
        self.body.storages.push(storage);
        Value { graph: self.identity.clone(), view }
    }

    fn owns(&self, value: &Value) -> bool {
        Arc::ptr_eq(&value.graph, &self.identity)
    }

    /// The view to record for `value`. If the value is of another graph, this notes the mistake as
    /// one of the node or the result (`user`) with the number `index`.
    fn view_of(&mut self, value: &Value, user: &str, index: usize) -> View {
        if !self.owns(value) && self.mistake.is_none() {
            self.mistake =
                Some(error!(InvalidArgument, "{user} {index} has a value of another graph"));
        }
        value.view.clone()
    }

    /// The view to record for an operand of the node that is about to be added.
    fn operand(&mut self, value: &Value) -> View {
        self.view_of(value, "node", self.body.nodes.len())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({}, {} nodes)", self.body.name, self.body.nodes.len())
    }
}
