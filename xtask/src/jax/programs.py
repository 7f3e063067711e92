"""Random programs, which test fusion and the reuse of buffers more than any one operation.

They compute on wrapping integers, so the results must be equal.
"""

import random
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from case import Case
from jax import lax

SHAPES = [(), (1,), (6,), (24,), (3, 8), (8, 3), (9, 10), (2, 3, 4)]
INPUTS = 3
MAX_DEPTH = 2


class Program:
    """Adds random operations on the values that it has, and on their results."""

    def __init__(self, seed: float, values: list[jax.Array], depth: int) -> None:
        self.random = random.Random(seed)
        self.values = list(values)
        self.depth = depth

    def grow(self, steps: int) -> None:
        plain = [
            self.arithmetic,
            self.arithmetic,
            self.move,
            self.update,
            self.reduce,
            self.product,
        ]
        nested = [self.scan, self.loop, self.branch] if self.depth < MAX_DEPTH else []
        for _ in range(steps):
            self.values += self.random.choice(plain + plain + nested)()

    def pick(self) -> jax.Array:
        """Any value, and most often a recent one."""
        return self.values[-1 - int(self.random.random() ** 2 * len(self.values))]

    def like(self, model: jax.Array) -> jax.Array:
        """A value with the shape of `model`. If one has it already, it is likely to be that."""
        fitting = [value for value in self.values if value.shape == model.shape]
        return jnp.resize(self.random.choice([*fitting, self.pick()]), model.shape)

    def number(self, below: int) -> jax.Array:
        return self.pick().ravel()[0] % below

    def arithmetic(self) -> list[jax.Array]:
        x = self.pick()
        choices: list[Callable[..., jax.Array]] = [
            jnp.add,
            jnp.subtract,
            jnp.multiply,
            jnp.bitwise_xor,
            jnp.maximum,
            jnp.remainder,
        ]
        return [self.random.choice(choices)(x, self.like(x)) + self.random.randrange(9)]

    def move(self) -> list[jax.Array]:
        x = jnp.atleast_1d(self.pick())
        choices: list[Callable[[], jax.Array]] = [
            lambda: x.T,
            lambda: x[::-2],
            lambda: jnp.resize(x, self.random.choice(SHAPES)),
            lambda: jnp.concatenate([x, self.like(x)], axis=-1)[..., 1:12],
            lambda: lax.pad(x, self.number(7), [(0, 0, 0)] * (x.ndim - 1) + [(-1, 2, 1)])[..., :12],
            lambda: lax.dynamic_slice_in_dim(x, self.number(9), (len(x) + 1) // 2),
            lambda: x[self.pick().ravel()[:5] % len(x)],
            lambda: jnp.sort(x),
        ]
        return [self.random.choice(choices)()]

    def update(self) -> list[jax.Array]:
        x = jnp.atleast_1d(self.pick())
        if self.random.random() < 0.5:
            part = self.random.choice([x[:1] + 1, self.like(x[:2])])
            return [lax.dynamic_update_slice_in_dim(x, part, self.number(9), 0)]
        rows = self.pick().ravel()[:4] % (len(x) + 1)
        return [x.at[rows].add(self.like(x[rows]))]

    def reduce(self) -> list[jax.Array]:
        x = jnp.atleast_1d(self.pick())
        choices: list[Callable[..., jax.Array]] = [jnp.sum, jnp.max, jnp.argmin, jnp.cumsum]
        function = self.random.choice(choices)
        return [function(x, axis=self.random.randrange(x.ndim)).astype(jnp.int32)]

    def product(self) -> list[jax.Array]:
        x = jnp.atleast_1d(self.pick())
        return [x @ jnp.resize(self.pick(), (x.shape[-1], self.random.choice([1, 3, 11])))]

    def body(self) -> Callable[..., list[jax.Array]]:
        """A function from some values to others like them. It may also use all values so far."""
        seed = self.random.random()

        def function(carried: list[jax.Array], *others: jax.Array) -> list[jax.Array]:
            inner = Program(seed, [*self.values, *others, *carried], self.depth + 1)
            inner.grow(inner.random.randrange(5))
            return [inner.like(value) for value in carried]

        return function

    def carried(self) -> list[jax.Array]:
        first = self.pick()
        return [first, self.like(first), self.pick()]

    def scan(self) -> list[jax.Array]:
        body = self.body()

        def step(carried: list[jax.Array], row: jax.Array) -> tuple[list[jax.Array], jax.Array]:
            return body(carried, row), carried[0].sum(dtype=jnp.int32)

        rows = jnp.atleast_1d(self.pick())[:4]
        last, stacked = lax.scan(step, self.carried(), rows, reverse=self.random.random() < 0.5)
        return [*last, stacked]

    def loop(self) -> list[jax.Array]:
        body = self.body()
        return list(lax.fori_loop(0, self.number(4), lambda at, it: body(it, at), self.carried()))

    def branch(self) -> list[jax.Array]:
        return list(lax.switch(self.number(4), [self.body() for _ in range(3)], self.carried()))


def program(seed: int, *inputs: jax.Array) -> list[jax.Array]:
    built = Program(seed, list(inputs), depth=0)
    built.grow(14)
    return [*built.values[-3:], built.pick(), *map(built.like, inputs)]


def arguments(seed: int) -> list[np.ndarray]:
    shapes = random.Random(seed).choices(SHAPES, k=INPUTS)
    generator = np.random.default_rng(seed)
    return [generator.integers(-99, 99, shape, np.int32) for shape in shapes]


def cases(count: int) -> Iterator[Case]:
    for seed in range(count):
        donated = tuple(range(seed % (INPUTS + 1)))
        function = partial(program, seed)
        yield Case(
            "random programs",
            f"program_{seed}",
            function,
            partial(arguments, seed),
            donated=donated,
        )
