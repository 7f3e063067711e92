"""Flax and Optax train a convolutional net on the digits. It prints each step's loss."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

DIGITS = Path(__file__).parents[4] / "examples/digits/digits.csv"
BATCH = 64
STEPS = 50


def pool(x: jax.Array) -> jax.Array:
    return nnx.max_pool(x, (2, 2), strides=(2, 2))


def loss_of(net: nnx.Module, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(net(images), labels).mean()


def learn(net: nnx.Module, optimizer: nnx.Optimizer, *batch: jax.Array) -> jax.Array:
    loss, slopes = nnx.value_and_grad(loss_of)(net, *batch)
    optimizer.update(net, slopes)
    return loss


rngs = nnx.Rngs(0)
net = nnx.Sequential(
    nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs),
    nnx.BatchNorm(16, rngs=rngs),
    nnx.relu,
    pool,
    nnx.Conv(16, 32, (3, 3), rngs=rngs),
    nnx.gelu,
    pool,
    lambda x: x.reshape(len(x), -1),
    nnx.Dropout(0.1, rngs=rngs),
    nnx.Linear(128, 10, rngs=rngs),
)
optimizer = nnx.Optimizer(net, optax.adamw(3e-3), wrt=nnx.Param)
step = nnx.jit(learn)
table = np.loadtxt(DIGITS, np.int32, delimiter=",")
losses = []
for rows in np.random.default_rng(0).choice(table, (STEPS, BATCH)):
    images = rows[:, :-1].reshape(BATCH, 8, 8, 1).astype("f4") / 16
    losses.append(float(step(net, optimizer, images, rows[:, -1])))
print(json.dumps(losses))
