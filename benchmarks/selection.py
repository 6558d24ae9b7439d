#!/usr/bin/env python3
"""Measures the path that selection picks, beside the others and beside its predicted time."""

import argparse
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import measuring
from measuring import KIB, MIB, Shape, shown, table_row

SIZES = (8, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 8 * MIB)
TOLERANCE = 1.15
# Selection minimises the time of one operation, so each test has one in flight.
FORCED = {
    ("put_bw", "get_lat"): ("direct", "mapped", "peer_copy", "message", "staged"),
    ("tag_lat",): ("inline", "copied", "rndv_get", "rndv_map", "rndv_put", "rndv_staged"),
}
AUTO = "auto"
# The operation of `explain` that each test times.
OPERATIONS = {"put_bw": "put", "get_lat": "get", "tag_lat": "send"}
PREDICTION_TOLERANCE = 0.3


@dataclass(frozen=True)
class Memories:
    """A pair of buffers, and the transports that may carry bytes between them."""

    name: str
    memory: str
    alloc: str = "library"
    transports: str = "all"


MEMORIES = [
    Memories("host", "host"),
    Memories("heap", "host", "malloc"),
    Memories("host_tcp", "host", transports="tcp"),
    Memories("cuda", "cuda"),
    Memories("host_to_cuda", "host,cuda"),
    Memories("cuda_to_host", "cuda,host"),
    Memories("heap_to_cuda", "host,cuda", "malloc"),
    Memories("cuda_to_heap", "cuda,host", "malloc"),
]


class Survey:
    """What each path took for each shape, between one pair of buffers."""

    def __init__(self, memories: Memories, cpus: list[int], options: argparse.Namespace) -> None:
        self.memories, self.cpus, self.options = memories, cpus, options
        # By shape, then by the setting and the path that it gave.
        self.times: dict[Shape, dict[tuple[str, str], list[float]]]
        self.times = defaultdict(lambda: defaultdict(list))
        self.predicted_us: dict[Shape, float] = {}

    def predict(self, shapes: list[Shape]) -> None:
        """Asks `explain` how long each shape will take."""
        it = self.memories
        command = [str(self.options.ferrolane), "explain", "--json", "-m", it.memory]
        settings = {"FERROLANE_TLS": it.transports, "FERROLANE_PROTO": AUTO}
        paths = json.loads(measuring.execute([*command, "--alloc", it.alloc], settings))["paths"]
        for shape in shapes:
            segments = next(
                path["predicted"]
                for path in paths
                if path["op"] == OPERATIONS[shape.test] and path["from"] <= shape.size <= path["to"]
            )
            line = [segment for segment in segments if segment["from"] <= shape.size][-1]
            self.predicted_us[shape] = (line["latency_ns"] + shape.size / line["gb_s"]) / 1e3

    def force(self, setting: str, shapes: list[Shape]) -> None:
        """Measures under a protocol or over `cma` alone, and keeps the rows that took it."""
        it, is_transport = self.memories, setting == "cma"
        options = ["-m", it.memory, "--alloc", it.alloc, "--seconds", str(self.options.seconds)]
        settings = {
            "FERROLANE_TLS": setting if is_transport else it.transports,
            "FERROLANE_PROTO": AUTO if is_transport else setting,
        }
        results = measuring.run_ferrolane(self.options.ferrolane, shapes, options, settings)
        for shape, result in results.items():
            path = f"{result['transport']}, {result['protocol']}"
            if setting in (AUTO, result["protocol"], result["transport"]):
                self.times[shape][setting, path].append(result["p50_us"])

    def picked_and_best(self, shape: Shape) -> tuple[tuple[float, str, str], ...]:
        """The median time, setting and path of selection's pick, and of the best other path."""
        runs = [(statistics.median(times), *key) for key, times in self.times[shape].items()]
        picked = max(it for it in runs if it[1] == AUTO)
        return picked, min((it for it in runs if it[2] != picked[2]), default=picked)

    def excess(self, shape: Shape) -> float:
        """The pick's time, in times the best other path's."""
        picked, best = self.picked_and_best(shape)
        return picked[0] / best[0]

    def prediction(self, shape: Shape) -> float:
        """The pick's predicted time, in times its measured one."""
        return self.predicted_us[shape] / self.picked_and_best(shape)[0][0]

    def run(self) -> None:
        """Times the picks in each round. Other paths get one round, and more where they win."""
        # The commands inherit this thread's CPUs, and have copy threads as a user's would.
        os.sched_setaffinity(0, self.cpus)
        every_shape = [Shape(test, size) for test in OPERATIONS for size in SIZES]
        self.predict(every_shape)
        for _ in range(self.options.rounds):
            self.force(AUTO, every_shape)
        for tests, protocols in FORCED.items():
            over_cma = ("cma",) if self.memories == MEMORIES[0] else ()
            for setting in protocols + over_cma:
                self.force(setting, [Shape(test, size) for test in tests for size in SIZES])
        for _ in range(self.options.rounds - 1):
            doubts = defaultdict(list)
            for shape in [it for it in self.times if self.excess(it) > TOLERANCE]:
                for _, setting, _ in self.picked_and_best(shape):
                    doubts[setting].append(shape)
            for setting, shapes in doubts.items():
                self.force(setting, shapes)


