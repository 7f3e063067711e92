//! What a graph consists of, whether it was built or read from a file.
//!
//! These types are plain data, and nothing keeps them consistent: an index may be out of range, or
//! a view may leave its storage. Only a body that has passed `check` can be relied on.

use std::sync::Arc;
use std::{fmt, slice};

use ebbtide_runtime_core::executable::{Bounds, Formula};

use crate::{CompiledKernel, DType, Grid, HostArray, Scalar, ValueType};

#[derive(Clone, Default)]
pub(super) struct Body {
    pub(super) name: String,
    /// The declared values. The parameters among them are the graph's inputs, in order.
    pub(super) storages: Vec<Storage>,
    /// The work, in order. A loop or a branch is the nodes from its first to its [`Node::End`].
    pub(super) nodes: Vec<Node>,
    /// The graph's outputs, in order.
    pub(super) results: Vec<View>,
    /// What the formulas refer to. Those that are no loop's index are the call's scalars, in order.
    pub(super) variables: Vec<Variable>,
}

/// A scalar whose value is known only during an execution.
#[derive(Clone, Copy)]
pub(super) enum Variable {
    /// An integer that each call gives.
    Integer(Bounds),
    /// A scalar that each call gives, and that is only passed on to kernels.
    Typed(DType),
    /// The index of a [`Node::Repeat`].
    Index,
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
    Held { value_type: ValueType, writable: bool },
}

impl Storage {
    pub(super) fn value_type(&self) -> &ValueType {
        match self {
            Self::Parameter { value_type, .. }
            | Self::Temporary(value_type)
            | Self::Held { value_type, .. } => value_type,
            Self::Constant(array) => array.value_type(),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.value_type().size_in_bytes() as u64
    }
}

/// A contiguous part of a storage, or all of it, seen with some dtype and shape.
#[derive(Clone)]
pub(super) struct View {
    /// An index into [`Body::storages`]. Messages write it as in `%3`.
    pub(super) storage: usize,
    /// The number of the storage's bytes that come before the view.
    pub(super) offset: u64,
    /// If the number of rows varies, this has the most that there can be.
    pub(super) value_type: ValueType,
    /// How the view differs between executions or iterations, if it does.
    pub(super) motion: Option<Box<Motion>>,
}

/// The part of a [`View`] that is worked out during an execution.
#[derive(Clone, Default)]
pub(super) struct Motion {
    /// What is added to the view's offset.
    pub(super) shifts: Vec<Shift>,
    /// The length of the leading axis, if that varies.
    pub(super) rows: Option<Formula>,
}

/// A number of rows that a view is moved by.
#[derive(Clone, PartialEq)]
pub(super) struct Shift {
    pub(super) rows: Formula,
    pub(super) row_bytes: u64,
}

impl View {
    /// A view of all of the storage with the index `storage`.
    pub(super) fn whole(storage: usize, value_type: ValueType) -> Self {
        Self { storage, offset: 0, value_type, motion: None }
    }

    pub(super) fn shifts(&self) -> &[Shift] {
        self.motion.as_ref().map_or(&[], |motion| &motion.shifts)
    }

    pub(super) fn varying_rows(&self) -> Option<&Formula> {
        self.motion.as_ref()?.rows.as_ref()
    }

    /// The number of elements at each position of the leading axis.
    pub(super) fn row_size(&self) -> u64 {
        self.value_type.shape().iter().skip(1).product::<usize>() as u64
    }

    /// The most bytes that the view has.
    pub(super) fn bytes(&self) -> u64 {
        self.value_type.size_in_bytes() as u64
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.offset {
            0 => write!(f, "%{} {}", self.storage, self.value_type),
            offset => write!(f, "%{}+{offset} {}", self.storage, self.value_type),
        }?;
        if self.motion.is_some() { f.write_str(" (varying)") } else { Ok(()) }
    }
}

/// One argument of a launch.
#[derive(Clone)]
pub(super) enum Operand {
    Array(View),
    Scalar(Scalar),
    Symbol(Formula),
    Struct(Vec<u8>),
}

/// One piece of work. Each variant is described by the method of [`Graph`](super::Graph) that has
/// its name, or that name after `begin_`.
///
/// A launch has no `counts` if its size is fixed. Otherwise they take the place of the counts in
/// `grid`. A loop's `outer_values` is the number of storages that were declared before it.
#[derive(Clone)]
pub(super) enum Node {
    Launch { kernel: usize, grid: Grid, counts: Vec<Formula>, args: Vec<Operand> },
    Copy { src: View, dst: View },
    Fill { dst: View, value: Scalar },
    Send { channel: u16, src: View },
    Recv { channel: u16, dst: View },
    Call { callback: usize, operands: Vec<View>, results: Vec<View> },
    Output { id: u64, operands: Vec<Option<View>> },
    Repeat { count: Formula, index: usize, outer_values: usize },
    While { flag: View, outer_values: usize },
    Branch { selector: View },
    NextCase,
    End,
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
            Self::Repeat { .. } => format!("node {index} (repeat)"),
            Self::While { .. } => format!("node {index} (repeat while)"),
            Self::Branch { .. } => format!("node {index} (branch)"),
            Self::NextCase => format!("node {index} (next case)"),
            Self::End => format!("node {index} (end)"),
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
            | Self::While { flag: view, .. }
            | Self::Branch { selector: view }
            | Self::Recv { dst: view, .. } => plain[0] = slice::from_ref(view),
            Self::Call { operands, results, .. } => plain = [operands, results],
            Self::Output { operands, .. } => optional = operands,
            Self::Repeat { .. } | Self::NextCase | Self::End => {}
        }
        let args = args.iter().filter_map(|arg| match arg {
            Operand::Array(view) => Some(view),
            Operand::Scalar(_) | Operand::Symbol(_) | Operand::Struct(_) => None,
        });
        args.chain(plain.into_iter().flatten()).chain(optional.iter().flatten())
    }
}
