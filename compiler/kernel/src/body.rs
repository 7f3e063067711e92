//! The instructions of a kernel that is being built.
//!
//! Each new expression is folded if its operands are constants, simplified by their ranges, and
//! looked up among those that are already computed. After the first mistake nothing more is added.

use std::collections::HashMap;

use ebbtide_runtime_core::{Error, Result, error};

use crate::fours::Fours;
use crate::ir::{Binary, Expr, Id, Instruction, Memory, Space, Type, Unary};
use crate::range::Range;
use crate::{fold, prune};

const MAX_INSTRUCTIONS: usize = 1 << 17;

/// The deepest nesting of branches and loops. C promises 127 levels.
const MAX_DEPTH: usize = 100;

/// What is known of the value that an instruction defines.
struct Facts {
    range: Range,
    /// The number of the block that it is in.
    block: usize,
}

struct OpenBlock {
    number: usize,
    /// The values whose ranges are narrower within this block, with the ranges that they had.
    narrowed: Vec<(Id, Range)>,
}

pub(crate) struct Body {
    instructions: Vec<Instruction>,
    /// One for each instruction.
    facts: Vec<Facts>,
    pub(crate) memories: Vec<Memory>,
    computed: HashMap<(Type, Expr), Id>,
    pub(crate) fours: Fours,
    /// The outermost comes first, and is never closed.
    open: Vec<OpenBlock>,
    /// For each block, by number, whether it is open.
    is_open: Vec<bool>,
    error: Option<Error>,
}

/// The value that stands in for every result after a mistake.
pub(crate) const PLACEHOLDER: Id = 0;

impl Body {
    pub(crate) fn new() -> Self {
        let mut body = Self {
            instructions: Vec::new(),
            facts: Vec::new(),
            memories: Vec::new(),
            computed: HashMap::new(),
            fours: Fours::default(),
            open: vec![OpenBlock { number: 0, narrowed: Vec::new() }],
            is_open: vec![true],
            error: None,
        };
        body.constant(Type::Bool, 0);
        body
    }

    /// Records a mistake, unless there has been one.
    pub(crate) fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn size(&self) -> usize {
        self.instructions.len()
    }

    pub(crate) fn current_block(&self) -> usize {
        self.open[self.open.len() - 1].number
    }

    pub(crate) fn is_open(&self, block: usize) -> bool {
        self.is_open.get(block) == Some(&true)
    }

    pub(crate) fn range(&self, id: Id) -> Range {
        self.facts[id].range
    }

    /// The bits of `id`, if it is a constant.
    pub(crate) fn bits(&self, id: Id) -> Option<u64> {
        match self.instructions[id] {
            Instruction::Let(_, Expr::Constant(bits)) => Some(bits),
            _ => None,
        }
    }

    pub(crate) fn definition(&self, id: Id) -> (Type, Expr) {
        match self.instructions[id] {
            Instruction::Let(ty, expr) => (ty, expr),
            _ => unreachable!("only a `Let` gives out its index"),
        }
    }

    /// Changes how the value `id` is computed.
    pub(crate) fn redefine(&mut self, id: Id, ty: Type, expr: Expr) {
        self.instructions[id] = Instruction::Let(ty, expr);
    }

    pub(crate) fn constant(&mut self, ty: Type, bits: u64) -> Id {
        let bits = bits & ty.mask();
        let number = ty.signed(bits).into();
        self.define(ty, Expr::Constant(bits), Range::new(number, number))
    }

    /// Returns the value of `expr`, in the simplest form that is known for it.
    pub(crate) fn evaluate(&mut self, ty: Type, expr: Expr) -> Id {
        if !self.can_add(Instruction::Let(ty, expr)) {
            return PLACEHOLDER;
        }
        if let Some(bits) = self.fold(ty, expr) {
            return self.constant(ty, bits);
        }
        let expr = self.normal_form(ty, expr);
        if let Some(operand) = self.equal_operand(expr) {
            return operand;
        }
        let range = self.range_of(expr).map_or(Range::whole(ty), |it| it.wrapped(ty));
        self.define_in_range(ty, expr, range)
    }

    /// Returns the value of `expr`, for which the caller knows the range.
    pub(crate) fn define_in_range(&mut self, ty: Type, expr: Expr, range: Range) -> Id {
        match range.only_value().filter(|_| !ty.is_float()) {
            Some(number) => self.constant(ty, number as u64),
            None => self.define(ty, expr, range),
        }
    }

