//! Streams and events.
//!
//! A stream is a list of operations, and a thread that runs them in order. An event remembers a
//! position in a stream, and has completed once the stream has passed that position. An event
//! that keeps its time is also an operation, which reads the host's clock.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::capture::{CAPTURE_ISOLATION, CAPTURED_EVENT, Capture};
use crate::context::context_of;
use crate::guard::MemoryUse;
use crate::state::{
    IN_HOST_FUNCTION, Locked, OUT_OF_MEMORY, STICKY_ERRORS, STREAMS_CHANGED, State, Status,
    exports, healthy, lock, require, violation,
};

/// A point in a stream's work: the end of its first `count` operations.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    stream: usize,
    count: u64,
}

pub(crate) struct Stream {
    pub(crate) device: usize,
    /// The unfinished operations. The first may be running.
    ops: VecDeque<Op>,
    /// How many operations have finished.
    done: u64,
    /// Whether the user has destroyed the stream. It still finishes its operations.
    destroyed: bool,
    /// Whether this is the context's default stream, which no user creates or destroys.
    built_in: bool,
    pub(crate) capture: Capture,
}

/// Where an event was last recorded.
enum Recorded {
    Never,
    OnStream(Position),
    /// After all the work of its context, which ends at these positions.
    OnContext(Vec<Position>),
    InCapture,
}

pub(crate) struct Event {
    pub(crate) device: usize,
    recorded: Recorded,
    /// When the stream reached the latest recording. It is `None` if the event keeps no time.
    time: Option<Arc<OnceLock<Instant>>>,
}

/// `CU_EVENT_DISABLE_TIMING`.
const DISABLE_TIMING: u32 = 2;

/// One operation of a stream: a fill, a copy, a launch, a host function or a wait.
pub(crate) struct Op {
    uses: Vec<MemoryUse>,
    /// A position, perhaps in another stream, that must be reached before the operation starts.
    pub(crate) after: Option<Position>,
    /// The module that the operation's kernel is in, which must stay loaded.
    pub(crate) module: Option<usize>,
    /// Whether this is a copy from pinned memory, which the setting `hold_uploads` keeps waiting.
    pub(crate) is_upload: bool,
    /// The work. It is none for a wait, and once the work has started.
    action: Option<Box<dyn FnOnce() -> Status + Send>>,
}

impl Op {
    pub(crate) fn new(
        uses: Vec<MemoryUse>,
        action: impl FnOnce() -> Status + Send + 'static,
    ) -> Self {
        Self { uses, after: None, module: None, is_upload: false, action: Some(Box::new(action)) }
    }
}

impl Stream {
    /// How many operations the stream has ever been given.
    fn queued(&self) -> u64 {
        self.done + self.ops.len() as u64
    }

    /// Whether a user has created the stream, and has yet to destroy it.
    pub(crate) fn is_open_user_stream(&self) -> bool {
        !self.destroyed && !self.built_in
    }
}

impl State {
    fn new_stream(&mut self, built_in: bool) -> usize {
        let handle = self.new_handle();
        let device = self.current();
        self.streams.insert(
            handle,
            Stream {
                device,
                ops: VecDeque::new(),
                done: 0,
                destroyed: false,
                built_in,
                capture: Capture::None,
            },
        );
        std::thread::spawn(move || run_stream(handle));
        handle
    }

    /// The key in `streams` of the live stream `handle`, which may belong to any context. The name
    /// of a default stream means that of the current context, which is made on demand.
    pub(crate) fn any_stream(&mut self, handle: usize) -> usize {
        // 0 and 1 name the legacy default stream, and 2 the per-thread one. One stream stands for
        // all.
        if handle > 2 {
            require!(
                self.streams.get(&handle).is_some_and(Stream::is_open_user_stream),
                "{handle:#x} is no live stream"
            );
            return handle;
        }
        let device = self.current();
        let found = self.streams.iter().find(|(_, it)| it.built_in && it.device == device);
        found.map(|(&handle, _)| handle).unwrap_or_else(|| self.new_stream(true))
    }

    /// Like `any_stream`, but the stream must belong to the current context.
    pub(crate) fn stream(&mut self, handle: usize) -> usize {
        let handle = self.any_stream(handle);
        self.require_current(self.streams[&handle].device, "a stream");
        handle
    }

