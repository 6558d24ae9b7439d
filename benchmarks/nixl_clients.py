#!/usr/bin/env python3
"""Makes the calls of NIXL's clients through NIXL and `ferrolane.nixl`, and prints a Markdown table.

The libraries take turns, in the same processes and on the same memory.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from measuring import KIB
from versus_nixl import NIXL, OURS, SETTINGS, SPARSENESS

TENSORS, TENSOR_SIZE = 2450, 4 * KIB
FILE_BLOCKS, FILE_BLOCK_SIZE = 4096, 32 * KIB
NOTE = b"UUID"


@dataclass(frozen=True)
class Cycle:
    """Ray's way to hand tensors over. It registers and deregisters them one to a call."""

    name: str
    on_gpu: bool
    per_call: int
    target: float | None


CYCLES = [
    Cycle("Ray's cycle, host tensors", False, 1, 2),
    Cycle("the same, registered in one call", False, TENSORS, None),
    Cycle("Ray's cycle, GPU tensors", True, 1, 10),
    Cycle("the same, registered in one call", True, TENSORS, None),
]


def make_agent(package: str, name: str, backend: str) -> Any:
    """An agent with no progress thread, which is NIXL's best setting."""
    api = importlib.import_module(package)
    return api.nixl_agent(name, api.nixl_agent_config(enable_prog_thread=False, backends=[backend]))


def finish(agent: Any, handle: Any) -> None:
    """Posts a transfer, waits for it and releases it."""
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    if state != "DONE":
        raise RuntimeError(f"a transfer ended as {state}")
    agent.release_xfer_handle(handle)


class Actor:
    """One process's agents and tensors."""

    def __init__(self, name: str, packages: list[str], cycle: Cycle) -> None:
        self.cycle, self.memory = cycle, "cuda" if cycle.on_gpu else "cpu"
        self.tensors: list[Any]
        if cycle.on_gpu:
            torch = importlib.import_module("torch")
            shape = {"size": (TENSOR_SIZE,), "dtype": torch.uint8, "device": "cuda"}
            self.tensors = [torch.zeros(**shape) for _ in range(TENSORS)]
            self.rows = [(it.data_ptr(), TENSOR_SIZE, 0) for it in self.tensors]
        else:
            self.tensors = [np.zeros(TENSOR_SIZE, np.uint8) for _ in range(TENSORS)]
            self.rows = [(it.ctypes.data, TENSOR_SIZE, 0) for it in self.tensors]
        self.agents = {package: make_agent(package, name, "UCX") for package in packages}
        self.registered: list[Any] = []

    def fill(self, seed: int) -> None:
        """Gives each tensor a value of its own, and waits until the GPU has."""
        for number, tensor in enumerate(self.tensors):
            tensor[:] = (seed + number) % 251
        if self.cycle.on_gpu:
            importlib.import_module("torch").cuda.synchronize()

    def holds(self, seed: int) -> bool:
        """Whether the tensors are as `fill` leaves them."""
        stack = importlib.import_module("torch").stack if self.cycle.on_gpu else np.stack
        whole: Any = stack(self.tensors)
        expected = (seed + np.arange(TENSORS)[:, None]) % 251
        return bool(((whole.cpu().numpy() if self.cycle.on_gpu else whole) == expected).all())

    def register(self, package: str) -> Any:
        """Registers the tensors, and gives their descriptors."""
        agent, step = self.agents[package], self.cycle.per_call
        rows = [(*row, "") for row in self.rows]
        self.registered = [
            agent.register_memory(rows[at : at + step], mem_type=self.memory)
            for at in range(0, TENSORS, step)
        ]
        return agent.get_xfer_descs(self.rows, self.memory)

    def offer(self, package: str) -> tuple[bytes, bytes]:
        """The owner's half: its metadata, and its descriptors."""
        agent, descs = self.agents[package], self.register(package)
        return agent.get_agent_metadata(), agent.get_serialized_descs(descs)

    def deregister(self, package: str) -> None:
        """Ends what `register` made."""
        for descs in self.registered:
            self.agents[package].deregister_memory(descs)


def own(pipe: Connection, packages: list[str], cycle: Cycle) -> None:
    """The owner. Without a progress thread, NIXL needs it to poll while it is read."""
    owner = Actor("owner", packages, cycle)
    while True:
        call, argument = pipe.recv()
        pipe.send(getattr(owner, call)(argument))
        while call == "offer" and not owner.agents[argument].get_new_notifs():
            pass


def alternate(run: Callable[[str, int], float], packages: list[str], rounds: int) -> list[float]:
    """Each package's median milliseconds, after a round to warm up."""
    times = [[run(package, turn) for package in packages] for turn in range(rounds + 1)]
    return [1000 * statistics.median(column) for column in zip(*times[1:], strict=True)]


