//! The settings that a user gives to [`VulkanDriver::new`](crate::VulkanDriver::new).

use std::sync::Arc;

use crate::instance::Listener;
use crate::probe::Probe;

/// The options of a [`VulkanDriver`](crate::VulkanDriver).
#[derive(Clone)]
#[non_exhaustive]
pub struct VulkanOptions {
    /// Whether software rasterisers, such as lavapipe, count as devices. They do by default.
    pub software: bool,
    /// For tests: treats unified memory like a discrete card's, so that transfers are staged.
    #[doc(hidden)]
    pub force_staging: bool,
    /// For tests: the features for shaders that devices are taken to lack, by Vulkan's names.
    #[doc(hidden)]
    pub hidden_features: Vec<String>,
    /// For tests: rounds the length of each binding up to four bytes, as Mesa's RADV does.
    #[doc(hidden)]
    pub round_bindings: bool,
    /// A function that receives the warnings and errors of Khronos's validation layer. Setting it
    /// turns that layer on, with its synchronization checks.
    ///
    /// The function is called from inside Vulkan commands, so it must neither panic nor use the
    /// runtime.
    pub validation: Option<Listener>,
    /// For tests: the counters that the driver updates, and the switches that it obeys.
    #[doc(hidden)]
    pub probe: Arc<Probe>,
}

impl Default for VulkanOptions {
    fn default() -> Self {
        Self {
            software: true,
            force_staging: false,
            hidden_features: Vec::new(),
            round_bindings: false,
            validation: None,
            probe: Arc::default(),
        }
    }
}
