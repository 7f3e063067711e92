//! The stored form of a graph's kernels, values and nodes.
//!
//! `docs/executables.md` specifies it, and any change to the bytes needs a new format version. The
//! readers here only decode. What they return is checked afterwards, as a graph that was just built
//! would be.

use std::sync::Arc;

use ebbtide_runtime_core::wire::{self, Reader, Wire, Writer, malformed};

use super::body::{Body, Node, Operand, Storage, View};
use crate::{CompiledKernel, ErrorKind, HostArray, Result};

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
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            name: input.get()?,
            storages: input.get()?,
            nodes: input.get()?,
            results: input.get()?,
        })
    }
}

impl Wire for Storage {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Parameter { value_type, donated } => out.tag(0).put(value_type).put(donated),
            Self::Constant(array) => out.tag(1).put(array.value_type()).bytes(array.as_bytes()),
            Self::Temporary(value_type) => out.tag(2).put(value_type),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        let kind = input.tag("kind of value", 3)?;
        let value_type = input.get()?;
        Ok(match kind {
            0 => Self::Parameter { value_type, donated: input.get()? },
            1 => match HostArray::from_bytes(value_type, input.bytes()?) {
                Ok(array) => Self::Constant(Arc::new(array)),
                // A lack of memory is the one failure here that is not the file's fault.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => return Err(error),
                Err(error) => return Err(malformed(error)),
            },
            _ => Self::Temporary(value_type),
        })
    }
}

impl Wire for View {
    fn write(&self, out: &mut Writer) {
        out.put(&self.storage).put(&self.offset).put(&self.value_type);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { storage: input.get()?, offset: input.get()?, value_type: input.get()? })
    }
}

impl Wire for Operand {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Array(view) => out.tag(0).put(view),
            Self::Scalar(value) => out.tag(1).put(value),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        match input.tag("kind of argument", 2)? {
            0 => input.get().map(Self::Array),
            _ => input.get().map(Self::Scalar),
        }
    }
}

impl Wire for Node {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Launch { kernel, grid, args } => out.tag(0).put(kernel).put(grid).put(args),
            Self::Copy { src, dst } => out.tag(1).put(src).put(dst),
            Self::Fill { dst, value } => out.tag(2).put(dst).put(value),
            Self::Send { channel, src } => out.tag(3).put(channel).put(src),
            Self::Recv { channel, dst } => out.tag(4).put(channel).put(dst),
            Self::Call { callback, operands, results } => {
                out.tag(5).put(callback).put(operands).put(results)
            }
            Self::Output { id, operands } => out.tag(6).put(id).put(operands),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(match input.tag("kind of node", 7)? {
            0 => Self::Launch { kernel: input.get()?, grid: input.get()?, args: input.get()? },
            1 => Self::Copy { src: input.get()?, dst: input.get()? },
            2 => Self::Fill { dst: input.get()?, value: input.get()? },
            3 => Self::Send { channel: input.get()?, src: input.get()? },
            4 => Self::Recv { channel: input.get()?, dst: input.get()? },
            5 => {
                Self::Call { callback: input.get()?, operands: input.get()?, results: input.get()? }
            }
            _ => Self::Output { id: input.get()?, operands: input.get()? },
        })
    }
}
