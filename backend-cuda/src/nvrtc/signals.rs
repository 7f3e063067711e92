//! Keeping NVRTC away from the program's signals.
//!
//! While it parses, NVRTC has handlers of its own for `SIGINT` and `SIGTERM`, which exit the process.
//! Afterwards it puts the old ones back with other flags, so that they no longer interrupt system
//! calls. It has no option against that, so its import of `signal` is pointed at one that does nothing.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::File;
use std::mem;
use std::os::unix::ffi::OsStrExt;

use elf::ElfStream;
use elf::abi::SHT_RELA;
use elf::endian::NativeEndian;

extern "C" fn ignore(_signal: c_int, _handler: libc::sighandler_t) -> libc::sighandler_t {
    libc::SIG_IGN
}

/// The offsets in the library at `path` where the loader puts the address of `signal`.
fn imports(path: &OsStr) -> Option<Vec<u64>> {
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

/// Where this fails, NVRTC behaves as it does in any other program.
///
/// # Safety
/// `function` is in NVRTC, which stays loaded.
pub(super) unsafe fn disarm(function: *const c_void) {
    // SAFETY: the caller's promise. A slot is written only if it is in the library, whose file says
    // that it holds the address of a function like ours.
    unsafe {
        let mut library = mem::zeroed::<libc::Dl_info>();
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        if libc::dladdr(function, &raw mut library) == 0 {
            return;
        }
        let path = OsStr::from_bytes(CStr::from_ptr(library.dli_fname).to_bytes());
        for offset in imports(path).unwrap_or_default() {
            let slot = library.dli_fbase.wrapping_byte_add(offset as usize);
            let mut around = mem::zeroed::<libc::Dl_info>();
            let inside =
                libc::dladdr(slot, &raw mut around) != 0 && around.dli_fbase == library.dli_fbase;
            let writable = || {
                libc::mprotect(
                    slot.map_addr(|it| it / page * page),
                    page,
                    libc::PROT_READ | libc::PROT_WRITE,
                ) == 0
            };
            if inside && writable() {
                slot.cast::<*const ()>().write_volatile(ignore as *const ());
            }
        }
    }
}
