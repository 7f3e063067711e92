//! Owners of the plugin's two kinds of compiled program: `PJRT_LoadedExecutable`, which can be run,
//! and `PJRT_Executable`, which can be asked about the program and serialized.

use std::sync::Arc;

use ebbtide_pjrt_sys::{self as sys, Handle};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::wire::{self, malformed};
use ebbtide_runtime_core::{MemoryKind, Offloaded, Result, ensure, error};
use prost::Message;

use crate::api::{Api, call, list, optional, text};
use crate::proto;
use crate::session::Session;

/// Owns a `PJRT_Executable`.
pub(crate) struct UnloadedExecutable {
    pub(crate) api: Api,
    pub(crate) handle: Handle<sys::Executable>,
}

/// Owns a `PJRT_LoadedExecutable`.
pub(crate) struct LoadedExecutable {
    pub(crate) session: Arc<Session>,
    pub(crate) handle: Handle<sys::LoadedExecutable>,
}

/// A loaded executable that modules and executions share. Destroying one may take long, so a worker
/// does that.
pub(crate) type SharedExecutable = Arc<Offloaded<LoadedExecutable>>;

impl Drop for UnloadedExecutable {
    fn drop(&mut self) {
        let executable = self.handle;
        // SAFETY: `self` owns the executable, and this is its last use.
        let destroy = |_call| unsafe { call!(self.api, Executable_Destroy { executable }) };
        let _ = NativeCall::begin().map(destroy);
    }
}

impl Drop for LoadedExecutable {
    fn drop(&mut self) {
        let api = self.session.api;
        let executable = self.handle;
        // SAFETY: `self` owns the executable, and each execution keeps `self` alive until it ends.
        let destroy = |_call| unsafe { call!(api, LoadedExecutable_Destroy { executable }) };
        let _ = NativeCall::begin().map(destroy);
    }
}

impl LoadedExecutable {
    /// Takes ownership of `handle`, and checks that the plugin has loaded it on exactly `devices`.
    ///
    /// # Safety
    /// `handle` must be a loaded executable of the session, which the caller gives up.
    pub(crate) unsafe fn new(
        session: &Arc<Session>,
        handle: Handle<sys::LoadedExecutable>,
        devices: &[usize],
    ) -> Result<SharedExecutable> {
        let loaded = Self { session: session.clone(), handle };
        let loaded = Arc::new(Offloaded::new(loaded, &session.workers));
        // SAFETY: the executable is alive, and owns the list.
        let actual = unsafe {
            let all =
                call!(session.api, LoadedExecutable_AddressableDevices { executable: handle })?;
            list(all.addressable_devices, all.num_addressable_devices)
        };
        ensure!(
            actual.iter().eq(devices.iter().map(|&device| &session.devices[device].handle)),
            Unsupported,
            "the PJRT plugin cannot move the module to the devices {devices:?}; compile it for them"
        );
        Ok(loaded)
    }

    /// The same program, in the form that can be asked about.
    pub(crate) fn unloaded(&self) -> Result<UnloadedExecutable> {
        let api = self.session.api;
        let loaded_executable = self.handle;
        // SAFETY: the executable is alive, and the plugin gives the result to this call.
        let got = unsafe { call!(api, LoadedExecutable_GetExecutable { loaded_executable }) }?;
        Ok(UnloadedExecutable { api, handle: got.executable })
    }
}

impl UnloadedExecutable {
    pub(crate) fn serialize(&self) -> Result<Vec<u8>> {
        // SAFETY: the executable is alive, and the bytes are copied before their deleter is called.
        unsafe {
            let made = call!(self.api, Executable_Serialize { executable: self.handle })?;
            let bytes = wire::copy(list(made.serialized_bytes, made.serialized_bytes_size));
            made.serialized_executable_deleter.inspect(|delete| delete(made.serialized_executable));
            bytes
        }
    }

    /// The memory of each output, or `None` for one with an unknown name. The list is empty if the
    /// plugin does not tell.
    pub(crate) fn output_memories(&self) -> Result<Vec<Option<MemoryKind>>> {
        // SAFETY: the executable is alive, and owns the lists and their texts.
        unsafe {
            let told = call!(self.api, Executable_OutputMemoryKinds { executable: self.handle });
            let Some(told) = optional(told)? else { return Ok(Vec::new()) };
            let names = list(told.memory_kinds, told.num_outputs).iter();
            let names = names.zip(list(told.memory_kind_sizes, told.num_outputs));
            let kind = |name: String| MemoryKind::ALL.iter().copied().find(|it| it.name() == name);
            Ok(names.map(|(&name, &size)| kind(text(name, size))).collect())
        }
    }

    /// The optimized program as HLO, XLA's own representation. The C API has no other way to ask
    /// for an executable's parameters.
    pub(crate) fn hlo(&self) -> Result<proto::Hlo> {
        let Self { api, handle: executable } = *self;
        let mut program = sys::Program::new();
        let mut code = Vec::<u8>::new();
        // SAFETY: the executable is alive. The first call gives the size, and the second writes
        // that many bytes. The plugin owns the name of the format.
        let format = unsafe {
            call!(api, Executable_OptimizedProgram { executable, program: &raw mut program })?;
            wire::check_room(program.code_size)?;
            code.resize(program.code_size, 0);
            program.code = code.as_mut_ptr();
            call!(api, Executable_OptimizedProgram { executable, program: &raw mut program })?;
            text(program.format, program.format_size)
        };
        let hlo = match &*format {
            "hlo_with_config" => proto::HloWithConfig::decode(&*code).map(|it| it.module),
            "hlo" => proto::Hlo::decode(&*code),
            _ => return Err(error!(Unsupported, "it gives {format:?}, not HLO")),
        };
        hlo.map_err(malformed)
    }
}
