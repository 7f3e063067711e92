//! Models of the lock that a forked child may use.

use std::sync::Arc;

use ebbtide_runtime_core::process::ProcessLock;
use ebbtide_runtime_core::sync::model;
use loom::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::thread;

/// Fails if another thread is in this function with the same counter.
fn be_the_only_holder(holders: &AtomicU64) {
    assert_eq!(holders.fetch_add(1, SeqCst), 0);
    holders.fetch_sub(1, SeqCst);
}

#[test]
fn the_lock_excludes_threads_and_takes_over_from_a_holder_in_the_parent() {
    model(2, || {
        let lock = Arc::new(ProcessLock::held_by_another_process());
        let holders = Arc::new(AtomicU64::new(0));
        let work = move || {
            let _guard = lock.lock();
            be_the_only_holder(&holders);
        };
        let other = thread(work.clone());
        work();
        other();
    });
}

#[test]
fn a_holder_in_the_parent_is_refused_and_one_in_this_process_is_awaited() {
    model(2, || {
        let inherited = ProcessLock::held_by_another_process();
        assert!(inherited.lock_unless_inherited().is_none());
        assert!(inherited.lock_unless_inherited().is_none(), "the refusal must last");

        let lock = Arc::new(ProcessLock::default());
        let holders = Arc::new(AtomicU64::new(0));
        let work = move || {
            let _guard = lock.lock_unless_inherited().expect("no other process held it");
            be_the_only_holder(&holders);
        };
        let other = thread(work.clone());
        work();
        other();
    });
}
