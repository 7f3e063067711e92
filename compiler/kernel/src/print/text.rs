//! The dump of a kernel's IR, for people to read.

use std::fmt;

use crate::ir::{Expr, Id, Instruction, Place, Space, Type};
use crate::kernel::Kernel;

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel for {:?}, {} groups of {}", self.target, self.groups, self.threads)?;
        for (index, memory) in self.memories.iter().enumerate() {
            write!(f, "m{index}: {}[{}] ", memory.element, memory.len)?;
            match &memory.space {
                Space::Table(bits) => writeln!(f, "Table {bits:x?}")?,
                space => writeln!(f, "{space:?}")?,
            }
        }
        let mut depth = 0;
        for (id, &instruction) in self.instructions.iter().enumerate() {
            let line = match instruction {
                Instruction::Let(_, Expr::Constant(_)) => continue,
                Instruction::Let(ty, expr) => format!("v{id}: {ty:?} = {}", expression(self, expr)),
                Instruction::Store(at, value) => {
                    format!("store {} to {}", operand(self, value), place(self, at))
                }
                Instruction::StoreFour(at, lanes) => {
                    format!("store {} to four at {}", list(self, &lanes), place(self, at))
                }
                Instruction::Matrix(at, strides) => {
                    format!("matrix {} {strides:?}", place(self, at))
                }
                Instruction::Multiply(operands) => format!("multiply {}", list(self, &operands)),
                Instruction::Accumulate => "accumulate".to_owned(),
                Instruction::StoreSums => "store sums".to_owned(),
                Instruction::Barrier => "barrier".to_owned(),
                Instruction::If(condition) => format!("if {}", operand(self, condition)),
                Instruction::Else => "else".to_owned(),
                Instruction::Loop => "loop".to_owned(),
                Instruction::BreakUnless(it) => format!("break unless {}", operand(self, it)),
                Instruction::End => "end".to_owned(),
            };
            depth -= usize::from(matches!(instruction, Instruction::Else | Instruction::End));
            writeln!(f, "{}{line}", "  ".repeat(depth))?;
            depth += usize::from(instruction.opens_block());
        }
        Ok(())
    }
}

fn operand(kernel: &Kernel, id: Id) -> String {
    match kernel.definition(id) {
        (Type::Bool, Expr::Constant(bits)) => (bits == 1).to_string(),
        (Type::F32, Expr::Constant(bits)) => format!("{:?}", f32::from_bits(bits as u32)),
        (Type::F64, Expr::Constant(bits)) => format!("{:?}", f64::from_bits(bits)),
        (ty, Expr::Constant(bits)) => ty.signed(bits).to_string(),
        _ => format!("v{id}"),
    }
}

fn place(kernel: &Kernel, Place { memory, index, guard }: Place) -> String {
    let guard = guard.map(|it| format!(" if {}", operand(kernel, it))).unwrap_or_default();
    format!("m{memory}[{}]{guard}", operand(kernel, index))
}

fn list(kernel: &Kernel, ids: &[Id]) -> String {
    ids.iter().map(|&it| operand(kernel, it)).collect::<Vec<_>>().join(", ")
}

fn expression(kernel: &Kernel, expr: Expr) -> String {
    let list = |ids: &[Id]| list(kernel, ids);
    match expr {
        Expr::Unary(op, a) => format!("{op:?}({})", list(&[a])),
        Expr::Binary(op, a, b) => format!("{op:?}({})", list(&[a, b])),
        Expr::MulAdd(a, b, c) => format!("MulAdd({})", list(&[a, b, c])),
        Expr::Select(a, b, c) => format!("Select({})", list(&[a, b, c])),
        Expr::OverSubgroup(op, a) => format!("Subgroup{op:?}({})", list(&[a])),
        Expr::Load(at) => place(kernel, at),
        Expr::LoadFour(at) => format!("four at {}", place(kernel, at)),
        Expr::Lane(four, lane) => format!("v{four}[{lane}]"),
        _ => format!("{expr:?}"),
    }
}
