//! The driver's functions for starting up, describing devices, and retaining and switching
//! contexts.
//!
//! Each device has only its primary context. Releasing the last reference to one checks for leaks.

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering::SeqCst;

use crate::state::{
    CAPTURE_MODE, CONTEXT_STACK, EXITED, INITIALIZED_BY, INVALID_VALUE, STICKY_ERRORS,
    STREAMS_CHANGED, State, Status, exports, healthy, require, violation,
};
use crate::stream::wait_for_device;

/// The most shared memory of a block, in bytes.
pub(crate) const MAX_SHARED: u32 = 227 << 10;

/// A code, its name and its meaning.
type ErrorText = (u32, &'static CStr, &'static CStr);

/// The errors that the stand-in can describe, with the names and words that users see.
const ERRORS: &[ErrorText] = &[
    (1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"),
    (2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"),
    (100, c"CUDA_ERROR_NO_DEVICE", c"no device"),
    (209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"no binary for this device"),
    (218, c"CUDA_ERROR_INVALID_PTX", c"the PTX did not compile"),
    (221, c"CUDA_ERROR_JIT_COMPILER_NOT_FOUND", c"no compiler for PTX"),
    (500, c"CUDA_ERROR_NOT_FOUND", c"no such symbol"),
    (700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal access"),
    (701, c"CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", c"too many resources"),
    (719, c"CUDA_ERROR_LAUNCH_FAILED", c"a kernel failed"),
    (801, c"CUDA_ERROR_NOT_SUPPORTED", c"not supported"),
    (905, c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION", c"a wait across a capture's boundary"),
    (907, c"CUDA_ERROR_CAPTURED_EVENT", c"the event was recorded in a capture"),
];

/// The handle of the primary context of `device`.
pub(crate) fn context_of(device: usize) -> usize {
    0x1000 * (device + 1)
}

impl State {
    /// The device of `context`, which must be retained.
    pub(crate) fn device_of(&self, context: usize) -> usize {
        let device = (0..2).find(|&it| context_of(it) == context && self.retained[it] > 0);
        device.unwrap_or_else(|| violation(format_args!("{context:#x} is no live context")))
    }

    /// Aborts if anything that was made on `device` has not been destroyed.
    fn require_nothing_left(&self, device: usize) {
        let left = [
            ("allocations", self.allocations.values().filter(|it| it.device == device).count()),
            (
                "streams",
                self.streams
                    .values()
                    .filter(|it| it.device == device && it.is_open_user_stream())
                    .count(),
            ),
            ("events", self.events.values().filter(|it| it.device == device).count()),
            ("graphs", self.graphs.values().filter(|it| it.device == device).count()),
            ("pages", self.physical.values().filter(|it| it.device == device).count()),
            ("modules", self.modules.values().filter(|it| it.device == device).count()),
        ];
        require!(
            left.iter().all(|it| it.1 == 0),
            "device {device} is released with a leak: {left:?}"
        );
    }
}

/// The exit handler. From now on every call fails, as a real driver's do once it has shut down.
extern "C" fn exited() {
    EXITED.store(true, SeqCst);
}

fn describe(error: u32) -> Status<&'static ErrorText> {
    ERRORS.iter().find(|(code, ..)| *code == error).ok_or(INVALID_VALUE)
}

exports! {
    fn cuInit(state, flags: u32) {
        if INITIALIZED_BY.swap(std::process::id(), SeqCst) == 0 {
            libc::atexit(exited);
        }
        if state.setting("devices") == 0 { Err(100) } else { Ok(()) }
    }

    // NVRTC asks for the driver's private functions in this way, once it has started the driver.
    fn cuGetExportTable(state, out: *mut usize, id: usize) {
        *out = 0;
        Err(801)
    }

    fn cuDriverGetVersion(state, out: *mut u32) {
        *out = state.setting("version") as u32;
        Ok(())
    }

    fn cuGetErrorName(state, error: u32, out: *mut *const c_char) {
        describe(error).map(|(_, name, _)| *out = name.as_ptr())
    }

    fn cuGetErrorString(state, error: u32, out: *mut *const c_char) {
        describe(error).map(|(_, _, meaning)| *out = meaning.as_ptr())
    }

    fn cuThreadExchangeStreamCaptureMode(state, mode: *mut u32) {
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    }

    fn cuDeviceGetCount(state, out: *mut u32) {
        *out = state.setting("devices") as u32;
        Ok(())
    }

    fn cuDeviceGet(state, out: *mut u32, ordinal: u32) {
        *out = ordinal;
        if u64::from(ordinal) < state.setting("devices") { Ok(()) } else { Err(101) }
    }

    fn cuDeviceGetName(state, out: *mut u8, room: u32, device: u32) {
        let name = c"Ebbtide's CUDA stand-in".to_bytes_with_nul();
        out.copy_from(name.as_ptr(), name.len().min(room as usize));
        Ok(())
    }

    fn cuDeviceTotalMem_v2(state, out: *mut usize, device: u32) {
        *out = 1 << 30;
        Ok(())
    }

    fn cuDeviceGetAttribute(state, out: *mut u32, attribute: u32, device: u32) {
        let capability = state.setting("capability") as u32;
        *out = match attribute {
            // Attribute 1 is the most threads of a block. 2 to 4 are the largest block along each
            // axis, and 5 to 7 the largest grid.
            1..=3 => 1024,
            4 => 64,
            5 => i32::MAX as u32,
            6 | 7 => 65_535,
            // The threads of a warp.
            10 => 32,
            // Unified addressing and memory pools are supported.
            41 | 115 => 1,
            // The major and the minor compute capability.
            75 => capability / 10,
            76 => capability % 10,
            // The most shared memory of a block, and whether there is virtual memory.
            97 => MAX_SHARED,
            102 => state.setting("virtual_memory") as u32,
            _ => violation(format_args!("attribute {attribute} is not modelled")),
        };
        Ok(())
    }

    fn cuDeviceCanAccessPeer(state, out: *mut u32, device: u32, peer: u32) {
        *out = u32::from(device != peer && state.setting("peer_access") != 0);
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain(state, out: *mut usize, device: u32) {
        state.retained[device as usize] += 1;
        *out = context_of(device as usize);
        Ok(())
    }

    fn cuDevicePrimaryCtxRelease_v2(state, device: u32) {
        let device = state.device_of(context_of(device as usize));
        if state.retained[device] == 1 {
            state = wait_for_device(state, device);
        }
        state.retained[device] -= 1;
        if state.retained[device] == 0 {
            state.require_nothing_left(device);
            state.streams.retain(|_, stream| stream.device != device);
            state.reads_peer = [false; 2];
            STICKY_ERRORS[device].store(0, SeqCst);
            STREAMS_CHANGED.notify_all();
        }
        Ok(())
    }

    fn cuCtxGetCurrent(state, out: *mut usize) {
        *out = CONTEXT_STACK.with_borrow(|stack| stack.last().copied()).map_or(0, context_of);
        Ok(())
    }

    fn cuCtxSetCurrent(state, context: usize) {
        let device = (context != 0).then(|| state.device_of(context));
        CONTEXT_STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend(device);
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(state, context: usize) {
        CONTEXT_STACK.with_borrow_mut(|stack| stack.push(state.device_of(context)));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(state, out: *mut usize) {
        *out = context_of(state.current());
        CONTEXT_STACK.with_borrow_mut(Vec::pop);
        Ok(())
    }

    fn cuCtxSynchronize(state) {
        let device = state.current();
        state.conflict_with_captures(device)?;
        state.count("synchronizations");
        drop(wait_for_device(state, device));
        healthy(device)
    }

    fn cuCtxEnablePeerAccess(state, peer: usize, flags: u32) {
        let device = state.current();
        require!(state.device_of(peer) != device, "a context is made its own peer");
        match state.setting("peer_access") {
            0 => Err(217),
            _ if std::mem::replace(&mut state.reads_peer[device], true) => Err(704),
            _ => Ok(()),
        }
    }
}
