//! The pool, by example.
#![cfg(not(ebbtide_loom))]

mod common;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use common::{After, Slabs, timeline};
use ebbtide_gc::{BlockState, Collector, ErrorKind, Frontier, Policy};

const MIB: u64 = 1 << 20;

#[test]
fn pending_neighbours_merge_for_a_stream_that_follows_them_all() {
    let a = timeline();
    let b = timeline();
    let pool = Slabs::default().pool(16 * 1024);
    let mut blocks: Vec<_> = (0..64).map(|_| pool.allocate(256, None).unwrap().0).collect();
    let on_a = a.issue();
    let on_b = b.issue();
    blocks.pop().unwrap().free(on_a.clone().into());
    blocks.pop().unwrap().free(on_b.clone().into());
    assert!(pool.allocate(256, None).is_err() && pool.allocate(512, Some(&a)).is_err());
    let (_, inherited) = pool.allocate(512, Some(&After(a, on_b.clone().into()))).unwrap();
    assert!(inherited.covers(&on_a) && inherited.covers(&on_b));
}

#[test]
fn a_stalled_block_does_not_hold_back_its_neighbours() {
    let stream = timeline();
    let pool = Slabs::default().pool(16 * 1024);
    let blocks: Vec<_> = (0..64).map(|_| pool.allocate(256, None).unwrap().0).collect();
    let soon = stream.issue();
    let stalled = stream.issue();
    for (index, block) in blocks.into_iter().enumerate() {
        block.free(if index % 4 == 0 { &stalled } else { &soon }.clone().into());
    }
    stream.complete(1);
    assert_eq!(pool.stats().bytes_pending, 4096);
    assert!(pool.allocate(512, None).is_ok());
    stream.complete(2);
    assert_eq!(pool.stats().bytes_pending, 0);
}

#[test]
fn a_busy_stream_does_not_keep_a_hopeless_request_from_its_hook_and_error() {
    let slabs = Slabs::default();
    let stream = timeline();
    let pool = slabs.pool(u64::MAX);
    let collector = Collector::builder(Policy::Immediate).build();
    slabs.set_cap(100 * MIB);
    let step = || {
        let used = stream.issue();
        pool.allocate(256, None).unwrap().0.free(used.clone().into());
        stream.complete(used.tick() - 1);
    };
    step();
    let hook_ran = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let hook = || hook_ran.store(true, Ordering::SeqCst);
        let pool = &pool;
        let collector = &collector;
        let request = scope
            .spawn(move || pool.allocate_or_reclaim(200 * MIB, None, collector, &[&hook]).err());
        let deadline = Instant::now() + Duration::from_secs(5);
        while !request.is_finished() && Instant::now() < deadline {
            step();
        }
        let in_time = request.is_finished();
        stream.complete(stream.latest().tick());
        assert!(in_time && request.join().unwrap().unwrap().kind() == ErrorKind::OutOfMemory);
    });
    assert!(hook_ran.into_inner());
}

#[test]
fn a_large_block_is_never_five_percent_larger_than_asked() {
    let pool = Slabs::default().pool(u64::MAX);
    for bytes in (0..400).map(|step| 100 * MIB - step * 240_007) {
        let (block, _) = pool.allocate(bytes, None).unwrap();
        assert!(block.size() >= bytes && block.size() * 100 < bytes * 105);
        block.free(Frontier::new());
    }
    assert!(pool.stats().peak_bytes_reserved <= 300 * MIB, "the cache grows without bound");
}

#[test]
fn a_refusal_by_the_source_is_met_with_idle_slabs_and_then_smaller_ones() {
    let slabs = Slabs::default();
    let pool = slabs.pool(u64::MAX);
    slabs.set_cap(50 * MIB + 1024);
    pool.allocate(40 * MIB, None).unwrap().0.free(Frontier::new());
    let _kept = [50 * MIB, 1024].map(|bytes| pool.allocate(bytes, None).unwrap());
    let error = pool.allocate(1, None).unwrap_err();
    assert!(
        error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("the card is full")
    );
    assert_eq!(pool.allocate(u64::MAX, None).unwrap_err().kind(), ErrorKind::LimitExceeded);
}

