//! Replaying a sequence of commands as one CUDA graph.
//!
//! The engine replays a sequence again and again, each time with other *bindings*, the arrays that
//! its steps work on. One launch of a graph costs the host much less than a call for each step. So
//! the first replay builds a graph, with its nodes in a chain, and a later one updates only the
//! nodes whose bindings have moved, and those that depend on the replay's scalars.
//!
//! `nodes` turns steps into nodes, and `instances` shares a sequence's graphs out among queues.

#[cfg_attr(not(ebbtide_loom), allow(unreachable_pub))]
pub mod instances;
mod nodes;

use std::sync::Arc;
use std::{fmt, ptr};

use cudarc::driver::sys::CUstream;
use ebbtide_runtime_core::driver::Arg;
use ebbtide_runtime_core::executable::ReplayStats;
use ebbtide_runtime_core::replay::Sequence;
use ebbtide_runtime_core::sync::Rank;
use ebbtide_runtime_core::sync::parking::Mutex;
use ebbtide_runtime_core::{Error, ErrorKind, Result, ensure, error};
use smallvec::SmallVec;

use self::instances::Instances;
pub(crate) use self::nodes::Graph;
use self::nodes::Node;
use crate::api::{Raw, call};
use crate::device::Device;
use crate::memory::CudaSlab;
use crate::platform::CudaDriver;

/// The graphs of one sequence of a [`CudaDriver`].
pub struct CudaRecording {
    instances: Instances<Instance>,
    stats: Mutex<ReplayStats>,
}

impl Default for CudaRecording {
    fn default() -> Self {
        let stats = Mutex::new(Rank::Leaf, ReplayStats::default());
        Self { instances: Instances::default(), stats }
    }
}

impl CudaRecording {
    pub(crate) fn stats(&self) -> ReplayStats {
        self.stats.lock().clone()
    }

    /// Counts a replay that has run as a graph.
    pub(crate) fn note_launch(&self) {
        self.stats.lock().graph_launches += 1;
    }

    /// Counts a replay that could not run as a graph because of `cause`.
    pub(crate) fn note_fallback(&self, cause: Error) {
        let mut stats = self.stats.lock();
        stats.fallbacks += 1;
        stats.last_error = Some(cause);
    }
}

/// One copy of a sequence's graph, with a record of the memory that its nodes now point to.
struct Instance {
    graph: Arc<Graph>,
    /// The nodes of each step. A wide fill has several if the device has no kernel for it.
    nodes: Vec<SmallVec<[Node; 1]>>,
    /// One entry for each of [`Sequence::uses`], in the same order.
    bound: Vec<BoundArray>,
    /// The indices of the steps that depend on a replay's scalars.
    varying: Vec<usize>,
    /// [`Device::unmappings`] at the time when the nodes were last set. Once pages have been
    /// released, even the same place in a growable slab may have another allocation behind it.
    unmappings: u64,
}

/// The memory that the graph's nodes now use for one binding.
struct BoundArray {
    place: Place,
    /// The indices of the steps that use the binding.
    steps: Vec<usize>,
}

/// Where a binding starts. An address would not do: the driver ties a copy or a fill to the
/// allocation that was at the address when the node was set, and another may have taken its place.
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
    /// Graphs that the sequence no longer keeps. They go into the batch, so that the queue's thread
    /// destroys them and the caller does not have to.
    retired: Vec<Arc<Graph>>,
}

