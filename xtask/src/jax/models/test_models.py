"""Other people's libraries and whole programs, on Ebbtide against JAX's CPU backend.

`cargo xtask jax-models` runs this file. Each program has a process of its own.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

MIB = 1 << 20


@functools.cache
def run(command: str, platform: str = "ebbtide", limit: int | None = None) -> Any:  # noqa: ANN401
    """What a program prints last. With a `limit`, spilling is on."""
    variables = {"JAX_PLATFORMS": platform, "KERAS_BACKEND": "jax"}
    if limit:
        variables |= {"EBBTIDE_MEMORY_LIMIT": str(limit), "EBBTIDE_SPILL": "on"}
    printed = subprocess.check_output(
        [sys.executable, *command.split()], cwd=Path(__file__).parent, env=os.environ | variables
    )
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("limit", [None, 200 * MIB])
def test_keras_generates_the_same_tokens(limit: int | None) -> None:
    assert run("gpt2.py", limit=limit) == run("gpt2.py", "cpu")


def test_the_losses_of_a_flax_net_follow_the_cpu_backends() -> None:
    losses = run("convnet.py")
    np.testing.assert_allclose(losses, run("convnet.py", "cpu"), rtol=1e-3)
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize("kind", ["plain", "clipped"])
def test_weights_and_gradients_may_be_three_times_the_limit(kind: str) -> None:
    weights, limit = 96 * MIB, 64 * MIB
    ours, theirs = run(f"large_step.py {kind}", limit=limit), run(f"large_step.py {kind}", "cpu")
    np.testing.assert_allclose(ours["losses"], theirs["losses"], rtol=1e-4)
    np.testing.assert_allclose(ours["weights"], theirs["weights"], atol=1e-6)

    # In any order of work, what does not fit comes in for each pass, and goes out once it changes.
    least = 3 * (weights - limit)
    if kind == "clipped":
        # Here weights and gradients that do not fit together go out, and come in for the update.
        least = 2 * (weights - limit) + 2 * (2 * weights - limit)
    ratio = ours["moved"] / least
    print(f"\n{kind}: moved {ours['moved'] / MIB:.1f} MiB, {ratio:.2f} times the least possible")
    assert 1 <= ratio <= 1.25


def test_varying_shapes_leave_memory_flat() -> None:
    _, early, *_, last = run("varying.py")
    print(f"\nafter 2,000 steps: {early}; after 10,000: {last}")
    assert last["resident"] <= early["resident"] + 8 * MIB
    assert last["device"] <= min(early["device"] * 1.25, 32 * MIB)
