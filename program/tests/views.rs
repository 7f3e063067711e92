//! The rule by which arrays and a graph's values are seen as another dtype.

use ebbtide_program::view::reinterpret;
use ebbtide_program::{DType, ValueType};

fn of(dtype: DType, shape: &[usize]) -> ValueType {
    ValueType::new(dtype, shape).unwrap()
}

#[test]
fn the_last_axis_scales_by_the_ratio_of_sizes() {
    for (narrow, wide) in [
        (of(DType::U8, &[3, 8]), of(DType::F32, &[3, 2])),
        (of(DType::F32, &[2]), of(DType::C64, &[1])),
        (of(DType::U8, &[5, 0]), of(DType::F64, &[5, 0])),
        (of(DType::I32, &[]), of(DType::F32, &[])),
    ] {
        assert_eq!(reinterpret(&narrow, 16, wide.dtype()).unwrap(), wide);
        assert_eq!(reinterpret(&wide, 16, narrow.dtype()).unwrap(), narrow);
    }
}

#[test]
fn a_view_that_does_not_fit_is_refused_with_its_numbers() {
    for (from, offset, reason) in [
        (of(DType::U8, &[2, 6]), 0, "last axis has 6 bytes, which is not a multiple of 4"),
        (of(DType::U8, &[8]), 2, "starts at byte 2 of its buffer"),
        (of(DType::F64, &[]), 0, "the elements have 8 and 4 bytes"),
        (ValueType::token(), 0, "a token"),
    ] {
        let message = reinterpret(&from, offset, DType::F32).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}
