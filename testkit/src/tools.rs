//! Small aids for tests that run on real threads: waiting with a deadline, blocking and observing
//! user code, and running a test in a process of its own.

use std::cell::Cell;
use std::fmt::Debug;
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

use ebbtide::{ErrorKind, Result};

/// How long a test waits for something that should happen at once, before it fails.
pub const TIMEOUT: Duration = Duration::from_secs(5);

/// The former name of [`TIMEOUT`].
pub const PATIENCE: Duration = TIMEOUT;

/// Polls `condition` until it holds. Panics, with `what` in the message, if that takes longer than
/// [`TIMEOUT`].
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Panics unless `result` is an error of this kind whose message contains `text`.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, text: &str) {
    let error = result.expect_err("it should have failed");
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "not {kind:?} {text:?}: {error:?}"
    );
}

/// Blocks other threads until it is dropped. A test uses it to keep a callback or a kernel from
/// finishing: that code calls the function from [`Gate::pass`], and the test drops the gate to let
/// it go on.
#[derive(Debug, Default)]
pub struct Gate(Arc<(Mutex<bool>, Condvar)>);

impl Gate {
    /// Returns a function that blocks until the gate has been dropped.
    pub fn pass(&self) -> impl Fn() + Clone + Send + Sync + 'static + use<> {
        let shared = self.0.clone();
        move || drop(shared.1.wait_while(shared.0.lock().unwrap(), |open| !*open))
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }
}

/// Runs `body`, and runs `action` on the same thread once `body` is blocked in one of the runtime's
/// waits. Panics if `body` never blocks. A wait that lasts beyond [`TIMEOUT`] is interrupted.
#[track_caller]
#[cfg_attr(ebbtide_loom, expect(dead_code, reason = "only the conformance suite uses it"))]
pub(crate) fn once_waiting<R>(action: impl FnOnce(), body: impl FnOnce() -> R) -> R {
    let action = Cell::new(Some(action));
    let deadline = Instant::now() + TIMEOUT;
    let hook = || {
        action.take().into_iter().for_each(|action| action());
        Instant::now() > deadline
    };
    let result = ebbtide::interruptible(hook, body);
    assert!(action.take().is_none(), "it did not wait");
    result
}

/// Returns a value that calls `action` when it is dropped.
pub fn on_drop<F: FnOnce() + Send + Sync + 'static>(action: F) -> impl Send + Sync + 'static {
    struct OnDrop<F: FnOnce()>(Option<F>);
    impl<F: FnOnce()> Drop for OnDrop<F> {
        fn drop(&mut self) {
            self.0.take().expect("dropped once")();
        }
    }
    OnDrop(Some(action))
}

/// Host data to lend to the runtime, for tests of when the runtime drops it. The first field is the
/// data. The second is any value whose drop the test can observe, such as one from [`on_drop`].
pub struct Tracked(pub Vec<u32>, pub Box<dyn Send>);

impl Tracked {
    /// Wraps `data`, and also returns a function that says whether it has been dropped.
    pub fn new(data: Vec<u32>) -> (Self, impl Fn() -> bool) {
        let alive = Arc::new(());
        let watcher = Arc::downgrade(&alive);
        (Self(data, Box::new(alive)), move || watcher.strong_count() == 0)
    }
}

impl AsRef<[u32]> for Tracked {
    fn as_ref(&self) -> &[u32] {
        &self.0
    }
}

impl AsMut<[u32]> for Tracked {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

/// Runs the current test again in a child process, with these environment variables, and returns
/// the child's output. When the child reaches this call it gets `None`, and should go on to do the
/// test's work. A child that still runs after a minute aborts.
///
/// If `EBBTIDE_TEST_RUNNER` names a program, such as an emulator, the child is started through it.
pub fn in_child(variables: &[(&str, &str)]) -> Option<Output> {
    const CHILD: &str = "EBBTIDE_TEST_CHILD";
    if env::var_os(CHILD).is_some() {
        thread::spawn(|| {
            thread::sleep(12 * TIMEOUT);
            eprintln!("the child hangs");
            std::process::abort()
        });
        return None;
    }
    let test = thread::current().name().expect("the harness names a test's thread").to_owned();
    let runner = env::var_os("EBBTIDE_TEST_RUNNER");
    let mut words = runner.into_iter().chain([env::current_exe().unwrap().into()]);
    let mut child = Command::new(words.next().expect("there is a program"));
    child.args(words);
    child.args([&test, "--exact", "--nocapture"]).env(CHILD, "1").envs(variables.iter().copied());
    Some(child.stdin(Stdio::null()).output().unwrap())
}

/// Runs `body` in a child process with these environment variables, and panics unless it succeeds.
/// This is for tests that change or measure the state of the whole process.
#[track_caller]
pub fn alone(variables: &[(&str, &str)], body: impl FnOnce() -> Result<()>) {
    let Some(Output { status, stdout, stderr }) = in_child(variables) else {
        return body().unwrap();
    };
    let log = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success() && log.contains("1 passed"), "{status}: {log}");
}

/// Calls `release` when the returned value is dropped, or after three seconds if that is sooner.
///
/// This helps to implement [`Target::occupy`](crate::conformance::Target::occupy). On some devices
/// a transfer or a free waits for every running kernel, so a kernel that ended only at the drop
/// would hang the test.
pub fn release_soon(release: impl FnOnce() + Send + 'static) -> Box<dyn Send> {
    let (keep, dropped) = mpsc::channel::<()>();
    let releaser = thread::spawn(move || {
        let _ = dropped.recv_timeout(Duration::from_secs(3));
        release();
    });
    Box::new(on_drop(move || {
        drop(keep);
        releaser.join().unwrap();
    }))
}
