#!/usr/bin/env python3
"""Measures Ferrolane, UCX, NIXL and a plain copy in turn, and writes tables of ratios and plots."""

import argparse
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

import measuring
from measuring import KIB, MIB, RunError, Shape
from side_by_side_report import COPY, NIXL, OURS, UCX, Row, write_report

SMALL = (8, 256, 4 * KIB, 32 * KIB, 256 * KIB, MIB)
LARGE = (16 * MIB, 256 * MIB)
WINDOW = 32
# Blocks and their size: paged KV caches, and then those of SGLang and of DeepSeek's MLA.
LISTS = ((16_384, 2 * KIB), (4096, 4 * KIB), (4096, 32 * KIB), (1024, 256 * KIB))
MODEL_LISTS = ((262_144, 512), (3904, 72 * KIB), (249_856, 1152))
# A row that starts with this many times the best peer's speed is measured only once.
CLEAR_LEAD = 1.5


@dataclass(frozen=True)
class Route:
    """A pair of memories, and what may carry bytes between them."""

    name: str
    memory: str
    transports: str
    # A guess at UCX's time for each operation and its GB/s, which sizes its first round.
    pace: tuple[float, float]
    alloc: str = "library"

    def shapes(self) -> list[Shape]:
        """Everything that is measured on it."""
        streams = ("put_bw", "get_bw", "tag_bw", "am_bw")
        # In ucx_perftest's ping-pong both sides have both memories, which is another job.
        singles = ("get_lat", *(() if "," in self.memory else ("put_lat", "tag_lat", "am_lat")))
        is_quick = self.name == "cuda_ipc"
        lists = LISTS + MODEL_LISTS if is_quick else LISTS
        return [
            *(Shape(test, size, WINDOW) for test in streams for size in SMALL),
            *(Shape(test, size, WINDOW if is_quick else 2) for test in streams for size in LARGE),
            *(Shape(test, size) for test in singles for size in SMALL),
            *(Shape(test, size, 1, n) for test in ("list_put", "list_get") for n, size in lists),
        ]

    def peer_settings(self) -> dict[str, str]:
        """The same choice for UCX, also under NIXL."""
        settings = {"UCX_TLS": self.transports}
        if self.alloc == "malloc":
            # ucx_perftest never writes its sources, which would all be the kernel's one zero page.
            settings |= {"UCX_ALLOC_PRIO": "heap", "MALLOC_PERTURB_": "1"}
        return settings


ROUTES = [
    Route("shm", "host", "sm", (0.15, 12)),
    Route("cma", "host", "sm", (0.3, 6), alloc="malloc"),
    Route("tcp", "host", "tcp", (6, 2)),
    Route("cuda_ipc", "cuda", "sm,cuda", (20, 1000)),
    Route("host_to_cuda", "host,cuda", "sm,cuda", (10, 2)),
    Route("cuda_to_host", "cuda,host", "sm,cuda", (10, 2)),
    Route("cuda_tcp", "cuda", "tcp,cuda_copy", (80, 0.3)),
]


