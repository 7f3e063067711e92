//! All the stand-in's state, under one lock, and the checks that every call begins with.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};

use crate::graph::Graph;
use crate::launch::Module;
use crate::memory::Allocation;
use crate::pages::Physical;
use crate::stream::{Event, Stream};

/// The result of a call. An error is a `CUresult` other than success.
pub(crate) type Status<T = ()> = Result<T, u32>;
pub(crate) type Locked = MutexGuard<'static, State>;

pub(crate) const INVALID_VALUE: u32 = 1;
pub(crate) const OUT_OF_MEMORY: u32 = 2;
const NOT_INITIALIZED: u32 = 3;
const DEINITIALIZED: u32 = 4;
/// `CU_STREAM_CAPTURE_MODE_RELAXED`.
const RELAXED: u32 = 2;

/// Every object of the driver. Most are found by their handles, which are plain numbers here.
pub(crate) struct State {
    /// The settings and counts that the README lists.
    settings: HashMap<&'static str, u64>,
    last_handle: usize,
    /// How many references each device's primary context has.
    pub(crate) retained: [u32; 2],
    /// Whether each device has enabled access to the other's memory.
    pub(crate) reads_peer: [bool; 2],
    /// Allocations and reservations, by their addresses.
    pub(crate) allocations: BTreeMap<u64, Allocation>,
    pub(crate) physical: HashMap<usize, Physical>,
    pub(crate) streams: HashMap<usize, Stream>,
    pub(crate) events: HashMap<usize, Event>,
    pub(crate) modules: HashMap<usize, Module>,
    pub(crate) graphs: HashMap<usize, Graph>,
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
    let settings = [
        ("devices", 2),
        ("version", 13_000),
        ("capability", 99),
        ("peer_access", 1),
        ("memory", 1 << 30),
        ("refuse_updates", 0),
        ("virtual_memory", 1),
        ("refuse_reservations", 0),
        ("refuse_ptx", 0),
        ("hold_uploads", 0),
        ("failing_launch", 0),
        ("failing_graph_launch", 0),
        ("failing_reading", 0),
    ];
    let counts = [
        "capturing",
        "launches",
        "records",
        "events",
        "peer_copies",
        "synchronizations",
        "instantiations",
        "graph_launches",
        "node_updates",
        "mappings",
        "context_records",
        "captured",
        "strided_fills",
        "unloads",
    ]
    .map(|it| (it, 0));
    let settings = settings.into_iter().chain(counts).collect();
    Mutex::new(State {
        settings,
        last_handle: 0x10_0000,
        retained: [0; 2],
        reads_peer: [false; 2],
        allocations: BTreeMap::new(),
        physical: HashMap::new(),
        streams: HashMap::new(),
        events: HashMap::new(),
        modules: HashMap::new(),
        graphs: HashMap::new(),
    })
});
/// Notified when a stream gets its first operation, finishes one, or is destroyed.
pub(crate) static STREAMS_CHANGED: Condvar = Condvar::new();
/// Each device's sticky error, or 0 if it has none. Running kernels read it without the lock.
pub(crate) static STICKY_ERRORS: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];
/// The id of the process that called `cuInit`, or 0 before that.
pub(crate) static INITIALIZED_BY: AtomicU32 = AtomicU32::new(0);
/// Whether the process has begun to exit.
pub(crate) static EXITED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The devices whose contexts this thread has pushed. The last one's is current.
    pub(crate) static CONTEXT_STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    pub(crate) static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
    pub(crate) static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// Ends the process, and so the test, unless a rule holds.
macro_rules! require {
    ($holds:expr, $($reason:tt)+) => {
        if !$holds {
            $crate::state::violation(format_args!($($reason)+))
        }
    };
}
pub(crate) use require;

/// Reports a misuse of the driver, with a backtrace, and aborts.
pub(crate) fn violation(reason: impl std::fmt::Display) -> ! {
    eprintln!("CUDA stand-in: {reason}\n{}", std::backtrace::Backtrace::force_capture());
    std::process::abort()
}

