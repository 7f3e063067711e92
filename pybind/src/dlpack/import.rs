//! `Client.from_dlpack`: taking another library's array in from a DLPack capsule.
//!
//! This module obtains the capsule and checks its tensor. `foreign` then shares or copies the
//! memory.

use ebbtide::DType;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::PyCapsule;

use super::{
    CPU, CUDA, CUDA_HOST, CUDA_MANAGED, IS_COPIED, IS_PADDED, Legacy, Managed, READ_ONLY, Tensor,
    Versioned, capsule, type_of,
};
use crate::array::Array;
use crate::client::Client;
use crate::dtype::MAX_RANK;
use crate::error::OrRaise;
use crate::foreign::{ForeignArray, require_cuda};
use crate::interpreter::{blocking, call_python};
use crate::placement::PlacementArgs;

/// Takes the tensor over from `given`, if that is an unused capsule that holds an `M`.
///
/// It returns the tensor, and a new capsule of our own that deletes the tensor when it is released.
fn take<'py, M: Managed>(
    given: &Bound<'py, PyAny>,
) -> PyResult<Option<(*const M, Bound<'py, PyAny>)>> {
    let [fresh, used] = M::NAMES.map(|name| name.as_ptr());
    // SAFETY: a capsule with the first name owns an `M` until it is renamed. The check and the
    // renaming are in one critical section, so only one thread takes the tensor, and may give it to
    // the new capsule. A capsule keeps a pointer to its name, and the names are static.
    unsafe {
        let taken = with_critical_section(given, || {
            let managed = (ffi::PyCapsule_IsValid(given.as_ptr(), fresh) != 0)
                .then(|| ffi::PyCapsule_GetPointer(given.as_ptr(), fresh));
            managed.inspect(|_| _ = ffi::PyCapsule_SetName(given.as_ptr(), used))
        });
        taken
            .map(|managed| {
                Ok((managed.cast_const().cast(), capsule::<M>(given.py(), managed.cast())?))
            })
            .transpose()
    }
}

/// A tensor that has been taken out of its capsule, and checked.
struct Imported<'py> {
    foreign: ForeignArray<'py>,
    /// The DLPack device type and id.
    device: [i32; 2],
    /// Whether the tensor has two elements in each byte.
    is_packed: bool,
}

/// Takes the tensor out of the capsule `given`, and checks it.
fn unpack<'py>(
    given: &Bound<'py, PyAny>,
    copy: Option<bool>,
    legacy_is_writable: bool,
) -> PyResult<Imported<'py>> {
    let refuse = |reason: String| {
        PyBufferError::new_err(format!("this DLPack tensor cannot be used: {reason}"))
    };
    // SAFETY: `owner` keeps the tensor alive, and outlives the reference to it. The version is the
    // first field in every version, and the other fields are read only if it is 1.
    let (tensor, flags, owner): (&Tensor, _, _) = unsafe {
        if let Some((managed, owner)) = take::<Versioned>(given)? {
            let [major, _] = (*managed).version;
            if major != 1 {
                return Err(refuse(format!("it is of version {major}")));
            } else if (*managed).flags & IS_COPIED != 0 && copy == Some(false) {
                return Err(refuse("it is a copy, and copy=False was given".to_owned()));
            }
            (&(*managed).tensor, (*managed).flags, owner)
        } else if let Some((managed, owner)) = take::<Legacy>(given)? {
            (&(*managed).tensor, if legacy_is_writable { 0 } else { READ_ONLY }, owner)
        } else {
            return Err(PyTypeError::new_err(format!(
                "{given:?} is no DLPack capsule, or has been used already"
            )));
        }
    };
    let &Tensor { data, device, ndim, code, bits, lanes, shape, strides, byte_offset } = tensor;
    let dtype =
        DType::ALL.iter().copied().find(|&it| type_of(it) == Some((code, bits)) && lanes == 1);
    let dtype = dtype.ok_or_else(|| {
        refuse(format!("no dtype has type code {code}, {bits} bits and {lanes} lanes"))
    })?;
    if !(0..=MAX_RANK as i32).contains(&ndim) || (ndim > 0 && shape.is_null()) {
        return Err(refuse(format!(
            "it has {ndim} dimensions, or no shape; the limit is {MAX_RANK}"
        )));
    }
    // SAFETY: this is called only with the tensor's shape and with its strides, if those are not
    // null. DLPack gives each of them `ndim` elements, and `ndim` is not negative.
    let read =
        |extents: *const i64| (0..ndim as usize).map(move |axis| unsafe { *extents.add(axis) });
    let shape = read(shape)
        .map(usize::try_from)
        .collect::<Result<_, _>>()
        .map_err(|_| refuse("a dimension is negative".to_owned()))?;
    let strides = (!strides.is_null())
        .then(|| read(strides).map(|it| i128::from(it) * dtype.size() as i128).collect());
    let address = data.expose_provenance().wrapping_add(byte_offset as usize);
    let writable = flags & READ_ONLY == 0;
    let foreign = ForeignArray { address, dtype, shape, strides, writable, owner };
    Ok(Imported { foreign, device, is_packed: bits < 8 && flags & IS_PADDED == 0 })
}