    fn define(&mut self, ty: Type, expr: Expr, range: Range) -> Id {
        if self.error.is_some() {
            return PLACEHOLDER;
        }
        if let Some(&id) = self.computed.get(&(ty, expr))
            && self.is_open[self.facts[id].block]
        {
            return id;
        }
        let id = self.instructions.len();
        let is_constant = matches!(expr, Expr::Constant(_));
        let block = if is_constant { 0 } else { self.current_block() };
        self.instructions.push(Instruction::Let(ty, expr));
        self.facts.push(Facts { range, block });
        let may_change = match expr {
            Expr::Load(place) | Expr::LoadFour(place) => {
                !self.memories[place.memory].is_read_only()
            }
            _ => false,
        };
        if !may_change {
            self.computed.insert((ty, expr), id);
        }
        id
    }

    /// Checks the size of the kernel, and that the operands of `instruction` can be used here.
    fn can_add(&mut self, mut instruction: Instruction) -> bool {
        let mut are_visible = true;
        instruction.for_each_operand(|id| are_visible &= self.is_open[self.facts[*id].block]);
        if !are_visible {
            self.fail(error!(
                InvalidArgument,
                "a value is used after the branch or loop that made it; pass it out in a variable"
            ));
        }
        if self.instructions.len() >= MAX_INSTRUCTIONS {
            self.fail(error!(LimitExceeded, "a kernel has over {MAX_INSTRUCTIONS} instructions"));
        }
        self.error.is_none()
    }

    fn fold(&self, ty: Type, expr: Expr) -> Option<u64> {
        match expr {
            Expr::Unary(op, a) => Some(fold::unary(op, self.definition(a).0, ty, self.bits(a)?)),
            Expr::Binary(op, a, b) => {
                fold::binary(op, self.definition(a).0, self.bits(a)?, self.bits(b)?)
            }
            Expr::MulAdd(a, b, c) => {
                Some(fold::mul_add(ty, [self.bits(a)?, self.bits(b)?, self.bits(c)?]))
            }
            Expr::Load(place) => match &self.memories[place.memory].space {
                Space::Table(table) => table.get(self.bits(place.index)? as usize).copied(),
                _ => None,
            },
            _ => None,
        }
    }

    /// Puts an integer constant on the right, and picks the cheapest of equal operations.
    fn normal_form(&mut self, ty: Type, expr: Expr) -> Expr {
        use Binary::*;
        let (op, a, b) = match expr {
            Expr::Unary(Unary::SignExtend, a) if self.range(a).is_natural() => {
                return Expr::Unary(Unary::Resize, a);
            }
            // Most processors convert signed integers faster.
            Expr::Unary(Unary::UnsignedToFloat, a) if self.range(a).is_natural() => {
                return Expr::Unary(Unary::SignedToFloat, a);
            }
            Expr::Binary(op, a, b) if !self.definition(a).0.is_float() => (op, a, b),
            _ => return expr,
        };
        let natural = self.range(a).is_natural() && self.range(b).is_natural();
        let power_of_two = self.bits(b).filter(|it| it.is_power_of_two());
        match (op, power_of_two) {
            (Add | Mul | And | Or | Xor, _) if self.bits(a).is_some() => Expr::Binary(op, b, a),
            (SignedLess, _) if natural => Expr::Binary(Less, a, b),
            (SignedLessEqual, _) if natural => Expr::Binary(LessEqual, a, b),
            (Div, Some(it)) => Expr::Binary(ShiftRight, a, self.constant(ty, it.ilog2().into())),
            (Rem, Some(it)) => Expr::Binary(And, a, self.constant(ty, it - 1)),
            _ => expr,
        }
    }

    /// An existing value that `expr` is sure to equal.
    fn equal_operand(&self, expr: Expr) -> Option<Id> {
        use Binary::*;
        match expr {
            Expr::Select(_, a, b) if a == b => Some(a),
            Expr::Select(condition, a, b) => Some(if self.bits(condition)? == 1 { a } else { b }),
            Expr::Unary(op, a) => match (op, self.definition(a)) {
                (Unary::Not | Unary::Bitcast, (_, Expr::Unary(inner, it))) if inner == op => {
                    Some(it)
                }
                (
                    Unary::Resize,
                    (Type::I64, Expr::Unary(Unary::Resize | Unary::SignExtend, it)),
                ) => Some(it),
                _ => None,
            },
            Expr::Binary(op, a, b) => {
                let ty = self.definition(a).0;
                let bits = self.bits(b).filter(|_| !ty.is_float())?;
                let is_at_most = |most: u64| self.range(a).is_within(0, most.into());
                let keeps = match op {
                    Add | Sub | Or | Xor | ShiftLeft | ShiftRight | SignedShiftRight => bits == 0,
                    Mul | SignedDiv => bits == 1,
                    And => bits == ty.mask() || ((bits + 1).is_power_of_two() && is_at_most(bits)),
                    Rem => bits > 0 && is_at_most(bits - 1),
                    _ => false,
                };
                keeps.then_some(a)
            }
            _ => None,
        }
    }

