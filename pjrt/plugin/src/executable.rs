//! Compiling, storing and loading programs, and what the host may ask about them.

use std::sync::Arc;

use ebbtide::{HostCallback, LoadOptions, Result};
use ebbtide_pjrt_sys::{self as sys, Api, Deleter, Handle};
use ebbtide_runtime_core::sync::Swap;
use ebbtide_runtime_core::{ensure, error};

use crate::abi::{Args, Opaque, borrow, free_bytes, give, lend, list, text};
use crate::device::Device;
use crate::hooks::charged_to;
use crate::program::Program;
use crate::proto;

/// A `PJRT_Executable`.
#[derive(Clone)]
pub(crate) struct Executable {
    pub(crate) program: Arc<Program>,
    device_id: usize,
}

/// A `PJRT_LoadedExecutable`.
pub(crate) struct LoadedExecutable {
    pub(crate) executable: Executable,
    pub(crate) device: Arc<Device>,
    device_handle: Handle<sys::Device>,
    state: Swap<State>,
}

#[derive(Clone)]
enum State {
    Loaded(ebbtide::LoadedExecutable),
    /// The program has channels. The facade binds callbacks when it loads a program, and the host
    /// gives them for each execution, so each execution loads the program anew.
    AwaitsCallbacks,
    Deleted,
}

impl Opaque for sys::Executable {
    type Object = Executable;
}

impl Opaque for sys::LoadedExecutable {
    type Object = LoadedExecutable;
}

impl Opaque for sys::SerializedExecutable {
    type Object = Vec<u8>;
}

impl Opaque for sys::DeviceAssignmentSerialized {
    type Object = Vec<u8>;
}

fn load(
    program: &Program,
    device: &Device,
    callbacks: Vec<HostCallback>,
) -> Result<ebbtide::LoadedExecutable> {
    let options = LoadOptions::new().devices([device.inner.clone()]);
    let options = callbacks.into_iter().fold(options, LoadOptions::callback);
    device.inner.client().load(&program.executable, options)
}

impl LoadedExecutable {
    fn new(program: Program, device: &Arc<Device>) -> Result<Self> {
        for &kind in &program.output_memories {
            device.inner.memory(kind)?;
        }
        let state = if program.channels.is_empty() {
            State::Loaded(charged_to(program.name.clone(), || load(&program, device, Vec::new()))?)
        } else {
            State::AwaitsCallbacks
        };
        Ok(Self {
            executable: Executable { program: Arc::new(program), device_id: device.inner.id() },
            device: device.clone(),
            device_handle: lend(Arc::as_ptr(device)),
            state: Swap::new(state),
        })
    }

    /// The facade's executable for one execution on `device`, which calls `callbacks`.
    pub(crate) fn prepare(
        &self,
        device: &Device,
        callbacks: Vec<HostCallback>,
    ) -> Result<ebbtide::LoadedExecutable> {
        let program = &self.executable.program;
        let state = State::clone(&self.state.load());
        match state {
            State::Deleted => Err(error!(InvalidArgument, "`{}` has been deleted", program.name)),
            State::Loaded(loaded) if device.inner == self.device.inner => Ok(loaded),
            _ => load(program, device, callbacks),
        }
    }
}

fn compile(args: Args<sys::Client_Compile>) -> Result<()> {
    // SAFETY: all the fields are inputs, and the host vouches for the client, the program and the
    // options during the call.
    let loaded = unsafe {
        let client = borrow(input!(args.client))?;
        let given = input!(args.program);
        ensure!(!given.is_null(), InvalidArgument, "the pointer to the program is null");
        let format = text((*given).format, (*given).format_size)?;
        ensure!(format == "mlir", Unsupported, "the program is in {format:?}; give StableHLO");
        let code = list((*given).code, (*given).code_size)?;
        let options = list(input!(args.compile_options), input!(args.compile_options_size))?;
        let device = client.device(proto::chosen_device(options)?)?;
        LoadedExecutable::new(Program::compile(&device.inner, code)?, device)?
    };
    output!(args.executable = give(loaded));
    Ok(())
}

fn deserialize(args: Args<sys::Executable_DeserializeAndLoad>) -> Result<()> {
    // SAFETY: all the fields are inputs, and the host vouches for the client and the lists. PJRT
    // requires the bytes to be what `Executable_Serialize` wrote, so their code is our compiler's.
    let loaded = unsafe {
        let client = borrow(input!(args.client))?;
        let bytes =
            list(input!(args.serialized_executable), input!(args.serialized_executable_size))?;
        let (program, stored_id) = Program::deserialize(bytes)?;
        let options = list(
            input!(args.overridden_serialized_compile_options),
            input!(args.overridden_serialized_compile_options_size),
        )?;
        let id = if options.is_empty() { stored_id as i64 } else { proto::chosen_device(options)? };
        LoadedExecutable::new(program, client.device(id)?)?
    };
    output!(args.loaded_executable = give(loaded));
    Ok(())
}

