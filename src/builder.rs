//! Choosing a backend and its options.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_engine::{Engine, Options};
use ebbtide_runtime_core::driver::Driver;
use ebbtide_runtime_core::{client, ensure, error};

use crate::client::Runtime;
use crate::cluster::Job;
use crate::stablehlo::plugins;
use crate::{
    Client, Cluster, CollectorKind, ErrorKind, GcSettings, OptionValue, Result, Threshold,
};

/// The platforms of this build.
pub(crate) const BUILT: &[&str] = &[
    #[cfg(feature = "cpu")]
    "cpu",
    #[cfg(feature = "cuda")]
    "cuda",
    #[cfg(feature = "vulkan")]
    "vulkan",
    #[cfg(any(feature = "cuda", feature = "vulkan"))]
    "gpu",
];

type Start = dyn FnOnce(&Options) -> Result<Runtime> + Send;

enum Backend {
    Best,
    Named(String),
    Plugin(PathBuf),
    Driver(Box<Start>),
    Client(Arc<dyn client::Client>),
}

/// The options of a [`Client`]. A garbage setting that is not given comes from the environment.
#[must_use]
pub struct ClientBuilder {
    backend: Backend,
    pub(crate) engine: Options,
    /// Whether any option of the engine was given.
    tuned: bool,
    threshold: Option<Threshold>,
    fast: Option<bool>,
    fraction: Option<f64>,
    device_count: Option<usize>,
    threads: Option<usize>,
    library_folders: Vec<PathBuf>,
    plugin_options: Vec<(String, OptionValue)>,
    job: Option<Result<Job>>,
}

impl ClientBuilder {
    /// The platforms of this build, whether or not this machine has them.
    pub const PLATFORMS: &[&str] = BUILT;

    pub(crate) fn new() -> Self {
        let (engine, tuned, threshold, fast, fraction, device_count, threads) = Default::default();
        Self {
            backend: Backend::Best,
            engine,
            tuned,
            threshold,
            fast,
            fraction,
            device_count,
            threads,
            library_folders: Vec::new(),
            plugin_options: Vec::new(),
            job: None,
        }
    }

    /// Picks a backend: `cpu`, `cuda`, `vulkan`, or `gpu` for any real GPU, through CUDA if it can.
    /// The default is a GPU if there is one, and otherwise the CPU. Only `vulkan` may pick a software
    /// rasteriser. Any other name is one of [`plugin_platforms`](crate::plugin_platforms).
    pub fn platform(mut self, name: &str) -> Self {
        self.backend = Backend::Named(name.to_owned());
        self
    }

    /// Uses the PJRT plugin at `path`. A plugin manages its own memory, so it takes no option but
    /// [`plugin_option`](Self::plugin_option) and `device_count`.
    ///
    /// # Safety
    /// Loading runs the library's code. If it is a plugin, it keeps PJRT's contracts with every option
    /// and module that it is given.
    pub unsafe fn plugin(mut self, path: impl Into<PathBuf>) -> Self {
        self.backend = Backend::Plugin(path.into());
        self
    }

    /// Sets an option that a PJRT plugin defines for its clients.
    pub fn plugin_option(mut self, name: &str, value: impl Into<OptionValue>) -> Self {
        self.plugin_options.retain(|(other, _)| other != name);
        self.plugin_options.push((name.to_owned(), value.into()));
        self
    }

    /// Uses a driver from another crate.
    pub fn driver(mut self, driver: impl Driver) -> Self {
        self.backend = Backend::Driver(Box::new(move |options| start(driver, options)));
        self
    }

    /// Wraps a runtime that implements the client level by itself. It takes no other option.
    pub fn runtime(mut self, runtime: impl client::Client) -> Self {
        self.backend = Backend::Client(Arc::new(runtime));
        self
    }

    pub(crate) fn tune(mut self, change: impl FnOnce(&mut Self)) -> Self {
        self.tuned = true;
        change(&mut self);
        self
    }

    /// The most bytes to take from each device's default memory. The default is all of it.
    pub fn memory_limit(self, bytes: u64) -> Self {
        self.tune(|it| it.engine.memory_limit = Some(bytes))
    }

    /// Whether slabs grow and shrink by the page, as they do by default on Linux's CPU and on CUDA.
    /// Turn it off for code that needs CUDA's ordinary allocations, such as `cuIpcGetMemHandle`.
    pub fn growable_slabs(self, growable: bool) -> Self {
        self.tune(|it| it.engine.growable_slabs = growable)
    }

    /// The collector for every memory space. The default depends on the space and on `gc_fast`.
    pub fn collector(self, collector: CollectorKind) -> Self {
        self.tune(|it| it.engine.gc.collector = Some(collector))
    }

    /// How much garbage is gathered before any is released. The default is none.
    pub fn gc_threshold(self, threshold: Threshold) -> Self {
        self.tune(|it| it.threshold = Some(threshold))
    }

    /// Whether device memory gets the stream-ordered collector, as by default, or the
    /// default-stream one.
    pub fn gc_fast(self, fast: bool) -> Self {
        self.tune(|it| it.fast = Some(fast))
    }

    /// The share of a graph's temporary bytes that is freed after its last use. The default is 1.
    pub fn gc_fraction(self, fraction: f64) -> Self {
        self.tune(|it| it.fraction = Some(fraction))
    }

    /// How long garbage under the threshold waits for more. The default is 10 ms.
    pub fn gc_idle_after(self, idle: Duration) -> Self {
        self.tune(|it| it.engine.gc_idle_after = idle)
    }

    /// The most unfinished commands of one stream. A caller that reaches it waits until half have
    /// finished. The default is 1,024.
    pub fn run_ahead_commands(self, commands: u64) -> Self {
        self.tune(|it| it.engine.run_ahead_commands = commands)
    }

