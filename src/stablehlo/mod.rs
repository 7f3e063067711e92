//! StableHLO, through PJRT plugins.

use ebbtide_runtime_core::error;

use crate::Result;
use crate::executable::Compiled;

/// A plugin's description of devices.
#[derive(Clone)]
pub(crate) enum PluginTopology {}

/// Reads the payload of a serialized module.
pub(crate) fn read(_payload: &[u8]) -> Result<Box<dyn Compiled>> {
    Err(error!(Unsupported, "it is a StableHLO module, and this build has no PJRT backend"))
}
