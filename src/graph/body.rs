//! What a graph consists of, whether it was built or read from a file.

use std::fmt;
use std::sync::Arc;

use crate::kernel::Portable;
use crate::{Grid, HostArray, Scalar, ValueType};

#[derive(Clone, Default)]
pub(super) struct Body {
    pub(super) name: String,
    pub(super) storages: Vec<Storage>,
    pub(super) nodes: Vec<Node>,
    pub(super) results: Vec<View>,
}

/// A value that has memory of its own.
#[derive(Clone)]
pub(super) enum Storage {
    Parameter { value_type: ValueType, donated: bool },
    Constant(Arc<HostArray>),
    Temporary(ValueType),
}

impl Storage {
    pub(super) fn value_type(&self) -> &ValueType {
        match self {
            Self::Parameter { value_type, .. } | Self::Temporary(value_type) => value_type,
            Self::Constant(array) => array.value_type(),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.value_type().size_in_bytes() as u64
    }
}

/// A part of a storage.
#[derive(Clone)]
pub(super) struct View {
    pub(super) storage: usize,
    pub(super) offset: u64,
    pub(super) value_type: ValueType,
}

impl View {
    pub(super) fn bytes(&self) -> u64 {
        self.value_type.size_in_bytes() as u64
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let end = |view: &Self| view.offset + view.bytes();
        self.storage == other.storage && self.offset.max(other.offset) < end(self).min(end(other))
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.offset {
            0 => write!(f, "%{} {}", self.storage, self.value_type),
            offset => write!(f, "%{}+{offset} {}", self.storage, self.value_type),
        }
    }
}

#[derive(Clone)]
pub(super) enum Operand {
    Array(View),
    Scalar(Scalar),
}

#[derive(Clone)]
pub(super) enum Node {
    Launch { kernel: usize, grid: Grid, args: Vec<Operand> },
    Copy { src: View, dst: View },
    Fill { dst: View, value: Scalar },
    Send { channel: u16, src: View },
    Recv { channel: u16, dst: View },
    Call { callback: usize, operands: Vec<View>, results: Vec<View> },
    Output { id: u64, operands: Vec<Option<View>> },
}

impl Node {
    /// What errors and plans call it, as the node with this index.
    pub(super) fn label(&self, index: usize, kernels: &[Portable]) -> String {
        match self {
            Self::Launch { kernel, .. } => match kernels.get(*kernel) {
                // Every node gets a copy, and a template's name can be long.
                Some(kernel) => format!("node {index} (launch `{:.100}`)", kernel.signature.name),
                None => format!("node {index} (launch)"),
            },
            Self::Copy { .. } => format!("node {index} (copy)"),
            Self::Fill { .. } => format!("node {index} (fill)"),
            Self::Send { channel, .. } => format!("node {index} (send on channel {channel})"),
            Self::Recv { channel, .. } => format!("node {index} (recv on channel {channel})"),
            Self::Call { callback, .. } => format!("node {index} (call of callback {callback})"),
            Self::Output { id, .. } => format!("node {index} (output to callback {id})"),
        }
    }

    /// The values that it names.
    pub(super) fn views(&self) -> impl Iterator<Item = &View> {
        let (mut args, mut plain, mut optional): (&[_], [&[View]; 2], &[_]) = Default::default();
        let one = std::slice::from_ref;
        match self {
            Self::Launch { args: given, .. } => args = given,
            Self::Copy { src, dst } => plain = [one(src), one(dst)],
            Self::Fill { dst: view, .. }
            | Self::Send { src: view, .. }
            | Self::Recv { dst: view, .. } => {
                plain[0] = one(view);
            }
            Self::Call { operands, results, .. } => plain = [operands, results],
            Self::Output { operands, .. } => optional = operands,
        }
        let args = args.iter().filter_map(|arg| match arg {
            Operand::Array(view) => Some(view),
            Operand::Scalar(_) => None,
        });
        args.chain(plain.into_iter().flatten()).chain(optional.iter().flatten())
    }
}
