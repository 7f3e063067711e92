//! Loads and stores of four neighbouring `F32`s at once, which a GPU makes as one access.

use std::collections::HashMap;

use ebbtide_runtime_core::DType;

use crate::ir::{Expr, Id, Instruction, Place, Space, Type};
use crate::kernel::Target;
use crate::memory::Array;
use crate::value::{Operand, Value};

/// The loads so far that may become lanes of a wider one.
#[derive(Default)]
pub(crate) struct Fours {
    /// For a place of four, the load of all four and the load of each that there has been.
    loads: HashMap<Place, (Id, [Option<Id>; 4])>,
}

impl Fours {
    /// Keeps later loads from joining the earlier ones, since memory may change in between.
    pub(crate) fn forget(&mut self) {
        self.loads.clear();
    }
}

impl<'b> Array<'b> {
    /// Writes `values` from the index `start` on. Four `F32`s at a multiple of four are one store on
    /// a GPU. Loads need no such method, since the builder joins those by itself.
    pub fn store_run(self, start: impl Operand<'b>, values: &[Value<'b>]) {
        let builder = self.builder;
        let start = builder.index(start);
        let is_writable = !builder.body().memories[self.memory].is_read_only();
        if let &[a, b, c, d] = values
            && let Some((place, 0)) = self.place(start).and_then(|it| self.among_four(it))
            && is_writable
        {
            let lanes = [a, b, c, d].map(|it| builder.expect(it, DType::F32, "a stored value"));
            return builder.push(Instruction::StoreFour(place, lanes));
        }
        (0usize..).zip(values).for_each(|(offset, &value)| self.store(start + offset, value));
    }

    /// Reads an `element`. If that completes a group of four, all four become one load.
    pub(crate) fn load_at(self, place: Place, element: DType) -> Value<'b> {
        let builder = self.builder;
        let Some((four, lane)) = self.among_four(place) else {
            return builder.evaluate(element, Expr::Load(place));
        };
        // The wide load comes before the first of the four, and is dropped if they never join.
        let known = builder.body().fours.loads.get(&four).copied();
        let fresh = || (builder.evaluate(element, Expr::LoadFour(four)).id, [None; 4]);
        let (wide, mut lanes) = known.unwrap_or_else(fresh);
        let value = builder.evaluate(element, Expr::Load(place));
        let mut body = builder.body();
        // A load that an earlier one stands for may come before the wide one.
        lanes[lane] = Some(value.id).filter(|&id| id > wide);
        body.fours.loads.insert(four, (wide, lanes));
        if lanes.iter().all(Option::is_some) {
            for (lane, id) in lanes.into_iter().flatten().enumerate() {
                body.redefine(id, Type::F32, Expr::Lane(wide, lane));
            }
        }
        value
    }

    /// The group of four that `place` is in and its lane there, if the lane is always the same.
    fn among_four(self, place: Place) -> Option<(Place, usize)> {
        let builder = self.builder;
        let has_fours = {
            let memory = &builder.body().memories[self.memory];
            (memory.is_argument() || memory.space == Space::Shared)
                && memory.element == DType::F32
                && memory.len.is_multiple_of(4)
        };
        (has_fours && builder.target() != Target::C && place.guard.is_none()).then_some(())?;
        let index = Value { builder, id: place.index, dtype: builder.target().index_dtype() };
        let (group, lane) = index.sum()?.split(4);
        let place = || Place { index: index.equal_to(&group).id, ..place };
        lane.is_constant().then(|| (place(), lane.constant as usize))
    }
}
