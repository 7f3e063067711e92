//! Scenarios about arrays themselves: their values, dtypes, shapes and views, and the refusal of
//! bad arguments.

use std::fmt::Debug;

use ebbtide::ErrorKind::{InvalidArgument, LimitExceeded, OutOfMemory};
use ebbtide::{Bf16, Complex, Element, F8E4M3Fn, F8E5M2, F16, I4, Result, Stream, U4};

use super::{Case, Rig, ramp, values};
use crate::assert_fails;

/// Checks that three values of one dtype survive a put, a fill, a copy and a read. The first value
/// must be the one whose bytes are all zero.
fn round_trip<E: Element + PartialEq + Debug>(
    stream: &Stream,
    [zero, one, two]: [E; 3],
) -> Result<()> {
    let x = stream.put(vec![one; 301], [301])?;
    assert_eq!(x.dtype(), E::DTYPE);
    stream.fill(&x.slice(1..298)?, two)?;
    stream.copy(&stream.zeros::<E>([1])?, &x.slice(299..300)?)?;
    let expected = [vec![one], vec![two; 297], vec![one, zero, one]].concat();
    assert_eq!(x.to_vec::<E>()?, expected);
    assert_eq!(stream.put_bytes(&x.to_bytes()?, E::DTYPE, [301])?.read::<E>()?.wait()?, expected);
    Ok(())
}

pub fn every_dtype_survives_put_fill_copy_and_read(case: &Case) -> Result<()> {
    let Rig { a, .. } = &case.rig()?;
    macro_rules! numbers {
        ($($type:ty)*) => { $(round_trip(a, [0 as $type, <$type>::MAX, 3 as $type])?;)* };
    }
    numbers!(i8 i16 i32 i64 u8 u16 u32 u64 f32 f64);
    round_trip(a, [false, false, true])?;
    round_trip(a, [0.0, 1.5, -2.25].map(F16::from_f32))?;
    round_trip(a, [0.0, 1.5, -2.25].map(Bf16::from_f32))?;
    round_trip(a, [0.0, 1.5, -2.25].map(half::f16::from_f32))?;
    round_trip(a, [0.0, 1.5, -2.25].map(half::bf16::from_f32))?;
    round_trip(a, [0.0, 1.5, -2.25].map(F8E4M3Fn::from_f32))?;
    round_trip(a, [0.0, 1.5, -2.5].map(F8E5M2::from_f32))?;
    round_trip(a, [0, 7, -8].map(|it| I4::new(it).unwrap()))?;
    round_trip(a, [0, 15, 3].map(|it| U4::new(it).unwrap()))?;
    round_trip(a, [0.0f32, 1.5, -2.25].map(|re| Complex { re, im: 3.0 * re }))?;
    round_trip(a, [0.0f64, 1.5, -2.25].map(|re| Complex { re, im: 3.0 * re }))
}

pub fn copies_and_fills_work_at_any_byte_offset_and_length(case: &Case) -> Result<()> {
    let Rig { a, .. } = &case.rig()?;
    let mut expected: Vec<u8> = (0..64).collect();
    let x = a.put(&expected, [64])?;
    for (start, len) in (0..5).flat_map(|start| (0..10).map(move |len| (start, len))) {
        let value = (100 + 10 * start + len) as u8;
        let to = 32 + (start + len) % 7;
        a.fill(&x.slice(start..start + len)?, value)?;
        a.copy(&x.slice(len..2 * len)?, &x.slice(to..to + len)?)?;
        expected[start..start + len].fill(value);
        expected.copy_within(len..2 * len, to);
        assert_eq!(x.to_vec::<u8>()?, expected, "at {start}+{len}");
    }
    Ok(())
}

pub fn views_share_their_buffer(case: &Case) -> Result<()> {
    let Rig { client, a, b, add, increase } = &case.rig()?;
    let x = a.put(ramp(0, 15), [15])?;
    let rows = x.reshape([5, 3])?;
    let row = |index: usize| rows.slice(index..=index);
    b.launch(increase, 3, (&row(1)?, 100u32))?;
    a.launch(add, 3, (&row(1)?, &row(2)?, &row(4)?))?;
    assert_eq!(rows.slice(1..)?.slice(3..)?.shape(), [1, 3]);
    assert_eq!(values(&x)?, [0, 1, 2, 103, 104, 105, 6, 7, 8, 9, 10, 11, 109, 111, 113]);
    assert_eq!(client.live_arrays()?.len(), 2);
    rows.delete();
    assert!(x.is_deleted() && client.live_arrays()?.is_empty());
    Ok(())
}

