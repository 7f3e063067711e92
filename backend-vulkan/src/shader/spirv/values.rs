//! The values of a module's integer and boolean constants, which give the lengths of its arrays and
//! the size of its workgroups. A constant may be an expression over specialization constants.

use std::collections::HashMap;
use std::rc::Rc;

use rspirv::spirv::Op;

use super::module::{Id, Instruction, Module};

/// An integer, or with a width of 1 a boolean.
#[derive(Clone, Copy)]
struct Integer {
    bits: u64,
    width: u32,
}

impl Integer {
    fn signed(self) -> i64 {
        let unused = 64 - self.width;
        (self.bits << unused) as i64 >> unused
    }
}

#[derive(Clone)]
enum Value {
    Integer(Integer),
    /// The ids of the parts.
    Composite(Rc<[Id]>),
}

/// Each constant that has a known value. Floats have none here, and neither has what depends on the
/// device or divides by zero.
pub(super) struct Values(HashMap<Id, Value>);

impl Values {
    /// Evaluates the constants of `module`. Specialization constants have their default values.
    pub(super) fn of(module: &Module<'_>) -> Self {
        let mut values = Self(HashMap::new());
        for instruction in module.instructions.iter().filter(|it| it.op.is_constant()) {
            if let Some(value) = values.evaluate(module, instruction) {
                values.0.insert(instruction.id, value);
            }
        }
        values
    }

    /// The value of an integer constant, read as unsigned.
    pub(super) fn number(&self, id: Id) -> Option<u64> {
        self.integer(id).map(|it| it.bits)
    }

    /// The ids of the parts of a composite constant.
    pub(super) fn parts(&self, id: Id) -> Option<&[Id]> {
        match self.0.get(&id)? {
            Value::Composite(parts) => Some(parts),
            Value::Integer(_) => None,
        }
    }

    fn integer(&self, id: Id) -> Option<Integer> {
        match self.0.get(&id)? {
            Value::Integer(integer) => Some(*integer),
            Value::Composite(_) => None,
        }
    }

    fn evaluate(&self, module: &Module<'_>, constant: &Instruction<'_>) -> Option<Value> {
        let operands = constant.operands;
        let bits = match constant.op {
            Op::ConstantComposite | Op::SpecConstantComposite => {
                return Some(Value::Composite(operands.into()));
            }
            Op::ConstantTrue | Op::SpecConstantTrue => 1,
            Op::ConstantFalse | Op::SpecConstantFalse | Op::ConstantNull => 0,
            Op::Constant | Op::SpecConstant => {
                u64::from(operands[0]) | u64::from(operands.get(1).copied().unwrap_or(0)) << 32
            }
            Op::SpecConstantOp => match (Op::from_u32(operands[0])?, &operands[1..]) {
                (Op::Select, &[condition, if_true, if_false]) => {
                    let chosen = if self.number(condition)? != 0 { if_true } else { if_false };
                    return self.0.get(&chosen).cloned();
                }
                (Op::CompositeExtract, &[whole, ref indices @ ..]) => {
                    let part = |id, &index: &u32| self.parts(id)?.get(index as usize).copied();
                    return self.0.get(&indices.iter().try_fold(whole, part)?).cloned();
                }
                (Op::VectorShuffle, &[left, right, ref indices @ ..]) => {
                    let both = self.parts(left)?.iter().chain(self.parts(right)?);
                    let parts = indices.iter().map(|&it| both.clone().nth(it as usize).copied());
                    return parts.collect::<Option<_>>().map(Value::Composite);
                }
                (op, &[operand]) => unary(op, self.integer(operand)?)?,
                (op, &[left, right]) => binary(op, self.integer(left)?, self.integer(right)?)?,
                _ => return None,
            },
            _ => return None,
        };
        let ty = module.definition(constant.ty).ok()?;
        let width = match ty.op {
            Op::TypeBool => 1,
            Op::TypeInt if (1..=64).contains(&ty.operands[0]) => ty.operands[0],
            _ => return None,
        };
        Some(Value::Integer(Integer { bits: bits & u64::MAX >> (64 - width), width }))
    }
}

/// The result of an operation, before it is cut to the width of its type.
fn unary(op: Op, operand: Integer) -> Option<u64> {
    Some(match op {
        Op::UConvert => operand.bits,
        Op::SConvert => operand.signed() as u64,
        Op::SNegate => operand.bits.wrapping_neg(),
        Op::Not | Op::LogicalNot => !operand.bits,
        _ => return None,
    })
}

/// The result of an operation, before it is cut to the width of its type.
fn binary(op: Op, left: Integer, right: Integer) -> Option<u64> {
    let shift = || u32::try_from(right.bits).ok().filter(|&it| it < left.width);
    Some(match op {
        Op::IAdd => left.bits.wrapping_add(right.bits),
        Op::ISub => left.bits.wrapping_sub(right.bits),
        Op::IMul => left.bits.wrapping_mul(right.bits),
        Op::UDiv => left.bits.checked_div(right.bits)?,
        Op::UMod => left.bits.checked_rem(right.bits)?,
        Op::SDiv => left.signed().checked_div(right.signed())? as u64,
        Op::SRem => left.signed().checked_rem(right.signed())? as u64,
        // This remainder has the sign of the divisor.
        Op::SMod => match left.signed().checked_rem(right.signed())? {
            rest if rest != 0 && (rest < 0) != (right.signed() < 0) => {
                (rest + right.signed()) as u64
            }
            rest => rest as u64,
        },
        Op::ShiftLeftLogical => left.bits << shift()?,
        Op::ShiftRightLogical => left.bits >> shift()?,
        Op::ShiftRightArithmetic => (left.signed() >> shift()?) as u64,
        Op::BitwiseOr | Op::LogicalOr => left.bits | right.bits,
        Op::BitwiseAnd | Op::LogicalAnd => left.bits & right.bits,
        Op::BitwiseXor => left.bits ^ right.bits,
        Op::IEqual | Op::LogicalEqual => (left.bits == right.bits).into(),
        Op::INotEqual | Op::LogicalNotEqual => (left.bits != right.bits).into(),
        Op::ULessThan => (left.bits < right.bits).into(),
        Op::ULessThanEqual => (left.bits <= right.bits).into(),
        Op::UGreaterThan => (left.bits > right.bits).into(),
        Op::UGreaterThanEqual => (left.bits >= right.bits).into(),
        Op::SLessThan => (left.signed() < right.signed()).into(),
        Op::SLessThanEqual => (left.signed() <= right.signed()).into(),
        Op::SGreaterThan => (left.signed() > right.signed()).into(),
        Op::SGreaterThanEqual => (left.signed() >= right.signed()).into(),
        _ => return None,
    })
}
