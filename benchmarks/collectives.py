#!/usr/bin/env python3
"""Measure `all_reduce` through torch.distributed beside Gloo and Open MPI, as a Markdown table.

A call is timed from a barrier to its synchronized result, and counts with its slowest rank.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from measuring import MIB, TIMEOUT_S, RunError, execute, shown, size_text, table_row
from torch import distributed

import ferrolane.torch  # noqa: F401

# The bytes, and how often they are reduced.
CALLS = {8: 300, MIB: 100, 64 * MIB: 7}
WARM_UP = 2
TCP = {
    "FERROLANE_TLS": "tcp",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


@dataclass(frozen=True)
class Row:
    name: str
    device: str
    ranks: int
    # In times Gloo's speed, for each size.
    targets: tuple[float, ...]
    settings: dict[str, str] = field(default_factory=dict)


ROWS = {
    "gpu": [Row(f"GPU tensors, {it} ranks on one GPU", "cuda", it, (5, 5, 80)) for it in (2, 4)],
    "host": [Row("CPU tensors, 4 ranks", "cpu", 4, (8, 4, 3))],
    "tcp": [Row("CPU tensors, 4 ranks over `tcp`", "cpu", 4, (1.5, 1.2, 1.2), TCP)],
}


def measure(group: Any, data: torch.Tensor, calls: int) -> float:
    """The median microseconds. Both backends start from Ferrolane's barrier, which is tighter."""
    size, times = distributed.get_world_size(), []
    synchronize = torch.cuda.synchronize if data.is_cuda else lambda: None
    distributed.all_reduce(data.fill_(distributed.get_rank() + 1), group=group)
    if not data.sub_(size * (size + 1) // 2).eq(0).all():
        raise RunError("the sum is wrong")
    for _ in range(WARM_UP + calls):
        distributed.barrier()
        started = time.perf_counter()
        distributed.all_reduce(data, group=group)
        synchronize()
        times.append(time.perf_counter() - started)
    distributed.all_reduce(slowest := torch.tensor(times[WARM_UP:]), distributed.ReduceOp.MAX)
    return float(slowest.median()) * 1e6


def play(rank: int, row: Row, calls: dict[int, int], store: str, results: Any) -> None:
    os.environ.update(row.settings, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    distributed.init_process_group("ferrolane", f"file://{store}", rank=rank, world_size=row.ranks)
    gloo = distributed.new_group(backend="gloo")
    for size, count in calls.items():
        data = torch.empty(size // 4, device=row.device)
        times = [measure(group, data, count) for group in (None, gloo)]
        if rank == 0:
            results.put(times)
    distributed.destroy_process_group()


def in_pytorch(row: Row, calls: dict[int, int], folder: str) -> list[list[float]]:
    """Ferrolane's and Gloo's time for each size."""
    processes = multiprocessing.get_context("fork")
    results, store = processes.SimpleQueue(), f"{tempfile.mkdtemp(dir=folder)}/store"
    ranks = [
        processes.Process(target=play, args=(rank, row, calls, store, results), daemon=True)
        for rank in range(row.ranks)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(TIMEOUT_S)
        if rank.exitcode != 0:
            raise RunError(f"a rank of '{row.name}' has failed")
    return [results.get() for _ in calls]


def in_mpi(row: Row, calls: dict[int, int], folder: str) -> list[float | None]:
    if row.device != "cpu":
        return [None] * len(calls)
    source, program = str(Path(__file__).with_name("allreduce.c")), f"{folder}/allreduce"
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(row.ranks)]
    sizes = [f"{size}:{count}" for size, count in calls.items()]
    try:
        execute(["mpicc", "-O2", "-Wall", "-Werror", source, "-o", program], {})
        output = execute([*mpirun, "--bind-to", "none", program, *sizes], row.settings)
    except RunError as error:
        print(f"Open MPI is left out: {error}", file=sys.stderr)
        return [None] * len(calls)
    return [float(line) for line in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    calls = {8: 1, 64: 1, MIB: 1} if options.quick else CALLS
    heads = ["`all_reduce`", "Size", "Ferrolane, us", "Gloo, us", "Open MPI, us", "Times Gloo"]
    print(table_row([*heads, "Target"]), "|---|" + "--:|" * len(heads), sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for row in (row for part in options.part for row in ROWS[part]):
            times = in_pytorch(row, calls, folder), in_mpi(row, calls, folder)
            for size, (ours, gloo), mpi, target in zip(calls, *times, row.targets, strict=True):
                figures = map(shown, (ours, gloo, mpi, gloo / ours))
                verdict = f"{target}: {'met' if gloo / ours >= target else 'missed'}"
                print(table_row([row.name, size_text(size), *figures, verdict]), flush=True)


if __name__ == "__main__":
    main()
