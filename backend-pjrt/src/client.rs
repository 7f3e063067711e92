//! Implements the `Client` trait, by joining a session with its compiler and its default streams.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use ebbtide_runtime_core::client::{self, Client, Kernel};
use ebbtide_runtime_core::kernel::Source;
use ebbtide_runtime_core::module::{Modules, OptionValue};
use ebbtide_runtime_core::observer::MemoryObserver;
use ebbtide_runtime_core::{Future, MemoryId, MemoryStats, PlatformInfo, Result, Workers};

use crate::compiler::Compiler;
use crate::library::{self, Library};
use crate::order;
use crate::session::Session;
use crate::stream::{Stream, no_kernels};

/// A [`Client`] that runs its work on a [`Plugin`](crate::Plugin).
pub struct PjrtClient {
    session: Arc<Session>,
    compiler: Compiler,
    default_streams: Vec<Arc<Stream>>,
}

impl PjrtClient {
    pub(crate) fn new(
        library: &'static Library,
        options: &[(String, OptionValue)],
        opaque: bool,
    ) -> Result<Self> {
        library::check_process()?;
        let workers = Workers::new();
        workers.reserve()?;
        let given = options.to_vec();
        let its_workers = workers.clone();
        // A plugin may take long to start, and the caller must be able to give up waiting.
        let start = move || Session::new(library, &given, opaque, its_workers);
        let session = Arc::new(workers.run_abandonable(start)?);
        let default_streams =
            (0..session.devices.len()).map(|device| Stream::new(&session, device));
        let default_streams = default_streams.collect::<Result<_>>()?;
        Ok(Self { compiler: Compiler::for_client(&session, options), default_streams, session })
    }
}

// SAFETY: every use of a buffer goes through the order, so conflicting uses never overlap. A use
// keeps the buffer's storage alive until the plugin has been given the work, and from then on the
// plugin keeps the memory. A buffer that nobody has written reads as zeros.
unsafe impl Client for PjrtClient {
    fn info(&self) -> &PlatformInfo {
        &self.session.info
    }

    fn default_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>> {
        self.session.device(device)?;
        Ok(self.default_streams[device].clone())
    }

    fn new_stream(&self, device: usize) -> Result<Arc<dyn client::Stream>> {
        Ok(Stream::new(&self.session, device)?)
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
        order::synchronize(&self.session.order.streams(), deadline)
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
