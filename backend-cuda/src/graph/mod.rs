//! Sequences as CUDA graphs: chains of nodes, of which a replay updates those whose memory has moved.

#[cfg_attr(not(ebbtide_loom), allow(unreachable_pub))]
pub mod instances;
mod nodes;

use std::sync::Arc;
use std::{fmt, ptr};

use cudarc::driver::sys::CUstream;
use ebbtide_runtime_core::driver::Arg;
use ebbtide_runtime_core::replay::Sequence;
use ebbtide_runtime_core::{ErrorKind, Result};
use smallvec::SmallVec;

use self::instances::Instances;
pub(crate) use self::nodes::Graph;
use self::nodes::Node;
use crate::api::{Raw, call};
use crate::device::Device;
use crate::memory::CudaSlab;
use crate::platform::CudaDriver;

/// The graphs of one sequence of a [`CudaDriver`].
#[derive(Default)]
pub struct CudaRecording(Instances<Instance>);

struct Instance {
    graph: Arc<Graph>,
    /// By step.
    nodes: Vec<SmallVec<[Node; 1]>>,
    /// One for each of the sequence's uses.
    bound: Vec<BoundArray>,
    /// The device's count when the nodes were last set. Once pages have been released, even the same
    /// place in a growable slab may have another allocation behind it.
    unmappings: u64,
}

/// What the graph has for a binding.
struct BoundArray {
    place: Place,
    /// The steps that touch it.
    steps: Vec<usize>,
}

/// A slab and an offset. An address would not do: the driver ties a copy or a fill to the allocation
/// that was there when it was told, and another may have taken its place.
#[derive(PartialEq)]
struct Place {
    slab: CudaSlab,
    offset: u64,
}

fn place(binding: &Arg<CudaSlab>) -> Place {
    let (region, _) = binding.array().expect("a binding is an array");
    Place { slab: region.slab, offset: region.offset }
}

/// One replay, about to be queued.
pub(crate) struct PreparedReplay {
    graph: Arc<Graph>,
    /// Those that the sequence has given up, and leaves to the queue's thread to destroy.
    retired: Vec<Arc<Graph>>,
}

impl PreparedReplay {
    /// Makes a graph of `sequence` ready to run on `bindings`, and queues nothing.
    ///
    /// # Safety
    /// The context is current. No other live queue has the number `queue`, and this one has
    /// launched or dropped what it prepared before.
    pub(crate) unsafe fn new(
        device: &Arc<Device>,
        queue: usize,
        sequence: &Sequence<CudaDriver>,
        bindings: &[Arg<CudaSlab>],
    ) -> Result<Self> {
        let CudaRecording(instances) = &sequence.recording;
        let mut retired = Vec::new();
        let mut kept = instances.take(queue, |it| Arc::get_mut(&mut it.graph).is_some());
        // SAFETY: the instance is of this sequence, and either this queue's or held by nobody else.
        match kept.as_mut().map(|it| unsafe { it.rebind(sequence, bindings) }) {
            Some(Err(cause)) if cause.kind() == ErrorKind::DeviceLost => return Err(cause),
            // Which updates a driver takes depends on its version and on the kind of allocation.
            Some(Err(_)) => retired.extend(kept.take().map(|it| it.graph)),
            _ => {}
        }
        let instance = kept.map_or_else(|| Instance::new(device, sequence, bindings), Ok)?;
        let graph = instance.graph.clone();
        retired.extend(instances.put(queue, instance).map(|it| it.graph));
        Ok(Self { graph, retired })
    }

    /// # Safety
    /// The context is current, and the bindings stay valid and free of conflicts until it has ended.
    pub(crate) unsafe fn launch(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise, and no other queue takes an instance whose graph we hold.
        unsafe { call!(cuGraphLaunch(self.graph.executable.0, stream)) }
    }

    /// What has to live until the launch has ended.
    pub(crate) fn into_graphs(self) -> impl Iterator<Item = Arc<Graph>> {
        self.retired.into_iter().chain([self.graph])
    }
}

impl Instance {
    #[cold]
    fn new(
        device: &Arc<Device>,
        sequence: &Sequence<CudaDriver>,
        bindings: &[Arg<CudaSlab>],
    ) -> Result<Self> {
        let _entered = device.enter()?;
        let unmappings = device.unmappings();
        // SAFETY: it writes one handle.
        let template = Raw::make(|out| unsafe { call!(cuGraphCreate(out, 0)) })?;
        let mut graph =
            Graph { template, executable: Raw(ptr::null_mut()), device: device.clone() };
        let uses = sequence.uses();
        let mut nodes = Vec::new();
        let mut last = None;
        let bind =
            |&(at, _): &(usize, _)| BoundArray { place: place(&bindings[at]), steps: Vec::new() };
        let mut bound: Vec<_> = uses.iter().map(bind).collect();
        for (index, step) in sequence.steps().iter().enumerate() {
            let mut added = SmallVec::new();
            let add = |work: nodes::Work<'_>| {
                // SAFETY: the context is current, and the graph is ours alone.
                added.push(*last.insert(unsafe { graph.add(last.as_ref(), work) }?));
                Ok(())
            };
            step.bind(bindings, |command| nodes::for_each(device, command, add))?;
            nodes.push(added);
            for (region, _) in step.accesses() {
                bound[uses.partition_point(|&(at, _)| at < region.slab)].steps.push(index);
            }
        }
        // SAFETY: it writes one handle.
        graph.executable =
            Raw::make(|out| unsafe { call!(cuGraphInstantiateWithFlags(out, template.0, 0)) })?;
        Ok(Self { graph: Arc::new(graph), nodes, bound, unmappings })
    }

    /// After an error the instance is of no more use.
    ///
    /// # Safety
    /// It was made for `sequence`, the context is current, and no other thread uses the graph.
    unsafe fn rebind(
        &mut self,
        sequence: &Sequence<CudaDriver>,
        bindings: &[Arg<CudaSlab>],
    ) -> Result<()> {
        let mut stale = SmallVec::<[usize; 32]>::new();
        let unmappings = self.graph.device.unmappings();
        let remapped = std::mem::replace(&mut self.unmappings, unmappings) != unmappings;
        for (bound, &(at, _)) in self.bound.iter_mut().zip(sequence.uses()) {
            let now = place(&bindings[at]);
            if remapped || bound.place != now {
                bound.place = now;
                stale.extend_from_slice(&bound.steps);
            }
        }
        stale.sort_unstable();
        stale.dedup();
        stale.into_iter().try_for_each(|index| {
            let mut nodes = self.nodes[index].iter();
            let update = |work: nodes::Work<'_>| {
                // SAFETY: the caller's promise, and a step always gives nodes of the same kinds.
                unsafe { self.graph.update(*nodes.next().expect("it was added"), work) }
            };
            let step = &sequence.steps()[index];
            step.bind(bindings, |command| nodes::for_each(&self.graph.device, command, update))
        })
    }
}

impl fmt::Debug for CudaRecording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CudaRecording")
    }
}
