//! Jobs of several processes, and collectives on arrays between them.
//!
//! Ebbtide starts no processes. Something else does, usually MPI, and gives each client a
//! [`Cluster`], through which it can move bytes to the others. An *exchange* is one round of
//! communication in which all the processes take part: joining the job, one collective, or leaving.
//!
//! | File | Job |
//! |---|---|
//! | `job` | Runs a client's exchanges one at a time, in the order of the calls |
//! | `exchange` | The protocol: the processes agree on what to do, and then move the data |
//! | `device_table` | The exchange that joins a job, in which each process describes its devices |
//! | `collectives` | All-reduce, broadcast and all-gather, as work on a stream |
//! | `mpi` | The `Cluster` over MPI |

mod collectives;
mod device_table;
mod exchange;
mod job;
#[cfg(feature = "mpi")]
mod mpi;

use std::fmt;

pub(crate) use self::device_table::DeviceTable;
pub(crate) use self::job::Job;
pub use self::job::Membership;
#[cfg(feature = "mpi")]
pub use self::mpi::Mpi;
use crate::{BoxError, DType};

/// The processes of a job, and a way to move bytes between them. With the cargo feature `mpi`, the
/// type `Mpi` implements it.
///
/// A client calls one method at a time, on threads of its own, and a call may block for as long as
/// it needs. Every process makes the same calls with the same lengths, and contributes at most 64
/// MiB to each. If a call fails in one process, it has to fail in the others too, or else end the
/// whole job.
pub trait Cluster: Send + 'static {
    /// Which process this is, counted from 0.
    fn process_index(&self) -> usize;

    /// How many processes there are.
    fn process_count(&self) -> usize;

    /// Fills `all` with the `own` bytes of each process, in the order of the processes.
    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError>;

    /// Overwrites `data` with that of the process `root`.
    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<(), BoxError>;

    /// Combines each element of `data` with the corresponding elements of the other processes, in
    /// place. The dtype is an integer, `F32` or `F64`, and `data` is aligned for it.
    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, op: ReduceOp) -> Result<(), BoxError>;

    /// Called once, before any transfer. An implementation that has to shut down at some point, as
    /// MPI does, should keep `membership`, so that it can make the client leave the job first.
    fn joining(&mut self, membership: Membership) {
        drop(membership);
    }
}

/// How an all-reduce combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
}

impl ReduceOp {
    /// Every operation.
    pub const ALL: &[Self] = &[Self::Sum, Self::Product, Self::Min, Self::Max];

    /// The name of the operation: `sum`, `product`, `min` or `max`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The cluster of a client that was built without one: a job whose only process is this one.
struct SingleProcess;

impl Cluster for SingleProcess {
    fn process_index(&self) -> usize {
        0
    }

    fn process_count(&self) -> usize {
        1
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        all.copy_from_slice(own);
        Ok(())
    }

    fn broadcast(&mut self, _: &mut [u8], _: usize) -> Result<(), BoxError> {
        Ok(())
    }

    fn all_reduce(&mut self, _: &mut [u8], _: DType, _: ReduceOp) -> Result<(), BoxError> {
        Ok(())
    }
}
