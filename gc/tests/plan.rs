//! Placing a graph's temporaries.
#![cfg(not(ebbtide_loom))]

use ebbtide_gc::{ErrorKind, Lifetime, Place, Placement};
use proptest::prelude::*;

fn lifetime(bytes: u64, first: usize, last: usize) -> Lifetime {
    Lifetime { bytes, first, last }
}

fn assert_sound(temporaries: &[Lifetime], hosts: &[Lifetime], placement: &Placement) {
    let own = (0..hosts.len()).map(|host| Place { host: Some(host), offset: 0 });
    let all: Vec<_> =
        placement.places().iter().copied().zip(temporaries).chain(own.zip(hosts)).collect();
    for (index, (place, value)) in all.iter().enumerate() {
        let room = place.host.map_or(placement.scratch_bytes(), |host| hosts[host].bytes);
        assert!(
            place.offset % 16 == 0 && place.offset + value.bytes <= room,
            "{place:?} {value:?}"
        );
        for (other_place, other) in &all[..index] {
            let in_time = value.first.max(other.first) <= value.last.min(other.last);
            let in_space = place.host == other_place.host
                && place.offset.max(other_place.offset)
                    < (place.offset + value.bytes).min(other_place.offset + other.bytes);
            assert!(!(in_time && in_space), "{value:?} at {place:?} meets {other:?}");
        }
    }
}

#[test]
fn a_chain_needs_two_values_and_borrows_its_output() {
    let chain: Vec<_> = (0..100).map(|step| lifetime(64, step, step + 1)).collect();
    assert_eq!(Placement::new(&chain, &[], 16).unwrap().scratch_bytes(), 128);
    let output = [lifetime(64, 101, 101)];
    let placement = Placement::new(&chain, &output, 16).unwrap();
    assert_eq!(placement.scratch_bytes(), 64);
    assert_sound(&chain, &output, &placement);
}

#[test]
fn freed_neighbours_make_room_for_a_larger_value() {
    let mut values: Vec<_> = [1, 3, 2, 9].map(|last| lifetime(4096, 0, last)).into();
    values.extend([lifetime(8192, 4, 9), lifetime(4096, 4, 9)]);
    let placement = Placement::new(&values, &[], 16).unwrap();
    assert_eq!(placement.scratch_bytes(), 4 * 4096);
    assert_sound(&values, &[], &placement);
}

#[test]
fn a_search_that_gives_up_still_places_soundly() {
    // The short-lived values leave 3,000 gaps, each of which is too small for the last value.
    let mut values: Vec<_> = (0..6000).map(|it| lifetime(32, it % 2, 1 + 8 * (it % 2))).collect();
    values.extend((0..3000).map(|it| lifetime(16 + 16 * (it as u64 % 7), 1 + it % 5, 5 + it % 4)));
    // These leave a gap that only a search avoids, so the first pass is not good enough.
    values.extend([lifetime(1 << 18, 20, 21), lifetime(16, 21, 22), lifetime(1 << 19, 22, 22)]);
    assert_sound(&values, &[], &Placement::new(&values, &[], 16).unwrap());
}

#[test]
fn nonsense_is_refused() {
    let kind =
        |values: &[Lifetime], alignment| Placement::new(values, &[], alignment).unwrap_err().kind();
    assert_eq!(kind(&[lifetime(1, 2, 1)], 16), ErrorKind::InvalidArgument);
    assert_eq!(kind(&[], 3), ErrorKind::InvalidArgument);
    assert_eq!(kind(&[lifetime(u64::MAX / 3, 0, 0); 4], 16), ErrorKind::LimitExceeded);
}

fn lifetimes(most: usize) -> impl Strategy<Value = Vec<Lifetime>> {
    let one = (0..500u64, 0..60usize, 0..25usize);
    proptest::collection::vec(
        one.prop_map(|(bytes, first, more)| lifetime(bytes, first, first + more)),
        0..most,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_two_live_values_overlap(temporaries in lifetimes(80), hosts in lifetimes(40)) {
        assert_sound(&temporaries, &hosts, &Placement::new(&temporaries, &hosts, 16)?);
    }

    #[test]
    fn nor_do_they_beside_a_value_so_large_that_the_first_pass_will_do(mut temporaries in lifetimes(80)) {
        temporaries.push(lifetime(1 << 30, 0, 100));
        assert_sound(&temporaries, &[], &Placement::new(&temporaries, &[], 16)?);
    }
}
