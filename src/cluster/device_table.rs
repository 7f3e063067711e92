//! The table of all the devices in a job, and the exchange that builds it when a client starts.
//!
//! A device's id is its index in this table. A backend knows only the devices of its own process,
//! and numbers those from 0.

use std::ops::Range;

use ebbtide_runtime_core::wire::{Reader, Writer};
use ebbtide_runtime_core::{DeviceInfo, MemoryInfo, PlatformInfo, ensure};

use super::Job;
use super::exchange::{Link, zeroed};
use crate::{Future, MemoryKind, Result};

/// The most bytes in which one process may describe its devices.
const MAX_DESCRIPTION: usize = 1 << 20;

pub(crate) struct DeviceEntry {
    pub(crate) process_index: usize,
    pub(crate) info: DeviceInfo,
}

/// The devices of all the processes, and this process's place among them.
pub(crate) struct DeviceTable {
    pub(crate) process_index: usize,
    pub(crate) process_count: usize,
    /// Indexed by id. The devices of the first process come first, then those of the second, and so
    /// on.
    pub(crate) devices: Vec<DeviceEntry>,
    /// The ids of this process's devices.
    pub(crate) local: Range<usize>,
}

/// Encodes what other processes learn of these devices: the kind of each, and for each of its
/// memory spaces the kind and whether the host can see it.
fn describe(devices: &[DeviceInfo]) -> Result<Vec<u8>> {
    let space = |it: &MemoryInfo| (it.kind.name().to_owned(), it.host_visible);
    let device = |it: &DeviceInfo| (it.kind.clone(), it.memories.iter().map(space).collect());
    let mut out = Writer::default();
    out.list::<(String, Vec<_>)>(&devices.iter().map(device).collect::<Vec<_>>());
    out.finish()
}

/// Decodes the result of [`describe`]. It ignores padding at the end, and skips kinds of memory
/// that this version does not know.
fn parse(description: &[u8]) -> Result<Vec<DeviceInfo>> {
    let space = |(name, host_visible): (String, bool)| {
        let mut space = MemoryInfo::new(*MemoryKind::ALL.iter().find(|it| it.name() == name)?, 0);
        space.host_visible = host_visible;
        Some(space)
    };
    let device = |(kind, spaces): (String, Vec<_>)| {
        let spaces: Vec<_> = spaces.into_iter().filter_map(space).collect();
        ensure!(!spaces.is_empty(), Cluster, "another process has a device with no known memory");
        Ok(DeviceInfo::new(&kind, spaces))
    };
    Reader(description).get::<Vec<_>>()?.into_iter().map(device).collect()
}

/// Returns the devices of each process. An all-gather needs the same length from all, so the
/// processes first gather the lengths of their descriptions, and then pad them to the longest.
fn exchange(link: &mut Link, own: Result<PlatformInfo>) -> Result<Vec<Vec<DeviceInfo>>> {
    let action = format!("join on {}", own.as_ref().map_or("", |it| &it.name));
    // The descriptions may differ in length, so no length is compared yet.
    let mut own = link.agree(&action, own.and_then(|it| describe(&it.devices)), |_| 0)?;
    let mut lengths = vec![0; 8 * link.process_count];
    link.all_gather(&(own.len() as u64).to_le_bytes(), &mut lengths, &mut [])?;
    let longest = lengths.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)).max().unwrap_or(0);
    ensure!(
        (own.len() as u64..=MAX_DESCRIPTION as u64).contains(&longest),
        LimitExceeded,
        "a process describes its devices in {longest} bytes; the limit is {MAX_DESCRIPTION}"
    );
    own.resize(longest as usize, 0);
    // They agree again, in case one process cannot allocate the result.
    let mut all = link.agree(&action, zeroed(own.len() * link.process_count), |_| own.len())?;
    link.all_gather(&own, &mut all, &mut [])?;
    all.chunks(own.len()).map(parse).collect()
}

impl DeviceTable {
    fn new(process_index: usize, processes: Vec<Vec<DeviceInfo>>) -> Self {
        let first: usize = processes[..process_index].iter().map(Vec::len).sum();
        let local = first..first + processes[process_index].len();
        let process_count = processes.len();
        let devices = processes.into_iter().enumerate().flat_map(|(process_index, devices)| {
            devices.into_iter().map(move |info| DeviceEntry { process_index, info })
        });
        Self { process_index, process_count, devices: devices.collect(), local }
    }

    pub(crate) fn single_process(own: &PlatformInfo) -> Self {
        Self::new(0, vec![own.devices.clone()])
    }

    /// Exchanges devices with the other processes, and blocks until they have all joined. If `own`
    /// is an error, because this process's backend did not start, the others fail with that reason.
    pub(crate) fn join(job: &Job, own: Result<&PlatformInfo>) -> Result<Self> {
        let sent = own.clone().cloned();
        let pending = job.queue(&Future::ready(), |link| exchange(link, sent));
        let own = own?;
        let mut processes = pending?.take()?;
        // The descriptions leave out some details, which are known for this process's own devices.
        processes[job.process_index].clone_from(&own.devices);
        Ok(Self::new(job.process_index, processes))
    }
}
