//! The pool, by example and by random programs.
#![cfg(not(ebbtide_loom))]

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use common::Slabs;
use ebbtide_gc::{
    Block, BlockState, Collector, ErrorKind, Frontier, Policy, StreamOrder, Timeline, Workers,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const MIB: u64 = 1 << 20;

fn timeline() -> Arc<Timeline> {
    Timeline::new(&Workers::new())
}

/// A stream that has waited for a frontier.
struct After(Arc<Timeline>, Frontier);

impl StreamOrder for After {
    fn timeline(&self) -> &Arc<Timeline> {
        &self.0
    }

    fn ordered_after(&self) -> Frontier {
        self.1.clone()
    }
}

#[test]
fn pending_neighbours_merge_for_a_stream_that_follows_them_all() {
    let (a, b, pool) = (timeline(), timeline(), Slabs::default().pool(16 * 1024));
    let mut blocks: Vec<_> = (0..64).map(|_| pool.allocate(256, None).unwrap().0).collect();
    let (on_a, on_b) = (a.issue(), b.issue());
    blocks.pop().unwrap().free(on_a.clone().into());
    blocks.pop().unwrap().free(on_b.clone().into());
    assert!(pool.allocate(256, None).is_err() && pool.allocate(512, Some(&a)).is_err());
    let (_, inherited) = pool.allocate(512, Some(&After(a, on_b.clone().into()))).unwrap();
    assert!(inherited.covers(&on_a) && inherited.covers(&on_b));
}

#[test]
fn a_stalled_block_does_not_hold_back_its_neighbours() {
    let (stream, pool) = (timeline(), Slabs::default().pool(16 * 1024));
    let blocks: Vec<_> = (0..64).map(|_| pool.allocate(256, None).unwrap().0).collect();
    let (soon, stalled) = (stream.issue(), stream.issue());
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
    let (slabs, stream) = (Slabs::default(), timeline());
    let (pool, collector) = (slabs.pool(u64::MAX), Collector::builder(Policy::Immediate).build());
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
        let (pool, collector) = (&pool, &collector);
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
    let (slabs, stream) = (Slabs::default(), timeline());
    let pool = slabs.pool(u64::MAX);
    pool.allocate(20 * MIB, None).unwrap().0.free(Frontier::new());
    pool.allocate(1, None).unwrap().0.free(stream.issue().into());
    drop(pool);
    assert_eq!(slabs.bytes(), 2 * MIB);
    stream.complete(1);
    let deadline = Instant::now() + Duration::from_secs(5);
    while slabs.bytes() > 0 {
        assert!(Instant::now() < deadline);
        std::thread::yield_now();
    }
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
    let (stream, pool) = (timeline(), Slabs::default().pool(16 * 1024));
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

#[derive(Clone, Debug)]
enum Op {
    /// For a stream, which follows the streams in the mask, or for the host.
    Allocate(u64, Option<(usize, u8)>),
    /// After new uses by the streams in the mask.
    Free(usize, u8),
    Complete(usize, u64),
    Trim,
    /// The slab of this block, of whose blocks all but every nth move.
    Evacuate(usize, usize),
}

fn op() -> impl Strategy<Value = Op> {
    let bytes = prop_oneof![4 => 0..2_000u64, 2 => 0..40_000u64, 1 => 0..300_000u64];
    let stream = proptest::option::of((0..3usize, 0..8u8));
    let users = prop_oneof![Just(0), Just(1), Just(2), 0..8u8];
    prop_oneof![
        10 => (bytes, stream).prop_map(|(bytes, stream)| Op::Allocate(bytes, stream)),
        9 => (any::<usize>(), users).prop_map(|(index, users)| Op::Free(index, users)),
        2 => (0..3usize, 1..6u64).prop_map(|(stream, ticks)| Op::Complete(stream, ticks)),
        1 => Just(Op::Trim),
        2 => (any::<usize>(), 1..20usize).prop_map(|(index, nth)| Op::Evacuate(index, nth)),
    ]
}

type Extent = (u32, u64, u64);

fn extent(block: &Block<u32>) -> Extent {
    (*block.slab(), block.offset(), block.offset() + block.size())
}

fn overlap(a: Extent, b: Extent) -> bool {
    a.0 == b.0 && a.1.max(b.1) < a.2.min(b.2)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn blocks_never_overlap_and_totals_balance(ops in proptest::collection::vec(op(), 1..300)) {
        let (slabs, streams) = (Slabs::default(), [(); 3].map(|()| timeline()));
        let pool = slabs.pool(MIB);
        let masked = |mask: u8| streams.iter().enumerate().filter(move |(bit, _)| mask >> bit & 1 == 1).map(|it| it.1);
        let mut live = Vec::<(Block<u32>, Frontier)>::new();
        let mut in_flight = Vec::<(Extent, Frontier)>::new();
        for op in ops {
            match op {
                Op::Allocate(bytes, stream) => {
                    let order = stream.map(|(own, mask)| After(streams[own].clone(), masked(mask).map(Timeline::latest).collect()));
                    let Ok((block, inherited)) = pool.allocate(bytes, order.as_ref().map(|it| it as _)) else { continue };
                    prop_assert!(block.size() >= bytes && block.offset() % 256 == 0);
                    prop_assert!(live.iter().all(|(other, _)| !overlap(extent(other), extent(&block))));
                    let old_uses = in_flight.iter().filter(|(old, _)| overlap(*old, extent(&block)));
                    for point in old_uses.flat_map(|(_, uses)| uses.iter()).filter(|it| !it.is_complete()) {
                        prop_assert!(inherited.covers(point), "a pending use was forgotten");
                    }
                    for point in inherited.iter().filter(|it| !it.is_complete()) {
                        let follows = |it: &After| point.is_on(&it.0) || it.1.covers(point);
                        prop_assert!(order.as_ref().is_some_and(follows), "the allocation added a wait");
                    }
                    live.push((block, inherited));
                }
                Op::Free(index, users) if !live.is_empty() => {
                    let (block, mut uses) = live.swap_remove(index % live.len());
                    masked(users).for_each(|stream| uses.join(&[stream.issue()]));
                    in_flight.push((extent(&block), uses.clone()));
                    block.free(uses);
                }
                Op::Evacuate(index, nth) if !live.is_empty() => {
                    let id = live[index % live.len()].0.slab_id();
                    let mut tenants: Vec<_> = live.iter_mut().filter(|it| it.0.slab_id() == id).collect();
                    let sizes: Vec<_> = tenants.iter().map(|it| it.0.size()).collect();
                    let Some((mut evacuation, homes)) = pool.evacuate(id, &sizes)? else { continue };
                    for (count, (tenant, home)) in (1..).zip(tenants.iter_mut().zip(homes)) {
                        prop_assert!(home.size() == tenant.0.size() && home.slab_id() != id);
                        prop_assert!(in_flight.iter().all(|it| !overlap(it.0, extent(&home))));
                        if count % nth == 0 {
                            home.free(Frontier::new());
                            continue;
                        }
                        let (old, uses) = std::mem::replace(*tenant, (home, Frontier::new()));
                        in_flight.push((extent(&old), uses.clone()));
                        evacuation.leave(old, uses);
                    }
                    for (index, (block, _)) in live.iter().enumerate() {
                        prop_assert!(live[..index].iter().all(|it| !overlap(extent(&it.0), extent(block))));
                    }
                }
                Op::Free(..) | Op::Evacuate(..) => {}
                Op::Complete(stream, ticks) => {
                    let stream = &streams[stream];
                    stream.complete(stream.latest().tick().min(stream.completed() + ticks));
                }
                Op::Trim => {
                    pool.trim();
                    let stats = pool.stats();
                    prop_assert_eq!(stats.bytes_in_use, live.iter().map(|(block, _)| block.size()).sum::<u64>());
                    prop_assert_eq!(stats.bytes_reserved, slabs.bytes());
                    let mapped = |state| pool.slabs().iter().map(|slab| slab.bytes(state)).sum::<u64>();
                    prop_assert_eq!([BlockState::Live, BlockState::Pending].map(mapped), [stats.bytes_in_use, stats.bytes_pending]);
                    prop_assert!(stats.bytes_in_use + stats.bytes_pending <= stats.bytes_reserved);
                }
            }
            in_flight.retain(|(_, uses)| !uses.is_complete());
            for (slab, _, end) in live.iter().map(|(block, _)| extent(block)).chain(in_flight.iter().map(|it| it.0)) {
                prop_assert!(slabs.size_of(slab) >= Some(end), "a slab in use was returned");
            }
            prop_assert!(slabs.bytes() <= MIB);
        }
        live.into_iter().for_each(|(block, uses)| block.free(uses));
        streams.iter().for_each(|stream| stream.complete(stream.latest().tick()));
        pool.trim();
        let stats = pool.stats();
        prop_assert_eq!([stats.bytes_in_use, stats.bytes_pending, stats.bytes_reserved, slabs.bytes()], [0; 4]);
    }
}
