//! [`Array`], a typed and shaped view of a buffer, and [`Export`], which shares one with other
//! code.
//!
//! A *buffer* is the backend's object: untyped bytes, with a record of the work that uses them. A
//! [`View`] adds a dtype, a shape and an offset, and an `Array` is a shared handle to a view. So
//! clones of an array share one view, while a reshape or a slice is a new view of the same buffer.
//! The buffer is given up when its last view is dropped, or when any of them deletes it.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{self, Ordering};

use ebbtide_runtime_core::client::{self, Buffer, Span};
use ebbtide_runtime_core::observer::Purpose;
use ebbtide_runtime_core::process::Uninherited;
use ebbtide_runtime_core::{ValueType, ensure};

use crate::profile::{BufferCharge, BufferInfo};
use crate::registry::Slot;
use crate::view;
use crate::{Client, DType, Device, Future, Memory, Result, Stream, Traceback};

/// A dense, row-major array in one memory space. Clones, reshapes and slices share its buffer.
///
/// You may drop it on any thread at any time: work that has been issued already still sees its
/// memory.
#[derive(Clone)]
pub struct Array(pub(crate) Arc<View>);

/// The inside of an [`Array`]. It is in its client's registry of arrays for as long as it lives.
pub(crate) struct View {
    layout: Layout,
    buffer: Uninherited<Arc<dyn Buffer>>,
    memory: Memory,
    /// The view's place in that registry.
    slot: Slot,
    /// What profiles know of the whole buffer. All views of a buffer have the same.
    info: BufferInfo,
    /// Where this view was made, if it is a reshape or a slice of another.
    derived_at: Option<Traceback>,
}

/// Which part of its buffer a view covers, and as what type.
#[derive(Clone)]
pub(crate) struct Layout {
    pub(crate) value_type: ValueType,
    /// Where the view starts in the buffer, in bytes.
    offset: u64,
    pub(crate) writable: bool,
    /// How many bytes the buffer's address lies past a multiple of [`Layout::MAX_ALIGNMENT`]. Only
    /// memory that other code owns can have any.
    pub(crate) misalignment: u8,
}

impl Layout {
    /// The greatest alignment that any dtype needs.
    pub(crate) const MAX_ALIGNMENT: usize = 8;

    pub(crate) fn new(dtype: DType, dims: &[usize]) -> Result<Self> {
        ValueType::new(dtype, dims).map(Self::whole)
    }

    /// The layout of a writable view that covers all of its buffer.
    #[inline]
    pub(crate) fn whole(value_type: ValueType) -> Self {
        Self { value_type, offset: 0, writable: true, misalignment: 0 }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.value_type.size_in_bytes()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value_type.fmt(f)
    }
}

impl View {
    pub(crate) fn is_spilled(&self) -> bool {
        self.buffer.get().is_ok_and(|buffer| buffer.is_spilled())
    }

    #[inline]
    pub(crate) fn info(&self) -> &BufferInfo {
        &self.info
    }

    /// A number that no other live view or charge has.
    pub(crate) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// A number that all the views of this buffer have, and no live view of another buffer.
    pub(crate) fn buffer_id(&self) -> usize {
        self.buffer.get().map_or(0, |buffer| Arc::as_ptr(buffer).addr())
    }

    /// False if this is certainly the buffer's only view. True may also mean that something other
    /// than a view refers to the buffer.
    pub(crate) fn may_share_buffer(&self) -> bool {
        self.buffer.get().is_ok_and(|buffer| Arc::strong_count(buffer) > 1)
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.buffer.get().map_or(true, |buffer| buffer.is_deleted())
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let client = self.memory.device().client();
        // A forked child must not take the locks of an inherited client.
        if let Ok(live) = client.live() {
            live.profiler.arrays.remove(self.slot);
            client.note_dropped(self);
        }
    }
}

impl Array {
    /// Makes the first view of a new buffer, which must cover all of it, and records the caller as
    /// the place where it was made.
    #[inline]
    #[track_caller]
    pub(crate) fn new(memory: &Memory, buffer: Arc<dyn Buffer>, layout: Layout) -> Result<Self> {
        Self::made_at(Traceback::capture(memory.device().client()), memory, buffer, layout, false)
    }

