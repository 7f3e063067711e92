//! Cuts a shape into boxes of one size.

use ebbtide_kernel::Value;

use super::{Code, Index, count_of};

/// Each tile has one position along the first axes, a chunk of the next, and all of the others. So
/// its elements are neighbours in row-major order.
#[derive(Clone)]
pub(crate) struct Tiling {
    /// The shape, after an extra axis of size 1 that lets a scalar be tiled too.
    dims: Vec<usize>,
    /// The axis that is cut into chunks.
    axis: usize,
    chunk: usize,
}

/// One tile. The last chunk of an axis is moved back to fit, so that no index needs a guard.
pub(crate) struct Tile<'b> {
    tiling: Tiling,
    outer: Vec<Value<'b>>,
    /// Where its chunk starts.
    first: Value<'b>,
    /// How many positions at the start of its chunk belong to the tile before.
    overlap: Value<'b>,
}

impl Tiling {
    /// Tiles of at most `most` elements, for a shape that is not empty.
    pub(crate) fn new(dims: &[usize], most: usize) -> Self {
        let dims = [&[1], dims].concat();
        let fits_after = |&axis: &usize| count_of(&dims[axis + 1..]) <= most;
        let axis = (0..dims.len()).find(fits_after).expect("one element fits");
        let size = dims[axis];
        let room = (most / count_of(&dims[axis + 1..])).min(size);
        let even = size.div_ceil(size.div_ceil(room));
        // Chunks that divide the axis are best, unless they are short or awkward for vectors.
        let is_round = |chunk: &usize| chunk.is_multiple_of(8) || even < 32;
        let mut divisors = (room / 2 + 1..=room).rev().filter(|&it| size.is_multiple_of(it));
        let rounded = Some(even.next_multiple_of(8)).filter(|&it| even >= 32 && it <= room);
        Self { axis, chunk: divisors.find(is_round).or(rounded).unwrap_or(even), dims }
    }

    /// The tiles along each axis that has several.
    fn grid(&self) -> Vec<usize> {
        [&self.dims[..self.axis], &[self.dims[self.axis].div_ceil(self.chunk)]].concat()
    }

    /// The number of tiles.
    pub(crate) fn count(&self) -> usize {
        count_of(&self.grid())
    }

    /// The shape of one tile.
    pub(crate) fn tile_dims(&self) -> Vec<usize> {
        [&[self.chunk], &self.dims[self.axis + 1..]].concat()
    }

    /// The number of elements in one tile.
    pub(crate) fn len(&self) -> usize {
        count_of(&self.tile_dims())
    }

    pub(crate) fn tile<'b>(&self, number: Value<'b>) -> Tile<'b> {
        let mut outer = Index::from_flat(number, &self.grid()).axes;
        let start = outer.pop().expect("the chunks are an axis") * self.chunk;
        let first = start.min(self.dims[self.axis] - self.chunk);
        let overlap = (start - first).simplified().clamp(0, self.chunk - 1);
        Tile { tiling: self.clone(), outer, first, overlap }
    }
}

impl<'b> Tile<'b> {
    /// The axes in the whole shape of the element that has the axes `within` in the tile.
    pub(crate) fn axes(&self, within: &[Value<'b>]) -> Vec<Value<'b>> {
        [&self.outer, &[self.first + within[0]][..], &within[1..]].concat().split_off(1)
    }

    /// Likewise, for the element that comes `distance` after the first that the tile owns.
    pub(crate) fn axes_from_start(&self, distance: Value<'b>) -> Vec<Value<'b>> {
        let mut within = Index::from_flat(distance, &self.tiling.tile_dims()).axes;
        within[0] = within[0] + self.overlap;
        self.axes(&within)
    }

    /// Whether the element with the axes `within` is this tile's, and not that of the one before.
    pub(crate) fn owns(&self, within: &[Value<'b>]) -> Value<'b> {
        within[0].ge(self.overlap)
    }

    /// The position in the tile of the first element that it owns.
    pub(crate) fn start(&self) -> Value<'b> {
        self.overlap * (self.tiling.len() / self.tiling.chunk)
    }

    /// The number of elements with those that it does not own.
    pub(crate) fn len(&self) -> usize {
        self.tiling.len()
    }

    /// Writes loops that give `body` the position in the tile, and the axes in the whole shape, of
    /// each element that the tile owns. The innermost loop takes on axes until it is `inner` long.
    pub(crate) fn for_each(
        &self,
        code: &Code<'b>,
        inner: usize,
        body: &dyn Fn(Value<'b>, &[Value<'b>]),
    ) {
        let dims = self.tiling.tile_dims();
        let loops = merge_last_axes(&dims, inner);
        let visit = |position: &[Value<'b>]| {
            let index = Index::from_axes(code.builder, position, &loops).reshaped(&loops, &dims);
            body(index.flat, &self.axes(&index.axes));
        };
        if self.overlap.known_bits() == Some(0) {
            return code.for_each(&loops, &visit);
        }
        code.builder.repeat_range(self.overlap * (loops[0] / dims[0]), loops[0], 1, |first| {
            code.for_each(&loops[1..], &|rest| visit(&[&[first], rest].concat()));
        });
    }
}

/// The same shape, with as many of its last axes merged as it takes to make one `inner` long.
pub(crate) fn merge_last_axes(dims: &[usize], inner: usize) -> Vec<usize> {
    let is_long = |&axis: &usize| count_of(&dims[axis..]) >= inner;
    let (outer, merged) = dims.split_at((0..dims.len()).rfind(is_long).unwrap_or(0));
    [outer, &[count_of(merged)]].concat()
}
