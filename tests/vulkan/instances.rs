//! Tests of starting and stopping Vulkan: the shared instance, the lock, forks, and which drivers
//! are found.

use std::sync::Barrier;
use std::{env, fs, thread};

use ash::vk::{self, Handle as _};
use ebbtide::{Client, Result};
use ebbtide_testkit::conformance::Target;
use ebbtide_testkit::{TIMEOUT, alone, eventually};

use crate::target::Vulkan;

/// A client without the validation layer.
fn plain() -> Result<Client> {
    Client::builder().platform("vulkan").build()
}

fn instance_of(client: &Client) -> Result<u64> {
    client.device(0)?.native_handle("VkInstance")
}

/// Has the client's device do some work, and checks the result.
fn work_on(client: &Client) -> Result<()> {
    let stream = client.stream()?;
    let x = stream.empty::<u32>([3])?;
    stream.fill(&x, 7u32)?;
    assert_eq!(x.to_vec::<u32>()?, [7; 3]);
    Ok(())
}

/// Creates a fence that nothing destroys. The layer reports it from within `vkDestroyDevice`.
fn leak_a_fence(client: &Client) -> Result<()> {
    let instance = vk::Instance::from_raw(instance_of(client)?);
    let device = vk::Device::from_raw(client.device(0)?.native_handle("VkDevice")?);
    // SAFETY: the client has loaded Vulkan already, and keeps both handles valid.
    unsafe {
        let loader = ash::Entry::load().unwrap();
        let instance = ash::Instance::load(loader.static_fn(), instance);
        let device = ash::Device::load(instance.fp_v1_0(), device);
        device.create_fence(&Default::default(), None).unwrap();
    }
    Ok(())
}

#[test]
fn clients_that_come_and_go_on_many_threads_share_one_instance() {
    const THREADS: usize = 4;
    alone(&[], || {
        let start = Barrier::new(THREADS);
        let come_and_go = || {
            start.wait();
            let once = |_| {
                let client = plain()?;
                work_on(&client)?;
                let instance = instance_of(&client)?;
                client.close(TIMEOUT).map(|()| instance)
            };
            (0..5).map(once).collect::<Result<Vec<_>>>().unwrap()
        };
        let instances = thread::scope(|scope| {
            let threads = [(); THREADS].map(|()| scope.spawn(come_and_go));
            threads.map(|thread| thread.join().unwrap()).concat()
        });
        assert_eq!(instances, [instance_of(&plain()?)?; 5 * THREADS]);
        Ok(())
    });
}

#[test]
fn the_layer_sends_each_client_only_its_own_messages() -> Result<()> {
    let careless = Vulkan::<false>::default();
    let careful = Vulkan::<false>::default();
    let leaking = careless.builder().build()?;
    let clean = careful.builder().build()?;
    leak_a_fence(&leaking)?;
    drop(leaking);
    let is_reported = || careless.messages.lock().unwrap().iter().any(|it| it.contains("VkFence"));
    eventually("the leak is reported", is_reported);
    work_on(&clean)?;
    drop(clean);
    careful.verify();
    Ok(())
}

/// The loader goes by a driver's manifest, so lavapipe can pose as one such as MoltenVK.
#[test]
fn a_portability_driver_is_found_on_lavapipe() {
    let original = fs::read(env::var("VK_DRIVER_FILES").unwrap()).unwrap();
    let mut manifest: serde_json::Value = serde_json::from_slice(&original).unwrap();
    manifest["file_format_version"] = "1.0.1".into();
    manifest["ICD"]["is_portability_driver"] = true.into();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("portability.json");
    fs::write(&path, manifest.to_string()).unwrap();
    alone(&[("VK_DRIVER_FILES", path.to_str().unwrap())], || {
        work_on(&plain()?)?;
        let validated = Vulkan::<false>::default();
        work_on(&validated.builder().build()?)?;
        validated.verify();
        Ok(())
    });
}

#[cfg(target_os = "linux")]
mod process {
    use std::panic::catch_unwind;
    use std::sync::{Arc, Mutex, mpsc};
    use std::time::Duration;

    use ebbtide::ErrorKind;
    use ebbtide_backend_vulkan::{VulkanDriver, VulkanOptions};
    use ebbtide_testkit::assert_fails;

    use super::*;

    /// Runs `body` in a forked child, and panics unless it succeeds in good time.
    fn in_fork(body: impl FnOnce() -> Result<()> + std::panic::UnwindSafe) {
        let mut status = -1;
        // SAFETY: the child runs only `body`, and leaves without running any exit handler.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::alarm(4 * TIMEOUT.as_secs() as u32);
                    libc::_exit(catch_unwind(|| body().unwrap()).is_err().into())
                }
                child => libc::waitpid(child, &raw mut status, 0),
            }
        };
        assert_eq!(status, 0);
    }

    #[test]
    fn a_forked_child_gets_an_instance_of_its_own_on_lavapipe() {
        alone(&[], || {
            let client = plain()?;
            work_on(&client)?;
            let parents = instance_of(&client)?;
            client.close(TIMEOUT)?;
            in_fork(move || {
                let first = plain()?;
                work_on(&first)?;
                assert_ne!(instance_of(&first)?, parents);
                assert_eq!(instance_of(&plain()?)?, instance_of(&first)?);
                Ok(())
            });
            Ok(())
        });
    }

    /// The layer's listener keeps a thread inside `vkDestroyDevice` for as long as the test likes.
    #[test]
    fn while_the_layer_delays_a_devices_end_threads_wait_and_forks_are_refused() {
        alone(&[], || {
            let (entered, has_entered) = mpsc::channel();
            let (release, released) = mpsc::channel::<()>();
            let released = Mutex::new(released);
            let mut options = VulkanOptions::default();
            options.validation = Some(Arc::new(move |_| {
                _ = entered.send(());
                _ = released.lock().unwrap().recv();
            }));
            let client = Client::builder().driver(VulkanDriver::new(options)?).build()?;
            leak_a_fence(&client)?;
            let stopping = thread::spawn(move || drop(client));
            has_entered.recv_timeout(TIMEOUT).unwrap();

            in_fork(|| {
                assert_fails(plain(), ErrorKind::Forked, "starting or stopping Vulkan");
                assert_eq!(Client::new()?.raw_platform(), "cpu");
                Ok(())
            });
            let starting = thread::spawn(plain);
            thread::sleep(Duration::from_millis(300));
            assert!(!starting.is_finished());
            drop(release);
            stopping.join().unwrap();
            work_on(&starting.join().unwrap()?)
        });
    }

    #[test]
    fn a_search_that_finds_no_gpu_leaves_no_driver_running_on_lavapipe() {
        let threads = || fs::read_dir("/proc/self/task").unwrap().count();
        let is_loaded = || fs::read_to_string("/proc/self/maps").unwrap().contains("vulkan_lvp");
        // The sanitizers' runs tell the loader to keep its libraries.
        alone(&[("VK_LOADER_DISABLE_DYNAMIC_LIBRARY_UNLOADING", "0")], || {
            let before = threads();
            let mut options = VulkanOptions::default();
            options.software = false;
            assert_fails(VulkanDriver::new(options), ErrorKind::Unavailable, "software");
            eventually("the driver's threads have ended", || threads() == before);
            assert!(!is_loaded());
            Ok(())
        });
    }
}
