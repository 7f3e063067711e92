//! The options that an engine is started with.

use std::time::Duration;

use ebbtide_gc::Settings;
use ebbtide_runtime_core::{Result, ensure};

/// The options of an [`Engine`](crate::Engine).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The most bytes to take from each device's default memory space. The default is all of it.
    pub memory_limit: Option<u64>,
    /// Whether cold buffers move to pinned host memory when a default space runs out.
    pub spill: bool,
    /// Whether slabs grow and shrink by the page, where the driver can do that. The default is yes.
    pub growable_slabs: bool,
    /// How garbage is collected.
    pub gc: Settings,
    /// How long a batch of garbage under the threshold waits for more. The default is 10 ms.
    pub gc_idle_after: Duration,
    /// The most unfinished commands of one stream. A caller that reaches it waits until half have
    /// finished. The default is 1,024.
    pub run_ahead_commands: u64,
    /// The most bytes of buffers whose first use on a stream is unfinished. One command may
    /// exceed it alone. The default is 1 GiB.
    pub run_ahead_bytes: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            memory_limit: None,
            spill: false,
            growable_slabs: true,
            gc: Settings::default(),
            gc_idle_after: Duration::from_millis(10),
            run_ahead_commands: 1024,
            run_ahead_bytes: 1 << 30,
        }
    }
}

impl Options {
    /// Refuses limits of zero, and invalid settings for the collectors.
    pub(crate) fn validate(&self) -> Result<()> {
        let sizes = [
            ("memory_limit", self.memory_limit.unwrap_or(1), "byte"),
            ("run_ahead_commands", self.run_ahead_commands, "command"),
            ("run_ahead_bytes", self.run_ahead_bytes, "byte"),
        ];
        for (name, value, unit) in sizes {
            ensure!(value > 0, InvalidSetting, "{name} is 0; it must be at least 1 {unit}");
        }
        self.gc.validate()
    }
}