/// Defines and exports functions of the driver. Each body gets the locked state under the name of
/// its first parameter, runs as `unsafe` code, and returns a [`Status`].
macro_rules! exports {
    ($(fn $name:ident($state:ident $(, $arg:ident: $type:ty)*) $body:block)*) => {$(
        /// # Safety
        /// The arguments must be as `cuda.h` requires for this function.
        #[unsafe(no_mangle)]
        #[allow(unused_mut, unused_variables, unused_unsafe, clippy::macro_metavars_in_unsafe)]
        unsafe extern "C" fn $name($($arg: $type),*) -> u32 {
            // SAFETY: the caller passes the pointers that `cuda.h` asks for.
            let body = |mut $state: $crate::state::Locked| -> $crate::state::Status { unsafe { $body } };
            $crate::state::begin_call(stringify!($name)).and_then(body).err().unwrap_or(0)
        }
    )*};
}
pub(crate) use exports;

pub(crate) fn lock() -> Locked {
    STATE.lock().unwrap()
}

/// Checks that the function `name` may be called now and on this thread, and takes the lock.
pub(crate) fn begin_call(name: &str) -> Status<Locked> {
    let owner = INITIALIZED_BY.load(SeqCst);
    require!(!IN_HOST_FUNCTION.get(), "{name} was called inside a host function");
    require!(owner == 0 || owner == std::process::id(), "{name} was called in a forked child");
    if EXITED.load(SeqCst) {
        return Err(DEINITIALIZED);
    }
    let needs_no_init = ["cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString"];
    if owner == 0 && !needs_no_init.contains(&name) { Err(NOT_INITIALIZED) } else { Ok(lock()) }
}

/// Fails with the sticky error of `device`, if it has one.
pub(crate) fn healthy(device: usize) -> Status {
    Some(STICKY_ERRORS[device].load(SeqCst)).filter(|&error| error != 0).map_or(Ok(()), Err)
}

impl State {
    pub(crate) fn setting(&self, name: &str) -> u64 {
        self.settings[name]
    }

    pub(crate) fn count(&mut self, name: &'static str) {
        *self.settings.entry(name).or_default() += 1;
    }

    /// Counts the setting `name` down, and fails with `error` in the call that takes it to 0.
    pub(crate) fn fail_in_turn(&mut self, name: &str, error: u32) -> Status {
        let left = self.settings.get_mut(name).expect("it is a setting");
        let fails = *left == 1;
        *left = left.saturating_sub(1);
        if fails { Err(error) } else { Ok(()) }
    }

    /// A handle that has never been used. The gap after it is for the handles of a module's
    /// functions.
    pub(crate) fn new_handle(&mut self) -> usize {
        self.last_handle += 0x1000;
        self.last_handle
    }

    /// The device whose context is current.
    pub(crate) fn current(&self) -> usize {
        let device = CONTEXT_STACK.with_borrow(|stack| stack.last().copied());
        let device = device.unwrap_or_else(|| violation("a call with no current context"));
        require!(self.retained[device] > 0, "a call in a context that has been released");
        device
    }

    /// Aborts unless the context of `device`, which owns `what`, is current.
    pub(crate) fn require_current(&self, device: usize, what: &str) {
        require!(
            self.current() == device,
            "{what} of device {device} is used in the wrong context"
        );
    }

    /// Aborts if this call would spoil another thread's graph capture. While one thread captures in
    /// global mode, CUDA forbids some calls to every thread whose own mode is not relaxed.
    pub(crate) fn require_no_capture(&self) {
        let allowed = !self.is_capturing() || CAPTURE_MODE.get() == RELAXED;
        require!(allowed, "a call would spoil another thread's graph capture");
    }
}

/// Sets the setting or count `name` to `value`, and returns its old value. The README lists them.
///
/// # Safety
/// `name` must point to a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn ebbtide_stand_in(name: *const c_char, value: u64) -> u64 {
    // SAFETY: the caller promises a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let mut state = lock();
    if name == "hold_uploads" {
        STREAMS_CHANGED.notify_all();
    }
    match &*name {
        "contexts" => state.retained.iter().sum::<u32>().into(),
        "graphs" => state.graphs.len() as u64,
        "sticky" => STICKY_ERRORS[0].swap(value as u32, SeqCst).into(),
        name => match state.settings.get_mut(name) {
            Some(setting) => std::mem::replace(setting, value),
            None => violation(format_args!("there is no setting {name}")),
        },
    }
}
