#!/usr/bin/env python3
"""What Python adds: the same transfers from `import ferrolane` and from `ferrolane perf`.

It also times the import, an idle worker, and a state_dict beside PyTorch's fastest local copy.
It needs NumPy, and PyTorch for the GPU rows.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from measuring import shown, table_row

import ferrolane

SIZE = 256 << 20
LISTS = [(4096, 32 << 10), (16384, 2 << 10)]
# A state_dict of 2,000 tensors, from 2 KiB to 8 MiB.
TENSOR_SIZES = [2048 << (n % 13) for n in range(2000)]


def median_us(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 10 or time.perf_counter() < end:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times[len(times) // 5 :]) * 1e6


def rust_us(test: str, memory: str, size: int, *more: str) -> float:
    command = [sys.executable, "-m", "ferrolane", "perf", "--json", "-t", test, "-m", memory]
    output = subprocess.check_output([*command, "-s", str(size), *more])
    return float(json.loads(output)["p50_us"])


def row(what: str, python_us: float, rust_us: float) -> None:
    print(table_row([what, shown(python_us), shown(rust_us)]), flush=True)


def random_bytes(context: ferrolane.Context, memory: str, size: int) -> Any:
    if memory == "host":
        array = np.from_dlpack(context.alloc(size))
        array[:] = np.random.default_rng().integers(0, 256, size, np.uint8)
        return array
    import torch

    return torch.randint(0, 256, (size,), dtype=torch.uint8, device="cuda")


def state_dict(context: ferrolane.Context) -> dict[str, Any]:
    return {f"{n}": random_bytes(context, "cuda", size) for n, size in enumerate(TENSOR_SIZES)}


def own(memory: str, pipe: Connection) -> None:
    context = ferrolane.Context()
    worker = context.worker()
    regions = [worker.expose(random_bytes(context, memory, SIZE))]
    if memory == "cuda":
        regions.append(worker.expose_all(state_dict(context)))
    pipe.send((worker.address, [region.key for region in regions]))
    pipe.recv()


def time_blocks(
    endpoint: ferrolane.Endpoint,
    ours: ferrolane.Buffer,
    theirs: ferrolane.RemoteRegion,
    shape: tuple[int, int],
    seconds: float,
) -> float:
    count, size = shape
    local, remote = ours.blocks(size), theirs.blocks(size)
    random = np.random.default_rng()
    # As in `perf`: no two blocks are adjacent, and each call has other indices.
    draws = [2 * random.permutation(count) for _ in range(64)]
    turn = iter(range(sys.maxsize))

    def call() -> None:
        n = next(turn)
        endpoint.put_blocks(local, draws[n % 64], remote, draws[(n + 1) % 64]).wait()

    return median_us(call, seconds)


def time_state_dict(
    context: ferrolane.Context, endpoint: ferrolane.Endpoint, key: ferrolane.Key, seconds: float
) -> None:
    import torch

    ours, copies, remote = state_dict(context), state_dict(context), endpoint.import_all(key)
    sources, targets = list(ours.values()), list(copies.values())

    def copy_locally() -> None:
        torch._foreach_copy_(targets, sources)
        torch.cuda.synchronize()

    pushed = median_us(lambda: endpoint.put_all(ours, remote).wait(), seconds)
    endpoint.get_all(copies, remote).wait()
    assert all(map(torch.equal, sources, targets))
    what = f"`put_all` of {len(ours):,} tensors, {sum(TENSOR_SIZES) / 2**30:.1f} GiB in all"
    local = f"`torch._foreach_copy_` takes {median_us(copy_locally, seconds) / 1e3:.1f} ms"
    print(f"\n{what}, takes {pushed / 1e3:.1f} ms. {local} within one process.")


def compare(memory: str, seconds: float) -> None:
    spawn = multiprocessing.get_context("spawn")
    pipe, far_end = spawn.Pipe()
    owner = spawn.Process(target=own, args=(memory, far_end), daemon=True)
    owner.start()
    context = ferrolane.Context(strict=True)
    array = random_bytes(context, memory, SIZE)
    address, keys = pipe.recv()
    endpoint = context.worker().connect(address)
    remote, buffer = endpoint.import_key(keys[0]), context.register(array)

    def time_get(word: Any) -> float:
        return median_us(lambda: endpoint.get(word, remote).wait(), seconds)

    rust = rust_us("get_lat", memory, 8, "-n", "5000")
    row(f"{memory}: get of 8 B into an array", time_get(array[:8]), rust)
    row(f"{memory}: get of 8 B into a Buffer", time_get(buffer[:8]), rust)
    for count, size in LISTS:
        python = time_blocks(endpoint, buffer, remote, (count, size), seconds)
        rust = rust_us("list_put", memory, size, "--blocks", str(count), "-n", "30", "-w", "5")
        row(f"{memory}: put_blocks of {count} x {size >> 10} KiB", python, rust)

    back = random_bytes(context, memory, SIZE)
    endpoint.put(array, remote).wait()
    endpoint.get(back, remote).wait()
    assert (back == array).all()
    if memory == "cuda":
        time_state_dict(context, endpoint, keys[1], seconds)
    pipe.send(None)
    owner.join()


def time_import() -> None:
    program = "from time import perf_counter as now; t = now(); import ferrolane; print(now() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(11)]
    print(f"The import takes {statistics.median(times) * 1e3:.1f} ms.")


def time_idling(seconds: float) -> None:
    context = ferrolane.Context()
    worker, peer = context.worker(), context.worker()
    with worker.connect(peer.address):
        started = time.process_time()
        try:
            worker.notification().wait(seconds)
        except TimeoutError:
            share = (time.process_time() - started) / seconds
            print(f"Two connected workers and a thread that waits use {share:.2%} of a core.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", nargs="+", choices=["host", "cuda"], default=["host", "cuda"])
    parser.add_argument("--seconds", type=float, default=0.3, help="how long each row is timed")
    options = parser.parse_args()
    time_import()
    time_idling(1)
    print("\n| Work | Python, us | Rust, us |\n|---|--:|--:|")
    # The GPU comes last, because a sentence follows its rows.
    for memory in sorted(options.memory, reverse=True):
        compare(memory, options.seconds)


if __name__ == "__main__":
    main()