fn serialize(args: Args<sys::Executable_Serialize>) -> Result<()> {
    // SAFETY: the handle is an input, and is alive.
    let executable = unsafe { borrow(input!(args.executable)) }?;
    let bytes = executable.program.serialize(executable.device_id)?;
    output!(args.serialized_bytes = bytes.as_ptr());
    output!(args.serialized_bytes_size = bytes.len());
    output!(args.serialized_executable = give(bytes));
    output!(args.serialized_executable_deleter = Some(free_bytes as Deleter<_>));
    Ok(())
}

fn device_assignment(args: Args<sys::LoadedExecutable_GetDeviceAssignment>) -> Result<()> {
    // SAFETY: the handle is an input, and is alive.
    let loaded = unsafe { borrow(input!(args.executable)) }?;
    let bytes = proto::assignment(loaded.executable.device_id);
    output!(args.serialized_bytes = bytes.as_ptr());
    output!(args.serialized_bytes_size = bytes.len());
    output!(args.serialized_device_assignment = give(bytes));
    output!(args.serialized_device_assignment_deleter = Some(free_bytes as Deleter<_>));
    Ok(())
}

fn delete(args: Args<sys::LoadedExecutable_Delete>) -> Result<()> {
    // SAFETY: the handle is an input, and is alive.
    unsafe { borrow(input!(args.executable)) }?.state.update(|_| State::Deleted);
    Ok(())
}

fn signed(bytes: u64) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX)
}

/// A program's constants count as its code, as they do in XLA. An execution has all its values on
/// the device, even those that come from the host's memory or go there.
fn memory_stats(args: Args<sys::Executable_GetCompiledMemoryStats>) -> Result<()> {
    // SAFETY: the handle is an input, and is alive.
    let executable = &unsafe { borrow(input!(args.executable)) }?.program.executable;
    let needs = executable.memory_needs();
    let code_bytes = executable.code_size().saturating_add(needs.constant_bytes);
    output!(args.generated_code_size_in_bytes = signed(code_bytes));
    output!(args.argument_size_in_bytes = signed(needs.argument_bytes));
    output!(args.output_size_in_bytes = signed(needs.output_bytes));
    output!(args.alias_size_in_bytes = signed(needs.alias_bytes));
    output!(args.temp_size_in_bytes = signed(needs.temp_bytes));
    output!(args.peak_memory_in_bytes = signed(needs.peak_bytes()));
    output!(args.host_generated_code_size_in_bytes = 0);
    output!(args.host_argument_size_in_bytes = 0);
    output!(args.host_output_size_in_bytes = 0);
    output!(args.host_alias_size_in_bytes = 0);
    output!(args.host_temp_size_in_bytes = 0);
    Ok(())
}

impl Executable {
    fn fingerprint(&self) -> Result<&str> {
        self.program.executable.fingerprint()
    }
}

pub(crate) fn register(api: &mut Api) {
    functions! { api:
        Client_Compile => compile,
        Executable_DeserializeAndLoad => deserialize,
        Executable_Serialize => serialize,
        Executable_GetCompiledMemoryStats => memory_stats,
        LoadedExecutable_GetDeviceAssignment => device_assignment,
        LoadedExecutable_Delete => delete,
    }
    destructors! { api: Executable_Destroy(executable) LoadedExecutable_Destroy(executable) }
    getters! { api:
        Executable_Name(executable) {
            executable_name: executable.program.name.as_ptr(),
            executable_name_size: executable.program.name.len(),
        }
        Executable_NumReplicas(executable) { num_replicas: 1 }
        Executable_NumPartitions(executable) { num_partitions: 1 }
        Executable_NumOutputs(executable) { num_outputs: executable.program.outputs.types.len() }
        Executable_OutputElementTypes(executable) {
            output_types: executable.program.outputs.types.as_ptr().cast_mut(),
            num_output_types: executable.program.outputs.types.len(),
        }
        Executable_OutputDimensions(executable) {
            num_outputs: executable.program.outputs.types.len(),
            dims: executable.program.outputs.dims.as_ptr(),
            dim_sizes: executable.program.outputs.ranks.as_ptr(),
        }
        Executable_OutputMemoryKinds(executable) {
            num_outputs: executable.program.outputs.types.len(),
            memory_kinds: executable.program.outputs.memory_names.as_ptr().cast(),
            memory_kind_sizes: executable.program.outputs.memory_name_lens.as_ptr(),
        }
        Executable_SizeOfGeneratedCodeInBytes(executable) {
            size_in_bytes: signed(executable.program.executable.code_size()),
        }
        Executable_Fingerprint(executable) {
            executable_fingerprint: executable.fingerprint()?.as_ptr(),
            executable_fingerprint_size: executable.fingerprint()?.len(),
        }

        LoadedExecutable_GetExecutable(loaded_executable) {
            executable: give(loaded_executable.executable.clone()),
        }
        LoadedExecutable_AddressableDevices(executable) {
            addressable_devices: &raw const executable.device_handle,
            num_addressable_devices: 1,
        }
        LoadedExecutable_IsDeleted(executable) {
            is_deleted: matches!(**executable.state.load(), State::Deleted),
        }
        LoadedExecutable_Fingerprint(executable) {
            executable_fingerprint: executable.executable.fingerprint()?.as_ptr(),
            executable_fingerprint_size: executable.executable.fingerprint()?.len(),
        }
    }
}
