//! All-reduce, broadcast and all-gather.
//!
//! Each is ordinary work: a copy on the stream, the host's read of that, an exchange that follows the
//! read, and a write on the stream that follows the exchange. The exchange runs even if the read has
//! failed, since the other processes have to hear of that.

use std::sync::Arc;

use ebbtide_runtime_core::{ensure, error};

use super::exchange::Link;
use super::{Job, ReduceOp};
use crate::profile::span;
use crate::{Array, DType, Future, HostArray, MemoryKind, Readback, Result, Stream, ValueType};

#[derive(Clone, Copy)]
enum Collective {
    AllReduce(ReduceOp),
    Broadcast(usize),
    AllGather,
}

impl Collective {
    fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::Broadcast(_) => "broadcast",
            Self::AllGather => "all_gather",
        }
    }

    /// What the processes compare. A long shape may be cut off.
    fn describe(self, of: &ValueType) -> String {
        match self {
            Self::AllReduce(op) => format!("all_reduce ({op}) of {of}"),
            Self::Broadcast(root) => format!("broadcast from {root} of {of}"),
            Self::AllGather => format!("all_gather of {of}"),
        }
    }

    fn check(self, dtype: DType, process_count: usize) -> Result<()> {
        match self {
            Self::AllReduce(op) => {
                let is_complex = matches!(dtype, DType::C64 | DType::C128);
                let defined = dtype != DType::Bool && (op == ReduceOp::Sum || !is_complex);
                ensure!(defined, InvalidArgument, "all_reduce cannot take the {op} of {dtype}");
            }
            Self::Broadcast(root) => ensure!(
                root < process_count,
                InvalidArgument,
                "there is no process {root} to broadcast from; the job has {process_count}"
            ),
            Self::AllGather => {}
        }
        Ok(())
    }

    fn exchange(
        self,
        link: &mut Link,
        action: &str,
        own: Result<(Readback<u8>, ValueType)>,
    ) -> Result<HostArray> {
        let prepared = own.and_then(|(reading, result)| {
            // The user has not seen a failure yet, though the other processes are told of it.
            reading.future().peek()?;
            let own = reading.wait()?;
            let dtype = result.dtype();
            let rooms = match self {
                Self::AllReduce(_) => (Vec::new(), Link::reduce_room(dtype, own.len())?),
                Self::Broadcast(_) => (Vec::new(), Vec::new()),
                Self::AllGather => (link.gather_room(own.len())?, Vec::new()),
            };
            Ok((own.len(), (own, rooms, HostArray::filled(result, |_| Ok(()))?)))
        });
        let (own, (mut pieces, mut wide), mut result) = link.agree(action, prepared)?;
        let dtype = result.value_type().dtype();
        result.refill(|bytes| match self {
            Self::AllReduce(op) => {
                bytes.copy_from_slice(&own);
                link.all_reduce(bytes, (dtype, op), &mut wide)
            }
            Self::Broadcast(root) => {
                bytes.copy_from_slice(&own);
                link.broadcast(bytes, root)
            }
            Self::AllGather => link.all_gather(&own, bytes, &mut pieces),
        })?;
        Ok(result)
    }
}

impl Stream {
    /// Combines each element of `array` with those of the other processes, in place.
    ///
    /// Every process of the [job](crate::ClientBuilder::cluster) makes the same collective calls, in
    /// the same order, on arrays of the same dtype and shape. Where one does not, or its call or its
    /// array has failed, or it has left, the result fails in all of them. With no job, a client is the
    /// only process of its own.
    ///
    /// Complex numbers can only be summed, and bools not combined at all.
    pub fn all_reduce(&self, array: &Array, op: ReduceOp) -> Result<Future> {
        self.collective(Collective::AllReduce(op), array, Ok(array))
    }

    /// Overwrites `array` with that of the process `root`. See [`all_reduce`](Self::all_reduce).
    pub fn broadcast(&self, array: &Array, root: usize) -> Result<Future> {
        self.collective(Collective::Broadcast(root), array, Ok(array))
    }

    /// A new array with the `array` of each process along a new leading axis. See
    /// [`all_reduce`](Self::all_reduce).
    #[track_caller]
    pub fn all_gather(&self, array: &Array) -> Result<Array> {
        let shape = [&[self.client().process_count()], array.shape()].concat();
        let all = self.empty_of(array.dtype(), shape);
        self.collective(Collective::AllGather, array, all.as_ref().map_err(Clone::clone))?;
        all
    }

    /// Takes the turn of a collective that a binding has refused, and tells the other processes why.
    #[doc(hidden)]
    pub fn refuse_collective(&self, reason: &str) -> Result<()> {
        let error = Err::<(usize, ()), _>(error!(InvalidArgument, "{reason}"));
        self.job()?.queue(&Future::ready(), |link| link.agree("", error)).map(drop)
    }

    fn job(&self) -> Result<&Job> {
        let job = &self.client().live()?.job;
        match job.get() {
            Some(job) => Ok(job),
            None => Job::alone().map(|alone| job.get_or_init(|| alone)),
        }
    }

    fn collective(&self, kind: Collective, src: &Array, dst: Result<&Array>) -> Result<Future> {
        let job = self.job()?;
        let bytes = src.size_in_bytes() as u64;
        let _span = span!("transfer", kind = kind.name(), bytes);
        let started = dst.and_then(|dst| {
            kind.check(src.dtype(), job.process_count)?;
            self.local(src)?;
            let to = self.destination(dst)?;
            // A read of `src` itself would follow its last write, and not all the stream's earlier work.
            let staging = self.with_memory(MemoryKind::PinnedHost).unwrap_or_else(|_| self.clone());
            let reading = staging.copy_of(src)?.read_later()?;
            let inputs = reading.future().clone();
            Ok(((to, dst.traceback(), inputs), (reading, dst.layout().value_type.clone())))
        });
        // A refused call takes its turn too, or the other processes would pair theirs with the next.
        let (ours, own) = match started {
            Ok((ours, own)) => (Ok(ours), Ok(own)),
            Err(error) => (Err(error.clone()), Err(error)),
        };
        let inputs = ours.as_ref().map_or(Future::ready(), |(.., inputs)| inputs.clone());
        let action = kind.describe(&src.layout().value_type);
        let pending = job.queue(&inputs, move |link| kind.exchange(link, &action, own));
        let (to, site, _) = ours?;
        let pending = pending?;
        let exchanged = pending.future.clone();
        let source = Arc::new(move || pending.take());
        // SAFETY: the span is a writable array of this device, and the result has its type.
        let write = || unsafe { self.backend()?.write_later(to, &exchanged, source) };
        let written = self.issue(kind.name(), Some(bytes), || site.charge(write));
        // The others get a result that this process will lack, so it cannot go on with them.
        if written.is_err() && job.process_count > 1 {
            job.leave();
        }
        written
    }
}
