//! An index from each command to the commands that read what it writes. It stays empty until
//! something fails. See Note [Spreading failure] in `spread.rs`.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use ebbtide_runtime_core::{Outcome, Tick, Timeline};

/// Names a producer by its timeline's address and its tick.
pub(super) type ProducerKey = (usize, Tick);

pub(super) fn producer_key(timeline: &Arc<Timeline>, tick: Tick) -> ProducerKey {
    (Arc::as_ptr(timeline).addr(), tick)
}

/// A command, on a stream of type `S`, that reads what a producer writes.
pub(super) struct Dependant<S> {
    pub(super) stream: Weak<S>,
    pub(super) tick: Tick,
    /// Keeps the producer's timeline allocated, so that no other timeline gets the address in its
    /// key.
    _source: Weak<Timeline>,
}

/// The dependants of each producer.
pub(super) struct Dependants<S> {
    of: BTreeMap<ProducerKey, Vec<Dependant<S>>>,
    /// How many producers there were after the last sweep.
    swept: usize,
}

impl<S> Dependants<S> {
    pub(super) fn new() -> Self {
        Self { of: BTreeMap::new(), swept: 0 }
    }

    /// Records that the command at `tick` of `stream` reads what `input` writes.
    pub(super) fn add(&mut self, input: &Outcome, stream: &Arc<S>, tick: Tick) {
        let _source = Arc::downgrade(input.timeline());
        let dependant = Dependant { stream: Arc::downgrade(stream), tick, _source };
        self.of.entry(producer_key(input.timeline(), input.tick())).or_default().push(dependant);
    }

    /// Takes out the dependants of a producer that has failed.
    pub(super) fn remove(&mut self, producer: &ProducerKey) -> Vec<Dependant<S>> {
        self.of.remove(producer).unwrap_or_default()
    }

    /// Forgets the producers whose dependants have all finished. It does so only when the index has
    /// doubled since the last sweep, so the cost for each entry is constant.
    pub(super) fn sweep(&mut self, is_unfinished: impl Fn(&Dependant<S>) -> bool) {
        if self.of.len() > 2 * self.swept {
            self.of.retain(|_, dependants| dependants.iter().any(&is_unfinished));
            self.swept = self.of.len();
        }
    }
}
