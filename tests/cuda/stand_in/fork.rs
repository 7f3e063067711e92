//! Tests that a child can use CUDA if its parent had not loaded CUDA before the fork.
#![cfg(target_os = "linux")]

use std::os::unix::fs::symlink;
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{env, thread};

use ebbtide::Result;
use ebbtide_testkit::alone;

/// Leaves threads asleep in `parking_lot`'s process-wide table, as another library might.
fn park_threads(count: usize) {
    let started = Arc::new(Barrier::new(count + 1));
    for _ in 0..count {
        let started = started.clone();
        let sleep = move || {
            started.wait();
            parking_lot::Condvar::new().wait(&mut parking_lot::Mutex::new(()).lock());
        };
        // With the stack size of the runtime's threads, the child's threads reuse these stacks.
        thread::Builder::new().stack_size(8 << 20).spawn(sleep).unwrap();
    }
    started.wait();
    thread::sleep(Duration::from_millis(50));
}

/// Makes the threads of many streams pause between their polls, and wakes them.
fn use_many_streams() -> Result<()> {
    let client = ebbtide::Client::builder().platform("cuda").build()?;
    let streams = (0..64).map(|_| client.stream()).collect::<Result<Vec<_>>>()?;
    for _ in 0..10 {
        let arrays = streams.iter().map(|it| it.zeros::<u8>([4])).collect::<Result<Vec<_>>>()?;
        thread::sleep(Duration::from_millis(1));
        arrays.iter().try_for_each(|array| array.block_until_ready())?;
    }
    Ok(())
}

/// Runs `body` in a forked child, and returns whether it succeeded.
fn succeeds_in_child(body: impl FnOnce() -> Result<()>) -> bool {
    let mut status = -1;
    // SAFETY: the child uses only the runtime, which allows that, and never returns.
    unsafe {
        match libc::fork() {
            0 => {
                // The alarm ends a child that hangs.
                libc::alarm(15);
                libc::_exit(body().is_err().into())
            }
            child => libc::waitpid(child, &raw mut status, 0),
        }
    };
    status == 0
}

#[test]
fn a_child_can_start_cuda_although_its_parent_has_compiled_ahead_of_time() {
    // NVRTC looks for the driver by the name that has its version.
    let folder = tempfile::tempdir().unwrap();
    let path = env::var("LD_LIBRARY_PATH").unwrap();
    let stand_in = env::split_paths(&path).map(|it| it.join("libcuda.so")).find(|it| it.exists());
    symlink(stand_in.unwrap(), folder.path().join("libcuda.so.1")).unwrap();
    alone(&[("LD_LIBRARY_PATH", &format!("{}:{path}", folder.path().display()))], || {
        crate::kernels::compiled(&[])?;
        assert!(succeeds_in_child(use_many_streams));
        Ok(())
    });
}

/// See Note [parking_lot and fork] in `ebbtide-runtime-core`.
#[test]
fn a_child_can_start_cuda_although_threads_of_its_parent_were_parked() {
    alone(&[], || {
        park_threads(64);
        for _ in 0..3 {
            assert!(succeeds_in_child(use_many_streams));
        }
        Ok(())
    });
}
