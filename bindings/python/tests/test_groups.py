"""Groups whose ranks are threads, and the FFT example across processes."""

import doctest
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import frameworks
import numpy
import pytest
from support import interrupted

import ferrolane
from ferrolane import groups

SIZE = (9, 7, 6)
WHOLE = numpy.arange(1, 9 * 7 * 6 + 1, dtype=float).reshape(SIZE)


@pytest.fixture
def on_ranks(tmp_path):
    """Runs a function on each rank of a new group."""

    def run(size, body):
        def play(rank):
            return body(groups.Group.at_root(rank, size, f"unix:{tmp_path}/root"))

        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(play, range(size)))

    return run


def filled(pencil, dtype=float):
    array = numpy.zeros(pencil.size, dtype)
    pencil.view(array)[...] = WHOLE[pencil.slices]
    return array


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (numpy.float32, {}),
        ("float64", {"axis_contiguous": True, "column_major": True}),
        (complex, {"axis_contiguous": "Y", "memory_order": {"z": "y, x, z"}}),
    ],
)
def test_transposes_keep_coordinates(on_ranks, dtype, options):
    def body(group):
        grid = group.grid(SIZE, (2, 2), **options)
        source = grid.pencil("x", dtype, halo=1)
        before = filled(source, dtype)
        workspace = bytearray(grid.transpose_workspace_nbytes(dtype))
        for axis, scratch in zip("yzyx", [None, workspace] * 2, strict=True):
            target = grid.pencil(axis, dtype, padding=(group.rank, 0, 1))
            after = numpy.zeros(target.size, dtype)
            grid.transpose(source, before, target, after, workspace=scratch)
            assert (after == filled(target, dtype)).all()
            source, before = target, after

    on_ranks(4, body)


def test_halos_wrap_only_along_periodic_axes(on_ranks):
    def body(group):
        grid = group.grid(SIZE, (3, 1))
        pencil = grid.pencil("x", 8, halo=(1, 2, 1))
        data = filled(pencil)
        grid.update_halos(pencil, data, (True, True, False))
        padded = numpy.pad(numpy.pad(WHOLE, [(1, 1), (2, 2), (0, 0)], "wrap"), [(0,), (0,), (1,)])
        rows = slice(pencil.start[1], pencil.start[1] + pencil.shape[1] + 4)
        assert (pencil.view(data, halos=True) == padded[:, rows]).all()

    on_ranks(3, body)


def test_all_to_all_counts_items(on_ranks):
    def body(group):
        sent = numpy.full(3 * (group.rank + 1), group.rank, numpy.int16)
        received = numpy.zeros(6, numpy.int16)
        group.all_to_all(sent, [group.rank + 1] * 3, received, numpy.array([1, 2, 3]))
        return received.tolist()

    assert on_ranks(3, body) == [[0, 1, 1, 2, 2, 2]] * 3


def test_gpu_buffers_in_place_and_on_a_stream(on_ranks, gpu):
    def body(group):
        grid = group.grid(SIZE, axis_contiguous=True)
        x, y = grid.pencil("x", float), grid.pencil("y", float)
        buffer = group.context.alloc(16 + max(x.nbytes, y.nbytes), "cuda")[16:]
        for stream in (None, 0):
            buffer.write(filled(x))
            routes = grid.transpose(x, buffer, y, buffer, stream=stream)
            group.synchronize()
            assert buffer[: y.nbytes].read() == filled(y).tobytes()
            assert {route["way"] for route in routes} == {"workspace"}
        assert group.workspace_nbytes("cuda") == grid.transpose_workspace_nbytes(float)

    on_ranks(1, body)


def test_a_graph_captures_a_transpose_on_the_current_stream(gpu):
    driver, grid = frameworks.Driver(), groups.Group().grid(SIZE, axis_contiguous=True)
    x, y = grid.pencil("x", float), grid.pencil("y", float)
    a, b = driver.array(filled(x)), driver.array(numpy.zeros(y.size))
    workspace = driver.array(numpy.zeros(grid.transpose_workspace_nbytes(float), "u1"))

    def work():
        with pytest.raises(ferrolane.ArgumentError, match="automatic workspace"):
            grid.transpose(x, a, y, b)
        grid.transpose(x, a, y, b, workspace=workspace)

    with driver.stream():
        replay = driver.capture(work)
        assert not driver.values(b).any()
        replay()
        assert (driver.values(b) == filled(y)).all()