    /// The most bytes of arrays whose first use on a stream is unfinished. One command may exceed
    /// it alone. The default is 1 GiB.
    pub fn run_ahead_bytes(self, bytes: u64) -> Self {
        self.tune(|it| it.engine.run_ahead_bytes = bytes)
    }

    /// How many virtual devices the CPU platform has, up to 4,096, or XLA's CPU plugin, up to 1,024.
    /// The default is one, or the plugin's own.
    pub fn device_count(mut self, count: usize) -> Self {
        self.device_count = Some(count);
        self
    }

    /// How many threads one launch may use on the CPU platform. The default is one per core.
    pub fn threads(self, threads: usize) -> Self {
        self.tune(|it| it.threads = Some(threads))
    }

    /// Adds a folder to look for NVRTC in, before the usual places: the library's own, a
    /// toolkit's, or a Python `site-packages`.
    ///
    /// # Safety
    /// A library there that is named like NVRTC is NVIDIA's.
    pub unsafe fn library_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.library_folders.push(folder.into());
        self
    }

    /// Joins a job of several processes, each of which builds a client of the same platform.
    /// [`build`](Self::build) waits for the others, and fails if any of theirs does. Dropping the
    /// builder leaves the job.
    pub fn cluster(mut self, cluster: impl Cluster) -> Self {
        self.job = Some(Job::new(Box::new(cluster)));
        self
    }

    /// Starts the client.
    pub fn build(mut self) -> Result<Client> {
        let job = self.job.take().transpose()?;
        Client::over(self.start(), job)
    }

    fn start(mut self) -> Result<Runtime> {
        let plugin = match &self.backend {
            Backend::Plugin(path) => Some(path.clone()),
            Backend::Named(name) => plugins::find(name)?,
            _ => None,
        };
        if let Some(path) = plugin {
            ensure!(
                !self.tuned,
                InvalidSetting,
                "a PJRT plugin manages its own memory and threads; give it plugin options instead"
            );
            if let Some(count) = self.device_count {
                self = self.plugin_option("cpu_device_count", count.try_into().unwrap_or(i64::MAX));
            }
            // SAFETY: whoever named the path has vouched for it.
            return Ok(Runtime::external(unsafe { plugins::client(&path, &self.plugin_options) }?));
        }
        if let Some((name, _)) = self.plugin_options.first() {
            return Err(error!(InvalidSetting, "the option {name:?} is for PJRT plugins only"));
        }
        if let Backend::Client(runtime) = self.backend {
            let plain = !self.tuned && self.device_count.is_none();
            ensure!(plain, InvalidSetting, "a runtime of your own takes no other option");
            return Ok(Runtime::external(runtime));
        }
        let gc = &mut self.engine.gc;
        let from_env = GcSettings::from_env()?;
        gc.threshold = self.threshold.unwrap_or(from_env.threshold);
        gc.fast = self.fast.unwrap_or(from_env.fast);
        gc.fraction = self.fraction.unwrap_or(from_env.fraction);
        match std::mem::replace(&mut self.backend, Backend::Best) {
            Backend::Named(name) => self.open(&name, true),
            Backend::Driver(start) => self.refuse_cpu_options().and_then(|()| start(&self.engine)),
            _ => self.open("gpu", false).or_else(|_| self.open("cpu", false)),
        }
    }

    fn refuse_cpu_options(&self) -> Result<()> {
        let given = self.device_count.or(self.threads).is_some();
        ensure!(!given, InvalidSetting, "device_count and threads are for the cpu platform only");
        Ok(())
    }

    /// A `software` rasteriser may count as a device.
    #[cfg_attr(not(feature = "vulkan"), expect(unused_variables))]
    fn open(&self, name: &str, software: bool) -> Result<Runtime> {
        match name {
            #[cfg(feature = "cpu")]
            "cpu" => {
                let mut options = ebbtide_backend_cpu::CpuOptions::default();
                options.device_count = self.device_count;
                options.threads = self.threads;
                start(ebbtide_backend_cpu::CpuDriver::new(options)?, &self.engine)
            }
            #[cfg(feature = "cuda")]
            "cuda" => {
                self.refuse_cpu_options()?;
                let mut options = ebbtide_backend_cuda::CudaOptions::default();
                for folder in &self.library_folders {
                    // SAFETY: `library_folder` has the same contract.
                    unsafe { options.add_library_folder(folder.clone()) };
                }
                start(ebbtide_backend_cuda::CudaDriver::new(options)?, &self.engine)
            }
            #[cfg(feature = "vulkan")]
            "vulkan" => {
                self.refuse_cpu_options()?;
                let mut options = ebbtide_backend_vulkan::VulkanOptions::default();
                options.software = software;
                start(ebbtide_backend_vulkan::VulkanDriver::new(options)?, &self.engine)
            }
            "gpu" if BUILT.contains(&name) => self.open_gpu(),
            _ => Err(plugins::unknown(name)),
        }
    }

    fn open_gpu(&self) -> Result<Runtime> {
        let mut reasons = String::new();
        for name in ["cuda", "vulkan"].into_iter().filter(|name| BUILT.contains(name)) {
            match self.open(name, false) {
                Err(error) if error.kind() != ErrorKind::InvalidSetting => {
                    reasons += &format!("\n  {name}: {error}");
                }
                settled => return settled,
            }
        }
        Err(error!(Unavailable, "no GPU can be used:{reasons}"))
    }
}

fn start(driver: impl Driver, options: &Options) -> Result<Runtime> {
    Engine::new(driver, options.clone()).map(Runtime::engine)
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").field("options", &self.engine).finish_non_exhaustive()
    }
}
