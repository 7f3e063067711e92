//! The SPIR-V for each of the IR's expressions.

use rspirv::dr::{self, InsertPoint, Operand};
use rspirv::spirv::{
    BuiltIn, Capability, Decoration, GlslStd450Op, GroupOperation, Op, Scope, StorageClass, Word,
};

use super::{Printed, Printer};
use crate::ir::{Binary, Expr, Subgroup, Type, Unary};

impl Printer<'_> {
    pub(super) fn expression(&mut self, ty: Type, expr: Expr) -> Printed<Word> {
        match expr {
            Expr::Constant(bits) => Ok(self.constant(ty, bits)),
            Expr::Scalar(index) => {
                let dtype = self.kernel.scalars[index];
                let stored = self.element_type(dtype);
                let pointer = self.module.type_pointer(None, StorageClass::PushConstant, stored);
                let member = self.constant(Type::I32, index as u64);
                let address = self.module.access_chain(pointer, None, self.scalars, [member])?;
                self.read(address, dtype, None)
            }
            Expr::GroupIndex => Ok(self.group_index),
            Expr::ThreadIndex => Ok(self.thread_index),
            Expr::SubgroupIndex => self.subgroup_built_in(BuiltIn::SubgroupId),
            Expr::SubgroupCount => self.subgroup_built_in(BuiltIn::NumSubgroups),
            Expr::LeadsSubgroup => {
                self.capabilities.insert(Capability::GroupNonUniform);
                let scope = self.constant(Type::I32, Scope::Subgroup as u64);
                self.operation(Op::GroupNonUniformElect, ty, &[scope])
            }
            Expr::OverSubgroup(op, a) => self.over_subgroup(op, ty, self.values[a]),
            Expr::Unknown(_) => unreachable!("a finished kernel has none"),
            Expr::Unary(op, a) => self.unary(op, ty, self.values[a]),
            Expr::Binary(op, a, b) => {
                let operand_type = self.kernel.definition(a).0;
                self.binary(op, operand_type, [a, b].map(|it| self.values[it]))
            }
            Expr::MulAdd(a, b, c) => {
                let sum = self.glsl(GlslStd450Op::Fma, ty, &[a, b, c].map(|it| self.values[it]))?;
                self.module.decorate(sum, Decoration::NoContraction, []);
                Ok(sum)
            }
            Expr::Select(a, b, c) => {
                self.operation(Op::Select, ty, &[a, b, c].map(|it| self.values[it]))
            }
            Expr::Load(place) => self.load(ty, place),
            Expr::LoadFour(place) => {
                let (address, ty) = self.address_of_four(place)?;
                self.module.load(ty, None, address, self.flags(place.memory), [])
            }
            Expr::Lane(four, lane) => {
                let ty = self.value_type(ty);
                self.module.composite_extract(ty, None, self.values[four], [lane as u32])
            }
        }
    }

    fn over_subgroup(&mut self, op: Subgroup, ty: Type, value: Word) -> Printed<Word> {
        self.capabilities.insert(Capability::GroupNonUniformArithmetic);
        let ty = self.value_type(ty);
        let scope = self.constant(Type::I32, Scope::Subgroup as u64);
        let write = match op {
            Subgroup::Sum => dr::Builder::group_non_uniform_f_add,
            Subgroup::SignedMax => dr::Builder::group_non_uniform_s_max,
        };
        write(&mut self.module, ty, None, scope, GroupOperation::Reduce, value, None)
    }

    pub(super) fn operation(&mut self, op: Op, ty: Type, operands: &[Word]) -> Printed<Word> {
        let ty = self.value_type(ty);
        self.typed_operation(op, ty, operands)
    }

    pub(super) fn typed_operation(&mut self, op: Op, ty: Word, operands: &[Word]) -> Printed<Word> {
        let id = self.module.id();
        let operands = operands.iter().copied().map(Operand::IdRef).collect();
        let instruction = dr::Instruction::new(op, Some(ty), Some(id), operands);
        self.module.insert_into_block(InsertPoint::End, instruction)?;
        if matches!(op, Op::FAdd | Op::FSub | Op::FMul | Op::FDiv) {
            self.module.decorate(id, Decoration::NoContraction, []);
        }
        Ok(id)
    }

    fn glsl(&mut self, op: GlslStd450Op, ty: Type, operands: &[Word]) -> Printed<Word> {
        let ty = self.value_type(ty);
        let operands = operands.iter().copied().map(Operand::IdRef);
        self.module.ext_inst(ty, None, self.glsl, op as Word, operands)
    }

    fn unary(&mut self, op: Unary, ty: Type, a: Word) -> Printed<Word> {
        let op = match op {
            Unary::LeadingZeros => {
                // The highest one of zero is at -1.
                let highest = self.glsl(GlslStd450Op::FindUMsb, ty, &[a])?;
                let last = self.constant(ty, 31);
                return self.operation(Op::ISub, ty, &[last, highest]);
            }
            Unary::Sqrt => return self.glsl(GlslStd450Op::Sqrt, ty, &[a]),
            Unary::Floor => return self.glsl(GlslStd450Op::Floor, ty, &[a]),
            Unary::Ceil => return self.glsl(GlslStd450Op::Ceil, ty, &[a]),
            Unary::RoundEven => return self.glsl(GlslStd450Op::RoundEven, ty, &[a]),
            Unary::Not => Op::LogicalNot,
            Unary::CountOnes => Op::BitCount,
            Unary::Bitcast => Op::Bitcast,
            Unary::Resize => Op::UConvert,
            Unary::SignExtend => Op::SConvert,
            Unary::SignedToFloat => Op::ConvertSToF,
            Unary::UnsignedToFloat => Op::ConvertUToF,
            Unary::FloatToSigned => Op::ConvertFToS,
            Unary::FloatToUnsigned => Op::ConvertFToU,
            Unary::FloatToFloat => Op::FConvert,
        };
        self.operation(op, ty, &[a])
    }

    /// `ty` is the type of the operands.
    fn binary(&mut self, op: Binary, ty: Type, operands: [Word; 2]) -> Printed<Word> {
        let or_float = |integer, float| if ty.is_float() { float } else { integer };
        let or_bool = |integer, logical| if ty == Type::Bool { logical } else { integer };
        let opcode = match op {
            Binary::MulHigh => {
                let word = self.value_type(ty);
                // The type must be a new one, since that of the push constants may look the same.
                let halves = self.module.id();
                self.module.type_struct_id(Some(halves), [word, word]);
                let product = self.typed_operation(Op::UMulExtended, halves, &operands)?;
                return self.module.composite_extract(word, None, product, [1]);
            }
            Binary::Add => or_float(Op::IAdd, Op::FAdd),
            Binary::Sub => or_float(Op::ISub, Op::FSub),
            Binary::Mul => or_float(Op::IMul, Op::FMul),
            Binary::Div => or_float(Op::UDiv, Op::FDiv),
            Binary::SignedDiv => Op::SDiv,
            Binary::Rem => Op::UMod,
            Binary::And => or_bool(Op::BitwiseAnd, Op::LogicalAnd),
            Binary::Or => or_bool(Op::BitwiseOr, Op::LogicalOr),
            Binary::Xor => or_bool(Op::BitwiseXor, Op::LogicalNotEqual),
            Binary::ShiftLeft => Op::ShiftLeftLogical,
            Binary::ShiftRight => Op::ShiftRightLogical,
            Binary::SignedShiftRight => Op::ShiftRightArithmetic,
            Binary::Equal => or_float(Op::IEqual, Op::FOrdEqual),
            Binary::NotEqual => or_float(Op::INotEqual, Op::FUnordNotEqual),
            Binary::Less => or_float(Op::ULessThan, Op::FOrdLessThan),
            Binary::LessEqual => or_float(Op::ULessThanEqual, Op::FOrdLessThanEqual),
            Binary::SignedLess => Op::SLessThan,
            Binary::SignedLessEqual => Op::SLessThanEqual,
        };
        self.operation(opcode, if op.is_comparison() { Type::Bool } else { ty }, &operands)
    }
}
