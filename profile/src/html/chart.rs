//! Draws one memory space's use over time, as an SVG chart for the page.
//!
//! Live, pending and cached bytes are stacked areas, and the bytes that buffers hold are a line
//! over them. The classes of the shapes get their colours from `page.css`.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use ebbtide_runtime_core::Bytes;

use crate::{Report, SpaceReport, Usage};

// The plotting area, within a view box of 1000 by 272 units.
const LEFT: f64 = 76.0;
const WIDTH: f64 = 900.0;
const TOP: f64 = 24.0;
const HEIGHT: f64 = 220.0;
/// The plot is covered by this many invisible columns, each with a tooltip of the values there.
const COLUMNS: u32 = 150;

pub(super) struct Chart<'a> {
    report: &'a Report,
    space: &'a SpaceReport,
    /// The bytes between two grid lines.
    step: u64,
    /// The bytes at the top grid line.
    ceiling: u64,
}

impl<'a> Chart<'a> {
    pub(super) fn new(report: &'a Report, space: &'a SpaceReport) -> Self {
        let most = space.usage.iter().map(|it| it.reserved().max(it.arrays)).fold(1, u64::max);
        // The axis reaches the limit only if at least half of it was used. Otherwise the curves
        // would be too flat to read.
        let most = space.limit.filter(|limit| limit / 2 <= most).map_or(most, |it| it.max(most));
        let step = most.div_ceil(6).next_power_of_two();
        Self { report, space, step, ceiling: most.next_multiple_of(step) }
    }

    fn x(&self, at: Duration) -> f64 {
        LEFT + WIDTH * at.div_duration_f64(self.report.duration.max(Duration::from_nanos(1)))
    }

    fn y(&self, bytes: u64) -> f64 {
        TOP + HEIGHT * (1.0 - bytes as f64 / self.ceiling as f64)
    }

    /// Draws one quantity as a step curve that starts at zero. An area's curve returns to zero at
    /// the right edge, so that it can be filled. The curve of class `arrays` is a line and does
    /// not.
    fn path(&self, f: &mut Formatter<'_>, class: &str, bytes: fn(&Usage) -> u64) -> fmt::Result {
        write!(f, "<path class='{class}' d='M{LEFT} {}", self.y(0))?;
        for it in &self.space.usage {
            write!(f, "H{:.1}V{:.1}", self.x(it.at), self.y(bytes(it)))?;
        }
        write!(f, "H{}", LEFT + WIDTH)?;
        if class != "arrays" {
            write!(f, "V{}", self.y(0))?;
        }
        f.write_str("'/>")
    }

    /// Draws the grid lines of bytes, and ticks of time at 1, 2 or 5 times a power of ten.
    fn axes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for bytes in (0..=self.ceiling / self.step).map(|line| line * self.step) {
            let y = self.y(bytes);
            let label = Bytes(bytes).to_string().replace(".00", "");
            write!(f, "<path class='grid' d='M{LEFT} {y:.1}h{WIDTH}'/>")?;
            write!(f, "<text class='end' x='{}' y='{:.1}'>{label}</text>", LEFT - 8.0, y + 4.0)?;
        }
        let nanos = self.report.duration.as_nanos() as u64;
        let decade = 10u64.pow((nanos / 8).max(1).ilog10());
        let step = [1, 2, 5].map(|it| it * decade).into_iter().find(|step| nanos / step <= 8);
        let step = step.unwrap_or(10 * decade);
        for at in (0..=nanos / step).map(|tick| Duration::from_nanos(tick * step)) {
            let x = self.x(at);
            let y = self.y(0);
            write!(f, "<path class='grid' d='M{x:.1} {y}v5'/>")?;
            let label = if at.is_zero() { "0".to_owned() } else { format!("{at:?}") };
            write!(f, "<text class='middle' x='{x:.1}' y='{}'>{label}</text>", y + 20.0)?;
        }
        Ok(())
    }

    /// Marks the limit, if it is within the chart, and the time of the peak.
    fn marks(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(limit) = self.space.limit.filter(|&limit| limit <= self.ceiling) {
            let y = self.y(limit);
            write!(f, "<path class='limit' d='M{LEFT} {y:.1}h{WIDTH}'/>")?;
        }
        let x = self.x(self.report.peak_at);
        write!(f, "<path class='peak' d='M{x:.1} {}v{}'/>", TOP - 6.0, HEIGHT + 6.0)?;
        write!(f, "<text class='middle' x='{x:.1}' y='{}'>peak</text>", TOP - 11.0)
    }

    fn tooltips(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let usage = &self.space.usage;
        let width = WIDTH / f64::from(COLUMNS);
        for column in 0..COLUMNS {
            let at = self.report.duration * (column + 1) / COLUMNS;
            let Some(it) = usage[..usage.partition_point(|it| it.at <= at)].last() else {
                continue;
            };
            let x = LEFT + width * f64::from(column);
            write!(f, "<rect class='probe' x='{x}' y='{TOP}' width='{width}' height='{HEIGHT}'>")?;
            write!(f, "<title>{at:.1?}\narrays {}", Bytes(it.arrays))?;
            if self.space.limit.is_some() {
                let [live, pending, cached] = [it.live, it.pending, it.cached].map(Bytes);
                write!(f, "\nlive {live}\npending {pending}\ncached {cached}")?;
            }
            f.write_str("</title></rect>")?;
        }
        Ok(())
    }
}

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("<svg viewBox='0 0 1000 272' role='img' aria-label='Bytes over time'>")?;
        self.axes(f)?;
        if self.space.limit.is_some() {
            // The areas are stacked by drawing each smaller sum over the larger one.
            self.path(f, "cached", Usage::reserved)?;
            self.path(f, "pending", |it| it.live + it.pending)?;
            self.path(f, "live", |it| it.live)?;
        } else {
            self.path(f, "live", |it| it.arrays)?;
        }
        self.path(f, "arrays", |it| it.arrays)?;
        self.marks(f)?;
        self.tooltips(f)?;
        f.write_str("</svg>")
    }
}
