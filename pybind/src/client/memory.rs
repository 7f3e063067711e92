//! A client's methods that give memory back or show who holds it, and its out-of-memory hook.

use ebbtide::Threshold;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyWeakrefReference};

use super::{Client, is_native};
use crate::error::OrRaise;
use crate::garbage::{self, DeferredRef};
use crate::interpreter::{attach, blocking};
use crate::recording::Recording;
use crate::{Any, callback, options};

/// Makes an allocation that is about to fail run Python's cycle collector. Arrays in unreachable
/// cycles hold memory that nothing else can give back.
pub(super) fn install_cycle_collector(py: Python<'_>, client: &ebbtide::Client) -> PyResult<()> {
    let collect_cycles = || _ = attach(|py| garbage::collect_cycles(py).is_ok());
    client.set_out_of_memory_hook(collect_cycles).or_raise(py)
}

/// Calls the program's out-of-memory hook, if the `Client` behind `weak_client` still exists and
/// has one. Returns whether Ctrl-C has ended the hook.
fn call_out_of_memory_hook(weak_client: Any<'_, '_>) -> bool {
    let py = weak_client.py();
    let find = || {
        let client = weak_client.cast::<PyWeakrefReference>()?.upgrade_as::<Client>()?;
        client.map(|it| it.get().out_of_memory_hook.bind(py).get_item(0)).transpose()
    };
    // The allocation may still succeed, and may be on a runtime thread, so it cannot raise these.
    match find() {
        Ok(Some(hook)) if !hook.is_none() => match hook.call0() {
            Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => return true,
            Err(error) => error.write_unraisable(py, Some(&hook)),
            Ok(_) => {}
        },
        Ok(_) => {}
        Err(error) => error.write_unraisable(py, None),
    }
    false
}

#[pymethods]
impl Client {
    /// Waits until the memory of every dropped array has come back. Then releases the lent Python
    /// objects that the runtime has finished with, and waits for the arrays that those held too. It
    /// may also wait for arrays that other threads drop meanwhile, but not for a batch of objects that
    /// another thread is still releasing. On a PJRT plugin it only releases the objects.
    fn collect_garbage(&self, py: Python<'_>) -> PyResult<()> {
        // Releasing an object may drop arrays, which may have lent objects of their own, so this
        // takes several rounds. Their number is bounded, since other threads may keep making
        // garbage.
        for _ in 0..16 {
            let before = garbage::released();
            if is_native(&self.inner) {
                blocking(py, || self.inner.collect_garbage())?;
            }
            garbage::collect_garbage(py);
            if garbage::released() == before {
                break;
            }
        }
        Ok(())
    }

    /// Returns cached memory to the system, and says how many bytes that was.
    fn trim(&self, py: Python<'_>) -> PyResult<u64> {
        blocking(py, || self.inner.trim())
    }

    /// Moves arrays closer together, returns the memory that this frees to the system, and says how
    /// many bytes have moved. Other threads may go on working meanwhile. Memory that is shared with
    /// other libraries stays where it is.
    fn defragment(&self, py: Python<'_>) -> PyResult<u64> {
        blocking(py, || self.inner.defragment())
    }

    /// The garbage settings in force, as the keywords of `set_gc_settings`.
    fn gc_settings<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let settings = self.inner.gc_settings().or_raise(py)?;
        let all = PyDict::new(py);
        all.set_item("collector", settings.collector.map_or("auto", |it| it.name()))?;
        match settings.threshold {
            Threshold::Bytes(bytes) => all.set_item("gc_threshold", bytes),
            _ => all.set_item("gc_threshold", "off"),
        }?;
        all.set_item("gc_fast", settings.fast)?;
        all.set_item("gc_fraction", settings.fraction).map(|()| all)
    }

    /// Changes the garbage settings that are given, and flushes the garbage gathered so far.
    #[pyo3(signature = (*, collector=None, gc_threshold=None, gc_fast=None, gc_fraction=None))]
    fn set_gc_settings(
        &self,
        py: Python<'_>,
        collector: Option<Any<'_, '_>>,
        gc_threshold: Option<Any<'_, '_>>,
        gc_fast: Option<bool>,
        gc_fraction: Option<f64>,
    ) -> PyResult<()> {
        let mut settings = self.inner.gc_settings().or_raise(py)?;
        settings.collector = collector.map_or(Ok(settings.collector), options::collector)?;
        settings.threshold = gc_threshold.map_or(Ok(settings.threshold), options::threshold)?;
        settings.fast = gc_fast.unwrap_or(settings.fast);
        settings.fraction = gc_fraction.unwrap_or(settings.fraction);
        blocking(py, || self.inner.set_gc_settings(settings))
    }

    /// Sets the function that an allocation calls, with no arguments, just before it would fail for
    /// lack of memory. The function may drop arrays, such as a cache's. Python's cycle collector
    /// runs after it, and then the allocation is tried again. `None` removes the function.
    ///
    /// It runs on the allocating thread with no lock held, so it may use the client. An exception
    /// from it goes to `sys.unraisablehook`, and the allocation carries on. Ctrl-C in it reaches the
    /// main thread as usual.
    fn set_out_of_memory_hook(
        slf: &Bound<'_, Self>,
        function: Option<Any<'_, '_>>,
    ) -> PyResult<()> {
        let py = slf.py();
        let function = function.map(callback::callable).transpose()?;
        // The cycle collector cannot see what the runtime holds, so the runtime gets only a weak
        // reference to this client, through which it finds the function at each call.
        let weak_client = DeferredRef::new(PyWeakrefReference::new(slf)?);
        let hook = move || {
            attach(|py| {
                let interrupted = call_out_of_memory_hook(weak_client.get().bind(py));
                // The collector runs second, since the arrays that the function dropped may be in
                // cycles.
                let _ = garbage::collect_cycles(py);
                // The signal is raised again, for the main thread to see. That comes last, since a
                // destructor that the collector runs would swallow it.
                if interrupted {
                    // SAFETY: any thread may call this at any time.
                    unsafe { pyo3::ffi::PyErr_SetInterrupt() };
                }
            });
        };
        slf.get().inner.set_out_of_memory_hook(hook).or_raise(py)?;
        slf.get().out_of_memory_hook.bind(py).set_item(0, function)
    }

    /// The client's live buffers and executables, grouped by where they were made, as an
    /// uncompressed pprof profile.
    fn heap_profile(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        // This call stays attached. It waits for nothing, and a detached thread would have to take
        // the GIL again to look up each stack.
        self.inner.heap_profile().or_raise(py)
    }

    /// Starts a recording of the client's memory and streams, for use in a `with` block. A client
    /// has one recording at a time.
    fn record(&self, py: Python<'_>) -> PyResult<Recording> {
        Recording::start(py, &self.inner)
    }
}
