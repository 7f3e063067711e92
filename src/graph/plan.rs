//! A compiled graph's memory plan, for people to read.

use std::fmt;
use std::ops::RangeInclusive;

use super::body::Body;
use super::memory::Memory;
use crate::kernel::Portable;
use crate::{Bytes, MemoryNeeds, ValueType};

/// Where each value of a graph lies, and when. It displays as a table.
#[derive(Clone, Debug)]
pub struct Plan {
    name: String,
    nodes: Vec<String>,
    values: Vec<PlannedValue>,
    needs: MemoryNeeds,
}

/// One value of a [`Plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedValue {
    /// Its number among the graph's values, which is written `%3`.
    pub index: usize,
    /// Its type.
    pub value_type: ValueType,
    /// The nodes during which its memory is its own.
    pub nodes: RangeInclusive<usize>,
    /// The buffer that it lies in.
    pub buffer: PlannedBuffer,
    /// Its first byte there.
    pub offset: u64,
}

/// A buffer of one execution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PlannedBuffer {
    /// The input with this index.
    Input(usize),
    /// The fresh output with this index.
    Output(usize),
    /// The memory for temporaries.
    Scratch,
    /// The executable's constants.
    Constants,
}

impl Plan {
    pub(super) fn new(body: &Body, kernels: &[Portable], memory: &Memory) -> Self {
        let nodes = body.nodes.iter().enumerate().map(|(index, node)| {
            let values: Vec<_> = node.views().map(|view| format!(" %{}", view.storage)).collect();
            node.label(index, kernels) + ":" + &values.join(",")
        });
        let values = body.storages.iter().zip(&memory.homes).enumerate();
        let values = values.filter_map(|(index, (storage, home))| {
            let (home, value_type) = (home.as_ref()?, storage.value_type().clone());
            let nodes = home.life.first..=home.life.last;
            Some(PlannedValue {
                index,
                value_type,
                nodes,
                buffer: home.buffer,
                offset: home.offset,
            })
        });
        Self {
            name: body.name.clone(),
            nodes: nodes.collect(),
            values: values.collect(),
            needs: memory.needs,
        }
    }

    /// The values that have memory. A result that cannot be an output where it lies is copied to one
    /// more value, by a node after the graph's own.
    pub fn values(&self) -> &[PlannedValue] {
        &self.values
    }

    /// The largest sum of the values that are live at once, which no plan's peak can be under.
    pub fn live_bytes(&self) -> u64 {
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
        let MemoryNeeds {
            argument_bytes,
            output_bytes,
            alias_bytes,
            temp_bytes,
            constant_bytes,
            ..
        } = self.needs;
        let [peak, live, inputs, outputs, aliased, scratch, constants] = [
            self.needs.peak_bytes(),
            self.live_bytes(),
            argument_bytes,
            output_bytes,
            alias_bytes,
            temp_bytes,
            constant_bytes,
        ]
        .map(Bytes);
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
            }?;
            if *offset > 0 {
                write!(f, " + {offset}")?;
            }
        }
        Ok(())
    }
}
