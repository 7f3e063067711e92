//! A graph as an executable.

use std::sync::Arc;

use ebbtide_runtime_core::executable::{self, Description};
use ebbtide_runtime_core::wire::{Reader, Writer};
use ebbtide_runtime_core::{ensure, error};

use super::body::{Body, Node, Storage};
use super::check::{check, check_size};
use super::memory::Memory;
use super::schedule::schedule;
use super::value::Origin;
use super::{Graph, Plan};
use crate::executable::{Compiled, Kind, Purpose, Site, sealed};
use crate::kernel::Portable;
use crate::{Client, Executable, GcSettings, HostCallback, Kernel, Result, Threshold};

struct CompiledGraph {
    /// With its results separated.
    body: Body,
    kernels: Vec<Portable>,
    /// The share of temporary bytes that is freed after its last use.
    fraction: f64,
    memory: Memory,
    description: Description,
}

impl CompiledGraph {
    fn new(mut body: Body, kernels: Vec<Portable>, fraction: f64) -> Result<Self> {
        check(&body, &kernels)?;
        body.separate_results();
        // What is stored has to pass again.
        check_size(&body)?;
        let mut settings = GcSettings::default();
        settings.fraction = fraction;
        let memory = Memory::plan(&body, &settings)?;

        let mut description = Description::default();
        for storage in &body.storages {
            if let Storage::Parameter { value_type, donated } = storage {
                description.donated.extend(donated.then_some(description.parameters.len()));
                description.parameters.push(value_type.clone());
            }
        }
        description.outputs = body.results.iter().map(|it| it.value_type.clone()).collect();
        description.code_size =
            kernels.iter().flat_map(|it| &it.binary).map(|it| it.len() as u64).sum();
        (description.name, description.memory) = (body.name.clone(), memory.needs);
        Ok(Self { body, kernels, fraction, memory, description })
    }
}

impl Body {
    /// Names the first node that launches `kernel`.
    fn launcher_of(&self, kernel: usize, kernels: &[Portable]) -> String {
        let launches =
            |node: &Node| matches!(node, Node::Launch { kernel: it, .. } if *it == kernel);
        let first = self.nodes.iter().position(launches);
        first.map_or(format!("kernel {kernel}"), |index| self.nodes[index].label(index, kernels))
    }
}

impl Origin {
    fn compile(&self, site: Site<'_>) -> Result<Portable> {
        let source = match (self, site) {
            (Self::Loaded(kernel), Site::Client(client)) => {
                ensure!(kernel.0.client == *client, InvalidArgument, "its kernel is of another client");
                return Ok(kernel.portable());
            }
            (Self::Loaded(_), Site::Topology(_)) => {
                return Err(error!(InvalidArgument, "its kernel is loaded on a client; to compile for a topology, give the graph its source"));
            }
            (Self::Source(source), _) => source.try_clone().ok_or_else(|| {
                error!(InvalidArgument, "its kernel is a function of this process; load it with `Client::kernel`, and give the graph that")
            })?,
        };
        match site {
            Site::Client(client) => client.kernel(source).map(|kernel| kernel.portable()),
            Site::Topology(topology) => Portable::compile(source, topology),
        }
    }
}

impl Graph {
    fn compile_at(&self, site: Site<'_>) -> Result<CompiledGraph> {
        self.mistake.clone().map_or_else(|| check_size(&self.body), Err)?;
        let settings = match site {
            Site::Client(client) => {
                client.graphs()?;
                client.gc_settings()?
            }
            Site::Topology(_) => GcSettings::from_env()?,
        };
        let compile = |(index, origin): (usize, &Origin)| {
            origin.compile(site).map_err(|error| error.within(self.body.launcher_of(index, &[])))
        };
        let kernels = self.kernels.iter().enumerate().map(compile).collect::<Result<_>>()?;
        let fraction = if settings.threshold == Threshold::Off { 0.0 } else { settings.fraction };
        CompiledGraph::new(self.body.clone(), kernels, fraction)
    }
}

impl sealed::Program for Graph {
    fn compile(&self, site: Site<'_>) -> Result<Executable> {
        let compiled = self
            .compile_at(site)
            .map_err(|it| it.within(format_args!("graph `{}`", self.body.name)))?;
        Ok(Executable::new(site.platform(), &site.kernel_target()?, compiled))
    }
}

/// Reads a payload. It is checked and planned again, as if it had just been built.
pub(crate) fn read(payload: &[u8]) -> Result<Box<dyn Compiled>> {
    let mut input = Reader(payload);
    let (fraction, kernels, body) = (f64::from_bits(input.get()?), input.get()?, input.get()?);
    input.finish()?;
    Ok(Box::new(CompiledGraph::new(body, kernels, fraction)?))
}

impl Compiled for CompiledGraph {
    fn description(&self) -> &Description {
        &self.description
    }

    fn kind(&self) -> Kind {
        Kind::Graph
    }

    fn payload(&self, purpose: Purpose) -> Result<Vec<u8>> {
        let mut out = Writer::default();
        out.put(&self.fraction.to_bits()).put(&self.kernels).put(&self.body);
        for (index, kernel) in self.kernels.iter().enumerate().filter(|it| it.1.binary.is_none()) {
            ensure!(
                purpose == Purpose::Fingerprint,
                Unsupported,
                "graph `{}` cannot be serialized: the kernel of {} is a Rust closure or another \
                 function that exists only in this process; write it in a language that is compiled",
                self.body.name,
                self.body.launcher_of(index, &self.kernels)
            );
            // Nothing can be known of such a kernel but which one it is.
            let address = kernel.loaded.as_ref().map(|it| Arc::as_ptr(&it.0).addr());
            out.put(&std::process::id()).put(&address);
        }
        out.finish()
    }

    fn plan(&self) -> Option<Plan> {
        Some(Plan::new(&self.body, &self.kernels, &self.memory))
    }

    fn load(
        &self,
        client: &Client,
        target: &str,
        devices: &[usize],
        callbacks: &[HostCallback],
    ) -> Result<Arc<dyn executable::Executable>> {
        let backend = &client.live()?.backend;
        if self
            .kernels
            .iter()
            .any(|kernel| kernel.loaded_on(client).is_none() && kernel.binary.is_some())
        {
            devices.iter().try_for_each(|&device| backend.check_target(device, target))?;
        }
        let load = |(index, kernel): (usize, &Portable)| {
            kernel.load(client).map_err(|it| it.within(self.body.launcher_of(index, &self.kernels)))
        };
        let kernels: Vec<Kernel> =
            self.kernels.iter().enumerate().map(load).collect::<Result<_>>()?;
        let schedule = schedule((&self.body, &self.memory), (&self.kernels, &kernels), callbacks)?;
        // SAFETY: `check` has held every node to its command's contract, with the signatures that the
        // kernels have. The plan keeps each value in its binding, and apart from those live with it.
        unsafe { client.graphs()?.load_schedule(schedule, devices) }
    }
}
