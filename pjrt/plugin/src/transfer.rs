//! Making buffers, and copying them to the host and to other memories.

use ebbtide::{Array, DType, Future, RawMemory, Result, Stream};
use ebbtide_pjrt_sys::{self as sys, Api, Handle};
use ebbtide_runtime_core::{ensure, error};

use crate::abi::{Args, borrow, give, list};
use crate::buffer::Buffer;
use crate::device::Memory;
use crate::event::Event;
use crate::hooks::charged_to;
use crate::layout::{Strided, check_row_major};
use crate::types;

/// The memory that the host names, or else the default one of the device that it names.
///
/// # Safety
/// Each handle must be null, or alive for `'a`.
unsafe fn destination<'a>(
    memory: Handle<sys::Memory>,
    device: Handle<sys::Device>,
) -> Result<&'a Memory> {
    // SAFETY: the caller vouches for both handles.
    unsafe { if memory.is_null() { Ok(borrow(device)?.default_memory()) } else { borrow(memory) } }
}

/// Gives the host the array that `make` makes in `memory`. Profiles show it as made by `name`.
fn new_buffer(
    name: &str,
    memory: &Memory,
    make: impl FnOnce(Stream) -> Result<Array>,
) -> Result<Handle<sys::Buffer>> {
    let stream = memory.inner.device().current_stream()?.with_memory(memory.inner.kind())?;
    let array = charged_to(name, || make(stream))?;
    Ok(give(Buffer::new(array, memory.device()?)?))
}

