//! Compiled modules: what they take and make, and their stored form.

use std::borrow::Cow;
use std::ptr;
use std::sync::Arc;

use ebbtide_runtime_core::executable::Description;
use ebbtide_runtime_core::module::ModuleHeader;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::wire::{self, Reader, Writer, malformed};
use ebbtide_runtime_core::{
    Error, MemoryKind, Offloaded, Result, ValueType, ensure, error, module,
};
use prost::Message;

use crate::api::{Api, call, list, optional, text};
use crate::session::Session;
use crate::source::Spread;
use crate::sys::{self, Handle};
use crate::{proto, types};

/// XLA's number for the host's memory, in a layout.
const HOST_SPACE: i64 = 5;

/// A `PJRT_Executable`.
pub(crate) struct Unloaded(pub(crate) Api, pub(crate) Handle);

/// A `PJRT_LoadedExecutable`. Destroying one may take long, so a worker does it.
pub(crate) type Loaded = Arc<Offloaded<OnDevices>>;

pub(crate) struct OnDevices {
    pub(crate) session: Arc<Session>,
    pub(crate) handle: Handle,
}

impl Drop for Unloaded {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is destroyed once.
        let destroy = |_call| unsafe { call!(self.0, Executable_Destroy { executable: self.1 }) };
        let _ = NativeCall::begin().map(destroy);
    }
}

impl Drop for OnDevices {
    fn drop(&mut self) {
        let (api, executable) = (self.session.api, self.handle);
        // SAFETY: it is ours, and its executions have ended.
        let destroy = |_call| unsafe { call!(api, LoadedExecutable_Destroy { executable }) };
        let _ = NativeCall::begin().map(destroy);
    }
}

impl OnDevices {
    /// # Safety
    /// `handle` is a loaded executable of the session, which the caller gives up.
    pub(crate) unsafe fn adopt(
        session: &Arc<Session>,
        handle: Handle,
        devices: &[usize],
    ) -> Result<Loaded> {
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

    pub(crate) fn unloaded(&self) -> Result<Unloaded> {
        let (api, loaded_executable) = (self.session.api, self.handle);
        // SAFETY: the executable is alive, and the result is ours.
        let got = unsafe { call!(api, LoadedExecutable_GetExecutable { loaded_executable }) }?;
        Ok(Unloaded(api, got.executable))
    }
}

impl Unloaded {
    pub(crate) fn serialize(&self) -> Result<Vec<u8>> {
        // SAFETY: the executable is alive, and the bytes are until their deleter is called.
        unsafe {
            let made = call!(self.0, Executable_Serialize { executable: self.1 })?;
            let bytes = wire::copy(list(made.serialized_bytes, made.serialized_bytes_size));
            made.serialized_executable_deleter.inspect(|delete| delete(made.serialized_executable));
            bytes
        }
    }

    /// The memory of each output, as far as the plugin tells it.
    pub(crate) fn output_memories(&self) -> Result<Vec<Option<MemoryKind>>> {
        // SAFETY: the executable is alive, and owns the lists and their texts.
        unsafe {
            let told = call!(self.0, Executable_OutputMemoryKinds { executable: self.1 });
            let Some(told) = optional(told)? else { return Ok(Vec::new()) };
            let names = list(told.memory_kinds, told.num_outputs).iter();
            let names = names.zip(list(told.memory_kind_sizes, told.num_outputs));
            let kind = |name: String| MemoryKind::ALL.iter().copied().find(|it| it.name() == name);
            Ok(names.map(|(&name, &size)| kind(text(name, size))).collect())
        }
    }

