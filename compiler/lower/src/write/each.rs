//! Stages whose elements are each computed by themselves.
//!
//! In C a unit is a tile, whose innermost loop the compiler can vectorise. On a GPU it is one
//! element or four, so that neighbouring threads use neighbouring memory.

use ebbtide_kernel::{Target, Value};

use super::{Job, MIN_INNER_LOOP};
use crate::flow::{Index, Tiling, count_of};
use crate::stage::Stage;

/// About how many instructions a tile takes in C, and its most elements.
const TILE_COST: f64 = 32_768.0;
const MAX_TILE: usize = 4096;

fn tiling(stage: &Stage<'_>, fixed: usize) -> Tiling {
    let least = if stage.effort.steps > 1.0 { 1 } else { 4 * MIN_INNER_LOOP };
    let most = (TILE_COST / stage.effort.total) as usize;
    Tiling::new(&stage.dims[fixed..], most.next_power_of_two().clamp(least, MAX_TILE))
}

fn width(stage: &Stage<'_>, fixed: usize) -> usize {
    if fixed < stage.dims.len() { stage.width } else { 1 }
}

pub(super) fn units(target: Target, stage: &Stage<'_>, fixed: usize) -> usize {
    match target {
        Target::C => tiling(stage, fixed).count(),
        _ => count_of(&stage.dims[fixed..]) / width(stage, fixed),
    }
}

pub(super) fn write<'b>(job: &Job<'b>, outer: &[Value<'b>], unit: Value<'b>) {
    let Job { code, stage, .. } = job;
    if code.builder.target() == Target::C {
        let tile = tiling(stage, outer.len()).tile(unit);
        return tile.for_each(code, MIN_INNER_LOOP, &|_, axes| {
            job.finish(&[(&[outer, axes].concat(), &[])]);
        });
    }
    let run = run_of(unit, width(stage, outer.len()), &stage.dims[outer.len()..]);
    let run: Vec<_> = run.iter().map(|axes| [outer, axes].concat()).collect();
    job.finish(&run.iter().map(|axes| (&axes[..], &[][..])).collect::<Vec<_>>());
}

/// The axes of each element in the run with this `number`, when `dims` is cut into runs of `width`.
/// The last axis must be a multiple of that.
pub(super) fn run_of<'b>(number: Value<'b>, width: usize, dims: &[usize]) -> Vec<Vec<Value<'b>>> {
    let Some((&last, outer)) = dims.split_last() else { return vec![Vec::new()] };
    let mut axes = Index::from_flat(number, &[outer, &[last / width]].concat()).axes;
    let first = axes.pop().expect("there is a last axis") * width;
    (0..width).map(|offset| [&axes[..], &[first + offset]].concat()).collect()
}
