//! The protocol between the processes of a job, on top of a [`Cluster`]'s plain transfers.
//!
//! Note [Agreement]: a transfer hangs or corrupts data unless every process makes the same one. So
//! each exchange starts with an all-gather of a short header of fixed size, in which a process says
//! what it is about to do, or that it has failed, or that it is leaving. Data moves only if all the
//! headers are the same. Every process sees the same headers and so reaches the same decision, and
//! none waits for data that will not come.
//!
//! A process cannot report a failure once the headers have been exchanged. Whatever an exchange
//! needs, such as its scratch buffers, is therefore allocated before that.

use std::slice;

use ebbtide_runtime_core::{Workers, error};
use half::{bf16, f16};

use super::{Cluster, ReduceOp};
use crate::{BoxError, DType, Error, Result};

/// The most bytes that one process contributes to one call of the cluster. Larger arrays go in
/// several pieces, because MPI's counts have 32 bits.
const PIECE: usize = 64 << 20;

/// The size of a header. It holds one byte of state, the length of the data in eight bytes, and
/// then text, padded with zeros: what the process is about to do, or why it has failed.
const HEADER: usize = 256;
/// Where a header's text starts.
const TEXT: usize = 9;
// The states.
const READY: u8 = b'R';
const FAILED: u8 = b'F';
const LEAVING: u8 = b'L';

fn header(state: u8, bytes: usize, text: &str) -> [u8; HEADER] {
    let mut header = [0; HEADER];
    let text = &text[..text.floor_char_boundary(HEADER - TEXT)];
    header[0] = state;
    header[1..TEXT].copy_from_slice(&(bytes as u64).to_le_bytes());
    header[TEXT..][..text.len()].copy_from_slice(text.as_bytes());
    header
}

fn text(header: &[u8]) -> String {
    String::from_utf8_lossy(&header[TEXT..]).trim_end_matches('\0').to_owned()
}

/// A vector of `len` zeros. If the host has no memory for it, this returns an error, which can be
/// passed on to the other processes, and does not abort.
pub(super) fn zeroed<T: Default + Clone>(len: usize) -> Result<Vec<T>> {
    let mut values = crate::readback::try_with_capacity(len)?;
    values.resize(len, T::default());
    Ok(values)
}

/// This process's connection to the others. Only the exchange that is running has access to it; see
/// Note [Order of exchanges] in the `job` module.
pub(super) struct Link {
    /// The cluster, or once the job has ended the reason, with which every later call fails.
    cluster: Result<Box<dyn Cluster>>,
    pub(super) process_index: usize,
    pub(super) process_count: usize,
    workers: Workers,
}

impl Link {
    pub(super) fn new(
        cluster: Box<dyn Cluster>,
        process_index: usize,
        process_count: usize,
        workers: Workers,
    ) -> Self {
        Self { cluster: Ok(cluster), process_index, process_count, workers }
    }

    /// Ends the job for this process by dropping the cluster, and returns `reason`. If the job has
    /// ended already, later calls keep failing with the first reason.
    fn end(&mut self, reason: Error) -> Error {
        if self.cluster.is_ok() {
            let cluster = std::mem::replace(&mut self.cluster, Err(reason.clone()));
            // The cluster's destructor is the user's code. If it panics, the panic hook has
            // reported that, and nothing more can be done.
            let _ = ebbtide_runtime_core::catch_panic(|| drop(cluster));
        }
        reason
    }

    /// Calls a method of the cluster. An error or a panic there ends the job, because this process
    /// can no longer know which transfers the others have made.
    fn call(&mut self, call: impl FnOnce(&mut dyn Cluster) -> Result<(), BoxError>) -> Result<()> {
        let cluster = self.cluster.as_mut().map_err(|reason| reason.clone())?;
        let result = self.workers.run_callback("the cluster", || call(&mut **cluster));
        result.map_err(|cause| self.end(error!(Cluster, "{cause}")))
    }

    /// Gathers the header of every process, and succeeds only if all equal `own` and none reports a
    /// failure or a departure.
    fn compare(&mut self, own: &[u8; HEADER]) -> Result<()> {
        let mut all = vec![0; HEADER * self.process_count];
        self.call(|cluster| cluster.all_gather(own, &mut all))?;
        let first = |wanted: &dyn Fn(&[u8]) -> bool| {
            all.chunks(HEADER).enumerate().find(|(_, header)| wanted(header))
        };
        if let Some((process, _)) = first(&|it| it[0] == LEAVING) {
            return Err(self.end(error!(Cluster, "process {process} has left the job")));
        }
        if let Some((process, theirs)) = first(&|it| it[0] == FAILED) {
            return Err(error!(Cluster, "process {process} failed: {}", text(theirs)));
        }
        first(&|it| it != own).map_or(Ok(()), |(process, theirs)| {
            Err(error!(
                Cluster,
                "process {} called {}, but process {process} called {}; \
                 every process must make the same calls in the same order",
                self.process_index,
                text(own),
                text(theirs)
            ))
        })
    }

