//! Products in C, where each unit hands one tile of the result to the CPU backend's library.
//!
//! An operand that is a strided view of memory is passed as it is. Any other, such as the patches of
//! a convolution, is first computed into a panel that stays in the cache. What follows the product is
//! applied to the tile while that is there too.

use ebbtide_kernel::{DType, Matrix, Value};

use super::sides::{BOTH, Side, Sides};
use super::{Job, MIN_INNER_LOOP};
use crate::flow::{Code, Index, Product, Tile, Tiling, count_of};

/// The most bytes of a panel, and of a tile of the result.
const MAX_PANEL_BYTES: usize = 256 << 10;
/// Tiles are made smaller until there are this many, to keep the cores busy.
const ENOUGH_TILES: usize = 8;
/// But the library is slower on a shorter side, or on fewer multiplications, than these.
const MIN_SIDE: usize = 64;
const MIN_TILE_WORK: usize = 1 << 20;

pub(crate) struct LibraryTiles {
    /// How the rows are cut, and how the columns are.
    sides: [Tiling; 2],
    /// How the depth is cut, if an operand needs a panel.
    blocks: Tiling,
    dtype: DType,
}

impl LibraryTiles {
    pub(crate) fn new(sides: &Sides<'_>, dtype: DType) -> Self {
        let [batch, rows, columns, depth] = sides.sizes();
        let room = MAX_PANEL_BYTES / dtype.size();
        let mut most = [rows, columns].map(|size| size.min(1 << (room.ilog2() / 2)));
        loop {
            let tiles = count_of(&[batch, rows.div_ceil(most[0]), columns.div_ceil(most[1])]);
            let longer = usize::from(most[1] > most[0]);
            let work = count_of(&[most[0], most[1], depth]);
            if tiles >= ENOUGH_TILES || most[longer] < 2 * MIN_SIDE || work < 2 * MIN_TILE_WORK {
                break;
            }
            most[longer] = most[longer].div_ceil(2).next_multiple_of(8);
        }
        let tilings = BOTH.map(|side| Tiling::new(&sides.side_dims(side), most[side as usize]));
        let widest = tilings[0].len().max(tilings[1].len());
        Self { sides: tilings, blocks: Tiling::new(&sides.product.depth, room / widest), dtype }
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        let [rows, columns] = self.sides.each_ref().map(Tiling::len);
        (rows * columns + (rows + columns) * self.blocks.len()) * self.dtype.size()
    }

    fn grid(&self, sides: &Sides<'_>, fixed: usize) -> [usize; 3] {
        [count_of(&sides.batch_dims(fixed)), self.sides[0].count(), self.sides[1].count()]
    }

    pub(super) fn units(&self, sides: &Sides<'_>, fixed: usize) -> usize {
        count_of(&self.grid(sides, fixed))
    }

    pub(super) fn write<'b>(
        &self,
        job: &Job<'b>,
        product: &Product,
        outer: &[Value<'b>],
        unit: Value<'b>,
    ) {
        let Job { code, stage, .. } = job;
        let sides = &Sides::of(product, &stage.dims);
        let [batch, row, column] = Index::from_flat(unit, &self.grid(sides, outer.len())).fixed();
        let tiles = [self.sides[0].tile(row), self.sides[1].tile(column)];
        let unit =
            Unit { code, sides, corner: sides.corner(outer, batch), tiles, dtype: self.dtype };
        let [rows, columns] = &unit.tiles;

        let direct = unit.result_in(job);
        let own = direct
            .is_none()
            .then(|| code.builder.shared(self.dtype, (rows.len() * columns.len()) as u64));
        let first = rows.start() * columns.len() + columns.start();
        let result = direct.or(own.map(|it| it.matrix(first, [columns.len() as u64, 1])));
        unit.multiply(result.expect("it is one or the other"), &self.blocks);
        if direct.is_some() && stage.anchor == Some(stage.work.node) {
            return;
        }
        rows.for_each(code, 1, &|row, row_axes| {
            columns.for_each(code, MIN_INNER_LOOP / 2, &|column, column_axes| {
                let axes = unit.axes(row_axes, column_axes);
                let total = match own {
                    Some(own) => own.load(row * columns.len() + column).into(),
                    None => job.targets[0].load(stage.result_index(code, &axes).flat),
                };
                job.finish(&[(&axes, &[total])]);
            });
        });
    }
}

