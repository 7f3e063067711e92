//! A compiled shader, which is not yet tied to any device.

use ebbtide_runtime_core::Result;
use ebbtide_runtime_core::kernel::Signature;

use super::features::FeatureSet;
use super::reflect::Layout;
use crate::adapter::Adapter;

/// Everything that it takes to make a pipeline and to launch it.
pub(crate) struct Shader {
    /// The SPIR-V module.
    pub(crate) words: Vec<u32>,
    /// The name of the entry point, which is also the kernel's name.
    pub(crate) entry: String,
    pub(crate) layout: Layout,
    /// The optional features that a device must have to run it.
    pub(super) needs: FeatureSet,
}

impl Shader {
    pub(crate) fn signature(&self) -> Signature {
        Signature::new(&self.entry, self.layout.params.clone())
    }

    /// Refuses a device that lacks a feature which the shader needs, or whose limits it passes.
    pub(crate) fn check_device(&self, adapter: &Adapter) -> Result<()> {
        self.needs.check(&adapter.name, FeatureSet::offered_by(adapter))?;
        self.layout.check_limits(adapter)
    }
}
