//! Our arrays as DLPack capsules.

use std::ptr;

use ebbtide::{Export, MemoryKind};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use super::{
    CPU, CUDA, CUDA_HOST, IS_COPIED, Legacy, Managed, READ_ONLY, Tensor, Versioned, capsule,
    code_of, device_of,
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
    pub(crate) versioned: bool,
    pub(crate) device: Option<(i32, i32)>,
    pub(crate) copy: Option<bool>,
}

/// What a consumer's pointer points to. Dropping it needs no interpreter, so its deleter may be
/// called on any thread, even after the interpreter has ended.
#[repr(C)]
struct ExportedTensor<M> {
    managed: M,
    /// The shape, then the strides.
    _extents: Vec<i64>,
    _export: Export,
    _use: UseGuard,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a boxed shipment, and the protocol deletes it once.
    drop(unsafe { Box::from_raw(managed.cast::<ExportedTensor<M>>()) });
}

fn into_capsule<M: Managed>(
    py: Python<'_>,
    exported: ExportedTensor<M>,
) -> PyResult<Bound<'_, PyAny>> {
    let managed = Box::into_raw(Box::new(exported)).cast::<M>();
    // SAFETY: it is ours until the capsule exists.
    unsafe { capsule(py, managed).inspect_err(|_| delete(managed)) }
}

/// The stream that has to wait for the last write, by the standard's numbers for each device type.
fn consumer(py: Python<'_>, device_type: i32, stream: Option<i128>) -> PyResult<Option<u64>> {
    match (device_type, stream) {
        (CUDA, None) => Ok(Some(LEGACY_STREAM)),
        (CUDA, Some(handle @ 1..=0xffff_ffff_ffff_ffff)) => Ok(Some(handle as u64)),
        // The host waits for writes to memory that it can see, which serves any stream.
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

pub(crate) fn export<'py>(
    py: Python<'py>,
    array: &Array,
    request: Request,
) -> PyResult<Bound<'py, PyAny>> {
    let use_guard = array.begin_use();
    let source = &array.inner;
    let own = device_of(source.memory());
    let refuse = |reason: String| Err(PyBufferError::new_err(reason));
    let device = request.device.unwrap_or(own);
    // DLPack can say that memory is read-only only from version 1.0 on.
    let is_unsafe_to_share = !source.is_writable() && !request.versioned;
    let wants_copy = request.copy.unwrap_or(is_unsafe_to_share);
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
        // SAFETY: the protocol promises that the consumer's stream is valid.
        consumer.map_or_else(|| shared.export(), |stream| unsafe { shared.export_to(stream) })
    })?;

    let dims = source.shape();
    let dtype = source.dtype();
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
        code: code_of(dtype),
        bits: 8 * dtype.size() as u8,
        lanes: 1,
        shape: _extents.as_ptr(),
        strides: _extents[dims.len()..].as_ptr(),
        byte_offset: 0,
    };
    let context = ptr::null_mut();
    let _use = use_guard.filter(|_| !copied);
    if !request.versioned {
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
    let managed = Versioned { version: [1, 0], context, deleter: Some(delete), flags, tensor };
    into_capsule(py, ExportedTensor { managed, _extents, _export, _use })
}
