//! The faults that are planted in `refmgr`, for the models to catch.

use super::Mutant;

pub(super) const MUTANTS: &[Mutant] = &[
    Mutant {
        name: "refmgr publishes an item with a relaxed store",
        file: "refmgr/src/queue.rs",
        edits: &[("(1), Ordering::Release)", "(1), Ordering::Relaxed)")],
        package: "refmgr",
        model: "add_against_two_collects_releases_each_item_once",
        symptom: "Causality violation",
    },
    Mutant {
        name: "refmgr counts items as released when it takes them",
        file: "refmgr/src/manager.rs",
        edits: &[
            ("        collectors.released += released as u64;\n", ""),
            (
                "            drop(collectors);\n",
                "collectors.released += batch.len() as u64; drop(collectors);",
            ),
        ],
        package: "refmgr",
        model: "an_item_counts_as_released_only_after_its_destructor",
        symptom: "counted early",
    },
    Mutant {
        name: "refmgr reads the wake-up flag without a fence",
        file: "refmgr/src/signal.rs",
        edits: &[("Urgency) {\n        full_fence();", "Urgency) {")],
        package: "refmgr",
        model: "an_item_that_a_collect_missed_has_woken_and_is_due",
        symptom: "left without a wake-up",
    },
    Mutant {
        name: "refmgr drops items under its lock",
        file: "refmgr/src/manager.rs",
        edits: &[
            ("            drop(collectors);\n", ""),
            ("drop(items);", "drop((items, collectors));"),
        ],
        package: "refmgr",
        model: "a_destructor_may_add_and_collect_during_a_collect",
        symptom: "deadlock",
    },
    Mutant {
        name: "refmgr hands out a producer id that is taken",
        file: "refmgr/src/producer_id.rs",
        edits: &[("if !entry.taken.swap(true, Ordering::Acquire) {", "if true {")],
        package: "refmgr",
        model: "producers_that_come_and_go_never_share_a_queue",
        symptom: "Causality violation",
    },
    Mutant {
        name: "a shutdown gate lets threads in after it has closed",
        file: "refmgr/src/shutdown_gate.rs",
        edits: &[(
            "(state & CLOSED == 0).then_some(state + ONE_THREAD)",
            "Some(state + ONE_THREAD)",
        )],
        package: "refmgr",
        model: "a_gate_that_is_closed_and_empty_has_nobody_behind_it",
        symptom: "Causality violation",
    },
    Mutant {
        name: "a drainer is not unparked",
        file: "refmgr/src/drainer.rs",
        edits: &[("thread.unpark();", "let _ = thread;")],
        package: "refmgr",
        model: "a_drainer_that_is_starting_or_sleeping_misses_no_item",
        symptom: "deadlock",
    },
];
