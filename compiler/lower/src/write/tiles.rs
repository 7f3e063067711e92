//! Products on a GPU. A workgroup computes one tile of the result, and each of its threads keeps a
//! few rows and columns of that in registers.
//!
//! A thread's rows and columns come in *fours* of neighbours, so that it can load and store vectors.
//! Every shape of tile adds an element's terms in the same order, so all give the same bits.

use ebbtide_kernel::{Array, DType, Value, Variable};

use super::sides::{BOTH, Side, Sides};
use super::{Job, share};
use crate::flow::{Code, Index, Product, count_of};
use crate::number::Number;

#[derive(Clone, Copy)]
pub(crate) struct TileShape {
    /// The workgroup's threads along the rows, and along the columns.
    pub(crate) threads: [usize; 2],
    /// The fours that each thread has along the rows, and along the columns.
    pub(crate) fours: [usize; 2],
    /// How many terms of each operand pass through shared memory at a time. With none, each thread
    /// loads its own, which suits few rows, or a device whose shared memory is no faster.
    pub(crate) staged: usize,
}

impl TileShape {
    pub(crate) fn threads(&self) -> u32 {
        count_of(&self.threads) as u32
    }

    /// The tile's rows, or its columns.
    fn length(&self, side: Side) -> usize {
        self.threads[side as usize] * self.fours[side as usize] * 4
    }

    /// The tile's rows and columns.
    pub(super) fn lengths(&self) -> [usize; 2] {
        BOTH.map(|side| self.length(side))
    }

    /// The same kind of tile, no larger than a result with these rows and columns needs.
    pub(crate) fn fitted(mut self, sizes: [usize; 2]) -> Self {
        for (side, size) in BOTH.into_iter().zip(sizes) {
            while self.length(side) >= 2 * size.max(4) {
                match self.fours[side as usize] {
                    1 => self.threads[side as usize] /= 2,
                    _ => self.fours[side as usize] /= 2,
                }
            }
        }
        self
    }

    pub(super) fn write<'b>(&self, job: &Job<'b>, product: &Product, unit: Value<'b>) {
        let Job { code, stage, .. } = job;
        let sides = &Sides::of(product, &stage.dims);
        let [batch, row, column] = Index::from_flat(unit, &sides.grid(self.lengths())).fixed();
        let zero = code.builder.constant(job.anchor_dtype(), 0);
        let totals = |_| (0..4 * self.fours[1]).map(|_| code.builder.variable(zero)).collect();
        let unit = Unit {
            code,
            sides,
            shape: *self,
            dtype: job.anchor_dtype(),
            corner: sides.corner(&[], batch),
            first_four: [
                row * (self.length(Side::Rows) / 4),
                column * (self.length(Side::Columns) / 4),
            ],
            thread: Index::from_flat(code.builder.thread(), &self.threads).fixed(),
            totals: (0..4 * self.fours[0]).map(totals).collect(),
        };
        if self.staged > 0 {
            unit.multiply_staged()
        } else {
            unit.multiply_directly()
        }
        unit.finish(job);
    }
}

/// The positions in the four with this `number`, among `size`, each with whether it exists. One that
/// does not is replaced by one that does.
fn four_of<'b>(number: Value<'b>, size: usize) -> [(Value<'b>, Value<'b>); 4] {
    std::array::from_fn(|lane| match size % 4 {
        0 => (number.min(size / 4 - 1) * 4 + lane, number.lt(size / 4)),
        _ => ((number * 4 + lane).min(size - 1), (number * 4 + lane).lt(size)),
    })
}

