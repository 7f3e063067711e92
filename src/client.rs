//! [`Client`], the root handle: one platform's devices, and everything that is made on them.
//!
//! The `builder` module starts a backend, and this one wraps it. Every device, stream and array
//! holds a clone of its client, so the backend runs until the last of them is dropped. Other
//! modules add methods to `Client` for their own subjects, such as executables and profiles.

use std::collections::HashMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ebbtide_engine::Reclamation;
use ebbtide_runtime_core::process::Uninherited;
use ebbtide_runtime_core::sync::{Mutex, Rank, Swap};
use ebbtide_runtime_core::{PlatformInfo, client, deadline_after, ensure, error, scope};

use crate::cluster::{DeviceTable, Job};
use crate::executable::Loaded;
use crate::profile::{BackendObserver, Profiler, span};
use crate::registry::Registry;
use crate::{
    Array, ClientBuilder, CompileCache, Device, Element, Error, GcSettings, HostData, Kernel,
    Memory, OptionValue, Result, Source, Stream,
};

/// A connection to one platform. Clones are cheap, and compare equal.
///
/// A client's arrays, streams and kernels keep it running after the `Client` itself is dropped.
/// When the last of them has gone, its own threads finish the queued work and free everything. Call
/// [`close`](Self::close) to start that shutdown and wait for it.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

/// The fields other than `live` never change, so a forked child may read them too.
struct Inner {
    info: PlatformInfo,
    device_table: DeviceTable,
    runtime_type: &'static str,
    live: Uninherited<Live>,
}

/// The part of a client that has locks and threads, and so works only in the process that made it.
/// It is reached through [`Client::live`], which fails in a forked child.
pub(crate) struct Live {
    pub(crate) backend: Arc<dyn client::Client>,
    pub(crate) executables: Registry<Loaded>,
    pub(crate) profiler: Arc<Profiler>,
    /// A client that was built without a cluster gets a job of one process at its first collective.
    pub(crate) job: OnceLock<Job>,
    cache: Swap<CompileCache>,
    reclamation: Option<Arc<dyn Reclamation>>,
    /// One for each local device.
    default_streams: Vec<Arc<dyn client::Stream>>,
    /// One for each local device, if the backend has side streams.
    side_streams: Option<Vec<Arc<dyn client::Stream>>>,
    /// The streams of the execution stream ids other than 0, by local device and id.
    numbered_streams: Mutex<HashMap<(usize, u64), Arc<dyn client::Stream>>>,
}

/// A backend that the builder has started, before it is wrapped in a [`Client`].
pub(crate) struct Runtime {
    backend: Arc<dyn client::Client>,
    /// The value of [`Client::runtime_type`].
    runtime_type: &'static str,
    /// Control over the backend's collectors and pools, if it offers that.
    reclamation: Option<Arc<dyn Reclamation>>,
}

impl Runtime {
    /// Ebbtide's own engine, over any driver.
    pub(crate) fn engine(engine: impl client::Client + Reclamation) -> Self {
        let engine = Arc::new(engine);
        Self { backend: engine.clone(), runtime_type: "engine", reclamation: Some(engine) }
    }

    /// A runtime that orders work and manages memory by itself, such as a PJRT plugin.
    pub(crate) fn external(backend: Arc<dyn client::Client>) -> Self {
        Self { backend, runtime_type: "external", reclamation: None }
    }
}

impl Live {
    fn start(Runtime { backend, reclamation, .. }: Runtime) -> Result<Self> {
        let PlatformInfo { name, devices, .. } = backend.info();
        let usable = !devices.is_empty() && devices.iter().all(|it| !it.memories.is_empty());
        ensure!(usable, Unavailable, "{name} has no device, or one without memory");
        let default_streams = (0..devices.len()).map(|device| backend.default_stream(device));
        let side_streams = reclamation
            .as_ref()
            .map(|it| (0..devices.len()).map(|device| it.side_stream(device)).collect());
        Ok(Self {
            side_streams: side_streams.transpose()?,
            default_streams: default_streams.collect::<Result<_>>()?,
            numbered_streams: Mutex::new(Rank::Registry, HashMap::new()),
            executables: Registry::new(),
            profiler: Arc::new(Profiler::new()),
            cache: Swap::new(CompileCache::from_env()?),
            job: OnceLock::new(),
            backend,
            reclamation,
        })
    }

