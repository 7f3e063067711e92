"""Callbacks, futures and asyncio."""

import asyncio
import gc
import queue
import threading
import weakref

import pytest

import ebbtide
from support import TIMEOUT, eventually, run, same, stalled


def test_callbacks_run_in_order_on_another_thread_and_give_their_result(client):
    stream = client.stream()
    seen = []
    futures = [stream.call(seen.append, index) for index in range(50)]
    assert stream.call(dict, function=1).result() == {"function": 1}
    assert stream.call(threading.get_ident).result() != threading.get_ident()
    assert seen == list(range(50))
    assert {repr(future) for future in futures} == {"Future(ready)"}
    with pytest.raises(TypeError, match="not callable"):
        stream.call(1)


def test_a_callbacks_exception_is_the_cause_and_is_reported_once(client):
    stream = client.stream()
    cause = KeyError("gone \ud800")

    def fail(exception):
        raise exception

    future = stream.call(fail, cause)
    for _ in range(2):
        with pytest.raises(ebbtide.ExecutionError, match=r"KeyError: .gone") as caught:
            future.result()
        assert caught.value.__cause__ is cause
    client.synchronize()

    stream.call(fail, SystemExit("\ud800"))
    gc.collect()
    with pytest.raises(ebbtide.ExecutionError) as caught:
        client.synchronize()
    assert type(caught.value.__cause__) is SystemExit
    client.synchronize()


def test_a_callback_cannot_wait_for_what_is_behind_it(platform):
    code = """
        stream = ebbtide.Client(platform).stream()
        try:
            stream.call(stream.synchronize).result()
        except ebbtide.ExecutionError as error:
            print(type(error.__cause__).__name__)
    """
    assert run(code, platform) == "DeadlockError\n"


def test_a_wait_times_out_and_can_be_repeated(client):
    other = ebbtide.Client("cpu").zeros(1)
    with client.stream() as stream, stalled(stream):
        x = client.zeros(4)
        follower = client.stream()
        followed = follower.wait_for(x)
        for wait in (x.block_until_ready, followed.result, stream.synchronize, client.synchronize):
            with pytest.raises(TimeoutError):
                wait(timeout=0.01)
        with pytest.raises(ebbtide.WaitTimeoutError):
            ebbtide.block_until_ready(iter([other, followed]), 0)
        ebbtide.block_until_ready([])
        ebbtide.block_until_ready(other)
        assert repr(followed) == "Future(pending)"
    assert x.block_until_ready(float("inf")) is x
    ebbtide.block_until_ready([x, other, followed], TIMEOUT)
    with pytest.raises(TypeError):
        ebbtide.block_until_ready([1])


def test_a_done_callback_gets_its_future(client):
    stream = client.stream()
    results = queue.Queue()
    with stalled(stream):
        stream.call(int, "7").add_done_callback(lambda future: results.put(future.result()))
        assert results.empty()
    assert results.get(timeout=TIMEOUT) == 7


def test_arrays_and_futures_can_be_awaited_while_the_loop_runs(client):
    async def main():
        stream = client.stream()
        with stalled(stream) as gate:
            x = client.zeros(2, stream=stream)
            asyncio.get_running_loop().call_later(0.02, gate.set)
            assert await asyncio.gather(x, stream.call(len, "abc")) == [x, 3]
        same(await x, [0, 0])
        with pytest.raises(ebbtide.ExecutionError) as caught:
            await stream.call(int, "x")
        assert type(caught.value.__cause__) is ValueError

    asyncio.run(asyncio.wait_for(main(), TIMEOUT))


def test_a_cancelled_await_leaves_nothing_behind(client):
    async def main(x):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(x, 0.01)
        return weakref.ref(asyncio.get_running_loop())

    with client.stream() as stream, stalled(stream):
        loop = asyncio.run(main(client.zeros(2)))
        eventually(lambda: gc.collect() >= 0 and loop() is None)


@pytest.mark.parametrize("awaited", ["stream.mark()", "asyncio.wait([stream.mark()])"])
def test_a_callback_cannot_await_what_is_behind_it(platform, awaited):
    code = f"""
        import asyncio
        stream = ebbtide.Client(platform).stream()
        async def later():
            await {awaited}
        print(type(stream.call(lambda: asyncio.run(later())).exception().__cause__).__name__)
    """
    assert run(code, platform, deadline=20) == "DeadlockError\n"


def test_futures_work_with_asyncios_wait(client):
    async def main():
        stream = client.stream()
        other = client.stream()
        with stalled(stream) as gate:
            late = stream.call(int, "7")
            failed = other.call(int, "x")
            assert await asyncio.wait([late], timeout=0.01) == (set(), {late})
            first = await asyncio.wait([late, failed], return_when=asyncio.FIRST_EXCEPTION)
            assert first == ({failed}, {late})
            asyncio.get_running_loop().call_later(0.01, gate.set)
            assert await asyncio.wait([late, failed]) == ({late, failed}, set())
        assert (late.exception(), late.result()) == (None, 7)
        assert type(failed.exception().__cause__) is ValueError

    asyncio.run(asyncio.wait_for(main(), TIMEOUT))


def test_each_task_has_its_own_stream_and_id_and_threads_inherit_neither(cpu):
    def current():
        return cpu.current_stream(), ebbtide.get_execution_stream_id()

    async def task(id):
        with cpu.stream() as stream, ebbtide.execution_stream_id(id):
            await asyncio.sleep(0)
            assert current() == (stream, id)
            assert await asyncio.to_thread(current) == initial

    async def main():
        await asyncio.gather(task(1), task(2))

    initial = current()
    asyncio.run(main())
    assert current() == initial


@pytest.mark.parametrize("way", ["await", "callback"])
def test_many_waiters_share_few_threads(way):
    code = f"""
        import asyncio
        stream = ebbtide.Client("cpu").stream()
        threads = []
        def count(_=None):
            threads.append(os.stat("/proc/self/task").st_nlink)
        async def wait(future):
            await future
            count()
        async def main():
            with stalled(stream):
                future = stream.mark()
                if {way!r} == "await":
                    tasks = [asyncio.create_task(wait(future)) for _ in range(5000)]
                else:
                    tasks = [future.add_done_callback(count) for _ in range(5000)]
                await asyncio.sleep(0)
            while len(threads) < len(tasks):
                await asyncio.sleep(0.01)
        asyncio.run(main())
        print(max(threads))
    """
    # A busy machine makes workers look stuck, which adds threads. So it gets three tries.
    assert any(int(run(code)) < 64 for _ in range(3))
