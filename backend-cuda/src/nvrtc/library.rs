//! NVRTC's C functions, and one run of the compiler.
//!
//! This module opens the library itself, since cudarc would look for it only on the loader's path.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::ptr;

use ebbtide_runtime_core::process::{self, NativeCall, keeping_float_mode};
use ebbtide_runtime_core::{Error, Result, catch_panic, check_interrupt, ensure, error};

use super::find;

/// The most bytes of the compiler's log that an error quotes.
const MAX_LOG: usize = 16 << 10;

/// `nvrtcProgram`.
type Program = *mut c_void;
type Text = *const c_char;
/// What NVRTC calls between the phases of a compilation. A result of 1 cancels it.
type CancelCallback = extern "C" fn(*mut c_void, *mut c_void) -> c_int;
/// The two functions that read one of a program's outputs: one tells its size, and one copies it.
#[derive(Clone, Copy)]
struct OutputGetters {
    size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    get: unsafe extern "C" fn(Program, *mut u8) -> c_int,
}

/// A loaded NVRTC. It stays loaded when this is dropped.
pub(super) struct Library {
    /// The major and the minor version.
    pub(super) version: (u32, u32),
    /// The file that the library was loaded from, if that is known.
    pub(super) file: Option<PathBuf>,
    /// The compute capabilities that it can compile for.
    pub(super) architectures: Vec<u32>,
    create:
        unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    add_name: unsafe extern "C" fn(Program, Text) -> c_int,
    lowered_name: unsafe extern "C" fn(Program, Text, *mut Text) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, *const Text) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> Text,
    /// `nvrtcSetFlowCallback`, which came with NVRTC 12.8.
    set_cancel_callback:
        Option<unsafe extern "C" fn(Program, CancelCallback, *mut c_void) -> c_int>,
    log: OutputGetters,
    ptx: OutputGetters,
    cubin: OutputGetters,
}

/// What one run of the compiler made.
pub(super) struct Output {
    /// The PTX, with its final zero byte.
    pub(super) ptx: Vec<u8>,
    /// The machine code. It is empty for a virtual architecture, such as `compute_90`.
    pub(super) cubin: Vec<u8>,
    /// The mangled name of each of the expressions that [`Library::run`] was given.
    pub(super) names: Vec<String>,
}

fn open(path: &Path) -> Result<ManuallyDrop<libloading::Library>, String> {
    // SAFETY: loading runs the library's initialisers. It is NVIDIA's library, from a place that
    // the user or the system controls.
    let loaded = keeping_float_mode(|| unsafe { libloading::Library::new(path) });
    let library = loaded.map_err(|cause| {
        std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string)
    })?;
    // NVRTC has exit handlers and threads of its own, so it is never unloaded.
    Ok(ManuallyDrop::new(library))
}

/// The file of the loaded library that `function` is in.
#[cfg(target_os = "linux")]
fn file_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, and a name lives as long as its library.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &raw mut found) != 0 && !found.dli_fname.is_null()).then_some(())?;
        CStr::from_ptr(found.dli_fname).to_str().ok().map(PathBuf::from)
    }
}

#[cfg(not(target_os = "linux"))]
fn file_of(_function: *const c_void) -> Option<PathBuf> {
    None
}

