//! Turns a fused dataflow into a graph: a buffer for each stored tensor, and the graph's nodes.
//!
//! Tensors never change, and a graph's values do. An update or a loop takes over the buffer of its
//! operand if nothing else needs that, and otherwise works on a copy. The graph's own planner then
//! lets buffers share memory.

mod launch;

use std::collections::HashMap;

use ebbtide_kernel::Kernel;
use ebbtide_program::{Graph, Scalar, Symbol, Value, ValueType};
use ebbtide_runtime_core::Result;

use self::launch::Output;
use crate::Lowered;
use crate::flow::{BlockId, Dataflow, HostCall, Kind, Loop, NodeId, Region, Slot, TOP, Tensor};
use crate::fuse::{Fusion, Role};
use crate::import::{Interface, Port};
use crate::number::real_dtype;

/// The memory of a tensor, as a value of the graph that has one axis.
#[derive(Clone)]
struct Buffer {
    /// It tells buffers apart.
    id: usize,
    value: Value,
    kind: BufferKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum BufferKind {
    /// A constant, or a parameter that is not donated.
    ReadOnly,
    Donated,
    Temporary,
}

/// A buffer that a block's result has to end up in.
struct Destination {
    buffer: Buffer,
    /// The carried value that is in the buffer when the block starts.
    occupant: Option<Slot>,
}

struct Emitter<'a> {
    flow: &'a Dataflow,
    fusion: &'a Fusion<'a>,
    graph: Graph,
    /// The position of each distinct kernel, and the name of the kernel at each position.
    kernels: HashMap<Kernel, usize>,
    kernel_names: Vec<String>,
    /// The buffer of each tensor, until another tensor takes it over.
    buffers: HashMap<Slot, Buffer>,
    buffer_count: usize,
    destinations: HashMap<Slot, Destination>,
    /// The index of each counted loop, by its counter's node.
    counters: HashMap<NodeId, Symbol>,
}

pub(crate) fn graph(
    flow: &Dataflow,
    fusion: &Fusion<'_>,
    interface: &Interface,
) -> Result<Lowered> {
    let mut emitter = Emitter {
        flow,
        fusion,
        graph: Graph::new(&interface.name),
        kernels: HashMap::new(),
        kernel_names: Vec::new(),
        buffers: HashMap::new(),
        buffer_count: 0,
        destinations: HashMap::new(),
        counters: HashMap::new(),
    };
    interface.parameters.iter().try_for_each(|port| emitter.parameter(port))?;
    emitter.block(TOP)?;
    for port in &interface.results {
        let value = emitter.whole((!port.is_token).then_some(port.tensor))?;
        emitter.graph.result(&value);
    }
    let mut kernels: Vec<_> = emitter.kernels.into_iter().collect();
    kernels.sort_by_key(|(_, position)| *position);
    let kernels = emitter.kernel_names.into_iter().zip(kernels.into_iter().map(|it| it.0));
    Ok(Lowered { graph: emitter.graph, kernels: kernels.collect() })
}

