//! Vulkan as a target of the conformance suite. Any message from the validation layer fails a test.

use std::sync::{Arc, Mutex};

use ash::vk::{self, Handle as _};
use ebbtide::{Client, ClientBuilder, LibraryArg, LibraryCall, MemoryKind, Result, Source, Stream};
use ebbtide_backend_vulkan::{Probe, VulkanDriver, VulkanOptions};
use ebbtide_testkit::conformance::{CallsLibraries, Losable, Target};
use ebbtide_testkit::{TIMEOUT, release_soon};

/// With `STAGED`, the driver acts as it would on a discrete card whose mapped memory is not
/// coherent: transfers are staged, and mapped memory is flushed.
#[derive(Default)]
pub(crate) struct Vulkan<const STAGED: bool> {
    pub(crate) messages: Arc<Mutex<Vec<String>>>,
    pub(crate) probe: Arc<Probe>,
}

impl<const STAGED: bool> Target for Vulkan<STAGED> {
    fn builder(&self) -> ClientBuilder {
        let mut options = VulkanOptions::default();
        let messages = self.messages.clone();
        // The tests that `cargo xtask bundle` packs may run on a machine without the layer.
        if std::env::var_os("VULKAN_TEST_NO_LAYER").is_none() {
            options.validation =
                Some(Arc::new(move |text| messages.lock().unwrap().push(text.to_owned())));
        }
        options.force_staging = STAGED;
        options.probe = self.probe.clone();
        if STAGED {
            self.probe.distrust_coherence();
        }
        Client::builder().driver(VulkanDriver::new(options).unwrap())
    }

    fn add(&self) -> Source {
        Source::wgsl(
            "@group(0) @binding(0) var<storage, read> a: array<u32>;
             @group(0) @binding(1) var<storage, read> b: array<u32>;
             @group(0) @binding(2) var<storage, read_write> out: array<u32>;
             @compute @workgroup_size(64) fn add(@builtin(global_invocation_id) id: vec3u) {
                 out[id.x] = a[id.x] + b[id.x];
             }",
        )
    }

    fn increase(&self) -> Source {
        Source::wgsl(
            "@group(0) @binding(0) var<storage, read_write> x: array<u32>;
             @group(0) @binding(1) var<uniform> k: u32;
             @compute @workgroup_size(64) fn increase(@builtin(global_invocation_id) id: vec3u) {
                 x[id.x] += k;
             }",
        )
    }

    fn occupy(&self, stream: &Stream) -> Result<Box<dyn Send>> {
        let marker = self.probe.begin_stall();
        let probe = self.probe.clone();
        let stall = release_soon(move || probe.end_stall(marker));
        // The scenarios count the bytes of device memory, so the word lies elsewhere.
        let word = stream.with_memory(MemoryKind::PinnedHost)?.empty::<u64>([1])?;
        stream.fill(&word, marker)?;
        Ok(stall)
    }

    fn verify(&self) {
        // The layer reports leaked objects while the instance is destroyed. The listener, with its
        // handle to `messages`, is dropped only after that.
        ebbtide_testkit::eventually("Vulkan has shut down", || {
            Arc::strong_count(&self.messages) == 1
        });
        let messages = self.messages.lock().unwrap();
        assert!(messages.is_empty(), "{} messages, from {:#?}", messages.len(), messages[0]);
    }
}

impl<const STAGED: bool> Losable for Vulkan<STAGED> {
    fn lose(&self) {
        self.probe.lose_devices();
    }
}

impl<const STAGED: bool> CallsLibraries for Vulkan<STAGED> {
    const QUEUES_WORK: bool = true;

    fn native_copy(client: &Client) -> Result<impl Fn(&LibraryCall) + Send + Sync + 'static> {
        let (loader, device) = raw_device(client)?;
        Ok(move |call: &LibraryCall| {
            let _loaded = &loader;
            let range = |index: usize| match call.args[index] {
                LibraryArg::Buffer { handle, offset, bytes } => {
                    (vk::Buffer::from_raw(handle), offset, bytes)
                }
                other => panic!("{other:?} is no range of a buffer"),
            };
            let (src, src_offset, size) = range(0);
            let (dst, dst_offset, _) = range(1);
            let commands = vk::CommandBuffer::from_raw(call.stream);
            let copy = [vk::BufferCopy { src_offset, dst_offset, size }];
            // SAFETY: the command buffer is open, and the two ranges have the same size.
            unsafe { device.cmd_copy_buffer(commands, src, dst, &copy) }
        })
    }
}

/// The functions of a client's first device, and the loader that they need to stay loaded.
pub(crate) fn raw_device(client: &Client) -> Result<(ash::Entry, ash::Device)> {
    let instance = vk::Instance::from_raw(client.device(0)?.native_handle("VkInstance")?);
    let device = vk::Device::from_raw(client.device(0)?.native_handle("VkDevice")?);
    // SAFETY: the client has loaded Vulkan already, and keeps both handles valid.
    unsafe {
        let loader = ash::Entry::load().unwrap();
        let instance = ash::Instance::load(loader.static_fn(), instance);
        Ok((loader, ash::Device::load(instance.fp_v1_0(), device)))
    }
}

/// Runs `body` on a stream of a fresh client, and requires the layer to stay silent.
pub(crate) fn on_vulkan(body: impl FnOnce(&Vulkan<false>, &Stream) -> Result<()>) -> Result<()> {
    let target = Vulkan::default();
    let stream = target.builder().build()?.stream()?;
    body(&target, &stream)?;
    stream.client().close(TIMEOUT)?;
    drop(stream);
    target.verify();
    Ok(())
}
