//! The client level's client.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use ebbtide_runtime_core::client::{self, Client, Kernel};
use ebbtide_runtime_core::kernel::Source;
use ebbtide_runtime_core::module::{Modules, OptionValue};
use ebbtide_runtime_core::observer::MemoryObserver;
use ebbtide_runtime_core::{
    Error, Future, MemoryId, MemoryStats, PlatformInfo, Result, Workers, error,
};

use crate::compiler::Compiler;
use crate::session::Session;
use crate::stream::Stream;
use crate::{Plugin, order, plugin};

pub(crate) fn no_kernels() -> Error {
    error!(
        Unsupported,
        "a PJRT plugin runs StableHLO, but no kernels or graphs of them; \
         use the platform cpu, cuda or vulkan for those"
    )
}

/// A [`Client`] over a [`Plugin`].
pub struct PjrtClient {
    session: Arc<Session>,
    compiler: Compiler,
    default_streams: Vec<Arc<Stream>>,
}

fn stream(session: &Arc<Session>, device: usize) -> Result<Arc<Stream>> {
    session.device(device)?;
    Ok(Arc::new(Stream { session: session.clone(), lane: session.order.lane(device)? }))
}

impl PjrtClient {
    pub(crate) fn new(
        plugin: Plugin,
        options: &[(String, OptionValue)],
        opaque: bool,
    ) -> Result<Self> {
        plugin::check_process()?;
        let (workers, given) = (Workers::new(), options.to_vec());
        workers.reserve()?;
        let own = workers.clone();
        let session = workers.run_abandonable(move || Session::new(plugin, &given, opaque, own));
        let session = Arc::new(session?);
        let default_streams = (0..session.devices.len()).map(|device| stream(&session, device));
        let default_streams = default_streams.collect::<Result<_>>()?;
        Ok(Self { compiler: Compiler::for_client(&session, options), default_streams, session })
    }
}

// SAFETY: every use of a buffer goes through the order, and keeps its storage until the plugin has
// it. The plugin keeps the memory from then on, and a buffer that nobody wrote is zeros.
unsafe impl Client for PjrtClient {
    fn info(&self) -> &PlatformInfo {
        &self.session.info
    }

    fn default_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>> {
        self.session.device(device)?;
        Ok(self.default_streams[device].clone())
    }

    fn new_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>> {
        Ok(stream(&self.session, device)?)
    }

    unsafe fn load_kernel(&self, _: Source) -> Result<Arc<dyn Kernel>> {
        Err(no_kernels())
    }

    fn check_target(&self, _: usize, _: &str) -> Result<()> {
        Err(no_kernels())
    }

    fn modules(&self) -> Option<&dyn Modules> {
        Some(&self.compiler)
    }

    fn native_handle(&self, device: usize, name: &str) -> Result<Option<u64>> {
        let address = match name {
            "PJRT_Api" => self.session.api.address(),
            "PJRT_Client" => self.session.client.0.addr(),
            "PJRT_Device" => self.session.device(device)?.handle.0.addr(),
            _ => return Ok(None),
        };
        Ok(Some(address as u64))
    }

    fn set_memory_observer(&self, observer: Arc<dyn MemoryObserver>) {
        self.session.workers.set_memory_observer(observer);
    }

    fn memory_stats(&self, memory: MemoryId) -> Result<MemoryStats> {
        self.session.memory_stats(memory)
    }

    fn synchronize(&self, deadline: Option<Instant>) -> Result<()> {
        order::synchronize(&self.session.order.lanes(), deadline)
    }

    fn close(&self) -> Future {
        self.session.order.close()
    }
}

impl fmt::Debug for PjrtClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PjrtClient").field(&self.session.info.name).finish()
    }
}
