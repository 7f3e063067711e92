//! The *glue*: C code that is generated for a kernel, and compiled together with it.
//!
//! It defines the library's symbols, with the macros of `entry.h`. For each kernel there is a
//! [`CFunction`](crate::CFunction) that unpacks the arguments and calls the user's function.
//! `ebbtide_params` is a table with a code for the type of each parameter of each kernel, which
//! this module reads back from the compiled library.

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

/// The symbol of a library's entry with this index.
pub(super) fn symbol(index: usize) -> String {
    if index == 0 { "ebbtide_entry".to_owned() } else { format!("ebbtide_entry{index}") }
}

/// The glue of one library, while it is being written.
pub(super) struct Glue {
    text: String,
    /// The table's contents so far, each followed by a comma.
    codes: String,
    entries: usize,
}

impl Glue {
    pub(super) fn new() -> Self {
        Self {
            text: format!("#line 1 \"<ebbtide>\"\n{}\n", include_str!("entry.h")),
            codes: MARKER.map(|word| format!("{word}, ")).concat(),
            entries: 0,
        }
    }

    /// Adds the renamed `code` of a merged source, and an entry for its `function`.
    pub(super) fn add_merged(&mut self, code: &str, function: &Function) {
        let _ = writeln!(self.text, "#line 1 \"kernel.c\"\n{code}\n");
        self.add_entry(&format!("EBBTIDE_INDIRECT({})", function.name), function);
    }

    /// Adds an entry that calls `function` through the C expression `callee`.
    fn add_entry(&mut self, callee: &str, function: &Function) {
        let entry = self.entries;
        self.entries += 1;
        let mut args = String::new();
        for (index, param) in function.params.iter().enumerate() {
            let alias = format!("ebbtide_t{entry}_{index}");
            let _ = writeln!(self.text, "typedef {};", param.declare(&alias));
            let _ = write!(self.codes, "EBBTIDE_CODE({alias}), ");
            // The first two parameters are `begin` and `end`, which are not among the arguments.
            if let Some(index) = index.checked_sub(2) {
                let _ = write!(args, ", EBBTIDE_ARG({alias}, {index})");
            }
        }
        let call = format!("{callee}(ebbtide_begin, ebbtide_end{args})");
        let _ = writeln!(self.text, "EBBTIDE_ENTRY({}, ({call}))", symbol(entry));
    }

    pub(super) fn finish(self) -> String {
        format!("{}EBBTIDE_TABLE({})\n", self.text, self.codes)
    }
}

/// Returns the glue for a source that is compiled alone.
pub(super) fn alone(function: &Function) -> String {
    let mut glue = Glue::new();
    // The call is direct, since a function that is only `inline` has no address.
    glue.add_entry(&function.name, function);
    glue.finish()
}

/// Reads the signatures of a compiled `library` from its table. `functions` has the name of each
/// entry's function, and the number of its parameters.
pub(super) fn read_signatures(
    library: &[u8],
    functions: &[(&str, usize)],
) -> Result<Vec<Signature>> {
    let table = find_table(library, functions.iter().map(|(_, count)| count).sum())?;
    let mut rest = &table[..];
    let mut signatures = Vec::new();
    for &(name, count) in functions {
        signatures.push(signature(name, &rest[..count])?);
        rest = &rest[count..];
    }
    Ok(signatures)
}

/// Returns the signature of the function `name`. `entry.h` describes the codes of its parameters.
fn signature(name: &str, codes: &[i32]) -> Result<Signature> {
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
        ..0 => Ok(Param::Opaque(code.unsigned_abs() as usize)),
        0 => dtype(code).map(Param::Scalar).ok_or_else(|| {
            error!(
                Compile,
                "parameter {} of `{name}` is not a pointer, a struct or a dtype",
                index + 1
            )
        }),
        1 => Ok(Param::array(dtype(code), Access::ReadWrite)),
        _ => Ok(Param::array(dtype(code), Access::Read)),
    };
    let mut params = codes.iter().enumerate().map(param).collect::<Result<Vec<_>>>()?;
    let is_index = |param| {
        matches!(param, Param::Scalar(it @ (DType::U64 | DType::I64 | DType::U32 | DType::I32))
            if it.size() == size_of::<usize>())
    };
    let hint = if cfg!(windows) { "; on Windows, `long` has only 32 bits" } else { "" };
    ensure!(params.drain(..2).all(is_index), Compile, "`{name}` {}{hint}", scan::MUST_BEGIN);
    Ok(Signature::new(name, params))
}
