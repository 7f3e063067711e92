//! The faults that are planted in `backend-pjrt`, for the models to catch.

use super::Mutant;

pub(super) const MUTANTS: &[Mutant] = &[
    Mutant {
        name: "a plugin's exported buffer is donated",
        file: "backend-pjrt/src/order/mod.rs",
        edits: &[("Access::Donate && uses.pins > 0", "Access::Donate && uses.pins > 1")],
        package: "backend-pjrt",
        model: "an_export_against_a_donation_lets_exactly_one_succeed",
        symptom: "left == right",
    },
    Mutant {
        name: "a donation does not follow a read",
        file: "backend-pjrt/src/order/uses.rs",
        edits: &[("if !matches!(access, Access::PluginRead | Access::ReadBytes) {", "if false {")],
        package: "backend-pjrt",
        model: "a_read_against_a_donation_is_refused_or_comes_first",
        symptom: "left == right",
    },
    Mutant {
        name: "a reader ends before its input",
        file: "backend-pjrt/src/order/work.rs",
        edits: &[(
            "earlier.chain(self.inputs.iter().map(",
            "earlier.chain(self.inputs[..0].iter().map(",
        )],
        package: "backend-pjrt",
        model: "a_failure_against_its_readers_end_reaches_that_reader_and_is_reported_once",
        symptom: "unwrap_err",
    },
    Mutant {
        name: "work is done before the work ahead of it",
        file: "backend-pjrt/src/order/work.rs",
        edits: &[("if earlier.is_empty() {", "if true {")],
        package: "backend-pjrt",
        model: "work_that_ends_out_of_order_is_done_in_order_before_a_shutdown",
        symptom: "assertion",
    },
];
