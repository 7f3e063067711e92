//! Large blocks: how they split and merge, and how growable slabs take and give back their pages.
#![cfg(not(ebbtide_loom))]

mod common;

use std::sync::Arc;

use common::{After, Slabs, timeline};
use ebbtide_gc::{Block, BlockState, ErrorKind, Frontier, Pool, PoolOptions};

const MIB: u64 = 1 << 20;
const PAGE: u64 = 2 * MIB;

fn both_kinds() -> [Slabs; 2] {
    [Slabs::default(), Slabs::growable(PAGE)]
}

fn take(pool: &Arc<Pool<Slabs>>, bytes: u64) -> Block<u32> {
    pool.allocate(bytes, None).unwrap().0
}

fn free(blocks: impl IntoIterator<Item = Block<u32>>) {
    blocks.into_iter().for_each(|block| block.free(Frontier::new()));
}

#[test]
fn shrinking_requests_on_a_busy_stream_reuse_the_first_block() {
    for slabs in both_kinds() {
        let pool = slabs.pool(u64::MAX);
        let stream = timeline();
        for step in 0..100 {
            let (block, _) = pool.allocate((1000 - 10 * step) * MIB, Some(&stream)).unwrap();
            block.free(stream.issue().into());
        }
        assert_eq!(pool.stats().peak_bytes_reserved, 1000 * MIB);
        stream.complete(100);
    }
}

#[test]
fn a_block_in_flight_is_split_only_for_a_stream_that_follows_it() {
    for slabs in both_kinds() {
        let pool = slabs.pool(64 * MIB);
        let own = timeline();
        let other = timeline();
        let used = own.issue();
        take(&pool, 60 * MIB).free(used.clone().into());
        let (_first, inherited) = pool.allocate(30 * MIB, Some(&own)).unwrap();
        assert!(inherited.covers(&used));
        assert!(pool.allocate(30 * MIB, None).is_err());
        assert!(pool.allocate(30 * MIB, Some(&other)).is_err());
        let follower = After(other, used.clone().into());
        assert!(pool.allocate(30 * MIB, Some(&follower)).unwrap().1.covers(&used));
    }
}

#[test]
fn a_stalled_large_block_does_not_hold_back_its_neighbours() {
    for slabs in both_kinds() {
        let pool = slabs.pool(64 * MIB);
        let stalled = timeline();
        free([take(&pool, 64 * MIB)]);
        let [before, middle, after] = [20, 14, 30].map(|it| take(&pool, it * MIB));
        middle.free(stalled.issue().into());
        free([before, after]);
        let stats = pool.stats();
        assert_eq!((stats.bytes_pending, stats.largest_free_block_bytes), (14 * MIB, 30 * MIB));
        let _both = [30, 20].map(|it| take(&pool, it * MIB));
        stalled.complete(1);
    }
}

#[test]
fn small_arrays_do_not_strand_a_large_range() {
    let cases = [1, 2, 5, 30, 500].into_iter().flat_map(|it| [(it, false), (it, true)]);
    for (pieces, in_flight) in cases {
        for slabs in both_kinds() {
            let pool = slabs.pool(100 * MIB);
            let stream = timeline();
            let uses = if in_flight { stream.issue().into() } else { Frontier::new() };
            take(&pool, 60 * MIB).free(uses);
            let small =
                (0..pieces).map(|_| pool.allocate(5 * MIB / pieces, Some(&stream)).unwrap());
            let _small: Vec<_> = small.collect();
            stream.complete(1);
            free([take(&pool, 60 * MIB)]);
            free([take(&pool, 80 * MIB)]);
        }
    }
}

#[test]
fn a_large_range_is_kept_whole_round_after_round() {
    for slabs in both_kinds() {
        let pool = slabs.pool(100 * MIB);
        let _weights = take(&pool, 10 * MIB);
        free([take(&pool, 60 * MIB)]);
        for small in [3, 5, 6, 7] {
            free([take(&pool, small * MIB), take(&pool, 60 * MIB)]);
        }
    }
}

#[test]
fn short_lived_blocks_of_any_size_reuse_the_slabs_that_were_made_for_them() {
    for slabs in both_kinds() {
        for bytes in [130 << 10, 200 << 10, 300 << 10, MIB, 3 * MIB] {
            let pool = slabs.pool(64 << 30);
            (0..300).for_each(|_| free([take(&pool, bytes)]));
            assert!(pool.stats().peak_bytes_reserved <= 4 * MIB, "blocks of {bytes} bytes");

            // Beside a far larger slab that is kept whole, they take one more and no others.
            free([take(&pool, 500 * MIB)]);
            (0..300).for_each(|_| free([take(&pool, bytes)]));
            assert!(pool.stats().peak_bytes_reserved <= 550 * MIB, "blocks of {bytes} bytes");
        }
    }
}

#[test]
fn a_small_array_does_not_strand_a_large_range_that_is_half_in_use() {
    for slabs in both_kinds() {
        let pool = slabs.pool(100 * MIB);
        free([take(&pool, 60 * MIB)]);
        let [half, _small] = [30 * MIB, 200 << 10].map(|bytes| take(&pool, bytes));
        free([half]);
        free([take(&pool, 60 * MIB)]);
    }
}

#[test]
fn a_large_request_takes_a_hole_among_small_blocks_when_nothing_else_is_left() {
    for slabs in both_kinds() {
        let pool = slabs.pool(64 * MIB);
        let all = Vec::from_iter((0..1024).map(|_| take(&pool, 64 << 10)));
        let (_kept, holes): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it.offset() == 0);
        free(holes);
        free([256 << 10, MIB].map(|bytes| take(&pool, bytes)));
    }
}

