//! Finds what a closure reads and how much it costs, by running it on a kernel that is thrown away.

use std::cell::{Cell, RefCell};

use ebbtide_kernel::{Builder, Launch, Value};
use ebbtide_runtime_core::Result;

use super::{Binding, Code, Dataflow, Index, Slot, Tensor, count_of};
use crate::number::Number;

/// The most instructions of a formula that is cheap. An addition of two narrow floats has about
/// that many, and any function of the maths library has more.
const CHEAP_SIZE: usize = 32;

/// What it takes to compute one element, given those that it reads.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Cost {
    /// Only arithmetic on indices, as in a transpose or an iota.
    Free,
    /// About as much as to store and load the element.
    Cheap,
    #[default]
    Costly,
    /// A loop, as in a reduction.
    Looping,
}

/// One place where a closure reads a tensor.
pub(crate) struct Read {
    pub(crate) slot: Slot,
    /// `None` if it reads the element at the closure's own position, outside any branch or loop.
    /// Otherwise it has the numbers of the position and of the builder's block.
    pub(crate) elsewhere: Option<(usize, usize)>,
    /// How often one run of the closure comes here.
    pub(crate) times: f64,
}

#[derive(Default)]
pub(crate) struct Trace {
    pub(crate) reads: Vec<Read>,
    pub(crate) cost: Cost,
    /// The number of instructions, without those of the reads.
    pub(crate) size: usize,
    /// The iterations that its innermost loops make in all.
    pub(crate) steps: f64,
}

pub(super) struct Recorder<'b> {
    own_position: Value<'b>,
    own_count: usize,
    own_block: usize,
    reads: RefCell<Vec<Read>>,
    /// The value that stood for the latest read.
    latest: Cell<Option<Value<'b>>>,
    /// The instructions that the reads have taken.
    read_size: Cell<usize>,
    /// The product of the counts of the loops around the code that is being written.
    times: Cell<f64>,
    /// The iterations of the innermost loops so far.
    steps: Cell<f64>,
}

impl<'b> Recorder<'b> {
    /// Notes a read, and returns a number of which nothing is known.
    pub(super) fn read(&self, code: &Code<'b>, tensor: Tensor, index: &Index<'b>) -> Number<'b> {
        let place = (index.flat.number(), code.builder.block());
        let is_own = place == (self.own_position.number(), self.own_block)
            && code.flow.count(tensor) == self.own_count;
        let elsewhere = (!is_own).then_some(place);
        self.reads.borrow_mut().push(Read {
            slot: tensor.slot,
            elsewhere,
            times: self.times.get(),
        });

        let size_before = code.builder.size();
        let unknown = Binding::input(code, tensor.dtype, 1).load(code.index(0));
        self.read_size.set(self.read_size.get() + code.builder.size() - size_before);
        self.latest.set(Some(unknown.re));
        unknown
    }

    /// Notes that what `write_loop` reads is read `count` times.
    pub(super) fn repeat(&self, count: usize, write_loop: impl FnOnce()) {
        let outer = self.times.replace(self.times.get() * count as f64);
        let steps_before = self.steps.get();
        write_loop();
        self.steps.set(self.steps.get().max(steps_before + self.times.get()));
        self.times.set(outer);
    }
}

/// The encodings of each result's parts, if the results are the same at every index.
type Known = Option<Vec<[u64; 2]>>;

/// Traces a closure whose indices lie within `dims`.
pub(super) fn run(
    flow: &Dataflow,
    dims: &[usize],
    closure: &dyn for<'b> Fn(&Code<'b>, &Index<'b>) -> Vec<Number<'b>>,
) -> Result<(Trace, Known)> {
    let own_count = count_of(dims);
    let builder = Builder::new(flow.device.target, Launch::Items(own_count as u64));
    let index = Index::from_flat(builder.item(), dims);
    let mut code = Code::new(&builder, flow);
    code.recorder = Some(Recorder {
        own_position: index.flat,
        own_count,
        own_block: builder.block(),
        reads: RefCell::default(),
        latest: Cell::new(None),
        read_size: Cell::new(0),
        times: Cell::new(1.0),
        steps: Cell::new(0.0),
    });
    let size_before = builder.size();
    let results = closure(&code, &index);
    builder.check()?;

    let recorder = code.recorder.take().expect("it was set above");
    let size = builder.size() - size_before - recorder.read_size.get();
    let reads = recorder.reads.into_inner();
    let is_latest =
        |it: &Number<'_>| recorder.latest.get().map(Value::number) == Some(it.re.number());
    let cost = match reads.len() {
        _ if recorder.steps.get() > 0.0 => Cost::Looping,
        0 if size <= CHEAP_SIZE => Cost::Free,
        1 if results.iter().all(is_latest) => Cost::Free,
        _ if size <= CHEAP_SIZE => Cost::Cheap,
        _ => Cost::Costly,
    };
    let bits =
        |it: &Number<'_>| Some([it.re.known_bits()?, it.im.map_or(Some(0), Value::known_bits)?]);
    Ok((
        Trace { reads, cost, size, steps: recorder.steps.get() },
        results.iter().map(bits).collect(),
    ))
}
