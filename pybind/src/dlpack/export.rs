//! `Array.__dlpack__`: giving one of our arrays to another library as a DLPack capsule.

use std::ptr;

use ebbtide::{Export, MemoryKind};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use super::{
    CPU, CUDA, CUDA_HOST, IS_COPIED, IS_PADDED, Legacy, Managed, READ_ONLY, Tensor, Versioned,
    capsule, device_of, type_of,
};
use crate::array::Array;
use crate::current;
use crate::error::{OrRaise, invalid};
use crate::foreign::LEGACY_STREAM;
use crate::lent::UseGuard;
use crate::stack::blocking_with_stack;

/// The keywords of `__dlpack__`.
pub(crate) struct Request {
    pub(crate) stream: Option<i128>,
    /// The newest major and minor version that the consumer knows, or zeros if it has named none.
    pub(crate) max_version: [u32; 2],
    pub(crate) device: Option<(i32, i32)>,
    pub(crate) copy: Option<bool>,
}

/// The allocation behind a capsule. A consumer sees only its first field, and the others keep alive
/// what that field points to.
///
/// Dropping it needs no interpreter, so the deleter may be called on any thread, even after the
/// interpreter has ended.
#[repr(C)]
struct ExportedTensor<M> {
    managed: M,
    /// The shape, and then the strides, which the tensor points into.
    _extents: Vec<i64>,
    /// Keeps the array's memory valid and in place.
    _export: Export,
    /// Hides the Python object that the array aliases, if any, from the cycle collector.
    _use: UseGuard,
}

/// The deleter of the tensors that we export.
///
/// # Safety
///
/// `managed` must come from [`into_capsule`] with the same `M`, and must not be used again.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: `managed` is the first field of a boxed `ExportedTensor`, which has C's layout, so
    // both have one address. The protocol calls the deleter once.
    drop(unsafe { Box::from_raw(managed.cast::<ExportedTensor<M>>()) });
}

/// Moves `exported` to the heap, and returns a capsule that owns it.
fn into_capsule<M: Managed>(
    py: Python<'_>,
    exported: ExportedTensor<M>,
) -> PyResult<Bound<'_, PyAny>> {
    let managed = Box::into_raw(Box::new(exported)).cast::<M>();
    // SAFETY: nothing else has the new box. If no capsule could be made we still own the tensor,
    // and so must delete it.
    unsafe { capsule(py, managed).inspect_err(|_| delete(managed)) }
}

/// The consumer's CUDA stream that must be made to wait for the array's last write, if there is
/// one.
///
/// `stream` is the keyword of `__dlpack__`. On CUDA the standard reads `None` as the legacy default
/// stream, -1 as a request for no ordering, and a positive number as a stream's handle.
fn consumer(py: Python<'_>, device_type: i32, stream: Option<i128>) -> PyResult<Option<u64>> {
    match (device_type, stream) {
        (CUDA, None) => Ok(Some(LEGACY_STREAM)),
        (CUDA, Some(handle @ 1..=0xffff_ffff_ffff_ffff)) => Ok(Some(handle as u64)),
        // No stream has to wait in these cases. For memory that the host can see, the export itself
        // waits for the last write, which serves any stream.
        (CUDA, Some(-1)) | (CUDA_HOST, Some(-1 | 1..)) | (_, None) => Ok(None),
        (CUDA | CUDA_HOST, Some(stream)) => Err(invalid(
            py,
            format!("DLPack has no CUDA stream {stream}; the legacy default stream is 1"),
        )),
        (_, Some(stream)) => {
            Err(invalid(py, format!("stream must be None for memory of the host, not {stream}")))
        }
    }
}

