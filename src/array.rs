//! Arrays: typed, shaped views of buffers.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use ebbtide_runtime_core::ValueType;
use ebbtide_runtime_core::client::{self, Buffer, Span};
use ebbtide_runtime_core::observer::Purpose;
use ebbtide_runtime_core::process::Uninherited;

use crate::profile::{BufferCharge, BufferInfo};
use crate::registry::Slot;
use crate::view;
use crate::{Client, DType, Device, Future, Memory, Result, Traceback};

/// A dense, row-major array in one memory space. Clones, reshapes and slices share its buffer.
///
/// Drop it on any thread at any time: work already issued still sees its memory.
#[derive(Clone)]
pub struct Array(pub(crate) Arc<View>);

pub(crate) struct View {
    layout: Layout,
    buffer: Uninherited<Arc<dyn Buffer>>,
    memory: Memory,
    slot: Slot,
    info: BufferInfo,
    /// Where it was made, if that was from another view.
    derived_at: Option<Traceback>,
}

/// How a view reads its buffer.
#[derive(Clone)]
pub(crate) struct Layout {
    pub(crate) value_type: ValueType,
    offset: u64,
    pub(crate) writable: bool,
}

impl Layout {
    pub(crate) fn new(dtype: DType, dims: &[usize]) -> Result<Self> {
        ValueType::new(dtype, dims).map(Self::whole)
    }

    #[inline]
    pub(crate) fn whole(value_type: ValueType) -> Self {
        Self { value_type, offset: 0, writable: true }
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

    /// Tells it from every other live view.
    pub(crate) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Tells its buffer from that of every other live view.
    pub(crate) fn buffer_id(&self) -> usize {
        self.buffer.get().map_or(0, |buffer| Arc::as_ptr(buffer).addr())
    }

    /// If not, no other view has its buffer.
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
        if let Ok(live) = client.live() {
            live.profiler.arrays.remove(self.slot);
            client.note_dropped(self);
        }
    }
}

impl Array {
    /// The first view of a buffer, which covers all of it.
    #[inline]
    #[track_caller]
    pub(crate) fn new(memory: &Memory, buffer: Arc<dyn Buffer>, layout: Layout) -> Result<Self> {
        Self::made_at(Traceback::capture(memory.device().client()), memory, buffer, layout, false)
    }

    /// Like [`new`](Self::new). The memory of an `aliased` buffer is other code's.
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

    /// Where it was made. Profiles charge the buffer of a reshape or slice to its first array.
    pub fn traceback(&self) -> &Traceback {
        self.0.derived_at.as_ref().unwrap_or(&self.0.info.site)
    }

    #[track_caller]
    fn view(&self, value_type: ValueType, skipped_bytes: u64) -> Result<Self> {
        let buffer = self.0.buffer.get()?;
        if buffer.is_deleted() {
            return Err(client::deleted());
        }
        let Layout { offset, writable, .. } = self.0.layout;
        let offset = offset + skipped_bytes;
        let layout = Layout { value_type, offset, writable };
        let site = Traceback::capture(self.client());
        Self::register(self.memory(), buffer.clone(), layout, self.0.info.clone(), Some(site))
    }

    /// A view of the same elements with another shape.
    #[track_caller]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.view(view::reshape(&self.layout().value_type, shape.as_ref())?, 0)
    }

    /// A view of a range of the leading axis.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (value_type, skipped) = view::slice(&self.layout().value_type, range)?;
        self.view(value_type, skipped)
    }

    /// A view of one index of the leading axis, without that axis.
    #[track_caller]
    pub fn row(&self, index: usize) -> Result<Self> {
        let (row, skipped) = view::slice(&self.layout().value_type, index..=index)?;
        self.view(ValueType::new(row.dtype(), &row.shape()[1..])?, skipped)
    }

    /// A copy in `memory`, of any device of this client, made on that device's current stream.
    #[track_caller]
    pub fn copy_to(&self, memory: &Memory) -> Result<Self> {
        memory.device().current_stream()?.with_memory(memory.kind())?.copy_of(self)
    }

    /// The future of the last write to its buffer. It fails if that write or its inputs did.
    pub fn ready(&self) -> Result<Future> {
        self.0.buffer.get()?.ready()
    }

    /// Whether the last write has ended.
    pub fn is_ready(&self) -> Result<bool> {
        Ok(self.ready()?.is_ready())
    }

    /// Whether its buffer is alive, with no export and no unfinished work that reads or writes it.
    #[doc(hidden)]
    pub fn is_idle(&self) -> bool {
        self.0.buffer.get().is_ok_and(|buffer| buffer.is_idle())
    }

    /// A number that changes with every write issued to its buffer, for caching what was read. There
    /// is none once other code may write the memory too.
    #[doc(hidden)]
    pub fn version(&self) -> Result<Option<u64>> {
        self.0.buffer.get()?.version()
    }

    /// Waits for the last write, and returns its failure if it had one.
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

    /// Whether its buffer has been deleted. In a forked child, every inherited array has.
    pub fn is_deleted(&self) -> bool {
        self.0.is_deleted()
    }

    /// Shares its memory with code outside the runtime. This waits for the last write, and if the
    /// array is writable for its reads too: until they have completed, or for memory that the host
    /// cannot see until the device has been given them. Ordering later uses against that code is up
    /// to you.
    pub fn export(&self) -> Result<Export> {
        // SAFETY: no stream is named.
        unsafe { self.export_for(None) }
    }

    /// Like [`export`](Self::export), and what is queued later on the native stream `consumer`, a
    /// `CUstream`, follows that work. The host does not wait for the device.
    ///
    /// # Safety
    /// `consumer` is a valid stream of the array's device.
    pub unsafe fn export_to(&self, consumer: u64) -> Result<Export> {
        // SAFETY: the caller's promise.
        unsafe { self.export_for(Some(consumer)) }
    }

    /// # Safety
    /// As for `export_to`.
    unsafe fn export_for(&self, consumer: Option<u64>) -> Result<Export> {
        let buffer = self.0.buffer.get()?;
        if self.is_writable() {
            // SAFETY: the caller's promise.
            unsafe { buffer.follow_reads(consumer) }?;
        }
        // SAFETY: the caller's promise.
        let export = unsafe { buffer.clone().export(consumer) };
        let export = export.map_err(|error| self.memory().blame(error))?;
        let address = export.address + self.0.layout.offset as usize;
        let native = export.native.map(|(buffer, offset)| (buffer, offset + self.0.layout.offset));
        let buffer = Arc::downgrade(buffer);
        let _charge =
            BufferCharge::new(&self.client().live()?.profiler, self.0.info.clone(), buffer);
        Ok(Export { address, native, _charge, _pin: Uninherited::new(export.pin) })
    }

    /// Like [`export`](Self::export), but the address is valid until the buffer is dropped or
    /// deleted, and no longer. So the array never moves again.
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

/// Keeps an array's memory valid and in place, even past a deletion, for code outside the runtime.
/// Device work that this code queued before dropping it is waited for before the memory is reused
/// or the array moves.
pub struct Export {
    address: usize,
    native: Option<(u64, u64)>,
    _charge: Arc<BufferCharge>,
    _pin: Uninherited<Box<dyn Send + Sync>>,
}

impl Export {
    /// The address of the array's first element, for the host if it can see the memory and for
    /// the device otherwise.
    pub fn address(&self) -> usize {
        self.address
    }

    /// On Vulkan, the `VkBuffer` that holds the array, and the offset of its first element.
    pub fn native_buffer(&self) -> Option<(u64, u64)> {
        self.native
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Export({:#x})", self.address)
    }
}
