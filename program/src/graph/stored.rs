//! The stored form of a graph's kernels, values and nodes.
//!
//! `docs/executables.md` specifies it, and any change to the bytes needs a new format version. The
//! readers here only decode. What they return is checked afterwards, as a graph that was just built
//! would be.
//!
//! Version 2 only adds choices to version 1, so one reader serves both.

use std::sync::Arc;

use ebbtide_runtime_core::executable::Bounds;
use ebbtide_runtime_core::wire::{self, Reader, Wire, Writer, malformed};

use super::body::{Body, Motion, Node, Operand, Shift, Storage, Variable, View};
use crate::{CompiledKernel, ErrorKind, HostArray, Result};

/// Stands first in a view that varies, where any other view has the index of its storage.
const VARYING_VIEW: u64 = u64::MAX;

impl Body {
    /// The oldest format version that can store the body, which has been checked.
    pub(super) fn format_version(&self) -> u64 {
        let is_old_view = |view: &View| {
            let own_dtype = self.storages[view.storage].value_type().dtype();
            view.motion.is_none() && view.value_type.dtype() == own_dtype
        };
        let is_old_node = |node: &Node| match node {
            Node::Launch { counts, args, .. } => {
                counts.is_empty()
                    && !args
                        .iter()
                        .any(|arg| matches!(arg, Operand::Symbol(_) | Operand::Struct(_)))
            }
            Node::Copy { .. }
            | Node::Fill { .. }
            | Node::Send { .. }
            | Node::Recv { .. }
            | Node::Call { .. }
            | Node::Output { .. } => true,
            _ => false,
        };
        let is_old = self.variables.is_empty()
            && !self.storages.iter().any(|storage| matches!(storage, Storage::Held { .. }))
            && self.nodes.iter().all(is_old_node)
            && self.nodes.iter().flat_map(Node::views).chain(&self.results).all(is_old_view);
        if is_old { 1 } else { 2 }
    }
}

// Hidden because this encoding is only a part of a stored program, and changes with its version.
#[doc(hidden)]
impl Wire for CompiledKernel {
    fn write(&self, out: &mut Writer) {
        // A kernel with no binary is written for a fingerprint, and never reaches a file.
        let binary = self.binary().map(Arc::as_ref).unwrap_or_default();
        out.put(&self.signature).put(&self.may_overlap).bytes(binary);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        let signature = input.get()?;
        let may_overlap = input.get()?;
        Ok(Self { may_overlap, ..Self::new(wire::share(input.bytes()?)?, signature) })
    }
}

impl Wire for Body {
    fn write(&self, out: &mut Writer) {
        out.put(&self.name).put(&self.storages).put(&self.nodes).put(&self.results);
        // A body is the last part of a stored graph, so its reader can tell if this is left out.
        if !self.variables.is_empty() {
            out.put(&self.variables);
        }
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            name: input.get()?,
            storages: input.get()?,
            nodes: input.get()?,
            results: input.get()?,
            variables: if input.0.is_empty() { Vec::new() } else { input.get()? },
        })
    }
}

impl Wire for Variable {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Integer(Bounds { least, most }) => {
                out.tag(0).put(&least.cast_unsigned()).put(&most.cast_unsigned())
            }
            Self::Typed(dtype) => out.tag(1).put(dtype),
            Self::Index => out.tag(2),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(match input.tag("kind of variable", 3)? {
            0 => Self::Integer(Bounds {
                least: input.get::<u64>()?.cast_signed(),
                most: input.get::<u64>()?.cast_signed(),
            }),
            1 => Self::Typed(input.get()?),
            _ => Self::Index,
        })
    }
}

impl Wire for Storage {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Parameter { value_type, donated } => out.tag(0).put(value_type).put(donated),
            Self::Constant(array) => out.tag(1).put(array.value_type()).bytes(array.as_bytes()),
            Self::Temporary(value_type) => out.tag(2).put(value_type),
            Self::Held { value_type, writable } => out.tag(3).put(value_type).put(writable),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        let kind = input.tag("kind of value", 4)?;
        let value_type = input.get()?;
        Ok(match kind {
            0 => Self::Parameter { value_type, donated: input.get()? },
            1 => match HostArray::from_bytes(value_type, input.bytes()?) {
                Ok(array) => Self::Constant(Arc::new(array)),
                // A lack of memory is the one failure here that is not the file's fault.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => return Err(error),
                Err(error) => return Err(malformed(error)),
            },
            2 => Self::Temporary(value_type),
            _ => Self::Held { value_type, writable: input.get()? },
        })
    }
}

