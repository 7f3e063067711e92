//! Memory that is shared with other libraries.
//!
//! On the way in, DLPack and the CUDA Array Interface both describe another library's array as a
//! [`ForeignArray`], whose memory is then aliased or copied. On the way out, this module describes
//! our arrays by the CUDA Array Interface and by NumPy's. DLPack's own formats are in `dlpack`.

use ebbtide::{DType, ErrorKind, MemoryKind, RawMemory};
use pyo3::exceptions::PyBufferError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};

use crate::array::{Array, HostUse};
use crate::client::Client;
use crate::error::OrRaise;
use crate::garbage::DeferredRef;
use crate::host::HostArray;
use crate::interpreter::{blocking, call_python};
use crate::placement::{Placement, PlacementArgs};
use crate::stack::{self, blocking_with_stack};
use crate::thread_exit_guard::guard_this_thread;
use crate::{current, dlpack, dtype};

/// The handle of CUDA's legacy default stream. Work on it also waits for every per-thread default
/// stream.
pub(crate) const LEGACY_STREAM: u64 = 1;
/// CUDA's handle for the calling thread's own default stream.
const PER_THREAD_STREAM: u64 = 2;

/// Another library's array, as one of the protocols has described it.
pub(crate) struct ForeignArray<'py> {
    pub(crate) address: usize,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    /// The step of each axis, in bytes. `None` means dense and row-major.
    pub(crate) strides: Option<Vec<i128>>,
    pub(crate) writable: bool,
    /// The Python object that keeps the memory valid.
    pub(crate) owner: Bound<'py, PyAny>,
}

/// The `BufferError` for memory that cannot be shared.
fn refusal(reason: impl std::fmt::Display) -> PyErr {
    PyBufferError::new_err(format!("the memory cannot be shared: {reason}"))
}

/// A new array of this dtype and shape, with a copy of `bytes`, which is a NumPy array of uint8.
fn put_bytes<'py>(
    bytes: &Bound<'py, PyAny>,
    dtype: DType,
    shape: Vec<usize>,
    to: Placement<'py>,
) -> PyResult<Bound<'py, Array>> {
    let mut host = HostArray::new(bytes, None, true)?;
    host.dtype = dtype;
    host.shape = shape.into();
    Array::from_host(&host, to, HostUse::Copy)
}

impl<'py> ForeignArray<'py> {
    /// The array's size in bytes if it is dense and row-major, and otherwise `None`.
    fn dense_len(&self) -> PyResult<Option<usize>> {
        let len = self.shape.iter().try_fold(self.dtype.size(), |len, &dim| len.checked_mul(dim));
        let len = len
            .filter(|&it| it <= isize::MAX as usize)
            .ok_or_else(|| refusal("its size overflows"))?;
        if len > 0 && self.address == 0 {
            return Err(refusal("its address is null"));
        }
        let mut step = self.dtype.size() as i128;
        let mut axes = self.shape.iter().zip(self.strides.as_deref().unwrap_or_default()).rev();
        let follows = |(&dim, &stride): (&usize, &i128)| {
            let fits = dim == 1 || stride == step;
            step *= dim as i128;
            fits
        };
        Ok((len == 0 || axes.all(follows)).then_some(len))
    }

    /// The array's `len` bytes in the form that the facade takes, and the reference that keeps them
    /// valid.
    fn lend(&self, len: usize) -> (RawMemory, std::sync::Arc<DeferredRef>) {
        let owner = DeferredRef::shared(self.owner.clone());
        // An empty array may have a null address, so it gets one that is aligned and never read.
        let address = if len == 0 { self.dtype.size() } else { self.address };
        // SAFETY: both protocols promise that the memory is valid, and writable if they say so, for
        // as long as the owner lives. The `RawMemory` holds a reference to the owner.
        let memory = unsafe {
            RawMemory::from_raw(
                std::ptr::with_exposed_provenance_mut(address),
                len,
                self.writable,
                owner.clone(),
            )
        };
        (memory, owner)
    }

