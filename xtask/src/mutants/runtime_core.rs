//! The faults that are planted in `runtime-core`, for the models to catch.

use super::Mutant;

pub(super) const MUTANTS: &[Mutant] = &[
    Mutant {
        name: "a waiter does not re-check after registering",
        file: "runtime-core/src/time/timeline/mod.rs",
        edits: &[
            ("if self.has_reached(tick, until) {", "if reached {"),
            ("// See Note [No lost completion].", "let reached = self.has_reached(tick, until);"),
        ],
        package: "runtime-core",
        model: "completion_against_two_blocking_waiters_wakes_both",
        symptom: "deadlock",
    },
    Mutant {
        name: "a worker takes a task without waking or starting another",
        file: "runtime-core/src/time/workers.rs",
        edits: &[("if state.tasks.is_empty() {", "if true {")],
        package: "runtime-core",
        model: "a_blocked_task_does_not_hold_up_the_next",
        symptom: "deadlock",
    },
    Mutant {
        name: "a task searches for a cycle before adding its own edge",
        file: "runtime-core/src/time/scope.rs",
        edits: &[
            ("if depends_on(target, task) {", "if cycle {"),
            (
                "for target in targets {",
                "for target in targets { let cycle = depends_on(target, task);",
            ),
        ],
        package: "runtime-core",
        model: "tasks_that_wait_crosswise_are_told",
        symptom: "deadlock",
    },
    Mutant {
        name: "a GPU queue leaves its last batch open",
        file: "runtime-core/src/support/batching.rs",
        edits: &[("self.close(&mut state);", "")],
        package: "runtime-core",
        model: "batching::recording_against_completion_leaves_no_batch_open",
        symptom: "deadlock",
    },
    Mutant {
        name: "a callback is forgotten if a point is reached as it is watched",
        file: "runtime-core/src/time/after.rs",
        edits: &[("self.clone()).is_some() {", "self.clone()).is_some() || true {")],
        package: "runtime-core",
        model: "completion_against_a_callback_calls_it_once_with_the_result",
        symptom: "deadlock",
    },
    Mutant {
        name: "a poll that loses the race stays pending",
        file: "runtime-core/src/time/future.rs",
        edits: &[(
            "                return Poll::Pending;\n            }\n",
            "            }\n            return Poll::Pending;\n",
        )],
        package: "runtime-core",
        model: "completion_against_a_poll_wakes_the_task",
        symptom: "deadlock",
    },
    Mutant {
        name: "a lost timeline goes on completing",
        file: "runtime-core/src/time/timeline/mod.rs",
        edits: &[(
            "sync::raise(&self.completed, tick & !LOST);",
            "self.completed.fetch_or(tick, Ordering::SeqCst);",
        )],
        package: "runtime-core",
        model: "loss_against_completion_gives_one_answer_for_good",
        symptom: "left == right",
    },
    Mutant {
        name: "the keeper is not told of a refused thread",
        file: "runtime-core/src/time/workers.rs",
        edits: &[(
            "            state.worker_coming = false;\n            self.wake_keeper.notify_one();",
            "            state.worker_coming = false;",
        )],
        package: "runtime-core",
        model: "a_refused_thread_is_tried_again_while_every_worker_is_blocked",
        symptom: "deadlock",
    },
    Mutant {
        name: "a worker that holds back never notices that the queue has stalled",
        file: "runtime-core/src/time/workers.rs",
        edits: &[("{ stalled + STALL }", "{ stalled }")],
        package: "runtime-core",
        model: "a_worker_that_holds_back_joins_in_once_the_queue_stalls",
        symptom: "exceeded maximum number of branches",
    },
    Mutant {
        name: "a condensed frontier leaves out one of its points",
        file: "runtime-core/src/time/frontier.rs",
        edits: &[("all.follow(one_shots)", "all.follow(one_shots[1..].to_vec())")],
        package: "runtime-core",
        model: "a_condensed_frontier_completes_after_all_its_points_and_not_before",
        symptom: "complete before its last point",
    },
    Mutant {
        name: "an external timeline is polled for only its first waiter",
        file: "runtime-core/src/time/timeline/external.rs",
        edits: &[("state.polling = false;", "state.polling = true;")],
        package: "runtime-core",
        model: "an_external_timeline_is_polled_while_anyone_waits",
        symptom: "deadlock",
    },
    Mutant {
        name: "the result of abandoned work is leaked",
        file: "runtime-core/src/time/abandon.rs",
        edits: &[(
            "*slot.lock() = Some(result);\n            }",
            "*slot.lock() = Some(result);\n            } else { std::mem::forget(result) }",
        )],
        package: "runtime-core",
        model: "the_result_of_abandoned_work_is_dropped_once",
        symptom: "deadlock",
    },
    Mutant {
        name: "a flush overlooks a batch that starts at its tick",
        file: "runtime-core/src/support/batching.rs",
        edits: &[("first <= tick", "first < tick")],
        package: "runtime-core",
        model: "batching::a_flush_against_recording_has_submitted_when_it_returns",
        symptom: "assertion",
    },
    Mutant {
        name: "a failed submit is not reported",
        file: "runtime-core/src/support/batching.rs",
        edits: &[("progress.lose(error);", "")],
        package: "runtime-core",
        model: "batching::a_failed_submit_on_any_thread_is_reported_as_a_loss",
        symptom: "deadlock",
    },
];
