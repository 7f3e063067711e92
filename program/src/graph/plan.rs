//! A graph's memory plan, in a form for people and tools to read.
//!
//! A [`Plan`] is a copy that is made on request. Nothing runs from it, so its fields can be public.

use std::fmt;
use std::ops::RangeInclusive;

use ebbtide_runtime_core::Bytes;
use ebbtide_runtime_core::executable::MemoryNeeds;

use crate::{PlannedGraph, ValueType};

/// Where each value of a graph lies, and when. It displays as a table.
#[derive(Clone, Debug)]
pub struct Plan {
    name: String,
    /// A line of the table for each node.
    nodes: Vec<String>,
    values: Vec<PlannedValue>,
    needs: MemoryNeeds,
}

/// One value of a [`Plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedValue {
    /// The value's number, in the order of declaration. Tables and errors write it as in `%3`.
    pub index: usize,
    /// The value's dtype and shape.
    pub value_type: ValueType,
    /// The nodes during which no other value uses this one's memory.
    pub nodes: RangeInclusive<usize>,
    /// The buffer that the value lies in.
    pub buffer: PlannedBuffer,
    /// Where in that buffer the value begins, in bytes.
    pub offset: u64,
}

/// A buffer of one execution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PlannedBuffer {
    /// The input with this index.
    Input(usize),
    /// The output with this index, which has a new buffer and not a donated input's.
    Output(usize),
    /// The block of memory that each execution takes for its temporaries.
    Scratch,
    /// The executable's constants, which all executions share.
    Constants,
    /// The held array with this index.
    Held(usize),
}

impl Plan {
    pub(super) fn new(graph: &PlannedGraph) -> Self {
        let PlannedGraph { body, kernels, layout, .. } = graph;
        let nodes = body.nodes.iter().enumerate().map(|(index, node)| {
            let values: Vec<_> = node.views().map(|view| format!(" %{}", view.storage)).collect();
            node.label(index, kernels) + ":" + &values.join(",")
        });
        let values = body.storages.iter().enumerate().filter_map(|(index, storage)| {
            let location = layout.locations[index]?;
            Some(PlannedValue {
                index,
                value_type: storage.value_type().clone(),
                nodes: location.lifetime.first..=location.lifetime.last,
                buffer: location.buffer,
                offset: location.offset,
            })
        });
        Self {
            name: body.name.clone(),
            nodes: nodes.collect(),
            values: values.collect(),
            needs: layout.needs,
        }
    }

    /// The values that have memory.
    ///
    /// There may be more than the graph declared. A result that is not a whole temporary or donated
    /// parameter of its own is copied to a new value, by a node that follows the graph's own.
    pub fn values(&self) -> &[PlannedValue] {
        &self.values
    }

    /// The most bytes that are live during any one node. No plan for these lifetimes can have a
    /// lower peak.
    pub fn live_bytes(&self) -> u64 {
        // For each node, how many more bytes are live during it than during the node before.
        let mut changes = vec![0i128; self.nodes.len() + 2];
        for value in &self.values {
            changes[*value.nodes.start()] += value.value_type.size_in_bytes() as i128;
            changes[value.nodes.end() + 1] -= value.value_type.size_in_bytes() as i128;
        }
        let sums = changes.into_iter().scan(0, |sum, change| {
            *sum += change;
            Some(*sum)
        });
        sums.max().unwrap_or(0).try_into().unwrap_or(u64::MAX)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peak = Bytes(self.needs.peak_bytes());
        let live = Bytes(self.live_bytes());
        let inputs = Bytes(self.needs.argument_bytes);
        let outputs = Bytes(self.needs.output_bytes);
        let aliased = Bytes(self.needs.alias_bytes);
        let scratch = Bytes(self.needs.temp_bytes);
        let constants = Bytes(self.needs.constant_bytes);
        writeln!(f, "graph `{}`: peak {peak}, with at most {live} live at once", self.name)?;
        writeln!(
            f,
            "inputs {inputs}, outputs {outputs} ({aliased} of that in donated inputs), scratch \
             {scratch}, constants {constants}\n"
        )?;
        self.nodes.iter().try_for_each(|node| writeln!(f, "{node}"))?;
        write!(f, "\n{:<8}{:<24}{:<14}place", "value", "type", "nodes")?;
        for PlannedValue { index, value_type, nodes, buffer, offset } in &self.values {
            let nodes = format!("{} to {}", nodes.start(), nodes.end());
            write!(f, "\n%{index:<7}{:<23} {nodes:<13} ", value_type.to_string())?;
            match buffer {
                PlannedBuffer::Input(index) => write!(f, "input {index}"),
                PlannedBuffer::Output(index) => write!(f, "output {index}"),
                PlannedBuffer::Scratch => f.write_str("scratch"),
                PlannedBuffer::Constants => f.write_str("constants"),
                PlannedBuffer::Held(index) => write!(f, "held array {index}"),
            }?;
            if *offset > 0 {
                write!(f, " + {offset}")?;
            }
        }
        Ok(())
    }
}
