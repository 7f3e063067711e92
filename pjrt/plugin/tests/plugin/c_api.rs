//! What Ebbtide's PJRT backend never asks of a plugin: strides, kept arguments, values that come in
//! pieces, and wrong arguments.

use std::ptr;
use std::sync::mpsc;

use ebbtide_pjrt_sys::{self as sys, Buffer_Type, Error_Code, Handle, init};
use ebbtide_testkit::TIMEOUT;

use crate::host::{Execution, Failure, Host, pjrt};
use crate::support::{ADD, EXCHANGE};

#[track_caller]
fn assert_fails<T>(result: Result<T, Failure>, code: Error_Code, text: &str) {
    let (actual, message) = result.err().expect("the call has succeeded");
    assert!(actual == code && message.contains(text), "{actual:?}: {message}");
}

#[test]
fn strides_may_transpose_skip_repeat_and_reverse() -> Result<(), Failure> {
    let host = Host::new()?;
    let data: Vec<u32> = (0..12).collect();
    let gather = |first: usize, dims: &[i64], strides: &[i64]| {
        // SAFETY: each case stays within the twelve elements.
        host.read(unsafe { host.put_strided(data.as_ptr().add(first), dims, strides) }?)
    };
    assert_eq!(gather(0, &[2, 3], &[12, 4])?, [0, 1, 2, 3, 4, 5]);
    assert_eq!(gather(0, &[3, 2], &[4, 12])?, [0, 3, 1, 4, 2, 5]);
    assert_eq!(gather(1, &[2, 1, 2], &[24, 999, 4])?, [1, 2, 7, 8]);
    assert_eq!(gather(0, &[2, 2], &[0, 8])?, [0, 2, 0, 2]);
    assert_eq!(gather(11, &[2, 2], &[-16, -4])?, [11, 10, 7, 6]);
    assert_eq!(gather(0, &[2, 0], &[4, 8])?, [0u32; 0]);
    assert_fails(gather(0, &[2, 2], &[4]), Error_Code::INVALID_ARGUMENT, "1 strides");
    Ok(())
}

#[test]
fn an_argument_is_donated_unless_the_host_keeps_it() -> Result<(), Failure> {
    let host = Host::new()?;
    let add = host.compile(ADD)?;
    let x = host.put(&[1, 2, 3, 4])?;
    let y = host.put(&[10; 4])?;
    let keeping = init!(sys::ExecuteOptions {
        non_donatable_input_indices: &0,
        num_non_donatable_input_indices: 1,
    });
    // SAFETY: the handles are alive, and the list of indices is a constant.
    unsafe {
        assert_eq!(host.read(host.execute(add, &[x, y], keeping)?.outputs[0])?, [11, 12, 13, 14]);
        assert_eq!(host.read(x)?, [1, 2, 3, 4]);
        let sum = host.execute(add, &[x, y], Default::default())?.outputs[0];
        assert_eq!(host.read(sum)?, [11, 12, 13, 14]);
        assert!(pjrt!(Buffer_IsDeleted { buffer: x })?.is_deleted);
        // jaxlib aborts if asking for the event fails, so it is the event that must fail.
        let event = pjrt!(Buffer_ReadyEvent { buffer: x })?.event;
        assert_fails(pjrt!(Event_Await { event }), Error_Code::INVALID_ARGUMENT, "deleted");
    }
    Ok(())
}

#[test]
fn an_external_reference_keeps_the_memory_past_a_delete() -> Result<(), Failure> {
    let host = Host::new()?;
    let buffer = host.put(&[1, 2, 3, 4])?;
    // SAFETY: the buffer is in the host's memory, which is read while it has a reference.
    unsafe {
        pjrt!(Buffer_IncreaseExternalReferenceCount { buffer })?;
        let address = pjrt!(Buffer_OpaqueDeviceMemoryDataPointer { buffer })?.device_memory_ptr;
        pjrt!(Buffer_Delete { buffer })?;
        host.put(&[9; 4])?;
        assert_eq!(address.cast::<[u32; 4]>().read(), [1, 2, 3, 4]);
        pjrt!(Buffer_DecreaseExternalReferenceCount { buffer })?;
        let again = pjrt!(Buffer_DecreaseExternalReferenceCount { buffer });
        assert_fails(again, Error_Code::INVALID_ARGUMENT, "no external reference");
    }
    Ok(())
}

#[test]
fn buffers_and_executables_outlive_their_client() -> Result<(), Failure> {
    let host = Host::new()?;
    let add = host.compile(ADD)?;
    let arguments = [host.put(&[1; 4])?, host.put(&[2; 4])?];
    // SAFETY: the calls that follow do not use the client.
    let execution = unsafe {
        pjrt!(Client_Destroy { client: host.client })?;
        host.execute(add, &arguments, Default::default())?
    };
    assert_eq!(host.read(execution.outputs[0])?, [3; 4]);
    Ok(())
}

