//! A compiled module with all that the plugin needs to run it, and its stored form.

use std::sync::Arc;

use ebbtide::{Device, Executable, MemoryKind, Result, StableHlo, ValueType};
use ebbtide_pjrt_sys::{Buffer_Type, Handle};
use ebbtide_runtime_core::wire::{Reader, Writer, malformed};
use ebbtide_runtime_core::{ensure, error};
use ebbtide_stablehlo::{Channel, Function, Op, Port, Region, Value};

use crate::types;

/// What the stored form starts with. A new layout needs a new number here.
const MAGIC: &[u8] = b"ebbtide-pjrt-1\n";

/// The channels on which a module exchanges values with the host, each with its value's type.
#[derive(Default)]
pub(crate) struct Channels {
    pub(crate) sends: Vec<(u16, ValueType)>,
    pub(crate) recvs: Vec<(u16, ValueType)>,
}

pub(crate) struct Program {
    pub(crate) executable: Executable,
    pub(crate) name: Arc<str>,
    pub(crate) channels: Channels,
    /// The memory in which the host expects each output.
    pub(crate) output_memories: Vec<MemoryKind>,
    pub(crate) outputs: OutputLists,
}

/// A program's outputs, as the lists that PJRT hands to the host.
#[derive(Default)]
pub(crate) struct OutputLists {
    pub(crate) types: Vec<Buffer_Type>,
    /// The dimensions of one output after another.
    pub(crate) dims: Vec<i64>,
    pub(crate) ranks: Vec<usize>,
    pub(crate) memory_names: Vec<Handle<u8>>,
    pub(crate) memory_name_lens: Vec<usize>,
}

impl Channels {
    pub(crate) fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.recvs.is_empty()
    }

    /// Adds the channels of `region`, and of the regions within it.
    fn add_all(&mut self, function: &Function, region: &Region) -> Result<()> {
        for operation in &region.operations {
            match &operation.op {
                Op::Send { inputs, channel, .. } => {
                    self.sends.push(describe_channel(function, channel, inputs)?);
                }
                Op::Recv { channel, .. } => {
                    // The last result is a token.
                    let values = operation.results.split_last().map_or(&[][..], |it| it.1);
                    self.recvs.push(describe_channel(function, channel, values)?);
                }
                other => other.regions().iter().try_for_each(|it| self.add_all(function, it))?,
            }
        }
        Ok(())
    }
}

fn describe_channel(
    function: &Function,
    channel: &Channel,
    values: &[Value],
) -> Result<(u16, ValueType)> {
    let id = channel.id;
    let [value] = values else {
        let count = values.len();
        return Err(error!(Unsupported, "channel {id} carries {count} values; give each its own"));
    };
    let id = u16::try_from(id)
        .map_err(|_| error!(Unsupported, "the channel {id} is not from 0 to {}", u16::MAX))?;
    Ok((id, types::from_stablehlo(function.type_of(*value))?))
}

fn memory_named(name: &str) -> Result<MemoryKind> {
    let found = MemoryKind::ALL.iter().copied().find(|kind| kind.name() == name);
    found.ok_or_else(|| error!(Unsupported, "Ebbtide has no memory of the kind {name:?}"))
}

impl Program {
    fn new(
        executable: Executable,
        channels: Channels,
        output_memories: Vec<MemoryKind>,
    ) -> Result<Self> {
        let count = executable.output_shapes().len();
        let described = output_memories.len();
        ensure!(
            count == described,
            Unsupported,
            "the module has {described} results, which make {count} arrays; return no tuple"
        );
        let mut outputs = OutputLists::default();
        for (value_type, memory) in executable.output_shapes().iter().zip(&output_memories) {
            outputs.types.push(types::to_pjrt(value_type.dtype())?);
            outputs.dims.extend(value_type.shape().iter().map(|&dim| dim as i64));
            outputs.ranks.push(value_type.shape().len());
            outputs.memory_names.push(Handle(memory.name().as_ptr().cast_mut()));
            outputs.memory_name_lens.push(memory.name().len());
        }
        let name = executable.name().into();
        Ok(Self { executable, name, channels, output_memories, outputs })
    }

    /// Compiles StableHLO bytecode for `device`.
    pub(crate) fn compile(device: &Device, code: &[u8]) -> Result<Self> {
        let executable =
            device.client().compile(&StableHlo::new(code).device_assignment([device.id()]))?;
        // The compiler has verified the module, so it need not be verified again.
        let module = ebbtide_stablehlo::decode(code).map_err(|fault| error!(Compile, "{fault}"))?;
        let mut channels = Channels::default();
        module.functions.iter().try_for_each(|it| channels.add_all(it, &it.body))?;
        for list in [&mut channels.sends, &mut channels.recvs] {
            list.sort_by_key(|(id, _)| *id);
            list.dedup();
        }
        let main = module.main().ok_or_else(|| error!(Compile, "the module has no `main`"))?;
        let memory_of =
            |port: &Port| port.memory_kind().map_or(Ok(MemoryKind::Device), memory_named);
        let output_memories = main.results.iter().map(memory_of).collect::<Result<_>>()?;
        Self::new(executable, channels, output_memories)
    }

    /// The stored form, which also has the id of the `device` that the program was loaded on.
    pub(crate) fn serialize(&self, device: usize) -> Result<Vec<u8>> {
        let memories: Vec<_> = self.output_memories.iter().map(|it| it.name().to_owned()).collect();
        let mut out = Writer::default();
        out.raw(MAGIC).put(&device).put(&memories);
        out.put(&self.channels.sends).put(&self.channels.recvs);
        out.bytes(&self.executable.serialize()?).finish()
    }

    /// Reads what [`serialize`](Self::serialize) wrote: the program, and the id of its device.
    ///
    /// # Safety
    /// As for [`Executable::deserialize`]: the caller vouches for the native code in the bytes.
    pub(crate) unsafe fn deserialize(bytes: &[u8]) -> Result<(Self, usize)> {
        let rest = bytes.strip_prefix(MAGIC);
        let mut input = Reader(rest.ok_or_else(|| malformed("Ebbtide's plugin did not write it"))?);
        let device = input.get()?;
        let memories: Vec<String> = input.get()?;
        let memories = memories.iter().map(|name| memory_named(name)).collect::<Result<_>>()?;
        let channels = Channels { sends: input.get()?, recvs: input.get()? };
        // SAFETY: the caller vouches for the code.
        let executable = unsafe { Executable::deserialize(input.bytes()?) }?;
        input.finish()?;
        Ok((Self::new(executable, channels, memories)?, device))
    }
}
