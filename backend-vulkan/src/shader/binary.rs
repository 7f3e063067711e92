//! The stored form of a compiled shader, as the compile cache and serialized executables hold it.
//!
//! It consists of a magic string, the format's version, the entry's name, the features that the
//! shader needs, its layout and its SPIR-V. Later releases have to go on reading it.

use std::collections::HashSet;

use ebbtide_runtime_core::kernel::{MAX_PARAMS, Param};
use ebbtide_runtime_core::wire::{Reader, Wire, Writer, malformed};
use ebbtide_runtime_core::{Result, ensure};

use super::compiled::Shader;
use super::reflect::{Binding, Block, Layout};

const MAGIC: &[u8] = b"ebbtide vulkan kernel";
const VERSION: u64 = 1;
const SPIRV_MAGIC: u32 = 0x0723_0203;

impl Shader {
    pub(super) fn to_binary(&self) -> Result<Vec<u8>> {
        let words: Vec<_> = self.words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let mut out = Writer::default();
        out.bytes(MAGIC).tag(VERSION).put(&self.entry).put(&self.needs).put(&self.layout);
        out.bytes(&words).finish()
    }

    /// Reads a stored shader, and checks everything that this crate's own code relies on. Of the
    /// SPIR-V it checks only the header, so whoever loads the binary vouches for the rest.
    pub(crate) fn from_binary(binary: &[u8]) -> Result<Self> {
        let mut input = Reader(binary);
        let is_ours = input.bytes().is_ok_and(|magic| magic == MAGIC);
        ensure!(is_ours, InvalidArgument, "this is not a kernel that the vulkan backend compiled");
        let version: u64 = input.get()?;
        ensure!(
            version == VERSION,
            Unsupported,
            "the shader has format {version}, and this release reads {VERSION}; compile it again"
        );
        let entry = input.get()?;
        let needs = input.get()?;
        let layout = input.get()?;
        let (words, rest) = input.bytes()?.as_chunks();
        input.finish()?;
        let words: Vec<_> = words.iter().map(|word| u32::from_le_bytes(*word)).collect();
        match words[..] {
            // The header of a SPIR-V module has five words.
            [SPIRV_MAGIC, _, _, _, _, ..] if rest.is_empty() => {
                Ok(Self { words, entry, layout, needs })
            }
            _ => Err(malformed("a shader holds no SPIR-V")),
        }
    }
}

impl Layout {
    /// Whether a layout that was read from a file makes sense. No two bindings may share a number.
    /// Each parameter must be used exactly once: an array by a storage binding, and a scalar by a
    /// field that lies within its block.
    fn is_consistent(&self) -> bool {
        let mut numbers = HashSet::new();
        let mut placed = HashSet::new();
        // This gives a parameter only the first time that it is asked for.
        let mut param = |index: usize| self.params.get(index).filter(|_| placed.insert(index));
        let mut blocks = Vec::from_iter(&self.push_constants);
        let bindings_fit = self.bindings.iter().all(|(number, binding)| {
            numbers.insert(number)
                && match binding {
                    Binding::Storage { argument, .. } => {
                        matches!(param(*argument), Some(Param::Array { split: false, .. }))
                    }
                    Binding::Uniform(block) => {
                        blocks.push(block);
                        true
                    }
                }
        });
        let blocks_fit = blocks.iter().all(|Block { size, fields }| {
            let fits = |&(index, offset): &(usize, u32)| {
                matches!(param(index), Some(Param::Scalar(dtype))
                    if u64::from(offset) + dtype.size() as u64 <= u64::from(*size))
            };
            *size > 0 && size.is_multiple_of(4) && fields.iter().all(fits)
        });
        bindings_fit && blocks_fit && placed.len() == self.params.len()
    }
}

impl Wire for Layout {
    fn write(&self, out: &mut Writer) {
        out.put(&self.params).put(&self.bindings).put(&self.push_constants);
        out.put(&self.workgroup).put(&self.shared_bytes);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        let layout = Self {
            params: input.get()?,
            bindings: input.get()?,
            push_constants: input.get()?,
            workgroup: input.get()?,
            shared_bytes: input.get()?,
        };
        let count = layout.params.len();
        ensure!(count <= MAX_PARAMS, LimitExceeded, "a shader has over {MAX_PARAMS} parameters");
        match layout.is_consistent() && !layout.workgroup.contains(&0) {
            true => Ok(layout),
            false => Err(malformed("a shader's layout contradicts itself")),
        }
    }
}

impl Wire for Block {
    fn write(&self, out: &mut Writer) {
        out.put(&self.size).put(&self.fields);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { size: input.get()?, fields: input.get()? })
    }
}

impl Wire for Binding {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Storage { argument, min_size } => out.tag(0).put(argument).put(min_size),
            Self::Uniform(block) => out.tag(1).put(block),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(match input.tag("kind of binding", 2)? {
            0 => Self::Storage { argument: input.get()?, min_size: input.get()? },
            _ => Self::Uniform(input.get()?),
        })
    }
}

#[cfg(test)]
mod tests {
    use ebbtide_runtime_core::kernel::Code;

    use super::*;
    use crate::shader::translate::translate;

    #[test]
    fn a_binary_reads_back_unless_it_is_cut_newer_or_inconsistent() {
        let text = "@group(0) @binding(0) var<storage, read_write> x: array<f32>;
            @group(0) @binding(1) var<uniform> a: vec2f;
            var<immediate> b: f32;
            @compute @workgroup_size(4) fn main() { x[0] = a.y + b; }";
        let shader = || translate(&Code::Wgsl(text.into()), None).unwrap();
        let mut binary = shader().to_binary().unwrap();
        assert_eq!(Shader::from_binary(&binary).unwrap().to_binary().unwrap(), binary);
        assert!((0..binary.len()).all(|len| Shader::from_binary(&binary[..len]).is_err()));
        let refusal = |binary: &[u8]| Shader::from_binary(binary).err().unwrap().to_string();
        binary[8 + MAGIC.len()] += 1;
        assert!(refusal(&binary).contains("format 2"));

        let changes: [fn(&mut Shader); 7] = [
            |it| it.words[0] = 0,
            |it| it.layout.workgroup[0] = 0,
            |it| it.layout.params.swap(0, 1),
            |it| it.layout.params.truncate(3),
            |it| it.layout.bindings[1].0 = 0,
            |it| it.layout.push_constants = None,
            |it| it.layout.push_constants.as_mut().unwrap().fields[0].1 = u32::MAX,
        ];
        for change in changes {
            let mut shader = shader();
            change(&mut shader);
            assert!(refusal(&shader.to_binary().unwrap()).contains("malformed"));
        }
    }
}
