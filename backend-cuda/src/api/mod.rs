//! NVIDIA's driver library, `libcuda`: loading it, calling it, and turning its results into errors.
//!
//! cudarc supplies the bindings, but panics if the library or a function is missing. [`Api::load`]
//! therefore looks up every function first, and the rest of the crate calls only those, through
//! `call!`. Functions that only some drivers have are kept as pointers in [`Api`].

pub(crate) mod virtual_memory;

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{
    self, CUcontext, CUevent, CUfunction, CUgraph, CUgraphExec, CUgraphNode, CUmodule, CUresult,
};
use ebbtide_runtime_core::process::{Generation, NativeCall};
use ebbtide_runtime_core::{Error, ErrorKind, Result, ensure, error};

use self::virtual_memory::VirtualMemory;

/// Re-exports the functions that `call!` may name, and lists them for [`Api::load`] to look up.
macro_rules! required {
    ($($name:ident)*) => {
        pub(crate) use cudarc::driver::sys::{$($name),*};
        const REQUIRED: &[&str] = &[$(stringify!($name)),*];
    };
}

required! {
    cuInit cuDriverGetVersion cuGetErrorName cuGetErrorString cuThreadExchangeStreamCaptureMode
    cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute cuDeviceTotalMem_v2
    cuDeviceCanAccessPeer cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2
    cuCtxGetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxSynchronize cuCtxEnablePeerAccess
    cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost cuPointerGetAttribute
    cuMemcpyAsync cuMemsetD8Async cuMemsetD16Async cuMemsetD32Async cuMemsetD2D32Async
    cuStreamCreate cuStreamDestroy_v2 cuStreamGetCtx cuStreamWaitEvent cuStreamIsCapturing
    cuStreamEndCapture cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery
    cuModuleLoadDataEx cuModuleUnload cuModuleGetFunction
    cuFuncGetAttribute cuFuncSetAttribute cuLaunchKernel
    cuGraphCreate cuGraphDestroy cuGraphAddMemcpyNode cuGraphAddMemsetNode
    cuGraphInstantiateWithFlags cuGraphLaunch cuGraphExecDestroy
    cuGraphExecMemcpyNodeSetParams cuGraphExecMemsetNodeSetParams
}

/// Declares required functions that cudarc leaves out when it is built beside some toolkits.
macro_rules! declared {
    ($(fn $name:ident($($arg:ident: $type:ty),*);)*) => {
        const DECLARED: &[&str] = &[$(stringify!($name)),*];
        $(
            /// # Safety
            /// The arguments must be as `cuda.h` requires, and [`Api::load`] must have succeeded.
            #[allow(non_snake_case)]
            pub(crate) unsafe fn $name($($arg: $type),*) -> CUresult {
                type Function = unsafe extern "C" fn($($type),*) -> CUresult;
                static FOUND: OnceLock<Function> = OnceLock::new();
                // SAFETY: the caller promises valid arguments and a loaded library, and the symbol
                // is given the type that `cuda.h` declares.
                unsafe {
                    let find = || *sys::culib().get(stringify!($name)).expect("`load` found it");
                    FOUND.get_or_init(find)($($arg),*)
                }
            }
        )*
    };
}

declared! {
    fn cuEventElapsedTime(millis: *mut f32, start: CUevent, end: CUevent);
    fn cuGraphAddKernelNode_v2(
        out: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        launch: &KernelNode
    );
    fn cuGraphExecKernelNodeSetParams_v2(
        graph: CUgraphExec, node: CUgraphNode, launch: &KernelNode
    );
}

/// A launch in the layout of `CUDA_KERNEL_NODE_PARAMS_v2`. Plain launches use this struct too.
#[repr(C)]
pub(crate) struct KernelNode {
    pub(crate) function: CUfunction,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    /// Points to one pointer for each parameter, which points to that parameter's value.
    pub(crate) params: *mut *mut c_void,
    /// The fields `extra`, `kern` and `ctx`, which are always null here.
    pub(crate) unused: [usize; 3],
}

