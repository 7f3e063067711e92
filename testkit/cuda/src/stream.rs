//! Streams, each a thread, and events.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use crate::context::context_of;
use crate::guard::Touch;
use crate::world::{
    CHANGED, IN_HOST_FUNCTION, Locked, STICKY, Status, World, exports, healthy, lock, require,
    violation,
};

/// A stream, and a count of its operations.
pub(crate) type Position = (usize, u64);

pub(crate) struct Stream {
    pub(crate) device: usize,
    /// The first may be running.
    ops: VecDeque<Op>,
    done: u64,
    destroyed: bool,
    /// It is the context's default stream.
    built_in: bool,
}

pub(crate) struct Event {
    pub(crate) device: usize,
    recorded: Option<Position>,
}

pub(crate) struct Op {
    touches: Vec<Touch>,
    pub(crate) after: Option<Position>,
    pub(crate) module: Option<usize>,
    action: Option<Box<dyn FnOnce() -> Status + Send>>,
}

impl Op {
    pub(crate) fn new(
        touches: Vec<Touch>,
        action: impl FnOnce() -> Status + Send + 'static,
    ) -> Self {
        Self { touches, after: None, module: None, action: Some(Box::new(action)) }
    }
}

impl Stream {
    /// Whether someone made it, and has yet to destroy it.
    pub(crate) fn is_users(&self) -> bool {
        !self.destroyed && !self.built_in
    }
}

impl World {
    fn new_stream(&mut self, built_in: bool) -> usize {
        let handle = self.new_handle();
        let device = self.current();
        self.streams.insert(
            handle,
            Stream { device, ops: VecDeque::new(), done: 0, destroyed: false, built_in },
        );
        std::thread::spawn(move || serve(handle));
        handle
    }

    /// The live stream that `handle` means in the current context, whatever its own context is.
    fn any_stream(&mut self, handle: usize) -> usize {
        // The legacy default stream is 0 or 1, and one stream stands for the per-thread ones, 2, too.
        if handle > 2 {
            require!(
                self.streams.get(&handle).is_some_and(Stream::is_users),
                "{handle:#x} is no live stream"
            );
            return handle;
        }
        let device = self.current();
        let found = self.streams.iter().find(|(_, it)| it.built_in && it.device == device);
        found.map(|(&handle, _)| handle).unwrap_or_else(|| self.new_stream(true))
    }

    pub(crate) fn stream(&mut self, handle: usize) -> usize {
        let handle = self.any_stream(handle);
        self.require_current(self.streams[&handle].device, "a stream");
        handle
    }

    pub(crate) fn latest(&mut self, handle: usize) -> Position {
        let handle = self.stream(handle);
        (handle, self.streams[&handle].done + self.streams[&handle].ops.len() as u64)
    }

    fn event(&mut self, handle: usize) -> &mut Event {
        self.events
            .get_mut(&handle)
            .unwrap_or_else(|| violation(format_args!("{handle:#x} is no live event")))
    }

    pub(crate) fn has_reached(&self, (stream, count): Position) -> bool {
        self.streams.get(&stream).is_none_or(|stream| stream.done >= count)
    }

    pub(crate) fn ops(&self) -> impl Iterator<Item = &Op> {
        self.streams.values().flat_map(|stream| &stream.ops)
    }

    pub(crate) fn touches(&self) -> impl Iterator<Item = &Touch> {
        self.ops().flat_map(|op| &op.touches)
    }

    pub(crate) fn enqueue(&mut self, stream: usize, mut op: Op) -> Status {
        let handle = self.stream(stream);
        healthy(self.current())?;
        op.touches.iter_mut().for_each(|touch| self.guard(touch));
        let ops = &mut self.streams.get_mut(&handle).expect("it is live").ops;
        ops.push_back(op);
        if ops.len() == 1 {
            CHANGED.notify_all();
        }
        Ok(())
    }
}

pub(crate) fn wait_for(world: Locked, positions: &[Position]) -> Locked {
    CHANGED.wait_while(world, |world| !positions.iter().all(|&it| world.has_reached(it))).unwrap()
}