    /// Like [`new`](Self::new), for a `site` that was captured earlier. `aliased` says that other
    /// code owns the buffer's memory.
    #[inline]
    pub(crate) fn made_at(
        site: Traceback,
        memory: &Memory,
        buffer: Arc<dyn Buffer>,
        layout: Layout,
        aliased: bool,
    ) -> Result<Self> {
        let bytes = layout.bytes() as u64;
        let info =
            BufferInfo { site, purpose: Purpose::Array, bytes, memory: memory.id(), aliased };
        Self::register(memory, buffer, layout, info, None)
    }

    /// Makes a view, and adds it to the registry and to any recording in progress.
    #[inline(always)]
    fn register(
        memory: &Memory,
        buffer: Arc<dyn Buffer>,
        layout: Layout,
        info: BufferInfo,
        derived_at: Option<Traceback>,
    ) -> Result<Self> {
        let client = memory.device().client();
        let buffer = Uninherited::new(buffer);
        let memory = memory.clone();
        let make = |slot| View { layout, buffer, memory, slot, info, derived_at };
        let view = client.live()?.profiler.arrays.create(make);
        client.note_made(&view);
        Ok(Self(view))
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// The buffer and the range of bytes that this array covers, as the backend takes them.
    #[inline]
    pub(crate) fn span(&self) -> Result<Span<'_>> {
        let buffer = &**self.0.buffer.get()?;
        let layout = &self.0.layout;
        Ok(Span { buffer, offset: layout.offset, len: layout.bytes() as u64 })
    }

