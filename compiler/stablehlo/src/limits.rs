//! The limits of size, depth and expansion. The README lists them.

use crate::Result;
use crate::error::beyond_reader;

/// The most bytes in a file. XLA has the same limit.
pub(crate) const MOST_BYTES: usize = i32::MAX as usize;
/// The most operations in a file.
pub(crate) const MOST_OPERATIONS: usize = 1 << 21;
/// The most operations in a function once all its calls are inlined.
pub(crate) const MOST_INLINED_OPERATIONS: u64 = 1 << 24;
/// The most entries in each of a file's tables, such as those of its strings and its attributes.
pub(crate) const MOST_ENTRIES: usize = 1 << 23;
/// How deeply regions and calls together may nest, and likewise attributes and types. Every pass
/// may recurse that far, here and in a compiler.
pub(crate) const MOST_DEPTH: usize = 200;
/// The most dimensions of a tensor. A set of axes then fits the bits of a `u64`.
pub(crate) const MOST_RANK: usize = 64;
/// The most elements of a tensor. At 16 bytes each, its size still fits an `isize`.
pub(crate) const MOST_ELEMENTS: usize = isize::MAX as usize / 16;

/// How many more *parts* a module may have: values, dimensions, list entries and the like.
///
/// A file stores each type and attribute once, and may refer to it any number of times. So a small
/// file can stand for a huge module. Each use is paid for here, at the size that it has when it is
/// written out in full. That bounds the memory of the IR, and the time to verify and print it.
pub(crate) struct Budget {
    total: usize,
    left: usize,
}

impl Budget {
    pub(crate) fn for_file(bytes: usize) -> Self {
        let total = bytes.saturating_mul(16).saturating_add(1 << 20).min(1 << 26);
        Self { total, left: total }
    }

    pub(crate) fn spend(&mut self, parts: usize) -> Result<()> {
        let Some(left) = self.left.checked_sub(parts) else {
            return Err(beyond_reader(format!(
                "the module's types and attributes expand to more than {} parts, \
                 which is the limit for a file of its size",
                self.total
            )));
        };
        self.left = left;
        Ok(())
    }
}

/// The parts that a name counts for.
pub(crate) fn parts_of_text(text: &[u8]) -> usize {
    1 + text.len() / 32
}
