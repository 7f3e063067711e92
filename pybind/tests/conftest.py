"""The fixtures, and the options that choose which backends the tests run on.

A test that does not run is deselected and never skipped, and the summary lists it with the reason.
"""

import gc
import signal
import textwrap
from collections import defaultdict

import pytest

import ebbtide

# The names of the tests that do not run, by the reason and then by file.
LEFT_OUT = defaultdict(lambda: defaultdict(dict))


def pytest_addoption(parser):
    parser.addoption("--platforms", default="cpu", help="the backends to test, with commas between")
    parser.addoption(
        "--gpu-only",
        action="store_true",
        help="only the quick tests of those backends, which need no checkout and no peer",
    )


def pytest_generate_tests(metafunc):
    """Repeats a test that takes `platform` for each backend, or those of its `platforms` mark."""
    if "platform" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("platforms")
        metafunc.parametrize("platform", mark.args if mark else ["cpu", "cuda", "vulkan"])


def pytest_configure(config):
    # A shell's background job starts with Ctrl-C ignored, and Python would leave it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "platforms(*names): only on these backends")
    config.addinivalue_line("markers", "peers: needs jax, numba, ml_dtypes or XLA's CPU plugin")
    config.addinivalue_line("markers", "mpi: needs mpirun and mpi4py")
    config.addinivalue_line("markers", "slow: starts many processes")
    config.addinivalue_line("markers", "checkout: reads files of the repository")


def reason_to_leave_out(item):
    wanted = item.config.getoption("platforms").split(",")
    platform = item.callspec.params.get("platform") if hasattr(item, "callspec") else None
    if platform and platform not in wanted:
        return f"on {platform}, which is not among --platforms"
    if item.config.getoption("gpu_only"):
        needs = {mark.name for mark in item.iter_markers()} & {"peers", "checkout", "slow", "mpi"}
        if needs or not platform:
            return f"--gpu-only, since they are {f'marked {min(needs)}' if needs else 'of no GPU'}"
    return None


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=list(filter(reason_to_leave_out, items)))
    items[:] = [item for item in items if not reason_to_leave_out(item)]


def pytest_deselected(items):
    for item in items:
        given = {"-m": item.config.option.markexpr, "-k": item.config.option.keyword}
        filters = " and ".join(f"{flag} {value!r}" for flag, value in given.items() if value)
        if reason := reason_to_leave_out(item):
            LEFT_OUT[reason][item.path.name][item.originalname] = None
        else:
            LEFT_OUT[f"by {filters or '--deselect'}"][item.path.name][item.name[:120]] = None


def pytest_terminal_summary(terminalreporter):
    for reason, files in LEFT_OUT.items():
        terminalreporter.section(f"not run: {reason}", "-")
        for file, names in files.items():
            text = f"{file}: {', '.join(names)}"
            terminalreporter.line(textwrap.fill(text, 160, subsequent_indent="    "))


@pytest.fixture(autouse=True)
def short_collections():
    """Keeps the objects from before a test out of its collections. With JAX's, those are slow."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def client(platform):
    """A fresh client of each platform. After the test, all its memory must come back."""
    client = ebbtide.Client(platform)
    yield client
    gc.collect()
    [array.delete() for array in client.live_arrays()]
    client.collect_garbage()
    for memory in client.devices()[0].addressable_memories():
        assert (memory.stats()["bytes_in_use"], memory.stats()["bytes_pending"]) == (0, 0)
    client.close(timeout=5)


@pytest.fixture(scope="session", autouse=True)
def warm_gpu(request):
    """Keeps a real GPU's context alive between tests, since making one takes most of a second."""
    keep = request.config.getoption("gpu_only")
    yield keep and [
        ebbtide.Client(it).zeros(1) for it in request.config.option.platforms.split(",")
    ]


@pytest.fixture
def cpu():
    """A client of the CPU with two devices."""
    return ebbtide.Client("cpu", device_count=2)
