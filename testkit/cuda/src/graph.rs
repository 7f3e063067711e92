//! Graphs that are chains of fills, copies and launches.

use std::collections::HashMap;

use crate::launch::Kernel;
use crate::memory::Fill;
use crate::stream::{Op, Position};
use crate::world::{INVALID_VALUE, Status, World, exports, healthy, require, violation};

/// A `CUgraph` or a `CUgraphExec`.
#[derive(Clone)]
pub(crate) struct Graph {
    pub(crate) device: usize,
    nodes: Vec<Node>,
    /// The index of each node, by its handle.
    indices: HashMap<usize, usize>,
    /// What it was instantiated from, if it is executable.
    template: Option<usize>,
    /// The end of its latest launch.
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

#[repr(C)]
struct Side {
    offsets: [usize; 4],
    memory_type: u32,
    host: usize,
    device: u64,
    /// The array, a reserved word, the pitch and the height.
    unmodelled: [usize; 4],
}

impl World {
    fn graph(&mut self, handle: usize, executable: bool) -> &mut Graph {
        let found = self.graphs.get(&handle).filter(|it| it.template.is_some() == executable);
        let found =
            found.unwrap_or_else(|| violation(format_args!("{handle:#x} is no live graph")));
        self.require_current(found.device, "a graph");
        self.graphs.get_mut(&handle).expect("it is live")
    }

    /// # Safety
    /// There is a value for each parameter of the function.
    unsafe fn kernel_work(&mut self, it: &KernelParams) -> Status<Work> {
        require!(it.unmodelled == [0; 3], "only a function with plain parameters is modelled");
        // SAFETY: the caller's promise.
        unsafe { self.kernel(it.function, (it.grid, it.block, it.shared_bytes), it.params) }
            .map(Work::Launch)
    }

    fn fill_work(&self, it: &MemsetParams, context: usize) -> Work {
        self.require_current(self.device_of(context), "a fill node");
        let size = it.element_size as usize;
        require!(
            [1, 2, 4].contains(&size) && u64::from(it.value) >> (8 * size) == 0 && it.width > 0,
            "a fill node has {} elements of {size} bytes, each {:#x}",
            it.width,
            it.value
        );
        let pitch = if it.height == 1 { it.width * size } else { it.pitch };
        Work::Fill(Fill::new((it.dst, pitch, it.height), &it.value.to_le_bytes()[..size], it.width))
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

    /// Checks `work` as if it were queued now.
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

    /// # Safety
    /// There are `count` handles at `after`.
    unsafe fn add_node(
        &mut self,
        graph: usize,
        (after, count): (*const usize, usize),
        work: Work,
    ) -> Status<usize> {
        healthy(self.current())?;
        let handle = self.new_handle();
        let (_, node) = self.check(work);
        let Graph { nodes, indices, .. } = self.graph(graph, false);
        // SAFETY: the caller's promise.
        let previous = (count == 1).then(|| indices.get(unsafe { &*after }).copied()).flatten();
        require!(
            count == nodes.len().min(1) && previous == nodes.len().checked_sub(1),
            "a node does not follow the one before it, so they would race"
        );
        indices.insert(handle, nodes.len());
        nodes.push(node);
        Ok(handle)
    }

    fn update_node(&mut self, graph: usize, handle: usize, work: Work) -> Status {
        let Graph { device, template, .. } = *self.graph(graph, true);
        healthy(device)?;
        // A node's handle dies with its graph.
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
    fn cuGraphCreate(world, out: *mut usize, flags: u32) {
        let device = world.current();
        let (nodes, indices, template, launched) = Default::default();
        healthy(device)?;
        *out = world.new_handle();
        world.graphs.insert(*out, Graph { device, nodes, indices, template, launched });
        Ok(())
    }

    fn cuGraphAddKernelNode_v2(world, out: *mut usize, graph: usize, after: *const usize, count: usize, params: *const KernelParams) {
        let work = world.kernel_work(&*params)?;
        world.add_node(graph, (after, count), work).map(|node| *out = node)
    }

    fn cuGraphAddMemsetNode(world, out: *mut usize, graph: usize, after: *const usize, count: usize, params: *const MemsetParams, context: usize) {
        let work = world.fill_work(&*params, context);
        world.add_node(graph, (after, count), work).map(|node| *out = node)
    }

    fn cuGraphAddMemcpyNode(world, out: *mut usize, graph: usize, after: *const usize, count: usize, params: *const MemcpyParams, context: usize) {
        let work = world.copy_work(&*params, context);
        world.add_node(graph, (after, count), work).map(|node| *out = node)
    }

    fn cuGraphInstantiateWithFlags(world, out: *mut usize, graph: usize, flags: u64) {
        require!(flags == 0, "no flag of instantiation is modelled");
        let executable = Graph { template: Some(graph), ..world.graph(graph, false).clone() };
        world.require_no_capture();
        healthy(executable.device)?;
        world.require_room(executable.device, 1)?;
        *out = world.new_handle();
        world.graphs.insert(*out, executable);
        world.count("instantiations");
        Ok(())
    }

    fn cuGraphExecKernelNodeSetParams_v2(world, graph: usize, node: usize, params: *const KernelParams) {
        let work = world.kernel_work(&*params)?;
        world.update_node(graph, node, work)
    }

    fn cuGraphExecMemsetNodeSetParams(world, graph: usize, node: usize, params: *const MemsetParams, context: usize) {
        let work = world.fill_work(&*params, context);
        world.update_node(graph, node, work)
    }

    fn cuGraphExecMemcpyNodeSetParams(world, graph: usize, node: usize, params: *const MemcpyParams, context: usize) {
        let work = world.copy_work(&*params, context);
        world.update_node(graph, node, work)
    }

    fn cuGraphLaunch(world, graph: usize, stream: usize) {
        let Graph { nodes, launched, .. } = world.graph(graph, true);
        let nodes = nodes.clone();
        let mut previous = *launched;
        for Node { work, allocations } in nodes {
            let (mut op, now) = world.check(work);
            require!(now.allocations == allocations, "a node's memory has been freed since it was set");
            // Launches of one executable graph run in turn, whatever their streams.
            op.after = previous.take();
            world.enqueue(stream, op)?;
        }
        world.graph(graph, true).launched = Some(world.latest(stream));
        world.count("graph_launches");
        Ok(())
    }

    fn cuGraphExecDestroy(world, graph: usize) {
        let Graph { device, launched, .. } = *world.graph(graph, true);
        world.require_no_capture();
        let ended = launched.is_none_or(|end| world.has_reached(end));
        require!(ended || healthy(device).is_err(), "a graph is destroyed while in flight");
        world.graphs.remove(&graph);
        Ok(())
    }

    fn cuGraphDestroy(world, graph: usize) {
        world.graph(graph, false);
        world.graphs.remove(&graph);
        Ok(())
    }
}
