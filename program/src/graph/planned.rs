//! A graph that has been checked and planned, which is the only form that can be stored or run.
//!
//! Note [Only checked graphs]: a backend runs a schedule without checking it, so a mistake that got
//! this far would let a kernel leave its memory. [`PlannedGraph::new`] is therefore the only way to
//! make a planned graph, for the builder and for the reader of files alike, and nothing changes one
//! afterwards. A file holds no plan that could be forged: the plan is made again when it is read.

use std::fmt;
use std::sync::Arc;

use ebbtide_runtime_core::client::Kernel;
use ebbtide_runtime_core::ensure;
use ebbtide_runtime_core::executable::{Description, HeldArray, ScalarParameter, Schedule};
use ebbtide_runtime_core::wire::{Reader, Writer};

use super::body::{Body, Storage, Variable};
use super::check::{check, check_size};
use super::memory::{MemoryLayout, separate_results};
use super::schedule;
use crate::compiled::Purpose;
use crate::kernel::KernelCode;
use crate::kernel_table::KernelTable;
use crate::{CompiledKernel, GcSettings, HostCallback, Plan, Result};

/// A graph that has passed its checks, with its kernels and a place in memory for each value.
/// [`Graph::plan`](crate::Graph::plan) makes one, and it cannot be changed.
pub struct PlannedGraph {
    /// The graph as it was built, and then the copies that `separate_results` has added.
    pub(super) body: Body,
    pub(super) kernels: Vec<CompiledKernel>,
    /// The share of the temporaries' bytes that is freed after its last use. It is stored with the
    /// graph, so that a reader's own settings do not change the plan.
    fraction: f64,
    pub(super) layout: MemoryLayout,
    description: Box<Description>,
}

impl PlannedGraph {
    pub(super) fn new(mut body: Body, kernels: Vec<CompiledKernel>, fraction: f64) -> Result<Self> {
        check(&body, &kernels)?;
        separate_results(&mut body);
        // The added copies are stored too, and must not take the graph past what a reader accepts.
        check_size(&body)?;
        let mut settings = GcSettings::default();
        settings.fraction = fraction;
        let layout = MemoryLayout::plan(&body, &settings)?;
        let description = Box::new(describe(&body, &kernels, &layout));
        Ok(Self { body, kernels, fraction, layout, description })
    }

    /// What the graph takes, makes and needs on each device.
    #[inline]
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The kernels that the graph was planned with, in the same order.
    pub fn kernels(&self) -> &[CompiledKernel] {
        &self.kernels
    }

    /// Describes where each value lies, and when.
    pub fn plan(&self) -> Plan {
        Plan::new(self)
    }

    /// Turns the graph into steps for a backend's
    /// [`load_schedule`](ebbtide_runtime_core::executable::Graphs::load_schedule).
    ///
    /// `load_kernel` is called with each of the [`kernels`](Self::kernels) and its position, and
    /// returns that kernel as the backend has loaded it. `callbacks` are bound to the nodes that
    /// use them; it is an error if one is missing, or does not fit its nodes.
    ///
    /// Every step stays within its buffers and writes only what it may, provided that each loaded
    /// kernel keeps to the signature that it was planned with. Whoever loads the schedule vouches
    /// for that.
    pub fn schedule(
        &self,
        mut load_kernel: impl FnMut(usize, &CompiledKernel) -> Result<Arc<dyn Kernel>>,
        callbacks: &[HostCallback],
    ) -> Result<Schedule> {
        let load = |(index, kernel)| {
            load_kernel(index, kernel).map_err(|error| error.within(self.first_launch_of(index)))
        };
        let loaded = self.kernels.iter().enumerate().map(load).collect::<Result<Vec<_>>>()?;
        schedule::build(self, &loaded, callbacks)
    }

    fn first_launch_of(&self, kernel: usize) -> String {
        self.body.first_launch_of(kernel, &self.kernels)
    }

    /// The oldest format version that can store the graph.
    pub(crate) fn format_version(&self) -> u64 {
        self.body.format_version().max(KernelTable::new(&self.kernels).format_version())
    }

    /// The graph's part of a file, or of what a fingerprint hashes.
    pub(crate) fn payload(&self, purpose: Purpose) -> Result<Vec<u8>> {
        let mut out = Writer::default();
        out.put(&self.fraction.to_bits());
        KernelTable::new(&self.kernels).write(&mut out);
        out.put(&self.body);
        for (index, kernel) in self.kernels.iter().enumerate() {
            let KernelCode::InProcess(id) = kernel.code else { continue };
            ensure!(
                purpose == Purpose::Fingerprint,
                Unsupported,
                "graph `{}` cannot be serialized: the kernel of {} is a Rust closure or another \
                 function that exists only in this process; write it in a language that is \
                 compiled",
                self.body.name,
                self.first_launch_of(index)
            );
            // Such a kernel's code cannot be hashed, so the fingerprint covers its identity.
            out.put(&std::process::id()).put(&Some(id));
        }
        out.finish()
    }

    /// Reads what [`payload`](Self::payload) wrote for a file, and checks and plans the graph as if
    /// it had just been built.
    pub(crate) fn read(payload: &[u8]) -> Result<Self> {
        let mut input = Reader(payload);
        let fraction = f64::from_bits(input.get()?);
        let kernels = KernelTable::read(&mut input)?;
        let body = input.get()?;
        input.finish()?;
        Self::new(body, kernels, fraction)
    }
}

impl fmt::Debug for PlannedGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PlannedGraph({}, {} nodes)", self.body.name, self.body.nodes.len())
    }
}

fn describe(body: &Body, kernels: &[CompiledKernel], layout: &MemoryLayout) -> Description {
    let mut description = Description::default();
    description.name.clone_from(&body.name);
    for storage in &body.storages {
        if let Storage::Parameter { value_type, donated } = storage {
            if *donated {
                description.donated.push(description.parameters.len());
            }
            description.parameters.push(value_type.clone());
        } else if let Storage::Held { value_type, writable } = storage {
            description.held.push(HeldArray::new(value_type.clone(), *writable));
        }
    }
    let scalar = |variable: &Variable| match *variable {
        Variable::Integer(bounds) => Some(ScalarParameter::Integer(bounds.least..=bounds.most)),
        Variable::Typed(dtype) => Some(ScalarParameter::Typed(dtype)),
        Variable::Index => None,
    };
    description.scalars = body.variables.iter().filter_map(scalar).collect();
    description.outputs = body.results.iter().map(|result| result.value_type.clone()).collect();
    description.memory = layout.needs;
    description.code_size = KernelTable::new(kernels).code_size();
    description
}
