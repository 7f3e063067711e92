//! Loading modules, describing their kernels, and launching them.
//!
//! `ptx` turns a module's code into host functions. A launch becomes an operation that calls one.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use elf::ElfBytes;
use elf::endian::LittleEndian;

use crate::context::MAX_SHARED;
use crate::guard::UseKind;
use crate::ptx::{self, Entry, Launch};
use crate::state::{
    INVALID_VALUE, STICKY_ERRORS, State, Status, exports, healthy, lock, require, violation,
};
use crate::stream::{Op, wait_for_device};

pub(crate) struct Module {
    pub(crate) device: usize,
    entries: &'static [Entry],
    /// The dynamic shared memory that each entry may have, in bytes.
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
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
}

impl State {
    /// Checks a launch against the limits, and copies its arguments.
    ///
    /// # Safety
    /// `params` must point to a pointer to a value for each parameter of the function.
    pub(crate) unsafe fn kernel(
        &mut self,
        function: usize,
        shape: Shape,
        params: *const *const u8,
    ) -> Status<Kernel> {
        let Shape { grid: grid @ [x, y, z], block: [u, v, w], shared_bytes } = shape;
        let (entry, &mut allowed) = self.function(function);
        let fits =
            (1..=entry.max_threads).contains(&(u * v * w)) && w <= 64 && shared_bytes <= allowed;
        if !fits || grid.contains(&0) || x > i32::MAX as u32 || y.max(z) > 65_535 {
            return Err(INVALID_VALUE);
        }
        // SAFETY: the caller promises a value for each parameter, whose size the entry gives.
        let value =
            |(index, &size)| unsafe { slice::from_raw_parts(*params.add(index), size) }.to_vec();
        Ok(Kernel {
            function,
            shape,
            values: entry.param_sizes.iter().enumerate().map(value).collect(),
        })
    }

    /// The operation that runs `kernel`. An argument of 8 bytes that points into an allocation is
    /// taken for a pointer, and is redirected to the mapping that streams use.
    pub(crate) fn launch_op(&mut self, kernel: &Kernel) -> Op {
        let Kernel { function, shape: Shape { grid, block, shared_bytes }, mut values } =
            kernel.clone();
        let entry = self.function(function).0;
        let device = self.current();
        let mut uses = Vec::new();
        for value in &mut values {
            let address = value[..].try_into().map(u64::from_ne_bytes).ok();
            if let Some(address) = address.filter(|&it| self.find(it).is_some()) {
                let used = self.memory_use(address, 0, UseKind::Unknown);
                *value = used.backing().to_ne_bytes().to_vec();
                uses.push(used);
            }
        }
        let action = move || {
            let params: Vec<_> = values.iter().map(|value| value.as_ptr()).collect();
            let launch = Launch {
                grid,
                block,
                shared_bytes,
                stop: &STICKY_ERRORS[device],
                params: params.as_ptr(),
            };
            // SAFETY: the launch has a value for each parameter, and the test vouches for the
            // kernel.
            if unsafe { (entry.run)(&launch) } == 0 { Ok(()) } else { Err(719) }
        };
        let mut op = Op::new(uses, action);
        op.module = Some(function & !0xfff);
        op
    }

