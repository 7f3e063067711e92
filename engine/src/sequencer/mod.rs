//! The order of work on one stream, from the moment that a command has its tick until that tick
//! completes.
//!
//! A [`Sequencer`] is the engine's side of a stream: a timeline, a queue of the driver's, and the
//! commands that are held back from that queue. This layer knows nothing of buffers. `issue` has
//! already turned them into regions of memory and points to wait for.
//!
//! | File | Job |
//! |---|---|
//! | `command` | The kinds of command |
//! | `run_ahead`, `failures`, `dependants`, `timing` | Bookkeeping that `state` and `table` contain |
//! | `state`, `table` | The data of one stream, and the table of all of a client's streams |
//! | `spread` | Passing a failure on to the commands that depend on it |
//! | `submit` | Handing a command to the driver |
//! | `held` | Keeping a command on the host until it may start, and losing a device |
//! | `progress` | Receiving the driver's reports |
//!
//! Each file uses only those in the rows above it, and `state` and `table` use each other.

mod command;
mod dependants;
mod failures;
mod held;
mod progress;
mod run_ahead;
mod spread;
mod state;
mod submit;
mod table;
mod timing;

pub(crate) use self::command::{HeldStep, Job, LibraryJob, Op, OpRef, Work};
pub(crate) use self::state::{
    HeldCommand, Phase, QueueKind, Sequencer, SequencerState, Wait, Waits,
};
pub(crate) use self::table::StreamTable;
pub(crate) use self::timing::shortened;
