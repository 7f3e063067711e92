//! The four ways to release garbage, and the choice among them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use ebbtide_runtime_core::{
    Error, Frontier, MemoryKind, Point, Result, Timeline, catch_panic, error,
};

use crate::Settings;

/// Names a collector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CollectorKind {
    /// Releases at once if no use is pending, else when the uses complete.
    Immediate,
    /// Returns blocks to the pool at once, for streams that are ordered after their uses.
    StreamOrdered,
    /// Releases when the uses complete and the default stream has passed this point.
    DefaultStream,
    /// Releases from a stream of its own, which waits for the uses and never delays others.
    SideStream,
}

impl CollectorKind {
    /// Every kind.
    pub const ALL: &[Self] =
        &[Self::Immediate, Self::StreamOrdered, Self::DefaultStream, Self::SideStream];

    /// The name that it is parsed from and displayed as.
    pub fn name(self) -> &'static str {
        match self {
            Self::Immediate => "immediate",
            Self::StreamOrdered => "stream-ordered",
            Self::DefaultStream => "default-stream",
            Self::SideStream => "side-stream",
        }
    }
}

impl fmt::Display for CollectorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for CollectorKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        Self::ALL.iter().copied().find(|kind| kind.name() == name).ok_or_else(|| {
            let known = Self::ALL.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
            error!(InvalidSetting, "there is no collector {text:?}; choose from {known}")
        })
    }
}

/// A stream that only the collector needs to use.
pub trait SideStream: Send + Sync + 'static {
    /// Queues a wait for `uses` without blocking, and returns the point after it. If it cannot, the
    /// garbage is released when its uses complete.
    fn follow(&self, uses: &Frontier) -> Option<Point>;
}

/// The streams that a memory space has to offer its collector.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Streams {
    /// The default stream's timeline.
    pub compute: Option<Arc<Timeline>>,
    /// A side stream.
    pub side: Option<Arc<dyn SideStream>>,
}

impl Streams {
    /// Offers those that are given.
    pub fn new(compute: Option<Arc<Timeline>>, side: Option<Arc<dyn SideStream>>) -> Self {
        Self { compute, side }
    }
}

/// A [`CollectorKind`] with the stream that it needs.
#[derive(Clone)]
#[non_exhaustive]
pub enum Policy {
    /// See [`CollectorKind::Immediate`].
    Immediate,
    /// See [`CollectorKind::StreamOrdered`].
    StreamOrdered,
    /// See [`CollectorKind::DefaultStream`].
    DefaultStream(Arc<Timeline>),
    /// See [`CollectorKind::SideStream`].
    SideStream(Arc<dyn SideStream>),
}

impl Policy {
    /// The collector that `settings` name. If they name none, device memory gets the stream-ordered
    /// one in fast mode and the default-stream one otherwise, and host memory the immediate one.
    /// Fails if `streams` lacks the stream that the choice needs.
    pub fn select(memory: MemoryKind, settings: &Settings, streams: &Streams) -> Result<Self> {
        let kind = settings.collector.unwrap_or(match (memory, settings.fast) {
            (MemoryKind::Device, true) => CollectorKind::StreamOrdered,
            (MemoryKind::Device, false) => CollectorKind::DefaultStream,
            _ => CollectorKind::Immediate,
        });
        let policy = match kind {
            CollectorKind::Immediate => Some(Self::Immediate),
            CollectorKind::StreamOrdered => Some(Self::StreamOrdered),
            CollectorKind::DefaultStream => streams.compute.clone().map(Self::DefaultStream),
            CollectorKind::SideStream => streams.side.clone().map(Self::SideStream),
        };
        policy.ok_or_else(|| {
            error!(InvalidSetting, "the {kind} collector for {memory} memory was given no stream")
        })
    }

    /// Which collector this is.
    pub fn kind(&self) -> CollectorKind {
        match self {
            Self::Immediate => CollectorKind::Immediate,
            Self::StreamOrdered => CollectorKind::StreamOrdered,
            Self::DefaultStream(_) => CollectorKind::DefaultStream,
            Self::SideStream(_) => CollectorKind::SideStream,
        }
    }

    /// The point that garbage with these uses must wait for besides the uses themselves, if the
    /// policy has one.
    #[inline]
    pub(crate) fn gate<'a>(&self, uses: impl Iterator<Item = &'a Frontier>) -> Option<Point> {
        let all_uses = || uses.flat_map(|uses| uses.iter().cloned()).collect();
        // Either stream may be implemented by the user. If it panics there is no gate, which is
        // safe, because the garbage still waits for its uses.
        match self {
            Self::Immediate | Self::StreamOrdered => None,
            Self::DefaultStream(compute) => catch_panic(|| compute.latest()).ok(),
            Self::SideStream(side) => catch_panic(|| side.follow(&all_uses())).ok().flatten(),
        }
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind().name())
    }
}
