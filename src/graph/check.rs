//! Finding a graph's mistakes. Nothing that a body says is taken for granted, since it may come from
//! a file.

use std::collections::{BTreeMap, HashMap};

use ebbtide_runtime_core::{ensure, error};

use super::body::{Body, Node, Operand, Storage, View};
use crate::kernel::Portable;
use crate::launch::{Given, check_argument, check_count};
use crate::{Grid, Result};

const MAX_NODES: usize = 1 << 20;
/// Of a graph's parameters, of its results, and of a callback's operands.
pub(super) const MAX_ARITY: usize = 1 << 16;

struct Checker<'a> {
    storages: &'a [Storage],
    /// By storage and first byte, the ends of the written ranges, which never touch.
    written: BTreeMap<(usize, u64), u64>,
    /// The node of each channel.
    channels: HashMap<u16, usize>,
}

pub(super) fn check_size(body: &Body) -> Result<()> {
    let parameters = body.storages.iter().filter(|it| matches!(it, Storage::Parameter { .. }));
    for (what, count, most) in [
        ("nodes", body.nodes.len(), MAX_NODES),
        ("values", body.storages.len(), MAX_NODES),
        ("parameters", parameters.count(), MAX_ARITY),
        ("results", body.results.len(), MAX_ARITY),
    ] {
        ensure!(count <= most, LimitExceeded, "it has {count} {what}; the limit is {most}");
    }
    Ok(())
}

pub(super) fn check(body: &Body, kernels: &[Portable]) -> Result<()> {
    check_size(body)?;
    let (written, channels) = Default::default();
    let mut checker = Checker { storages: &body.storages, written, channels };
    for (index, node) in body.nodes.iter().enumerate() {
        checker.node(index, node, kernels).map_err(|it| it.within(node.label(index, kernels)))?;
    }
    for (index, view) in body.results.iter().enumerate() {
        let checked = checker.exists(view).and_then(|()| checker.read(view));
        checked.map_err(|error| error.within(format_args!("result {index}")))?;
    }
    Ok(())
}

impl Checker<'_> {
    fn exists(&self, view: &View) -> Result<()> {
        let fits = |storage: &Storage| {
            view.value_type.dtype() == storage.value_type().dtype()
                && view.offset.is_multiple_of(view.value_type.dtype().size() as u64)
                && view.offset.checked_add(view.bytes()).is_some_and(|end| end <= storage.bytes())
        };
        let exists = self.storages.get(view.storage).is_some_and(fits);
        ensure!(exists, InvalidArgument, "{view} is no part of a value of the graph");
        Ok(())
    }

    fn read(&self, view: &View) -> Result<()> {
        let &View { storage, offset, .. } = view;
        let range = self.written.range((storage, 0)..=(storage, offset)).next_back();
        ensure!(
            !matches!(self.storages[storage], Storage::Temporary(_))
                || view.bytes() == 0
                || range.is_some_and(|(_, &end)| end >= offset + view.bytes()),
            InvalidArgument,
            "it reads {view}, not all of which has been written"
        );
        Ok(())
    }

    fn check_writable(&self, view: &View) -> Result<()> {
        match self.storages[view.storage] {
            _ if view.value_type.is_token() => Ok(()),
            Storage::Parameter { donated: false, .. } => Err(error!(
                InvalidArgument,
                "it writes {view}, a parameter; donate that or copy it"
            )),
            Storage::Constant(_) => Err(error!(InvalidArgument, "it writes {view}, a constant")),
            _ => Ok(()),
        }
    }

    fn write(&mut self, view: &View) -> Result<()> {
        self.check_writable(view)?;
        let (storage, mut start, mut end) = (view.storage, view.offset, view.offset + view.bytes());
        while let Some((&key, &theirs)) =
            self.written.range((storage, 0)..=(storage, end)).next_back()
            && theirs >= start
        {
            (start, end) = (start.min(key.1), end.max(theirs));
            self.written.remove(&key);
        }
        self.written.insert((storage, start), end);
        Ok(())
    }

    fn claim(&mut self, channel: u16, node: usize) -> Result<()> {
        match self.channels.insert(channel, node) {
            Some(other) => Err(error!(InvalidArgument, "node {other} has that channel already")),
            None => Ok(()),
        }
    }

    fn node(&mut self, index: usize, node: &Node, kernels: &[Portable]) -> Result<()> {
        node.views().try_for_each(|view| self.exists(view))?;
        match node {
            Node::Launch { kernel, grid, args } => {
                let kernel = kernels.get(*kernel);
                self.launch(
                    kernel.ok_or_else(|| error!(InvalidArgument, "it has no kernel"))?,
                    *grid,
                    args,
                )
            }
            Node::Copy { src, dst } => {
                ensure!(
                    src.value_type == dst.value_type,
                    InvalidArgument,
                    "cannot copy {src} to {dst}"
                );
                ensure!(!src.overlaps(dst), InvalidArgument, "its source overlaps its destination");
                self.read(src).and_then(|()| self.write(dst))
            }
            Node::Fill { dst, value } => {
                let given = value.dtype();
                ensure!(
                    dst.value_type.dtype() == given,
                    InvalidArgument,
                    "{dst} is not of {given}"
                );
                self.write(dst)
            }
            Node::Send { channel, src } => {
                self.claim(*channel, index).and_then(|()| self.read(src))
            }
            Node::Recv { channel, dst } => {
                self.claim(*channel, index).and_then(|()| self.write(dst))
            }
            Node::Call { operands, results, .. } => {
                operands.iter().try_for_each(|view| self.read(view))?;
                results.iter().try_for_each(|view| self.write(view))
            }
            Node::Output { operands, .. } => {
                operands.iter().flatten().try_for_each(|it| self.read(it))
            }
        }
    }

    fn launch(&mut self, kernel: &Portable, grid: Grid, args: &[Operand]) -> Result<()> {
        check_count(&kernel.signature, args.len())?;
        let mut arrays = Vec::<(usize, &View, bool)>::new();
        for (index, (param, arg)) in kernel.signature.params.iter().zip(args).enumerate() {
            let mut check = || {
                let view = match arg {
                    Operand::Array(view) => view,
                    Operand::Scalar(it) => {
                        return check_argument(param, Given::Scalar(*it), grid).map(drop);
                    }
                };
                ensure!(!view.value_type.is_token(), InvalidArgument, "a kernel takes no token");
                let writes = check_argument(param, Given::Array(&view.value_type), grid)?.writes();
                if writes { self.check_writable(view) } else { self.read(view) }?;
                for &(other, theirs, they_write) in arrays.iter().filter(|_| !kernel.may_overlap) {
                    let conflicts = view.overlaps(theirs) && (writes || they_write);
                    ensure!(
                        !conflicts,
                        InvalidArgument,
                        "it overlaps argument {other}, and one is written"
                    );
                }
                arrays.push((index, view, writes));
                Ok(())
            };
            check().map_err(|error| error.within(format_args!("argument {index}")))?;
        }
        let mut written = arrays.iter().filter(|&&(_, _, writes)| writes && !grid.is_empty());
        written.try_for_each(|(_, view, _)| self.write(view))
    }
}
