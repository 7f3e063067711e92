//! Clients: starting one, and finding its devices.

use std::sync::Arc;

use ebbtide::Result;
use ebbtide_pjrt_sys::{self as sys, Api, Handle};
use ebbtide_runtime_core::{ensure, error};

use crate::abi::{Args, Opaque, borrow, give, lend, list};
use crate::device::Device;
use crate::hooks::hooks;
use crate::options;

/// The name is the same on every backend. A host that saw `cpu` or `cuda` would write modules that
/// call XLA's own libraries for that platform.
const PLATFORM: &str = "ebbtide";

/// The devices keep the facade's client running. Buffers and executables share them, and so may
/// outlive this.
pub(crate) struct Client {
    version: String,
    devices: Vec<Arc<Device>>,
    device_handles: Vec<Handle<sys::Device>>,
    memory_handles: Vec<Handle<sys::Memory>>,
}

impl Opaque for sys::Client {
    type Object = Client;
}

impl Client {
    fn new(inner: &ebbtide::Client) -> Self {
        let devices: Vec<_> = inner.local_devices().into_iter().map(Device::new).collect();
        let ours = env!("CARGO_PKG_VERSION");
        let backend = inner.raw_platform();
        Self {
            version: format!("Ebbtide {ours} on {backend} ({})", inner.platform_version()),
            device_handles: devices.iter().map(|it| lend(Arc::as_ptr(it))).collect(),
            memory_handles: devices.iter().flat_map(|it| &it.memory_handles).copied().collect(),
            devices,
        }
    }

    /// The device with this id, which is also its local hardware id.
    pub(crate) fn device(&self, id: i64) -> Result<&Arc<Device>> {
        let count = self.devices.len();
        let found = usize::try_from(id).ok().and_then(|index| self.devices.get(index));
        found.ok_or_else(|| error!(InvalidArgument, "there is no device {id}; there are {count}"))
    }

    fn device_handle(&self, id: i32) -> Result<Handle<sys::Device>> {
        self.device(id.into()).map(|device| lend(Arc::as_ptr(device)))
    }
}

fn create(args: Args<sys::Client_Create>) -> Result<()> {
    // SAFETY: the list is an input, and the host vouches for each option in it.
    let given = unsafe {
        let given = list(input!(args.create_options), input!(args.num_options))?;
        given.iter().map(|option| options::read(option)).collect::<Result<Vec<_>>>()?
    };
    let inner = hooks().build(options::builder(&given)?)?;
    output!(args.client = give(Client::new(&inner)));
    Ok(())
}

fn lookup_device(args: Args<sys::Client_LookupDevice>) -> Result<()> {
    // SAFETY: both fields are inputs, and the client is alive.
    let device = unsafe { borrow(input!(args.client))?.device_handle(input!(args.id)) }?;
    output!(args.device = device);
    Ok(())
}

fn lookup_addressable_device(args: Args<sys::Client_LookupAddressableDevice>) -> Result<()> {
    // SAFETY: both fields are inputs, and the client is alive.
    let device =
        unsafe { borrow(input!(args.client))?.device_handle(input!(args.local_hardware_id)) }?;
    output!(args.addressable_device = device);
    Ok(())
}

fn default_device_assignment(args: Args<sys::Client_DefaultDeviceAssignment>) -> Result<()> {
    // SAFETY: all the fields are inputs, and the client is alive. The host has room for `room` ids,
    // and no more are written.
    unsafe {
        let count = borrow(input!(args.client))?.devices.len();
        let replicas = input!(args.num_replicas);
        let partitions = input!(args.num_partitions);
        let needed = replicas.max(0).saturating_mul(partitions.max(0));
        ensure!(
            (1..=count).contains(&(needed as usize)),
            InvalidArgument,
            "cannot assign {replicas} replicas of {partitions} partitions to {count} devices"
        );
        let ids = input!(args.default_assignment);
        let room = if ids.is_null() { 0 } else { input!(args.default_assignment_size) };
        ensure!(needed as usize <= room, InvalidArgument, "{needed} ids do not fit in {room}");
        (0..needed).for_each(|id| ids.add(id as usize).write(id));
    }
    Ok(())
}

pub(crate) fn register(api: &mut Api) {
    functions! { api:
        Client_Create => create,
        Client_LookupDevice => lookup_device,
        Client_LookupAddressableDevice => lookup_addressable_device,
        Client_DefaultDeviceAssignment => default_device_assignment,
    }
    destructors! { api: Client_Destroy(client) }
    getters! { api:
        Client_PlatformName(client) {
            platform_name: PLATFORM.as_ptr(),
            platform_name_size: PLATFORM.len(),
        }
        Client_PlatformVersion(client) {
            platform_version: client.version.as_ptr(),
            platform_version_size: client.version.len(),
        }
        Client_ProcessIndex(client) { process_index: 0 }
        Client_Devices(client) {
            devices: client.device_handles.as_ptr(),
            num_devices: client.device_handles.len(),
        }
        Client_AddressableDevices(client) {
            addressable_devices: client.device_handles.as_ptr(),
            num_addressable_devices: client.device_handles.len(),
        }
        Client_AddressableMemories(client) {
            addressable_memories: client.memory_handles.as_ptr(),
            num_addressable_memories: client.memory_handles.len(),
        }
    }
}
