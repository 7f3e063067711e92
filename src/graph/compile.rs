//! Compiling a graph: its kernels are compiled here, and `ebbtide_program` checks and plans it.

use ebbtide_program::{CompiledKernel, CompiledProgram, Payload, PlannedGraph};
use ebbtide_runtime_core::{ensure, error};

use super::Graph;
use super::value::KernelOrigin;
use crate::executable::{CompileFor, LocalParts, sealed};
use crate::{Client, Executable, GcSettings, Kernel, Result, Source, Topology};

impl sealed::Program for Graph {
    fn compile(&self, compile_for: CompileFor<'_>) -> Result<Executable> {
        let mut local = LocalParts { held: self.held.clone(), ..LocalParts::default() };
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
}

impl Graph {
    /// Loads each kernel on `client` and adds it to `loaded`, and then plans the graph.
    fn plan_for_client(&self, client: &Client, loaded: &mut Vec<Kernel>) -> Result<PlannedGraph> {
        // A backend that runs no graphs says so now, before any kernel is compiled for it.
        client.graphs()?;
        let settings = client.gc_settings()?;
        *loaded = self.map_kernels(|kernel| kernel.load_on(client))?;
        self.inner.plan(loaded.iter().map(Kernel::to_compiled).collect(), &settings)
    }

    fn plan_for_topology(&self, topology: &Topology) -> Result<PlannedGraph> {
        let settings = GcSettings::from_env()?;
        self.inner.plan(self.map_kernels(|kernel| kernel.compile_for(topology))?, &settings)
    }

    /// Applies `convert` to each kernel. An error names the first node that launches the kernel.
    fn map_kernels<T>(&self, convert: impl Fn(&KernelOrigin) -> Result<T>) -> Result<Vec<T>> {
        let convert = |(index, kernel)| {
            convert(kernel).map_err(|error| error.within(self.inner.first_launch_of(index)))
        };
        self.kernels.iter().enumerate().map(convert).collect()
    }
}

impl KernelOrigin {
    fn load_on(&self, client: &Client) -> Result<Kernel> {
        match self {
            Self::Loaded(kernel) => {
                let is_ours = kernel.0.client == *client;
                ensure!(is_ours, InvalidArgument, "its kernel is of another client");
                Ok(kernel.clone())
            }
            Self::Source(source) => client.kernel(copy_of(source)?),
        }
    }

    fn compile_for(&self, topology: &Topology) -> Result<CompiledKernel> {
        match self {
            Self::Loaded(_) => Err(error!(
                InvalidArgument,
                "its kernel is loaded on a client; to compile for a topology, give the graph its \
                 source"
            )),
            Self::Source(source) => copy_of(source)?.compile_for(topology),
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
