"""Ctrl-C, exit, fork and many threads. Most of these tests run a process of their own."""

import os
import signal
import subprocess
import sys
import sysconfig
import time

import pytest

from support import TIMEOUT, run, script

# For each platform, an expression for the source of a kernel that takes long to compile.
SLOW = {
    "cpu": '"void k(long a, long b) {}" + "".join(f"float f{i}(float *x) {{ float s = 0; '
    'for (int j = 0; j < 99; j++) s += x[j * {i}]; return s; }}" for i in range(20000))',
    "cuda": '"".join(f"__global__ void k{i or str()}(float *x) {{ *x = powf(*x, x[{i}]); }}" '
    "for i in range(200))",
    "vulkan": '"@group(0) @binding(0) var<storage, read_write> x: array<f32>;'
    '@compute @workgroup_size(1) fn k() {" + "".join(f"x[{i}] = pow(x[{i + 1}], x[0]);" '
    'for i in range(1500)) + "}"',
}
# Each kind of wait that a Ctrl-C must end, with a statement that blocks in it.
WAITS = {
    "a wait": "x.block_until_ready()",
    "a read": "np.asarray(x)",
    "back-pressure": "[stream.fill(x, 1) for _ in range(10000)]",
    "memory": "client.empty(6 << 20, 'u1', stream=client.stream())",
    "an export": "x.unsafe_buffer_pointer()",
    "a compile": "[client.kernel(source, entry='k') for _ in range(100)]",
}


