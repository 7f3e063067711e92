//! x

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use ebbtide_runtime_core::{Outcome, Tick, Timeline};

/// A timeline's address, and a tick.
pub(super) type ProducerKey = (usize, Tick);

pub(super) fn producer_key(timeline: &Arc<Timeline>, tick: Tick) -> ProducerKey {
    (Arc::as_ptr(timeline).addr(), tick)
}

pub(super) struct Dependant<S> {
    pub(super) stream: Weak<S>,
    pub(super) tick: Tick,
    /// Keeps the producer's address from being used again.
    _source: Weak<Timeline>,
}

/// The commands that read what each producer writes.
pub(super) struct Dependants<S> {
    of: BTreeMap<ProducerKey, Vec<Dependant<S>>>,
    /// How many producers there were after the last sweep.
    swept: usize,
}

impl<S> Dependants<S> {
    pub(super) fn new() -> Self {
        Self { of: BTreeMap::new(), swept: 0 }
    }

    pub(super) fn add(&mut self, input: &Outcome, stream: &Arc<S>, tick: Tick) {
        let _source = Arc::downgrade(input.timeline());
        let dependant = Dependant { stream: Arc::downgrade(stream), tick, _source };
        self.of.entry(producer_key(input.timeline(), input.tick())).or_default().push(dependant);
    }

    pub(super) fn remove(&mut self, producer: &ProducerKey) -> Vec<Dependant<S>> {
        self.of.remove(producer).unwrap_or_default()
    }

    /// Forgets finished commands, whenever the index has doubled.
    pub(super) fn sweep(&mut self, is_unfinished: impl Fn(&Dependant<S>) -> bool) {
        if self.of.len() > 2 * self.swept {
            self.of.retain(|_, dependants| dependants.iter().any(&is_unfinished));
            self.swept = self.of.len();
        }
    }
}
