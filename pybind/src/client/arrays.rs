//! A client's methods that make arrays, from values or from other libraries' memory, and list them.

use ebbtide::DType;
use pyo3::prelude::*;

use super::Client;
use crate::array::{Array, HostUse};
use crate::device::Device;
use crate::error::OrRaise;
use crate::placement::PlacementArgs;
use crate::stack::blocking_with_stack;
use crate::stream::Stream;
use crate::{Any, dlpack, dtype, foreign};

impl Client {
    /// The body of `zeros` and `empty`, which differ only in `make`.
    fn create<'py>(
        slf: &Bound<'py, Self>,
        shape: Any<'_, 'py>,
        dtype: Option<Any<'_, 'py>>,
        placement: PlacementArgs<'_, 'py>,
        make: fn(&ebbtide::Stream, DType, &[usize]) -> ebbtide::Result<ebbtide::Array>,
    ) -> PyResult<Bound<'py, Array>> {
        let shape = dtype::shape(shape, None)?;
        let dtype = dtype.map_or(Ok(DType::F64), dtype::extract)?;
        let py = slf.py();
        placement.with_stream(slf, None, |stream, device| {
            let memory = device.memory_of(py, stream.memory().kind())?;
            Array::new(&memory, blocking_with_stack(py, || make(stream, dtype, &shape))?, None)
        })
    }

    /// The arrays that are neither dropped nor deleted, on `device` or else on any.
    pub(crate) fn arrays_on<'py>(
        &self,
        py: Python<'py>,
        device: Option<&ebbtide::Device>,
    ) -> PyResult<Vec<Bound<'py, Array>>> {
        // A device of another process has no list here. The facade's call raises the error for
        // that.
        if let Some(remote) = device.filter(|it| it.local_hardware_id().is_none()) {
            remote.live_arrays().or_raise(py)?;
        }
        self.arrays.select(py, |array: &Bound<'_, Array>| {
            let array = &array.get().inner;
            !array.is_deleted() && device.is_none_or(|it| it == array.device())
        })
    }
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
impl Client {
    /// A new array with the elements of `value`, which is anything that NumPy accepts.
    ///
    /// By default the value has been read when this returns. With `lend=True` it may be read at any
    /// time until the array is ready, and must not change meanwhile. With `copy=False` the array
    /// uses the value's own memory, and the call raises if that is not possible.
    #[pyo3(signature = (
        value, dtype=None, *, device=None, memory=None, stream=None, copy=true, lend=false,
    ))]
    fn put<'py>(
        slf: &Bound<'py, Self>,
        value: Any<'_, 'py>,
        dtype: Option<Any<'_, 'py>>,
        device: Option<&Bound<'py, Device>>,
        memory: Option<Any<'_, 'py>>,
        stream: Option<&Bound<'py, Stream>>,
        copy: bool,
        lend: bool,
    ) -> PyResult<Bound<'py, Array>> {
        let host_use = match (copy, lend) {
            (true, false) => HostUse::Copy,
            (true, true) => HostUse::Lend,
            (false, _) => HostUse::Alias,
        };
        Array::put(slf, value, dtype, PlacementArgs { device, memory, stream }, host_use)
    }

    /// A new array of zeros. As in NumPy, the default dtype is float64.
    #[pyo3(signature = (shape, dtype=None, *, device=None, memory=None, stream=None))]
    fn zeros<'py>(
        slf: &Bound<'py, Self>,
        shape: Any<'_, 'py>,
        dtype: Option<Any<'_, 'py>>,
        device: Option<&Bound<'py, Device>>,
        memory: Option<Any<'_, 'py>>,
        stream: Option<&Bound<'py, Stream>>,
    ) -> PyResult<Bound<'py, Array>> {
        Self::create(
            slf,
            shape,
            dtype,
            PlacementArgs { device, memory, stream },
            |it, dtype, shape| it.zeros_of(dtype, shape),
        )
    }

    /// Like `zeros`, but the elements are whatever the memory last held.
    #[pyo3(signature = (shape, dtype=None, *, device=None, memory=None, stream=None))]
    fn empty<'py>(
        slf: &Bound<'py, Self>,
        shape: Any<'_, 'py>,
        dtype: Option<Any<'_, 'py>>,
        device: Option<&Bound<'py, Device>>,
        memory: Option<Any<'_, 'py>>,
        stream: Option<&Bound<'py, Stream>>,
    ) -> PyResult<Bound<'py, Array>> {
        Self::create(
            slf,
            shape,
            dtype,
            PlacementArgs { device, memory, stream },
            |it, dtype, shape| it.empty_of(dtype, shape),
        )
    }

    /// An array from an object with `__dlpack__`, or from a DLPack capsule.
    ///
    /// The array shares the source's memory where it can, and is a copy otherwise. `copy=True`
    /// always copies. `copy=False` never does, and raises `BufferError` if the memory cannot be
    /// shared.
    #[pyo3(signature = (source, /, *, device=None, memory=None, stream=None, copy=None))]
    fn from_dlpack<'py>(
        slf: &Bound<'py, Self>,
        source: Any<'_, 'py>,
        device: Option<&Bound<'py, Device>>,
        memory: Option<Any<'_, 'py>>,
        stream: Option<&Bound<'py, Stream>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, Array>> {
        dlpack::import::import(slf, source, PlacementArgs { device, memory, stream }, copy, false)
    }

    /// Like `from_dlpack`, for an object with `__cuda_array_interface__`.
    #[pyo3(signature = (source, /, *, device=None, memory=None, stream=None, copy=None))]
    fn from_cuda_array_interface<'py>(
        slf: &Bound<'py, Self>,
        source: Any<'_, 'py>,
        device: Option<&Bound<'py, Device>>,
        memory: Option<Any<'_, 'py>>,
        stream: Option<&Bound<'py, Stream>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, Array>> {
        foreign::require_cuda(slf)?;
        let interface = foreign::cuda_interface_of(source)?;
        let placement = PlacementArgs { device, memory, stream };
        foreign::from_interface(slf, source, interface.as_ref(), placement, copy)
    }

    /// The arrays that are neither dropped nor deleted. With `device`, only those on that device.
    #[pyo3(signature = (device=None))]
    fn live_arrays<'py>(
        slf: &Bound<'py, Self>,
        device: Option<&Bound<'py, Device>>,
    ) -> PyResult<Vec<Bound<'py, Array>>> {
        let device = PlacementArgs { device, ..PlacementArgs::default() }.device(slf)?;
        slf.get().arrays_on(slf.py(), device.as_ref().map(|it| &it.get().inner))
    }
}
