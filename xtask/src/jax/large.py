"""Operations at sizes where the compiler changes its method, which JAX's harnesses do not reach."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce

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


def layer_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True)) * scale


def attention(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    return jax.nn.softmax(queries @ keys.mT / 4) @ values


def rows_that_need_other_rows(x: jax.Array) -> jax.Array:
    centred = x - x.max(1, keepdims=True)
    return centred + jnp.roll(centred.sum(1), 1)[:, None] + centred[::-1]


def shifted_by_data(x: jax.Array, shifts: jax.Array) -> jax.Array:
    remainders = 1_000 % x
    return remainders + remainders[(jnp.arange(len(x)) + shifts[1]) % len(x)]


def reduction_over_nothing(x: jax.Array) -> jax.Array:
    return lax.reduce(x, np.float32(0), lambda *both: jnp.stack(both).sum(), ())


def recurrence(weights: jax.Array, inputs: jax.Array) -> object:
    return lax.scan(lambda state, x: ((state @ weights + x) % 101,) * 2, inputs[0], inputs)


def long_loops(x: jax.Array) -> jax.Array:
    """Neither ends within one launch."""
    x = lax.fori_loop(0, 1_000_003, lambda step, it: it * 3 + step, x[:2])
    return lax.while_loop(lambda it: it[0] < 70_001, lambda it: it + 1, x % 7)


def descend(weights: list[jax.Array], x: jax.Array) -> list[jax.Array]:
    def loss_of(weights: list[jax.Array]) -> jax.Array:
        return reduce(lambda it, layer: jnp.tanh(it @ layer / 8), weights, x).sum()

    return [it - slope for it, slope in zip(weights, jax.grad(loss_of)(weights), strict=True)]


def convolution_and_slopes(images: jax.Array, filters: jax.Array) -> object:
    def convolve(*both: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(*both, (2, 1), "SAME", feature_group_count=2)

    features, backwards = jax.vjp(convolve, images, filters)
    return features, backwards(features)


def case(
    name: str,
    function: Callable[..., object],
    *arguments: object,
    canonical: Callable[[list[Array]], list[Array]] = list,
) -> Case:
    return Case("large", name, function, lambda: arguments, canonical)


def tuned_cases() -> Iterator[Case]:
    """Work for which a GPU has several variants of a kernel."""
    yield case("ragged_tiles", jnp.matmul, floats(301, 131), floats(131, 270))
    yield case("deep_product", jnp.matmul, floats(20, 9_001), floats(9_001, 24))
    yield case("transposed_factors", lambda a, b: a.T @ b.T, floats(72, 132), floats(260, 72))
    yield case("transposed_product", lambda a, b: (a @ b).mT, floats(3, 40, 50), floats(3, 50, 70))
    yield case("computed_factors", lambda a: jnp.sin(a) @ jnp.cos(a.T) + 1, floats(70, 1_100))
    yield case("narrow_product", lambda a: a @ a.T, floats(64, 96).astype(jnp.bfloat16))
    halves = floats(2, 83, 75).astype(np.float16)
    yield case("half_product", lambda a: jnp.tanh(a @ a.mT / 9) @ a, halves)
    yield case("double_product", lambda a: a.T @ a, floats(96, 66).astype(np.float64))
    yield case("convolution", convolution_and_slopes, floats(3, 8, 19, 17), floats(40, 4, 3, 3))
    yield case("softmax", jax.nn.softmax, floats(70, 1_028))
    yield case("softmax_of_columns", partial(jax.nn.softmax, axis=0), floats(333, 70))
    yield case("layer_norm", layer_norm, floats(3, 50, 259), floats(259))
    yield case("attention", attention, floats(40, 33, 16), floats(40, 35, 16), floats(40, 35, 20))
    yield case("rows_and_others", rows_that_need_other_rows, integers(99, 100, 100))
    yield case("wide_threads", lambda a, b: a * b + a.T, floats(200, 200), floats(200))


def cases() -> Iterator[Case]:
    yield case("sum_in_three_levels", jnp.sum, integers(99, 70_001))
    yield case("argmax_of_long_rows", partial(jnp.argmax, axis=1), integers(999, 3, 5_003))
    yield case("cumsum", partial(jnp.cumsum, axis=1), integers(99, 2, 66_000, 2))
    yield case("narrow_cumsum", jnp.cumsum, np.r_[1, [2**-9] * 600].astype(jnp.bfloat16))
    yield case("reverse_cummax", partial(lax.cummax, reverse=True), floats(700))
    yield case("long_dot", jnp.dot, floats(2, 5_000), floats(5_000, 9))
    yield case("wide_matmul", jnp.matmul, floats(2, 33, 40), floats(2, 40, 150))
    yield from (replace(it, group="tuned") for it in tuned_cases())
    yield case("total_of_the_last_row", lambda x: (x - x.sum(1)[-1]).max(1), integers(99, 300, 64))
    yield case("shifted_by_data", shifted_by_data, integers(999, 4_096), np.array([0, 5]))
    yield case("reduction_over_nothing", reduction_over_nothing, floats(9))
    yield case("recurrence", recurrence, integers(9, 12, 12), integers(9, 3_001, 2, 12))
    yield case("long_loops", long_loops, integers(99, 5))
    arguments = [list(floats(3, 64, 64)), floats(5, 64)]
    yield Case("large", "descend", descend, lambda: arguments, donated=(0,))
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
