//! Reads and changes SPIR-V itself. Nothing here recurses, so any thread's stack will do.
//!
//! Each module imports only those that are listed after it.
//!
//! | Module | Its job |
//! |---|---|
//! | this one | Makes a [`Shader`] of a user's module: sets its constants, and numbers its bindings |
//! | `corrected` | Rewrites a shader for the launches that Vulkan cannot describe exactly |
//! | `repair` | Mends what naga writes against Vulkan's rules |
//! | `needs` | Finds the optional features that a module needs |
//! | `reflect` | Derives the kernel's parameters from the module's bindings |
//! | `types` | Measures types |
//! | `values` | Evaluates constants |
//! | `module` | Splits a module into instructions, and writes one |

pub(super) mod corrected;
mod module;
pub(super) mod needs;
mod reflect;
pub(super) mod repair;
mod types;
mod values;

use std::collections::HashMap;

use ebbtide_runtime_core::{Result, ensure};
use rspirv::spirv::{Decoration, MAGIC_NUMBER, Op};

use self::module::{Id, Module, invalid};
use self::types::scalar_dtype;
use super::compiled::{Shader, pick_entry};
use super::constants::{self, Constants, Declared};

/// The most bytes of SPIR-V that a kernel may be given as.
const MAX_BYTES: usize = 16 << 20;

/// Makes a shader of the entry point `entry` of a module.
pub(super) fn load(bytes: &[u8], entry: Option<&str>, constants: &Constants) -> Result<Shader> {
    let words = specialize(&Module::parse(&words_of(bytes)?)?, constants)?;
    let module = Module::parse(&words)?;
    let mut entries: Vec<_> = module.entry_points().collect();
    let index = pick_entry(entries.iter().map(|it| it.name.as_str()).enumerate(), entry)?;
    let entry = entries.swap_remove(index);
    let (layout, numbers) = reflect::reflect(&module, &entry)?;
    let words = renumber(&module, &numbers);
    Ok(Shader { words, device_zeroed: None, entry: entry.name, layout })
}

/// Reads the words of a module, which may have either order of bytes.
fn words_of(bytes: &[u8]) -> Result<Vec<u32>> {
    let size = bytes.len();
    ensure!(size <= MAX_BYTES, LimitExceeded, "SPIR-V of {size} bytes; the limit is {MAX_BYTES}");
    let (words, []) = bytes.as_chunks() else {
        return Err(invalid(format_args!("its {size} bytes are not whole words")));
    };
    let is_big_endian = words.first() == Some(&MAGIC_NUMBER.to_be_bytes());
    let read = if is_big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
    Ok(words.iter().copied().map(read).collect())
}

/// Returns `module` with the values of `given` as the defaults of its specialization constants. The
/// values are thereby part of the binary, wherever that is stored.
fn specialize(module: &Module<'_>, given: &Constants) -> Result<Vec<u32>> {
    let mut results = Vec::new();
    let mut declared = Vec::new();
    for constant in &module.instructions {
        if matches!(constant.op, Op::SpecConstant | Op::SpecConstantTrue | Op::SpecConstantFalse)
            && let Some(id) = module.decoration(constant.id, Decoration::SpecId)
            && let Some(dtype) = scalar_dtype(module.definition(constant.ty)?)
        {
            results.push(constant.id);
            declared.push(Declared { name: module.name(constant.id), id: Some(id), dtype });
        }
    }
    let values: HashMap<_, _> = (constants::assign(&declared, given)?.into_iter())
        .map(|(index, value)| (results[index], value))
        .collect();
    let mut out = module.writer();
    for instruction in &module.instructions {
        match values.get(&instruction.id) {
            None => out.copy(instruction),
            Some(value) if instruction.op == Op::SpecConstant => {
                let words = [value.bits as u32, (value.bits >> 32) as u32];
                out.copy_with(instruction, &words[..instruction.operands.len().min(2)]);
            }
            Some(value) => {
                let op = if value.bits == 0 { Op::SpecConstantFalse } else { Op::SpecConstantTrue };
                out.push(op, &[instruction.ty, instruction.id]);
            }
        }
    }
    Ok(out.words)
}

/// Returns `module` with all its bindings in set 0, so that a launch needs only one set. `numbers`
/// has the new number of each variable that the kernel binds. The others are unused, and get a
/// number that none of those has.
fn renumber(module: &Module<'_>, numbers: &HashMap<Id, u32>) -> Vec<u32> {
    let set = Decoration::DescriptorSet as u32;
    let binding = Decoration::Binding as u32;
    let mut out = module.writer();
    let mut is_placed = false;
    for instruction in &module.instructions {
        if instruction.op != Op::Decorate || ![set, binding].contains(&instruction.operands[1]) {
            out.copy(instruction);
        } else if !is_placed {
            // The old decorations may be those of a group, so each variable gets new ones.
            is_placed = true;
            let is_bound = |id: &Id| module.decoration(*id, Decoration::Binding).is_some();
            for id in module.all(Op::Variable).map(|it| it.id).filter(is_bound) {
                let number = numbers.get(&id).copied().unwrap_or(numbers.len() as u32 + 1);
                out.push(Op::Decorate, &[id, set, 0]);
                out.push(Op::Decorate, &[id, binding, number]);
            }
        }
    }
    out.words
}
