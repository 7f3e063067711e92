//! The encoding of everything that is stored: serialized executables, binaries and cache entries.
//!
//! A backend writes its compiled kernels or modules with a [`Writer`], and reads them back with a
//! [`Reader`]. A type that implements [`Wire`] can be written and read as a whole.
//!
//! Every number takes eight bytes, little-endian, and a list or a text has its length first. So no
//! value is much larger in memory than in the file, and a reader of untrusted bytes needs no limit
//! other than the file's size. Running out of host memory is an error here, and not an abort.

mod contract_types;

use std::sync::Arc;

use crate::contract::{Bytes, Error, Result};
use crate::error;

/// A type with a stored form, which no release may change.
pub trait Wire: Sized {
    /// Appends the stored form. It must take at least eight bytes, so that a short file cannot
    /// describe a huge list.
    fn write(&self, out: &mut Writer);

    /// Reads what [`write`](Self::write) appended. Bytes that it could not have written are an
    /// error, never a panic.
    fn read(input: &mut Reader<'_>) -> Result<Self>;
}

fn no_room(bytes: usize) -> Error {
    error!(OutOfMemory, "the host has no room for {} more of a program's data", Bytes(bytes as u64))
}

/// Makes room for `count` more values. It grows with room to spare if it can, and otherwise by
/// exactly that much.
fn reserve<T>(values: &mut Vec<T>, count: usize) -> Result<()> {
    let reserved = values.try_reserve(count).or_else(|_| values.try_reserve_exact(count));
    reserved.map_err(|_| no_room(count.saturating_mul(size_of::<T>())))
}

/// Copies `bytes`, and fails with `OutOfMemory` where `to_vec` would abort the process.
pub fn copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copied = Vec::new();
    reserve(&mut copied, bytes.len())?;
    copied.extend_from_slice(bytes);
    Ok(copied)
}

/// Fails with `OutOfMemory` if the host cannot allocate `bytes` now. Call it before a large
/// allocation that would abort the process on failure.
pub fn check_room(bytes: usize) -> Result<()> {
    let mut trial = Vec::<u8>::new();
    reserve(&mut trial, bytes).map(|()| _ = std::hint::black_box(trial))
}

/// Like [`copy`], but into an `Arc`.
pub fn share(bytes: &[u8]) -> Result<Arc<[u8]>> {
    check_room(bytes.len()).map(|()| bytes.into())
}

/// Builds a stored form. If the host runs out of memory, later writes do nothing and
/// [`finish`](Self::finish) returns the error, so the other methods need not.
#[derive(Debug)]
pub struct Writer(Result<Vec<u8>>);

impl Default for Writer {
    fn default() -> Self {
        Self(Ok(Vec::new()))
    }
}

impl Writer {
    /// Takes what has been written and leaves the writer empty. It fails if the host ran out of
    /// memory.
    pub fn finish(&mut self) -> Result<Vec<u8>> {
        std::mem::take(self).0
    }

    /// Appends bytes as they are, without their count.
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

    /// Appends the count of `values` and then each of them, which can be read back as a `Vec`.
    pub fn list<T: Wire>(&mut self, values: &[T]) -> &mut Self {
        values.iter().fold(self.put(&values.len()), |out, value| out.put(value))
    }
}

/// Reads a stored form from the front of a slice. The field is the part that has not been read yet.
#[derive(Debug)]
pub struct Reader<'a>(pub &'a [u8]);

/// The error for bytes that no [`Writer`] could have made. `what` says what is wrong with them.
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

    /// Reads the number of a variant of an enum that has `count` variants. `what` names the enum in
    /// the error.
    pub fn tag(&mut self, what: &str, count: u64) -> Result<u64> {
        let tag = self.get()?;
        if tag < count { Ok(tag) } else { Err(malformed(format!("there is no {what} {tag}"))) }
    }

    /// Reads what [`Writer::bytes`] wrote.
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.get()?;
        self.take(len)
    }

    /// Fails if any bytes are left unread.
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

/// Stores narrower integers as a `u64`, and checks their range when they are read.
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
        // The list grows only as values are really read, so a false count cannot make it take much
        // memory.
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
