//! StableHLO modules at the client level.
//!
//! A [`ModuleCompiler`] turns StableHLO into a [`Module`], which can be stored and needs no device.
//! A client that has the [`Modules`] ability also loads a module, which gives an [`Executable`].

use std::any::Any;
use std::sync::Arc;

use crate::contract::executable::{Description, Executable};
use crate::contract::{HostCallback, Result};
use crate::error;

/// How a module is spread over devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModuleOptions {
    /// How many copies run side by side. The default is what the module's text declares, or one.
    pub replicas: Option<usize>,
    /// How many devices share each copy. The default is what the module's text declares, or one.
    pub partitions: Option<usize>,
    /// The device of each partition of the first replica, then of the second, and so on. The
    /// default is the first devices, in order.
    pub devices: Option<Vec<usize>>,
}

/// The value of a plugin's option, or of a platform's attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum OptionValue {
    /// A text.
    Text(String),
    /// A whole number.
    Int(i64),
    /// A list of whole numbers.
    Ints(Vec<i64>),
    /// A real number.
    Float(f32),
    /// A truth value.
    Bool(bool),
}

macro_rules! option_values {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        impl From<$type> for OptionValue {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*)*};
}

option_values!(Text: String, &str; Int: i64, i32; Ints: Vec<i64>; Float: f32; Bool: bool;);

/// A compiled module.
pub trait Module: Any + Send + Sync {
    /// The module's inputs, outputs and memory needs on each device.
    fn description(&self) -> &Description;

    /// The [`ModuleCompiler::target`] that it was compiled for.
    fn target(&self) -> &str;

    /// The devices that it was compiled for, as in [`ModuleOptions::devices`].
    fn devices(&self) -> &[usize];

    /// The module's stored form, which starts with a [`ModuleHeader`].
    fn serialize(&self) -> Result<Vec<u8>>;
}

/// The start of every stored [`Module`]. It can be read without the backend that made the module.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModuleHeader {
    /// The [`ModuleCompiler::target`] that it was compiled for.
    pub target: String,
    /// The module's inputs, outputs and memory needs on each device.
    pub description: Description,
    /// How many devices share each replica.
    pub partitions: usize,
    /// The devices that it was compiled for, as in [`ModuleOptions::devices`].
    pub devices: Vec<usize>,
}

/// Compiles modules, for a client's devices or for a *topology*: a description of devices that need
/// not be present.
pub trait ModuleCompiler: Send + Sync {
    /// The platform that it compiles for.
    fn platform(&self) -> &str;

    /// A name for the kind of client that can load the modules that it compiles.
    fn target(&self) -> &str;

    /// A text that changes whenever the same module and options might compile differently, such as
    /// with the compiler's version. It is part of the compile cache's keys.
    fn identity(&self) -> &str;

    /// How many devices it compiles for.
    fn device_count(&self) -> usize;

    /// The newest version of StableHLO that the compiler reads, if that is known.
    fn stablehlo_version(&self) -> Option<[u32; 3]>;

    /// How many [indexed](crate::CallbackRole::Indexed) host callbacks the module in `code` calls,
    /// or `None` if that cannot be told. The facade uses it to refuse a list of callbacks that is
    /// too long.
    fn count_callbacks(&self, _code: &[u8]) -> Option<usize> {
        None
    }

    /// Reads what [`Module::serialize`] wrote for one of this backend's modules. It runs nothing.
    fn read_module(&self, _bytes: &[u8]) -> Result<Arc<dyn Module>> {
        Err(error!(Unsupported, "{} reads no stored modules", self.platform()))
    }

    /// Compiles StableHLO text or bytecode. An [interrupt](crate::interruptible) ends the wait for
    /// it.
    fn compile(&self, code: Arc<[u8]>, options: &ModuleOptions) -> Result<Arc<dyn Module>>;
}

/// The ability of a [`Client`](crate::client::Client) to compile and load modules.
pub trait Modules: ModuleCompiler {
    /// Makes a module ready to run on `devices`, in which no device appears twice.
    ///
    /// A module that was compiled for several devices needs exactly that many, and runs on all of
    /// them at once. A module for one device runs on each of `devices` independently.
    ///
    /// # Safety
    /// A module may contain native code. So if it was read from bytes, those must be the unchanged
    /// bytes of a module that a compiler made.
    unsafe fn load_module(
        &self,
        module: Arc<dyn Module>,
        devices: &[usize],
        callbacks: Vec<HostCallback>,
    ) -> Result<Arc<dyn Executable>>;
}
