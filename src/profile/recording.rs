//! The public face of recordings: [`Recording`] starts and stops a `Recorder`, and [`Report`] wraps
//! the finished data that the `ebbtide-profile` crate writes out.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_profile::{SpaceReport, Usage};
use ebbtide_runtime_core::process::Uninherited;
use ebbtide_runtime_core::{error, sync};

use super::device_time::attribute;
use super::heap::snapshot_of;
use super::recorder::{Recorder, snapshot_slabs};
use crate::{Client, Memory, Result};

/// Follows a client's memory and streams, on all threads, from [`Client::record`] until
/// [`finish`](Self::finish). Dropping it discards what it has gathered.
#[must_use = "the recording ends when this is dropped"]
pub struct Recording {
    client: Client,
    recorder: Uninherited<Arc<Recorder>>,
}

impl Client {
    /// Starts a recording. The arrays that are alive already are counted too. A client has at most
    /// one recording at a time.
    pub fn record(&self) -> Result<Recording> {
        let profiler = &self.live()?.profiler;
        let recorder = Recorder::new();
        // Attach first, and only then walk the registries. See Note [No missed array].
        profiler.attach(&recorder)?;
        // From here on, a failure drops this, which detaches the recorder again.
        let recording =
            Recording { client: self.clone(), recorder: Uninherited::new(recorder.clone()) };
        self.live()?.backend.start_timing();
        profiler.charges.live().iter().for_each(|charge| recorder.add_charge(charge));
        profiler.arrays.live().iter().for_each(|view| recorder.add_view(view));
        recorder.sample(self);
        let client = self.clone();
        sync::spawn("ebbtide-record", move || recorder.keep_sampling(&client))
            .map_err(|cause| error!(Unavailable, "could not start a thread to record: {cause}"))?;
        Ok(recording)
    }
}

impl Recording {
    /// Ends the recording, without waiting for work in flight.
    pub fn finish(self) -> Result<Report> {
        let client = &self.client;
        let recorder = self.recorder.get()?;
        // A sample has the most that buffers held since the previous one. So it takes a second
        // sample for the series to end with what they hold now.
        (0..2).for_each(|_| recorder.sample(client));
        let device_work = client.live()?.backend.finish_timing();
        let log = recorder.end().unwrap_or_default();

        let mut report = ebbtide_profile::Report::new(client.raw_platform(), recorder.now());
        for (key, sampled) in log.spaces {
            let memory =
                client.device(key.device)?.addressable_memories().swap_remove(key.position);
            let mut space = SpaceReport::new(memory.id(), &memory.to_string());
            space.usage = sampled.series.samples();
            space.limit = sampled.limit;
            space.fullest_slabs = sampled.fullest_slabs;
            space.final_slabs = snapshot_slabs(&memory, report.duration);
            if space.usage.iter().any(|it| it.arrays + it.live + it.pending + it.cached > 0) {
                report.spaces.push(space);
            }
        }
        report.peak_at = log.buffers.peak.at;
        report.at_peak = snapshot_of(log.buffers.at_peak());
        report.at_end = snapshot_of(log.buffers.now());
        report.commands =
            attribute(log.commands, device_work, recorder.began, log.forgotten_commands > 0);
        report.forgotten_commands = log.forgotten_commands;
        Ok(Report(report))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // In a forked child both of these fail, and the parent's locks are left alone.
        if let Ok(live) = self.client.live()
            && let Ok(recorder) = self.recorder.get()
        {
            // Once the recorder is detached, the timing may be another recording's.
            live.backend.finish_timing();
            live.profiler.detach();
            recorder.end();
        }
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recording({:?})", self.client)
    }
}

/// What a [`Recording`] saw. It keeps no array or client alive.
pub struct Report(ebbtide_profile::Report);

impl Report {
    /// How long the recording lasted.
    pub fn duration(&self) -> Duration {
        self.0.duration
    }

    /// The most bytes that buffers held at once, in all memory spaces together. It is exact, and
    /// counts all that [`Client::heap_profile`] does except the code of executables.
    pub fn peak_bytes(&self) -> u64 {
        self.0.at_peak.bytes()
    }

    /// The buffers that were alive at the peak, in the format of [`Client::heap_profile`].
    pub fn peak_profile(&self) -> Vec<u8> {
        self.0.at_peak.pprof(&self.0.platform)
    }

    /// Up to 2,048 samples of one of the recorded client's memory spaces, in order of time. There
    /// are none if the space went unused.
    pub fn usage(&self, memory: &Memory) -> &[Usage] {
        self.0.spaces.iter().find(|it| it.id == memory.id()).map_or(&[], |it| &it.usage)
    }

    /// An HTML page that shows memory over time, the slabs, the call sites that hold the most, and
    /// the time that each kernel took on its device. It has no script, and loads nothing.
    pub fn html(&self) -> String {
        self.0.html()
    }

    /// The last 100,000 commands, stream by stream, in the JSON trace format that Perfetto opens.
    /// Kernels, also those of graphs, have the times that their devices measured.
    pub fn timeline(&self) -> String {
        self.0.timeline()
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Report({:?}, with a peak of {} bytes)", self.duration(), self.peak_bytes())
    }
}
