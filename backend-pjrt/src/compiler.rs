//! Compiling modules for a client or a topology, and loading them.

use std::any::Any;
use std::sync::Arc;

use ebbtide_runtime_core::module::{self, ModuleCompiler, ModuleOptions, Modules, OptionValue};
use ebbtide_runtime_core::process::NativeCall;
use ebbtide_runtime_core::{HostCallback, Offloaded, Result, Workers, ensure, error, executable};

use crate::api::{Api, call, list, text};
use crate::executable::Executable;
use crate::module::{Code, Loaded, Module, OnDevices, Unloaded};
use crate::session::{Session, identify, is_row_major};
use crate::source::{self, Spread};
use crate::sys::{self, Handle};
use crate::{Plugin, callbacks, named, plugin, proto};

#[derive(Clone)]
pub(crate) struct Compiler(Arc<Inner>);

struct Inner {
    plugin: Plugin,
    subject: Subject,
    platform: String,
    /// The plugin's id of each device.
    ids: Vec<i64>,
    /// The platform, and the versions of the C API and of StableHLO.
    family: String,
    /// For a client, the family with the plugin's own version.
    target: String,
    identity: String,
    workers: Workers,
}

enum Subject {
    Client(Arc<Session>),
    Topology(Offloaded<Topology>),
}

struct Topology(Api, Handle);

impl Drop for Topology {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is destroyed once.
        let destroy =
            |_call| unsafe { call!(self.0, TopologyDescription_Destroy { topology: self.1 }) };
        let _ = NativeCall::begin().map(destroy);
    }
}

/// What XLA's code for this machine's processor depends on.
fn processor() -> String {
    let all = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let features = all.lines().find(|it| it.starts_with("flags") || it.starts_with("Features"));
    format!("{} {}", std::env::consts::ARCH, features.unwrap_or_default())
}

/// A plugin's version, on one short line. A long one ends with its date and its revision.
fn brief(version: &str) -> String {
    let line = version.split_whitespace().collect::<Vec<_>>().join(" ");
    format!("[{}]", &line[line.ceil_char_boundary(line.len().saturating_sub(120))..])
}

impl Compiler {
    fn new(
        plugin: Plugin,
        subject: Subject,
        platform: &str,
        ids: Vec<i64>,
        details: &str,
        workers: Workers,
    ) -> Self {
        let (family, platform) = (plugin.target(platform), platform.to_owned());
        let target = match &subject {
            Subject::Client(session) => format!("{family} {}", brief(&session.info.version)),
            Subject::Topology(_) => family.clone(),
        };
        let options = proto::switched_off(&platform);
        let identity = format!("{target} {} {ids:?} {options:?} {details}", plugin.identity());
        Self(Arc::new(Inner { plugin, subject, platform, ids, family, target, identity, workers }))
    }

    pub(crate) fn for_client(session: &Arc<Session>, options: &[(String, OptionValue)]) -> Self {
        let (info, ids) = (&session.info, session.devices.iter().map(|it| it.id).collect());
        let kinds: Vec<_> = info.devices.iter().map(|it| &it.kind).collect();
        let host = if info.name == "cpu" { processor() } else { String::new() };
        let (subject, details) = (
            Subject::Client(session.clone()),
            format!("{} {kinds:?} {host} {options:?}", info.version),
        );
        Self::new(session.plugin, subject, &info.name, ids, &details, session.workers.clone())
    }

    pub(crate) fn for_topology(
        plugin: Plugin,
        name: &str,
        options: &[(String, OptionValue)],
    ) -> Result<Self> {
        plugin::check_process()?;
        let (_call, api, values) =
            (NativeCall::begin_long()?, plugin.0.api, named::encode(options));
        // SAFETY: the name and the options outlive the call, and the topology owns what it returns.
        let (owned, platform, devices) = unsafe {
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
            let owned = Topology(api, topology);
            let platform = call!(api, TopologyDescription_PlatformName { topology })?;
            let all = call!(api, TopologyDescription_GetDeviceDescriptions { topology })?;
            let all = list(all.descriptions, all.num_descriptions).iter();
            let devices = all.map(|&it| Ok(identify(api, it)?.0)).collect::<Result<_>>()?;
            (owned, text(platform.platform_name, platform.platform_name_size), devices)
        };
        let workers = Workers::new();
        let subject = Subject::Topology(Offloaded::new(owned, &workers));
        Ok(Self::new(
            plugin,
            subject,
            &platform,
            devices,
            &format!("{name:?} {options:?}"),
            workers,
        ))
    }
}

impl Inner {
    fn options(&self, spread: &Spread, devices: &[usize]) -> Vec<u8> {
        let ids: Vec<_> = devices.iter().map(|&device| self.ids[device]).collect();
        proto::compile_options(&self.platform, &ids, spread.partitions, spread.shardy)
    }

