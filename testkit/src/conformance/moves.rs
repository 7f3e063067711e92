//! Scenarios which check that arrays move, and that nothing else about them changes.
//!
//! An array moves for two reasons. *Defragmenting* packs arrays together to close the holes between
//! them. *Spilling* copies an array to host memory to make room, and brings it back when a command
//! needs it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use ebbtide::{
    Array, BlockState, Client, ErrorKind, Graph, LoadOptions, MemoryStats, Result, Stream,
};

use super::{Case, Rig, Stall, ramp, values};
use crate::{TIMEOUT, assert_fails};

/// The memory limit of most clients here, in bytes.
const LIMIT: usize = 1 << 20;

/// An array of consecutive numbers, and the first of those numbers.
pub type Numbered = (Array, u32);

/// The statistics of the first device's default memory space.
pub fn stats(client: &Client) -> MemoryStats {
    client.device(0).and_then(|device| device.memory_stats()).unwrap()
}

/// Makes a client with [`LIMIT`] bytes of device memory.
fn limited(case: &Case, spill: bool) -> Result<Rig> {
    case.rig_with(|it| it.memory_limit(LIMIT as u64).spill(spill))
}

/// Makes an array for each of `sizes`, in bytes, and stops early if memory runs out. Returns when
/// the uploads have finished.
pub fn numbered(stream: &Stream, sizes: impl IntoIterator<Item = usize>) -> Result<Vec<Numbered>> {
    let mut arrays = Vec::new();
    for (first, bytes) in (0..).step_by(1000).zip(sizes) {
        match stream.put(&ramp(first, bytes / 4)[..], [bytes / 4]) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => break,
            array => arrays.push((array?, first)),
        }
    }
    stream.client().synchronize()?;
    Ok(arrays)
}

/// Fragments the memory: makes `count` arrays of `bytes` each, and drops every other one.
pub fn scattered(stream: &Stream, count: usize, bytes: usize) -> Result<Vec<Numbered>> {
    Ok(numbered(stream, vec![bytes; count])?.into_iter().step_by(2).collect())
}

/// Panics unless every element of every array has grown by `added` since it was made.
#[track_caller]
pub fn check(arrays: &[Numbered], added: u32) -> Result<()> {
    for (array, first) in arrays {
        assert!(array.to_vec::<u32>()? == ramp(first + added, array.size()), "{first} has changed");
    }
    Ok(())
}

/// Adds 1 to every element of every array, with one launch for each array.
fn sweep(rig: &Rig, stream: &Stream, arrays: &[Numbered]) -> Result<()> {
    arrays.iter().try_for_each(|(x, _)| stream.launch(&rig.increase, x.size(), (x, 1u32)).map(drop))
}

pub fn a_full_pool_with_every_other_block_freed_has_room_for_one_large_array(
    case: &Case,
) -> Result<()> {
    let uniform = [512, 4096, 11_000, 22_000, 32_768, 100_000].map(|bytes| vec![bytes]);
    // With the first pattern the small blocks are dropped, so no remaining block fits in any hole.
    let mixed = [vec![3072, 1024], vec![1024, 3072], vec![9000, 700, 20_000, 31_000, 2500]];
    for sizes in uniform.into_iter().chain(mixed) {
        let Rig { client, a, .. } = &limited(case, false)?;
        let all = numbered(a, sizes.iter().copied().cycle())?;
        let kept: Vec<_> = all.into_iter().step_by(2).collect();
        let free = LIMIT - stats(client).bytes_in_use as usize;
        let large = a.zeros::<u8>([free * 9 / 10]);
        assert!(large.is_ok(), "blocks of {sizes:?}: {large:?}");
        check(&kept, 0)?;
        let stats = stats(client);
        assert!(stats.peak_bytes_reserved <= LIMIT as u64 && stats.bytes_spilled == 0, "{stats:?}");
    }
    Ok(())
}

