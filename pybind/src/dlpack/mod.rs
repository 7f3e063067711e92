//! DLPack, the protocol by which array libraries share memory.
//!
//! A producer's `__dlpack__` returns a Python capsule that owns a *managed tensor*: a description
//! of the memory, and a deleter that releases it. A consumer takes the tensor over by renaming the
//! capsule, and calls the deleter when it has finished.
//!
//! This file has the C layouts and constants of `dlpack.h`, version 1.1, and the capsules.
//! `export` is the producer's side, and `import` the consumer's.

pub(crate) mod export;
pub(crate) mod import;

use std::ffi::{CStr, c_void};

use ebbtide::{DType, MemoryKind};

// The values of `DLDeviceType`.
pub(crate) const CPU: i32 = 1;
pub(crate) const CUDA: i32 = 2;
pub(crate) const CUDA_HOST: i32 = 3;
const VULKAN: i32 = 7;
const EXTERNAL: i32 = 12;
const CUDA_MANAGED: i32 = 13;

// The bits of `Versioned::flags`.
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
/// Each element of under 8 bits has a byte to itself. Without this flag, such elements are packed.
const IS_PADDED: u64 = 4;

/// `DLTensor`: where the elements are, and how they are laid out.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    /// The device's type, and then its id.
    device: [i32; 2],
    ndim: i32,
    /// The kind of the elements. See [`type_of`].
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// The step of each axis, in elements. Null means dense and row-major.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`, the form from before version 1.0. It cannot say that memory is read-only.
#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`, the form since version 1.0.
#[repr(C)]
struct Versioned {
    /// The major and the minor version. If the major version is not 1, the only other field that a
    /// consumer may touch is the deleter.
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

/// A managed tensor of either form, which is what a capsule holds.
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

/// The destructor of a capsule. It deletes the tensor, unless a consumer has renamed the capsule
/// and so taken the tensor over.
///
/// # Safety
///
/// The thread must be attached, and `capsule` must have been made by [`capsule`] with the same `M`.
unsafe extern "C" fn destroy<M: Managed>(capsule: *mut pyo3::ffi::PyObject) {
    // SAFETY: a capsule that still has its first name holds an `M` that nobody else owns, and
    // Python runs destructors attached. An exception that is in flight is set aside, because the
    // deleter may run Python code.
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
///
/// `managed` must point to a valid tensor that the caller owns. On success the capsule owns it.
/// After an error the caller still does.
unsafe fn capsule<M: Managed>(
    py: pyo3::Python<'_>,
    managed: *mut M,
) -> pyo3::PyResult<pyo3::Bound<'_, pyo3::PyAny>> {
    // SAFETY: the caller promises a valid tensor that it may give away, and the name is a static
    // string. The call returns a new reference, or null with an exception set.
    unsafe {
        let capsule =
            pyo3::ffi::PyCapsule_New(managed.cast(), M::NAMES[0].as_ptr(), Some(destroy::<M>));
        pyo3::Bound::from_owned_ptr_or_err(py, capsule)
    }
}

/// The `DLDataTypeCode` of a dtype and its number of bits, or `None` if DLPack has no such type.
fn type_of(dtype: DType) -> Option<(u8, u8)> {
    let code = match dtype {
        DType::I4 => return Some((0, 4)),
        DType::U4 => return Some((1, 4)),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 1,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::Bf16 => 4,
        DType::C64 | DType::C128 => 5,
        DType::Bool => 6,
        DType::F8E3M4 => 7,
        DType::F8E4M3 => 8,
        DType::F8E4M3B11Fnuz => 9,
        DType::F8E4M3Fn => 10,
        DType::F8E4M3Fnuz => 11,
        DType::F8E5M2 => 12,
        DType::F8E5M2Fnuz => 13,
        DType::F8E8M0Fnu => 14,
        _ => return None,
    };
    Some((code, 8 * dtype.size() as u8))
}

/// DLPack's device type and id for an array in `memory`.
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
