//! Library calls: kernels that the engine runs itself, by calling the user's function on a worker.
//!
//! Note [Library calls]: the function is user code, so it cannot run where a launch is submitted,
//! under the stream's lock. The call is a held command instead, and keeps the stream's later
//! commands held until the function has returned. Where the function only queues work, the call
//! does not wait for the device: a barrier before it gives its waits to the driver, and the worker
//! then has the queue to itself and submits the call's tick. The tick is submitted even if the
//! function fails, because the function may have queued some work first.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

use ebbtide_runtime_core::client::{self, Arg};
use ebbtide_runtime_core::contract::by_value::piece_count;
use ebbtide_runtime_core::contract::library::{
    LibraryArg, LibraryCall, LibraryFunction, LibraryMode,
};
use ebbtide_runtime_core::contract::timing::Timestamps;
use ebbtide_runtime_core::driver::{self, Driver, Queue};
use ebbtide_runtime_core::kernel::{Code, Grid, Signature};
use ebbtide_runtime_core::{
    Future, Offloaded, Point, Promise, Reach, Result, Until, after, ensure, error, scope,
};

use crate::buffer::Buffer;
use crate::runtime::Handle;
use crate::sequencer::{LibraryJob, Op, Sequencer, Work, shortened};

/// A library call that has been loaded. Its clones are held by the user's kernel, by executables
/// and by unfinished launches.
#[derive(Clone)]
pub(crate) struct Library {
    function: Arc<Offloaded<LoadedFunction>>,
    mode: LibraryMode,
}

/// A function, and the driver that it may own objects of. Its destructor runs on a worker at any
/// time, so it keeps the driver's devices alive until then. That also covers what a call keeps,
/// which is dropped before the call's [`Library`].
struct LoadedFunction {
    function: LibraryFunction,
    /// This comes last, so that it is dropped last.
    _driver: Arc<dyn Send + Sync>,
}

impl Deref for LoadedFunction {
    type Target = LibraryFunction;

    fn deref(&self) -> &LibraryFunction {
        &self.function
    }
}

/// The size and the arguments of one call. In a graph the size may be 0, and nothing is called.
pub(crate) struct Launch<S> {
    pub(crate) size: u64,
    pub(crate) args: Vec<driver::Arg<S>>,
}

/// Whether the function of a call may wait for the runtime.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Waiting {
    Allowed,
    /// A job is waiting for the call. If the function closed a cycle of waits, the one to fail might
    /// be the job's, which would then end while the call still used its memory.
    Refused,
}

impl client::Kernel for Library {
    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.function) == 1
    }
}

impl Library {
    /// Whether `code` is that of a library call.
    pub(crate) fn is_code(code: &Code) -> bool {
        matches!(code, Code::Native(_, object) if object.is::<LibraryFunction>())
    }

    /// Loads `code`, for which [`is_code`](Self::is_code) holds.
    pub(crate) fn load<D: Driver>(runtime: &Handle<D>, code: Code) -> Result<Self> {
        let Code::Native(_, object) = code else { unreachable!("the caller has checked it") };
        let function = *object.downcast().expect("the caller has checked it");
        let function = LoadedFunction { function, _driver: runtime.driver.clone() };
        let function = Arc::new(Offloaded::new(function, &runtime.workers));
        // A struct travels as several scalars, which the function would take for several arguments.
        for size in function.signature().params.iter().map(|param| param.size()) {
            ensure!(
                piece_count(size) == 1,
                Unsupported,
                "a library call takes no struct of {size} bytes; pass its fields as scalars, or let \
                 the function own it"
            );
        }
        let mode = runtime.driver.library_mode().filter(|_| runtime.driver.exporter().is_some());
        let name = &runtime.info.name;
        let mode = mode.ok_or_else(|| error!(Unsupported, "{name} makes no library calls"))?;
        Ok(Self { function, mode })
    }

    /// The library call that `kernel` is, if it is one.
    pub(crate) fn of(kernel: &dyn client::Kernel) -> Option<&Self> {
        (kernel as &dyn Any).downcast_ref()
    }

    /// The size that the function is given for a launch over `grid`.
    pub(crate) fn size_of(&self, grid: Grid) -> Result<u64> {
        let name = &self.function.signature().name;
        match grid {
            Grid::Items(size) => Ok(size),
            _ => {
                Err(error!(Unsupported, "the library call `{name}` has no workgroups; give a size"))
            }
        }
    }

