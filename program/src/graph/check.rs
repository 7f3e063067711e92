//! Finding a graph's mistakes.
//!
//! The checker walks the nodes in order, and keeps track of which bytes have been written so far.
//! A body may come from a file, so nothing that it says is taken for granted, not even what the
//! builder would have guaranteed. The memory plan and the schedule index freely, and backends run
//! the result without checking it again, so they all rely on what is established here.

use std::collections::{BTreeMap, HashMap};
use std::mem::{Discriminant, discriminant};
use std::ops::Range;

use ebbtide_runtime_core::executable::{Formula, scalar_of};
use ebbtide_runtime_core::{ensure, error};

use super::body::{Body, Node, Operand, Storage, Variable, View};
use super::ranges::{Ranges, is_shared_evenly};
use crate::launch::{
    check_array, check_count, check_overlap, check_scalar, check_signature, check_struct,
};
use crate::{Access, CompiledKernel, DType, Grid, Param, Result};

/// The most nodes that a graph may have, and also the most values.
const MAX_NODES: usize = 1 << 20;
/// The most parameters, held arrays, scalars or results that a graph may have, and the most
/// operands of an output callback.
pub(super) const MAX_ARITY: usize = 1 << 16;
/// The most loops and branches that may lie one within another.
const MAX_DEPTH: usize = 32;

/// Checks the limits on the numbers of a graph's parts.
pub(super) fn check_size(body: &Body) -> Result<()> {
    let parameters = body.storages.iter().filter(|it| matches!(it, Storage::Parameter { .. }));
    let held = body.storages.iter().filter(|it| matches!(it, Storage::Held { .. }));
    let scalars = body.variables.iter().filter(|it| !matches!(it, Variable::Index));
    for (what, count, most) in [
        ("nodes", body.nodes.len(), MAX_NODES),
        ("values", body.storages.len(), MAX_NODES),
        ("parameters", parameters.count(), MAX_ARITY),
        ("held arrays", held.count(), MAX_ARITY),
        ("scalars", scalars.count(), MAX_ARITY),
        ("results", body.results.len(), MAX_ARITY),
    ] {
        ensure!(count <= most, LimitExceeded, "it has {count} {what}; the limit is {most}");
    }
    Ok(())
}

/// Checks everything about a graph but its callbacks, which are not known until it is scheduled.
pub(super) fn check(body: &Body, kernels: &[CompiledKernel]) -> Result<()> {
    kernels.iter().try_for_each(|kernel| check_signature(&kernel.signature))?;
    check_size(body)?;
    let mut checker = Checker {
        storages: &body.storages,
        kernels,
        written: BTreeMap::new(),
        channels: HashMap::new(),
        ranges: Ranges::new(&body.variables)?,
        open: Vec::new(),
    };
    for (index, node) in body.nodes.iter().enumerate() {
        checker.node(index, node).map_err(|error| error.within(node.label(index, kernels)))?;
    }
    if let Some(&(index, node)) = checker.open.last() {
        return Err(error!(InvalidArgument, "{} has no end", node.label(index, kernels)));
    }
    for (index, view) in body.results.iter().enumerate() {
        let checked = checker.check_result(view);
        checked.map_err(|error| error.within(format_args!("result {index}")))?;
    }
    Ok(())
}

struct Checker<'a> {
    storages: &'a [Storage],
    kernels: &'a [CompiledKernel],
    /// The ranges of bytes that the nodes so far have written, as a map from a storage and the
    /// range's start to the range's end. Ranges that overlap or touch are merged, so a view has
    /// been wholly written only if a single range covers it.
    written: BTreeMap<(usize, u64), u64>,
    /// For each channel that has been used so far, the first node that uses it, and its kind.
    channels: HashMap<u16, (usize, Discriminant<Node>)>,
    ranges: Ranges<'a>,
    /// The first node of each loop or branch that has not ended yet, with its number.
    open: Vec<(usize, &'a Node)>,
}

/// An array among a launch's arguments.
struct ArrayArgument<'a> {
    index: usize,
    view: &'a View,
    access: Access,
}

/// Refuses a view that varies, for a node that runs on the host.
fn check_fixed(view: &View) -> Result<()> {
    ensure!(view.motion.is_none(), InvalidArgument, "it cannot take {view}; use a temporary");
    Ok(())
}

