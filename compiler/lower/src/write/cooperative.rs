//! Products of `float16`s on a Vulkan device with cooperative matrices.
//!
//! A workgroup computes one tile of the result, and each of its four subgroups a quarter of that. The
//! factors and the sums both pass through shared memory, so any formula can be fused at either end.

use ebbtide_kernel::{Array, DType, Value};
use ebbtide_runtime_core::contract::Limits;

use super::sides::{BOTH, Side, Sides};
use super::{Job, share};
use crate::flow::{Code, Index, Product, count_of};

/// The subgroups along each side of a tile, and the matrices along each side of a subgroup's part.
const SUBGROUPS: usize = 2;
const MATRICES: usize = 2;
/// How many pairs of terms pass through shared memory at a time.
const PAIRS: usize = 16;
/// The distance between a panel's rows. The padding spreads them over banks.
const PITCH: usize = PAIRS + 4;
/// The most shared memory that a tile takes, for two panels and the sums.
const SHARED_BYTES: u32 = 32 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct CooperativeTiles {
    /// The rows, the columns and the terms of one of the device's products.
    size: [u32; 3],
    pub(super) threads: u32,
}

impl CooperativeTiles {
    /// Returns `None` if the device's products or subgroups do not suit these tiles.
    pub(crate) fn of_device(limits: &Limits) -> Option<Self> {
        let size = limits.half_matrix_size?;
        let threads = limits.subgroup_size?.checked_mul((SUBGROUPS * SUBGROUPS) as u32)?;
        let suits = size.iter().all(|it| [8, 16].contains(it))
            && threads <= limits.max_workgroup_threads?
            && SHARED_BYTES <= limits.max_shared_bytes?;
        suits.then_some(Self { size, threads })
    }

    /// The tile's rows and columns.
    pub(super) fn lengths(&self) -> [usize; 2] {
        BOTH.map(|side| SUBGROUPS * MATRICES * self.size[side as usize] as usize)
    }

    pub(super) fn write<'b>(&self, job: &Job<'b>, product: &Product, unit: Value<'b>) {
        let Job { code, stage, .. } = job;
        let builder = code.builder;
        let sides = &Sides::of(product, &stage.dims);
        let lengths @ [height, width] = self.lengths();
        let [batch, row, column] = Index::from_flat(unit, &sides.grid(lengths)).fixed();
        let corner = sides.corner(&[], batch);
        let unit = Unit { code, sides, corner, first: [row * height, column * width], lengths };

        // Each accumulator comes with its first row and column in the tile.
        let subgroup: [_; 2] = Index::from_flat(builder.subgroup(), &[SUBGROUPS; 2]).fixed();
        let accumulators = (0..MATRICES * MATRICES).map(|number| {
            let own = [number / MATRICES, number % MATRICES];
            let start = |side: usize| (subgroup[side] * MATRICES + own[side]) * self.size[side];
            (builder.accumulator(self.size), [start(0), start(1)])
        });
        let accumulators: Vec<_> = accumulators.collect();

        let panels = lengths.map(|length| builder.shared(DType::U32, (length * PITCH) as u64));
        let are_along_depth = sides.are_along_depth(code);
        code.repeat(count_of(&product.depth).div_ceil(2 * PAIRS), |block| {
            for side in BOTH {
                unit.stage(side, block, panels[side as usize], are_along_depth[side as usize]);
            }
            builder.barrier();
            for pair in (0..PAIRS).step_by(self.size[2] as usize / 2) {
                for (accumulator, starts) in &accumulators {
                    let part = |side: usize| {
                        panels[side].matrix(starts[side] * PITCH + pair, [PITCH as u64, 1])
                    };
                    accumulator.add_product(part(0), part(1));
                }
            }
            builder.barrier();
        });

        let sums = builder.shared(DType::U32, (height * width) as u64);
        for &(accumulator, [row, column]) in &accumulators {
            accumulator.store(sums.matrix(row * width + column, [width as u64, 1]));
        }
        builder.barrier();
        share(builder, height * width, |number| {
            let [row, column] = Index::from_flat(number, &lengths).fixed();
            let (axes, has_row) = unit.locate(&unit.corner, Side::Rows, row);
            let (axes, has_column) = unit.locate(&axes, Side::Columns, column);
            let total = sums.load(number).bitcast(DType::F32).into();
            builder.when(has_row & has_column, || job.finish(&[(&axes, &[total])]));
        });
    }
}

/// One tile of a product that is being written.
struct Unit<'a, 'b> {
    code: &'a Code<'b>,
    sides: &'a Sides<'a>,
    corner: Vec<Value<'b>>,
    /// The tile's first row and column, and how many it has of each.
    first: [Value<'b>; 2],
    lengths: [usize; 2],
}

impl<'b> Unit<'_, 'b> {
    /// The result's `axes`, moved to a row or a column of the tile, and whether that exists. If it
    /// does not, the last one that does is taken.
    fn locate(
        &self,
        axes: &[Value<'b>],
        side: Side,
        own: Value<'b>,
    ) -> (Vec<Value<'b>>, Value<'b>) {
        let size = count_of(&self.sides.side_dims(side));
        let position = self.first[side as usize] + own;
        let (position, exists) = self.code.clamp(position, size - 1);
        (self.sides.moved_to(axes, side, position), exists)
    }

    /// Has the workgroup copy one `block` of an operand's terms to `panel`.
    fn stage(&self, side: Side, block: Value<'b>, panel: Array<'b>, is_along_depth: bool) {
        let Self { code, sides, .. } = self;
        let depth = &sides.product.depth;
        let length = self.lengths[side as usize];
        share(code.builder, length * PAIRS, |number| {
            let (own, pair) = match is_along_depth {
                true => (number / PAIRS, number % PAIRS),
                false => (number % length, number / length),
            };
            let (axes, _) = self.locate(&self.corner, side, own);
            let [low, high] = [0, 1].map(|half| {
                let term = (block * PAIRS + pair) * 2 + half;
                let (term, exists) = code.clamp(term, count_of(depth) - 1);
                let factor = sides.factors(side)(code, &axes, &Index::from_flat(term, depth).axes);
                factor.or_zero(exists).re.bitcast(DType::U16).convert(DType::U32)
            });
            panel.store(own * PITCH + pair, low | high << 16);
        });
    }
}
