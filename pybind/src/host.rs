//! Reading a Python value as dense elements in host memory, which is the form that the facade
//! takes.
//!
//! A plain NumPy array that needs no conversion is read through the buffer protocol, without
//! running Python code. Everything else goes through `_host.py`, where NumPy converts it.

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

/// The elements of a Python value, in row-major order and the machine's byte order. Unlike the
/// facade's `HostArray`, it points into memory that a Python object owns.
pub(crate) struct HostArray<'py> {
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    address: *mut u8,
    /// The size in bytes.
    len: usize,
    writable: bool,
    /// Keeps the memory valid. NumPy does not resize an array to which there are other references.
    owner: Bound<'py, PyAny>,
}

/// The dtype of a buffer's elements, from their `struct` format and their size in bytes. It is
/// `None` unless they are numbers in the machine's byte order.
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

/// Calls `inspect` with the buffer of `value`, with its format and shape. Returns `None` if `value`
/// has no buffer that is dense and row-major.
fn with_buffer<R>(
    value: &Bound<'_, PyAny>,
    inspect: impl FnOnce(&ffi::Py_buffer) -> Option<R>,
) -> Option<R> {
    let mut view = MaybeUninit::uninit();
    // SAFETY: holding a `Bound` proves that the thread is attached. `view` is read and released
    // only after `PyObject_GetBuffer` has succeeded, which fills it.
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
    // SAFETY: `with_buffer` asks for the format, so `format` is a valid C string. `buf` points to
    // `len` bytes until the buffer is released, and they are copied before that.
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
    /// The memory of `value` itself, if that is a plain NumPy array that needs no conversion.
    #[inline]
    pub(crate) fn direct(value: &Bound<'py, PyAny>) -> Option<Self> {
        if !value.get_type().is(global!(value.py(), "numpy".ndarray).ok()?) {
            return None;
        }
        // SAFETY: `with_buffer` asks for the format and the shape, so `format` is a valid C string
        // and `shape` has `ndim` elements.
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

    /// The elements of anything that NumPy accepts, converted to `dtype` if that is given. Without
    /// `may_copy`, the result is the value's own memory, and a value that needs converting is an
    /// error.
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
        // SAFETY: `owner` keeps `len` bytes valid at `address` for as long as `self` lives. A
        // program that writes them from another thread meanwhile has a race of its own, as it would
        // in NumPy.
        if self.len == 0 { &[] } else { unsafe { slice::from_raw_parts(self.address, self.len) } }
    }

    /// A copy of the elements that the runtime can keep.
    pub(crate) fn to_owned(&self) -> PyResult<ebbtide::HostArray> {
        ebbtide::ValueType::new(self.dtype, &self.shape)
            .and_then(|it| ebbtide::HostArray::from_bytes(it, self.bytes()))
            .or_raise(self.owner.py())
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn address(&self) -> usize {
        self.address.expose_provenance()
    }

    /// The memory in the form that the facade takes, and the reference that keeps it valid.
    pub(crate) fn lend(&self) -> (RawMemory, Arc<DeferredRef>) {
        let owner = DeferredRef::shared(self.owner.clone());
        // SAFETY: the `RawMemory` holds a reference to the owner, which keeps the memory valid. The
        // program answers for its own accesses to memory that it has lent.
        let memory =
            unsafe { RawMemory::from_raw(self.address, self.len, self.writable, owner.clone()) };
        (memory, owner)
    }
}