    /// Makes one of our arrays from an array in host memory. It aliases the memory where it can,
    /// and otherwise copies it, unless `copy` demands one or the other.
    pub(crate) fn import_from_host(
        self,
        to: Placement<'py>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, Array>> {
        let py = self.owner.py();
        // Try to alias the memory. If that does not return, `obstacle` says why it could not be
        // done.
        let obstacle = match self.dense_len()? {
            _ if copy == Some(true) => String::new(),
            None => "it is not dense and row-major".to_owned(),
            Some(len) => {
                let (memory, owner) = self.lend(len);
                match stack::with_current_stack(py, || {
                    to.stream.alias_raw(memory, self.dtype, &self.shape)
                })? {
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::Unsupported | ErrorKind::InvalidArgument
                        ) =>
                    {
                        error.to_string()
                    }
                    shared => return Array::aliasing(&to.memory, shared.or_raise(py)?, &owner),
                }
            }
        };
        if copy == Some(false) {
            return Err(refusal(obstacle));
        }
        // NumPy gathers the elements as raw bytes, since it may not know the dtype.
        let Self { address, dtype, shape, strides, owner, .. } = self;
        let bytes = call_python!(
            py,
            "ebbtide._host".gather(address, dtype.size(), &shape, strides, owner)
        )?;
        put_bytes(&bytes, dtype, shape, to)
    }

    /// Makes one of our arrays from 4-bit integers in host memory that are packed two to a byte.
    /// That takes a copy, since our arrays have one in each byte.
    pub(crate) fn import_packed(
        self,
        to: Placement<'py>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, Array>> {
        let count = self.dense_len()?.ok_or_else(|| refusal("it is packed, and has strides"))?;
        let Self { address, dtype, shape, owner, .. } = self;
        if copy == Some(false) {
            return Err(refusal(format!("it has two elements of {dtype} in each byte")));
        }
        let py = owner.py();
        let bytes = call_python!(py, "ebbtide._host".unpack_nibbles(address, count, owner))?;
        put_bytes(&bytes, dtype, shape, to)
    }

    /// Makes one of our arrays from an array in memory that CUDA knows. `via` is a stream whose
    /// memory space is the one that the array is in, and whose work is ordered after the producer's
    /// writes.
    pub(crate) fn import_from_device(
        self,
        via: &ebbtide::Stream,
        to: Placement<'py>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, Array>> {
        let len = self
            .dense_len()?
            .ok_or_else(|| refusal("it is not dense and row-major; make it contiguous first"))?;
        let py = self.owner.py();
        let in_place = via.memory() == to.stream.memory();
        if !in_place && copy == Some(false) {
            return Err(refusal(format!("it is in {}, not {}", via.memory(), to.stream.memory())));
        }
        let (memory, owner) = self.lend(len);
        let dtype = self.dtype;
        let shape = &self.shape;
        let stream = &to.stream;
        // SAFETY: the memory must be in the memory space of `via`. The caller chose that stream
        // from what DLPack or the driver says of the memory, and the backend checks it again.
        let shared = blocking_with_stack(py, || unsafe { via.alias_native(memory, dtype, shape) })?;
        if in_place && copy != Some(true) {
            return Array::aliasing(&to.memory, shared, &owner);
        }
        // The producer may write its memory again once this call returns, so the copy must have
        // ended by then. It runs on a new stream, where it waits behind no other work.
        let copied = blocking_with_stack(py, || {
            let copied =
                stream.device().stream()?.with_memory(stream.memory().kind())?.copy_of(&shared)?;
            copied.block_until_ready().map(|()| copied)
        });
        Array::new(&to.memory, copied?, None)
    }
}

/// Raises `BufferError` unless `client` can take in the memory of a CUDA device.
pub(crate) fn require_cuda(client: &Bound<'_, Client>) -> PyResult<()> {
    match client.get().inner.raw_platform() {
        "cuda" if client.get().is_native_cuda() => Ok(()),
        "cuda" => Err(refusal("a PJRT plugin takes no memory of a device in".to_owned())),
        other => Err(refusal(format!("it is on a CUDA device, and this client is of {other}"))),
    }
}

/// The part of `Client.put` that takes in a value with the CUDA Array Interface, which is
/// `interface`.
///
/// If the value has DLPack too, that is tried first, because with DLPack the producer orders its
/// own current stream before ours. The interface may name no stream at all.
pub(crate) fn from_cuda<'py>(
    client: &Bound<'py, Client>,
    source: &Bound<'py, PyAny>,
    interface: &Bound<'py, PyAny>,
    placement: PlacementArgs<'_, 'py>,
    copy: bool,
) -> PyResult<Bound<'py, Array>> {
    let py = client.py();
    if source.hasattr("__dlpack__")? {
        let writable =
            call_python!(py, "ebbtide._host".is_writable_on_cuda(interface))?.is_truthy()?;
        match dlpack::import::import(client, source, placement, Some(copy), writable) {
            Err(refusal) if refusal.is_instance_of::<PyBufferError>(py) => {}
            imported => return imported,
        }
    }
    from_interface(client, source, Some(interface), placement, Some(copy))
}

/// The `__cuda_array_interface__` of `source`, if it has that attribute. A producer may do real
/// work for each read of it, such as ordering streams, so one call reads it once and passes it on.
pub(crate) fn cuda_interface_of<'py>(
    source: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    guard_this_thread();
    source.getattr_opt(intern!(source.py(), "__cuda_array_interface__"))
}

