//! Serves the callbacks that a module reaches by sending values to the host and receiving others.
//!
//! Each operand and each result of such a callback has a numbered channel. The callback runs once a
//! whole value has arrived for every operand. The device may ask for a result before or after that,
//! so results and requests for them are queued until they can be matched.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{mem, ptr};

use ebbtide_pjrt_sys::{self as sys, Handle, init};
use ebbtide_runtime_core::{CallbackRole, HostArray, Result, ValueType, ensure};

use super::runner::CallbackRunner;
use crate::api::{call, drop_owner, into_user_arg, list};
use crate::event::Event;
use crate::locks::{Mutex, Rank};

/// A device's request for one value. The host writes the value to it, and then destroys it.
type Request = Handle<sys::CopyToDeviceStream>;

/// One callback, on one device of one execution.
struct ChannelCallback {
    runner: Arc<CallbackRunner>,
    /// The callback's index among those of the module.
    index: usize,
    /// The device's position among those of the execution.
    position: usize,
    operand_types: Vec<ValueType>,
    result_types: Vec<ValueType>,
    state: Mutex<State>,
}

struct State {
    operands: Vec<OperandQueue>,
    results: Vec<ResultQueue>,
    /// Whether anything has failed. From then on no request is left waiting for a value.
    failed: bool,
}

/// What the device has sent on the channel of one operand.
#[derive(Clone, Default)]
struct OperandQueue {
    /// The chunks so far of a value that is not yet whole.
    partial: Vec<u8>,
    /// Whole values, which wait for the callback's other operands.
    values: VecDeque<HostArray>,
}

/// What waits on the channel of one result. Once the two have been matched, one queue is empty.
#[derive(Clone, Default)]
struct ResultQueue {
    /// Values that the callback has returned, and that the device has not yet asked for.
    values: VecDeque<HostArray>,
    /// Requests for values that the callback has not yet returned.
    requests: VecDeque<Request>,
}

/// The `user_arg` of one channel, which the plugin passes back to [`on_send`] or [`on_recv`].
#[derive(Clone)]
struct ChannelEnd {
    callback: Arc<ChannelCallback>,
    /// Which of the callback's operands, or of its results, the channel carries.
    slot: usize,
}

impl ChannelCallback {
    /// Adds a chunk to the operand `slot`, and runs the callback if all its operands are now there.
    fn accept_chunk(&self, slot: usize, chunk: &[u8], is_last: bool) -> Result<()> {
        let mut state = self.state.lock();
        let OperandQueue { partial, values } = &mut state.operands[slot];
        partial.extend_from_slice(chunk);
        if is_last {
            let value_type = self.operand_types[slot].clone();
            values.push_back(HostArray::from_bytes(value_type, &mem::take(partial))?);
        }
        if state.operands.iter().any(|it| it.values.is_empty()) {
            return Ok(());
        }
        let operands = state.operands.iter_mut().map(|it| it.values.pop_front()).collect();
        drop(state);
        self.run(operands)
    }

    /// Runs the callback, and queues its results.
    fn run(&self, mut operands: Vec<Option<HostArray>>) -> Result<()> {
        // A callback gets `None` for a token.
        operands.iter_mut().for_each(|it| _ = it.take_if(|it| it.value_type().is_token()));
        let expected = self.result_types.clone();
        let results = self.runner.invoke(self.index, self.position, operands, expected)?;
        let mut state = self.state.lock();
        state.results.iter_mut().zip(results).for_each(|(queue, it)| queue.values.push_back(it));
        Ok(())
    }

    /// Notes `result`, which it passes on, and answers each request for which there is a value.
    /// After a failure it answers all requests, because the device would otherwise wait for ever.
    fn answer_requests(&self, result: Result<()>) -> Result<()> {
        let result = self.runner.note_failure(result);
        let mut answers = Vec::new();
        let mut state = self.state.lock();
        state.failed |= result.is_err();
        let State { results, failed, .. } = &mut *state;
        for ResultQueue { values, requests } in results {
            while (*failed || !values.is_empty())
                && let Some(request) = requests.pop_front()
            {
                answers.push((request, values.pop_front()));
            }
        }
        drop(state);
        for (stream, value) in answers {
            let _ = self.runner.note_failure(self.deliver(stream, value));
            // SAFETY: the plugin gave the stream to `on_recv`, and this is its last use.
            let _ =
                unsafe { call!(self.runner.session.api, CopyToDeviceStream_Destroy { stream }) };
        }
        result
    }

    /// Writes `value` to the device. If there is no value, or it does not have the size that the
    /// device wants, the device gets zeros.
    fn deliver(&self, stream: Request, value: Option<HostArray>) -> Result<()> {
        let api = self.runner.session.api;
        // SAFETY: the stream is destroyed only after this function has returned.
        let wanted =
            unsafe { call!(api, CopyToDeviceStream_TotalBytes { stream }) }?.total_bytes as usize;
        let given = value.as_ref().map_or(wanted, |it| it.as_bytes().len());
        let zeros = || HostArray::filled(ValueType::of::<u8>([wanted])?, |_| Ok(()));
        let value = value.filter(|_| given == wanted).map_or_else(zeros, Ok)?;
        let mut chunk = init!(sys::Chunk {
            data: value.as_bytes().as_ptr().cast_mut(),
            size: wanted,
            deleter: Some(drop_owner::<HostArray>),
            deleter_arg: into_user_arg(value),
        });
        // SAFETY: the chunk owns its `wanted` bytes until the plugin calls the deleter. The plugin
        // gives the event to this call.
        unsafe {
            let added = call!(api, CopyToDeviceStream_AddChunk { stream, chunk: &raw mut chunk })?;
            let runner = self.runner.clone();
            let transfer = Event::new(api, added.transfer_complete);
            transfer.then(move |result| _ = runner.note_failure(result));
        }
        ensure!(
            given == wanted,
            InvalidArgument,
            "the module receives {wanted} bytes, but its callback declares {given}"
        );
        Ok(())
    }
}

