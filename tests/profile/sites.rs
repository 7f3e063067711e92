//! Where arrays count as made, and how profiles and out-of-memory errors group them by that site.

use std::sync::Arc;

use ebbtide::{
    Array, DType, ErrorKind, Frame, MemoryKind, RawMemory, Result, Traceback, with_stack,
};
use ebbtide_testkit::assert_fails;

use crate::pprof::samples;
use crate::{KIB, Script, cpu, script};

#[track_caller]
pub(crate) fn assert_made_here(array: Result<Array>) {
    assert_here(array.unwrap().traceback());
}

/// Checks that `traceback` is the line from which this function is called.
#[track_caller]
pub(crate) fn assert_here(traceback: &Traceback) {
    let caller = std::panic::Location::caller();
    let file = caller.file().to_owned();
    let line = caller.line();
    assert_eq!(traceback.frames(), [Frame::new(file, String::new(), line)]);
}

#[test]
fn every_way_to_make_an_array_records_the_callers_line() -> Result<()> {
    let client = cpu().build()?;
    let stream = client.stream()?;
    let raw = || RawMemory::read_only(vec![0u8; 2]);
    let x = stream.empty::<u8>([2])?;
    assert_made_here(stream.empty::<u8>([2]));
    assert_made_here(stream.empty_of(DType::U8, [2]));
    assert_made_here(stream.zeros::<u8>([2]));
    assert_made_here(stream.zeros_of(DType::U8, [2]));
    assert_made_here(stream.put([1u8, 2], [2]));
    assert_made_here(stream.put_bytes(&[1, 2], DType::U8, [2]));
    assert_made_here(stream.put_lent(vec![1u8, 2], [2]));
    assert_made_here(stream.put_raw(raw(), DType::U8, [2]));
    assert_made_here(stream.alias(vec![1u8, 2], [2]));
    assert_made_here(stream.alias_mut(vec![1u8, 2], [2]));
    assert_made_here(stream.alias_raw(raw(), DType::U8, [2]));
    assert_made_here(client.empty::<u8>([2]));
    assert_made_here(client.zeros::<u8>([2]));
    assert_made_here(client.put([1u8, 2], [2]));
    assert_made_here(stream.copy_of(&x));
    assert_made_here(x.copy_to(x.memory()));
    assert_made_here(x.reshape([1, 2]));
    assert_made_here(x.slice(1..));
    Ok(())
}

#[test]
fn a_backtrace_starts_at_the_caller_and_can_be_turned_off_again() -> Result<()> {
    #[inline(never)]
    fn inner(stream: &ebbtide::Stream) -> (Array, u32) {
        (stream.zeros::<u8>([1]).unwrap(), line!())
    }
    let client = cpu().build()?;
    let stream = client.stream()?;
    client.set_backtraces(true)?;
    let (traced, line) = inner(&stream);
    let outer_line = line!() - 1;
    client.set_backtraces(false)?;
    let frames = traced.traceback().frames();
    assert!(frames[0].file_name.ends_with(file!()) && frames[0].line_num == line, "{frames:#?}");
    let has_line_tables = std::backtrace::Backtrace::force_capture().to_string().contains(file!());
    if has_line_tables {
        assert!(frames[0].function_name.ends_with("inner"), "{frames:#?}");
        assert_eq!(frames[1].line_num, outer_line);
    } else {
        assert!(frames[1].function_name.ends_with("inner"), "{frames:#?}");
    }
    assert_eq!(inner(&stream).0.traceback().frames().len(), 1);
    Ok(())
}

#[test]
fn a_supplied_stack_holds_for_its_scope_and_lives_as_long_as_its_arrays() -> Result<()> {
    let stream = cpu().build()?.stream()?;
    let outer = script(&["layer", "main"]);
    let [nested, x] = with_stack(outer.clone(), || {
        [with_stack(script(&["other"]), || stream.empty::<u8>([1])), stream.put([1u8], [1])]
    });
    assert_made_here(stream.empty::<u8>([1]));
    let x = x?;
    assert_eq!(nested?.traceback().to_string(), "other (other.py:1)");
    assert_eq!(x.traceback().to_string(), "layer (layer.py:1)\nmain (main.py:2)");
    assert!(std::ptr::eq(x.traceback().stack::<Script>().unwrap(), &*outer));
    drop(x);
    assert_eq!(Arc::strong_count(&outer), 1);
    Ok(())
}

