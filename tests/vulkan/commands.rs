//! Tests of what reaches the device: submits, barriers, fills and raw handles.

use std::time::Duration;

use ash::vk::{self, Handle};
use ebbtide::{Client, Complex, ErrorKind, Result, Source};
use ebbtide_testkit::conformance::Target;
use ebbtide_testkit::{Gate, TIMEOUT, assert_fails, eventually};

use crate::target::on_vulkan;

#[test]
fn the_layer_reports_a_missing_barrier() -> Result<()> {
    on_vulkan(|target, stream| {
        let add = stream.client().kernel(target.add())?;
        let x = stream.put([1u32; 64], [64])?;
        let y = stream.empty::<u32>([64])?;
        let z = stream.empty::<u32>([64])?;
        let busy = target.occupy(stream)?;
        // SAFETY: the only races are between the kernels below, over numbers that nobody uses.
        unsafe { target.probe.omit_barriers() };
        // The first launches may each be submitted alone, and end before the next is submitted. The
        // later ones share a batch, where the layer can see them race.
        for _ in 0..4 {
            stream.launch(&add, 64, (&x, &x, &y))?;
            stream.launch(&add, 64, (&y, &x, &z))?;
        }
        drop(busy);
        stream.synchronize()?;
        let messages = std::mem::take(&mut *target.messages.lock().unwrap());
        assert!(messages.iter().any(|it| it.contains("READ-AFTER-WRITE")), "{messages:#?}");
        Ok(())
    })
}

#[test]
fn launches_are_batched_with_barriers_only_between_dependent_ones_and_flush_by_themselves()
-> Result<()> {
    on_vulkan(|target, stream| {
        let add = stream.client().kernel(target.add())?;
        let x = stream.put([1u32; 64], [64])?;
        let rows = stream.empty::<u32>([900, 64])?;
        let probe = &target.probe;
        let row = |index: usize| rows.slice(index..=index);
        let busy = target.occupy(stream)?;
        for index in 0..800 {
            stream.launch(&add, 64, (&x, &x, &row(index)?))?;
        }
        assert_eq!(probe.barriers(), 0);
        for index in 800..900 {
            stream.launch(&add, 64, (&row(index - 1)?, &x, &row(index)?))?;
        }
        drop(busy);
        eventually("the last batch has run", || rows.is_ready().unwrap());
        assert!(probe.barriers() == 100 && probe.submits() <= 8, "{probe:?}");
        assert_eq!(row(899)?.to_vec::<u32>()?, [102; 64]);
        Ok(())
    })
}

#[test]
fn a_stall_keeps_submitted_work_from_running_until_it_ends() -> Result<()> {
    on_vulkan(|target, stream| {
        let x = stream.put([0u32], [1])?;
        x.block_until_ready()?;
        let submits = target.probe.submits();
        let stall = target.occupy(stream)?;
        let filled = stream.fill(&x, 7u32)?;
        assert_fails(filled.wait_timeout(Duration::from_millis(200)), ErrorKind::Timeout, "");
        assert!(target.probe.submits() > submits, "the work is still on the host");
        drop(stall);
        assert_eq!(x.to_vec::<u32>()?, [7]);

        // This stall ends while its fill is still held behind a callback.
        let gate = Gate::default();
        stream.call(gate.pass())?;
        drop(target.occupy(stream)?);
        drop(gate);
        stream.synchronize_timeout(TIMEOUT)
    })
}

#[test]
fn a_long_fill_of_a_wide_value_reaches_every_element_and_no_further() -> Result<()> {
    on_vulkan(|_, stream| {
        let x = stream.zeros::<Complex<f64>>([100_003])?;
        let value = Complex { re: 1.5, im: -2.0 };
        stream.fill(&x.slice(1..100_002)?, value)?;
        assert!(
            x.to_vec::<Complex<f64>>()?
                == [vec![Complex::default()], vec![value; 100_001], vec![Complex::default()]]
                    .concat()
        );
        Ok(())
    })
}

#[test]
fn only_the_platform_vulkan_picks_a_software_rasteriser_on_lavapipe() -> Result<()> {
    let client = Client::builder().platform("vulkan").build()?;
    assert_eq!((client.platform(), client.raw_platform()), ("gpu", "vulkan"));
    assert_fails(
        Client::builder().platform("gpu").build(),
        ErrorKind::Unavailable,
        "software rasteriser",
    );
    assert_eq!(Client::new()?.raw_platform(), "cpu");
    Ok(())
}

#[test]
fn raw_handles_are_the_live_objects() -> Result<()> {
    on_vulkan(|_, stream| {
        let handle = |name| stream.device().native_handle(name);
        let x = stream.zeros::<u32>([100])?;
        let export = x.slice(5..)?.export()?;
        let (buffer, offset) = export.native_buffer().unwrap();
        // SAFETY: the handles are valid while the client runs, and these calls only read them.
        unsafe {
            let entry = ash::Entry::load().unwrap();
            let instance = ash::Instance::load(
                entry.static_fn(),
                vk::Instance::from_raw(handle("VkInstance")?),
            );
            let device =
                ash::Device::load(instance.fp_v1_0(), vk::Device::from_raw(handle("VkDevice")?));
            let properties = instance.get_physical_device_properties(vk::PhysicalDevice::from_raw(
                handle("VkPhysicalDevice")?,
            ));
            let name = properties.device_name_as_c_str().unwrap().to_string_lossy();
            let queue = device.get_device_queue(handle("queueFamilyIndex")? as u32, 0).as_raw();
            let size = device.get_buffer_memory_requirements(vk::Buffer::from_raw(buffer)).size;
            assert_eq!((&*name, queue), (stream.device().device_kind(), handle("VkQueue")?));
            assert_eq!((offset, size), (20, stream.memory().stats()?.bytes_reserved));
        }
        assert_fails(handle("CUcontext"), ErrorKind::Unsupported, "CUcontext");
        Ok(())
    })
}

#[test]
fn a_launch_that_is_nearly_a_recent_one_gets_its_own_arguments() -> Result<()> {
    const ADD: &str = "
        @group(0) @binding(0) var<storage, read_write> x: array<u32>;
        @group(0) @binding(1) var<uniform> step: u32;
        @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {
            x[id.x] += step;
        }";
    on_vulkan(|target, stream| {
        let add = stream.client().kernel(Source::wgsl(ADD))?;
        let multiply = stream.client().kernel(Source::wgsl(&ADD.replace("+=", "*=")))?;
        let x = stream.zeros::<u32>([128])?;
        let mut expected = [0u32; 128];
        let busy = target.occupy(stream)?;
        // Each choice has two values, so launches both repeat and differ in one thing only. A slice
        // that starts at 1 is copied to scratch memory.
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..600 {
            let adds = random.u8(..4) > 0;
            let start = [0, 0, 1, 64][random.usize(..4)];
            let items = random.usize(1..=2);
            let step = [3u32, 5][random.usize(..2)];
            let kernel = if adds { &add } else { &multiply };
            stream.launch(kernel, items, (&x.slice(start..start + 2)?, step))?;
            for it in &mut expected[start..start + items] {
                *it = if adds { it.wrapping_add(step) } else { it.wrapping_mul(step) };
            }
        }
        drop(busy);
        assert_eq!(x.to_vec::<u32>()?, expected);
        Ok(())
    })
}