    /// Issues a launch on `stream`.
    pub(crate) fn launch<D: Driver>(
        &self,
        runtime: &Handle<D>,
        stream: &Arc<Sequencer<D>>,
        grid: Grid,
        args: &[Arg<'_>],
    ) -> Result<Future> {
        let size = self.size_of(grid)?;
        for arg in args {
            if let Arg::Array(span, _) = arg {
                let buffer = Buffer::<D>::of(span)?;
                ensure!(
                    buffer.reach != Reach::None,
                    InvalidArgument,
                    "a kernel of this device cannot reach {} memory; first copy the array, with \
                     `copy_to`, or `copy` in Python",
                    buffer.memory.kind
                );
            }
        }
        runtime.retry_after_trim(|| {
            let barrier = self.needs_barrier(stream).then_some(Work::Device(Op::Barrier));
            let select = move |args: &[_]| Launch { size, args: args.to_vec() };
            let call = self.work(runtime, Waiting::Allowed, select);
            let issued = stream.issue_series(barrier.into_iter().chain([call]), args, &[], true);
            issued.map(|(future, _)| future)
        })
    }

    /// Whether a series that would begin with this call needs a barrier before it. The barrier
    /// takes the series' waits (Note [Library calls]), or stands for the work that other code has
    /// queued on a shared stream.
    pub(crate) fn needs_barrier<D: Driver>(&self, stream: &Sequencer<D>) -> bool {
        self.mode == LibraryMode::OnStream || stream.is_shared()
    }

    /// The work of one call, for a series. `select` makes the function's arguments from the
    /// command's, and they must lie within those.
    pub(crate) fn work<'a, D: Driver>(
        &self,
        runtime: &Handle<D>,
        waiting: Waiting,
        select: impl FnOnce(&[driver::Arg<D::Slab>]) -> Launch<D::Slab> + Send + 'static,
    ) -> Work<'a, D> {
        // If the device is lost, the call's tick fails at once but the function keeps running. So
        // the shutdown waits for this promise too, which completes when the job is gone.
        let running = Promise::new(&runtime.workers, &[]);
        runtime.track_host_work(running.point());
        let library = self.clone();
        let own = runtime.clone();
        let job: LibraryJob<D> = Box::new(move |point, args| {
            let _running = running;
            library.run(&own, point, waiting, select(args))
        });
        Work::Library(self.mode, Offloaded::new(job, &runtime.workers))
    }

    /// The job of the call at `point`, which is the first held command of its stream. An error
    /// means that the tick was not submitted.
    fn run<D: Driver>(
        self,
        runtime: &Handle<D>,
        point: &Point,
        waiting: Waiting,
        launch: Launch<D::Slab>,
    ) -> Result<()> {
        let Launch { size, args } = launch;
        let stream = Sequencer::<D>::of(point).expect("the stream is running this job");
        let name = &self.function.signature().name;
        let described = args.iter().map(|arg| describe(&*runtime.driver, arg));
        let mut call = LibraryCall::new(stream.device, 0, size, described.collect::<Result<_>>()?);
        let mut invoke = |native_stream| {
            call.stream = native_stream;
            // SAFETY: the facade has checked the arguments against the signature. Their hazards
            // name this tick or a later one of its series, which completes only after the work.
            let body = || unsafe { self.function.run(&mut call) };
            let run = || runtime.workers.run_callback(&format!("the library call `{name}`"), body);
            match waiting {
                _ if size == 0 => Ok(()),
                Waiting::Allowed => run(),
                Waiting::Refused => scope::as_device(run),
            }
        };
        let timestamps = (size > 0 && stream.is_timed()).then(Arc::<Timestamps>::default);
        if let Some(timestamps) = &timestamps {
            stream.context.timing.add(point.clone(), vec![shortened(name)], timestamps.clone());
        }

        let result = if self.mode == LibraryMode::OnHost {
            let timed = timestamps.map(|it| (it, Timestamps::host_clock()));
            let result = invoke(0);
            if let Some((timestamps, start)) = timed {
                timestamps.report(vec![start, Timestamps::host_clock()]);
            }
            result
        } else {
            let queue = stream.queue().expect("issuing a series makes the queue");
            // A failure has to be spread before its tick can complete, and so before it is
            // submitted.
            let mut enqueue = |native_stream| {
                invoke(native_stream).map_err(|error| stream.fail(point.tick(), error)).is_ok()
            };
            // SAFETY: every earlier command has been submitted, and every later one is held until
            // this job has ended, so no other submission overlaps this one. The first command of the
            // series has taken the waits, and the hazards keep the regions valid and free of
            // conflicts.
            unsafe {
                queue.submit_library_call(point.tick(), &args, timestamps.as_ref(), &mut enqueue)
            }
        };
        // The queued work may use whatever the function owns or has asked to keep. Their
        // destructors are user code, which must not run within this job.
        let kept = Offloaded::new((call, self), &runtime.workers);
        after(std::slice::from_ref(point), Until::Complete, move || drop(kept));
        result
    }
}

/// An argument in the form that native code takes.
fn describe<D: Driver>(driver: &D, arg: &driver::Arg<D::Slab>) -> Result<LibraryArg> {
    let exporter = driver.exporter().expect("checked when the library call was loaded");
    Ok(match *arg {
        driver::Arg::Scalar(value) => LibraryArg::Scalar(value),
        driver::Arg::Array(driver::Region { slab, offset, len: bytes }, _) => {
            match exporter.native_buffer(slab) {
                Some(handle) => LibraryArg::Buffer { handle, offset, bytes },
                None => {
                    LibraryArg::Memory { address: exporter.address(slab)? + offset as usize, bytes }
                }
            }
        }
    })
}
