//! The patch of NVRTC's import table: what it changes in the process, and its switch.
//!
//! Each test runs in a process of its own. It first loads the library as any other program would,
//! then lets Ebbtide find the same library, and compares the two states.
#![cfg(target_os = "linux")]

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ops::Range;
use std::process::Command;
use std::{env, fs, ptr, thread};

use ebbtide::ErrorKind;
use ebbtide_backend_cuda::Nvrtc;
use ebbtide_testkit::{alone, assert_fails};

use crate::kernels::PLAIN;

const SWITCH: &str = "EBBTIDE_NVRTC_SIGNAL_GUARD";
const LIBRARY: &str = "libnvrtc.so.13";
/// Every system's page size is a multiple of this.
const PAGE: usize = 4096;

/// The library's mappings, in the order of their addresses, with permissions such as `r--p`.
fn mappings() -> Vec<(Range<usize>, String)> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let parse = |line: &str| {
        let words: Vec<_> = line.split([' ', '-']).take(2).collect();
        let address = |index: usize| usize::from_str_radix(words[index], 16).unwrap();
        (address(0)..address(1), line.split(' ').nth(1).unwrap().to_owned())
    };
    maps.lines().filter(|line| line.ends_with(LIBRARY)).map(parse).collect()
}

/// The permissions of each page of the library. `mprotect` may split a mapping for good, so whole
/// mappings cannot be compared.
fn protections() -> BTreeMap<usize, String> {
    let pages = |(range, permissions): (Range<usize>, String)| {
        range.step_by(PAGE).map(move |page| (page, permissions.clone()))
    };
    mappings().into_iter().flat_map(pages).collect()
}

/// A library that has been loaded without Ebbtide.
struct Unpatched {
    protections: BTreeMap<usize, String>,
    /// The address of the C library's `signal`.
    signal: usize,
    /// The address of the word of the import table that holds `signal`.
    slot: usize,
}

impl Unpatched {
    fn load(path: &str) -> Self {
        let path = CString::new(path).unwrap();
        // SAFETY: the library is NVRTC or this file's stub. `RTLD_NOW` fills in every slot at once.
        let signal = unsafe {
            assert!(!libc::dlopen(path.as_ptr(), libc::RTLD_NOW).is_null());
            libc::dlsym(libc::RTLD_DEFAULT, c"signal".as_ptr()).addr()
        };
        // The last two mappings hold the data that the loader fills in.
        let data = mappings().into_iter().rev().take(2);
        let mut words = data.flat_map(|(range, _)| range.step_by(size_of::<usize>()));
        let slot = words.find(|&address| word_at(address) == signal).expect("it imports `signal`");
        Self { protections: protections(), signal, slot }
    }

    fn load_real() -> Self {
        Self::load(&format!("{}/nvidia/cu13/lib/{LIBRARY}", env::var("EBBTIDE_NVRTC").unwrap()))
    }

    fn is_slot_untouched(&self) -> bool {
        word_at(self.slot) == self.signal
    }

    #[track_caller]
    fn assert_same_protections(&self) {
        let now = protections();
        let changed = self.protections.iter().find(|&(page, old)| now.get(page) != Some(old));
        assert_eq!(changed, None, "a page has lost this protection");
    }
}

/// Reads a word of the library's data.
fn word_at(address: usize) -> usize {
    // SAFETY: the callers pass aligned addresses in readable mappings of a library that stays
    // loaded.
    unsafe { ptr::with_exposed_provenance::<usize>(address).read_volatile() }
}

#[test]
fn the_real_nvrtc_is_patched_and_keeps_the_protection_of_every_page() {
    alone(&[(SWITCH, "")], || {
        let library = Unpatched::load_real();
        let nvrtc = Nvrtc::find(13, 90)?;
        assert!(!library.is_slot_untouched());
        library.assert_same_protections();
        nvrtc.compile(PLAIN, None, &[], 90).map(drop)
    });
}

/// Builds a library with NVRTC's functions, whose import table the loader makes read-only. The
/// import table of NVIDIA's NVRTC 13.0 stays writable, so that library cannot show this case.
fn build_stub_with_a_read_only_table(folder: &std::path::Path) {
    let mut code = "
        #include <signal.h>
        int nvrtcVersion(int *major, int *minor) { *major = 13, *minor = 0; return 0; }
        int nvrtcGetNumSupportedArchs(int *count) { *count = 1; return 0; }
        int nvrtcGetSupportedArchs(int *list) { *list = 90; return 0; }
        int nvrtcCompileProgram(void) { signal(SIGINT, SIG_DFL); return 1; }
        "
    .to_owned();
    let unused = "CreateProgram DestroyProgram AddNameExpression GetLoweredName GetErrorString \
        GetProgramLogSize GetProgramLog GetPTXSize GetPTX GetCUBINSize GetCUBIN";
    code.extend(unused.split(' ').map(|name| format!("void nvrtc{name}(void) {{}}\n")));
    fs::write(folder.join("stub.c"), code).unwrap();
    let flags = ["-shared", "-fPIC", "-Wl,-z,relro,-z,now", "-o", LIBRARY, "stub.c"];
    assert!(Command::new("cc").args(flags).current_dir(folder).status().unwrap().success());
}

#[test]
fn a_read_only_import_table_is_read_only_again_even_if_threads_patch_it_at_once() {
    let folder = tempfile::tempdir().unwrap();
    build_stub_with_a_read_only_table(folder.path());
    let stub = folder.path().join(LIBRARY);
    alone(&[(SWITCH, "on"), ("EBBTIDE_NVRTC", stub.to_str().unwrap())], || {
        let library = Unpatched::load(&env::var("EBBTIDE_NVRTC").unwrap());
        assert_eq!(library.protections[&(library.slot / PAGE * PAGE)], "r--p");
        let find_often = || (0..200).try_for_each(|_| Nvrtc::find(13, 90).map(drop));
        let threads = [(); 4].map(|()| thread::spawn(find_often));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
        assert!(!library.is_slot_untouched());
        library.assert_same_protections();
        Ok(())
    });
}

#[test]
fn with_the_switch_off_the_import_table_is_untouched() {
    alone(&[(SWITCH, "off")], || {
        let library = Unpatched::load_real();
        Nvrtc::find(13, 90)?.compile(PLAIN, None, &[], 90)?;
        assert!(library.is_slot_untouched());
        library.assert_same_protections();
        Ok(())
    });
}

#[test]
fn a_nonsensical_switch_is_an_error_that_names_it() {
    alone(&[(SWITCH, "perhaps")], || {
        assert_fails(Nvrtc::find(13, 90), ErrorKind::InvalidSetting, SWITCH);
        Ok(())
    });
}
