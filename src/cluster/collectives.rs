//! The collectives: all-reduce, broadcast and all-gather.
//!
//! A collective is made of four ordinary steps, so that drops, hazards and moves treat it like any
//! other work:
//!
//! 1. The stream copies the array to a staging array.
//! 2. The host reads that copy.
//! 3. A worker exchanges the bytes with the other processes, in the job's queue.
//! 4. The stream writes the result to the destination, once the exchange has ended.
//!
//! The exchange runs even if an earlier step has failed, because the other processes have to be
//! told.

use std::sync::Arc;

use ebbtide_runtime_core::client::Span;
use ebbtide_runtime_core::{ensure, error};

use super::exchange::Link;
use super::{Job, ReduceOp};
use crate::profile::span;
use crate::{
    Array, DType, Future, HostArray, MemoryKind, Readback, Result, Stream, Traceback, ValueType,
};

#[derive(Clone, Copy)]
enum Collective {
    AllReduce(ReduceOp),
    /// The number is the index of the process that sends.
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

    /// The text that the processes compare, to check that they have made the same call. A header
    /// has limited room, so the end of a very long shape may be cut off.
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
                // The other dtypes of one byte are bool, the 8-bit floats and the 4-bit integers.
                let has_arithmetic = dtype.size() > 1 || matches!(dtype, DType::I8 | DType::U8);
                let defined = has_arithmetic && (op == ReduceOp::Sum || !is_complex);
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

    /// Runs on a worker, once the read of `own` has ended, and returns what to write back.
    fn exchange(
        self,
        link: &mut Link,
        action: &str,
        own: Result<Contribution>,
    ) -> Result<HostArray> {
        let prepared = own.and_then(|own| self.prepare(link, own));
        let Buffers { own, mut gather_scratch, mut reduce_scratch, mut result } =
            link.agree(action, prepared, |it| it.own.len())?;
        let dtype = result.value_type().dtype();
        result.refill(|bytes| match self {
            Self::AllReduce(op) => {
                bytes.copy_from_slice(&own);
                link.all_reduce(bytes, dtype, op, &mut reduce_scratch)
            }
            Self::Broadcast(root) => {
                bytes.copy_from_slice(&own);
                link.broadcast(bytes, root)
            }
            Self::AllGather => link.all_gather(&own, bytes, &mut gather_scratch),
        })?;
        Ok(result)
    }

    /// Does all that can fail in this process alone, while the others can still be told.
    fn prepare(self, link: &Link, contribution: Contribution) -> Result<Buffers> {
        let Contribution { reading, result_type } = contribution;
        // A wait would mark a failure as seen, and `synchronize` would then not report it. The user
        // has not seen it yet, so peek first.
        reading.future().peek()?;
        let own = reading.wait()?;
        let gather_scratch = match self {
            Self::AllGather => link.gather_scratch(own.len())?,
            _ => Vec::new(),
        };
        let reduce_scratch = match self {
            Self::AllReduce(_) => Link::reduce_scratch(result_type.dtype(), own.len())?,
            _ => Vec::new(),
        };
        let result = HostArray::filled(result_type, |_| Ok(()))?;
        Ok(Buffers { own, gather_scratch, reduce_scratch, result })
    }
}

/// What this process brings to a collective.
struct Contribution {
    /// The array's bytes, on their way to the host.
    reading: Readback<u8>,
    result_type: ValueType,
}

/// The host memory of one exchange.
struct Buffers {
    own: Vec<u8>,
    gather_scratch: Vec<u8>,
    reduce_scratch: Vec<f32>,
    result: HostArray,
}

/// Where the result of a collective goes.
struct Destination<'a> {
    span: Span<'a>,
    /// The call site that is charged for the write's staging memory.
    site: &'a Traceback,
}

impl Stream {
    /// Combines each element of `array` with the corresponding elements of the other processes, in
    /// place.
    ///
    /// Every process of the [job](crate::ClientBuilder::cluster) must make the same collective
    /// calls, in the same order, on arrays of the same dtype and shape. The collective fails in all
    /// of them if one makes a different call, has its call refused, passes an array that has
    /// failed, or has left the job. A client that was built without a cluster acts as a job of one
    /// process.
    ///
    /// Complex numbers can only be summed, and bools cannot be combined at all.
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

    /// For a language binding that has rejected the arguments of a collective. It queues an
    /// exchange in that collective's place, which fails the other processes' calls with `reason`.
    #[doc(hidden)]
    pub fn refuse_collective(&self, reason: &str) -> Result<()> {
        let error = Err::<(), _>(error!(InvalidArgument, "{reason}"));
        self.job()?.queue(&Future::ready(), |link| link.agree("", error, |()| 0)).map(drop)
    }

    /// The client's job. A client that has none gets a job of one process here.
    fn job(&self) -> Result<&Job> {
        let job = &self.client().live()?.job;
        match job.get() {
            Some(job) => Ok(job),
            None => Job::single_process().map(|new| job.get_or_init(|| new)),
        }
    }

    /// Issues a collective from `src` to `dst`, which is an error if it could not be allocated.
    fn collective(&self, kind: Collective, src: &Array, dst: Result<&Array>) -> Result<Future> {
        let job = self.job()?;
        let bytes = src.size_in_bytes() as u64;
        let _span = span!("transfer", kind = kind.name(), bytes);
        let started = dst.and_then(|dst| {
            kind.check(src.dtype(), job.process_count)?;
            self.local(src)?;
            let destination = Destination { span: self.destination(dst)?, site: dst.traceback() };
            // A direct read of `src` would wait only for its last write. The copy also waits for
            // the stream's other earlier work, which may write to `src` through an export.
            let staging = self.with_memory(MemoryKind::PinnedHost).unwrap_or_else(|_| self.clone());
            let reading = staging.copy_of(src)?.read_later()?;
            let result_type = dst.layout().value_type.clone();
            Ok((destination, Contribution { reading, result_type }))
        });
        // A refused call is queued too, as an exchange that reports the error. Otherwise the other
        // processes would pair their call with this process's next one.
        let (destination, own) = match started {
            Ok((destination, own)) => (Ok(destination), Ok(own)),
            Err(error) => (Err(error.clone()), Err(error)),
        };
        let inputs = own.as_ref().map_or(Future::ready(), |own| own.reading.future().clone());
        let action = kind.describe(&src.layout().value_type);
        let pending = job.queue(&inputs, move |link| kind.exchange(link, &action, own));
        let Destination { span, site } = destination?;
        let pending = pending?;
        let exchanged = pending.future.clone();
        let source = Arc::new(move || pending.take());
        // SAFETY: `Stream::destination` has checked that the span is a writable array of this
        // device. The exchange gives a result of that array's type, and so of the span's size.
        let write = || unsafe { self.backend()?.write_later(span, &exchanged, source) };
        let written = self.issue(kind.name(), Some(bytes), || site.charge(write));
        // The exchange is queued and will succeed in the other processes, but this one will not
        // have the result. It must leave, or they would go on as if all had the same data.
        if written.is_err() && job.process_count > 1 {
            job.leave();
        }
        written
    }
}
