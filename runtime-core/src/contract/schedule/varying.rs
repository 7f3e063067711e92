//! Steps whose size, scalars or regions are worked out at each replay, from scalars among its
//! bindings.

use smallvec::SmallVec;

use super::formula::{Bounds, Formula, scalar_of};
use crate::contract::driver::Arg;
use crate::contract::kernel::{Access, Grid};
use crate::contract::replay::Step;

/// A step that differs between replays. A driver need not look inside, since [`Step::bind`] turns
/// it into a command. Its contents are hidden, because they change with those of a
/// [`Schedule`](crate::executable::Schedule).
#[derive(Clone, Debug)]
pub struct Varying<K> {
    /// A launch, a copy or a fill, whose regions cover all that any replay touches.
    #[doc(hidden)]
    pub step: Step<K>,
    /// What each replay changes in that step.
    #[doc(hidden)]
    pub changes: Vec<Change>,
}

/// One number of a [`Varying`] step. It may change with that type.
#[derive(Clone, Debug)]
pub struct Change {
    /// Which number it is.
    pub field: Field,
    /// Its value.
    pub formula: Formula,
    /// The bounds of its value, or `None` if the formula is just a scalar that is no integer.
    pub bounds: Option<Bounds>,
}

/// What a [`Change`] sets. It may change with that type.
///
/// The operands of a launch are its arguments, those of a copy are the source and the destination,
/// and those of a fill are the destination and the value.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    /// The launch's count of items, or of groups or blocks along this axis.
    Count(usize),
    /// This operand, which is a scalar and keeps its dtype.
    Scalar(usize),
    /// A number of bytes that is added to the offset of this operand.
    Shift(usize),
    /// The length of this operand, in bytes.
    Length(usize),
}

/// The size and the operands of a step in one replay. It may change with that type.
pub struct Operands {
    /// The size of a launch. It is one item for a copy or a fill.
    pub grid: Grid,
    /// The operands, as [`Field`] numbers them.
    pub args: SmallVec<[Arg<usize>; 16]>,
}

impl<K> Varying<K> {
    /// Works out the step for a replay with these bindings.
    #[doc(hidden)]
    pub fn resolve<S>(&self, bindings: &[Arg<S>]) -> Operands {
        let variable = |binding: usize| match bindings[binding] {
            Arg::Scalar(value) => value,
            Arg::Array(..) => unreachable!("a variable is bound to a scalar"),
        };
        let mut operands = Operands::of(&self.step);
        for Change { field, formula, bounds } in &self.changes {
            match (*field, formula.as_variable()) {
                (Field::Scalar(operand), Some(binding)) if bounds.is_none() => {
                    operands.args[operand] = Arg::Scalar(variable(binding));
                }
                _ => operands.set(*field, formula.evaluate(variable)),
            }
        }
        operands
    }

    /// The step at its smallest and at its largest, for checking it against a device's limits.
    /// Neither has a count of zero.
    ///
    /// An array that may be empty mostly is so only where the count is zero and nothing runs. So it
    /// has its greatest length in both, and a driver that needs a least length has to check that
    /// in each replay.
    #[doc(hidden)]
    pub fn extremes(&self) -> [Operands; 2] {
        let mut smallest = Operands::of(&self.step);
        let mut largest = Operands::of(&self.step);
        for Change { field, bounds, .. } in &self.changes {
            let Some(Bounds { least, most }) = *bounds else { continue };
            let floor = if matches!(field, Field::Count(_)) { 1 } else { i64::MIN };
            let may_be_empty = matches!(field, Field::Length(_)) && least == 0;
            smallest.set(*field, if may_be_empty { most } else { least.max(floor) });
            largest.set(*field, most.max(floor));
        }
        [smallest, largest]
    }
}

impl Operands {
    /// The operands of a launch, a copy or a fill that does not vary.
    pub fn of<K>(step: &Step<K>) -> Self {
        let mut operands = Self { grid: Grid::Items(1), args: SmallVec::new() };
        match *step {
            Step::Fill { dst, value } => {
                operands.args.extend([Arg::Array(dst, Access::Overwrite), Arg::Scalar(value)]);
            }
            Step::Copy { src, dst } => {
                let src = Arg::Array(src, Access::Read);
                operands.args.extend([src, Arg::Array(dst, Access::Overwrite)]);
            }
            Step::Launch { grid, ref args, .. } => {
                operands.grid = grid;
                operands.args.extend_from_slice(args);
            }
            Step::Varying(_) => unreachable!("a varying step holds a fixed one"),
        }
        operands
    }

    /// Sets a field to `value`, which the graph's checks have shown to fit.
    fn set(&mut self, field: Field, value: i64) {
        let operand = match field {
            Field::Count(axis) => {
                match &mut self.grid {
                    Grid::Items(items) => *items = value as u64,
                    Grid::Groups(counts) | Grid::Blocks { grid: counts, .. } => {
                        counts[axis] = value as u32;
                    }
                }
                return;
            }
            Field::Scalar(operand) | Field::Shift(operand) | Field::Length(operand) => operand,
        };
        match (field, &mut self.args[operand]) {
            (Field::Shift(_), Arg::Array(region, _)) => region.offset += value as u64,
            (Field::Length(_), Arg::Array(region, _)) => region.len = value as u64,
            (_, Arg::Scalar(old)) => *old = scalar_of(value, old.dtype()).expect("it fits"),
            _ => unreachable!("a change suits its operand"),
        }
    }
}
