"""Operations at sizes where the compiler changes its method, which JAX's harnesses do not reach."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from case import Array, Case
from harnesses import canonical_eigh, canonical_svd
from jax import lax


def floats(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def complexes(*shape: int) -> Array:
    return floats(*shape, 2).view(np.complex64)[..., 0]


def integers(below: int, *shape: int) -> Array:
    return np.random.default_rng(shape).integers(0, below, shape, np.int32)


def positive_definite(size: int) -> Array:
    factor = complexes(2, size, size)
    matrices: Array = factor @ factor.conj().mT + size * np.eye(size, dtype=np.float32)
    return matrices


def random_bits(
    algorithm: lax.RandomAlgorithm, shape: tuple[int, ...], dtype: type, state: jax.Array
) -> object:
    return lax.rng_bit_generator(state, shape, dtype, algorithm)


def long_chain(x: jax.Array) -> jax.Array:
    for step in range(400):
        x = (x ^ step) + (x >> 3)
    return x


def past_a_binding(x: jax.Array) -> jax.Array:
    """The array has over 128 MiB, and its launch over 65,535 workgroups."""
    return x[::-1].at[jnp.array([5, len(x) - 5])].add(1)


def read_in_and_after_a_branch(rest: jax.Array, position: jax.Array) -> jax.Array:
    """Within the concatenation's first branch, and only there, `first` is known to be zero."""
    at = partial(
        lax.dynamic_index_in_dim, index=position, keepdims=False, allow_negative_indices=False
    )
    first = at(jnp.arange(4) * 2)
    return at(jnp.concatenate([first[None], rest])) + first


def stacked_again_and_again(x: jax.Array) -> jax.Array:
    for _ in range(8):
        x = jnp.stack([x] * 8)[0] + 1
    return x


def case(
    name: str,
    function: Callable[..., object],
    *arguments: object,
    canonical: Callable[[list[Array]], list[Array]] = list,
) -> Case:
    return Case("large", name, function, lambda: arguments, canonical)


def cases() -> Iterator[Case]:
    yield case("sum_in_three_levels", jnp.sum, integers(99, 70_001))
    yield case("argmax_of_long_rows", partial(jnp.argmax, axis=1), integers(999, 3, 5_003))
    yield case("cumsum", partial(jnp.cumsum, axis=1), integers(99, 2, 66_000, 2))
    yield case("reverse_cummax", partial(lax.cummax, reverse=True), floats(700))
    yield case("long_dot", jnp.dot, floats(2, 5_000), floats(5_000, 9))
    yield case("wide_matmul", jnp.matmul, floats(2, 33, 40), floats(2, 40, 150))
    yield case("stable_argsort", partial(jnp.argsort, axis=0), integers(50, 1_500, 2))
    yield case("histogram", partial(jnp.bincount, length=90), integers(99, 40_001))
    yield case("many_inputs", lambda *all: (sum(all), jnp.stack(all)), *integers(99, 70, 3))
    yield case("long_chain", long_chain, integers(9_999, 5))
    yield Case("large", "past_a_binding", past_a_binding, lambda: [integers(99, 34_000_000)])
    yield case("read_in_a_branch", read_in_and_after_a_branch, np.arange(3), 2)
    yield case("stacked_again", stacked_again_and_again, 3)
    yield case("smooth_fft", jnp.fft.fft, complexes(2, 8 * 3 * 5 * 7))
    yield case("prime_fft", jnp.fft.rfft, floats(2, 1_009))
    yield case("odd_irfft", partial(jnp.fft.irfftn, s=(6, 67), axes=(0, 1)), complexes(6, 34))
    yield case("cholesky", jnp.linalg.cholesky, positive_definite(19))
    yield case("solve", jnp.linalg.solve, positive_definite(19), complexes(2, 19, 9))
    yield case("qr", jnp.linalg.qr, complexes(2, 21, 12))
    yield case("eigh", lax.linalg.eigh, positive_definite(23), canonical=canonical_eigh)
    yield case("svd", lax.linalg.svd, floats(14, 9), canonical=canonical_svd)
    # The counter is about to carry from its lowest word through the next.
    state = np.array([1, 2, 2**32 - 2, 2**32 - 1], np.uint32)
    for algorithm in [lax.RandomAlgorithm.RNG_THREE_FRY, lax.RandomAlgorithm.RNG_PHILOX]:
        for shape, dtype in [((3, 5, 3), np.uint32), ((3, 4, 5), np.uint16), ((7,), np.uint64)]:
            name = f"{algorithm.name}_{np.dtype(dtype)}"
            yield case(name, partial(random_bits, algorithm, shape, dtype), state)