    /// The position after all that the stream `handle` has been given so far.
    pub(crate) fn latest(&mut self, handle: usize) -> Position {
        let handle = self.stream(handle);
        Position { stream: handle, count: self.streams[&handle].queued() }
    }

    fn event(&mut self, handle: usize) -> &mut Event {
        self.events
            .get_mut(&handle)
            .unwrap_or_else(|| violation(format_args!("{handle:#x} is no live event")))
    }

    pub(crate) fn has_reached(&self, Position { stream, count }: Position) -> bool {
        self.streams.get(&stream).is_none_or(|stream| stream.done >= count)
    }

    /// The positions after all that the streams of `device` have been given so far.
    fn latest_of_device(&self, device: usize) -> Vec<Position> {
        let streams = self.streams.iter().filter(|(_, stream)| stream.device == device);
        streams.map(|(&handle, it)| Position { stream: handle, count: it.queued() }).collect()
    }

    /// Whether `op`, which is the first of its stream, can start.
    fn can_start(&self, op: &Op) -> bool {
        let is_held = op.is_upload && self.setting("hold_uploads") != 0;
        !is_held && op.after.is_none_or(|after| self.has_reached(after))
    }

    /// The unfinished operations of all streams.
    pub(crate) fn ops(&self) -> impl Iterator<Item = &Op> {
        self.streams.values().flat_map(|stream| &stream.ops)
    }

    /// The uses of memory by all unfinished operations.
    pub(crate) fn uses(&self) -> impl Iterator<Item = &MemoryUse> {
        self.ops().flat_map(|op| &op.uses)
    }

    pub(crate) fn enqueue(&mut self, stream: usize, mut op: Op) -> Status {
        let handle = self.stream(stream);
        healthy(self.current())?;
        if *self.capture(stream) != Capture::None {
            self.count("captured");
            return Ok(());
        }
        op.uses.iter_mut().for_each(|used| self.guard(used));
        let ops = &mut self.streams.get_mut(&handle).expect("it is live").ops;
        ops.push_back(op);
        if ops.len() == 1 {
            STREAMS_CHANGED.notify_all();
        }
        Ok(())
    }
}

/// Releases the lock until all `positions` have been reached.
pub(crate) fn wait_for(state: Locked, positions: &[Position]) -> Locked {
    STREAMS_CHANGED
        .wait_while(state, |state| !positions.iter().all(|&it| state.has_reached(it)))
        .unwrap()
}

/// Waits for all that `device` has been given so far.
pub(crate) fn wait_for_device(state: Locked, device: usize) -> Locked {
    let latest = state.latest_of_device(device);
    wait_for(state, &latest)
}

/// The body of a stream's thread. It ends when the stream has been removed from the state.
fn run_stream(handle: usize) {
    let mut state = lock();
    while let Some(stream) = state.streams.get(&handle) {
        let device = stream.device;
        match stream.ops.front() {
            None if stream.destroyed => _ = state.streams.remove(&handle),
            Some(op) if state.can_start(op) => {
                op.uses.iter().for_each(MemoryUse::check_untouched);
                let action = state.streams.get_mut(&handle).and_then(|it| it.ops[0].action.take());
                drop(state);
                // After a sticky error, nothing runs.
                if let Err(error) =
                    healthy(device).and_then(|()| action.map_or(Ok(()), |run| run()))
                {
                    let _ = STICKY_ERRORS[device].compare_exchange(0, error, SeqCst, SeqCst);
                }
                state = lock();
                let stream = state.streams.get_mut(&handle).expect("it has work");
                let ended = stream.ops.pop_front().expect("it was running");
                stream.done += 1;
                ended.uses.iter().for_each(|used| state.protect_around(used, false));
                STREAMS_CHANGED.notify_all();
            }
            _ => state = STREAMS_CHANGED.wait(state).unwrap(),
        }
    }
}

