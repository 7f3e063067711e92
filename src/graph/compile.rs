//! Compiling a graph: its kernels are compiled here, and `ebbtide_program` checks and plans it.

use ebbtide_program::{CompiledProgram, Payload, PlannedGraph};
use ebbtide_runtime_core::{ensure, error};

use super::value::KernelOrigin;
use super::{Graph, GraphKernel};
use crate::executable::{CompileFor, LocalParts, sealed};
use crate::{Client, Error, Executable, GcSettings, Kernel, Result, Source, Topology, kernel};

impl sealed::Program for Graph {
    fn compile(&self, compile_for: CompileFor<'_>) -> Result<Executable> {
        self.compile_for_device(compile_for, 0)
    }
}

impl Graph {
    /// A graph that a compiler has built, whose launches refer to `sources` by position.
    #[cfg(feature = "stablehlo")]
    pub(crate) fn with_sources(inner: ebbtide_program::Graph, sources: Vec<Source>) -> Self {
        let kernels = sources.into_iter().map(|source| GraphKernel::from(source).0).collect();
        Self { inner, kernels, ..Self::new("") }
    }

    /// Compiles the graph, to be loaded on the local device `device` unless others are named.
    pub(crate) fn compile_for_device(
        &self,
        compile_for: CompileFor<'_>,
        device: usize,
    ) -> Result<Executable> {
        let mut local = LocalParts { held: self.held.clone(), device, ..LocalParts::default() };
        let planned = self.inner.precheck().and_then(|()| match compile_for {
            CompileFor::Client(client) => self.plan_for_client(client, &mut local.kernels),
            CompileFor::Topology(topology) => self.plan_for_topology(topology),
        });
        let name = self.inner.name();
        let planned = planned.map_err(|error| error.within(format_args!("graph `{name}`")))?;
        let target = compile_for.kernel_target()?;
        let program =
            CompiledProgram::new(compile_for.platform(), &target, Payload::Graph(planned));
        Ok(Executable::new(program, local))
    }

    /// Loads each kernel on `client` and adds it to `loaded`, and then plans the graph.
    fn plan_for_client(&self, client: &Client, loaded: &mut Vec<Kernel>) -> Result<PlannedGraph> {
        // A backend that runs no graphs says so now, before any kernel is compiled for it.
        client.graphs()?;
        let settings = client.gc_settings()?;
        let reuse = |kernel: &Kernel| {
            let is_ours = kernel.0.client == *client;
            ensure!(is_ours, InvalidArgument, "its kernel is of another client");
            Ok(kernel.clone())
        };
        *loaded = self.map_kernels(reuse, |sources| kernel::load_sources(client, sources))?;
        self.inner.plan(loaded.iter().map(Kernel::to_compiled).collect(), &settings)
    }

    fn plan_for_topology(&self, topology: &Topology) -> Result<PlannedGraph> {
        let settings = GcSettings::from_env()?;
        let refuse = |_: &Kernel| {
            Err(error!(
                InvalidArgument,
                "its kernel is loaded on a client; to compile for a topology, give the graph its \
                 source"
            ))
        };
        let kernels = self.map_kernels(refuse, |sources| kernel::compile_for(topology, sources))?;
        self.inner.plan(kernels, &settings)
    }

    /// Converts each kernel that is loaded with `convert`, and all that are sources with one call
    /// of `compile`. An error names the first node that launches its kernel.
    fn map_kernels<T>(
        &self,
        convert: impl Fn(&Kernel) -> Result<T>,
        compile: impl FnOnce(Vec<Source>) -> Result<Vec<Result<T>>>,
    ) -> Result<Vec<T>> {
        let blame = |index| move |error: Error| error.within(self.inner.first_launch_of(index));
        let mut kernels = Vec::new();
        let mut sources = Vec::new();
        let mut positions = Vec::new();
        for (index, origin) in self.kernels.iter().enumerate() {
            match origin {
                KernelOrigin::Loaded(kernel) => {
                    kernels.push((index, convert(kernel).map_err(blame(index))?));
                }
                KernelOrigin::Source(source) => {
                    sources.push(copy_of(source).map_err(blame(index))?);
                    positions.push(index);
                }
            }
        }
        if !sources.is_empty() {
            for (index, kernel) in positions.into_iter().zip(compile(sources)?) {
                kernels.push((index, kernel.map_err(blame(index))?));
            }
        }
        kernels.sort_by_key(|(index, _)| *index);
        Ok(kernels.into_iter().map(|(_, kernel)| kernel).collect())
    }
}

impl GraphKernel {
    /// A copy of the kernel's source. Python keeps its sources in this form.
    #[doc(hidden)]
    pub fn to_source(&self) -> Result<Source> {
        match &self.0 {
            KernelOrigin::Source(source) => copy_of(source),
            KernelOrigin::Loaded(_) => Err(error!(InvalidArgument, "the kernel is already loaded")),
        }
    }
}

/// Compiling consumes a source, and a graph can be compiled many times, so each time takes a copy.
fn copy_of(source: &Source) -> Result<Source> {
    source.try_clone().ok_or_else(|| {
        error!(
            InvalidArgument,
            "its kernel is a function of this process; load it with `Client::kernel`, and give the \
             graph that"
        )
    })
}
