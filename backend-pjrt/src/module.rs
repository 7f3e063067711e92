//! A compiled module: what it takes and returns, what it needs while it runs, and its stored form.
//!
//! The description is read once from the plugin's HLO, and is stored beside the plugin's own bytes.
//! So a stored module can be inspected with no plugin.

use std::borrow::Cow;
use std::sync::Arc;

use ebbtide_runtime_core::executable::Description;
use ebbtide_runtime_core::module::ModuleHeader;
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::wire::{self, Reader, Writer, malformed};
use ebbtide_runtime_core::{Error, Result, ValueType, ensure, error, module};

use crate::api::{call, optional};
use crate::plugin_executable::{SharedExecutable, UnloadedExecutable};
use crate::proto::HOST_MEMORY_SPACE;
use crate::source::Placement;
use crate::{library, outline, proto, types};

/// A module's compiled code.
pub(crate) enum Code {
    /// A client compiled it, which also loaded it on that client's devices.
    Loaded(SharedExecutable),
    /// The plugin's serialized form. It was compiled for a topology, or read from storage.
    Stored(Vec<u8>),
}

/// What a module needs from the host while it runs.
#[derive(Default)]
pub(crate) struct Requirements {
    /// The indices of the callbacks that its custom calls name.
    pub(crate) callback_indices: Vec<usize>,
    /// The channels on which it sends to the host.
    pub(crate) send_channels: Vec<u64>,
    /// The channels on which it receives from the host.
    pub(crate) recv_channels: Vec<u64>,
    /// Whether it has a loop, and so must be started from a worker. XLA runs a module that looks
    /// cheap on the calling thread, and counts only one round of a loop however long that runs.
    pub(crate) has_loop: bool,
}

pub(crate) struct Module {
    pub(crate) description: Description,
    /// Names the platform and the versions that the module was compiled for.
    pub(crate) target: String,
    pub(crate) placement: Placement,
    /// For each parameter and then each output, whether it is in the host's pinned memory.
    pub(crate) pinned: Vec<bool>,
    pub(crate) requirements: Requirements,
    pub(crate) code: Code,
}

/// The type of the arrays that can hold a value of this shape. On a `row_major` platform the bytes
/// of arrays are used directly, so there the value must be row-major too.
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

impl Requirements {
    fn of(hlo: &proto::Hlo) -> Result<Self> {
        let mut found = Self::default();
        for instruction in hlo.computations.iter().flat_map(|it| &it.instructions) {
            match &*instruction.opcode {
                "while" => found.has_loop = true,
                "send" if instruction.is_host_transfer => {
                    found.send_channels.push(instruction.channel as u64)
                }
                "recv" if instruction.is_host_transfer => {
                    found.recv_channels.push(instruction.channel as u64)
                }
                "custom-call" => found.callback_indices.extend(instruction.callback_index()),
                "infeed" | "outfeed" => {
                    return Err(error!(
                        Unsupported,
                        "PJRT's C API has no infeed or outfeed; use a callback"
                    ));
                }
                _ => {}
            }
        }
        Ok(found)
    }
}

impl Module {
    /// Makes a module from a program that the plugin has just compiled from `source`. `row_major`
    /// says whether the platform stores its arrays row by row.
    pub(crate) fn describe(
        executable: &UnloadedExecutable,
        source: &[u8],
        target: &str,
        row_major: bool,
        placement: Placement,
        code: Code,
    ) -> Result<Self> {
        let unknown =
            |cause| error!(Unsupported, "the plugin does not tell a module's types: {cause}");
        let hlo = executable.hlo().or_else(|cause| {
            outline::read(source, placement.partitions).map_err(|it| unknown(it.within(cause)))
        })?;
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
        let mut description = Description::default();
        description.parameters = types("parameter", &signature.parameters)?;
        description.outputs = types("output", outputs)?;
        description.name.clone_from(&hlo.name);
        // A parameter is donated if some output may reuse its memory.
        description.donated = hlo.aliases.entries.iter().map(|it| it.parameter as usize).collect();
        description.donated.sort_unstable();
        description.donated.dedup();
        let UnloadedExecutable { api, handle: executable } = *executable;
        // SAFETY: the executable is borrowed for this whole function, so it is alive.
        let (count, stats) = unsafe {
            let count = call!(api, Executable_NumOutputs { executable })?.num_outputs;
            let stats = optional(call!(api, Executable_GetCompiledMemoryStats { executable }))?;
            (count, stats.unwrap_or_default())
        };
        // An execution gives the plugin room for only as many outputs as are described.
        let described = outputs.len();
        ensure!(
            count == described,
            Driver,
            "the plugin makes {count} outputs, and describes {described}"
        );
        let total = |types: &[ValueType]| {
            types.iter().map(|it| it.size_in_bytes() as u64).fold(0, u64::saturating_add)
        };
        description.memory.argument_bytes = total(&description.parameters);
        description.memory.output_bytes = total(&description.outputs);
        description.memory.alias_bytes = stats.alias_size_in_bytes.max(0) as u64;
        description.memory.temp_bytes = stats.temp_size_in_bytes.max(0) as u64;
        description.code_size = stats.generated_code_size_in_bytes.max(0) as u64;
        let values = signature.parameters.iter().chain(outputs);
        let pinned = values.map(|shape| shape.layout.memory_space == HOST_MEMORY_SPACE).collect();
        let requirements = Requirements::of(&hlo)?;
        Ok(Self { description, target: target.to_owned(), placement, pinned, requirements, code })
    }

    /// The code in the plugin's own serialized form.
    pub(crate) fn binary(&self) -> Result<Cow<'_, [u8]>> {
        let _call = NativeCall::begin_long()?;
        match &self.code {
            Code::Loaded(loaded) => {
                library::check_process()?;
                loaded.unloaded()?.serialize().map(Cow::Owned)
            }
            Code::Stored(bytes) => Ok(Cow::Borrowed(bytes)),
        }
    }

    /// Reads the parts in the order in which `serialize` writes them.
    fn read(bytes: &[u8]) -> Result<Self> {
        let mut input = Reader(bytes);
        let ModuleHeader { target, description, partitions, devices, .. } = input.get()?;
        let placement = Placement { partitions, devices, shardy: input.get()? };
        let pinned: Vec<bool> = input.get()?;
        let requirements = Requirements {
            callback_indices: input.get()?,
            send_channels: input.get()?,
            recv_channels: input.get()?,
            has_loop: input.get()?,
        };
        let code = Code::Stored(wire::copy(input.bytes()?)?);
        input.finish()?;
        let fits = pinned.len() == description.parameters.len() + description.outputs.len();
        let module = Self { description, target, placement, pinned, requirements, code };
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
        &self.placement.devices
    }

    fn serialize(&self) -> Result<Vec<u8>> {
        let Self { placement, requirements, .. } = self;
        let mut header = ModuleHeader::default();
        header.target.clone_from(&self.target);
        header.description.clone_from(&self.description);
        header.partitions = placement.partitions;
        header.devices.clone_from(&placement.devices);

        let mut out = Writer::default();
        out.put(&header).put(&placement.shardy).put(&self.pinned);
        out.put(&requirements.callback_indices);
        out.put(&requirements.send_channels).put(&requirements.recv_channels);
        out.put(&requirements.has_loop);
        out.bytes(&self.binary()?).finish()
    }
}