def ratio_table(
    surveys: list[Survey], ratio: Callable[[Survey, Shape], float], tolerance: float
) -> tuple[str, list[bool]]:
    """A table with the misses in bold, and which ratios are within `tolerance` of 1."""
    lines = [table_row(["Memory", "Test", *map(measuring.size_text, SIZES)])]
    lines.append("|---|---|" + "--:|" * len(SIZES))
    hits = []
    for survey in surveys:
        for test in OPERATIONS:
            cells = []
            for value in (ratio(survey, Shape(test, size)) for size in SIZES):
                hits.append(abs(value - 1) <= tolerance)
                cells.append(f"{value:.2f}" if hits[-1] else f"**{value:.2f}**")
            lines.append(table_row([survey.memories.name, test, *cells]))
    return "\n".join(lines), hits


def print_predictions(surveys: list[Survey], is_brief: bool) -> None:
    """How near `explain` comes to `perf`."""
    table, hits = ratio_table(surveys, Survey.prediction, PREDICTION_TOLERANCE)
    if not is_brief:
        print(f"\nThe predicted time, in times the measured one:\n\n{table}")
    share = f"{sum(hits)} of {len(hits)} predictions ({sum(hits) / len(hits):.0%})"
    print(f"\n{share} are within {PREDICTION_TOLERANCE:.0%} of the measured time.")


def print_report(surveys: list[Survey], shows_all: bool, is_brief: bool) -> None:
    """The ratios, and then the paths behind those that miss."""
    table, hits = ratio_table(surveys, lambda it, shape: max(it.excess(shape), 1), TOLERANCE - 1)
    if not is_brief:
        print(table, end="\n\n")
    share = f"{sum(hits)} of {len(hits)} choices"
    print(f"{share} take at most {TOLERANCE - 1:.0%} longer than the best path.")
    if all(hits) and not shows_all:
        return
    print("\n| Memory | Test | Size | Microseconds by path, selection's first |\n|---|---|--:|---|")
    for survey in surveys:
        for shape, paths in survey.times.items():
            if shows_all or survey.excess(shape) > TOLERANCE:
                picked = {path for setting, path in paths if setting == AUTO}
                times = (
                    f"{path}: {shown(statistics.median(it))}"
                    for (setting, path), it in paths.items()
                    if setting == AUTO or path not in picked
                )
                print(table_row([survey.memories.name, shape.test, str(shape), "; ".join(times)]))


def main() -> None:
    """Surveys the memories that the arguments pick."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferrolane", type=measuring.binary_file, help="a release build")
    parser.add_argument("--memories", nargs="+", choices=[it.name for it in MEMORIES])
    parser.add_argument("--seconds", type=float, default=0.01, help="timed, for each figure")
    parser.add_argument("--rounds", type=int, default=3, help="for the picks and their rivals")
    parser.add_argument("--all", action="store_true", help="print every path's time, to fit costs")
    parser.add_argument("--brief", action="store_true", help="print only the counts and the misses")
    options, cpus = parser.parse_args(), sorted(os.sched_getaffinity(0))
    # The GPU's surveys take turns, and so do the others. With CPUs to spare, both run at once.
    batches: dict[int, list[Survey]] = defaultdict(list)
    for it in MEMORIES:
        batch = int(it.memory == "host" and len(cpus) >= 16)
        if it.name in (options.memories or [it.name]):
            batches[batch].append(Survey(it, cpus[8 * batch :][:8], options))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda batch: [survey.run() for survey in batch], batches.values()))
    surveys = [survey for batch in batches.values() for survey in batch]
    print_report(surveys, options.all, options.brief)
    print_predictions(surveys, options.brief)


if __name__ == "__main__":
    try:
        main()
    except measuring.RunError as error:
        sys.exit(f"error: {error}")
