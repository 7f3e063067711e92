//! Tests that the stand-in's own checks can fail. Each breaks one rule of the driver in a child
//! process, and expects the stand-in to end that process.

use std::ffi::c_void;
use std::os::unix::process::ExitStatusExt;
use std::ptr;

use cudarc::driver::sys::{CUDA_MEMSET_NODE_PARAMS, CUgraphExec, CUstream};
use ebbtide_testkit::in_child;

use crate::sharing::current_context;
use crate::target::{cu, enter, foreign_stream, set};

const LEN: usize = 1 << 16;

/// What each test starts with: a stream that is busy for a moment, so that work queued there stays
/// in flight, and `LEN` bytes each of device memory and of pinned memory.
struct Setup {
    stream: CUstream,
    device: u64,
    pinned: *mut u8,
}

impl Setup {
    fn new() -> Self {
        extern "C" fn sleep_briefly(_: *mut c_void) {
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
        let stream = foreign_stream();
        let mut device = 0;
        let mut pinned = ptr::null_mut();
        cu!(cuMemAlloc_v2(&raw mut device, LEN));
        cu!(cuMemHostAlloc(&raw mut pinned, LEN, 3));
        cu!(cuLaunchHostFunc(stream, Some(sleep_briefly), ptr::null_mut()));
        Self { stream, device, pinned: pinned.cast() }
    }
}

/// Runs `misuse` in a child process, which must abort with a message that contains `reason`. With
/// no `reason`, the child must die of a segmentation fault.
fn assert_caught(reason: Option<&str>, misuse: impl FnOnce(Setup)) {
    // AddressSanitizer would turn the fault into an exit.
    let Some(output) = in_child(&[("ASAN_OPTIONS", "handle_segv=0")]) else {
        std::mem::forget(enter(0));
        return misuse(Setup::new());
    };
    let log = String::from_utf8_lossy(&output.stderr);
    let signal = if reason.is_some() { libc::SIGABRT } else { libc::SIGSEGV };
    assert!(
        output.status.signal() == Some(signal) && log.contains(reason.unwrap_or("")),
        "{output:?}"
    );
}

#[test]
fn a_missing_context() {
    assert_caught(Some("no current context"), |Setup { stream, device, .. }| {
        cu!(cuCtxSetCurrent(ptr::null_mut()));
        cu!(cuMemsetD8Async(device, 0, 1, stream));
    });
}

#[test]
fn the_wrong_context() {
    assert_caught(Some("in the wrong context"), |Setup { stream, .. }| {
        let _entered = enter(1);
        cu!(cuStreamSynchronize(stream));
    });
}

#[test]
fn a_call_inside_a_host_function() {
    extern "C" fn calls(_: *mut c_void) {
        cu!(cuCtxSynchronize());
    }
    assert_caught(Some("inside a host function"), |Setup { stream, .. }| {
        cu!(cuLaunchHostFunc(stream, Some(calls), ptr::null_mut()));
        cu!(cuStreamSynchronize(stream));
    });
}

#[test]
fn a_free_in_flight() {
    assert_caught(Some("freed while in flight"), |Setup { stream, device, .. }| {
        cu!(cuMemsetD8Async(device, 0, 1, stream));
        cu!(cuMemFree_v2(device));
    });
}

#[test]
fn a_host_read_of_pages_in_flight() {
    assert_caught(None, |Setup { stream, device, pinned }| {
        cu!(cuMemcpyAsync(pinned as u64, device, LEN, stream));
        // SAFETY: the memory is mapped, and the fault ends only this child.
        unsafe { pinned.read_volatile() };
    });
}

#[test]
fn a_host_write_of_a_few_bytes_in_flight() {
    assert_caught(Some("the host wrote pinned memory"), |Setup { stream, device, pinned }| {
        cu!(cuMemcpyAsync(device, pinned as u64, 8, stream));
        // SAFETY: the memory is mapped, and the copy has not started.
        unsafe { pinned.write_volatile(1) };
        cu!(cuStreamSynchronize(stream));
    });
}

#[test]
fn a_copy_that_would_block() {
    assert_caught(Some("pageable"), |Setup { stream, device, .. }| {
        cu!(cuMemcpyAsync(device, [0u8; 8].as_ptr() as u64, 8, stream));
    });
}

#[test]
fn an_allocation_during_a_capture() {
    assert_caught(Some("graph capture"), |_| {
        set(c"capturing", 1);
        cu!(cuMemAlloc_v2(&mut 0, 8));
    });
}

/// A graph of `count` fills at `dst`, none of which follows another.
fn graph_of_fills(dst: u64, count: usize) -> CUgraphExec {
    let mut graph = ptr::null_mut();
    let mut executable = ptr::null_mut();
    let mut node = ptr::null_mut();
    let fill =
        CUDA_MEMSET_NODE_PARAMS { dst, pitch: 0, value: 1, elementSize: 1, width: 1, height: 1 };
    cu!(cuGraphCreate(&raw mut graph, 0));
    for _ in 0..count {
        cu!(cuGraphAddMemsetNode(
            &raw mut node,
            graph,
            ptr::null(),
            0,
            &fill,
            current_context() as _
        ));
    }
    cu!(cuGraphInstantiateWithFlags(&raw mut executable, graph, 0));
    executable
}

#[test]
fn nodes_in_no_order() {
    assert_caught(Some("would race"), |Setup { device, .. }| _ = graph_of_fills(device, 2));
}

#[test]
fn a_graph_destroyed_in_flight() {
    assert_caught(Some("destroyed while in flight"), |Setup { stream, device, .. }| {
        let graph = graph_of_fills(device, 1);
        cu!(cuGraphLaunch(graph, stream));
        cu!(cuGraphExecDestroy(graph));
    });
}

#[test]
fn a_graph_on_freed_memory() {
    assert_caught(Some("freed"), |Setup { stream, mut device, .. }| {
        let graph = graph_of_fills(device, 1);
        cu!(cuMemFree_v2(device));
        cu!(cuMemAlloc_v2(&raw mut device, LEN));
        cu!(cuGraphLaunch(graph, stream));
    });
}

const PAGE: usize = 2 << 20;

/// Reserves four pages, maps one allocation of two pages at their start, and returns their address.
/// With `open`, the first device may use the mapped pages.
fn mapped(open: bool) -> u64 {
    // These are the words of a `CUmemAllocationProp` and a `CUmemAccessDesc` for the first device.
    let properties: [u64; 4] = [1, 1, 0, 0];
    let access: [u32; 3] = [1, 0, 3];
    let mut address = 0;
    let mut handle = 0;
    cu!(cuMemAddressReserve(&raw mut address, 4 * PAGE, 0, 0, 0));
    cu!(cuMemCreate(&raw mut handle, 2 * PAGE, properties.as_ptr().cast(), 0));
    cu!(cuMemMap(address, 2 * PAGE, 0, handle, 0));
    cu!(cuMemRelease(handle));
    if open {
        cu!(cuMemSetAccess(address, 2 * PAGE, access.as_ptr().cast(), 1));
    }
    address
}

#[test]
fn a_use_of_pages_before_their_access_is_set() {
    assert_caught(Some("closed to it"), |Setup { stream, .. }| {
        cu!(cuMemsetD8Async(mapped(false), 0, 1, stream))
    });
}

#[test]
fn a_use_that_runs_past_the_mapped_pages() {
    assert_caught(Some("unmapped or closed"), |Setup { stream, .. }| {
        cu!(cuMemsetD8Async(mapped(true), 0, 2 * PAGE + 1, stream));
    });
}

#[test]
fn an_unmapping_of_a_part() {
    assert_caught(Some("not made of whole mappings"), |_| cu!(cuMemUnmap(mapped(true), PAGE)));
}

#[test]
fn an_unmapping_in_flight() {
    assert_caught(Some("unmapped while in flight"), |Setup { stream, .. }| {
        let address = mapped(true);
        cu!(cuMemsetD8Async(address + PAGE as u64, 0, 1, stream));
        cu!(cuMemUnmap(address, 2 * PAGE));
    });
}

#[test]
fn a_reservation_freed_with_its_mappings() {
    assert_caught(Some("has mappings"), |_| cu!(cuMemAddressFree(mapped(true), 4 * PAGE)));
}

#[test]
fn a_leak() {
    assert_caught(Some("(\"allocations\", 2), (\"streams\", 1)"), |_| {
        cu!(cuDevicePrimaryCtxRelease_v2(0))
    });
}
