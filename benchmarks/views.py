#!/usr/bin/env python3
"""Puts of views beside a put of as many contiguous bytes, between two processes.

It needs PyTorch and a GPU. With `--host` it uses NumPy and host memory. It checks every byte.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import ferrolane

HEADS, HEAD_SIZE = 8, 128
TARGET = 1.3

# Each takes a quarter of a cache of the shape (tokens, heads, head size), whose items have 2 bytes.
VIEWS: dict[str, Callable[[Any], Any]] = {
    "contiguous": lambda cache: cache[: len(cache) // 4],
    "heads": lambda cache: cache[:, 2:4],
    "every fourth token": lambda cache: cache[::4],
    "heads first": lambda cache: cache[:, 2:4].swapaxes(0, 1),
    "transposed": lambda cache: cache[: len(cache) // 4].reshape(-1, 4096).T,
    "every fourth item": lambda cache: cache[:, :, ::4],
}
# The source, the destination, and whether the target holds for the row.
ROWS = [
    ("contiguous", "contiguous", False),
    ("heads", "contiguous", True),
    ("contiguous", "heads", True),
    ("heads", "heads", True),
    ("every fourth token", "heads", False),
    ("heads first", "contiguous", False),
    ("transposed", "transposed", False),
    ("transposed", "contiguous", False),
    ("every fourth item", "contiguous", False),
]


def on_the_host(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def new_cache(context: ferrolane.Context, tokens: int, host: bool, seed: int) -> Any:
    shape = (tokens, HEADS, HEAD_SIZE)
    values = np.random.default_rng(seed).integers(0, 1 << 15, shape, np.int16)
    if host:
        cache = np.from_dlpack(context.alloc(values.nbytes).view("int16", shape))
        cache[...] = values
        return cache
    import torch

    return torch.from_numpy(values).cuda()


def owner(pipe: Connection, tokens: int, host: bool) -> None:
    """Exposes each row's destination, and then sends back what it holds."""
    context = ferrolane.Context()
    worker, cache = context.worker(), new_cache(context, tokens, host, 1)
    pipe.send(worker.address)
    for _, destination, _ in ROWS:
        cache[...] = 0
        with worker.expose(VIEWS[destination](cache)) as region:
            pipe.send(region.key)
            pipe.recv()
        pipe.send_bytes(on_the_host(VIEWS[destination](cache)).tobytes())


def put_us(
    endpoint: ferrolane.Endpoint, array: Any, remote: ferrolane.RemoteRegion, seconds: float
) -> float:
    """The median time from the call to the end of the wait."""
    endpoint.put(array, remote).wait()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 10 or time.perf_counter() < end:
        started = time.perf_counter()
        endpoint.put(array, remote).wait()
        times.append(time.perf_counter() - started)
    return statistics.median(times[len(times) // 5 :]) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", action="store_true", help="use host memory")
    parser.add_argument("--tokens", type=int, default=65536, help="a multiple of 16")
    parser.add_argument("--seconds", type=float, default=0.3, help="the time for each row")
    options = parser.parse_args()
    spawning = multiprocessing.get_context("spawn")
    pipe, theirs = spawning.Pipe()
    peer = spawning.Process(target=owner, args=(theirs, options.tokens, options.host), daemon=True)
    peer.start()
    theirs.close()

    context = ferrolane.Context()
    cache = new_cache(context, options.tokens, options.host, 0)
    endpoint, times = context.worker().connect(pipe.recv()), []
    print("| From | To | us | GB/s | Times the contiguous put |\n|---|---|--:|--:|--:|")
    for source, destination, has_target in ROWS:
        array = VIEWS[source](cache)
        times.append(put_us(endpoint, array, endpoint.import_key(pipe.recv()), options.seconds))
        pipe.send(None)
        if pipe.recv_bytes() != on_the_host(array).tobytes():
            sys.exit(f"wrong bytes from {source} to {destination}")
        ratio, rate = times[-1] / times[0], array.nbytes / times[-1] / 1e3
        verdict = f" (target {TARGET}: {'met' if ratio <= TARGET else 'missed'})"
        shown = f"{ratio:.2f}{verdict if has_target and not options.host else ''}"
        print(f"| {source} | {destination} | {times[-1]:,.1f} | {rate:,.1f} | {shown} |")
    peer.join()


if __name__ == "__main__":
    main()
