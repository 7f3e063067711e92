#![doc = include_str!("../README.md")]
//!
//! # Terms
//!
//! - A *command* is one piece of work on a stream, and its *tick* is its number there. A *point*
//!   is a tick together with its timeline, and a *frontier* is the latest point of each of several
//!   timelines.
//! - A command is *issued* when it has its tick, *submitted* when the driver has it, and *complete*
//!   when it has finished. Between the first two it may be *held* on the host.
//! - A buffer's *hazards* are the latest writes and reads of each of its bytes, which their next
//!   use may have to follow.
//! - A *peer* is another stream of the same device, for which the driver can wait. A *gate* is a
//!   point anywhere else, for which a command has to wait on the host.
//! - A *job* is a command of the engine's own that a worker thread does on the host.
//!
//! # Code map
//!
//! The modules form layers, and each imports only from its own row and the rows above it. The data
//! comes first, and later layers add methods to it. So to find a method of `Sequencer`, `Runtime`
//! or `Buffer`, look in the module for its job.
//!
//! | Layer | Modules | Job |
//! |---|---|---|
//! | 1 | `options`, `hazards`, `support` | Small types that know no stream, buffer or runtime |
//! | 2 | `sequencer`, `device_sync` | Streams: holding, submitting, completing and failing |
//! | 3 | `runtime`, `buffer` | The data of a client, and of a buffer |
//! | 4 | `shutdown`, `release`, `reclaim` | Giving memory back |
//! | 5 | `issue`, `host_read` | Ordering a command, or a read, by its buffers' hazards |
//! | 6 | `moves` | Allocating, defragmenting and spilling |
//! | 7 | `accounts`, `transfer`, `room` | Uploads, downloads, jobs, exports, and waiting for room |
//! | 8 | `startup`, `api` | Building an engine, and the client level's traits |
//!
//! Two pairs of files import each other, because their types point at each other:
//!
//! - `buffer` and `runtime`. A buffer keeps its runtime open, and each of the runtime's memory
//!   spaces has weak references to the buffers that it may move.
//! - `sequencer/state` and `sequencer/table`. The table owns the streams, and each stream has a
//!   weak reference to the table, since a failure or a lost device concerns the other streams too.
//!
//! Apart from trait methods such as `Drop`, one call goes to a later layer: `issue` asks `moves` to
//! restore a command's spilled buffers. `moves` issues copies in turn, but never of a buffer that
//! needs restoring, so the recursion ends there.
//!
//! # The path of a command
//!
//! A kernel launch passes through these functions. Other commands differ only in the first.
//!
//! | Stage | File | Function | What happens |
//! |---|---|---|---|
//! | Issue | `api/stream` | `launch` | Names the work, and calls `Sequencer::issue` |
//! | | `issue/uses` | `gather_uses` | Merges the arguments into one use for each buffer |
//! | | `issue/admit` | `admit` | Waits for room, and locks the stream and the buffers |
//! | | `issue/uses` | `resolve` | Turns the arguments into regions of memory |
//! | | `issue/admit` | `prepare` | Makes the last checks that can refuse the command |
//! | | `issue/order` | `assign_tick` | Takes the tick, and finds the waits and failed inputs |
//! | | `issue/order` | `record_hazards` | Records the command in its buffers' hazards |
//! | | `sequencer/submit` | `submit_or_hold` | Skips the next stage if nothing is in the way |
//! | Hold | `sequencer/held` | `resume_held` | Runs whenever an obstacle has gone |
//! | Submit | `sequencer/submit` | `submit` | Calls the driver's `Queue::submit` |
//! | Complete | `sequencer/progress` | `complete` | Advances the timeline, which wakes waiters |
//!
//! If the command fails, the driver calls `fail` before `complete`, and `sequencer/spread` passes
//! the failure on to the commands that read its results.
//!
//! # Adding a kind of command
//!
//! For an operation of the device, first add it to `Command` in the driver contract, and to each
//! driver's queue. Then, in this crate:
//!
//! 1. In `sequencer/command.rs`, add a variant to `Op`, and to `Op::map`.
//! 2. In `sequencer/submit.rs`, translate it to the driver's `Command`.
//! 3. If the driver may refuse it, check it in `prepare`, in `issue/admit.rs`.
//! 4. Issue it from a method in `api/stream.rs`. Its arguments must name all the memory that it
//!    touches, each with the right `Access`, since the order and the failures follow from those.
//!
//! Work on the host needs no new variant: wrap a closure with `job`, in `transfer/on_host.rs`, and
//! issue that. A new step of a graph goes in `with_own_kernel` and `Replica::new`, in
//! `api/executable/load.rs`, or if it runs on the host, in `api/executable/host.rs`.

#![cfg_attr(not(test), deny(clippy::disallowed_types, clippy::disallowed_methods))]

mod accounts;
mod api;
mod buffer;
mod device_sync;
mod hazards;
mod host_read;
mod issue;
mod moves;
mod options;
mod reclaim;
mod release;
mod room;
mod runtime;
mod sequencer;
mod shutdown;
mod startup;
mod support;
mod transfer;

pub use api::Engine;
#[doc(hidden)]
pub use api::Reclamation;
pub use options::Options;
