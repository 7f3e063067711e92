//! Drops what a kernel does not use and numbers the rest afresh, so that kernels are equal if they
//! differ only in that.

use crate::ir::{Expr, Instruction, Memory, Place};

pub(crate) fn values(mut instructions: Vec<Instruction>) -> Vec<Instruction> {
    for instruction in &mut instructions {
        if let Instruction::Let(_, expr @ Expr::Unknown(_)) = instruction {
            *expr = Expr::Constant(0);
        }
    }
    let mut is_used = vec![false; instructions.len()];
    for (id, instruction) in instructions.iter_mut().enumerate().rev() {
        is_used[id] |= !matches!(instruction, Instruction::Let(..));
        if is_used[id] {
            instruction.for_each_operand(|operand| is_used[*operand] = true);
        }
    }
    let mut kept = Vec::new();
    let mut new_ids = vec![None; instructions.len()];
    for (id, mut instruction) in instructions.iter().copied().enumerate() {
        if !is_used[id] || matches!(instruction, Instruction::Let(_, Expr::Constant(_))) {
            continue;
        }
        // A constant is placed at its first use, so that when it was made does not matter.
        instruction.for_each_operand(|operand| {
            *operand = *new_ids[*operand].get_or_insert_with(|| {
                kept.push(instructions[*operand]);
                kept.len() - 1
            });
        });
        new_ids[id] = Some(kept.len());
        kept.push(instruction);
    }
    kept
}

/// Keeps every argument, and the other memories that `instructions` access.
pub(crate) fn memories(instructions: &mut [Instruction], memories: Vec<Memory>) -> Vec<Memory> {
    let mut is_used: Vec<_> = memories.iter().map(Memory::is_argument).collect();
    places(instructions).for_each(|place| is_used[place.memory] = true);
    let mut kept = Vec::new();
    let mut new_indices = Vec::new();
    for (memory, is_used) in memories.into_iter().zip(is_used) {
        new_indices.push(kept.len());
        kept.extend(is_used.then_some(memory));
    }
    places(instructions).for_each(|place| place.memory = new_indices[place.memory]);
    kept
}

fn places(instructions: &mut [Instruction]) -> impl Iterator<Item = &mut Place> {
    instructions.iter_mut().filter_map(|instruction| match instruction {
        Instruction::Let(_, Expr::Load(place) | Expr::LoadFour(place))
        | Instruction::Store(place, _)
        | Instruction::StoreFour(place, _)
        | Instruction::Matrix(place, _) => Some(place),
        _ => None,
    })
}
