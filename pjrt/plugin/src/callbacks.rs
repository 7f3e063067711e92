//! The host's send and receive callbacks, as callbacks of the facade.
//!
//! Each channel gets a callback of its own. It is the host that matches a function's operands with
//! its results: JAX calls the Python function within the last send, and answers the receives later.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use ebbtide::{BoxError, Bytes, Call, Future, HostArray, HostCallback, Result, ValueType};
use ebbtide_pjrt_sys::{self as sys, Api, Handle, init};
use ebbtide_refmgr::ShutdownGate;
use ebbtide_runtime_core::sync::{Condvar, Mutex, Rank};
use ebbtide_runtime_core::{ensure, error};

use crate::abi::{Args, Opaque, borrow, give, list, take};
use crate::error::make_for_host;
use crate::event::Event;
use crate::hooks::hooks;
use crate::program::Channels;

/// What each callback of one execution passes through on its way to the host.
///
/// The host frees its callbacks once it hears that the execution has ended or was refused. But an
/// execution can fail while its steps on the host go on, as when its device is lost. So the gate is
/// closed before the host hears.
#[derive(Clone)]
pub(crate) struct CallbackGate {
    gate: Arc<ShutdownGate>,
    /// The execution stream id during a callback. The execution's own stream is held until the
    /// callback returns, so work that the callback waits for has to go to another.
    stream_id: u64,
}

impl CallbackGate {
    /// A gate for an execution that this thread starts on the device with this id.
    pub(crate) fn new(device: usize) -> Self {
        // Callbacks of different streams must not share a stream, since one may wait for the other.
        let own_stream = (ebbtide::execution_stream_id(), device);
        let stream_id = BuildHasherDefault::<DefaultHasher>::new().hash_one(own_stream);
        Self { gate: Arc::new(ShutdownGate::new()), stream_id }
    }

    /// Lets no more callbacks through, and returns whether none is running.
    pub(crate) fn try_close(&self) -> bool {
        self.gate.close();
        self.gate.is_empty()
    }

    /// Lets no more callbacks through, and waits for any that is running.
    pub(crate) fn close(&self) {
        while !self.try_close() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Runs one of the host's callbacks through the hooks, unless the gate is closed.
    fn call_host<R>(&self, callback: impl FnOnce() -> R) -> Result<R> {
        let _inside =
            self.gate.enter().ok_or_else(|| error!(Cancelled, "the execution has failed"))?;
        let mut callback = Some(callback);
        let mut result = None;
        hooks().call_host(&mut || {
            result =
                callback.take().map(|it| ebbtide::with_execution_stream_id(self.stream_id, it));
        });
        result.ok_or_else(|| error!(Cancelled, "the host is exiting, and takes no more callbacks"))
    }
}

/// One value on its way from the host, which may add it in chunks, from any thread.
struct Incoming {
    total_bytes: usize,
    progress: Mutex<Progress>,
    changed: Condvar,
}

struct Progress {
    /// The chunks so far. There is room for the whole value.
    bytes: Vec<u8>,
    /// Whether the host has destroyed its stream.
    is_closed: bool,
}

/// A `PJRT_CopyToDeviceStream`: the host's end of an [`Incoming`].
pub(crate) struct Inlet(Arc<Incoming>);

impl Opaque for sys::CopyToDeviceStream {
    type Object = Inlet;
}

impl Drop for Inlet {
    fn drop(&mut self) {
        self.0.progress.lock().is_closed = true;
        self.0.changed.notify_one();
    }
}

impl Incoming {
    fn new(total_bytes: usize) -> Result<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(total_bytes).map_err(|_| {
            error!(OutOfMemory, "the host has no {} for a result", Bytes(total_bytes as u64))
        })?;
        let progress = Mutex::new(Rank::Leaf, Progress { bytes, is_closed: false });
        Ok(Self { total_bytes, progress, changed: Condvar::default() })
    }

    fn add(&self, chunk: &[u8]) -> Result<()> {
        let mut progress = self.progress.lock();
        let room = self.total_bytes - progress.bytes.len();
        let len = chunk.len();
        ensure!(len <= room, InvalidArgument, "a chunk has {len} bytes, but only {room} are left");
        progress.bytes.extend_from_slice(chunk);
        self.changed.notify_one();
        Ok(())
    }

    /// Waits until the value is whole. If the host gives up before that, this fails.
    fn wait(&self, value_type: &ValueType) -> Result<HostArray> {
        let mut progress = self.progress.lock();
        while progress.bytes.len() < self.total_bytes && !progress.is_closed {
            progress = self.changed.wait(progress, None);
        }
        HostArray::from_bytes(value_type.clone(), &progress.bytes)
    }
}

/// The deleter of a chunk that is sent.
///
/// # Safety
/// `owner` must be a boxed [`HostArray`], which is not used again.
unsafe extern "C" fn free_chunk(_data: *mut u8, owner: Handle) {
    // SAFETY: the caller gives the box up.
    drop(unsafe { Box::from_raw(owner.0.cast::<HostArray>()) });
}