def test_one_ranks_bad_argument_raises_on_all(on_ranks):
    def body(group):
        grid, odd = group.grid(SIZE), group.rank == 1
        x, y = grid.pencil("x", float), grid.pencil("y", float)
        good = numpy.zeros(y.size)
        for target, output, words in [
            (y, good[:-1], "output is too small"),
            (y, numpy.zeros(2 * y.size)[::2], "not C-contiguous"),
            (y, bytes(y.nbytes), "read-only"),
            (y, 5, "expected an array"),
            (grid.pencil("y", float, rank=0), good, "another rank"),
        ]:
            with pytest.raises((ferrolane.Error, TypeError), match=words):
                grid.transpose(x, filled(x), *((target, output) if odd else (y, good)))
        with pytest.raises((ferrolane.ArgumentError, OverflowError)):
            group.grid((-1, 2, 2) if odd else SIZE)
        with pytest.raises((ferrolane.ArgumentError, TypeError), match="bool"):
            group.grid(SIZE, column_major="yes" if odd else True)
        with pytest.raises(ferrolane.ArgumentError, match="no input file"):
            group.refuse("no input file") if odd else group.barrier()
        assert group.explain(1 - group.rank)["paths"]
        grid.transpose(x, filled(x), y, good)
        assert (good == filled(y)).all()

    on_ranks(2, body)


@pytest.mark.parametrize("count", [3, 50_000])
def test_collectives_take_arrays_and_their_types(on_ranks, count):
    def body(group):
        def full(value, blocks=1, dtype="float16"):
            return numpy.full((blocks, count), value, dtype)

        own, ranks = group.rank, numpy.arange(3)[:, None]
        group.all_reduce(total := full(own))
        group.all_reduce(full(own), "max", output=(most := full(0)))
        group.all_reduce(flags := full(own == 1, dtype=bool), "or")
        group.all_reduce(turned := full(own * 1j, dtype=complex), "average")
        group.reduce(least := full(own + 5), 1, "min")
        assert (total == 3).all() and (most == 2).all() and flags.all() and (turned == 1j).all()
        assert (least == [5, 5, 7][own]).all()
        group.all_gather(full(own), everyone := full(0, 3))
        group.reduce_scatter(everyone, total)
        group.broadcast(bytes(most) if own == 2 else least, 2)
        assert (everyone == ranks).all() and (total == 3 * own).all()
        assert own == 2 or (least == 2).all()
        group.gather(total, everyone if own == 0 else None, 0)
        group.scatter(everyone + 1 if own == 0 else None, total, 0)
        assert (total == 3 * own + 1).all()

    on_ranks(3, body)


def test_one_ranks_bad_reduction_raises_on_all(on_ranks):
    def body(group):
        good = numpy.ones(4, "float32")
        for array, options, words in [
            (good, {"op": "mean"}, "`mean` is no reduction; there are sum"),
            (good, {"op": 5}, "str"),
            (good, {"output": numpy.ones(4, "int32")}, "but the output of int32"),
            (numpy.ones(8, "float32")[::2], {}, "not C-contiguous"),
            (numpy.ones(4, ">f4"), {}, "no type that can be reduced"),
            (numpy.ones(2, "complex64"), {"op": "max"}, "no `max` of complex64"),
            (group.context.alloc(16), {}, "give `dtype`"),
            (bytes(16), {"dtype": "float32"}, "read-only"),
        ]:
            with pytest.raises((ferrolane.Error, TypeError), match=words):
                group.all_reduce(array, **options) if group.rank else group.all_reduce(good)
        group.all_reduce(good)
        assert (good == 2).all()

    on_ranks(2, body)