/// Waits for all that `device` has been given so far.
pub(crate) fn finish(world: Locked, device: usize) -> Locked {
    let streams = world.streams.iter().filter(|(_, stream)| stream.device == device);
    let latest: Vec<_> =
        streams.map(|(&handle, it)| (handle, it.done + it.ops.len() as u64)).collect();
    wait_for(world, &latest)
}

fn serve(handle: usize) {
    let mut world = lock();
    while let Some(stream) = world.streams.get(&handle) {
        let device = stream.device;
        match stream.ops.front() {
            None if stream.destroyed => _ = world.streams.remove(&handle),
            Some(op) if op.after.is_none_or(|after| world.has_reached(after)) => {
                op.touches.iter().for_each(Touch::check_untouched);
                let action = world.streams.get_mut(&handle).and_then(|it| it.ops[0].action.take());
                drop(world);
                // After a sticky error, nothing runs.
                if let Err(error) =
                    healthy(device).and_then(|()| action.map_or(Ok(()), |run| run()))
                {
                    let _ = STICKY[device].compare_exchange(0, error, SeqCst, SeqCst);
                }
                world = lock();
                let stream = world.streams.get_mut(&handle).expect("it has work");
                let ended = stream.ops.pop_front().expect("it was running");
                stream.done += 1;
                ended.touches.iter().for_each(|touch| world.protect_around(touch, false));
                CHANGED.notify_all();
            }
            _ => world = CHANGED.wait(world).unwrap(),
        }
    }
}

exports! {
    fn cuStreamCreate(world, out: *mut usize, flags: u32) {
        require!(flags == 1, "a blocking stream would wait for other code's default stream");
        healthy(world.current())?;
        *out = world.new_stream(false);
        Ok(())
    }

    fn cuStreamDestroy_v2(world, stream: usize) {
        let handle = world.stream(stream);
        world.streams.get_mut(&handle).expect("it is live").destroyed = true;
        CHANGED.notify_all();
        Ok(())
    }

    fn cuStreamGetCtx(world, stream: usize, out: *mut usize) {
        let handle = world.any_stream(stream);
        *out = context_of(world.streams[&handle].device);
        Ok(())
    }

    fn cuStreamSynchronize(world, stream: usize) {
        let latest = world.latest(stream);
        let device = world.current();
        drop(wait_for(world, &[latest]));
        healthy(device)
    }

    fn cuStreamWaitEvent(world, stream: usize, event: usize, flags: u32) {
        let after = world.event(event).recorded;
        world.enqueue(stream, Op { touches: Vec::new(), after, module: None, action: None })
    }

    fn cuLaunchHostFunc(world, stream: usize, function: unsafe extern "C" fn(usize), data: usize) {
        let action = move || {
            IN_HOST_FUNCTION.set(true);
            function(data);
            IN_HOST_FUNCTION.set(false);
            Ok(())
        };
        world.enqueue(stream, Op::new(Vec::new(), action))
    }

    fn cuEventCreate(world, out: *mut usize, flags: u32) {
        let device = world.current();
        healthy(device)?;
        *out = world.new_handle();
        world.events.insert(*out, Event { device, recorded: None });
        world.count("events");
        Ok(())
    }

    fn cuEventDestroy_v2(world, event: usize) {
        let device = world.event(event).device;
        world.require_current(device, "an event");
        world.events.remove(&event);
        Ok(())
    }

    fn cuEventRecord(world, event: usize, stream: usize) {
        let latest = world.latest(stream);
        let device = world.event(event).device;
        world.require_current(device, "an event");
        healthy(device)?;
        world.event(event).recorded = Some(latest);
        world.count("records");
        Ok(())
    }

    fn cuEventQuery(world, event: usize) {
        let Event { device, recorded } = *world.event(event);
        world.require_no_capture();
        healthy(device)?;
        if recorded.is_none_or(|it| world.has_reached(it)) { Ok(()) } else { Err(600) }
    }
}