impl<'a> Checker<'a> {
    /// Checks that `view` is always an aligned part of a storage. The methods below may only be
    /// given views that have passed this.
    fn check_bounds(&self, view: &View) -> Result<()> {
        let end = self.ranges.extent(view)?.end;
        let fits = |storage: &Storage| {
            (view.value_type.dtype() == storage.value_type().dtype()
                || !storage.value_type().is_token())
                && view.offset.is_multiple_of(view.value_type.dtype().size() as u64)
                && end <= storage.bytes()
        };
        let exists = self.storages.get(view.storage).is_some_and(fits);
        ensure!(exists, InvalidArgument, "{view} is no part of a value of the graph");
        Ok(())
    }

    fn check_result(&self, view: &View) -> Result<()> {
        self.check_bounds(view)?;
        let has_one_shape = view.varying_rows().is_none();
        ensure!(has_one_shape, InvalidArgument, "an output has one shape, and {view} has not");
        self.read(view)
    }

    /// Checks that `view` may be read at this point. Only a temporary has to be written first.
    fn read(&self, view: &View) -> Result<()> {
        let storage = view.storage;
        let extent = self.ranges.extent(view)?;
        let range = self.written.range((storage, 0)..=(storage, extent.start)).next_back();
        ensure!(
            !matches!(self.storages[storage], Storage::Temporary(_))
                || view.bytes() == 0
                || range.is_some_and(|(_, &end)| end >= extent.end),
            InvalidArgument,
            "it reads {view}, not all of which has been written"
        );
        Ok(())
    }

    fn check_writable(&self, view: &View) -> Result<()> {
        match self.storages[view.storage] {
            // A token has no data, so writing one changes nothing.
            _ if view.value_type.is_token() => Ok(()),
            Storage::Parameter { donated: false, .. } => Err(error!(
                InvalidArgument,
                "it writes {view}, a parameter; donate that or copy it"
            )),
            Storage::Constant(_) => Err(error!(InvalidArgument, "it writes {view}, a constant")),
            Storage::Held { writable: false, .. } => {
                Err(error!(InvalidArgument, "it writes {view}, which is held only for reading"))
            }
            _ => Ok(()),
        }
    }

    /// Checks that `view` may be written, and records that all that it can reach has been.
    fn write(&mut self, view: &View) -> Result<()> {
        self.check_writable(view)?;
        let storage = view.storage;
        let Range { mut start, mut end } = self.ranges.extent(view)?;
        // Absorb each range that overlaps or touches this one, from the last to the first.
        while let Some((&(_, other_start), &other_end)) =
            self.written.range((storage, 0)..=(storage, end)).next_back()
            && other_end >= start
        {
            start = start.min(other_start);
            end = end.max(other_end);
            self.written.remove(&(storage, other_start));
        }
        self.written.insert((storage, start), end);
        Ok(())
    }

    /// Records that `node` uses `channel`, which goes in only one direction.
    fn use_channel(&mut self, channel: u16, index: usize, node: &Node) -> Result<()> {
        let (first, kind) = *self.channels.entry(channel).or_insert((index, discriminant(node)));
        ensure!(
            kind == discriminant(node),
            InvalidArgument,
            "node {first} has that channel already, in the other direction"
        );
        Ok(())
    }

    /// Records the start of a loop or a branch.
    fn begin(&mut self, index: usize, node: &'a Node) -> Result<()> {
        ensure!(
            self.open.len() < MAX_DEPTH,
            LimitExceeded,
            "loops and branches nest at most {MAX_DEPTH} deep"
        );
        self.open.push((index, node));
        Ok(())
    }

