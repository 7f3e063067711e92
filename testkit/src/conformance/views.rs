//! Scenarios about arrays that share a buffer: views as another dtype, and whether an array is its
//! buffer's only handle.

use ebbtide::ErrorKind::InvalidArgument;
use ebbtide::{DType, RawMemory, Result};

use super::{Case, Rig, Stall, ramp, values};
use crate::assert_fails;

pub fn a_view_as_another_dtype_reads_and_writes_the_same_bytes(case: &Case) -> Result<()> {
    let Rig { a, b, .. } = &case.rig()?;
    let bytes = a.put([1f32, 2.0, 3.0, 4.0].map(f32::to_ne_bytes).concat(), [2, 8])?;
    let floats = bytes.view(DType::F32)?;
    assert_eq!(floats.shape(), [2, 2]);
    b.fill(&floats.row(1)?, 0.5f32)?;
    assert_eq!(floats.to_vec::<f32>()?, [1.0, 2.0, 0.5, 0.5]);
    assert_eq!(bytes.row(1)?.to_vec::<u8>()?, [0.5f32.to_ne_bytes(); 2].concat());

    let flags = a.put([0u8, 1, 2, 255], [4])?.view(DType::Bool)?;
    assert_eq!(flags.to_vec::<bool>()?, [false, true, true, true]);
    assert_eq!(flags.view(DType::U8)?.to_vec::<u8>()?, [0, 1, 2, 255]);

    let flat = bytes.reshape([16])?;
    assert_fails(flat.slice(..6)?.view(DType::F32), InvalidArgument, "has 6 bytes");
    assert_fails(flat.slice(2..10)?.view(DType::F32), InvalidArgument, "starts at byte 2");
    floats.delete();
    assert_fails(bytes.view(DType::F32), InvalidArgument, "deleted");
    Ok(())
}

pub fn a_kernel_takes_bytes_that_are_viewed_as_its_dtype(case: &Case) -> Result<()> {
    let Rig { a, b, increase, .. } = &case.rig()?;
    let bytes = a.zeros::<u8>([16])?;
    b.launch(increase, 3, (&bytes.slice(4..)?.view(DType::U32)?, 0x0707_0707u32))?;
    assert_eq!(bytes.to_vec::<u8>()?, [vec![0; 4], vec![7; 12]].concat());
    Ok(())
}

pub fn a_view_of_an_alias_must_be_aligned_and_stays_read_only(case: &Case) -> Result<()> {
    let Rig { a, .. } = &case.rig()?;
    let alias_at = |offset: usize| {
        let owner = ramp(0, 8);
        let address = owner.as_ptr().cast::<u8>().wrapping_add(offset).cast_mut();
        // SAFETY: the 16 bytes lie within the vector, which the memory owns and nothing writes.
        a.alias_raw(unsafe { RawMemory::from_raw(address, 16, false, owner) }, DType::U8, [16])
    };
    assert_fails(alias_at(2)?.view(DType::U32), InvalidArgument, "not aligned to 4 bytes");
    assert_eq!(alias_at(2)?.view(DType::U16)?.shape(), [8]);
    let words = alias_at(4)?.view(DType::U32)?;
    assert_eq!(values(&words)?, ramp(1, 4));
    assert!(!words.is_writable() && !words.is_unique());
    Ok(())
}

pub fn an_array_is_unique_without_clones_or_views_even_in_flight(case: &Case) -> Result<()> {
    let Rig { a, b, .. } = &case.rig()?;
    let x = a.put(ramp(0, 4), [4])?;
    assert!(x.is_unique());
    let clone = x.clone();
    assert!(!x.is_unique() && !clone.is_unique());
    let tail = clone.slice(2..)?;
    drop(clone);
    assert!(!x.is_unique() && !tail.is_unique());
    drop(x);

    let stall = case.stall(a, Stall::Callback)?;
    let copy = a.copy_of(&tail)?;
    assert!(tail.is_unique() && copy.is_unique());
    b.fill(&tail, 9u32)?;
    drop(stall);
    assert_eq!(values(&copy)?, [2, 3]);
    tail.delete();
    assert!(!tail.is_unique());
    Ok(())
}

pub fn an_array_is_not_unique_while_it_is_exported(case: &Case) -> Result<()> {
    let x = case.rig()?.a.put(ramp(0, 4), [4])?;
    let export = x.export()?;
    assert!(!x.is_unique());
    drop(export);
    assert!(x.is_unique());
    Ok(())
}
