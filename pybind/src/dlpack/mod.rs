//! DLPack: the layouts of `dlpack.h`, version 1.

pub(crate) mod export;
pub(crate) mod import;

use std::ffi::{CStr, c_void};

use ebbtide::{DType, MemoryKind};

pub(crate) const CPU: i32 = 1;
pub(crate) const CUDA: i32 = 2;
pub(crate) const CUDA_HOST: i32 = 3;
const VULKAN: i32 = 7;
const EXTERNAL: i32 = 12;
const CUDA_MANAGED: i32 = 13;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    /// Its type and id.
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means dense.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
struct Versioned {
    /// Major and minor. Under another major version, only the deleter may be touched.
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

/// What a capsule holds.
trait Managed: Sized {
    /// The capsule's name before and after a consumer has taken it.
    const NAMES: [&CStr; 2];

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)>;
}

impl Managed for Legacy {
    const NAMES: [&CStr; 2] = [c"dltensor", c"used_dltensor"];

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

impl Managed for Versioned {
    const NAMES: [&CStr; 2] = [c"dltensor_versioned", c"used_dltensor_versioned"];

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

/// The destructor of a capsule that owns a tensor for as long as it has the first of its names.
unsafe extern "C" fn destroy<M: Managed>(capsule: *mut pyo3::ffi::PyObject) {
    // SAFETY: a capsule with that name holds an `M` that nobody else owns. The deleter may run
    // Python code, which must not see an exception that is in flight.
    unsafe {
        if pyo3::ffi::PyCapsule_IsValid(capsule, M::NAMES[0].as_ptr()) != 0 {
            let managed =
                pyo3::ffi::PyCapsule_GetPointer(capsule, M::NAMES[0].as_ptr()).cast::<M>();
            let py = pyo3::Python::assume_attached();
            let pending = pyo3::PyErr::take(py);
            (*managed).deleter().inspect(|delete| delete(managed));
            pending.into_iter().for_each(|error| error.restore(py));
        }
    }
}

/// A capsule that owns `managed`.
///
/// # Safety
/// The caller owns it, and does so still after an error.
unsafe fn capsule<M: Managed>(
    py: pyo3::Python<'_>,
    managed: *mut M,
) -> pyo3::PyResult<pyo3::Bound<'_, pyo3::PyAny>> {
    // SAFETY: the caller's promise; the name is static.
    unsafe {
        let capsule =
            pyo3::ffi::PyCapsule_New(managed.cast(), M::NAMES[0].as_ptr(), Some(destroy::<M>));
        pyo3::Bound::from_owned_ptr_or_err(py, capsule)
    }
}

fn code_of(dtype: DType) -> u8 {
    match crate::dtype::kind(dtype) {
        'i' => 0,
        'u' => 1,
        'f' => 2,
        'c' => 5,
        'b' => 6,
        _ => 4,
    }
}

pub(crate) fn device_of(memory: &ebbtide::Memory) -> (i32, i32) {
    let id = memory.device().local_hardware_id().expect("an array's device is local") as i32;
    let client = memory.device().client();
    let native = if crate::client::is_native(client) { client.raw_platform() } else { "" };
    match (native, memory.kind()) {
        ("cuda", MemoryKind::Device) => (CUDA, id),
        ("cuda", MemoryKind::PinnedHost) => (CUDA_HOST, 0),
        _ if memory.is_host_visible() => (CPU, 0),
        ("vulkan", _) => (VULKAN, id),
        _ => (EXTERNAL, id),
    }
}
