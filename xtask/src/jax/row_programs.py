"""Random programs on matrices, whose stages may or may not keep to their own rows.

They test which stages share a kernel. They compute on integers, so the results must be equal.
"""

import random
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from case import Array, Case

SHAPES = [(130, 64), (96, 96), (257, 36), (70, 8), (8, 16, 40)]
STEPS = 7
REDUCTIONS: list[Callable[..., jax.Array]] = [jnp.sum, jnp.max, jnp.argmin]
COMBINATIONS: list[Callable[..., jax.Array]] = [jnp.add, jnp.bitwise_xor, jnp.remainder]


def statistic(choose: random.Random, x: jax.Array) -> jax.Array:
    """Something that broadcasts against `x`, and is made from its own rows or from others."""
    rows = choose.choice(REDUCTIONS)(x, -1, keepdims=True).astype(x.dtype)
    # The compiler cannot know this, and it does not come from an array's first element.
    shift = x.ravel()[choose.randrange(1, x.size)] % 5
    choices: list[Callable[[], jax.Array]] = [
        lambda: rows,
        lambda: rows,
        lambda: rows[::-1],
        lambda: rows[-1],
        lambda: jnp.roll(rows, 1, 0),
        lambda: rows.take(jnp.arange(len(x)) + shift, 0, mode="clip"),
        lambda: x.take(jnp.arange(len(x)) + shift, 0, mode="wrap"),
        lambda: x.sum(0, dtype=x.dtype),
        lambda: x[..., ::-1],
        lambda: x[..., -1:],
        lambda: x.ravel()[-1],
        lambda: x.mT.reshape(x.shape),
        lambda: product(x),
    ]
    return choose.choice(choices)()


def product(x: jax.Array) -> jax.Array:
    """The factors are so small that their sums are exact."""
    small = (x % 7).astype(jnp.float32)
    return (small @ (small.mT @ small % 7)).astype(x.dtype)


def program(seed: int, *inputs: jax.Array) -> list[jax.Array]:
    choose = random.Random(seed)
    values = list(inputs)
    for _ in range(STEPS):
        combine = choose.choice(COMBINATIONS)
        first, second = (choose.choice(values[-3:]) for _ in range(2))
        values.append(combine(first, statistic(choose, second)))
    return [values[-1], choose.choice(values), values[-2].max(-1)]


def arguments(seed: int) -> list[Array]:
    shape = SHAPES[seed % len(SHAPES)]
    return list(np.random.default_rng(seed).integers(-999, 999, (2, *shape), np.int32))


def cases(count: int) -> Iterator[Case]:
    for seed in range(count):
        function, donated = partial(program, seed), tuple(range(seed % 3))
        yield Case("rows", f"rows_{seed}", function, partial(arguments, seed), donated=donated)
