//! `ebbtide.Array`: the class, and how `Client.put` makes one from a value.
//!
//! Reading an array's values is in `readback`, and sharing its memory with other libraries is in
//! `dlpack` and `foreign`.

use std::sync::{Arc, OnceLock};

use pyo3::exceptions::{PyAttributeError, PyRuntimeWarning, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pyclass::CompareOp;
use pyo3::types::{PyDict, PyFloat, PyInt, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::client::Client;
use crate::device::{Device, Memory};
use crate::error::{OrRaise, invalid};
use crate::garbage::DeferredRef;
use crate::host::HostArray;
use crate::interpreter::{blocking, call_python};
use crate::lent::{LentObject, UseGuard};
use crate::placement::{Placement, PlacementArgs};
use crate::readback::PrefetchSlot;
use crate::stack::{self, blocking_with_stack};
use crate::stream::Stream;
use crate::thread_exit_guard::guard_this_thread;
use crate::{dlpack, dtype, foreign, future, view};

/// A dense, row-major array in one memory space.
///
/// An array may be dropped at any time: work that has already been issued still sees its values.
/// `numpy.asarray` copies the values out. `reshape`, `view`, and indexing along the leading axis,
/// give views that share the array's buffer.
#[pyclass(frozen, weakref, module = "ebbtide")]
pub(crate) struct Array {
    pub(crate) inner: ebbtide::Array,
    pub(crate) memory: Py<Memory>,
    /// The read that `copy_to_host_async` has started, if there is one.
    pub(crate) prefetched: PrefetchSlot,
    /// An export that is taken the first time that the CUDA Array Interface is asked for. That
    /// protocol has no way to release memory, so the export keeps it valid for as long as this
    /// object lives, even past `delete()`.
    pub(crate) pin: OnceLock<Box<ebbtide::Export>>,
    /// The Python object whose memory the array aliases, if it does. Views share this.
    lent: Option<Py<LentObject>>,
}

/// What a new array does with the host memory that its elements come from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HostUse {
    /// The memory has been read when the call returns. This is the default of `put`.
    Copy,
    /// The memory is kept, and read at some time before the array is ready (`lend=True`).
    Lend,
    /// The memory becomes the array's own (`copy=False`).
    Alias,
}

impl Array {
    /// Wraps `inner`, which is in `memory`, and enters it among its client's live arrays.
    #[inline]
    pub(crate) fn new<'py>(
        memory: &Bound<'py, Memory>,
        inner: ebbtide::Array,
        lent: Option<Py<LentObject>>,
    ) -> PyResult<Bound<'py, Self>> {
        let array = Self {
            inner,
            memory: memory.clone().unbind(),
            prefetched: PrefetchSlot::default(),
            pin: OnceLock::new(),
            lent,
        };
        let array = Bound::new(memory.py(), array)?;
        memory.get().device.get().client.get().arrays.add(&array)?;
        Ok(array)
    }

    /// Wraps an array that aliases the memory of the Python object `owner`.
    pub(crate) fn aliasing<'py>(
        memory: &Bound<'py, Memory>,
        inner: ebbtide::Array,
        owner: &Arc<DeferredRef>,
    ) -> PyResult<Bound<'py, Self>> {
        let watched = inner.clone();
        Self::new(
            memory,
            inner,
            Some(LentObject::new(memory.py(), owner, move || watched.is_idle())?),
        )
    }

    /// Marks the aliased Python object, if there is one, as in use. The caller must keep the result
    /// through any call that detaches from the interpreter or exports the array. See Note [Sole
    /// owner] in `lent`.
    #[inline]
    pub(crate) fn begin_use(&self) -> UseGuard {
        LentObject::begin_use(&self.lent)
    }

    /// Wraps the view of this array that `make` returns.
    fn wrap_view<'py>(
        &self,
        py: Python<'py>,
        make: impl FnOnce() -> ebbtide::Result<ebbtide::Array>,
    ) -> PyResult<Bound<'py, Self>> {
        Self::new(
            self.memory.bind(py),
            stack::with_current_stack(py, make)?.or_raise(py)?,
            self.lent.as_ref().map(|it| it.clone_ref(py)),
        )
    }

    /// The element of an array with no axis, as a Python number.
    fn number<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self.inner.shape() {
            [] => self.item(py),
            shape => Err(PyTypeError::new_err(format!(
                "only an array with no axis is a number, and this has the shape {shape:?}"
            ))),
        }
    }

    /// A new array with this one's values, made on the placement's stream and in its memory space.
    fn copy_into<'py>(
        &self,
        Placement { stream, memory }: Placement<'py>,
    ) -> PyResult<Bound<'py, Self>> {
        let _use = self.begin_use();
        Self::new(&memory, blocking_with_stack(memory.py(), || stream.copy_of(&self.inner))?, None)
    }

    /// The body of `Client.put`. A value may be one of our own arrays, another library's array on a
    /// GPU, or anything that NumPy accepts.
    #[inline]
    pub(crate) fn put<'py>(
        client: &Bound<'py, Client>,
        value: &Bound<'py, PyAny>,
        dtype: Option<&Bound<'py, PyAny>>,
        placement: PlacementArgs<'_, 'py>,
        host_use: HostUse,
    ) -> PyResult<Bound<'py, Self>> {
        let copy = host_use != HostUse::Alias;
        let py = client.py();
        // A plain NumPy array is the common case, so it skips the checks for the other kinds.
        let direct = dtype.is_none().then(|| HostArray::direct(value)).flatten();
        if direct.is_none() && dtype.is_none() {
            if let Ok(array) = value.cast::<Self>().map(Bound::get) {
                if copy && *array.inner.client() == client.get().inner {
                    return array.copy_into(placement.resolve(client, None)?);
                } else if !copy {
                    return Err(invalid(
                        py,
                        "the value is an ebbtide.Array already; from_dlpack shares one",
                    ));
                }
            } else if client.get().is_native_cuda()
                && let Some(interface) = foreign::cuda_interface_of(value)?
            {
                return foreign::from_cuda(client, value, &interface, placement, copy);
            }
        }
        let host = direct.map_or_else(|| HostArray::new(value, dtype, copy), Ok)?;
        Self::from_host(&host, placement.resolve(client, None)?, host_use)
    }

    /// A new array with the elements of `host`, whose memory is used as `host_use` says.
    #[inline]
    pub(crate) fn from_host<'py>(
        host: &HostArray<'_>,
        Placement { stream, memory }: Placement<'py>,
        host_use: HostUse,
    ) -> PyResult<Bound<'py, Self>> {
        let py = memory.py();
        let dtype = host.dtype;
        let shape = &host.shape;
        if host_use == HostUse::Copy {
            let bytes = host.bytes();
            return Self::new(
                &memory,
                blocking_with_stack(py, || stream.put_bytes(bytes, dtype, shape))?,
                None,
            );
        }
        let (raw, owner) = host.lend();
        if host_use == HostUse::Lend {
            return Self::new(
                &memory,
                blocking_with_stack(py, || stream.put_raw(raw, dtype, shape))?,
                None,
            );
        }
        Self::aliasing(
            &memory,
            blocking_with_stack(py, || stream.alias_raw(raw, dtype, shape))?,
            &owner,
        )
    }
}