#[test]
fn a_profile_groups_by_stack_size_and_device_and_counts_a_shared_buffer_once() -> Result<()> {
    let client = cpu().device_count(2).build()?;
    assert_eq!(samples(&client.heap_profile()?), [""; 0]);
    let make = |functions: &[&str], device, bytes| {
        with_stack(script(functions), || client.device(device)?.stream()?.empty::<u8>([bytes]))
    };
    let _alike = [make(&["a", "main"], 0, 8)?, make(&["a", "main"], 0, 8)?];
    let _unlike = [make(&["a", "main"], 1, 8)?, make(&["a", "main"], 0, 9)?, make(&["a"], 0, 8)?];
    let whole = make(&["views"], 0, 100)?;
    let deleted = make(&["deleted"], 0, 7)?;
    let _parts = [whole.slice(..1)?, whole.slice(1..3)?, deleted.reshape([7, 1])?];
    drop(whole);
    deleted.delete();
    let expected = [
        "1 100 kind=buffer device=cpu:0 views.py:1",
        "1 8 kind=buffer device=cpu:0 a.py:1",
        "1 8 kind=buffer device=cpu:1 a.py:1 main.py:2",
        "1 9 kind=buffer device=cpu:0 a.py:1 main.py:2",
        "2 16 kind=buffer device=cpu:0 a.py:1 main.py:2",
    ];
    assert_eq!(samples(&client.heap_profile()?), expected);
    Ok(())
}

#[test]
fn running_out_of_memory_names_the_five_sites_that_hold_most_of_that_space() -> Result<()> {
    let client = cpu().memory_limit(1 << 20).build()?;
    let stream = client.stream()?;
    let big = 900 * KIB;
    let hold =
        |n: usize| with_stack(script(&[&format!("f{n}")]), || stream.empty::<u8>([n * 16 * KIB]));
    let _held = [1, 2, 3, 3, 4, 5, 7, 8].map(hold);
    let pinned = stream.with_memory(MemoryKind::PinnedHost)?.zeros::<u8>([big])?;
    let _aliased = stream.alias(vec![0u8; big], [big])?;
    let sites = "
The call sites that hold most of cpu:0:device:
  128.00 KiB in 1 buffer at f8 (f8.py:1)
  112.00 KiB in 1 buffer at f7 (f7.py:1)
  96.00 KiB in 2 buffers at f3 (f3.py:1)
  80.00 KiB in 1 buffer at f5 (f5.py:1)
  64.00 KiB in 1 buffer at f4 (f4.py:1)
  48.00 KiB at 2 other sites";
    for attempt in [
        stream.empty::<u8>([big]),
        stream.zeros::<u8>([big]),
        stream.put(vec![0u8; big], [big]),
        stream.copy_of(&pinned),
    ] {
        let text = attempt.as_ref().unwrap_err().to_string();
        assert!(text.ends_with(&format!("raise the memory limit{sites}")), "{text}");
        assert_fails(attempt, ErrorKind::OutOfMemory, "900.00 KiB requested");
    }
    Ok(())
}

#[test]
fn running_out_of_memory_merges_stacks_that_differ_only_far_out() -> Result<()> {
    let client = cpu().memory_limit(1 << 20).build()?;
    let hold = |outer| with_stack(script(&["a", "b", "c", outer]), || client.empty::<u8>([KIB]));
    let _held = [hold("x")?, hold("y")?];
    let site = "2.00 KiB in 2 buffers at a (a.py:1), from b (b.py:2), from c (c.py:3)";
    assert_fails(client.empty::<u8>([1 << 20]), ErrorKind::OutOfMemory, site);
    Ok(())
}