    /// Its dimensions, outermost first.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.0.layout.value_type.shape()
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.0.layout.value_type.dtype()
    }

    /// How many elements it has.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.layout.value_type.size()
    }

    /// How many bytes its elements take.
    #[doc(alias = "on_device_size_in_bytes")]
    pub fn size_in_bytes(&self) -> usize {
        self.0.layout.bytes()
    }

    /// False if it aliases host memory that was lent for reading only.
    pub fn is_writable(&self) -> bool {
        self.0.layout.writable
    }

    /// Its memory space.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.0.memory
    }

    /// Its device.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.memory.device()
    }

    /// Its client.
    #[inline]
    pub fn client(&self) -> &Client {
        self.device().client()
    }

    /// Where this array was made. For a reshape or a slice, that is the call which made the view,
    /// whereas profiles show the buffer at the place where its first array was made.
    pub fn traceback(&self) -> &Traceback {
        self.0.derived_at.as_ref().unwrap_or(&self.0.info.site)
    }

    /// A new view of the same buffer, which starts `skipped_bytes` after this one. The caller must
    /// have checked that it lies within this one.
    #[track_caller]
    fn derive(&self, value_type: ValueType, skipped_bytes: u64) -> Result<Self> {
        let buffer = self.0.buffer.get()?;
        if buffer.is_deleted() {
            return Err(client::deleted());
        }
        let offset = self.0.layout.offset + skipped_bytes;
        let layout = Layout { value_type, offset, ..self.0.layout };
        let site = Traceback::capture(self.client());
        Self::register(self.memory(), buffer.clone(), layout, self.0.info.clone(), Some(site))
    }

    /// A view of the same elements with another shape.
    #[track_caller]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.derive(view::reshape(&self.layout().value_type, shape.as_ref())?, 0)
    }

    /// A view of a range of the leading axis.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (value_type, skipped) = view::slice(&self.layout().value_type, range)?;
        self.derive(value_type, skipped)
    }

    /// A view of one index of the leading axis, without that axis.
    #[track_caller]
    pub fn row(&self, index: usize) -> Result<Self> {
        let (row, skipped) = view::slice(&self.layout().value_type, index..=index)?;
        self.derive(ValueType::new(row.dtype(), &row.shape()[1..])?, skipped)
    }

    /// A view of the same bytes as elements of `dtype`. As in NumPy, the last axis grows or shrinks
    /// by the ratio of the elements' sizes, so `uint8[3, 8]` becomes `float32[3, 2]`.
    ///
    /// The bytes of the last axis, and the array's offset in its buffer, must both be multiples of
    /// the new element's size. Memory that other code owns must be aligned for `dtype`. Viewed as
    /// bools, all bytes other than 0 read as true.
    ///
    /// A PJRT plugin stores bools and 4-bit integers in a form of its own, so there a buffer that
    /// was made with one of those dtypes cannot be viewed as another.
    #[track_caller]
    #[doc(alias = "bitcast", alias = "reinterpret")]
    pub fn view(&self, dtype: DType) -> Result<Self> {
        let layout = self.layout();
        let value_type = view::reinterpret(&layout.value_type, layout.offset, dtype)?;
        let alignment = dtype.alignment();
        ensure!(
            usize::from(layout.misalignment).is_multiple_of(alignment),
            InvalidArgument,
            "cannot view {layout} as {dtype}: it aliases memory that is not aligned to {alignment} \
             bytes; view a copy"
        );
        self.0.buffer.get()?.check_view(dtype)?;
        self.derive(value_type, 0)
    }

    /// Whether this is the only handle to its buffer, so that nothing else could see a write to it.
    /// A tensor library can then let an operation overwrite its input.
    ///
    /// It is false while there is a clone of this array, another view of any part of its buffer, an
    /// [`Export`], or a graph or executable that holds it. It is always false for an array that is
    /// deleted, or that aliases memory which other code owns.
    ///
    /// Work that has been issued does not count, since a later write is ordered after it. Nor does
    /// an address from [`unsafe_buffer_pointer`](Self::unsafe_buffer_pointer).
    ///
    /// A true answer holds until you share the array, or [`Client::live_arrays`] makes a new handle
    /// to it. The answer may be false for as long as the runtime has a handle of its own, as it
    /// does while it moves the buffer or takes a profile.
    pub fn is_unique(&self) -> bool {
        if self.0.info.aliased || Arc::strong_count(&self.0) > 1 {
            return false;
        }
        // This pairs with the release in the drop of a clone. If another thread made a view from
        // its clone and then dropped the clone, the count of the buffer below includes that view.
        #[allow(
            clippy::disallowed_methods,
            reason = "it orders an `Arc`, which loom does not see"
        )]
        atomic::fence(Ordering::Acquire);
        !self.0.may_share_buffer() && !self.is_deleted()
    }

    /// A copy in `memory`, of any device of this client, made on that device's current stream.
    #[track_caller]
    pub fn copy_to(&self, memory: &Memory) -> Result<Self> {
        memory.device().current_stream()?.with_memory(memory.kind())?.copy_of(self)
    }

    /// Which bytes of its buffer the array covers.
    fn byte_range(&self) -> Range<u64> {
        let offset = self.0.layout.offset;
        offset..offset + self.size_in_bytes() as u64
    }

    /// The future of the last writes to the array's elements. It fails if one of those writes
    /// failed, or if one of their inputs did. Writes to other parts of its buffer do not count,
    /// except on a PJRT plugin.
    pub fn ready(&self) -> Result<Future> {
        self.0.buffer.get()?.ready_within(self.byte_range())
    }

    /// Whether the last writes to the array's elements have ended.
    pub fn is_ready(&self) -> Result<bool> {
        Ok(self.ready()?.is_ready())
    }

    /// Whether its buffer is alive, with no export and no unfinished work that reads or writes it.
    #[doc(hidden)]
    pub fn is_idle(&self) -> bool {
        self.0.buffer.get().is_ok_and(|buffer| buffer.is_idle())
    }

    /// A number that changes with every write issued to the buffer, so that a binding can cache
    /// what it has read. It is `None` once other code may write the memory too.
    #[doc(hidden)]
    pub fn version(&self) -> Result<Option<u64>> {
        self.0.buffer.get()?.version()
    }

    /// Waits for the last writes to the array's elements, and fails if one of them did.
    pub fn block_until_ready(&self) -> Result<()> {
        self.ready()?.wait()
    }

    /// Gives up the buffer now, for every view of it, without blocking. Work already issued still
    /// sees it; later uses are errors. Deleting twice is harmless.
    pub fn delete(&self) {
        if let Ok(buffer) = self.0.buffer.get() {
            buffer.delete();
            self.note_deletion();
        }
    }

    /// Whether the array's buffer has been deleted. In a forked child, every inherited array counts
    /// as deleted.
    pub fn is_deleted(&self) -> bool {
        self.0.is_deleted()
    }

    /// Shares the array's memory with code outside the runtime, until the result is dropped.
    ///
    /// This first waits for the array's last write and, if the array is writable, for its pending
    /// reads. For memory that the host can see, it waits until that work has completed. For other
    /// memory, it waits only until the device has been given the work.
    ///
    /// The runtime does not know what the other code does with the memory, so it is up to you to
    /// order the array's later uses against that code.
    pub fn export(&self) -> Result<Export> {
        // SAFETY: `export_for` requires only that a given stream be valid, and none is given.
        unsafe { self.export_for(None) }
    }

    /// Like [`export`](Self::export), for code that will use the memory on the native stream
    /// `consumer`, a `CUstream`. Whatever is queued there afterwards follows the array's pending
    /// work, so the host does not wait for the device, unless `consumer` is being captured.
    ///
    /// # Safety
    /// `consumer` must be a valid stream of the array's device.
    pub unsafe fn export_to(&self, consumer: u64) -> Result<Export> {
        // SAFETY: the caller promises that `consumer` is a valid stream of the array's device.
        unsafe { self.export_for(Some(consumer)) }
    }

    /// # Safety
    /// `consumer`, if given, must be a valid stream of the array's device.
    unsafe fn export_for(&self, consumer: Option<u64>) -> Result<Export> {
        let buffer = self.0.buffer.get()?;
        if self.is_writable() {
            // SAFETY: the caller promises that `consumer` is a valid stream.
            unsafe { buffer.follow_reads_within(self.byte_range(), consumer) }?;
        }
        // SAFETY: the caller promises that `consumer` is a valid stream.
        let export = unsafe { buffer.clone().export_within(self.byte_range(), consumer) };
        let export = export.map_err(|error| self.memory().blame(error))?;
        let address = export.address + self.0.layout.offset as usize;
        let native = export.native.map(|(buffer, offset)| (buffer, offset + self.0.layout.offset));
        let buffer = Arc::downgrade(buffer);
        let _charge =
            BufferCharge::new(&self.client().live()?.profiler, self.0.info.clone(), buffer);
        Ok(Export { address, native, _charge, backend: Uninherited::new(export) })
    }

    /// Like [`export`](Self::export), but returns only the address, which is valid until the buffer
    /// is dropped or deleted. The runtime cannot know when you have finished with the address, so
    /// it never moves the array again.
    pub fn unsafe_buffer_pointer(&self) -> Result<usize> {
        let export = self.export()?;
        self.0.buffer.get()?.pin_for_life();
        Ok(export.address)
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({} in {})", self.layout(), self.memory())
    }
}

