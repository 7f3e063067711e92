"""Python objects that the runtime holds are released, even from cycles, and never too early."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest

import ebbtide
from support import TIMEOUT, eventually, ramp, run, same, stalled


class Host(np.ndarray):
    """An array that can have attributes, and so be in a cycle."""


class Buffer(bytearray):
    pass


def test_a_lent_array_dies_while_the_program_sleeps(client, platform):
    aliases = {"cpu": [{"copy": False}], "cuda": [{"copy": False, "memory": "unpinned_host"}]}
    for options in [{"lend": True}, *aliases.get(platform, [])]:
        host = ramp(1000)
        alive = weakref.ref(host)
        client.put(host, **options).copy(memory="device")
        del host
        for _ in range(100 * TIMEOUT):
            if alive() is not None:
                time.sleep(0.01)
        assert alive() is None


def test_a_lent_array_lives_until_its_uses_end(cpu):
    host = ramp(1000)
    alive = weakref.ref(host)
    with cpu.stream() as stream, stalled(stream):
        copies = [cpu.put(host, lend=True), cpu.put(host, copy=False).copy()]
        del host
        gc.collect()
        ebbtide.collect_garbage()
        assert alive() is not None
    for copy in copies:
        same(copy, ramp(1000))
    cpu.collect_garbage()
    eventually(lambda: alive() is None)


def test_collecting_waits_for_an_array_that_the_packages_thread_drops_meanwhile(cpu):
    near, far = cpu.stream(), cpu.stream()
    # An `Event` could deadlock, since the destructor may interrupt a thread that holds its lock.
    dropped = []

    class Holder(Buffer):
        def __del__(self):
            # By now the collection has seen what is pending.
            time.sleep(0.05)
            del self.array
            dropped.append(True)

    def outlast_the_drop(seconds):
        eventually(lambda: dropped)
        time.sleep(seconds)

    def issue():
        host = Holder(64)
        far.call(outlast_the_drop, 0.6)
        host.array = cpu.zeros(4, stream=far)
        near.call(time.sleep, 0.1)
        cpu.put(host, copy=False, stream=near).copy(stream=near)
        near.call(outlast_the_drop, 0.3)
        cpu.zeros(4, stream=near)

    # With no GIL, Python may leave an object's end to the thread that made it, if that still lives.
    maker = threading.Thread(target=issue)
    maker.start()
    maker.join()
    cpu.collect_garbage()
    stats = cpu.devices()[0].memory_stats()
    assert (stats["bytes_in_use"], stats["bytes_pending"]) == (0, 0)


def test_a_destructor_may_allocate_drop_and_collect(platform):
    code = """
        client = ebbtide.Client(platform)
        released = []

        class Host(np.ndarray):
            def __del__(self):
                if self.depth:
                    lend(self.number + 1000, self.depth - 1)
                same(client.zeros(2), [0, 0])
                gc.collect()
                ebbtide.collect_garbage()
                client.collect_garbage()
                released.append(self.number)

        def lend(number, depth):
            host = np.zeros(4).view(Host)
            host.number = number
            host.depth = depth
            client.put(host, lend=True)

        for number in range(20):
            lend(number, 2)
            if number % 5 == 0:
                client.collect_garbage()
        eventually(lambda: len(released) >= 60)
        print(len(released), len(set(released)))
    """
    assert run(code, platform) == "60 60\n"


def test_cyclic_garbage_of_ten_times_the_limit_is_collected(platform):
    code = """
        client = ebbtide.Client(platform, memory_limit="32MiB")
        gc.disable()
        for _ in range(80):
            cycle = [client.zeros(4 << 20, "u1")]
            cycle.append(cycle)
        print(client.devices()[0].memory_stats()["peak_bytes_reserved"] <= 32 << 20)
    """
    assert run(code, platform) == "True\n"


@pytest.mark.parametrize("make", [lambda: ramp(8, "u1").view(Host), lambda: Buffer(range(8))])
def test_a_cycle_through_a_lent_object_is_collected_once_nothing_else_uses_it(cpu, make):
    host = make()
    host.array = cpu.put(host, copy=False)
    host.view = host.array[2:]
    alive = weakref.ref(host)
    with cpu.stream() as stream, stalled(stream):
        copy = host.view.copy()
        del host
        gc.collect()
        kept = alive().array
    shared = np.from_dlpack(kept)
    del kept
    same(copy, range(2, 8))
    gc.collect()
    same(alive().view, shared[2:])
    del shared
    eventually(lambda: gc.collect() >= 0 and alive() is None)


def test_a_cyclic_callback_survives_a_collection_while_queued_and_not_after(client):
    class Node:
        def run(self):
            ran.append(self.payload)
            return self

    ran = []
    node = Node()
    stream = client.stream()
    with stalled(stream):
        node.payload = "intact"
        node.future = stream.call(node.run)
        alive = weakref.ref(node)
        del node
        gc.collect()
        assert alive() is not None
    stream.synchronize()
    assert ran == ["intact"]
    gc.collect()
    assert alive() is None


def test_a_failure_that_refers_to_its_client_does_not_keep_it():
    def fail(client):
        raise ValueError(client)

    client = ebbtide.Client("cpu")
    future = client.stream().call(fail, client)
    eventually(future.is_ready)
    alive = weakref.ref(client)
    del client, future
    gc.collect()
    assert alive() is None


def test_taking_an_address_during_collections_never_finalizes_a_lent_object():
    code = """
        class Host(np.ndarray):
            pass

        # With few objects to visit, collections come often.
        gc.freeze()
        host = ramp(4).view(Host)
        done = threading.Event()
        x = ebbtide.Client("cpu").put(host, copy=False)
        alive = weakref.ref(host)
        del host
        sys.setswitchinterval(1e-5)

        def take():
            while not done.is_set():
                x.unsafe_buffer_pointer()

        threading.Thread(target=take, daemon=True).start()
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            gc.collect()
        done.set()
        assert alive() is not None
    """
    run(code)


def test_an_allocation_waits_for_a_collection_on_another_thread():
    code = """
        client = ebbtide.Client("cpu", memory_limit="64MiB")
        finalizing = threading.Event()

        class Slow:
            def __del__(self):
                finalizing.set()
                time.sleep(0.1)

        gc.disable()
        cycle = [Slow(), client.empty(40 << 20, "u1")]
        cycle.append(cycle)
        del cycle
        threading.Thread(target=gc.collect).start()
        finalizing.wait()
        client.empty(40 << 20, "u1")
    """
    run(code)


def test_a_failure_that_a_done_callback_saw_keeps_nothing(cpu):
    seen = []
    cpu.stream().call(lambda x: 1 / 0, cpu.zeros(1)).add_done_callback(lambda _: seen.append(1))
    eventually(lambda: seen and gc.collect() >= 0 and not cpu.live_arrays())