exports! {
    fn cuStreamCreate(state, out: *mut usize, flags: u32) {
        require!(flags == 1, "a blocking stream would wait for other code's default stream");
        healthy(state.current())?;
        *out = state.new_stream(false);
        Ok(())
    }

    fn cuStreamDestroy_v2(state, stream: usize) {
        let handle = state.stream(stream);
        state.streams.get_mut(&handle).expect("it is live").destroyed = true;
        STREAMS_CHANGED.notify_all();
        Ok(())
    }

    fn cuStreamGetCtx(state, stream: usize, out: *mut usize) {
        let handle = state.any_stream(stream);
        *out = context_of(state.streams[&handle].device);
        Ok(())
    }

    fn cuStreamSynchronize(state, stream: usize) {
        let latest = state.latest(stream);
        let device = state.current();
        drop(wait_for(state, &[latest]));
        healthy(device)
    }

    fn cuStreamWaitEvent(state, stream: usize, event: usize, flags: u32) {
        let after = match state.event(event).recorded {
            Recorded::Never => None,
            Recorded::OnStream(position) => Some(position),
            _ => violation("only a wait for an event of a running stream is modelled"),
        };
        let capture = state.capture(stream);
        if after.is_some() && *capture != Capture::None {
            *capture = Capture::Invalidated;
            return Err(CAPTURE_ISOLATION);
        }
        let wait = Op { uses: Vec::new(), after, module: None, is_upload: false, action: None };
        state.enqueue(stream, wait)
    }

    fn cuLaunchHostFunc(state, stream: usize, function: unsafe extern "C" fn(usize), data: usize) {
        let action = move || {
            IN_HOST_FUNCTION.set(true);
            function(data);
            IN_HOST_FUNCTION.set(false);
            Ok(())
        };
        state.enqueue(stream, Op::new(Vec::new(), action))
    }

    fn cuEventCreate(state, out: *mut usize, flags: u32) {
        let device = state.current();
        healthy(device)?;
        *out = state.new_handle();
        let time = (flags & DISABLE_TIMING == 0).then(Arc::default);
        state.events.insert(*out, Event { device, recorded: Recorded::Never, time });
        state.count("events");
        Ok(())
    }

    fn cuEventDestroy_v2(state, event: usize) {
        let device = state.event(event).device;
        state.require_current(device, "an event");
        state.events.remove(&event);
        Ok(())
    }

    fn cuEventRecord(state, event: usize, stream: usize) {
        if *state.capture(stream) != Capture::None {
            state.event(event).recorded = Recorded::InCapture;
            return Ok(());
        }
        if state.event(event).time.is_some() {
            state.fail_in_turn("failing_reading", OUT_OF_MEMORY)?;
        }
        if let Some(time) = &mut state.event(event).time {
            *time = Arc::default();
            let time = time.clone();
            let read_clock = move || {
                time.get_or_init(Instant::now);
                Ok(())
            };
            state.enqueue(stream, Op::new(Vec::new(), read_clock))?;
        }
        let latest = state.latest(stream);
        let device = state.event(event).device;
        state.require_current(device, "an event");
        healthy(device)?;
        state.event(event).recorded = Recorded::OnStream(latest);
        state.count("records");
        Ok(())
    }

    fn cuCtxRecordEvent(state, context: usize, event: usize) {
        require!(state.setting("version") >= 12_050, "cuCtxRecordEvent is called on an old driver");
        let device = state.device_of(context);
        require!(state.event(event).device == device, "an event is recorded in another context");
        healthy(device)?;
        state.conflict_with_captures(device)?;
        state.event(event).recorded = Recorded::OnContext(state.latest_of_device(device));
        state.count("context_records");
        Ok(())
    }

    fn cuEventElapsedTime(state, millis: *mut f32, start: usize, end: usize) {
        state.require_no_capture();
        let mut time_of = |event: usize| {
            let device = state.event(event).device;
            state.require_current(device, "an event");
            healthy(device)?;
            let Event { recorded, time, .. } = state.event(event);
            let (Recorded::OnStream(_), Some(time)) = (recorded, time) else {
                violation(format_args!("{event:#x} keeps no time, or was never recorded"))
            };
            // The code is `CUDA_ERROR_NOT_READY`.
            time.get().copied().ok_or(600u32)
        };
        let start = time_of(start)?;
        let end = time_of(end)?;
        require!(start <= end, "the time between two events is negative");
        *millis = (end - start).as_secs_f32() * 1e3;
        Ok(())
    }

    fn cuEventQuery(state, event: usize) {
        let device = state.event(event).device;
        state.require_no_capture();
        healthy(device)?;
        let is_complete = match &state.events[&event].recorded {
            Recorded::Never => true,
            Recorded::OnStream(position) => state.has_reached(*position),
            Recorded::OnContext(positions) => positions.iter().all(|&it| state.has_reached(it)),
            Recorded::InCapture => return Err(CAPTURED_EVENT),
        };
        if is_complete { Ok(()) } else { Err(600) }
    }
}
