//! The exit hook, which delays the process's exit until the runtime has left native libraries.
//!
//! This measure reaches into the process, for the following reason. `exit` runs the exit handlers
//! of every library while other threads are still running. The handlers of a GPU driver, a compiler
//! or a PJRT plugin destroy that library's state, so a runtime thread that is inside the library at
//! that moment crashes, and a program that had finished correctly ends with a signal.
//!
//! So each call into such a library is counted by a [`NativeCall`], and the hook does two things
//! before the libraries' handlers run. It marks the process as exiting, which makes new calls fail.
//! Then it waits for the calls in progress, for up to a second, or a minute if one is a long call.
//! It is registered with `atexit`, and under glibc and macOS also as a destructor of the main
//! thread.
//!
//! Windows ends a process in two stages. `exit`, which a return from `main` calls too, runs the
//! program's handlers as on other systems. Then `ExitProcess` stops every other thread, and only
//! after that runs the handlers of DLLs. `std::process::exit` goes straight to the second stage. A
//! hook that first runs there has no thread left to wait for, and only sets the mark.
//!
//! `EBBTIDE_EXIT_WAIT=off` switches the wait off. The hook then only sets the mark, which nothing
//! outside Ebbtide can notice. The variable is read when the first client or native call starts and
//! never by the hook itself, since an exit handler has no way to report a bad value.

// The parent module says why these are `std`'s atomics.
#![allow(clippy::disallowed_types)]

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};

use super::switches::is_switched_on;
use crate::contract::Result;
use crate::ensure;

/// The environment variable that switches the wait off.
const SWITCH: &str = "EBBTIDE_EXIT_WAIT";

/// The reasons why a native call cannot simply begin: [`EXITING`] and [`SWITCH_UNREAD`]. They share
/// one atomic so that a launch checks both with one load.
static STATE: AtomicU8 = AtomicU8::new(SWITCH_UNREAD);
/// The hook has started.
const EXITING: u8 = 1;
/// [`WAITS`] has not been set from the environment yet.
const SWITCH_UNREAD: u8 = 2;

/// Whether the hook waits for native calls.
static WAITS: AtomicBool = AtomicBool::new(true);

/// The native calls in progress: short ones in the lower 32 bits, and long ones in the upper.
static NATIVE_CALLS: AtomicU64 = AtomicU64::new(0);
/// What a short call adds to [`NATIVE_CALLS`].
const SHORT: u64 = 1;
/// What a long call adds to [`NATIVE_CALLS`].
const LONG: u64 = 1 << 32;

/// Whether `exit` has been called. From then on callbacks do not start and memory is leaked.
pub fn is_exiting() -> bool {
    STATE.load(Ordering::SeqCst) & EXITING != 0
}

/// Reads `EBBTIDE_EXIT_WAIT`, unless an earlier call has. A bad value is not remembered, so every
/// call reports it until it is corrected.
pub(crate) fn read_exit_wait_switch() -> Result<()> {
    if STATE.load(Ordering::SeqCst) & SWITCH_UNREAD != 0 {
        WAITS.store(is_switched_on(SWITCH)?, Ordering::SeqCst);
        STATE.fetch_and(!SWITCH_UNREAD, Ordering::SeqCst);
    }
    Ok(())
}

