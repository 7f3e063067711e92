//! Provides streams and writable buffers on top of a plugin, which has neither.
//!
//! All work on a stream goes through [`Order::issue`]. That gives it a tick, and finds what it must
//! wait for from the uses of its buffers ([`Tracked`]). The work then stays on the host as an
//! [`IssuedWork`] until it may start. Nothing here calls a plugin, so the loom models can check it.
//! The module is public only for their sake.
//!
//! Note [Sent and done]: a stream has two timelines with the same ticks. Work is *sent* once the
//! plugin has been given it, and *done* once it and all work before it have ended. The plugin
//! orders the work that it has by the flow of data, so an execution only needs to wait until the
//! writes of its inputs are sent. Work that runs user code counts as sent only when it has ended.
//! So the plugin is never given work that would wait on the host.
//!
//! Note [Modules with callbacks]: a plugin runs a device's executions one after another. Suppose
//! that an execution reached the plugin after a module with host callbacks did. It would wait for
//! that module inside the plugin, where the detection of deadlocks cannot see it, and a callback
//! that waited for the execution would hang. So these waits are made here instead: a module with
//! callbacks waits until its devices' earlier executions are sent, and later executions on those
//! devices wait for it to end.

mod stream_order;
mod uses;
mod work;

use std::sync::Arc;

use ebbtide_runtime_core::{
    Error, Frontier, Future, Point, Promise, Result, Tick, Until, Workers, after, client, ensure,
    error, scope,
};
use smallvec::SmallVec;

pub use self::stream_order::{StreamOrder, synchronize};
pub use self::uses::{Access, HostRead, Tracked};
pub use self::work::{IssuedWork, LastWrite};
use crate::locks::{Mutex, Rank};

/// The most unfinished work of one stream that the plugin is given. At 32, XLA blocks the caller in
/// a way that cannot be interrupted.
const IN_FLIGHT: Tick = 16;

pub(crate) fn cannot_donate_export() -> Error {
    error!(
        InvalidArgument,
        "an exported array cannot be donated; drop the export, or donate a copy"
    )
}

/// Says what a piece of work must wait for, apart from the earlier uses of its buffers.
#[derive(Clone, Copy, Default)]
pub struct IssueOptions<'a> {
    /// The work is an execution, which a plugin runs after the earlier ones on its devices.
    pub is_execution: bool,
    /// The work starts only when all earlier work on its streams is done, and may run user code.
    pub is_barrier: bool,
    /// Other points that the work waits for.
    pub after: &'a [Point],
}

/// The order of all the work of one client.
pub struct Order {
    /// Taking ticks and recording the uses of buffers are one step under this lock. So work only
    /// ever waits for work that was issued earlier, and there can be no cycle.
    state: Mutex<State>,
    workers: Workers,
}

#[derive(Default)]
struct State {
    closed: bool,
    /// Every stream that is in use, or that may still have work or an unreported failure.
    streams: Vec<Arc<StreamOrder>>,
    /// The ends of reads by the host, which a shutdown waits for.
    host_reads: Frontier,
    /// For each execution of a module with callbacks, its devices, each with the point at which
    /// that execution ends. See Note [Modules with callbacks].
    callback_executions: Vec<(usize, Point)>,
}

impl State {
    #[inline]
    fn check_open(&self) -> Result<()> {
        ensure!(!self.closed, Closed, "the client has been closed");
        Ok(())
    }
}

impl Order {
    /// Makes an order with no work. Work that cannot start at once will run on `workers`.
    pub fn new(workers: &Workers) -> Self {
        Self { state: Mutex::new(Rank::Streams, State::default()), workers: workers.clone() }
    }

    /// Fails once the order has been closed.
    pub fn check_open(&self) -> Result<()> {
        self.state.lock().check_open()
    }

    /// Adds a stream on `device`.
    pub fn new_stream(&self, device: usize) -> Result<Arc<StreamOrder>> {
        let stream = Arc::new(StreamOrder::new(device, &self.workers));
        let mut state = self.state.lock();
        state.check_open()?;
        // Before the list grows, forget the streams that were dropped and have nothing left to do.
        if state.streams.len() == state.streams.capacity() {
            state.streams.retain(|it| Arc::strong_count(it) > 1 || !it.is_finished());
        }
        state.streams.push(stream.clone());
        Ok(stream)
    }

