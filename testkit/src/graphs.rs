//! Random programs that can run both as a graph and as eager (one by one) commands on a stream.
//!
//! The eager commands give each value an array of its own, whereas a graph's memory plan lets
//! values share memory. So a difference between the results points to a fault in planning or
//! executing graphs.

use std::collections::HashMap;

use ebbtide::{
    Array, Client, Graph, HostArray, HostCallback, Kernel, LoadOptions, LoadedExecutable,
    PlannedBuffer, PlannedValue, Result, Stream, Symbol, Value, ValueType,
};

/// A range of the elements of one of the program's values.
#[derive(Clone, Copy, Debug)]
struct Part {
    /// The value's index in [`RandomGraph::lens`].
    value: usize,
    start: usize,
    len: usize,
}

/// One command of a program. `Fill`, `Add` and `Reverse` each make the value whose index they have
/// first. The others write to existing values.
#[derive(Clone, Debug)]
enum Step {
    /// Makes a value that is filled with this number.
    Fill(usize, u32),
    /// Makes the sum of two parts of one length.
    Add(usize, Part, Part),
    /// Makes a reversed copy. The host does the work, so in a graph this is a host callback.
    Reverse(usize, Part),
    /// Adds a number to each element, in place.
    Increase(Part, u32),
    /// Adds the innermost counted loop's index plus 1 to the element at that index.
    IncreaseAtIndex(Part),
    /// Copies the first part to the second.
    Copy(Part, Part),
    /// A counted loop.
    Repeat(u32, Vec<Step>),
    /// A loop that counts down on the device, from this number.
    CountDown(u32, Vec<Step>),
    /// A branch on a selector that is filled with this number.
    Branch(u32, Vec<Vec<Step>>),
}

/// The most iterations of a loop.
const MAX_COUNT: u32 = 3;
/// How deep loops and branches nest.
const MAX_DEPTH: usize = 3;

/// Where in a program a step is being made.
#[derive(Clone)]
struct Scope {
    /// The values that are sure to have been made by now.
    visible: Vec<usize>,
    depth: usize,
    in_counted_loop: bool,
    /// The most elements that a new value may have.
    longest: usize,
}

/// A program over arrays of `u32`, for the kernels of a [`Target`](crate::conformance::Target).
#[derive(Debug)]
pub struct RandomGraph {
    /// The length of each value. Values 0 to 2 are the inputs, of which 1 and 2 are donated, and
    /// value 3 is a constant. The steps make the rest.
    lens: Vec<usize>,
    steps: Vec<Step>,
    results: Vec<Part>,
}

/// The contents of the input or constant with the index `value`.
fn numbers(value: usize, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| index.wrapping_mul(2654435761) ^ value as u32).collect()
}

fn reversed(values: &[u32]) -> Vec<u32> {
    values.iter().rev().copied().collect()
}

fn random_len(random: &mut fastrand::Rng, longest: usize) -> usize {
    match random.u8(..4) {
        0 => [64, longest][random.usize(..2)],
        1 => random.usize(1..=longest),
        _ => random.usize(1..=300),
    }
}

impl RandomGraph {
    /// Makes a program with one step for each of `step_seeds`, so that a property test can shrink a
    /// failing program by removing seeds. A step may be a loop or a branch over others. Most of the
    /// arrays have up to 300 elements, and some have up to `longest`.
    pub fn new(seed: u64, step_seeds: &[u64], longest: usize) -> Self {
        let random = &mut fastrand::Rng::with_seed(seed);
        let lens = (0..4).map(|_| random_len(random, longest)).collect();
        let mut this = Self { lens, steps: Vec::new(), results: Vec::new() };
        let mut scope =
            Scope { visible: vec![0, 1, 2, 3], depth: 0, in_counted_loop: false, longest };
        for &seed in step_seeds {
            let step = this.step(&mut fastrand::Rng::with_seed(seed), &mut scope);
            this.steps.push(step);
        }
        this.results = (0..random.usize(1..8)).map(|_| this.part(random, &scope)).collect();
        this
    }

