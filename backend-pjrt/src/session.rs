//! The plugin's own client, which is called a session here to tell it from Ebbtide's `Client`. This
//! module starts and ends it, and finds out its devices and their memories.

use ebbtide_pjrt_sys::{self as sys, Handle};
use ebbtide_runtime_core::module::OptionValue;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{
    DeviceInfo, HostSlab, MemoryId, MemoryInfo, MemoryKind, MemoryStats, PlatformInfo, Result,
    Workers, ensure, error,
};

use crate::api::{Api, call, list, optional, text};
use crate::library::Library;
use crate::named_values;
use crate::order::Order;

/// The limit on `cpu_device_count`. XLA starts threads for each of those devices.
const MOST_CPU_DEVICES: i64 = 1024;

/// Whether a platform stores arrays row by row with no tiling, so that other code can make sense of
/// an array's address, and of an offset into it.
pub(crate) fn is_row_major(platform: &str) -> bool {
    matches!(platform, "cpu" | "cuda" | "rocm" | "oneapi")
}

/// Owns a `PJRT_Client`. A client's streams, buffers and executables share the session, and so does
/// its work in flight. So the plugin's client outlives everything that was made from it.
pub(crate) struct Session {
    pub(crate) library: &'static Library,
    pub(crate) api: Api,
    pub(crate) client: Handle<sys::Client>,
    pub(crate) info: PlatformInfo,
    /// The devices that this process can use, in the order of [`PlatformInfo::devices`].
    pub(crate) devices: Vec<Device>,
    /// Whether the buffers are in the host's memory, so that the host reads and writes them in
    /// place.
    pub(crate) host_visible: bool,
    pub(crate) order: Order,
    pub(crate) workers: Workers,
}

pub(crate) struct Device {
    pub(crate) handle: Handle<sys::Device>,
    /// The plugin's id for the device, by which compile options name it.
    pub(crate) id: i64,
    /// The device's number on this machine, by which a custom call names it.
    pub(crate) ordinal: i32,
    /// The plugin's handle for each of [`DeviceInfo::memories`].
    memories: Vec<Handle<sys::Memory>>,
}

impl Session {
    /// Starts a client of the plugin. With `opaque`, even a CPU's memory is not `host_visible`.
    pub(crate) fn new(
        library: &'static Library,
        options: &[(String, OptionValue)],
        opaque: bool,
        workers: Workers,
    ) -> Result<Self> {
        for (_, count) in options.iter().filter(|it| it.0 == "cpu_device_count") {
            ensure!(
                matches!(count, OptionValue::Int(1..=MOST_CPU_DEVICES)),
                InvalidSetting,
                "cpu_device_count is {count:?}; give a whole number from 1 to {MOST_CPU_DEVICES}"
            );
        }
        let _call = NativeCall::begin_long()?;
        let api = library.api;
        let values = named_values::encode(options);
        // SAFETY: `values`, and the options that they point into, outlive the call.
        let created = unsafe {
            call!(api, Client_Create { create_options: values.as_ptr(), num_options: values.len() })
        }?;
        NativeCall::precede_exit_handlers();
        // The session is made before it is described, so that its drop cleans up after an error.
        let mut session = Self {
            library,
            api,
            client: created.client,
            info: PlatformInfo::new("", "", Vec::new()),
            devices: Vec::new(),
            host_visible: false,
            order: Order::new(&workers),
            workers,
        };
        session.describe(opaque)?;
        Ok(session)
    }

    /// Fills in `info`, `devices` and `host_visible` from what the plugin says.
    fn describe(&mut self, opaque: bool) -> Result<()> {
        let Self { api, client, .. } = *self;
        // SAFETY: the client is alive, and it owns the texts and the list that it returns.
        let devices = unsafe {
            let name = call!(api, Client_PlatformName { client })?;
            self.info.name = text(name.platform_name, name.platform_name_size);
            let version = call!(api, Client_PlatformVersion { client })?;
            self.info.version = text(version.platform_version, version.platform_version_size);
            let all = call!(api, Client_AddressableDevices { client })?;
            list(all.addressable_devices, all.num_addressable_devices)
        };
        self.host_visible = self.info.name == "cpu" && !opaque;
        let host_capacity = HostSlab::capacity();
        devices.iter().try_for_each(|&device| self.add_device(device, host_capacity))?;
        let attributes = &mut self.info.attributes;
        attributes.push(("pjrt_c_api_major_version".to_owned(), 0.into()));
        attributes.push(("pjrt_c_api_minor_version".to_owned(), api.minor_version.into()));
        attributes.extend(self.library.attributes.iter().cloned());
        Ok(())
    }

