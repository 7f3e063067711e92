//! The page's table of the time that the devices spent on each kernel.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::Text;
use crate::heap::counted;
use crate::{Command, DeviceWork};

/// The most rows in the table. Each row is one name.
const MAX_ROWS: usize = 20;

/// All the runs of the kernels that have one name.
#[derive(Default)]
struct Runs {
    count: u64,
    total: Duration,
    longest: Duration,
}

/// Displays as the section for these commands, or as nothing if no device has timed any of them.
pub(super) struct Kernels<'a>(pub(super) &'a [Command]);

impl Display for Kernels<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut by_name = BTreeMap::<&str, Runs>::new();
        for DeviceWork { name, duration, .. } in self.0.iter().flat_map(|it| &it.device_work) {
            let runs = by_name.entry(name).or_default();
            runs.count += 1;
            runs.total = runs.total.saturating_add(*duration);
            runs.longest = runs.longest.max(*duration);
        }
        if by_name.is_empty() {
            return Ok(());
        }
        let mut rows = Vec::from_iter(by_name);
        rows.sort_by_key(|(_, runs)| Reverse(runs.total));
        let sum = |rows: &[(&str, Runs)]| {
            rows.iter().map(|(_, runs)| runs.total).fold(Duration::ZERO, Duration::saturating_add)
        };
        let all = sum(&rows);
        write!(
            f,
            "<section><h2>Time on the device <small>{all:.1?} in all</small></h2><table><tr>\
             <th>Time</th><th>Share</th><th>Runs</th><th>Mean</th><th>Longest</th><th>Kernel</th></tr>"
        )?;
        for (name, Runs { count, total, longest }) in rows.iter().take(MAX_ROWS) {
            let percent = 100.0 * total.div_duration_f64(all.max(Duration::from_nanos(1)));
            let mean = Duration::from_nanos((total.as_nanos() / u128::from(*count)) as u64);
            write!(
                f,
                "<tr><td>{total:.1?}</td><td><span class='bar'><i style='width:{percent:.1}%'></i>\
                 </span>{percent:.0}%</td><td>{count}</td><td>{mean:.1?}</td><td>{longest:.1?}</td>\
                 <td>{}</td></tr>",
                Text(name)
            )?;
        }
        f.write_str("</table>")?;
        if let Some(rest @ [_, ..]) = rows.get(MAX_ROWS..) {
            let others = counted(rest.len() as u64, "other kernel");
            write!(f, "<p>And {:.1?} in {others}.</p>", sum(rest))?;
        }
        f.write_str("</section>")
    }
}