    fn step(&mut self, random: &mut fastrand::Rng, scope: &mut Scope) -> Step {
        let a = self.part(random, scope);
        let b = self.part(random, scope);
        let len_of_both = a.len.min(b.len);
        // Value 0 is an input that is not donated, and value 3 is the constant.
        let is_writable = !matches!(b.value, 0 | 3);
        let can_index = is_writable && scope.in_counted_loop && b.len >= MAX_COUNT as usize;
        let can_nest = scope.depth < MAX_DEPTH;
        let both_a = Part { len: len_of_both, ..a };
        let both_b = Part { len: len_of_both, ..b };
        let count = random.u32(..=MAX_COUNT);
        let any_len = random_len(random, scope.longest);
        match random.u8(..21) {
            0..3 if is_writable => Step::Increase(b, random.u32(..)),
            3..6 if is_writable && a.value != b.value => Step::Copy(both_a, both_b),
            6..9 => Step::Fill(self.declare(any_len, scope), random.u32(..)),
            9 => Step::Reverse(self.declare(a.len, scope), a),
            10..12 if can_index => Step::IncreaseAtIndex(b),
            12 if can_nest => {
                let mut inner = Scope { in_counted_loop: true, ..scope.clone() };
                let body = self.block(random, &mut inner);
                // A loop that is sure to run leaves the values of its last iteration.
                if count > 0 {
                    scope.visible = inner.visible;
                }
                Step::Repeat(count, body)
            }
            13 if can_nest => Step::CountDown(count, self.block(random, &mut scope.clone())),
            14 if can_nest => {
                let cases = 0..random.usize(1..=3);
                Step::Branch(count, cases.map(|_| self.block(random, &mut scope.clone())).collect())
            }
            _ => Step::Add(self.declare(len_of_both, scope), both_a, both_b),
        }
    }

    fn block(&mut self, random: &mut fastrand::Rng, scope: &mut Scope) -> Vec<Step> {
        scope.depth += 1;
        (0..random.usize(..8)).map(|_| self.step(random, scope)).collect()
    }

    /// Adds a value of this length, and returns its index.
    fn declare(&mut self, len: usize, scope: &mut Scope) -> usize {
        scope.visible.push(self.lens.len());
        self.lens.push(len);
        self.lens.len() - 1
    }

    /// Picks a part at random. Most often it is the whole of one of the last four values.
    fn part(&self, random: &mut fastrand::Rng, scope: &Scope) -> Part {
        let count = scope.visible.len();
        let candidates = if random.u8(..3) == 0 { count } else { count.min(4) };
        let value = scope.visible[count - 1 - random.usize(..candidates)];
        let start = if random.u8(..4) == 0 { random.usize(..self.lens[value]) } else { 0 };
        Part { value, start, len: self.lens[value] - start }
    }

    /// Makes new arrays for the program's inputs.
    pub fn inputs(&self, stream: &Stream) -> Result<Vec<Array>> {
        (0..3)
            .map(|value| stream.put(numbers(value, self.lens[value]), [self.lens[value]]))
            .collect()
    }

    /// Runs the program as eager commands, and returns its results.
    pub fn run_eagerly(
        &self,
        stream: &Stream,
        [add, increase]: [&Kernel; 2],
    ) -> Result<Vec<Vec<u32>>> {
        let mut values: HashMap<_, _> = self.inputs(stream)?.into_iter().enumerate().collect();
        values.insert(3, stream.put(numbers(3, self.lens[3]), [self.lens[3]])?);
        let mut eager = Eager { lens: &self.lens, stream, add, increase, values };
        eager.run(&self.steps, 0)?;
        self.results.iter().map(|&result| eager.part(result)?.to_vec()).collect()
    }

