//! Small blocks in their slabs: finding, splitting and merging them.
//!
//! This module knows nothing of streams. Each free block is in one numbered list and has a *mark*,
//! a number that its caller chooses. Neighbours merge only if both their list and their mark are
//! equal.

use std::iter;

use ebbtide_runtime_core::Tick;

use super::bins::{Bins, NIL, class};

/// The list of blocks that anyone may use.
pub(super) const CLEAN: u32 = 0;
/// This stands in place of a list's number for an allocated block.
pub(super) const USED: u32 = u32::MAX;
/// This stands in place of a list's number for a free block that the caller keeps track of.
pub(super) const ASIDE: u32 = u32::MAX - 1;
/// This stands in place of a list's number for a free block whose slab is being emptied.
pub(super) const WITHHELD: u32 = u32::MAX - 2;

/// A block. A slab's first block keeps its node for as long as the slab lives.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(super) struct Node {
    pub(super) slab: u32,
    pub(super) offset: u32,
    pub(super) size: u32,
    pub(super) list: u32,
    /// Its neighbours in the slab.
    pub(super) left: u32,
    pub(super) right: u32,
    /// Its neighbours in its size class.
    previous: u32,
    next: u32,
}

pub(super) struct FreeLists {
    nodes: Vec<Node>,
    /// The mark of each node. It means something only for a free node outside the clean list.
    marks: Vec<Tick>,
    /// The nodes that no block has at present.
    unused: Vec<u32>,
    lists: Vec<Bins>,
}

impl FreeLists {
    pub(super) fn new() -> Self {
        Self { nodes: Vec::new(), marks: Vec::new(), unused: Vec::new(), lists: vec![Bins::new()] }
    }

