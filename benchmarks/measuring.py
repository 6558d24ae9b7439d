"""Runs `ferrolane perf` and `ucx_perftest`, for the benchmarks beside this file."""

import argparse
import json
import os
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KIB, MIB = 1 << 10, 1 << 20
TIMEOUT_S = 60
UCX_TESTS = {
    "put_bw": "ucp_put_bw",
    "put_lat": "ucp_put_lat",
    "get_bw": "ucp_get",
    "get_lat": "ucp_get",
    "tag_bw": "tag_bw",
    "tag_lat": "tag_lat",
    "am_bw": "ucp_am_bw",
    "am_lat": "ucp_am_lat",
}
# What suits UCX and NIXL best on one machine.
PEER_SETTINGS = {
    "UCX_NET_DEVICES": "lo",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    "UCX_TCP_SNDBUF": "512k",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "NIXL_UCX_SGL_ENABLE": "1",
    "NIXL_LOG_LEVEL": "ERROR",
}

Settings = Mapping[str, str]
# One line of `ferrolane perf --json`.
Result = dict[str, Any]


class RunError(Exception):
    """A measurement gave no result."""


@dataclass(frozen=True, order=True)
class Shape:
    """A test of `ferrolane perf` at one size."""

    test: str
    size: int
    window: int = 1
    blocks: int = 1

    def __str__(self) -> str:
        return (f"{self.blocks:,} x " if self.blocks > 1 else "") + size_text(self.size)


def size_text(size: int) -> str:
    """In the largest unit that divides it."""
    unit, name = next(it for it in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size % it[0] == 0)
    return f"{size // unit:,} {name}"


def shown(value: float | None) -> str:
    """Three significant digits, or all of those before the point."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table_row(cells: Iterable[str]) -> str:
    """One line of a Markdown table."""
    return f"| {' | '.join(cells)} |"


def execute(command: Sequence[str], settings: Settings) -> str:
    """Runs a command to its end, and returns its output."""
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **settings},
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(str(error)) from error
    if done.returncode != 0:
        raise RunError(f"exit status {done.returncode}: {(done.stdout + done.stderr).strip()}")
    return done.stdout


def run_ferrolane(
    binary: Path, shapes: Iterable[Shape], options: Sequence[str], settings: Settings
) -> dict[Shape, Result]:
    """Measures with few runs of `ferrolane perf`, which fails if the wrong bytes arrive."""
    sizes: dict[tuple[str, int, int], list[str]] = defaultdict(list)
    for shape in shapes:
        sizes[shape.test, shape.window, shape.blocks].append(str(shape.size))
    runs: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for (test, window, blocks), its in sizes.items():
        runs["-s", ",".join(its), "-O", str(window), "--blocks", str(blocks)].append(test)
    results = {}
    for common, tests in runs.items():
        command = [str(binary), "perf", "--json", "-t", ",".join(tests), *common, *options]
        for it in map(json.loads, execute(command, settings).splitlines()):
            results[Shape(it["test"], it["size"], it["window"], it["blocks"])] = it
    return results


def free_port() -> str:
    """A TCP port that was free a moment ago."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def libraries_of(wheel: Path) -> Settings:
    """Puts the libraries of UCX's wheel ahead of the system's."""
    folders = filter(None, [str(wheel / "lib"), os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


def run_ucx(
    wheel: Path,
    iterations: Mapping[Shape, int],
    options: Sequence[str],
    cpus: list[int],
    settings: Settings,
) -> dict[Shape, float]:
    """Microseconds for each operation, from one batch of `ucx_perftest`."""
    settings = {**PEER_SETTINGS, **settings, **libraries_of(wheel)}
    with tempfile.NamedTemporaryFile("w") as batch:
        for at, (shape, count) in enumerate(iterations.items()):
            test = f"-t {UCX_TESTS[shape.test]} -s {shape.size} -O {shape.window}"
            # A line that ends in an option without a value spoils its parsing of the next.
            words = [f"row{at}", *options, test, f"-n {count} -w {count // 4 + 1}"]
            print(*words, file=batch, flush=True)
        common = [str(wheel / "bin/ucx_perftest"), "-p", free_port(), "-b", batch.name, "-c"]
        output = with_server(
            [*common, str(cpus[1])], [*common, str(cpus[0]), "-v", "-f", "127.0.0.1"], settings
        )
    rows = [line.split(",") for line in output.splitlines() if line.startswith("row")]
    if len(rows) != len(iterations):
        raise RunError(f"results are missing from: {output.strip()}")
    # `overall_lat` has too few digits for the quickest tests, and `overall_mr` for the slowest.
    times = (float(row[-5]) if float(row[-5]) > 10 else 1e6 / float(row[-1]) for row in rows)
    return dict(zip(iterations, times, strict=True))


def with_server(server: Sequence[str], client: Sequence[str], settings: Settings) -> str:
    """The output of a client, which is started again until its server listens."""
    deadline, env = time.monotonic() + TIMEOUT_S, {**os.environ, **settings}
    with subprocess.Popen(server, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            while True:
                time.sleep(0.05)
                try:
                    return execute(client, settings)
                except RunError as error:
                    is_starting = process.poll() is None and "Connection refused" in str(error)
                    if not is_starting or time.monotonic() > deadline:
                        raise
        finally:
            process.kill()


def binary_file(text: str) -> Path:
    """An argument that names the `ferrolane` command."""
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text).resolve()


def ucx_wheel(text: str) -> Path:
    """An argument that names the unpacked wheel, as the folder that holds `bin` and `lib`."""
    if not Path(text, "libucx/bin/ucx_perftest").is_file():
        raise argparse.ArgumentTypeError(f"{text} holds no libucx/bin/ucx_perftest")
    return Path(text, "libucx").resolve()
