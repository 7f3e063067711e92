//! The faults that are planted in `backend-cuda`, for the models to catch.

use super::Mutant;

pub(super) const MUTANTS: &[Mutant] = &[
    Mutant {
        name: "a wait does not wake a CUDA stream's thread",
        file: "backend-cuda/src/queue/events.rs",
        edits: &[("self.waiter_arrived.notify_one();", "")],
        package: "backend-cuda",
        model: "a_wait_against_a_pause_always_ends_it",
        symptom: "deadlock",
    },
    Mutant {
        name: "a lookup gives the oldest event",
        file: "backend-cuda/src/queue/events.rs",
        edits: &[("find(|&(at, _)| at >= tick)", "next()")],
        package: "backend-cuda",
        model: "a_lookup_against_reuse_never_gives_an_event_before_the_tick",
        symptom: "assertion",
    },
    Mutant {
        name: "a queue takes the instance of another",
        file: "backend-cuda/src/graph/instances.rs",
        edits: &[("it.owner == queue", "it.owner != queue")],
        package: "backend-cuda",
        model: "a_queue_never_gets_an_instance_that_another_is_running_and_none_is_lost",
        symptom: "assertion",
    },
];
