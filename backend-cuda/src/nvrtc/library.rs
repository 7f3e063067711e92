//! NVRTC's functions. We open it ourselves, since cudarc looks only on the loader's path.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::ptr;

use ebbtide_runtime_core::process::keeping_float_mode;
use ebbtide_runtime_core::process::{self, NativeCall};
use ebbtide_runtime_core::{Error, Result, catch_panic, check_interrupt, ensure, error};

use super::find;

/// The most of the compiler's output that an error quotes.
const MAX_LOG: usize = 16 << 10;

type Program = *mut c_void;
type Text = *const c_char;
type Flow = extern "C" fn(*mut c_void, *mut c_void) -> c_int;
/// The size of one of a program's outputs, and the output.
type Getters = (
    unsafe extern "C" fn(Program, *mut usize) -> c_int,
    unsafe extern "C" fn(Program, *mut u8) -> c_int,
);

pub(super) struct Library {
    pub(super) version: (u32, u32),
    /// Where it was loaded from, if that is known.
    pub(super) file: Option<PathBuf>,
    pub(super) architectures: Vec<u32>,
    create:
        unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    add_name: unsafe extern "C" fn(Program, Text) -> c_int,
    lowered_name: unsafe extern "C" fn(Program, Text, *mut Text) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, *const Text) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> Text,
    /// Since NVRTC 12.8.
    set_flow: Option<unsafe extern "C" fn(Program, Flow, *mut c_void) -> c_int>,
    log: Getters,
    ptx: Getters,
    cubin: Getters,
}

/// What one run of the compiler made.
pub(super) struct Output {
    /// With its terminator.
    pub(super) ptx: Vec<u8>,
    /// Empty for a virtual architecture.
    pub(super) cubin: Vec<u8>,
    /// The mangled name of each expression.
    pub(super) names: Vec<String>,
}

fn open(path: &Path) -> Result<ManuallyDrop<libloading::Library>, String> {
    // SAFETY: it is NVIDIA's library, from a place that the user or the system controls.
    let loaded = keeping_float_mode(|| unsafe { libloading::Library::new(path) });
    let library = loaded.map_err(|cause| {
        std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string)
    })?;
    // It has exit handlers and threads of its own, so it is never unloaded.
    Ok(ManuallyDrop::new(library))
}

/// The library that `function` is in.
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
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        find::companions(path).iter().for_each(|companion| _ = open(companion));
        let library = open(path)?;
        NativeCall::note_use();
        macro_rules! get {
            ($name:literal) => {
                // SAFETY: each is given the type that `nvrtc.h` declares.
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
            set_flow: get!("nvrtcSetFlowCallback").ok(),
            log: (get!("nvrtcGetProgramLogSize")?, get!("nvrtcGetProgramLog")?),
            ptx: (get!("nvrtcGetPTXSize")?, get!("nvrtcGetPTX")?),
            cubin: (get!("nvrtcGetCUBINSize")?, get!("nvrtcGetCUBIN")?),
        };
        // SAFETY: it is NVRTC's, and `open` never unloads a library.
        #[cfg(target_os = "linux")]
        unsafe {
            super::signals::disarm(version as _);
        }
        let mut architectures = 0;
        // SAFETY: each writes only what it is pointed to, and the list has the room it asked for.
        unsafe {
            version(&raw mut this.version.0, &raw mut this.version.1);
            count(&raw mut architectures);
            this.architectures.resize(architectures as usize, 0);
            list(this.architectures.as_mut_ptr());
        }
        Ok(this)
    }

    fn check(&self, status: c_int) -> Result<()> {
        // SAFETY: it returns a string that lives for ever, for any number.
        let name = unsafe { CStr::from_ptr((self.describe)(status)) };
        ensure!(status == 0, Compile, "NVRTC failed with {}", name.to_string_lossy());
        Ok(())
    }

    /// Compiles `code`, and mangles `expressions`.
    pub(super) fn run(
        &self,
        code: &str,
        options: &[String],
        expressions: &[String],
    ) -> Result<Output> {
        struct Owned<'a>(&'a Library, Program);
        impl Drop for Owned<'_> {
            fn drop(&mut self) {
                // SAFETY: it is ours, or null.
                unsafe { (self.0.destroy)(&raw mut self.1) };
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
        let watch = Watch::default();
        let mut owned = Owned(self, ptr::null_mut());
        // SAFETY: every string and the watch outlive the program, each output has the room that
        // NVRTC asked for, and a mangled name is copied while the program lives.
        unsafe {
            self.check((self.create)(
                &raw mut owned.1,
                code.as_ptr(),
                c"kernel.cu".as_ptr(),
                0,
                ptr::null(),
                ptr::null(),
            ))?;
            let program = owned.1;
            expressions
                .iter()
                .try_for_each(|it| self.check((self.add_name)(program, it.as_ptr())))?;
            if let Some(set_flow) = self.set_flow {
                self.check(set_flow(
                    program,
                    should_cancel,
                    ptr::from_ref(&watch).cast_mut().cast(),
                ))?;
            }
            let status = (self.compile)(program, options.len() as c_int, options.as_ptr());
            NativeCall::note_use();
            watch.0.get().cloned().map_or(Ok(()), Err)?;
            let output = |(size, get): Getters| {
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

/// Why a compilation is to be cancelled. NVRTC needs the answer to stay the same from then on.
#[derive(Default)]
struct Watch(std::sync::OnceLock<Error>);

extern "C" fn should_cancel(watch: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: `run` passes a watch that outlives the compilation.
    let Watch(reason) = unsafe { &*watch.cast::<Watch>() };
    NativeCall::note_use();
    let asked = catch_panic(check_interrupt)
        .unwrap_or_else(|panic| Err(error!(Interrupted, "the interrupt hook panicked: {panic}")));
    let exiting = process::is_exiting().then(|| error!(Cancelled, "the process is exiting"));
    if let Some(cause) = asked.err().or(exiting) {
        reason.get_or_init(|| cause);
    }
    reason.get().is_some().into()
}
