//! x

mod execute;
mod host;
mod load;

pub(crate) use self::load::LoadedGraph;
