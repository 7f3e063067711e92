//! Giving each command of a recording the work that its device has timed.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use ebbtide_profile::{Command, DeviceWork};
use ebbtide_runtime_core::Point;
use ebbtide_runtime_core::contract::timing::TimedWork;

/// A command in a recording's log.
pub(super) struct LoggedCommand {
    pub(super) command: Command,
    /// Where the command ends, if that is on one of the engine's streams.
    pub(super) point: Option<Point>,
}

/// Returns the commands, each with its share of `work`. The recording started at `began`, and
/// `has_forgotten` says whether it has discarded earlier commands.
///
/// One of the user's commands may take several ticks, of which its future has the last. So a piece
/// of work belongs to the first command that ends at or after it on the same stream.
pub(super) fn attribute(
    logged: impl IntoIterator<Item = LoggedCommand>,
    work: Vec<TimedWork>,
    began: Instant,
    has_forgotten: bool,
) -> Vec<Command> {
    let mut commands = Vec::new();
    // For each stream, the index of the command that ends at each tick.
    let mut streams = HashMap::<_, BTreeMap<_, _>>::new();
    for LoggedCommand { command, point } in logged {
        if let Some(point) = point {
            let ends = streams.entry(Arc::as_ptr(point.timeline())).or_default();
            ends.entry(point.tick()).or_insert(commands.len());
        }
        commands.push(command);
    }
    for TimedWork { command: point, name, start, duration, .. } in work {
        let Some(ends) = streams.get(&Arc::as_ptr(point.timeline())) else { continue };
        // Work before a stream's first known command may be that of a forgotten one.
        if has_forgotten && ends.range(..=point.tick()).next().is_none() {
            continue;
        }
        if let Some((_, &index)) = ends.range(point.tick()..).next() {
            let start = start.saturating_duration_since(began);
            // Work that had ended when the command was issued is that of a stream's earlier user.
            if start + duration >= commands[index].issued {
                commands[index].device_work.push(DeviceWork::new(&name, start, duration));
            }
        }
    }
    commands
}