pub fn arrays_move_between_memory_spaces(case: &Case) -> Result<()> {
    let Rig { a, .. } = &case.rig()?;
    let memories = a.device().addressable_memories();
    for (from, to) in memories.iter().flat_map(|from| memories.iter().map(move |to| (from, to))) {
        let x = a.with_memory(from.kind())?.put(ramp(1, 1000), [10, 100])?;
        let y = x.copy_to(to)?;
        assert!(x.memory() == from && y.memory() == to && y.shape() == [10, 100]);
        assert!(to.stats()?.bytes_in_use >= 4000);
        drop(x);
        assert_eq!(values(&y)?, ramp(1, 1000));
    }
    Ok(())
}

pub fn fills_and_copies_keep_their_order_in_every_memory_space(case: &Case) -> Result<()> {
    // The engine stages a transfer in chunks of 4 MiB. This is two whole chunks and part of a
    // third.
    const LEN: usize = (9 << 20) / 4 + 5;
    let Rig { a, b, .. } = &case.rig()?;
    let memories = a.device().addressable_memories();
    for (from, to) in memories.iter().flat_map(|from| memories.iter().map(move |to| (from, to))) {
        let x = a.with_memory(from.kind())?.put(ramp(0, LEN), [LEN])?;
        let y = b.with_memory(to.kind())?.zeros::<u32>([LEN])?;
        let stall = case.stall(a, super::Stall::Callback)?;
        a.fill(&x.slice(..3)?, 7u32)?;
        let copied = b.copy(&x.slice(..LEN - 1)?, &y.slice(1..)?)?;
        a.fill(&x, 9u32)?;
        assert!(!copied.is_ready());
        drop((x, stall));
        let expected = [vec![0, 7, 7, 7], ramp(3, LEN - 4)].concat();
        assert!(values(&y)? == expected, "from {from} to {to}");
    }
    Ok(())
}

pub fn scalars_empty_arrays_and_empty_launches_work(case: &Case) -> Result<()> {
    let Rig { a, b, add, increase, .. } = &case.rig()?;
    for shape in [&[][..], &[0], &[2, 0, 3]] {
        let size = shape.iter().product();
        let x = a.put(vec![4u32; size], shape)?;
        let y = a.put(&vec![1u32; size][..], shape)?;
        let out = b.zeros::<u32>(shape)?;
        b.launch(add, size, (&x, &y, &out))?.wait()?;
        b.launch(increase, 0, (&out, 1u32))?.wait()?;
        a.write(&x, vec![0u32; size])?;
        assert_eq!((out.shape(), values(&a.copy_of(&out)?)?), (shape, vec![5; size]));
        assert_eq!(x.reshape([size])?.slice(size..)?.to_vec::<u32>()?, []);
    }
    a.client().synchronize()
}

pub fn a_size_that_overflows_is_refused(case: &Case) -> Result<()> {
    let Rig { a, .. } = &case.rig()?;
    for shape in [&[usize::MAX][..], &[1 << 32, 1 << 32], &[1 << 61], &[1 << 62, 0, 1 << 62]] {
        assert_fails(a.zeros::<u32>(shape), LimitExceeded, "overflows");
        assert_fails(a.put(Vec::<u32>::new(), shape), LimitExceeded, "overflows");
    }
    assert_fails(a.zeros::<u32>([1; 65]), LimitExceeded, "65 dimensions");
    let kind = a.zeros::<u8>([isize::MAX as usize - 4096]).unwrap_err().kind();
    assert!([LimitExceeded, OutOfMemory].contains(&kind), "{kind:?}");
    Ok(())
}

