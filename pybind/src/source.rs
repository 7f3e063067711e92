//! Turning a kernel's code, or a ctypes or Numba function, into the facade's `Source`.
//! `Client.kernel` loads the result at once, and `ebbtide.Source` keeps it for a graph to compile.
//!
//! Note [Trusted kernels]: the facade's ways to load native code and to describe its parameters and
//! accesses are `unsafe`, because nothing can check them. Python has no `unsafe`. As with `ctypes`,
//! a program that passes such code answers for the code and for what it says about it, and the
//! package's documentation says so.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::Arc;

use ebbtide::{Access, CFunction, GraphKernel, Param};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::constants::Constants;
use crate::dtype;
use crate::error::{OrRaise, invalid};
use crate::garbage::DeferredRef;
use crate::interpreter::{call_python, unless_exiting};
use crate::sizes::BoundedList;

/// The keywords that `Client.kernel` and `Source` share.
pub(crate) struct Options<'a> {
    pub(crate) entry: Option<&'a str>,
    pub(crate) constants: Option<Constants>,
    pub(crate) flags: Option<BoundedList<String>>,
    pub(crate) params: Option<BoundedList<String>>,
    pub(crate) access: Option<BTreeMap<usize, String>>,
    pub(crate) allow_overlap: bool,
}

/// A parameter in the form of `Kernel.params`, such as "const float32[]".
pub(crate) fn describe(param: &Param) -> String {
    match param {
        Param::Array { dtype, access, .. } => {
            format!(
                "{}{}[]",
                if access.writes() { "" } else { "const " },
                dtype.map_or("any", |it| it.name())
            )
        }
        Param::Scalar(dtype) => dtype.to_string(),
        other => format!("{} bytes", other.size()),
    }
}

/// Reads what [`describe`] writes.
fn parse(py: Python<'_>, text: &str) -> PyResult<Param> {
    let (element, access) =
        text.strip_prefix("const ").map_or((text, Access::ReadWrite), |it| (it, Access::Read));
    let param = match element.strip_suffix("[]") {
        Some("any") => Some(Param::array(None, access)),
        Some(name) => dtype::named(name).map(|dtype| Param::array(dtype, access)),
        None => dtype::named(text)
            .map(Param::Scalar)
            .or_else(|| text.strip_suffix(" bytes")?.parse().ok().map(Param::Opaque)),
    };
    param.ok_or_else(|| {
        invalid(
            py,
            format!("{text:?} is no parameter, like \"float32\", \"const int8[]\" or \"any[]\""),
        )
    })
}

/// The source for `code`, which is a `str` or `bytes` in `language`.
pub(crate) fn from_code(code: &Bound<'_, PyAny>, language: &str) -> PyResult<ebbtide::Source> {
    let wrong = |wanted| {
        PyTypeError::new_err(format!("{language} code is {wanted}, not {}", code.get_type()))
    };
    // A source copies its code, and a failed allocation would abort, so check for room first.
    let room = |len| ebbtide::check_room(len).or_raise(code.py());
    let text = || {
        let text = code.cast::<PyString>().map_err(|_| wrong("a str"))?.to_str()?;
        room(text.len()).map(|()| text)
    };
    let bytes = || {
        let bytes = code.cast::<PyBytes>().map_err(|_| wrong("bytes"))?.as_bytes();
        room(bytes.len()).map(|()| bytes)
    };
    // SAFETY: the program answers for its kernel's code. See Note [Trusted kernels].
    unsafe {
        Ok(match language {
            "c" => ebbtide::Source::c(text()?),
            "cuda" => ebbtide::Source::cuda(text()?),
            "ptx" => ebbtide::Source::ptx(text()?),
            "cubin" => ebbtide::Source::cubin(bytes()?),
            "wgsl" => ebbtide::Source::wgsl(text()?),
            "glsl" => ebbtide::Source::glsl(text()?),
            "unchecked_glsl" => ebbtide::Source::unchecked_glsl(text()?),
            "spirv" => ebbtide::Source::spirv(bytes()?),
            _ => {
                let known = "c, cuda, ptx, cubin, wgsl, glsl, unchecked_glsl and spirv";
                return Err(invalid(
                    code.py(),
                    format!("there is no language {language:?}; there are {known}"),
                ));
            }
        })
    }
}

