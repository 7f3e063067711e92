//! Holds the bytes of one buffer, and moves them to and from the host.
//!
//! PJRT has no way to write to a buffer. So in general a write uploads a new `PJRT_Buffer`, which
//! replaces the old one. Where the host can see the memory, a partial write changes the bytes in
//! place instead, and so does any write to memory whose address other code has been given.
//!
//! The plugin [packs](types::is_packed) 4-bit integers, so the bytes in its memory are not the
//! array's. They are only ever copied whole, by the plugin, and their address is never shared.

use std::sync::Arc;
use std::{mem, ptr, slice};

use ebbtide_pjrt_sys::{self as sys, Handle, HostBufferSemantics, init};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{HostArray, MemoryId, Offloaded, RawMemory, Result, ValueType, ensure};

use crate::api::{call, drop_owner, into_user_arg, optional};
use crate::event::Event;
use crate::locks::{Mutex, Rank};
use crate::session::{Session, is_row_major};
use crate::types;

/// The plugin may read the host's data only until the upload's call returns.
const DURING_CALL: HostBufferSemantics = HostBufferSemantics::kImmutableOnlyDuringCall;
/// The plugin may read the host's data until the upload's event has happened.
const UNTIL_EVENT: HostBufferSemantics = HostBufferSemantics::kImmutableUntilTransferCompletes;

/// XLA's code for the CPU assumes that every buffer has this alignment.
const ZERO_COPY_ALIGNMENT: usize = 64;

/// The bytes of one buffer.
///
/// It does not order its own uses. Each caller must be work that the [`Order`](crate::order::Order)
/// has allowed to start. Then a write is the only use at that time, and any code that touches the
/// bytes runs after the last write has ended. Several reads may run at once.
pub(crate) struct Storage {
    pub(crate) session: Arc<Session>,
    pub(crate) memory: MemoryId,
    pub(crate) value_type: ValueType,
    /// If the bytes are other code's memory, used in place, this keeps that memory's owner alive.
    pub(crate) alias: Option<Arc<Offloaded<RawMemory>>>,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
struct State {
    /// The plugin's buffer. It is null in three cases: nothing has been written, so the bytes count
    /// as zeros; the execution that makes it has not been sent; or the storage is an alias that the
    /// plugin cannot use.
    buffer: Handle<sys::Buffer>,
    /// Whether other code has been given the address. The buffer then has one external reference,
    /// which keeps the plugin from moving it.
    address_fixed: bool,
}

impl Storage {
    /// Makes storage that holds zeros. It takes no memory of the plugin's until it is used.
    #[inline]
    pub(crate) fn new(session: &Arc<Session>, memory: MemoryId, value_type: &ValueType) -> Self {
        // SAFETY: `over` accepts a null handle.
        unsafe { Self::over(Handle::NULL, session, memory, value_type) }
    }