    fn node(&mut self, index: usize, node: &'a Node) -> Result<()> {
        node.views().try_for_each(|view| self.check_bounds(view))?;
        if !matches!(node, Node::Launch { .. } | Node::Copy { .. } | Node::Fill { .. }) {
            node.views().try_for_each(check_fixed)?;
        }
        match node {
            Node::Launch { kernel, grid, counts, args } => {
                let kernel = self.kernels.get(*kernel);
                let kernel = kernel.ok_or_else(|| error!(InvalidArgument, "it has no kernel"))?;
                self.launch(kernel, *grid, counts, args)
            }
            Node::Copy { src, dst } => {
                let same_type =
                    src.value_type == dst.value_type && src.varying_rows() == dst.varying_rows();
                ensure!(same_type, InvalidArgument, "cannot copy {src} to {dst}");
                let overlaps = self.ranges.may_overlap(src, dst)?;
                ensure!(!overlaps, InvalidArgument, "its source overlaps its destination");
                self.read(src)?;
                self.write(dst)
            }
            Node::Fill { dst, value } => {
                let given = value.dtype();
                let same_dtype = dst.value_type.dtype() == given;
                ensure!(same_dtype, InvalidArgument, "{dst} is not of {given}");
                self.write(dst)
            }
            Node::Send { channel, src } => {
                self.use_channel(*channel, index, node)?;
                self.read(src)
            }
            Node::Recv { channel, dst } => {
                self.use_channel(*channel, index, node)?;
                self.write(dst)
            }
            Node::Call { operands, results, .. } => {
                operands.iter().try_for_each(|view| self.read(view))?;
                results.iter().try_for_each(|view| self.write(view))
            }
            Node::Output { operands, .. } => {
                operands.iter().flatten().try_for_each(|view| self.read(view))
            }
            Node::Repeat { count, index: variable, .. } => {
                self.ranges.enter_loop(*variable, count)?;
                self.begin(index, node)
            }
            Node::While { flag: view, .. } | Node::Branch { selector: view } => {
                let dtype = view.value_type.dtype();
                let is_whole_number = dtype == DType::Bool || scalar_of(0, dtype).is_some();
                ensure!(
                    is_whole_number && view.value_type.size() == 1,
                    InvalidArgument,
                    "it needs a single bool or integer, not {view}"
                );
                self.read(view)?;
                self.begin(index, node)
            }
            Node::NextCase => {
                let in_branch = matches!(self.open.last(), Some((_, Node::Branch { .. })));
                ensure!(in_branch, InvalidArgument, "it is not directly within a branch");
                Ok(())
            }
            Node::End => {
                let ended = self.open.pop();
                ensure!(ended.is_some(), InvalidArgument, "it is within no loop or branch");
                if let Some((_, Node::Repeat { index: variable, .. })) = ended {
                    self.ranges.leave_loop(*variable);
                }
                Ok(())
            }
        }
    }

    fn launch(
        &mut self,
        kernel: &CompiledKernel,
        grid: Grid,
        counts: &[Formula],
        args: &[Operand],
    ) -> Result<()> {
        check_count(&kernel.signature, args.len())?;
        let grid = self.ranges.largest_grid(grid, counts).map_err(|it| it.within("its size"))?;
        let varies =
            |count: &&Formula| self.ranges.bounds(count).is_ok_and(|it| it.least < it.most);
        let varying_count = counts.first().filter(varies);
        let mut arrays = Vec::<ArrayArgument<'_>>::new();
        for (index, (param, arg)) in kernel.signature.params.iter().zip(args).enumerate() {
            let mut check = || {
                let view = match arg {
                    Operand::Array(view) => view,
                    Operand::Scalar(value) => return check_scalar(param, *value),
                    Operand::Struct(bytes) => return check_struct(param, bytes.len()),
                    Operand::Symbol(formula) => {
                        return self.ranges.argument(param, formula).map(drop);
                    }
                };
                ensure!(!view.value_type.is_token(), InvalidArgument, "a kernel takes no token");
                let access = check_array(param, &view.value_type, grid)?;
                if let Param::Array { split: true, .. } = param
                    && let Grid::Items(items) = grid
                {
                    ensure!(
                        is_shared_evenly(view, varying_count, items),
                        InvalidArgument,
                        "{view} cannot always be shared evenly among the launch's items; make its \
                         length and the launch's size from one symbol"
                    );
                }
                // An array that the kernel may write need not have been written before. A signature
                // often cannot say whether the kernel reads it too.
                if access.writes() { self.check_writable(view) } else { self.read(view) }?;
                for other in &arrays {
                    // Whether a device can bind arguments that overlap depends on where they lie.
                    // That is checked once, at load, which it cannot be for arguments that vary.
                    let is_allowed =
                        kernel.may_overlap && view.motion.is_none() && other.view.motion.is_none();
                    if !is_allowed && self.ranges.may_overlap(view, other.view)? {
                        check_overlap(access, other.index, other.access)?;
                    }
                }
                arrays.push(ArrayArgument { index, view, access });
                Ok(())
            };
            check().map_err(|error| error.within(format_args!("argument {index}")))?;
        }
        // The writes are recorded only now, so that one argument cannot count as having written
        // what another reads. An empty launch does not run, and so writes nothing.
        let mut written = arrays.iter().filter(|array| array.access.writes() && !grid.is_empty());
        written.try_for_each(|array| self.write(array.view))
    }
}