    /// The stream that the execution stream `id` stands for on a local device. It is made at its
    /// first use.
    pub(crate) fn stream(&self, device: usize, id: u64) -> Result<Arc<dyn client::Stream>> {
        if id == 0 {
            return Ok(self.default_streams[device].clone());
        }
        let mut streams = self.numbered_streams.lock();
        if let Some(stream) = streams.get(&(device, id)) {
            return Ok(stream.clone());
        }
        Ok(streams.entry((device, id)).or_insert(self.backend.new_stream(device)?).clone())
    }
}

impl Client {
    /// A client of the best platform available, with the default options.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts to build a client.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::new()
    }

    /// Wraps a started `runtime`, and joins `job` if there is one.
    ///
    /// `runtime` is a `Result` because a process that failed to start must still take part in the
    /// join. The other processes then fail too, with its reason, instead of waiting for it.
    pub(crate) fn over(runtime: Result<Runtime>, job: Option<Job>) -> Result<Self> {
        let runtime_type = runtime.as_ref().map(|it| it.runtime_type).unwrap_or_default();
        let started = runtime.and_then(Live::start);
        let own = started.as_ref().map(|it| it.backend.info()).map_err(Clone::clone);
        let device_table = match &job {
            Some(job) => DeviceTable::join(job, own)?,
            None => DeviceTable::single_process(own?),
        };
        let live = Live { job: job.map_or_else(OnceLock::new, OnceLock::from), ..started? };
        let info = live.backend.info().clone();
        let live = Uninherited::new(live);
        let client = Self(Arc::new(Inner { info, device_table, runtime_type, live }));
        client.live()?.backend.set_memory_observer(Arc::new(BackendObserver::of(&client)?));
        Ok(client)
    }

    #[inline]
    pub(crate) fn device_table(&self) -> &DeviceTable {
        &self.0.device_table
    }

    /// The backend and all other state that changes. This fails with `Forked` in a forked child,
    /// where a lock may have been held by a thread that no longer exists.
    #[inline]
    pub(crate) fn live(&self) -> Result<&Live> {
        self.0.live.get()
    }

    /// The backend's ability to collect garbage, trim and defragment on request.
    pub(crate) fn reclamation(&self) -> Result<&dyn Reclamation> {
        self.live()?.reclamation.as_deref().ok_or_else(|| self.manages_own_memory())
    }

    /// The streams from which the backend's side-stream collectors release, by local device.
    pub(crate) fn side_streams(&self) -> Result<&[Arc<dyn client::Stream>]> {
        self.live()?.side_streams.as_deref().ok_or_else(|| self.manages_own_memory())
    }

    fn manages_own_memory(&self) -> Error {
        error!(Unsupported, "{} manages its own memory", self.raw_platform())
    }

    /// The backend's ability to run graphs of kernels.
    pub(crate) fn graphs(&self) -> Result<&dyn ebbtide_runtime_core::executable::Graphs> {
        self.live()?.backend.graphs().ok_or_else(|| {
            error!(
                Unsupported,
                "{} cannot run graphs of kernels; use the platform cpu, cuda or vulkan for those",
                self.raw_platform()
            )
        })
    }

    /// `gpu` for any kind of GPU, and otherwise the same as [`raw_platform`](Self::raw_platform).
    pub fn platform(&self) -> &str {
        match self.raw_platform() {
            "cuda" | "rocm" | "oneapi" | "vulkan" => "gpu",
            other => other,
        }
    }

    /// The backend's own name, such as `cpu`, `cuda` or `vulkan`.
    pub fn raw_platform(&self) -> &str {
        &self.0.info.name
    }

    /// The version of the driver or plugin behind the backend.
    pub fn platform_version(&self) -> &str {
        &self.0.info.version
    }

    /// What orders work and manages memory: `engine` for Ebbtide's own engine, and `external` for
    /// anything else, such as a PJRT plugin.
    pub fn runtime_type(&self) -> &str {
        self.0.runtime_type
    }

    /// Facts about the backend, by name: `threads` on the CPU, `driver_version` on CUDA and
    /// `api_version` on Vulkan.
    pub fn attributes(&self) -> &[(String, OptionValue)] {
        &self.0.info.attributes
    }

    /// The index of this process in its [job](ClientBuilder::cluster), or 0 if the client has
    /// joined none.
    pub fn process_index(&self) -> usize {
        self.0.device_table.process_index
    }

    /// How many processes the client's job has, or 1 if it has joined none.
    pub fn process_count(&self) -> usize {
        self.0.device_table.process_count
    }

    /// How many devices this process can use: at least one.
    pub fn local_device_count(&self) -> usize {
        self.0.device_table.local.len()
    }

    /// The devices that this process can use.
    pub fn local_devices(&self) -> Vec<Device> {
        self.0.device_table.local.clone().map(|id| Device::new(self, id)).collect()
    }

    /// The device of this process with that [`local_hardware_id`](Device::local_hardware_id).
    #[inline]
    pub fn device_from_local_hardware_id(&self, id: usize) -> Result<Device> {
        let local = &self.0.device_table.local;
        ensure!(
            id < local.len(),
            InvalidArgument,
            "there is no device {id} in this process; it has {}",
            local.len()
        );
        Ok(Device::new(self, local.start + id))
    }

    /// The memory space that contains `address`, which is within a CUDA allocation of other code.
    #[doc(hidden)]
    pub fn locate(&self, address: usize) -> Result<Memory> {
        let found = self.live()?.backend.locate(address)?;
        let found = found.ok_or_else(|| {
            error!(
                InvalidArgument,
                "{address:#x} is in no memory that {} knows",
                self.raw_platform()
            )
        })?;
        self.device_from_local_hardware_id(found.device)?.memory(found.kind)
    }

    /// How many devices all the processes have.
    pub fn device_count(&self) -> usize {
        self.0.device_table.devices.len()
    }

    /// The devices of all the processes, in the order of their ids.
    pub fn devices(&self) -> Vec<Device> {
        (0..self.device_count()).map(|id| Device::new(self, id)).collect()
    }

    /// The same as [`devices`](Self::devices), since no backend hides any.
    pub fn all_devices(&self) -> Vec<Device> {
        self.devices()
    }

    /// The device with this id.
    pub fn device(&self, id: usize) -> Result<Device> {
        let count = self.device_count();
        ensure!(id < count, InvalidArgument, "there is no device {id}; the client has {count}");
        Ok(Device::new(self, id))
    }

    /// A new stream on the first local device.
    pub fn stream(&self) -> Result<Stream> {
        self.device_from_local_hardware_id(0)?.stream()
    }

    /// This thread's [current stream](Device::current_stream) on the first local device.
    pub fn current_stream(&self) -> Result<Stream> {
        self.device_from_local_hardware_id(0)?.current_stream()
    }

    /// [`Stream::put`] on the [current stream](Self::current_stream).
    #[track_caller]
    pub fn put<T: Element>(
        &self,
        data: impl HostData<T>,
        shape: impl AsRef<[usize]>,
    ) -> Result<Array> {
        self.current_stream()?.put(data, shape)
    }

    /// [`Stream::zeros`] on the [current stream](Self::current_stream).
    #[track_caller]
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Array> {
        self.current_stream()?.zeros::<T>(shape)
    }

    /// [`Stream::empty`] on the [current stream](Self::current_stream).
    #[track_caller]
    pub fn empty<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Array> {
        self.current_stream()?.empty::<T>(shape)
    }

    /// Compiles or loads a kernel, for all devices.
    pub fn kernel(&self, source: Source) -> Result<Kernel> {
        let _span = span!("compile", kind = "kernel");
        Kernel::load(self, source)
    }

    /// Loads the first of `sources` that this backend supports. Use it for a kernel that is written
    /// in several languages, to run on whichever platform the client has.
    pub fn kernel_from(&self, sources: impl IntoIterator<Item = Source>) -> Result<Kernel> {
        let mut reasons = String::new();
        for source in sources {
            match self.kernel(source) {
                Err(error) if error.kind() == crate::ErrorKind::Unsupported => {
                    reasons += &format!("\n  {error}")
                }
                result => return result,
            }
        }
        Err(error!(Unsupported, "{} supports none of the sources:{reasons}", self.raw_platform()))
    }

    /// The cache in which the client keeps what it compiles.
    pub fn compile_cache(&self) -> Result<CompileCache> {
        Ok(CompileCache::clone(&self.live()?.cache.load()))
    }

    /// Uses `cache` from now on. A new client has the cache that the environment variables
    /// describe.
    pub fn set_compile_cache(&self, cache: CompileCache) -> Result<()> {
        self.live()?.cache.update(|_| cache.clone());
        Ok(())
    }

    /// Every array and view that is neither dropped nor deleted, in no particular order.
    pub fn live_arrays(&self) -> Result<Vec<Array>> {
        let arrays = self.live()?.profiler.arrays.live().into_iter().map(Array);
        Ok(arrays.filter(|array| !array.is_deleted()).collect())
    }

    /// Waits for all the work issued so far, on every stream. If some work has failed and nobody
    /// has seen the failure yet, it is returned. Each failure is returned only once.
    pub fn synchronize(&self) -> Result<()> {
        self.live()?.backend.synchronize(None).map_err(|error| self.blame(error))
    }

    /// Like [`synchronize`](Self::synchronize), with a timeout.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.live()?.backend.synchronize(deadline_after(timeout)).map_err(|error| self.blame(error))
    }

    /// Makes the collectors release all that they have gathered. It waits until the memory of every
    /// dropped array has come back, and the owners of lent host memory have been released.
    pub fn collect_garbage(&self) -> Result<()> {
        let _span = span!("collect", kind = "garbage");
        self.reclamation()?.collect(None).inspect(|()| self.note_release())
    }

    /// Gives cached memory back to the system, without waiting for any work, and returns how many
    /// bytes that was.
    pub fn trim(&self) -> Result<u64> {
        let _span = span!("collect", kind = "trim");
        self.reclamation()?.trim().inspect(|_| self.note_release())
    }

    /// The garbage settings in force.
    pub fn gc_settings(&self) -> Result<GcSettings> {
        Ok(self.reclamation()?.settings())
    }

    /// Changes the garbage settings, and flushes the garbage gathered so far.
    pub fn set_gc_settings(&self, settings: GcSettings) -> Result<()> {
        self.reclamation()?.configure(settings)
    }

    /// Sets a function that an allocation calls, on the allocating thread, just before it would
    /// fail for lack of memory. The hook may drop arrays, and the allocation is tried again
    /// afterwards.
    ///
    /// A hook that holds the client, or one of its arrays, keeps the client alive until it is
    /// [closed](Self::close).
    pub fn set_out_of_memory_hook(&self, hook: impl Fn() + Send + Sync + 'static) -> Result<()> {
        self.reclamation()?.set_out_of_memory_hook(Arc::new(hook));
        Ok(())
    }

    /// Shuts the client down. New work is refused through every handle. The call waits until the
    /// queued work has ended and all memory has been freed, except that of live arrays. The client
    /// also starts to [leave](crate::Membership::leave) its job.
    ///
    /// The shutdown goes on after a timeout, and calling this again waits again. In a callback or a
    /// destructor, the call starts the shutdown but does not wait, because the shutdown may be
    /// waiting for that very code. It then fails with
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock), unless the shutdown has finished
    /// already.
    pub fn close(&self, timeout: Duration) -> Result<()> {
        let closed = self.live()?.backend.close();
        self.live()?.job.get().into_iter().for_each(Job::leave);
        ensure!(
            closed.is_ready() || !scope::in_runtime_code(),
            WouldDeadlock,
            "a callback, a destructor or a signal handler within a read cannot wait for a shutdown, \
             which may be waiting for it"
        );
        closed.wait_timeout(timeout)
    }
}

impl PartialEq for Client {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Client {}

impl Hash for Client {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({}, {} devices)", self.raw_platform(), self.device_count())
    }
}
