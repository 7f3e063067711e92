//! Python's values as dense elements in host memory.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::Arc;

use ebbtide::{DType, RawMemory};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::dtype::{self, Shape};
use crate::error::OrRaise;
use crate::garbage::DeferredRef;
use crate::interpreter::{call_python, global};

/// Elements in row-major order and the machine's byte order.
pub(crate) struct HostArray<'py> {
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    address: *mut u8,
    len: usize,
    writable: bool,
    /// Keeps the memory valid. NumPy does not resize an array that has other references.
    owner: Bound<'py, PyAny>,
}

/// The dtype of a buffer's elements, if they are native numbers.
fn dtype_of(format: &CStr, size: usize) -> Option<DType> {
    let kind = match format.to_bytes() {
        b"?" => 'b',
        b"b" | b"h" | b"i" | b"l" | b"q" => 'i',
        b"B" | b"H" | b"I" | b"L" | b"Q" => 'u',
        b"e" | b"f" | b"d" => 'f',
        b"Zf" | b"Zd" => 'c',
        _ => return None,
    };
    DType::ALL.iter().copied().find(|&it| it.size() == size && dtype::kind(it) == kind)
}

/// Calls `inspect` with the buffer of `value`, if it has a dense one.
fn with_buffer<R>(
    value: &Bound<'_, PyAny>,
    inspect: impl FnOnce(&ffi::Py_buffer) -> Option<R>,
) -> Option<R> {
    let mut view = MaybeUninit::uninit();
    // SAFETY: the thread is attached, and the view is filled before it is read and released.
    unsafe {
        if ffi::PyObject_GetBuffer(
            value.as_ptr(),
            view.as_mut_ptr(),
            ffi::PyBUF_C_CONTIGUOUS | ffi::PyBUF_FORMAT,
        ) != 0
        {
            ffi::PyErr_Clear();
            return None;
        }
        let result = inspect(view.assume_init_ref());
        ffi::PyBuffer_Release(view.as_mut_ptr());
        result
    }
}

/// The dtype and bytes of one of NumPy's own scalars, without the cost of making an array of it.
pub(crate) fn numpy_scalar(value: &Bound<'_, PyAny>) -> Option<ebbtide::Scalar> {
    value
        .get_type()
        .is_subclass(global!(value.py(), "numpy".number).ok()?)
        .ok()
        .filter(|&it| it)?;
    // SAFETY: a buffer that was asked for its format has one, and `len` bytes.
    with_buffer(value, |view| unsafe {
        let dtype =
            dtype_of(CStr::from_ptr(view.format), view.len as usize).filter(|_| view.ndim == 0)?;
        ebbtide::Scalar::from_bytes(
            dtype,
            slice::from_raw_parts(view.buf.cast(), view.len as usize),
        )
    })
}

impl<'py> HostArray<'py> {
    /// `value` itself, if it is a plain NumPy array that needs no conversion.
    #[inline]
    pub(crate) fn direct(value: &Bound<'py, PyAny>) -> Option<Self> {
        if !value.get_type().is(global!(value.py(), "numpy".ndarray).ok()?) {
            return None;
        }
        // SAFETY: a buffer that was asked for its format and shape has them.
        with_buffer(value, |view| unsafe {
            let dims = (0..view.ndim as usize).map(|axis| *view.shape.add(axis) as usize);
            Some(Self {
                dtype: dtype_of(CStr::from_ptr(view.format), view.itemsize as usize)?,
                shape: dims.collect(),
                address: view.buf.cast(),
                len: view.len as usize,
                writable: view.readonly == 0,
                owner: value.clone(),
            })
        })
    }

    /// Anything that NumPy accepts, as `dtype` if that is given. Without `may_copy`, it is the
    /// value's own memory or an error.
    #[inline]
    pub(crate) fn new(
        value: &Bound<'py, PyAny>,
        dtype: Option<&Bound<'py, PyAny>>,
        may_copy: bool,
    ) -> PyResult<Self> {
        if let Some(direct) = dtype.is_none().then(|| Self::direct(value)).flatten() {
            return Ok(direct);
        }
        let described = call_python!(value.py(), "ebbtide._host".describe(value, dtype, may_copy))?;
        let (name, dims, address, len, writable, owner): (String, Vec<usize>, usize, _, _, _) =
            described.extract()?;
        let dtype = dtype::named(&name).ok_or_else(|| {
            crate::error::invalid(value.py(), format!("there is no dtype {name}"))
        })?;
        let address = std::ptr::with_exposed_provenance_mut(address);
        Ok(Self { dtype, shape: dims.into(), address, len, writable, owner })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps them. A program that writes them meanwhile races, as in NumPy.
        if self.len == 0 { &[] } else { unsafe { slice::from_raw_parts(self.address, self.len) } }
    }

    /// A copy that the runtime can keep.
    pub(crate) fn to_owned(&self) -> PyResult<ebbtide::HostArray> {
        ebbtide::ValueType::new(self.dtype, &self.shape)
            .and_then(|it| ebbtide::HostArray::from_bytes(it, self.bytes()))
            .or_raise(self.owner.py())
    }

    pub(crate) fn address(&self) -> usize {
        self.address.expose_provenance()
    }

    /// Its memory, and the reference that keeps that.
    pub(crate) fn lend(&self) -> (RawMemory, Arc<DeferredRef>) {
        let owner = DeferredRef::shared(self.owner.clone());
        // SAFETY: the owner keeps the memory, and the program answers for its own accesses.
        (
            unsafe { RawMemory::from_raw(self.address, self.len, self.writable, owner.clone()) },
            owner,
        )
    }
}
