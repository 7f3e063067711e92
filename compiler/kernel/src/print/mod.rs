//! The printers. They spell the IR's instructions and add no meaning of their own.

mod c;
mod spirv;
mod text;

pub(crate) use c::{C, CUDA, MULTIPLY_FLAG};
pub(crate) use spirv::spirv;

/// The most characters of a kernel's name that its entry keeps.
const MAX_NAME: usize = 64;

/// Makes an identifier from any text. Its ending keeps it apart from keywords and from the
/// functions of the C library.
pub(crate) fn entry_name(name: &str) -> String {
    let start = name.trim_start_matches(|it: char| !it.is_ascii_alphabetic());
    let start: String = start.chars().take(MAX_NAME).collect();
    let words = start.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    words.chain(["kernel"]).collect::<Vec<_>>().join("_")
}