class Comparison:
    """One route's measurements, all on the same two CPUs."""

    def __init__(self, route: Route, cpus: list[int], options: argparse.Namespace) -> None:
        self.route, self.cpus, self.options = route, cpus, options
        self.shapes = [it for it in route.shapes() if it.test in (options.tests or [it.test])]
        self.times: dict[Shape, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.paths: dict[Shape, str] = {}
        self.has_failed = False

    def ferrolane(self, shapes: list[Shape]) -> dict[Shape, float]:
        """Its first round on a route without a network also times the plain copy."""
        route = self.route
        options = ["-m", route.memory, "--alloc", route.alloc, "--reuse"]
        options += ["-c", ",".join(map(str, self.cpus)), "--seconds", str(self.options.seconds)]
        options += ["--baseline"] if not self.paths and "tcp" not in route.transports else []
        settings = {"FERROLANE_TLS": route.transports}
        results = measuring.run_ferrolane(self.options.ferrolane, shapes, options, settings)
        for shape, it in results.items():
            self.paths[shape] = f"{it['transport']}, {it['protocol']}"
            if "baseline_us" in it:
                self.times[shape][COPY].append(it["baseline_us"])
        return {shape: it["mean_us"] for shape, it in results.items()}

    def ucx(self, shapes: list[Shape]) -> dict[Shape, float]:
        """It has no test of lists."""

        def iterations(shape: Shape) -> int:
            guess = self.route.pace[0] + shape.size / self.route.pace[1] / 1e3
            pace_us = (self.times[shape].get(UCX) or [guess])[-1]
            return max(int(self.options.seconds * 1e6 / pace_us), 2)

        counts = {shape: iterations(shape) for shape in shapes if shape.blocks == 1}
        if not counts or not self.options.ucx:
            return {}
        route, settings = self.route, self.route.peer_settings()
        if route.memory == "host":
            settings["UCX_MODULES"] = "^cuda"
        options = ["-m", route.memory]
        if self.options.delivered and route.memory.endswith("host"):
            options.append("-y")
        elif self.options.delivered:
            # The copy of `-y` is the CPU's, so only a rendezvous reaches a GPU.
            settings["UCX_RNDV_THRESH"] = "0"
        times = measuring.run_ucx(self.options.ucx, counts, options, self.cpus, settings)
        if route.name == "shm":
            # Without cma, UCX is quicker at some sizes and slower at others.
            settings["UCX_TLS"] = "mm"
            others = measuring.run_ucx(self.options.ucx, counts, options, self.cpus, settings)
            times = {shape: min(times[shape], others[shape]) for shape in times}
        return times

    def nixl(self, shapes: list[Shape]) -> dict[Shape, float]:
        """It has put and get only."""
        shapes = [it for it in shapes if it.test.startswith(("put_bw", "get", "list"))]
        # It runs on UCX, whose own tool stands for it at the size that takes seconds.
        shapes = [it for it in shapes if it.size < LARGE[-1] or self.route.name == "cuda_ipc"]
        if not shapes or not self.options.nixl:
            return {}
        order = {"memory": self.route.memory, "cpus": self.cpus, "seconds": self.options.seconds}
        order["shapes"] = [astuple(it) for it in shapes]
        command = [sys.executable, str(Path(__file__).with_name("nixl_perf.py")), json.dumps(order)]
        settings = measuring.PEER_SETTINGS | self.route.peer_settings()
        # It demands a transport that reports a peer's failure, as shared memory does not in UCX.
        settings["UCX_TLS"] += ",tcp"
        if self.route.memory == "host":
            # Where it sees a GPU, it refuses to start without a transport for one.
            settings["UCX_TLS"] += ",cuda_copy"
        elif self.route.name != "cuda_ipc":
            # With these lists it finds no protocol for a GPU that it cannot map.
            settings["NIXL_UCX_SGL_ENABLE"] = "0"
        output = measuring.execute(command, settings | {"PYTHONPATH": str(self.options.nixl)})
        return dict(zip(shapes, json.loads(output.splitlines()[-1]), strict=True))

    def row(self, shape: Shape) -> Row:
        """The medians so far."""
        medians = {tool: statistics.median(its) for tool, its in self.times[shape].items()}
        return Row(self.route.name, shape, self.paths[shape], len(self.times[shape][OURS]), medians)

    def run_round(self) -> None:
        """Gives each tool a turn on the rows that are still open."""
        shapes, is_first = self.shapes, not self.paths
        tools: dict[str, Callable[[list[Shape]], dict[Shape, float]]]
        tools = {OURS: self.ferrolane, UCX: self.ucx, NIXL: self.nixl}
        for name, tool in tools.items() if shapes else ():
            start = time.monotonic()
            try:
                for shape, time_us in tool(shapes).items():
                    self.times[shape][name].append(time_us)
                outcome = f"{time.monotonic() - start:.0f} s"
            except RunError as error:
                self.has_failed, outcome = True, f"failed: {error}"
            sys.stderr.write(f"{self.route.name}, {len(shapes)} rows, {name}: {outcome}\n")
        if is_first and not self.has_failed:
            self.shapes = [it for it in shapes if (self.row(it).ratio() or CLEAR_LEAD) < CLEAR_LEAD]


def run_rounds(comparisons: list[Comparison], rounds: int, deadline: float) -> None:
    """Runs comparisons that cannot overlap."""
    for index in range(rounds):
        for comparison in comparisons:
            if index == 0 or time.monotonic() < deadline:
                comparison.run_round()


def arguments() -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferrolane", type=measuring.binary_file, help="a release build")
    parser.add_argument("--ucx", type=measuring.ucx_wheel, help="the unpacked libucx-cu13 wheel")
    parser.add_argument("--nixl", type=Path, help="the unpacked nixl-cu13 wheel")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the report")
    parser.add_argument("--routes", nargs="+", choices=[it.name for it in ROUTES])
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--tests", nargs="+", choices=[*measuring.UCX_TESTS, "list_put", "list_get"])
    which.add_argument(
        "--delivered",
        action="store_true",
        help="only active messages, whose data UCX too must bring to the receiver's memory",
    )
    parser.add_argument("--seconds", type=float, default=0.05, help="timed, for each figure")
    parser.add_argument("--rounds", type=int, default=5, help="for the rows that are close")
    parser.add_argument("--limit", type=float, default=600, help="seconds; no repeat starts later")
    options = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2 or options.rounds < 1:
        parser.error("this needs two CPUs and at least one round")
    if options.delivered:
        options.tests = ["am_bw", "am_lat"]
    return options


def main() -> int:
    """Exits with 1 if a run failed. A lost row shows in the report only."""
    options, cpus = arguments(), sorted(os.sched_getaffinity(0))
    options.out.mkdir(parents=True, exist_ok=True)
    # The GPU's routes take turns. With CPUs to spare, each of the others runs beside them.
    batches: dict[int, list[Comparison]] = defaultdict(list)
    for at, route in enumerate(ROUTES):
        batch = at + 1 if route.memory == "host" and len(cpus) >= 16 else 0
        if route.name in (options.routes or [route.name]):
            batches[batch].append(Comparison(route, cpus[: len(cpus) - 4 * batch][-2:], options))
    deadline = time.monotonic() + options.limit
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda batch: run_rounds(batch, options.rounds, deadline), batches.values()))
    comparisons = [comparison for batch in batches.values() for comparison in batch]
    title = "Side by side" + (", with UCX made to deliver the data" if options.delivered else "")
    write_report([it.row(shape) for it in comparisons for shape in it.paths], options.out, title)
    return int(any(it.has_failed for it in comparisons))


if __name__ == "__main__":
    sys.exit(main())
