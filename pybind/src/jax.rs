//! The PJRT plugin that is linked into this module, and what ties it to the interpreter.
//!
//! jaxlib calls the plugin directly, usually with the GIL released. The plugin comes back here
//! through its hooks: to start a client, to capture a stack, and before it calls back into jaxlib.

use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;

use ebbtide::{ClientBuilder, Error, ErrorKind, Frame, Stack};
use ebbtide_pjrt_plugin::{GetPjrtApi, Hooks, set_hooks};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::client::Client;
use crate::error::{NOT_RUN, OrRaise};
use crate::interpreter::{attach, call_python, unless_exiting};
use crate::{options, stack};

/// The variable that switches off the capture of stacks, each of which has to take the GIL.
const STACKS_SWITCH: &str = "EBBTIDE_JAX_STACKS";

struct PythonHooks {
    /// The folder of JAX's package, with a separator at the end.
    jax_folder: Arc<str>,
    /// Where to look for native libraries, such as NVRTC.
    library_folders: Vec<PathBuf>,
    captures_stacks: bool,
}

impl Hooks for PythonHooks {
    fn build(&self, mut builder: ClientBuilder) -> ebbtide::Result<ebbtide::Client> {
        for folder in &self.library_folders {
            // SAFETY: native libraries in the folder may be loaded and run. It is on `sys.path`, so
            // the program already trusts the code in it.
            builder = unsafe { builder.library_folder(folder) };
        }
        let client = builder.build()?;
        let announce = |py: Python<'_>| {
            let wrapped = Client::wrap(py, client.clone());
            let announced = wrapped.and_then(|it| call_python!(py, "ebbtide.jax"._remember(it)));
            announced.map(drop).map_err(|error| error.to_string())
        };
        let announced = attach(announce).unwrap_or_else(|| Err(NOT_RUN.to_owned()));
        announced.map(|()| client).map_err(|message| Error::new(ErrorKind::Unavailable, message))
    }

    fn stack(&self) -> Option<Arc<dyn Stack>> {
        // jaxlib's own threads have no Python stack, and their caller may be holding the GIL.
        if !self.captures_stacks || !is_python_thread() {
            return None;
        }
        let whole = attach(|py| stack::current(py).ok())??;
        Some(Arc::new(UserStack { whole, jax_folder: self.jax_folder.clone() }))
    }

    /// jaxlib takes the GIL for a callback. See Note [Interpreter exit].
    fn call_host(&self, callback: &mut dyn FnMut()) {
        unless_exiting(callback);
    }

    /// jaxlib keeps the GIL during some calls, such as `unsafe_buffer_pointer`.
    fn blocking(&self, body: &mut (dyn FnMut() + Send)) {
        if !is_python_thread() || attach(|py| py.detach(&mut *body)).is_none() {
            body();
        }
    }
}

fn is_python_thread() -> bool {
    // SAFETY: any thread may ask for its own state at any time.
    !unsafe { ffi::PyGILState_GetThisThreadState() }.is_null()
}

/// A Python stack without JAX's own frames, so that its innermost one is the user's.
struct UserStack {
    whole: Arc<dyn Stack>,
    jax_folder: Arc<str>,
}

impl Stack for UserStack {
    fn key(&self) -> u64 {
        self.whole.key()
    }

    fn frames(&self) -> Vec<Frame> {
        let mut frames = self.whole.frames();
        frames.retain(|frame| !frame.file_name.starts_with(&*self.jax_folder));
        frames
    }
}

/// The plugin's table of functions, in the capsule that jaxlib takes. Profiles will leave out the
/// frames of files whose paths start with `jax_folder`.
#[pyfunction]
pub(crate) fn pjrt_api<'py>(py: Python<'py>, jax_folder: &str) -> PyResult<Bound<'py, PyCapsule>> {
    let hooks = PythonHooks {
        jax_folder: jax_folder.into(),
        library_folders: options::library_folders(py)?,
        captures_stacks: ebbtide::is_switched_on(STACKS_SWITCH).or_raise(py)?,
    };
    // Nothing else in this module sets hooks, so any that are there already will do.
    let _first = set_hooks(hooks);
    let table = NonNull::new(GetPjrtApi().cast_mut()).expect("the table is a static");
    // SAFETY: the name tells jaxlib that this is a `PJRT_Api`, and the table is never freed.
    unsafe { PyCapsule::new_with_pointer(py, table.cast(), c"pjrt_c_api") }
}
