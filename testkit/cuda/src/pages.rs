//! Virtual memory: reservations of addresses, physical allocations that have no address, and the
//! mappings that put the one behind the other.
//!
//! A reservation is an [`Allocation`] that streams may use only where it has mappings. Its other
//! pages fault in the streams' own mapping too, so a kernel that strays there ends the process.

use std::collections::BTreeMap;
use std::ops::Range;

use libc::{MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};

use crate::memory::{Allocation, map};
use crate::state::{INVALID_VALUE, State, Status, exports, healthy, require, violation};
use crate::stream::wait_for_device;

/// The bytes of a page.
const GRANULARITY: usize = 2 << 20;
const NOT_SUPPORTED: u32 = 801;

/// What `cuMemCreate` makes. It lasts until its handle is released and it is not mapped.
pub(crate) struct Physical {
    pub(crate) device: usize,
    pub(crate) len: usize,
    released: bool,
    mapped: bool,
}

/// What one call of `cuMemMap` has mapped.
pub(crate) struct Mapping {
    /// The handle of the [`Physical`] that is mapped. A later allocation has a greater handle.
    pub(crate) handle: usize,
    pub(crate) len: usize,
    /// Whether `cuMemSetAccess` has opened the mapping to each device.
    access: [bool; 2],
}

/// A reservation's mappings, by their offsets.
#[derive(Default)]
pub(crate) struct Mappings(BTreeMap<usize, Mapping>);

impl Mappings {
    /// The mappings that include any byte of `range`, with their offsets.
    pub(crate) fn over(&self, range: Range<usize>) -> impl Iterator<Item = (usize, &Mapping)> {
        let before_the_end = self.0.range(..range.end).rev().map(|(&offset, it)| (offset, it));
        before_the_end.take_while(move |(offset, it)| offset + it.len > range.start)
    }

    /// Whether `device` may use every byte of `range`.
    pub(crate) fn allow(&self, range: Range<usize>, device: usize) -> bool {
        let usable = self.over(range.clone()).filter(|(_, it)| it.access[device]);
        let within =
            usable.map(|(offset, it)| range.end.min(offset + it.len) - range.start.max(offset));
        within.sum::<usize>() == range.len()
    }

    /// The offsets of the mappings that make up `range`. Aborts unless it consists of whole
    /// mappings.
    fn exactly(&self, range: Range<usize>) -> Vec<usize> {
        let inside =
            self.0.range(range.clone()).filter(|(offset, it)| *offset + it.len <= range.end);
        let total: usize = inside.clone().map(|(_, it)| it.len).sum();
        require!(total == range.len() && total > 0, "{range:?} is not made of whole mappings");
        inside.map(|(&offset, _)| offset).collect()
    }
}

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: u32,
    id: u32,
}

/// `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    windows_metadata: usize,
    flags: [u8; 8],
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: Location,
    flags: u32,
}

impl State {
    fn device_at(&self, location: &Location) -> usize {
        let is_device = location.kind == 1 && u64::from(location.id) < self.setting("devices");
        require!(is_device, "only the location of a device is modelled");
        location.id as usize
    }

    /// The device that an allocation with these properties would be on.
    fn device_for(&self, it: &Properties) -> Status<usize> {
        let is_plain =
            (it.kind, it.handle_types, it.windows_metadata, it.flags) == (1, 0, 0, [0; 8]);
        require!(is_plain, "only pinned allocations with no handle type or flag are modelled");
        let device = self.device_at(&it.location);
        if self.setting("virtual_memory") == 0 { Err(NOT_SUPPORTED) } else { Ok(device) }
    }

    /// Finds the reservation that holds the `len` bytes at `address`, which must be whole pages.
    /// Returns the reservation's address, the offsets of those bytes in it, and its mappings.
    fn reserved(&mut self, address: u64, len: usize) -> (u64, Range<usize>, &mut Mappings) {
        let whole_pages = (address as usize | len).is_multiple_of(GRANULARITY);
        require!(whole_pages, "{len} bytes at {address:#x} are not whole pages");
        let found = self.allocations.range_mut(..=address).next_back();
        let found = found.and_then(|(&base, it)| {
            let offset = (address - base) as usize;
            let mappings = it.mappings.as_mut().filter(|_| offset + len <= it.len)?;
            Some((base, offset..offset + len, mappings))
        });
        found.unwrap_or_else(|| violation(format_args!("{address:#x} is in no reservation")))
    }

    /// Sets what streams may do with pages of a reservation. `PROT_NONE` also discards their
    /// contents.
    fn protect(&self, base: u64, range: Range<usize>, protection: i32) {
        let first = (self.allocations[&base].backing + range.start) as *mut libc::c_void;
        // SAFETY: the pages are the stand-in's own, and no work uses them.
        let changed = unsafe {
            libc::mprotect(first, range.len(), protection) == 0
                && (protection != PROT_NONE
                    || libc::madvise(first, range.len(), libc::MADV_DONTNEED) == 0)
        };
        require!(changed, "mprotect failed");
    }

