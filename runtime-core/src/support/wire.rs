//! The encoding of everything that is stored: serialized executables, binaries and cache entries.
//!
//! A number is eight bytes, little-endian, and a list or a text has its length first. So nothing is
//! much larger in memory than in the file, and a reader needs no limit but the file's size.

use std::sync::Arc;

use crate::contract::executable::{Description, MemoryNeeds};
use crate::contract::kernel::{Access, Grid, Param, Signature};
use crate::contract::module::ModuleHeader;
use crate::contract::{Bytes, DType, Error, Result, Scalar, ValueType};
use crate::error;

/// A type with a stored form, which no release may change.
pub trait Wire: Sized {
    /// Appends that form, of at least eight bytes.
    fn write(&self, out: &mut Writer);

    /// Reads it back.
    fn read(input: &mut Reader<'_>) -> Result<Self>;
}

fn no_room(bytes: usize) -> Error {
    error!(OutOfMemory, "the host has no room for {} more of a program's data", Bytes(bytes as u64))
}

/// Makes room for `count` more values, and for no others if memory is short.
fn reserve<T>(values: &mut Vec<T>, count: usize) -> Result<()> {
    let reserved = values.try_reserve(count).or_else(|_| values.try_reserve_exact(count));
    reserved.map_err(|_| no_room(count.saturating_mul(size_of::<T>())))
}

/// Copies bytes of the user's, which may be too many for the host.
pub fn copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copied = Vec::new();
    reserve(&mut copied, bytes.len())?;
    copied.extend_from_slice(bytes);
    Ok(copied)
}

/// Fails if the host has no room for `bytes` now. It goes before an allocation that cannot fail softly.
pub fn check_room(bytes: usize) -> Result<()> {
    let mut trial = Vec::<u8>::new();
    reserve(&mut trial, bytes).map(|()| _ = std::hint::black_box(trial))
}

/// Like [`copy`], for bytes that will be shared.
pub fn share(bytes: &[u8]) -> Result<Arc<[u8]>> {
    check_room(bytes.len()).map(|()| bytes.into())
}

/// Bytes that are being written, or why they cannot be.
#[derive(Debug)]
pub struct Writer(Result<Vec<u8>>);

impl Default for Writer {
    fn default() -> Self {
        Self(Ok(Vec::new()))
    }
}

impl Writer {
    /// Takes what has been written, unless the host ran out of memory.
    pub fn finish(&mut self) -> Result<Vec<u8>> {
        std::mem::take(self).0
    }

    /// Appends bytes as they are.
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        if let Ok(written) = &mut self.0 {
            match reserve(written, bytes.len()) {
                Ok(()) => written.extend_from_slice(bytes),
                Err(error) => self.0 = Err(error),
            }
        }
        self
    }

    /// Appends a value.
    pub fn put(&mut self, value: &impl Wire) -> &mut Self {
        value.write(self);
        self
    }

    /// Appends the number of an enum's variant.
    pub fn tag(&mut self, tag: u64) -> &mut Self {
        self.put(&tag)
    }

    /// Appends bytes, after their count.
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.put(&bytes.len()).raw(bytes)
    }

    /// Appends values as a `Vec` of them is.
    pub fn list<T: Wire>(&mut self, values: &[T]) -> &mut Self {
        values.iter().fold(self.put(&values.len()), |out, value| out.put(value))
    }
}

/// Bytes that are yet to be read.
#[derive(Debug)]
pub struct Reader<'a>(pub &'a [u8]);

/// The error for bytes that no writer makes.
pub fn malformed(what: impl std::fmt::Display) -> Error {
    error!(InvalidArgument, "the data is malformed: {what}")
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(|| malformed("it ends too soon"))
    }

    /// Reads a value.
    pub fn get<T: Wire>(&mut self) -> Result<T> {
        T::read(self)
    }

    /// Reads the number of one of an enum's `count` variants.
    pub fn tag(&mut self, what: &str, count: u64) -> Result<u64> {
        let tag = self.get()?;
        if tag < count { Ok(tag) } else { Err(malformed(format!("there is no {what} {tag}"))) }
    }

    /// Reads what [`Writer::bytes`] wrote.
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.get()?;
        self.take(len)
    }

    /// Fails if anything is left.
    pub fn finish(&self) -> Result<()> {
        match self.0.len() {
            0 => Ok(()),
            left => Err(malformed(format!("{left} bytes follow its end"))),
        }
    }
}

impl Wire for u64 {
    fn write(&self, out: &mut Writer) {
        out.raw(&self.to_le_bytes());
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(Self::from_le_bytes(input.take(8)?.as_chunks().0[0]))
    }
}

macro_rules! narrow {
    ($($type:ty)*) => {$(
        impl Wire for $type {
            fn write(&self, out: &mut Writer) {
                out.put(&(*self as u64));
            }

            fn read(input: &mut Reader<'_>) -> Result<Self> {
                let number: u64 = input.get()?;
                number.try_into().map_err(|_| malformed(format!("{number} is out of range")))
            }
        }
    )*};
}

narrow!(usize u32 u16);

impl Wire for bool {
    fn write(&self, out: &mut Writer) {
        out.tag((*self).into());
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok(input.tag("truth value", 2)? == 1)
    }
}

impl Wire for String {
    fn write(&self, out: &mut Writer) {
        out.bytes(self.as_bytes());
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Self::from_utf8(copy(input.bytes()?)?).map_err(|it| malformed(it.utf8_error()))
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn write(&self, out: &mut Writer) {
        out.list(self);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        // It grows as values are read, so a false count takes no memory.
        let mut values = Self::new();
        for _ in 0..input.get::<usize>()? {
            reserve(&mut values, 1)?;
            values.push(input.get()?);
        }
        Ok(values)
    }
}

impl<T: Wire> Wire for Option<T> {
    fn write(&self, out: &mut Writer) {
        self.iter().fold(out.put(&self.is_some()), |out, value| out.put(value));
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        input.get::<bool>()?.then(|| input.get()).transpose()
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn write(&self, out: &mut Writer) {
        out.put(&self.0).put(&self.1);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok((input.get()?, input.get()?))
    }
}

impl<T: Wire> Wire for [T; 3] {
    fn write(&self, out: &mut Writer) {
        self.iter().fold(out, |out, value| out.put(value));
    }

    fn read(input: &mut Reader<'_>) -> Result<Self> {
        Ok([input.get()?, input.get()?, input.get()?])
    }
}

/// By its position in [`DType::ALL`], to which dtypes are only ever appended.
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
        let Description { name, parameters, donated, outputs, memory, code_size } =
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
