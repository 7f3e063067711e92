//! Learning a kernel's name and parameters from the compiler.
//!
//! No C++ is parsed here, so macros, typedefs and templates all work. NVRTC can tell the mangled
//! name of any expression. `prelude.cuh` defines a template, `probe`, whose arguments are one
//! number for each parameter of a kernel. This module asks for the mangled name of that template,
//! and reads the numbers out of it. The prelude says what their bits mean.

use std::ffi::c_long;
use std::fmt::Write as _;

use cpp_demangle::{DemangleOptions, Symbol};
use ebbtide_runtime_core::kernel::{Access, Param, Signature};
use ebbtide_runtime_core::{DType, Result, ensure, error};

const LONG_IS_WIDE: bool = size_of::<c_long>() == 8;

/// The C++ types that stand for a dtype. The number of each in a parameter's code is its index here
/// plus one, and 0 is any other type.
const ELEMENTS: &[(&str, DType)] = &[
    ("bool", DType::Bool),
    ("signed char", DType::I8),
    ("short", DType::I16),
    ("int", DType::I32),
    ("long", if LONG_IS_WIDE { DType::I64 } else { DType::I32 }),
    ("long long", DType::I64),
    ("unsigned char", DType::U8),
    ("unsigned short", DType::U16),
    ("unsigned", DType::U32),
    ("unsigned long", if LONG_IS_WIDE { DType::U64 } else { DType::U32 }),
    ("unsigned long long", DType::U64),
    ("__half", DType::F16),
    ("__nv_bfloat16", DType::Bf16),
    ("float", DType::F32),
    ("double", DType::F64),
    ("float2", DType::C64),
    ("double2", DType::C128),
];

/// The source to compile: the prelude, the numbers of [`ELEMENTS`], and then the user's `code`.
/// `#line` directives make the compiler's messages use the line numbers of `code`.
pub(super) fn with_prelude(code: &str) -> String {
    let mut text = format!("#line 1 \"<ebbtide>\"\n{}", include_str!("prelude.cuh"));
    text += "namespace ebbtide { namespace detail {\n";
    for (number, (name, _)) in (1..).zip(ELEMENTS) {
        let _ = writeln!(text, "template <> struct element<{name}> : constant<{number}> {{}};");
    }
    text + "} }\n#line 1 \"kernel.cu\"\n" + code.trim_start_matches('\u{feff}') + "\n"
}

/// Two C++ expressions for NVRTC to mangle. The first gives the symbol of the kernel `entry`, and
/// the second the description of its parameters that [`read`] takes.
pub(super) fn name_expressions(entry: &str) -> Result<[String; 2]> {
    let allowed = |it: char| it.is_alphanumeric() || "_:<>, *()-$".contains(it);
    ensure!(
        (1..=4096).contains(&entry.len()) && entry.chars().all(allowed),
        InvalidArgument,
        "the entry must be a kernel's name, like `saxpy` or `blas::saxpy<float>`"
    );
    Ok([
        format!("&{entry}"),
        format!("&ebbtide::detail::probe<decltype(ebbtide::detail::describe(&{entry}))>"),
    ])
}

/// Reads a kernel's signature from `description`, the mangled name of its `probe`. Also returns
/// whether the first parameter is `ebbtide::items`, which the signature leaves out.
pub(super) fn read(entry: &str, description: &str) -> Result<(Signature, bool)> {
    // An `int` argument of a template is mangled as `Li`, its digits, and `E`.
    let number = |text: &str| text.split('E').next()?.parse::<usize>().ok();
    let codes: Option<Vec<_>> = description.split("Li").skip(1).map(number).collect();
    let codes =
        codes.ok_or_else(|| error!(Compile, "NVRTC described `{entry}` as {description}"))?;
    let takes_items = codes.first().is_some_and(|code| code % 4 == 3);
    let param = |code: &usize| {
        let dtype = (code % 256 / 4).checked_sub(1).map(|index| ELEMENTS[index].1);
        // A pointer to `float2` or `double2` is more often a vectorised access than one to complex
        // numbers, so it takes an array of any dtype.
        let pointee = dtype.filter(|dtype| !matches!(dtype, DType::C64 | DType::C128));
        match code % 4 {
            0 => Ok(dtype.map_or(Param::Opaque(code / 256), Param::Scalar)),
            1 => Ok(Param::array(pointee, Access::ReadWrite)),
            2 => Ok(Param::array(pointee, Access::Read)),
            _ => Err(error!(
                Compile,
                "`ebbtide::items` may only be the first parameter of `{entry}`"
            )),
        }
    };
    let params = codes[takes_items.into()..].iter().map(param).collect::<Result<_>>()?;
    Ok((Signature::new(entry, params), takes_items))
}

/// The kernels in `ptx`, which NVRTC has made, by the names that they have in the C++ source.
pub(super) fn entries(ptx: &str) -> Vec<String> {
    let declarations = ptx.lines().filter(|line| line.starts_with('.'));
    let symbols = declarations.filter_map(|line| line.split_once(".entry ")?.1.split('(').next());
    let options = DemangleOptions::new().no_params().no_return_type();
    let name = |symbol: &str| {
        let parsed = Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"));
        let name = parsed.and_then(|parsed| parsed.demangle_with_options(&options).ok());
        name.map_or(symbol.to_owned(), |name| name.replace("(anonymous namespace)::", ""))
    };
    symbols.map(name).collect()
}