/// The body of `Client.from_dlpack`. `source` is a capsule, or an object with `__dlpack__`.
///
/// A legacy tensor cannot say whether its memory may be written, so `legacy_is_writable` decides.
pub(crate) fn import<'py>(
    client: &Bound<'py, Client>,
    source: &Bound<'py, PyAny>,
    placement: PlacementArgs<'_, 'py>,
    copy: Option<bool>,
    legacy_is_writable: bool,
) -> PyResult<Bound<'py, Array>> {
    let py = client.py();
    let ours = &client.get().inner;
    // Our stream on the GPU with this id. The producer is asked to make that stream wait for its
    // writes.
    let receiving = |id: i32| {
        require_cuda(client)?;
        let id = usize::try_from(id).unwrap_or(usize::MAX);
        let device = ours.device_from_local_hardware_id(id).or_raise(py)?;
        let stream = placement.stream.filter(|it| *it.get().inner.device() == device);
        Ok::<_, PyErr>(
            PlacementArgs { stream, ..PlacementArgs::default() }
                .resolve(client, Some(device.id()))?
                .stream,
        )
    };
    let (given, via) = if source.is_instance_of::<PyCapsule>() {
        (source.clone(), None)
    } else {
        let (device_type, id): (i32, i32) =
            call_python!(py, "ebbtide._host".dlpack_device(source))?.extract()?;
        let on_cuda = [CUDA, CUDA_MANAGED].contains(&device_type) && client.get().is_native_cuda();
        let via = on_cuda.then(|| receiving(id)).transpose()?;
        let handle =
            via.as_ref().map(|stream| blocking(py, || stream.native_handle())).transpose()?;
        let to_host = !on_cuda && ![CPU, CUDA_HOST].contains(&device_type);
        (call_python!(py, "ebbtide._host".dlpack_capsule(source, handle, to_host, copy))?, via)
    };
    let Imported { foreign, device, is_packed } = unpack(&given, copy, legacy_is_writable)?;
    match device {
        [CPU | CUDA_HOST, _] if is_packed => {
            foreign.import_packed(placement.resolve(client, None)?, copy)
        }
        [CPU | CUDA_HOST, _] => foreign.import_from_host(placement.resolve(client, None)?, copy),
        [CUDA | CUDA_MANAGED, _] if is_packed => Err(PyBufferError::new_err(format!(
            "packed {} can be taken only from host memory; pass its bytes as uint8",
            foreign.dtype
        ))),
        [CUDA | CUDA_MANAGED, id] => {
            let via = via.map_or_else(|| receiving(id), Ok)?;
            foreign.import_from_device(
                &via,
                placement.resolve(client, Some(via.device().id()))?,
                copy,
            )
        }
        [other, _] => {
            Err(PyBufferError::new_err(format!("DLPack's device type {other} is not supported")))
        }
    }
}