/// Takes in the GPU memory of `source` by way of `interface`, its `__cuda_array_interface__`. The
/// caller has checked that `client` is one of the native CUDA backend.
pub(crate) fn from_interface<'py>(
    client: &Bound<'py, Client>,
    source: &Bound<'py, PyAny>,
    interface: Option<&Bound<'py, PyAny>>,
    placement: PlacementArgs<'_, 'py>,
    copy: Option<bool>,
) -> PyResult<Bound<'py, Array>> {
    let py = client.py();
    let described =
        call_python!(py, "ebbtide._host".read_cuda_interface(source, interface, dtype::MAX_RANK))?;
    let (address, name, shape, strides, writable, stream): (
        _,
        Bound<'_, PyAny>,
        _,
        _,
        _,
        Option<u64>,
    ) = described.extract()?;
    let foreign = ForeignArray {
        address,
        dtype: dtype::extract(&name)?,
        shape,
        strides,
        writable,
        owner: source.clone(),
    };
    // The interface does not say which device or memory space the address is in, so the driver is
    // asked. An empty array has no address to ask about.
    let ours = &client.get().inner;
    let found = match foreign.dense_len()? {
        Some(0) => None,
        _ => Some(blocking(py, || ours.locate(address))?),
    };
    let to = placement.resolve(client, found.as_ref().map(|it| it.device().id()))?;
    let at = found.unwrap_or_else(|| to.stream.device().default_memory());
    let via = match stream {
        Some(handle) => {
            // The runtime cannot use a per-thread default stream, but the legacy one follows those.
            let handle = if handle == PER_THREAD_STREAM { LEGACY_STREAM } else { handle };
            // SAFETY: the CUDA Array Interface promises that the stream lives as long as its array.
            blocking(py, || unsafe { at.device().adopt_stream(handle) })?
        }
        None => current::stream_for_id(py, client.get().device(py, at.device().id())?.get())?
            .into_owned(),
    };
    foreign.import_from_device(&via.with_memory(at.kind()).or_raise(py)?, to, copy)
}

/// The keys that NumPy's array interface and the CUDA Array Interface share, for `array` at
/// `address`.
fn description<'py>(
    py: Python<'py>,
    array: &ebbtide::Array,
    address: usize,
) -> PyResult<Bound<'py, PyDict>> {
    let interface = PyDict::new(py);
    let dtype = array.dtype();
    let order = if cfg!(target_endian = "little") { '<' } else { '>' };
    interface.set_item("shape", PyTuple::new(py, array.shape())?)?;
    interface.set_item(
        "typestr",
        format!(
            "{}{}{}",
            if dtype.size() == 1 { '|' } else { order },
            dtype::kind(dtype),
            dtype.size()
        ),
    )?;
    interface.set_item("data", (address, !array.is_writable()))?;
    interface.set_item("strides", py.None())?;
    interface.set_item("version", 3).map(|()| interface)
}

/// The body of `Array.__cuda_array_interface__`. The protocol has the consumer keep `wrapper`
/// alive, and the export in `wrapper.pin` then keeps the memory.
pub(crate) fn interface<'py>(py: Python<'py>, wrapper: &Array) -> PyResult<Bound<'py, PyDict>> {
    let array = &wrapper.inner;
    let _use = wrapper.begin_use();
    // SAFETY: `export_to` needs a valid CUDA stream, and the legacy default stream always is one.
    let export = blocking(py, || unsafe { array.export_to(LEGACY_STREAM) })?;
    let address = wrapper.pin.get_or_init(|| Box::new(export)).address();
    let interface = description(py, array, if array.size() == 0 { 0 } else { address })?;
    let pending = array.memory().kind() == MemoryKind::Device;
    interface.set_item("stream", pending.then_some(LEGACY_STREAM)).map(|()| interface)
}

/// The body of `Array.host_view`. The NumPy array keeps an export of the memory, in a capsule.
pub(crate) fn host_view<'py>(array: &Bound<'py, Array>) -> PyResult<Bound<'py, PyAny>> {
    let py = array.py();
    let inner = &array.get().inner;
    let use_guard = array.get().begin_use();
    if !inner.memory().is_host_visible() {
        return Err(refusal(format!(
            "the host cannot see {}; copy the array to pinned_host",
            inner.memory()
        )));
    }
    let export = blocking(py, || inner.export())?;
    let interface = description(py, inner, export.address())?;
    let keeper = PyCapsule::new_with_value(py, (export, use_guard), c"ebbtide.export")?;
    call_python!(py, "ebbtide._host".view(interface, keeper, dtype::to_numpy(py, inner.dtype())?))
}
