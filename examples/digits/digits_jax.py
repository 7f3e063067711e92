"""Trains a 64-64-10 network on handwritten digits: the example beside it, as a plain JAX program.

It takes only its sizes from there. `JAX_PLATFORMS=ebbtide` runs it on Ebbtide.
"""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from data import CLASSES, PIXELS, read
from digits import BATCH, EPOCHS, HERE, HIDDEN, RATE
from jax import Array

# The weights and the bias of each layer.
Layers = list[tuple[Array, Array]]


def new_layers(random: np.random.Generator) -> Layers:
    layers = []
    for inputs, outputs in ((PIXELS, HIDDEN), (HIDDEN, CLASSES)):
        weights = random.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)).astype("f4")
        layers.append(jax.device_put((weights, np.zeros(outputs, "f4"))))
    return layers


def scores(layers: Layers, pixels: Array) -> Array:
    (weights, bias), (last_weights, last_bias) = layers
    return jax.nn.relu(pixels @ weights + bias) @ last_weights + last_bias


def mean_loss(layers: Layers, pixels: Array, labels: Array) -> Array:
    chances = jax.nn.log_softmax(scores(layers, pixels))
    return -jnp.take_along_axis(chances, labels[:, None], axis=1).mean()


def learn(layers: Layers, pixels: Array, labels: Array) -> tuple[Layers, Array]:
    """Takes one step of gradient descent. Returns the new layers, and the sum of the losses."""
    loss, slopes = jax.value_and_grad(mean_loss)(layers, pixels, labels)
    descended = jax.tree.map(lambda values, slope: values - RATE * slope, layers, slopes)
    return descended, loss * len(labels)


def guess(layers: Layers, pixels: Array) -> Array:
    return scores(layers, pixels).argmax(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, default=HERE / "digits.csv")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        digits = read(options.csv)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot use {options.csv}: {error}") from None
    device = jax.devices()[0]
    print(f"{len(digits)} digits on {device!r} ({device.device_kind})")

    began = time.perf_counter()
    pixels = digits[:, :PIXELS] / 16
    labels = digits[:, PIXELS].astype("i4")
    training = np.flatnonzero(np.arange(len(digits)) % 5)
    random = np.random.default_rng(abs(options.seed))
    layers = new_layers(random)
    # The layers are donated, so each step updates them in place.
    step = jax.jit(learn, donate_argnums=0)
    for epoch in range(1, EPOCHS + 1):
        random.shuffle(training)
        losses = []
        for start in range(0, len(training), BATCH):
            batch = training[start : start + BATCH]
            layers, loss = step(layers, pixels[batch], labels[batch])
            losses.append(loss)
        print(f"epoch {epoch:2}: loss {sum(jax.device_get(losses)) / len(training):.4f}")

    guesses = np.asarray(jax.jit(guess)(layers, pixels[::5]))
    right = int((guesses == labels[::5]).sum())
    print(f"held-out accuracy: {right / len(guesses):.1%} ({right} of {len(guesses)})")
    print(f"time: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
