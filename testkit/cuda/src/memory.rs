//! Allocations, copies and fills.
//!
//! Each allocation has two mappings in this process. Callers get the address of one, which faults
//! wherever the host may not touch the memory: always for device memory, and during a copy for
//! pinned memory (see `guard`). Streams do their work through the other, the *backing*.

use std::ptr;

use libc::{
    MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE,
};

use crate::guard::{MemoryUse, UseKind};
use crate::pages::Mappings;
use crate::state::{INVALID_VALUE, Locked, State, Status, exports, healthy, require, violation};
use crate::stream::{Op, wait_for, wait_for_device};

/// Device memory, pinned memory, or a reservation of addresses.
pub(crate) struct Allocation {
    pub(crate) device: usize,
    pub(crate) pinned: bool,
    /// The address of the mapping that streams use.
    pub(crate) backing: usize,
    /// A number that tells this allocation from earlier ones at the same address.
    pub(crate) serial: usize,
    pub(crate) len: usize,
    /// The pages that are mapped, if this is a reservation.
    pub(crate) mappings: Option<Mappings>,
}

/// A fill of `rows` rows that start `pitch` bytes apart, each with `width` copies of `unit`.
#[derive(Clone)]
pub(crate) struct Fill {
    pub(crate) address: u64,
    pitch: usize,
    rows: usize,
    unit: Vec<u8>,
    width: usize,
}

impl Fill {
    pub(crate) fn rows(address: u64, pitch: usize, rows: usize, unit: &[u8], width: usize) -> Self {
        Self { address, pitch, rows, unit: unit.to_vec(), width }
    }

    /// A fill of `count` units that lie side by side.
    fn contiguous(address: u64, unit: &[u8], count: usize) -> Self {
        Self::rows(address, count * unit.len(), 1, unit, count)
    }

    /// The number of bytes from the fill's first byte to its last, gaps included.
    pub(crate) fn span(&self) -> usize {
        (self.rows - 1) * self.pitch + self.width * self.unit.len()
    }

    /// What an update of a graph's node may not change.
    pub(crate) fn shape(&self) -> [usize; 4] {
        [self.pitch, self.rows, self.unit.len(), self.width]
    }
}

/// Maps `len` bytes of zeros, and returns their address.
pub(crate) fn map(len: usize, protection: i32, sharing: i32) -> Status<usize> {
    let flags = sharing | MAP_ANONYMOUS | MAP_NORESERVE;
    // SAFETY: the kernel picks a free address, so the mapping replaces nothing.
    let address = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
    if address == libc::MAP_FAILED { Err(2) } else { Ok(address as usize) }
}

impl State {
    /// Fails as out of memory if `len` more bytes would take `device` past the setting `memory`.
    pub(crate) fn require_room(&self, device: usize, len: usize) -> Status {
        let ours = self.allocations.values().filter(|it| it.device == device && !it.pinned);
        let plain = ours.filter(|it| it.mappings.is_none()).map(|it| it.len);
        let paged = self.physical.values().filter(|it| it.device == device).map(|it| it.len);
        let total = plain.chain(paged).fold(len, usize::saturating_add);
        if total as u64 > self.setting("memory") { Err(2) } else { Ok(()) }
    }

    fn allocate(&mut self, len: usize, pinned: bool) -> Status<u64> {
        let device = self.current();
        self.require_no_capture();
        healthy(device)?;
        if len == 0 {
            return Err(INVALID_VALUE);
        } else if !pinned {
            self.require_room(device, len)?;
        }
        let backing =
            map(len, PROT_READ | PROT_WRITE, if pinned { MAP_SHARED } else { MAP_PRIVATE })?;
        let address = match pinned {
            // SAFETY: with an old length of zero, `mremap` maps the same pages a second time.
            true => (unsafe { libc::mremap(backing as _, 0, len, libc::MREMAP_MAYMOVE) }) as usize,
            false => map(len, PROT_NONE, MAP_PRIVATE)?,
        };
        require!(address != usize::MAX, "the second mapping of pinned memory failed");
        let serial = self.new_handle();
        self.allocations.insert(
            address as u64,
            Allocation { device, pinned, backing, serial, len, mappings: None },
        );
        Ok(address as u64)
    }

