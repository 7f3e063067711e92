//! The machine's GPUs, which the driver shares with its compiler.

use std::sync::{Arc, OnceLock};

use ebbtide_runtime_core::Result;

use crate::adapter::Adapter;
use crate::api::Api;
use crate::device::Device;

pub(crate) struct Machine {
    pub(crate) api: Api,
    pub(crate) gpus: Vec<Gpu>,
}

pub(crate) struct Gpu {
    pub(crate) adapter: Adapter,
    device: OnceLock<Arc<Device>>,
    /// Whether it can read each other device's memory.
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

    #[inline]
    pub(crate) fn device(&self, id: usize) -> Result<&Arc<Device>> {
        let Gpu { adapter, device, .. } = &self.gpus[id];
        if let Some(device) = device.get() {
            return Ok(device);
        }
        let opened = Device::open(id, adapter)?;
        Ok(device.get_or_init(|| opened))
    }

    /// The devices that have a context, or else the first.
    pub(crate) fn devices_in_use(&self) -> Result<Vec<&Arc<Device>>> {
        let opened: Vec<_> = self.gpus.iter().filter_map(|gpu| gpu.device.get()).collect();
        if opened.is_empty() { Ok(vec![self.device(0)?]) } else { Ok(opened) }
    }
}
