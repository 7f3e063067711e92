//! The aarch64 Linux build, under QEMU's emulation of a single process.

use std::fs;

use anyhow::Result;

use super::{CPU_TESTS, PACKAGES, cargo_for, configure, folder, leave_out, require};
use crate::shell::run_tests;

const TRIPLE: &str = "aarch64-unknown-linux-gnu";
const COMPILER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: &str = "qemu-aarch64";

/// The compiler of the tests' C kernels. It is the cross compiler, which runs outside the emulator
/// and so cannot tell what the "native" processor is.
const KERNEL_COMPILER: &str = r#"
for word do
  shift
  [ "$word" = -mcpu=native ] || set -- "$@" "$word"
done
exec aarch64-linux-gnu-gcc "$@"
"#;

const TOO_SLOW: &str = "it is too slow under emulation";

const LEFT_OUT: &[(&str, &str)] = &[
    ("compiled_c_source_loads_where", "QEMU does not report that a program could not be started"),
    ("an_array_past_four_gibibytes", TOO_SLOW),
    ("peak_memory_is_bounded_on_a_slow_stream", TOO_SLOW),
    ("threads_that_submit_crosswise", TOO_SLOW),
    ("random_graphs_give", TOO_SLOW),
    ("unified_sim::", TOO_SLOW),
    ("discrete_sim::", TOO_SLOW),
];

pub(super) fn test_cpu() -> Result<usize> {
    require(&[COMPILER, EMULATOR], "gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user")?;
    let script = folder().join("aarch64-cc.sh");
    fs::create_dir_all(folder())?;
    fs::write(&script, KERNEL_COMPILER)?;
    let words = format!("test --quiet --no-fail-fast {PACKAGES} {CPU_TESTS}");
    let mut test = cargo_for(TRIPLE, &words)?;
    test.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", COMPILER);
    test.env("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu");
    // The kernel may not know how to start an aarch64 program, so a test's children need this too.
    test.env("EBBTIDE_TEST_RUNNER", EMULATOR);
    // `CC` is set through the runner, so that build scripts do not see it.
    let compiler = format!("CC=sh {}", script.display());
    configure(&mut test, TRIPLE, "runner", &["env", &compiler, EMULATOR]);
    leave_out(test.arg("--"), LEFT_OUT);
    run_tests(&mut test)
}
