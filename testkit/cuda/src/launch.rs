//! Modules and launches.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use elf::ElfBytes;
use elf::endian::LittleEndian;

use crate::context::MAX_SHARED;
use crate::guard::Use;
use crate::ptx::{self, Entry, Launch};
use crate::stream::Op;
use crate::world::{
    INVALID_VALUE, STICKY, Status, World, exports, healthy, lock, require, violation,
};

pub(crate) struct Module {
    pub(crate) device: usize,
    entries: &'static [Entry],
    /// The dynamic shared memory that each may have.
    allowed: Vec<u32>,
}

/// A launch, with copies of its arguments.
#[derive(Clone)]
pub(crate) struct Kernel {
    function: usize,
    shape: Shape,
    values: Vec<Vec<u8>>,
}

/// A grid, a block, and its dynamic shared memory.
type Shape = ([u32; 3], [u32; 3], u32);

impl World {
    /// # Safety
    /// There is a value for each parameter of the function.
    pub(crate) unsafe fn kernel(
        &mut self,
        function: usize,
        shape: Shape,
        params: *const *const u8,
    ) -> Status<Kernel> {
        let (grid @ [x, y, z], [u, v, w], shared_bytes) = shape;
        let (entry, &mut allowed) = self.function(function);
        let fits =
            (1..=entry.max_threads).contains(&(u * v * w)) && w <= 64 && shared_bytes <= allowed;
        if !fits || grid.contains(&0) || x > i32::MAX as u32 || y.max(z) > 65_535 {
            return Err(INVALID_VALUE);
        }
        // SAFETY: the caller's promise.
        let value =
            |(index, &size)| unsafe { slice::from_raw_parts(*params.add(index), size) }.to_vec();
        Ok(Kernel {
            function,
            shape,
            values: entry.param_sizes.iter().enumerate().map(value).collect(),
        })
    }

    pub(crate) fn launch_op(&mut self, kernel: &Kernel) -> Op {
        let Kernel { function, shape: (grid, block, shared_bytes), mut values } = kernel.clone();
        let entry = self.function(function).0;
        let device = self.current();
        let mut touches = Vec::new();
        for value in &mut values {
            let address = value[..].try_into().map(u64::from_ne_bytes).ok();
            if let Some(address) = address.filter(|&it| self.find(it).is_some()) {
                let touch = self.touch(address, 0, Use::Unknown);
                *value = touch.backing().to_ne_bytes().to_vec();
                touches.push(touch);
            }
        }
        let action = move || {
            let params: Vec<_> = values.iter().map(|value| value.as_ptr()).collect();
            let launch = Launch {
                grid,
                block,
                shared_bytes,
                stop: &STICKY[device],
                params: params.as_ptr(),
            };
            // SAFETY: it has a value for each parameter, and the test vouches for the kernel.
            if unsafe { (entry.run)(&launch) } == 0 { Ok(()) } else { Err(719) }
        };
        let mut op = Op::new(touches, action);
        op.module = Some(function & !0xfff);
        op
    }

    /// A function's handle is its module's, plus one more than its index.
    fn function(&mut self, handle: usize) -> (&'static Entry, &mut u32) {
        let module = handle & !0xfff;
        let number = handle & 0xfff;
        require!(
            self.modules.contains_key(&module) && number > 0,
            "{handle:#x} is no live function"
        );
        self.require_current(self.modules[&module].device, "a function");
        let Module { entries, allowed, .. } = self.modules.get_mut(&module).expect("it is live");
        (&entries[number - 1], &mut allowed[number - 1])
    }

    fn module(&self, handle: usize) -> &Module {
        let module = self
            .modules
            .get(&handle)
            .unwrap_or_else(|| violation(format_args!("{handle:#x} is no live module")));
        self.require_current(module.device, "a module");
        module
    }
}

/// # Safety
/// The image is a C string or a whole 64-bit ELF file.
unsafe fn ptx_of(image: *const u8, capability: u64) -> Status<String> {
    // SAFETY: the caller's promise. NVIDIA's compilers put the tables of headers last.
    let bytes = unsafe {
        if *image != 0x7f {
            return Ok(CStr::from_ptr(image.cast()).to_string_lossy().into_owned());
        }
        let field = |offset: usize, len| {
            let mut value = 0usize;
            ptr::copy(image.add(offset), (&raw mut value).cast(), len);
            value
        };
        let ends = [(0x20, 0x36), (0x28, 0x3a)]
            .map(|(at, size)| field(at, 8) + field(size, 2) * field(size + 2, 2));
        slice::from_raw_parts(image, ends[0].max(ends[1]))
    };
    let file = ElfBytes::<LittleEndian>::minimal_parse(bytes).map_err(|_| 200u32)?;
    let section = file.section_header_by_name(".nv_debug_ptx_txt").ok().flatten();
    let section =
        section.unwrap_or_else(|| violation("a cubin runs here only if built with -lineinfo"));
    let text = String::from_utf8_lossy(file.section_data(&section).map_err(|_| 200u32)?.0)
        .replace('\0', "\n");
    if text.contains(&format!(".target sm_{capability}")) { Ok(text) } else { Err(209) }
}

