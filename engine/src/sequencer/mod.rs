//! x

mod command;
mod dependants;
mod failures;
mod held;
mod progress;
mod run_ahead;
mod spread;
mod state;
mod submit;
mod table;

pub(crate) use self::command::{HeldStep, Job, Op, OpRef, Work};
pub(crate) use self::state::{
    HeldCommand, Phase, QueueKind, Sequencer, SequencerState, Wait, Waits,
};
pub(crate) use self::table::StreamTable;
