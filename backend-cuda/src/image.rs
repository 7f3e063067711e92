//! Code in a form that the driver loads. The driver is given no length, so it has to be whole.

use ebbtide_runtime_core::{Result, ensure, error};
use elf::abi::{ELFMAGIC, SHT_NOBITS};
use elf::endian::LittleEndian;
use elf::{ElfBytes, ParseError};

const MAX_IMAGE: usize = 256 << 20;
const EM_CUDA: u16 = 190;
/// The kinds of section from here on are NVIDIA's own, and some take no room in the file.
const SHT_LOPROC: u32 = 0x7000_0000;

fn check_size(form: &str, size: usize) -> Result<()> {
    ensure!(size <= MAX_IMAGE, LimitExceeded, "{form} of {size} bytes; the limit is {MAX_IMAGE}");
    Ok(())
}

pub(crate) fn from_ptx(text: &str) -> Result<Vec<u8>> {
    check_size("PTX", text.len())?;
    // Compilers count the terminator as part of their output.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\0');
    ensure!(!text.contains('\0'), Compile, "the PTX has a zero byte in it");
    // Otherwise the driver might take it for a binary, and follow offsets in it.
    ensure!(
        text.trim_start().starts_with(['.', '/', '#']),
        Compile,
        "this is not PTX, which begins with a `.version` directive"
    );
    Ok([text.as_bytes(), &[0]].concat())
}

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

/// A cubin or PTX, whichever it is.
pub(crate) fn from_either(bytes: &[u8]) -> Result<Vec<u8>> {
    if bytes.starts_with(&ELFMAGIC) {
        from_cubin(bytes)
    } else {
        from_ptx(&String::from_utf8_lossy(bytes))
    }
}
