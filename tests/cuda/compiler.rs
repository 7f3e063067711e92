//! Tests of NVRTC: finding it, interrupting it, and compiling the repository's own sources with it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs};

use ebbtide::{ErrorKind, Result, interruptible};
use ebbtide_backend_cuda::Nvrtc;
use ebbtide_testkit::conformance::Target;
use ebbtide_testkit::{TIMEOUT, alone, assert_fails};

use crate::kernels::{PLAIN, check_saxpy, ptx};
use crate::target::{Cuda, on_cuda, source};

/// Every `.cu` file under `folder`, outside build folders and hidden ones.
fn cuda_files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let is_built = |path: &PathBuf| path.join("CACHEDIR.TAG").exists() || path.ends_with("target");
    let found = paths.filter(|path| {
        !is_built(path) && !path.file_name().unwrap().to_string_lossy().starts_with('.')
    });
    let files = found.flat_map(|path| if path.is_dir() { cuda_files(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|it| it == "cu")).collect()
}

#[test]
fn every_source_in_the_checkout_compiles_for_sm_90() -> Result<()> {
    let nvrtc = Nvrtc::find(13, 90)?;
    let files = cuda_files(Path::new(env!("CARGO_MANIFEST_DIR")));
    assert!(files.len() >= 5, "{files:?}");
    for file in files {
        // The whole file is compiled, whichever kernel is the entry.
        let code = fs::read_to_string(&file).unwrap() + "\n__global__ void any_entry() {}";
        let image = nvrtc
            .compile(&code, Some("any_entry"), &[], 90)
            .inspect_err(|_| println!("{file:?}"))?
            .image;
        assert!(image.starts_with(b"\x7fELF"), "{file:?}");
    }
    Ok(())
}

#[test]
fn without_nvrtc_the_error_says_what_to_install_and_ptx_still_loads() {
    const FILE: &str = "CUDA_TEST_PTX";
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libnvrtc.so.12");
    let text = folder.path().join("saxpy.ptx");
    // Only the parent has NVRTC, so it makes the PTX for the child.
    if env::var_os(FILE).is_none() {
        fs::write(&library, "no library").unwrap();
        fs::write(&text, crate::kernels::ptx_text().unwrap()).unwrap();
    }
    alone(
        &[("EBBTIDE_NVRTC", folder.path().to_str().unwrap()), (FILE, text.to_str().unwrap())],
        || {
            on_cuda(|client, _| {
                for text in ["pip install nvidia-cuda-nvrtc", "libnvrtc.so.12: "] {
                    assert_fails(client.kernel(Cuda.add()), ErrorKind::Unavailable, text);
                }
                let text = fs::read_to_string(env::var(FILE).unwrap()).unwrap();
                // SAFETY: `check_saxpy` gives it arrays of the size that it names.
                check_saxpy(client, unsafe { ebbtide::Source::ptx(&text) })
            })
        },
    );
}

#[test]
#[cfg(unix)]
fn nvrtc_is_found_in_a_virtual_environment_or_a_toolkit_in_the_checkout() {
    let folder = tempfile::tempdir().unwrap();
    let packages = env::var("EBBTIDE_NVRTC").unwrap();
    let python = folder.path().join("lib/python3.99");
    fs::create_dir_all(&python).unwrap();
    if !packages.is_empty() {
        std::os::unix::fs::symlink(&packages, python.join("site-packages")).unwrap();
    }
    let toolkit = format!("{packages}/nvidia/cu13");
    for place in [("VIRTUAL_ENV", folder.path().to_str().unwrap()), ("CUDA_HOME", &toolkit)] {
        alone(&[("EBBTIDE_NVRTC", ""), place], || on_cuda(|client, _| check_saxpy(client, ptx()?)));
        // In the child the variable is empty, and the test must run only once.
        if packages.is_empty() {
            return;
        }
    }
}

/// A source that takes NVRTC about a second to compile. It checks for a file of unknown origin, so
/// it is never cached.
fn slow() -> ebbtide::Source {
    let kernels = (0..500)
        .map(|it| format!("__global__ void k{it}(float *x) {{ *x = powf(*x, x[{it}]); }}\n"));
    source(&(kernels.collect::<String>() + "#if __has_include(\"none.h\")\n#endif"), "k0")
}

#[test]
fn a_compile_can_be_interrupted_and_the_client_stays_usable() -> Result<()> {
    on_cuda(|client, _| {
        let slow = slow();
        let start = Instant::now();
        let loaded =
            interruptible(|| start.elapsed() > Duration::from_millis(100), || client.kernel(slow));
        assert_fails(loaded, ErrorKind::Interrupted, "");
        assert!(start.elapsed() < TIMEOUT);
        check_saxpy(client, source(PLAIN, "saxpy"))
    })
}

#[test]
fn the_process_can_exit_in_the_middle_of_a_compile() {
    for millis in ["5", "30", "100", "400"] {
        alone(&[("MILLIS", millis)], || {
            let client = Cuda.builder().build()?;
            let slow = slow();
            std::thread::spawn(move || client.kernel(slow));
            std::thread::sleep(Duration::from_millis(env::var("MILLIS").unwrap().parse().unwrap()));
            Ok(())
        });
        // The child runs only its own case.
        if env::var_os("MILLIS").is_some() {
            return;
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_compile_leaves_the_programs_signal_handlers_alone() {
    extern "C" fn handle(_: i32) {}
    alone(&[], || {
        // SAFETY: the handler does nothing, and this process is the test's own.
        let swap_action = |new: Option<libc::sigaction>| unsafe {
            let mut old: libc::sigaction = std::mem::zeroed();
            libc::sigaction(
                libc::SIGINT,
                new.as_ref().map_or(std::ptr::null(), |it| it),
                &raw mut old,
            );
            old
        };
        swap_action(Some(libc::sigaction {
            sa_sigaction: handle as *const () as usize,
            ..swap_action(None)
        }));
        let before = swap_action(None).sa_flags;
        let nvrtc = Nvrtc::find(13, 90)?;
        let compiling = std::thread::spawn(move || nvrtc.compile(PLAIN, None, &[], 90));
        while !compiling.is_finished() {
            // SAFETY: the signal goes to the handler above, which does nothing.
            unsafe { libc::raise(libc::SIGINT) };
        }
        assert_eq!(swap_action(None).sa_flags, before);
        compiling.join().unwrap().map(drop)
    });
}
