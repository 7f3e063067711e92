//! What a graph consists of, whether it was built or read from a file.
//!
//! These types are plain data, and nothing keeps them consistent: an index may be out of range, or
//! a view may leave its storage. Only a body that has passed `check` can be relied on.

use std::sync::Arc;
use std::{fmt, slice};

use crate::{CompiledKernel, Grid, HostArray, Scalar, ValueType};

#[derive(Clone, Default)]
pub(super) struct Body {
    pub(super) name: String,
    /// The declared values. The parameters among them are the graph's inputs, in order.
    pub(super) storages: Vec<Storage>,
    /// The work, in the order in which it runs.
    pub(super) nodes: Vec<Node>,
    /// The graph's outputs, in order.
    pub(super) results: Vec<View>,
}

impl Body {
    /// Names the first node that launches `kernel`, or the kernel itself if no node does.
    pub(super) fn first_launch_of(&self, kernel: usize, kernels: &[CompiledKernel]) -> String {
        let launches =
            |node: &Node| matches!(node, Node::Launch { kernel: it, .. } if *it == kernel);
        match self.nodes.iter().position(launches) {
            Some(index) => self.nodes[index].label(index, kernels),
            None => format!("kernel {kernel}"),
        }
    }
}

/// A declared value, which has memory of its own. Nodes refer to it through [`View`]s.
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

/// A contiguous part of a storage, or all of it, seen with some shape.
#[derive(Clone)]
pub(super) struct View {
    /// An index into [`Body::storages`]. Messages write it as in `%3`.
    pub(super) storage: usize,
    /// The number of the storage's bytes that come before the view.
    pub(super) offset: u64,
    pub(super) value_type: ValueType,
}

impl View {
    pub(super) fn bytes(&self) -> u64 {
        self.value_type.size_in_bytes() as u64
    }

    /// Whether the views have a byte in common.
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

/// One argument of a launch.
#[derive(Clone)]
pub(super) enum Operand {
    Array(View),
    Scalar(Scalar),
}

/// One piece of work. Each variant is described by the method of [`Graph`](super::Graph) that has
/// its name.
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
    /// What errors and plans call this node, which has the number `index`. A launch is named after
    /// its kernel if `kernels` has that.
    pub(super) fn label(&self, index: usize, kernels: &[CompiledKernel]) -> String {
        match self {
            Self::Launch { kernel, .. } => match kernels.get(*kernel) {
                // The name is cut to 100 characters, since a C++ template's can be very long, and a
                // schedule keeps a label for every node.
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

    /// Every view that the node reads or writes. The checks of bounds and the lifetimes in the
    /// memory plan both rest on this list being complete.
    pub(super) fn views(&self) -> impl Iterator<Item = &View> {
        // A node has its views in one of three forms. Chaining all three, with the unused ones
        // empty, gives every kind of node the same type of iterator without allocating.
        let mut args: &[Operand] = &[];
        let mut plain: [&[View]; 2] = [&[], &[]];
        let mut optional: &[Option<View>] = &[];
        match self {
            Self::Launch { args: given, .. } => args = given,
            Self::Copy { src, dst } => plain = [slice::from_ref(src), slice::from_ref(dst)],
            Self::Fill { dst: view, .. }
            | Self::Send { src: view, .. }
            | Self::Recv { dst: view, .. } => plain[0] = slice::from_ref(view),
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
