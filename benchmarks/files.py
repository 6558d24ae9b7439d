#!/usr/bin/env python3
"""Measures files to GPU memory, beside plain cuFileRead, the disk itself and safetensors.

It needs a GPU, the ferrolane package, PyTorch, safetensors and 8 GB of disk. Where /run/udev does
not know that disk, start it through harness/with-udev-record. Every result is checked.
"""

import argparse
import ctypes
import mmap
import os
import runpy
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import ferrolane

MIB = 1 << 20
EXAMPLE = Path(__file__).parents[1] / "bindings/python/examples/load_safetensors.py"


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - started
    del result  # Freeing it is not timed.
    return elapsed


class Sample:
    """A file of random bytes in the page cache, and a place for them on the GPU."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.bytes = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
        self.target = torch.empty_like(self.bytes)
        pinned = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
        with path.open("xb") as file:
            for part in self.bytes.split(len(pinned)):
                file.write(pinned[: len(part)].copy_(part).numpy())
            file.flush()
            os.fsync(file.fileno())

    def gb_s(self, read: Callable[[], object]) -> float:
        """One timed read, into a target whose every byte was wrong."""
        torch.bitwise_not(self.bytes, out=self.target)
        rate = self.size / seconds(read) / 1e9
        if not torch.equal(self.target, self.bytes):
            raise SystemExit("error: the wrong bytes arrived")
        return rate

    def median_gb_s(self, read: Callable[[], object]) -> float:
        self.gb_s(read)
        return statistics.median(self.gb_s(read) for _ in range(5))


@contextmanager
def plain_cufile(sample: Sample) -> Iterator[Callable[[], object]]:
    """One cuFileRead of the whole file, with nothing of Ferrolane's."""
    os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)
    cufile = ctypes.CDLL("libcufile.so.0")
    cufile.cuFileRead.restype = ctypes.c_ssize_t
    cufile.cuFileRead.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_size_t] * 3
    with sample.path.open("rb") as file:
        # CUfileDescr_t: the type OPAQUE_FD, the descriptor, and no table of operations.
        handle, descriptor = ctypes.c_void_p(), (ctypes.c_int64 * 3)(1, file.fileno(), 0)
        if code := cufile.cuFileDriverOpen() or cufile.cuFileHandleRegister(
            ctypes.byref(handle), descriptor
        ):
            raise SystemExit(f"error: cuFile error {code}; 5027 calls for with-udev-record")
        yield lambda: cufile.cuFileRead(handle, sample.target.data_ptr(), sample.size, 0, 0)
        cufile.cuFileHandleDeregister(handle)
        cufile.cuFileDriverClose_v2()


def disk_gb_s(sample: Sample, threads: int, block: int) -> float:
    """O_DIRECT into host memory that is reused, with nothing of Ferrolane's."""
    descriptor, offsets = os.open(sample.path, os.O_DIRECT), iter(range(0, sample.size, block))
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    buffers = [mmap.mmap(-1, block, flags) for _ in range(threads)]

    def read(buffer: mmap.mmap) -> int:
        return sum(os.preadv(descriptor, [buffer], offset) for offset in offsets)

    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        done = sum(pool.map(read, buffers))
        elapsed = time.perf_counter() - started
    os.close(descriptor)
    return done / elapsed / 1e9


