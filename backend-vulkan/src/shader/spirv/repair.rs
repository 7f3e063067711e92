//! Mends the places where naga's SPIR-V breaks Vulkan's rules.
//!
//! - naga gives offsets and strides to every struct and array, and workgroup memory may have none.
//!   So each such type gets a *plain* copy for workgroup memory, and whole values are converted
//!   where they are loaded from there or stored there.
//! - A subgroup barrier names only "subgroup memory", which is no kind of memory to Vulkan.
//! - GLSL's `barrier()` names that too, and so waits only for its subgroup.
//! - Halves in push constants, and that barrier, lack their capabilities.

use std::collections::HashMap;

use ebbtide_runtime_core::Result;
use rspirv::spirv::{Capability, MemorySemantics, Op, Scope, StorageClass};

use super::module::{Id, Instruction, Module, Writer};

/// The copy of a struct or array type that has no decorations.
#[derive(Clone, Copy)]
struct Plain {
    ty: Id,
    /// Its constant of all zeros.
    zero: Id,
}

/// Mends a module of SPIR-V 1.4 that naga has written.
pub(in crate::shader) fn repair(words: &[u32], pushes_halves: bool) -> Result<Vec<u32>> {
    let module = Module::parse(words)?;
    let mut out = module.writer();
    let plain = plain_types(&module, &mut out)?;
    let plain_id = |id: &Id| plain.get(id).map_or(*id, |it| it.ty);
    // The plain type that `pointer` points to, if it has one.
    let plain_target = |pointer: Id| {
        let (class, ty) = module.target_of(pointer).ok()?;
        plain.get(&ty.id).filter(|_| class == StorageClass::Workgroup).copied()
    };
    // For each constant that a subgroup barrier uses: the one that takes its place, and one for the
    // scope of a workgroup.
    let mut semantics = HashMap::new();
    for old in module.instructions.iter().filter_map(|it| subgroup_semantics(&module, it)) {
        semantics.entry(old).or_insert_with(|| [out.new_id(), out.new_id()]);
    }

    // A module may declare a capability twice.
    if pushes_halves {
        out.push(Op::Capability, &[Capability::StoragePushConstant16 as u32]);
    }
    if !semantics.is_empty() {
        out.push(Op::Capability, &[Capability::GroupNonUniform as u32]);
    }
    for instruction in &module.instructions {
        let &Instruction { op, ty, id, operands, .. } = instruction;
        match (op, operands) {
            (Op::TypePointer, &[class, target]) if class == StorageClass::Workgroup as u32 => {
                out.copy_with(instruction, &[class, plain_id(&target)]);
            }
            (Op::Variable, &[class, _zero]) if let Some(plain) = plain_target(id) => {
                out.copy_with(instruction, &[class, plain.zero]);
            }
            (Op::Load, &[pointer, ..]) if let Some(plain) = plain_target(pointer) => {
                let loaded = out.new_id();
                out.push(Op::Load, &[plain.ty, loaded, pointer]);
                out.push(Op::CopyLogical, &[ty, id, loaded]);
            }
            (Op::Store, &[pointer, value, ..]) if let Some(plain) = plain_target(pointer) => {
                let mut converted = plain.zero;
                if module.definition(value)?.op != Op::ConstantNull {
                    converted = out.new_id();
                    out.push(Op::CopyLogical, &[plain.ty, converted, value]);
                }
                out.push(Op::Store, &[pointer, converted]);
            }
            _ if let Some(old) = subgroup_semantics(&module, instruction) => {
                let [new, workgroup] = semantics[&old];
                let mut mended = [&operands[..operands.len() - 1], &[new]].concat();
                // A true subgroup barrier does not name workgroup memory, and `barrier()` does.
                let named = module.definition(old)?.operands[0];
                if op == Op::ControlBarrier && named & MemorySemantics::WORKGROUP_MEMORY.bits() != 0
                {
                    mended[0] = workgroup;
                }
                out.copy_with(instruction, &mended);
            }
            _ => out.copy(instruction),
        }
        if let Some(copy) = plain.get(&id) {
            let parts = operands.iter().map(plain_id);
            out.push(op, &[copy.ty].into_iter().chain(parts).collect::<Vec<_>>());
            out.push(Op::ConstantNull, &[copy.ty, copy.zero]);
        }
        if let Some(&[new, workgroup]) = semantics.get(&id) {
            out.push(Op::Constant, &[ty, workgroup, Scope::Workgroup as u32]);
            let ordered = MemorySemantics::ACQUIRE_RELEASE
                | MemorySemantics::WORKGROUP_MEMORY
                | MemorySemantics::UNIFORM_MEMORY;
            out.push(Op::Constant, &[ty, new, ordered.bits()]);
        }
    }
    Ok(out.words)
}

/// Takes ids for a copy of each struct and array type that workgroup memory holds.
fn plain_types(module: &Module<'_>, out: &mut Writer) -> Result<HashMap<Id, Plain>> {
    let pointers = module.all(Op::TypePointer);
    let pointers = pointers.filter(|it| it.storage_class() == Some(StorageClass::Workgroup));
    let mut unread: Vec<_> = pointers.map(|it| it.operands[1]).collect();
    let mut plain = HashMap::new();
    while let Some(id) = unread.pop() {
        let ty = module.definition(id)?;
        if matches!(ty.op, Op::TypeArray | Op::TypeStruct) && !plain.contains_key(&id) {
            plain.insert(id, Plain { ty: out.new_id(), zero: out.new_id() });
            unread.extend(ty.operands);
        }
    }
    Ok(plain)
}

/// The constant that gives the semantics of `barrier`, if it is one that names subgroup memory.
fn subgroup_semantics(module: &Module<'_>, barrier: &Instruction<'_>) -> Option<Id> {
    if !matches!(barrier.op, Op::ControlBarrier | Op::MemoryBarrier) {
        return None;
    }
    let constant = module.definition(*barrier.operands.last()?).ok()?;
    let names_it = constant.operands.first()? & MemorySemantics::SUBGROUP_MEMORY.bits() != 0;
    names_it.then_some(constant.id)
}
