//! CUDA graphs, of the only shape that the backend builds: a chain of fills, copies and launches.
//!
//! Launching a graph queues its nodes on the stream as ordinary operations. A real driver ties a
//! fill or a copy to the allocations that it was given, so a launch checks that those are still in
//! place.

use std::collections::HashMap;

use crate::launch::{Kernel, Shape};
use crate::memory::Fill;
use crate::state::{
    INVALID_VALUE, OUT_OF_MEMORY, State, Status, exports, healthy, require, violation,
};
use crate::stream::{Op, Position};

/// A `CUgraph` or a `CUgraphExec`.
#[derive(Clone)]
pub(crate) struct Graph {
    pub(crate) device: usize,
    nodes: Vec<Node>,
    /// The index of each node, by its handle.
    indices: HashMap<usize, usize>,
    /// The handle of the graph that this one was instantiated from, if this one is executable.
    template: Option<usize>,
    /// The position in a stream at which the graph's latest launch ends.
    launched: Option<Position>,
}

#[derive(Clone)]
struct Node {
    work: Work,
    /// The serial numbers of the allocations that a fill or a copy was given.
    allocations: Vec<usize>,
}

#[derive(Clone)]
enum Work {
    Fill(Fill),
    Copy { dst: u64, src: u64, len: usize },
    Launch(Kernel),
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
struct KernelParams {
    function: usize,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    params: *const *const u8,
    /// `extra`, `kern` and `ctx`.
    unmodelled: [usize; 3],
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
struct MemsetParams {
    dst: u64,
    pitch: usize,
    value: u32,
    element_size: u32,
    width: usize,
    height: usize,
}

/// `CUDA_MEMCPY3D`.
#[repr(C)]
struct MemcpyParams {
    src: Side,
    dst: Side,
    extent: [usize; 3],
}

/// The fields of `CUDA_MEMCPY3D` for the source, or those for the destination.
#[repr(C)]
struct Side {
    offsets: [usize; 4],
    memory_type: u32,
    host: usize,
    device: u64,
    /// The array, a reserved word, the pitch and the height.
    unmodelled: [usize; 4],
}

impl State {
    /// Makes an empty graph in the current context, and returns its handle.
    pub(crate) fn new_graph(&mut self) -> Status<usize> {
        let device = self.current();
        healthy(device)?;
        let handle = self.new_handle();
        let indices = HashMap::new();
        let graph = Graph { device, nodes: Vec::new(), indices, template: None, launched: None };
        self.graphs.insert(handle, graph);
        Ok(handle)
    }

    /// The graph `handle`, which must be live, of the current context, and `executable` or not as
    /// asked.
    fn graph(&mut self, handle: usize, executable: bool) -> &mut Graph {
        let found = self.graphs.get(&handle).filter(|it| it.template.is_some() == executable);
        let found =
            found.unwrap_or_else(|| violation(format_args!("{handle:#x} is no live graph")));
        self.require_current(found.device, "a graph");
        self.graphs.get_mut(&handle).expect("it is live")
    }

    /// Reads a kernel node's parameters.
    ///
    /// # Safety
    /// `it.params` must point to a pointer to a value for each parameter of the function.
    unsafe fn kernel_work(&mut self, it: &KernelParams) -> Status<Work> {
        require!(it.unmodelled == [0; 3], "only a function with plain parameters is modelled");
        let shape = Shape { grid: it.grid, block: it.block, shared_bytes: it.shared_bytes };
        // SAFETY: the caller promises a value for each parameter.
        unsafe { self.kernel(it.function, shape, it.params) }.map(Work::Launch)
    }

    fn fill_work(&mut self, it: &MemsetParams, context: usize) -> Work {
        self.require_current(self.device_of(context), "a fill node");
        let size = it.element_size as usize;
        require!(
            [1, 2, 4].contains(&size) && u64::from(it.value) >> (8 * size) == 0 && it.width > 0,
            "a fill node has {} elements of {size} bytes, each {:#x}",
            it.width,
            it.value
        );
        let pitch = if it.height == 1 { it.width * size } else { it.pitch };
        if it.height > 1 {
            self.count("strided_fills");
        }
        Work::Fill(Fill::rows(it.dst, pitch, it.height, &it.value.to_le_bytes()[..size], it.width))
    }

    fn copy_work(&self, MemcpyParams { src, dst, extent }: &MemcpyParams, context: usize) -> Work {
        self.require_current(self.device_of(context), "a copy node");
        let is_plain = |side: &Side| {
            (side.offsets, side.memory_type, side.host, side.unmodelled) == ([0; 4], 2, 0, [0; 4])
                && self.find(side.device).is_none_or(|(_, it)| !it.pinned)
        };
        require!(
            is_plain(src) && is_plain(dst) && extent[0] > 0 && extent[1..] == [1, 1],
            "only a copy node of one row within device memory is modelled"
        );
        Work::Copy { dst: dst.device, src: src.device, len: extent[0] }
    }

    /// Checks `work` as if it were queued now. Returns the operation that would run, and a node
    /// that remembers which allocations the work uses now.
    fn check(&mut self, work: Work) -> (Op, Node) {
        let (op, ranges) = match &work {
            Work::Fill(fill) => (self.fill_op(fill), vec![(fill.address, fill.span())]),
            &Work::Copy { dst, src, len } => {
                (self.copy_op(dst, src, len), vec![(dst, len), (src, len)])
            }
            Work::Launch(kernel) => (self.launch_op(kernel), Vec::new()),
        };
        let serial = |(address, len)| self.serial(address, len);
        (op, Node { work, allocations: ranges.into_iter().map(serial).collect() })
    }