#[test]
fn with_no_limit_a_few_small_arrays_do_not_keep_a_large_slab_from_its_source() {
    let slabs = Slabs::default();
    let pool = slabs.pool(u64::MAX);
    free([take(&pool, 1000 * MIB)]);
    let _small = [4, 200_000, MIB].map(|bytes| take(&pool, bytes));
    assert_eq!(pool.trim(), 1000 * MIB);
}

#[test]
fn a_small_request_takes_part_of_a_large_block_when_nothing_else_is_left() {
    let pool = Slabs::default().pool(64 * MIB);
    free([take(&pool, 64 * MIB)]);
    let blocks = [30 * MIB, 4].map(|bytes| take(&pool, bytes));
    assert_eq!(blocks[0].slab(), blocks[1].slab());
    free(blocks);
    assert_eq!(pool.trim(), 64 * MIB);
}

#[test]
fn phases_of_different_sizes_soon_need_no_call_of_the_source() {
    let phases = [(1, 400 * MIB), (100, 4 * MIB), (4000, 100_000), (3, 130 * MIB)];
    for limit in [u64::MAX, 1000 * MIB] {
        for slabs in both_kinds() {
            let pool = slabs.pool(limit);
            let round = || {
                for (count, bytes) in phases {
                    free(Vec::from_iter((0..count).map(|_| take(&pool, bytes))));
                }
                slabs.calls()
            };
            let calls = [(); 5].map(|()| round());
            assert_eq!(calls[3], calls[4], "{calls:?}");
        }
    }
}

#[test]
fn memory_that_large_blocks_have_left_goes_back_when_small_ones_need_as_much() {
    for slabs in both_kinds() {
        let pool = slabs.pool(u64::MAX);
        free([take(&pool, 1000 * MIB)]);
        let _small: Vec<_> = (0..16_000).map(|_| take(&pool, 64 << 10)).collect();
        assert!(pool.stats().peak_bytes_reserved <= 1100 * MIB, "{:?}", pool.stats());
    }
}

#[test]
fn trades_never_ask_for_more_than_the_largest_slab() {
    let mut options = PoolOptions::default();
    options.max_allocation = 64 * MIB;
    let pool = Pool::new(Slabs::default(), options).unwrap();
    for mebibytes in 20..=64 {
        free([(); 10].map(|()| take(&pool, mebibytes * MIB)));
        assert!(pool.slabs().iter().all(|slab| slab.size <= 64 * MIB));
    }
}

#[test]
fn a_trim_releases_the_whole_pages_that_nothing_uses() {
    let slabs = Slabs::growable(PAGE);
    let stream = timeline();
    let pool = slabs.pool(u64::MAX);
    // The blocks start at 0, 3, 13, 16 and 20 MiB.
    let [_a, idle, _b, busy, _c] = [3, 10, 3, 4, 2].map(|it| take(&pool, it * MIB));
    free([idle]);
    busy.free(stream.issue().into());
    assert_eq!((pool.trim(), slabs.bytes()), (8 * MIB, 14 * MIB));
    let map = pool.slabs().remove(0);
    assert_eq!((map.size, map.bytes(BlockState::Free)), (14 * MIB, 2 * MIB));
    stream.complete(1);
    assert_eq!((pool.trim(), slabs.reservations()), (4 * MIB, 1));

    // The first hole still has memory at both ends.
    assert_eq!((take(&pool, 10 * MIB).offset(), slabs.bytes()), (3 * MIB, 18 * MIB));
}

#[test]
fn the_limit_counts_pages_so_holes_make_room_for_a_larger_block() {
    for (limit, cap) in [(100 * MIB, u64::MAX), (u64::MAX, 100 * MIB)] {
        let slabs = Slabs::growable(PAGE);
        slabs.set_cap(cap);
        let pool = slabs.pool(limit);
        let (kept, holes): (Vec<_>, Vec<_>) =
            (0..10).map(|_| (take(&pool, 4 * MIB), take(&pool, 6 * MIB))).unzip();
        free(holes);
        let large = take(&pool, 60 * MIB);
        assert_eq!(pool.allocate(PAGE, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(pool.stats().peak_bytes_reserved, 100 * MIB);
        free(kept.into_iter().chain([large]));
        drop(pool);
        assert_eq!((slabs.bytes(), slabs.reservations()), (0, 0));
    }
}

#[test]
fn a_plain_slab_serves_where_pages_cannot() {
    let refusing = Slabs::growable(PAGE);
    refusing.refuse_to_reserve();
    let failing = Slabs::growable(PAGE);
    failing.fail_to_commit();
    // In each case the limit is not a whole number of pages, or is too few of them.
    let cases = [
        (refusing, 100 * MIB),
        (failing, 100 * MIB),
        (Slabs::growable(PAGE), 101 * MIB),
        (Slabs::growable(PAGE), 3 * MIB),
    ];
    for (slabs, limit) in cases {
        let pool = slabs.pool(limit);
        free([take(&pool, limit)]);
        assert_eq!((slabs.bytes(), pool.trim(), slabs.reservations()), (limit, limit, 0));
    }
}

#[test]
fn a_dropped_pool_releases_each_page_when_its_uses_complete() {
    let slabs = Slabs::growable(PAGE);
    let stream = timeline();
    let pool = slabs.pool(u64::MAX);
    let [idle, busy] = [(); 2].map(|()| take(&pool, 10 * MIB));
    free([idle]);
    busy.free(stream.issue().into());
    drop(pool);
    assert_eq!(slabs.bytes(), 10 * MIB);
    stream.complete(1);
    common::eventually(|| slabs.reservations() == 0);
}

#[test]
fn a_page_size_that_is_no_power_of_two_is_refused() {
    for page in [0, 3 * MIB] {
        let refused = Pool::new(Slabs::growable(page), PoolOptions::default()).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidSetting);
    }
}
