"""Open MPI, MPICH, OpenSHMEM, UCXX and Dask, unmodified, under `ferrolane run`."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from clients import HOSTS, PROGRAMS, RUN, WORK, assert_carried, execute, launcher, moved

full = pytest.mark.full
MPIS = ["openmpi", "mpich"]
UCXX = WORK / "ucxx/bin"
DASK_JOB = [f"{UCXX}/python", f"{PROGRAMS}/dask_job.py"]
# On a busy machine, the scheduler may start long after its workers.
PATIENT_DASK = "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT=200"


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


def run_ucxx_tests(*arguments):
    command = [*RUN, UCXX / "pytest", "-q", "-p", "no:cacheprovider", "-o", "asyncio_mode=auto"]
    return execute([*command, *arguments], None, 1500, UCXPY_IFNAME="lo")


@full
def test_ucxx_runs():
    printed = run_ucxx_tests("--capture=no", "--noconftest", PROGRAMS / "ucxx_cases.py")
    assert any(it.get("shm") for it in moved(printed))


@full
def test_dask_runs_on_one_host():
    printed = execute(["env", PATIENT_DASK, *RUN, *DASK_JOB], None, 300)
    assert any(it.get("shm") for it in moved(printed))


@full
@pytest.mark.parametrize("token", [None, "for this test"])
def test_dask_runs_across_hosts(token):
    settings = [
        "FERROLANE_LOG=info",
        PATIENT_DASK,
        *([f"FERROLANE_TOKEN={token}"] if token else []),
    ]
    run, address = shlex.join(["env", *settings, *RUN]), f"ucx://{HOSTS[0]}:8786"
    roles = ["scheduler", *[f"worker {address} --no-nanny --nthreads 1"] * 2]
    script = ""
    for host, role in zip(HOSTS, roles, strict=True):
        command = shlex.quote(
            f"{run} {UCXX}/dask {role} --protocol ucx --host {host} --no-dashboard"
        )
        script += f"{PROGRAMS}/other_host {host} {command} & "
    # `timeout` has made a process group of them all.
    script += f"{run} {shlex.join(DASK_JOB)} {address} || kill 0; wait"
    printed = execute(["sh", "-c", script], None, 300)
    assert sum(it.get("tcp", 0) for it in moved(printed)) > 32_000_000
    assert ("anybody on another host can connect" in printed) == (token is None)


@full
@pytest.mark.skipif(
    "UCXX_SOURCE" not in os.environ, reason="set UCXX_SOURCE to a checkout of UCXX 0.52"
)
@pytest.mark.parametrize("layer", ["_lib", "_lib_async"])
def test_the_tests_of_ucxx_pass(layer, tmp_path):
    tests = Path(os.environ["UCXX_SOURCE"], "python/ucxx/ucxx", layer, "tests")
    shutil.copytree(tests, tmp_path / "tests")
    # We take any value for a setting that we do not use. The next three do not call UCP, and the
    # last ones fail on UCX too.
    left_out = "invalid_option test_arr test_utils test_benchmark test_listener_handler_"
    run_ucxx_tests(tmp_path / "tests", "-k", " and ".join(f"not {it}" for it in left_out.split()))