/// The hook. It may be registered many times, and only its first run does anything.
///
/// It sets the mark and then reads the count, while a native call raises the count and then reads
/// the mark. So either the hook waits for the call, or the call fails before it enters the library.
#[cfg(any(unix, windows))]
extern "C" fn on_exit() {
    #[cfg(ebbtide_leak_check)]
    check_for_leaks();
    let has_run = STATE.fetch_or(EXITING, Ordering::SeqCst) & EXITING != 0;
    if has_run || !WAITS.load(Ordering::SeqCst) || are_other_threads_gone() {
        return;
    }
    // The wait has a limit, because a call may be stuck, or may itself have called `exit`.
    let keep_waiting = |millis: &u32| match NATIVE_CALLS.load(Ordering::SeqCst) {
        0 => false,
        SHORT..LONG => *millis < 1000,
        _ => *millis < 60_000,
    };
    for _ in (0..).take_while(keep_waiting) {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

/// Has LeakSanitizer make its check now, in place of after the exit handlers. By then it would
/// report whatever a thread of ours has left to the system on seeing the mark.
#[cfg(ebbtide_leak_check)]
fn check_for_leaks() {
    // SAFETY: this is the documented signature of a function that has no preconditions, and that
    // does nothing after its first call.
    unsafe extern "C" {
        safe fn __lsan_do_leak_check();
    }
    __lsan_do_leak_check();
}

/// Whether the system has stopped all other threads, so that their calls will never end.
#[cfg(windows)]
fn are_other_threads_gone() -> bool {
    // SAFETY: this is the documented signature of a function that has no preconditions.
    #[link(name = "ntdll")]
    unsafe extern "system" {
        safe fn RtlDllShutdownInProgress() -> u8;
    }
    RtlDllShutdownInProgress() != 0
}

/// Other threads run until the last exit handler has returned.
#[cfg(unix)]
fn are_other_threads_gone() -> bool {
    false
}

/// Registers the hook, to run before every exit handler that has been registered so far.
pub(super) fn register() {
    // SAFETY: the hook only uses atomics and sleeps, which an exit handler may do.
    #[cfg(any(unix, windows))]
    unsafe {
        libc::atexit(on_exit);
    }
}

/// Resets the count in a forked child, which has none of the threads that were in native calls.
#[cfg(unix)]
pub(super) fn forget_native_calls() {
    NATIVE_CALLS.store(0, Ordering::SeqCst);
}

/// Runs as this code is loaded, and makes the hook a thread-local destructor of the main thread.
///
/// Exit handlers run newest first, so one that a library registers in the middle of a native call
/// would come before the hook. But under glibc and macOS, `exit` runs the destructors of the
/// calling thread before any handler. If another thread loads this code, nothing is installed,
/// because the end of that thread is not the end of the process.
#[cfg(any(all(target_os = "linux", target_env = "gnu"), target_os = "macos"))]
#[cfg(not(ebbtide_loom))]
#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func,mod_init_funcs"))]
static WATCH_MAIN_THREAD: extern "C" fn() = {
    struct RunHookOnDrop;
    impl Drop for RunHookOnDrop {
        fn drop(&mut self) {
            on_exit();
        }
    }
    extern "C" fn watch() {
        std::thread_local!(static HOOK: RunHookOnDrop = const { RunHookOnDrop });
        // SAFETY: neither `gettid` nor `getpid` has preconditions.
        #[cfg(target_os = "linux")]
        let is_main_thread = unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() };
        // SAFETY: `pthread_main_np` has no preconditions.
        #[cfg(target_os = "macos")]
        let is_main_thread = unsafe { libc::pthread_main_np() } == 1;
        if is_main_thread {
            HOOK.with(|_| ());
        }
    }
    watch
};

/// Marks a thread as being inside a native library, until it is dropped. The process's exit waits
/// for it, so that the library's exit handlers do not destroy state that the thread is using.
///
/// Begin one before each call into a driver, compiler or plugin. If that fails in a destructor,
/// leak the native object: the process is about to end.
///
/// The environment variable `EBBTIDE_EXIT_WAIT=off` switches the wait off. The exit is then never
/// delayed, but a process that exits with work in flight may crash inside the library.
#[derive(Debug)]
#[must_use]
pub struct NativeCall {
    /// What this call has added to [`NATIVE_CALLS`].
    weight: u64,
}

impl NativeCall {
    /// Begins a call that the exit waits for, for up to a second.
    ///
    /// It fails with `Cancelled` once the process is exiting, and with `InvalidSetting` if
    /// `EBBTIDE_EXIT_WAIT` is neither true nor false.
    #[inline]
    pub fn begin() -> Result<Self> {
        Self::count(SHORT)
    }

    /// Like [`begin`](Self::begin), but the exit waits for up to a minute. Use it for work that is
    /// slow to cancel, such as a compilation.
    pub fn begin_long() -> Result<Self> {
        Self::count(LONG)
    }

    #[inline]
    fn count(weight: u64) -> Result<Self> {
        NATIVE_CALLS.fetch_add(weight, Ordering::SeqCst);
        let call = Self { weight };
        if STATE.load(Ordering::SeqCst) != 0 {
            Self::check_state()?;
        }
        Ok(call)
    }

    /// The slow path of the first call in a process, and of any call during its exit.
    #[cold]
    fn check_state() -> Result<()> {
        ensure!(!is_exiting(), Cancelled, "the process is exiting, and its work is given up");
        read_exit_wait_switch()
    }

    /// Makes the exit's wait come before every exit handler that has been registered so far.
    ///
    /// Handlers run newest first, and a library registers more as each of its parts is first used.
    /// So call this after such a first use. Each call takes a little memory for good, so for work
    /// that recurs use [`note_use`](Self::note_use).
    pub fn precede_exit_handlers() {
        register();
    }

    /// Like [`precede_exit_handlers`](Self::precede_exit_handlers), for work that recurs without
    /// bound, such as loading kernels. It acts on the first 64 calls in the process, and after that
    /// only when the number of earlier calls is a power of two.
    pub fn note_use() {
        static USES: AtomicU64 = AtomicU64::new(0);
        let uses = USES.fetch_add(1, Ordering::SeqCst);
        if uses < 64 || uses.is_power_of_two() {
            Self::precede_exit_handlers();
        }
    }
}

impl Drop for NativeCall {
    #[inline]
    fn drop(&mut self) {
        NATIVE_CALLS.fetch_sub(self.weight, Ordering::SeqCst);
    }
}
