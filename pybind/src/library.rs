//! `Client.library_call`: kernels whose body is a Python callable or a C function that hands its
//! work to a native library.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;

use ebbtide::{BoxError, ForeignException, LibraryArg, LibraryCall};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::callback::callable;
use crate::client::Client;
use crate::error::{NOT_RUN, run_call};
use crate::garbage::DeferredRef;
use crate::interpreter::{attach, call_python, unless_exiting};
use crate::kernel::Kernel;
use crate::sizes::BoundedList;
use crate::source::Options;
use crate::{Any, dtype};

/// The C form of a library call's function. It returns 0 for success.
type CFunction =
    unsafe extern "C" fn(stream: *mut c_void, size: usize, args: *const *mut c_void) -> c_int;

#[pymethods]
impl Client {
    /// Makes a kernel that calls `function` once for each launch, so that it can use a native
    /// library such as cuBLAS or OpenBLAS. `params` are in the form of `Kernel.params`, and `access`
    /// and `allow_overlap` are as for `kernel`.
    ///
    /// A Python callable is called as `function(call, *args)`, with a `LibraryCall`, a
    /// `LibraryArray` for each array and a number for each scalar. What it returns is kept until
    /// its work has ended. A ctypes function or a Numba `cfunc` is called without the interpreter,
    /// as `int function(void *stream, size_t size, void **args)`, and returns 0 for success.
    ///
    /// On the CPU the function does the work. On a GPU it queues the work on `call.stream`. Nothing
    /// checks that work, which can corrupt memory as any native code can.
    #[pyo3(signature = (function, params, *, name=None, access=None, allow_overlap=false))]
    fn library_call<'py>(
        slf: &Bound<'py, Self>,
        function: Any<'_, 'py>,
        params: BoundedList<String>,
        name: Option<&str>,
        access: Option<BTreeMap<usize, String>>,
        allow_overlap: bool,
    ) -> PyResult<Kernel> {
        let py = slf.py();
        let options = Options {
            entry: None,
            constants: None,
            flags: None,
            params: Some(params),
            access,
            allow_overlap,
        };
        let params = options.params(py)?.unwrap_or_default();
        let failed_calls = &slf.get().failed_calls;
        let library = call_python!(
            py,
            "ebbtide._libraries".Library(callable(function)?, name, failed_calls)
        )?;
        let name: String = library.getattr("name")?.extract()?;
        let address: Option<usize> = library.getattr("address")?.extract()?;
        let owner = DeferredRef::shared(library);
        let library = owner.clone();
        let body = move |call: &mut LibraryCall| match address {
            // SAFETY: `Library` has refused a null address, and keeps the function alive. The
            // program answers for its signature. See Note [Trusted kernels] in `source`.
            Some(address) => unsafe { call_c(address, call) },
            None => {
                let called = attach(|py| {
                    call_callable(library.get().bind(py), call).map_err(|error| error.to_string())
                });
                // Three things can fail: attaching, our own conversions, and the program's function.
                Ok(called.ok_or(NOT_RUN)???)
            }
        };
        // SAFETY: the program answers for what its function does. See Note [Trusted kernels].
        let source = unsafe { ebbtide::Source::library_call(&name, &params, body) };
        Kernel::of_source(slf, options.apply(py, source)?, Some(owner))
    }
}

/// Calls the C function at `address`.
///
/// # Safety
/// The function must be a [`CFunction`] that is sound for `call`.
unsafe fn call_c(address: usize, call: &LibraryCall) -> Result<(), BoxError> {
    // A range of a buffer is passed as a pointer to the three fields of a `VkDescriptorBufferInfo`.
    let range = |arg: &LibraryArg| match *arg {
        LibraryArg::Buffer { handle, offset, bytes } => [handle, offset, bytes],
        _ => [0; 3],
    };
    let ranges: Vec<_> = call.args.iter().map(range).collect();
    let pointers = call.args.iter().zip(&ranges).map(|(arg, range)| match arg {
        LibraryArg::Memory { address, .. } => ptr::with_exposed_provenance_mut(*address),
        LibraryArg::Scalar(value) => value.bytes().as_ptr().cast_mut().cast(),
        _ => range.as_ptr().cast_mut().cast(),
    });
    let pointers: Vec<*mut c_void> = pointers.collect();
    let stream = ptr::with_exposed_provenance_mut(call.stream as usize);
    let mut status = 0;
    // SAFETY: the caller vouches for the function, and the pointers are valid during the call.
    let mut run = || unsafe {
        let function =
            std::mem::transmute::<*const (), CFunction>(ptr::with_exposed_provenance(address));
        status = function(stream, call.size as usize, pointers.as_ptr());
    };
    // A ctypes function may be written in Python, and so may attach.
    unless_exiting(&mut run).ok_or(NOT_RUN)?;
    if status == 0 { Ok(()) } else { Err(format!("it returned the status {status}").into()) }
}

/// Calls the callable of `library`, a `Library` of `_libraries.py`. The inner error is an exception
/// of the program's function.
fn call_callable(
    library: Any<'_, '_>,
    call: &mut LibraryCall,
) -> PyResult<Result<(), ForeignException>> {
    let py = library.py();
    let convert = |arg: &LibraryArg| match *arg {
        LibraryArg::Memory { address, bytes } => {
            call_python!(py, "ebbtide._libraries".LibraryArray(bytes, address))
        }
        LibraryArg::Buffer { handle, offset, bytes } => {
            call_python!(py, "ebbtide._libraries".LibraryArray(bytes, py.None(), handle, offset))
        }
        LibraryArg::Scalar(value) => {
            let dtype = dtype::to_numpy(py, value.dtype())?;
            call_python!(py, "ebbtide._libraries".number(PyBytes::new(py, value.bytes()), dtype))
        }
        _ => Ok(py.None().into_bound(py)),
    };
    let args = call.args.iter().map(convert).collect::<PyResult<Vec<_>>>()?;
    let made = library.call_method1("prepare", (call.device, call.stream, call.size, args))?;
    let outcome = run_call(&made)?;
    if outcome.is_err() {
        library.setattr("last_failure", &made)?;
    }
    let result = made.getattr("result")?;
    if !result.is_none() {
        call.keep(DeferredRef::new(result));
    }
    Ok(outcome)
}
