//! Reads the numbers and byte strings that all of a file is made of.

use crate::error::{beyond_reader, error};
use crate::limits::MOST_ENTRIES;
use crate::{Error, Result};

/// A stretch of a file that is read from its start.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor<'a> {
    rest: &'a [u8],
    /// Where `rest` starts in the file.
    offset: usize,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(file: &'a [u8]) -> Self {
        Self { rest: file, offset: 0 }
    }

    /// The bytes that have not been read.
    pub(crate) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// The error for a fault that was noticed here.
    pub(crate) fn damaged(&self, fault: &str) -> Error {
        error!(Malformed, "the bytecode is cut short or damaged at byte {}: {fault}", self.offset)
    }

    /// Splits off the next `len` bytes.
    pub(crate) fn take(&mut self, len: usize) -> Result<Self> {
        let Some((taken, rest)) = self.rest.split_at_checked(len) else {
            return Err(self.damaged("the data ends too early"));
        };
        let taken = Self { rest: taken, offset: self.offset };
        *self = Self { rest, offset: self.offset + len };
        Ok(taken)
    }

    pub(crate) fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?.rest[0])
    }

    /// Reads a number. The trailing zeros of its first byte count the bytes that follow.
    pub(crate) fn number(&mut self) -> Result<u64> {
        let first = self.byte()?;
        let more = first.trailing_zeros() as usize;
        let mut wide = [0; 16];
        wide[0] = first;
        wide[1..=more].copy_from_slice(self.take(more)?.rest);
        Ok((u128::from_le_bytes(wide) >> (more + 1).min(8)) as u64)
    }

    /// Reads a number whose sign is in its lowest bit.
    pub(crate) fn signed(&mut self) -> Result<i64> {
        let number = self.number()?;
        Ok((number >> 1) as i64 ^ -((number & 1) as i64))
    }

    /// Reads an index or a size. One that is too large for a `usize` is too large for any use.
    pub(crate) fn index(&mut self) -> Result<usize> {
        Ok(usize::try_from(self.number()?).unwrap_or(usize::MAX))
    }

    /// Reads an index that has a flag in its lowest bit.
    pub(crate) fn flagged(&mut self) -> Result<(usize, bool)> {
        let number = self.index()?;
        Ok((number >> 1, number & 1 == 1))
    }

    /// Reads the length of a list whose entries follow, and take at least a byte each.
    pub(crate) fn count(&mut self) -> Result<usize> {
        let count = self.index()?;
        if count > self.rest.len() {
            return Err(self.damaged("a list is longer than its data"));
        }
        if count > MOST_ENTRIES {
            let message = format!("the module has a list of {count}; the limit is {MOST_ENTRIES}");
            return Err(beyond_reader(message));
        }
        Ok(count)
    }

    /// Reads a length, and then that many entries.
    pub(crate) fn list<T>(
        &mut self,
        mut entry: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        (0..self.count()?).map(|_| entry(self)).collect()
    }

    /// Reads a length, and splits off that many bytes.
    pub(crate) fn blob(&mut self) -> Result<Self> {
        let len = self.index()?;
        self.take(len)
    }

    /// Reads the bytes before the next zero, and that zero.
    pub(crate) fn until_zero(&mut self) -> Result<&'a [u8]> {
        let len = self.rest.iter().take_while(|&&byte| byte != 0).count();
        Ok(&self.take(len + 1)?.rest[..len])
    }

    /// Reads a section, and returns its number and its contents.
    pub(crate) fn section(&mut self) -> Result<(u8, Self)> {
        const IS_ALIGNED: u8 = 0x80;
        let tag = self.byte()?;
        let len = self.index()?;
        if tag & IS_ALIGNED != 0 {
            let alignment = self.index()?;
            if !alignment.is_power_of_two() {
                return Err(self.damaged("an alignment is not a power of two"));
            }
            self.take(self.offset.wrapping_neg() % alignment)?;
        }
        Ok((tag & !IS_ALIGNED, self.take(len)?))
    }

    /// Looks up an index that was read here.
    pub(crate) fn look_up<T: Copy>(&self, table: &[T], index: usize, what: &str) -> Result<T> {
        table
            .get(index)
            .copied()
            .ok_or_else(|| self.damaged(&format!("there is no {what} {index}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_every_length_are_read() {
        for more in 0..8 {
            let largest = (1u64 << (7 * (more + 1))) - 1;
            let bytes = ((largest << 1 | 1) << more).to_le_bytes();
            assert_eq!(Cursor::new(&bytes[..=more]).number().unwrap(), largest);
            assert!(Cursor::new(&bytes[..more]).number().is_err());
        }
        let nine = [0, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff];
        assert_eq!(Cursor::new(&nine).number().unwrap(), u64::MAX);
        assert_eq!(Cursor::new(&nine).signed().unwrap(), i64::MIN);
    }

    #[test]
    fn an_aligned_section_starts_after_its_padding() {
        // Section 5 has one byte, and is aligned to 8.
        let file = [0x85, 3, 17, 0xcb, 0xcb, 0xcb, 0xcb, 0xcb, 42];
        let (number, contents) = Cursor::new(&file).section().unwrap();
        assert_eq!((number, contents.rest()), (5, &[42][..]));
    }
}
