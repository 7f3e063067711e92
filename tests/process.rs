//! Behaviour that only a whole process shows: its heap allocations, its threads, its environment,
//! fork and exit. Each test uses `alone` to run in a process of its own.
#![cfg(target_os = "linux")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use ebbtide::{
    Client, ErrorKind, Graph, HostCallback, LoadOptions, Result, Source, Stream, Threshold,
};
use ebbtide_testkit::{Gate, TIMEOUT, alone, assert_fails, eventually};

/// The system's allocator, with a count of the allocations and of the live bytes.
struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: both methods pass their arguments unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        LIVE_BYTES.fetch_add(layout.size(), SeqCst);
        // SAFETY: the caller promises that `layout` has a nonzero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), SeqCst);
        // SAFETY: the caller promises that `address` came from `alloc` with this layout, and so
        // from `System`.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting;

fn cpu() -> Result<Client> {
    Client::builder().platform("cpu").build()
}

/// The name of each of the runtime's threads, and its counts of context switches.
fn runtime_threads() -> Vec<(String, String)> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let statuses = tasks.filter_map(|task| fs::read_to_string(task.join("status")).ok());
    let lines = |status: &str, word| status.lines().filter(|it| it.contains(word)).collect();
    let ours = statuses.filter(|status| status.starts_with("Name:\tebbtide-"));
    ours.map(|status| (lines(&status, "Name:"), lines(&status, "ctxt_switches"))).collect()
}

#[test]
fn launches_make_no_heap_allocation_in_steady_state() {
    alone(&[], || {
        let client = cpu()?;
        let add = |_: Range<usize>, a: &[u32], b: &[u32], out: &mut [u32]| out[0] += a[0] + b[0];
        let add = client.kernel(Source::closure("add", add))?;
        let streams = [client.stream()?, client.stream()?];
        let [a, b, out] = [1u32, 2, 0].map(|value| client.put([value], [1]).unwrap());
        let launch = |stream: &Stream| stream.launch(&add, 1, (&a, &b, &out));
        let round = || {
            // Most launches go to one stream. Every seventh goes to the other, so that the streams
            // wait for each other, and the last hundred are each waited for by the host.
            (0..20_000)
                .try_for_each(|index| launch(&streams[usize::from(index % 7 == 0)]).map(drop))?;
            (0..100).try_for_each(|_| launch(&streams[0])?.wait())
        };
        // How much the queues hold at once depends on timing, so they may grow in any early round.
        let counts = (0..10).map(|_| {
            let before = ALLOCATIONS.load(SeqCst);
            round().map(|()| ALLOCATIONS.load(SeqCst) - before)
        });
        let counts = counts.collect::<Result<Vec<_>>>()?;
        assert!(counts.contains(&0) && counts[1..].iter().sum::<usize>() < 20, "{counts:?}");
        assert_eq!(out.to_vec::<u32>()?, [3 * 201_000]);
        Ok(())
    });
}

#[test]
fn launches_on_views_make_no_heap_allocation_in_steady_state() {
    alone(&[], || {
        let client = cpu()?;
        let add = |_: Range<usize>, from: &[u32], to: &mut [u32]| to[0] += from[0];
        let add = client.kernel(Source::closure("add", add))?;
        let stream = client.stream()?;
        let cache = client.put([1u32; 100], [100, 1])?;
        let pages = (0..100).map(|index| cache.row(index)).collect::<Result<Vec<_>>>()?;
        // The fill makes the buffer's record whole, and the first launch splits it again.
        let step = |_| {
            stream.fill(&cache, 1u32)?;
            pages.windows(2).try_for_each(|it| stream.launch(&add, 1, (&it[0], &it[1])).map(drop))
        };
        let counts = (0..10).map(|_| {
            let before = ALLOCATIONS.load(SeqCst);
            (0..50).try_for_each(step).map(|()| ALLOCATIONS.load(SeqCst) - before)
        });
        let counts = counts.collect::<Result<Vec<_>>>()?;
        assert!(counts.contains(&0) && counts[1..].iter().sum::<usize>() < 40, "{counts:?}");
        assert_eq!(pages[99].to_vec::<u32>()?, [100]);
        Ok(())
    });
}

#[test]
fn trimming_frees_the_records_of_small_blocks() {
    alone(&[], || {
        let client = cpu()?;
        let stream = client.stream()?;
        let churn = |count: usize, len: usize| {
            let arrays = (0..count).map(|_| stream.empty::<u8>([len]));
            arrays.collect::<Result<Vec<_>>>().map(drop)
        };
        // The list of live arrays keeps its peak size, so views bring it to that size first.
        let whole = stream.empty::<u8>([64])?;
        drop((0..20_000).map(|_| whole.slice(1..)).collect::<Result<Vec<_>>>()?);
        drop(whole);
        client.trim()?;
        let before = LIVE_BYTES.load(SeqCst);
        (1..500).try_for_each(|blocks| churn(64, 64 * blocks))?;
        churn(20_000, 64)?;
        client.trim()?;
        let grown = LIVE_BYTES.load(SeqCst).saturating_sub(before);
        assert!(grown < 128 << 10, "the heap has grown by {grown} bytes");
        Ok(())
    });
}

