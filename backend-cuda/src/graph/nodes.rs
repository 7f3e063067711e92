//! The driver's graph objects, and how each step of a sequence becomes nodes of one.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
use cudarc::driver::sys::{
    CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUgraph_st, CUgraphExec_st, CUgraphNode_st,
};
use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::driver::Command;

use crate::api::{KernelNode, Raw, call};
use crate::device::Device;
use crate::memory::{address, fill_unit};
use crate::platform::CudaDriver;

pub(super) type Node = Raw<CUgraphNode_st>;

/// What one node does.
pub(super) enum Work<'a> {
    Fill(&'a CUDA_MEMSET_NODE_PARAMS),
    Copy(&'a CUDA_MEMCPY3D),
    Launch(&'a KernelNode),
}

/// Calls `take` with the work of each node that `step` needs, in order. The number and the kinds of
/// those nodes do not depend on the step's bindings, except that a varying step needs none in a
/// replay in which it has nothing to do.
pub(super) fn for_each(
    device: &Arc<Device>,
    step: Command<'_, CudaDriver>,
    mut take: impl FnMut(Work<'_>) -> Result<()>,
) -> Result<()> {
    match step {
        Command::Fill { dst, value } => {
            let unit = fill_unit(&value);
            if let Some(kernel) = device.fill_kernel.as_ref().filter(|_| unit.len() > 4) {
                let at = address(&dst);
                return kernel.with_launch(at, dst.len, unit, |it| take(Work::Launch(it)));
            }
            let count = dst.len as usize / unit.len();
            // The driver fills with units of at most 4 bytes. For a wider unit, the region is
            // treated as a matrix with one unit in each row, and each 4-byte column gets a node.
            let (width, height) = if unit.len() > 4 { (1, count) } else { (count, 1) };
            (0..).zip(unit.chunks(4)).try_for_each(|(column, word)| {
                take(Work::Fill(&CUDA_MEMSET_NODE_PARAMS {
                    dst: address(&dst) + 4 * column,
                    pitch: width * unit.len(),
                    value: word.iter().rfold(0, |value, &byte| value << 8 | u32::from(byte)),
                    elementSize: word.len() as u32,
                    width,
                    height,
                }))
            })
        }
        Command::Copy { src, dst } => take(Work::Copy(&row(address(&src), address(&dst), dst.len))),
        Command::Launch { kernel, grid, args } => {
            kernel.with_launch(device, grid, args, |launch| take(Work::Launch(launch)))
        }
        Command::Barrier => Ok(()),
        other => Err(other.unsupported()),
    }
}

/// Describes a plain copy as a three-dimensional one with a single row, the only form that a node
/// takes. Both sides are device memory, since a sequence is bound to no other space here.
fn row(src: u64, dst: u64, len: u64) -> CUDA_MEMCPY3D {
    CUDA_MEMCPY3D {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: CU_MEMORYTYPE_DEVICE,
        srcHost: null(),
        srcDevice: src,
        srcArray: null_mut(),
        reserved0: null_mut(),
        srcPitch: 0,
        srcHeight: 0,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: CU_MEMORYTYPE_DEVICE,
        dstHost: null_mut(),
        dstDevice: dst,
        dstArray: null_mut(),
        reserved1: null_mut(),
        dstPitch: 0,
        dstHeight: 0,
        WidthInBytes: len as usize,
        Height: 1,
        Depth: 1,
    }
}

/// A CUDA graph and its executable form. A queue holds a reference until its launch has ended.
pub(crate) struct Graph {
    /// The graph as it was built. It stays alive because an update names a node by its handle here.
    pub(super) template: Raw<CUgraph_st>,
    /// What is launched. It is null until all nodes have been added to the template.
    pub(super) executable: Raw<CUgraphExec_st>,
    pub(super) device: Arc<Device>,
}

impl Graph {
    /// Adds a node that runs after `previous`.
    ///
    /// # Safety
    /// The context must be current, no other thread may use the graph, and `previous` must be a
    /// node of this graph.
    pub(super) unsafe fn add(&self, previous: Option<&Node>, work: Work<'_>) -> Result<Node> {
        let graph = self.template.0;
        let context = self.device.context.0;
        let (after, count) = previous.map_or((null(), 0), |node| (&raw const node.0, 1));
        // SAFETY: the caller promises a current context, sole use of the graph and a valid
        // `previous`. The driver copies the parameters, and runs nothing yet.
        Raw::make(|out| unsafe {
            match work {
                Work::Fill(it) => {
                    call!(cuGraphAddMemsetNode(out, graph, after, count, it, context))
                }
                Work::Copy(it) => {
                    call!(cuGraphAddMemcpyNode(out, graph, after, count, it, context))
                }
                Work::Launch(it) => call!(cuGraphAddKernelNode_v2(out, graph, after, count, it)),
            }
        })
    }

    /// Changes what `node` does in later launches. Launches that are queued already stay as they
    /// were.
    ///
    /// # Safety
    /// The context must be current, and no other thread may use the graph. [`add`](Self::add) must
    /// have made `node` in this graph, for work of the same kind.
    pub(super) unsafe fn update(&self, Raw(node): Node, work: Work<'_>) -> Result<()> {
        let graph = self.executable.0;
        let context = self.device.context.0;
        // SAFETY: the caller promises a current context, sole use of the graph and a suitable node.
        // The driver copies the parameters, and runs nothing yet.
        unsafe {
            match work {
                Work::Fill(it) => call!(cuGraphExecMemsetNodeSetParams(graph, node, it, context)),
                Work::Copy(it) => call!(cuGraphExecMemcpyNodeSetParams(graph, node, it, context)),
                Work::Launch(it) => call!(cuGraphExecKernelNodeSetParams_v2(graph, node, it)),
            }
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let Ok(_entered) = self.device.enter() else { return };
        // SAFETY: this value owns both objects. Their launches have ended, since a queue holds a
        // reference until then.
        unsafe {
            if !self.executable.0.is_null() {
                let _ = call!(cuGraphExecDestroy(self.executable.0));
            }
            let _ = call!(cuGraphDestroy(self.template.0));
        }
    }
}
