//! Executables: compiled programs that map inputs to outputs.
//!
//! A [`Program`], which is a graph or a StableHLO module, is compiled for a client or for a
//! [`Topology`]. The result is an [`Executable`], which is on no device and can be serialized.
//! Loading that on a client's devices gives a [`LoadedExecutable`] (`loaded`), which can be run
//! (`execute`). `held` checks the existing arrays that a graph is loaded with.
//!
//! An `Executable` is a shared handle to a [`CompiledProgram`] of `ebbtide_program`, and that crate
//! has the stored format. The modules `graph` and `stablehlo` compile and load their own kinds.

mod execute;
mod held;
mod loaded;
mod topology;

use std::fmt;
use std::sync::{Arc, OnceLock};

use ebbtide_program::{CompiledProgram, Payload};
use ebbtide_runtime_core::error;
use ebbtide_runtime_core::executable::Description;

pub use self::execute::Execution;
pub(crate) use self::loaded::Loaded;
pub use self::loaded::{LoadOptions, LoadedExecutable};
pub(crate) use self::sealed::CompileFor;
pub(crate) use self::topology::Toolchain;
pub use self::topology::Topology;
use crate::profile::span;
use crate::{
    Array, Client, HeldArray, Kernel, MemoryNeeds, Plan, Result, SavedCallback, ScalarParameter,
    Traceback, ValueType,
};

/// What an executable is compiled from: a [`Graph`](crate::Graph), or a
/// [`StableHlo`](crate::StableHlo) module.
pub trait Program: sealed::Program {}

impl<P: sealed::Program> Program for P {}

/// Other crates cannot name these items, so they cannot implement [`Program`].
pub(crate) mod sealed {
    use crate::{Client, Executable, Result, Topology};

    /// What a program is compiled for.
    #[derive(Clone, Copy)]
    pub enum CompileFor<'a> {
        Client(&'a Client),
        Topology(&'a Topology),
    }

    pub trait Program {
        fn compile(&self, compile_for: CompileFor<'_>) -> Result<Executable>;
    }
}

impl<'a> CompileFor<'a> {
    /// Compiles `program`, and records the user's call as the executable's traceback.
    #[track_caller]
    fn compile(self, program: &impl Program) -> Result<Executable> {
        let _span = span!("compile", kind = "executable");
        let Executable { inner, .. } = program.compile(self)?;
        let backtraces = matches!(self, Self::Client(client) if client.backtraces());
        Ok(Executable { inner, traceback: Traceback::capture_with(backtraces) })
    }

    pub(crate) fn platform(self) -> &'a str {
        match self {
            Self::Client(client) => client.raw_platform(),
            Self::Topology(topology) => topology.raw_platform(),
        }
    }

    /// The target that kernels are compiled for. It is empty if a client's backend has no compiler.
    pub(crate) fn kernel_target(self) -> Result<String> {
        Ok(match self {
            Self::Client(client) => {
                let compiler = client.live()?.backend.compiler();
                compiler.map(|compiler| compiler.target().to_owned()).unwrap_or_default()
            }
            Self::Topology(topology) => topology.kernel_compiler()?.target().to_owned(),
        })
    }
}

/// A compiled program that is on no device yet. Clones are cheap.
#[derive(Clone)]
pub struct Executable {
    inner: Arc<Inner>,
    traceback: Traceback,
}

/// Loading runs the program's native code with no further promise from the user. That is sound
/// because an executable comes only from compiling, where every kernel's `Source` is safe code or
/// has been vouched for, or from the unsafe [`Executable::deserialize`].
struct Inner {
    program: CompiledProgram,
    local: LocalParts,
    /// Hashing the program takes time, so it is done on the first request.
    fingerprint: OnceLock<String>,
}

/// What is known of an executable only in the process that compiled it, and is never serialized.
#[derive(Default)]
pub(crate) struct LocalParts {
    /// The kernels of a graph that was compiled for a client, in the order of the graph's own list.
    /// Loading the graph on that client uses them again. For a closure there is no other way.
    pub(crate) kernels: Vec<Kernel>,
    /// The arrays that a graph was built with, which it holds unless it is loaded with others.
    pub(crate) held: Vec<Array>,
    /// The device that a graph is loaded on by default, if it holds no arrays.
    pub(crate) device: usize,
    /// How many callbacks a module finds by their positions, if its source showed that.
    pub(crate) callback_count: Option<usize>,
}

impl Executable {
    #[track_caller]
    pub(crate) fn new(program: CompiledProgram, local: LocalParts) -> Self {
        let inner = Arc::new(Inner { program, local, fingerprint: OnceLock::new() });
        Self { inner, traceback: Traceback::capture_with(false) }
    }

    /// Where the executable was compiled or deserialized.
    pub fn traceback(&self) -> &Traceback {
        &self.traceback
    }