#[test]
fn executions_of_several_ticks_leave_the_heap_flat_on_an_unbounded_stream() {
    alone(&[], || {
        let client = Client::builder().platform("cpu").run_ahead_commands(u64::MAX).build()?;
        let stream = client.stream()?;
        let x = stream.zeros::<u32>([1])?;
        let mut graph = Graph::new("two ticks");
        let held = graph.hold_mut(&x);
        graph.fill(&held, 1u32);
        graph.call(0, &[&held], &[]);
        let options = LoadOptions::new().callback(HostCallback::new(|_| Ok(Vec::new())));
        let executable = client.compile_and_load(&graph, options)?;
        let run =
            |count| (0..count).try_for_each(|_| stream.execute(&executable, &[])?.future.wait());
        run(2000)?;
        let before = LIVE_BYTES.load(SeqCst);
        // The executions begin at even ticks in one round, and at odd ticks in the other.
        for _ in 0..2 {
            run(6000)?;
            stream.fill(&x, 0u32)?;
        }
        let grown = LIVE_BYTES.load(SeqCst).saturating_sub(before);
        assert!(grown < 100_000, "the heap grew by {grown} bytes");
        Ok(())
    });
}

#[test]
fn an_idle_client_never_wakes_and_a_dropped_one_leaves_no_thread() {
    alone(&[], || {
        let client = Client::builder()
            .platform("cpu")
            .threads(2)
            .gc_threshold(Threshold::Bytes(1 << 30))
            .build()?;
        let stream = client.stream()?;
        let nothing = client.kernel(Source::closure("nothing", |_: Range<usize>| ()))?;
        drop(stream.put(vec![0u8; 100], [100])?);
        stream.launch(&nothing, 100, ())?;
        stream.call(|| ())?.wait()?;
        eventually("no thread wakes for 300 ms", || {
            let before = runtime_threads();
            thread::sleep(Duration::from_millis(300));
            before.len() >= 3 && before == runtime_threads()
        });
        drop((client, stream, nothing));
        eventually("every thread has gone", || runtime_threads().is_empty());
        Ok(())
    });
}

#[test]
fn the_environment_sets_what_the_builder_does_not() {
    let variables = [("FLAGS_eager_delete_tensor_gb", "2"), ("EBBTIDE_GC_FAST", "false")];
    alone(&variables, || {
        let settings = Client::builder().platform("cpu").gc_fast(true).build()?.gc_settings()?;
        assert_eq!((settings.threshold, settings.fast), (Threshold::Bytes(2 << 30), true));
        assert!(!cpu()?.gc_settings()?.fast);
        Ok(())
    });
}

#[test]
fn without_a_gpu_the_error_says_so_and_the_cpu_steps_in() {
    let variables = [
        ("CUDA_VISIBLE_DEVICES", ""),
        ("VK_DRIVER_FILES", "/no/such/driver.json"),
        ("VK_ICD_FILENAMES", "/no/such/driver.json"),
    ];
    alone(&variables, || {
        for platform in ["vulkan", "gpu"] {
            assert_fails(
                Client::builder().platform(platform).build(),
                ErrorKind::Unavailable,
                "install your GPU's Vulkan driver",
            );
        }
        for platform in ["cuda", "gpu"] {
            assert_fails(
                Client::builder().platform(platform).build(),
                ErrorKind::Unavailable,
                "CUDA",
            );
        }
        let client = Client::new()?;
        // SAFETY: the CPU backend has no native streams, so it fails without using the handle.
        assert_fails(
            unsafe { client.device(0)?.adopt_stream(0) },
            ErrorKind::Unsupported,
            "no native streams",
        );
        assert_fails(client.stream()?.native_handle(), ErrorKind::Unsupported, "no native streams");
        assert_eq!(client.platform(), "cpu");
        assert_fails(client.kernel(Source::wgsl("")), ErrorKind::Unsupported, "not WGSL");
        assert_fails(
            client.device(0)?.native_handle("VkDevice"),
            ErrorKind::Unsupported,
            "cpu:0 has no",
        );
        Ok(())
    });
}

#[test]
fn a_missing_compiler_is_an_error_that_says_what_to_do() {
    alone(&[("CC", "no-such-cc")], || {
        // SAFETY: the kernel has an empty body, so it touches no memory.
        let source = unsafe { Source::c("void f(long begin, long end) {}") };
        assert_fails(cpu()?.kernel(source), ErrorKind::Unavailable, "`no-such-cc`");
        Ok(())
    });
}

