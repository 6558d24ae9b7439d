"""Starts UCX's clients, and reads what Ferrolane says that it has moved for them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
WORK = Path(__file__).parents[3] / "target/ucp"
RUN = [shutil.which("ferrolane"), "run", "--"]
# `.ci/parts/ucp` has made a network namespace for each.
HOSTS = ["10.7.0.11", "10.7.0.12", "10.7.0.13"]


def execute(command, client=None, timeout=120, **settings):
    """All that a command prints. It must succeed."""
    environment = {**os.environ, "FERROLANE_LOG": "info", **settings}
    if client:
        folder = "/usr/bin" if client == "debian" else WORK / client / "bin"
        environment["PATH"] = f"{folder}:{environment['PATH']}"
    done = subprocess.run(
        ["timeout", "--kill-after=5", str(timeout), *command],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    assert done.returncode == 0, re.sub(r".* INFO ferrolane::.*\n", "", done.stdout)[-5000:]
    return done.stdout


def launcher(client, ranks, across_hosts=False, name="mpiexec"):
    """The start of a command line that runs ranks, each on a host of its own if that is asked."""
    hosts, agent = ",".join(HOSTS[:ranks]), PROGRAMS / "other_host"
    if client == "mpich":
        remote = ["-launcher", "rsh", "-launcher-exec", agent, "-iface", "hub", "-hosts", hosts]
        return [name, "-n", str(ranks), *(remote if across_hosts else [])]
    local = ["--oversubscribe", "--bind-to", "none"]
    remote = [
        "--mca",
        "plm_rsh_agent",
        agent,
        "--mca",
        "plm_rsh_no_tree_spawn",
        "1",
        "--host",
        hosts,
    ]
    return [name, "-n", str(ranks), *local, *(remote if across_hosts else [])]


def moved(printed):
    """For each process that has reported, its bytes by transport."""
    reports = re.findall(r"pid \d+: libucp moved (.*)", printed)
    return [{name: int(n) for n, name in re.findall(r"(\d+) bytes by (\w+)", it)} for it in reports]


def assert_carried(printed, processes, transport):
    reports = moved(printed)
    assert len(reports) == processes and all(it.get(transport) for it in reports), reports
    assert "ferrolane: warning" not in printed, re.findall("ferrolane: warning.*", printed)
