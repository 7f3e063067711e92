"""Takes 10,000 steps on batches of varying shapes. It prints its memory after each thousand."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import psutil

WIDTH = 64


def learn(weights: jax.Array, x: jax.Array) -> jax.Array:
    slope = jax.grad(lambda it: jnp.mean((jnp.tanh(x @ it) - x) ** 2))(weights)
    return weights - 0.1 * slope


random = np.random.default_rng(0)
shapes = [(batch, length, WIDTH) for batch in [1, 2, 3, 5, 8] for length in range(20, 200, 23)]
step = jax.jit(learn, donate_argnums=0)
weights = jnp.eye(WIDTH)
samples = []
for thousand in range(10):
    for number, shape in enumerate(random.choice(shapes, 1000)):
        if number % 40 == 0:
            # No earlier step has had this shape.
            shape = (4, 20 + thousand + number // 4, WIDTH)
        weights = step(weights, random.standard_normal(shape, np.float32))
        if number % 10 == 9:
            weights.block_until_ready()
    # JAX itself would keep every executable.
    jax.clear_caches()
    reserved = jax.devices()[0].memory_stats()["bytes_reserved"]
    samples.append({"resident": psutil.Process().memory_info().rss, "device": reserved})
print(json.dumps(samples))
