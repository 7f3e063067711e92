//! Checks of the user's PTX and cubins, which turn them into *images*: code that the driver can
//! load.
//!
//! PTX is NVIDIA's assembly language, as text. A cubin is machine code for one architecture, in an
//! ELF file. The driver is given an image with no length, so it would read past the end of PTX with
//! no final zero byte, or of a cubin that has been cut short.

use ebbtide_runtime_core::{Result, ensure, error};
use elf::abi::{ELFMAGIC, SHT_NOBITS};
use elf::endian::LittleEndian;
use elf::{ElfBytes, ParseError};

const MAX_IMAGE: usize = 256 << 20;
/// The ELF machine number of NVIDIA's GPUs.
const EM_CUDA: u16 = 190;
/// Section types from this number on are NVIDIA's own. Some of them take no room in the file, so
/// their bounds are not checked.
const SHT_LOPROC: u32 = 0x7000_0000;

fn check_size(form: &str, size: usize) -> Result<()> {
    ensure!(size <= MAX_IMAGE, LimitExceeded, "{form} of {size} bytes; the limit is {MAX_IMAGE}");
    Ok(())
}

/// Checks that `text` looks like PTX, and returns it with one final zero byte.
pub(crate) fn from_ptx(text: &str) -> Result<Vec<u8>> {
    check_size("PTX", text.len())?;
    // An editor may add a byte order mark, and compilers count the final zero as part of their
    // output.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\0');
    ensure!(!text.contains('\0'), Compile, "the PTX has a zero byte in it");
    // PTX begins with a directive or a comment. The driver might take anything else for a binary,
    // and follow offsets in it.
    ensure!(
        text.trim_start().starts_with(['.', '/', '#']),
        Compile,
        "this is not PTX, which begins with a `.version` directive"
    );
    Ok([text.as_bytes(), &[0]].concat())
}

/// Checks that `bytes` are an ELF file for a GPU whose sections lie within it, and copies them.
pub(crate) fn from_cubin(bytes: &[u8]) -> Result<Vec<u8>> {
    check_size("a cubin", bytes.len())?;
    let parse = || -> Result<u16, ParseError> {
        let file = ElfBytes::<LittleEndian>::minimal_parse(bytes)?;
        for section in file.section_headers().into_iter().flatten() {
            if section.sh_type != SHT_NOBITS && section.sh_type < SHT_LOPROC {
                file.section_data(&section)?;
            }
        }
        Ok(file.ehdr.e_machine)
    };
    let machine = parse().map_err(|cause| error!(Compile, "this is not a whole cubin: {cause}"))?;
    ensure!(machine == EM_CUDA, Compile, "this is not a cubin, but a binary for machine {machine}");
    Ok(bytes.to_vec())
}

/// Checks `bytes` as a cubin if they begin like an ELF file, and otherwise as PTX.
pub(crate) fn from_either(bytes: &[u8]) -> Result<Vec<u8>> {
    if bytes.starts_with(&ELFMAGIC) {
        from_cubin(bytes)
    } else {
        from_ptx(&String::from_utf8_lossy(bytes))
    }
}