impl Emitter<'_> {
    fn parameter(&mut self, &Port { tensor, is_token, is_donated }: &Port) -> Result<()> {
        if is_token {
            self.graph.parameter(ValueType::token());
            return Ok(());
        }
        let value = self.graph.parameter(ValueType::new(tensor.dtype, self.flow.dims(tensor))?);
        if is_donated {
            self.graph.donate(&value)?;
        }
        let kind = if is_donated { BufferKind::Donated } else { BufferKind::ReadOnly };
        let buffer = self.register(value.reshape([self.flow.count(tensor)])?, kind);
        self.buffers.insert(tensor.slot, buffer);
        Ok(())
    }

    fn register(&mut self, value: Value, kind: BufferKind) -> Buffer {
        self.buffer_count += 1;
        Buffer { id: self.buffer_count, value, kind }
    }

    /// A new buffer that suits `tensor`, with any contents.
    fn allocate(&mut self, tensor: Tensor) -> Result<Buffer> {
        let value = self.graph.temporary(ValueType::new(tensor.dtype, [self.flow.count(tensor)])?);
        Ok(self.register(value, BufferKind::Temporary))
    }

    /// A buffer to read `tensor` from.
    fn readable(&mut self, tensor: Tensor) -> Result<Buffer> {
        if let Some(buffer) = self.buffers.get(&tensor.slot) {
            return Ok(buffer.clone());
        }
        self.copy_of(tensor)
    }

    /// `tensor` as a value that has its shape, or else a token.
    fn whole(&mut self, tensor: Option<Tensor>) -> Result<Value> {
        match tensor {
            Some(tensor) => self.readable(tensor)?.value.reshape(self.flow.dims(tensor)),
            None => Ok(self.graph.temporary(ValueType::token())),
        }
    }

    fn copy_of(&mut self, tensor: Tensor) -> Result<Buffer> {
        let buffer = self.allocate(tensor)?;
        self.write(tensor, &buffer);
        Ok(buffer)
    }

    /// Puts the elements of `tensor` into `buffer`, unless they are there.
    fn write(&mut self, tensor: Tensor, buffer: &Buffer) {
        if self.flow.count(tensor) == 0 {
            return;
        }
        if let Some(bits) = self.flow.splat_bits(tensor) {
            self.graph.fill(&buffer.value, scalar_of(tensor, bits));
        } else if let Some(source) = self.buffers.get(&tensor.slot).filter(|it| it.id != buffer.id)
        {
            self.graph.copy(&source.value, &buffer.value);
        }
    }

    /// The buffer of `slot`, if the node `user` may overwrite it.
    fn spare(&self, slot: Slot, user: NodeId) -> Option<&Buffer> {
        let nodes = &self.flow.nodes;
        // A tensor from outside the block may be needed again in the next iteration.
        let is_local = nodes[slot.node].block == nodes[user].block;
        let buffer = self.buffers.get(&slot).filter(|it| it.kind != BufferKind::ReadOnly);
        buffer.filter(|_| is_local && self.fusion.is_last_use(slot, user))
    }

    /// A buffer that holds `tensor`, and that the node `user` may overwrite.
    fn writable(&mut self, tensor: Tensor, user: NodeId) -> Result<Buffer> {
        let Some(buffer) = self.spare(tensor.slot, user).cloned() else {
            return self.copy_of(tensor);
        };
        self.buffers.remove(&tensor.slot);
        Ok(buffer)
    }

    /// Where a formula's result is written. That is its destination if it can be, which saves a
    /// copy, or else the buffer of a donated input, which saves memory.
    fn output_for(&mut self, tensor: Tensor) -> Result<Output> {
        let node = tensor.slot.node;
        let destination = self.destinations.remove(&tensor.slot);
        if let Some(Destination { buffer, occupant }) = &destination
            && occupant.is_none_or(|it| {
                self.fusion.is_unused_from(it, node) && self.buffers.remove(&it).is_some()
            })
        {
            return Ok(Output { tensor, buffer: buffer.clone(), replaced: None });
        }
        let is_wanted = |buffer: &Buffer| match &destination {
            Some(destination) => destination.buffer.id == buffer.id,
            None => buffer.kind == BufferKind::Donated,
        };
        let replaced = self.fusion.inputs_read_in_place(node).into_iter().find(|&slot| {
            self.flow.tensor(slot).dtype == tensor.dtype
                && self.spare(slot, node).is_some_and(is_wanted)
        });
        let buffer = match replaced.and_then(|slot| self.buffers.remove(&slot)) {
            Some(buffer) => buffer,
            None => self.allocate(tensor)?,
        };
        Ok(Output { tensor, buffer, replaced })
    }

    fn block(&mut self, block: BlockId) -> Result<()> {
        let flow = self.flow;
        for &id in &flow.blocks[block].nodes {
            if self.fusion.role(id) == Role::Stored {
                self.node(id).map_err(|error| flow.nodes[id].origin.blame(error))?;
            }
        }
        Ok(())
    }

    fn node(&mut self, id: NodeId) -> Result<()> {
        let node = &self.flow.nodes[id];
        let mut results = node.results.clone();
        let buffers = match &node.kind {
            Kind::Input | Kind::Counter(_) | Kind::Argument | Kind::Blank | Kind::Splat(_) => {
                return Ok(());
            }
            Kind::Constant(array) => {
                let value = self.graph.constant(array.clone());
                vec![self.register(value, BufferKind::ReadOnly)]
            }
            Kind::Formula(..) => {
                results.retain(|it| self.fusion.is_used(it.slot));
                let outputs = results.iter().map(|&it| self.output_for(it));
                let outputs = outputs.collect::<Result<_>>()?;
                self.launch(id, outputs)?
            }
            Kind::Update { targets, .. } => {
                let mut outputs = Vec::new();
                for (&target, &tensor) in targets.iter().zip(&results) {
                    outputs.push(Output {
                        tensor,
                        buffer: self.writable(target, id)?,
                        replaced: None,
                    });
                }
                self.launch(id, outputs)?
            }
            Kind::Loop(it) => self.repeat(id, it)?,
            Kind::Branch { selector, cases } => self.branch(*selector, cases, &results)?,
            Kind::Host { call, operands } => self.call_host(*call, operands, &results)?,
        };
        self.buffers.extend(results.iter().map(|it| it.slot).zip(buffers));
        Ok(())
    }

    fn repeat(&mut self, id: NodeId, it: &Loop) -> Result<Vec<Buffer>> {
        let buffers =
            it.inits.iter().map(|&init| self.writable(init, id)).collect::<Result<Vec<_>>>()?;
        self.buffers.extend(it.carried.iter().map(|it| it.slot).zip(buffers.clone()));
        match it.counter.map(|node| (node, &self.flow.nodes[node].kind)) {
            Some((node, &Kind::Counter(count))) => {
                let index = self.graph.begin_repeat(&Symbol::constant(count as i128));
                self.counters.insert(node, index);
            }
            _ => self.graph.begin_while(&buffers[0].value),
        }
        self.region(&it.body, &buffers, &it.carried)?;
        self.graph.end();
        Ok(buffers)
    }

    fn branch(
        &mut self,
        selector: Tensor,
        cases: &[Region],
        results: &[Tensor],
    ) -> Result<Vec<Buffer>> {
        let selector = self.readable(selector)?;
        let buffers = results.iter().map(|&it| self.allocate(it)).collect::<Result<Vec<_>>>()?;
        self.graph.begin_branch(&selector.value);
        for (number, case) in cases.iter().enumerate() {
            if number > 0 {
                self.graph.next_case();
            }
            self.region(case, &buffers, &[])?;
        }
        self.graph.end();
        Ok(buffers)
    }

    /// Adds the nodes of `region`, and leaves its results in `buffers`. If it is a loop's body,
    /// those start with the values `carried` in them.
    fn region(&mut self, region: &Region, buffers: &[Buffer], carried: &[Tensor]) -> Result<()> {
        for (position, (result, buffer)) in region.results.iter().zip(buffers).enumerate() {
            if self.flow.nodes[result.slot.node].block == region.block {
                let occupant = carried.get(position).map(|it| it.slot);
                self.destinations
                    .insert(result.slot, Destination { buffer: buffer.clone(), occupant });
            }
        }
        self.block(region.block)?;

        // A result that lies in another's destination is moved aside before that is overwritten.
        let positions: HashMap<_, _> = buffers.iter().map(|it| it.id).zip(0usize..).collect();
        for (position, &result) in region.results.iter().enumerate() {
            let lies_in = self.buffers.get(&result.slot).and_then(|it| positions.get(&it.id));
            if lies_in.is_some_and(|&it| it != position && region.results[it].slot != result.slot) {
                let aside = self.copy_of(result)?;
                self.buffers.insert(result.slot, aside);
            }
        }
        region.results.iter().zip(buffers).for_each(|(&result, buffer)| self.write(result, buffer));
        Ok(())
    }

    fn call_host(
        &mut self,
        call: HostCall,
        operands: &[Option<Tensor>],
        results: &[Tensor],
    ) -> Result<Vec<Buffer>> {
        let operands = operands.iter().map(|&it| self.whole(it)).collect::<Result<Vec<_>>>()?;
        let buffers = results.iter().map(|&it| self.allocate(it)).collect::<Result<Vec<_>>>()?;
        let shaped = |(buffer, &it): (&Buffer, &Tensor)| buffer.value.reshape(self.flow.dims(it));
        let results = buffers.iter().zip(results).map(shaped).collect::<Result<Vec<_>>>()?;
        match call {
            HostCall::Send(channel) => self.graph.send(channel, &operands[0]),
            HostCall::Recv(channel) => self.graph.recv(channel, &results[0]),
            HostCall::Indexed(position) => self.graph.call(position, &operands, &results),
        }
        Ok(buffers)
    }
}

/// The element of a splat.
fn scalar_of(tensor: Tensor, bits: [u64; 2]) -> Scalar {
    let part_bytes = real_dtype(tensor.dtype).size();
    // A signed 4-bit integer is stored without the copies of its sign.
    let mask = if tensor.dtype == ebbtide_kernel::DType::I4 { 0xf } else { u64::MAX };
    let bytes = bits.iter().flat_map(|it| (it & mask).to_le_bytes().into_iter().take(part_bytes));
    let bytes: Vec<_> = bytes.take(tensor.dtype.size()).collect();
    Scalar::from_bytes(tensor.dtype, &bytes).expect("the bytes have the dtype's size")
}
