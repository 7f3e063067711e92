//! Memory, copies and fills.
//!
//! An allocation has two mappings. Callers get one, which faults wherever the host may not touch
//! it. Streams use the other.

use std::ptr;

use libc::{
    MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE,
};

use crate::guard::{Touch, Use};
use crate::pages::Mappings;
use crate::stream::{Op, finish, wait_for};
use crate::world::{INVALID_VALUE, Locked, Status, World, exports, healthy, require, violation};

pub(crate) struct Allocation {
    pub(crate) device: usize,
    pub(crate) pinned: bool,
    pub(crate) backing: usize,
    /// Tells it from earlier ones at its address.
    pub(crate) serial: usize,
    pub(crate) len: usize,
    /// Only a reservation has these.
    pub(crate) mappings: Option<Mappings>,
}

/// Rows of `width` units each.
#[derive(Clone)]
pub(crate) struct Fill {
    pub(crate) address: u64,
    pitch: usize,
    rows: usize,
    unit: Vec<u8>,
    width: usize,
}

impl Fill {
    pub(crate) fn new(
        (address, pitch, rows): (u64, usize, usize),
        unit: &[u8],
        width: usize,
    ) -> Self {
        Self { address, pitch, rows, unit: unit.to_vec(), width }
    }

    /// The bytes from its first to its last.
    pub(crate) fn span(&self) -> usize {
        (self.rows - 1) * self.pitch + self.width * self.unit.len()
    }

    pub(crate) fn shape(&self) -> [usize; 4] {
        [self.pitch, self.rows, self.unit.len(), self.width]
    }
}

pub(crate) fn map(len: usize, protection: i32, sharing: i32) -> Status<usize> {
    let flags = sharing | MAP_ANONYMOUS | MAP_NORESERVE;
    // SAFETY: a new mapping disturbs nothing.
    let address = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
    if address == libc::MAP_FAILED { Err(2) } else { Ok(address as usize) }
}

impl World {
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
            // SAFETY: with an old length of zero, it maps the same pages a second time.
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
            // SAFETY: it is ours, and no work uses it.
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

    /// An access by a stream of the current device.
    pub(crate) fn touch(&self, address: u64, len: usize, how: Use) -> Touch {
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
        Touch::new(base, allocation, offset..offset + len, how)
    }

    pub(crate) fn copy_op(&self, dst: u64, src: u64, len: usize) -> Op {
        let touches = vec![self.touch(src, len, Use::Read), self.touch(dst, len, Use::Write)];
        require!(!touches.iter().all(|it| it.pinned), "a copy within host memory would block");
        require!(src.abs_diff(dst) >= len as u64, "a copy overlaps itself");
        let from = touches[0].backing();
        let to = touches[1].backing();
        let action = move || {
            // SAFETY: the ranges were checked, and cannot be freed while they are in flight.
            unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
            Ok(())
        };
        Op::new(touches, action)
    }

    fn fill(
        &mut self,
        stream: usize,
        rows: (u64, usize, usize),
        unit: &[u8],
        width: usize,
    ) -> Status {
        self.enqueue(stream, self.fill_op(&Fill::new(rows, unit, width)))
    }

    pub(crate) fn fill_op(&self, fill: &Fill) -> Op {
        let Fill { address, pitch, rows, unit, width } = fill.clone();
        require!(
            address.is_multiple_of(unit.len() as u64),
            "a fill at {address:#x} is not aligned"
        );
        require!(pitch >= width * unit.len() && rows > 0, "a fill's rows overlap");
        let touch = self.touch(address, fill.span(), Use::Write);
        require!(!touch.pinned, "a fill of pinned memory may block");
        let first = touch.backing();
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
        Op::new(vec![touch], action)
    }
}

fn free(mut world: Locked, address: u64, pinned: bool) -> Status {
    let Some(allocation) =
        world.allocations.get(&address).filter(|it| it.pinned == pinned && it.mappings.is_none())
    else {
        violation(format_args!("{address:#x} is freed twice, or by the wrong function"))
    };
    let device = allocation.device;
    world.require_current(device, "memory");
    world.require_no_capture();
    let in_flight = world.touches().any(|touch| touch.base == address);
    require!(!in_flight || healthy(device).is_err(), "{address:#x} is freed while in flight");
    world = finish(world, device);
    world.forget_allocation(address);
    healthy(device)
}

exports! {
    fn cuMemAlloc_v2(world, out: *mut u64, len: usize) {
        world.allocate(len, false).map(|address| *out = address)
    }

    fn cuMemHostAlloc(world, out: *mut u64, len: usize, flags: u32) {
        require!(flags == 3, "only portable, mapped pinned memory is modelled");
        world.allocate(len, true).map(|address| *out = address)
    }

    fn cuMemFree_v2(world, address: u64) {
        free(world, address, false)
    }

    fn cuMemFreeHost(world, address: u64) {
        free(world, address, true)
    }

    fn cuMemAllocAsync(world, out: *mut u64, len: usize, stream: usize) {
        world.stream(stream);
        world.allocate(len, false).map(|address| *out = address)
    }

    fn cuMemFreeAsync(world, address: u64, stream: usize) {
        let latest = world.latest(stream);
        free(wait_for(world, &[latest]), address, false)
    }

    fn cuPointerGetAttribute(world, out: *mut u32, attribute: u32, address: u64) {
        let (_, allocation) = world.find(address).ok_or(INVALID_VALUE)?;
        *out = match attribute {
            2 => if allocation.pinned { 1 } else { 2 },
            9 => allocation.device as u32,
            _ => violation(format_args!("pointer attribute {attribute} is not modelled")),
        };
        Ok(())
    }

    fn cuMemcpyAsync(world, dst: u64, src: u64, len: usize, stream: usize) {
        if world.find(src).is_some_and(|(_, it)| !it.pinned && it.device != world.current()) {
            world.count("peer_copies");
        }
        let op = world.copy_op(dst, src, len);
        world.enqueue(stream, op)
    }

    fn cuMemcpyDtoH_v2(world, dst: *mut u8, src: u64, len: usize) {
        let touch = world.touch(src, len, Use::Read);
        let racing = world.touches().any(|other| other.how == Use::Write && other.overlaps(&touch));
        require!(!racing, "the host reads {src:#x} while it is in flight");
        ptr::copy_nonoverlapping(touch.backing() as *const u8, dst, len);
        Ok(())
    }

    fn cuMemsetD8Async(world, dst: u64, value: u8, count: usize, stream: usize) {
        world.fill(stream, (dst, count, 1), &[value], count)
    }

    fn cuMemsetD16Async(world, dst: u64, value: u16, count: usize, stream: usize) {
        world.fill(stream, (dst, 2 * count, 1), &value.to_ne_bytes(), count)
    }

    fn cuMemsetD32Async(world, dst: u64, value: u32, count: usize, stream: usize) {
        world.fill(stream, (dst, 4 * count, 1), &value.to_ne_bytes(), count)
    }

    fn cuMemsetD2D32Async(world, dst: u64, pitch: usize, value: u32, width: usize, rows: usize, stream: usize) {
        world.fill(stream, (dst, pitch, rows), &value.to_ne_bytes(), width)
    }
}
