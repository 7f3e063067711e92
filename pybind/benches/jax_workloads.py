"""The programs that `jax_speed.py` times, each at two sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

Weights = dict[str, jax.Array]


@dataclass(frozen=True)
class Workload:
    name: str
    function: Callable[..., Any]
    make_arguments: Callable[[], tuple[Any, ...]]


def normal(*shape: int, scale: float = 1) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def matrix(*shape: int) -> NDArray[np.float32]:
    """Weights that keep the size of what they multiply."""
    return normal(*shape, scale=float(np.prod(shape[:-1])) ** -0.5)


def chain(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.tanh(x * 0.5 + y) * jnp.exp(-x * x) + jnp.maximum(x, y)


def layer_norm(x: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    # IREE cannot compile the `select` within `jnp.var` for Vulkan.
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale + shift


def block(weights: Weights, x: jax.Array) -> jax.Array:
    """A layer of GPT-2, with heads of 64."""
    batch, length, width = x.shape
    normed = layer_norm(x, weights["scale_1"], weights["shift_1"])
    heads = (normed @ weights["attend"] + weights["attend_bias"]).reshape(batch, length, 3, -1, 64)
    scores = jnp.einsum("bqhd,bkhd->bhqk", heads[:, :, 0], heads[:, :, 1]) / 8
    scores = jnp.where(jnp.tri(length, dtype=bool), scores, -1e9)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), heads[:, :, 2])
    x = x + mixed.reshape(batch, length, width) @ weights["project"]
    normed = layer_norm(x, weights["scale_2"], weights["shift_2"])
    hidden = jax.nn.gelu(normed @ weights["up"] + weights["up_bias"])
    return x + hidden @ weights["down"]


def block_arguments(batch: int, length: int, width: int) -> tuple[Any, ...]:
    weights = {
        "attend": matrix(width, 3 * width),
        "attend_bias": normal(3 * width, scale=0.1),
        "project": matrix(width, width),
        "up": matrix(width, 4 * width),
        "up_bias": normal(4 * width, scale=0.1),
        "down": matrix(4 * width, width),
        **{name: 1 + normal(width, scale=0.1) for name in ["scale_1", "scale_2"]},
        **{name: normal(width, scale=0.1) for name in ["shift_1", "shift_2"]},
    }
    return weights, normal(batch, length, width)


def layers(all_weights: list[Weights], x: jax.Array) -> jax.Array:
    for weights in all_weights:
        x = block(weights, x)
    return x


def block_gradient(weights: Weights, x: jax.Array) -> object:
    return jax.grad(lambda *both: jnp.mean(block(*both) ** 2), argnums=(0, 1))(weights, x)


def convolutional_net(filters: list[jax.Array], dense: jax.Array, x: jax.Array) -> jax.Array:
    for kernel in filters:
        x = lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, *[(1, 2, 2, 1)] * 2, "VALID")
    return x.mean((1, 2)) @ dense


def net_arguments(batch: int, side: int, width: int) -> tuple[Any, ...]:
    channels = [(3, width), (width, 2 * width), (2 * width, 4 * width)]
    filters = [matrix(3, 3, *pair) for pair in channels]
    return filters, matrix(4 * width, 10), normal(batch, side, side, 3)


def lstm(weights: jax.Array, bias: jax.Array, inputs: jax.Array) -> jax.Array:
    def step(state: tuple[jax.Array, jax.Array], x: jax.Array) -> tuple[object, jax.Array]:
        hidden, cell = state
        gates = jnp.concatenate([x, hidden], -1) @ weights + bias
        write, keep, show, new = jnp.split(gates, 4, -1)
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(write) * jnp.tanh(new)
        hidden = jax.nn.sigmoid(show) * jnp.tanh(cell)
        return (hidden, cell), hidden

    return lax.scan(step, (jnp.zeros_like(inputs[0]),) * 2, inputs)[1]


def lstm_arguments(steps: int, batch: int, width: int) -> tuple[Any, ...]:
    return matrix(2 * width, 4 * width), normal(4 * width), normal(steps, batch, width)


def pair(*shape: int) -> tuple[Any, ...]:
    return normal(*shape), normal(*shape)[::-1].copy()


SMALL_BLOCK = partial(block_arguments, 2, 64, 128)
LARGE_BLOCK = partial(block_arguments, 4, 256, 512)

WORKLOADS = [
    Workload("matmul, 256", jnp.matmul, partial(pair, 256, 256)),
    Workload("matmul, 1024", jnp.matmul, partial(pair, 1024, 1024)),
    Workload("block, 2 x 64 x 128", block, SMALL_BLOCK),
    Workload("block, 4 x 256 x 512", block, LARGE_BLOCK),
    Workload("gradient, 2 x 64 x 128", block_gradient, SMALL_BLOCK),
    Workload("gradient, 4 x 256 x 512", block_gradient, LARGE_BLOCK),
    Workload("elementwise, 256 x 256", chain, partial(pair, 256, 256)),
    Workload("elementwise, 2048 x 2048", chain, partial(pair, 2048, 2048)),
    Workload("softmax, 256 x 256", jax.nn.softmax, lambda: (normal(256, 256),)),
    Workload("softmax, 2048 x 2048", jax.nn.softmax, lambda: (normal(2048, 2048),)),
    Workload("convolutions, 8 x 32 x 32", convolutional_net, partial(net_arguments, 8, 32, 16)),
    Workload("convolutions, 16 x 64 x 64", convolutional_net, partial(net_arguments, 16, 64, 32)),
    Workload("LSTM, 100 x 4 x 32", lstm, partial(lstm_arguments, 100, 4, 32)),
    Workload("LSTM, 50 x 32 x 256", lstm, partial(lstm_arguments, 50, 32, 256)),
]
