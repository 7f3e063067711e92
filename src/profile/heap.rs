//! What is alive now, by call site.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use ebbtide_runtime_core::{Bytes, MemoryId};

use super::pprof::Profile;
use super::{Frame, Traceback};
use crate::array::View;
use crate::{Client, Error, ErrorKind, Memory, Result};

/// How many sites an out-of-memory error names, and how many frames of each.
const BLAMED_SITES: usize = 5;
const BLAMED_FRAMES: usize = 3;
/// How many stacks, the largest first, it resolves to find those.
const RESOLVED_STACKS: usize = 1024;

/// What profiles know of a buffer. Each of its views has a copy.
#[derive(Clone)]
pub(crate) struct Holding {
    pub(crate) site: Traceback,
    pub(crate) bytes: u64,
    pub(crate) memory: MemoryId,
    /// Whether the memory is other code's, and so takes nothing from the space.
    pub(crate) aliased: bool,
}

/// The buffers of one call site.
#[derive(Clone, Copy, Default)]
pub(super) struct Share {
    pub(super) buffers: u64,
    pub(super) bytes: u64,
}

impl Share {
    fn add(&mut self, buffers: u64, bytes: u64) {
        self.buffers += buffers;
        self.bytes += bytes;
    }
}

fn largest_first<K>(shares: HashMap<K, Share>) -> Vec<(K, Share)> {
    let mut sites = Vec::from_iter(shares);
    sites.sort_by_key(|(_, share)| Reverse((share.bytes, share.buffers)));
    sites
}

/// How many buffers there are of each site, size and device.
#[derive(Default)]
pub(super) struct Census(HashMap<(Traceback, u64, usize), u64>);

impl<'a> FromIterator<&'a Holding> for Census {
    fn from_iter<I: IntoIterator<Item = &'a Holding>>(holdings: I) -> Self {
        let mut counts = HashMap::<_, u64>::new();
        for it in holdings {
            *counts.entry((&it.site, it.bytes, it.memory.device)).or_default() += 1;
        }
        let own = |((site, bytes, device), count): ((&Traceback, _, _), _)| {
            ((site.clone(), bytes, device), count)
        };
        Self(counts.into_iter().map(own).collect())
    }
}

impl Census {
    /// Its sites, the largest first.
    pub(super) fn sites(&self) -> Vec<(&Traceback, Share)> {
        let mut shares = HashMap::<_, Share>::new();
        for ((site, bytes, _), count) in &self.0 {
            shares.entry(site).or_default().add(*count, count * bytes);
        }
        largest_first(shares)
    }

    /// Like [`sites`](Self::sites), where stacks with the same innermost frames are one site.
    fn briefly(&self) -> Vec<(String, Share)> {
        let mut shares = HashMap::<_, Share>::new();
        for (rank, (site, share)) in self.sites().into_iter().enumerate() {
            let mut frames = if rank < RESOLVED_STACKS { site.frames() } else { Vec::new() };
            frames.resize(frames.len().clamp(1, BLAMED_FRAMES), Frame::default());
            let frames: Vec<_> = frames.iter().map(Frame::to_string).collect();
            shares.entry(frames.join(", from ")).or_default().add(share.buffers, share.bytes);
        }
        largest_first(shares)
    }

    pub(super) fn profile(&self, platform: &str) -> Profile {
        let mut profile = Profile::new();
        for ((site, bytes, device), &count) in &self.0 {
            let labels = [("kind", "buffer"), ("device", &format!("{platform}:{device}"))];
            profile.add(site, count, *bytes, &labels);
        }
        profile
    }
}

impl Client {
    /// Counts each live buffer that is `wanted` once.
    fn census(&self, wanted: impl Fn(&View) -> bool) -> Result<Census> {
        let (views, mut seen) = (self.live()?.arrays.live(), HashSet::new());
        let counted = views.iter().filter(|view| {
            wanted(view)
                && !view.is_deleted()
                && (!view.may_share_buffer() || seen.insert(view.buffer_id()))
        });
        Ok(counted.map(|view| view.holding()).collect())
    }

    /// Its live buffers and executables by where they were made, as an uncompressed pprof profile.
    /// A buffer counts once and in full, however many views it has and whatever they cover.
    pub fn heap_profile(&self) -> Result<Vec<u8>> {
        let mut profile = self.census(|_| true)?.profile(self.raw_platform());
        let (executables, mut counts) = (self.live_executables()?, HashMap::<_, u64>::new());
        for it in &executables {
            *counts.entry((it.traceback(), it.code_size())).or_default() += 1;
        }
        for ((site, size), count) in counts {
            profile.add(site, count, size, &[("kind", "executable")]);
        }
        Ok(profile.encode())
    }
}

impl Memory {
    /// Adds to an out-of-memory error the sites that hold most of the space that it names, or
    /// else of this one. A call may run out elsewhere: in staging, or on another shard's device.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::OutOfMemory {
            return error;
        }
        let (client, mut text) = (self.device().client(), error.to_string());
        let mut spaces =
            client.local_devices().into_iter().flat_map(|it| it.addressable_memories());
        // The backend numbers only this process's devices.
        let theirs = |it: &Self| {
            let device = it.device().local_hardware_id().unwrap_or_default();
            format!("{} memory of {}:{device}:", it.kind(), client.raw_platform())
        };
        let named = spaces.find(|it| text.contains(&theirs(it)));
        let space = named.as_ref().unwrap_or(self);
        text = text.replacen(
            &theirs(space),
            &format!("{} memory of {}:", space.kind(), space.device()),
            1,
        );
        let is_here = |view: &View| {
            view.holding().memory == space.id() && !view.holding().aliased && !view.is_spilled()
        };
        let census = client.census(is_here).unwrap_or_default();
        let sites = census.briefly();
        if sites.is_empty() {
            return Error::new(ErrorKind::OutOfMemory, text);
        }
        let _ = write!(text, "\nThe call sites that hold most of {space}:");
        for (site, Share { buffers, bytes }) in sites.iter().take(BLAMED_SITES) {
            let (bytes, buffers) = (Bytes(*bytes), count(*buffers, "buffer"));
            let _ = write!(text, "\n  {bytes} in {buffers} at {site}");
        }
        if let Some(rest @ [_, ..]) = sites.get(BLAMED_SITES..) {
            let bytes = Bytes(rest.iter().map(|(_, share)| share.bytes).sum());
            let _ = write!(text, "\n  {bytes} at {}", count(rest.len() as u64, "other site"));
        }
        Error::new(ErrorKind::OutOfMemory, text)
    }
}

/// `1 buffer`, `2 buffers`.
pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
