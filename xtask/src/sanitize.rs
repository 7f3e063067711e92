//! The Rust tests under AddressSanitizer and ThreadSanitizer.

use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::cuda::StandIn;
use crate::pjrt::XlaCpu;
use crate::python::Venv;
use crate::shell::{cargo, root, run_tests, rust_sources, target};
use crate::vulkan::Lavapipe;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Sanitizer {
    Address,
    Thread,
}

impl Sanitizer {
    /// Cargo's words for the tests that `words` choose.
    fn words(self, words: &str) -> String {
        let std = if self == Self::Thread { "-Zbuild-std" } else { "" };
        format!("test {std} --quiet --workspace --no-fail-fast --target host-tuple {words}")
    }

    /// `leaks` names the file in `xtask/leaks` with those that are expected.
    fn run(self, command: &mut Command, leaks: &str) -> Result<usize> {
        let (name, flags) = match self {
            Self::Address => ("address", "-Zsanitizer=address --cfg ebbtide_leak_check"),
            Self::Thread => ("thread", "-Zsanitizer=thread"),
        };
        command.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", flags);
        command.env("CARGO_TARGET_DIR", target().join(name));
        // Tests ask for more memory than there is.
        let options = "allocator_may_return_null=1";
        let known = root().join(format!("xtask/leaks/{leaks}.txt"));
        command.env("ASAN_OPTIONS", options);
        command.env("LSAN_OPTIONS", format!("suppressions={}", known.display()));
        command.env("TSAN_OPTIONS", format!("{options} halt_on_error=1 die_after_fork=0"));
        if self == Self::Thread {
            // The standard library's own locks have to be instrumented too.
            command.env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_sources()?);
        }
        run_tests(command)
    }

    fn check(self) -> Result<usize> {
        let tests = match self {
            Self::Address => "--tests".to_owned(),
            Self::Thread => {
                let slow = "an_array_past_four_gibibytes";
                println!("SKIPPED {slow}: under ThreadSanitizer it outlasts a scenario's deadline");
                format!("--tests -- --skip {slow}")
            }
        };
        let mut passed = self.run(&mut cargo(&self.words(&tests)), "tests")?;
        // ThreadSanitizer cannot see the order within drivers that were not built with it.
        if self == Self::Address {
            let lavapipe = Lavapipe::install()?.context(crate::vulkan::REMEDY)?;
            let mut vulkan = lavapipe.cargo(&self.words("--test vulkan"));
            // What an unloaded driver's globals pointed to would count as leaked.
            vulkan.env("VK_LOADER_DISABLE_DYNAMIC_LIBRARY_UNLOADING", "1");
            passed += self.run(&mut vulkan, "lavapipe")?;
            let stand_in = StandIn::install()?.context(crate::cuda::REMEDY)?;
            let words = self.words("--test cuda -- --test-threads=1");
            passed += self.run(stand_in.provide(&mut cargo(&words)), "tests")?;
            let plugin = XlaCpu::install()?.context(crate::pjrt::REMEDY)?;
            let mut pjrt = cargo(&self.words("--test pjrt -- --skip cuda::"));
            Venv::required()?.provide_ffi_headers(&mut pjrt)?;
            passed += self.run(plugin.provide(&mut pjrt), "tests")?;
        }
        Ok(passed)
    }
}

pub(crate) fn check(only: Option<Sanitizer>) -> Result<()> {
    let all = [("AddressSanitizer", Sanitizer::Address), ("ThreadSanitizer", Sanitizer::Thread)];
    for (name, sanitizer) in all.into_iter().filter(|it| only.is_none_or(|only| only == it.1)) {
        println!("{name}: {} passed", sanitizer.check().context(name)?);
    }
    Ok(())
}
