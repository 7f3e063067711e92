//! Spreading slow work of the host, such as compilations, over its cores.

use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::contract::Result;
use crate::time::{check_interrupt, interruptible};

/// The stack of each thread. It is as large as a main thread's usually is, since a compiler may run
/// on it.
const STACK: usize = 8 << 20;

/// How many items [`map`] works on at once: one for each core that the process may use.
pub fn width() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// Calls `work` for each item, on up to [`width`] threads at once, and returns the results in the
/// items' order. The threads end with the call. If the system refuses one, the caller does its
/// work.
///
/// If the caller is [interrupted](crate::interruptible), no further item is begun and the waits
/// inside `work` are interrupted too. The call then fails, once the begun items have ended.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Result<Vec<R>> {
    let width = if items.len() > 1 { width() } else { 1 };
    if width == 1 {
        return items.iter().map(|item| check_interrupt().map(|_| work(item))).collect();
    }
    let (sender, receiver) = mpsc::channel();
    let run = |index: usize| {
        let result = catch_unwind(AssertUnwindSafe(|| work(&items[index])));
        let _ = sender.send((index, result));
    };
    // The threads can tell from the weak handle that the caller has stopped collecting results.
    let collecting = Arc::new(());
    let wanted = Arc::downgrade(&collecting);
    let run_on_thread = |index| interruptible(|| wanted.strong_count() == 0, || run(index));
    thread::scope(|scope| {
        let _collecting = collecting;
        let mut ended = Vec::new();
        let mut begun = 0;
        while ended.len() < items.len() {
            let period = check_interrupt()?;
            if begun < items.len() && begun - ended.len() < width {
                let index = begun;
                begun += 1;
                // The `sync` shim has no scoped threads. Going around it hides nothing from loom,
                // since no model compiles, and these threads share nothing but the channel.
                #[allow(clippy::disallowed_types)]
                let builder = thread::Builder::new().name("ebbtide-compile".to_owned());
                let builder = builder.stack_size(STACK);
                if builder.spawn_scoped(scope, move || run_on_thread(index)).is_err() {
                    run(index);
                }
            } else if let Ok((index, result)) =
                receiver.recv_timeout(period.unwrap_or(Duration::MAX))
            {
                ended.push((index, result.unwrap_or_else(|panic| resume_unwind(panic))));
            }
        }
        ended.sort_unstable_by_key(|(index, _)| *index);
        Ok(ended.into_iter().map(|(_, result)| result).collect())
    })
}

#[cfg(all(test, not(ebbtide_loom)))]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::ErrorKind;

    #[test]
    fn every_core_works_at_once_and_the_results_keep_their_order() {
        let items: Vec<usize> = (0..3 * width()).collect();
        let all_cores = Barrier::new(width());
        let double = |item: &usize| {
            all_cores.wait();
            2 * item
        };
        assert!(map(&items, double).unwrap().into_iter().eq(items.iter().map(|it| 2 * it)));
    }

    #[test]
    fn an_interrupt_reaches_the_begun_items_and_spares_the_rest() {
        let begun = AtomicUsize::new(0);
        let wait_for_interrupt = |_: &()| {
            begun.fetch_add(1, Ordering::SeqCst);
            while check_interrupt().is_ok() {
                thread::sleep(Duration::from_millis(1));
            }
        };
        let items = vec![(); 2 * width()];
        let has_begun = || begun.load(Ordering::SeqCst) > 0;
        let result = interruptible(has_begun, || map(&items, wait_for_interrupt));
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Interrupted);
        assert!(begun.into_inner() <= width());
    }
}
