//! A shader that is being loaded: what it needs of a device, and its code for one.

use std::borrow::Cow;
use std::collections::BTreeSet;

use ebbtide_runtime_core::{Result, ensure};

use super::compiled::Shader;
use super::spirv::corrected::{self, LengthQuery};
use super::spirv::needs::{FULL_SUBGROUPS, needs_of};
use crate::adapter::Adapter;
use crate::shader_features::ZEROES_WORKGROUPS;

/// The optional features that a device must have to run a shader.
pub(crate) struct Needs(BTreeSet<String>);

impl Needs {
    /// Whether the shader's pipelines must ask for subgroups in which every invocation is active.
    pub(crate) fn full_subgroups(&self) -> bool {
        self.0.contains(FULL_SUBGROUPS)
    }
}

impl Shader {
    pub(crate) fn needs(&self) -> Result<Needs> {
        needs_of(&self.words).map(Needs)
    }

    pub(crate) fn length_queries(&self) -> Result<Vec<LengthQuery>> {
        corrected::length_queries(&self.words, &self.layout)
    }

    /// Refuses a device that lacks one of the shader's `needs`, or whose limits the shader passes.
    pub(crate) fn check_device(&self, needs: &Needs, adapter: &Adapter) -> Result<()> {
        let name = &adapter.name;
        let offered = &adapter.shader_features;
        let missing = needs.0.iter().map(String::as_str).filter(|it| !offered.has(it));
        let missing = missing.collect::<Vec<_>>().join(", ");
        ensure!(missing.is_empty(), Compile, "the shader needs {missing}, which {name} lacks");
        let [width, ..] = self.layout.workgroup;
        ensure!(
            !needs.full_subgroups() || width.is_multiple_of(offered.subgroup_size),
            LimitExceeded,
            "with cooperative matrices, the workgroup size in x must be a multiple of the subgroup \
             size; it is {width}, and a subgroup of {name} has {}",
            offered.subgroup_size
        );
        self.layout.check_limits(adapter, false)
    }

    /// The module for a device that can zero workgroup memory, or for one that cannot.
    fn module(&self, device_zeroes: bool) -> &[u32] {
        self.device_zeroed.as_ref().filter(|_| device_zeroes).unwrap_or(&self.words)
    }

    /// The SPIR-V for `adapter`. See Note [Corrected launches] for `is_corrected`.
    pub(crate) fn code_for(&self, adapter: &Adapter, is_corrected: bool) -> Result<Cow<'_, [u32]>> {
        let words = self.module(adapter.shader_features.has(ZEROES_WORKGROUPS));
        if !is_corrected {
            return Ok(words.into());
        }
        self.layout.check_limits(adapter, true)?;
        corrected::rewrite(words, &self.entry, &self.layout).map(Cow::Owned)
    }
}

#[cfg(test)]
mod tests {
    use ebbtide_runtime_core::kernel::Code;

    use super::*;
    use crate::shader::translate::translate;

    #[test]
    fn a_stored_shader_leaves_zeroing_to_just_the_devices_that_can_do_it() {
        let text = "var<workgroup> tile: array<u32, 64>;
            @compute @workgroup_size(4) fn main() { tile[0] = 1; }";
        let shader = translate(&Code::Wgsl(text.into()), None, &Default::default()).unwrap();
        let shader = Shader::from_binary(&shader.to_binary().unwrap()).unwrap();
        for device_zeroes in [false, true] {
            let needs = needs_of(shader.module(device_zeroes)).unwrap();
            assert_eq!(needs.contains(ZEROES_WORKGROUPS), device_zeroes);
        }
    }
}
