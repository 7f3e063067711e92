//! The machine's own MPI.

use std::env;
use std::process::Command;
use std::sync::LazyLock;

use crate::shell::has;

pub(crate) const REMEDY: &str = "apt-get install libopenmpi-dev openmpi-bin libclang-dev";

/// Whether the `mpi` crate can be built, and a job started.
pub(crate) fn is_present() -> bool {
    static PRESENT: LazyLock<bool> = LazyLock::new(|| {
        let libraries = Command::new("/sbin/ldconfig").arg("-p").output();
        let has_libclang = env::var_os("LIBCLANG_PATH").is_some()
            || libraries.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains("libclang-"));
        has("mpicc") && has("mpirun") && has_libclang
    });
    *PRESENT
}

/// Cargo's arguments for the whole workspace. Every build of the tests uses these, so that cargo
/// gives each crate the same features and builds it only once.
pub(crate) fn workspace() -> &'static str {
    if is_present() { "--workspace --features ebbtide/mpi" } else { "--workspace" }
}
