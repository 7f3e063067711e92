//! Loading an executable on a client's devices, with the callbacks that it calls.

use std::sync::Arc;
use std::{fmt, ops};

use ebbtide_program::Payload;
use ebbtide_runtime_core::executable;
use ebbtide_runtime_core::process::Uninherited;
use ebbtide_runtime_core::{ensure, error};

use super::Executable;
use super::held::check_held;
use crate::profile::span;
use crate::registry::Slot;
use crate::{
    Array, Client, Device, HostCallback, ReplayStats, Result, Traceback, graph, stablehlo,
    with_execution_stream_id,
};

/// Where an executable is loaded, and what it calls.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    devices: Option<Vec<Device>>,
    callbacks: Vec<HostCallback>,
    arrays: Option<Vec<Array>>,
}

impl LoadOptions {
    /// Options with no callback. A graph is loaded on the device of the arrays that it holds, or
    /// else on the first local one, and a StableHLO module on the devices that it was compiled for.
    pub fn new() -> Self {
        Self::default()
    }

    /// The devices to run on. A graph has a replica on each, numbered in this order.
    pub fn devices(mut self, devices: impl IntoIterator<Item = Device>) -> Self {
        self.devices = Some(devices.into_iter().collect());
        self
    }

    /// The arrays for a graph to [hold](crate::Graph::hold), in place of those that it was built
    /// with: all those of the first device in order, then those of the second, and so on. A graph
    /// that has been deserialized, or is loaded on several devices, needs them.
    pub fn arrays(mut self, arrays: impl IntoIterator<Item = Array>) -> Self {
        self.arrays = Some(arrays.into_iter().collect());
        self
    }

    /// Adds the next callback. It is kept until the loaded executable has been dropped, and every
    /// execution of it has ended.
    pub fn callback(mut self, callback: HostCallback) -> Self {
        self.callbacks.push(callback);
        self
    }
}

/// An executable that is ready to run, from any number of threads and streams at once. It
/// dereferences to its [`Executable`]. Clones are cheap, and equal to each other.
#[derive(Clone)]
pub struct LoadedExecutable(pub(super) Arc<Loaded>);

pub(crate) struct Loaded {
    executable: Executable,
    pub(super) backend: Uninherited<Arc<dyn executable::Executable>>,
    /// The devices that it runs on. There is at least one.
    pub(super) devices: Vec<Device>,
    /// The arrays that it holds on the first device, then those on the second, and so on.
    pub(super) held: Vec<Array>,
    /// The callbacks as the user gave them, with their serializers.
    callbacks: Vec<HostCallback>,
    /// Where the user loaded it.
    traceback: Traceback,
    /// Its entry in the client's list of live executables.
    slot: Slot,
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if let Ok(live) = self.devices[0].client().live() {
            live.executables.remove(self.slot);
        }
    }
}

impl Client {
    /// The same as [`LoadedExecutable::serialize`].
    pub fn serialize_executable(&self, executable: &LoadedExecutable) -> Result<Vec<u8>> {
        executable.serialize()
    }

    /// Puts an executable on devices of this client, and binds its callbacks.
    #[track_caller]
    pub fn load(&self, executable: &Executable, options: LoadOptions) -> Result<LoadedExecutable> {
        let _span = span!("compile", kind = "load");
        let traceback = Traceback::capture(self);
        let live = self.live()?;
        let LoadOptions { devices, callbacks, arrays } = options;
        let held = arrays.unwrap_or_else(|| executable.inner.local.held.clone());
        let load = || -> Result<_> {
            self.check_platform(executable)?;
            let devices = devices.map_or_else(|| self.default_devices(executable, &held), Ok)?;
            let ids = self.local_ids(&devices)?;
            check_held(executable, &devices, &held)?;
            let callbacks: Vec<_> = callbacks.iter().map(with_own_stream_id).collect();
            // Profiles attribute the memory that loading takes, such as the constants', to the
            // caller.
            let loaded = traceback.charge(|| self.load_on_backend(executable, &ids, &callbacks));
            Ok((loaded.map_err(|error| devices[0].default_memory().blame(error))?, devices))
        };
        let (backend, devices) =
            load().map_err(|it| it.within(format_args!("cannot load `{}`", executable.name())))?;
        let executable = executable.clone();
        let backend = Uninherited::new(backend);
        Ok(LoadedExecutable(live.executables.create(|slot| Loaded {
            executable,
            backend,
            devices,
            held,
            callbacks,
            traceback,
            slot,
        })))
    }