/// The source for a ctypes or Numba function. With `params`, the runtime calls the function
/// directly, with its arguments as an array of addresses. Without, the source is a line of C that
/// calls the function with the types that it declares.
fn from_function(
    function: &Bound<'_, PyAny>,
    params: Option<&[Param]>,
) -> PyResult<ebbtide::Source> {
    let described =
        call_python!(function.py(), "ebbtide._functions".describe(function, params.is_some()))?;
    let (name, address, glue): (String, usize, String) = described.extract()?;
    // SAFETY: `describe` has refused a null address, so it is a valid function pointer. The program
    // answers for the function's signature and behaviour. See Note [Trusted kernels].
    unsafe {
        let pointer =
            std::mem::transmute::<*const (), CFunction>(std::ptr::with_exposed_provenance(address));
        Ok(params.map_or_else(
            || ebbtide::Source::c(&glue),
            |params| ebbtide::Source::c_function(&name, pointer, params),
        ))
    }
}

/// What the runtime runs around each call of a kernel that is a function pointer.
///
/// The wrapper keeps the function's Python object alive. The function may be written in Python and
/// so attach, and therefore it is not called once the interpreter is exiting.
fn call_wrapper(owner: Arc<DeferredRef>) -> impl Fn(&mut dyn FnMut()) + Send + Sync {
    move |call| {
        let _keep = &owner;
        // Unwinding fails the launch. `resume_unwind` does that without printing, unlike `panic!`.
        unless_exiting(call)
            .unwrap_or_else(|| resume_unwind(Box::new("the interpreter is exiting")));
    }
}

fn access_named(py: Python<'_>, name: &str) -> PyResult<Access> {
    match name {
        "read" => Ok(Access::Read),
        "read_write" => Ok(Access::ReadWrite),
        "overwrite" => Ok(Access::Overwrite),
        _ => Err(invalid(py, format!("an access is read, read_write or overwrite, not {name:?}"))),
    }
}

impl Options<'_> {
    pub(crate) fn params(&self, py: Python<'_>) -> PyResult<Option<Vec<Param>>> {
        self.params.as_ref().map(|all| all.iter().map(|it| parse(py, it)).collect()).transpose()
    }

    /// The source for `code` in `language`, with these options.
    pub(crate) fn of_code(
        self,
        code: &Bound<'_, PyAny>,
        language: &str,
    ) -> PyResult<ebbtide::Source> {
        let mut source = from_code(code, language)?;
        if let Some(params) = self.params(code.py())? {
            // SAFETY: the program answers for the parameters that it declares. See Note [Trusted
            // kernels].
            source = unsafe { source.params(&params) };
        }
        self.apply(code.py(), source)
    }

    /// The source for the ctypes or Numba function `owner`, with these options.
    pub(crate) fn of_function(
        self,
        py: Python<'_>,
        owner: &Arc<DeferredRef>,
    ) -> PyResult<ebbtide::Source> {
        let source = from_function(owner.get().bind(py), self.params(py)?.as_deref())?;
        self.apply(py, source.around(call_wrapper(owner.clone())))
    }

    /// Applies the options that every kind of source takes.
    pub(crate) fn apply(
        self,
        py: Python<'_>,
        mut source: ebbtide::Source,
    ) -> PyResult<ebbtide::Source> {
        if let Some(entry) = self.entry {
            source = source.entry(entry);
        }
        if let Some(constants) = self.constants {
            source = constants.set_in(source);
        }
        // SAFETY: the program answers for its constants and compiler flags, and for what it says of
        // the kernel's accesses and overlaps. See Note [Trusted kernels].
        unsafe {
            source = source.allow_constants();
            for flag in self.flags.as_deref().unwrap_or_default() {
                source = source.flag(flag);
            }
            for (index, name) in self.access.unwrap_or_default() {
                source = source.access(index, access_named(py, &name)?);
            }
            Ok(if self.allow_overlap { source.allow_overlap() } else { source })
        }
    }
}

/// A kernel's code for `Graph.launch` or `Client.kernels`. It is compiled later, and so needs no
/// device. The arguments are those of `Client.kernel`.
#[pyclass(frozen, module = "ebbtide")]
pub(crate) struct Source(pub(crate) GraphKernel);

#[pymethods]
impl Source {
    #[new]
    #[pyo3(signature = (
        source, language, *, entry=None, constants=None, flags=None, params=None, access=None,
        allow_overlap=false,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn new(
        source: &Bound<'_, PyAny>,
        language: &str,
        entry: Option<&str>,
        constants: Option<Constants>,
        flags: Option<BoundedList<String>>,
        params: Option<BoundedList<String>>,
        access: Option<BTreeMap<usize, String>>,
        allow_overlap: bool,
    ) -> PyResult<Self> {
        let options = Options { entry, constants, flags, params, access, allow_overlap };
        Ok(Self(options.of_code(source, language)?.into()))
    }
}
