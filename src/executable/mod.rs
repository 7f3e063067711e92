//! Executables: programs that map inputs to fresh outputs.

mod format;
mod loaded;
mod topology;

use std::fmt;
use std::sync::{Arc, OnceLock};

use ebbtide_runtime_core::error;
use ebbtide_runtime_core::executable::{self, Description};
use sha2::{Digest, Sha256};

pub use self::format::SavedCallback;
pub(crate) use self::loaded::Loaded;
pub use self::loaded::{Execution, LoadOptions, LoadedExecutable};
pub(crate) use self::sealed::Site;
pub(crate) use self::topology::Toolchain;
pub use self::topology::Topology;
use crate::profile::span;
use crate::{Client, HostCallback, MemoryNeeds, Plan, Result, Traceback, ValueType, cache};

/// What an executable is compiled from: a [`Graph`](crate::Graph), or StableHLO.
pub trait Program: sealed::Program {}

impl<P: sealed::Program> Program for P {}

pub(crate) mod sealed {
    use crate::{Client, Executable, Result, Topology};

    /// What a program is compiled for.
    #[derive(Clone, Copy)]
    pub enum Site<'a> {
        Client(&'a Client),
        Topology(&'a Topology),
    }

    pub trait Program {
        fn compile(&self, site: Site<'_>) -> Result<Executable>;
    }
}

impl<'a> Site<'a> {
    #[track_caller]
    fn compile(self, program: &impl Program) -> Result<Executable> {
        let _span = span!("compile", kind = "executable");
        let Executable(inner, _) = program.compile(self)?;
        let backtraces = matches!(self, Self::Client(client) if client.backtraces());
        Ok(Executable(inner, Traceback::capture_with(backtraces)))
    }

    pub(crate) fn platform(self) -> &'a str {
        match self {
            Self::Client(client) => client.raw_platform(),
            Self::Topology(topology) => topology.raw_platform(),
        }
    }

    /// The target of the kernels that are compiled here. It is empty where none can be.
    pub(crate) fn kernel_target(self) -> Result<String> {
        Ok(match self {
            Self::Client(client) => client
                .live()?
                .backend
                .compiler()
                .map(|it| it.target().to_owned())
                .unwrap_or_default(),
            Self::Topology(topology) => topology.kernel_compiler()?.target().to_owned(),
        })
    }
}

/// What a stored executable's payload is.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Graph = 0,
    Module = 1,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    File,
    /// It need not be readable, but must tell executables apart.
    Fingerprint,
}

/// What each kind of program compiles to.
pub(crate) trait Compiled: Send + Sync {
    fn description(&self) -> &Description;

    fn kind(&self) -> Kind;

    fn payload(&self, purpose: Purpose) -> Result<Vec<u8>>;

    fn plan(&self) -> Option<Plan> {
        None
    }

    /// The ids of the devices to load it on if none are named.
    fn default_devices(&self) -> Vec<usize> {
        vec![0]
    }

    /// The client is of the right platform, and the devices are its own and differ.
    fn load(
        &self,
        client: &Client,
        target: &str,
        devices: &[usize],
        callbacks: &[HostCallback],
    ) -> Result<Arc<dyn executable::Executable>>;
}

/// A compiled program that is on no device yet. Clones are cheap.
#[derive(Clone)]
pub struct Executable(Arc<Inner>, Traceback);

struct Inner {
    platform: String,
    target: String,
    compiled: Box<dyn Compiled>,
    saved: Vec<SavedCallback>,
    fingerprint: OnceLock<String>,
}

impl Executable {
    pub(crate) fn new(platform: &str, target: &str, compiled: impl Compiled + 'static) -> Self {
        Self::of(platform.to_owned(), target.to_owned(), Box::new(compiled), Vec::new())
    }

    #[track_caller]
    fn of(
        platform: String,
        target: String,
        compiled: Box<dyn Compiled>,
        saved: Vec<SavedCallback>,
    ) -> Self {
        let inner = Inner { platform, target, compiled, saved, fingerprint: OnceLock::new() };
        Self(Arc::new(inner), Traceback::capture_with(false))
    }

    /// Where it was compiled or deserialized.
    pub fn traceback(&self) -> &Traceback {
        &self.1
    }

    #[inline]
    fn description(&self) -> &Description {
        self.0.compiled.description()
    }

    /// Its program's name.
    pub fn name(&self) -> &str {
        &self.description().name
    }

    /// The backend that it is for, as [`Client::raw_platform`] names it.
    pub fn raw_platform(&self) -> &str {
        &self.0.platform
    }

    /// What its code runs on, such as `sm_90`.
    pub fn target(&self) -> &str {
        &self.0.target
    }

    /// The types of its inputs.
    pub fn parameter_shapes(&self) -> &[ValueType] {
        &self.description().parameters
    }

    /// The indices of the inputs that an execution takes over.
    pub fn donated(&self) -> &[usize] {
        &self.description().donated
    }

    /// The types of its outputs.
    pub fn output_shapes(&self) -> &[ValueType] {
        &self.description().outputs
    }

    /// The memory that one execution needs on one device, with its planned peak.
    pub fn memory_needs(&self) -> MemoryNeeds {
        self.description().memory
    }

    /// The bytes of its compiled code. Functions of this process count for nothing.
    pub fn code_size(&self) -> u64 {
        self.description().code_size
    }

    /// Where each value of a graph lies, and when.
    pub fn plan(&self) -> Result<Plan> {
        self.0.compiled.plan().ok_or_else(|| error!(Unsupported, "only a graph has a plan"))
    }

    /// 64 hexadecimal digits that are the same for the same program, code and target, in any process.
    /// With a Rust closure in it they hold only in this process, while that kernel lives.
    pub fn fingerprint(&self) -> Result<&str> {
        if self.0.fingerprint.get().is_none() {
            let digest = Sha256::digest(self.contents(Purpose::Fingerprint, &[])?);
            let _ = self.0.fingerprint.set(cache::hex(&digest));
        }
        Ok(self.0.fingerprint.get().expect("set above"))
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
    /// Compiles a program for this client's devices. A graph's memory is planned under the garbage
    /// settings in force.
    #[track_caller]
    pub fn compile(&self, program: &impl Program) -> Result<Executable> {
        Site::Client(self).compile(program)
    }

    /// [`compile`](Self::compile), and then [`load`](Self::load).
    #[track_caller]
    pub fn compile_and_load(
        &self,
        program: &impl Program,
        options: LoadOptions,
    ) -> Result<LoadedExecutable> {
        self.load(&self.compile(program)?, options)
    }

    /// [`Executable::deserialize`], and then [`load`](Self::load).
    ///
    /// # Safety
    /// As for `Executable::deserialize`.
    #[track_caller]
    pub unsafe fn deserialize_executable(
        &self,
        bytes: &[u8],
        options: LoadOptions,
    ) -> Result<LoadedExecutable> {
        // SAFETY: the caller's promise.
        self.load(&unsafe { Executable::deserialize(bytes) }?, options)
    }

    /// Every loaded executable that has not been dropped, in no particular order.
    pub fn live_executables(&self) -> Result<Vec<LoadedExecutable>> {
        Ok(self.live()?.executables.live().into_iter().map(LoadedExecutable).collect())
    }
}
