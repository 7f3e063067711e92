//! StableHLO modules that a backend has compiled as a whole, as a PJRT plugin does.
//!
//! Only the backend understands such a module. This file caches it and stores it. Every stored
//! module starts with a [`ModuleHeader`], so a file can be read and described with no backend at
//! hand; the rest of the bytes are left for the backend that loads the module.

use std::fmt;
use std::sync::Arc;

use ebbtide_runtime_core::executable::Description;
use ebbtide_runtime_core::module::{Module, ModuleCompiler, ModuleHeader, ModuleOptions};
use ebbtide_runtime_core::wire::{self, Reader, Writer};
use sha2::{Digest, Sha256};

use crate::cache::Key;
use crate::compiled::Purpose;
use crate::{CompileCache, Result};

/// A StableHLO module that a backend's [`ModuleCompiler`] has compiled.
pub struct CompiledModule {
    /// A hash of the module's source and options. A fingerprint covers this in place of the
    /// compiled code, because XLA's output differs from one compile of a module to the next.
    source_hash: Vec<u8>,
    form: Form,
}

enum Form {
    /// The backend's own object, from a compile or from the cache.
    Backend(Arc<dyn Module>),
    /// What a file had. The bytes are the whole stored module, its header included.
    Stored { header: Box<ModuleHeader>, bytes: Vec<u8> },
}

impl CompiledModule {
    /// Compiles `code`, which is text or MLIR bytecode, unless `cache` has the result already.
    pub fn compile(
        compiler: &dyn ModuleCompiler,
        code: Arc<[u8]>,
        options: &ModuleOptions,
        cache: &CompileCache,
    ) -> Result<Self> {
        let source_hash = hash_source(&code, options)?;
        let key = Key::new(&[b"module", compiler.identity().as_bytes(), &source_hash]);
        let module = match cache.get(key).and_then(|hit| compiler.read_module(&hit).ok()) {
            Some(module) => module,
            None => {
                let module = compiler.compile(code, options)?;
                // Some plugins cannot serialize a module. That is no error; it is just not cached.
                if cache.folder().is_some()
                    && let Ok(bytes) = module.serialize()
                {
                    cache.put(key, &bytes);
                }
                module
            }
        };
        Ok(Self { source_hash, form: Form::Backend(module) })
    }

    /// The ids of the devices that the module was compiled for, as in [`ModuleOptions::devices`].
    pub fn devices(&self) -> &[usize] {
        match &self.form {
            Form::Backend(module) => module.devices(),
            Form::Stored { header, .. } => &header.devices,
        }
    }

    /// The module as an object that a backend can load. If the module came from a file, `backend`
    /// is asked to read it now.
    // Hidden because only the `ebbtide` crate needs it, to load a module.
    #[doc(hidden)]
    pub fn for_backend(&self, backend: &dyn ModuleCompiler) -> Result<Arc<dyn Module>> {
        match &self.form {
            Form::Backend(module) => Ok(module.clone()),
            Form::Stored { bytes, .. } => backend.read_module(bytes),
        }
    }

    #[inline]
    pub(crate) fn description(&self) -> &Description {
        match &self.form {
            Form::Backend(module) => module.description(),
            Form::Stored { header, .. } => &header.description,
        }
    }

    /// The module's part of a file, or of what a fingerprint hashes.
    pub(crate) fn payload(&self, purpose: Purpose) -> Result<Vec<u8>> {
        let mut out = Writer::default();
        out.bytes(&self.source_hash);
        if purpose == Purpose::File {
            match &self.form {
                Form::Backend(module) => out.bytes(&module.serialize()?),
                Form::Stored { bytes, .. } => out.bytes(bytes),
            };
        }
        out.finish()
    }

    /// Reads what [`payload`](Self::payload) wrote for a file.
    pub(crate) fn read(payload: &[u8]) -> Result<Self> {
        let mut input = Reader(payload);
        let source_hash = wire::copy(input.bytes()?)?;
        let bytes = input.bytes()?;
        let header = Box::new(Reader(bytes).get()?);
        input.finish()?;
        Ok(Self { source_hash, form: Form::Stored { header, bytes: wire::copy(bytes)? } })
    }
}

impl fmt::Debug for CompiledModule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompiledModule({})", self.description().name)
    }
}

fn hash_source(code: &[u8], options: &ModuleOptions) -> Result<Vec<u8>> {
    let ModuleOptions { replicas, partitions, devices, .. } = options;
    let options = Writer::default().put(replicas).put(partitions).put(devices).finish()?;
    Ok(Sha256::new().chain_update(options).chain_update(code).finalize().to_vec())
}