    /// Unmaps an allocation or a reservation that no work uses.
    pub(crate) fn forget_allocation(&mut self, address: u64) {
        let Allocation { backing, len, .. } =
            self.allocations.remove(&address).expect("it is live");
        for mapping in [address as usize, backing] {
            // SAFETY: the stand-in made this mapping, and no work uses it.
            unsafe { libc::munmap(mapping as _, len) };
        }
    }

    /// A number that changes whenever any of the `len` bytes at `address` gets other memory.
    pub(crate) fn serial(&self, address: u64, len: usize) -> usize {
        let (base, allocation) = self.find(address).expect("it was checked");
        let offset = (address - base) as usize;
        let mappings = allocation.mappings.iter().flat_map(|it| it.over(offset..offset + len));
        mappings.map(|(_, it)| it.handle).fold(allocation.serial, usize::max)
    }

    /// The allocation that has memory at `address`, and where it starts.
    pub(crate) fn find(&self, address: u64) -> Option<(u64, &Allocation)> {
        let (&base, allocation) = self.allocations.range(..=address).next_back()?;
        let offset = (address - base) as usize;
        let is_mapped = |it: &Mappings| it.over(offset..offset + 1).next().is_some();
        (offset < allocation.len && allocation.mappings.as_ref().is_none_or(is_mapped))
            .then_some((base, allocation))
    }

    /// Describes a use of `len` bytes at `address` by a stream of the current device. Aborts unless
    /// they lie in one allocation that this device can reach.
    pub(crate) fn memory_use(&self, address: u64, len: usize, how: UseKind) -> MemoryUse {
        let (base, allocation) = self.find(address).unwrap_or_else(|| {
            violation(format_args!(
                "{address:#x} is freed or pageable, so the call would fault or block"
            ))
        });
        let offset = (address - base) as usize;
        let device = self.current();
        require!(
            offset + len <= allocation.len,
            "{len} bytes at {address:#x} pass their allocation"
        );
        if let Some(mappings) = &allocation.mappings {
            let allowed = mappings.allow(offset..offset + len.max(1), device);
            require!(allowed, "device {device} uses pages that are unmapped or closed to it");
        } else {
            let own = allocation.pinned || allocation.device == device;
            let reachable = own || self.reads_peer[device];
            require!(reachable, "device {device} uses its peer's memory without peer access");
        }
        MemoryUse::new(base, allocation, offset..offset + len, how)
    }

    pub(crate) fn copy_op(&self, dst: u64, src: u64, len: usize) -> Op {
        let uses = vec![
            self.memory_use(src, len, UseKind::Read),
            self.memory_use(dst, len, UseKind::Write),
        ];
        require!(!uses.iter().all(|it| it.pinned), "a copy within host memory would block");
        require!(src.abs_diff(dst) >= len as u64, "a copy overlaps itself");
        let from = uses[0].backing();
        let to = uses[1].backing();
        let action = move || {
            // SAFETY: the ranges were checked, and cannot be freed while they are in flight.
            unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
            Ok(())
        };
        let is_upload = uses[0].pinned;
        let mut op = Op::new(uses, action);
        op.is_upload = is_upload;
        op
    }

    fn fill(&mut self, stream: usize, fill: &Fill) -> Status {
        self.enqueue(stream, self.fill_op(fill))
    }

    pub(crate) fn fill_op(&self, fill: &Fill) -> Op {
        let Fill { address, pitch, rows, unit, width } = fill.clone();
        require!(
            address.is_multiple_of(unit.len() as u64),
            "a fill at {address:#x} is not aligned"
        );
        require!(pitch >= width * unit.len() && rows > 0, "a fill's rows overlap");
        let used = self.memory_use(address, fill.span(), UseKind::Write);
        require!(!used.pinned, "a fill of pinned memory may block");
        let first = used.backing();
        let action = move || {
            for row in 0..rows {
                // SAFETY: the range was checked, and cannot be freed while it is in flight.
                let row = unsafe {
                    std::slice::from_raw_parts_mut(
                        (first + row * pitch) as *mut u8,
                        width * unit.len(),
                    )
                };
                match unit[..] {
                    [byte] => row.fill(byte),
                    _ => row.chunks_exact_mut(unit.len()).for_each(|it| it.copy_from_slice(&unit)),
                }
            }
            Ok(())
        };
        Op::new(vec![used], action)
    }
}

