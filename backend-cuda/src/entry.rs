//! Choosing a source's entry, the kernel to launch, when the user has named none.

use ebbtide_runtime_core::{Result, ensure};

/// Returns the only name in `entries`. If there are several, the error lists the first 20.
pub(crate) fn only_entry(mut entries: Vec<String>) -> Result<String> {
    let count = entries.len();
    ensure!(
        count > 0,
        Compile,
        "the code has no kernel; for a template, name it with its arguments"
    );
    entries.truncate(20);
    ensure!(
        count == 1,
        Compile,
        "the code has {count} kernels; name the entry among: [{}]",
        entries.join(", ")
    );
    Ok(entries.remove(0))
}