    /// Builds the program as a graph, and compiles and loads that.
    pub fn load(&self, client: &Client, [add, increase]: [&Kernel; 2]) -> Result<LoadedExecutable> {
        let mut graph = Graph::new("random");
        let mut values =
            (0..3).map(|it| graph.parameter::<u32>([self.lens[it]])).collect::<Result<Vec<_>>>()?;
        values[1..].iter().try_for_each(|value| graph.donate(value))?;
        values.push(graph.constant(&numbers(3, self.lens[3]), [self.lens[3]])?);
        let mut builder =
            Builder { lens: &self.lens, add, increase, values, callbacks: Vec::new() };
        builder.build(&mut graph, &self.steps, &0.into())?;
        for &result in &self.results {
            graph.result(&builder.part(result)?);
        }
        let options = builder.callbacks.into_iter().fold(LoadOptions::new(), LoadOptions::callback);
        client.compile_and_load(&graph, options)
    }

    /// Runs the program once eagerly and twice as a graph. Panics unless the results agree and the
    /// graph's memory plan is sound.
    pub fn check(&self, stream: &Stream, kernels: [&Kernel; 2]) -> Result<()> {
        let expected = self.run_eagerly(stream, kernels)?;
        let executable = self.load(stream.client(), kernels)?;
        assert_no_live_values_overlap(&executable)?;
        let run = || stream.execute(&executable, &self.inputs(stream)?.iter().collect::<Vec<_>>());
        for execution in [run()?, run()?] {
            let outputs =
                execution.outputs.iter().map(Array::to_vec).collect::<Result<Vec<Vec<u32>>>>()?;
            assert!(outputs == expected, "{self:?} differs as\n{}", executable.plan()?);
        }
        Ok(())
    }
}

/// Runs steps as eager commands.
struct Eager<'a> {
    lens: &'a [usize],
    stream: &'a Stream,
    add: &'a Kernel,
    increase: &'a Kernel,
    /// The values that have been made, by their indices.
    values: HashMap<usize, Array>,
}

impl Eager<'_> {
    fn part(&self, Part { value, start, len }: Part) -> Result<Array> {
        self.values[&value].slice(start..start + len)
    }

    /// Runs `steps`, in the iteration `index` of the innermost counted loop.
    fn run(&mut self, steps: &[Step], index: u32) -> Result<()> {
        let Self { stream, add, increase, .. } = *self;
        for step in steps {
            match *step {
                Step::Fill(value, with) => {
                    self.values.insert(value, stream.empty::<u32>([self.lens[value]])?);
                    stream.fill(&self.values[&value], with)?;
                }
                Step::Add(value, a, b) => {
                    let sum = stream.empty::<u32>([a.len])?;
                    stream.launch(add, a.len, (&self.part(a)?, &self.part(b)?, &sum))?;
                    self.values.insert(value, sum);
                }
                Step::Reverse(value, a) => {
                    let made = stream.put(reversed(&self.part(a)?.to_vec()?), [a.len])?;
                    self.values.insert(value, made);
                }
                Step::Increase(a, by) => {
                    _ = stream.launch(increase, a.len, (&self.part(a)?, by))?
                }
                Step::IncreaseAtIndex(a) => {
                    let element = Part { start: a.start + index as usize, len: 1, ..a };
                    stream.launch(increase, 1, (&self.part(element)?, index + 1))?;
                }
                Step::Copy(a, b) => _ = stream.copy(&self.part(a)?, &self.part(b)?)?,
                Step::Repeat(count, ref body) => {
                    (0..count).try_for_each(|it| self.run(body, it))?
                }
                Step::CountDown(count, ref body) => {
                    (0..count).try_for_each(|_| self.run(body, index))?;
                }
                Step::Branch(selector, ref cases) => {
                    self.run(&cases[(cases.len() - 1).min(selector as usize)], index)?;
                }
            }
        }
        Ok(())
    }
}

/// Adds steps to a graph.
struct Builder<'a> {
    lens: &'a [usize],
    add: &'a Kernel,
    increase: &'a Kernel,
    /// The values that have been declared. The steps make them in the order of their indices.
    values: Vec<Value>,
    callbacks: Vec<HostCallback>,
}

