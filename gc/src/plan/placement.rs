//! Where a graph's temporaries lie.

use std::cmp::{self, Reverse};
use std::ops::Range;

use ebbtide_runtime_core::{Result, ensure, error};

use super::occupancy::Occupancy;
use super::sweep;

/// A *host* is a value with a buffer of its own, in which temporaries may lie while it is not live.
/// At most this many are used, the largest first, since each adds to the cost of every search.
const MAX_HOSTS: usize = 32;

/// A placement is good enough when it exceeds the lower bound by at most one part in this many.
const SLACK: u64 = 64;

/// A value's size, and the steps during which it must be kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// Its size.
    pub bytes: u64,
    /// The first step.
    pub first: usize,
    /// The last step, which counts too.
    pub last: usize,
}

/// Where one temporary lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The index of the host whose buffer it borrows, or none for the scratch memory.
    pub host: Option<usize>,
    /// Its first byte there.
    pub offset: u64,
}

/// Places for temporaries, such that no two that are live together overlap.
///
/// Number the steps of your program, and say of each temporary when it is first written and last
/// read. Then allocate one block of [`scratch_bytes`](Self::scratch_bytes) for each run.
///
/// ```
/// use ebbtide_gc::{Lifetime, Placement};
///
/// // A chain: step 0 writes `a`, step 1 turns it into `b`, and step 2 turns that into `c`.
/// let a = Lifetime { bytes: 1024, first: 0, last: 1 };
/// let b = Lifetime { bytes: 1024, first: 1, last: 2 };
/// let c = Lifetime { bytes: 1024, first: 2, last: 3 };
/// let placement = Placement::new(&[a, b, c], &[], 256)?;
/// assert_eq!(placement.scratch_bytes(), 2048);
/// assert_eq!(placement.places()[0], placement.places()[2]);
///
/// // If `c` is an output, its own buffer is free to hold `a` until step 2.
/// let placement = Placement::new(&[a, b], &[c], 256)?;
/// assert_eq!(placement.places()[0].host, Some(0));
/// assert_eq!(placement.scratch_bytes(), 1024);
/// # Ok::<(), ebbtide_gc::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    places: Vec<Place>,
    scratch_bytes: u64,
}

/// Orders the temporaries for placing. It takes a temporary's bytes and the length of its life in
/// steps, and the greatest result goes first.
type Rank = fn(u64, u64) -> (u128, u64);

/// The hosts' buffers and then the scratch memory, laid out as one range of addresses. Some
/// addresses after each host are always taken, so that no temporary lies across two buffers.
struct Problem<'a> {
    temporaries: &'a [Lifetime],
    /// For each host: its index, its first address, and the lifetime of its own value.
    hosts: Vec<(usize, u64, Lifetime)>,
    /// The first address of the scratch memory.
    scratch: u64,
    alignment: u64,
    /// The steps at which a lifetime begins, in order. If two lifetimes overlap they do so at one
    /// of these, so only these count as times.
    starts: Vec<usize>,
}