/// Frees the allocation at `address`. Like a real driver, it first waits for the whole device.
fn free(mut state: Locked, address: u64, pinned: bool) -> Status {
    let Some(allocation) =
        state.allocations.get(&address).filter(|it| it.pinned == pinned && it.mappings.is_none())
    else {
        violation(format_args!("{address:#x} is freed twice, or by the wrong function"))
    };
    let device = allocation.device;
    state.require_current(device, "memory");
    state.require_no_capture();
    let in_flight = state.uses().any(|used| used.base == address);
    require!(!in_flight || healthy(device).is_err(), "{address:#x} is freed while in flight");
    state = wait_for_device(state, device);
    state.forget_allocation(address);
    healthy(device)
}

exports! {
    fn cuMemAlloc_v2(state, out: *mut u64, len: usize) {
        state.allocate(len, false).map(|address| *out = address)
    }

    fn cuMemHostAlloc(state, out: *mut u64, len: usize, flags: u32) {
        require!(flags == 3, "only portable, mapped pinned memory is modelled");
        state.allocate(len, true).map(|address| *out = address)
    }

    fn cuMemFree_v2(state, address: u64) {
        free(state, address, false)
    }

    fn cuMemFreeHost(state, address: u64) {
        free(state, address, true)
    }

    fn cuMemAllocAsync(state, out: *mut u64, len: usize, stream: usize) {
        state.stream(stream);
        state.allocate(len, false).map(|address| *out = address)
    }

    fn cuMemFreeAsync(state, address: u64, stream: usize) {
        let latest = state.latest(stream);
        free(wait_for(state, &[latest]), address, false)
    }

    fn cuPointerGetAttribute(state, out: *mut u32, attribute: u32, address: u64) {
        let (_, allocation) = state.find(address).ok_or(INVALID_VALUE)?;
        *out = match attribute {
            2 => if allocation.pinned { 1 } else { 2 },
            9 => allocation.device as u32,
            _ => violation(format_args!("pointer attribute {attribute} is not modelled")),
        };
        Ok(())
    }

    fn cuMemcpyAsync(state, dst: u64, src: u64, len: usize, stream: usize) {
        if state.find(src).is_some_and(|(_, it)| !it.pinned && it.device != state.current()) {
            state.count("peer_copies");
        }
        let op = state.copy_op(dst, src, len);
        state.enqueue(stream, op)
    }

    fn cuMemcpyDtoH_v2(state, dst: *mut u8, src: u64, len: usize) {
        let used = state.memory_use(src, len, UseKind::Read);
        let racing = state.uses().any(|other| other.how == UseKind::Write && other.overlaps(&used));
        require!(!racing, "the host reads {src:#x} while it is in flight");
        ptr::copy_nonoverlapping(used.backing() as *const u8, dst, len);
        Ok(())
    }

    fn cuMemsetD8Async(state, dst: u64, value: u8, count: usize, stream: usize) {
        state.fill(stream, &Fill::contiguous(dst, &[value], count))
    }

    fn cuMemsetD16Async(state, dst: u64, value: u16, count: usize, stream: usize) {
        state.fill(stream, &Fill::contiguous(dst, &value.to_ne_bytes(), count))
    }

    fn cuMemsetD32Async(state, dst: u64, value: u32, count: usize, stream: usize) {
        state.fill(stream, &Fill::contiguous(dst, &value.to_ne_bytes(), count))
    }

    fn cuMemsetD2D32Async(state, dst: u64, pitch: usize, value: u32, width: usize, rows: usize, stream: usize) {
        state.count("strided_fills");
        state.fill(stream, &Fill::rows(dst, pitch, rows, &value.to_ne_bytes(), width))
    }
}
