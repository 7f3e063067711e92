//! Positions within a tensor, and the arithmetic that moves them between shapes.

use ebbtide_kernel::{Builder, Value};

/// The position of one element, in two forms. The builder drops whichever is not used, so a chain
/// of elementwise operations never divides to find the axes.
#[derive(Clone)]
pub(crate) struct Index<'b> {
    /// The position along each axis.
    pub(crate) axes: Vec<Value<'b>>,
    /// The position among all elements, in row-major order.
    pub(crate) flat: Value<'b>,
}

impl<'b> Index<'b> {
    pub(crate) fn from_axes(builder: &'b Builder, axes: &[Value<'b>], dims: &[usize]) -> Self {
        let step = |flat: Value<'b>, (&axis, &size): (&Value<'b>, &usize)| flat * size + axis;
        Self { axes: axes.to_vec(), flat: axes.iter().zip(dims).fold(builder.index(0), step) }
    }

    pub(crate) fn from_flat(flat: Value<'b>, dims: &[usize]) -> Self {
        let mut axes = vec![flat; dims.len()];
        let mut rest = flat;
        for (axis, &size) in dims.iter().enumerate().rev() {
            axes[axis] = rest % size;
            rest = rest / size;
        }
        Self { axes, flat }
    }

    /// The axes of an index whose rank is known.
    pub(crate) fn fixed<const RANK: usize>(&self) -> [Value<'b>; RANK] {
        std::array::from_fn(|axis| self.axes[axis])
    }

    /// The same element's index in the shape `to`. Neither shape may be empty.
    ///
    /// Only the axes that the reshape merges or splits are computed again.
    pub(crate) fn reshaped(&self, from: &[usize], to: &[usize]) -> Self {
        let mut axes = Vec::new();
        let mut used = 0;
        while axes.len() < to.len() {
            // Find the shortest runs of axes, one in each shape, that have the same size.
            let mut old = used..used;
            let mut new = axes.len()..axes.len() + 1;
            let mut old_size = 1;
            let mut new_size = to[new.start];
            while old_size != new_size {
                if old_size < new_size {
                    old_size *= from[old.end];
                    old.end += 1;
                } else {
                    new_size *= to[new.end];
                    new.end += 1;
                }
            }
            used = old.end;
            let within = Self::from_axes(self.flat.builder(), &self.axes[old.clone()], &from[old]);
            axes.extend(Self::from_flat(within.flat, &to[new]).axes);
        }
        Self { axes, flat: self.flat }
    }

    /// Numbers that are equal for two indices of one kernel only if the indices are.
    pub(crate) fn key(&self) -> Vec<usize> {
        self.axes.iter().chain([&self.flat]).map(|it| it.number()).collect()
    }
}
