//! The driver's library: loading it without a panic, and its results as errors.

pub(crate) mod virtual_memory;

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{
    self, CUfunction, CUgraph, CUgraphExec, CUgraphNode, CUmodule, CUresult,
};
use ebbtide_runtime_core::process::{Generation, NativeCall};
use ebbtide_runtime_core::{Error, ErrorKind, Result, ensure, error};

use self::virtual_memory::VirtualMemory;

/// cudarc panics on a missing function, so `call!` takes only these, and `load` looks each one up.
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
    cuStreamCreate cuStreamDestroy_v2 cuStreamGetCtx cuStreamWaitEvent
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery
    cuModuleLoadDataEx cuModuleUnload cuModuleGetFunction
    cuFuncGetAttribute cuFuncSetAttribute cuLaunchKernel
    cuGraphCreate cuGraphDestroy cuGraphAddMemcpyNode cuGraphAddMemsetNode
    cuGraphInstantiateWithFlags cuGraphLaunch cuGraphExecDestroy
    cuGraphExecMemcpyNodeSetParams cuGraphExecMemsetNodeSetParams
}

/// Required functions that cudarc leaves out when it is built beside a toolkit of CUDA 11.
macro_rules! declared {
    ($(fn $name:ident($($arg:ident: $type:ty),*);)*) => {
        const DECLARED: &[&str] = &[$(stringify!($name)),*];
        $(
            /// # Safety
            /// See `cuda.h`. An [`Api`] has been loaded.
            #[allow(non_snake_case)]
            pub(crate) unsafe fn $name($($arg: $type),*) -> CUresult {
                static FOUND: OnceLock<unsafe extern "C" fn($($type),*) -> CUresult> = OnceLock::new();
                // SAFETY: the caller's promise, and this is the type that `cuda.h` declares.
                unsafe {
                    let find = || *sys::culib().get(stringify!($name)).expect("`load` found it");
                    FOUND.get_or_init(find)($($arg),*)
                }
            }
        )*
    };
}

declared! {
    fn cuGraphAddKernelNode_v2(
        out: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        launch: &KernelNode
    );
    fn cuGraphExecKernelNodeSetParams_v2(graph: CUgraphExec, node: CUgraphNode, launch: &KernelNode);
}

/// A launch as the driver takes it: `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(crate) struct KernelNode {
    pub(crate) function: CUfunction,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    pub(crate) params: *mut *mut c_void,
    /// `extra`, `kern` and `ctx`, which are null.
    pub(crate) unused: [usize; 3],
}

/// Calls a required function, and turns its result into ours.
macro_rules! call {
    ($name:ident($($arg:expr),*)) => {
        $crate::api::check(stringify!($name), $crate::api::$name($($arg),*))
    };
}
pub(crate) use call;

const OLDEST_VERSION: u32 = 12_000;
const INSTALL: &str = "install NVIDIA's driver for CUDA 12 or later";

/// The functions that describe a module, which came with CUDA 12.4.
#[derive(Clone, Copy)]
pub(crate) struct Reflection {
    pub(crate) count: unsafe extern "C" fn(*mut c_uint, CUmodule) -> CUresult,
    pub(crate) functions: unsafe extern "C" fn(*mut CUfunction, c_uint, CUmodule) -> CUresult,
    pub(crate) name: unsafe extern "C" fn(*mut *const c_char, CUfunction) -> CUresult,
    pub(crate) param: unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> CUresult,
}

/// What differs between versions of the driver.
#[derive(Clone, Copy)]
pub(crate) struct Api {
    /// 1,000 times the major version and 10 times the minor.
    pub(crate) version: u32,
    pub(crate) reflection: Option<Reflection>,
    pub(crate) virtual_memory: Option<VirtualMemory>,
}

impl Api {
    pub(crate) fn load() -> Result<Self> {
        /// The process that first loaded the driver.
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
                // SAFETY: each is given the type that `cuda.h` declares, or is never called.
                unsafe { library.get($name) }.ok().map(|symbol| *symbol)
            };
        }
        for &name in REQUIRED.iter().chain(DECLARED) {
            let found: Option<*const ()> = find!(name);
            ensure!(found.is_some(), Unavailable, "libcuda has no function {name}; {INSTALL}");
        }
        let mut version = 0;
        // SAFETY: the functions exist, and get what they ask for.
        unsafe { call!(cuDriverGetVersion(&raw mut version)).and_then(|()| call!(cuInit(0))) }
            .map_err(|cause| error!(Unavailable, "CUDA did not start: {cause}"))?;
        NativeCall::precede_exit_handlers();
        let mut api = Self { version: version as u32, reflection: None, virtual_memory: None };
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
        Ok(api)
    }

    pub(crate) fn name(&self) -> String {
        format!("CUDA {}.{}", self.version / 1000, self.version % 1000 / 10)
    }
}

#[inline]
pub(crate) fn check(call: &str, result: CUresult) -> Result<()> {
    if result as u32 == CUresult::CUDA_SUCCESS as u32 { Ok(()) } else { Err(failed(call, result)) }
}

#[cold]
fn failed(call: &str, result: CUresult) -> Error {
    // By number, since a driver may be newer than the bindings.
    let kind = match result as u32 {
        2 => ErrorKind::OutOfMemory,
        4 => ErrorKind::Cancelled,
        200 | 209 | 218 | 221 | 222 | 300 | 302 | 303 | 500 => ErrorKind::Compile,
        // These are sticky: the context fails every later call.
        214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911 => {
            ErrorKind::DeviceLost
        }
        _ => ErrorKind::Driver,
    };
    let text = |describe: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = ptr::null();
        // SAFETY: the driver leaves null, or a string that lives for ever.
        unsafe {
            describe(result, &raw mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let name = text(cuGetErrorName).unwrap_or_else(|| format!("error {}", result as u32).into());
    let meaning = text(cuGetErrorString).map(|it| format!(" ({it})")).unwrap_or_default();
    let advice = match kind {
        ErrorKind::DeviceLost => "; CUDA cannot recover from this, so the process must restart",
        _ => "",
    };
    Error::new(kind, format!("{call} failed with {name}{meaning}{advice}"))
}

/// A handle of the driver's, which any thread may use.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Raw<T>(pub(crate) *mut T);

// SAFETY: the driver's functions are thread-safe, and we never follow the pointer.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Raw<T> {}

impl<T> Raw<T> {
    /// The handle that `create` writes.
    pub(crate) fn make(create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<Self> {
        let mut handle = ptr::null_mut();
        create(&raw mut handle).map(|()| Self(handle))
    }

    pub(crate) fn from_number(handle: u64) -> Self {
        Self(ptr::with_exposed_provenance_mut(handle as usize))
    }

    pub(crate) fn number(self) -> u64 {
        self.0.expose_provenance() as u64
    }
}
