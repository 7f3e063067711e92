//! Random programs that can run both as a graph and as eager (one by one) commands on a stream.
//!
//! The eager commands give each value an array of its own, whereas a graph's memory plan lets
//! values share memory. So a difference between the results points to a fault in planning or
//! executing graphs.

use ebbtide::{
    Array, Client, Graph, HostArray, HostCallback, Kernel, LoadOptions, LoadedExecutable,
    PlannedBuffer, PlannedValue, Result, Stream, Value, ValueType,
};

/// A range of the elements of one of the program's values.
#[derive(Clone, Copy, Debug)]
struct Part {
    /// The value's index in [`RandomGraph::lens`].
    value: usize,
    start: usize,
    len: usize,
}

/// One command of a program. `Fill`, `Add` and `Reverse` each make a new value, which gets the next
/// index. The others write to an existing value.
#[derive(Clone, Copy, Debug)]
enum Step {
    /// Makes a value of this length, filled with this number.
    Fill(usize, u32),
    /// Makes the sum of two parts of one length.
    Add(Part, Part),
    /// Makes a reversed copy. The host does the work, so in a graph this is a host callback.
    Reverse(Part),
    /// Adds a number to each element, in place.
    Increase(Part, u32),
    /// Copies the first part to the second.
    Copy(Part, Part),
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

impl RandomGraph {
    /// Makes a program with one step for each of `step_seeds`, so that a property test can shrink a
    /// failing program by removing seeds. Most of its arrays have up to 300 elements, and some have
    /// up to `longest`.
    pub fn new(seed: u64, step_seeds: &[u64], longest: usize) -> Self {
        let len = |random: &mut fastrand::Rng| match random.u8(..4) {
            0 => [64, longest][random.usize(..2)],
            1 => random.usize(1..=longest),
            _ => random.usize(1..=300),
        };
        let mut random = fastrand::Rng::with_seed(seed);
        let lens = (0..4).map(|_| len(&mut random)).collect();
        let mut this = Self { lens, steps: Vec::new(), results: Vec::new() };
        for &seed in step_seeds {
            let random = &mut fastrand::Rng::with_seed(seed);
            let a = this.part(random);
            let b = this.part(random);
            let len_of_both = a.len.min(b.len);
            // Value 0 is an input that is not donated, and value 3 is the constant.
            let is_writable = !matches!(b.value, 0 | 3);
            let both_a = Part { len: len_of_both, ..a };
            let both_b = Part { len: len_of_both, ..b };
            let step = match random.u8(..16) {
                0..3 if is_writable => Step::Increase(b, random.u32(..)),
                3..6 if is_writable && a.value != b.value => Step::Copy(both_a, both_b),
                6..9 => Step::Fill(len(random), random.u32(..)),
                9 => Step::Reverse(a),
                _ => Step::Add(both_a, both_b),
            };
            if let Step::Fill(len, _)
            | Step::Add(Part { len, .. }, _)
            | Step::Reverse(Part { len, .. }) = step
            {
                this.lens.push(len);
            }
            this.steps.push(step);
        }
        this.results = (0..random.usize(1..8)).map(|_| this.part(&mut random)).collect();
        this
    }

    /// Picks a part at random. Most often it is the whole of one of the last four values.
    fn part(&self, random: &mut fastrand::Rng) -> Part {
        let count = self.lens.len();
        let candidates = if random.clone().u8(..3) == 0 { count } else { count.min(4) };
        let value = count - 1 - random.usize(..candidates);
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
        let mut values = self.inputs(stream)?;
        values.push(stream.put(numbers(3, self.lens[3]), [self.lens[3]])?);
        let part = |values: &[Array], Part { value, start, len }: Part| {
            values[value].slice(start..start + len)
        };
        for &step in &self.steps {
            match step {
                Step::Fill(len, with) => {
                    values.push(stream.empty::<u32>([len])?);
                    stream.fill(&values[values.len() - 1], with)?;
                }
                Step::Add(a, b) => {
                    let sum = stream.empty::<u32>([a.len])?;
                    stream.launch(add, a.len, (&part(&values, a)?, &part(&values, b)?, &sum))?;
                    values.push(sum);
                }
                Step::Reverse(a) => {
                    values.push(stream.put(reversed(&part(&values, a)?.to_vec()?), [a.len])?)
                }
                Step::Increase(a, by) => {
                    _ = stream.launch(increase, a.len, (&part(&values, a)?, by))?
                }
                Step::Copy(a, b) => _ = stream.copy(&part(&values, a)?, &part(&values, b)?)?,
            }
        }
        self.results.iter().map(|&result| part(&values, result)?.to_vec()).collect()
    }

    /// Builds the program as a graph, and compiles and loads that.
    pub fn load(&self, client: &Client, [add, increase]: [&Kernel; 2]) -> Result<LoadedExecutable> {
        let mut graph = Graph::new("random");
        let mut options = LoadOptions::new();
        let mut values =
            (0..3).map(|it| graph.parameter::<u32>([self.lens[it]])).collect::<Result<Vec<_>>>()?;
        values[1..].iter().try_for_each(|value| graph.donate(value))?;
        values.push(graph.constant(&numbers(3, self.lens[3]), [self.lens[3]])?);
        let part = |values: &[Value], Part { value, start, len }: Part| {
            values[value].slice(start..start + len)
        };
        for (channel, &step) in (0..).step_by(2).zip(&self.steps) {
            if let Step::Fill(..) | Step::Add(..) | Step::Reverse(_) = step {
                values.push(graph.temporary::<u32>([self.lens[values.len()]])?);
            }
            let made = &values[values.len() - 1];
            match step {
                Step::Fill(_, with) => graph.fill(made, with),
                Step::Add(a, b) => {
                    graph.launch(add, a.len, (&part(&values, a)?, &part(&values, b)?, made))
                }
                Step::Reverse(a) => {
                    graph.send(channel, &part(&values, a)?);
                    graph.recv(channel + 1, made);
                    let value_type = ValueType::of::<u32>([a.len])?;
                    let sends = [(channel, value_type.clone())];
                    let recvs = [(channel + 1, value_type)];
                    options =
                        options.callback(HostCallback::send_recv(sends, recvs, move |call| {
                            let operand = call.operands[0].as_ref().ok_or("no operand")?;
                            Ok(vec![HostArray::new(&reversed(operand.as_slice()?), [a.len])?])
                        }));
                }
                Step::Increase(a, by) => graph.launch(increase, a.len, (&part(&values, a)?, by)),
                Step::Copy(a, b) => graph.copy(&part(&values, a)?, &part(&values, b)?),
            }
        }
        for &result in &self.results {
            graph.result(&part(&values, result)?);
        }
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
