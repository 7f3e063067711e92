//! Turns a program's steps into a graph, with a kernel for each group of them.

use std::collections::HashMap;
use std::ops::Range;

use ebbtide_kernel::{DType, Kernel, storage_dtype};
use ebbtide_program::{Arg, Graph, Scalar, Symbol, Value, ValueType};
use ebbtide_runtime_core::{Result, ensure};

use crate::Lowered;
use crate::batch::Batches;
use crate::flow::{Binding, HostCall, Kind, NodeId, Tensor};
use crate::group::{self, Group};
use crate::number::real_dtype;
use crate::stage::{Context, Stage};
use crate::steps::{Body, BufferId, BufferKind, Placed, Step, Task, Until, Work};
use crate::write::{self, Batch, Written};

struct Emitter<'a> {
    context: &'a Context<'a>,
    graph: Graph,
    /// The position of each distinct kernel, and the name of the kernel at each position.
    kernels: HashMap<Kernel, usize>,
    kernel_names: Vec<String>,
    /// Each buffer that has been declared, as a value with one axis.
    values: HashMap<BufferId, Value>,
    /// The index of each counted loop of the graph, by its counter's node.
    counters: HashMap<NodeId, Symbol>,
}

pub(crate) fn graph(context: &Context<'_>, name: &str) -> Result<Lowered> {
    let Context { flow, program, .. } = context;
    let mut emitter = Emitter {
        context,
        graph: Graph::new(name),
        kernels: HashMap::new(),
        kernel_names: Vec::new(),
        values: HashMap::new(),
        counters: HashMap::new(),
    };
    program.parameters.iter().try_for_each(|&parameter| emitter.parameter(parameter))?;
    for (id, buffer) in program.buffers.iter().enumerate() {
        if let Kind::Constant(array) = &flow.nodes[buffer.tensor.slot.node].kind
            && buffer.kind == BufferKind::Constant
        {
            emitter.values.insert(id, emitter.graph.constant(array.clone()));
        }
    }
    emitter.body(&program.body)?;
    for &result in &program.results {
        let value = emitter.whole(result)?;
        emitter.graph.result(&value);
    }
    let mut kernels: Vec<_> = emitter.kernels.into_iter().collect();
    kernels.sort_by_key(|(_, position)| *position);
    let kernels = emitter.kernel_names.into_iter().zip(kernels.into_iter().map(|it| it.0));
    Ok(Lowered { graph: emitter.graph, kernels: kernels.collect(), contests: context.tuning.met() })
}

impl<'a> Emitter<'a> {
    fn parameter(&mut self, parameter: Option<Placed>) -> Result<()> {
        let Context { flow, program, .. } = self.context;
        let Some((tensor, buffer)) = parameter else {
            self.graph.parameter(ValueType::token());
            return Ok(());
        };
        let value = self.graph.parameter(ValueType::new(tensor.dtype, flow.dims(tensor))?);
        if program.buffers[buffer].kind == BufferKind::Donated {
            self.graph.donate(&value)?;
        }
        self.values.insert(buffer, value.reshape([flow.count(tensor)])?);
        Ok(())
    }

    /// A tensor as a value that has its shape, or else a token.
    fn whole(&mut self, placed: Option<Placed>) -> Result<Value> {
        match placed {
            Some((tensor, buffer)) => self.values[&buffer].reshape(self.context.flow.dims(tensor)),
            None => Ok(self.graph.temporary(ValueType::token())),
        }
    }

    fn declare(&mut self, temporaries: &[BufferId]) -> Result<()> {
        let Context { flow, program, .. } = self.context;
        for &buffer in temporaries {
            let tensor = program.buffers[buffer].tensor;
            let value_type = ValueType::new(tensor.dtype, [flow.count(tensor)])
                .map_err(|error| flow.nodes[tensor.slot.node].origin.blame(error))?;
            self.values.insert(buffer, self.graph.temporary(value_type));
        }
        Ok(())
    }

    fn body(&mut self, body: &'a Body) -> Result<()> {
        self.declare(&body.temporaries)?;
        let mut stages = Vec::new();
        for step in &body.steps {
            if !matches!(step, Step::Work(_)) {
                self.launch_all(std::mem::take(&mut stages))?;
            }
            match step {
                Step::Work(work) => stages.push(Stage::new(self.context, work)),
                Step::Loop { node, until, body } => self.repeat(*node, *until, body)?,
                Step::Branch { selector, cases } => self.branch(*selector, cases)?,
                Step::Host { call, operands, results } => {
                    self.call_host(*call, operands, results)?
                }
            }
        }
        self.launch_all(stages)
    }

    fn repeat(&mut self, node: NodeId, until: Until, body: &'a Body) -> Result<()> {
        let whole = group::whole_loop(self.context, until, body);
        let per_launch = whole.as_ref().and_then(|it| it.repeat).map_or(1, |it| it.per_launch);
        let is_one_launch = matches!(until, Until::Count(_, count) if count <= per_launch);
        match until {
            _ if is_one_launch => {}
            Until::Count(counter, count) => {
                let launches = Symbol::constant(count.div_ceil(per_launch) as i128);
                self.counters.insert(counter, self.graph.begin_repeat(&launches));
            }
            Until::Cleared(flag) => self.graph.begin_while(&self.values[&flag]),
        }
        match whole {
            Some(group) => {
                self.declare(&body.temporaries)?;
                self.launch(&group, node, None)?;
            }
            None => self.body(body)?,
        }
        if !is_one_launch {
            self.graph.end();
        }
        Ok(())
    }