exports! {
    fn cuModuleLoadDataEx(world, out: *mut usize, image: *const u8, count: u32, options: *const u32, values: *const usize) {
        let device = world.current();
        let capability = world.setting("capability");
        world.require_no_capture();
        healthy(device)?;
        world.require_room(device, 1)?;
        drop(world);
        let entries = ptx::load(&ptx_of(image, capability)?).map_err(|log| {
            let option = |wanted| (0..count as usize).find(|&it| *options.add(it) == wanted).map(|it| *values.add(it));
            if let (Some(buffer), Some(room @ 1..)) = (option(5), option(6)) {
                let len = log.len().min(room - 1);
                (buffer as *mut u8).copy_from([&log.as_bytes()[..len], &[0]].concat().as_ptr(), len + 1);
            }
            218u32
        })?;
        let allowed = entries.iter().map(|it| (48u32 << 10).saturating_sub(it.shared_bytes)).collect();
        let mut world = lock();
        *out = world.new_handle();
        world.modules.insert(*out, Module { device, entries, allowed });
        Ok(())
    }

    fn cuModuleUnload(world, module: usize) {
        let device = world.module(module).device;
        world.require_no_capture();
        let in_flight = world.ops().any(|op| op.module == Some(module));
        require!(!in_flight || healthy(device).is_err(), "a module is unloaded while in flight");
        world.modules.remove(&module);
        healthy(device)
    }

    fn cuModuleGetFunction(world, out: *mut usize, module: usize, name: *const c_char) {
        let index = world.module(module).entries.iter().position(|it| *it.name == *CStr::from_ptr(name));
        *out = module + 1 + index.ok_or(500u32)?;
        Ok(())
    }

    fn cuModuleGetFunctionCount(world, out: *mut u32, module: usize) {
        *out = world.module(module).entries.len() as u32;
        Ok(())
    }

    fn cuModuleEnumerateFunctions(world, out: *mut usize, room: u32, module: usize) {
        let count = world.module(module).entries.len().min(room as usize);
        (0..count).for_each(|index| *out.add(index) = module + 1 + index);
        Ok(())
    }

    fn cuFuncGetName(world, out: *mut *const c_char, function: usize) {
        *out = world.function(function).0.name.as_ptr();
        Ok(())
    }

    fn cuFuncGetParamInfo(world, function: usize, index: usize, offset: *mut usize, size: *mut usize) {
        require!(world.setting("version") >= 12_040, "cuFuncGetParamInfo is called on an old driver");
        let sizes = &world.function(function).0.param_sizes;
        *size = *sizes.get(index).ok_or(INVALID_VALUE)?;
        *offset = sizes[..index].iter().sum();
        Ok(())
    }

    fn cuFuncGetAttribute(world, out: *mut u32, attribute: u32, function: usize) {
        let entry = world.function(function).0;
        *out = match attribute {
            0 => entry.max_threads,
            1 => entry.shared_bytes,
            _ => violation(format_args!("function attribute {attribute} is not modelled")),
        };
        Ok(())
    }

    fn cuFuncSetAttribute(world, function: usize, attribute: u32, value: u32) {
        require!(attribute == 8, "setting function attribute {attribute} is not modelled");
        let (entry, allowed) = world.function(function);
        require!(entry.shared_bytes + value <= MAX_SHARED, "too much shared memory is asked for");
        *allowed = value;
        Ok(())
    }

    fn cuLaunchKernel(
        world, function: usize, x: u32, y: u32, z: u32, u: u32, v: u32, w: u32, shared_bytes: u32,
        stream: usize, params: *const *const u8, extra: usize
    ) {
        let kernel = world.kernel(function, ([x, y, z], [u, v, w], shared_bytes), params)?;
        let op = world.launch_op(&kernel);
        world.count("launches");
        world.enqueue(stream, op)
    }
}
