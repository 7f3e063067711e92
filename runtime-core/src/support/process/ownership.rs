//! Deciding whether a file can be trusted, before code is loaded from it.

/// Whether a file belongs to this process's user, and is not writable by everyone.
#[cfg(unix)]
pub fn owns(file: &std::fs::Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    // SAFETY: `geteuid` has no preconditions and cannot fail.
    file.uid() == unsafe { libc::geteuid() } && file.mode() & 0o002 == 0
}

/// Whether a file belongs to this process's user, which is taken for granted on this system.
#[cfg(not(unix))]
pub fn owns(_file: &std::fs::Metadata) -> bool {
    true
}
