"""Times Mooncake's writes over TCP, between this process and one that it starts.

`across_hosts.py` runs it in a new network namespace, with one JSON argument. It prints the
microseconds of each shape.
"""

import fcntl
import importlib
import json
import multiprocessing
import os
import socket
import struct
import sys
import time
from multiprocessing.connection import Connection

import numpy as np
from measuring import Shape
from nixl_perf import gpu_memory, mean_us, slots

# A long write is given to it in this many parts, so that it can use as many sockets.
PARTS = 16
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Side:
    """A transfer engine that needs no metadata server, and its one registered buffer."""

    def __init__(self, memory: str, size: int) -> None:
        self.array = np.ones(size if memory == "host" else 0, np.uint8)
        self.base = self.array.ctypes.data if memory == "host" else gpu_memory(size)
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        status = self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        if status or self.engine.register_memory(self.base, size):
            raise RuntimeError("Mooncake's engine does not start")


def serve(pipe: Connection, memory: str, size: int) -> None:
    """The target, which has threads of its own."""
    side = Side(memory, size)
    pipe.send((f"127.0.0.1:{side.engine.get_rpc_port()}", side.base))
    pipe.recv()


def measure(side: Side, target: str, base: int, shape: Shape, seconds: float) -> float:
    """Microseconds for each transfer."""
    random = np.random.default_rng()
    count, size = (shape.blocks, shape.size) if shape.blocks > 1 else (PARTS, shape.size // PARTS)

    def addresses(start: int) -> list[int]:
        scattered = 2 * random.permutation((slots(shape) + 1) // 2)[:count]
        return [start + size * int(it) for it in (scattered if shape.blocks > 1 else range(count))]

    def one_transfer() -> float:
        ours, theirs, start = addresses(side.base), addresses(base), time.perf_counter()
        if status := side.engine.batch_transfer_sync_write(target, ours, theirs, [size] * count):
            raise RuntimeError(f"a transfer ended as {status}")
        return time.perf_counter() - start

    return mean_us(one_transfer, seconds)


def main() -> None:
    """Measures what the argument asks for."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    order = json.loads(sys.argv[1])
    shapes = [Shape(*it) for it in order["shapes"]]
    buffer = (order["memory"], max(slots(it) * it.size for it in shapes))
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    target = spawn.Process(target=serve, args=(theirs, *buffer), daemon=True)
    target.start()
    theirs.close()
    side, (name, base) = Side(*buffer), pipe.recv()
    print(
        json.dumps([measure(side, name, base, it, order["seconds"]) for it in shapes]), flush=True
    )
    target.kill()
    os._exit(0)


if __name__ == "__main__":
    main()