    fn branch(&mut self, selector: BufferId, cases: &'a [Body]) -> Result<()> {
        self.graph.begin_branch(&self.values[&selector]);
        for (number, case) in cases.iter().enumerate() {
            if number > 0 {
                self.graph.next_case();
            }
            self.body(case)?;
        }
        self.graph.end();
        Ok(())
    }

    fn call_host(
        &mut self,
        call: HostCall,
        operands: &[Option<Placed>],
        results: &[Placed],
    ) -> Result<()> {
        let operands = operands.iter().map(|&it| self.whole(it)).collect::<Result<Vec<_>>>()?;
        let results = results.iter().map(|&it| self.whole(Some(it))).collect::<Result<Vec<_>>>()?;
        match call {
            HostCall::Send(channel) => self.graph.send(channel, &operands[0]),
            HostCall::Recv(channel) => self.graph.recv(channel, &results[0]),
            HostCall::Indexed(position) => self.graph.call(position, &operands, &results),
        }
        Ok(())
    }

    fn launch_all(&mut self, stages: Vec<Stage<'a>>) -> Result<()> {
        for group in group::plan(self.context, stages) {
            let first = &group.stages[0];
            let node = first.anchor.unwrap_or(first.work.node);
            if first.work.task == Task::Copy {
                self.copy(first.work)?;
            } else if let Some(batches) = Batches::of_kernel(self.context, &group) {
                for rows in batches.ranges() {
                    self.launch(&group, node, Some((&batches, &rows)))?;
                }
            } else {
                self.launch(&group, node, None)?;
            }
        }
        Ok(())
    }

    fn copy(&mut self, work: &Work) -> Result<()> {
        let flow = self.context.flow;
        let (tensor, to) = work.outputs[0];
        let batches = Batches::of_copy(self.context, work.buffers().collect(), flow.count(tensor));
        for elements in batches.ranges() {
            let part_of = |buffer| self.values[&buffer].slice(elements.clone());
            match flow.splat_bits(tensor) {
                Some(bits) => self.graph.fill(&part_of(to)?, scalar_of(tensor, bits)),
                None => self.graph.copy(&part_of(work.inputs[0].1)?, &part_of(to)?),
            }
        }
        Ok(())
    }

    /// Launches the kernel of `group`, which is named after the operation of `node`.
    fn launch(&mut self, group: &Group<'_>, node: NodeId, batch: Batch<'_>) -> Result<()> {
        let origin = &self.context.flow.nodes[node].origin;
        let mut arrays = Vec::new();
        for buffer in group.arguments() {
            let elements = write::elements(self.context, buffer, batch);
            arrays.extend(self.pieces(buffer, elements).map_err(|error| origin.blame(error))?);
        }
        let Written { kernel, counters } =
            write::kernel(self.context, group, batch).map_err(|error| origin.blame(error))?;
        // All that keeps a kernel within its memory is that its arrays have these sizes.
        let sizes = arrays.iter().map(|it| it.value_type().size_in_bytes() as u64);
        assert!(sizes.eq(kernel.array_bytes()), "a kernel's arrays are those that it declares");

        let grid = kernel.grid();
        let position = *self.kernels.entry(kernel).or_insert_with(|| {
            self.kernel_names.push(origin.name.to_string());
            self.kernel_names.len() - 1
        });
        let first_row = batch.map(|(_, rows)| Symbol::constant(rows.start as i128));
        let counters = counters.iter().map(|counter| &self.counters[counter]);
        let scalars = first_row.iter().chain(counters).map(Arg::Symbol);
        self.graph.launch(position, grid, arrays.iter().map(Arg::Array).chain(scalars));
        Ok(())
    }

    /// The views that a [`Binding`] of these `elements` of `buffer` takes.
    fn pieces(&self, buffer: BufferId, elements: Range<usize>) -> Result<Vec<Value>> {
        let Context { flow, program, .. } = self.context;
        let device = &flow.device;
        let tensor = program.buffers[buffer].tensor;
        let value = self.values[&buffer].slice(elements.clone())?;
        let ranges = || Binding::ranges(device, tensor.dtype, elements.len());
        ensure!(
            ranges().nth(device.max_bindings).is_none(),
            LimitExceeded,
            "an array of {} does not fit the device's {} bindings of {} bytes",
            value.value_type(),
            device.max_bindings,
            device.max_binding_bytes
        );
        let parts = value.view(storage_dtype(real_dtype(tensor.dtype)))?;
        ranges().map(|range| parts.slice(range)).collect()
    }
}

/// The element of a splat.
fn scalar_of(tensor: Tensor, bits: [u64; 2]) -> Scalar {
    let part_bytes = real_dtype(tensor.dtype).size();
    // A signed 4-bit integer is stored without the copies of its sign.
    let mask = if tensor.dtype == DType::I4 { 0xf } else { u64::MAX };
    let bytes = bits.iter().flat_map(|it| (it & mask).to_le_bytes().into_iter().take(part_bytes));
    let bytes: Vec<_> = bytes.take(tensor.dtype.size()).collect();
    Scalar::from_bytes(tensor.dtype, &bytes).expect("the bytes have the dtype's size")
}
