//! Writes the kernel of one stored formula or update, and adds its launch to the graph.

use ebbtide_kernel::{Builder, Kernel, Launch, Target, storage_dtype};
use ebbtide_program::{Arg, Value};
use ebbtide_runtime_core::{Result, ensure};

use super::{Buffer, Emitter};
use crate::flow::{Binding, Bound, Code, Index, Kind, NodeId, Slot, Tensor, count_of};
use crate::number::real_dtype;

/// The least length, and the least number, of the rows that a C kernel takes as its items.
const MIN_ROWS: usize = 8;

/// A result of a kernel, and where it goes.
pub(super) struct Output {
    pub(super) tensor: Tensor,
    pub(super) buffer: Buffer,
    /// The input that the buffer holds at first, if the kernel reads that too.
    pub(super) replaced: Option<Slot>,
}

impl Emitter<'_> {
    /// Launches the kernel of `node`, and returns the buffers of its `outputs`.
    pub(super) fn launch(&mut self, node: NodeId, outputs: Vec<Output>) -> Result<Vec<Buffer>> {
        if outputs.is_empty() {
            return Ok(Vec::new());
        }
        let mut inputs = self.fusion.inputs(node);
        inputs.retain(|&slot| outputs.iter().all(|output| output.replaced != Some(slot)));
        let inputs = inputs.into_iter().map(|slot| self.flow.tensor(slot));
        let (counters, inputs): (Vec<_>, Vec<_>) =
            inputs.partition(|it| self.counters.contains_key(&it.slot.node));
        let mut arrays = Vec::new();
        for &input in &inputs {
            let buffer = self.readable(input)?;
            arrays.extend(self.pieces(input, &buffer)?);
        }
        for output in &outputs {
            arrays.extend(self.pieces(output.tensor, &output.buffer)?);
        }

        let kernel = self.write_kernel(node, &inputs, &counters, &outputs)?;
        // All that keeps a kernel within its memory is that its arrays have these sizes.
        let sizes = arrays.iter().map(|it| it.value_type().size_in_bytes() as u64);
        assert!(sizes.eq(kernel.array_bytes()), "a kernel's arrays are those that it declares");

        let grid = kernel.grid();
        let position = *self.kernels.entry(kernel).or_insert_with(|| {
            self.kernel_names.push(self.flow.nodes[node].origin.name.to_string());
            self.kernel_names.len() - 1
        });
        let scalars = counters.iter().map(|it| Arg::Symbol(&self.counters[&it.slot.node]));
        self.graph.launch(position, grid, arrays.iter().map(Arg::Array).chain(scalars));
        Ok(outputs.into_iter().map(|output| output.buffer).collect())
    }

    /// The views of `buffer` that a [`Binding`] of `tensor` takes.
    fn pieces(&self, tensor: Tensor, buffer: &Buffer) -> Result<Vec<Value>> {
        let device = &self.flow.device;
        let ranges = || Binding::ranges(device, tensor.dtype, self.flow.count(tensor));
        ensure!(
            ranges().nth(device.max_bindings).is_none(),
            LimitExceeded,
            "an array of {} does not fit the device's {} bindings of {} bytes",
            buffer.value.value_type(),
            device.max_bindings,
            device.max_binding_bytes
        );
        let parts = buffer.value.view(storage_dtype(real_dtype(tensor.dtype)))?;
        ranges().map(|range| parts.slice(range)).collect()
    }

    fn write_kernel(
        &self,
        node: NodeId,
        inputs: &[Tensor],
        counters: &[Tensor],
        outputs: &[Output],
    ) -> Result<Kernel> {
        let flow = self.flow;
        let kind = &flow.nodes[node].kind;
        let dims = match kind {
            Kind::Update { items, .. } => items.clone(),
            _ => flow.dims(outputs[0].tensor),
        };
        let row_length = self.row_length(&dims);
        let outer_dims = &dims[..dims.len() - usize::from(row_length.is_some())];
        let builder = Builder::new(flow.device.target, Launch::Items(count_of(outer_dims) as u64));
        {
            let code = Code::new(&builder, flow);
            for &input in inputs {
                let binding = Binding::input(&code, input.dtype, flow.count(input));
                code.bind(input.slot, Bound::Memory(binding));
            }
            let mut targets = Vec::new();
            for &Output { tensor, replaced, .. } in outputs {
                let binding = Binding::output(&code, tensor.dtype, flow.count(tensor));
                if let Some(slot) = replaced {
                    code.bind(slot, Bound::Memory(binding.clone()));
                }
                targets.push(binding);
            }
            for counter in counters {
                let Kind::Counter(count) = flow.nodes[counter.slot.node].kind else { continue };
                // Clamping tells the builder the range, which saves the guards of loads.
                let index = builder.scalar(counter.dtype).clamp(0, count - 1);
                code.bind(counter.slot, Bound::Scalar(index.into()));
            }

            let outer = Index::from_flat(builder.item(), outer_dims);
            code.for_each(row_length.as_slice(), &|column| {
                let index = Index {
                    axes: [&outer.axes, column].concat(),
                    flat: row_length.map_or(outer.flat, |length| outer.flat * length + column[0]),
                };
                if let Kind::Update { body, .. } = kind {
                    return body(&code, &index, &targets);
                }
                let numbers = code.evaluate(node, &index);
                for (output, target) in outputs.iter().zip(&targets) {
                    target.store(index.flat, numbers[output.tensor.slot.result]);
                }
            });
        }
        builder.finish()
    }

    /// The length of the last axis, if each item should be a whole row. A C compiler can vectorise
    /// the loop over a row, but not one that divides to find each element's axes.
    fn row_length(&self, dims: &[usize]) -> Option<usize> {
        let (&length, outer) = dims.split_last()?;
        let is_worth_it = length >= MIN_ROWS && count_of(outer) >= MIN_ROWS;
        (self.flow.device.target == Target::C && is_worth_it).then_some(length)
    }
}
