//! The faults that are planted in `backend-cpu`, for the models to catch.

use super::Mutant;

pub(super) const MUTANTS: &[Mutant] = &[Mutant {
    name: "a CPU queue's thread is not woken",
    file: "backend-cpu/src/queue.rs",
    edits: &[("inbox.sleeping = true;", "")],
    package: "backend-cpu",
    model: "submission_against_a_thread_going_to_sleep_loses_no_command",
    symptom: "deadlock",
}];
