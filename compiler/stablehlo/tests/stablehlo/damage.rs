//! Tests that a file which is cut or altered gives an error or a valid module, and never a panic, a
//! hang or a huge allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::LazyLock;

use ebbtide_stablehlo::{ErrorKind, check, decode};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::{all_fixtures, fixture};

thread_local! {
    /// How many bytes this thread has asked for, whether or not it has freed them.
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().saturating_add(layout.size()));
        // SAFETY: the caller's promises are those that the system's allocator needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the memory came from the system's allocator, with this layout.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Decodes, prints, verifies and checks any bytes, and asserts what must hold for all of them.
pub(crate) fn survives(bytes: &[u8]) {
    let before = ALLOCATED.get();
    let verified = decode(bytes).and_then(|module| {
        assert!(format!("{module:#}").starts_with("module"));
        module.verify()
    });
    // The fixed part is for the lists that even the smallest file may expand to.
    let most = (64 << 20) + 1_000 * bytes.len();
    let allocated = ALLOCATED.get() - before;
    assert!(allocated < most, "{allocated} bytes were allocated for a file of {}", bytes.len());
    if let Err(error) = check(bytes) {
        assert!(verified.is_err(), "only `check` found this: {error}");
    }
}

static FIXTURES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(all_fixtures);

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    for bytes in ["step", "rare", "portable-0.9.0"].map(fixture) {
        for len in 0..bytes.len() {
            assert_eq!(check(&bytes[..len]).unwrap_err().kind(), ErrorKind::Malformed, "at {len}");
        }
    }
}

#[test]
fn every_single_bit_of_a_file_may_flip() {
    let mut bytes = fixture("step");
    for bit in 0..8 * bytes.len() {
        bytes[bit / 8] ^= 1 << (bit % 8);
        survives(&bytes);
        bytes[bit / 8] ^= 1 << (bit % 8);
    }
}

#[derive(Clone, Debug)]
enum Edit {
    Overwrite(Index, Vec<u8>),
    /// Adds to a number of one byte, so that it names a neighbouring entry, axis or value.
    Nudge(Index, i8),
    Swap(Index, Index),
    Insert(Index, u8),
    Remove(Index),
}

fn edit() -> impl Strategy<Value = Edit> {
    let at = any::<Index>;
    // A zero starts a number of nine bytes, so these are huge numbers.
    let huge = any::<u8>().prop_map(|top| [&[0][..], &[0xff; 7], &[top]].concat());
    let few = prop::collection::vec(any::<u8>(), 1..3);
    prop_oneof![
        4 => (at(), few).prop_map(|(at, new)| Edit::Overwrite(at, new)),
        2 => (at(), huge).prop_map(|(at, new)| Edit::Overwrite(at, new)),
        8 => (at(), -3i8..4).prop_map(|(at, by)| Edit::Nudge(at, by)),
        2 => (at(), at()).prop_map(|(one, other)| Edit::Swap(one, other)),
        1 => (at(), any::<u8>()).prop_map(|(at, byte)| Edit::Insert(at, byte)),
        1 => at().prop_map(Edit::Remove),
    ]
}

fn apply(edit: Edit, bytes: &mut Vec<u8>) {
    let len = bytes.len();
    match edit {
        Edit::Overwrite(at, new) => {
            bytes[at.index(len)..].iter_mut().zip(new).for_each(|(old, new)| *old = new);
        }
        Edit::Nudge(at, by) => {
            let byte = at.get_mut(bytes);
            *byte = byte.wrapping_add_signed(2 * by);
        }
        Edit::Swap(one, other) => bytes.swap(one.index(len), other.index(len)),
        Edit::Insert(at, byte) => bytes.insert(at.index(len), byte),
        Edit::Remove(at) => _ = bytes.remove(at.index(len)),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 10_000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_file_may_be_altered_in_a_few_places(
        file: Index,
        edits in prop::collection::vec(edit(), 1..4),
    ) {
        let mut bytes = file.get(&FIXTURES).clone();
        edits.into_iter().for_each(|edit| apply(edit, &mut bytes));
        survives(&bytes);
    }
}
