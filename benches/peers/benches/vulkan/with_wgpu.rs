//! The baseline in wgpu, batched by hand: one encoder, one compute pass and one submit for each
//! call, with wgpu's debugging and validation flags off.

use std::time::Instant;

use wgpu::util::{BufferInitDescriptor, DeviceExt};
use wgpu::{BindGroup, BindGroupLayout, Buffer, BufferUsages, ComputePass, ComputePipeline};

use crate::{ADD, BYTES, Churn, DISPATCHES, DOUBLE, Dispatch, TEMPORARY_BYTES, input_bytes};

const OUTPUT: BufferUsages = BufferUsages::STORAGE.union(BufferUsages::COPY_SRC);

struct Kernel {
    pipeline: ComputePipeline,
    layout: BindGroupLayout,
}

pub struct Wgpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    add: Kernel,
    double: Kernel,
    x: Buffer,
}

impl Wgpu {
    pub fn new(device_name: &str) -> Self {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends: wgpu::Backends::VULKAN,
            flags: wgpu::InstanceFlags::empty(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let adapter = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN))
            .into_iter()
            .find(|adapter| adapter.get_info().name == device_name)
            .unwrap_or_else(|| panic!("wgpu has no adapter named {device_name:?}"));
        let (device, queue) =
            pollster::block_on(adapter.request_device(&Default::default())).unwrap();
        let [add, double] = [ADD, DOUBLE].map(|code| {
            let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
                label: None,
                source: wgpu::ShaderSource::Wgsl(code.into()),
            });
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &module,
                entry_point: None,
                compilation_options: Default::default(),
                cache: None,
            });
            Kernel { layout: pipeline.get_bind_group_layout(0), pipeline }
        });
        let x = device.create_buffer_init(&BufferInitDescriptor {
            label: None,
            contents: &input_bytes(),
            usage: BufferUsages::STORAGE,
        });
        Self { device, queue, add, double, x }
    }

    fn buffer(&self, size: u64, usage: BufferUsages) -> Buffer {
        let buffer = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.device.create_buffer(&buffer)
    }

    fn bind(&self, kernel: &Kernel, y: &Buffer) -> BindGroup {
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &kernel.layout,
            entries: &[
                wgpu::BindGroupEntry { binding: 0, resource: self.x.as_entire_binding() },
                wgpu::BindGroupEntry { binding: 1, resource: y.as_entire_binding() },
            ],
        })
    }

    /// Submits what `record` records, and waits. Returns the time at which the wait began.
    fn run(&self, kernel: &Kernel, record: impl FnOnce(&mut ComputePass<'_>)) -> Instant {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&kernel.pipeline);
        record(&mut pass);
        drop(pass);
        self.queue.submit([encoder.finish()]);
        let enqueued = Instant::now();
        self.wait();
        enqueued
    }

    fn wait(&self) {
        self.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    }
}

impl Dispatch for Wgpu {
    const NAME: &str = "wgpu";
    type Outputs = (Vec<Buffer>, Vec<BindGroup>);

    fn outputs(&self, count: usize) -> Self::Outputs {
        let buffers: Vec<_> = (0..count).map(|_| self.buffer(BYTES, OUTPUT)).collect();
        let groups = buffers.iter().map(|y| self.bind(&self.add, y)).collect();
        (buffers, groups)
    }

    fn add(&self, outputs: &Self::Outputs, repeats: usize) -> Instant {
        let (_, groups) = outputs;
        self.run(&self.add, |pass| {
            for group in groups {
                pass.set_bind_group(0, group, &[]);
                (0..repeats).for_each(|_| pass.dispatch_workgroups(1, 1, 1));
            }
        })
    }

    fn read(&self, outputs: &Self::Outputs) -> Vec<f32> {
        let (buffers, _) = outputs;
        self.read_temporaries(buffers)
    }
}

impl Churn for Wgpu {
    type Temporary = Buffer;

    fn churn(&self, mut used: impl FnMut(Buffer)) -> Instant {
        self.run(&self.double, |pass| {
            for _ in 0..DISPATCHES {
                // wgpu clears a buffer before its first use, and has no safe way not to.
                let y = self.buffer(TEMPORARY_BYTES, OUTPUT);
                pass.set_bind_group(0, &self.bind(&self.double, &y), &[]);
                pass.dispatch_workgroups(1, 1, 1);
                used(y);
            }
        })
    }

    fn read_temporaries(&self, temporaries: &[Buffer]) -> Vec<f32> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let host = self.buffer(temporaries.len() as u64 * BYTES, usage);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        for (index, y) in (0..).zip(temporaries) {
            encoder.copy_buffer_to_buffer(y, 0, &host, index * BYTES, BYTES);
        }
        self.queue.submit([encoder.finish()]);
        host.map_async(wgpu::MapMode::Read, .., Result::unwrap);
        self.wait();
        let bytes = host.get_mapped_range(..).unwrap();
        bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect()
    }
}
