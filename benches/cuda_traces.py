"""Replays allocation traces on a GPU, through Ebbtide's pool and PyTorch's caching allocator.

Each trace gets one line. For each allocator it has peak reserved over peak live bytes, the driver
calls for each step after the warm-up, and the time for each event, which includes Python's.
docs/performance.md describes the traces.
"""

import argparse
import importlib.util
import lzma
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ebbtide

ALIGNMENT = 512
# The value of PYTORCH_CUDA_ALLOC_CONF for each of PyTorch's two ways to take memory.
TORCH_SETTINGS = {
    "PyTorch": "expandable_segments:False",
    "PyTorch with expandable segments": "expandable_segments:True",
}


@dataclass
class Trace:
    # Each event has its letter, the id of its block and its bytes.
    events: list[tuple[str, str, int]]
    peak_live: int


def read(path: Path) -> Trace:
    stored = path.read_bytes()
    text = lzma.decompress(stored) if path.suffix.lower() == ".xz" else stored
    trace = Trace([], 0)
    sizes: dict[str, int] = {}
    live = 0
    for number, line in enumerate(text.decode("utf-8-sig").splitlines(), 1):
        match line.split():
            case []:
                pass
            case ["a", block, size] if size.isdecimal() and block not in sizes:
                sizes[block] = -(-max(int(size), 1) // ALIGNMENT) * ALIGNMENT
                live += sizes[block]
                trace.peak_live = max(trace.peak_live, live)
                trace.events.append(("a", block, sizes[block]))
            case ["f", block] if block in sizes:
                live -= sizes.pop(block)
                trace.events.append(("f", block, 0))
            case ["s" | "w" as letter]:
                trace.events.append((letter, "", 0))
            case _:
                raise ValueError(f"{path}, line {number}: {line[:60]!r} is no possible event")
    if trace.peak_live == 0:
        raise ValueError(f"{path} allocates nothing")
    return trace


class Ebbtide:
    def __init__(self, platform: str) -> None:
        self.client = ebbtide.Client(platform)
        self.device = self.client.devices()[0]
        self.out_of_memory: type[Exception] = MemoryError
        self.byte = np.dtype("u1")

    def allocate(self, size: int) -> object:
        return self.client.empty(size, self.byte)

    def synchronize(self) -> None:
        self.client.synchronize()

    def peak_reserved(self) -> int:
        return self.device.memory_stats()["peak_bytes_reserved"]

    def driver_calls(self) -> int:
        stats = self.device.memory_stats()
        return stats["num_driver_allocs"] + stats["num_driver_frees"]

    def close(self) -> None:
        self.client.close(timeout=30)


class PyTorch:
    def __init__(self, setting: str) -> None:
        # PyTorch reads this once, so each setting needs a process of its own.
        os.environ.pop("PYTORCH_ALLOC_CONF", None)
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
        import torch

        self.torch: Any = torch
        self.device = torch.device("cuda", 0)
        self.out_of_memory: type[Exception] = torch.cuda.OutOfMemoryError
        torch.cuda.init()
        # This makes the context, which would otherwise be timed with the first allocation.
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()

    def allocate(self, size: int) -> object:
        return self.torch.empty(size, dtype=self.torch.uint8, device=self.device)

    def synchronize(self) -> None:
        self.torch.cuda.synchronize()

    def peak_reserved(self) -> int:
        return int(self.torch.cuda.memory_stats()["reserved_bytes.all.peak"])

    def driver_calls(self) -> int:
        stats = self.torch.cuda.memory_stats()
        return int(stats["num_device_alloc"] + stats["num_device_free"])

    def close(self) -> None:
        self.torch.cuda.empty_cache()


def replay(trace: Trace, allocator: Ebbtide | PyTorch) -> str:
    blocks = {}
    calls_when_warm = None
    steps = 0
    allocator.synchronize()
    start = time.perf_counter()
    for letter, block, size in trace.events:
        if letter == "a":
            blocks[block] = allocator.allocate(size)
        elif letter == "f":
            del blocks[block]
        elif letter == "s":
            allocator.synchronize()
            steps += 1
        else:
            calls_when_warm = allocator.driver_calls()
            steps = 0
    micros = 1e6 * (time.perf_counter() - start) / len(trace.events)
    figures = f"{allocator.peak_reserved() / trace.peak_live:.3f}"
    if calls_when_warm is not None and steps:
        figures += f" ({(allocator.driver_calls() - calls_when_warm) / steps:.2f})"
    return f"{figures}, {micros:.1f} µs"


def measure(name: str, platform: str, path: Path) -> str:
    """Replays a trace through the allocator `name`, and then gives its memory back."""
    trace = read(path)
    allocator = PyTorch(TORCH_SETTINGS[name]) if name in TORCH_SETTINGS else Ebbtide(platform)
    try:
        figures = replay(trace, allocator)
    except allocator.out_of_memory:
        figures = f"out of memory, for {trace.peak_live / 2**30:.1f} GiB live"
    allocator.close()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of .txt and .txt.xz files")
    parser.add_argument("--platform", default="cuda", help="where Ebbtide allocates")
    options = parser.parse_args()
    suffixes = (".txt", ".txt.xz")
    paths = [it for it in options.folder.iterdir() if it.name.lower().endswith(suffixes)]
    if not paths:
        parser.error(f"{options.folder} has no file that ends in .txt or .txt.xz")

    has_torch = importlib.util.find_spec("torch") is not None
    names = ["Ebbtide", *TORCH_SETTINGS] if has_torch else ["Ebbtide"]
    if not has_torch:
        print("not run: PyTorch's allocator, which Python lacks", flush=True)
    context = multiprocessing.get_context("spawn")
    workers = {name: ProcessPoolExecutor(1, context) for name in names}
    # The short traces come first, in case the time runs out.
    for path in sorted(paths, key=lambda it: it.stat().st_size):
        figures = [
            f"{name} {worker.submit(measure, name, options.platform, path).result()}"
            for name, worker in workers.items()
        ]
        print(f"figures of {path.name.partition('.txt')[0]}: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
