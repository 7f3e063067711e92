//! Any PJRT plugin as a client.
