//! The optional features that a shader needs, and whether a device has them.
//!
//! A shader is compiled without a device, so its needs are stored with it and checked at loading.

use ebbtide_runtime_core::wire::{Reader, Wire, Writer};
use ebbtide_runtime_core::{Result, ensure, error};
use naga::Module;
use naga::valid::{
    Capabilities, ModuleInfo, ShaderStages, SubgroupOperationSet, ValidationFlags, Validator,
};

use crate::adapter::{Adapter, Features};

/// Each feature's name in error messages, and what naga calls it. A feature's index is its bit in a
/// [`FeatureSet`]. Those bits are stored in binaries, so the order must not change.
const FEATURES: [(&str, Capabilities); 5] = [
    ("f64", Capabilities::FLOAT64),
    ("64-bit integers", Capabilities::SHADER_INT64),
    (
        "64-bit atomics",
        Capabilities::SHADER_INT64_ATOMIC_MIN_MAX.union(Capabilities::SHADER_INT64_ATOMIC_ALL_OPS),
    ),
    ("f16", Capabilities::SHADER_FLOAT16),
    ("subgroups", Capabilities::SUBGROUP.union(Capabilities::SUBGROUP_BARRIER)),
];
/// How many bits a [`FeatureSet`] has: one for each feature, followed by Vulkan's eight for the
/// kinds of subgroup operation.
const BITS: usize = FEATURES.len() + 8;

/// A set of optional features, which a shader needs or a device offers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct FeatureSet(u64);

impl FeatureSet {
    /// Validates `module`, whose source is `text`. Returns the fewest features with which it is
    /// valid, and naga's analysis of it.
    ///
    /// naga does not report which features a module uses. So this starts from all of them, and
    /// drops each one without which the module still validates.
    pub(super) fn needed_by(module: &Module, text: &str) -> Result<(Self, ModuleInfo)> {
        if let Ok(info) = Self(0).validator().validate(module) {
            return Ok((Self(0), info));
        }
        let all = Self((1 << BITS) - 1);
        let info = (all.validator().validate(module))
            .map_err(|it| error!(Compile, "{}", it.emit_to_string(text).trim_end()))?;
        let least = (0..BITS).fold(all, |needs, bit| {
            let fewer = Self(needs.0 & !(1 << bit));
            if fewer.validator().validate(module).is_ok() { fewer } else { needs }
        });
        Ok((least, info))
    }

    /// Returns the features that a device has.
    pub(super) fn offered_by(adapter: &Adapter) -> Self {
        let Features { float64, int64, int64_atomics, float16, .. } = adapter.features;
        let operations = u64::from(adapter.subgroup_operations.bits());
        // These are in the order of `FEATURES`.
        let has = [float64, int64, int64_atomics, float16, operations != 0];
        Self(has.into_iter().rfold(operations, |bits, has| bits << 1 | u64::from(has)))
    }

    fn features(self) -> impl Iterator<Item = (&'static str, Capabilities)> {
        (0..).zip(FEATURES).filter(move |(bit, _)| self.0 >> bit & 1 == 1).map(|(_, it)| it)
    }

    fn operations(self) -> SubgroupOperationSet {
        SubgroupOperationSet::from_bits_truncate((self.0 >> FEATURES.len()) as u8)
    }

    /// Returns a validator that allows just these features, and push constants, which every device
    /// has.
    fn validator(self) -> Validator {
        let capabilities = self.features().fold(Capabilities::IMMEDIATES, |all, it| all | it.1);
        let mut validator = Validator::new(ValidationFlags::all(), capabilities);
        validator
            .subgroup_stages(ShaderStages::COMPUTE | ShaderStages::FRAGMENT)
            .subgroup_operations(self.operations());
        validator
    }

    /// Refuses the device called `name`, unless the features that it has `offered` include all of
    /// these.
    pub(super) fn check(self, name: &str, offered: Self) -> Result<()> {
        let missing = Self(self.0 & !offered.0);
        let operations = missing.operations().iter_names();
        let operations = operations.map(|(it, _)| format!("the subgroup operations {it}"));
        let names: Vec<_> = missing.features().map(|it| it.0.into()).chain(operations).collect();
        ensure!(
            missing.0 == 0,
            Compile,
            "the shader needs {}, which {name} lacks",
            names.join(", ")
        );
        Ok(())
    }
}

impl Wire for FeatureSet {
    fn write(&self, out: &mut Writer) {
        out.tag(self.0);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        input.tag("set of features", 1 << BITS).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shader_needs_only_what_it_uses() {
        let lacks = |prefix: &str, element: &str, value: &str| {
            let text = format!(
                "{prefix} @group(0) @binding(0) var<storage, read_write> x: {element};
                 @compute @workgroup_size(4) fn main() {{ x = {value}; }}"
            );
            let module = naga::front::wgsl::parse_str(&text).unwrap();
            let (needs, _) = FeatureSet::needed_by(&module, &text).unwrap();
            needs.check("it", needs).unwrap();
            needs
                .check("it", FeatureSet(0))
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default()
        };
        assert_eq!(lacks("", "u32", "1"), "");
        assert!(lacks("enable f16;", "f16", "1").contains("needs f16, which it lacks"));
        assert!(lacks("", "u64", "1").contains("needs 64-bit integers, which"));
        let summing = lacks("", "u32", "subgroupAdd(x)");
        assert!(summing.contains("subgroups, ") && summing.contains("ARITHMETIC"), "{summing}");
        assert!(!summing.contains("SHUFFLE"), "{summing}");
    }
}
