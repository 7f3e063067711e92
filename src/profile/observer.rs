//! The facade's side of [`MemoryObserver`], through which a backend reports on its memory.
//!
//! The backend knows sizes and spaces, but only the facade knows call sites. So the backend calls
//! here to have its own allocations counted in profiles, and to have an out-of-memory error say
//! which sites hold the memory. Adding those sites to an error is called *blaming*.

use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use ebbtide_profile::HeapSnapshot;
use ebbtide_runtime_core::MemoryId;
use ebbtide_runtime_core::observer::{CallSite, Charge, InternalMemory, MemoryObserver};

use super::charge::ChargedSite;
use super::{BufferCharge, BufferInfo, Profiler, Traceback};
use crate::{Client, Error, ErrorKind, Memory, MemoryKind, Result};

/// Starts the list of sites in an error. An error that contains this is not blamed a second time.
const HEADING: &str = "\nThe call sites that hold most of ";

/// What a client's backend reports to. The backend owns it, so it must not hold the `Client`: that
/// cycle would keep both alive for ever.
pub(crate) struct BackendObserver {
    profiler: Arc<Profiler>,
    platform: String,
    /// The ids that this process's devices have in the job. The backend numbers them from 0.
    devices: Range<usize>,
}

impl BackendObserver {
    pub(crate) fn of(client: &Client) -> Result<Self> {
        Ok(Self {
            profiler: client.live()?.profiler.clone(),
            platform: client.raw_platform().to_owned(),
            devices: client.device_table().local.clone(),
        })
    }

    /// Converts the backend's id of a space to the id that the client uses.
    fn global_id(&self, local: MemoryId) -> MemoryId {
        MemoryId { device: self.devices.start + local.device, ..local }
    }

    /// The words with which the engine's out-of-memory errors refer to a space.
    fn phrase(&self, MemoryId { device, kind }: MemoryId) -> String {
        format!("{kind} memory of {}:{device}:", self.platform)
    }

    /// The buffers that take memory from `space`. A spilled buffer takes it from its device's
    /// pinned space, and an aliased one from no space.
    fn buffers_in(&self, space: MemoryId) -> HeapSnapshot {
        self.profiler.snapshot(|info, is_spilled| {
            let kind = if is_spilled() { MemoryKind::PinnedHost } else { info.memory.kind };
            !info.aliased && MemoryId { kind, ..info.memory } == space
        })
    }

    /// The space whose buffers add up to the most bytes.
    fn fullest_space(&self) -> Option<MemoryId> {
        self.profiler.snapshot(|info, _| !info.aliased).fullest_space()
    }

    /// Makes an out-of-memory error of `text` and the sites that hold most of `space`. The rows add
    /// up to `live_bytes`, the allocator's own count. Pass 0 if that is unknown.
    fn blame(&self, mut text: String, space: MemoryId, live_bytes: u64) -> Error {
        let sites = self.buffers_in(space).list_sites(live_bytes);
        let sites = if sites.is_empty() { " none" } else { &sites };
        let _ = write!(text, "{HEADING}{}:{}:{}:{sites}", self.platform, space.device, space.kind);
        Error::new(ErrorKind::OutOfMemory, text)
    }
}

fn needs_explaining(error: &Error) -> bool {
    error.kind() == ErrorKind::OutOfMemory && !error.to_string().contains(HEADING)
}

impl MemoryObserver for BackendObserver {
    fn charge(&self, memory: InternalMemory) -> Option<Charge> {
        let InternalMemory { purpose, memory, bytes, buffer, .. } = memory;
        let site = Traceback::being_charged()?;
        let memory = self.global_id(memory);
        let info = BufferInfo { site, purpose, bytes, memory, aliased: false };
        Some(BufferCharge::new(&self.profiler, info, buffer))
    }

    fn call_site(&self) -> Option<Box<dyn CallSite>> {
        Some(Box::new(ChargedSite(Traceback::being_charged()?)))
    }

    fn explain(&self, error: Error, space: Option<(MemoryId, u64)>) -> Error {
        if !needs_explaining(&error) {
            return error;
        }
        let text = error.to_string();
        match space {
            Some((local, live_bytes)) => {
                // The engine's text has the backend's number for the device, which in a job of
                // several processes is not the id that the user knows.
                let global = self.global_id(local);
                let text = text.replacen(&self.phrase(local), &self.phrase(global), 1);
                self.blame(text, global, live_bytes)
            }
            // The error does not say which space ran out, so the fullest is the best guess.
            None => self.fullest_space().map_or(error, |space| self.blame(text, space, 0)),
        }
    }
}

impl Memory {
    /// Adds to an out-of-memory error the sites that hold most of this space. Other errors, and
    /// those that list their sites already, are returned unchanged.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        match BackendObserver::of(self.device().client()) {
            Ok(observer) if needs_explaining(&error) => {
                observer.blame(error.to_string(), self.id(), 0)
            }
            _ => error,
        }
    }
}

impl Client {
    /// Like [`Memory::blame`], for an error that may come from any space. It lists the fullest.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        match BackendObserver::of(self) {
            Ok(observer) => observer.explain(error, None),
            Err(_) => error,
        }
    }
}