    fn range_of(&self, expr: Expr) -> Option<Range> {
        match expr {
            Expr::Unary(op, a) => Range::of_unary(op, self.range(a)),
            Expr::Binary(op, a, b) if !self.definition(a).0.is_float() => {
                Range::of_binary(op, self.range(a), self.range(b))
            }
            Expr::Select(condition, a, b) => Some(self.range_of_select(condition, a, b)),
            Expr::Load(place) => Some(Range::of_element(self.memories[place.memory].element)),
            _ => None,
        }
    }

    /// Knows a minimum and a maximum by their comparison, so that a clamped index needs no guard.
    fn range_of_select(&self, condition: Id, a: Id, b: Id) -> Range {
        let [first, second] = [a, b].map(|it| self.range(it));
        if self.definition(condition).1 == Expr::Binary(Binary::Less, a, b)
            && first.is_natural() != second.is_natural()
            && !self.definition(a).0.is_float()
        {
            // This is an unsigned minimum, of which one operand may have its highest bit set.
            return Range::new(0, if first.is_natural() { first.high } else { second.high });
        }
        match self.ordered_pair(condition) {
            Some((low, high, _)) if (low, high) == (a, b) => {
                Range::new(first.low.min(second.low), first.high.min(second.high))
            }
            Some((low, high, _)) if (low, high) == (b, a) => {
                Range::new(first.low.max(second.low), first.high.max(second.high))
            }
            _ => first.join(second),
        }
    }

    /// If `condition` says that one integer is below another as signed numbers, returns the two,
    /// and the least difference between them.
    fn ordered_pair(&self, condition: Id) -> Option<(Id, Id, i128)> {
        let (_, Expr::Binary(op, a, b)) = self.definition(condition) else { return None };
        let natural = self.range(a).is_natural() && self.range(b).is_natural();
        match op {
            _ if self.definition(a).0.is_float() => None,
            Binary::Less | Binary::LessEqual if !natural => None,
            Binary::Less | Binary::SignedLess => Some((a, b, 1)),
            Binary::LessEqual | Binary::SignedLessEqual => Some((a, b, 0)),
            _ => None,
        }
    }

    /// Narrows ranges by `condition`, which holds for the rest of the innermost block.
    fn assume(&mut self, condition: Id) {
        let Some((a, b, gap)) = self.ordered_pair(condition) else { return };
        let [first, second] = [a, b].map(|it| self.range(it));
        self.narrow(a, Range::new(first.low, first.high.min(second.high - gap)));
        self.narrow(b, Range::new(second.low.max(first.low + gap), second.high));
    }

    /// Gives `id` a narrower range for the rest of the innermost block.
    pub(crate) fn narrow(&mut self, id: Id, range: Range) {
        // An empty range is that of code which never runs.
        if range.low <= range.high
            && let Some(block) = self.open.last_mut()
        {
            block.narrowed.push((id, std::mem::replace(&mut self.facts[id].range, range)));
        }
    }

    /// Adds an instruction that defines no value.
    pub(crate) fn push(&mut self, instruction: Instruction) {
        if !self.can_add(instruction) {
            return;
        }
        self.instructions.push(instruction);
        self.facts.push(Facts { range: Range::new(0, 0), block: 0 });
        self.fours.forget();
        if matches!(instruction, Instruction::Else | Instruction::End) {
            self.close_block();
        }
        if instruction.opens_block() {
            self.open_block();
        }
        if let Instruction::If(condition) | Instruction::BreakUnless(condition) = instruction {
            self.assume(condition);
        }
    }

    fn open_block(&mut self) {
        if self.open.len() > MAX_DEPTH {
            self.fail(error!(LimitExceeded, "branches and loops are nested over {MAX_DEPTH} deep"));
        }
        self.open.push(OpenBlock { number: self.is_open.len(), narrowed: Vec::new() });
        self.is_open.push(true);
    }

    fn close_block(&mut self) {
        let Some(block) = self.open.pop() else { return };
        self.is_open[block.number] = false;
        for (id, range) in block.narrowed.into_iter().rev() {
            self.facts[id].range = range;
        }
    }

    /// Closes all blocks, and drops what nothing uses.
    pub(crate) fn finish(mut self) -> Result<(Vec<Instruction>, Vec<Memory>)> {
        for _ in 1..self.open.len() {
            self.push(Instruction::End);
        }
        if let Some(error) = self.error {
            return Err(error);
        }
        let mut instructions = prune::values(self.instructions);
        let memories = prune::memories(&mut instructions, self.memories);
        Ok((instructions, memories))
    }
}