impl Library {
    /// Loads the NVRTC at `path`. An error is a reason for the list of the libraries that were
    /// refused.
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        find::builtins(path).iter().for_each(|builtins| _ = open(builtins));
        let library = open(path)?;
        NativeCall::note_use();
        macro_rules! get {
            ($name:literal) => {
                // SAFETY: each symbol is given the type that `nvrtc.h` declares.
                unsafe { library.get($name) }
                    .map(|symbol| *symbol)
                    .map_err(|_| concat!("it has no ", $name))
            };
        }
        let version: unsafe extern "C" fn(*mut u32, *mut u32) -> c_int = get!("nvrtcVersion")?;
        let count: unsafe extern "C" fn(*mut u32) -> c_int = get!("nvrtcGetNumSupportedArchs")?;
        let list: unsafe extern "C" fn(*mut u32) -> c_int = get!("nvrtcGetSupportedArchs")?;
        let mut this = Self {
            version: (0, 0),
            file: file_of(version as _).or_else(|| Some(path.to_owned())),
            architectures: Vec::new(),
            create: get!("nvrtcCreateProgram")?,
            destroy: get!("nvrtcDestroyProgram")?,
            add_name: get!("nvrtcAddNameExpression")?,
            lowered_name: get!("nvrtcGetLoweredName")?,
            compile: get!("nvrtcCompileProgram")?,
            describe: get!("nvrtcGetErrorString")?,
            set_cancel_callback: get!("nvrtcSetFlowCallback").ok(),
            log: OutputGetters {
                size: get!("nvrtcGetProgramLogSize")?,
                get: get!("nvrtcGetProgramLog")?,
            },
            ptx: OutputGetters { size: get!("nvrtcGetPTXSize")?, get: get!("nvrtcGetPTX")? },
            cubin: OutputGetters { size: get!("nvrtcGetCUBINSize")?, get: get!("nvrtcGetCUBIN")? },
        };
        let mut architectures = 0;
        // SAFETY: each call writes only what it is pointed to, and the list has room for as many
        // architectures as NVRTC has just counted.
        unsafe {
            version(&raw mut this.version.0, &raw mut this.version.1);
            count(&raw mut architectures);
            this.architectures.resize(architectures as usize, 0);
            list(this.architectures.as_mut_ptr());
        }
        Ok(this)
    }

    /// An address in the library's code, from which the loader can tell where the library lies.
    #[cfg(all(target_os = "linux", not(ebbtide_loom)))]
    pub(super) fn code_address(&self) -> *const c_void {
        self.compile as _
    }

    fn check(&self, status: c_int) -> Result<()> {
        // SAFETY: for any status, NVRTC returns a string that lives for ever.
        let name = unsafe { CStr::from_ptr((self.describe)(status)) };
        ensure!(status == 0, Compile, "NVRTC failed with {}", name.to_string_lossy());
        Ok(())
    }

    /// Compiles `code`, and asks for the mangled name of each of `expressions`, which are C++ such
    /// as `&kernel<float>`. A failure has the compiler's log.
    pub(super) fn run(
        &self,
        code: &str,
        options: &[String],
        expressions: &[String],
    ) -> Result<Output> {
        struct OwnedProgram<'a> {
            library: &'a Library,
            program: Program,
        }
        impl Drop for OwnedProgram<'_> {
            fn drop(&mut self) {
                // SAFETY: this value owns the program, which is null if creating it failed.
                unsafe { (self.library.destroy)(&raw mut self.program) };
            }
        }
        let terminate = |text: &str| {
            CString::new(text)
                .map_err(|_| error!(Compile, "the source or a flag has a zero byte in it"))
        };
        let all =
            |texts: &[String]| texts.iter().map(|text| terminate(text)).collect::<Result<Vec<_>>>();
        let code = terminate(code)?;
        let options = all(options)?;
        let expressions = all(expressions)?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        let _call = NativeCall::begin_long()?;
        let cancellation = Cancellation::default();
        let mut owned = OwnedProgram { library: self, program: ptr::null_mut() };
        // SAFETY: every string and `cancellation` outlive the program, each output has the room
        // that NVRTC asked for, and a mangled name is copied while the program lives.
        unsafe {
            self.check((self.create)(
                &raw mut owned.program,
                code.as_ptr(),
                c"kernel.cu".as_ptr(),
                0,
                ptr::null(),
                ptr::null(),
            ))?;
            let program = owned.program;
            expressions
                .iter()
                .try_for_each(|it| self.check((self.add_name)(program, it.as_ptr())))?;
            if let Some(set_cancel_callback) = self.set_cancel_callback {
                self.check(set_cancel_callback(
                    program,
                    should_cancel,
                    ptr::from_ref(&cancellation).cast_mut().cast(),
                ))?;
            }
            let status = (self.compile)(program, options.len() as c_int, options.as_ptr());
            NativeCall::note_use();
            cancellation.0.get().cloned().map_or(Ok(()), Err)?;
            let output = |OutputGetters { size, get }| {
                let mut len = 0;
                self.check(size(program, &raw mut len))?;
                let mut bytes = vec![0; len];
                self.check(if len == 0 { 0 } else { get(program, bytes.as_mut_ptr()) })
                    .map(|()| bytes)
            };
            if let Err(cause) = self.check(status) {
                let log = output(self.log)?;
                let log = String::from_utf8_lossy(&log[..log.len().min(MAX_LOG)]);
                return Err(error!(Compile, "{cause}:\n{}", log.trim_end_matches(['\0', '\n'])));
            }
            let name = |expression: &CString| {
                let mut name = ptr::null();
                self.check((self.lowered_name)(program, expression.as_ptr(), &raw mut name))?;
                Ok(CStr::from_ptr(name).to_string_lossy().into_owned())
            };
            let names = expressions.iter().map(name).collect::<Result<_>>()?;
            Ok(Output { ptx: output(self.ptx)?, cubin: output(self.cubin)?, names })
        }
    }
}

/// Why a compilation is to be cancelled, once it is. The reason is kept because NVRTC needs the
/// callback's answer to stay the same from then on.
#[derive(Default)]
struct Cancellation(std::sync::OnceLock<Error>);

/// The [`CancelCallback`]. It cancels when the caller has been interrupted or the process is
/// exiting.
extern "C" fn should_cancel(cancellation: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: `run` passes a pointer to a `Cancellation` that outlives the compilation.
    let Cancellation(reason) = unsafe { &*cancellation.cast::<Cancellation>() };
    // NVRTC registers exit handlers as it first uses each of its parts, so our wait at exit has to
    // be put ahead of them again.
    NativeCall::note_use();
    let interrupt = catch_panic(check_interrupt)
        .unwrap_or_else(|panic| Err(error!(Interrupted, "the interrupt hook panicked: {panic}")));
    let exiting = process::is_exiting().then(|| error!(Cancelled, "the process is exiting"));
    if let Some(cause) = interrupt.err().or(exiting) {
        reason.get_or_init(|| cause);
    }
    reason.get().is_some().into()
}
