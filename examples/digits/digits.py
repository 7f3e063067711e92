"""Trains a 64-64-10 network on handwritten digits: the Rust example beside it, in Python."""

import argparse
import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from data import CLASSES, PIXELS, read
from numpy.typing import NDArray

import ebbtide
from ebbtide import Array, Kernel, Value

HERE = Path(__file__).parent
HIDDEN = 64
BATCH = 64
EPOCHS = 30
RATE = 0.3
LOWEST = float(np.finfo("f4").min)

# The same network code runs in two ways: on arrays it launches kernels at once, and on the values
# of a graph it adds nodes to that graph.
T = TypeVar("T", Array, Value)


@dataclass
class Operand(Generic[T]):
    """A matrix or its transpose, as an operand of a product.

    `steps` says how many elements apart consecutive rows, and consecutive columns, are in `array`.
    """

    array: T
    shape: tuple[int, ...]
    steps: tuple[int, ...]


def plain(array: T) -> Operand[T]:
    return Operand(array, array.shape, (array.shape[1], 1))


def transposed(array: T) -> Operand[T]:
    return Operand(array, array.shape[::-1], (1, array.shape[1]))


@dataclass
class Network(Generic[T]):
    """The network's arithmetic, as kernel launches.

    On a stream, each temporary array is dropped while the kernels that use it may still be queued.
    The runtime keeps its memory until they are done with it.
    """

    kernels: dict[str, Kernel]
    # The weights and bias of the hidden layer, then those of the output layer.
    state: list[T]
    empty: Callable[[tuple[int, ...], str], T]
    fill: Callable[[T, float], object]
    launch: Callable[..., object]
    # Sums a gradient over the processes.
    share: Callable[[T], object] = lambda gradient: None

    def product(self, a: Operand[T], b: Operand[T]) -> T:
        out = self.empty((a.shape[0], b.shape[1]), "f4")
        sizes = (a.shape[1], b.shape[1], *a.steps, *b.steps)
        self.launch(self.kernels["product"], a.array, b.array, out, *sizes, size=out.size)
        return out

    def forward(self, layer: list[T], x: T, floor: float) -> T:
        """Returns the layer's outputs, raised to at least `floor`. A floor of 0 is a ReLU."""
        weights, bias = layer
        out = self.product(plain(x), plain(weights))
        self.launch(self.kernels["activate"], bias, out, floor, bias.size, size=out.size)
        return out

    def descend(self, layer: list[T], x: T, slope: T) -> None:
        """Updates a layer, from its input and the gradient of the loss at its output."""
        ones = self.empty((1, len(x)), "f4")
        self.fill(ones, 1)
        for values, by in zip(layer, (transposed(x), plain(ones)), strict=True):
            gradient = self.product(by, plain(slope))
            self.share(gradient)
            self.launch(self.kernels["update"], gradient, values, RATE, size=values.size)

    def learn(self, pixels: T, labels: T, losses: T, batch: int) -> None:
        """Takes one step of gradient descent. `batch` counts the rows of all the processes."""
        first = self.state[:2]
        second = self.state[2:]
        hidden = self.forward(first, pixels, 0)
        # `cross_entropy` overwrites these scores with the gradient of the loss.
        slope = self.forward(second, hidden, LOWEST)
        rows = len(labels)
        self.launch(self.kernels["cross_entropy"], labels, slope, losses, 1 / batch, size=rows)
        back = self.product(plain(slope), transposed(second[0]))
        self.launch(self.kernels["mask"], hidden, back, size=back.size)
        self.descend(second, hidden, slope)
        self.descend(first, pixels, back)

    def scores(self, pixels: T) -> T:
        return self.forward(self.state[2:], self.forward(self.state[:2], pixels, 0), LOWEST)


def new_network(stream: ebbtide.Stream, random: np.random.Generator) -> Network[Array]:
    """Returns an untrained network that launches on `stream`, which must be the current stream."""
    client = stream.device.client
    suffix = {"cpu": "c", "cuda": "cu", "vulkan": "wgsl"}[client.raw_platform]
    source = (HERE / f"kernels.{suffix}").read_text(encoding="utf-8")
    names = ("product", "activate", "cross_entropy", "mask", "update")
    state = []
    for inputs, outputs in ((PIXELS, HIDDEN), (HIDDEN, CLASSES)):
        weights = random.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
        state += [client.put(weights, "f4"), client.zeros((1, outputs), "f4")]
    kernels = {name: client.kernel(source, entry=name) for name in names}
    network = Network(kernels, state, client.empty, stream.fill, Kernel.launch)
    if client.process_count() > 1:
        network.share = stream.all_reduce
    return network