/// The [`sys::SendCallback`] of every channel that a module sends on.
///
/// # Safety
/// `chunk` and `make_error` must be valid, and the caller gives the chunk up. `end` must point to a
/// live [`ChannelEnd`] of an operand.
unsafe extern "C" fn on_send(
    chunk: *mut sys::Chunk,
    make_error: *const sys::CallbackError,
    _total_size: usize,
    is_last: bool,
    end: Handle,
) -> Handle<sys::Error> {
    // SAFETY: the caller promises that all three pointers are valid. The chunk's bytes are copied
    // before the chunk is freed, which happens once.
    unsafe {
        let ChannelEnd { callback, slot } = (*end.0.cast::<ChannelEnd>()).clone();
        let chunk = &*chunk;
        let accepted = callback.accept_chunk(slot, list(chunk.data, chunk.size), is_last);
        chunk.deleter.inspect(|delete| delete(chunk.data, chunk.deleter_arg));
        let Err(error) = callback.answer_requests(accepted) else { return Handle::NULL };
        let message = error.to_string();
        (*make_error)(sys::Error_Code::INTERNAL, message.as_ptr(), message.len())
    }
}

/// The [`sys::RecvCallback`] of every channel that a module receives on.
///
/// # Safety
/// The caller gives `request` up. `end` must point to a live [`ChannelEnd`] of a result.
unsafe extern "C" fn on_recv(request: Request, end: Handle) {
    // SAFETY: the caller promises that `end` is alive now. It is cloned because the answer may let
    // the execution end, and free the original, before this function returns.
    let ChannelEnd { callback, slot } = unsafe { &*end.0.cast::<ChannelEnd>() }.clone();
    let mut state = callback.state.lock();
    let has_failed = state.failed;
    let ResultQueue { values, requests } = &mut state.results[slot];
    requests.push_back(request);
    // No send starts a callback that has no operands, so a request for its result does.
    let must_run = callback.operand_types.is_empty() && values.is_empty() && !has_failed;
    drop(state);
    let _ = callback.answer_requests(if must_run { callback.run(Vec::new()) } else { Ok(()) });
}

/// The lists of send and receive callbacks in the options of one execution, and all that they point
/// to. Apart from `ends`, each field has one entry for each device.
#[derive(Default)]
pub(super) struct Channels {
    ends: Vec<Arc<ChannelEnd>>,
    sends: Vec<Vec<sys::SendCallbackInfo>>,
    recvs: Vec<Vec<sys::RecvCallbackInfo>>,
    /// The address of each list in `sends`.
    send_lists: Vec<Handle<sys::SendCallbackInfo>>,
    /// The address of each list in `recvs`.
    recv_lists: Vec<Handle<sys::RecvCallbackInfo>>,
}

impl Channels {
    pub(super) fn new(runner: &Arc<CallbackRunner>) -> Self {
        let mut all = Self::default();
        for position in 0..runner.devices.len() {
            let mut send_list = Vec::new();
            let mut recv_list = Vec::new();
            for (index, callback) in runner.callbacks.all.iter().enumerate() {
                let CallbackRole::SendRecv { sends, recvs } = callback.role() else { continue };
                let types =
                    |ends: &[(u16, ValueType)]| ends.iter().map(|it| it.1.clone()).collect();
                let state = State {
                    operands: vec![OperandQueue::default(); sends.len()],
                    results: vec![ResultQueue::default(); recvs.len()],
                    failed: false,
                };
                let callback = Arc::new(ChannelCallback {
                    runner: runner.clone(),
                    index,
                    position,
                    operand_types: types(sends),
                    result_types: types(recvs),
                    state: Mutex::new(Rank::Leaf, state),
                });
                for (slot, (channel, _)) in sends.iter().enumerate() {
                    send_list.push(init!(sys::SendCallbackInfo {
                        channel_id: i64::from(*channel),
                        user_arg: all.add_end(&callback, slot),
                        send_callback: Some(on_send),
                    }));
                }
                for (slot, (channel, _)) in recvs.iter().enumerate() {
                    recv_list.push(init!(sys::RecvCallbackInfo {
                        channel_id: i64::from(*channel),
                        user_arg: all.add_end(&callback, slot),
                        recv_callback: Some(on_recv),
                    }));
                }
            }
            all.send_lists.push(Handle(send_list.as_mut_ptr()));
            all.recv_lists.push(Handle(recv_list.as_mut_ptr()));
            all.sends.push(send_list);
            all.recvs.push(recv_list);
        }
        all
    }

    /// Returns the `user_arg` for one channel of `callback`, which is valid as long as `self` is.
    fn add_end(&mut self, callback: &Arc<ChannelCallback>, slot: usize) -> Handle {
        let end = Arc::new(ChannelEnd { callback: callback.clone(), slot });
        let user_arg = Handle(Arc::as_ptr(&end).cast_mut().cast());
        self.ends.push(end);
        user_arg
    }

    /// Makes the options of the execution point to these lists.
    pub(super) fn attach(&self, options: &mut sys::ExecuteOptions) {
        fn first_or_null<T>(lists: &[Handle<T>], count: usize) -> *mut *mut T {
            if count > 0 { lists.as_ptr().cast_mut().cast() } else { ptr::null_mut() }
        }
        options.num_send_ops = self.sends[0].len();
        options.num_recv_ops = self.recvs[0].len();
        options.send_callbacks = first_or_null(&self.send_lists, options.num_send_ops);
        options.recv_callbacks = first_or_null(&self.recv_lists, options.num_recv_ops);
    }
}
