//! Tests of executables through the public API: the driver calls that an execution costs, compiling
//! ahead of time, and the compile cache.
#![cfg(target_os = "linux")]

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use ebbtide::ErrorKind::{InvalidArgument, OutOfMemory};
use ebbtide::{CompileCache, LoadOptions, Result, Topology};
use ebbtide_testkit::conformance::Target;
use ebbtide_testkit::{alone, assert_fails};

use super::replay::calls;
use crate::executables::chain;
use crate::target::{Cuda, on_cuda, set, setting, source};

const FOLDER: &str = "CUDA_TEST_FOLDER";

#[test]
fn an_execution_on_new_arrays_is_one_graph_launch_and_few_updates() -> Result<()> {
    on_cuda(|client, stream| {
        let loaded = client.compile_and_load(&chain(Cuda.add(), 100, 4)?, LoadOptions::new())?;
        let inputs = (0..50u32).map(|it| stream.put([it; 4], [4])).collect::<Result<Vec<_>>>()?;
        calls();
        let run = |input| stream.execute(&loaded, &[input]);
        let executions = inputs.iter().map(run).collect::<Result<Vec<_>>>()?;
        // Each execution after the first updates three nodes: the copy, which reads the input, and
        // the last fill and launch, which write the output.
        assert_eq!(calls(), [1, 50, 49 * 3, 0]);
        for (index, execution) in (0..).zip(executions) {
            assert_eq!(execution.outputs[0].to_vec::<u32>()?, [101u32 * index; 4]);
        }
        Ok(())
    })
}

#[test]
fn with_no_memory_for_a_graph_the_steps_run_one_by_one() -> Result<()> {
    on_cuda(|client, stream| {
        let loaded = client.compile_and_load(&chain(Cuda.add(), 3, 4)?, LoadOptions::new())?;
        let input = stream.put([5u32; 4], [4])?;
        stream.synchronize()?;
        let full = setting(c"memory", 0);
        calls();
        let execution = stream.execute(&loaded, &[&input])?;
        execution.future.wait()?;
        assert_eq!(calls(), [0, 0, 0, 3]);
        let stats = loaded.replay_stats()?;
        assert_eq!((stats.graph_launches, stats.graph_builds, stats.fallbacks), (0, 0, 1));
        assert_eq!(stats.last_error.map(|it| it.kind()), Some(OutOfMemory));
        drop(full);
        assert_eq!(execution.outputs[0].to_vec::<u32>()?, [20; 4]);
        Ok(())
    })
}

#[test]
fn a_graph_that_cannot_be_updated_or_launched_shows_in_the_statistics() -> Result<()> {
    on_cuda(|client, stream| {
        let loaded = client.compile_and_load(&chain(Cuda.add(), 3, 4)?, LoadOptions::new())?;
        let inputs = [stream.put([1u32; 4], [4])?, stream.put([1u32; 4], [4])?];
        // Returns the launches, builds and fallbacks so far, and the latest error.
        let execute = |input| -> Result<_> {
            assert_eq!(stream.execute(&loaded, &[input])?.outputs[0].to_vec::<u32>()?, [4; 4]);
            let stats = loaded.replay_stats()?;
            let error = stats.last_error.map(|it| it.to_string()).unwrap_or_default();
            Ok(([stats.graph_launches, stats.graph_builds, stats.fallbacks], error))
        };
        assert_eq!(execute(&inputs[0])?, ([1, 1, 0], String::new()));

        let refused = setting(c"refuse_updates", 1);
        let (counts, error) = execute(&inputs[1])?;
        assert!(counts == [2, 2, 0] && error.contains("NodeSetParams"), "{counts:?} {error}");
        drop(refused);

        set(c"failing_graph_launch", 1);
        let (counts, error) = execute(&inputs[1])?;
        assert!(counts == [2, 2, 1] && error.contains("cuGraphLaunch"), "{counts:?} {error}");
        Ok(())
    })
}

/// The cache's files, each with its inode number, which changes when the file is written again.
fn entries(cache: &Path) -> BTreeSet<(PathBuf, u64)> {
    let files = fs::read_dir(cache).into_iter().flatten().flatten();
    files.map(|file| (file.path(), file.metadata().unwrap().ino())).collect()
}

fn compile_for_sm_90(folder: &Path) -> Result<Vec<u8>> {
    let cache = CompileCache::new(folder.join("cache"), 1 << 30);
    // SAFETY: the flag only adds line information to the cubin.
    let graph = chain(unsafe { Cuda.add().flag("-lineinfo") }, 2, 4)?;
    Topology::new("cuda", "sm_90")?.with_compile_cache(cache).compile(&graph)?.serialize()
}

