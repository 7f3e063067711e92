//! The stored form of a compiled shader, as the compile cache and serialized executables hold it.
//!
//! It consists of a magic string, the format's version, the entry's name, its layout and its
//! SPIR-V. Later releases have to go on reading it.
//!
//! Version 1 also listed the features that the shader needs, which are now read from the SPIR-V.
//! Version 2 adds the arguments that are passed by address, and the module for a device that zeroes
//! workgroup memory.

use std::collections::HashSet;

use ebbtide_runtime_core::kernel::Param;
use ebbtide_runtime_core::wire::{Reader, Wire, Writer, malformed};
use ebbtide_runtime_core::{Result, ensure};

use super::compiled::Shader;
use super::layout::{Binding, Block, Layout, MAX_ALIGNMENT, check_count};

const MAGIC: &[u8] = b"ebbtide vulkan kernel";
const VERSION: u64 = 2;
const SPIRV_MAGIC: u32 = 0x0723_0203;

impl Shader {
    pub(super) fn to_binary(&self) -> Result<Vec<u8>> {
        let mut out = Writer::default();
        out.bytes(MAGIC).tag(VERSION).put(&self.entry).put(&self.layout);
        write_module(&mut out, &self.words);
        out.put(&self.layout.addresses).put(&self.device_zeroed.is_some());
        self.device_zeroed.iter().for_each(|words| write_module(&mut out, words));
        out.finish()
    }

    /// Reads a stored shader, and checks everything that this crate's own code relies on. Of the
    /// SPIR-V it checks only the header, so whoever loads the binary vouches for the rest.
    pub(crate) fn from_binary(binary: &[u8]) -> Result<Self> {
        let mut input = Reader(binary);
        let is_ours = input.bytes().is_ok_and(|magic| magic == MAGIC);
        ensure!(is_ours, InvalidArgument, "this is not a kernel that the vulkan backend compiled");
        let version: u64 = input.get()?;
        ensure!(
            (1..=VERSION).contains(&version),
            Unsupported,
            "the shader has format {version}, and this release reads up to {VERSION}; compile it \
             again"
        );
        let entry = input.get()?;
        if version == 1 {
            let _features: u64 = input.get()?;
        }
        let mut layout: Layout = input.get()?;
        let words = read_module(&mut input)?;
        let mut device_zeroed = None;
        if version > 1 {
            layout.addresses = input.get()?;
            device_zeroed = input.get::<bool>()?.then(|| read_module(&mut input)).transpose()?;
        }
        input.finish()?;
        check_count(layout.params.len().max(layout.bindings.len()) as u64)?;
        match layout.is_consistent() && !layout.workgroup.contains(&0) {
            true => Ok(Self { words, device_zeroed, entry, layout }),
            false => Err(malformed("a shader's layout contradicts itself")),
        }
    }
}

fn write_module(out: &mut Writer, words: &[u32]) {
    out.bytes(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
}

fn read_module(input: &mut Reader<'_>) -> Result<Vec<u32>> {
    let (words, rest) = input.bytes()?.as_chunks();
    let words: Vec<_> = words.iter().map(|word| u32::from_le_bytes(*word)).collect();
    match words[..] {
        // The header of a SPIR-V module has five words.
        [SPIRV_MAGIC, _, _, _, _, ..] if rest.is_empty() => Ok(words),
        _ => Err(malformed("a shader holds no SPIR-V")),
    }
}

impl Layout {
    /// Whether a layout that was read from a file makes sense. Bindings may share a number only if
    /// they are neighbours of one kind. Each parameter must be used exactly once: an array by a
    /// binding or as an address, and a scalar or an address by a field that lies within its block.
    fn is_consistent(&self) -> bool {
        let mut numbers = HashSet::new();
        let is_storage = |binding: &Binding| matches!(binding, Binding::Storage { .. });
        let mut arrays =
            self.bindings.chunk_by(|a, b| a.0 == b.0 && is_storage(&a.1) == is_storage(&b.1));
        let numbers_fit = arrays.all(|elements| numbers.insert(elements[0].0));

        let mut placed = HashSet::new();
        // This gives a parameter only the first time that it is asked for.
        let mut param = |index: usize| self.params.get(index).filter(|_| placed.insert(index));
        let mut blocks = Vec::from_iter(&self.push_constants);
        let bindings_fit = self.bindings.iter().all(|(_, binding)| match binding {
            Binding::UniformArray { size: 0, .. } => false,
            Binding::Storage { argument, .. } | Binding::UniformArray { argument, .. } => {
                matches!(param(*argument), Some(Param::Array { split: false, .. }))
            }
            Binding::Uniform(block) => {
                blocks.push(block);
                true
            }
        });
        let mut addresses = Vec::new();
        let blocks_fit = blocks.iter().all(|Block { size, fields }| {
            let fits = |&(index, offset): &(usize, u32)| {
                let Some(param) = param(index) else { return false };
                match param {
                    Param::Scalar(_) => {}
                    Param::Array { split: false, .. } => addresses.push(index),
                    _ => return false,
                }
                u64::from(offset) + param.size() as u64 <= u64::from(*size)
            };
            *size > 0 && size.is_multiple_of(4) && fields.iter().all(fits)
        });
        addresses.sort_unstable();
        let addresses_fit = self.addresses.iter().map(|(index, _)| index).eq(&addresses)
            && self.addresses.iter().all(|(_, it)| it.is_power_of_two() && *it <= MAX_ALIGNMENT);
        numbers_fit
            && bindings_fit
            && blocks_fit
            && addresses_fit
            && placed.len() == self.params.len()
    }
}

/// The addresses are stored apart, since version 1 has none.
impl Wire for Layout {
    fn write(&self, out: &mut Writer) {
        out.put(&self.params).put(&self.bindings).put(&self.push_constants);
        out.put(&self.workgroup).put(&self.shared_bytes);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            params: input.get()?,
            bindings: input.get()?,
            push_constants: input.get()?,
            workgroup: input.get()?,
            shared_bytes: input.get()?,
            addresses: Vec::new(),
        })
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
            Self::UniformArray { argument, size } => out.tag(2).put(argument).put(size),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(match input.tag("kind of binding", 3)? {
            0 => Self::Storage { argument: input.get()?, min_size: input.get()? },
            1 => Self::Uniform(input.get()?),
            _ => Self::UniformArray { argument: input.get()?, size: input.get()? },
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
            var<workgroup> c: f32;
            @compute @workgroup_size(4) fn main() { x[0] = a.y + b + c; }";
        let shader = || translate(&Code::Wgsl(text.into()), None, &Default::default()).unwrap();
        let mut binary = shader().to_binary().unwrap();
        assert_eq!(Shader::from_binary(&binary).unwrap().to_binary().unwrap(), binary);
        assert!((0..binary.len()).all(|len| Shader::from_binary(&binary[..len]).is_err()));
        let refusal = |binary: &[u8]| Shader::from_binary(binary).err().unwrap().to_string();
        binary[8 + MAGIC.len()] += 1;
        assert!(refusal(&binary).contains("format 3"));

        let changes: [fn(&mut Shader); 8] = [
            |it| it.layout.addresses.push((0, 4)),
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