pub fn defragmenting_returns_the_holes_and_follows_earlier_work(case: &Case) -> Result<()> {
    let rig = limited(case, false)?;
    let client = &rig.client;
    let kept = scattered(&rig.a, 200, 4096)?;
    sweep(&rig, &rig.b, &kept)?;
    let moved = client.defragment()?;
    sweep(&rig, &rig.a, &kept)?;
    check(&kept, 2)?;
    // `defragment` skips arrays whose stream seems to have stalled. On a very busy machine the
    // first call may take the sweep for a stall, so a second call moves what is left.
    let moved = moved + client.defragment()?;
    let stats = stats(client);
    assert!(moved > 0 && moved == stats.bytes_defragmented && stats.num_allocs == 200, "{stats:?}");
    assert!(stats.bytes_reserved * 15 <= stats.bytes_in_use * 16, "{stats:?}");
    let slabs = client.device(0)?.default_memory().slabs()?;
    assert_eq!(slabs.iter().map(|slab| slab.bytes(BlockState::Live)).sum::<u64>(), 100 * 4096);
    check(&kept, 2)
}

pub fn defragmenting_does_not_wait_for_a_stalled_stream_or_for_its_caller(
    case: &Case,
) -> Result<()> {
    let rig = limited(case, false)?;
    let kept = scattered(&rig.a, 200, 4096)?;
    let stall = case.stall(&rig.b, Stall::Callback)?;
    let client = rig.client.clone();
    let inside = rig.b.call(move || assert!(client.defragment().is_ok()))?;
    sweep(&rig, &rig.b, &kept[..10])?;
    assert!(rig.client.defragment()? > 0);
    drop(stall);
    inside.wait_timeout(TIMEOUT)?;
    check(&kept[..10], 1).and(check(&kept[10..], 0))
}

pub fn an_allocation_moves_other_arrays_and_does_not_wait_for_a_stalled_stream(
    case: &Case,
) -> Result<()> {
    for spill in [false, true] {
        let rig = limited(case, spill)?;
        let kept = scattered(&rig.a, 128, LIMIT / 128)?;
        let stall = case.stall(&rig.b, Stall::Callback)?;
        // The stalled stream uses the least recently used arrays, which would otherwise move first.
        // It also has a pending block, which the allocation must not wait for.
        sweep(&rig, &rig.b, &kept[..4])?;
        drop(rig.b.zeros::<u8>([LIMIT / 8])?);
        sweep(&rig, &rig.a, &kept[4..])?;
        rig.a.zeros::<u8>([if spill { LIMIT * 6 / 10 } else { LIMIT / 8 }])?.block_until_ready()?;
        drop(stall);
        check(&kept, 1)?;
    }
    Ok(())
}

pub fn threads_work_on_while_their_arrays_move(case: &Case) -> Result<()> {
    for (spill, bytes) in [(false, 8192), (true, 30_000)] {
        let rig = limited(case, spill)?;
        let done = AtomicBool::new(false);
        let work = |stream: &Stream| -> Result<()> {
            let put = |first| Ok((stream.put(&ramp(first, bytes / 4)[..], [bytes / 4])?, first));
            let mut arrays = (0..24).map(put).collect::<Result<Vec<Numbered>>>()?;
            for round in 1..=12 {
                sweep(&rig, stream, &arrays)?;
                for (array, _) in arrays.iter_mut().skip(round % 3).step_by(3) {
                    *array = stream.copy_of(array)?;
                }
                check(&arrays[round..][..2], round as u32)?;
            }
            check(&arrays, 12)
        };
        thread::scope(|scope| {
            let mover = scope.spawn(|| {
                while !done.load(Ordering::SeqCst) {
                    rig.client.defragment()?;
                }
                Ok(())
            });
            let workers = [&rig.a, &rig.b].map(|it| scope.spawn(|| work(it))).map(|it| it.join());
            done.store(true, Ordering::SeqCst);
            workers.into_iter().chain([mover.join()]).try_for_each(Result::unwrap)
        })?;
    }
    Ok(())
}

