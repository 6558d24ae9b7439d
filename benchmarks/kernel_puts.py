#!/usr/bin/env python3
"""Compares a block's put from a kernel with plain stores into another process's memory.

It needs CuPy. The target is 95% of plain stores. Where the memory is not mapped, as with
FERROLANE_TLS=tcp,cuda_copy, it gives the ring's rate alone.
"""

import argparse
import multiprocessing
import statistics
from multiprocessing.connection import Connection
from typing import Any

import cupy
import numpy as np
from measuring import shown, size_text, table_row

import ferrolane

SIZES = (4 << 10, 14 << 10, 64 << 10, 1 << 20)
THREADS, BLOCKS_PER_MULTIPROCESSOR = 256, 8
CODE = r"""
#include "ferrolane_device.cuh"
using namespace ferrolane;

extern "C" __global__ void by_puts(const Handle *handle, const char *from, u64 len, u64 count) {
    for (u64 n = blockIdx.x; n < count; n += gridDim.x) {
        put<Block>(handle, 0, n * len, from + n * len, len);
    }
}

extern "C" __global__ void by_stores(uint4 *__restrict__ to, const uint4 *__restrict__ from,
                                     u64 len, u64 count) {
    const unsigned units = len / sizeof(uint4);
    for (u64 n = blockIdx.x; n < count; n += gridDim.x) {
#pragma unroll 4
        for (unsigned at = threadIdx.x; at < units; at += blockDim.x) {
            to[n * units + at] = from[n * units + at];
        }
    }
}

extern "C" __global__ void flush_puts(const Handle *handle) { flush<Block>(handle); }
"""


def own(channel: Connection, nbytes: int) -> None:
    """Exposes memory, and answers each length with the sum of that many of its bytes."""
    target, worker = cupy.zeros(nbytes // 8, np.uint64), ferrolane.Context().worker()
    with worker.expose(target) as region:
        channel.send((worker.address, region.key))
        while length := channel.recv():
            total = int(target[: length // 8].sum())
            target.fill(0)
            cupy.cuda.Device().synchronize()
            channel.send(total)


def measure(handle: ferrolane.DeviceHandle, source: Any, channel: Connection, repeats: int) -> None:
    module = cupy.RawModule(code=CODE, options=(f"-I{ferrolane.get_include()}",))
    puts, stores, flush = map(module.get_function, ("by_puts", "by_stores", "flush_puts"))
    grid = (cupy.cuda.Device().attributes["MultiProcessorCount"] * BLOCKS_PER_MULTIPROCESSOR,)
    address, mapped = np.uint64(handle.address), np.uint64(handle.pointers[0])

    def rate(kernel: Any, to: np.uint64, size: int) -> float:
        count, times = source.nbytes // size, []
        for _ in range(repeats + 1):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            kernel(grid, (THREADS,), (to, source, np.uint64(size), np.uint64(count)))
            if not mapped:
                flush((1,), (THREADS,), (address,))
            end.record()
            end.synchronize()
            times.append(float(cupy.cuda.get_elapsed_time(start, end)))
        handle.check()
        channel.send(count * size)
        if channel.recv() != int(source[: count * size // 8].sum()):
            raise SystemExit(f"the bytes are wrong at {size} B")
        return float(count * size / statistics.median(times[1:]) / 1e6)

    print("| A put of | GB/s | Plain stores, GB/s | Share of plain stores |\n|---|--:|--:|--:|")
    for size in SIZES:
        ours = rate(puts, address, size)
        plain = rate(stores, mapped, size) if mapped else None
        share = f"{ours / plain:.0%}" if plain else "-"
        print(table_row([size_text(size), shown(ours), shown(plain), share]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="what one launch moves")
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()

    processes = multiprocessing.get_context("spawn")
    channel, theirs = processes.Pipe()
    owner = processes.Process(target=own, args=(theirs, options.mib << 20), daemon=True)
    owner.start()
    theirs.close()
    source, worker = cupy.arange(options.mib << 17, dtype=np.uint64), ferrolane.Context().worker()
    address, key = channel.recv()
    endpoint = worker.connect(address)
    with worker.device_handle(source, [(endpoint, endpoint.import_key(key))]) as handle:
        measure(handle, source, channel, options.repeats)
    channel.send(0)
    owner.join()


if __name__ == "__main__":
    main()
