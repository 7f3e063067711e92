//! The signal guard: a patch of NVRTC's import table that keeps NVRTC from changing the program's
//! signal handlers. This is the only place where the backend changes another library.
//!
//! While it parses, NVRTC installs handlers of its own for `SIGINT` and `SIGTERM`, which exit the
//! process. Afterwards it puts the old handlers back with other flags, so that they no longer
//! interrupt system calls. NVRTC has no option that turns this off.
//!
//! NVRTC calls the C library's `signal` through a *slot* of its import table, a word in which the
//! loader stores the function's address. The guard stores there the address of a function that does
//! nothing. That changes NVRTC for all its users in the process, so [`SWITCH`] can turn it off.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::{self, File};
use std::mem;
use std::os::unix::ffi::OsStrExt;

use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::process::{self, ProcessLock};
use elf::ElfStream;
use elf::abi::SHT_RELA;
use elf::endian::NativeEndian;
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};

/// The environment variable that switches the guard off.
const SWITCH: &str = "EBBTIDE_NVRTC_SIGNAL_GUARD";

/// Held while a slot is written. Without it, one thread could make the page read-only just before
/// another writes, or take another's temporary protection for the original one. A forked child can
/// reach this lock, since it may compile for a target without a driver.
static PATCHING: ProcessLock = ProcessLock::new();

/// Whether the user has left the guard on. Fails for a value that is neither true nor false.
pub(super) fn is_switched_on() -> Result<bool> {
    process::is_switched_on(SWITCH)
}

/// Redirects NVRTC's calls of `signal`. Installing the guard again is harmless. If a step fails,
/// NVRTC stays as it is in any other program, and still compiles.
///
/// # Safety
/// `address` must lie in NVRTC, and that library must never be unloaded.
pub(super) unsafe fn install(address: *const c_void) {
    let Some(library) = library_at(address) else { return };
    // SAFETY: the loader keeps a library's name until it is unloaded, which the caller rules out.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(library.dli_fname) }.to_bytes());
    for offset in signal_slots(path).unwrap_or_default() {
        let slot = library.dli_fbase.wrapping_byte_add(offset as usize);
        if library_at(slot).is_some_and(|it| it.dli_fbase == library.dli_fbase) {
            // SAFETY: the slot lies in the library, whose file says that it is a slot of `signal`.
            unsafe { redirect(slot) };
        }
    }
}

/// Takes the place of `signal`. It installs nothing, and says that the signal was being ignored.
extern "C" fn ignore(_signal: c_int, _handler: libc::sighandler_t) -> libc::sighandler_t {
    libc::SIG_IGN
}

/// What the loader knows of the library that `address` lies in, if it lies in one.
fn library_at(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: zeros are a valid `Dl_info`. `dladdr` fills it in, and does not read at `address`.
    unsafe {
        let mut library = mem::zeroed();
        (libc::dladdr(address, &raw mut library) != 0).then_some(library)
    }
}

/// The slots of `signal` in the library at `path`, as offsets from the address where it is loaded.
fn signal_slots(path: &OsStr) -> Option<Vec<u64>> {
    let mut file = ElfStream::<NativeEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    let (symbols, names) = file.dynamic_symbol_table().ok()??;
    let symbol = symbols
        .iter()
        .position(|it| names.get(it.st_name as usize).is_ok_and(|it| it == "signal"))?;
    let mut offsets = Vec::new();
    for section in file.section_headers().clone().iter().filter(|it| it.sh_type == SHT_RELA) {
        let relocations = file.section_data_as_relas(section).ok()?;
        offsets.extend(relocations.filter(|it| it.r_sym as usize == symbol).map(|it| it.r_offset));
    }
    Some(offsets)
}

/// Points `slot` at [`ignore`], and leaves its page with the protection that it had.
///
/// Whether the loader has made the page read-only depends on how the library was linked. If it has
/// not, the page must stay writable, since the loader and the library go on writing to it.
///
/// # Safety
/// `slot` must be a slot of `signal` in a library that stays loaded.
unsafe fn redirect(slot: *mut c_void) {
    let _patching = PATCHING.lock();
    // SAFETY: `sysconf` has no preconditions.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let page = slot.map_addr(|it| it / page_size * page_size);
    // With no `/proc` to ask, the page is left writable, which cannot make the library fault.
    let original = protection_at(slot.addr()).unwrap_or(PROT_READ | PROT_WRITE);
    // SAFETY: the page only gains a permission for a moment, and the lock keeps our other threads
    // from taking it away. (A second copy of this crate in the process has a lock of its own, so
    // two copies must not load one NVRTC with a read-only table at the same moment.)
    // The slot is an aligned word, and `ignore` has the type of `signal`.
    unsafe {
        if libc::mprotect(page, page_size, original | PROT_WRITE) == 0 {
            slot.cast::<*const ()>().write_volatile(ignore as *const ());
            libc::mprotect(page, page_size, original);
        }
    }
}

/// The protection of the page at `address`, as `mprotect` takes it.
fn protection_at(address: usize) -> Option<c_int> {
    // Each line begins like `7f3a1c000000-7f3a1c021000 rw-p`. A file's name need not be UTF-8.
    let maps = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let flags = rest.chars().zip([PROT_READ, PROT_WRITE, PROT_EXEC]);
        let granted = flags.filter(|&(letter, _)| letter != '-').map(|(_, flag)| flag);
        range.contains(&address).then(|| granted.sum())
    })
}
