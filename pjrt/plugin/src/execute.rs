//! Starting an execution.

use std::borrow::Cow;
use std::sync::Arc;

use ebbtide::{Array, Bytes, DType, Error, ErrorKind, Future, HostCallback, Result};
use ebbtide_pjrt_sys::{self as sys, Api};
use ebbtide_runtime_core::ensure;

use crate::abi::{Args, borrow, give, list};
use crate::buffer::{Buffer, is_token};
use crate::callbacks::{self, CallbackGate};
use crate::device::Device;
use crate::event::Event;
use crate::executable::LoadedExecutable;
use crate::hooks::charged_to;

/// What the host asks of one execution.
struct Request<'a> {
    loaded: &'a LoadedExecutable,
    device: Arc<Device>,
    arguments: Vec<&'a Array>,
    /// The positions of the arguments that the host keeps, even if the program could take them.
    non_donatable: &'a [i64],
    callbacks: Vec<HostCallback>,
    /// It is `None` if the program has no callbacks.
    gate: Option<CallbackGate>,
}

impl<'a> Request<'a> {
    fn read(args: &'a Args<sys::LoadedExecutable_Execute>) -> Result<Self> {
        // SAFETY: all the fields are inputs. The host vouches for its handles and lists during the
        // call, and for its callbacks until `execute` or its event has closed the gate.
        unsafe {
            let loaded = borrow(input!(args.executable))?;
            let program = &loaded.executable.program;
            let count = input!(args.num_devices);
            ensure!(
                count == 1,
                InvalidArgument,
                "`{}` runs on 1 device, not {count}",
                program.name
            );
            let chosen = input!(args.execute_device);
            let device =
                if chosen.is_null() { loaded.device.clone() } else { borrow(chosen)?.share()? };

            let mut arguments = Vec::new();
            if let count @ 1.. = input!(args.num_args) {
                for &buffer in list(list(input!(args.argument_lists), 1)?[0], count)? {
                    arguments.push(&borrow(buffer)?.array);
                }
            }

            let mut defaults = sys::ExecuteOptions::new();
            let given = input!(args.options);
            let options = Args::new(if given.is_null() { &raw mut defaults } else { given });
            let non_donatable = list(
                input!(options.non_donatable_input_indices),
                input!(options.num_non_donatable_input_indices),
            )?;
            let channels = &program.channels;
            let has_callbacks = !(channels.sends.is_empty() && channels.recvs.is_empty());
            let gate = has_callbacks.then(|| CallbackGate::new(device.inner.id()));
            let callbacks = match &gate {
                Some(gate) => callbacks::bind(channels, &options, gate)?,
                None => Vec::new(),
            };
            Ok(Self { loaded, device, arguments, non_donatable, callbacks, gate })
        }
    }

    /// Queues the execution, and returns its outputs and its end.
    fn start(self) -> Result<(Vec<Buffer>, Future)> {
        let Self { loaded, device, arguments, non_donatable, callbacks, .. } = self;
        let program = &loaded.executable.program;
        let executable = loaded.prepare(&device, callbacks)?;
        let stream = device.inner.current_stream()?;
        let donated = executable.donated();
        let is_kept = |position: usize| non_donatable.contains(&(position as i64));

        // The program gets a copy of an argument that it would take from a host that keeps it, and
        // of one in the host's memory, which its kernels may be unable to reach.
        let mut inputs = Vec::with_capacity(arguments.len());
        for (position, &array) in arguments.iter().enumerate() {
            let is_on_host = array.device() == stream.device() && array.memory() != stream.memory();
            let is_lost = is_kept(position) && donated.binary_search(&position).is_ok();
            inputs.push(if is_token(array) && !has_succeeded(array) {
                // A token only orders effects, so its failure must not fail this call.
                stream.wait_for(&array.ready()?)?;
                Cow::Owned(stream.zeros_of(DType::Bool, [0])?)
            } else if is_on_host || is_lost {
                Cow::Owned(stream.copy_of(array)?)
            } else {
                Cow::Borrowed(array)
            });
        }
        let inputs: Vec<&Array> = inputs.iter().map(|input| &**input).collect();
        let execution =
            stream.execute(&executable, &inputs).map_err(|it| with_needs(it, loaded))?;
        // A donated argument is gone even if the program got only its copy.
        donated.iter().filter(|&&it| !is_kept(it)).for_each(|&it| arguments[it].delete());

        let mut end = execution.future;
        let mut outputs = Vec::with_capacity(execution.outputs.len());
        for (mut array, &kind) in execution.outputs.into_iter().zip(&program.output_memories) {
            if array.memory().kind() != kind {
                array = stream.with_memory(kind)?.copy_of(&array)?;
                end = Future::join([end, array.ready()?]);
            }
            outputs.push(Buffer::output(array, device.clone(), &end)?);
        }
        Ok((outputs, end))
    }
}

/// Whether the last write of `array` is known to have succeeded.
fn has_succeeded(array: &Array) -> bool {
    array.ready().is_ok_and(|write| write.is_ready() && write.wait().is_ok())
}

/// If memory has run out, adds how much of it the program itself takes.
fn with_needs(error: Error, loaded: &LoadedExecutable) -> Error {
    if error.kind() != ErrorKind::OutOfMemory {
        return error;
    }
    let program = &loaded.executable.program;
    let needs = program.executable.memory_needs();
    let [all, temporaries] = [needs.peak_bytes(), needs.temp_bytes].map(Bytes);
    let name = &program.name;
    let own = format!("This call of `{name}` needs {all}, of which {temporaries} are temporaries");
    Error::new(ErrorKind::OutOfMemory, format!("{error}\n{own}"))
}

fn execute(args: Args<sys::LoadedExecutable_Execute>) -> Result<()> {
    let request = Request::read(&args)?;
    let program = &request.loaded.executable.program;
    let mut output_list = std::ptr::null_mut();
    if !program.output_memories.is_empty() {
        // SAFETY: the field is an input, with one list for the one device.
        output_list = unsafe { list(input!(args.output_lists), 1) }?[0];
        ensure!(!output_list.is_null(), InvalidArgument, "the list for the outputs is null");
    }
    let gate = request.gate.clone();
    let started = charged_to(program.name.clone(), || request.start());
    // The execution may have been queued before the error.
    let (outputs, end) = started.inspect_err(|_| gate.iter().for_each(CallbackGate::close))?;
    // SAFETY: the host has made room for each of the program's outputs, and for one event unless
    // that input is null.
    unsafe {
        for (index, buffer) in outputs.into_iter().enumerate() {
            output_list.add(index).write(give(buffer));
        }
        let events = input!(args.device_complete_events);
        if !events.is_null() {
            events.write(give(Event::of_execution(end, gate)));
        }
    }
    Ok(())
}

pub(crate) fn register(api: &mut Api) {
    functions! { api: LoadedExecutable_Execute => execute, }
}