def test_a_reduction_on_the_current_stream_and_in_a_graph(on_ranks, gpu):
    def body(group):
        driver = frameworks.Driver()
        data = driver.array(numpy.ones(9, "int32"))
        with driver.stream() as stream:
            group.all_reduce(data)
            group.all_reduce(data, stream=stream)
            assert (driver.values(data) == 1).all()
            copy = driver.array(numpy.zeros(9, "int32"))
            replay = driver.capture(lambda: group.all_reduce(data, output=copy))
            assert not driver.values(copy).any()
            replay()
            assert (driver.values(copy) == 1).all()

    on_ranks(1, body)


def test_gpu_arrays_as_pytorchs_backend_passes_them(on_ranks, gpu):
    def body(group):
        group._borrow_arrays()
        driver = frameworks.Driver()
        data, other = (driver.array(numpy.full(4, group.rank + 1, "int32")) for _ in range(2))
        with driver.stream() as stream:
            for part in (data[:0], data[1:3]):
                group.all_reduce(part, stream=stream)
            sent = data[: 2 * group.rank]  # It has no `itemsize`, so the counts are of bytes.
            group.all_to_all_v(sent, [4 * group.rank] * 2, other[:1], [0, 4], stream=stream)
            assert group._only_enqueues()
            group.broadcast(data[:0], 1, stream=stream)
            group.synchronize()
        group.barrier()
        return driver.values(data).tolist(), driver.values(other).tolist()

    assert on_ranks(2, body) == [([1, 3, 3, 1], [2, 1, 1, 1]), ([2, 3, 3, 2], [3, 2, 2, 2])]


def test_a_stream_waits_for_a_transfer_in_place_of_the_thread(on_ranks, gpu):
    def body(group):
        driver = frameworks.Driver()
        data, received = (driver.array(numpy.full(4, it, "int32")) for it in (7, 0))
        with driver.stream() as stream:
            receive = group.recv(received, 0)
            receive.wait_on(stream)
            assert not receive.done()
            with driver.stream():
                group.send(data, 0).wait()
            assert driver.values(received).tolist() == [7] * 4
        group.synchronize()

    on_ranks(1, body)


def test_transfers_splits_and_timed_grids(on_ranks):
    def body(group):
        sent = group.send(b"%d" % group.rank, (group.rank + 1) % 4, tag=3)
        assert group.recv(received := bytearray(2), tag=3).wait() == ((group.rank - 1) % 4, 1)
        assert received == b"%d\0" % ((group.rank - 1) % 4) and sent.wait() and sent.done()
        timed = groups.Timed.halos("z", float, (2, 2, 0))
        assert group.grid((5, 5, 1), timed).process_grid == (2, 2)
        part = group.split(group.rank % 2 or None, -group.rank)
        return part and (part.rank, part.size)

    assert on_ranks(4, body) == [None, (1, 2), None, (0, 2)]


def test_an_array_is_let_go_once_its_user_has(on_ranks):
    def body(group):
        grid, freed = group.grid(SIZE), threading.Event()
        x, y = grid.pencil("x", float), grid.pencil("y", float)
        output = numpy.zeros(y.size)
        weakref.finalize(output, freed.set)
        for _ in range(2):
            grid.transpose(x, filled(x), y, output)
        del output
        gc.collect()
        group.barrier()
        assert freed.wait(20)

    on_ranks(2, body)


def test_an_all_gathers_exception_comes_through():
    assert groups.Group.with_all_gather(lambda own: [own]).size == 1
    with pytest.raises(ZeroDivisionError):
        groups.Group.with_all_gather(lambda own: 1 / 0)


def test_ctrl_c_ends_a_wait_for_other_ranks(tmp_path):
    with interrupted():
        groups.Group.at_root(0, 2, f"unix:{tmp_path}/root")


def test_the_fft_example_matches_numpy(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "fft.py"
    job = {**os.environ, "WORLD_SIZE": "4", "FERROLANE_GROUP_ROOT": f"unix:{tmp_path}/root"}
    command = [sys.executable, example, "--size", "12", "9", "10", "--process-grid", "2", "2"]
    ranks = [subprocess.Popen(command, env={**job, "RANK": str(rank)}) for rank in range(4)]
    assert [rank.wait(100) for rank in ranks] == [0] * 4


def test_the_example_in_the_docstring_runs():
    failed, tried = doctest.testmod(groups)
    assert not failed and tried