impl Wire for View {
    fn write(&self, out: &mut Writer) {
        if let Some(motion) = &self.motion {
            out.tag(VARYING_VIEW).put(&motion.shifts).put(&motion.rows);
        }
        out.put(&self.storage).put(&self.offset).put(&self.value_type);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        let mut motion = None;
        if let Some(rest) = input.0.strip_prefix(&VARYING_VIEW.to_le_bytes()) {
            input.0 = rest;
            motion = Some(Box::new(Motion { shifts: input.get()?, rows: input.get()? }));
        }
        Ok(Self { storage: input.get()?, offset: input.get()?, value_type: input.get()?, motion })
    }
}

impl Wire for Shift {
    fn write(&self, out: &mut Writer) {
        out.put(&self.rows).put(&self.row_bytes);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { rows: input.get()?, row_bytes: input.get()? })
    }
}

impl Wire for Operand {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Array(view) => out.tag(0).put(view),
            Self::Scalar(value) => out.tag(1).put(value),
            Self::Symbol(formula) => out.tag(2).put(formula),
            Self::Struct(bytes) => out.tag(3).bytes(bytes),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        match input.tag("kind of argument", 4)? {
            0 => input.get().map(Self::Array),
            1 => input.get().map(Self::Scalar),
            2 => input.get().map(Self::Symbol),
            _ => input.bytes().map(|bytes| Self::Struct(bytes.to_vec())),
        }
    }
}

impl Wire for Node {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Launch { kernel, grid, counts, args } if counts.is_empty() => {
                out.tag(0).put(kernel).put(grid).put(args)
            }
            Self::Copy { src, dst } => out.tag(1).put(src).put(dst),
            Self::Fill { dst, value } => out.tag(2).put(dst).put(value),
            Self::Send { channel, src } => out.tag(3).put(channel).put(src),
            Self::Recv { channel, dst } => out.tag(4).put(channel).put(dst),
            Self::Call { callback, operands, results } => {
                out.tag(5).put(callback).put(operands).put(results)
            }
            Self::Output { id, operands } => out.tag(6).put(id).put(operands),
            Self::Launch { kernel, grid, counts, args } => {
                out.tag(7).put(kernel).put(grid).put(counts).put(args)
            }
            Self::Repeat { count, index, outer_values } => {
                out.tag(8).put(count).put(index).put(outer_values)
            }
            Self::While { flag, outer_values } => out.tag(9).put(flag).put(outer_values),
            Self::Branch { selector } => out.tag(10).put(selector),
            Self::NextCase => out.tag(11),
            Self::End => out.tag(12),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(match input.tag("kind of node", 13)? {
            kind @ (0 | 7) => Self::Launch {
                kernel: input.get()?,
                grid: input.get()?,
                counts: if kind == 0 { Vec::new() } else { input.get()? },
                args: input.get()?,
            },
            1 => Self::Copy { src: input.get()?, dst: input.get()? },
            2 => Self::Fill { dst: input.get()?, value: input.get()? },
            3 => Self::Send { channel: input.get()?, src: input.get()? },
            4 => Self::Recv { channel: input.get()?, dst: input.get()? },
            5 => {
                Self::Call { callback: input.get()?, operands: input.get()?, results: input.get()? }
            }
            6 => Self::Output { id: input.get()?, operands: input.get()? },
            8 => Self::Repeat {
                count: input.get()?,
                index: input.get()?,
                outer_values: input.get()?,
            },
            9 => Self::While { flag: input.get()?, outer_values: input.get()? },
            10 => Self::Branch { selector: input.get()? },
            11 => Self::NextCase,
            _ => Self::End,
        })
    }
}
