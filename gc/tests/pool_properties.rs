//! The pool under random programs, on plain slabs and on growable ones.
#![cfg(not(ebbtide_loom))]

mod common;

use common::{After, Slabs, timeline};
use ebbtide_gc::{Block, BlockState, Frontier, Timeline};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Under this limit, blocks of over 32 KiB are large.
const MIB: u64 = 1 << 20;

#[derive(Clone, Debug)]
enum Op {
    /// Allocates this many bytes: for the host, or for a stream that follows the streams in a mask.
    Allocate(u64, Option<(usize, u8)>),
    /// Frees a block, after new uses by the streams in the mask.
    Free(usize, u8),
    Complete(usize, u64),
    Trim,
    /// Evacuates so many bytes of a slab, from this block on. All but every nth block move.
    Evacuate(usize, u64, usize),
}

fn op() -> impl Strategy<Value = Op> {
    let bytes = prop_oneof![4 => 0..2_000u64, 2 => 0..40_000u64, 3 => 30_000..90_000u64, 1 => 0..300_000u64];
    let stream = proptest::option::of((0..3usize, 0..8u8));
    let users = prop_oneof![Just(0), Just(1), Just(2), 0..8u8];
    prop_oneof![
        10 => (bytes, stream).prop_map(|(bytes, stream)| Op::Allocate(bytes, stream)),
        9 => (any::<usize>(), users).prop_map(|(index, users)| Op::Free(index, users)),
        2 => (0..3usize, 1..6u64).prop_map(|(stream, ticks)| Op::Complete(stream, ticks)),
        1 => Just(Op::Trim),
        2 => (any::<usize>(), prop_oneof![1..200_000u64, Just(u64::MAX)], 1..20usize)
            .prop_map(|(index, bytes, nth)| Op::Evacuate(index, bytes, nth)),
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
    #![proptest_config(ProptestConfig { cases: 1024, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn blocks_never_overlap_and_totals_balance(
        ops in proptest::collection::vec(op(), 1..300),
        page in prop_oneof![Just(None), Just(Some(4096)), Just(Some(32_768))],
        cap in prop_oneof![Just(MIB), Just(MIB / 2)],
    ) {
        let slabs = page.map_or_else(Slabs::default, Slabs::growable);
        slabs.set_cap(cap);
        let streams = [(); 3].map(|()| timeline());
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
                Op::Evacuate(index, bytes, nth) if !live.is_empty() => {
                    let first = &live[index % live.len()].0;
                    let id = first.slab_id();
                    let range = if bytes == u64::MAX { 0..bytes } else { first.offset()..first.offset() + bytes };
                    let is_within = |block: &Block<u32>| block.slab_id() == id && range.contains(&block.offset());
                    let mut moving: Vec<_> = live.iter_mut().filter(|it| is_within(&it.0)).collect();
                    let sizes: Vec<_> = moving.iter().map(|it| it.0.size()).collect();
                    let Some((mut evacuation, places)) = pool.evacuate_range(id, range.clone(), &sizes)? else { continue };
                    for (count, (block, place)) in (1..).zip(moving.iter_mut().zip(places)) {
                        prop_assert!(place.size() == block.0.size());
                        prop_assert!(place.slab_id() != id || page.is_some() || !range.contains(&place.offset()));
                        prop_assert!(in_flight.iter().all(|it| !overlap(it.0, extent(&place))));
                        if count % nth == 0 {
                            place.free(Frontier::new());
                            continue;
                        }
                        let (old, uses) = std::mem::replace(*block, (place, Frontier::new()));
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
                    prop_assert_eq!(stats.num_driver_allocs + stats.num_driver_frees, slabs.calls());
                    prop_assert_eq!(pool.slabs().iter().map(|slab| slab.size).sum::<u64>(), slabs.bytes());
                    for slab in pool.slabs() {
                        prop_assert!(slab.blocks.windows(2).all(|it| it[0].offset + it[0].size == it[1].offset));
                        prop_assert!(slab.bytes(BlockState::Free) < slab.size, "an idle slab was kept");
                    }
                    let mapped = |state| pool.slabs().iter().map(|slab| slab.bytes(state)).sum::<u64>();
                    prop_assert_eq!([BlockState::Live, BlockState::Pending].map(mapped), [stats.bytes_in_use, stats.bytes_pending]);
                    prop_assert!(stats.bytes_in_use + stats.bytes_pending <= stats.bytes_reserved);
                }
            }
            in_flight.retain(|(_, uses)| !uses.is_complete());
            for (slab, start, end) in live.iter().map(|(block, _)| extent(block)).chain(in_flight.iter().map(|it| it.0)) {
                prop_assert!(slabs.has_memory(slab, start..end), "memory in use was returned");
            }
            prop_assert!(slabs.bytes() <= MIB);
        }
        live.into_iter().for_each(|(block, uses)| block.free(uses));
        streams.iter().for_each(|stream| stream.complete(stream.latest().tick()));
        pool.trim();
        let stats = pool.stats();
        prop_assert_eq!([stats.bytes_in_use, stats.bytes_pending, stats.bytes_reserved, slabs.bytes()], [0; 4]);
        prop_assert_eq!(slabs.reservations(), 0);
    }
}
