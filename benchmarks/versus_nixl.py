#!/usr/bin/env python3
"""Runs the same transfers through NIXL and `ferrolane.nixl`, and prints a Markdown table.

Both libraries work in the same two processes, on the same memory, through the same calls.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from measuring import KIB, MIB, PEER_SETTINGS

OURS, NIXL = "ferrolane.nixl", "nixl_cu13"
SETTINGS = PEER_SETTINGS | {"FERROLANE_NET_DEVICES": "lo"}
# A cache has this many blocks for each one that moves.
SPARSENESS = 4
INDEX_SETS = 16
WARM_UPS, LEAST_ITERATIONS = 2, 3
INITIATOR_SEED, TARGET_SEED = 1, 2

# The local and the remote indices of one transfer.
Move = tuple[Any, Any]


@dataclass(frozen=True)
class Row:
    """A shape of transfer."""

    name: str
    blocks: int
    size: int
    target: float | None = None
    layers: int = 1
    on_gpu: bool = True
    as_lists: bool = False


ROWS = [
    Row("4,096 x 32 KiB", 4096, 32 * KIB, target=100),
    Row("16,384 x 2 KiB", 16384, 2 * KIB, target=500),
    Row("one block of 8 B", 1, 8, target=1),
    Row("one block of 256 MiB", 1, 256 * MIB, target=0.97),
    Row("4,096 x 32 KiB in 32 tensors", 4096, 32 * KIB, layers=32),
    Row("16,384 x 2 KiB in 32 tensors", 16384, 2 * KIB, layers=32),
    Row("4,096 x 32 KiB, indices as lists", 4096, 32 * KIB, as_lists=True),
    Row("NumPy heap arrays, 4,096 x 4 KiB", 4096, 4 * KIB, target=3, on_gpu=False),
]


def noise(row: Row, seed: int) -> Any:
    """A whole cache, block by block. Both processes get the same bytes for a seed."""
    shape = (row.blocks * SPARSENESS, row.size)
    if not row.on_gpu:
        words = np.random.default_rng(seed).integers(1 << 63, size=shape[0] * row.size // 8)
        return words.view(np.uint8).reshape(shape)
    torch = importlib.import_module("torch")
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8, device="cuda")


def random_moves(row: Row) -> list[Move]:
    """Each picks the same blocks in every layer, of which no two are neighbours."""
    random = np.random.default_rng(0)
    picked = row.blocks // row.layers
    starts = np.arange(row.layers)[:, None] * picked * SPARSENESS

    def indices() -> Any:
        blocks = 2 * random.permutation(picked * SPARSENESS // 2)[:picked]
        return (starts + blocks).ravel().astype(np.int32)

    return [(indices(), indices()) for _ in range(INDEX_SETS)]


class Side:
    """One process's agents, and its cache for the current row."""

    def __init__(self, name: str, packages: list[str], uses_gpu: bool) -> None:
        if uses_gpu:
            # UCX needs a CUDA context before it starts.
            importlib.import_module("torch").zeros(1, device="cuda")
        self.agents = {}
        for package in packages:
            api = importlib.import_module(package)
            config = api.nixl_agent_config(enable_prog_thread=False)
            self.agents[package] = api.nixl_agent(name, config)
        self.layers: list[Any] = []
        # NIXL's peers keep stale registrations, so no address may come round again.
        self.retired: list[Any] = []

    def allocate(self, row: Row) -> tuple[dict[str, bytes], Any]:
        """Registers a new cache. Returns each agent's metadata, and the cache's descriptors."""
        self.row, self.retired = row, self.retired + self.layers
        parts = noise(row, 0).reshape(row.layers, -1, row.size)
        self.layers = [part.clone() if row.on_gpu else part.copy() for part in parts]
        bases = [it.data_ptr() if row.on_gpu else it.ctypes.data for it in self.layers]
        count = len(self.layers[0])
        self.memory = "VRAM" if row.on_gpu else "DRAM"
        for agent in self.agents.values():
            agent.register_memory([(base, count * row.size, 0, "") for base in bases], self.memory)
        descs = np.array([(base, row.size, 0, row.size, count) for base in bases], np.uint64)
        return {package: it.get_agent_metadata() for package, it in self.agents.items()}, descs

    def fill(self, seed: int) -> None:
        """Overwrites the cache, and waits until the GPU has."""
        parts = noise(self.row, seed).reshape(self.row.layers, -1, self.row.size)
        for layer, part in zip(self.layers, parts, strict=True):
            layer[:] = part
        if self.row.on_gpu:
            importlib.import_module("torch").cuda.synchronize()

    def holds(self, seed: int, source_seed: int, moves: list[Move]) -> bool:
        """Whether the cache is its own noise, after these (to, from) moves from the source's."""
        expected, source = noise(self.row, seed), noise(self.row, source_seed)
        for to, origin in moves:
            expected[to.astype(np.int64)] = source[origin.astype(np.int64)]
        parts = expected.reshape(self.row.layers, -1, self.row.size)
        return all(bool((a == b).all()) for a, b in zip(self.layers, parts, strict=True))


def serve(pipe: Connection, packages: list[str], uses_gpu: bool) -> None:
    """The target. Without a progress thread, NIXL needs it to poll."""
    side = Side("target", packages, uses_gpu)
    while True:
        call, arguments = pipe.recv()
        if call == "poll":
            pipe.send(None)
            while not pipe.poll():
                for _ in range(1000):
                    side.agents[arguments[0]].get_new_notifs()
        else:
            pipe.send(getattr(side, call)(*arguments))


