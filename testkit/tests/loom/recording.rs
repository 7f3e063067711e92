//! Models in which a memory recording starts while another thread makes or drops an array. The
//! recording must count every array exactly once. See Note [No missed array]. In the last model, a
//! recording ends while another thread submits a command.

use ebbtide::{Array, Recording, Stream};
use ebbtide_runtime_core::sync::{model, spawn};
use ebbtide_runtime_core::{Promise, Workers};
use ebbtide_testkit::{Sim, SimOptions};

/// Makes an array of 8 bytes, and starts a recording while another thread passes that array to
/// `change`. What `change` returns is kept alive. Afterwards the recording must count `left` bytes.
/// Loom also fails the model if the recording's sampling thread never ends.
fn start_against<R: 'static + Send>(left: u64, change: fn(&Stream, Array) -> R) {
    model(2, move || {
        let sim = Sim::new(SimOptions::new().device_count(1).manual(true));
        let client = sim.builder().build().unwrap();
        let stream = client.current_stream().unwrap();
        let x = stream.empty::<u8>([8]).unwrap();
        let (keep, _kept) = std::sync::mpsc::channel();
        let theirs = stream.clone();
        let other = spawn("model", move || keep.send(change(&theirs, x)).unwrap()).unwrap();
        let recording = client.record().unwrap();
        other.join().unwrap();
        assert_eq!(counted(recording, &stream), left, "the recording miscounts");
    });
}

/// Ends the recording, and returns the bytes of arrays in its last sample.
fn counted(recording: Recording, stream: &Stream) -> u64 {
    recording.finish().unwrap().usage(stream.memory()).last().map_or(0, |it| it.arrays)
}

#[test]
fn an_array_made_as_a_recording_starts_counts_once() {
    start_against(24, |stream, x| (stream.empty::<u8>([16]).unwrap(), x));
}

#[test]
fn an_array_dropped_as_a_recording_starts_does_not_stay_counted() {
    start_against(0, |_, x| drop(x));
}

#[test]
fn an_array_deleted_as_a_recording_starts_does_not_stay_counted() {
    start_against(0, |_, x| {
        x.delete();
        x
    });
}

#[test]
fn an_array_exported_and_deleted_as_a_recording_starts_counts_once() {
    start_against(8, |_, x| {
        let export = x.export().unwrap();
        x.delete();
        (x, export)
    });
}

#[test]
fn a_command_that_has_ended_is_timed_though_its_submitter_is_slow() {
    model(2, || {
        let sim = Sim::new(SimOptions::new().device_count(1).manual(true));
        let client = sim.builder().build().unwrap();
        let stream = client.current_stream().unwrap();
        let x = stream.empty::<u8>([8]).unwrap();
        let gate = Promise::new(&Workers::new(), &[]);
        let recording = client.record().unwrap();
        stream.wait_for(&gate.future()).unwrap();
        let filled = stream.fill(&x, 1u8).unwrap();
        // The thread that opens the gate submits the fill.
        let submitter = spawn("model", move || gate.finish(Ok(()))).unwrap();
        sim.run();
        let has_ended = filled.is_ready();
        let is_timed = recording.finish().unwrap().timeline().contains(r#""clock":"device""#);
        assert_eq!(is_timed, has_ended, "the recording lacks the device's times");
        submitter.join().unwrap();
        sim.run();
    });
}
