//! Several processes: joining a job that another engine runs, and collectives on arrays.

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

/// The processes of a job, and a way to move bytes between them. With the feature `mpi`, `Mpi` is one.
///
/// A client makes one call at a time, on its own threads, and may be blocked for as long as it takes.
/// Every process makes the same calls with the same lengths, of at most 64 MiB from each. A call that
/// fails has to fail in the other processes too, or end the job.
pub trait Cluster: Send + 'static {
    /// Which process this is, from 0.
    fn process_index(&self) -> usize;

    /// How many processes there are.
    fn process_count(&self) -> usize;

    /// Fills `all` with the `own` of each process, in order.
    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError>;

    /// Overwrites `data` with that of the process `root`.
    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<(), BoxError>;

    /// Combines each element of `data` with those of the other processes, in place. The dtype is an
    /// integer, `F32` or `F64`, and the data is aligned for it.
    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, op: ReduceOp) -> Result<(), BoxError>;

    /// Called once, before any transfer. An engine that shuts down keeps `membership`, so that the
    /// client can leave first.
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
    /// Every one.
    pub const ALL: &[Self] = &[Self::Sum, Self::Product, Self::Min, Self::Max];

    /// `sum`, `product`, `min` or `max`.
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

/// The cluster of a client that has joined none.
struct Alone;

impl Cluster for Alone {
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