    /// Checks that every process is ready to do the same `action`, on data of the same `length` in
    /// bytes, and then returns `own`. If `own` is an error, the other processes are told of it, and
    /// it is returned. See Note [Agreement].
    pub(super) fn agree<T>(
        &mut self,
        action: &str,
        own: Result<T>,
        length: impl FnOnce(&T) -> usize,
    ) -> Result<T> {
        let agreed = self.compare(&match &own {
            Ok(own) => header(READY, length(own), action),
            Err(error) => header(FAILED, 0, &error.to_string()),
        });
        own.and_then(|own| agreed.map(|()| own))
    }

    /// Tells the other processes that this one is leaving, and drops the cluster. This blocks until
    /// each of them starts its next exchange.
    pub(super) fn leave(&mut self) {
        // This always fails, since our own header says that a process is leaving, and ends the job.
        let _ = self.compare(&header(LEAVING, 0, ""));
    }

    /// Allocates the scratch buffer for an [`all_gather`](Self::all_gather) of `bytes` from each
    /// process. It is empty unless the data has to go in pieces.
    pub(super) fn gather_scratch(&self, bytes: usize) -> Result<Vec<u8>> {
        zeroed(if bytes > PIECE { PIECE * self.process_count } else { 0 })
    }

    /// Fills `all` with the `own` bytes of each process. `scratch` must come from
    /// [`gather_scratch`](Self::gather_scratch).
    pub(super) fn all_gather(
        &mut self,
        own: &[u8],
        all: &mut [u8],
        scratch: &mut [u8],
    ) -> Result<()> {
        if (1..=PIECE).contains(&own.len()) {
            return self.call(|cluster| cluster.all_gather(own, all));
        }
        // One call gathers a piece from each process side by side, but in `all` those pieces lie
        // far apart. So they arrive in `scratch`, and are copied to their places.
        for (index, piece) in own.chunks(PIECE).enumerate() {
            let scratch = &mut scratch[..piece.len() * self.process_count];
            self.call(|cluster| cluster.all_gather(piece, scratch))?;
            for (theirs, whole) in scratch.chunks(piece.len()).zip(all.chunks_mut(own.len())) {
                whole[index * PIECE..][..piece.len()].copy_from_slice(theirs);
            }
        }
        Ok(())
    }

    pub(super) fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        data.chunks_mut(PIECE).try_for_each(|it| self.call(|cluster| cluster.broadcast(it, root)))
    }

    /// Allocates the scratch buffer for an [`all_reduce`](Self::all_reduce) of `bytes`. It is empty
    /// except for floats of 16 bits, which a cluster cannot combine, and which are converted to
    /// `f32` in it.
    pub(super) fn reduce_scratch(dtype: DType, bytes: usize) -> Result<Vec<f32>> {
        zeroed(if matches!(dtype, DType::F16 | DType::Bf16) {
            (bytes / 2).min(PIECE / 4)
        } else {
            0
        })
    }

    /// Combines `data` with that of the other processes, in place. `data` must be aligned for
    /// `dtype`, and `scratch` must come from [`reduce_scratch`](Self::reduce_scratch).
    pub(super) fn all_reduce(
        &mut self,
        data: &mut [u8],
        dtype: DType,
        op: ReduceOp,
        scratch: &mut [f32],
    ) -> Result<()> {
        let dtype = match dtype {
            DType::F16 => {
                let narrow = |it| f16::from_f32(it).to_ne_bytes();
                return self.all_reduce_as_f32(
                    data,
                    op,
                    scratch,
                    |it| f16::from_ne_bytes(it).into(),
                    narrow,
                );
            }
            DType::Bf16 => {
                let narrow = |it| bf16::from_f32(it).to_ne_bytes();
                return self.all_reduce_as_f32(
                    data,
                    op,
                    scratch,
                    |it| bf16::from_ne_bytes(it).into(),
                    narrow,
                );
            }
            // Complex numbers are only ever summed, which can be done part by part.
            DType::C64 => DType::F32,
            DType::C128 => DType::F64,
            other => other,
        };
        data.chunks_mut(PIECE)
            .try_for_each(|it| self.call(|cluster| cluster.all_reduce(it, dtype, op)))
    }

    /// Reduces floats of 16 bits, by converting each piece to `f32` in `scratch` and back.
    fn all_reduce_as_f32(
        &mut self,
        data: &mut [u8],
        op: ReduceOp,
        scratch: &mut [f32],
        widen: impl Fn([u8; 2]) -> f32,
        narrow: impl Fn(f32) -> [u8; 2],
    ) -> Result<()> {
        for piece in data.as_chunks_mut().0.chunks_mut(PIECE / 4) {
            let wide = &mut scratch[..piece.len()];
            wide.iter_mut().zip(&*piece).for_each(|(wide, it)| *wide = widen(*it));
            // SAFETY: the slice covers exactly `wide`, which is not used otherwise while the slice
            // is. An `f32` has no padding, and any four bytes are a valid one.
            let bytes =
                unsafe { slice::from_raw_parts_mut(wide.as_mut_ptr().cast(), size_of_val(wide)) };
            self.call(|cluster| cluster.all_reduce(bytes, DType::F32, op))?;
            piece.iter_mut().zip(&*wide).for_each(|(it, wide)| *it = narrow(*wide));
        }
        Ok(())
    }
}