@pytest.mark.parametrize("wait", WAITS)
def test_one_ctrl_c_ends_any_wait_and_the_exit_leaves_the_work(platform, wait):
    code = f"""
        import signal
        # A process that a shell starts in the background inherits that SIGINT is ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = ebbtide.Client(platform, memory_limit="10MiB")
        source = {SLOW[platform]}
        stream = client.stream()
        stream.call(threading.Event().wait)
        x = client.zeros(4, stream=stream)
        client.zeros(6 << 20, "u1", stream=stream)
        try:
            print("waiting", flush=True)
            {WAITS[wait]}
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        same(client.put([1, 2]), [1, 2])
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(script(code, platform), **pipes) as child:
        try:
            assert child.stdout.readline() == "waiting\n"
            time.sleep(0.2)
            child.send_signal(signal.SIGINT)
            assert (child.communicate(timeout=TIMEOUT)[0], child.returncode) == (
                "interrupted\n",
                0,
            )
        finally:
            child.kill()


@pytest.mark.slow
def test_the_process_exits_while_daemon_threads_wait(platform):
    code = """
        client = ebbtide.Client(platform)
        never = client.stream()
        host = ramp(100)
        never.call(threading.Event().wait)
        pending = client.zeros(1, stream=never)

        def wait(index):
            stream = client.stream()
            while True:
                match index % 4:
                    case 0:
                        pending.block_until_ready()
                    case 1:
                        with contextlib.suppress(ebbtide.Error):
                            stream.call(time.sleep, 0.001).result()
                    case 2:
                        with contextlib.suppress(ebbtide.Error):
                            np.asarray(client.put(host[::2], lend=True, stream=stream))
                        time.sleep(0.001)
                    case 3:
                        with contextlib.suppress(ebbtide.Error):
                            pending.block_until_ready(0.001)

        for index in range(16):
            threading.Thread(target=wait, args=[index], daemon=True).start()
        time.sleep(0.02)
        os.write(1, b"ending\\n")
    """
    printed = run(code, platform, deadline=400, processes=100, OPENBLAS_NUM_THREADS="1")
    assert printed == "ending\n" * 100


def test_callbacks_that_outlast_the_exit_neither_hold_it_nor_crash_it():
    code = """
        client = ebbtide.Client("cpu")

        def for_ever():
            while True:
                time.sleep(0.0005)

        class Host(np.ndarray):
            def __del__(self):
                # With no GIL, the thread that made an object may be the one to free it.
                if threading.get_ident() != threading.main_thread().ident:
                    for_ever()

        client.stream().call(for_ever)
        with client.stream() as stream, stalled(stream):
            client.put(np.zeros(1).view(Host), lend=True)
        time.sleep(0.05)

        class Late:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)

        sys.modules["late"] = Late()
    """
    run(code, deadline=TIMEOUT * 2)


@pytest.mark.parametrize(
    "busy",
    [
        "weakref.finalize(client.zeros(1), time.sleep, 0.001)",
        "client.zeros(type('Slow', (), {'__index__': lambda _: time.sleep(0.001) or 1})())",
        "client.stream().call(type('Slow', (), {'__del__': lambda _: time.sleep(0.001)})).result()",
        "kernel.launch(size=1)",
    ],
)
def test_the_process_exits_while_python_code_runs_under_ours(busy):
    code = f"""
        import ctypes
        client = ebbtide.Client("cpu")
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 2)
        kernel = client.kernel(function(lambda *_: time.sleep(0.001)))

        def work():
            with contextlib.suppress(ebbtide.Error):
                while True:
                    {busy}

        class Late:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)

        sys.modules["late"] = Late()
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.05)
    """
    run(code)


@pytest.mark.parametrize(("setting", "is_guarded"), [("", True), ("on", True), ("off", False)])
def test_the_thread_exit_guard_is_installed_unless_it_is_switched_off(setting, is_guarded):
    code = """
        import ctypes
        libc = ctypes.CDLL(None)
        client = ebbtide.Client("cpu")
        # The variable is read at import, so this has no effect.
        name = "EBBTIDE_THREAD_EXIT_GUARD"
        os.environ[name] = "on" if os.environ[name] == "off" else "off"

        def has_cleanup_handler():
            # glibc links a new entry to the thread's previous one through the entry's last word.
            entry = (ctypes.c_size_t * 4)()
            libc._pthread_cleanup_push(entry, None, None)
            libc._pthread_cleanup_pop(entry, 0)
            return entry[3] != 0

        def use_the_client():
            before = has_cleanup_handler()
            client.zeros(1).block_until_ready()
            print(before, has_cleanup_handler())

        thread = threading.Thread(target=use_the_client)
        thread.start()
        thread.join()
        print(has_cleanup_handler(), client.stream().call(has_cleanup_handler).result())
    """
    printed = run(code, EBBTIDE_THREAD_EXIT_GUARD=setting)
    assert printed == f"False {is_guarded}\n{is_guarded} {is_guarded}\n"


def test_a_nonsensical_switch_of_the_thread_exit_guard_fails_the_import():
    ended = subprocess.run(
        [sys.executable, "-c", "import ebbtide"],
        env=os.environ | {"EBBTIDE_THREAD_EXIT_GUARD": "perhaps"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert ended.returncode == 1
    last_line = ended.stderr.splitlines()[-1]
    for text in ("InvalidArgumentError", "EBBTIDE_THREAD_EXIT_GUARD", '"perhaps"'):
        assert text in last_line


def test_a_ctrl_c_inside_a_conversion_stays_one(cpu):
    class Interrupted:
        dtype = None

        def __index__(self, *args, **kwargs):
            raise KeyboardInterrupt

        __array__ = __index__

    x = cpu.zeros(1)
    value = Interrupted()
    for use in (cpu.zeros, cpu.put, x.__getitem__, lambda it: cpu.stream().fill(x, it)):
        with pytest.raises(KeyboardInterrupt):
            use(value)


def test_a_callback_queued_after_the_exit_began_fails_and_does_not_run():
    code = """import asyncio, atexit
async def wait():
    await client.zeros(1 << 24)
def late():
    asyncio.run(wait())
    try:
        client.stream().call(print, "ran").result()
    except ebbtide.ExecutionError as error:
        print(error, client.put([1]).block_until_ready().size)