def time_cycle(cycle: Cycle, packages: list[str], rounds: int) -> list[float]:
    """From the owner's first registration to its last deregistration."""
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    owner = spawn.Process(target=own, args=(theirs, packages, cycle), daemon=True)
    owner.start()
    theirs.close()
    reader = Actor("reader", packages, cycle)

    def ask(call: str, argument: object) -> Any:
        pipe.send((call, argument))
        return pipe.recv()

    def run(package: str, turn: int) -> float:
        agent, seed = reader.agents[package], turn * len(packages) + packages.index(package)
        ask("fill", seed)
        started = time.perf_counter()
        metadata, descs = ask("offer", package)
        local = reader.register(package)
        # Ray does this whenever the owner has deregistered anything.
        if turn > 0:
            agent.remove_remote_agent("owner")
        agent.add_remote_agent(metadata)
        remote = agent.deserialize_descs(descs)
        finish(agent, agent.initialize_xfer("READ", local, remote, "owner", NOTE))
        reader.deregister(package)
        ask("deregister", package)
        seconds = time.perf_counter() - started
        if not reader.holds(seed):
            raise RuntimeError(f"{package} left wrong bytes: {cycle.name}")
        return seconds

    times = alternate(run, packages, rounds)
    owner.kill()
    return times


def time_file(packages: list[str], rounds: int) -> list[float]:
    """From making a read of scattered blocks to its end, between prepared lists."""
    random, count = np.random.default_rng(0), FILE_BLOCKS * SPARSENESS
    words = random.integers(1 << 63, size=count * FILE_BLOCK_SIZE // 8)
    content = words.view(np.uint8).reshape(count, FILE_BLOCK_SIZE)
    cache, lists = np.ones_like(content), {}
    with tempfile.TemporaryFile() as file:
        file.write(content.data)
        file.flush()
        os.fsync(file.fileno())
        sides = [("", cache.ctypes.data, 0, "DRAM"), ("reader", 0, file.fileno(), "FILE")]
        for package in packages:
            agent, prepared = make_agent(package, "reader", "POSIX"), []
            for name, base, device, memory in sides:
                agent.register_memory([(base, cache.nbytes, device, "")], memory)
                rows = [(base + n * FILE_BLOCK_SIZE, FILE_BLOCK_SIZE, device) for n in range(count)]
                prepared.append(agent.prep_xfer_dlist(name, rows, memory))
            lists[package] = agent, *prepared

        def run(package: str, _: int) -> float:
            agent, local, remote = lists[package]
            to, origin = 2 * random.permuted([range(count // 2)] * 2, axis=1)[:, :FILE_BLOCKS]
            indices = to.astype(np.int32), origin.astype(np.int32)
            started = time.perf_counter()
            finish(agent, agent.make_prepped_xfer("READ", local, indices[0], remote, indices[1]))
            seconds = time.perf_counter() - started
            if not (cache[to] == content[origin]).all():
                raise RuntimeError(f"{package} read wrong bytes from a file")
            return seconds

        return alternate(run, packages, rounds)


def print_row(name: str, target: float | None, times: list[float]) -> None:
    """Ours are the first."""
    cells = [name, *(f"{it:,.1f} ms" for it in times), "", "", ""]
    if len(times) > 1:
        cells[3] = f"{times[1] / times[0]:.2f}"
    if len(times) > 1 and target is not None:
        cells[4] = f"{target:g}: {'met' if times[1] / times[0] >= target else 'missed'}"
    print("|", " | ".join(cells[:5]), "|", flush=True)


def main() -> None:
    """Measures the rows that the arguments pick."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["host", "gpu", "all"], default="all")
    parser.add_argument("--rounds", type=int, default=15, help="timed, for each figure")
    parser.add_argument("--without-nixl", action="store_true", help="measure only Ferrolane")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    packages = [OURS] if options.without_nixl else [OURS, NIXL]
    if options.part != "host":
        # UCX needs a CUDA context before it starts, which it does for the host's rows.
        importlib.import_module("torch").zeros(1, device="cuda")

    print("| Work | Ferrolane | NIXL | Times as fast | Target |\n|---|--:|--:|--:|---|")
    for cycle in CYCLES:
        if options.part in ("all", "gpu" if cycle.on_gpu else "host"):
            print_row(cycle.name, cycle.target, time_cycle(cycle, packages, options.rounds))
    if options.part != "gpu":
        name = "4,096 x 32 KiB from a cached file to host memory"
        print_row(name, 1.5, time_file(packages, options.rounds))
    sys.stdout.flush()
    # NIXL 1.5.2 can crash while the process exits.
    os._exit(0)


if __name__ == "__main__":
    main()