#[pymethods]
impl Array {
    /// The array's dimensions, outermost first.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.shape())
    }

    /// The NumPy dtype of the elements. Those of bfloat16, the 8-bit floats and the 4-bit integers
    /// come from the package `ml_dtypes`.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        dtype::to_numpy(py, self.inner.dtype()).cloned()
    }

    /// The number of dimensions.
    #[getter]
    fn ndim(&self) -> usize {
        self.inner.shape().len()
    }

    /// The number of elements.
    #[getter]
    fn size(&self) -> usize {
        self.inner.size()
    }

    /// The number of bytes that the elements take.
    #[getter]
    fn nbytes(&self) -> usize {
        self.inner.size_in_bytes()
    }

    /// False if the array shares memory that was given for reading only.
    fn is_writable(&self) -> bool {
        self.inner.is_writable()
    }

    /// Whether this object is the only handle to its buffer: there is no other view, no export, and
    /// no graph or executable that holds it. Queued work does not count, and nor do further Python
    /// references to this same object. It is false for an array that is deleted, or that shares
    /// another library's memory.
    fn is_unique(&self) -> bool {
        self.inner.is_unique()
    }

    /// The device that the array is on.
    #[getter]
    fn device(&self) -> &Py<Device> {
        &self.memory.get().device
    }

    /// The memory space that the array is in.
    #[getter]
    fn memory(&self) -> &Py<Memory> {
        &self.memory
    }

    /// The Python stack at which the array was made.
    #[getter]
    fn traceback<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        stack::traceback(py, self.inner.traceback())
    }

    /// The same as `nbytes`, under jaxlib's name.
    fn on_device_size_in_bytes(&self) -> usize {
        self.inner.size_in_bytes()
    }

    /// Gives up the buffer now, for every view of it, without blocking. Deleting twice is harmless.
    fn delete(&self, py: Python<'_>) -> PyResult<()> {
        self.inner.delete();
        self.prefetched.take(py).map(drop)
    }

    /// Whether the array's buffer has been deleted, or donated to an execution.
    fn is_deleted(&self) -> bool {
        self.inner.is_deleted()
    }

    /// Whether the last write to the array has ended.
    fn is_ready(&self, py: Python<'_>) -> PyResult<bool> {
        self.inner.is_ready().or_raise(py)
    }

    /// Waits for the last write, for at most `timeout` seconds, and returns the array. If that
    /// write failed, this raises its failure.
    #[pyo3(signature = (timeout=None))]
    fn block_until_ready<'py>(
        slf: Bound<'py, Self>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, Self>> {
        future::wait(slf.py(), &slf.get().inner.ready().or_raise(slf.py())?, timeout).map(|()| slf)
    }

    /// Starts to copy the values to the host. The next `numpy.asarray` uses that copy, unless
    /// something has written the array meanwhile.
    fn copy_to_host_async(&self, py: Python<'_>) -> PyResult<()> {
        self.prefetch(py)
    }

    /// Copies the values into `out`, a writable NumPy array of the same shape and dtype, and returns
    /// `out`. The call waits for the last write. After an exception, `out` has arbitrary values.
    fn read_into<'py>(&self, out: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.overwrite(&out).map(|()| out)
    }

    /// A copy of the array on another device, or in another memory space, of the same client. By
    /// default the copy goes where the array is.
    #[pyo3(signature = (*, device=None, memory=None, stream=None))]
    fn copy<'py>(
        &self,
        py: Python<'py>,
        device: Option<&Bound<'py, Device>>,
        memory: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, Stream>>,
    ) -> PyResult<Bound<'py, Self>> {
        let own = (device.is_none() && stream.is_none()).then(|| self.memory.bind(py).as_any());
        let client = self.device().get().client.bind(py);
        self.copy_into(
            PlacementArgs { device, memory: memory.or(own), stream }
                .resolve(client, Some(self.inner.device().id()))?,
        )
    }

    /// A view of the same elements with another shape, in which one dimension may be -1.
    #[pyo3(signature = (*shape))]
    fn reshape<'py>(&self, shape: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, Self>> {
        let dims = view::new_shape(shape, self.size())?;
        self.wrap_view(shape.py(), || self.inner.reshape(dims))
    }

    /// A view of the same bytes as elements of `dtype`. As in NumPy, the last axis grows or shrinks
    /// by the ratio of the elements' sizes.
    fn view<'py>(&self, dtype: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        let wanted = dtype::for_view(dtype)?;
        self.wrap_view(dtype.py(), || self.inner.view(wanted))
    }

    /// A NumPy array that shares this array's memory, which the host must be able to see. The call
    /// waits for the earlier work on the array. Later work is not ordered against what the program
    /// does with the view.
    fn host_view<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        foreign::host_view(slf)
    }

    /// The address of the first element, which is valid until the array is dropped or deleted. The
    /// call waits for the last write, or on a GPU only until the device has been given that write.
    fn unsafe_buffer_pointer(&self, py: Python<'_>) -> PyResult<usize> {
        let _use = self.begin_use();
        blocking(py, || self.inner.unsafe_buffer_pointer())
    }

    fn __len__(&self) -> PyResult<usize> {
        view::len(self.inner.shape())
    }

    /// The array's only element, as a Python number. The call waits for the last write.
    fn item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if self.size() != 1 {
            return Err(invalid(py, format!("item() needs one element, not {}", self.size())));
        }
        self.read(py)?.call_method0("item")
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        if self.size() != 1 {
            return Err(PyTypeError::new_err(
                "an ebbtide.Array has no truth value unless it has one element; use numpy.asarray",
            ));
        }
        self.item(py)?.is_truthy()
    }

    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        call_python!(py, "builtins".int(self.number(py)?))
    }

    fn __float__(&self, py: Python<'_>) -> PyResult<f64> {
        self.number(py)?.extract()
    }

    fn __complex__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        call_python!(py, "builtins".complex(self.number(py)?))
    }

    fn __index__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self.inner.dtype() {
            dtype if matches!(dtype::kind(dtype), 'i' | 'u') => self.number(py),
            dtype => Err(PyTypeError::new_err(format!("an array of {dtype} is no index"))),
        }
    }

    /// An array is equal only to itself, which lists and dicts of arrays rely on. `token == 0` would
    /// then be silently false, so it warns.
    fn __richcmp__(&self, other: &Bound<'_, PyAny>, op: CompareOp) -> PyResult<Py<PyAny>> {
        let py = other.py();
        // NumPy's `float64` is a subclass of `float`, and goes on to compare by value itself.
        let is_number = other.is_instance_of::<PyInt>() || other.is_exact_instance_of::<PyFloat>();
        if is_number && matches!(op, CompareOp::Eq | CompareOp::Ne) && self.inner.shape().is_empty()
        {
            guard_this_thread();
            let message = c"an ebbtide.Array is never equal to a number; compare its item()";
            PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), message, 1)?;
        }
        Ok(py.NotImplemented())
    }

    /// A class that compares does not inherit the hash of its identity.
    fn __hash__(slf: &Bound<'_, Self>) -> usize {
        slf.as_ptr().addr().rotate_right(4)
    }

    fn __format__<'py>(&self, py: Python<'py>, spec: &str) -> PyResult<String> {
        match spec {
            "" => Ok(self.__repr__()),
            _ => call_python!(py, "builtins".format(self.number(py)?, spec))?.extract(),
        }
    }

    fn __getitem__<'py>(&self, index: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        let (rows, row) = view::select(self.inner.shape(), index)?;
        self.wrap_view(index.py(), || match row {
            Some(row) => self.inner.slice(rows)?.reshape(row),
            None => self.inner.slice(rows),
        })
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(PyValueError::new_err(
                "reading an array copies it; host_view() shares its memory",
            ));
        }
        let values = self.read(py)?;
        if dtype.is_none() { Ok(values) } else { call_python!(py, "numpy".asarray(values, dtype)) }
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i128>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let max_version = max_version.map_or([0, 0], <[u32; 2]>::from);
        dlpack::export::export(
            py,
            self,
            dlpack::export::Request { stream, max_version, device: dl_device, copy },
        )
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device_of(self.inner.memory())
    }

    /// Version 3 of the CUDA Array Interface, for arrays that a CUDA device can reach.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        match self.__dlpack_device__().0 {
            dlpack::CUDA | dlpack::CUDA_HOST => foreign::interface(py, self),
            _ => Err(PyAttributeError::new_err(format!(
                "an array in {} has no __cuda_array_interface__",
                self.inner.memory()
            ))),
        }
    }

    fn __await__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        future::awaiter(slf, slf.get().inner.ready().or_raise(slf.py())?)
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_python!(slf.py(), "ebbtide._pickling".reduce(slf))
    }

    fn __repr__(&self) -> String {
        let dims: Vec<_> = self.inner.shape().iter().map(ToString::to_string).collect();
        let state = self
            .inner
            .is_ready()
            .map_or("deleted", |ready| if ready { "ready" } else { "pending" });
        format!(
            "Array({}[{}], {}, {state})",
            self.inner.dtype(),
            dims.join(", "),
            self.inner.memory()
        )
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.memory).and_then(|()| visit.call(&self.lent))
    }
}