pub fn an_array_past_four_gibibytes_has_the_right_tail_or_is_refused(case: &Case) -> Result<()> {
    const LEN: usize = (1 << 32) + 17;
    // The limit leaves the machine half of its memory. If the arrays do not fit in the other half,
    // the scenario checks only that they are refused properly.
    let limit = super::memory::stats(&case.rig()?.client).bytes_limit / 2;
    let Rig { a, .. } = &case.rig_with(|it| it.memory_limit(limit))?;
    let (x, y) = match a.empty::<u8>([LEN]).and_then(|x| Ok((x, a.empty::<u8>([LEN])?))) {
        Ok(arrays) => arrays,
        Err(error) => {
            assert!([LimitExceeded, OutOfMemory].contains(&error.kind()), "{error:?}");
            return Ok(());
        }
    };
    a.fill(&x, 7u8)?;
    a.fill(&x.slice(LEN - 1..)?, 8u8)?;
    a.copy(&x, &y)?;
    assert_eq!(y.slice(LEN - 40..)?.to_vec::<u8>()?, [&[7; 39][..], &[8]].concat());
    assert_eq!(y.slice(..40)?.to_vec::<u8>()?, [7; 40]);
    Ok(())
}

pub fn bad_arguments_are_named_and_change_nothing(case: &Case) -> Result<()> {
    let Rig { a, add, increase, .. } = &case.rig()?;
    let other = case.rig()?;
    let x = a.put(ramp(0, 6), [6])?;
    let out = a.zeros::<u32>([6])?;
    let floats = a.zeros::<f32>([6])?;
    let foreign = other.a.zeros::<u32>([6])?;
    let refusals = [
        (a.launch(add, 6, (&x, &out)).err(), "takes 3 arguments, not 2"),
        (
            a.launch(add, 6, (&x, &floats, &out)).err(),
            "expected an array of uint32, got float32[6]",
        ),
        (a.launch(add, 6, (&x, 1u32, &out)).err(), "argument 1 of"),
        (a.launch(increase, 6, (&x, 1.0f32)).err(), "expected a scalar of uint32"),
        (a.launch(increase, 6, (&x, &out)).err(), "expected a scalar"),
        (a.launch(add, 6, (&x, &foreign, &out)).err(), "another client"),
        (a.launch(&other.add, 6, (&x, &x, &out)).err(), "another client"),
        (a.launch(add, 6, (&x, &out, &out)).err(), "overlaps argument 1"),
        (a.copy(&x.slice(..4)?, &x.slice(2..)?).err(), "overlaps"),
        (a.copy(&x, &floats).err(), "cannot copy uint32[6] to float32[6]"),
        (a.copy(&x.reshape([2, 3])?, &out).err(), "cannot copy uint32[2, 3]"),
        (a.copy(&foreign, &out).err(), "another client"),
        (a.fill(&x, 1i32).err(), "not of int32"),
        (a.write(&x, ramp(0, 5)).err(), "needs 6 elements"),
        (a.put([1u32, 2], [3]).err(), "the data has 2"),
        (x.reshape([4]).err(), "6 elements, not 4"),
        (x.slice(2..7).err(), "2..7"),
        (x.slice(..=usize::MAX).err(), "not within"),
        (x.slice(..1)?.reshape([])?.slice(..).err(), "no axis"),
        (x.to_vec::<f32>().err(), "not of float32"),
        (x.read_into(&mut [0u32; 5]).err(), "into 5 elements"),
        (a.client().device(99).err(), "no device 99"),
    ];
    for (refusal, text) in refusals {
        assert_fails(refusal.map_or(Ok(text), Err), InvalidArgument, text);
    }
    assert_eq!((values(&x)?, values(&out)?), (ramp(0, 6), vec![0; 6]));
    a.synchronize()
}

pub fn a_deleted_array_is_refused_but_issued_work_still_sees_it(case: &Case) -> Result<()> {
    let Rig { a, increase, .. } = &case.rig()?;
    let x = a.put(ramp(0, 6), [6])?;
    let stall = case.stall(a, super::Stall::Callback)?;
    let copy = a.copy_of(&x)?;
    x.delete();
    x.delete();
    let text = "BlockHostUntilReady() called on deleted or donated buffer";
    assert_fails(x.block_until_ready(), InvalidArgument, text);
    let refusals = [
        a.launch(increase, 6, (&x, 1u32)).err(),
        a.launch(increase, 0, (&x, 1u32)).err(),
        a.copy_of(&x).err(),
        a.copy(&copy, &x).err(),
        x.to_vec::<u32>().err(),
        x.read::<u32>().err(),
        x.slice(..).err(),
    ];
    refusals
        .into_iter()
        .for_each(|it| assert_fails(it.map_or(Ok(()), Err), InvalidArgument, "deleted"));
    drop(stall);
    assert_eq!(values(&copy)?, ramp(0, 6));
    Ok(())
}
