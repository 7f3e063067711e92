//! The exit hook and its switch. Each test runs this program again as a child, which calls `exit`
//! while another of its threads is in a native call.
#![cfg(all(any(unix, windows), not(ebbtide_loom), not(miri)))]

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use ebbtide_runtime_core::Workers;
use ebbtide_runtime_core::process::{NativeCall, is_exiting};

const SWITCH: &str = "EBBTIDE_EXIT_WAIT";
/// Tells the child for how many milliseconds its native call goes on once the exit has started.
const CALL_MILLIS: &str = "CALL_MILLIS";

/// Stands for the exit handler with which a native library destroys its state.
extern "C" fn library_exit_handler() {
    eprintln!("the library is destroyed; new calls fail: {}", NativeCall::begin().is_err());
}

/// What the child does in place of a test.
fn child(millis: u32) {
    // SAFETY: the handler only uses atomics, allocates and prints, which an exit handler may do.
    unsafe { libc::atexit(library_exit_handler) };
    let call = match NativeCall::begin_long() {
        Ok(call) => call,
        Err(error) => {
            eprintln!("call: {error:?}");
            eprintln!("workers: {:?}", Workers::new().reserve().unwrap_err());
            return;
        }
    };
    NativeCall::precede_exit_handlers();
    thread::spawn(move || {
        while !is_exiting() {
            thread::sleep(Duration::from_millis(1));
        }
        thread::sleep(Duration::from_millis(millis.into()));
        eprintln!("the call ends");
        drop(call);
    });
    #[cfg(windows)]
    if millis == windows::NEVER {
        windows::exit_as_with_a_dll();
    }
    // SAFETY: no other thread calls `exit`. It is what a return from `main` calls.
    unsafe { libc::exit(0) }
}

/// Runs [`child`] with this value of the switch, and returns the lines that it printed.
fn run_child(switch: Option<&str>, call_millis: u32) -> Vec<String> {
    // Under an emulator, this variable names the program that starts the child.
    let runner = env::var_os("EBBTIDE_TEST_RUNNER");
    let mut words = runner.into_iter().chain([env::current_exe().unwrap().into()]);
    let output = Command::new(words.next().unwrap())
        .args(words)
        .args(["the_exit_waits_for_a_native_call", "--nocapture"])
        .env(CALL_MILLIS, call_millis.to_string())
        .env_remove(SWITCH)
        .envs(switch.map(|value| (SWITCH, value)))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn the_exit_waits_for_a_native_call_before_its_library_is_destroyed() {
    // The children of all the tests start here.
    if let Ok(millis) = env::var(CALL_MILLIS) {
        return child(millis.parse().unwrap());
    }
    for switch in [None, Some("on")] {
        let lines = run_child(switch, 200);
        assert_eq!(lines, ["the call ends", "the library is destroyed; new calls fail: true"]);
    }
}

#[test]
fn with_the_switch_off_the_exit_does_not_wait_but_still_refuses_new_calls() {
    let lines = run_child(Some("off"), 20_000);
    assert_eq!(lines, ["the library is destroyed; new calls fail: true"]);
}

#[test]
fn a_nonsensical_switch_is_an_error_that_names_it() {
    let lines = run_child(Some("soon"), 0);
    let error = r#"InvalidSetting: EBBTIDE_EXIT_WAIT: "soon" is neither true nor false"#;
    assert_eq!(lines[..2], [format!("call: {error}"), format!("workers: {error}")]);
}

#[cfg(windows)]
mod windows {
    use std::ffi::c_void;
    use std::time::{Duration, Instant};

    /// The length of a call whose thread is stopped before the exit handlers run.
    pub(super) const NEVER: u32 = u32::MAX;

    unsafe extern "C" {
        fn _cexit();
    }
    unsafe extern "system" {
        fn FlsAlloc(destructor: extern "system" fn(*mut c_void)) -> u32;
        fn FlsSetValue(slot: u32, value: *mut c_void) -> i32;
    }

    /// Exits so that the handlers run after all other threads have been stopped, as a DLL's do.
    /// That is when Windows runs the destructors of the exiting thread's fiber-local values.
    pub(super) fn exit_as_with_a_dll() {
        extern "system" fn run_handlers(_: *mut c_void) {
            // SAFETY: this only runs the exit handlers, and no other thread is left.
            unsafe { _cexit() }
        }
        // SAFETY: the destructor does not use the value, which only has to be other than null.
        unsafe { FlsSetValue(FlsAlloc(run_handlers), std::ptr::dangling_mut()) };
        std::process::exit(0);
    }

    #[test]
    fn the_exit_does_not_wait_for_a_thread_that_the_system_has_stopped() {
        let began = Instant::now();
        let lines = super::run_child(None, NEVER);
        assert_eq!(lines, ["the library is destroyed; new calls fail: true"]);
        assert!(began.elapsed() < Duration::from_secs(30));
    }
}