/// Calls a required function of the driver, and turns a failure into an [`Error`] that names it.
macro_rules! call {
    ($name:ident($($arg:expr),*)) => {
        $crate::api::check(stringify!($name), $crate::api::$name($($arg),*))
    };
}
pub(crate) use call;

/// CUDA 12.0, in the form of [`Api::version`].
const OLDEST_VERSION: u32 = 12_000;
const INSTALL: &str = "install NVIDIA's driver for CUDA 12 or later";

/// The functions that list a module's kernels and their parameters. They came with CUDA 12.4.
#[derive(Clone, Copy)]
pub(crate) struct Reflection {
    pub(crate) count: unsafe extern "C" fn(*mut c_uint, CUmodule) -> CUresult,
    pub(crate) functions: unsafe extern "C" fn(*mut CUfunction, c_uint, CUmodule) -> CUresult,
    pub(crate) name: unsafe extern "C" fn(*mut *const c_char, CUfunction) -> CUresult,
    pub(crate) param: unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> CUresult,
}

/// `cuCtxRecordEvent`, of CUDA 12.5, which records an event after all of a context's work.
pub(crate) type RecordContext = unsafe extern "C" fn(CUcontext, CUevent) -> CUresult;

/// A loaded driver: its version, and the functions that not every driver has.
#[derive(Clone, Copy)]
pub(crate) struct Api {
    /// 1,000 times the major version plus 10 times the minor: 12,040 for CUDA 12.4.
    pub(crate) version: u32,
    pub(crate) reflection: Option<Reflection>,
    pub(crate) virtual_memory: Option<VirtualMemory>,
    pub(crate) record_context: Option<RecordContext>,
}

impl Api {
    /// Loads and starts the driver, or fails as `Unavailable` with the reason. It may be called
    /// again.
    pub(crate) fn load() -> Result<Self> {
        /// The process that first loaded the driver. CUDA's state does not survive a fork.
        static LOADED_IN: OnceLock<Generation> = OnceLock::new();
        ensure!(
            LOADED_IN.get().is_none_or(|first| first.is_current()),
            Unavailable,
            "CUDA cannot be used in a child forked from a process that has used it; \
             start the child with spawn or exec"
        );
        let _call = NativeCall::begin()?;
        // SAFETY: this loads the system's CUDA driver, as every CUDA program does.
        let library = unsafe { sys::is_culib_present().then(|| sys::culib()) };
        let library =
            library.ok_or_else(|| error!(Unavailable, "libcuda was not found; {INSTALL}"))?;
        LOADED_IN.get_or_init(Generation::current);
        macro_rules! find {
            ($name:expr) => {
                // SAFETY: each symbol is given the type that `cuda.h` declares, or is never called.
                unsafe { library.get($name) }.ok().map(|symbol| *symbol)
            };
        }
        for &name in REQUIRED.iter().chain(DECLARED) {
            let found: Option<*const ()> = find!(name);
            ensure!(found.is_some(), Unavailable, "libcuda has no function {name}; {INSTALL}");
        }
        let mut version = 0;
        // SAFETY: the loop above has found both functions, and the first only writes `version`.
        unsafe { call!(cuDriverGetVersion(&raw mut version)).and_then(|()| call!(cuInit(0))) }
            .map_err(|cause| error!(Unavailable, "CUDA did not start: {cause}"))?;
        // The driver may have registered exit handlers just now, and our calls must end before
        // those run.
        NativeCall::precede_exit_handlers();
        let mut api = Self {
            version: version as u32,
            reflection: None,
            virtual_memory: None,
            record_context: None,
        };
        ensure!(
            api.version >= OLDEST_VERSION,
            Unavailable,
            "the driver is for {}; {INSTALL}",
            api.name()
        );
        let reflection = || {
            Some(Reflection {
                count: find!("cuModuleGetFunctionCount")?,
                functions: find!("cuModuleEnumerateFunctions")?,
                name: find!("cuFuncGetName")?,
                param: find!("cuFuncGetParamInfo")?,
            })
        };
        let virtual_memory = || {
            Some(VirtualMemory {
                granularity: find!("cuMemGetAllocationGranularity")?,
                reserve: find!("cuMemAddressReserve")?,
                unreserve: find!("cuMemAddressFree")?,
                create: find!("cuMemCreate")?,
                release: find!("cuMemRelease")?,
                map: find!("cuMemMap")?,
                unmap: find!("cuMemUnmap")?,
                set_access: find!("cuMemSetAccess")?,
            })
        };
        api.reflection = (api.version >= 12_040).then(reflection).flatten();
        api.virtual_memory = virtual_memory();
        if api.version >= 12_050 {
            api.record_context = find!("cuCtxRecordEvent");
        }
        Ok(api)
    }

