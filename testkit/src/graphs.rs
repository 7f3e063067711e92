//! Random programs that can run as a graph and as eager launches.

use ebbtide::{
    Array, Client, Graph, HostArray, HostCallback, Kernel, LoadOptions, LoadedExecutable,
    PlannedBuffer, PlannedValue, Result, Stream, Value, ValueType,
};

/// A value's index, and a range of its elements.
type Part = (usize, usize, usize);

#[derive(Clone, Copy, Debug)]
enum Step {
    /// These three make the next value.
    Fill(usize, u32),
    Add(Part, Part),
    /// Through the host.
    Reverse(Part),
    Increase(Part, u32),
    Copy(Part, Part),
}

/// A program over arrays of `u32`, for the kernels of a [`Target`](crate::conformance::Target).
#[derive(Debug)]
pub struct RandomGraph {
    /// Of each value. The first three are inputs, of which the last two are donated, and the fourth is
    /// a constant.
    lens: Vec<usize>,
    steps: Vec<Step>,
    results: Vec<Part>,
}

fn numbers(value: usize, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| index.wrapping_mul(2654435761) ^ value as u32).collect()
}

fn reversed(values: &[u32]) -> Vec<u32> {
    values.iter().rev().copied().collect()
}

impl RandomGraph {
    /// A program with a step for each seed, most of whose arrays have up to 300 elements and some up
    /// to `longest`.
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
            let len_of_both = a.2.min(b.2);
            let is_writable = !matches!(b.0, 0 | 3);
            let both_a = (a.0, a.1, len_of_both);
            let both_b = (b.0, b.1, len_of_both);
            let step = match random.u8(..16) {
                0..3 if is_writable => Step::Increase(b, random.u32(..)),
                3..6 if is_writable && a.0 != b.0 => Step::Copy(both_a, both_b),
                6..9 => Step::Fill(len(random), random.u32(..)),
                9 => Step::Reverse(a),
                _ => Step::Add(both_a, both_b),
            };
            if let Step::Fill(len, _) | Step::Add((_, _, len), _) | Step::Reverse((_, _, len)) =
                step
            {
                this.lens.push(len);
            }
            this.steps.push(step);
        }
        this.results = (0..random.usize(1..8)).map(|_| this.part(&mut random)).collect();
        this
    }

    /// Mostly all of a recent value.
    fn part(&self, random: &mut fastrand::Rng) -> Part {
        let count = self.lens.len();
        let value = count
            - 1
            - random.usize(..[count.min(4), count][usize::from(random.clone().u8(..3) == 0)]);
        let start = if random.u8(..4) == 0 { random.usize(..self.lens[value]) } else { 0 };
        (value, start, self.lens[value] - start)
    }

    /// New arrays for its inputs.
    pub fn inputs(&self, stream: &Stream) -> Result<Vec<Array>> {
        (0..3)
            .map(|value| stream.put(numbers(value, self.lens[value]), [self.lens[value]]))
            .collect()
    }

    /// Its results, from eager commands.
    pub fn run_eagerly(
        &self,
        stream: &Stream,
        [add, increase]: [&Kernel; 2],
    ) -> Result<Vec<Vec<u32>>> {
        let mut values = self.inputs(stream)?;
        values.push(stream.put(numbers(3, self.lens[3]), [self.lens[3]])?);
        let part =
            |values: &[Array], (value, start, len): Part| values[value].slice(start..start + len);
        for &step in &self.steps {
            match step {
                Step::Fill(len, with) => {
                    values.push(stream.empty::<u32>([len])?);
                    stream.fill(&values[values.len() - 1], with)?;
                }
                Step::Add(a, b) => {
                    let sum = stream.empty::<u32>([a.2])?;
                    stream.launch(add, a.2, (&part(&values, a)?, &part(&values, b)?, &sum))?;
                    values.push(sum);
                }
                Step::Reverse(a) => {
                    values.push(stream.put(reversed(&part(&values, a)?.to_vec()?), [a.2])?)
                }
                Step::Increase(a, by) => {
                    _ = stream.launch(increase, a.2, (&part(&values, a)?, by))?
                }
                Step::Copy(a, b) => _ = stream.copy(&part(&values, a)?, &part(&values, b)?)?,
            }
        }
        self.results.iter().map(|&result| part(&values, result)?.to_vec()).collect()
    }

    /// It as an executable.
    pub fn load(&self, client: &Client, [add, increase]: [&Kernel; 2]) -> Result<LoadedExecutable> {
        let mut graph = Graph::new("random");
        let mut options = LoadOptions::new();
        let mut values =
            (0..3).map(|it| graph.parameter::<u32>([self.lens[it]])).collect::<Result<Vec<_>>>()?;
        values[1..].iter().try_for_each(|value| graph.donate(value))?;
        values.push(graph.constant(&numbers(3, self.lens[3]), [self.lens[3]])?);
        let part =
            |values: &[Value], (value, start, len): Part| values[value].slice(start..start + len);
        for (channel, &step) in (0..).step_by(2).zip(&self.steps) {
            if let Step::Fill(..) | Step::Add(..) | Step::Reverse(_) = step {
                values.push(graph.temporary::<u32>([self.lens[values.len()]])?);
            }
            let made = &values[values.len() - 1];
            match step {
                Step::Fill(_, with) => graph.fill(made, with),
                Step::Add(a, b) => {
                    graph.launch(add, a.2, (&part(&values, a)?, &part(&values, b)?, made))
                }
                Step::Reverse(a) => {
                    graph.send(channel, &part(&values, a)?);
                    graph.recv(channel + 1, made);
                    let value_type = ValueType::of::<u32>([a.2])?;
                    let sends = [(channel, value_type.clone())];
                    let recvs = [(channel + 1, value_type)];
                    options =
                        options.callback(HostCallback::send_recv(sends, recvs, move |call| {
                            let operand = call.operands[0].as_ref().ok_or("no operand")?;
                            Ok(vec![HostArray::new(&reversed(operand.as_slice()?), [a.2])?])
                        }));
                }
                Step::Increase(a, by) => graph.launch(increase, a.2, (&part(&values, a)?, by)),
                Step::Copy(a, b) => graph.copy(&part(&values, a)?, &part(&values, b)?),
            }
        }
        for &result in &self.results {
            graph.result(&part(&values, result)?);
        }
        client.compile_and_load(&graph, options)
    }

    /// Runs it both ways, twice as a graph, and panics unless the results agree and the plan is sound.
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
