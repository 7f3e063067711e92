//! Time: which work has finished, how to wait for the rest, and the threads that run user code.
//!
//! | Term | Meaning |
//! |---|---|
//! | [`Timeline`] | A counter that only rises. Each stream has one |
//! | [`Tick`] | The number of one piece of work on a timeline, from 1 |
//! | [`Point`] | A timeline and a tick. It stands for that work and all earlier work there |
//! | [`Frontier`] | The latest point of each of several timelines, such as all uses of a buffer |
//! | [`Outcome`] | A point, together with the record of whether its work failed |
//! | [`Future`] | What the user gets: some outcomes, and the ways to wait for them |
//! | [`Promise`] | A timeline of one tick, for work that belongs to no stream |
//! | [`Workers`] | Threads, started on demand, that run callbacks and destructors |
//!
//! A tick is *issued* when its work is accepted. It is *complete* once that work can no longer
//! touch memory, whether it succeeded or failed. It is *settled* once its result is known: it is
//! complete, or its device has been lost. The difference matters because a lost device may still be
//! running. A future is ready when its ticks have settled, but memory is reused only after
//! completion.
//!
//! A thread blocks on points with [`wait_any`]. The runtime's own code more often asks to be called
//! back, with [`after`] or [`Point::watch`]. [`scope`] turns a wait that could never end into an
//! error, and [`sync`] has the locks and atomics that Ebbtide's crates use.

pub mod scope;
pub mod sync;

mod abandon;
mod after;
mod frontier;
mod future;
mod notify;
mod offloaded;
mod outcome;
mod promise;
mod timeline;
mod wait;
mod workers;

pub use after::after;
pub use frontier::{Frontier, Point};
pub use future::Future;
pub use notify::{Notify, notify_all};
pub use offloaded::Offloaded;
pub use outcome::{Failure, Ledger, Outcome};
pub use promise::Promise;
pub use timeline::{ExternalTimeline, Tick, Timeline, TimelineOwner, Until, Watch};
pub use wait::{check_interrupt, deadline_after, interruptible, wait_any, wait_any_or};
pub use workers::Workers;
