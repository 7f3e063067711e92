//! One space's use over time, as SVG.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use ebbtide_runtime_core::Bytes;

use super::recording::SpaceReport;
use super::{Report, Usage};

const LEFT: f64 = 76.0;
const WIDTH: f64 = 900.0;
const TOP: f64 = 24.0;
const HEIGHT: f64 = 220.0;
/// How many columns have a tooltip.
const COLUMNS: u32 = 150;

pub(super) struct Chart<'a> {
    report: &'a Report,
    space: &'a SpaceReport,
    /// The bytes between two grid lines, and at the last.
    step: u64,
    ceiling: u64,
}

impl<'a> Chart<'a> {
    pub(super) fn new(report: &'a Report, space: &'a SpaceReport) -> Self {
        let most = space.usage.iter().map(|it| it.reserved().max(it.arrays)).fold(1, u64::max);
        // A limit that is far off would flatten the rest.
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

    /// The steps of one quantity, from zero and back to zero.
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

    fn axes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for bytes in (0..=self.ceiling / self.step).map(|line| line * self.step) {
            let (y, label) = (self.y(bytes), Bytes(bytes).to_string().replace(".00", ""));
            write!(f, "<path class='grid' d='M{LEFT} {y:.1}h{WIDTH}'/>")?;
            write!(f, "<text class='end' x='{}' y='{:.1}'>{label}</text>", LEFT - 8.0, y + 4.0)?;
        }
        let nanos = self.report.duration.as_nanos() as u64;
        let decade = 10u64.pow((nanos / 8).max(1).ilog10());
        let step = [1, 2, 5].map(|it| it * decade).into_iter().find(|step| nanos / step <= 8);
        let step = step.unwrap_or(10 * decade);
        for at in (0..=nanos / step).map(|tick| Duration::from_nanos(tick * step)) {
            let (x, y) = (self.x(at), self.y(0));
            write!(f, "<path class='grid' d='M{x:.1} {y}v5'/>")?;
            let label = if at.is_zero() { "0".to_owned() } else { format!("{at:?}") };
            write!(f, "<text class='middle' x='{x:.1}' y='{}'>{label}</text>", y + 20.0)?;
        }
        Ok(())
    }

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
        let (usage, width) = (&self.space.usage, WIDTH / f64::from(COLUMNS));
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