    /// Appends a node to `graph`, and returns its handle. It must depend on exactly the last node.
    ///
    /// # Safety
    /// `after` must point to `count` handles, those of the nodes that the new one depends on.
    unsafe fn add_node(
        &mut self,
        graph: usize,
        after: *const usize,
        count: usize,
        work: Work,
    ) -> Status<usize> {
        healthy(self.current())?;
        let handle = self.new_handle();
        let (_, node) = self.check(work);
        let Graph { nodes, indices, .. } = self.graph(graph, false);
        // SAFETY: the caller promises `count` handles at `after`, and one is read only if that is
        // 1.
        let previous = (count == 1).then(|| indices.get(unsafe { &*after }).copied()).flatten();
        require!(
            count == nodes.len().min(1) && previous == nodes.len().checked_sub(1),
            "a node does not follow the one before it, so they would race"
        );
        indices.insert(handle, nodes.len());
        nodes.push(node);
        Ok(handle)
    }

    /// Replaces the work of the node `handle` in the executable `graph`.
    fn update_node(&mut self, graph: usize, handle: usize, work: Work) -> Status {
        let Graph { device, template, .. } = *self.graph(graph, true);
        healthy(device)?;
        // A node's handle is valid only while the graph that it was added to lives, so check that.
        self.graph(template.expect("it is executable"), false);
        let refused = self.setting("refuse_updates") != 0;
        let (_, new) = self.check(work);
        let Graph { nodes, indices, .. } = self.graph(graph, true);
        require!(indices.contains_key(&handle), "{handle:#x} is no node of this graph");
        let node = &mut nodes[indices[&handle]];
        match (&node.work, &new.work) {
            (Work::Launch(_), Work::Launch(_)) => {}
            (Work::Fill(old), Work::Fill(new)) if old.shape() != new.shape() => {
                return Err(INVALID_VALUE);
            }
            (Work::Fill(_), Work::Fill(_)) | (Work::Copy { .. }, Work::Copy { .. }) => {
                if refused {
                    return Err(INVALID_VALUE);
                }
            }
            _ => violation("an update changes the kind of a node"),
        }
        *node = new;
        self.count("node_updates");
        Ok(())
    }
}

exports! {
    fn cuGraphCreate(state, out: *mut usize, flags: u32) {
        state.new_graph().map(|graph| *out = graph)
    }

    fn cuGraphAddKernelNode_v2(state, out: *mut usize, graph: usize, after: *const usize, count: usize, params: *const KernelParams) {
        let work = state.kernel_work(&*params)?;
        state.add_node(graph, after, count, work).map(|node| *out = node)
    }

    fn cuGraphAddMemsetNode(state, out: *mut usize, graph: usize, after: *const usize, count: usize, params: *const MemsetParams, context: usize) {
        let work = state.fill_work(&*params, context);
        state.add_node(graph, after, count, work).map(|node| *out = node)
    }

    fn cuGraphAddMemcpyNode(state, out: *mut usize, graph: usize, after: *const usize, count: usize, params: *const MemcpyParams, context: usize) {
        let work = state.copy_work(&*params, context);
        state.add_node(graph, after, count, work).map(|node| *out = node)
    }

    fn cuGraphInstantiateWithFlags(state, out: *mut usize, graph: usize, flags: u64) {
        require!(flags == 0, "no flag of instantiation is modelled");
        let executable = Graph { template: Some(graph), ..state.graph(graph, false).clone() };
        state.require_no_capture();
        healthy(executable.device)?;
        state.require_room(executable.device, 1)?;
        *out = state.new_handle();
        state.graphs.insert(*out, executable);
        state.count("instantiations");
        Ok(())
    }

    fn cuGraphExecKernelNodeSetParams_v2(state, graph: usize, node: usize, params: *const KernelParams) {
        let work = state.kernel_work(&*params)?;
        state.update_node(graph, node, work)
    }

    fn cuGraphExecMemsetNodeSetParams(state, graph: usize, node: usize, params: *const MemsetParams, context: usize) {
        let work = state.fill_work(&*params, context);
        state.update_node(graph, node, work)
    }

    fn cuGraphExecMemcpyNodeSetParams(state, graph: usize, node: usize, params: *const MemcpyParams, context: usize) {
        let work = state.copy_work(&*params, context);
        state.update_node(graph, node, work)
    }

    fn cuGraphLaunch(state, graph: usize, stream: usize) {
        state.fail_in_turn("failing_graph_launch", OUT_OF_MEMORY)?;
        let Graph { nodes, launched, .. } = state.graph(graph, true);
        let nodes = nodes.clone();
        let mut previous = *launched;
        for Node { work, allocations } in nodes {
            let (mut op, now) = state.check(work);
            require!(now.allocations == allocations, "a node's memory has been freed since it was set");
            // Launches of one executable graph run in turn, whatever their streams.
            op.after = previous.take();
            state.enqueue(stream, op)?;
        }
        state.graph(graph, true).launched = Some(state.latest(stream));
        state.count("graph_launches");
        Ok(())
    }

    fn cuGraphExecDestroy(state, graph: usize) {
        let Graph { device, launched, .. } = *state.graph(graph, true);
        state.require_no_capture();
        let ended = launched.is_none_or(|end| state.has_reached(end));
        require!(ended || healthy(device).is_err(), "a graph is destroyed while in flight");
        state.graphs.remove(&graph);
        Ok(())
    }

    fn cuGraphDestroy(state, graph: usize) {
        state.graph(graph, false);
        state.graphs.remove(&graph);
        Ok(())
    }
}
