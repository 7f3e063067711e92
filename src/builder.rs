//! [`ClientBuilder`]: choosing a backend, checking its options, and starting it.
//!
//! A backend is one of two kinds. A *driver* (CPU, CUDA, Vulkan or your own) only allocates slabs
//! and runs commands, and gets Ebbtide's engine on top to order work and manage memory. An
//! *external* runtime (a PJRT plugin or your own) does both itself, and so refuses the engine's
//! options.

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

/// The platforms that the enabled cargo features provide.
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

/// Puts the engine on top of a user's driver. The closure hides the driver's type.
type Start = dyn FnOnce(&Options) -> Result<Runtime> + Send;

enum Backend {
    /// A GPU if there is one, and otherwise the CPU.
    Best,
    /// A built-in platform, or the name of a PJRT plugin.
    Named(String),
    /// The path of a PJRT plugin, which the user has vouched for.
    Plugin(PathBuf),
    /// The user's own driver.
    Driver(Box<Start>),
    /// The user's own external runtime.
    Client(Arc<dyn client::Client>),
}

/// The options of a [`Client`]. A setting of the garbage collectors that is not given here comes
/// from the environment variables, if they have it.
#[must_use]
pub struct ClientBuilder {
    backend: Backend,
    pub(crate) engine: Options,
    /// Whether any option was given that an external runtime must refuse.
    tuned: bool,
    // These three override the environment's settings of the collectors, where they are set.
    threshold: Option<Threshold>,
    fast: Option<bool>,
    fraction: Option<f64>,
    device_count: Option<usize>,
    threads: Option<usize>,
    library_folders: Vec<PathBuf>,
    plugin_options: Vec<(String, OptionValue)>,
    /// The job to join. If it could not be set up, `build` returns the error.
    job: Option<Result<Job>>,
}

impl ClientBuilder {
    /// The platforms of this build, whether or not this machine has them.
    pub const PLATFORMS: &[&str] = BUILT;

    pub(crate) fn new() -> Self {
        Self {
            backend: Backend::Best,
            engine: Options::default(),
            tuned: false,
            threshold: None,
            fast: None,
            fraction: None,
            device_count: None,
            threads: None,
            library_folders: Vec::new(),
            plugin_options: Vec::new(),
            job: None,
        }
    }

    /// Picks a backend by name: `cpu`, `cuda`, `vulkan`, or `gpu` for any real GPU, through CUDA if
    /// possible. Any other name must be one of [`plugin_platforms`](crate::plugin_platforms).
    ///
    /// The default is a GPU if there is one, and otherwise the CPU. A software implementation of
    /// Vulkan is used only if you ask for `vulkan` by name.
    pub fn platform(mut self, name: &str) -> Self {
        self.backend = Backend::Named(name.to_owned());
        self
    }

    /// Uses the PJRT plugin at `path`. A plugin manages its own memory, so the only options that it
    /// takes are [`plugin_option`](Self::plugin_option) and [`device_count`](Self::device_count).
    ///
    /// # Safety
    /// Loading the library runs its code, which must be sound. If it is a PJRT plugin, it must keep
    /// PJRT's contracts for every option and module that it is given.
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

    /// Uses a driver from another crate, with Ebbtide's engine on top.
    pub fn driver(mut self, driver: impl Driver) -> Self {
        self.backend = Backend::Driver(Box::new(move |options| start(driver, options)));
        self
    }

    /// Uses a runtime that orders work and manages memory by itself, without Ebbtide's engine. It
    /// refuses the options for memory, garbage, run-ahead, devices and threads.
    pub fn runtime(mut self, runtime: impl client::Client) -> Self {
        self.backend = Backend::Client(Arc::new(runtime));
        self
    }

    /// Applies `change`, and remembers that an option was given which needs the engine.
    pub(crate) fn tune(mut self, change: impl FnOnce(&mut Self)) -> Self {
        self.tuned = true;
        change(&mut self);
        self
    }

    /// The most bytes to take from each device's default memory. The default is all of it.
    pub fn memory_limit(self, bytes: u64) -> Self {
        self.tune(|it| it.engine.memory_limit = Some(bytes))
    }

