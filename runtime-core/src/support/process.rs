//! What the runtime must know about its process: whether it has forked, and whether it is exiting.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;

use crate::contract::Result;
use crate::ensure;

// These are `std`'s atomics: only the C library's handlers write them, which no model runs.
#[allow(clippy::disallowed_types)]
static FORKS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
#[allow(clippy::disallowed_types)]
static EXITING: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

#[allow(clippy::disallowed_types)]
static NATIVE_CALLS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
/// What a long call adds to that count. A short one adds 1.
const LONG: u64 = 1 << 32;

#[cfg(unix)]
extern "C" fn exiting() {
    if !EXITING.swap(true, Ordering::SeqCst) {
        // Not for ever, in case a call is stuck or is what called `exit`.
        let awaited = |millis: &u32| match NATIVE_CALLS.load(Ordering::SeqCst) {
            0 => false,
            1..LONG => *millis < 1000,
            _ => *millis < 60_000,
        };
        for _ in (0..).take_while(awaited) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}

/// `exit` runs its thread's destructors before any exit handler, even one that a library registers
/// in the middle of a call. So where the main thread loads us, one of its destructors starts the exit.
#[cfg(all(target_os = "linux", target_env = "gnu", not(ebbtide_loom)))]
#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_MAIN_THREAD: extern "C" fn() = {
    struct Exit;
    impl Drop for Exit {
        fn drop(&mut self) {
            exiting();
        }
    }
    extern "C" fn watch() {
        std::thread_local!(static EXIT: Exit = const { Exit });
        // SAFETY: neither call has preconditions.
        if unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() } {
            EXIT.with(|_| ());
        }
    }
    watch
};

/// A stay in a native library, which the process's exit waits for before that library's own
/// exit handlers take it apart.
#[derive(Debug)]
#[must_use]
pub struct NativeCall(u64);

impl NativeCall {
    /// One that the exit waits for up to a second. Fails once the process is exiting.
    #[inline]
    pub fn begin() -> Result<Self> {
        Self::count(1)
    }

    /// One that the exit waits for up to a minute, such as a compilation that is slow to cancel.
    pub fn begin_long() -> Result<Self> {
        Self::count(LONG)
    }

    #[inline]
    fn count(weight: u64) -> Result<Self> {
        NATIVE_CALLS.fetch_add(weight, Ordering::SeqCst);
        let call = Self(weight);
        ensure!(!is_exiting(), Cancelled, "the process is exiting, and its work is given up");
        Ok(call)
    }

    /// [`precede_exit_handlers`](Self::precede_exit_handlers) for the steps of work that recurs: it
    /// acts on the first 64 in the process, and then ever more rarely.
    pub fn note_use() {
        #[allow(clippy::disallowed_types)]
        static USES: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let uses = USES.fetch_add(1, Ordering::SeqCst);
        if uses < 64 || uses.is_power_of_two() {
            Self::precede_exit_handlers();
        }
    }

    /// Puts that wait ahead of every exit handler registered so far. Libraries add theirs as they
    /// first use each part, so call this after first uses, but not without bound: each takes memory.
    pub fn precede_exit_handlers() {
        // SAFETY: the handler only uses atomics and sleeps.
        #[cfg(unix)]
        unsafe {
            libc::atexit(exiting);
        }
    }
}

impl Drop for NativeCall {
    #[inline]
    fn drop(&mut self) {
        NATIVE_CALLS.fetch_sub(self.0, Ordering::SeqCst);
    }
}

// It is only a hint for starting threads, so no model needs it.
#[allow(clippy::disallowed_types)]
static QUEUEING: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);

/// A thread's wait for a lock that much user code needs, such as an interpreter's. While there is
/// one, workers that make no progress are not taken to be blocked.
#[derive(Debug)]
#[must_use]
pub struct Queueing(());

impl Queueing {
    /// Counts this thread as waiting, until the result is dropped.
    pub fn begin() -> Self {
        QUEUEING.fetch_add(1, Ordering::SeqCst);
        Self(())
    }

    pub(crate) fn is_anyone() -> bool {
        QUEUEING.load(Ordering::SeqCst) > 0
    }
}

