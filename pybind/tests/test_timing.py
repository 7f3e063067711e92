"""Time on the device: timestamps, and the kernels in a recording."""

import json
import time

import pytest

import ebbtide
from support import ramp, saxpy, stalled


def test_timestamps_give_the_seconds_between_two_places_of_a_stream(client):
    stream = client.stream()
    first = stream.timestamp()
    first.future.result()
    with stalled(stream):
        second = stream.timestamp()
        third = stream.timestamp()
        with pytest.raises(ebbtide.WaitTimeoutError):
            second.seconds_since(first, timeout=0.3)
    assert 0 <= third.seconds_since(second) < 0.25 < second.seconds_since(first)
    with pytest.raises(ebbtide.InvalidArgumentError, match="swap the two"):
        first.seconds_since(second)
    with pytest.raises(ebbtide.InvalidArgumentError, match="different streams"):
        client.stream().timestamp().seconds_since(first)


def test_a_recording_shows_a_kernel_without_its_wait(client):
    kernel = saxpy(client)
    x = client.put(ramp(64))
    y = client.put(ramp(64))
    kernel.launch(x, y, 1, size=64).result()
    producer = client.stream()
    with client.record() as recording:
        with stalled(producer):
            producer.fill(x, 1)
            done = kernel.launch(x, y, 1, size=64)
            time.sleep(0.3)
        done.result()
    [launch] = [
        it for it in json.loads(recording.timeline())["traceEvents"] if it["name"] == "saxpy"
    ]
    assert launch["args"]["clock"] == "device"
    assert launch["dur"] < 250_000 < launch["ts"] - launch["args"]["issued_us"]
    assert "<td>saxpy</td>" in recording.html()
