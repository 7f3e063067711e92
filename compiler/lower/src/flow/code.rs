//! What a formula or an update writes its code with.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use ebbtide_kernel::{Builder, DType, Operand, Value};
use ebbtide_runtime_core::error;

use super::trace::Recorder;
use super::watch::Watcher;
use super::{Binding, Dataflow, Index, Kind, Lambda, NodeId, Slot, Tensor};
use crate::number::{Number, real_dtype};

/// How a kernel gets a tensor that it does not compute.
pub(crate) enum Bound<'b> {
    Memory(Binding<'b>),
    Scalar(Number<'b>),
}

/// One evaluation of a formula: its node, the application of a lambda that it is part of, and the
/// [key](Index::key) of its index.
type Evaluation = (NodeId, usize, Vec<usize>);

/// The most formulas that a kernel may write out, and the most that may be under way at once. Fusion
/// stays far below both, but it has no say within a lambda.
const MAX_EVALUATIONS: usize = 1 << 17;
const MAX_DEPTH: usize = 4096;

/// A kernel that is being written, or traced.
pub(crate) struct Code<'b> {
    pub(crate) builder: &'b Builder,
    pub(crate) flow: &'b Dataflow,
    bound: RefCell<HashMap<Slot, Bound<'b>>>,
    /// The results of the formulas that have been written, each with the builder's block that they
    /// hold in. Without it, a value that is used twice at each step would take exponential time.
    pub(super) evaluated: RefCell<HashMap<Evaluation, (usize, Vec<Number<'b>>)>>,
    evaluations: Cell<usize>,
    depth: Cell<usize>,
    /// The number of the lambda's application that is being written, and how many there have been.
    application: Cell<usize>,
    applications: Cell<usize>,
    /// While tracing, this is told of each read, and the tensor's own formula is not called.
    pub(super) recorder: Option<Recorder<'b>>,
    pub(super) watcher: RefCell<Option<Watcher<'b>>>,
}

impl<'b> Code<'b> {
    pub(crate) fn new(builder: &'b Builder, flow: &'b Dataflow) -> Self {
        Self {
            builder,
            flow,
            bound: RefCell::default(),
            evaluated: RefCell::default(),
            evaluations: Cell::new(0),
            depth: Cell::new(0),
            application: Cell::new(0),
            applications: Cell::new(0),
            recorder: None,
            watcher: RefCell::default(),
        }
    }

    /// Makes reads of `slot` use `bound`.
    pub(crate) fn bind(&self, slot: Slot, bound: Bound<'b>) {
        self.bound.borrow_mut().insert(slot, bound);
    }

    pub(crate) fn index(&self, number: impl Operand<'b>) -> Value<'b> {
        self.builder.index(number)
    }

    /// An [unknown index](Builder::unknown_index) for each of `dims`.
    pub(crate) fn unknown_axes(&self, dims: &[usize]) -> Vec<Value<'b>> {
        dims.iter().map(|&size| self.builder.unknown_index(size as u64)).collect()
    }

    pub(crate) fn truth(&self, truth: bool) -> Value<'b> {
        self.builder.constant(DType::Bool, truth)
    }

    pub(crate) fn number(&self, dtype: DType, number: impl Operand<'b>) -> Number<'b> {
        Number::constant(self.builder, dtype, number)
    }

    /// The element of `tensor` at `index`, which must be within the tensor's shape.
    pub(crate) fn read(&self, tensor: Tensor, index: &Index<'b>) -> Number<'b> {
        let Tensor { slot, dtype, .. } = tensor;
        let flow = self.flow;
        let empty = (flow.count(tensor) == 0).then_some([0; 2]);
        if let Some(bits) = flow.splat_bits(tensor).or(empty) {
            let part = |part: usize| self.builder.constant_bits(real_dtype(dtype), bits[part]);
            return Number::from_parts(dtype, part);
        }
        match self.bound.borrow().get(&slot) {
            Some(Bound::Memory(binding)) => {
                self.note_access(tensor, index.flat);
                return binding.load(index.flat);
            }
            Some(Bound::Scalar(number)) => return *number,
            None => {}
        }
        if let Some(recorder) = &self.recorder
            && !flow.blocks[flow.nodes[slot.node].block].is_lambda
        {
            return recorder.read(self, tensor, index);
        }
        let seen_as = flow.dims(tensor);
        let own = flow.dims(flow.tensor(slot));
        let reshaped = (seen_as != own).then(|| index.reshaped(&seen_as, &own));
        self.evaluate(slot.node, reshaped.as_ref().unwrap_or(index))[slot.result]
    }

    /// The element of `tensor` with this position along each axis.
    pub(crate) fn at(&self, tensor: Tensor, axes: impl AsRef<[Value<'b>]>) -> Number<'b> {
        self.read(tensor, &self.index_in(tensor, axes))
    }

    pub(crate) fn index_in(&self, tensor: Tensor, axes: impl AsRef<[Value<'b>]>) -> Index<'b> {
        Index::from_axes(self.builder, axes.as_ref(), &self.flow.dims(tensor))
    }

    /// The only element of a tensor that has no axes.
    pub(crate) fn scalar(&self, tensor: Tensor) -> Number<'b> {
        self.at(tensor, [])
    }

    /// Writes the formula of `node` for `index`, unless its results are at hand already.
    pub(crate) fn evaluate(&self, node: NodeId, index: &Index<'b>) -> Vec<Number<'b>> {
        let flow = self.flow;
        let Kind::Formula(formula, _) = &flow.nodes[node].kind else {
            unreachable!("every other kind of node is bound before it is read");
        };
        let is_in_lambda = flow.blocks[flow.nodes[node].block].is_lambda;
        let key = (node, if is_in_lambda { self.application.get() } else { 0 }, index.key());
        if let Some((block, results)) = self.evaluated.borrow().get(&key)
            && self.builder.is_open(*block)
        {
            return results.clone();
        }
        self.evaluations.set(self.evaluations.get() + 1);
        if self.evaluations.get() > MAX_EVALUATIONS || self.depth.get() >= MAX_DEPTH {
            self.builder.fail(error!(
                LimitExceeded,
                "an element needs over {MAX_EVALUATIONS} operations, or a chain of over {MAX_DEPTH}"
            ));
            return flow.nodes[node].results.iter().map(|it| self.number(it.dtype, 0)).collect();
        }
        self.depth.set(self.depth.get() + 1);
        let results = formula(self, index);
        self.depth.set(self.depth.get() - 1);
        self.evaluated.borrow_mut().insert(key, (self.builder.block(), results.clone()));
        results
    }

    /// Writes the code of `lambda` for these arguments, which are converted to its dtypes.
    pub(crate) fn apply(&self, lambda: &Lambda, arguments: &[Number<'b>]) -> Vec<Number<'b>> {
        for (parameter, argument) in lambda.parameters.iter().zip(arguments) {
            self.bind(parameter.slot, Bound::Scalar(argument.convert(parameter.dtype)));
        }
        self.applications.set(self.applications.get() + 1);
        let outer = self.application.replace(self.applications.get());
        let results = lambda.results.iter().map(|&result| self.scalar(result)).collect();
        self.application.set(outer);
        results
    }

    /// Writes a loop that runs `body` with each index from 0 to just below `count`.
    pub(crate) fn repeat(&self, count: usize, body: impl FnOnce(Value<'b>)) {
        match (count, &self.recorder) {
            (0, _) => {}
            (1, _) => body(self.index(0)),
            (_, Some(recorder)) => recorder.repeat(count, || self.builder.repeat(count, body)),
            (_, None) => self.builder.repeat(count, body),
        }
    }

    /// Writes nested loops that run `body` with each position in `dims`, in row-major order.
    pub(crate) fn for_each(&self, dims: &[usize], body: &dyn Fn(&[Value<'b>])) {
        let Some((&last, outer)) = dims.split_last() else { return body(&[]) };
        self.for_each(outer, &|axes| self.repeat(last, |axis| body(&[axes, &[axis]].concat())));
    }

    /// Turns an integer of any dtype into an index from 0 to `most`, and says whether it was one.
    pub(crate) fn clamp(&self, integer: Value<'b>, most: usize) -> (Value<'b>, Value<'b>) {
        let index_dtype = self.flow.index_dtype();
        let fits = integer.dtype().size() < index_dtype.size();
        let wide = if fits { integer.convert(index_dtype) } else { integer };
        // An unsigned number comes down to `most` before it is read as a signed one.
        let clamped = wide.min(most).max(0).convert(index_dtype).clamp(0, most);
        (clamped, wide.ge(0) & wide.le(most))
    }
}
