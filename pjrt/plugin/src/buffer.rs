//! Buffers, which are the facade's arrays: their getters, their addresses, and freeing them.

use std::ptr;
use std::sync::Arc;

use ebbtide::{Array, DType, Export, Future, Result};
use ebbtide_pjrt_sys::{self as sys, Api, Buffer_Type};
use ebbtide_runtime_core::error;
use ebbtide_runtime_core::sync::{Mutex, Rank};

use crate::abi::{Args, Opaque, borrow, give, lend};
use crate::device::Device;
use crate::event::Event;
use crate::hooks::blocking;
use crate::types;

/// A token is a buffer too, with the type `bool[0]` that JAX gives it.
pub(crate) struct Buffer {
    pub(crate) array: Array,
    device: Arc<Device>,
    element_type: Buffer_Type,
    dims: Vec<i64>,
    /// The execution that makes the buffer, if that is empty. An empty array has no writes to wait
    /// for, but a host waits for a token to learn that an execution's effects are over.
    execution: Option<Future>,
    /// One for each of the host's external references.
    exports: Mutex<Vec<Export>>,
}

pub(crate) fn is_token(array: &Array) -> bool {
    array.dtype() == DType::Bool && array.shape() == [0]
}

impl Opaque for sys::Buffer {
    type Object = Buffer;
}

impl Buffer {
    /// Wraps an array that is on `device`.
    pub(crate) fn new(array: Array, device: Arc<Device>) -> Result<Self> {
        Ok(Self {
            element_type: types::to_pjrt(array.dtype())?,
            dims: array.shape().iter().map(|&dim| dim as i64).collect(),
            execution: None,
            exports: Mutex::new(Rank::Leaf, Vec::new()),
            array,
            device,
        })
    }

    /// Wraps an output of `execution`.
    pub(crate) fn output(array: Array, device: Arc<Device>, execution: &Future) -> Result<Self> {
        let execution = (array.size() == 0).then(|| execution.clone());
        Ok(Self { execution, ..Self::new(array, device)? })
    }

    /// The future of the work that makes the buffer.
    pub(crate) fn ready(&self) -> Result<Future> {
        let written = self.array.ready()?;
        Ok(self.execution.clone().unwrap_or(written))
    }

    /// A token only orders effects. JAX passes it from call to call and waits for it each time, so
    /// one that could fail would fail all later calls.
    fn ready_event(&self) -> Event {
        if is_token(&self.array) { Event::after(self.ready()) } else { Event::new(self.ready()) }
    }

    /// The address of the data. Without an external reference, nothing tells when the host has
    /// finished with it, so the array then never moves again.
    fn address(&self) -> Result<usize> {
        let exported = self.exports.lock().last().map(Export::address);
        exported.map_or_else(|| self.pointer(), Ok)
    }

    fn pointer(&self) -> Result<usize> {
        blocking(|| self.array.unsafe_buffer_pointer())
    }
}

fn delete(args: Args<sys::Buffer_Delete>) -> Result<()> {
    // SAFETY: the handle is an input, and is alive.
    unsafe { borrow(input!(args.buffer)) }?.array.delete();
    Ok(())
}

fn add_reference(args: Args<sys::Buffer_IncreaseExternalReferenceCount>) -> Result<()> {
    // SAFETY: the handle is an input, and is alive.
    let buffer = unsafe { borrow(input!(args.buffer)) }?;
    let export = blocking(|| buffer.array.export())?;
    buffer.exports.lock().push(export);
    Ok(())
}

fn remove_reference(args: Args<sys::Buffer_DecreaseExternalReferenceCount>) -> Result<()> {
    // SAFETY: the handle is an input, and is alive.
    let buffer = unsafe { borrow(input!(args.buffer)) }?;
    let export = buffer.exports.lock().pop();
    export.map(drop).ok_or_else(|| error!(InvalidArgument, "the buffer has no external reference"))
}

pub(crate) fn register(api: &mut Api) {
    functions! { api:
        Buffer_Delete => delete,
        Buffer_IncreaseExternalReferenceCount => add_reference,
        Buffer_DecreaseExternalReferenceCount => remove_reference,
    }
    destructors! { api: Buffer_Destroy(buffer) }
    getters! { api:
        Buffer_IsDeleted(buffer) { is_deleted: buffer.array.is_deleted() }
        Buffer_ElementType(buffer) { r#type: buffer.element_type }
        Buffer_Dimensions(buffer) { dims: buffer.dims.as_ptr(), num_dims: buffer.dims.len() }
        Buffer_UnpaddedDimensions(buffer) {
            unpadded_dims: buffer.dims.as_ptr(),
            num_dims: buffer.dims.len(),
        }
        Buffer_DynamicDimensionIndices(buffer) {
            dynamic_dim_indices: ptr::null(),
            num_dynamic_dims: 0,
        }
        Buffer_OnDeviceSizeInBytes(buffer) { on_device_size_in_bytes: buffer.array.size_in_bytes() }
        // JAX would otherwise read an array on the CPU in place, and that would keep the array from
        // being donated, spilled or defragmented.
        Buffer_IsOnCpu(buffer) { is_on_cpu: false }
        Buffer_Device(buffer) { device: lend(Arc::as_ptr(&buffer.device)) }
        Buffer_Memory(buffer) { memory: lend(buffer.device.memory(buffer.array.memory().kind())) }
        Buffer_ReadyEvent(buffer) { event: give(buffer.ready_event()) }
        Buffer_UnsafePointer(buffer) { buffer_pointer: buffer.pointer()? }
        Buffer_OpaqueDeviceMemoryDataPointer(buffer) {
            device_memory_ptr: ptr::with_exposed_provenance_mut(buffer.address()?),
        }
    }
}
