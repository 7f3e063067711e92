//! Which values a graph's formulas can take, and so which bytes a varying view can reach.
//!
//! Each variable is taken to vary over its bounds independently of the others. That may refuse a
//! graph that would have been right, but never accepts one that is wrong. See
//! Note [Bounded formulas] in `ebbtide-runtime-core`.

use std::ops::Range;

use ebbtide_runtime_core::executable::{Bounds, Formula, Operator, Term, scalar_of};
use ebbtide_runtime_core::{ensure, error};

use super::body::{Shift, Variable, View};
use crate::launch::check_scalar;
use crate::{DType, Error, Grid, Param, Result, Scalar};

/// The most terms that a formula may have.
const MAX_TERMS: usize = 255;
/// The most shifts that a view may have.
pub(super) const MAX_SHIFTS: usize = 8;

pub(super) fn check_length(formula: &Formula) -> Result<()> {
    let terms = formula.0.len();
    ensure!(
        terms <= MAX_TERMS,
        LimitExceeded,
        "a symbol has {terms} operands and operators; the limit is {MAX_TERMS}"
    );
    Ok(())
}

pub(super) fn check_not_negative(bounds: Bounds) -> Result<Bounds> {
    ensure!(
        bounds.least >= 0,
        InvalidArgument,
        "it runs {bounds}, and may not be negative; narrow its bounds, or take its `max` with 0"
    );
    Ok(bounds)
}

pub(super) fn not_an_integer() -> Error {
    error!(
        InvalidArgument,
        "a scalar with no bounds can only be passed to a kernel; declare it with `integer`"
    )
}

/// The bounds of the index of a loop that has at most `most` iterations.
pub(super) fn index_bounds(most: i64) -> Bounds {
    Bounds { least: 0, most: (most - 1).max(0) }
}

/// The bounds of a graph's variables, at one node.
pub(super) struct Ranges<'a> {
    variables: &'a [Variable],
    /// For each variable that is the index of a loop around the node, its bounds.
    indices: Vec<Option<Bounds>>,
}

impl<'a> Ranges<'a> {
    /// The bounds outside any loop.
    pub(super) fn new(variables: &'a [Variable]) -> Result<Self> {
        for variable in variables {
            if let Variable::Integer(bounds) = variable {
                ensure!(bounds.least <= bounds.most, InvalidArgument, "no integer runs {bounds}");
            }
        }
        Ok(Self { variables, indices: vec![None; variables.len()] })
    }

    /// Makes `index` the index of a loop with this count, and returns the count's greatest value.
    pub(super) fn enter_loop(&mut self, index: usize, count: &Formula) -> Result<i64> {
        let most = self.size(count).map_err(|error| error.within("its count"))?.most;
        let is_free = matches!(self.variables.get(index), Some(Variable::Index))
            && self.indices[index].is_none();
        ensure!(is_free, InvalidArgument, "variable {index} cannot be its index");
        self.indices[index] = Some(index_bounds(most));
        Ok(most)
    }

    pub(super) fn leave_loop(&mut self, index: usize) {
        self.indices[index] = None;
    }

    pub(super) fn bounds(&self, formula: &Formula) -> Result<Bounds> {
        check_length(formula)?;
        formula.bounds(|number| match self.variables.get(number) {
            Some(Variable::Integer(bounds)) => Ok(*bounds),
            Some(Variable::Typed(_)) => Err(not_an_integer()),
            Some(Variable::Index) => self.indices[number]
                .ok_or_else(|| error!(InvalidArgument, "it uses a loop's index outside that loop")),
            None => Err(error!(InvalidArgument, "there is no variable {number}")),
        })
    }

    /// The bounds of a count or a position.
    fn size(&self, formula: &Formula) -> Result<Bounds> {
        check_not_negative(self.bounds(formula)?)
    }

    /// The bytes of its storage that `view` can reach. It fails if the view's motion does not suit
    /// its type. An end that overflows is given as the greatest number, which is past any storage.
    pub(super) fn extent(&self, view: &View) -> Result<Range<u64>> {
        let mut extent = view.offset..view.offset.saturating_add(view.bytes());
        if view.motion.is_none() {
            return Ok(extent);
        }
        let element_bytes = view.value_type.dtype().size() as u64;
        let mut fits = view.shifts().len() <= MAX_SHIFTS;
        for Shift { rows, row_bytes } in view.shifts() {
            let Bounds { least, most } = self.size(rows)?;
            extent.start = extent.start.saturating_add(row_bytes.saturating_mul(least as u64));
            extent.end = extent.end.saturating_add(row_bytes.saturating_mul(most as u64));
            fits &= row_bytes.is_multiple_of(element_bytes) && i64::try_from(*row_bytes).is_ok();
        }
        if let Some(rows) = view.varying_rows() {
            let most = usize::try_from(self.size(rows)?.most).ok();
            fits &= most.is_some() && view.value_type.shape().first().copied() == most;
        }
        ensure!(fits, InvalidArgument, "{view} does not vary by whole elements and rows");
        Ok(extent)
    }

