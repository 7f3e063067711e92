"""Trains 96 layers of 1 MiB. With the argument `clipped`, all gradients are needed at once.

It prints the losses, a sample of the weights, and the bytes that the last step has moved.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

LAYERS = 96
WIDTH = 512
BATCH = 4
STEPS = 4


def loss_of(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for layer in weights:
        x = x + 0.1 * jnp.tanh(x @ layer)
    return jnp.mean(x**2)


def learn(weights: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    loss, slopes = jax.value_and_grad(loss_of)(weights, x)
    rate = 0.1
    if sys.argv[1] == "clipped":
        rate /= jnp.maximum(1, jnp.sqrt(sum(jnp.sum(it**2) for it in slopes)))
    return [layer - rate * slope for layer, slope in zip(weights, slopes, strict=True)], loss


def bytes_moved() -> int:
    """JAX's own statistics have no place for these."""
    if jax.default_backend() != "ebbtide":
        return 0
    import ebbtide.jax

    stats = ebbtide.jax.client().devices()[0].memory_stats()
    return stats["bytes_moved_in"] + stats["bytes_moved_out"]


random = np.random.default_rng(0)
layers = (random.standard_normal((WIDTH, WIDTH), np.float32) * WIDTH**-0.5 for _ in range(LAYERS))
weights = [jax.device_put(layer) for layer in layers]
x = random.standard_normal((BATCH, WIDTH), np.float32)
step = jax.jit(learn, donate_argnums=0)
losses = []
for _ in range(STEPS):
    before = bytes_moved()
    weights, loss = step(weights, x)
    losses.append(float(loss))
moved = bytes_moved() - before
sample = [np.asarray(layer).diagonal()[::16].tolist() for layer in weights]
print(json.dumps({"losses": losses, "weights": sample, "moved": moved}))