    fn add_device(&mut self, device: Handle<sys::Device>, host_capacity: u64) -> Result<()> {
        let api = self.api;
        // SAFETY: the device lives as long as the client, and so does all that it returns.
        let ((id, kind), ordinal, default, all) = unsafe {
            let description = call!(api, Device_GetDescription { device })?.device_description;
            let ordinal = call!(api, Device_LocalHardwareId { device })?.local_hardware_id;
            let default = call!(api, Device_DefaultMemory { device })?.memory;
            let all = call!(api, Device_AddressableMemories { device })?;
            (id_and_kind(api, description)?, ordinal, default, list(all.memories, all.num_memories))
        };
        let limit = stats(api, device).ok().map(|it| it.bytes_limit).filter(|&limit| limit > 0);
        let mut info = DeviceInfo::new(&kind, Vec::new());
        let mut memories = Vec::new();
        // The default memory must come first. It counts as the device's own if its name is unknown,
        // while other unknown memories, and second ones of a kind, are left out.
        for &memory in [default].iter().chain(all) {
            // SAFETY: the memory lives as long as the client, and owns its name.
            let name = unsafe {
                call!(api, Memory_Kind { memory }).map(|it| text(it.kind, it.kind_size))
            }?;
            let known = MemoryKind::ALL.iter().copied().find(|kind| kind.name() == name);
            let kind = known.or((memory == default).then_some(MemoryKind::Device));
            let Some(kind) = kind.filter(|&kind| info.memory(kind).is_none()) else { continue };
            let capacity = match kind == MemoryKind::Device && self.info.name != "cpu" {
                true => limit.unwrap_or(isize::MAX as u64),
                false => host_capacity,
            };
            let mut space = MemoryInfo::new(kind, capacity);
            space.host_visible = self.host_visible;
            space.alignment = 16;
            info.memories.push(space);
            memories.push(memory);
        }
        // A plugin runs no kernels of ours, and does not say how it aligns its buffers.
        info.limits.max_array_bytes = info.memories[0].capacity;
        self.info.devices.push(info);
        self.devices.push(Device { handle: device, id, ordinal, memories });
        Ok(())
    }

    pub(crate) fn device(&self, id: usize) -> Result<&Device> {
        let count = self.devices.len();
        let device = self.devices.get(id);
        device.ok_or_else(|| error!(InvalidArgument, "there is no device {id}; there are {count}"))
    }

    #[inline]
    pub(crate) fn default_memory(&self, device: usize) -> MemoryKind {
        self.info.devices[device].memories[0].kind
    }

    /// The plugin's handle for a memory, and its description.
    pub(crate) fn memory(&self, id: MemoryId) -> Result<(Handle<sys::Memory>, &MemoryInfo)> {
        let MemoryId { device, kind } = id;
        let name = &self.info.name;
        let handles = self.device(device)?.memories.iter().copied();
        let found = handles.zip(&self.info.devices[device].memories).find(|it| it.1.kind == kind);
        found.ok_or_else(|| error!(Unsupported, "{name}:{device} has no {kind} memory"))
    }

    /// PJRT has statistics for a device as a whole, and they are taken to be of its default memory.
    pub(crate) fn memory_stats(&self, MemoryId { device, kind }: MemoryId) -> Result<MemoryStats> {
        let _call = NativeCall::begin()?;
        let handle = self.device(device)?.handle;
        let found =
            optional(stats(self.api, handle))?.filter(|_| kind == self.default_memory(device));
        found.ok_or_else(|| {
            error!(Unsupported, "the PJRT plugin has no statistics of {kind} memory")
        })
    }
}

/// The plugin's id for a device, and the name of its model.
///
/// # Safety
/// The description must be a live one of `api`.
pub(crate) unsafe fn id_and_kind(
    api: Api,
    device_description: Handle<sys::DeviceDescription>,
) -> Result<(i64, String)> {
    // SAFETY: the caller promises a live description, which owns the text.
    unsafe {
        let id = call!(api, DeviceDescription_Id { device_description })?.id;
        let kind = call!(api, DeviceDescription_Kind { device_description })?;
        Ok((id.into(), text(kind.device_kind, kind.device_kind_size)))
    }
}

fn stats(api: Api, device: Handle<sys::Device>) -> Result<MemoryStats> {
    // SAFETY: both callers pass a device of a live client.
    let theirs = unsafe { call!(api, Device_MemoryStats { device }) }?;
    let mut ours = MemoryStats::default();
    // The `_is_set` flags are not needed, because a figure that the plugin does not set stays zero.
    for (field, value) in [
        (&mut ours.bytes_in_use, theirs.bytes_in_use),
        (&mut ours.peak_bytes_in_use, theirs.peak_bytes_in_use),
        (&mut ours.num_allocs, theirs.num_allocs),
        (&mut ours.largest_alloc_size, theirs.largest_alloc_size),
        (&mut ours.bytes_limit, theirs.bytes_limit),
        (&mut ours.bytes_reserved, theirs.pool_bytes),
        (&mut ours.peak_bytes_reserved, theirs.peak_pool_bytes),
        (&mut ours.largest_free_block_bytes, theirs.largest_free_block_bytes),
    ] {
        *field = value.max(0) as u64;
    }
    Ok(ours)
}

impl Drop for Session {
    fn drop(&mut self) {
        let Self { api, client, .. } = *self;
        // Destroying the client joins the plugin's threads, and this drop may be running on one of
        // them. So a worker does it.
        self.workers.spawn(move || {
            // SAFETY: whatever uses the client keeps the session alive, so no use is left.
            let _ =
                NativeCall::begin().map(|_call| unsafe { call!(api, Client_Destroy { client }) });
        });
    }
}