    /// Whether two views, which lie within their storages, can have a byte in common.
    pub(super) fn may_overlap(&self, a: &View, b: &View) -> Result<bool> {
        if a.storage != b.storage || a.bytes() == 0 || b.bytes() == 0 {
            return Ok(false);
        }
        // Views that move together keep their distance.
        let together = a.shifts() == b.shifts();
        let range = |view: &View| match together {
            true => Ok(view.offset..view.offset + view.bytes()),
            false => self.extent(view),
        };
        let a = range(a)?;
        let b = range(b)?;
        Ok(a.start.max(b.start) < a.end.min(b.end))
    }

    /// `grid`, with the greatest values of `counts` in place of its own, if there are any.
    pub(super) fn largest_grid(&self, mut grid: Grid, counts: &[Formula]) -> Result<Grid> {
        match (&mut grid, counts) {
            (_, []) => {}
            (Grid::Items(items), [count]) => *items = self.size(count)?.most as u64,
            (Grid::Groups(axes) | Grid::Blocks { grid: axes, .. }, [_, _, _]) => {
                for (axis, count) in axes.iter_mut().zip(counts) {
                    let most = self.size(count)?.most;
                    *axis = u32::try_from(most).map_err(|_| {
                        error!(
                            LimitExceeded,
                            "an axis may have {most} groups, which is over 2³² - 1"
                        )
                    })?;
                }
            }
            _ => return Err(error!(InvalidArgument, "{} counts do not suit it", counts.len())),
        }
        Ok(grid)
    }

    /// Checks that `param` takes every value of `formula`. Returns a scalar of the dtype in which
    /// they are passed, and their bounds if they have any.
    pub(super) fn argument(
        &self,
        param: &Param,
        formula: &Formula,
    ) -> Result<(Scalar, Option<Bounds>)> {
        let variable = formula.as_variable().and_then(|number| self.variables.get(number));
        if let Some(&Variable::Typed(dtype)) = variable {
            let scalar = Scalar::zero(dtype);
            return check_scalar(param, scalar).map(|()| (scalar, None));
        }
        let bounds = self.bounds(formula)?;
        let candidates = match *param {
            Param::Scalar(dtype) => [dtype; 2],
            Param::Opaque(1) => [DType::I8, DType::U8],
            Param::Opaque(2) => [DType::I16, DType::U16],
            Param::Opaque(4) => [DType::I32, DType::U32],
            _ => [DType::I64; 2],
        };
        let fitted = |dtype| scalar_of(bounds.least, dtype).and(scalar_of(bounds.most, dtype));
        let scalar = candidates.into_iter().find_map(fitted).ok_or_else(|| {
            let dtype = candidates[0];
            error!(InvalidArgument, "expected a scalar of {dtype}, got an integer {bounds}")
        })?;
        check_scalar(param, scalar).map(|()| (scalar, Some(bounds)))
    }
}

/// Splits `formula` into terms and a constant that they are multiplied by. A formula that is a
/// constant leaves no terms.
fn factor(formula: &Formula) -> (&[Term], i128) {
    const TIMES: Term = Term::Apply(Operator::Multiply);
    match formula.0[..] {
        [Term::Constant(number)] => (&[], number.into()),
        [ref rest @ .., Term::Constant(number), TIMES] => (rest, number.into()),
        [Term::Constant(number), ref rest @ .., TIMES] if rest.len() == 1 => (rest, number.into()),
        ref all => (all, 1),
    }
}

/// Whether the number of elements in `view` is always a multiple of a launch's number of items.
/// That is `count` if it varies, and otherwise `items`.
pub(super) fn is_shared_evenly(view: &View, count: Option<&Formula>, items: u64) -> bool {
    let (item_terms, item_factor) = count.map_or((&[][..], items.into()), factor);
    let (element_terms, element_factor) = match view.varying_rows().map(factor) {
        Some((terms, times)) => (terms, times * i128::from(view.row_size())),
        None => (&[][..], view.value_type.size() as i128),
    };
    // The items are a multiple of something that the elements are a multiple of too.
    let divides = |divisor: i128| divisor == 0 || element_factor % divisor == 0;
    let of_rows = count.is_some() && count == view.varying_rows();
    of_rows || (divides(item_factor) && (item_terms.is_empty() || item_terms == element_terms))
}
