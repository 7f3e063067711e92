//! The execution stream id: a number for each thread, which selects the stream for calls that name
//! none.
//!
//! `Client::put`, for example, takes no stream. It uses `Device::current_stream`, which looks up
//! the stream of this thread's id. Threads that set different ids do not queue behind each other.

use std::cell::Cell;

ebbtide_runtime_core::local!(ID: Cell<u64> = Cell::new(0));

/// This thread's execution stream id, which selects the stream for calls that name none.
///
/// It starts as 0, which stands for each device's default stream. Any other id gets a stream of its
/// own on each device, which lasts as long as the client.
pub fn execution_stream_id() -> u64 {
    ID.try_with(Cell::get).unwrap_or(0)
}

/// Sets this thread's [`execution_stream_id`].
pub fn set_execution_stream_id(id: u64) {
    let _ = ID.try_with(|slot| slot.set(id));
}

/// Runs `body` with the [`execution_stream_id`] set to `id`. The previous id is restored
/// afterwards, even if `body` panics.
pub fn with_execution_stream_id<R>(id: u64, body: impl FnOnce() -> R) -> R {
    struct Restore(u64);
    impl Drop for Restore {
        fn drop(&mut self) {
            set_execution_stream_id(self.0);
        }
    }
    let _restore = Restore(execution_stream_id());
    set_execution_stream_id(id);
    body()
}