#[test]
fn a_child_forked_while_busy_gets_errors_and_can_start_afresh() {
    alone(&[], || {
        let client = cpu()?;
        let gate = Gate::default();
        let done = AtomicBool::new(false);
        let stalled = client.stream()?;
        let busy = client.stream()?;
        stalled.call(gate.pass())?;
        let x = stalled.zeros::<u8>([4])?;
        let in_child =
            |client: Client, stream: Stream, x: ebbtide::Array, pending: ebbtide::Future| {
                let uses = [
                    client.stream().err(),
                    stream.synchronize().err(),
                    x.to_vec::<u8>().err(),
                    pending.wait().err(),
                ];
                drop((client, stream, x, pending));
                let fresh = cpu().and_then(|it| it.put(vec![7u8], [1])?.to_vec::<u8>());
                uses.iter().all(|it| it.as_ref().is_some_and(|it| it.kind() == ErrorKind::Forked))
                    && fresh.is_ok_and(|values| values == [7])
            };
        let statuses = thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    busy.put(vec![1u8; 64], [64]).and_then(|_| busy.call(|| ())).unwrap();
                }
            });
            let fork = |_| {
                let client = client.clone();
                let stream = busy.clone();
                let view = x.slice(..).unwrap();
                let pending = x.ready().unwrap();
                let mut status = -1;
                // SAFETY: the child calls only the runtime, which may be used after a fork, and
                // ends with `_exit` instead of returning into the test harness.
                unsafe {
                    match libc::fork() {
                        0 => {
                            libc::alarm(10);
                            libc::_exit(i32::from(!in_child(client, stream, view, pending)))
                        }
                        child => libc::waitpid(child, &mut status, 0),
                    }
                };
                status
            };
            let statuses: Vec<_> = (0..50).map(fork).collect();
            done.store(true, SeqCst);
            statuses
        });
        assert_eq!(statuses, [0; 50]);
        drop(gate);
        assert_eq!(x.to_vec::<u8>()?, [0; 4]);
        client.close(TIMEOUT)
    });
}

#[test]
fn a_wait_in_an_exit_handler_is_cancelled_and_no_callback_starts() {
    static STREAM: OnceLock<Stream> = OnceLock::new();
    extern "C" fn at_exit() {
        let waited = STREAM.get().unwrap().call(|| std::process::abort()).and_then(|it| it.wait());
        thread::sleep(Duration::from_millis(50));
        assert_fails(waited, ErrorKind::Cancelled, "exiting");
    }
    alone(&[], || {
        // SAFETY: the handler is a plain function that lives as long as the process. Handlers run
        // in reverse order, so this one, registered before any client exists, runs after the
        // runtime's own.
        unsafe { libc::atexit(at_exit) };
        STREAM.set(cpu()?.stream()?).unwrap();
        Ok(())
    });
}

#[test]
fn a_loop_that_the_exit_cuts_short_is_not_over_until_its_kernels_are() {
    static END: OnceLock<ebbtide::Future> = OnceLock::new();
    static IN_KERNEL: AtomicBool = AtomicBool::new(false);
    static EXITING: AtomicBool = AtomicBool::new(false);
    static RUN: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn at_exit() {
        EXITING.store(true, SeqCst);
        eventually("the loop is cut short", || END.get().unwrap().is_ready());
        let run = RUN.load(SeqCst);
        thread::sleep(Duration::from_millis(100));
        assert_eq!(RUN.load(SeqCst), run, "the loop's memory is free while its kernels use it");
    }
    alone(&[], || {
        // SAFETY: the handler is a plain function that lives as long as the process. It runs after
        // the runtime's own, which is registered later.
        unsafe { libc::atexit(at_exit) };
        let client = cpu()?;
        // The kernels stand still until the exit has begun, and are slow after that. So the job's
        // next wait is cancelled while it has many of them in flight.
        let step = |_: Range<usize>, _: &mut [u32]| {
            IN_KERNEL.store(true, SeqCst);
            while !EXITING.load(SeqCst) {
                thread::sleep(Duration::from_millis(1));
            }
            if RUN.fetch_add(1, SeqCst).is_multiple_of(16) {
                thread::sleep(Duration::from_millis(1));
            }
        };
        let step = client.kernel(Source::closure("step", step))?;
        let mut graph = Graph::new("loop");
        let count = graph.temporary::<u32>([1])?;
        graph.fill(&count, 0u32);
        graph.repeat(1_000_000, |graph, _| {
            graph.launch(&step, 1, &count);
            Ok(())
        })?;
        graph.result(&count);
        let executable = client.compile_and_load(&graph, LoadOptions::new())?;
        END.set(executable.execute(&[])?.future).unwrap();
        eventually("the loop starts", || IN_KERNEL.load(SeqCst));
        Ok(())
    });
}
