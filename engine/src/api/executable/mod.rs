//! Graphs. The client level hands over a graph as a *schedule*: a list of steps whose memory is
//! given as offsets into numbered *bindings*.
//!
//! `load` cuts a schedule into parts, each of which is a run of steps for the device or for the
//! host. `execute` allocates the bindings, and issues one command for each part. `host` runs the
//! parts for the host, and `drive` the part that has the graph's loops and branches. `segments`
//! and `placement` have what is needed besides for an execution that does not fit on its device.

mod drive;
mod execute;
mod host;
mod library;
mod load;
mod placement;
mod segments;

pub(crate) use self::load::LoadedGraph;
