#!/usr/bin/env python3
"""Runs the same programs on UCX's libucp and on ours, and prints a Markdown table."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from measuring import (
    KIB,
    MIB,
    PEER_SETTINGS,
    RunError,
    Settings,
    Shape,
    binary_file,
    execute,
    free_port,
    libraries_of,
    run_ucx,
    shown,
    size_text,
    table_row,
    ucx_wheel,
    with_server,
)

# What is measured, its microseconds on UCX and on us, and the target for their ratio.
Line = tuple[str, float, float, float | None]

SIZES = [8, 256, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB]
GPU_TARGETS = {
    Shape("tag_lat", 8): 8,
    Shape("tag_lat", MIB): 8,
    Shape("put_bw", MIB, window=32): 3,
}
ATOMICS = ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"]
COPIES = ["ucp_put_lat", "ucp_put_bw", "ucp_get"]
MESSAGES = [
    f"{it}_{kind}" for it in ("tag", "tag_sync", "stream", "ucp_am") for kind in ("lat", "bw")
]


def on_both(args: argparse.Namespace, run: Callable[[Settings], list[float]]) -> list[list[float]]:
    """For each figure of `run`, its medians on UCX and on us. The two take turns."""
    both: list[Settings] = [{}, args.ours]
    rounds = [[run(settings) for settings in both] for _ in range(args.rounds)]
    sides = (
        [statistics.median(it) for it in zip(*side, strict=True)]
        for side in zip(*rounds, strict=True)
    )
    return [list(pair) for pair in zip(*sides, strict=True)]


def mpi(args: argparse.Namespace) -> Iterator[Line]:
    """Open MPI, made to use UCX or to fail."""
    common = {
        **PEER_SETTINGS,
        **libraries_of(args.ucx),
        "OMPI_MCA_pml": "ucx",
        "OMPI_MCA_pml_ucx_tls": "any",
        "OMPI_MCA_pml_ucx_devices": "any",
    }
    with tempfile.TemporaryDirectory() as folder:
        program = args.ping_pong or f"{folder}/ping_pong"
        if not args.ping_pong:
            source = Path(__file__).with_name("ping_pong.c")
            subprocess.run(["mpicc", "-O2", source, "-o", program], check=True)

        def ping_pong(settings: Settings) -> list[float]:
            command = ["mpirun", "-n", "2", "--bind-to", args.bind_to, program, *map(str, SIZES)]
            printed = execute(command, {**common, **settings})
            return [float(it) for it in re.findall(r"one way: (\S+)", printed)]

        def start_up(settings: Settings) -> list[float]:
            start = time.perf_counter()
            execute(["mpirun", "-n", "16", "--oversubscribe", program], {**common, **settings})
            return [(time.perf_counter() - start) * 1e6]

        for size, (theirs, ours) in zip(SIZES, on_both(args, ping_pong), strict=True):
            target = 1.0 if size <= 64 * KIB else 1.5 if size >= MIB else None
            yield f"MPI ping-pong on the heap, {size_text(size)}", theirs, ours, target
        [[theirs, ours]] = on_both(args, start_up)
        yield "start-up and shutdown of 16 ranks", theirs, ours, 1.0


def gpu(args: argparse.Namespace) -> Iterator[Line]:
    """`ucx_perftest` between two processes on one GPU."""

    def run(settings: Settings) -> list[float]:
        iterations = dict.fromkeys(GPU_TARGETS, 1000)
        return list(run_ucx(args.ucx, iterations, ["-m", "cuda"], args.cpus, settings).values())

    for (shape, target), (theirs, ours) in zip(
        GPU_TARGETS.items(), on_both(args, run), strict=True
    ):
        yield f"`ucx_perftest -m cuda`, {shape.test}, {shape}", theirs, ours, target


def check(args: argparse.Namespace) -> Iterator[Line]:
    """Runs each of `ucx_perftest`'s UCP tests on us, on GPU memory. It gives no figure."""
    rows = [f"-t {it} -s 8" for it in ATOMICS]
    rows += [f"-t {it} -s {size}" for it in COPIES + MESSAGES for size in (8, MIB)]
    with tempfile.NamedTemporaryFile("w") as batch:
        print(*(f"row -m cuda {row} -n 50 -w 5" for row in rows), sep="\n", file=batch, flush=True)
        common = [str(args.ucx / "bin/ucx_perftest"), "-p", free_port(), "-b", batch.name]
        settings = {**PEER_SETTINGS, **args.ours, **libraries_of(args.ucx)}
        printed = with_server(common, [*common, "-v", "-f", "127.0.0.1"], settings)
    if len(re.findall(r"^row,", printed, re.MULTILINE)) != len(rows):
        raise RunError(f"results are missing from: {printed}")
    print(f"All {len(rows)} tests of ucx_perftest have run with -m cuda.", file=sys.stderr)
    yield from ()


def main() -> None:
    """A missed target does not change the exit status, but a part that cannot run does."""
    parts = {it.__name__: it for it in (mpi, gpu, check)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferrolane", type=binary_file, help="the command, with its libucp")
    parser.add_argument("--ucx", type=ucx_wheel, required=True, help="UCX's unpacked wheel")
    parser.add_argument("--part", choices=parts, action="append", help="all, unless it is given")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--bind-to", default="core", help="what mpirun binds the ping-pong's ranks to"
    )
    parser.add_argument("--ping-pong", help="ping_pong.c already built, where there is no mpicc")
    args = parser.parse_args()
    args.cpus = sorted(os.sched_getaffinity(0))[-2:]
    args.ours = {
        "LD_PRELOAD": execute([str(args.ferrolane), "run", "printenv", "LD_PRELOAD"], {}).strip()
    }
    print("| Work | UCX, us | Ferrolane, us | Times UCX's speed | Target |\n|---|--:|--:|--:|---|")
    status = 0
    for part in args.part or parts:
        try:
            for name, theirs, ours, target in parts[part](args):
                verdict = (
                    f"{target}: {'met' if theirs / ours >= target else 'missed'}" if target else ""
                )
                print(
                    table_row([name, *map(shown, (theirs, ours, theirs / ours)), verdict]),
                    flush=True,
                )
        except RunError as error:
            print(f"{part}: {error}", file=sys.stderr)
            status = 1
    sys.exit(status)


if __name__ == "__main__":
    main()