/// The body of `Array.__dlpack__`.
pub(crate) fn export<'py>(
    py: Python<'py>,
    array: &Array,
    request: Request,
) -> PyResult<Bound<'py, PyAny>> {
    let use_guard = array.begin_use();
    let source = &array.inner;
    let own = device_of(source.memory());
    let refuse = |reason: String| Err(PyBufferError::new_err(reason));
    let dtype = source.dtype();
    let Some((code, bits)) = type_of(dtype) else {
        return refuse(format!("DLPack has no {dtype}; view the array as uint8"));
    };
    let is_padded = bits < 8;
    let version = request.max_version.min([1, 1]);
    // An older consumer would not know the flag, and would take the elements to be packed.
    if is_padded && version < [1, 1] {
        return refuse(format!(
            "{dtype} has a byte for each element, which DLPack can say only from version 1.1 on; \
             view the array as uint8"
        ));
    }
    let versioned = version >= [1, 0];
    let device = request.device.unwrap_or(own);
    // DLPack can say that memory is read-only only from version 1.0 on.
    let is_unsafe_to_share = !source.is_writable() && !versioned;
    let wants_copy = request.copy.unwrap_or(is_unsafe_to_share);
    // The memory space that a copy goes to, or `None` if the array's own memory is shared.
    let copied_to = match device {
        (CPU, 0) if !source.memory().is_host_visible() => {
            Some(source.device().memory(MemoryKind::PinnedHost).or_raise(py)?)
        }
        (CPU, 0) => wants_copy.then(|| source.memory().clone()),
        (CUDA | CUDA_HOST, _) if device == own => wants_copy.then(|| source.memory().clone()),
        _ => {
            return refuse(format!(
                "an array in {} cannot go to DLPack's device {device:?}; ask for the CPU, (1, 0)",
                source.memory()
            ));
        }
    };
    let consumer = consumer(py, device.0, request.stream)?;
    let copied = copied_to.is_some();
    if copied && request.copy == Some(false) {
        return refuse(format!("the host cannot see {}, so that needs a copy", source.memory()));
    } else if !copied && is_unsafe_to_share {
        return refuse(
            "the array is read-only, which DLPack can say only from version 1.0 on".to_owned(),
        );
    }
    let copy_stream = match copied_to {
        Some(memory) => {
            let stream = current::stream_for_id(py, array.memory.get().device.get())?;
            Some(stream.with_memory(memory.kind()).or_raise(py)?)
        }
        None => None,
    };
    let _export = blocking_with_stack(py, || {
        let shared = copy_stream.map_or_else(|| Ok(source.clone()), |it| it.copy_of(source))?;
        // SAFETY: `export_to` needs a valid CUDA stream, and DLPack makes the consumer pass one.
        consumer.map_or_else(|| shared.export(), |stream| unsafe { shared.export_to(stream) })
    })?;

    let dims = source.shape();
    let strides = (1..=dims.len()).map(|axis| dims[axis..].iter().map(|&dim| dim.max(1)).product());
    let _extents: Vec<_> = dims.iter().copied().chain(strides).map(|it: usize| it as i64).collect();
    let tensor = Tensor {
        data: ptr::with_exposed_provenance_mut(if source.size() == 0 {
            0
        } else {
            _export.address()
        }),
        device: [device.0, device.1],
        ndim: dims.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: _extents.as_ptr(),
        strides: _extents[dims.len()..].as_ptr(),
        byte_offset: 0,
    };
    let context = ptr::null_mut();
    // A copy does not use the aliased object's memory, so its capsule need not keep the guard.
    let _use = use_guard.filter(|_| !copied);
    if !versioned {
        return into_capsule(
            py,
            ExportedTensor {
                managed: Legacy { tensor, context, deleter: Some(delete) },
                _extents,
                _export,
                _use,
            },
        );
    }
    let flags = if copied {
        IS_COPIED
    } else if source.is_writable() {
        0
    } else {
        READ_ONLY
    };
    let flags = if is_padded { flags | IS_PADDED } else { flags };
    let managed = Versioned { version, context, deleter: Some(delete), flags, tensor };
    into_capsule(py, ExportedTensor { managed, _extents, _export, _use })
}
