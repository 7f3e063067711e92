//! Observing a live client: which call sites hold its memory, and what its streams do.
//!
//! This module gathers the data. The types that hold the results, and the writers for pprof,
//! Perfetto and HTML, are in the `ebbtide-profile` crate.
//!
//! Two things keep a buffer in the profiles: a `View`, which is the inside of an array, and a
//! [`BufferCharge`], which stands for an export or for memory that the runtime uses itself. Each
//! is in a registry of the client's [`Profiler`] for as long as it lives.
//!
//! | File | Job |
//! |---|---|
//! | `traceback`, `native` | Capture where in the user's program a call was made |
//! | `charge` | Count memory that no array holds, and know which call site to charge for it |
//! | `hooks` | The `Profiler`, and the calls through which the rest of the facade informs it |
//! | `heap` | Take a snapshot of the live buffers, by walking the registries |
//! | `observer` | Hear from the backend, and add call sites to out-of-memory errors |
//! | `timestamp` | Time a span of a stream on its device |
//! | `recording` | The public `Recording` and `Report` |
//! | `recorder`, `live_buffers` | The state of a recording in progress, and its sampling thread |
//! | `device_time` | Give a recording's commands the times that their devices measured |

mod charge;
mod device_time;
mod heap;
mod hooks;
mod live_buffers;
mod native;
mod observer;
mod recorder;
mod recording;
mod timestamp;
mod traceback;

pub(crate) use charge::BufferCharge;
pub use ebbtide_profile::{Frame, Stack, Usage};
pub(crate) use heap::BufferInfo;
pub(crate) use hooks::{Profiler, span};
pub(crate) use observer::BackendObserver;
pub use recording::{Recording, Report};
pub use timestamp::Timestamp;
pub use traceback::{Traceback, with_stack};