pub fn cold_arrays_spill_and_unchanged_ones_are_copied_out_once(case: &Case) -> Result<()> {
    const BYTES: usize = LIMIT / 8;
    let rig = limited(case, true)?;
    let Rig { client, a, .. } = &rig;
    let arrays = numbered(a, [BYTES; 20])?;
    let before = stats(client);
    assert_eq!((before.bytes_spilled, before.bytes_in_use), (12 * BYTES as u64, LIMIT as u64));
    check(&arrays, 0)?;
    arrays[0].0.delete();
    let arrays = &arrays[1..];
    let after = stats(client);
    assert_eq!((after.bytes_spilled, after.bytes_moved_in), (11 * BYTES as u64, 0));

    for (array, first) in [arrays; 3].concat() {
        assert_eq!(values(&a.copy_of(&array.slice(..2)?)?)?, ramp(first, 2));
    }
    let read = stats(client);
    assert!(read.bytes_moved_in > read.bytes_moved_out, "{read:?}");
    assert!(read.bytes_moved_out <= 20 * BYTES as u64, "{read:?}");
    sweep(&rig, a, arrays)?;
    sweep(&rig, &rig.b, arrays)?;
    assert!(stats(client).peak_bytes_reserved <= LIMIT as u64);
    check(arrays, 2)
}

pub fn a_sweep_a_little_larger_than_the_limit_moves_little(case: &Case) -> Result<()> {
    for (fit, uses) in [(10, 1), (10, 3), (64, 1)] {
        let rig = limited(case, true)?;
        let bytes = (LIMIT / fit) & !1023;
        let arrays = numbered(&rig.a, vec![bytes; fit * 11 / 10])?;
        let rounds = |count| {
            let mut steps = arrays.chunks(1).cycle().take(count * arrays.len());
            steps.try_for_each(|step| (0..uses).try_for_each(|_| sweep(&rig, &rig.a, step)))?;
            Ok::<_, ebbtide::Error>(stats(&rig.client).bytes_moved_in as usize)
        };
        let warm = rounds(3)?;
        let end = rounds(10)?;
        // Spilling the least recently used array would move every array in each round. About an
        // eleventh of the data does not fit, so no policy can move less than that.
        let share = (end - warm) as f64 / (10 * arrays.len() * bytes) as f64;
        assert!(share > 0.0 && share < 0.3, "{share} of {} arrays in each round", arrays.len());
        check(&arrays, 13 * uses)?;
    }
    Ok(())
}

pub fn a_command_whose_own_arrays_do_not_fit_is_refused(case: &Case) -> Result<()> {
    let rig = limited(case, true)?;
    let arrays = numbered(&rig.a, [LIMIT * 4 / 10 / 4 * 4; 3])?;
    let [x, y, z] = [0, 1, 2].map(|index| &arrays[index].0);
    let refused = rig.a.launch(&rig.add, x.size(), (x, y, z));
    assert_fails(refused, ErrorKind::OutOfMemory, "needed by the same command");
    assert_fails(rig.a.empty::<u8>([LIMIT + 1]), ErrorKind::OutOfMemory, "the limit is 1.00 MiB");
    sweep(&rig, &rig.a, &arrays)?;
    check(&arrays, 1)
}

pub fn threads_that_each_need_most_of_the_memory_take_turns(case: &Case) -> Result<()> {
    let rig = case.rig_with(|it| it.memory_limit(10_000).spill(true).run_ahead_commands(64))?;
    let arrays = numbered(&rig.a, [6000; 2])?;
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        // This thread launches on its array without pause, so the array is never idle unless the
        // runtime makes the thread wait.
        let busy = scope.spawn(|| {
            let mut count = 0;
            while !done.load(Ordering::SeqCst) {
                count += sweep(&rig, &rig.b, &arrays[..1]).map(|()| 1)?;
            }
            check(&arrays[..1], count)
        });
        let ours =
            (0..10).try_for_each(|_| sweep(&rig, &rig.a, &arrays[1..]).and(rig.a.synchronize()));
        done.store(true, Ordering::SeqCst);
        ours.and(busy.join().unwrap())
    })?;
    check(&arrays[1..], 10)
}

