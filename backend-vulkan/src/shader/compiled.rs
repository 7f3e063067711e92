//! A compiled shader, which is not yet tied to any device.

use ebbtide_runtime_core::kernel::Signature;
use ebbtide_runtime_core::{Result, error};

use super::layout::Layout;

/// Everything that it takes to make a pipeline and to launch it.
pub(crate) struct Shader {
    /// The SPIR-V module.
    pub(super) words: Vec<u32>,
    /// For WGSL or GLSL that uses workgroup memory, a module that leaves the zeroing of that memory
    /// to the device. In `words`, one invocation zeroes all of it while the others wait.
    pub(super) device_zeroed: Option<Vec<u32>>,
    /// The name of the entry point, which is also the kernel's name.
    pub(crate) entry: String,
    pub(crate) layout: Layout,
}

impl Shader {
    pub(crate) fn signature(&self) -> Signature {
        Signature::new(&self.entry, self.layout.params.clone())
    }
}

/// Given the index and the name of each compute entry point, returns the index of the one called
/// `wanted`, or with no name given, of the only one.
pub(super) fn pick_entry<'a>(
    entries: impl Iterator<Item = (usize, &'a str)> + Clone,
    wanted: Option<&str>,
) -> Result<usize> {
    let matching: Vec<_> =
        entries.clone().filter(|(_, it)| wanted.is_none_or(|name| name == *it)).collect();
    if let [(index, _)] = matching[..] {
        return Ok(index);
    }
    let count = matching.len();
    let names: Vec<_> = entries.map(|(_, name)| name).take(20).collect();
    Err(error!(Compile, "{count} compute entry points match; name one of {names:?}"))
}