impl Problem<'_> {
    fn times(&self, &Lifetime { first, last, .. }: &Lifetime) -> Range<usize> {
        let before = |step| self.starts.partition_point(|&start| start < step);
        before(first)..self.starts.partition_point(|&start| start <= last)
    }

    /// No placement needs less scratch memory than this.
    fn least_scratch(&self) -> u64 {
        let own = || self.hosts.iter().map(|host| &host.2);
        let values: Vec<_> = self.temporaries.iter().chain(own()).collect();
        let mut live = 0;
        let mut peak = 0;
        for (_, ends, index) in sweep::events(values.iter().copied()) {
            live = if ends { live - values[index].bytes } else { live + values[index].bytes };
            peak = peak.max(live);
        }
        peak.saturating_sub(own().map(|it| it.bytes).sum())
    }

    /// Places the temporaries in one quick pass, which uses no host.
    fn sweep(&self) -> Placement {
        let offsets = sweep::offsets(self.temporaries, self.alignment);
        let ends = offsets.iter().zip(self.temporaries).map(|(offset, it)| offset + it.bytes);
        let scratch_bytes = ends.max().unwrap_or(0);
        let places = offsets.into_iter().map(|offset| Place { host: None, offset }).collect();
        Placement { places, scratch_bytes }
    }

    /// Gives each temporary the lowest address that is free, those with the greatest `rank` first.
    fn solve(&self, rank: Rank) -> Placement {
        let mut taken = Occupancy::new(self.starts.len());
        for (_, start, own) in &self.hosts {
            let wall = start + own.bytes / self.alignment * self.alignment;
            taken.take(&self.times(own), *start, wall);
            taken.take(&(0..self.starts.len()), wall, wall + self.alignment);
        }
        let mut order: Vec<_> =
            self.temporaries.iter().enumerate().filter(|it| it.1.bytes > 0).collect();
        order.sort_by_key(|(_, it)| {
            (Reverse(rank(it.bytes, (it.last - it.first) as u64)), it.first)
        });

        let mut places = vec![Place::default(); self.temporaries.len()];
        let mut scratch_bytes = 0;
        for (index, temporary) in order {
            let times = self.times(temporary);
            let bytes = temporary.bytes.next_multiple_of(self.alignment);
            let start = taken.find(&times, bytes);
            taken.take(&times, start, start + bytes);
            let host = self.hosts.iter().rfind(|host| host.1 <= start && start < self.scratch);
            places[index] = match host {
                Some(&(host, base, _)) => Place { host: Some(host), offset: start - base },
                None => {
                    scratch_bytes = scratch_bytes.max(start - self.scratch + temporary.bytes);
                    Place { host: None, offset: start - self.scratch }
                }
            };
        }
        Placement { places, scratch_bytes }
    }
}

impl Placement {
    /// Places `temporaries` at multiples of `alignment`, in O(n log n) where one best-fit pass wastes
    /// little. Otherwise it searches for a tighter placement, with bounded work for each temporary.
    ///
    /// `hosts` are values that have a buffer of their own all along, such as outputs. Temporaries may
    /// lie there outside the host's lifetime. Only the 32 largest hosts are used.
    ///
    /// It fails if `alignment` is no power of two, if a lifetime ends before it begins, or if the
    /// sizes add up to 2⁶³ bytes.
    pub fn new(temporaries: &[Lifetime], hosts: &[Lifetime], alignment: u64) -> Result<Self> {
        ensure!(alignment.is_power_of_two(), InvalidArgument, "{alignment} is no power of two");
        let all = || temporaries.iter().chain(hosts);
        let valid = all().all(|it| it.first <= it.last);
        ensure!(valid, InvalidArgument, "a lifetime ends before it begins");
        let add = |sum: u64, it: &Lifetime| sum.checked_add(it.bytes)?.checked_add(alignment);
        all().try_fold(0, add).filter(|&sum| sum <= i64::MAX as u64).ok_or_else(|| {
            error!(LimitExceeded, "the values' sizes add up to more than {} bytes", i64::MAX)
        })?;

        let mut largest: Vec<_> =
            hosts.iter().enumerate().filter(|it| it.1.bytes >= alignment).collect();
        largest.sort_by_key(|(_, host)| Reverse(host.bytes));
        let mut scratch = 0;
        let mut lay = |(index, host): (usize, &Lifetime)| {
            let start = scratch;
            scratch += (host.bytes / alignment + 1) * alignment;
            (index, start, *host)
        };
        let hosts: Vec<_> = largest.into_iter().take(MAX_HOSTS).map(&mut lay).collect();
        let mut starts: Vec<_> = all().map(|it| it.first).collect();
        starts.sort_unstable();
        starts.dedup();
        let problem = Problem { temporaries, hosts, scratch, alignment, starts };

        // Packing is NP-hard, and each of these orders is the best for some graphs.
        let ranks: [Rank; 3] = [
            |bytes, steps| (bytes.into(), steps),
            |bytes, steps| (u128::from(bytes) * (u128::from(steps) + 1), bytes),
            |bytes, steps| (steps.into(), bytes),
        ];
        let mut best = problem.sweep();
        let least = problem.least_scratch();
        for rank in ranks {
            if best.scratch_bytes <= least + least / SLACK {
                break;
            }
            best = cmp::min_by_key(best, problem.solve(rank), |it| it.scratch_bytes);
        }
        Ok(best)
    }

    /// Each temporary's place, in the order they were given.
    pub fn places(&self) -> &[Place] {
        &self.places
    }

    /// The size of the scratch memory.
    pub fn scratch_bytes(&self) -> u64 {
        self.scratch_bytes
    }
}
