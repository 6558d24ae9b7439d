#!/usr/bin/env python3
"""Measure transposes beside Open MPI and a plain device copy, and print a Markdown table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
# What is measured, our figure, the one that it is held against, and the target for their ratio.
Line = tuple[str, float, float, float | None]

# Open MPI is credited with the faster of its defaults and of its own shared memory, tuned.
MPI_SETTINGS = [
    {},
    {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl_vader_max_send_size": "262144",
        "OMPI_MCA_btl_sm_max_send_size": "262144",
    },
]


def rows(command: list[str], settings: dict[str, str] | None = None) -> list[Row]:
    """Run a command that prints JSON lines, each of which must be verified."""
    environment = {**os.environ, **(settings or {})}
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment, timeout=120, check=True)
    found = [json.loads(line) for line in done.stdout.splitlines()]
    if not found or not all(row["verified"] for row in found):
        sys.exit(f"{command} gave {found}")
    return found


def median(rounds: list[list[Row]], key: str = "gb_s", **wanted: str) -> float:
    """The median of one figure over the rows that match."""
    matching = (row for found in rounds for row in found if wanted.items() <= row.items())
    return float(statistics.median(row[key] for row in matching))


def host(args: argparse.Namespace) -> Iterator[Line]:
    """256^3 doubles. One mpirun binds both programs alike."""
    mpirun = ["mpirun", "-n", "2", "--bind-to", "core"]
    perf = [*mpirun, args.ferrolane, "perf", "-t", "transpose", "-m", "host", "--json"]
    both = ["--workspace", "auto,explicit"]
    direct, turned, in_place, heap = [], [], [], []
    peers: list[list[list[Row]]] = [[] for _ in MPI_SETTINGS]
    with tempfile.TemporaryDirectory() as folder:
        peer = args.alltoallw or f"{folder}/alltoallw"
        if not args.alltoallw:
            source = Path(__file__).with_name("alltoallw.c")
            subprocess.run(["mpicc", "-O2", source, "-o", peer], check=True)
        for _ in range(args.rounds):
            direct.append(rows([*perf, *both]))
            for settings, results in zip(MPI_SETTINGS, peers, strict=True):
                results.append(rows([*mpirun, peer, "256", "256", "256", "15"], settings))
            turned.append(rows([*perf, "--layout", "contiguous"]))
            in_place.append(rows([*perf, *both, "--in-place"]))
            heap.append(rows([*perf, "--alloc", "malloc"]))
    mpi = max(map(median, peers))
    yield "host, against `MPI_Alltoallw`", median(direct, workspace="auto"), mpi, 1.5
    yield "host, axis-contiguous, against the same", median(turned), mpi, None
    yield "host, heap memory, against the same", median(heap), mpi, None
    yield from workspaces("host", direct)
    yield from workspaces("host, in place", in_place)


def gpu(args: argparse.Namespace) -> Iterator[Line]:
    """1024^3 floats. The copy is of as many bytes as both ranks move."""
    perf = [args.ferrolane, "perf", "-t", "transpose", "-m", "cuda", "--json", "--ranks", "2"]
    perf += ["--grid", "1024,1024,1024", "--workspace", "auto,explicit"]
    direct = [rows([*perf, "--layout", "default,contiguous", "--baseline"])]
    copy = median(direct, "baseline_gb_s")
    for layout in ("default", "contiguous"):
        ours = median(direct, layout=layout, workspace="auto")
        yield f"GPU, {layout} layout, against a device copy", ours, copy, 0.6
    yield from workspaces("GPU", direct)
    yield from workspaces("GPU, in place", [rows([*perf, "--in-place"])])


def workspaces(name: str, rounds: list[list[Row]]) -> Iterator[Line]:
    """Only a transpose in place really uses its workspace."""
    auto, own = (median(rounds, workspace=kind, layout="default") for kind in ("auto", "explicit"))
    yield f"{name}, `Auto` against explicit", auto, own, 0.95


def main() -> None:
    """Print each line as it is measured. A missed target does not change the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferrolane", help="the release build of the command")
    parser.add_argument("--part", choices=["host", "gpu", "all"], default="all")
    parser.add_argument("--rounds", type=int, default=3, help="of each host figure")
    parser.add_argument("--alltoallw", help="alltoallw.c already built, where there is no mpicc")
    args = parser.parse_args()
    print("| X to Y, 2 ranks | GB/s | Against, GB/s | Ratio | Target |\n|---|--:|--:|--:|---|")
    for part in (host, gpu):
        for name, ours, other, target in part(args) if args.part in (part.__name__, "all") else ():
            verdict = target and f"{target}: {'met' if ours / other >= target else 'missed'}"
            figures = f"{ours:.1f} | {other:.1f} | {ours / other:.2f}"
            print(f"| {name} | {figures} | {verdict or ''} |", flush=True)


if __name__ == "__main__":
    main()
