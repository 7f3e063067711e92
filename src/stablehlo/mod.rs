//! StableHLO, through PJRT plugins.
