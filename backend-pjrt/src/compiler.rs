//! Compiles modules for a client or for a topology, and loads them on a client's devices.
//!
//! A topology is a plugin's description of devices that need not be present. It can only compile.

use std::any::Any;
use std::ptr;
use std::sync::Arc;

use ebbtide_pjrt_sys::{self as sys, Handle, init};
use ebbtide_runtime_core::module::{self, ModuleCompiler, ModuleOptions, Modules, OptionValue};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::support::processor_features;
use ebbtide_runtime_core::{HostCallback, Offloaded, Result, Workers, ensure, error, executable};

use crate::api::{Api, call, list, text};
use crate::executable::Executable;
use crate::library::{self, Library};
use crate::module::{Code, Module};
use crate::plugin_executable::{LoadedExecutable, SharedExecutable, UnloadedExecutable};
use crate::session::{Session, id_and_kind, is_row_major};
use crate::source::{self, Placement};
use crate::{callbacks, named_values, proto};

/// The state is shared because a compile that was interrupted goes on in the background.
#[derive(Clone)]
pub(crate) struct Compiler(Arc<Inner>);

struct Inner {
    library: &'static Library,
    compiles_for: CompilesFor,
    platform: String,
    /// The plugin's id for each device.
    device_ids: Vec<i64>,
    /// Names the platform, and the versions of the C API and of StableHLO.
    family: String,
    /// What compiled modules are labelled with, and what loading checks. For a topology it is the
    /// family, and for a client the family followed by the plugin's own version.
    target: String,
    /// All that the compiler's output depends on, apart from the module and its options. It is part
    /// of each key in the compile cache.
    identity: String,
    workers: Workers,
}

enum CompilesFor {
    Client(Arc<Session>),
    Topology(Offloaded<Topology>),
}

/// Owns a `PJRT_TopologyDescription`.
struct Topology {
    api: Api,
    handle: Handle<sys::TopologyDescription>,
}

impl Drop for Topology {
    fn drop(&mut self) {
        let topology = self.handle;
        // SAFETY: `self` owns the topology, and this is its last use.
        let destroy = |_call| unsafe { call!(self.api, TopologyDescription_Destroy { topology }) };
        let _ = NativeCall::begin().map(destroy);
    }
}

/// This machine's architecture and instruction sets, which XLA's code for the CPU depends on.
fn processor() -> String {
    format!("{} {:x?}", std::env::consts::ARCH, processor_features())
}

/// A plugin's version on one short line. Of a long version only the end is kept, because that is
/// where its date and its revision are.
fn short_version(version: &str) -> String {
    let line = version.split_whitespace().collect::<Vec<_>>().join(" ");
    format!("[{}]", &line[line.ceil_char_boundary(line.len().saturating_sub(120))..])
}

impl Compiler {
    /// `details` is whatever else about the client or the topology belongs in the identity.
    fn new(
        library: &'static Library,
        compiles_for: CompilesFor,
        platform: &str,
        device_ids: Vec<i64>,
        details: &str,
        workers: Workers,
    ) -> Self {
        let family = library.target_family(platform);
        let target = match &compiles_for {
            CompilesFor::Client(session) => {
                format!("{family} {}", short_version(&session.info.version))
            }
            CompilesFor::Topology(_) => family.clone(),
        };
        let options = proto::switched_off(platform);
        let identity =
            format!("{target} {} {device_ids:?} {options:?} {details}", library.identity());
        let platform = platform.to_owned();
        Self(Arc::new(Inner {
            library,
            compiles_for,
            platform,
            device_ids,
            family,
            target,
            identity,
            workers,
        }))
    }

    pub(crate) fn for_client(session: &Arc<Session>, options: &[(String, OptionValue)]) -> Self {
        let info = &session.info;
        let ids = session.devices.iter().map(|it| it.id).collect();
        let kinds: Vec<_> = info.devices.iter().map(|it| &it.kind).collect();
        let host = if info.name == "cpu" { processor() } else { String::new() };
        let details = format!("{} {kinds:?} {host} {options:?}", info.version);
        let client = CompilesFor::Client(session.clone());
        Self::new(session.library, client, &info.name, ids, &details, session.workers.clone())
    }

