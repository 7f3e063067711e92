"""JAX's own tests of its primitives, which come in its wheel."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from case import Array, Case
from jax._src.internal_test_util import test_harnesses


def adjoint(matrices: Array) -> Array:
    return np.swapaxes(matrices, -1, -2).conj()


def canonical_eigh(results: list[Array]) -> list[Array]:
    vectors, values = results
    product = (vectors * values[..., None, :]) @ adjoint(vectors)
    return [values, product, adjoint(vectors) @ vectors]


def canonical_svd(results: list[Array]) -> list[Array]:
    if len(results) == 1:
        return results
    values, left, right = sorted(results, key=np.ndim)
    rank = values.shape[-1]
    product = (left[..., :rank] * values[..., None, :]) @ right[..., :rank, :]
    return [values, product, adjoint(left) @ left, right @ adjoint(right)]


def canonical_cholesky(results: list[Array]) -> list[Array]:
    """The factor of an ill-conditioned matrix depends on rounding, but its square does not."""
    factor = np.tril(results[0])
    return [(factor @ adjoint(factor)).astype(factor.dtype)]


def canonical_top_k(results: list[Array]) -> list[Array]:
    """Equal elements may be picked in any order, so their positions are left out."""
    return results[:1]


CANONICAL = {
    "approx_top_k": canonical_top_k,
    "cholesky": canonical_cholesky,
    "eigh": canonical_eigh,
    "svd": canonical_svd,
}


def canonical_of(harness: test_harnesses.Harness) -> Callable[[list[Array]], list[Array]]:
    if harness.group_name == "sort" and not harness.params["is_stable"]:
        # What goes with equal keys may come in any order.
        return lambda results: results[: harness.params["num_keys"]]
    return CANONICAL.get(harness.group_name, list)


def arguments_of(harness: test_harnesses.Harness) -> list[object]:
    return list(harness.dyn_args_maker(np.random.RandomState(0)))


def cases() -> Iterator[Case]:
    for harness in test_harnesses.all_harnesses:
        if harness.filter(device_under_test="cpu"):
            arguments = partial(arguments_of, harness)
            canonical = canonical_of(harness)
            yield Case(harness.group_name, harness.fullname, harness.dyn_fun, arguments, canonical)
