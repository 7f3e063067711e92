"""Jobs under `mpirun`, with mpi4py."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import ebbtide
from support import ROOT, script, snippets

mpi = pytest.mark.mpi

JOIN = """
from mpi4py import MPI
client = ebbtide.Client(platform, cluster=MPI.COMM_WORLD)
stream = client.stream()
index = client.process_index()
"""


def mpirun(*command):
    with subprocess.Popen(
        ["mpirun", "-n", "2", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            # Open MPI polls, so on a busy machine a short job can take over a minute.
            log = job.communicate(timeout=300)[0]
        finally:
            job.terminate()
    return job.returncode, log


def job(code, platform="cpu"):
    """Runs `code` after `JOIN` in two processes, and returns the exit status and the output."""
    return mpirun(*script(JOIN + textwrap.dedent(code), platform))


def passes(code, platform="cpu"):
    """Asserts that both processes run `code` to its end, and print nothing else."""
    assert job(textwrap.dedent(code) + "print(end='.')", platform) == (0, "..")


@mpi
def test_devices_are_global_and_remote_ones_are_refused():
    passes("""
        import pickle, pytest
        own = client.devices()[index]
        remote = client.devices()[1 - index]
        assert client.process_count() == client.device_count() == 2
        assert client.local_devices() == [own]
        assert (own.local_hardware_id, remote.local_hardware_id) == (0, None)
        assert str(remote) == f"cpu:{1 - index}"
        assert remote.default_memory().process_index == 1 - index
        assert client.device_from_local_hardware_id(0) is own
        x = client.put([1, 2])
        for made in (x, pickle.loads(pickle.dumps(x)), client.from_dlpack(ramp(2)), x.copy()):
            assert made.device is own
        for use in (
            lambda: client.put([1], device=remote),
            lambda: client.zeros(1, memory=remote.default_memory()),
            lambda: client.compile_and_load(ebbtide.Graph("nothing"), [remote]),
            lambda: ebbtide.CompileOptions(device_assignment=[remote]),
            remote.stream, remote.current_stream, remote.memory_stats, remote.live_arrays,
        ):
            with pytest.raises(ebbtide.InvalidArgumentError, match=f"{remote} belongs to"):
                use()
    """)


@mpi
def test_collectives_follow_a_stall_and_outlive_their_arrays(platform):
    code = """
        for dtype in "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split():
            for op, expected in {"sum": 8, "product": 15, "min": 3, "max": 5}.items():
                x = client.put([3 + 2 * index] * 3, dtype)
                stream.all_reduce(x, op)
                same(x, [expected] * 3)
        x = client.put([index + 1j])
        y = client.put([index == 1])
        with stalled(stream):
            summed = stream.all_reduce(x)
            stream.broadcast(y, root=1)
            gathered = stream.all_gather(x)
            del x
            assert not summed.is_ready()
        same(gathered, [[1 + 2j]] * 2)
        same(y, [True])
    """
    passes(code, platform)


@mpi
def test_a_mismatch_or_a_bad_argument_raises_in_both_and_the_job_goes_on():
    passes("""
        import pytest
        with pytest.raises(ebbtide.ClusterError, match="but process"):
            stream.all_reduce(client.zeros(1 + index)).result()
        for mistake in (
            lambda x: stream.all_reduce(x, ["sum", "mean"][index]),
            lambda x: stream.broadcast(x, -index),
            lambda x: stream.all_reduce([x, "text"][index]),
            lambda x: stream.all_gather([x, None][index]).block_until_ready(),
        ):
            with pytest.raises((TypeError, ValueError) if index else ebbtide.ClusterError):
                mistake(client.zeros(1)).result()
        same(stream.all_gather(client.put(index)), [0, 1])
    """)


@mpi
@pytest.mark.parametrize("end", ["", "MPI.Finalize()", "client.close()", "del client, stream, x"])
def test_a_process_that_ends_finishes_its_collectives_first(end):
    passes(f"""
        x = client.put([1.0])
        stream.call(time.sleep, 0.1)
        stream.all_reduce(x)
        if index == 0:
            same(x, [2])
        {end}
    """)


@mpi
@pytest.mark.parametrize(
    ("failure", "symptom"),
    [
        ("raise KeyError('planned')", "planned"),
        ("sys.exit(3)", "process 1 has left the job"),
        ("print('dying', flush=True); os._exit(3)", "dying"),
    ],
)
def test_the_job_ends_with_an_error_when_one_process_fails(failure, symptom):
    status, log = job(f"""
        if index == 1:
            {failure}
        stream.all_reduce(client.zeros(4)).result()
    """)
    assert status != 0
    assert symptom in log


@mpi
def test_an_uncaught_exception_ends_a_process_that_waits_in_mpi_itself():
    status, log = job("""
        threading.Thread(target=threading.Event().wait).start()
        assert index == 0, "planned"
        MPI.COMM_WORLD.Barrier()
    """)
    assert status != 0
    assert "planned" in log


@mpi
def test_a_forked_child_ends_without_waiting_for_the_job():
    passes("""
        if (child := os.fork()) == 0:
            import atexit
            atexit._run_exitfuncs()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        same(stream.all_gather(client.put(index)), [0, 1])
    """)


def test_a_cluster_must_be_a_communicator():
    with pytest.raises(TypeError, match="intracommunicator of mpi4py"):
        ebbtide.Client("cpu", cluster="world")


@mpi
def test_the_manuals_snippet_runs():
    assert mpirun(sys.executable, "-c", snippets("docs/cluster.md")) == (0, "")


@mpi
def test_digits_on_two_processes_learns_the_weights_that_one_does(tmp_path):
    digits = [sys.executable, ROOT / "examples/digits/digits.py", "--platform", "cpu", "--save"]
    subprocess.run([*digits, tmp_path / "one"], check=True, capture_output=True, timeout=60)
    status, log = mpirun(*digits, tmp_path / "two", "--mpi")
    assert (status, log.count("loss"), "on cpu:1" in log) == (0, 30, True), log
    one = np.loadtxt(tmp_path / "one")
    two = np.loadtxt(tmp_path / "two")
    assert one.shape == (4810,)
    np.testing.assert_allclose(two, one, rtol=0, atol=1e-4)