    /// Sets whether slabs grow and shrink by the page, as they do by default on CUDA and on Linux's
    /// CPU. Turn it off for code that needs CUDA's ordinary allocations, such as
    /// `cuIpcGetMemHandle`.
    pub fn growable_slabs(self, growable: bool) -> Self {
        self.tune(|it| it.engine.growable_slabs = growable)
    }

    /// The collector for every memory space. The default depends on the space and on `gc_fast`.
    pub fn collector(self, collector: CollectorKind) -> Self {
        self.tune(|it| it.engine.gc.collector = Some(collector))
    }

    /// How much garbage a collector gathers before it releases any. By default it gathers none.
    pub fn gc_threshold(self, threshold: Threshold) -> Self {
        self.tune(|it| it.threshold = Some(threshold))
    }

    /// Chooses the collector for device memory: the stream-ordered one if true, which is the
    /// default, and the default-stream one if false.
    pub fn gc_fast(self, fast: bool) -> Self {
        self.tune(|it| it.fast = Some(fast))
    }

    /// The share of a graph's temporary bytes that is freed right after its last use, from 0 to 1.
    /// The default is 1.
    pub fn gc_fraction(self, fraction: f64) -> Self {
        self.tune(|it| it.fraction = Some(fraction))
    }

    /// How long garbage that is under the threshold waits for more, before it is released anyway.
    /// The default is 10 ms.
    pub fn gc_idle_after(self, idle: Duration) -> Self {
        self.tune(|it| it.engine.gc_idle_after = idle)
    }

    /// The most unfinished commands that one stream may have. A call that reaches the limit waits
    /// until half of them have finished. The default is 1,024.
    pub fn run_ahead_commands(self, commands: u64) -> Self {
        self.tune(|it| it.engine.run_ahead_commands = commands)
    }

    /// The most bytes of arrays that one stream's unfinished commands may be using for the first
    /// time on that stream. A call that would exceed the limit waits, but a single command may
    /// exceed it alone. The default is 1 GiB.
    pub fn run_ahead_bytes(self, bytes: u64) -> Self {
        self.tune(|it| it.engine.run_ahead_bytes = bytes)
    }

    /// How many virtual devices there are: up to 4,096 on the CPU platform, where the default is
    /// one, and up to 1,024 with XLA's CPU plugin, which has its own default.
    pub fn device_count(mut self, count: usize) -> Self {
        self.device_count = Some(count);
        self
    }

    /// How many threads one launch may use on the CPU platform. The default is one per core.
    pub fn threads(self, threads: usize) -> Self {
        self.tune(|it| it.threads = Some(threads))
    }

    /// Adds a folder in which to look for NVRTC, CUDA's run-time compiler, before the usual places.
    /// It may be the folder of the library itself, that of a CUDA toolkit, or a Python
    /// `site-packages`.
    ///
    /// # Safety
    /// Any library there that is named like NVRTC must really be NVIDIA's, since it is loaded and
    /// run.
    pub unsafe fn library_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.library_folders.push(folder.into());
        self
    }

    /// Joins a job of several processes, each of which must build a client of the same platform.
    ///
    /// [`build`](Self::build) waits for the other processes, and fails if one of them fails to
    /// build its client. Dropping the builder without building leaves the job.
    pub fn cluster(mut self, cluster: impl Cluster) -> Self {
        self.job = Some(Job::new(Box::new(cluster)));
        self
    }

    /// Starts the client.
    pub fn build(mut self) -> Result<Client> {
        let job = self.job.take().transpose()?;
        Client::over(self.start(), job)
    }

    /// Checks that the options suit the chosen backend, and starts it.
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
            // SAFETY: the user has vouched for the library at this path, by passing it to an unsafe
            // function or by naming it in the environment.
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

    /// Starts a built-in platform. `software` says whether Vulkan may use a device that is really
    /// the CPU.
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
                    // SAFETY: the caller of `library_folder` has promised that any NVRTC in this
                    // folder is NVIDIA's.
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

    /// Tries each GPU platform in order. A bad setting is reported at once, rather than as one more
    /// reason why no GPU can be used.
    fn open_gpu(&self) -> Result<Runtime> {
        let mut reasons = String::new();
        for name in ["cuda", "vulkan"].into_iter().filter(|name| BUILT.contains(name)) {
            match self.open(name, false) {
                Err(error) if error.kind() != ErrorKind::InvalidSetting => {
                    reasons += &format!("\n  {name}: {error}");
                }
                result => return result,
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