    #[inline]
    pub(super) fn node(&self, id: u32) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline]
    fn node_mut(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    /// The list that a block is in, where `NIL` counts as allocated.
    #[inline]
    pub(super) fn list_of(&self, id: u32) -> u32 {
        self.nodes.get(id as usize).map_or(USED, |node| node.list)
    }

    #[inline]
    pub(super) fn mark(&self, id: u32) -> Tick {
        self.marks[id as usize]
    }

    pub(super) fn add_list(&mut self) {
        self.lists.push(Bins::new());
    }

    #[inline]
    pub(super) fn is_empty(&self, list: u32) -> bool {
        self.lists[list as usize].is_empty()
    }

    /// The blocks of `list`, by rising size class.
    pub(super) fn members(&self, list: u32) -> impl Iterator<Item = u32> {
        self.lists[list as usize].occupied().flat_map(move |class| self.class_members(list, class))
    }

    /// The blocks of the slab that starts with `first`, in order.
    pub(super) fn blocks(&self, first: u32) -> impl Iterator<Item = u32> {
        iter::successors(Some(first), |&id| Some(self.node(id).right).filter(|&id| id != NIL))
    }

    fn class_members(&self, list: u32, class: usize) -> impl Iterator<Item = u32> {
        let present = |id: u32| (id != NIL).then_some(id);
        let head = self.lists[list as usize].head(class);
        iter::successors(present(head), move |&id| present(self.node(id).next))
    }

    pub(super) fn largest(&self, list: u32) -> u32 {
        let top = self.lists[list as usize].occupied().last();
        let blocks = top.into_iter().flat_map(|class| self.class_members(list, class));
        blocks.map(|id| self.node(id).size).max().unwrap_or(0)
    }

    /// A block of at least `size`, in O(1). It may overlook one in the class of `size` itself.
    #[inline]
    pub(super) fn find(&self, list: u32, size: u32) -> Option<u32> {
        let bins = &self.lists[list as usize];
        let class = class(size);
        let head = bins.head(class);
        if self.nodes.get(head as usize).is_some_and(|node| node.size >= size) {
            return Some(head);
        }
        bins.first_from(class + 1).map(|class| bins.head(class))
    }

    /// A block of at least `size`, if there is any.
    pub(super) fn find_thoroughly(&self, list: u32, size: u32) -> Option<u32> {
        self.find(list, size).or_else(|| {
            self.class_members(list, class(size)).find(|&id| self.node(id).size >= size)
        })
    }

    /// Makes a whole slab one allocated block.
    pub(super) fn add_slab(&mut self, slab: u32, size: u32) -> u32 {
        let left = NIL;
        let right = NIL;
        let previous = NIL;
        let next = NIL;
        self.create(Node { slab, offset: 0, size, list: USED, left, right, previous, next })
    }

    /// Forgets an idle slab, given its block.
    pub(super) fn remove_slab(&mut self, first: u32) {
        self.claim(first);
        self.unused.push(first);
    }

    /// Frees the memory of the nodes, if no slab is left.
    pub(super) fn free_nodes(&mut self) {
        if self.unused.len() == self.nodes.len() {
            self.nodes = Vec::new();
            self.marks = Vec::new();
            self.unused = Vec::new();
        }
    }

    /// Whether a slab's first block is clean, and the only one.
    pub(super) fn is_idle(&self, first: u32) -> bool {
        self.node(first).list == CLEAN && self.node(first).right == NIL
    }

    #[inline]
    fn create(&mut self, node: Node) -> u32 {
        if let Some(id) = self.unused.pop() {
            *self.node_mut(id) = node;
            return id;
        }
        self.nodes.push(node);
        self.marks.push(0);
        self.nodes.len() as u32 - 1
    }

    /// Makes a free block allocated.
    #[inline]
    pub(super) fn claim(&mut self, id: u32) {
        let Node { list, size, previous, next, .. } = *self.node(id);
        self.node_mut(id).list = USED;
        if list == ASIDE {
            return;
        }
        if let Some(next) = self.nodes.get_mut(next as usize) {
            next.previous = previous;
        }
        match self.nodes.get_mut(previous as usize) {
            Some(previous) => previous.next = next,
            None => self.lists[list as usize].set_head(class(size), next),
        }
    }

    /// Cuts an allocated block down to `size`, and returns the rest as another allocated block.
    #[inline]
    pub(super) fn split(&mut self, id: u32, size: u32) -> Option<u32> {
        let whole = *self.node(id);
        if whole.size == size {
            return None;
        }
        let offset = whole.offset + size;
        let rest = self.create(Node { offset, size: whole.size - size, left: id, ..whole });
        if let Some(right) = self.nodes.get_mut(whole.right as usize) {
            right.left = rest;
        }
        let node = self.node_mut(id);
        node.size = size;
        node.right = rest;
        Some(rest)
    }

    /// Merges a block's right neighbour into it. Both must be allocated.
    #[inline]
    pub(super) fn absorb_right(&mut self, id: u32) {
        let gone = self.node(id).right;
        let Node { size, right, .. } = *self.node(gone);
        if let Some(right) = self.nodes.get_mut(right as usize) {
            right.left = id;
        }
        let node = self.node_mut(id);
        node.size += size;
        node.right = right;
        self.unused.push(gone);
    }

    /// Frees an allocated block into `list`, merging it with neighbours there that have its mark.
    #[inline]
    pub(super) fn free(&mut self, mut id: u32, list: u32, mark: Tick) {
        let Node { left, right, .. } = *self.node(id);
        for (neighbour, survivor) in [(right, id), (left, left)] {
            if self.list_of(neighbour) == list && (list == CLEAN || self.mark(neighbour) == mark) {
                self.claim(neighbour);
                self.absorb_right(survivor);
                id = survivor;
            }
        }
        self.file(id, list, mark);
    }

    /// Frees an allocated block into `list`, without merging it.
    #[inline]
    pub(super) fn file(&mut self, id: u32, list: u32, mark: Tick) {
        if list != CLEAN {
            self.marks[id as usize] = mark;
        }
        let class = class(self.node(id).size);
        let bins = &mut self.lists[list as usize];
        let next = bins.head(class);
        bins.set_head(class, id);
        if let Some(next) = self.nodes.get_mut(next as usize) {
            next.previous = id;
        }
        let node = self.node_mut(id);
        node.list = list;
        node.previous = NIL;
        node.next = next;
    }

    /// Takes a clean block off its list, until it is freed again.
    pub(super) fn withhold(&mut self, id: u32) {
        self.claim(id);
        self.node_mut(id).list = WITHHELD;
    }

    /// Frees a block without listing or merging it.
    pub(super) fn set_aside(&mut self, id: u32, mark: Tick) {
        self.node_mut(id).list = ASIDE;
        self.marks[id as usize] = mark;
    }
}
