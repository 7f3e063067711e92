//! The faults that are planted in the facade, for the models to catch.

use super::Mutant;

pub(super) const MUTANTS: &[Mutant] = &[
    Mutant {
        name: "a later choice replaces an earlier one",
        file: "program/src/choices.rs",
        edits: &[(
            ".entry(question.to_owned()).or_insert(answer)",
            ".insert(question.to_owned(), answer)",
        )],
        package: "testkit",
        model: "a_choice_against_another_gives_both_one_answer",
        symptom: "the threads chose differently",
    },
    Mutant {
        name: "a recording misses a deletion as it starts",
        file: "src/profile/recorder.rs",
        edits: &[(
            "noted again.\n        if view.is_deleted() {",
            "noted again.\n        if false {",
        )],
        package: "testkit",
        model: "recording::an_array_deleted_as_a_recording_starts_does_not_stay_counted",
        symptom: "the recording miscounts",
    },
    Mutant {
        name: "a recording misses an export as it starts",
        file: "src/profile/charge.rs",
        edits: &[("recorder.add_charge(&charge);", "drop(recorder);")],
        package: "testkit",
        model: "recording::an_array_exported_and_deleted_as_a_recording_starts_counts_once",
        symptom: "the recording miscounts",
    },
    Mutant {
        name: "a recording ends without waking its sampler",
        file: "src/profile/recorder.rs",
        edits: &[(".take();\n        self.activity.notify_one();", ".take();")],
        package: "testkit",
        model: "recording::an_array_dropped_as_a_recording_starts_does_not_stay_counted",
        symptom: "deadlock",
    },
    Mutant {
        name: "an exchange does not wait for the previous one",
        file: "src/cluster/job.rs",
        edits: &[("points(&queue.last).chain(", "points(&queue.last).take(0).chain(")],
        package: "testkit",
        model: "cluster::an_exchange_against_leaving_runs_before_the_farewell_or_is_refused",
        symptom: "the previous exchange",
    },
    Mutant {
        name: "a dropped array takes another out of the list",
        file: "src/registry.rs",
        edits: &[("shard.slots[index] = Weak::new();", "shard.slots.fill(Weak::new());")],
        package: "testkit",
        model: "listing_live_arrays_against_the_last_drop",
        symptom: "assertion",
    },
    Mutant {
        name: "a recording misses an array that is made as it starts",
        file: "src/profile/hooks.rs",
        edits: &[("recorder.add_view(view);", "drop((recorder, view));")],
        package: "testkit",
        model: "recording::an_array_made_as_a_recording_starts_counts_once",
        symptom: "the recording miscounts",
    },
];
