//! CUDA as a target of the conformance suite, and the helpers that all the CUDA tests share.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys;
use ebbtide::{
    Client, ClientBuilder, Grid, LibraryArg, LibraryCall, MemoryKind, Result, Source, Stream,
};
use ebbtide_testkit::conformance::{CallsLibraries, Losable, Target};
use ebbtide_testkit::{Gate, TIMEOUT, eventually, release_soon};

pub(crate) const ONE_THREAD: Grid = Grid::Blocks { grid: [1; 3], block: [1; 3], shared_bytes: 0 };

type Control = unsafe extern "C" fn(*const c_char, u64) -> u64;

/// The function that changes the stand-in's settings, or none on a real driver.
fn control() -> Option<Control> {
    // SAFETY: `Control` is the type with which the stand-in defines this symbol.
    unsafe { sys::culib().get("ebbtide_stand_in") }.ok().map(|symbol| *symbol)
}

/// Changes a setting or a count of the stand-in, and returns its old value. So `set(count, 0)`
/// reads a count and resets it. `testkit/cuda/README.md` lists the names.
pub(crate) fn set(name: &CStr, value: u64) -> u64 {
    // SAFETY: the function needs only that `name` is a C string.
    unsafe { control().expect("this test needs the stand-in")(name.as_ptr(), value) }
}

/// Changes a setting of the stand-in until the result is dropped.
pub(crate) fn setting(name: &'static CStr, value: u64) -> impl Send {
    let old = set(name, value);
    ebbtide_testkit::on_drop(move || _ = set(name, old))
}

/// The kernel `entry` of the CUDA C++ `code`, which is one of the tests' own.
pub(crate) fn source(code: &str, entry: &str) -> Source {
    // SAFETY: the tests launch each kernel with arrays of the sizes that it indexes.
    unsafe { Source::cuda(code) }.entry(entry)
}

#[derive(Default)]
pub(crate) struct Cuda;

impl Target for Cuda {
    fn builder(&self) -> ClientBuilder {
        // A real context takes most of a second to make, so one is kept between tests.
        static KEPT: OnceLock<Client> = OnceLock::new();
        let builder = || Client::builder().platform("cuda");
        if control().is_none() {
            let kept = KEPT.get_or_init(|| builder().build().unwrap());
            // The driver loads its own kernels for fills and copies at their first use, which could
            // wait for a test's stalled stream. So use them now.
            let x = kept.zeros::<u32>([1024]).unwrap();
            kept.current_stream().and_then(|it| it.fill(&x, 1u32)).unwrap();
            x.copy_to(x.memory()).and_then(|it| it.to_vec::<u32>()).unwrap();
        }
        builder()
    }

    fn add(&self) -> Source {
        source(include_str!("suite.cu"), "add")
    }

    fn increase(&self) -> Source {
        source(include_str!("suite.cu"), "increase")
    }

    /// Stalls `stream` with a kernel that runs until the host sets a flag in pinned memory.
    fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>> {
        let flag = stream.with_memory(MemoryKind::PinnedHost)?.put([0u32], [1])?;
        let export = flag.export()?;
        let stall = stream.client().kernel(source(include_str!("suite.cu"), "stall"))?;
        stream.launch(&stall, ONE_THREAD, &flag)?;
        Ok(release_soon(move || {
            let flag = std::ptr::with_exposed_provenance_mut(export.address());
            // SAFETY: the export keeps the word mapped, and the kernel only loads it.
            unsafe { AtomicU32::from_ptr(flag) }.store(1, Ordering::SeqCst);
        }))
    }

    /// The stand-in looks for leaks when a context is released, so this waits until all have been.
    fn verify(&self) {
        if control().is_some() {
            eventually("every context is released", || set(c"contexts", 0) == 0);
        }
    }
}

impl Losable for Cuda {
    fn lose(&self) {
        set(c"sticky", sys::CUresult::CUDA_ERROR_ILLEGAL_ADDRESS as u64);
    }
}

/// Runs `body` on a stream of a fresh client, and checks that nothing is left.
pub(crate) fn on_cuda(body: impl FnOnce(&Client, &Stream) -> Result<()>) -> Result<()> {
    let client = Cuda.builder().build()?;
    body(&client, &client.stream()?)?;
    client.close(TIMEOUT)?;
    drop(client);
    Cuda.verify();
    Ok(())
}

/// Calls a function of the driver, as other code in the process would, and requires success.
macro_rules! cu {
    ($name:ident($($arg:expr),*)) => {
        // SAFETY: the tests pass live handles, and memory of the size that they name.
        unsafe { cudarc::driver::sys::$name($($arg),*) }.result().unwrap()
    };
}
pub(crate) use cu;

impl CallsLibraries for Cuda {
    const QUEUES_WORK: bool = true;

    /// The function makes no context current, so it works only if the backend has.
    fn native_copy(_: &Client) -> Result<impl Fn(&LibraryCall) + Send + Sync + 'static> {
        Ok(|call: &LibraryCall| {
            let [
                LibraryArg::Memory { address: src, bytes },
                LibraryArg::Memory { address: dst, .. },
                ..,
            ] = call.args[..]
            else {
                panic!("{call:?} has no addresses")
            };
            cu!(cuMemcpyAsync(
                dst as u64,
                src as u64,
                bytes as usize,
                call.stream as sys::CUstream
            ));
        })
    }
}

/// Makes the primary context of `device` current, as other CUDA code would, until the result is
/// dropped.
pub(crate) fn enter(device: i32) -> impl Sized {
    let mut context = std::ptr::null_mut();
    cu!(cuInit(0));
    cu!(cuDevicePrimaryCtxRetain(&raw mut context, device));
    cu!(cuCtxPushCurrent_v2(context));
    ebbtide_testkit::on_drop(move || {
        cu!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut()));
        cu!(cuDevicePrimaryCtxRelease_v2(device));
    })
}

/// Creates a stream in the current context, as other CUDA code would.
pub(crate) fn foreign_stream() -> sys::CUstream {
    let mut stream = std::ptr::null_mut();
    cu!(cuStreamCreate(&raw mut stream, 1));
    stream
}

/// Queues `work` on `stream` as a host function, as other CUDA code would.
pub(crate) fn queue_host_function(stream: sys::CUstream, work: impl FnOnce() + Send + 'static) {
    type Work = Box<dyn FnOnce() + Send>;

    /// # Safety
    /// `work` must be a leaked `Box<Work>`.
    unsafe extern "C" fn run(work: *mut c_void) {
        // SAFETY: the caller promises such a box, and the driver calls this once.
        let work = unsafe { Box::from_raw(work.cast::<Work>()) };
        work();
    }

    let work = Box::into_raw(Box::new(Box::new(work) as Work));
    cu!(cuLaunchHostFunc(stream, Some(run), work.cast()));
}

/// Makes the stand-in an architecture that NVRTC knows, until the result is dropped, so that its
/// kernels are cubins as they are on a real GPU. It runs those only if built with `-lineinfo`.
pub(crate) fn with_cubins() -> impl Sized {
    control().map(|_| setting(c"capability", 90))
}

/// Stalls `stream` until the result is dropped, or for a few seconds in case a call of the driver
/// waits for it. Unlike [`Target::occupy`], it leaves no export to release and no kernel to unload.
pub(crate) fn stall_natively(stream: sys::CUstream) -> Box<dyn Send> {
    let gate = Gate::default();
    queue_host_function(stream, gate.pass());
    release_soon(move || drop(gate))
}