    fn physical(&mut self, handle: usize) -> &mut Physical {
        let live = self.physical.get_mut(&handle).filter(|it| !it.released);
        live.unwrap_or_else(|| violation(format_args!("{handle:#x} is no live allocation")))
    }
}

exports! {
    fn cuMemGetAllocationGranularity(state, out: *mut usize, properties: *const Properties, option: u32) {
        require!(option <= 1, "there is no granularity {option}");
        state.device_for(&*properties).map(|_| *out = GRANULARITY)
    }

    fn cuMemAddressReserve(state, out: *mut u64, len: usize, alignment: usize, hint: u64, flags: u64) {
        require!(flags == 0 && hint == 0, "a reservation has flags, or a hint");
        let is_aligned = len > 0 && len.is_multiple_of(GRANULARITY) && [0, GRANULARITY].contains(&alignment);
        require!(is_aligned, "only reservations of whole pages are modelled");
        let device = state.current();
        healthy(device)?;
        if state.setting("refuse_reservations") != 0 {
            return Err(2);
        }
        let backing = map(len, PROT_NONE, MAP_PRIVATE)?;
        let padded = map(len + GRANULARITY, PROT_NONE, MAP_PRIVATE)?;
        let address = padded.next_multiple_of(GRANULARITY);
        libc::munmap(padded as _, address - padded);
        libc::munmap((address + len) as _, padded + GRANULARITY - address);
        let serial = state.new_handle();
        let mappings = Some(Mappings::default());
        let reservation = Allocation { device, pinned: false, backing, serial, len, mappings };
        state.allocations.insert(address as u64, reservation);
        *out = address as u64;
        Ok(())
    }

    fn cuMemAddressFree(state, address: u64, len: usize) {
        let (base, _, mappings) = state.reserved(address, len);
        require!(mappings.0.is_empty(), "a reservation is freed while it has mappings");
        require!(base == address && state.allocations[&base].len == len, "a part of a reservation is freed");
        state.forget_allocation(address);
        Ok(())
    }

    fn cuMemCreate(state, out: *mut usize, len: usize, properties: *const Properties, flags: u64) {
        let device = state.device_for(&*properties)?;
        require!(flags == 0, "an allocation has flags");
        state.require_current(device, "an allocation");
        state.require_no_capture();
        healthy(device)?;
        if len == 0 || !len.is_multiple_of(GRANULARITY) {
            return Err(INVALID_VALUE);
        }
        state.require_room(device, len)?;
        *out = state.new_handle();
        state.physical.insert(*out, Physical { device, len, released: false, mapped: false });
        Ok(())
    }

    fn cuMemRelease(state, handle: usize) {
        let physical = state.physical(handle);
        physical.released = true;
        if !physical.mapped {
            state.physical.remove(&handle);
        }
        Ok(())
    }

    fn cuMemMap(state, address: u64, len: usize, offset: usize, handle: usize, flags: u64) {
        require!(offset == 0 && flags == 0, "a mapping has an offset or flags");
        let physical = state.physical(handle);
        require!(len == physical.len && !physical.mapped, "only one mapping of a whole allocation is modelled");
        physical.mapped = true;
        let (base, range, mappings) = state.reserved(address, len);
        require!(mappings.over(range.clone()).next().is_none(), "{address:#x} is mapped already");
        mappings.0.insert(range.start, Mapping { handle, len, access: [false; 2] });
        state.protect(base, range, PROT_READ | PROT_WRITE);
        state.count("mappings");
        Ok(())
    }

    fn cuMemSetAccess(state, address: u64, len: usize, list: *const Access, count: usize) {
        state.require_no_capture();
        for access in std::slice::from_raw_parts(list, count) {
            require!(access.flags == 3, "only access for reading and writing is modelled");
            let device = state.device_at(&access.location);
            if device != state.current() && state.setting("peer_access") == 0 {
                return Err(NOT_SUPPORTED);
            }
            let (_, range, mappings) = state.reserved(address, len);
            for offset in mappings.exactly(range) {
                mappings.0.get_mut(&offset).expect("it was listed").access[device] = true;
            }
        }
        Ok(())
    }

    fn cuMemUnmap(state, address: u64, len: usize) {
        let (base, range, mappings) = state.reserved(address, len);
        let offsets = mappings.exactly(range.clone());
        let device = state.allocations[&base].device;
        state.require_current(device, "a mapping");
        state.require_no_capture();
        let in_flight = state.uses().any(|used| used.base == base && used.reaches(&range));
        require!(!in_flight || healthy(device).is_err(), "{address:#x} is unmapped while in flight");
        state = wait_for_device(state, device);
        for offset in offsets {
            let (_, _, mappings) = state.reserved(address, len);
            let handle = mappings.0.remove(&offset).expect("it was listed").handle;
            let physical = state.physical.get_mut(&handle).expect("its mapping has kept it");
            physical.mapped = false;
            if physical.released {
                state.physical.remove(&handle);
            }
        }
        state.protect(base, range, PROT_NONE);
        Ok(())
    }
}