    /// The streams that may have unfinished work or unreported failures.
    pub fn streams(&self) -> Vec<Arc<StreamOrder>> {
        self.state.lock().streams.clone()
    }

    /// Gives a piece of work the next tick on each of `streams`, which must all differ. It returns
    /// the work, and the content of each buffer in `uses`. On an error, the work is not issued.
    #[inline]
    pub fn issue<T: Clone>(
        &self,
        streams: &[&Arc<StreamOrder>],
        uses: &[(&Tracked<T>, Access)],
        options: IssueOptions<'_>,
    ) -> Result<(IssuedWork, SmallVec<[T; 4]>)> {
        streams.iter().try_for_each(|stream| stream.wait_for_room())?;
        // This is declared before the lock is taken, so that on an error it is dropped after the
        // lock is released.
        let mut contents = SmallVec::new();
        let mut work = IssuedWork::default();
        let mut state = self.state.lock();
        state.check_open()?;
        for (tracked, access) in uses {
            let uses = tracked.0.lock();
            contents.push(uses.content.clone().ok_or_else(client::deleted)?);
            if *access == Access::Donate && uses.pins > 0 {
                return Err(cannot_donate_export());
            }
            uses.add_waits(*access, &mut work);
        }
        options.after.iter().for_each(|point| work.wait_for(point.timeline(), point.tick()));
        // See Note [Modules with callbacks].
        let has_callbacks = options.is_execution && options.is_barrier;
        if has_callbacks {
            state.callback_executions.retain(|(_, end)| !end.is_settled());
            let shares_a_device =
                |other: &&Arc<StreamOrder>| streams.iter().any(|it| it.device == other.device);
            for other in state.streams.iter().filter(shares_a_device) {
                work.wait_for(&other.sent, other.state.lock().last_execution);
            }
        }
        for &stream in streams {
            let tick = stream.done.latest_tick() + 1;
            // Work is sent in the stream's order, and only a limited amount is in flight at once.
            work.wait_for(&stream.sent, tick - 1);
            let in_flight = if options.is_barrier { 1 } else { IN_FLIGHT };
            work.wait_for(&stream.done, tick.saturating_sub(in_flight));
            for (device, end) in &state.callback_executions {
                if options.is_execution && *device == stream.device {
                    work.wait_for(end.timeline(), end.tick());
                }
            }
            let mut stream_state = stream.state.lock();
            if options.is_execution {
                stream_state.last_execution = tick;
            }
            stream_state.last_opened = tick;
            work.ticks.push((stream.clone(), stream_state.ledger.open(tick)));
        }
        work.declare_waits(options.is_barrier);
        for (stream, outcome) in &work.ticks {
            // The tick is published only now, so that a thread which learns of it also finds its
            // waits in the waits-for graph.
            stream.done.set_issued(outcome.tick());
            let entry = has_callbacks.then(|| (stream.device, work.sent_point()));
            state.callback_executions.extend(entry);
        }
        uses.iter().for_each(|(tracked, access)| tracked.0.lock().record(*access, &work));
        drop(state);
        Ok((work, contents))
    }

    /// Starts a read by the host, which later writes wait for. With `pin`, the buffer also cannot
    /// be donated until [`Tracked::unpin`] is called.
    pub fn read<T: Clone>(&self, tracked: &Tracked<T>, pin: bool) -> Result<HostRead<T>> {
        let mut state = self.state.lock();
        // A shutdown lets running callbacks finish, and they may have data to read.
        if !scope::in_runtime_code() {
            state.check_open()?;
        }
        let read = tracked.begin_read(pin, &self.workers);
        let read = read.ok_or_else(client::deleted)?;
        state.host_reads.condense(&self.workers);
        state.host_reads.join(&[read.promise.point()]);
        Ok(read)
    }

    /// Refuses new work from now on, and returns a future for the end of all earlier work.
    pub fn close(&self) -> Future {
        let mut state = self.state.lock();
        state.closed = true;
        let mut ends = state.host_reads.to_vec();
        ends.extend(state.streams.iter().flat_map(|stream| stream.latest()));
        drop(state);
        let promise = Promise::new(&self.workers, &ends);
        let future = promise.future();
        after(&ends, Until::Settled, move || promise.finish(Ok(())));
        future
    }
}