impl Builder<'_> {
    fn part(&self, Part { value, start, len }: Part) -> Result<Value> {
        self.values[value].slice(start..start + len)
    }

    /// Adds `steps`. `index` is that of the innermost counted loop.
    fn build(&mut self, graph: &mut Graph, steps: &[Step], index: &Symbol) -> Result<()> {
        let Self { add, increase, .. } = *self;
        for step in steps {
            if let Step::Fill(value, _) | Step::Add(value, ..) | Step::Reverse(value, _) = *step {
                self.values.push(graph.temporary::<u32>([self.lens[value]])?);
            }
            match *step {
                Step::Fill(value, with) => graph.fill(&self.values[value], with),
                Step::Add(value, a, b) => {
                    graph.launch(add, a.len, (&self.part(a)?, &self.part(b)?, &self.values[value]));
                }
                Step::Reverse(value, a) => self.reverse(graph, a, value)?,
                Step::Increase(a, by) => graph.launch(increase, a.len, (&self.part(a)?, by)),
                Step::IncreaseAtIndex(a) => {
                    graph.launch(increase, 1, (&self.part(a)?.slice_at(index, 1)?, &(index + 1)));
                }
                Step::Copy(a, b) => graph.copy(&self.part(a)?, &self.part(b)?),
                Step::Repeat(count, ref body) => {
                    graph.repeat(count, |graph, index| self.build(graph, body, index))?;
                }
                Step::CountDown(count, ref body) => {
                    let left = graph.temporary::<u32>([1])?;
                    graph.fill(&left, count);
                    graph.repeat_while(&left, |graph| {
                        graph.launch(increase, 1, (&left, u32::MAX));
                        self.build(graph, body, index)
                    })?;
                }
                Step::Branch(number, ref cases) => {
                    let selector = graph.temporary::<u32>([])?;
                    graph.fill(&selector, number);
                    let case = |graph: &mut _, case: usize| self.build(graph, &cases[case], index);
                    graph.branch(&selector, cases.len(), case)?;
                }
            }
        }
        Ok(())
    }

    /// Adds a callback that makes `value` a reversed copy of `source`.
    fn reverse(&mut self, graph: &mut Graph, source: Part, value: usize) -> Result<()> {
        let channel = 2 * self.callbacks.len() as u16;
        graph.send(channel, &self.part(source)?);
        graph.recv(channel + 1, &self.values[value]);
        let value_type = ValueType::of::<u32>([source.len])?;
        let sends = [(channel, value_type.clone())];
        let recvs = [(channel + 1, value_type)];
        self.callbacks.push(HostCallback::send_recv(sends, recvs, move |call| {
            let operand = call.operands[0].as_ref().ok_or("no operand")?;
            Ok(vec![HostArray::new(&reversed(operand.as_slice()?), [source.len])?])
        }));
        Ok(())
    }
}

/// Panics if the memory plan puts a value outside its buffer, or gives the same bytes to two values
/// that are needed at the same time.
fn assert_no_live_values_overlap(executable: &LoadedExecutable) -> Result<()> {
    let plan = executable.plan()?;
    let needs = executable.memory_needs();
    let end = |value: &PlannedValue| value.offset + value.value_type.size_in_bytes() as u64;
    for (index, a) in plan.values().iter().enumerate() {
        let room = match a.buffer {
            PlannedBuffer::Input(input) => {
                executable.parameter_shapes()[input].size_in_bytes() as u64
            }
            PlannedBuffer::Output(output) => {
                executable.output_shapes()[output].size_in_bytes() as u64
            }
            PlannedBuffer::Constants => needs.constant_bytes,
            _ => needs.temp_bytes,
        };
        assert!(end(a) <= room, "%{} is out of bounds in\n{plan}", a.index);
        for b in plan.values()[..index].iter().filter(|b| b.buffer == a.buffer) {
            let together = a.nodes.start().max(b.nodes.start()) <= a.nodes.end().min(b.nodes.end());
            let overlap = a.offset.max(b.offset) < end(a).min(end(b));
            assert!(!(together && overlap), "%{} meets %{} in\n{plan}", a.index, b.index);
        }
    }
    assert!(plan.live_bytes() <= needs.peak_bytes());
    Ok(())
}