def host_mib() -> float:
    """This process's resident memory, without mapped files."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem")) / 1024


def peak_growth_mib(work: Callable[[], object]) -> float:
    before, done = host_mib(), threading.Event()

    def watch() -> float:
        peak = before
        while not done.wait(0.002):
            peak = max(peak, host_mib())
        return max(peak, host_mib())

    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch)
        try:
            work()
        finally:
            done.set()
        return peak.result() - before


def write_model(path: Path) -> None:
    """Random weights in the shapes of a decoder of 1.5 billion parameters, in bfloat16."""
    width, inner, heads, vocabulary = 1536, 8960, 256, 151_936
    shapes: dict[str, tuple[int, ...]] = {"embed": (vocabulary, width), "norm": (width,)}
    for layer in range(28):
        for name, rows in (("q", width), ("k", heads), ("v", heads)):
            shapes |= {f"{layer}.{name}": (rows, width), f"{layer}.{name}_bias": (rows,)}
        shapes |= {f"{layer}.{name}": (inner, width) for name in ("gate", "up")}
        shapes |= {f"{layer}.{name}": (width,) for name in ("norm1", "norm2")}
        shapes |= {f"{layer}.o": (width, width), f"{layer}.down": (width, inner)}
    weights = {
        name: torch.randn(shape, dtype=torch.bfloat16, device="cuda").cpu()
        for name, shape in shapes.items()
    }
    safetensors.torch.save_file(weights, path)


def report(figure: str, result: str, reach: str, met: bool) -> None:
    print(f"| {figure} | {result} | {reach}: {'met' if met else 'missed'} |", flush=True)


def measure_reads(sample: Sample) -> None:
    worker = ferrolane.Context().worker()

    def ours(direct: bool = False) -> None:
        with worker.open(sample.path, direct=direct) as file:
            file.read(sample.target).wait()

    staging = peak_growth_mib(ours)
    report("host memory that a first read takes", f"{staging:.0f} MiB", "256 MiB", staging <= 256)

    how = "{backend}, {mode}".format_map(worker.open(sample.path).explain("cuda"))
    cached = sample.median_gb_s(ours)
    result = f"{cached:.1f} GB/s ({how})"
    # cuFile hangs on a kernel without this file.
    if Path("/proc/modules").exists():
        with plain_cufile(sample) as read:
            cufile = sample.median_gb_s(read)
        result += f", {cached / cufile:.2f} times cuFileRead's {cufile:.1f}"
        report("page cache to GPU", result, "20 GB/s and 2 times", cached >= max(20, 2 * cufile))
    else:
        report("page cache to GPU", result, "20 GB/s", cached >= 20)

    # They take turns, since a shared disk's speed drifts. Each side's best counts.
    ours_rates, disk_rates = [], []
    for threads, block in ((16, MIB), (4, 16 * MIB)):
        disk_rates.append(disk_gb_s(sample, threads, block))
        ours_rates.append(sample.gb_s(lambda: ours(direct=True)))
    direct, disk = max(ours_rates), max(disk_rates)
    result = f"{direct:.2f} GB/s, {direct / disk:.0%} of the disk's {disk:.2f}"
    report("O_DIRECT to GPU", result, "90%", direct >= 0.9 * disk)


def measure_model(path: Path) -> None:
    example = runpy.run_path(str(EXAMPLE))

    def ours() -> Any:
        # A new context each time, so that its threads and pinned buffers are paid for.
        worker = ferrolane.Context().worker()
        return example["load_file"](worker, path, "cuda"), worker

    def theirs() -> Any:
        return safetensors.torch.load_file(path, device="cuda")

    if wrong := example["differences"](ours()[0], theirs()):
        raise SystemExit(f"error: these tensors differ: {wrong}")

    def cold(load: Callable[[], object]) -> float:
        torch.cuda.empty_cache()
        return seconds(load)

    rounds = [(cold(ours), cold(theirs)) for _ in range(5)]
    our_ms, their_ms = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    result = (
        f"{our_ms:.0f} ms, {their_ms / our_ms:.2f} times as fast as"
        f" safetensors {safetensors.__version__} at {their_ms:.0f} ms"
    )
    figure = f"a model of {path.stat().st_size / 1e9:.1f} GB"
    report(figure, result, "2 times", their_ms >= 2 * our_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="where the files go [default: TMPDIR]")
    args = parser.parse_args()
    print("| Work | Ferrolane | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        measure_reads(Sample(Path(folder, "sample"), 4096 * MIB))
        model = Path(folder, "model.safetensors")
        write_model(model)
        measure_model(model)


if __name__ == "__main__":
    main()