    /// The version as users know it, such as `CUDA 12.4`.
    pub(crate) fn name(&self) -> String {
        format!("CUDA {}.{}", self.version / 1000, self.version % 1000 / 10)
    }
}

/// Turns the `result` of the driver's function `call` into an error, unless it is a success.
#[inline]
pub(crate) fn check(call: &str, result: CUresult) -> Result<()> {
    if result as u32 == CUresult::CUDA_SUCCESS as u32 { Ok(()) } else { Err(failed(call, result)) }
}

/// Whether `result` says that a call has conflicted with a stream capture by other code.
pub(crate) fn is_about_capture(result: CUresult) -> bool {
    (900..=908).contains(&(result as u32))
}

#[cold]
fn failed(call: &str, result: CUresult) -> Error {
    // The codes are matched by number, since a driver may be newer than cudarc's enum.
    let kind = match result as u32 {
        2 => ErrorKind::OutOfMemory,
        4 => ErrorKind::Cancelled,
        // The code is invalid or not for this GPU, or a symbol is not in it.
        200 | 209 | 218 | 221 | 222 | 300 | 302 | 303 | 500 => ErrorKind::Compile,
        // These errors are "sticky": after one, the context fails every later call.
        214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911 => {
            ErrorKind::DeviceLost
        }
        _ => ErrorKind::Driver,
    };
    let text = |describe: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = ptr::null();
        // SAFETY: the driver leaves `text` null, or points it to a string that lives for ever.
        unsafe {
            describe(result, &raw mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let name = text(cuGetErrorName).unwrap_or_else(|| format!("error {}", result as u32).into());
    let meaning = text(cuGetErrorString).map(|it| format!(" ({it})")).unwrap_or_default();
    let advice = match kind {
        ErrorKind::DeviceLost => "; CUDA cannot recover from this, so the process must restart",
        _ if is_about_capture(result) => "; other code began a graph capture during this work",
        _ => "",
    };
    Error::new(kind, format!("{call} failed with {name}{meaning}{advice}"))
}

/// A handle from the driver, such as a stream or an event. Unlike a bare pointer, it may cross
/// threads.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Raw<T>(pub(crate) *mut T);

// SAFETY: the driver's functions are thread-safe, and this crate never dereferences a handle.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: a shared reference gives only a copy of the handle, which any thread may use.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Raw<T> {}

impl<T> Raw<T> {
    /// Runs `create`, which writes a new handle through its argument, and returns that handle.
    pub(crate) fn make(create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<Self> {
        let mut handle = ptr::null_mut();
        create(&raw mut handle).map(|()| Self(handle))
    }

    /// The handle that other code has passed to us as an integer.
    pub(crate) fn from_number(handle: u64) -> Self {
        Self(ptr::with_exposed_provenance_mut(handle as usize))
    }

    /// The handle as an integer, to pass to other code.
    pub(crate) fn number(self) -> u64 {
        self.0.expose_provenance() as u64
    }
}