#[test]
fn wrong_arguments_are_errors() -> Result<(), Failure> {
    const INVALID: Error_Code = Error_Code::INVALID_ARGUMENT;
    let host @ Host { client, device } = Host::new()?;
    let add = host.compile(ADD)?;
    let buffer = host.put(&[1, 2, 3, 4])?;
    let mut room = [0u8; 16];
    let dst = room.as_mut_ptr();
    // SAFETY: the handles are alive or null, and no call may use more than the 16 bytes at `dst`.
    unsafe {
        assert_fails(pjrt!(Buffer_Dimensions {}), INVALID, "PJRT_Buffer");
        assert_fails(pjrt!(Client_LookupDevice { client, id: -1 }), INVALID, "no device -1");
        assert_fails(host.put_strided(ptr::null(), &[4], &[]), INVALID, "null");
        assert_fails(host.put_strided(dst.cast(), &[-4], &[]), INVALID, "[-4]");
        let huge = host.put_strided(dst.cast(), &[1 << 40, 1 << 40], &[0, 0]);
        assert_fails(huge, Error_Code::OUT_OF_RANGE, "");
        let narrow = pjrt!(Client_BufferFromHostBuffer { client, device, r#type: Buffer_Type::S2 });
        assert_fails(narrow, Error_Code::UNIMPLEMENTED, "int2");
        let short = pjrt!(Buffer_ToHostBuffer { src: buffer, dst, dst_size: 15 });
        assert_fails(short, INVALID, "15 bytes");
        let past = pjrt!(Buffer_CopyRawToHost { buffer, dst, offset: 8, transfer_size: 9 });
        assert_fails(past, INVALID, "not within 16");
        assert_fails(host.execute(add, &[buffer], Default::default()), INVALID, "2 arguments");
        assert_fails(host.execute(add, &[buffer; 2], Default::default()), INVALID, "donated");
        let stored = pjrt!(Executable_DeserializeAndLoad {
            client,
            serialized_executable: dst,
            serialized_executable_size: 16,
        });
        assert_fails(stored, INVALID, "did not write it");
        let topology = pjrt!(Client_TopologyDescription { client });
        assert_fails(topology, Error_Code::UNIMPLEMENTED, "PJRT_Client_TopologyDescription");

        let part = pjrt!(Buffer_CopyRawToHost { buffer, dst, offset: 8, transfer_size: 4 })?;
        pjrt!(Event_Await { event: part.event })?;
        pjrt!(LoadedExecutable_Delete { executable: add })?;
        assert_fails(host.execute(add, &[buffer; 2], Default::default()), INVALID, "deleted");
    }
    assert_eq!(room[..4], 3u32.to_ne_bytes());
    assert_fails(host.compile(b"ML\xefR"), INVALID, "");
    Ok(())
}

type Stream = Handle<sys::CopyToDeviceStream>;

/// Frees the chunk, and fails if the value starts with a zero.
unsafe extern "C" fn refuse_zeros(
    chunk: *mut sys::Chunk,
    make_error: *const sys::CallbackError,
    _total_size: usize,
    _is_last: bool,
    _user_arg: Handle,
) -> Handle<sys::Error> {
    // SAFETY: the plugin gives valid pointers, and a chunk of four `u32` that is freed once.
    unsafe {
        let sys::Chunk { data, deleter, deleter_arg, .. } = *chunk;
        let first = data.cast::<u32>().read();
        deleter.unwrap()(data, deleter_arg);
        if first == 0 {
            (*make_error)(Error_Code::DATA_LOSS, "zero".as_ptr(), 4)
        } else {
            Handle::NULL
        }
    }
}

/// Passes the stream on to the test's thread, through the boxed sender in `user_arg`.
unsafe extern "C" fn pass_on(stream: Stream, user_arg: Handle) {
    // SAFETY: `start_exchange` has made the box, for the one receive of its execution.
    unsafe { Box::from_raw(user_arg.0.cast::<mpsc::Sender<Stream>>()) }.send(stream).unwrap();
}

/// Starts [`EXCHANGE`] on `values`. The receiver gets the stream for the answer.
fn start_exchange(
    host: &Host,
    values: &[u32],
) -> Result<(Execution, mpsc::Receiver<Stream>), Failure> {
    start_exchange_after(host, host.token()?, values)
}

/// Like [`start_exchange`], after the effects that `token` stands for.
fn start_exchange_after(
    host: &Host,
    token: Handle<sys::Buffer>,
    values: &[u32],
) -> Result<(Execution, mpsc::Receiver<Stream>), Failure> {
    let (sender, receiver) = mpsc::channel();
    let user_arg = Handle(Box::into_raw(Box::new(sender)).cast());
    let mut send =
        init!(sys::SendCallbackInfo { channel_id: 1, send_callback: Some(refuse_zeros) });
    let mut recv =
        init!(sys::RecvCallbackInfo { channel_id: 2, user_arg, recv_callback: Some(pass_on) });
    let mut send_lists = [&raw mut send];
    let mut recv_lists = [&raw mut recv];
    let options = init!(sys::ExecuteOptions {
        send_callbacks: send_lists.as_mut_ptr(),
        recv_callbacks: recv_lists.as_mut_ptr(),
        num_send_ops: 1,
        num_recv_ops: 1,
    });
    let arguments = [token, host.put(values)?];
    // SAFETY: the lists outlive the call, and the callbacks own what they use.
    Ok((unsafe { host.execute(host.compile(EXCHANGE)?, &arguments, options) }?, receiver))
}

/// Adds a chunk to a live stream, and waits for it.
fn add_chunk(stream: Stream, values: &[u32]) -> Result<(), Failure> {
    let data = values.as_ptr().cast_mut().cast();
    let mut chunk = init!(sys::Chunk { data, size: size_of_val(values) });
    // SAFETY: the values outlive the transfer, which is awaited.
    unsafe {
        let added = pjrt!(CopyToDeviceStream_AddChunk { stream, chunk: &mut chunk })?;
        pjrt!(Event_Await { event: added.transfer_complete }).map(drop)
    }
}

#[test]
fn an_execution_and_its_token_wait_for_a_value_that_comes_in_chunks() -> Result<(), Failure> {
    let host = Host::new()?;
    let (execution, requests) = start_exchange(&host, &[1; 4])?;
    let stream = requests.recv_timeout(TIMEOUT).unwrap();
    add_chunk(stream, &[5])?;
    assert_fails(add_chunk(stream, &[0; 4]), Error_Code::INVALID_ARGUMENT, "only 12 are left");
    // SAFETY: the handles are alive, and the stream is destroyed last.
    unsafe {
        assert_eq!(pjrt!(CopyToDeviceStream_CurrentBytes { stream })?.current_bytes, 4);
        let token = pjrt!(Buffer_ReadyEvent { buffer: execution.outputs[0] })?.event;
        assert!(!pjrt!(Event_IsReady { event: token })?.is_ready);
        assert!(!pjrt!(Event_IsReady { event: execution.end })?.is_ready);
        add_chunk(stream, &[6, 7, 8])?;
        pjrt!(Event_Await { event: token })?;
        pjrt!(CopyToDeviceStream_Destroy { stream })?;
    }
    assert_eq!(host.read(execution.outputs[1])?, [5, 6, 7, 8]);
    Ok(())
}

#[test]
fn a_token_that_fails_after_it_was_passed_on_only_orders_the_next_execution() -> Result<(), Failure>
{
    let host = Host::new()?;
    let (first, first_requests) = start_exchange(&host, &[1; 4])?;
    let (second, requests) = start_exchange_after(&host, first.outputs[0], &[1; 4])?;
    let stream = first_requests.recv_timeout(TIMEOUT).unwrap();
    assert!(requests.try_recv().is_err());
    // SAFETY: the plugin has given the stream to the host.
    unsafe { pjrt!(CopyToDeviceStream_Destroy { stream }) }?;
    let stream = requests.recv_timeout(TIMEOUT).expect("the second execution runs");
    add_chunk(stream, &[5, 6, 7, 8])?;
    // SAFETY: the plugin has given the stream to the host.
    unsafe { pjrt!(CopyToDeviceStream_Destroy { stream }) }?;
    assert_eq!(host.read(second.outputs[1])?, [5, 6, 7, 8]);
    Ok(())
}

#[test]
fn an_execution_fails_if_the_host_refuses_a_value_or_abandons_one() -> Result<(), Failure> {
    let host = Host::new()?;
    let (refused, _requests) = start_exchange(&host, &[0; 4])?;
    // SAFETY: the event is alive.
    assert_fails(
        unsafe { pjrt!(Event_Await { event: refused.end }) },
        Error_Code::DATA_LOSS,
        "zero",
    );

    let (abandoned, requests) = start_exchange(&host, &[1; 4])?;
    let stream = requests.recv_timeout(TIMEOUT).unwrap();
    // SAFETY: the plugin has given the stream to the host.
    unsafe { pjrt!(CopyToDeviceStream_Destroy { stream }) }?;
    assert_fails(host.read(abandoned.outputs[1]), Error_Code::INTERNAL, "needs 16 bytes");

    let arguments = [host.token()?, host.put(&[1; 4])?];
    // SAFETY: the options are empty.
    let unbound = unsafe { host.execute(host.compile(EXCHANGE)?, &arguments, Default::default()) };
    assert_fails(unbound, Error_Code::INVALID_ARGUMENT, "sends on channel 1");
    Ok(())
}
