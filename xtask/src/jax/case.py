"""One program to run both on Ebbtide and on JAX's CPU backend, and how its results are compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# The most by which floats may differ, in units of their type's epsilon. The unit is scaled by the
# array's largest finite element, since a sum's error follows its terms and not its total.
NARROW_TOLERANCE = 4
WIDE_TOLERANCE = 64


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    function: Callable[..., Any]
    make_arguments: Callable[[], Sequence[Any]]
    # Turns results that are not unique, such as eigenvectors, into something that is.
    canonical: Callable[[list[Array]], list[Array]] = list
    donated: tuple[int, ...] = ()

    def run(self, device: jax.Device) -> list[Array]:
        with jax.default_device(device):
            arguments = jax.device_put(list(self.make_arguments()), device)
            results = jax.jit(self.function, donate_argnums=self.donated)(*arguments)
            leaves = jax.tree.leaves(results)
            assert all(leaf.devices() == {device} for leaf in leaves)
            return self.canonical([np.asarray(without_keys(leaf)) for leaf in leaves])


def without_keys(array: jax.Array) -> jax.Array:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def difference(ours: Array, theirs: Array) -> str | None:
    """How two results differ, if they do by more than rounding."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype}{ours.shape} against {theirs.dtype}{theirs.shape}"
    agrees = ours == theirs
    if jnp.issubdtype(ours.dtype, jnp.inexact):
        info = jnp.finfo(ours.dtype)
        steps = NARROW_TOLERANCE if info.bits < 32 else WIDE_TOLERANCE
        wide_ours = ours.astype(np.complex128)
        wide_theirs = theirs.astype(np.complex128)
        with np.errstate(all="ignore"):
            scale = np.abs(wide_theirs).max(where=np.isfinite(wide_theirs), initial=0)
            # XLA takes subnormal numbers for zero.
            limit = steps * float(info.eps) * scale + float(info.tiny)
            agrees |= np.abs(wide_ours - wide_theirs) <= limit
        agrees |= np.isnan(wide_ours) & np.isnan(wide_theirs)
    if agrees.all():
        return None
    first = np.argmin(agrees)
    count = f"{np.sum(~agrees)} of {agrees.size} differ"
    return f"{count}, first {ours.flat[first]} against {theirs.flat[first]}"