/// One tile of a product that is being written.
struct Unit<'a, 'b> {
    code: &'a Code<'b>,
    sides: &'a Sides<'a>,
    corner: Vec<Value<'b>>,
    tiles: [Tile<'b>; 2],
    dtype: DType,
}

impl<'b> Unit<'_, 'b> {
    fn axes(&self, row: &[Value<'b>], column: &[Value<'b>]) -> Vec<Value<'b>> {
        self.sides.moved(&self.sides.moved(&self.corner, Side::Rows, row), Side::Columns, column)
    }

    /// An unknown position among those that `tile` owns, and its axes.
    fn anywhere_in(&self, tile: &Tile<'b>) -> (Value<'b>, Vec<Value<'b>>) {
        let position = self.code.builder.unknown_index(tile.len() as u64);
        (position, tile.axes_from_start(position))
    }

    /// The tile within the stage's first output, if the product can be written there.
    fn result_in(&self, job: &Job<'b>) -> Option<Matrix<'b>> {
        let (tensor, buffer) = job.stage.work.outputs[0];
        (tensor.dtype == self.dtype && job.stage.work.overwrites(buffer)).then_some(())?;
        let [(row, row_axes), (column, column_axes)] =
            self.tiles.each_ref().map(|it| self.anywhere_in(it));
        let index = job.stage.result_index(self.code, &self.axes(&row_axes, &column_axes));
        job.targets[0].load(index.flat).re.as_matrix([row, column])
    }

    fn factor(&self, side: Side, own: &[Value<'b>], position: &[Value<'b>]) -> Value<'b> {
        let axes = self.sides.moved(&self.corner, side, own);
        self.sides.factors(side)(self.code, &axes, position).re.convert(self.dtype)
    }

    /// An operand's part for `block`, if that is a view of memory.
    fn view(&self, side: Side, block: &Tile<'b>) -> Option<Matrix<'b>> {
        let (own, own_axes) = self.anywhere_in(&self.tiles[side as usize]);
        let (term, position) = self.anywhere_in(block);
        let factor = self.factor(side, &own_axes, &position);
        factor.as_matrix(if side == Side::Rows { [own, term] } else { [term, own] })
    }

    /// Computes an operand's part for `block` into an array of its own.
    fn panel(&self, side: Side, block: &Tile<'b>, is_along_depth: bool) -> Matrix<'b> {
        let code = self.code;
        let tile = &self.tiles[side as usize];
        let panel = code.builder.shared(self.dtype, (tile.len() * block.len()) as u64);
        let mut strides = if is_along_depth { [block.len(), 1] } else { [1, tile.len()] };
        let place = |own: Value<'b>, term: Value<'b>| own * strides[0] + term * strides[1];
        let fill = |own, own_axes: &[_], term, position: &[_]| {
            panel.store(place(own, term), self.factor(side, own_axes, position));
        };
        if is_along_depth {
            tile.for_each(code, 1, &|own, axes| {
                block.for_each(code, 1, &|term, at| fill(own, axes, term, at))
            });
        } else {
            block.for_each(code, 1, &|term, at| {
                tile.for_each(code, 1, &|own, axes| fill(own, axes, term, at))
            });
        }
        let first = place(tile.start(), block.start());
        if side == Side::Columns {
            strides.reverse();
        }
        panel.matrix(first, strides.map(|it| it as u64))
    }

    fn multiply(&self, result: Matrix<'b>, blocks: &Tiling) {
        let code = self.code;
        let call = |[lhs, rhs]: [Matrix<'b>; 2], block: &Tile<'b>, adds| {
            let sizes =
                [&self.tiles[0], &self.tiles[1], block].map(|it| code.index(it.len()) - it.start());
            code.builder.multiply([result, lhs, rhs], sizes, adds);
        };
        let whole = Tiling::new(&self.sides.product.depth, usize::MAX).tile(code.index(0));
        if let [Some(lhs), Some(rhs)] = BOTH.map(|side| self.view(side, &whole)) {
            return call([lhs, rhs], &whole, code.truth(false));
        }
        let are_along_depth = self.sides.are_along_depth(code);
        code.repeat(blocks.count(), |number| {
            let block = blocks.tile(number);
            let panel = |side| self.panel(side, &block, are_along_depth[side as usize]);
            call(
                BOTH.map(|side| self.view(side, &block).unwrap_or_else(|| panel(side))),
                &block,
                number.gt(0),
            );
        });
    }
}