atexit.register(late)
import ebbtide
client = ebbtide.Client("cpu")"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)
    assert printed == "a host callback failed: the interpreter is exiting, so it did not run 1\n"


def test_a_child_forked_while_busy_gets_errors_and_can_start_afresh(platform):
    code = """
        import pickle, signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        client = ebbtide.Client(platform)
        done = threading.Event()
        kernel = saxpy(client)
        stream = client.stream()
        other = client.stream()
        stored = pickle.dumps(ebbtide.Client("cpu").put([3]))

        def work():
            while not done.is_set():
                client.put(ramp(64), lend=True, stream=other)
                other.call(int).result()

        def child():
            global client, kernel, stream, x, pending
            signal.alarm(10)
            for use in [
                lambda: client.zeros(1), lambda: np.asarray(x), pending.result, stream.synchronize,
                lambda: kernel.launch(x, x, 1, size=1), lambda: stream.call(int),
            ]:
                try:
                    use()
                except ebbtide.ClosedError as error:
                    assert "fork" in str(error)
                else:
                    return 1
            repr((client, kernel, stream, x, pending))
            del client, kernel, stream, x, pending
            gc.collect()
            fresh = ebbtide.Client("cpu")
            host = ramp(4)
            alive = weakref.ref(host)
            same(fresh.stream().call(np.asarray, fresh.put(host, lend=True)).result(), ramp(4))
            same(pickle.loads(stored), [3])
            del host
            eventually(lambda: alive() is None)
            return 0

        worker = threading.Thread(target=work)
        worker.start()
        # This does not use `stalled`. A child that left that block would set its event, whose lock
        # another thread may have held at the fork.
        gate = threading.Event()
        stream.call(gate.wait)
        x = client.zeros(4, "f4", stream=stream)
        pending = stream.mark()
        for index in range(20):
            if (pid := os.fork()) == 0:
                # Mesa's own exit handler crashes in any forked child.
                (os._exit if index % 2 or platform == "vulkan" else sys.exit)(child())
            print(os.waitpid(pid, 0)[1], end="", flush=True)
        gate.set()
        done.set()
        worker.join()
        same(x, [0] * 4)
    """
    assert run(code, platform) == "0" * 20


def test_many_threads_share_everything(platform):
    code = """
        import pickle, random
        client = ebbtide.Client(platform, memory_limit="64MiB")
        kernel = saxpy(client)
        streams = [client.stream() for _ in range(3)]
        ones = client.put(np.ones(64, "f4"))
        total = client.zeros(64, "f4")
        slots = [None] * 8
        cpu = ebbtide.Client("cpu")

        class Host(np.ndarray):
            pass

        def work(seed):
            choose = random.Random(seed).choice
            for step in range(300):
                with choose(streams) as stream:
                    kernel.launch(ones, total, 1, size=64)
                    slots[choose(range(8))] = client.put(np.full(64, step), lend=step % 2 == 0)
                    if (x := choose(slots)) is not None:
                        with contextlib.suppress(ebbtide.InvalidArgumentError):
                            x.copy_to_host_async()
                            read = choose([np.asarray, lambda x: np.asarray(x.copy()[1:])])
                            assert len(set(read(x))) == 1
                            choose([x.delete, x.is_ready, x.__repr__])()
                    host = np.full(64, step).view(Host)
                    host.own = cpu.put(host, copy=False)
                    copy = host.own.copy()
                    del host
                    if step % 20 == 0:
                        gc.collect()
                        assert stream.call(len, client.live_arrays()).result() >= 2
                    same(copy, [step] * 64)

        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(work, range(16)))
        same(total, [4800] * 64)
        print(getattr(sys, "_is_gil_enabled", lambda: True)())
    """
    has_gil = not sysconfig.get_config_var("Py_GIL_DISABLED")
    assert run(code, platform, deadline=150) == f"{has_gil}\n"