    #[inline]
    fn program(&self) -> &CompiledProgram {
        &self.inner.program
    }

    #[inline]
    fn description(&self) -> &Description {
        self.program().description()
    }

    /// The name of the graph or the module.
    pub fn name(&self) -> &str {
        &self.description().name
    }

    /// The backend that the executable is for, as [`Client::raw_platform`] names it.
    pub fn raw_platform(&self) -> &str {
        self.program().platform()
    }

    /// What the executable's code runs on, such as `sm_90`.
    pub fn target(&self) -> &str {
        self.program().target()
    }

    /// The types of the inputs.
    pub fn parameter_shapes(&self) -> &[ValueType] {
        &self.description().parameters
    }

    /// The indices of the inputs that an execution takes over, in rising order.
    pub fn donated(&self) -> &[usize] {
        &self.description().donated
    }

    /// The scalars that each call gives, in order.
    pub fn scalar_parameters(&self) -> &[ScalarParameter] {
        &self.description().scalars
    }

    /// The existing arrays that a graph holds on each device, in order.
    pub fn held_arrays(&self) -> &[HeldArray] {
        &self.description().held
    }

    /// The types of the outputs.
    pub fn output_shapes(&self) -> &[ValueType] {
        &self.description().outputs
    }

    /// The memory that one execution needs on one device, with its planned peak.
    pub fn memory_needs(&self) -> MemoryNeeds {
        self.description().memory
    }

    /// The size of the compiled code, in bytes. A kernel that is a function of this process, such
    /// as a Rust closure, adds nothing to it.
    pub fn code_size(&self) -> u64 {
        self.description().code_size
    }

    /// Where each value of a graph lies, and when. It fails for a module that a plugin compiled.
    pub fn plan(&self) -> Result<Plan> {
        match self.program().payload() {
            Payload::Graph(graph) => Ok(graph.plan()),
            _ => Err(error!(Unsupported, "only a graph has a plan")),
        }
    }

    /// 64 hexadecimal digits that are the same, in any process, for the same program, code and
    /// target. If the program has a Rust closure, the digits identify it only in this process, and
    /// only while that kernel is alive.
    pub fn fingerprint(&self) -> Result<&str> {
        if let Some(known) = self.inner.fingerprint.get() {
            return Ok(known);
        }
        let computed = self.program().fingerprint()?;
        Ok(self.inner.fingerprint.get_or_init(|| computed))
    }

    /// Writes bytes that [`deserialize`](Self::deserialize) reads, in any process and any later
    /// release. It fails for a graph that has a Rust closure or another function of this process.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        self.program().serialize()
    }

    /// Reads what [`serialize`](Self::serialize) wrote. Bytes that are cut short, altered by
    /// accident or of a newer format are refused. It needs no backend.
    ///
    /// # Safety
    /// The bytes hold native code, which loading and executing will run. Whoever made them has
    /// vouched for their kernels, and nobody has forged them: the checksum is no signature.
    #[track_caller]
    pub unsafe fn deserialize(bytes: &[u8]) -> Result<Self> {
        Ok(Self::new(CompiledProgram::deserialize(bytes)?, LocalParts::default()))
    }

    /// The callbacks that were stored with a deserialized executable, for binding them again.
    pub fn saved_callbacks(&self) -> &[SavedCallback] {
        self.program().saved_callbacks()
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Executable({}: {:?} -> {:?})",
            self.name(),
            self.parameter_shapes(),
            self.output_shapes()
        )
    }
}

impl Client {
    /// Compiles a program for this client's devices. A graph's memory is planned under the client's
    /// present [garbage settings](Self::gc_settings).
    #[track_caller]
    pub fn compile(&self, program: &impl Program) -> Result<Executable> {
        CompileFor::Client(self).compile(program)
    }

    /// Calls [`compile`](Self::compile), and then [`load`](Self::load).
    #[track_caller]
    pub fn compile_and_load(
        &self,
        program: &impl Program,
        options: LoadOptions,
    ) -> Result<LoadedExecutable> {
        self.load(&self.compile(program)?, options)
    }

    /// Calls [`Executable::deserialize`], and then [`load`](Self::load).
    ///
    /// # Safety
    /// As for `Executable::deserialize`: the bytes hold native code, which the caller vouches for.
    #[track_caller]
    pub unsafe fn deserialize_executable(
        &self,
        bytes: &[u8],
        options: LoadOptions,
    ) -> Result<LoadedExecutable> {
        // SAFETY: the caller vouches for the code in the bytes.
        self.load(&unsafe { Executable::deserialize(bytes) }?, options)
    }

    /// Every loaded executable that has not been dropped, in no particular order.
    pub fn live_executables(&self) -> Result<Vec<LoadedExecutable>> {
        Ok(self.live()?.executables.live().into_iter().map(LoadedExecutable).collect())
    }
}
