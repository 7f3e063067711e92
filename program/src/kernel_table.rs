//! The stored form of a graph's list of kernels, some of which may share a binary.
//!
//! In format version 1 each kernel holds its own binary. Version 2 adds a form in which the
//! binaries come first, once each, and the kernels refer to them. A list that needs no sharing is
//! still written in the first form.

use std::collections::HashMap;
use std::sync::Arc;

use ebbtide_runtime_core::wire::{self, Reader, Writer, malformed};

use crate::{CompiledKernel, Result};

/// Stands first in the second form, where the first has the number of kernels.
const SHARED: u64 = u64::MAX;

/// A graph's kernels, with their binaries set apart.
pub(crate) struct KernelTable<'a> {
    kernels: &'a [CompiledKernel],
    /// Each binary once, in the order of its first kernel.
    binaries: Vec<&'a [u8]>,
    /// The position in `binaries` of each kernel's.
    positions: Vec<usize>,
}

impl<'a> KernelTable<'a> {
    /// Binaries count as one only if they are the same object, and not if they are merely equal. So
    /// a list that was read in the first form is written back in it.
    pub(crate) fn new(kernels: &'a [CompiledKernel]) -> Self {
        let mut binaries = Vec::new();
        let mut known = HashMap::new();
        let mut positions = Vec::new();
        for kernel in kernels {
            let binary = kernel.binary();
            let next = binaries.len();
            let position = binary.map_or(next, |it| *known.entry(it.as_ptr()).or_insert(next));
            if position == next {
                // A kernel with no binary is written for a fingerprint, and never reaches a file.
                binaries.push(binary.map(Arc::as_ref).unwrap_or_default());
            }
            positions.push(position);
        }
        Self { kernels, binaries, positions }
    }

    /// The bytes of all the binaries.
    pub(crate) fn code_size(&self) -> u64 {
        self.binaries.iter().map(|binary| binary.len() as u64).sum()
    }

    /// The oldest format version that can store the kernels.
    pub(crate) fn format_version(&self) -> u64 {
        let shares_binaries = self.binaries.len() < self.kernels.len();
        if shares_binaries || self.kernels.iter().any(|kernel| kernel.entry > 0) { 2 } else { 1 }
    }

    pub(crate) fn write(&self, out: &mut Writer) {
        if self.format_version() == 1 {
            out.list(self.kernels);
            return;
        }
        out.tag(SHARED).put(&self.binaries.len());
        for binary in &self.binaries {
            out.bytes(binary);
        }
        out.put(&self.kernels.len());
        for (kernel, position) in self.kernels.iter().zip(&self.positions) {
            out.put(&kernel.signature).put(&kernel.may_overlap).put(position).put(&kernel.entry);
        }
    }

    /// Reads what [`write`](Self::write) wrote. The backend checks the entries when it loads them.
    pub(crate) fn read(input: &mut Reader<'_>) -> Result<Vec<CompiledKernel>> {
        let Some(rest) = input.0.strip_prefix(&SHARED.to_le_bytes()) else { return input.get() };
        input.0 = rest;
        let mut binaries = Vec::new();
        for _ in 0..input.get::<usize>()? {
            binaries.push(wire::share(input.bytes()?)?);
        }
        let mut kernels = Vec::new();
        for _ in 0..input.get::<usize>()? {
            let signature = input.get()?;
            let may_overlap = input.get()?;
            let position: usize = input.get()?;
            let binary = binaries.get(position).ok_or_else(|| {
                malformed(format_args!("a kernel has binary {position} of {}", binaries.len()))
            })?;
            let kernel = CompiledKernel::new(binary.clone(), signature);
            kernels.push(CompiledKernel { may_overlap, entry: input.get()?, ..kernel });
        }
        Ok(kernels)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Signature;

    #[test]
    fn a_table_that_is_cut_or_refers_to_no_binary_is_refused() {
        let first = CompiledKernel::new(&b"library"[..], Signature::new("f", Vec::new()));
        let kernels = [first.clone(), CompiledKernel { entry: 3, ..first }];
        let mut out = Writer::default();
        KernelTable::new(&kernels).write(&mut out);
        let mut bytes = out.finish().unwrap();
        let read = |bytes: &[u8]| KernelTable::read(&mut Reader(bytes));
        let again = read(&bytes).unwrap();
        assert_eq!((KernelTable::new(&again).code_size(), again[1].entry), (7, 3));
        assert!((0..bytes.len()).all(|len| read(&bytes[..len]).is_err()));
        let last_position = bytes.len() - 16;
        bytes[last_position] = 1;
        assert!(read(&bytes).unwrap_err().to_string().contains("binary 1 of 1"));
    }
}
