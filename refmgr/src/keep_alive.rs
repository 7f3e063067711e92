//! Shared ownership of items that must be released through a manager, and not dropped in place.

use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, mem};

use crate::{RefManager, Release};

/// Keeps items alive while any clone of it exists, on any thread. When the last clone is dropped or
/// overwritten, the items are added to a manager as urgent. It dereferences to the slice of items.
pub struct KeepAlive<T>(Arc<Inner<T>>);

struct Inner<T> {
    items: Vec<T>,
    /// Adds the items to the manager. Being a closure, it keeps the manager's type out of this one.
    queue: Box<dyn Fn(Vec<T>) + Send + Sync>,
}

impl<T> KeepAlive<T> {
    /// Keeps `items` alive, and later adds them to `manager`, which is a `&'static` or an `Arc`.
    pub fn new<R: Release<T>>(
        manager: impl Deref<Target = RefManager<T, R>> + Send + Sync + 'static,
        items: impl IntoIterator<Item = T>,
    ) -> Self {
        let queue = Box::new(move |items| manager.add_all(items));
        let mut inner = Inner { items: Vec::new(), queue };
        // If the iterator panics, what it gave so far is queued too.
        inner.items.extend(items);
        Self(Arc::new(inner))
    }
}

impl<T> Drop for Inner<T> {
    fn drop(&mut self) {
        (self.queue)(mem::take(&mut self.items));
    }
}

impl<T> Clone for KeepAlive<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Deref for KeepAlive<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0.items
    }
}

impl<T: fmt::Debug> fmt::Debug for KeepAlive<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KeepAlive").field(&self.0.items).finish()
    }
}
