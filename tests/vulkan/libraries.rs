//! Tests of what a library call's function may own on Vulkan.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ash::vk;
use ebbtide::{Result, Source};
use ebbtide_testkit::conformance::Target;
use ebbtide_testkit::{TIMEOUT, on_drop};

use crate::target::{Vulkan, on_vulkan, raw_device};

#[test]
fn a_barrier_comes_before_each_call_since_it_may_use_a_workspace_of_its_own() -> Result<()> {
    on_vulkan(|target, stream| {
        // SAFETY: the function has no arguments, and records nothing.
        let call = stream.client().kernel(unsafe { Source::library_call("f", &[], |_| Ok(())) })?;
        let before = target.probe.barriers();
        (0..3).try_for_each(|_| stream.launch(&call, 1, ()).map(drop))?;
        stream.synchronize()?;
        assert_eq!(target.probe.barriers() - before, 3);
        Ok(())
    })
}

#[test]
fn the_device_outlives_what_a_call_keeps() -> Result<()> {
    let target = Vulkan::<false>::default();
    let client = target.builder().build()?;
    let (loader, device) = raw_device(&client)?;
    let (destroyed, is_destroyed) = mpsc::channel();
    let messages = target.messages.clone();
    let function = move |call: &mut ebbtide::LibraryCall| {
        // SAFETY: the device is alive during a call.
        let event = unsafe { device.create_event(&vk::EventCreateInfo::default(), None) }?;
        let (loader, device) = (loader.clone(), device.clone());
        let (messages, destroyed) = (messages.clone(), destroyed.clone());
        call.keep(on_drop(move || {
            // The client's shutdown has time to end meanwhile. If it destroys the device, the layer
            // reports the event.
            thread::sleep(Duration::from_millis(500));
            if messages.lock().unwrap().is_empty() {
                // SAFETY: the device is alive, and no work uses the event.
                unsafe { device.destroy_event(event, None) };
            }
            drop(loader);
            destroyed.send(()).unwrap();
        }));
        Ok(())
    };
    // SAFETY: the function has no arguments, and records nothing.
    let kernel = client.kernel(unsafe { Source::library_call("f", &[], function) })?;
    client.stream()?.launch(&kernel, 1, ())?;
    drop((kernel, client));
    is_destroyed.recv_timeout(TIMEOUT).unwrap();
    assert_eq!(*target.messages.lock().unwrap(), [""; 0]);
    Ok(())
}
