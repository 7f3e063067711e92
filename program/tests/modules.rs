//! Caching and storing modules, with a backend that is no PJRT plugin.
#![cfg(not(ebbtide_loom))]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ebbtide_program::{CompileCache, CompiledModule, CompiledProgram, Payload, Result};
use ebbtide_runtime_core::executable::Description;
use ebbtide_runtime_core::module::{Module, ModuleCompiler, ModuleHeader, ModuleOptions};
use ebbtide_runtime_core::wire::{Reader, Writer};

/// A module whose compiled code is its source.
struct FakeModule {
    header: ModuleHeader,
    code: Vec<u8>,
}

impl Module for FakeModule {
    fn description(&self) -> &Description {
        &self.header.description
    }

    fn target(&self) -> &str {
        &self.header.target
    }

    fn devices(&self) -> &[usize] {
        &self.header.devices
    }

    fn serialize(&self) -> Result<Vec<u8>> {
        Writer::default().put(&self.header).bytes(&self.code).finish()
    }
}

/// Counts the modules that it compiles, and those that it reads.
#[derive(Default)]
struct FakeCompiler {
    compiled: AtomicUsize,
    read: AtomicUsize,
}

impl ModuleCompiler for FakeCompiler {
    fn platform(&self) -> &str {
        "abacus"
    }

    fn target(&self) -> &str {
        "v1"
    }

    fn identity(&self) -> &str {
        "abacus v1"
    }

    fn device_count(&self) -> usize {
        4
    }

    fn stablehlo_version(&self) -> Option<[u32; 3]> {
        None
    }

    fn read_module(&self, bytes: &[u8]) -> Result<Arc<dyn Module>> {
        self.read.fetch_add(1, SeqCst);
        let mut input = Reader(bytes);
        Ok(Arc::new(FakeModule { header: input.get()?, code: input.bytes()?.to_vec() }))
    }

    fn compile(&self, code: Arc<[u8]>, _: &ModuleOptions) -> Result<Arc<dyn Module>> {
        self.compiled.fetch_add(1, SeqCst);
        let mut header = ModuleHeader::default();
        header.description.name = "sum".to_owned();
        header.partitions = 1;
        header.devices = vec![3];
        Ok(Arc::new(FakeModule { header, code: code.to_vec() }))
    }
}

fn compile(compiler: &FakeCompiler, code: &[u8], cache: &CompileCache) -> Result<CompiledModule> {
    CompiledModule::compile(compiler, code.into(), &ModuleOptions::default(), cache)
}

#[test]
fn a_stored_module_is_described_without_a_backend_and_read_by_the_one_that_loads_it() -> Result<()>
{
    let compiler = FakeCompiler::default();
    let module = compile(&compiler, b"add", &CompileCache::off())?;
    let expected = module.for_backend(&compiler)?.serialize()?;
    let written = CompiledProgram::new("abacus", "v1", Payload::Module(module));
    let file = written.serialize()?;

    let read = CompiledProgram::deserialize(&file)?;
    let Payload::Module(module) = read.payload() else { panic!("{read:?}") };
    assert_eq!(read.description().name, "sum");
    assert_eq!(module.devices(), [3]);
    assert_eq!(read.fingerprint()?, written.fingerprint()?);
    assert_eq!(read.serialize()?, file);
    assert_eq!(compiler.read.load(SeqCst), 0);

    assert_eq!(module.for_backend(&compiler)?.serialize()?, expected);
    assert_eq!(compiler.read.load(SeqCst), 1);
    Ok(())
}

#[test]
fn a_cache_hit_is_read_by_the_backend_that_was_asked_to_compile() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let cache = CompileCache::new(folder.path(), 1 << 20);
    let compiler = FakeCompiler::default();
    for code in [b"add", b"add", b"mul"] {
        compile(&compiler, code, &cache)?;
    }
    assert_eq!(compiler.compiled.load(SeqCst), 2);
    assert_eq!(compiler.read.load(SeqCst), 1);
    Ok(())
}