    fn check_platform(&self, executable: &Executable) -> Result<()> {
        let theirs = executable.raw_platform();
        let ours = self.raw_platform();
        ensure!(
            theirs == ours,
            InvalidArgument,
            "it is for the target {theirs} {}, and this client is {ours}; compile it again",
            executable.target()
        );
        Ok(())
    }

    /// The devices to load `executable` on if the options name none.
    fn default_devices(&self, executable: &Executable, held: &[Array]) -> Result<Vec<Device>> {
        if let Some(array) = held.first().filter(|array| array.client() == self) {
            return Ok(vec![array.device().clone()]);
        }
        let ids = match executable.program().payload() {
            Payload::Module(module) => module.devices(),
            _ => &[executable.inner.local.device],
        };
        ids.iter().map(|&id| self.device_from_local_hardware_id(id)).collect()
    }

    /// The backend's ids for `devices`, which must be one or more different local devices of this
    /// client.
    fn local_ids(&self, devices: &[Device]) -> Result<Vec<usize>> {
        ensure!(!devices.is_empty(), InvalidArgument, "the list of devices is empty");
        let mut ids = Vec::new();
        for device in devices {
            ensure!(device.client() == self, InvalidArgument, "{device} is of another client");
            let id = device.local()?;
            ensure!(!ids.contains(&id), InvalidArgument, "{device} is listed twice");
            ids.push(id);
        }
        Ok(ids)
    }

    /// Has the backend load `executable`, which is for this client's platform.
    fn load_on_backend(
        &self,
        executable: &Executable,
        devices: &[usize],
        callbacks: &[HostCallback],
    ) -> Result<Arc<dyn executable::Executable>> {
        let local = &executable.inner.local;
        match executable.program().payload() {
            // SAFETY: the graph was compiled in this process, from kernels that were vouched for
            // and that `local.kernels` lists if they were loaded. Or else it was deserialized, and
            // the caller of `Executable::deserialize` has vouched for its kernels.
            Payload::Graph(graph) => unsafe {
                graph::load(graph, executable.target(), &local.kernels, self, devices, callbacks)
            },
            // SAFETY: a compiler made the module in this process or for the user's cache, or else
            // the caller of `Executable::deserialize` has vouched for it.
            Payload::Module(module) => unsafe {
                stablehlo::load(module, local.callback_count, self, devices, callbacks)
            },
            _ => Err(error!(Unsupported, "this release cannot load that kind of program")),
        }
    }
}

/// Wraps `callback` so that each call starts with the execution stream id 0, and leaves the
/// thread's id as it found it. The runtime reuses its threads, so an id that one callback has set
/// would otherwise reach the next.
fn with_own_stream_id(callback: &HostCallback) -> HostCallback {
    let inner = callback.clone();
    HostCallback::new(move |call| with_execution_stream_id(0, || inner.invoke_unchecked(call)))
        .with_role(callback.role().clone())
}

impl LoadedExecutable {
    /// The client that the executable is loaded on.
    pub fn client(&self) -> &Client {
        self.0.devices[0].client()
    }

    /// The devices that the executable is loaded on.
    pub fn local_devices(&self) -> &[Device] {
        &self.0.devices
    }

    /// Where the executable was loaded.
    pub fn traceback(&self) -> &Traceback {
        &self.0.traceback
    }

    /// How the work of its executions has reached the devices so far, which on CUDA tells whether
    /// they have run as CUDA graphs.
    pub fn replay_stats(&self) -> Result<ReplayStats> {
        Ok(self.0.backend.get()?.replay_stats())
    }

    /// Whether the runtime no longer keeps the executable's callbacks and kernels for any
    /// execution. That becomes true soon after its last execution has ended.
    #[doc(hidden)]
    pub fn is_idle(&self) -> bool {
        self.0.backend.get().is_ok_and(|backend| backend.is_idle())
    }

    /// Like [`Executable::serialize`], but also stores the bytes of each callback that has a
    /// serializer.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        self.program().serialize_with(&self.0.callbacks)
    }
}

impl ops::Deref for LoadedExecutable {
    type Target = Executable;

    #[inline]
    fn deref(&self) -> &Executable {
        &self.0.executable
    }
}

impl PartialEq for LoadedExecutable {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for LoadedExecutable {}

impl fmt::Debug for LoadedExecutable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LoadedExecutable({} on {:?})", self.name(), self.local_devices())
    }
}