#[test]
fn what_a_process_with_no_driver_compiles_runs_in_another_on_its_own_target_only() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    alone(&[("LD_LIBRARY_PATH", ""), (FOLDER, folder.path().to_str().unwrap())], || {
        let folder = PathBuf::from(env::var(FOLDER).unwrap());
        fs::write(folder.join("chain"), compile_for_sm_90(&folder)?).unwrap();
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("/libcuda.so"));
        Ok(())
    });
    if env::var_os(FOLDER).is_some() {
        return Ok(());
    }
    let bytes = fs::read(folder.path().join("chain")).unwrap();
    let cache = folder.path().join("cache");
    for capability in [90, 80, 100] {
        let _setting = setting(c"capability", capability);
        on_cuda(|client, stream| {
            // SAFETY: the bytes come from this test's own compilation.
            let loaded = unsafe { client.deserialize_executable(&bytes, LoadOptions::new()) };
            if capability == 90 {
                let execution = stream.execute(&loaded?, &[&stream.put([1u32, 2, 3, 4], [4])?])?;
                assert_eq!(execution.outputs[0].to_vec::<u32>()?, [3, 6, 9, 12]);
            } else {
                assert_fails(loaded, InvalidArgument, &format!("compile it for sm_{capability}"));
            }
            Ok(())
        })?;
    }
    // This process finds the other's work in the cache.
    let before = entries(&cache);
    assert!(compile_for_sm_90(folder.path())? == bytes);
    assert_eq!((before.len(), entries(&cache)), (1, before));
    Ok(())
}

/// Runs `body` in a process of its own with these `variables`, and gives it the folder of a new
/// toolkit. The toolkit has the real NVRTC, and headers that the test may change.
fn with_own_toolkit(variables: &[(&str, &str)], body: impl FnOnce(&Path) -> Result<()>) {
    let folder = tempfile::tempdir().unwrap();
    let real = env::var("EBBTIDE_NVRTC").unwrap();
    fs::create_dir_all(folder.path().join("include/inner")).unwrap();
    fs::create_dir(folder.path().join("lib")).unwrap();
    for file in fs::read_dir(format!("{real}/nvidia/cu13/lib")).into_iter().flatten().flatten() {
        std::os::unix::fs::symlink(file.path(), folder.path().join("lib").join(file.file_name()))
            .unwrap();
    }
    fs::write(folder.path().join("include/outer.h"), "#include <inner/step.h>").unwrap();
    // In the child, the variable names the toolkit that the parent has made.
    alone(&[variables, &[("EBBTIDE_NVRTC", folder.path().to_str().unwrap())]].concat(), || {
        body(real.as_ref())
    });
}

#[test]
fn another_nvrtc_compiles_again() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    if env::var_os(FOLDER).is_none() {
        compile_for_sm_90(folder.path())?;
    }
    with_own_toolkit(&[(FOLDER, folder.path().to_str().unwrap())], |_| {
        let folder = PathBuf::from(env::var(FOLDER).unwrap());
        compile_for_sm_90(&folder)?;
        assert_eq!(entries(&folder.join("cache")).len(), 2);
        Ok(())
    });
    Ok(())
}

#[test]
fn a_kernel_is_compiled_again_when_its_body_flags_or_headers_change_or_its_entry_is_cut() {
    let folder = tempfile::tempdir().unwrap();
    with_own_toolkit(&[("EBBTIDE_CACHE_DIR", folder.path().to_str().unwrap())], |toolkit| {
        let cache = PathBuf::from(env::var("EBBTIDE_CACHE_DIR").unwrap());
        let define = |step| {
            fs::write(toolkit.join("include/inner/step.h"), format!("#define STEP {step}")).unwrap()
        };
        on_cuda(|client, stream| {
            // Returns what the kernel writes, and how many cache entries loading it has written.
            let run = |header: &str, value: &str, flag: &str| -> Result<(u32, usize)> {
                let code = format!(
                    "#include {header}\n__global__ void k(unsigned *x) {{ *x = {value}; }}"
                );
                let before = entries(&cache);
                let x = stream.zeros::<u32>([1])?;
                // SAFETY: the flags only define a number or name a folder of headers.
                stream.launch(&client.kernel(unsafe { source(&code, "k").flag(flag) })?, 1, &x)?;
                Ok((x.to_vec()?[0], entries(&cache).difference(&before).count()))
            };
            define(1);
            assert_eq!(run("<outer.h>", "STEP + N", "-DN=1")?, (2, 1));
            assert_eq!(run("<outer.h>", "STEP + N", "-DN=1")?, (2, 0));
            assert_eq!(run("<outer.h>", "STEP + N", "-DN=5")?, (6, 1));
            assert_eq!(run("<outer.h>", "STEP * N", "-DN=5")?, (5, 1));
            define(10);
            assert_eq!(run("<outer.h>", "STEP * N", "-DN=5")?, (50, 1));
            for (path, _) in entries(&cache) {
                fs::File::options().write(true).open(path).unwrap().set_len(100).unwrap();
            }
            assert_eq!(run("<outer.h>", "STEP * N", "-DN=5")?, (50, 1));
            // A kernel that may include a header of the user's own is never cached.
            let own = format!("-I{}", toolkit.join("include/inner").display());
            for step in [3, 4] {
                define(step);
                assert_eq!(run("<step.h>", "STEP", &own)?, (step, 0));
            }
            Ok(())
        })
    });
}