#[test]
fn a_dropped_pool_returns_each_slab_when_its_uses_complete() {
    let slabs = Slabs::default();
    let stream = timeline();
    let pool = slabs.pool(u64::MAX);
    pool.allocate(20 * MIB, None).unwrap().0.free(Frontier::new());
    pool.allocate(1, None).unwrap().0.free(stream.issue().into());
    drop(pool);
    assert_eq!(slabs.bytes(), 2 * MIB);
    stream.complete(1);
    common::eventually(|| slabs.bytes() == 0);
}

#[test]
fn a_models_weights_reserve_under_a_tenth_more_than_they_take() {
    let layer = [3, 3, 6912, 9, 2304, 3, 3, 3, 9216, 12, 9216, 3].map(|kib| kib << 10);
    let gpt2 = [37 * MIB; 4].into_iter().chain([3 * MIB]).chain([layer; 6].concat());
    let mut models = vec![gpt2.collect::<Vec<_>>()];
    models.push(models[0].iter().rev().copied().collect());
    models.extend([2, 3, 5, 11, 16, 17, 40].map(|size| vec![size * MIB + 256; 160]));
    for (seed, most) in (1..200u64).zip([4, 8, 16, 40].into_iter().cycle()) {
        let random = |index: u64| (seed << 32 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let size = |index| 2 * MIB + (random(index) >> 20).wrapping_mul(seed) % ((most - 2) * MIB);
        models.push((0..160).map(size).collect());
    }
    for sizes in models {
        let pool = Slabs::default().pool(u64::MAX);
        let wanted = sizes.iter().take_while(|_| pool.stats().bytes_in_use < 320 * MIB);
        let _weights: Vec<_> = wanted.map(|&size| pool.allocate(size, None).unwrap()).collect();
        let stats = pool.stats();
        assert!(stats.peak_bytes_reserved * 10 <= stats.bytes_in_use * 11, "{stats:?} {sizes:?}");
    }
}

#[test]
fn the_map_shows_live_pending_and_free_blocks() {
    use BlockState::{Free, Live, Pending};
    let stream = timeline();
    let pool = Slabs::default().pool(16 * 1024);
    let [_a, b, _c, d, e] = [256, 256, 1024, 2048, 4096].map(|it| pool.allocate(it, None).unwrap());
    b.0.free(stream.issue().into());
    d.0.free(stream.issue().into());
    e.0.free(Frontier::new());
    let map = pool.slabs().into_iter().map(|slab| {
        let blocks = slab.blocks.iter().map(|it| (it.offset, it.size, it.state));
        (slab.size, blocks.collect::<Vec<_>>())
    });
    let expected = [
        (1024, vec![(0, 256, Live), (256, 256, Pending), (512, 512, Free)]),
        (1024, vec![(0, 1024, Live)]),
        (2048, vec![(0, 2048, Pending)]),
        (4096, vec![(0, 4096, Free)]),
    ];
    assert_eq!(map.collect::<Vec<_>>(), expected);
    stream.complete(2);
    assert_eq!(pool.stats().bytes_pending, 0);
}

#[test]
fn nothing_lands_in_a_slab_that_is_being_emptied() {
    let slabs = Slabs::default();
    let pool = slabs.pool(16 * 1024);
    let (old, _) = pool.allocate(256, None).unwrap();
    let id = old.slab_id();
    assert!(pool.evacuate(id, &[512]).unwrap().is_none(), "those are not its blocks");
    let (mut evacuation, new) = pool.evacuate(id, &[256]).unwrap().unwrap();
    evacuation.leave(old, Frontier::new());
    let (other, _) = pool.allocate(256, None).unwrap();
    assert!(other.slab_id() != id && new[0].slab_id() != id);
    drop(evacuation);
    assert_eq!((slabs.bytes(), pool.stats().bytes_in_use), (256 + 1024, 512));
}