    pub(crate) fn for_topology(
        library: &'static Library,
        name: &str,
        options: &[(String, OptionValue)],
    ) -> Result<Self> {
        library::check_process()?;
        let _call = NativeCall::begin_long()?;
        let api = library.api;
        let values = named_values::encode(options);
        // SAFETY: the name and the options outlive the call. `owned` keeps the topology alive, and
        // the topology owns the text and the descriptions that it returns.
        let (owned, platform, ids) = unsafe {
            let topology = call!(
                api,
                TopologyDescription_Create {
                    topology_name: name.as_ptr(),
                    topology_name_size: name.len(),
                    create_options: values.as_ptr(),
                    num_options: values.len(),
                }
            )?
            .topology;
            let owned = Topology { api, handle: topology };
            let platform = call!(api, TopologyDescription_PlatformName { topology })?;
            let all = call!(api, TopologyDescription_GetDeviceDescriptions { topology })?;
            let all = list(all.descriptions, all.num_descriptions).iter();
            let ids = all.map(|&it| Ok(id_and_kind(api, it)?.0)).collect::<Result<_>>()?;
            (owned, text(platform.platform_name, platform.platform_name_size), ids)
        };
        let workers = Workers::new();
        let topology = CompilesFor::Topology(Offloaded::new(owned, &workers));
        let details = format!("{name:?} {options:?}");
        Ok(Self::new(library, topology, &platform, ids, &details, workers))
    }
}

impl Inner {
    /// The serialized compile options that put a module with this `placement` on `devices`.
    fn compile_options(&self, placement: &Placement, devices: &[usize]) -> Vec<u8> {
        let ids: Vec<_> = devices.iter().map(|&device| self.device_ids[device]).collect();
        proto::compile_options(&self.platform, &ids, placement.partitions, placement.shardy)
    }

    fn compile(&self, code: &[u8], placement: Placement) -> Result<Module> {
        const FORMAT: &str = "mlir";
        source::check_bytecode(code, self.library.stablehlo_version())?;
        let _call = NativeCall::begin_long()?;
        let api = self.library.api;
        let program = init!(sys::Program {
            code: code.as_ptr().cast_mut(),
            code_size: code.len(),
            format: FORMAT.as_ptr(),
            format_size: FORMAT.len(),
        });
        let program = &raw const program;
        let options = self.compile_options(&placement, &placement.devices);
        let compile_options = options.as_ptr();
        let compile_options_size = options.len();
        let refused = |cause| source::explain(cause, code, self.library.stablehlo_version());
        let (executable, compiled) = match &self.compiles_for {
            // SAFETY: the program and the options outlive the call, which only reads them. The
            // plugin gives the executable to this call.
            CompilesFor::Client(session) => unsafe {
                let client = session.client;
                let made = call!(
                    api,
                    Client_Compile { client, program, compile_options, compile_options_size }
                );
                let handle = made.map_err(refused)?.executable;
                let loaded = LoadedExecutable::new(session, handle, &placement.devices)?;
                (loaded.unloaded()?, Code::Loaded(loaded))
            },
            CompilesFor::Topology(topology) => {
                let topology = topology.handle;
                // SAFETY: the topology, the program and the options outlive the call, which only
                // reads them.
                let made = unsafe {
                    call!(api, Compile { topology, program, compile_options, compile_options_size })
                };
                let executable =
                    UnloadedExecutable { api, handle: made.map_err(refused)?.executable };
                let code = Code::Stored(executable.serialize()?);
                (executable, code)
            }
        };
        NativeCall::note_use();
        let row_major = is_row_major(&self.platform);
        Module::describe(&executable, code, &self.target, row_major, placement, compiled)
    }