impl Drop for Queueing {
    fn drop(&mut self) {
        QUEUEING.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Runs `load`, which loads a library, and then puts this thread's floating-point mode back. A library
/// that was linked with `-ffast-math` changes that mode, and new threads inherit it.
pub fn keeping_float_mode<R>(load: impl FnOnce() -> R) -> R {
    /// It is larger than any system's `fenv_t`.
    type Environment = [u128; 8];
    unsafe extern "C" {
        fn fegetenv(saved: *mut Environment) -> std::ffi::c_int;
        fn fesetenv(saved: *const Environment) -> std::ffi::c_int;
    }
    let mut saved = Environment::default();
    // SAFETY: there is room for what it writes.
    unsafe { fegetenv(&raw mut saved) };
    let loaded = load();
    // SAFETY: this is the mode that the thread had.
    unsafe { fesetenv(&raw const saved) };
    loaded
}

/// Installs the fork and exit handlers. Threads that race here install them twice, which is
/// harmless; a `Once` could be caught half way by a fork.
#[cfg(unix)]
fn install_handlers() {
    #[allow(clippy::disallowed_types)]
    static INSTALLED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

    extern "C" fn forked() {
        FORKS.fetch_add(1, Ordering::SeqCst);
        NATIVE_CALLS.store(0, Ordering::SeqCst);
        QUEUEING.store(0, Ordering::SeqCst);
    }
    if !INSTALLED.load(Ordering::SeqCst) {
        // SAFETY: the handlers only use atomics and sleep, which is allowed where they run.
        unsafe {
            libc::pthread_atfork(None, None, Some(forked));
            libc::atexit(exiting);
        }
        INSTALLED.store(true, Ordering::SeqCst);
    }
}

/// Whether `exit` has been called. From then on callbacks do not start and memory is leaked.
pub fn is_exiting() -> bool {
    EXITING.load(Ordering::SeqCst)
}

/// Identifies the process that made an object, to tell it from that process's forks.
#[derive(Clone, Copy, Debug)]
pub struct Generation(u32);

impl Generation {
    /// This process.
    pub fn current() -> Self {
        #[cfg(unix)]
        install_handlers();
        Self(FORKS.load(Ordering::SeqCst))
    }

    /// False in a forked child.
    #[inline]
    pub fn is_current(self) -> bool {
        // Relaxed: the count changes only while the child has a single thread.
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    /// Fails in a forked child.
    #[inline]
    pub fn check(self) -> Result<()> {
        ensure!(
            self.is_current(),
            Forked,
            "this handle was inherited through fork() and works only in the parent process; \
             create a new client in the child"
        );
        Ok(())
    }
}

/// A value that a forked child can neither use nor drop, since the threads behind it are gone and
/// its locks may be held for ever.
#[derive(Debug)]
pub struct Uninherited<T> {
    value: ManuallyDrop<T>,
    generation: Generation,
}

impl<T> Uninherited<T> {
    /// Ties `value` to this process.
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), generation: Generation::current() }
    }

    /// The value, unless this is a forked child.
    #[inline]
    pub fn get(&self) -> Result<&T> {
        self.generation.check().map(|()| &*self.value)
    }
}

impl<T> Drop for Uninherited<T> {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: the value is dropped once, here.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// Whether a file belongs to this process's user, and is not writable by everyone.
#[cfg(unix)]
pub fn owns(file: &std::fs::Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    // SAFETY: it takes nothing, and cannot fail.
    file.uid() == unsafe { libc::geteuid() } && file.mode() & 0o002 == 0
}

/// Whether a file belongs to this process's user, which is taken for granted on this system.
#[cfg(not(unix))]
pub fn owns(_file: &std::fs::Metadata) -> bool {
    true
}

/// Reads a setting's text as true or false.
pub fn parse_flag(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Ok(true),
        "0" | "false" | "f" | "no" | "n" | "off" => Ok(false),
        _ => Err(crate::error!(InvalidSetting, "{text:?} is neither true nor false")),
    }
}

/// Whether the environment variable `name` leaves a measure that reaches into the process switched
/// on, as it is by default. A value that is neither true nor false is an error that names it.
pub fn is_switched_on(name: &str) -> Result<bool> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(true),
        text => parse_flag(text).map_err(|error| error.within(name)),
    }
}
