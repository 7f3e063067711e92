//! Implements the `Executable` trait for a module that is loaded on devices.
//!
//! This module checks whether the plugin can take the arguments as they are, copies those that it
//! cannot, and issues the work. The call of the plugin itself is in
//! [`execution`](crate::execution).

use std::any::Any;
use std::slice;
use std::sync::Arc;

use ebbtide_pjrt_sys::Handle;
use ebbtide_runtime_core::client::{self, Span, Stream as _};
use ebbtide_runtime_core::executable::{self, Outputs, Shard};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{
    HostCallback, MemoryId, MemoryKind, Offloaded, Result, ValueType, ensure, error,
};
use smallvec::SmallVec;

use crate::buffer::Buffer;
use crate::callbacks::{ExecutionCallbacks, Layouts, ModuleCallbacks, SharedCallbacks};
use crate::execution::{BufferHandles, Execution, PerDevice, Storages};
use crate::module::Module;
use crate::order::{self, Access, IssueOptions, IssuedWork, LastWrite, StreamOrder};
use crate::plugin_executable::SharedExecutable;
use crate::session::Session;
use crate::storage::Storage;
use crate::stream::Stream;

/// What a module says about one of its parameters or outputs.
struct ValueSpec {
    value_type: ValueType,
    /// `None` stands for the device's default memory.
    memory: Option<MemoryKind>,
    donated: bool,
}

pub(crate) struct Executable {
    session: Arc<Session>,
    parameters: Vec<ValueSpec>,
    /// The positions of the donated parameters. The order checks that such an input has no live
    /// export, but an earlier one may have left its external reference. The plugin would refuse to
    /// take over a buffer that has one, so each execution first removes those.
    donated: Vec<usize>,
    outputs: Vec<ValueSpec>,
    /// A module for several devices is loaded once, for all of them together. A module for one
    /// device is loaded once for each device that it was given.
    loaded: Vec<SharedExecutable>,
    /// How many devices each entry of `loaded` runs on.
    device_count: usize,
    partitions: usize,
    has_loop: bool,
    /// `None` if the module was loaded with no callbacks.
    callbacks: Option<SharedCallbacks>,
}

/// Downcasts a shard's stream to this backend's type.
fn stream_of<'a>(shard: &Shard<'a>) -> Result<&'a Stream> {
    let ours = (shard.stream as &dyn Any).downcast_ref();
    ours.ok_or_else(|| error!(InvalidArgument, "the stream is not of a PJRT client"))
}

impl Executable {
    pub(crate) fn new(
        session: &Arc<Session>,
        module: &Module,
        loaded: Vec<SharedExecutable>,
        callbacks: Vec<HostCallback>,
    ) -> Result<Self> {
        let _call = NativeCall::begin()?;
        let description = &module.description;
        let types = description.parameters.iter().chain(&description.outputs);
        let specs = types.zip(&module.pinned).enumerate().map(|(index, (value_type, &pinned))| {
            let donated = description.donated.binary_search(&index).is_ok();
            let memory = pinned.then_some(MemoryKind::PinnedHost);
            ValueSpec { value_type: value_type.clone(), memory, donated }
        });
        let mut parameters: Vec<_> = specs.collect();
        let mut outputs = parameters.split_off(description.parameters.len());
        let executable = loaded[0].unloaded()?;
        for (output, told) in outputs.iter_mut().zip(executable.output_memories()?) {
            // The module's layouts say only that a value is in the host's memory, which was taken
            // to mean pinned. For an output, the plugin can say that it is unpinned.
            output.memory = told.filter(|&it| it == MemoryKind::UnpinnedHost).or(output.memory);
        }
        let layouts = match module.requirements.callback_indices.is_empty() {
            true => Layouts::default(),
            false => Layouts::of(&executable.hlo()?)?,
        };
        let share =
            |all| Arc::new(Offloaded::new(ModuleCallbacks { all, layouts }, &session.workers));
        Ok(Self {
            session: session.clone(),
            outputs,
            parameters,
            donated: description.donated.clone(),
            loaded,
            device_count: module.placement.devices.len(),
            partitions: module.placement.partitions,
            has_loop: module.requirements.has_loop,
            callbacks: Some(callbacks).filter(|it| !it.is_empty()).map(share),
        })
    }

    /// The memory that a parameter or an output is in, when the module runs on `device`.
    #[inline]
    fn memory(&self, value: &ValueSpec, device: usize) -> MemoryId {
        MemoryId {
            device,
            kind: value.memory.unwrap_or_else(|| self.session.default_memory(device)),
        }
    }

