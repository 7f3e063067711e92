"""Every use of JAX's private names.

JAX has no public way to register a plugin, or to give a new platform donation, linear algebra and
callbacks. Each feature imports its own names, so a JAX that lacks one loses only that feature.
"""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax

from ebbtide._errors import UnavailableError

PLATFORM = "ebbtide"

# What a name that has gone, or has changed its form, raises.
_CHANGES = (ImportError, AttributeError, TypeError, ValueError)


def named_platforms() -> list[str]:
    """The platforms that the program has told JAX to start, the default first."""
    return [it for it in (jax.config.jax_platforms or "").split(",") if it]


def register_plugin(api: object, options: Callable[[], dict[str, str]]) -> None:
    """Registers the plugin. JAX calls `options` when it starts the platform."""
    try:
        from jax._src import xla_bridge

        xla_bridge.register_plugin(PLATFORM, c_api=api, options=options)
    except _CHANGES as error:
        raise UnavailableError(f"JAX {jax.__version__} cannot register Ebbtide: {error}") from error


def has_started() -> bool:
    """Whether JAX has started its platforms. It is False if that cannot be found out."""
    try:
        from jax._src import xla_bridge

        return bool(xla_bridge.backends_are_initialized())
    except _CHANGES:
        return False


def _add_donation() -> None:
    from jax._src.interpreters import mlir

    mlir._platforms_with_donation.append(PLATFORM)


def _add_eigh() -> None:
    """Uses the TPU's rule, which needs only the custom call `Eigh`. JAX builds `svd` on it."""
    from jax._src.interpreters import mlir
    from jax._src.tpu.linalg.eigh import _eigh_tpu_lowering

    mlir.register_lowering(jax.lax.linalg.eigh_p, _eigh_tpu_lowering, platform=PLATFORM)


def _add_cpu() -> None:
    """Starts JAX's own CPU platform with ours, because JAX puts callbacks' arguments there."""
    from jax._src import xla_bridge
    from jax._src.xla_bridge import _backends, _init_backend  # noqa: F401

    registration = xla_bridge._backend_factories[PLATFORM]
    start_ours = registration.factory

    def start_both() -> object:
        ours = start_ours()
        if "cpu" not in (named_platforms() or ["cpu"]):
            # JAX replaces `_backends` when it clears its platforms, so it is looked up anew.
            xla_bridge._backends["cpu"] = _init_backend("cpu")
        return ours

    registration.factory = start_both


class _AsTpu:
    """A module's context that claims to be for the TPU, where callbacks are sends and receives."""

    platforms = ("tpu",)

    def __init__(self, context: object) -> None:
        self._context = context

    def __getattr__(self, name: str) -> object:
        return getattr(self._context, name)


def _add_callbacks() -> None:
    from jax._src import callback

    emit = callback.emit_python_callback

    @functools.wraps(emit)
    def emit_for_any_platform(ctx: Any, *args: object, **keywords: object) -> object:  # noqa: ANN401
        if tuple(ctx.module_context.platforms) == (PLATFORM,):
            ctx = dataclasses.replace(ctx, module_context=_AsTpu(ctx.module_context))
            # On one device a value's only shard is the whole value.
            keywords.pop("partitioned", None)
        return emit(ctx, *args, **keywords)

    callback.emit_python_callback = emit_for_any_platform


def _add_calling_rule(primitive: object, rule: object) -> None:
    """Registers a rule that makes a callback. Each use needs new channels, so it is not cached."""
    from jax._src.interpreters import mlir

    mlir.register_lowering(primitive, rule, platform=PLATFORM, cacheable=False)


def _add_debug_callback() -> None:
    from jax._src import debugging

    _add_calling_rule(debugging.debug_callback_p, debugging.debug_callback_lowering)


def _add_debug_print() -> None:
    from jax._src import debugging

    _add_calling_rule(debugging.debug_print_p, debugging.debug_print_lowering_rule)


def _add_checks() -> None:
    from jax._src import checkify

    _add_calling_rule(checkify.check_p, checkify.check_lowering_rule)


def _add_on_host(module: str, name: str) -> None:
    """Has a callback run a primitive on JAX's CPU backend, as JAX's GPU backend does for `eig`."""
    from jax._src.interpreters import mlir

    primitive = getattr(importlib.import_module(f"jax._src.lax.{module}"), f"{name}_p")

    def rule(ctx: Any, *operands: object, **parameters: object) -> object:  # noqa: ANN401
        types = [jax.ShapeDtypeStruct(it.shape, it.dtype) for it in ctx.avals_out]

        def on_host(*arrays: jax.Array) -> list[jax.Array]:
            return list(jax.tree.leaves(primitive.bind(*arrays, **parameters)))

        call = functools.partial(jax.pure_callback, on_host, types)
        return mlir.lower_fun(call, multiple_results=True)(ctx, *operands)

    _add_calling_rule(primitive, rule)


# These are LAPACK's, and JAX has no rule for them that any platform could use.
_LAPACK = ["eig", "geqp3", "hessenberg", "schur", "tridiagonal"]

_FEATURES: dict[str, Callable[[], None]] = {
    "donation": _add_donation,
    "eigh or svd": _add_eigh,
    "callbacks": _add_callbacks,
    "callbacks unless JAX_PLATFORMS names cpu too": _add_cpu,
    "jax.debug.callback": _add_debug_callback,
    "jax.debug.print": _add_debug_print,
    "checkify.check": _add_checks,
    "rng_uniform": functools.partial(_add_on_host, "lax", "rng_uniform"),
    **{name: functools.partial(_add_on_host, "linalg", name) for name in _LAPACK},
}


def add_features() -> None:
    """Adds each feature that this JAX has the names for, and warns of each of the others."""
    for feature, add in _FEATURES.items():
        try:
            add()
        except _CHANGES as error:
            message = f"with JAX {jax.__version__}, Ebbtide has no {feature}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
