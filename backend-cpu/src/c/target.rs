//! Targets: the processors that a C kernel can be compiled for.
//!
//! There are two kinds. A *level*, such as `x86-64-v3`, runs on any processor that has its
//! features. The *native* target is exactly this machine's processor, and is named by a hash of its
//! features, so that a binary for it is refused on a processor with other ones.

use std::env::consts::{ARCH, OS};

use ebbtide_runtime_core::support::processor_features;
use ebbtide_runtime_core::{Result, ensure, error};
use sha2::{Digest, Sha256};

/// A target of this machine's architecture.
pub(super) struct Target {
    pub(super) name: String,
    /// The flag that selects this target in the C compiler.
    pub(super) flag: Option<&'static str>,
}

/// A target that many processors can run.
struct Level {
    name: &'static str,
    flag: &'static str,
    /// The features that it adds to the level before it, each with whether this processor has it.
    features: Vec<(&'static str, bool)>,
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use super::Level;

    pub(super) const NATIVE: Option<&str> = Some("-march=native");

    pub(super) fn levels() -> Vec<Level> {
        macro_rules! level {
            ($name:literal: $($feature:tt)*) => {
                Level {
                    name: $name,
                    flag: concat!("-march=", $name),
                    features: vec![$(($feature, is_x86_feature_detected!($feature))),*],
                }
            };
        }
        vec![
            level!("x86-64":),
            level!("x86-64-v2": "cmpxchg16b" "popcnt" "sse3" "ssse3" "sse4.1" "sse4.2"),
            level!("x86-64-v3": "avx" "avx2" "bmi1" "bmi2" "f16c" "fma" "lzcnt" "movbe" "xsave"),
            level!("x86-64-v4": "avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl"),
        ]
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use super::Level;

    pub(super) const NATIVE: Option<&str> = Some("-mcpu=native");

    pub(super) fn levels() -> Vec<Level> {
        vec![Level { name: "armv8-a", flag: "-march=armv8-a", features: Vec::new() }]
    }
}

/// On other architectures processors are not told apart, and kernels are built for the compiler's
/// default one.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod arch {
    pub(super) const NATIVE: Option<&str> = None;

    pub(super) fn levels() -> Vec<super::Level> {
        Vec::new()
    }
}

impl Target {
    /// Returns the target for exactly this machine's processor.
    pub(super) fn native() -> Self {
        // The name is cached, because CPUID is slow in a virtual machine. No thread waits for
        // another to compute it: those that race here all get the same answer.
        static NAME: std::sync::OnceLock<String> = std::sync::OnceLock::new();
        let name = NAME.get().cloned().unwrap_or_else(|| {
            let words = processor_features().into_iter().map(u32::to_le_bytes);
            let hash = words.fold(Sha256::new(), Sha256::chain_update).finalize();
            let name = format!("{ARCH}-{OS}-{:016x}", u64::from_be_bytes(hash.as_chunks().0[0]));
            let _ = NAME.set(name.clone());
            name
        });
        Self { name, flag: arch::NATIVE }
    }

    /// Looks a target up by name. It need not be one that this processor can run.
    pub(super) fn named(name: &str) -> Result<Self> {
        let portable = arch::levels().into_iter();
        let portable = portable.map(|it| Self { name: it.name.to_owned(), flag: Some(it.flag) });
        let mut known: Vec<_> = portable.chain([Self::native()]).collect();
        match known.iter().position(|it| it.name == name) {
            Some(index) => Ok(known.swap_remove(index)),
            None => {
                let known: Vec<_> = known.iter().map(|it| &it.name).collect();
                Err(error!(
                    Unsupported,
                    "the cpu backend has no target {name:?} on this machine; compile for one of {known:?}"
                ))
            }
        }
    }
}

/// Refuses a target whose binaries this processor cannot run.
pub(crate) fn check(name: &str) -> Result<()> {
    Target::named(name)?;
    check_level(name, &arch::levels())
}

/// Refuses the level `name` if this processor lacks one of its features, or one of a lower level's.
/// A name that is not a level passes.
fn check_level(name: &str, levels: &[Level]) -> Result<()> {
    let count = levels.iter().position(|it| it.name == name).map_or(0, |index| index + 1);
    let features = levels[..count].iter().flat_map(|level| &level.features);
    let missing: Vec<_> = features.filter(|(_, has)| !has).map(|(feature, _)| feature).collect();
    ensure!(
        missing.is_empty(),
        Unsupported,
        "{name} needs {missing:?}, which this processor lacks; compile for a lower target"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_needs_its_own_features_and_those_below_it() {
        let level = |name, feature, has| Level { name, flag: "", features: vec![(feature, has)] };
        let levels = [level("v1", "a", true), level("v2", "b", false), level("v3", "c", true)];
        assert!(check_level("v1", &levels).is_ok());
        for name in ["v2", "v3"] {
            assert!(check_level(name, &levels).unwrap_err().to_string().contains(r#"["b"]"#));
        }
    }
}