    /// Whether the plugin can take `span` without a copy. A plugin knows only whole buffers, each
    /// with one shape and one memory, and must not be donated memory that other code owns.
    #[inline(always)]
    fn fits(&self, span: &Span<'_>, parameter: &ValueSpec, device: usize) -> Result<bool> {
        let buffer = Buffer::of(span)?;
        let wanted = &parameter.value_type;
        let whole = span.len == buffer.len();
        ensure!(
            whole || !parameter.donated,
            InvalidArgument,
            "a part of an array cannot be donated; donate a copy"
        );
        Ok(whole
            && buffer.value_type.has_elements_of(wanted)
            && buffer.kind == self.memory(parameter, device).kind
            && buffer.is_usable_by_plugin
            && !(buffer.is_alias && parameter.donated))
    }

    /// Checks that every argument is alive and may be donated if it has to be, copies those that do
    /// not [fit](Self::fits), and then runs the module.
    ///
    /// # Safety
    /// The shards must keep the contract of [`executable::Executable::execute`].
    #[cold]
    unsafe fn execute_on_copies(&self, shards: &[Shard<'_>]) -> Result<Vec<Outputs>> {
        let mut copies = Vec::new();
        for shard in shards {
            let stream = stream_of(shard)?;
            for (span, parameter) in shard.args.iter().zip(&self.parameters) {
                let exported = Buffer::of(span)?.tracked.inspect(|_, _, pinned| pinned)?;
                if exported && parameter.donated {
                    return Err(order::cannot_donate_export());
                }
                if self.fits(span, parameter, stream.order.device)? {
                    copies.push(None);
                    continue;
                }
                let kind = self.memory(parameter, stream.order.device).kind;
                let copy = stream.allocate(kind, &parameter.value_type)?;
                // SAFETY: the caller promises that the span is valid and has its parameter's size.
                // The copy has that size too, and is new, so the two cannot overlap.
                unsafe { stream.copy(*span, Span { buffer: &*copy, offset: 0, len: span.len }) }?;
                copies.push(Some(copy));
            }
        }
        let given = || shards.iter().flat_map(|shard| shard.args.iter().zip(&self.parameters));
        let spans = given().zip(&copies).map(|((span, _), copy)| match copy {
            Some(copy) => Span { buffer: &**copy, offset: 0, len: span.len },
            None => *span,
        });
        let spans: Vec<_> = spans.collect();
        let count = self.parameters.len();
        let fitting = shards.iter().enumerate().map(|(at, shard)| {
            Shard::new(shard.index, shard.stream, &spans[at * count..][..count])
        });
        let outputs = self.execute_fitting(&fitting.collect::<Vec<_>>())?;
        // A donated argument is deleted even if only its copy went to the plugin.
        given()
            .filter(|(_, parameter)| parameter.donated)
            .for_each(|(span, _)| span.buffer.delete());
        Ok(outputs)
    }

    /// Runs the module on arguments that all [fit](Self::fits). The outputs are in the order of
    /// `shards`.
    #[inline]
    fn execute_fitting(&self, shards: &[Shard<'_>]) -> Result<Vec<Outputs>> {
        let mut all = Vec::with_capacity(shards.len());
        if self.device_count == 1 {
            for shard in shards {
                self.issue(&self.loaded[shard.index], slice::from_ref(shard), &mut all)?;
            }
            return Ok(all);
        }
        let needed = self.device_count;
        let given = shards.len();
        ensure!(
            given == needed,
            InvalidArgument,
            "the module runs on {needed} devices at once, but has arguments for {given}"
        );
        // The plugin wants the shards in the order of the module's devices.
        let mut ordered = shards.to_vec();
        ordered.sort_by_key(|shard| shard.index);
        self.issue(&self.loaded[0], &ordered, &mut all)?;
        let mut all: Vec<_> = all.into_iter().map(Some).collect();
        Ok(shards.iter().filter_map(|shard| all[shard.index].take()).collect())
    }

    /// Issues one execution of `loaded`, and adds the outputs on each of its devices to `all`.
    #[inline(always)]
    fn issue(
        &self,
        loaded: &SharedExecutable,
        shards: &[Shard<'_>],
        all: &mut Vec<Outputs>,
    ) -> Result<()> {
        let mut streams = PerDevice::new();
        let mut uses = SmallVec::<[_; 8]>::new();
        for shard in shards {
            streams.push(&stream_of(shard)?.order);
            for (span, parameter) in shard.args.iter().zip(&self.parameters) {
                let access = if parameter.donated { Access::Donate } else { Access::PluginRead };
                uses.push((&Buffer::of(span)?.tracked, access));
            }
        }
        let options =
            IssueOptions { is_execution: true, is_barrier: self.callbacks.is_some(), after: &[] };
        let (work, inputs) = self.session.order.issue(&streams, &uses, options)?;
        // A plugin may run a module on the calling thread. That must be a worker if the module can
        // take long or runs user code, so that the caller can still be interrupted.
        match &streams[..] {
            [stream] if work.can_start() && !self.has_loop && self.callbacks.is_none() => {
                all.push(self.send_now(loaded, stream.device, work, inputs));
            }
            _ => self.send_later(loaded, &streams, work, inputs, all),
        }
        Ok(())
    }

    /// Gives the plugin an execution on one device, and only then makes its outputs. So those need
    /// no record of when they are sent, nor of their end if that has come already.
    #[inline(always)]
    fn send_now(
        &self,
        loaded: &SharedExecutable,
        device: usize,
        work: IssuedWork,
        inputs: Storages,
    ) -> Outputs {
        let done = work.outcome().clone();
        self.donated.iter().for_each(|&index| inputs[index].unfix_address());
        let mut results = BufferHandles::new();
        let execution = Execution { loaded, device_count: 1, inputs };
        execution.send(work, None, self.outputs.len(), |made| results.extend_from_slice(made));

        // A failure is recorded before its tick completes, so the order of these questions matters.
        let has_succeeded = done.is_settled() && done.failure().is_none();
        let make = |(index, output): (usize, &ValueSpec)| {
            let memory = self.memory(output, device);
            let handle = results.get(index).copied().unwrap_or(Handle::NULL);
            // SAFETY: the handle is null, or the plugin has just made it for this output.
            let storage =
                unsafe { Storage::over(handle, &self.session, memory, &output.value_type) };
            let last_write = (!has_succeeded).then(|| LastWrite { sent: None, done: done.clone() });
            (memory.kind, Buffer::new(Arc::new(storage), last_write) as Arc<dyn client::Buffer>)
        };
        let buffers = self.outputs.iter().enumerate().map(make).collect();
        Outputs::new(buffers, done.into())
    }

    /// Makes an execution's outputs, and adds them to `all`. They are empty until the order lets
    /// the execution start.
    #[inline(never)]
    fn send_later(
        &self,
        loaded: &SharedExecutable,
        streams: &[&Arc<StreamOrder>],
        work: IssuedWork,
        inputs: Storages,
        all: &mut Vec<Outputs>,
    ) {
        let mut outputs = Storages::new();
        for stream in streams {
            let mut buffers = Vec::with_capacity(self.outputs.len());
            for output in &self.outputs {
                let memory = self.memory(output, stream.device);
                let storage = Arc::new(Storage::new(&self.session, memory, &output.value_type));
                let buffer: Arc<dyn client::Buffer> =
                    Buffer::new(storage.clone(), Some(work.as_last_write()));
                outputs.push(storage);
                buffers.push((memory.kind, buffer));
            }
            all.push(Outputs::new(buffers, work.future()));
        }
        let of_devices = inputs.chunks(self.parameters.len().max(1));
        let donated = of_devices.flat_map(|it| self.donated.iter().map(|&at| it[at].clone()));
        let donated: Storages = donated.collect();
        let loaded = loaded.clone();
        let callbacks = self.callbacks.clone();
        let devices = streams.iter().map(|it| it.device).collect();
        let Self { device_count, partitions, .. } = *self;
        work.run(!self.has_loop && callbacks.is_none(), move |work| {
            let begin = |shared| {
                let sent = work.sent_point();
                ExecutionCallbacks::new(&loaded.session, shared, sent, devices, partitions)
            };
            let callbacks = match callbacks.map(begin).transpose() {
                Ok(callbacks) => callbacks,
                Err(error) => return work.finish(Err(error)),
            };
            donated.into_iter().for_each(|input| input.unfix_address());
            let execution = Execution { loaded: &loaded, device_count, inputs };
            execution.send(work, callbacks, outputs.len(), |made| {
                for (output, &buffer) in outputs.into_iter().zip(made) {
                    // SAFETY: the plugin has just made the buffer for this output.
                    unsafe { output.replace(buffer) };
                }
            });
        });
    }
}

impl executable::Executable for Executable {
    unsafe fn execute(&self, shards: &[Shard<'_>]) -> Result<Vec<Outputs>> {
        let mut all_fit = true;
        for shard in shards {
            let device = stream_of(shard)?.order.device;
            for (span, parameter) in shard.args.iter().zip(&self.parameters) {
                all_fit &= self.fits(span, parameter, device)?;
            }
        }
        // With more shards than one execution takes, several executions are issued one by one. None
        // should start if a later one would be refused, and `execute_on_copies` checks that first.
        if all_fit && shards.len() <= self.device_count {
            return self.execute_fitting(shards);
        }
        // SAFETY: the shards are passed on unchanged, with the caller's promises about them.
        unsafe { self.execute_on_copies(shards) }
    }

    fn is_idle(&self) -> bool {
        // Each unfinished execution has a clone of the callbacks.
        self.callbacks.as_ref().is_none_or(|callbacks| Arc::strong_count(callbacks) == 1)
    }
}
