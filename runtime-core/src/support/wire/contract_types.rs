//! The stored forms of the contract's types. Files that users have saved depend on these forms, so
//! a tag or a field may never be changed, removed or reordered.

use super::{Reader, Wire, Writer, malformed};
use crate::contract::executable::{Description, MemoryNeeds};
use crate::contract::kernel::{Access, Grid, Param, Signature};
use crate::contract::module::ModuleHeader;
use crate::contract::{DType, Result, Scalar, ValueType};

/// A dtype is stored as its position in [`DType::ALL`], so new dtypes may only be appended there.
impl Wire for DType {
    fn write(&self, out: &mut Writer) {
        out.tag(*self as u64);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(Self::ALL[input.tag("dtype", Self::ALL.len() as u64)? as usize])
    }
}

impl Wire for Scalar {
    fn write(&self, out: &mut Writer) {
        out.put(&self.dtype()).bytes(self.bytes());
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Self::from_bytes(input.get()?, input.bytes()?)
            .ok_or_else(|| malformed("a scalar has the wrong size"))
    }
}

impl Wire for ValueType {
    fn write(&self, out: &mut Writer) {
        out.put(&self.is_token());
        if !self.is_token() {
            out.put(&self.dtype()).list(self.shape());
        }
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        match input.get()? {
            true => Ok(Self::token()),
            false => Self::new(input.get()?, input.get::<Vec<usize>>()?).map_err(malformed),
        }
    }
}

impl Wire for Access {
    fn write(&self, out: &mut Writer) {
        out.tag(match self {
            Self::Read => 0,
            Self::ReadWrite => 1,
            Self::Overwrite => 2,
        });
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok([Self::Read, Self::ReadWrite, Self::Overwrite][input.tag("access", 3)? as usize])
    }
}

impl Wire for Param {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Array { dtype, access, split } => out.tag(0).put(dtype).put(access).put(split),
            Self::Scalar(dtype) => out.tag(1).put(dtype),
            Self::Opaque(size) => out.tag(2).put(size),
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(match input.tag("kind of parameter", 3)? {
            0 => Self::Array { dtype: input.get()?, access: input.get()?, split: input.get()? },
            1 => Self::Scalar(input.get()?),
            _ => Self::Opaque(input.get()?),
        })
    }
}

impl Wire for Signature {
    fn write(&self, out: &mut Writer) {
        out.put(&self.name).put(&self.params);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { name: input.get()?, params: input.get()? })
    }
}

impl Wire for Grid {
    fn write(&self, out: &mut Writer) {
        match self {
            Self::Items(items) => out.tag(0).put(items),
            Self::Groups(groups) => out.tag(1).put(groups),
            Self::Blocks { grid, block, shared_bytes } => {
                out.tag(2).put(grid).put(block).put(shared_bytes)
            }
        };
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(match input.tag("kind of grid", 3)? {
            0 => Self::Items(input.get()?),
            1 => Self::Groups(input.get()?),
            _ => {
                Self::Blocks { grid: input.get()?, block: input.get()?, shared_bytes: input.get()? }
            }
        })
    }
}

impl Wire for ModuleHeader {
    fn write(&self, out: &mut Writer) {
        // A module has no scalars and holds no arrays.
        let Description { name, parameters, donated, outputs, memory, code_size, .. } =
            &self.description;
        out.put(&self.target).put(name).put(parameters).put(donated).put(outputs);
        out.put(&memory.argument_bytes).put(&memory.output_bytes);
        out.put(&memory.alias_bytes).put(&memory.temp_bytes).put(code_size);
        out.put(&self.partitions).put(&self.devices);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        let target = input.get()?;
        let description = Description {
            name: input.get()?,
            parameters: input.get()?,
            donated: input.get()?,
            outputs: input.get()?,
            memory: MemoryNeeds {
                argument_bytes: input.get()?,
                output_bytes: input.get()?,
                alias_bytes: input.get()?,
                temp_bytes: input.get()?,
                constant_bytes: 0,
            },
            code_size: input.get()?,
            ..Description::default()
        };
        let partitions = input.get()?;
        let devices: Vec<usize> = input.get()?;
        let fits = !devices.is_empty()
            && devices.len().is_multiple_of(partitions)
            && description.donated.iter().all(|&index| index < description.parameters.len());
        if !fits {
            return Err(malformed("the parts of a module do not fit together"));
        }
        Ok(Self { target, description, partitions, devices })
    }
}