    /// Loads a module on `devices`. If it is not there already, that goes through its serialized
    /// form.
    ///
    /// # Safety
    /// The module's code must be what a compiler made, because the plugin does not check it.
    unsafe fn load_on(
        &self,
        session: &Arc<Session>,
        module: &Module,
        devices: &[usize],
    ) -> Result<SharedExecutable> {
        let as_compiled = devices == module.placement.devices;
        if let Code::Loaded(loaded) = &module.code
            && as_compiled
            && Arc::ptr_eq(&loaded.session, session)
        {
            return Ok(loaded.clone());
        }
        let _call = NativeCall::begin_long()?;
        let binary = module.binary()?;
        // The options that the plugin stored with the code may hold more settings than ours do. So
        // they are overridden only when the module has to move to other devices.
        let options =
            if as_compiled { Vec::new() } else { self.compile_options(&module.placement, devices) };
        let overriding = if as_compiled { ptr::null() } else { options.as_ptr() };
        // SAFETY: the caller vouches for the code, and the code and the options outlive the call.
        // The plugin gives the executable to this call.
        unsafe {
            let made = call!(
                session.api,
                Executable_DeserializeAndLoad {
                    client: session.client,
                    serialized_executable: binary.as_ptr(),
                    serialized_executable_size: binary.len(),
                    overridden_serialized_compile_options: overriding,
                    overridden_serialized_compile_options_size: options.len(),
                }
            )?;
            NativeCall::note_use();
            LoadedExecutable::new(session, made.loaded_executable, devices)
        }
    }
}

impl ModuleCompiler for Compiler {
    fn platform(&self) -> &str {
        &self.0.platform
    }

    fn target(&self) -> &str {
        &self.0.target
    }

    fn identity(&self) -> &str {
        &self.0.identity
    }

    fn read_module(&self, bytes: &[u8]) -> Result<Arc<dyn module::Module>> {
        crate::module::deserialize(bytes)
    }

    fn device_count(&self) -> usize {
        self.0.device_ids.len()
    }

    fn stablehlo_version(&self) -> Option<[u32; 3]> {
        self.0.library.stablehlo_version()
    }

    fn compile(&self, code: Arc<[u8]>, options: &ModuleOptions) -> Result<Arc<dyn module::Module>> {
        library::check_process()?;
        if let CompilesFor::Client(session) = &self.0.compiles_for {
            session.order.check_open()?;
        }
        let placement = source::check(
            source::without_byte_order_mark(&code),
            options,
            self.0.device_ids.len(),
        )?;
        let inner = self.0.clone();
        let compile = move || inner.compile(source::without_byte_order_mark(&code), placement);
        Ok(Arc::new(self.0.workers.run_abandonable(compile)?))
    }

    fn count_callbacks(&self, code: &[u8]) -> Option<usize> {
        source::count_callbacks(code)
    }
}

impl Modules for Compiler {
    unsafe fn load_module(
        &self,
        module: Arc<dyn module::Module>,
        devices: &[usize],
        callbacks: Vec<HostCallback>,
    ) -> Result<Arc<dyn executable::Executable>> {
        let CompilesFor::Client(session) = &self.0.compiles_for else {
            return Err(error!(Unsupported, "a topology has no devices to load a module on"));
        };
        session.order.check_open()?;
        let ours = &self.0.target;
        let theirs = module.target().to_owned();
        let module = (module as Arc<dyn Any + Send + Sync>).downcast::<Module>().ok();
        // The family alone is enough for a module that lacks the plugin's version. That is one
        // which was compiled for a topology, or stored by the first release.
        let module =
            module.filter(|_| *ours == theirs || self.0.family == theirs).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "the module is for {theirs}, but this client is {ours}; compile it again"
                )
            })?;
        let needed = module.placement.devices.len();
        let given = devices.len();
        ensure!(
            given == needed || (needed == 1 && given > 0),
            InvalidArgument,
            "the module was compiled for {needed} devices, but {given} were given"
        );
        source::check_devices(devices, session.devices.len())?;
        callbacks::check(&callbacks, &module.requirements, session)?;
        let load = {
            let inner = self.0.clone();
            let session = session.clone();
            let module = module.clone();
            let devices = devices.to_vec();
            move || {
                // SAFETY: the caller promises that the module's code is what a compiler made.
                let load_on = |group| unsafe { inner.load_on(&session, &module, group) };
                devices.chunks(needed).map(load_on).collect()
            }
        };
        let loaded: Vec<_> = self.0.workers.run_abandonable(load)?;
        Ok(Arc::new(Executable::new(session, &module, loaded, callbacks)?))
    }
}
