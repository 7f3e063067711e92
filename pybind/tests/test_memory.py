"""The map of a memory space's slabs, and the out-of-memory hook."""

import dataclasses
import gc
import signal
import sys
import threading
import time
import weakref

import pytest

import ebbtide
from support import TIMEOUT, same, stalled

# One array of this size fits in the client of the `small` fixture, and two do not.
LARGE = 5 << 20


@pytest.fixture
def small(platform):
    return ebbtide.Client(platform, memory_limit="8MiB")


@pytest.fixture
def no_automatic_collection():
    """Leaves cycles alone unless something asks for a collection."""
    gc.disable()
    yield
    gc.enable()


def large(client):
    return client.empty(LARGE, "u1")


def drop_in_a_cycle(array):
    cycle = [array]
    cycle.append(cycle)


def test_slabs_show_each_block_as_live_pending_or_free(platform):
    client = ebbtide.Client(platform, collector="stream-ordered")
    memory = client.devices()[0].default_memory()

    def bytes_in(state):
        return sum(it.size for slab in memory.slabs() for it in slab.blocks if it.state == state)

    assert memory.slabs() == []
    kept = client.zeros(4096, "u1").block_until_ready()
    assert (bytes_in("live"), bytes_in("pending")) == (4096, 0)
    with client.stream() as stream, stalled(stream):
        client.zeros(1024, "u1")
        assert (bytes_in("live"), bytes_in("pending")) == (4096, 1024)
    client.collect_garbage()
    assert bytes_in("free") == memory.stats()["bytes_reserved"] - kept.nbytes

    (slab,) = memory.slabs()
    assert isinstance(slab, ebbtide.SlabMap)
    ends = [it.offset + it.size for it in slab.blocks]
    assert [0, *ends] == [*(it.offset for it in slab.blocks), slab.size]
    assert ebbtide.BlockMap(0, 4096, "live") in slab.blocks
    assert hash(slab) == hash(memory.slabs()[0])
    with pytest.raises(dataclasses.FrozenInstanceError):
        slab.blocks[0].size = 0


def test_the_hook_makes_room_and_can_be_replaced_and_removed(small):
    cache = [large(small)]
    calls = []
    small.set_out_of_memory_hook(lambda: calls.append(threading.get_ident()))
    small.zeros(1)
    assert calls == []
    with pytest.raises(ebbtide.OutOfMemoryError):
        large(small)
    assert calls == [threading.get_ident()]

    small.set_out_of_memory_hook(cache.clear)
    cache.append(large(small))
    assert (len(cache), len(calls)) == (1, 1)

    small.set_out_of_memory_hook(None)
    with pytest.raises(ebbtide.OutOfMemoryError):
        large(small)
    assert len(cache) == 1


@pytest.mark.parametrize("hook", [lambda: None, None])
def test_the_cycle_collector_runs_whatever_the_hook(small, hook, no_automatic_collection):
    small.set_out_of_memory_hook(hook)
    for _ in range(3):
        drop_in_a_cycle(large(small))


def test_a_cycle_that_the_hook_drops_is_collected(small, no_automatic_collection):
    cache = [large(small)]
    small.set_out_of_memory_hook(lambda: drop_in_a_cycle(cache.pop()))
    large(small)


def test_ctrl_c_in_the_hook_reaches_the_program(small, no_automatic_collection):
    small.set_out_of_memory_hook(lambda: signal.raise_signal(signal.SIGINT))
    drop_in_a_cycle(large(small))
    with pytest.raises(KeyboardInterrupt):
        large(small)
        time.sleep(0.01)
    small.set_out_of_memory_hook(None)
    same(small.put([1, 2]), [1, 2])


def test_an_exception_from_the_hook_is_reported_and_the_allocation_goes_on(
    small, monkeypatch, no_automatic_collection
):
    def fail():
        raise KeyError("no cache")

    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda it: reported.append((it.exc_type, it.object)))
    small.set_out_of_memory_hook(fail)
    drop_in_a_cycle(large(small))
    kept = large(small)
    with pytest.raises(ebbtide.OutOfMemoryError):
        large(small)
    assert reported == [(KeyError, fail)] * 2
    del kept
    same(small.put([1, 2]), [1, 2])


def test_the_hook_and_other_threads_may_use_the_client_while_it_runs(small):
    cache = [large(small)]
    finished = []

    def use_the_client():
        same(small.zeros(2), [0, 0])
        small.devices()[0].default_memory().slabs()
        small.set_out_of_memory_hook(hook)
        finished.append(threading.get_ident())

    def hook():
        other = threading.Thread(target=use_the_client, daemon=True)
        other.start()
        other.join(TIMEOUT)
        use_the_client()
        # An allocation inside the hook does not call the hook again.
        with pytest.raises(ebbtide.OutOfMemoryError):
            large(small)
        cache.clear()

    small.set_out_of_memory_hook(hook)
    large(small)
    assert len(set(finished)) == len(finished) == 2


@pytest.mark.parametrize("make_hook", [lambda it: it.trim, lambda it: lambda: it.trim()])
def test_a_hook_that_refers_to_its_client_does_not_keep_it(make_hook):
    client = ebbtide.Client("cpu")
    client.set_out_of_memory_hook(make_hook(client))
    alive = weakref.ref(client)
    del client
    gc.collect()
    assert alive() is None


def test_a_hook_lives_until_it_is_removed_and_must_be_callable(cpu):
    def hook():
        pass

    alive = weakref.ref(hook)
    cpu.set_out_of_memory_hook(hook)
    del hook
    with pytest.raises(TypeError, match="not callable"):
        cpu.set_out_of_memory_hook(3)
    gc.collect()
    assert alive() is not None
    cpu.set_out_of_memory_hook(None)
    gc.collect()
    assert alive() is None
