//! What passes between the processes.
//!
//! Note [Agreement]: every exchange starts with an all-gather of a short header: what the process is
//! about to do, or that it has failed, or that it is leaving. Data moves only if all the headers are
//! the same. So each process comes to the same verdict, and none waits for data that will not come.

use std::slice;

use ebbtide_runtime_core::{Workers, error};
use half::{bf16, f16};

use super::{Cluster, ReduceOp};
use crate::{BoxError, DType, Error, Result};

const HEADER: usize = 256;
/// The most bytes from one process in one call. MPI counts in 32 bits.
const PIECE: usize = 64 << 20;

/// The first byte of a header. Then come the count of bytes, and text.
const READY: u8 = b'R';
const FAILED: u8 = b'F';
const LEAVING: u8 = b'L';
const TEXT: usize = 9;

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

pub(super) fn zeroed<T: Default + Clone>(len: usize) -> Result<Vec<T>> {
    let mut values = crate::readback::room_for(len)?;
    values.resize(len, T::default());
    Ok(values)
}

/// The cluster, for whoever has the turn.
pub(super) struct Link {
    /// Or why the job has ended.
    cluster: Result<Box<dyn Cluster>>,
    pub(super) process_index: usize,
    pub(super) process_count: usize,
    workers: Workers,
}

impl Link {
    pub(super) fn new(
        cluster: Box<dyn Cluster>,
        (process_index, process_count): (usize, usize),
        workers: Workers,
    ) -> Self {
        Self { cluster: Ok(cluster), process_index, process_count, workers }
    }

    /// Drops the cluster, unless the job has ended before.
    fn end(&mut self, reason: Error) -> Error {
        if self.cluster.is_ok() {
            let cluster = std::mem::replace(&mut self.cluster, Err(reason.clone()));
            // The panic hook has reported it.
            let _ = ebbtide_runtime_core::catch_panic(|| drop(cluster));
        }
        reason
    }

    fn call(&mut self, call: impl FnOnce(&mut dyn Cluster) -> Result<(), BoxError>) -> Result<()> {
        let cluster = self.cluster.as_mut().map_err(|reason| reason.clone())?;
        let result = self.workers.run_callback("the cluster", || call(&mut **cluster));
        result.map_err(|cause| self.end(error!(Cluster, "{cause}")))
    }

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

    /// Returns `own` if every process has one of the same length, for the same `action`. See Note
    /// [Agreement].
    pub(super) fn agree<T>(&mut self, action: &str, own: Result<(usize, T)>) -> Result<T> {
        let verdict = self.compare(&match &own {
            Ok((bytes, _)) => header(READY, *bytes, action),
            Err(error) => header(FAILED, 0, &error.to_string()),
        });
        own.and_then(|(_, own)| verdict.map(|()| own))
    }

    pub(super) fn leave(&mut self) {
        // It cannot succeed, and whatever it finds ends the job.
        let _ = self.compare(&header(LEAVING, 0, ""));
    }

    /// What an exchange needs is allocated before it is agreed, when the others can still be told.
    pub(super) fn gather_room(&self, bytes: usize) -> Result<Vec<u8>> {
        zeroed(if bytes > PIECE { PIECE * self.process_count } else { 0 })
    }

    /// `room` is what [`gather_room`](Self::gather_room) gave.
    pub(super) fn all_gather(&mut self, own: &[u8], all: &mut [u8], room: &mut [u8]) -> Result<()> {
        if (1..=PIECE).contains(&own.len()) {
            return self.call(|cluster| cluster.all_gather(own, all));
        }
        for (index, piece) in own.chunks(PIECE).enumerate() {
            let room = &mut room[..piece.len() * self.process_count];
            self.call(|cluster| cluster.all_gather(piece, room))?;
            for (theirs, whole) in room.chunks(piece.len()).zip(all.chunks_mut(own.len())) {
                whole[index * PIECE..][..piece.len()].copy_from_slice(theirs);
            }
        }
        Ok(())
    }

    pub(super) fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        data.chunks_mut(PIECE).try_for_each(|it| self.call(|cluster| cluster.broadcast(it, root)))
    }

    /// Like [`gather_room`](Self::gather_room). Numbers of 16 bits are combined in 32.
    pub(super) fn reduce_room(dtype: DType, bytes: usize) -> Result<Vec<f32>> {
        zeroed(if matches!(dtype, DType::F16 | DType::Bf16) {
            (bytes / 2).min(PIECE / 4)
        } else {
            0
        })
    }

    /// `data` is aligned for its dtype, and `room` is what [`reduce_room`](Self::reduce_room) gave.
    pub(super) fn all_reduce(
        &mut self,
        data: &mut [u8],
        (dtype, op): (DType, ReduceOp),
        room: &mut [f32],
    ) -> Result<()> {
        let dtype = match dtype {
            DType::F16 => {
                let narrow = |it| f16::from_f32(it).to_ne_bytes();
                return self.widened(data, op, room, |it| f16::from_ne_bytes(it).into(), narrow);
            }
            DType::Bf16 => {
                let narrow = |it| bf16::from_f32(it).to_ne_bytes();
                return self.widened(data, op, room, |it| bf16::from_ne_bytes(it).into(), narrow);
            }
            DType::C64 => DType::F32,
            DType::C128 => DType::F64,
            other => other,
        };
        data.chunks_mut(PIECE)
            .try_for_each(|it| self.call(|cluster| cluster.all_reduce(it, dtype, op)))
    }

    fn widened(
        &mut self,
        data: &mut [u8],
        op: ReduceOp,
        room: &mut [f32],
        widen: impl Fn([u8; 2]) -> f32,
        narrow: impl Fn(f32) -> [u8; 2],
    ) -> Result<()> {
        for piece in data.as_chunks_mut().0.chunks_mut(PIECE / 4) {
            let wide = &mut room[..piece.len()];
            wide.iter_mut().zip(&*piece).for_each(|(wide, it)| *wide = widen(*it));
            // SAFETY: floats have no padding, and any bytes are floats.
            let bytes =
                unsafe { slice::from_raw_parts_mut(wide.as_mut_ptr().cast(), size_of_val(wide)) };
            self.call(|cluster| cluster.all_reduce(bytes, DType::F32, op))?;
            piece.iter_mut().zip(&*wide).for_each(|(it, wide)| *it = narrow(*wide));
        }
        Ok(())
    }
}