    /// The entry of the function `handle`, and its allowance of dynamic shared memory. A function's
    /// handle is its module's handle, plus its index, plus one.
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

/// The PTX of `image`: the image itself, or the copy that `-lineinfo` leaves in a cubin. A cubin
/// must be for exactly `capability`.
///
/// # Safety
/// `image` must point to a C string, or to a whole 64-bit ELF file.
unsafe fn ptx_of(image: *const u8, capability: u64) -> Status<String> {
    // SAFETY: the caller promises a C string or a whole ELF file. NVIDIA's compilers put the tables
    // of headers last, so the file ends where the later table does.
    let bytes = unsafe {
        if *image != 0x7f {
            return Ok(CStr::from_ptr(image.cast()).to_string_lossy().into_owned());
        }
        let field = |offset: usize, len| {
            let mut value = 0usize;
            ptr::copy(image.add(offset), (&raw mut value).cast(), len);
            value
        };
        // For the program headers and the section headers: where the ELF header has the table's
        // offset, and where it has the size of an entry, which the number of entries follows.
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
    fn cuModuleLoadDataEx(state, out: *mut usize, image: *const u8, count: u32, options: *const u32, values: *const usize) {
        let device = state.current();
        let capability = state.setting("capability");
        state.require_no_capture();
        healthy(device)?;
        state.require_room(device, 1)?;
        if state.setting("refuse_ptx") != 0 && *image != 0x7f {
            return Err(221);
        }
        // Other threads may call the driver while the C compiler runs.
        drop(state);
        let entries = ptx::load(&ptx_of(image, capability)?).map_err(|log| {
            let option = |wanted| {
                let index = (0..count as usize).find(|&it| *options.add(it) == wanted)?;
                Some(*values.add(index))
            };
            // Options 5 and 6 are the buffer for the log of errors, and its size.
            if let Some(buffer) = option(5) && let Some(room @ 1..) = option(6) {
                let len = log.len().min(room - 1);
                (buffer as *mut u8).copy_from([&log.as_bytes()[..len], &[0]].concat().as_ptr(), len + 1);
            }
            218u32
        })?;
        let allowed = entries.iter().map(|it| (48u32 << 10).saturating_sub(it.shared_bytes)).collect();
        let mut state = lock();
        *out = state.new_handle();
        state.modules.insert(*out, Module { device, entries, allowed });
        Ok(())
    }

    fn cuModuleUnload(state, module: usize) {
        let device = state.module(module).device;
        state.require_no_capture();
        let in_flight = state.ops().any(|op| op.module == Some(module));
        require!(!in_flight || healthy(device).is_err(), "a module is unloaded while in flight");
        state.count("unloads");
        state = wait_for_device(state, device);
        state.modules.remove(&module);
        healthy(device)
    }

    fn cuModuleGetFunction(state, out: *mut usize, module: usize, name: *const c_char) {
        let index = state.module(module).entries.iter().position(|it| *it.name == *CStr::from_ptr(name));
        *out = module + 1 + index.ok_or(500u32)?;
        Ok(())
    }

    fn cuModuleGetFunctionCount(state, out: *mut u32, module: usize) {
        *out = state.module(module).entries.len() as u32;
        Ok(())
    }

    fn cuModuleEnumerateFunctions(state, out: *mut usize, room: u32, module: usize) {
        let count = state.module(module).entries.len().min(room as usize);
        (0..count).for_each(|index| *out.add(index) = module + 1 + index);
        Ok(())
    }

    fn cuFuncGetName(state, out: *mut *const c_char, function: usize) {
        *out = state.function(function).0.name.as_ptr();
        Ok(())
    }

    fn cuFuncGetParamInfo(state, function: usize, index: usize, offset: *mut usize, size: *mut usize) {
        require!(state.setting("version") >= 12_040, "cuFuncGetParamInfo is called on an old driver");
        let sizes = &state.function(function).0.param_sizes;
        *size = *sizes.get(index).ok_or(INVALID_VALUE)?;
        *offset = sizes[..index].iter().sum();
        Ok(())
    }

    fn cuFuncGetAttribute(state, out: *mut u32, attribute: u32, function: usize) {
        let entry = state.function(function).0;
        *out = match attribute {
            0 => entry.max_threads,
            1 => entry.shared_bytes,
            _ => violation(format_args!("function attribute {attribute} is not modelled")),
        };
        Ok(())
    }

    fn cuFuncSetAttribute(state, function: usize, attribute: u32, value: u32) {
        require!(attribute == 8, "setting function attribute {attribute} is not modelled");
        let (entry, allowed) = state.function(function);
        require!(entry.shared_bytes + value <= MAX_SHARED, "too much shared memory is asked for");
        *allowed = value;
        Ok(())
    }

    fn cuLaunchKernel(
        state, function: usize, x: u32, y: u32, z: u32, u: u32, v: u32, w: u32, shared_bytes: u32,
        stream: usize, params: *const *const u8, extra: usize
    ) {
        let shape = Shape { grid: [x, y, z], block: [u, v, w], shared_bytes };
        let kernel = state.kernel(function, shape, params)?;
        state.fail_in_turn("failing_launch", 701)?;
        let op = state.launch_op(&kernel);
        state.count("launches");
        state.enqueue(stream, op)
    }
}
