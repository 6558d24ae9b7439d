"""Open MPI, MPICH, OpenSHMEM and UCXX, unmodified, under `ferrolane run`."""

import os
import re
import shutil
from pathlib import Path

import pytest
from clients import PROGRAMS, RUN, WORK, assert_carried, execute, launcher

full = pytest.mark.full
MPIS = ["openmpi", "mpich"]


def run_mpi4py(client, ranks, across_hosts, modules):
    command = [*RUN, *launcher(client, ranks, across_hosts), WORK / client / "bin/python"]
    command += [WORK / "mpi4py/test/main.py", "-q", "-i", f"test_({modules})", "-e", "part"]
    # Left to itself, Open MPI keeps some windows from UCX.
    printed = execute(command, client, 1500, OMPI_MCA_osc="ucx")
    assert_carried(printed, ranks, "tcp" if across_hosts else "shm")
    counts = re.findall(r"Ran (\d+) tests", printed)
    assert len(counts) == ranks
    return min(map(int, counts))


@pytest.mark.parametrize("client", MPIS)
def test_a_part_of_mpi4py_passes(client):
    assert run_mpi4py(client, 2, False, "p2p_obj|msgzero|cco_obj\\b|win") > 150


@full
@pytest.mark.parametrize("across_hosts", [False, True])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("client", MPIS)
def test_mpi4py_passes(client, ranks, across_hosts):
    assert run_mpi4py(client, ranks, across_hosts, "p2p|msgzero|cco|rma|win") == 849


@pytest.mark.parametrize("is_outside", [True, False])
@pytest.mark.parametrize("across_hosts", [False, True])
@pytest.mark.parametrize("client", [*MPIS, pytest.param("debian", marks=full)])
def test_a_job_needs_no_setting(build, client, across_hosts, is_outside):
    start = launcher(client, 3, across_hosts)
    start = [*RUN, *start] if is_outside else [*start, "env", "FERROLANE_LOG=info", *RUN]
    printed = execute([*start, build("mpi", client, "mpi")], client)
    assert_carried(printed, 3, "tcp" if across_hosts else "shm")


@full
@pytest.mark.parametrize("across_hosts", [False, True])
@pytest.mark.parametrize("client", ["openmpi", "debian"])
def test_openshmem_runs(build, client, across_hosts):
    start = [*RUN, *launcher(client, 3, across_hosts, "oshrun")]
    printed = execute([*start, build("shmem", client, "oshmem")], client)
    assert_carried(printed, 3, "tcp" if across_hosts else "shm")


@full
@pytest.mark.parametrize("mode", ["thread", "thread-polling", "blocking", "polling"])
def test_ucxx_echoes(mode):
    command = [*RUN, WORK / "ucxx/bin/python", PROGRAMS / "ucxx_echo.py"]
    printed = execute(command, FERROLANE_TOKEN="for this test", UCXPY_PROGRESS_MODE=mode)
    assert_carried(printed, 2, "shm")


@full
@pytest.mark.parametrize("layer", ["_lib", "_lib_async"])
def test_the_tests_of_ucxx_pass(layer, tmp_path):
    if "UCXX_SOURCE" not in os.environ:
        pytest.skip("no package has them; set UCXX_SOURCE to a checkout of UCXX 0.52")
    shutil.copytree(
        Path(os.environ["UCXX_SOURCE"], "python/ucxx/ucxx", layer, "tests"), tmp_path / "tests"
    )
    # We take any value for a setting that we do not use. The others do not call UCP.
    left_out = (
        "invalid_option",
        "test_arr",
        "test_utils",
        "test_benchmark",
        "test_listener_handler_",
    )
    command = [*RUN, WORK / "ucxx/bin/pytest", "-q", "-o", "asyncio_mode=auto", tmp_path / "tests"]
    command += ["-k", " and ".join(f"not {it}" for it in left_out)]
    execute(
        command,
        None,
        1500,
        FERROLANE_TOKEN="for this test",
        UCXPY_IFNAME="lo",
        FERROLANE_LOG="warn",
    )
