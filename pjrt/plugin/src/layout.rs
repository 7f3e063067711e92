//! The order of elements in the host's memory. Arrays are always dense and row-major.

use ebbtide::{HostArray, Result, ValueType};
use ebbtide_pjrt_sys::{Buffer_MemoryLayout, Buffer_MemoryLayout_Type};
use ebbtide_runtime_core::ensure;

use crate::abi::list;

/// One axis of an array in the host's memory.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    /// The bytes from one index to the next, which may be zero or negative.
    stride: isize,
}

/// A strided array, as *runs* of consecutive bytes and the axes along which the runs lie.
pub(crate) struct Strided {
    /// The outermost comes first. A dense row-major array has none.
    axes: Vec<Axis>,
}

impl Strided {
    /// Having no `byte_strides` stands for row-major order.
    pub(crate) fn new(value_type: &ValueType, byte_strides: &[i64]) -> Result<Self> {
        if byte_strides.is_empty() || value_type.size() == 0 {
            return Ok(Self { axes: Vec::new() });
        }
        let given = byte_strides.len();
        let shape = value_type.shape();
        ensure!(given == shape.len(), InvalidArgument, "{value_type} cannot have {given} strides");
        let axes = shape.iter().zip(byte_strides);
        let axes = axes.map(|(&len, &stride)| Axis { len, stride: stride as isize });
        let mut axes: Vec<_> = axes.filter(|axis| axis.len > 1).collect();
        let mut run_bytes = value_type.dtype().size();
        while let Some(inner) = axes.pop_if(|axis| axis.stride == run_bytes as isize) {
            run_bytes *= inner.len;
        }
        Ok(Self { axes })
    }

    pub(crate) fn is_row_major(&self) -> bool {
        self.axes.is_empty()
    }

    /// A row-major copy of the array whose first element is at `first`.
    ///
    /// # Safety
    /// `value_type` must be the type that `self` was made for. Every element that the strides lead
    /// to must be readable.
    pub(crate) unsafe fn gather(
        &self,
        first: *const u8,
        value_type: &ValueType,
    ) -> Result<HostArray> {
        HostArray::filled(value_type.clone(), |dense| {
            // SAFETY: the caller vouches for the elements, and `dense` is as long as all the runs.
            unsafe { copy_runs(first, &self.axes, dense) };
            Ok(())
        })
    }
}

/// Divides `dense` evenly among the runs that `axes` lead to, and fills it from them.
///
/// # Safety
/// Each of those runs must be readable.
unsafe fn copy_runs(first: *const u8, axes: &[Axis], dense: &mut [u8]) {
    let Some((outer, inner)) = axes.split_first() else {
        // SAFETY: this is one run, which the caller vouches for, and `dense` is other memory.
        return unsafe { first.copy_to_nonoverlapping(dense.as_mut_ptr(), dense.len()) };
    };
    let mut source = first;
    for part in dense.chunks_exact_mut(dense.len() / outer.len) {
        // SAFETY: these are some of the runs that the caller vouches for.
        unsafe { copy_runs(source, inner, part) };
        source = source.wrapping_offset(outer.stride);
    }
}

/// Fails if the host asks for any other layout than the dense row-major one.
///
/// # Safety
/// `layout` must be null, or a layout whose lists are valid.
pub(crate) unsafe fn check_row_major(
    layout: *const Buffer_MemoryLayout,
    value_type: &ValueType,
) -> Result<()> {
    if layout.is_null() || value_type.size() == 0 {
        return Ok(());
    }
    // SAFETY: the caller vouches for the layout, whose type names the union's member. jaxlib leaves
    // the other fields uninitialised, even the sizes of the structs, so only these are read.
    let is_row_major = unsafe {
        if (*layout).r#type == Buffer_MemoryLayout_Type::Strides {
            let strides = &raw const (*layout).value.strides;
            let strides = list((*strides).byte_strides, (*strides).num_byte_strides)?;
            Strided::new(value_type, strides)?.is_row_major()
        } else {
            let tiled = &raw const (*layout).value.tiled;
            let order = list((*tiled).minor_to_major, (*tiled).minor_to_major_size)?;
            // An axis with one index may lie anywhere.
            let matters = |axis: &&i64| value_type.shape().get(**axis as usize) != Some(&1);
            (*tiled).num_tiles == 0 && order.iter().filter(matters).rev().is_sorted()
        }
    };
    ensure!(
        is_row_major,
        Unsupported,
        "another layout is asked for {value_type}, but Ebbtide's arrays are dense and row-major"
    );
    Ok(())
}