def time_transfers(
    agent: Any, make: Callable[[Any, Any], Any], moves: list[Move], seconds: float
) -> tuple[float, int]:
    """The median microseconds from making a request to its completion, and how many were made."""
    times: list[int] = []
    started = 0.0
    while len(times) < WARM_UPS + LEAST_ITERATIONS or time.monotonic() < started + seconds:
        if len(times) == WARM_UPS:
            started = time.monotonic()
        local, remote = moves[len(times) % len(moves)]
        before = time.perf_counter_ns()
        handle = make(local, remote)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        times.append(time.perf_counter_ns() - before)
        if state != "DONE":
            raise RuntimeError(f"a transfer ended as {state}")
        agent.release_xfer_handle(handle)
    return statistics.median(times[WARM_UPS:]) / 1000, len(times)


class Initiator:
    """This process, and its way to the target."""

    def __init__(self, packages: list[str], uses_gpu: bool, seconds: float) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.target = spawn.Process(target=serve, args=(theirs, packages, uses_gpu), daemon=True)
        self.target.start()
        theirs.close()
        self.side, self.seconds = Side("initiator", packages, uses_gpu), seconds

    def ask(self, call: str, *arguments: object) -> Any:
        """Has the target make a call of its `Side`."""
        self.pipe.send((call, arguments))
        return self.pipe.recv()

    def measure(self, row: Row) -> dict[tuple[str, str], float]:
        """Microseconds, by package and operation."""
        (_, ours), (metadata, theirs) = self.side.allocate(row), self.ask("allocate", row)
        figures = {}
        for package, agent in self.side.agents.items():
            peer = agent.add_remote_agent(metadata[package])
            local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", ours, self.side.memory)
            remote = agent.prep_xfer_dlist(peer, theirs, self.side.memory)
            for operation in ("WRITE", "READ"):
                figures[package, operation] = self.run(row, package, operation, (local, remote))
        return figures

    def run(self, row: Row, package: str, operation: str, lists: tuple[Any, Any]) -> float:
        """Times one library in one direction, and checks every byte of both caches."""
        agent, moves = self.side.agents[package], random_moves(row)

        def make(local: Any, remote: Any) -> Any:
            return agent.make_prepped_xfer(operation, lists[0], local, lists[1], remote)

        self.side.fill(INITIATOR_SEED)
        self.ask("fill", TARGET_SEED)
        self.ask("poll", package)
        given = [(a.tolist(), b.tolist()) for a, b in moves] if row.as_lists else moves
        median, count = time_transfers(agent, make, given, self.seconds)

        # Earlier transfers wrote the same places as the last round did.
        made = [moves[n % len(moves)] for n in range(max(count - len(moves), 0), count)]
        reads, writes = (made, []) if operation == "READ" else ([], [it[::-1] for it in made])
        if not (
            self.ask("holds", TARGET_SEED, INITIATOR_SEED, writes)
            and self.side.holds(INITIATOR_SEED, TARGET_SEED, reads)
        ):
            raise RuntimeError(f"{package} left wrong bytes: {operation}, {row.name}")
        return median


def idle_percent(package: str) -> float:
    """The share of a core that this process uses with one more agent, of the default config."""
    agent = importlib.import_module(package).nixl_agent("idle")
    time.sleep(0.1)
    cpu, wall = time.process_time(), time.monotonic()
    time.sleep(1)
    share = (time.process_time() - cpu) / (time.monotonic() - wall)
    del agent
    return 100 * share


def print_row(row: Row, figures: dict[tuple[str, str], float]) -> None:
    """One line for each direction."""
    for operation in ("WRITE", "READ"):
        ours, theirs = figures[OURS, operation], figures.get((NIXL, operation))
        cells = [f"{row.name}, {operation.lower()}", f"{ours:,.1f} us", "", "", ""]
        if theirs is not None:
            cells[2:4] = f"{theirs:,.1f} us", f"{theirs / ours:,.2f}"
        if theirs is not None and row.target is not None:
            cells[4] = f"{row.target:g}: {'met' if theirs / ours >= row.target else 'missed'}"
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    """Measures the rows that the arguments pick."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["host", "gpu", "all"], default="all")
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    parser.add_argument("--seconds", type=float, default=0.25, help="timed, for each figure")
    parser.add_argument("--without-nixl", action="store_true", help="measure only Ferrolane")
    options = parser.parse_args()
    rows = [
        row
        for row in ROWS
        if options.part in ("all", "gpu" if row.on_gpu else "host")
        and options.only.strip().lower() in row.name.lower()
    ]
    if not rows:
        parser.error("no row matches")
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    packages = [OURS] if options.without_nixl else [OURS, NIXL]

    initiator = Initiator(packages, any(row.on_gpu for row in rows), options.seconds)
    print("| Work | Ferrolane | NIXL | Times as fast | Target |\n|---|--:|--:|--:|---|")
    for row in rows:
        print_row(row, initiator.measure(row))
    print("\nAn idle agent, in percent of a core:")
    for package in packages:
        print(f"- {package}: {idle_percent(package):.2f}")
    sys.stdout.flush()
    initiator.target.kill()
    # NIXL 1.5.2 can crash while the process exits.
    os._exit(0)


if __name__ == "__main__":
    main()