def step_graph(network: Network[Array], rows: int) -> ebbtide.Graph:
    """Returns one training step on a batch of `rows` rows, as a graph.

    The state is donated, so the graph updates it in place. The losses go to host callback 0.
    """
    graph = ebbtide.Graph("step")
    pixels = graph.parameter((rows, PIXELS), "f4")
    labels = graph.parameter(rows, "u4")
    state = [graph.parameter(it.shape, it.dtype, donate=True) for it in network.state]
    losses = graph.temporary(rows, "f4")
    traced = Network(network.kernels, state, graph.temporary, graph.fill, graph.launch)
    traced.learn(pixels, labels, losses, rows)
    graph.call(0, [losses])
    graph.result(*state)
    return graph


def report(epoch: int, losses: list[Any], rows: int) -> None:
    print(f"epoch {epoch:2}: loss {np.concatenate(losses).sum() / rows:.4f}")
    losses.clear()


def train(
    client: ebbtide.Client, digits: NDArray[np.float32], seed: int, compiled: bool
) -> tuple[int, int, NDArray[np.float32]]:
    """Returns how many of the held-out rows it gets right, how many there are, and the weights."""
    index = client.process_index()
    count = client.process_count()
    pixels = digits[:, :PIXELS] / 16
    labels = digits[:, PIXELS].astype("u4")
    training = np.flatnonzero(np.arange(len(digits)) % 5)
    starts = range(0, len(training), BATCH)
    random = np.random.default_rng(seed)
    uploads = client.stream()
    received: list[NDArray[np.float32]] = []
    with client.stream() as compute:
        network = new_network(compute, random)
        sizes = {len(training[start : start + BATCH]) for start in starts if compiled}
        graphs = {rows: step_graph(network, rows) for rows in sizes}
        steps = {
            rows: client.compile_and_load(graph, host_callbacks=[received.append])
            for rows, graph in graphs.items()
        }
        for epoch in range(1, EPOCHS + 1):
            random.shuffle(training)
            losses = client.zeros(0 if compiled else len(training), "f4")
            for start in starts:
                batch = training[start : start + BATCH]
                # This process takes its own share of the batch.
                low = len(batch) * index // count
                high = len(batch) * (index + 1) // count
                x, y = (client.put(it[batch[low:high]], stream=uploads) for it in (pixels, labels))
                if compiled:
                    network.state[:] = steps[len(batch)](x, y, *network.state)
                else:
                    network.learn(x, y, losses[start + low : start + high], len(batch))
            gathered: list[Any] = received if compiled else [compute.all_gather(losses)]
            if index == 0:
                compute.call(report, epoch, gathered, len(training))
        guesses = np.argmax(network.scores(client.put(pixels[::5], stream=uploads)), axis=1)
    client.synchronize()
    weights = np.concatenate([np.asarray(it).ravel() for it in network.state])
    return int((guesses == labels[::5]).sum()), len(guesses), weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, default=HERE / "digits.csv")
    parser.add_argument("--platform", help="the backend (default: the best available)")
    parser.add_argument(
        "--collector", help="immediate, stream-ordered, default-stream, side-stream"
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--executable", action="store_true", help="run each step as one executable")
    modes.add_argument("--mpi", action="store_true", help="share batches between processes")
    parser.add_argument("--save", type=Path, help="write the weights to this file, one a line")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        cluster = importlib.import_module("mpi4py.MPI").COMM_WORLD if options.mpi else None
        client = ebbtide.Client(options.platform, collector=options.collector, cluster=cluster)
        digits = read(options.csv)
    except (ebbtide.Error, ImportError) as error:
        raise SystemExit(error) from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot use {options.csv}: {error}") from None
    device = client.local_devices()[0]
    print(f"{len(digits)} digits on {device} ({device.device_kind})")

    start = time.perf_counter()
    right, total, weights = train(client, digits, abs(options.seed), options.executable)
    if client.process_index() > 0:
        return
    if options.save:
        np.savetxt(options.save, weights)
    print(f"held-out accuracy: {right / total:.1%} ({right} of {total})")
    print(f"time: {time.perf_counter() - start:.2f} s")
    client.collect_garbage()
    stats = device.memory_stats()
    print(f"peak memory: {stats['peak_bytes_in_use']} bytes in {stats['num_allocs']} allocations")
    print(f"at the end: {stats['bytes_in_use']} bytes in use, {stats['bytes_pending']} pending")


if __name__ == "__main__":
    main()