    /// Makes storage that owns `buffer`.
    ///
    /// # Safety
    /// `buffer` must be null, or a buffer with this type and memory that the caller gives up.
    #[inline]
    pub(crate) unsafe fn over(
        buffer: Handle<sys::Buffer>,
        session: &Arc<Session>,
        memory: MemoryId,
        value_type: &ValueType,
    ) -> Self {
        let state = Mutex::new(Rank::Leaf, State { buffer, address_fixed: false });
        Self {
            session: session.clone(),
            memory,
            value_type: value_type.clone(),
            alias: None,
            state,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.value_type.size_in_bytes()
    }

    #[inline]
    fn is_packed(&self) -> bool {
        types::is_packed(self.value_type.dtype())
    }

    /// Whether the host can read and write the array's bytes where the plugin keeps them.
    #[inline]
    fn is_host_visible(&self) -> bool {
        self.session.host_visible && !self.is_packed()
    }

    /// Fails if the plugin's memory does not have the form that other code expects of the dtype.
    fn check_shareable(&self) -> Result<()> {
        ensure!(
            !self.is_packed(),
            Unsupported,
            "a PJRT plugin packs {} two to a byte, so its memory cannot be shared; copy it instead",
            self.value_type.dtype()
        );
        Ok(())
    }

    /// Whether other code knows where the bytes are, so that they must stay there.
    pub(crate) fn has_fixed_address(&self) -> bool {
        self.alias.is_some() || self.state.lock().address_fixed
    }

    /// The plugin's buffer, if there is one yet.
    #[inline]
    fn current(&self) -> Option<Handle<sys::Buffer>> {
        Some(self.state.lock().buffer).filter(|it| !it.is_null())
    }

    /// Whether an execution can take this storage without a copy. That is so unless it is an alias
    /// of which the plugin has no view.
    pub(crate) fn is_usable_by_plugin(&self) -> bool {
        self.alias.is_none() || self.current().is_some()
    }

    /// Makes `buffer` the plugin's buffer, and destroys the previous one.
    ///
    /// # Safety
    /// `buffer` must be null, or a buffer with this storage's type and memory that the caller gives
    /// up.
    #[inline]
    pub(crate) unsafe fn replace(&self, buffer: Handle<sys::Buffer>) {
        let old = mem::replace(&mut *self.state.lock(), State { buffer, address_fixed: false });
        self.release_reference(old);
        self.destroy(old.buffer);
    }

    /// Gives back the external reference of a former state, if that state had one.
    #[inline]
    fn release_reference(&self, State { buffer, address_fixed }: State) {
        if address_fixed && let Ok(_call) = NativeCall::begin() {
            let api = self.session.api;
            // SAFETY: the buffer is alive, and `fix_address` gave it that reference.
            let _ = unsafe { call!(api, Buffer_DecreaseExternalReferenceCount { buffer }) };
        }
    }

    #[inline]
    fn destroy(&self, buffer: Handle<sys::Buffer>) {
        if !buffer.is_null()
            && let Ok(_call) = NativeCall::begin()
        {
            // SAFETY: every caller passes a buffer that it owns and no longer uses. The plugin
            // keeps the memory for any work in flight that still needs it.
            let _ = unsafe { call!(self.session.api, Buffer_Destroy { buffer }) };
        }
    }

    /// Starts to copy `data` into a new buffer of the plugin's. It returns that buffer, which the
    /// caller owns, and the event after which the plugin no longer reads `data`.
    ///
    /// # Safety
    /// `data` must have this storage's length, and must stay valid and unchanged for as long as
    /// `host_buffer_semantics` says.
    unsafe fn upload(
        &self,
        data: *const u8,
        host_buffer_semantics: HostBufferSemantics,
    ) -> Result<(Handle<sys::Buffer>, Event)> {
        let session = &self.session;
        let (element, dims) = types::to_pjrt(&self.value_type)?;
        let _call = NativeCall::begin()?;
        let memory = session.memory(self.memory)?.0;
        // SAFETY: the caller vouches for `data`, and the handles are those of a live session. The
        // plugin gives both the buffer and the event to this call.
        unsafe {
            let made = call!(
                session.api,
                Client_BufferFromHostBuffer {
                    client: session.client,
                    data,
                    r#type: element,
                    dims: dims.as_ptr(),
                    num_dims: dims.len(),
                    host_buffer_semantics,
                    device: session.devices[self.memory.device].handle,
                    memory,
                }
            )?;
            Ok((made.buffer, Event::new(session.api, made.done_with_host_buffer)))
        }
    }

    fn ready_event(&self, buffer: Handle<sys::Buffer>) -> Result<Event> {
        let api = self.session.api;
        // SAFETY: every caller passes a live buffer, and the plugin gives the event to this call.
        unsafe { Ok(Event::new(api, call!(api, Buffer_ReadyEvent { buffer })?.event)) }
    }

    /// Starts to replace the whole content by a copy of `bytes`, and returns the end of that
    /// upload.
    pub(crate) fn put(&self, bytes: &[u8]) -> Result<Event> {
        assert_eq!(bytes.len(), self.len(), "the data has the buffer's size");
        // SAFETY: the bytes have the right length and outlive the call. `upload` makes a buffer
        // with this storage's type and memory.
        unsafe { self.replace(self.upload(bytes.as_ptr(), DURING_CALL)?.0) };
        self.ready_event(self.handle()?)
    }

    /// Like [`put`](Self::put), but lets the plugin read `host` after this returns. The memory's
    /// owner is dropped on a worker once the plugin has finished with it.
    pub(crate) fn put_lent(&self, host: RawMemory) -> Result<Event> {
        assert_eq!(host.size_in_bytes(), self.len(), "the data has the buffer's size");
        let session = self.session.clone();
        let host = Offloaded::new(host, &self.session.workers);
        // SAFETY: the memory has the right length, and its owner is kept until the event.
        let (buffer, done_with_host) = unsafe { self.upload(host.address(), UNTIL_EVENT) }?;
        done_with_host.then(move |_| drop((host, session)));
        // SAFETY: `upload` made the buffer with this storage's type and memory.
        unsafe { self.replace(buffer) };
        self.ready_event(buffer)
    }

    /// Makes this storage an alias of `host`, with no copy. `native` says that the memory is in the
    /// device's address space, and not the host's.
    pub(crate) fn make_alias(&mut self, host: RawMemory, native: bool) -> Result<()> {
        assert_eq!(host.size_in_bytes(), self.len(), "the data has the buffer's size");
        let session = self.session.clone();
        let address = host.address();
        let name = &session.info.name;
        let host = Arc::new(Offloaded::new(host, &session.workers));
        self.check_shareable()?;
        ensure!(
            session.host_visible || (native && is_row_major(name)),
            Unsupported,
            "this {name} plugin cannot use other code's memory in place; copy it instead"
        );
        if !session.host_visible {
            self.create_view(host.clone())?;
        } else if address.addr().is_multiple_of(ZERO_COPY_ALIGNMENT) {
            // A zero-copy upload would not do, because it promises that the host never writes the
            // memory. If there is no view, each execution gets a copy of the alias.
            optional(self.create_view(host.clone()))?;
        }
        self.alias = Some(host);
        Ok(())
    }

    /// Has the plugin make a buffer over the memory of `owner`, and takes that as the content.
    fn create_view(&self, owner: Arc<Offloaded<RawMemory>>) -> Result<()> {
        let session = &self.session;
        let (element_type, dims) = types::to_pjrt(&self.value_type)?;
        let memory = session.memory(self.memory)?.0;
        // A plugin that fails may or may not call the deleter. So the deleter's argument is a slot
        // that gets the owner only after a success, and a failure can leak only the empty slot.
        type Slot = Arc<Mutex<Option<Arc<Offloaded<RawMemory>>>>>;
        let slot: Slot = Arc::new(Mutex::new(Rank::Leaf, None));
        // SAFETY: the owner vouches for the memory, and the slot keeps the owner until the plugin
        // calls the deleter. The view has this storage's type and memory.
        unsafe {
            let made = call!(
                session.api,
                Client_CreateViewOfDeviceBuffer {
                    client: session.client,
                    device_buffer_ptr: owner.address(),
                    dims: dims.as_ptr(),
                    num_dims: dims.len(),
                    element_type,
                    device: session.devices[self.memory.device].handle,
                    on_delete_callback: Some(drop_owner::<Slot>),
                    on_delete_callback_arg: into_user_arg(slot.clone()),
                    memory,
                }
            )?;
            *slot.lock() = Some(owner);
            self.replace(made.buffer);
        }
        Ok(())
    }

    /// The plugin's buffer. If nothing has been written yet, a buffer of zeros is made now.
    #[inline]
    pub(crate) fn handle(&self) -> Result<Handle<sys::Buffer>> {
        self.current().map_or_else(|| self.make_zeros(), Ok)
    }

    #[cold]
    fn make_zeros(&self) -> Result<Handle<sys::Buffer>> {
        let zeros = HostArray::filled(self.value_type.clone(), |_| Ok(()))?;
        // SAFETY: the zeros have this storage's length, and outlive the call.
        let made = unsafe { self.upload(zeros.as_bytes().as_ptr(), DURING_CALL) }?.0;
        self.ready_event(made).and_then(Event::wait).inspect_err(|_| self.destroy(made))?;
        // Another reader may have made zeros meanwhile. Then its buffer stays, and this one goes.
        let mut state = self.state.lock();
        let spare =
            if state.buffer.is_null() { mem::replace(&mut state.buffer, made) } else { made };
        let buffer = state.buffer;
        drop(state);
        self.destroy(spare);
        Ok(buffer)
    }

    /// Where the bytes are now. The host can use the address only if the memory is visible to it.
    fn address(&self) -> Result<*mut u8> {
        if let Some(alias) = &self.alias {
            return Ok(alias.address());
        }
        // SAFETY: the buffer is alive, because no other write runs during a use.
        let found =
            unsafe { call!(self.session.api, Buffer_UnsafePointer { buffer: self.handle()? }) };
        Ok(ptr::with_exposed_provenance_mut(found?.buffer_pointer))
    }

    /// Returns the address of the bytes, for an export, and keeps them there from now on.
    pub(crate) fn fix_address(&self) -> Result<usize> {
        let _call = NativeCall::begin()?;
        let name = &self.session.info.name;
        ensure!(is_row_major(name), Unsupported, "arrays on {name} have no address to share");
        self.check_shareable()?;
        if self.len() == 0 {
            // Any aligned address other than null will do for no bytes.
            return Ok(ZERO_COPY_ALIGNMENT);
        } else if !self.has_fixed_address() {
            let buffer = self.handle()?;
            // SAFETY: the buffer is alive, because no write runs during the export's read.
            optional(unsafe {
                call!(self.session.api, Buffer_IncreaseExternalReferenceCount { buffer })
            })?;
            // If another export has taken a reference meanwhile, give one of the two back.
            let address_fixed = mem::replace(&mut self.state.lock().address_fixed, true);
            self.release_reference(State { buffer, address_fixed });
        }
        Ok(self.address()?.expose_provenance())
    }

    /// Undoes [`fix_address`](Self::fix_address), so that the buffer can be donated.
    #[inline]
    pub(crate) fn unfix_address(&self) {
        let mut state = self.state.lock();
        let before = *state;
        state.address_fixed = false;
        drop(state);
        self.release_reference(before);
    }

    /// Fails if a write would have to replace a buffer whose address other code relies on.
    pub(crate) fn check_writable(&self) -> Result<()> {
        ensure!(
            self.session.host_visible || !self.has_fixed_address(),
            Unsupported,
            "this PJRT plugin cannot write an array that is shared with other code; write a copy"
        );
        Ok(())
    }

    /// Copies the `len` bytes at `offset` to `dst`.
    ///
    /// # Safety
    /// The range must lie within this storage. `dst` must have room for it, and must not overlap
    /// it.
    pub(crate) unsafe fn read(&self, offset: usize, dst: *mut u8, len: usize) -> Result<()> {
        let _call = NativeCall::begin()?;
        let Session { api, info, .. } = &*self.session;
        // SAFETY: the caller vouches for the range and for `dst`. Each transfer is awaited, so none
        // writes to its destination after this returns.
        unsafe {
            if len == 0 || (self.alias.is_none() && self.current().is_none()) {
                dst.write_bytes(0, len);
            } else if self.is_host_visible() {
                dst.copy_from_nonoverlapping(self.address()?.add(offset), len);
            } else if len == self.len() {
                self.download(dst)?;
            } else {
                let buffer = self.handle()?;
                let raw_copy = (is_row_major(&info.name) && !self.is_packed()).then(|| {
                    let offset = offset as i64;
                    let transfer_size = len as i64;
                    let copy =
                        call!(api, Buffer_CopyRawToHost { buffer, dst, offset, transfer_size });
                    Event::new(*api, copy?.event).wait()
                });
                if raw_copy.map(optional).transpose()?.flatten().is_some() {
                    return Ok(());
                }
                // The plugin cannot copy a part, so fetch everything and take the part from that.
                let all = HostArray::filled(self.value_type.clone(), |it| {
                    self.download(it.as_mut_ptr())
                })?;
                dst.copy_from_nonoverlapping(all.as_bytes()[offset..].as_ptr(), len);
            }
        }
        Ok(())
    }

    /// Has the plugin copy the whole content to `dst`, in row-major order.
    ///
    /// # Safety
    /// `dst` must have room for this storage's length.
    unsafe fn download(&self, dst: *mut u8) -> Result<()> {
        let axes: Vec<i64> = (0..self.value_type.shape().len() as i64).rev().collect();
        let mut layout =
            init!(sys::Buffer_MemoryLayout { r#type: sys::Buffer_MemoryLayout_Type::Tiled });
        layout.value.tiled = init!(sys::Buffer_MemoryLayout_Tiled {
            minor_to_major: axes.as_ptr(),
            minor_to_major_size: axes.len(),
        });
        let api = self.session.api;
        let src = self.handle()?;
        let host_layout = &raw mut layout;
        // SAFETY: the caller promises room at `dst`, and the transfer is awaited.
        unsafe {
            let copy =
                call!(api, Buffer_ToHostBuffer { src, host_layout, dst, dst_size: self.len() });
            Event::new(api, copy?.event).wait()
        }
    }

    /// Lets `produce` write the `len` bytes at `offset`, and returns once they are in the storage.
    ///
    /// # Safety
    /// The range must lie within this storage. If that is an alias, its owner must allow writes.
    pub(crate) unsafe fn write(
        &self,
        offset: usize,
        len: usize,
        produce: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let _call = NativeCall::begin()?;
        let whole = len == self.len();
        self.check_writable()?;
        if len == 0 && !whole {
            return Ok(());
        }
        // A whole write makes a new buffer unless the address is fixed. The old one may be the
        // output of a failed execution, which has no memory to write to.
        if self.is_host_visible() && len > 0 && (!whole || self.has_fixed_address()) {
            // SAFETY: the caller vouches for the range, and nothing else uses it during a write.
            return produce(unsafe { slice::from_raw_parts_mut(self.address()?.add(offset), len) });
        }
        let all = HostArray::filled(self.value_type.clone(), |all| {
            if !whole {
                // SAFETY: `all` is new memory with this storage's length.
                unsafe { self.read(0, all.as_mut_ptr(), all.len()) }?;
            }
            produce(&mut all[offset..][..len])
        })?;
        self.put(all.as_bytes())?.wait()
    }

    /// Has the plugin replace the content by a copy of `source`, and returns the end of that copy.
    ///
    /// It returns `None` if the caller has to copy the bytes itself. In particular, the C API has
    /// no copy within one memory.
    pub(crate) fn copy_whole(&self, source: &Self) -> Result<Option<Event>> {
        let replaceable =
            source.value_type == self.value_type && !self.has_fixed_address() && self.len() > 0;
        let buffer = source.current().filter(|_| replaceable && source.memory != self.memory);
        let Some(buffer) = buffer else { return Ok(None) };
        let _call = NativeCall::begin()?;
        let dst_memory = self.session.memory(self.memory)?.0;
        // SAFETY: the source's buffer is alive, and its copy has this storage's type and memory.
        unsafe {
            let copy = call!(self.session.api, Buffer_CopyToMemory { buffer, dst_memory });
            let Some(copy) = optional(copy)? else { return Ok(None) };
            self.replace(copy.dst_buffer);
            self.ready_event(copy.dst_buffer).map(Some)
        }
    }
}

impl Drop for Storage {
    #[inline]
    fn drop(&mut self) {
        let state = *self.state.get_mut();
        self.release_reference(state);
        self.destroy(state.buffer);
    }
}