/// Hands `value` to the host as one chunk, which the host frees.
///
/// # Safety
/// `callback` and its `user_arg` must be those of an execution that has not ended.
unsafe fn send(
    callback: sys::SendCallback,
    user_arg: Handle,
    value: HostArray,
) -> Result<(), BoxError> {
    let size = value.as_bytes().len();
    let mut chunk = init!(sys::Chunk {
        data: value.as_bytes().as_ptr().cast_mut(),
        size,
        deleter: Some(free_chunk),
        deleter_arg: Handle(Box::into_raw(Box::new(value)).cast()),
    });
    let make_error: sys::CallbackError = make_for_host;
    // SAFETY: the caller vouches for the callback. The chunk owns its bytes, and an error can come
    // only from `make_error`, so it is ours to take.
    let failure = unsafe { take(callback(&mut chunk, &make_error, size, true, user_arg)) };
    failure.map_or(Ok(()), |failure| Err(failure.into()))
}

/// The list of the execution's one device.
///
/// # Safety
/// Unless `len` is 0, `lists` must be null or lead to a list of `len` entries.
unsafe fn first_list<'a, T>(lists: *mut *mut T, len: usize) -> Result<&'a [T]> {
    // SAFETY: the caller vouches for the lists.
    if len == 0 { Ok(&[]) } else { unsafe { list(list(lists, 1)?[0], len) } }
}

/// Makes a callback for each of a program's `channels`, from those in the host's `options`.
///
/// # Safety
/// `gate` must be closed before the host hears that the execution has ended or was refused.
pub(crate) unsafe fn bind(
    channels: &Channels,
    options: &Args<sys::ExecuteOptions>,
    gate: &CallbackGate,
) -> Result<Vec<HostCallback>> {
    // SAFETY: both fields are inputs, and the host vouches for the list during the call.
    let senders =
        unsafe { first_list(input!(options.send_callbacks), input!(options.num_send_ops)) }?;
    // SAFETY: both fields are inputs, and the host vouches for the list during the call.
    let receivers =
        unsafe { first_list(input!(options.recv_callbacks), input!(options.num_recv_ops)) }?;
    let missing = |verb, id| {
        error!(InvalidArgument, "the module {verb} on channel {id}, which no callback has")
    };
    let mut callbacks = Vec::new();
    for (id, value_type) in channels.sends.iter().cloned() {
        let found = senders.iter().find(|it| it.channel_id == i64::from(id));
        let found = found.and_then(|it| Some((it.send_callback?, it.user_arg)));
        let (callback, user_arg) = found.ok_or_else(|| missing("sends", id))?;
        let gate = gate.clone();
        callbacks.push(HostCallback::send_recv([(id, value_type)], [], move |mut call: Call| {
            let value = call.operands.pop().flatten().unwrap_or_else(HostArray::token);
            // SAFETY: the gate is open, so the host has not heard that the execution has ended.
            gate.call_host(|| unsafe { send(callback, user_arg, value) })??;
            Ok(Vec::new())
        }));
    }
    for (id, value_type) in channels.recvs.iter().cloned() {
        let found = receivers.iter().find(|it| it.channel_id == i64::from(id));
        let found = found.and_then(|it| Some((it.recv_callback?, it.user_arg)));
        let (callback, user_arg) = found.ok_or_else(|| missing("receives", id))?;
        let gate = gate.clone();
        callbacks.push(HostCallback::send_recv([], [(id, value_type.clone())], move |_| {
            let incoming = Arc::new(Incoming::new(value_type.size_in_bytes())?);
            let inlet = Inlet(incoming.clone());
            // SAFETY: the gate is open, so the host has not heard that the execution has ended.
            gate.call_host(|| unsafe { callback(give(inlet), user_arg) })?;
            Ok(vec![incoming.wait(&value_type)?])
        }));
    }
    Ok(callbacks)
}

fn add_chunk(args: Args<sys::CopyToDeviceStream_AddChunk>) -> Result<()> {
    // SAFETY: both fields are inputs, and the stream is alive. The host gives the chunk up, and it
    // is freed once, after its bytes have been copied.
    let added = unsafe {
        let inlet = borrow(input!(args.stream))?;
        let chunk = input!(args.chunk).as_ref();
        let chunk = chunk.ok_or_else(|| error!(InvalidArgument, "the chunk is null"))?;
        let added = list(chunk.data, chunk.size).and_then(|bytes| inlet.0.add(bytes));
        chunk.deleter.inspect(|delete| delete(chunk.data, chunk.deleter_arg));
        added
    };
    output!(args.transfer_complete = give(Event::new(added.map(|()| Future::ready()))));
    Ok(())
}

pub(crate) fn register(api: &mut Api) {
    functions! { api: CopyToDeviceStream_AddChunk => add_chunk, }
    destructors! { api: CopyToDeviceStream_Destroy(stream) }
    getters! { api:
        CopyToDeviceStream_TotalBytes(stream) { total_bytes: stream.0.total_bytes as i64 }
        CopyToDeviceStream_GranuleSize(stream) { granule_size_in_bytes: 1 }
        CopyToDeviceStream_CurrentBytes(stream) {
            current_bytes: stream.0.progress.lock().bytes.len() as i64,
        }
    }
}
