"""Waiting under asyncio for room in a stream, and for memory."""

import asyncio
import threading

import numpy as np
import pytest

import ebbtide
from support import TIMEOUT, same, stalled

MIB = 1 << 20


async def stays_pending(coroutine):
    """Starts a task, and returns it after checking that it waits while the loop runs on."""
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0.03)
    assert not task.done()
    return task


def test_the_loop_runs_while_a_put_waits_for_memory(platform):
    client = ebbtide.Client(platform, memory_limit="10MiB")
    slow = client.stream()
    stream = client.stream()
    value = np.ones(6 * MIB, "u1")

    async def put():
        await stream.until_memory(value.nbytes)
        return client.put(value, stream=stream)

    async def main():
        with stalled(slow):
            client.zeros(6 * MIB, "u1", stream=slow).delete()
            task = await stays_pending(put())
            (await stays_pending(put())).cancel()
            await stream.until_memory("6MiB", memory="pinned_host")
        array = await asyncio.wait_for(task, TIMEOUT)
        with pytest.raises(ebbtide.OutOfMemoryError):
            await stream.until_memory("6MiB")
        return array

    same(asyncio.run(main())[-3:], [1, 1, 1])


def test_tasks_that_wake_together_never_block_the_loop(platform):
    client = ebbtide.Client(platform, run_ahead_commands=2)
    stream = client.stream()
    issued = []
    released = threading.Event()

    async def issue(index):
        await stream.until_room()
        # The first two calls stall the stream again, so a third would block the loop.
        stream.call(released.wait, TIMEOUT)
        issued.append(index)

    async def main():
        with stalled(stream):
            stream.mark()
            tasks = [await stays_pending(issue(index)) for index in range(4)]
        while len(issued) < 2:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.03)
        assert len(issued) == 2
        released.set()
        await asyncio.wait_for(asyncio.gather(*tasks), TIMEOUT)

    asyncio.run(main())
    assert sorted(issued) == [0, 1, 2, 3]


def test_a_wait_that_could_never_end_is_refused(cpu):
    stream = cpu.stream()
    with pytest.raises(ebbtide.InvalidArgumentError, match=r"2000 commands.*1024"):
        asyncio.run(stream.until_room(2000))
    with pytest.raises(ValueError, match="bytes"):
        stream.until_memory(-1)
    with pytest.raises(ebbtide.InvalidArgumentError, match="no memory"):
        stream.until_memory(1, memory="nowhere")
    assert asyncio.run(stream.until_room(1024, "1GiB")) is None