    fn compile(&self, code: &[u8], spread: Spread) -> Result<Module> {
        let (_call, api, format) = (NativeCall::begin_long()?, self.plugin.0.api, "mlir");
        let program = sys::Program {
            code: code.as_ptr(),
            code_size: code.len(),
            format: format.as_ptr(),
            format_size: format.len(),
            ..Default::default()
        };
        let (options, program) = (self.options(&spread, &spread.devices), &raw const program);
        let (compile_options, compile_options_size) = (options.as_ptr(), options.len());
        let refused = |cause| source::explain(cause, code, self.plugin.stablehlo_version());
        let (executable, code) = match &self.subject {
            // SAFETY: the arguments outlive the call, and the result is ours.
            Subject::Client(session) => unsafe {
                let client = session.client;
                let made = call!(
                    api,
                    Client_Compile { client, program, compile_options, compile_options_size }
                );
                let loaded =
                    OnDevices::adopt(session, made.map_err(refused)?.executable, &spread.devices)?;
                (loaded.unloaded()?, Code::Loaded(loaded))
            },
            Subject::Topology(topology) => {
                let topology = topology.1;
                // SAFETY: as above.
                let made = unsafe {
                    call!(api, Compile { topology, program, compile_options, compile_options_size })
                };
                let executable = Unloaded(api, made.map_err(refused)?.executable);
                let code = Code::Stored(executable.serialize()?);
                (executable, code)
            }
        };
        NativeCall::note_use();
        Module::describe(&executable, (&self.target, is_row_major(&self.platform)), spread, code)
    }

    /// # Safety
    /// The module's code is what a compiler made.
    unsafe fn place(
        &self,
        session: &Arc<Session>,
        module: &Module,
        devices: &[usize],
    ) -> Result<Loaded> {
        let as_compiled = devices == module.spread.devices;
        if let Code::Loaded(loaded) = &module.code
            && as_compiled
            && Arc::ptr_eq(&loaded.session, session)
        {
            return Ok(loaded.clone());
        }
        let (_call, binary) = (NativeCall::begin_long()?, module.binary()?);
        // The stored options may hold more than ours, so they are replaced only to move it.
        let options = if as_compiled { Vec::new() } else { self.options(&module.spread, devices) };
        // SAFETY: the caller's promise, the arguments outlive the call, and the result is ours.
        unsafe {
            let made = call!(
                session.api,
                Executable_DeserializeAndLoad {
                    client: session.client,
                    serialized_executable: binary.as_ptr(),
                    serialized_executable_size: binary.len(),
                    overridden_serialized_compile_options: if as_compiled {
                        std::ptr::null()
                    } else {
                        options.as_ptr()
                    },
                    overridden_serialized_compile_options_size: options.len(),
                }
            )?;
            NativeCall::note_use();
            OnDevices::adopt(session, made.loaded_executable, devices)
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
        self.0.ids.len()
    }

    fn stablehlo_version(&self) -> Option<[u32; 3]> {
        self.0.plugin.stablehlo_version()
    }

    fn compile(&self, code: Arc<[u8]>, options: &ModuleOptions) -> Result<Arc<dyn module::Module>> {
        plugin::check_process()?;
        if let Subject::Client(session) = &self.0.subject {
            session.order.check_open()?;
        }
        let spread = source::check(source::without_mark(&code), options, self.0.ids.len())?;
        let inner = self.0.clone();
        let compile = move || inner.compile(source::without_mark(&code), spread);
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
        let Subject::Client(session) = &self.0.subject else {
            return Err(error!(Unsupported, "a topology has no devices to load a module on"));
        };
        session.order.check_open()?;
        let (ours, theirs) = (&self.0.target, module.target().to_owned());
        let module = (module as Arc<dyn Any + Send + Sync>).downcast::<Module>().ok();
        // A topology has no version of the plugin's to give, and the first release stored none.
        let module =
            module.filter(|_| *ours == theirs || self.0.family == theirs).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "the module is for {theirs}, but this client is {ours}; compile it again"
                )
            })?;
        let (needed, given) = (module.spread.devices.len(), devices.len());
        ensure!(
            given == needed || (needed == 1 && given > 0),
            InvalidArgument,
            "the module was compiled for {needed} devices, but {given} were given"
        );
        source::check_devices(devices, session.devices.len())?;
        callbacks::check(&callbacks, &module.demands, session)?;
        let (inner, own, code, all) =
            (self.0.clone(), session.clone(), module.clone(), devices.to_vec());
        let place = move || {
            // SAFETY: the caller's promise.
            all.chunks(needed).map(|group| unsafe { inner.place(&own, &code, group) }).collect()
        };
        let groups: Vec<_> = self.0.workers.run_abandonable(place)?;
        Ok(Arc::new(Executable::new(session, &module, groups, callbacks)?))
    }
}
