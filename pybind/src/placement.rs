//! Deciding which stream does a call's work, and which memory space gets its result, from the
//! keywords `device=`, `memory=` and `stream=` and from the current stream.

use std::borrow::Cow;

use ebbtide::MemoryKind;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::client::Client;
use crate::current;
use crate::device::{Device, Memory};
use crate::error::{OrRaise, invalid};
use crate::stream::Stream;

/// The kind of memory with this name, such as "pinned_host".
pub(crate) fn memory_kind(name: &Bound<'_, PyString>) -> PyResult<MemoryKind> {
    let text = name.to_str()?;
    MemoryKind::ALL.iter().copied().find(|kind| kind.name() == text).ok_or_else(|| {
        invalid(
            name.py(),
            format!(
                "there is no memory {text:?}; the kinds are device, pinned_host and unpinned_host"
            ),
        )
    })
}

/// The keywords `device=`, `memory=` and `stream=` of one call. Any of them may be missing.
#[derive(Clone, Copy, Default)]
pub(crate) struct PlacementArgs<'a, 'py> {
    pub(crate) device: Option<&'a Bound<'py, Device>>,
    /// A `Memory`, or the name of a kind.
    pub(crate) memory: Option<&'a Bound<'py, PyAny>>,
    pub(crate) stream: Option<&'a Bound<'py, Stream>>,
}

/// Where a call's work and its result go. New arrays of `stream` are made in `memory`.
pub(crate) struct Placement<'py> {
    pub(crate) stream: ebbtide::Stream,
    pub(crate) memory: Bound<'py, Memory>,
}

impl<'py> PlacementArgs<'_, 'py> {
    /// The device that the keywords name, if any does. It is an error if they name different
    /// devices, or a device of another client.
    #[inline]
    pub(crate) fn device(
        &self,
        client: &Bound<'py, Client>,
    ) -> PyResult<Option<Bound<'py, Device>>> {
        let py = client.py();
        let memory = self
            .memory
            .filter(|it| !it.is_instance_of::<PyString>())
            .map(|it| it.cast::<Memory>())
            .transpose()?;
        let others = [memory.map(|it| &it.get().device), self.stream.map(|it| &it.get().device)];
        let mut named =
            self.device.into_iter().chain(others.into_iter().flatten().map(|it| it.bind(py)));
        let Some(first) = named.next() else { return Ok(None) };
        let device = &first.get().inner;
        if !first.get().client.is(client) {
            return Err(invalid(py, format!("{device} is a device of another client")));
        }
        match named.find(|other| !other.is(first)) {
            Some(other) => Err(invalid(
                py,
                format!("the arguments name two devices: {device} and {}", other.get().inner),
            )),
            None => Ok(Some(first.clone())),
        }
    }

    /// Chooses the stream and the memory space.
    ///
    /// The device is the one that the keywords name, or else the one with the id `otherwise`. The
    /// stream is the given one, or else the innermost entered stream on that device, or else the
    /// one that the execution stream id stands for. If nothing names a device, any entered stream
    /// of the client will do, and failing that the first local device is used.
    #[inline]
    pub(crate) fn resolve(
        &self,
        client: &Bound<'py, Client>,
        otherwise: Option<usize>,
    ) -> PyResult<Placement<'py>> {
        self.with_stream(client, otherwise, |stream, device| {
            let memory = device.memory_of(client.py(), stream.memory().kind())?;
            Ok(Placement { stream: stream.clone(), memory })
        })
    }

    /// Calls `body` with the stream that [`resolve`](Self::resolve) would choose, and its device.
    /// The most frequent calls use this, since it only borrows the stream.
    #[inline]
    pub(crate) fn with_stream<R>(
        &self,
        client: &Bound<'py, Client>,
        otherwise: Option<usize>,
        body: impl FnOnce(&ebbtide::Stream, &Device) -> PyResult<R>,
    ) -> PyResult<R> {
        let py = client.py();
        let ours = client.get();
        let id = self.device(client)?.map(|it| it.get().inner.id()).or(otherwise);
        let fits =
            |it: &ebbtide::Device| *it.client() == ours.inner && id.is_none_or(|id| id == it.id());
        let given = match self.stream {
            Some(stream) => Some(stream.clone()),
            None => current::entered(py, fits)?,
        };
        let found;
        let (device, mut stream) = match &given {
            Some(stream) => (stream.get().device.get(), Cow::Borrowed(&stream.get().inner)),
            None => {
                found = id.map_or_else(|| ours.local(py, 0), |id| ours.device(py, id))?;
                (found.get(), current::stream_for_id(py, found.get())?)
            }
        };
        if let Some(memory) = self.memory {
            let kind = match memory.cast::<PyString>() {
                Ok(name) => memory_kind(name)?,
                Err(_) => memory.cast::<Memory>()?.get().inner.kind(),
            };
            stream = Cow::Owned(stream.with_memory(kind).or_raise(py)?);
        }
        body(&stream, device)
    }
}