pub fn an_executable_replays_after_its_arrays_and_constants_have_moved(case: &Case) -> Result<()> {
    const LEN: usize = 1024;
    let Rig { client, a, add, .. } = &limited(case, true)?;
    let mut graph = Graph::new("x + constant + x");
    let x = graph.parameter::<u32>([LEN])?;
    let constant = graph.constant(&[5u32; LEN], [LEN])?;
    let partial = graph.temporary::<u32>([LEN])?;
    let sum = graph.temporary::<u32>([LEN])?;
    graph.launch(add, LEN, (&x, &constant, &partial));
    graph.launch(add, LEN, (&partial, &x, &sum));
    graph.result(&sum);
    let loaded = client.compile_and_load(&graph, LoadOptions::new())?;
    let x = a.put(ramp(0, LEN), [LEN])?;
    let expected: Vec<_> = (0..LEN as u32).map(|it| 2 * it + 5).collect();
    // Each check executes three times, since a backend may record a graph's commands for replay
    // only once it has seen them recur.
    let replay = || -> Result<()> {
        for _ in 0..3 {
            assert!(values(&a.execute(&loaded, &[&x])?.outputs[0])? == expected);
        }
        client.synchronize()
    };
    for _ in 0..3 {
        replay()?;
        drop(a.zeros::<u8>([LIMIT])?);
        assert!(stats(client).bytes_spilled >= 8 * LEN as u64);
        replay()?;
        assert!(client.defragment()? >= 8 * LEN as u64);
    }
    replay()
}

/// Here all the holes are inside the memory that one large array has left behind.
pub fn a_large_block_that_others_have_split_can_be_had_again(case: &Case) -> Result<()> {
    // With the last pattern the small blocks are dropped, so no remaining block fits in any hole.
    for sizes in [&[40_000][..], &[70_000, 33_000, 50_000], &[60_000, 34_000]] {
        let Rig { client, a, .. } = &limited(case, false)?;
        a.zeros::<u8>([LIMIT])?.block_until_ready()?;
        client.collect_garbage()?;
        let all = numbered(a, sizes.iter().copied().cycle())?;
        let kept: Vec<_> = all.into_iter().step_by(2).collect();
        for tenths in [3, 9] {
            let free = LIMIT - stats(client).bytes_in_use as usize;
            let large = a.zeros::<u8>([free * tenths / 10]);
            assert!(large.is_ok(), "blocks of {sizes:?}: {large:?}");
        }
        check(&kept, 0)?;
        let stats = stats(client);
        assert!(stats.peak_bytes_reserved <= LIMIT as u64 && stats.bytes_spilled == 0, "{stats:?}");
    }
    Ok(())
}

/// This scenario belongs to the group `exports`.
pub fn an_array_moves_again_once_its_export_is_released(case: &Case) -> Result<()> {
    let rig = limited(case, true)?;
    let kept = scattered(&rig.a, 2, 4096)?;
    // This allocation spills the array, which leaves a copy on the host. An export's consumer may
    // write to the array, so after each export that copy is stale and must be made again.
    drop(rig.a.empty::<u8>([LIMIT])?);
    for added in 1..=2 {
        let export = kept[0].0.export()?;
        assert_fails(rig.a.empty::<u8>([LIMIT]), ErrorKind::OutOfMemory, "pinned by exports");
        let moved_out = stats(&rig.client).bytes_moved_out;
        drop(export);
        drop(rig.a.empty::<u8>([LIMIT])?);
        let after = stats(&rig.client);
        assert_eq!((after.bytes_spilled, after.bytes_moved_out - moved_out), (4096, 4096));
        sweep(&rig, &rig.a, &kept)?;
        check(&kept, added)?;
    }
    drop(kept[0].0.export()?);
    assert_eq!(rig.client.defragment()?, 4096);
    check(&kept, 2)
}

/// This scenario belongs to the group `exports`.
pub fn an_array_whose_address_is_known_never_moves(case: &Case) -> Result<()> {
    let rig = limited(case, true)?;
    let kept = scattered(&rig.a, 100, 4096)?;
    drop(rig.a.empty::<u8>([LIMIT])?);
    assert_eq!(stats(&rig.client).bytes_spilled, 50 * 4096);
    let export = kept[0].0.export()?;
    let pointer = kept[1].0.unsafe_buffer_pointer()?;
    sweep(&rig, &rig.a, &kept)?;

    rig.client.defragment()?;
    assert_fails(rig.a.empty::<u8>([LIMIT]), ErrorKind::OutOfMemory, "pinned by exports");
    drop(rig.a.empty::<u8>([LIMIT * 9 / 10])?);
    rig.client.defragment()?;
    assert_eq!(kept[0].0.export()?.address(), export.address());
    assert_eq!(kept[1].0.unsafe_buffer_pointer()?, pointer);
    check(&kept, 1)
}
