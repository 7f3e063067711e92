//! The machine's GPUs, which a driver shares with its compiler.
//!
//! Every GPU is listed from the start, but gets its context only when it is first used.

use std::sync::{Arc, OnceLock};

use ebbtide_runtime_core::Result;

use crate::adapter::Adapter;
use crate::api::Api;
use crate::device::Device;

/// The loaded driver library, and the GPUs in CUDA's order.
pub(crate) struct Machine {
    pub(crate) api: Api,
    pub(crate) gpus: Vec<Gpu>,
}

/// One GPU, with or without a context.
pub(crate) struct Gpu {
    pub(crate) adapter: Adapter,
    device: OnceLock<Arc<Device>>,
    /// Whether this GPU can read each other GPU's memory, indexed by the other's id. An entry is
    /// set when the engine first asks, which also enables that access.
    pub(crate) reaches_peer: Vec<OnceLock<bool>>,
}

impl Machine {
    pub(crate) fn new() -> Result<Self> {
        let api = Api::load()?;
        let adapters = Adapter::all(&api)?;
        let reaches_peer = vec![OnceLock::new(); adapters.len()];
        let gpu =
            |adapter| Gpu { adapter, device: OnceLock::new(), reaches_peer: reaches_peer.clone() };
        Ok(Self { api, gpus: adapters.into_iter().map(gpu).collect() })
    }

    /// The GPU numbered `id`, which gets its context at the first call. Threads that race here each
    /// retain the context, and all but one release it again.
    #[inline]
    pub(crate) fn device(&self, id: usize) -> Result<&Arc<Device>> {
        let Gpu { adapter, device, .. } = &self.gpus[id];
        if let Some(device) = device.get() {
            return Ok(device);
        }
        let opened = Device::open(id, adapter)?;
        Ok(device.get_or_init(|| Arc::new(opened.with_fill_kernel())))
    }

    /// The devices that have a context. If none has, the first GPU gets one, so the list is never
    /// empty.
    pub(crate) fn devices_in_use(&self) -> Result<Vec<&Arc<Device>>> {
        let opened: Vec<_> = self.gpus.iter().filter_map(|gpu| gpu.device.get()).collect();
        if opened.is_empty() { Ok(vec![self.device(0)?]) } else { Ok(opened) }
    }
}