/// The host's data is read during the call, however long the host would lend it. JAX lends NumPy's
/// arrays, which programs go on to overwrite. The copy to a GPU goes on after the call.
fn from_host(args: Args<sys::Client_BufferFromHostBuffer>) -> Result<()> {
    let gathered;
    // SAFETY: all the fields are inputs. The host vouches for its handles and lists, and that every
    // element which the strides lead to is readable during the call.
    let buffer = unsafe {
        let dims = list(input!(args.dims), input!(args.num_dims))?;
        let value_type = types::from_pjrt(input!(args.r#type), dims)?;
        check_row_major(input!(args.device_layout), &value_type)?;
        let strides = list(input!(args.byte_strides), input!(args.num_byte_strides))?;
        let strided = Strided::new(&value_type, strides)?;
        let data = input!(args.data);
        let has_data = !data.is_null() || value_type.size() == 0;
        ensure!(has_data, InvalidArgument, "the pointer to the data of {value_type} is null");
        let bytes = if strided.is_row_major() {
            list(data, value_type.size_in_bytes())?
        } else {
            gathered = strided.gather(data, &value_type)?;
            gathered.as_bytes()
        };
        let memory = destination(input!(args.memory), input!(args.device))?;
        let put = |stream: Stream| stream.put_bytes(bytes, value_type.dtype(), value_type.shape());
        new_buffer("device_put", memory, put)?
    };
    output!(args.buffer = buffer);
    output!(args.done_with_host_buffer = give(Event::ready()));
    Ok(())
}

fn uninitialized(args: Args<sys::Client_CreateUninitializedBuffer>) -> Result<()> {
    // SAFETY: all the fields are inputs, and the host vouches for its handles and lists.
    let buffer = unsafe {
        let dims = list(input!(args.shape_dims), input!(args.shape_num_dims))?;
        let value_type = types::from_pjrt(input!(args.shape_element_type), dims)?;
        check_row_major(input!(args.shape_layout), &value_type)?;
        let memory = destination(input!(args.memory), input!(args.device))?;
        let allocate = |stream: Stream| stream.empty_of(value_type.dtype(), value_type.shape());
        new_buffer("empty", memory, allocate)?
    };
    output!(args.buffer = buffer);
    Ok(())
}

/// PJRT lets a plugin refuse a copy to the buffer's own memory, but jaxlib asks for those.
fn copy(buffer: &Buffer, memory: &Memory) -> Result<Handle<sys::Buffer>> {
    new_buffer("device_put", memory, |stream| stream.copy_of(&buffer.array))
}

fn copy_to_device(args: Args<sys::Buffer_CopyToDevice>) -> Result<()> {
    // SAFETY: both handles are inputs, and are alive.
    let copied = unsafe {
        copy(borrow(input!(args.buffer))?, borrow(input!(args.dst_device))?.default_memory())
    };
    output!(args.dst_buffer = copied?);
    Ok(())
}

fn copy_to_memory(args: Args<sys::Buffer_CopyToMemory>) -> Result<()> {
    // SAFETY: both handles are inputs, and are alive.
    let copied = unsafe { copy(borrow(input!(args.buffer))?, borrow(input!(args.dst_memory))?) };
    output!(args.dst_buffer = copied?);
    Ok(())
}

/// Starts to copy all of `array` to `dst`.
///
/// # Safety
/// `dst` must have room for the array, which nothing else uses until the future is ready.
unsafe fn start_read(array: &Array, dst: *mut u8) -> Result<Future> {
    // SAFETY: the caller lends the memory until the read has ended, so it needs no owner.
    array.read_raw(unsafe { RawMemory::from_raw(dst, array.size_in_bytes(), true, ()) })
}

fn to_host(args: Args<sys::Buffer_ToHostBuffer>) -> Result<()> {
    // SAFETY: all the fields are inputs, and the host vouches for the buffer and the layout. It
    // lends `room` bytes at `dst` until the event, and the array is checked to fit in them.
    let read = unsafe {
        let buffer = borrow(input!(args.src))?;
        let array = &buffer.array;
        let value_type = ebbtide::ValueType::new(array.dtype(), array.shape())?;
        check_row_major(input!(args.host_layout), &value_type)?;
        let needed = array.size_in_bytes();
        let dst = input!(args.dst);
        if dst.is_null() {
            output!(args.dst_size = needed);
            output!(args.event = Handle::NULL);
            return Ok(());
        }
        let room = input!(args.dst_size);
        ensure!(needed <= room, InvalidArgument, "{value_type} does not fit in {room} bytes");
        if needed == 0 { buffer.ready() } else { start_read(array, dst) }
    };
    output!(args.event = give(Event::new(Ok(read?))));
    Ok(())
}

/// A view of `len` of the array's bytes, from `offset` on.
fn byte_range(array: &Array, offset: i64, len: i64) -> Result<Array> {
    let size = array.size_in_bytes();
    let outside = || error!(InvalidArgument, "{len} bytes at {offset} are not within {size}");
    let start = usize::try_from(offset).map_err(|_| outside())?;
    let end = usize::try_from(len).ok().and_then(|len| start.checked_add(len));
    let end = end.filter(|&end| end <= size).ok_or_else(outside)?;
    array.reshape([array.size()])?.view(DType::U8)?.slice(start..end)
}

fn part_to_host(args: Args<sys::Buffer_CopyRawToHost>) -> Result<()> {
    // SAFETY: all the fields are inputs, and the buffer is alive. The host lends as many bytes at
    // `dst` as it asks for, until the event.
    let read = unsafe {
        let buffer = borrow(input!(args.buffer))?;
        let part = byte_range(&buffer.array, input!(args.offset), input!(args.transfer_size))?;
        let dst = input!(args.dst);
        ensure!(!dst.is_null() || part.size() == 0, InvalidArgument, "the destination is null");
        if part.size() == 0 { buffer.ready() } else { start_read(&part, dst) }
    };
    output!(args.event = give(Event::new(Ok(read?))));
    Ok(())
}

pub(crate) fn register(api: &mut Api) {
    functions! { api:
        Client_BufferFromHostBuffer => from_host,
        Client_CreateUninitializedBuffer => uninitialized,
        Buffer_CopyToDevice => copy_to_device,
        Buffer_CopyToMemory => copy_to_memory,
        Buffer_ToHostBuffer => to_host,
        Buffer_CopyRawToHost => part_to_host,
    }
}