/// One tile of a product that is being written.
struct Unit<'a, 'b> {
    code: &'a Code<'b>,
    sides: &'a Sides<'a>,
    shape: TileShape,
    dtype: DType,
    corner: Vec<Value<'b>>,
    /// The number of the tile's first four among all rows, and among all columns.
    first_four: [Value<'b>; 2],
    /// This thread's place along the rows, and along the columns.
    thread: [Value<'b>; 2],
    /// This thread's totals, by row and column.
    totals: Vec<Vec<Variable<'b>>>,
}

impl<'b> Unit<'_, 'b> {
    fn size(&self, side: Side) -> usize {
        count_of(&self.sides.side_dims(side))
    }

    /// The number within the tile of one of this thread's fours.
    fn own_four(&self, side: Side, number: Value<'b>) -> Value<'b> {
        number * self.shape.threads[side as usize] + self.thread[side as usize]
    }

    fn own_fours(&self, side: Side) -> impl Iterator<Item = Value<'b>> {
        (0..self.shape.fours[side as usize]).map(move |it| self.own_four(side, self.code.index(it)))
    }

    /// The rows or the columns of the four with this number within the tile.
    fn positions(&self, side: Side, four: Value<'b>) -> [(Value<'b>, Value<'b>); 4] {
        four_of(self.first_four[side as usize] + four, self.size(side))
    }

    fn accumulate(&self, [lhs, rhs]: [Vec<Value<'b>>; 2]) {
        for (row, lhs) in self.totals.iter().zip(lhs) {
            row.iter().zip(&rhs).for_each(|(total, &rhs)| total.set(lhs.mul_add(rhs, total.get())));
        }
    }

    fn multiply_directly(&self) {
        let own = BOTH.map(|side| {
            let positions = self.own_fours(side).flat_map(|four| self.positions(side, four));
            positions.map(|(it, _)| self.sides.moved_to(&self.corner, side, it)).collect::<Vec<_>>()
        });
        self.code.for_each(&self.sides.product.depth, &|position| {
            self.accumulate(BOTH.map(|side| {
                let factor = |axes: &Vec<_>| {
                    self.sides.factors(side)(self.code, axes, position).re.convert(self.dtype)
                };
                own[side as usize].iter().map(factor).collect()
            }));
        });
    }

    /// The distance in shared memory between an operand's terms. The padding spreads them over banks.
    fn pitch(&self, side: Side) -> usize {
        self.shape.length(side) + 4
    }

    fn multiply_staged(&self) {
        let Self { code, shape, .. } = self;
        let builder = code.builder;
        let panels =
            BOTH.map(|side| builder.shared(self.dtype, (shape.staged * self.pitch(side)) as u64));
        let are_along_depth = self.sides.are_along_depth(code);
        code.repeat(count_of(&self.sides.product.depth).div_ceil(shape.staged), |block| {
            for side in BOTH {
                self.stage(side, block, panels[side as usize], are_along_depth[side as usize]);
            }
            builder.barrier();
            code.repeat(shape.staged, |term| {
                self.accumulate(BOTH.map(|side| {
                    let starts =
                        self.own_fours(side).map(|four| term * self.pitch(side) + four * 4);
                    let load = |start: Value<'b>| {
                        (0..4).map(move |lane| panels[side as usize].load(start + lane))
                    };
                    starts.flat_map(load).collect()
                }));
            });
            builder.barrier();
        });
    }

    /// Has the workgroup copy one `block` of an operand's terms to `panel`. Each thread takes four
    /// that are neighbours in memory.
    fn stage(&self, side: Side, block: Value<'b>, panel: Array<'b>, is_along_depth: bool) {
        let Self { code, shape, .. } = self;
        let depth = &self.sides.product.depth;
        let length = shape.length(side);
        let factor = |own, (term, exists)| {
            let position = Index::from_flat(term, depth).axes;
            let axes = self.sides.moved_to(&self.corner, side, own);
            self.sides.factors(side)(code, &axes, &position).or_zero(exists).re.convert(self.dtype)
        };
        share(code.builder, length * shape.staged / 4, |number| {
            if is_along_depth {
                let [own, four] = Index::from_flat(number, &[length, shape.staged / 4]).fixed();
                let position = (self.first_four[side as usize] * 4 + own).min(self.size(side) - 1);
                let terms = four_of(block * (shape.staged / 4) + four, count_of(depth));
                for (lane, value) in (0usize..).zip(terms.map(|term| factor(position, term))) {
                    panel.store((four * 4 + lane) * self.pitch(side) + own, value);
                }
            } else {
                let [within, four] = Index::from_flat(number, &[shape.staged, length / 4]).fixed();
                let term = code.clamp(block * shape.staged + within, count_of(depth) - 1);
                let values = self.positions(side, four).map(|(position, _)| factor(position, term));
                panel.store_run(within * self.pitch(side) + four * 4, &values);
            }
        });
    }

    /// Finishes a row at a time, in a loop, so that the code for what follows the product stays
    /// short. The totals move up a row each time, since registers cannot be indexed.
    fn finish(&self, job: &Job<'b>) {
        let Self { code, totals, .. } = self;
        code.repeat(totals.len(), |number| {
            let row = (self.first_four[0] + self.own_four(Side::Rows, number / 4)) * 4 + number % 4;
            code.builder.when(row.lt(self.size(Side::Rows)), || {
                let axes = self.sides.moved_to(&self.corner, Side::Rows, row);
                for (four, totals) in self.own_fours(Side::Columns).zip(totals[0].chunks(4)) {
                    self.finish_four(job, &axes, four, totals);
                }
            });
            for pair in totals.windows(2) {
                pair[0].iter().zip(&pair[1]).for_each(|(upper, lower)| upper.set(lower.get()));
            }
        });
    }

    fn finish_four(
        &self,
        job: &Job<'b>,
        row: &[Value<'b>],
        four: Value<'b>,
        totals: &[Variable<'b>],
    ) {
        let columns = self.positions(Side::Columns, four);
        let axes = columns.map(|(column, _)| self.sides.moved_to(row, Side::Columns, column));
        let totals: Vec<[Number<'b>; 1]> = totals.iter().map(|it| [it.get().into()]).collect();
        let elements: Vec<_> =
            axes.iter().zip(&totals).map(|(axes, it)| (&axes[..], &it[..])).collect();
        let together = if self.size(Side::Columns).is_multiple_of(4) { 4 } else { 1 };
        for (elements, columns) in elements.chunks(together).zip(columns.chunks(together)) {
            self.code.builder.when(columns[0].1, || job.finish(elements));
        }
    }
}
