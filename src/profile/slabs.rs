//! A space's slabs as SVG: a row for each, in room that does not grow with the number of blocks.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};

use ebbtide_runtime_core::Bytes;

use super::heap::count;
use crate::{BlockMap, BlockState, SlabMap};

const MAX_ROWS: usize = 24;
const LEFT: f64 = 76.0;
const WIDTH: f64 = 770.0;
const ROW: f64 = 22.0;
const BAR: f64 = 16.0;
/// Blocks that are narrower share a cell, whose height they divide.
const MIN_CELL: f64 = 3.0;
const STATES: [(BlockState, &str); 3] =
    [(BlockState::Free, "cached"), (BlockState::Pending, "pending"), (BlockState::Live, "live")];

pub(super) struct Slabs<'a>(pub(super) &'a [SlabMap]);

fn size(blocks: &[BlockMap]) -> u64 {
    blocks.iter().map(|block| block.size).sum()
}

fn cell(
    f: &mut Formatter<'_>,
    blocks: &[BlockMap],
    (x, mut y): (f64, f64),
    width: f64,
) -> fmt::Result {
    // A gap sets a wide block off from the next.
    let width = if width > 2.0 * MIN_CELL { width - 1.0 } else { width };
    for (state, class) in STATES {
        let bytes: u64 = blocks.iter().filter(|it| it.state == state).map(|it| it.size).sum();
        if bytes > 0 {
            let height = BAR * bytes as f64 / size(blocks) as f64;
            write!(f, "<path class='{class}' d='M{x:.1} {y:.1}h{width:.1}v{height:.1}H{x:.1}'>")?;
            write!(f, "<title>{} {class}</title></path>", Bytes(bytes))?;
            y += height;
        }
    }
    Ok(())
}

fn row(f: &mut Formatter<'_>, index: usize, blocks: &[BlockMap], note: &str) -> fmt::Result {
    let (y, bytes) = (ROW * index as f64, size(blocks));
    write!(f, "<text class='end' x='{}' y='{}'>{}</text>", LEFT - 8.0, y + 12.0, Bytes(bytes))?;
    write!(f, "<text x='{}' y='{}'>{note}</text>", LEFT + WIDTH + 8.0, y + 12.0)?;
    let width_of = |block: &BlockMap| WIDTH * block.size as f64 / bytes as f64;
    let (mut first, mut x, mut width) = (0, LEFT, 0.0);
    for (last, block) in blocks.iter().enumerate() {
        width += width_of(block);
        if width >= MIN_CELL || blocks.get(last + 1).is_none_or(|next| width_of(next) >= MIN_CELL) {
            cell(f, &blocks[first..=last], (x, y), width)?;
            (first, x, width) = (last + 1, x + width, 0.0);
        }
    }
    Ok(())
}

impl Display for Slabs<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (mut divided, whole): (Vec<_>, Vec<_>) =
            self.0.iter().partition(|slab| slab.blocks.len() > 1);
        divided.sort_by_key(|slab| Reverse(slab.size));
        let more = divided.split_off(divided.len().min(MAX_ROWS));
        let own = divided.chunks(1).map(|it| (it, count(it[0].blocks.len() as u64, "block")));
        let shared = [(&more[..], "more slab"), (&whole[..], "undivided slab")]
            .map(|(slabs, noun)| (slabs, count(slabs.len() as u64, noun)));
        let rows: Vec<_> = own.chain(shared).filter(|(slabs, _)| !slabs.is_empty()).collect();
        let height = ROW * rows.len() as f64;
        write!(f, "<svg class='slabs' viewBox='0 0 1000 {height}' role='img' aria-label='Slabs'>")?;
        for (index, (slabs, note)) in rows.into_iter().enumerate() {
            let blocks: Vec<_> = slabs.iter().flat_map(|slab| &slab.blocks).copied().collect();
            row(f, index, &blocks, &note)?;
        }
        f.write_str("</svg>")
    }
}
