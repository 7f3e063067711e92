//! The element types that Ebbtide adds to Rust's, and the numbers by which files name dtypes. The
//! Python tests compare the rounding of the 8-bit floats with that of `ml_dtypes`.
#![cfg(not(ebbtide_loom))]

use ebbtide::ErrorKind::InvalidArgument;
use ebbtide::*;
use ebbtide_testkit::assert_fails;

#[test]
fn each_8_bit_float_has_its_range_and_survives_f32() {
    macro_rules! check {
        ($($type:ident: $max:expr, $nans:expr;)*) => {$(
            let all = (0..=255).map($type::from_bits);
            let (nans, numbers): (Vec<_>, Vec<_>) = all.partition(|it| it.to_f32().is_nan());
            assert_eq!(nans.len(), $nans);
            assert!($type::from_f32(f32::NAN).to_f32().is_nan());
            assert!(!$type::from_f32(f32::MAX).to_f32().is_finite());
            for number in &numbers {
                assert_eq!($type::from_f32(number.to_f32()).to_bits(), number.to_bits());
            }
            let finite = numbers.iter().map(|it| it.to_f32()).filter(|it| it.is_finite());
            assert_eq!(finite.fold(0.0, f32::max), $max);
        )*};
    }
    check! {
        F8E3M4: 15.5, 30;
        F8E4M3: 240.0, 14;
        F8E4M3B11Fnuz: 30.0, 1;
        F8E4M3Fn: 448.0, 2;
        F8E4M3Fnuz: 240.0, 1;
        F8E5M2: 57344.0, 6;
        F8E5M2Fnuz: 57344.0, 1;
        F8E5M3Fnu: 114688.0, 1;
        F8E8M0Fnu: 2f32.powi(127), 1;
    }
}

#[test]
fn a_4_bit_integer_has_its_range_and_ignores_its_high_bits() -> Result<()> {
    assert!((i8::MIN..=i8::MAX).filter_map(I4::new).map(I4::get).eq(-8..=7));
    assert!((0..=u8::MAX).filter_map(U4::new).map(U4::get).eq(0..=15));
    let bytes = Client::builder().platform("cpu").build()?.put([0xf1u8, 0x0f], [2])?;
    assert_eq!(bytes.view(DType::I4)?.to_vec::<I4>()?, [1, -1].map(|it| I4::new(it).unwrap()));
    Ok(())
}

#[test]
fn narrow_numbers_are_gathered_but_not_reduced() -> Result<()> {
    let stream = Client::builder().platform("cpu").build()?.stream()?;
    for dtype in [DType::F8E4M3Fn, DType::I4] {
        let x = stream.put_bytes(&[1, 2], dtype, [2])?;
        assert_fails(stream.all_reduce(&x, ReduceOp::Sum), InvalidArgument, dtype.name());
        assert_eq!(stream.all_gather(&x)?.to_bytes()?, [1, 2]);
    }
    Ok(())
}

#[test]
fn dtypes_keep_the_numbers_that_stored_files_have() {
    let names: Vec<_> = DType::ALL.iter().map(|dtype| dtype.name()).collect();
    let stored = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 \
        float64 complex64 complex128 float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn \
        float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e5m3fnu float8_e8m0fnu int4 uint4";
    assert!(names.join(" ").starts_with(stored));
}
