"""Files, and the example that loads a .safetensors file."""

import asyncio
import errno
import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import eventually, interrupted

import ferrolane

EXAMPLE = Path(__file__).parents[1] / "examples" / "load_safetensors.py"
DATA = np.random.default_rng(0).integers(0, 256, 3_000_000, np.uint8)


@pytest.fixture
def context():
    return ferrolane.Context()


@pytest.fixture
def path(tmp_path):
    DATA.tofile(tmp_path / "data")
    return tmp_path / "data"


@pytest.mark.parametrize("direct", [False, True])
def test_a_range_is_read_into_any_array(context, path, direct):
    array = np.zeros((1000, 500), np.float32)
    with context.worker().open(path, direct=direct) as file:
        assert (file.path, file.size) == (path, DATA.size)
        read = file.read(array, 77)
    read.wait()
    assert array.tobytes() == DATA[77 : 77 + array.nbytes].tobytes()
    with pytest.raises(ferrolane.ArgumentError, match="closed"):
        file.read(array)


def test_lists_and_blocks_are_written_and_read(context, tmp_path):
    file = context.worker().open(tmp_path / "new", create_new=True)
    source, target = context.register(b"aabbccdd"), bytearray(8)
    file.write_list(source, [[0, 2], [7, 1]], np.array([[1, 2], [0, 1]]))
    file.write_blocks(source.blocks(2), [1, 2], [1, 0], base=4, stride=3)
    file.sync().wait()
    assert file.path.read_bytes() == b"daa\0cc\0bb"

    file.read_list(target, [[6, 2]], [[0, 2]]).wait()
    file.read_blocks(context.register(target).blocks(2), [0, 1], [2, 0], base=1, stride=3).wait()
    assert target == b"bbaa\0\0da"


def test_a_read_can_be_awaited(context, path):
    async def read(array):
        await context.worker().open(path).read(array, 5)
        return array

    assert asyncio.run(read(bytearray(9))) == DATA[5:14].tobytes()


@pytest.mark.parametrize("stream", [None, 0])
def test_gpu_memory_is_read_and_written(gpu, context, path, stream):
    buffer = context.alloc(DATA.size, "cuda")
    file = context.worker().open(path, write=True)
    file.read(buffer, stream=stream).wait()
    assert buffer.read() == DATA.tobytes()
    file.write(buffer[1:], DATA.size, stream=stream).wait()
    assert path.read_bytes() == DATA.tobytes() + DATA[1:].tobytes()

    explanation = file.explain("cuda")
    assert (explanation["backend"], explanation["protocol"]) == ("posix", "staged")
    assert [it["transport"] for it in explanation["rejected"]] == ["cufile"]


def test_reads_are_dropped_with_their_arrays(context, path):
    file, last = context.worker().open(path), np.zeros_like(DATA)
    for _ in range(1000):
        file.read(np.empty(50_000, np.uint8))
    file.read(last).wait()
    assert np.array_equal(last, DATA)


@pytest.fixture
def end():
    """A limit on the size of files, which stands in for a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, before[1]))
    yield 1 << 30
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_with_block_waits_for_its_writes(context, tmp_path):
    worker = context.worker()
    with worker.open(tmp_path / "new", create=True) as file:
        for number in range(20):
            file.write(DATA, number * DATA.size)
    assert file.path.stat().st_size == 20 * DATA.size
    assert file.path.read_bytes() == DATA.tobytes() * 20


@pytest.mark.parametrize("is_polled", [False, True])
def test_a_with_block_raises_the_error_that_nobody_has_read(context, path, end, is_polled):
    file = context.worker().open(path, write=True)
    with pytest.raises(OSError, match="write 4 bytes") as raised, file:
        with pytest.raises(OSError, match="write 5 bytes"):
            file.write(b"known", end).wait()
        request = file.write(b"lost", end)
        if is_polled:
            eventually(request.done)
    assert raised.value.errno == errno.EFBIG
    file.close()


@pytest.mark.parametrize("is_polled", [False, True])
def test_a_collected_file_warns_of_that_error(context, path, end, warnings, is_polled):
    worker = context.worker()
    request = worker.open(path, write=True).write(b"lost", end)
    if is_polled:
        eventually(request.done)
    del request
    eventually(warnings)
    assert len(warnings()) == 1 and f"4 bytes at offset {end} of {path}" in warnings()[0]


def test_ctrl_c_ends_a_close_which_can_be_called_again(gpu, pair, path):
    file, signal = pair.worker.open(path, write=True), pair.worker.signal()
    remote, source = pair.back.import_signal(signal.key), pair.context.alloc(8, "cuda")
    file.write(source, stream=0).wait()
    source.write(b"streamed")
    pair.endpoint.wait_signal(signal, stream=0)
    file.write(source, stream=0)
    with interrupted():
        file.close()
    pair.back.raise_signal(remote)
    file.close()
    assert path.read_bytes()[:8] == b"streamed"


def test_bad_input_is_named(context, path):
    worker = context.worker()
    with pytest.raises(ferrolane.ResourceError, match="missing: No such file") as raised:
        worker.open(path.with_name("missing"))
    assert isinstance(raised.value, FileNotFoundError) and raised.value.errno == errno.ENOENT
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.kind, str(copy)) == (raised.type, "io", str(raised.value))
    with pytest.raises(FileExistsError, match="exists"):
        worker.open(path, create_new=True)
    file = worker.open(str(path))
    with pytest.raises(ferrolane.ArgumentError, match="8 bytes at offset 2999999 of .*data"):
        file.read(bytearray(8), DATA.size - 1)
    with pytest.raises(ferrolane.AccessError, match="read-only"):
        file.read(b"constant")
    with pytest.raises(ferrolane.AccessError, match="only for reading"):
        file.write(b"x")
    with pytest.raises(ferrolane.ConfigError, match="only with the cufile backend"):
        ferrolane.Context(register_bufs=True)


def run_example(path):
    command = [sys.executable, EXAMPLE, path, "--device", "numpy"]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)


def test_the_example_matches_safetensors_and_names_a_damaged_file(tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    tensors = {
        "odd": DATA[:1001],
        "with_nan": DATA[:2_000_000].view(np.float16).reshape(1000, 1000),
        "scalar": np.array(7, np.int64),
        "empty": np.zeros((0, 3), np.float32),
        "mask": DATA[:9] > 99,
    }
    path = tmp_path / "model.safetensors"
    save_file(tensors, path, metadata={"format": "np"})
    run = run_example(path)
    assert "5 tensors" in run.stdout and "all match" in run.stdout, run.stderr

    os.truncate(path, path.stat().st_size - 1)
    run = run_example(path)
    assert run.returncode == 1 and f"of {path}" in run.stderr and "Traceback" not in run.stderr
    path.write_bytes(DATA.tobytes())
    assert "no safetensors file" in run_example(path).stderr