/// Keeps an array's memory valid and in place for code outside the runtime, even if the array is
/// deleted.
///
/// You may drop it while device work that the other code has queued is still running. The runtime
/// waits for that work before it reuses the memory or moves the array.
pub struct Export {
    address: usize,
    /// The result of [`native_buffer`](Self::native_buffer).
    native: Option<(u64, u64)>,
    /// Keeps the buffer in profiles after its arrays have gone.
    _charge: Arc<BufferCharge>,
    /// The backend's export, which keeps the memory in place until it is dropped.
    backend: Uninherited<client::Export>,
}

impl Export {
    /// The address of the array's first element. It is a host address if the host can see the
    /// memory, and a device address otherwise.
    pub fn address(&self) -> usize {
        self.address
    }

    /// On Vulkan, the `VkBuffer` that holds the array, and the offset of its first element.
    pub fn native_buffer(&self) -> Option<(u64, u64)> {
        self.native
    }

    /// Releases an export whose unfinished work is all on `stream`, which may be
    /// [adopted](Device::adopt_stream). The memory's reuse then follows only that stream, where
    /// after a drop it follows the whole device.
    ///
    /// Like [`Stream::native_handle`], it waits until the device has been given the stream's work.
    ///
    /// The stream must be of the array's device. After an error, the export has been dropped.
    pub fn release_on(self, stream: &Stream) -> Result<()> {
        let end = stream.mark()?;
        self.backend.get()?.end_at.as_ref().map_or(Ok(()), |end_at| end_at(&end))
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Export({:#x})", self.address)
    }
}
