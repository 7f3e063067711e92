//! A finished kernel, and what is needed to load and launch it.

use ebbtide_runtime_core::kernel::{Access, Code, Grid, Param, Source};
use ebbtide_runtime_core::{DType, Result};

use crate::ir::{Expr, Id, Instruction, Memory, Space, Type};
use crate::print;

/// The most workgroups along one axis that every Vulkan device allows.
const MAX_AXIS: u64 = 65_535;

/// The language that a kernel is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// C, for the CPU backend.
    C,
    /// CUDA C++, for the CUDA backend.
    Cuda,
    /// SPIR-V 1.5, for the Vulkan backend.
    SpirV,
}

impl Target {
    /// The dtype of indices: `I32` in SPIR-V, and otherwise `I64`.
    pub fn index_dtype(self) -> DType {
        if self == Self::SpirV { DType::I32 } else { DType::I64 }
    }
}

/// How often a kernel's code runs in one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Launch {
    /// Once for each of this many items, which do not communicate.
    Items(u64),
    /// Once for each thread of each workgroup. A workgroup's threads can share memory.
    Groups {
        /// The number of workgroups.
        groups: u64,
        /// The threads of each: up to 1,024, and in C exactly one.
        threads: u32,
    },
}

/// A kernel that [`Builder::finish`](crate::Builder::finish) has checked. It displays as a dump of
/// its IR.
///
/// It has no name, so kernels that do the same are equal and hash alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub(crate) target: Target,
    pub(crate) groups: u64,
    pub(crate) threads: u32,
    pub(crate) memories: Vec<Memory>,
    pub(crate) scalars: Vec<DType>,
    pub(crate) instructions: Vec<Instruction>,
}

impl Kernel {
    /// The language that the kernel was built for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// Prints the kernel, together with the compiler's flags that its arithmetic depends on.
    ///
    /// `name` may be any text. Its first letters and digits become the start of the entry's name.
    pub fn source(&self, name: &str) -> Result<Source> {
        let entry = print::entry_name(name);
        let (code, flags) = match self.target {
            Target::C => (Code::C(print::C.print(self, &entry)), print::C.flags),
            Target::Cuda => (Code::Cuda(print::CUDA.print(self, &entry)), print::CUDA.flags),
            Target::SpirV => (Code::SpirV(print::spirv(self, &entry)?), &[][..]),
        };
        let mut source = Source::new(code);
        source.entry = Some(entry);
        source.flags = flags.iter().map(|it| it.to_string()).collect();
        if self.instructions.iter().any(|it| matches!(it, Instruction::Multiply(_))) {
            source.flags.push(print::MULTIPLY_FLAG.to_owned());
        }
        Ok(source)
    }

    /// The grid to launch the kernel with.
    pub fn grid(&self) -> Grid {
        match self.target {
            Target::C => Grid::Items(self.groups),
            Target::Cuda => Grid::Blocks {
                grid: [self.groups as u32, 1, 1],
                block: [self.threads, 1, 1],
                shared_bytes: 0,
            },
            Target::SpirV => {
                let columns = self.groups_in_row();
                Grid::Groups([columns as u32, self.groups.div_ceil(columns) as u32, 1])
            }
        }
    }

    /// The kernel's parameters: its inputs and outputs in the order that they were declared, and
    /// then its scalars. An array's dtype is the [`storage_dtype`](crate::storage_dtype) of the
    /// one that was declared.
    pub fn params(&self) -> Vec<Param> {
        let array = |memory: &Memory| {
            let access = match memory.space {
                Space::Input => Access::Read,
                Space::Result => Access::Overwrite,
                _ => Access::ReadWrite,
            };
            Param::array(Some(memory.element), access)
        };
        self.arguments()
            .map(array)
            .chain(self.scalars.iter().map(|&it| Param::Scalar(it)))
            .collect()
    }

    /// The bytes that each array argument must have at least. The kernel touches no others, so a
    /// launch whose arrays are this large is safe.
    pub fn array_bytes(&self) -> Vec<u64> {
        self.arguments().map(Memory::bytes).collect()
    }

    fn arguments(&self) -> impl Iterator<Item = &Memory> {
        self.memories.iter().filter(|it| it.is_argument())
    }

    /// The workgroups along the first axis on Vulkan. Further ones continue along the second.
    pub(crate) fn groups_in_row(&self) -> u64 {
        let groups = self.groups.max(1);
        groups.div_ceil(groups.div_ceil(MAX_AXIS))
    }

    /// Whether the memory with this index is ever accessed in fours.
    pub(crate) fn has_fours(&self, memory: usize) -> bool {
        self.instructions.iter().any(|instruction| match instruction {
            Instruction::Let(_, Expr::LoadFour(place)) | Instruction::StoreFour(place, _) => {
                place.memory == memory
            }
            _ => false,
        })
    }

    pub(crate) fn definition(&self, id: Id) -> (Type, Expr) {
        match self.instructions[id] {
            Instruction::Let(ty, expr) => (ty, expr),
            _ => unreachable!("an operand is always a `Let`"),
        }
    }
}