    /// The C API tells an executable's parameters in no other way.
    pub(crate) fn hlo(&self) -> Result<proto::Hlo> {
        let (Self(api, executable), mut program) = (self, sys::Program::default());
        let mut code = Vec::<u8>::new();
        // SAFETY: the first call gives the size, and the second fills that many bytes.
        let format = unsafe {
            call!(
                api,
                Executable_OptimizedProgram { executable: *executable, program: &raw mut program }
            )?;
            wire::check_room(program.code_size)?;
            code.resize(program.code_size, 0);
            program.code = code.as_mut_ptr();
            call!(
                api,
                Executable_OptimizedProgram {
                    executable: *executable,
                    program: ptr::from_mut(&mut program)
                }
            )?;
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

pub(crate) enum Code {
    Loaded(Loaded),
    Stored(Vec<u8>),
}

/// What a module asks of the host while it runs.
#[derive(Default)]
pub(crate) struct Demands {
    /// The positions of the callbacks that it calls.
    pub(crate) indices: Vec<usize>,
    /// The channels that it sends on, and those that it receives on.
    pub(crate) sends: Vec<u64>,
    pub(crate) recvs: Vec<u64>,
    /// It has a loop. XLA counts one round, and so may run it on the caller's thread however long it is.
    pub(crate) loops: bool,
}

pub(crate) struct Module {
    pub(crate) description: Description,
    pub(crate) target: String,
    pub(crate) spread: Spread,
    /// Whether each parameter, and then each output, is in the host's pinned memory.
    pub(crate) pinned: Vec<bool>,
    pub(crate) demands: Demands,
    pub(crate) code: Code,
}

fn value_type(shape: &proto::Shape, row_major: bool) -> Result<ValueType> {
    ensure!(
        !shape.dynamic.contains(&true),
        Unsupported,
        "its shape is dynamic; give it a fixed one"
    );
    let order = &shape.layout.minor_to_major;
    ensure!(
        !row_major || shape.is_row_major(),
        Unsupported,
        "its layout is {order:?}, but arrays are row-major; transpose it in the module"
    );
    types::from_xla(shape.element, &shape.dims)
}

fn demands(hlo: &proto::Hlo) -> Result<Demands> {
    let mut demands = Demands::default();
    for instruction in hlo.computations.iter().flat_map(|it| &it.instructions) {
        match &*instruction.opcode {
            "while" => demands.loops = true,
            "send" if instruction.is_host_transfer => {
                demands.sends.push(instruction.channel as u64)
            }
            "recv" if instruction.is_host_transfer => {
                demands.recvs.push(instruction.channel as u64)
            }
            "custom-call" => demands.indices.extend(instruction.callback()),
            "infeed" | "outfeed" => {
                return Err(error!(
                    Unsupported,
                    "PJRT's C API has no infeed or outfeed; use a callback"
                ));
            }
            _ => {}
        }
    }
    Ok(demands)
}

impl Module {
    /// `row_major` says that the platform's arrays are.
    pub(crate) fn describe(
        executable: &Unloaded,
        (target, row_major): (&str, bool),
        spread: Spread,
        code: Code,
    ) -> Result<Self> {
        let unknown =
            |cause| error!(Unsupported, "the plugin does not tell a module's types: {cause}");
        let hlo = executable.hlo().map_err(unknown)?;
        let signature = hlo.signature.as_ref().ok_or_else(|| unknown(malformed("no signature")))?;
        let outputs = signature.result.leaves();
        let types = |what: &str, shapes: &[proto::Shape]| -> Result<Vec<_>> {
            let one = |(index, shape)| {
                let named =
                    |cause: Error| Error::new(cause.kind(), format!("{what} {index}: {cause}"));
                value_type(shape, row_major).map_err(named)
            };
            shapes.iter().enumerate().map(one).collect()
        };
        let mut it = Description::default();
        (it.parameters, it.outputs) =
            (types("parameter", &signature.parameters)?, types("output", outputs)?);
        it.name.clone_from(&hlo.name);
        it.donated = hlo.aliases.entries.iter().map(|alias| alias.parameter as usize).collect();
        it.donated.sort_unstable();
        it.donated.dedup();
        let Unloaded(api, executable) = *executable;
        // SAFETY: the executable is alive.
        let (count, stats) = unsafe {
            let count = call!(api, Executable_NumOutputs { executable })?.num_outputs;
            let stats = optional(call!(api, Executable_GetCompiledMemoryStats { executable }))?;
            (count, stats.unwrap_or_default())
        };
        let described = outputs.len();
        ensure!(
            count == described,
            Driver,
            "the plugin makes {count} outputs, and describes {described}"
        );
        let total = |types: &[ValueType]| {
            types.iter().map(|it| it.size_in_bytes() as u64).fold(0, u64::saturating_add)
        };
        (it.memory.argument_bytes, it.memory.output_bytes) =
            (total(&it.parameters), total(&it.outputs));
        [it.memory.alias_bytes, it.memory.temp_bytes, it.code_size] = [
            stats.alias_size_in_bytes,
            stats.temp_size_in_bytes,
            stats.generated_code_size_in_bytes,
        ]
        .map(|size| size.max(0) as u64);
        let values = signature.parameters.iter().chain(outputs);
        let pinned = values.map(|shape| shape.layout.memory_space == HOST_SPACE).collect();
        let (target, demands) = (target.to_owned(), demands(&hlo)?);
        Ok(Self { description: it, target, spread, pinned, demands, code })
    }

    /// The plugin's own stored form.
    pub(crate) fn binary(&self) -> Result<Cow<'_, [u8]>> {
        let _call = NativeCall::begin_long()?;
        match &self.code {
            Code::Loaded(loaded) => {
                crate::plugin::check_process()?;
                loaded.unloaded()?.serialize().map(Cow::Owned)
            }
            Code::Stored(bytes) => Ok(Cow::Borrowed(bytes)),
        }
    }

    fn read(bytes: &[u8]) -> Result<Self> {
        let mut input = Reader(bytes);
        let ModuleHeader { target, description, partitions, devices, .. } = input.get()?;
        let spread = Spread { partitions, devices, shardy: input.get()? };
        let pinned: Vec<bool> = input.get()?;
        let demands = Demands {
            indices: input.get()?,
            sends: input.get()?,
            recvs: input.get()?,
            loops: input.get()?,
        };
        let code = Code::Stored(wire::copy(input.bytes()?)?);
        input.finish()?;
        let fits = pinned.len() == description.parameters.len() + description.outputs.len();
        let module = Self { description, target, spread, pinned, demands, code };
        fits.then_some(module).ok_or_else(|| malformed("the parts of a module do not fit together"))
    }
}

/// Reads what [`serialize`](module::Module::serialize) wrote. It needs no plugin, and runs nothing.
pub fn deserialize(bytes: &[u8]) -> Result<Arc<dyn module::Module>> {
    Ok(Arc::new(Module::read(bytes)?))
}

impl module::Module for Module {
    fn description(&self) -> &Description {
        &self.description
    }

    fn target(&self) -> &str {
        &self.target
    }

    fn devices(&self) -> &[usize] {
        &self.spread.devices
    }

    fn serialize(&self) -> Result<Vec<u8>> {
        let Self { spread, demands, .. } = self;
        let mut header = ModuleHeader::default();
        header.target.clone_from(&self.target);
        header.description.clone_from(&self.description);
        header.partitions = spread.partitions;
        header.devices.clone_from(&spread.devices);

        let mut out = Writer::default();
        out.put(&header).put(&spread.shardy).put(&self.pinned);
        out.put(&demands.indices).put(&demands.sends).put(&demands.recvs).put(&demands.loops);
        out.bytes(&self.binary()?).finish()
    }
}
