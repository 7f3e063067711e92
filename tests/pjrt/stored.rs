//! Tests of serialized modules, and of the compile cache.

use std::{env, fs};

use ebbtide::ErrorKind::{InvalidArgument, Unsupported};
use ebbtide::{Client, CompileCache, Executable, LoadOptions, Result, StableHlo};
use ebbtide_testkit::conformance::{ramp, values};
use ebbtide_testkit::{alone, assert_fails};

use crate::support::*;

#[test]
fn serialized_modules_run_in_another_process() -> Result<()> {
    const FOLDER: &str = "PJRT_TEST_FOLDER";
    let client = client()?;
    let folder = tempfile::tempdir().unwrap();
    let texts = [&*double("4xui32", DONATED), CALL, SHARDED];
    if env::var_os(FOLDER).is_none() {
        for (index, text) in texts.iter().enumerate() {
            let bytes = client.compile(&StableHlo::new(text))?.serialize()?;
            fs::write(folder.path().join(index.to_string()), bytes).unwrap();
        }
    }
    alone(&[(FOLDER, folder.path().to_str().unwrap())], || {
        let stored = |index: usize, options| {
            let bytes = fs::read(format!("{}/{index}", env::var(FOLDER).unwrap())).unwrap();
            // SAFETY: the parent process has just serialized these bytes.
            unsafe { client.deserialize_executable(&bytes, options) }
        };
        let double = stored(0, LoadOptions::new())?;
        let x = client.put(ramp(0, 4), [4])?;
        assert_eq!(double.fingerprint()?, load(&client, texts[0])?.fingerprint()?);
        let call = stored(1, LoadOptions::new().callback(adding(1)))?;
        assert_ne!(double.fingerprint()?, call.fingerprint()?);
        assert_eq!(values(&run(&call, &[&run(&double, &[&x])?])?)?, [1, 3, 5, 7]);
        assert!(x.is_deleted());
        let reverse =
            stored(2, LoadOptions::new().devices([client.device(3)?, client.device(2)?]))?;
        assert_eq!(run_on_all(&reverse, &[[0, 1, 2, 3], [4; 4]])?, [[4; 4], [3, 2, 1, 0]]);
        Ok(())
    });
    Ok(())
}

#[test]
fn a_module_is_refused_where_it_cannot_run() -> Result<()> {
    let native = Client::builder().platform("cpu").device_count(2).build()?;
    let module = StableHlo::new(ALL_REDUCE);
    assert_fails(native.compile(&module), Unsupported, "use the platform \"xla-cpu\"");
    let bytes = client()?.compile(&module)?.serialize()?;
    // SAFETY: this test has just serialized these bytes.
    let stored = unsafe { Executable::deserialize(&bytes) }?;
    assert_fails(native.load(&stored, LoadOptions::new()), Unsupported, "xla-cpu");
    let small = builder(false).device_count(1).build()?;
    assert_fails(small.load(&stored, LoadOptions::new()), InvalidArgument, "no device 1");
    Ok(())
}

#[test]
fn the_cache_serves_a_second_client_and_tells_options_apart() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let entries = || -> Vec<_> {
        let files = fs::read_dir(folder.path()).unwrap().map(|it| it.unwrap());
        // An entry that is written again is a new file, so its inode shows a miss.
        files.map(|it| (it.path(), std::os::unix::fs::DirEntryExt::ino(&it))).collect()
    };
    let attempt = |module: StableHlo| {
        let client = client()?;
        client.set_compile_cache(CompileCache::new(folder.path(), 1 << 24))?;
        let double = client.compile_and_load(&module, LoadOptions::new())?;
        assert_eq!(run_on_all(&double, &[[1, 2, 3, 4]])?, [[2, 4, 6, 8]]);
        Ok(double.local_devices()[0].id())
    };
    let module = StableHlo::new(double("4xui32", ""));
    attempt(module.clone())?;
    let first = entries();
    attempt(module.clone())?;
    assert!(first.len() == 1 && entries() == first);
    fs::write(&first[0].0, "damaged").unwrap();
    attempt(module.clone())?;
    assert!(entries() != first);
    assert_eq!((attempt(module.device_assignment([2]))?, entries().len()), (2, 2));
    Ok(())
}
