//! Waiting for room in a stream, or for memory, without blocking the thread.
//!
//! The backend says what is in the way, and a [`Room`] asks it again whenever one of those
//! obstacles has gone. So the poll that finishes has itself found the room, and on an executor with
//! one thread no other task can take it before the caller's next step.

use std::pin::Pin;
use std::task::{Context, Poll};

use ebbtide_runtime_core::scope;

use crate::{Future, Result, Stream};

/// What a caller wants to do without blocking.
struct Needs {
    commands: u64,
    /// The bytes of the arrays that those commands are the stream's first to use.
    bytes: u64,
    /// The size of a new array in the stream's memory space, if one is to be made.
    allocation: Option<u64>,
}

/// The wait behind [`Stream::until_room`] and [`Stream::until_memory`].
struct Room {
    stream: Stream,
    needs: Needs,
    /// What the backend named when it was last asked. It is empty before the first poll.
    obstacles: Vec<Future>,
}

impl Room {
    fn new(stream: &Stream, needs: Needs) -> Self {
        Self { stream: stream.clone(), needs, obstacles: Vec::new() }
    }

    /// Asks the backend what is in the way now.
    fn find_obstacles(&self) -> Result<Vec<Future>> {
        let Needs { commands, bytes, allocation } = self.needs;
        let backend = self.stream.backend()?;
        let obstacles = backend.obstacles_to_commands(commands, bytes)?;
        // The stream may be waiting for the calling callback, which is why no bound applies there.
        if scope::in_runtime_code() {
            return Ok(Vec::new());
        }
        match allocation.filter(|_| obstacles.is_empty()) {
            Some(bytes) => backend.obstacles_to_allocation(self.stream.memory().kind(), bytes),
            None => Ok(obstacles),
        }
    }

    /// Polls the obstacles, and is ready with the result of the first that is.
    fn poll_obstacles(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut polls = self.obstacles.iter_mut().map(|it| Pin::new(it).poll(context));
        polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
    }
}

impl std::future::Future for Room {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if !self.obstacles.is_empty() && self.poll_obstacles(context)?.is_pending() {
            return Poll::Pending;
        }
        self.obstacles = self.find_obstacles()?;
        if self.obstacles.is_empty() {
            return Poll::Ready(Ok(()));
        }
        // If an obstacle has gone already, let the executor's other tasks run before asking again.
        if self.poll_obstacles(context)?.is_ready() {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Stream {
    /// Waits, without blocking a thread, until the stream can take `commands` more commands at
    /// once. `bytes` is the size of the arrays that they use and that this stream has not used yet,
    /// which has a bound of its own. If it exceeds that bound, only the first command is sure of
    /// room.
    ///
    /// Nothing is reserved, so issue the commands before the next `.await`. Another thread that
    /// uses the stream may still take the room first. Dropping the future ends the wait. In a
    /// callback it is ready at once, since no bound applies there.
    ///
    /// It fails if `commands` is more than the stream can ever have, which is
    /// [`run_ahead_commands`](crate::ClientBuilder::run_ahead_commands).
    pub fn until_room(
        &self,
        commands: u64,
        bytes: u64,
    ) -> impl std::future::Future<Output = Result<()>> + Send + Sync + Unpin + use<> {
        Room::new(self, Needs { commands, bytes, allocation: None })
    }

    /// Like [`until_room`](Self::until_room), until a [`put`](Self::put), [`zeros`](Self::zeros) or
    /// [`empty`](Self::empty) of `bytes` would wait neither for memory nor for room in the stream.
    ///
    /// It waits for the memory of dropped arrays, and has a thread of the runtime defragment or
    /// spill if that is needed. If the allocation would fail with
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), so does this: it does not wait for live
    /// arrays to be dropped.
    pub fn until_memory(
        &self,
        bytes: u64,
    ) -> impl std::future::Future<Output = Result<()>> + Send + Sync + Unpin + use<> {
        // The copy of a lent value uses two buffers that are new to the stream.
        let needs = Needs { commands: 1, bytes: bytes.saturating_mul(2), allocation: Some(bytes) };
        Room::new(self, needs)
    }
}
