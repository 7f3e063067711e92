//! The *glue*: C code that is generated for a kernel, and compiled together with it.
//!
//! It defines two symbols, with the macros of `entry.h`. `ebbtide_entry` is a
//! [`CFunction`](crate::CFunction) that unpacks the arguments and calls the user's function.
//! `ebbtide_params` is a table with a code for the type of each parameter, which this module reads
//! back from the compiled library.

use std::fmt::Write as _;

use ebbtide_runtime_core::kernel::{Access, Param, Signature};
use ebbtide_runtime_core::{DType, Result, ensure, error};

use super::scan::{self, Function};

/// The first words of the table, by which it is found in a library's bytes.
const MARKER: [i32; 4] = [0x7462_6265, 0x3a65_6469, 0x6172_6170, 0x1d2e_736d];

/// Finds the table in the bytes of `library`, and returns its `count` codes.
fn find_table(library: &[u8], count: usize) -> Result<Vec<i32>> {
    let marker = MARKER.map(i32::to_ne_bytes);
    let marker = marker.as_flattened();
    let mut places = library.windows(marker.len() + 4 * count);
    let codes = places.find_map(|place| place.strip_prefix(marker)).ok_or_else(|| {
        error!(Compile, "the C compiler's output has no table of parameters; check the flags")
    })?;
    Ok(codes.as_chunks().0.iter().map(|code| i32::from_ne_bytes(*code)).collect())
}

/// Returns the glue for a kernel's entry function.
pub(super) fn generate(Function { name, params }: &Function) -> String {
    let mut text = format!("#line 1 \"<ebbtide>\"\n{}\n", include_str!("entry.h"));
    let mut codes = MARKER.map(|word| format!("{word}, ")).concat();
    let mut args = String::new();
    for (index, param) in params.iter().enumerate() {
        let alias = format!("ebbtide_t{index}");
        let _ = writeln!(text, "typedef {};", param.declare(&alias));
        let _ = write!(codes, "EBBTIDE_CODE({alias}), ");
        // The first two parameters are `begin` and `end`, which are not among the arguments.
        if let Some(index) = index.checked_sub(2) {
            let _ = write!(args, ", EBBTIDE_ARG({alias}, {index})");
        }
    }
    text + &format!("EBBTIDE_ENTRY(({name}(ebbtide_begin, ebbtide_end{args})), {codes})\n")
}

/// Reads the signature of the function `name`, which has `count` parameters, from the table in a
/// compiled `library`. `entry.h` describes the codes.
pub(super) fn read_signature(library: &[u8], name: &str, count: usize) -> Result<Signature> {
    let codes = find_table(library, count)?;
    let dtype = |code: i32| {
        let size = code as usize & 0xff;
        let family: &[_] = match code >> 8 & 0xf {
            1 => &[DType::Bool],
            2 => &[DType::I8, DType::I16, DType::I32, DType::I64],
            3 => &[DType::U8, DType::U16, DType::U32, DType::U64],
            4 => &[DType::F16, DType::F32, DType::F64],
            5 => &[DType::C64, DType::C128],
            _ => &[],
        };
        family.iter().copied().find(|dtype| dtype.size() == size)
    };
    let param = |(index, &code): (usize, &i32)| match code >> 12 {
        0 => dtype(code).map(Param::Scalar).ok_or_else(|| {
            error!(Compile, "parameter {} of `{name}` is neither a pointer nor a dtype", index + 1)
        }),
        1 => Ok(Param::array(dtype(code), Access::ReadWrite)),
        _ => Ok(Param::array(dtype(code), Access::Read)),
    };
    let mut params = codes.iter().enumerate().map(param).collect::<Result<Vec<_>>>()?;
    let is_index = |param| {
        matches!(param, Param::Scalar(it @ (DType::U64 | DType::I64 | DType::U32 | DType::I32))
            if it.size() == size_of::<usize>())
    };
    ensure!(params.drain(..2).all(is_index), Compile, "`{name}` {}", scan::MUST_BEGIN);
    Ok(Signature::new(name, params))
}
