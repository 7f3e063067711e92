//! Draws a memory space's slabs as an SVG picture for the page: one bar for each slab, divided into
//! its blocks.
//!
//! The picture's size is bounded however many slabs and blocks there are. Narrow blocks share a
//! cell, and only the largest divided slabs get a row of their own.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};

use ebbtide_runtime_core::Bytes;

use crate::heap::counted;
use crate::report::{Block, bytes_of};
use crate::{BlockUse, Slab};

/// The most slabs that get a row of their own.
const MAX_ROWS: usize = 24;
// The layout, within a view box that is 1000 units wide.
const LEFT: f64 = 76.0;
const WIDTH: f64 = 770.0;
const ROW_HEIGHT: f64 = 22.0;
const BAR_HEIGHT: f64 = 16.0;
/// Neighbouring blocks that are narrower than this share a cell.
const MIN_CELL: f64 = 3.0;
/// The CSS class of each state, in the order in which a cell stacks them from its top.
const STATES: [(BlockUse, &str); 3] =
    [(BlockUse::Cached, "cached"), (BlockUse::Pending, "pending"), (BlockUse::Live, "live")];

pub(super) struct Slabs<'a>(pub(super) &'a [Slab]);

/// Draws one cell of a bar. Its height is divided among the states of `blocks`, by their bytes.
fn cell(f: &mut Formatter<'_>, blocks: &[Block], x: f64, mut y: f64, width: f64) -> fmt::Result {
    // A wide cell leaves a gap, so that it can be told from the next.
    let width = if width > 2.0 * MIN_CELL { width - 1.0 } else { width };
    for (state, class) in STATES {
        let bytes: u64 = blocks.iter().filter(|it| it.state == state).map(|it| it.bytes).sum();
        if bytes > 0 {
            let height = BAR_HEIGHT * bytes as f64 / bytes_of(blocks) as f64;
            write!(f, "<path class='{class}' d='M{x:.1} {y:.1}h{width:.1}v{height:.1}H{x:.1}'>")?;
            write!(f, "<title>{} {class}</title></path>", Bytes(bytes))?;
            y += height;
        }
    }
    Ok(())
}

/// Draws the bar of row number `index`, with its size on the left and `note` on the right.
fn row(f: &mut Formatter<'_>, index: usize, blocks: &[Block], note: &str) -> fmt::Result {
    let y = ROW_HEIGHT * index as f64;
    let bytes = bytes_of(blocks);
    write!(f, "<text class='end' x='{}' y='{}'>{}</text>", LEFT - 8.0, y + 12.0, Bytes(bytes))?;
    write!(f, "<text x='{}' y='{}'>{note}</text>", LEFT + WIDTH + 8.0, y + 12.0)?;
    let width_of = |block: &Block| WIDTH * block.bytes as f64 / bytes as f64;
    // The cell that is being filled starts at `x`, with the block `first`.
    let mut first = 0;
    let mut x = LEFT;
    let mut width = 0.0;
    for (last, block) in blocks.iter().enumerate() {
        width += width_of(block);
        if width >= MIN_CELL || blocks.get(last + 1).is_none_or(|next| width_of(next) >= MIN_CELL) {
            cell(f, &blocks[first..=last], x, y, width)?;
            first = last + 1;
            x += width;
            width = 0.0;
        }
    }
    Ok(())
}

impl Display for Slabs<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (mut divided, whole): (Vec<_>, Vec<_>) =
            self.0.iter().partition(|slab| slab.blocks.len() > 1);
        divided.sort_by_cached_key(|slab| Reverse(slab.bytes()));
        // The smaller divided slabs share one row, and the slabs of a single block share another.
        let more = divided.split_off(divided.len().min(MAX_ROWS));
        let own = divided.chunks(1).map(|it| (it, counted(it[0].blocks.len() as u64, "block")));
        let shared = [(&more[..], "more slab"), (&whole[..], "undivided slab")]
            .map(|(slabs, noun)| (slabs, counted(slabs.len() as u64, noun)));
        let rows: Vec<_> = own.chain(shared).filter(|(slabs, _)| !slabs.is_empty()).collect();
        let height = ROW_HEIGHT * rows.len() as f64;
        write!(f, "<svg class='slabs' viewBox='0 0 1000 {height}' role='img' aria-label='Slabs'>")?;
        for (index, (slabs, note)) in rows.into_iter().enumerate() {
            let blocks: Vec<_> = slabs.iter().flat_map(|slab| &slab.blocks).copied().collect();
            row(f, index, &blocks, &note)?;
        }
        f.write_str("</svg>")
    }
}