impl PreparedReplay {
    /// Updates or builds a graph of `sequence` so that it will run on `bindings`. Queues nothing.
    ///
    /// # Safety
    /// The context of `device` must be current. No other live queue may have the number `queue`,
    /// and this queue must have launched or dropped the replay that it prepared before.
    pub(crate) unsafe fn new(
        device: &Arc<Device>,
        queue: usize,
        sequence: &Sequence<CudaDriver>,
        bindings: &[Arg<CudaSlab>],
    ) -> Result<Self> {
        let CudaRecording { instances, stats } = &sequence.recording;
        let mut retired = Vec::new();
        // An instance is idle if no batch in flight holds a reference to its graph.
        let mut kept = instances.take(queue, |it| Arc::get_mut(&mut it.graph).is_some());
        // SAFETY: the context is current and the instance is of this sequence. No other thread uses
        // it, since it is either this queue's or idle.
        match kept.as_mut().map(|it| unsafe { it.rebind(sequence, bindings) }) {
            Some(Err(cause)) if cause.kind() == ErrorKind::DeviceLost => return Err(cause),
            // Which updates a driver accepts depends on its version and on the kind of allocation.
            // If it refuses one, give the instance up and build another.
            Some(Err(cause)) => {
                stats.lock().last_error = Some(cause);
                retired.extend(kept.take().map(|it| it.graph));
            }
            _ => {}
        }
        let build = || {
            Instance::new(device, sequence, bindings).inspect(|_| stats.lock().graph_builds += 1)
        };
        let instance = kept.map_or_else(build, Ok)?;
        let graph = instance.graph.clone();
        retired.extend(instances.put(queue, instance).map(|it| it.graph));
        Ok(Self { graph, retired })
    }

    /// Launches the graph on `stream`.
    ///
    /// # Safety
    /// The context must be current. The bindings must stay valid, and free of conflicting accesses,
    /// until the launch has ended.
    pub(crate) unsafe fn launch(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller answers for the context and the bindings. No other queue can update
        // the graph, since none takes an instance while we hold a reference to its graph.
        unsafe { call!(cuGraphLaunch(self.graph.executable.0, stream)) }
    }

    /// The graphs that must stay alive until the launch has ended.
    pub(crate) fn into_graphs(self) -> impl Iterator<Item = Arc<Graph>> {
        self.retired.into_iter().chain([self.graph])
    }
}

impl Instance {
    /// Builds a graph of `sequence` on `bindings`.
    #[cold]
    fn new(
        device: &Arc<Device>,
        sequence: &Sequence<CudaDriver>,
        bindings: &[Arg<CudaSlab>],
    ) -> Result<Self> {
        let _entered = device.enter()?;
        let unmappings = device.unmappings();
        // SAFETY: the call only writes one handle.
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
                // SAFETY: the context is current, no other thread has seen the graph yet, and
                // `last` is its latest node.
                added.push(*last.insert(unsafe { graph.add(last.as_ref(), work) }?));
                Ok(())
            };
            step.bind(bindings, |command| nodes::for_each(device, command, add))?;
            nodes.push(added);
            for (region, _) in step.accesses() {
                bound[uses.partition_point(|&(at, _)| at < region.slab)].steps.push(index);
            }
        }
        // SAFETY: the template is live, and the call only writes one handle.
        graph.executable =
            Raw::make(|out| unsafe { call!(cuGraphInstantiateWithFlags(out, template.0, 0)) })?;
        let varying = (0..nodes.len()).filter(|&index| sequence.steps()[index].varies()).collect();
        Ok(Self { graph: Arc::new(graph), nodes, bound, varying, unmappings })
    }

    /// Updates the nodes of every step that varies, or whose bindings have moved. It fails if a
    /// varying step has become empty or has ceased to be, since nodes cannot be added or removed.
    /// After an error the instance is half updated, and must not be launched again.
    ///
    /// # Safety
    /// The instance must have been made for `sequence`, the context must be current, and no other
    /// thread may use the graph.
    unsafe fn rebind(
        &mut self,
        sequence: &Sequence<CudaDriver>,
        bindings: &[Arg<CudaSlab>],
    ) -> Result<()> {
        let mut stale = SmallVec::<[usize; 32]>::from_slice(&self.varying);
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
                let node = nodes.next().ok_or_else(|| error!(Unsupported, "a step has no node"))?;
                // SAFETY: the caller promises a current context and sole use of the graph. A step
                // always gives the same kinds of node in the same order, so this node suits `work`.
                unsafe { self.graph.update(*node, work) }
            };
            let step = &sequence.steps()[index];
            step.bind(bindings, |command| nodes::for_each(&self.graph.device, command, update))?;
            ensure!(nodes.next().is_none(), Unsupported, "a step has become empty");
            Ok(())
        })
    }
}

impl fmt::Debug for CudaRecording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CudaRecording")
    }
}
