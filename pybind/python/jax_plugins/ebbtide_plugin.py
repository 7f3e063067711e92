"""The module through which JAX finds Ebbtide.

JAX imports it and calls `initialize` in every program. So it is outside the package `ebbtide`, and
does not even import that unless the program has named the platform.
"""

import jax


def initialize() -> None:
    """Enables the platform if `JAX_PLATFORMS`, or JAX's option `jax_platforms`, names it."""
    if "ebbtide" in (jax.config.jax_platforms or "").split(","):
        import ebbtide.jax

        ebbtide.jax.enable()
