"""Times NIXL on the shapes of `ferrolane perf`, between this process and one that it starts.

`side_by_side.py` runs it, with one JSON argument. It prints the microseconds of each shape.
"""

import ctypes
import importlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from measuring import Shape

# As in `ferrolane perf`, a list's buffers hold this many blocks for each one that moves.
SPARSENESS = 3


def gpu_memory(size: int) -> int:
    """The address of new memory on the first GPU, whose context UCX needs before it starts."""
    cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    status = (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
    )
    if status:
        raise RuntimeError(f"CUDA error {status}")
    return address.value


class Side:
    """An agent without a progress thread, and its one registered buffer."""

    def __init__(self, name: str, memory: str, size: int, cpu: int) -> None:
        os.sched_setaffinity(0, {cpu})
        if memory == "host":
            self.array = np.ones(size, np.uint8)
            self.kind, self.base = "DRAM", self.array.ctypes.data
        else:
            self.kind, self.base = "VRAM", gpu_memory(size)
        nixl = importlib.import_module("nixl_cu13")
        self.agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False))
        self.agent.register_memory([(self.base, size, 0, "")], self.kind)


def serve(pipe: Connection, memory: str, size: int, cpu: int) -> None:
    """The target, which NIXL needs to poll."""
    side = Side("target", memory, size, cpu)
    pipe.send((side.agent.get_agent_metadata(), side.kind, side.base))
    while not pipe.poll():
        for _ in range(1000):
            side.agent.get_new_notifs()


def slots(shape: Shape) -> int:
    """How many ranges of the shape's size each side has."""
    return shape.blocks * SPARSENESS if shape.blocks > 1 else 1


def mean_us(timed_round: Callable[[], float], seconds: float) -> float:
    """The mean of as many rounds as fit the time, after one that warms up."""
    timed_round()
    deadline, times = time.monotonic() + seconds, [timed_round()]
    while time.monotonic() < deadline:
        times.append(timed_round())
    return 1e6 * sum(times) / len(times)


def measure(agent: Any, ends: list[tuple[str, str, int]], shape: Shape, seconds: float) -> float:
    """Microseconds for each transfer. `ends` has the agent, kind and address of both buffers."""
    local, remote = (
        agent.prep_xfer_dlist(
            name, np.array([(base, shape.size, 0, shape.size, slots(shape))], np.uint64), kind
        )
        for name, kind, base in ends
    )
    operation, random = "READ" if "get" in shape.test else "WRITE", np.random.default_rng()

    def indices() -> Any:
        return 2 * random.permutation((slots(shape) + 1) // 2)[: shape.blocks].astype(np.int32)

    def complete(handle: Any, state: str) -> None:
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError(f"a transfer ended as {state}")

    def one_list() -> float:
        ours, theirs = indices(), indices()
        start = time.perf_counter()
        handle = agent.make_prepped_xfer(operation, local, ours, remote, theirs)
        complete(handle, agent.transfer(handle))
        took = time.perf_counter() - start
        agent.release_xfer_handle(handle)
        return took

    if shape.blocks > 1:
        return mean_us(one_list, seconds)
    handles = [
        agent.make_prepped_xfer(operation, local, [0], remote, [0]) for _ in range(shape.window)
    ]

    def one_window() -> float:
        start = time.perf_counter()
        for handle, state in [(it, agent.transfer(it)) for it in handles]:
            complete(handle, state)
        return time.perf_counter() - start

    return mean_us(one_window, seconds) / shape.window


def main() -> None:
    """Measures what the argument asks for."""
    order = json.loads(sys.argv[1])
    shapes, cpus = [Shape(*it) for it in order["shapes"]], order["cpus"]
    memories, size = order["memory"].split(","), max(slots(it) * it.size for it in shapes)
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    target = spawn.Process(target=serve, args=(theirs, memories[-1], size, cpus[1]), daemon=True)
    target.start()
    theirs.close()
    side = Side("initiator", memories[0], size, cpus[0])
    metadata, kind, base = pipe.recv()
    ends = [
        ("NIXL_INIT_AGENT", side.kind, side.base),
        (side.agent.add_remote_agent(metadata), kind, base),
    ]
    print(
        json.dumps([measure(side.agent, ends, it, order["seconds"]) for it in shapes]), flush=True
    )
    target.kill()
    # NIXL 1.5.2 can crash while the process exits.
    os._exit(0)


if __name__ == "__main__":
    main()
