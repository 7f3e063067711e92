//! What the current thread is running, which decides whether and for what it may wait.
//!
//! A *task* is a callback or destructor that the runtime runs. Other work may be queued behind a
//! task, so a task that waited for such work would hang. A runtime runs each task through
//! [`as_task`], and such a wait then fails with `WouldDeadlock`.
//!
//! Note [Waits-for graph]: work that has reached a device never waits on the host, so every
//! deadlock passes through a running task. Each task that work can depend on has a point, which
//! completes when it ends. The points are the nodes of a graph with two kinds of edge. A tick that
//! is [held](crate::Timeline::hold) on the host has an edge to each point that it is held for, and
//! a task that waits has an edge to each point that it waits for. Edges of the first kind lead only
//! to earlier work, so only a wait can close a cycle. A wait first adds its edge and then searches
//! for a cycle. So if two waits close one together, at least one of them finds it.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use crate::contract::Result;
use crate::ensure;
use crate::time::{Point, Tick};

#[derive(Clone, Copy)]
enum Role {
    /// The user's own thread.
    Program,
    /// A callback or destructor, with the point that completes when it ends, if any.
    Task(Option<*const Point>),
    /// A thread that runs kernels, and so plays the part of a device.
    Device,
}

crate::local!(ROLE: Cell<Role> = Cell::new(Role::Program));

fn role() -> Role {
    ROLE.try_with(Cell::get).unwrap_or(Role::Program)
}

fn with_role<R>(role: Role, code: impl FnOnce() -> R) -> R {
    struct Restore(Role);
    impl Drop for Restore {
        fn drop(&mut self) {
            let _ = ROLE.try_with(|role| role.set(self.0));
        }
    }
    let _restore = ROLE.try_with(|slot| Restore(slot.replace(role)));
    code()
}

/// Whether this thread is running a callback, destructor or kernel for the runtime. A stream does
/// not make such a thread wait for room, because the work that fills the stream may be waiting for
/// it.
#[inline]
pub fn in_runtime_code() -> bool {
    !matches!(role(), Role::Program)
}

/// Runs a callback or destructor. `point` is the point that will complete when it ends, or `None`
/// if no work can depend on it.
///
/// Calls may nest, and the outer task then counts as waiting for the inner one. Inside
/// [`as_device`], this changes nothing.
pub fn as_task<R>(point: Option<&Point>, code: impl FnOnce() -> R) -> R {
    let _outer_waits = match (role(), point) {
        (Role::Device, _) | (Role::Task(_), None) => return code(),
        (Role::Task(Some(outer)), Some(point)) => {
            // SAFETY: the outer `as_task` borrows its point for as long as the role is set.
            let task = unsafe { &*outer }.clone();
            task.timeline().push_awaited(task.tick(), point.clone());
            Some(Waiting { task, targets: vec![point.clone()] })
        }
        _ => None,
    };
    with_role(Role::Task(point.map(std::ptr::from_ref)), code)
}

/// Runs the body of a thread that executes kernels. Any wait in it fails with `WouldDeadlock`,
/// because a device never waits on the host.
pub fn as_device<R>(code: impl FnOnce() -> R) -> R {
    with_role(Role::Device, code)
}

/// The edges that a waiting task has added to the graph. Dropping it removes them.
pub(crate) struct Waiting {
    task: Point,
    /// The points that the task may wait for, because they do not depend on it.
    pub(crate) targets: Vec<Point>,
}

impl Waiting {
    /// Declares that this thread will wait for any one of `targets`, and fails if all of them
    /// depend on its task. Returns `None` if no work can depend on this thread. See
    /// Note [Waits-for graph].
    pub(crate) fn begin(targets: &[Point]) -> Result<Option<Self>> {
        let role = role();
        ensure!(
            !matches!(role, Role::Device),
            WouldDeadlock,
            "a kernel may not wait for the runtime; do that in a host callback"
        );
        let Role::Task(Some(task)) = role else { return Ok(None) };
        // SAFETY: `as_task` borrows the point for as long as the role is set.
        let task = unsafe { &*task };

        let mut waiting = Self { task: task.clone(), targets: Vec::new() };
        for target in targets {
            task.timeline().push_awaited(task.tick(), target.clone());
            if depends_on(target, task) {
                task.timeline().remove_awaited(task.tick(), target);
            } else {
                waiting.targets.push(target.clone());
            }
        }
        ensure!(
            !waiting.targets.is_empty(),
            WouldDeadlock,
            "this callback, destructor or signal handler waits for work that cannot finish until it \
             returns; wait from another thread, or queue the work before the callback"
        );
        Ok(Some(waiting))
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let Self { task, targets } = self;
        targets.iter().for_each(|target| task.timeline().remove_awaited(task.tick(), target));
    }
}

/// Whether `target` can complete only after `task`.
fn depends_on(target: &Point, task: &Point) -> bool {
    // For each timeline, the latest point up to which its edges have been followed.
    let mut searched = HashMap::<_, Point>::new();
    let mut stack = vec![target.clone()];
    while let Some(point) = stack.pop() {
        if point.is_settled() {
            continue;
        }
        if point.is_on(task.timeline()) && point.tick() >= task.tick() {
            return true;
        }
        let key = Arc::as_ptr(point.timeline());
        // Completed ticks are skipped, since they wait for nothing. They may still have edges,
        // because a future that a task has polled can outlive the task.
        let from: Tick = searched.get(&key).map_or(point.timeline().completed(), Point::tick);
        if point.tick() > from {
            point.timeline().blockers(from + 1..=point.tick(), &mut stack);
            searched.insert(key, point);
        }
    }
    false
}
