//! Executables against eager launches.

fn main() {}
