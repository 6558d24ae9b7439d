"""The backend of `torch.distributed`, on real processes. Gloo on the CPU is the reference."""

import copy
import functools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import test_manual
from support import TIMEOUT, eventually, python

torch = pytest.importorskip("torch")

from torch import distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed import ReduceOp, checkpoint, pipelining  # noqa: E402
from torch.distributed import _functional_collectives as functional  # noqa: E402
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook  # noqa: E402
from torch.distributed.checkpoint import state_dict  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import (  # noqa: E402
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
    parallel,
)
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import ferrolane.torch  # noqa: E402, F401

# The ranks are forked from a process that has imported all this, and has not used the GPU.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["pytest", "ferrolane.torch", "torch._dynamo"]
    + [
        f"torch.distributed.{name}"
        for name in ("checkpoint", "fsdp", "pipelining", "tensor.parallel")
    ]
)


def play(body, rank, size, folder, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.chdir(folder)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    place = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=2 * TIMEOUT)}
    dist.init_process_group("ferrolane", f"file://{folder}/store", **place)
    body(rank, size, device)
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return request.param


@pytest.fixture
def run(tmp_path):
    """Runs a function on each rank, and checks how their processes end."""

    def run(size, body, device="cpu", statuses=None):
        arguments = size, tmp_path, device
        ranks = [PROCESSES.Process(target=play, args=(body, it, *arguments)) for it in range(size)]
        try:
            for rank in ranks:
                rank.start()
            deadline = time.monotonic() + 3 * TIMEOUT
            for rank in ranks:
                rank.join(deadline - time.monotonic())
            assert [rank.exitcode for rank in ranks] == (statuses or [0] * size)
        finally:
            for rank in filter(multiprocessing.Process.is_alive, ranks):
                rank.kill()

    return run


def each_collective(rank, size, draw, **how):
    """Starts each in turn, and gives its name, its work, and the tensors that count."""
    root, last = {"group_src": size - 1, **how}, {"group_dst": size - 1, **how}
    is_root = rank == size - 1
    ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    if not draw(0).is_floating_point():
        ops += [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    for op in ops:
        yield f"all_reduce {op}", dist.all_reduce(it := draw(2), op, **how), [it]
    yield "reduce", dist.reduce(it := draw(2), op=ReduceOp.MAX, **last), [it] * is_root
    yield "broadcast", dist.broadcast(it := draw(2), **root), [it]
    parts = [draw(2) for _ in range(size)]
    yield "all_gather", dist.all_gather(parts, draw(2), **how), parts
    yield "all_gather_into", dist.all_gather_into_tensor(it := draw(2 * size), draw(2), **how), [it]
    yield "gather", dist.gather(draw(2), parts if is_root else None, **last), parts * is_root
    parts = [draw(2) for _ in range(size)]
    yield "scatter", dist.scatter(it := draw(2), parts if is_root else None, **root), [it]
    yield "reduce_scatter", dist.reduce_scatter(it := draw(2), parts, **how), [it]
    yield "reduce_scatter_tensor", dist.reduce_scatter_tensor(it, draw(2 * size), **how), [it]
    yield "all_to_all", dist.all_to_all_single(it := draw(size), draw(size), **how), [it]
    sends, receives = [rank] * size, list(range(size))
    it, input = draw(sum(receives)), draw(sum(sends))
    yield "uneven all_to_all", dist.all_to_all_single(it, input, receives, sends, **how), [it]
    yield "barrier", dist.barrier(**how), []


def compare_with_gloo(rank, size, device):
    gloo = dist.new_group(backend="gloo")
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    cases = [(it, 3, False) for it in [torch.int8, torch.uint8, torch.int32, torch.int64, *floats]]
    cases += [(torch.float32, 70_001, False), (torch.int64, 5, True), (torch.float32, 3001, True)]

    def results(dtype, columns, has_gaps, device, **how):
        generator = torch.Generator().manual_seed(rank)

        def draw(rows):
            values = torch.randint(4, (rows, columns), generator=generator).to(device, dtype)
            return values.T.contiguous().T if has_gaps else values

        for name, work, tensors in each_collective(rank, size, draw, **how):
            assert work is None or work.wait()
            yield name, [tensor.cpu().clone() for tensor in tensors]

    for number, (dtype, columns, has_gaps) in enumerate(cases):
        expected = dict(results(dtype, columns, False, "cpu", group=gloo))
        found = dict(results(dtype, columns, has_gaps, device, async_op=number % 2 == 0))
        assert_close(found, expected, rtol=0, atol=0)


def test_each_collective_gives_what_gloo_gives(run, device):
    run(3, compare_with_gloo, device)


def beyond_gloo(rank, size, device):
    new = functools.partial(torch.tensor, device=device)
    dist.all_reduce(mean := new([float(rank)]), ReduceOp.AVG)
    dist.all_reduce(scaled := new([float(rank)]), dist._make_nccl_premul_sum(0.5))
    dist.all_reduce(flags := new([rank == 1, False]))
    dist.all_reduce(turned := new([rank + 1j]))
    dist.all_reduce(new([]))
    assert [it.tolist() for it in (mean, scaled, flags, turned)] == [[1], [1.5], [1, 0], [3 + 3j]]

    def uneven(value):
        return [torch.full([count], value, device=device) for count in range(size)]

    dist.all_gather(parts := uneven(-1), uneven(rank)[rank])
    assert [it.tolist() for it in parts] == [[], [1], [2, 2]]
    dist.reduce_scatter(own := uneven(-1)[rank], uneven(rank))
    assert own.tolist() == [3] * rank
    dist.all_to_all(parts, [torch.full([rank], peer, device=device) for peer in range(size)])
    assert [it.tolist() for it in parts] == [[], [rank], [rank] * 2]

    if hasattr(dist, "gather_single"):
        dist.gather_single(new([rank]), (all := new([0] * size)) if rank == 1 else None, 1)
        assert rank != 1 or all.tolist() == [0, 1, 2]
    weight = nn.Parameter(torch.full([2, 3], float(rank), device=device).T)
    dist.broadcast(weight, 2, async_op=True).wait()
    assert (weight == 2).all()
    sparse = torch.eye(size, device=device)[[rank, 0]].to_sparse()
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [[1, 1, 1], [3, 0, 0]]
    with dist._coalescing_manager(device=torch.device(device), async_ops=True) as block:
        dist.all_reduce(mean)
        dist.all_reduce(scaled)
    block.wait()
    assert (mean.item(), scaled.item()) == (3, 4.5)


def test_what_gloo_lacks(run, device):
    run(3, beyond_gloo, device)


def objects_and_subgroups(rank, size, device):
    dist.all_gather_object(all := [None] * size, {"rank": "x" * 30_000 * rank})
    assert [len(it["rank"]) for it in all] == [0, 30_000, 60_000]
    dist.broadcast_object_list(shared := [rank, "text"], 1)
    dist.scatter_object_list(own := [None], ["a", "b", "c"], 0)
    dist.gather_object(own[0], all if rank == 2 else None, 2)
    assert shared == [1, "text"] and (rank != 2 or all == ["a", "b", "c"])

    pair = dist.new_group([0, 2], group_desc="ends")
    if rank != 1:
        assert (pair.name(), pair.group_desc, pair.size()) == ("ferrolane", "ends", 2)
        dist.all_reduce(total := torch.tensor([rank + 1], device=device), group=pair)
        assert total.item() == 4
        with pytest.raises(dist.DistBackendError, match="rank 0 asks .* but rank 2 for"):
            dist.all_reduce(torch.ones(1 + rank), group=pair)
        dist.destroy_process_group(pair)

    # Later releases of PyTorch split groups only where there is a GPU.
    if device == "cuda" or torch.__version__ < (2, 11):
        dist.group.WORLD.eager_connect_single_device(torch.device("cuda", 0))
        dist.new_group([1])
        part = dist.split_group(split_ranks=[[1, 2]], group_desc="upper")
        assert (part is None) == (rank == 0)
        if part:
            dist.all_reduce(total := torch.tensor([rank + 1], device=device), group=part)
            assert (total.item(), part.group_desc) == (5, "upper")
            with pytest.raises(dist.DistBackendError, match="rank 1 asks .* but rank 2 for"):
                dist.all_reduce(torch.ones(rank), group=part)

    # The same store serves a new group of the same name.
    store = dist.FileStore("again", -1)
    for backend in ("ferrolane", "ferrolane", "cpu:gloo,cuda:ferrolane", "cuda:ferrolane,cpu:gloo"):
        dist.destroy_process_group()
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        dist.all_reduce(total := torch.ones(1, device=device), group=dist.new_group())
        dist.all_gather_object(all, total.item())
        assert all == [size] * size
        dist.barrier()


def the_manual(rank, size, device):
    # With torchrun's variables, the ranks join a store that is listening already.
    listener = socket.create_server(("127.0.0.1", 0))
    dist.broadcast_object_list(port := [listener.getsockname()[1]])
    if rank == 0:
        store = dist.TCPStore(
            "127.0.0.1", *port, is_master=True, master_listen_fd=listener.detach()
        )
        store.set("is", "listening")
    dist.barrier()
    dist.destroy_process_group()
    os.environ |= {"RANK": f"{rank}", "WORLD_SIZE": f"{size}", "MASTER_PORT": f"{port[0]}"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    assert test_manual.run("pytorch_1")["loss"].item() == size


def test_the_example_of_the_manual(run):
    run(2, the_manual)


def test_objects_and_subgroups(run, device):
    run(3, objects_and_subgroups, device)


def point_to_point(rank, size, device):
    ring = (rank + 1) % size, (rank - 1) % size
    for count, after, before in [(1, *ring), (300_000, *ring), (300_000, rank, rank)]:
        ours = torch.full([2, count], rank, device=device)
        theirs = torch.empty(count, 2, dtype=ours.dtype, device=device).T
        batch = [dist.P2POp(dist.isend, ours, after), dist.P2POp(dist.irecv, theirs, before)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert (theirs == before).all()
    value = torch.tensor([rank], device=device)
    if rank == 0:
        late = dist.irecv(value, 1, tag=7)
        with pytest.raises(dist.DistBackendError, match="timed out"):
            late.wait(timedelta(milliseconds=50))
        dist.send_object_list(["go"], 1)
        assert late.get_future().wait()[0].item() == 1
        assert dist.recv(value, tag=8) == value.item() == 2
    else:
        if rank == 1:
            dist.recv_object_list([None], 0)
        dist.send(value, 0, tag=6 + rank)


def test_sends_and_receives(run, device):
    run(3, point_to_point, device)


def asynchronous(rank, size, device):
    data = torch.ones(5, device=device)
    if rank == 1:
        dist.recv(torch.empty(1), 0)
    work = dist.all_reduce(data, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        dist.send(torch.empty(1), 1)

    def reduce_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0] + 1

    assert work.get_future().then(reduce_again).wait().tolist() == [5] * 5
    eventually(work.is_completed)

    wrong = dist.all_reduce(torch.ones(1 + rank), async_op=True)
    for wait in (wrong.get_future().wait, wrong.wait):
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            wait()
    with pytest.raises(dist.DistBackendError, match="rank 1: the list has 3 tensors for 2 ranks"):
        dist.all_gather([torch.ones(1) for _ in range(size + rank)], torch.ones(1))
    with pytest.raises(dist.DistBackendError, match="rank 1: the tensors differ in type"):
        dist.all_gather_into_tensor(torch.ones(2), torch.ones(1, dtype=[None, torch.int32][rank]))
    # Nobody waits for this one, and the next call still comes after it.
    dist.all_reduce(data, async_op=True)
    dist.barrier()
    assert data.tolist() == [8] * 5


def test_an_asynchronous_call_waits_for_nobody(run, device):
    run(2, asynchronous, device)


def streams_and_graphs(rank, size, device):
    side, data = torch.cuda.Stream(), torch.zeros(1 << 20, device=device)
    for is_async in (False, True, False, True):
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000 * rank)
            data.fill_(rank + 1)
            work = dist.all_reduce(data, async_op=is_async)
            assert work is None or work.wait()
            doubled = data * 2
            assert (doubled == 6).all()
    torch.cuda.synchronize()

    graph, all = torch.cuda.CUDAGraph(), torch.zeros(size << 20, device=device)
    with torch.cuda.graph(graph):
        dist.all_reduce(data)
        dist.all_gather_into_tensor(all, data + rank, async_op=True).wait()
    for value in (1, 5):
        data.fill_(value)
        graph.replay()
        assert all.view(size, -1).mean(1).tolist() == [2 * value, 2 * value + 1]

    for value in range(3):
        dist.all_reduce(fresh := torch.full([8 << 20], value, device=device))
        assert (fresh == 2 * value).all()
        del fresh
        torch.cuda.empty_cache()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_streams_and_graphs(run, device):
    run(2, streams_and_graphs, device)


def running_ahead(rank, size, device):
    """Rank 1 makes its calls only when those of rank 0 have returned."""
    side, data = dist.new_group(), torch.ones(4, device=device)
    theirs, message = torch.empty_like(data), torch.full_like(data, rank)
    dist.all_reduce(data)
    for is_first in (True, False):
        # In the first round the transfer loads its kernels, which would wait for the stream.
        if rank == 1 or is_first:
            dist.barrier(side)
        dist.send(message, 0) if rank == 1 else dist.recv(message, 1)
        dist.all_reduce(data)
        dist.all_reduce(data, async_op=True).wait()
        dist.all_to_all_single(theirs, data)
        if rank == 0 and not is_first:
            assert not torch.cuda.current_stream().query()
            dist.barrier(side)
        torch.cuda.synchronize()
    assert (theirs.tolist(), message.tolist()) == ([32] * 4, [1] * 4)

    if rank == 1:
        dist.barrier(side)
    with pytest.raises(dist.DistBackendError, match="the ranks disagree"):
        dist.all_reduce(data[: 1 + rank])
        if rank == 0:
            dist.barrier(side)
        dist.barrier()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_host_waits_for_no_rank(run, device):
    run(2, running_ahead, device)


def make_model(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(device)


def make_batch(device):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(1)).to(device)


def gradients(model, batch):
    model(batch).square().mean().backward()
    return [
        it.grad.full_tensor() if isinstance(it, DTensor) else it.grad for it in model.parameters()
    ]


def data_parallel(rank, size, device):
    batch = make_batch(device)
    expected = gradients(make_model(device), batch)
    low_rank = powerSGD_hook.PowerSGDState(None, 8, 2, min_compression_rate=0)
    hooks = [(None, default_hooks.fp16_compress_hook), (low_rank, powerSGD_hook.powerSGD_hook)]
    for hook in [None, *hooks]:
        model = DistributedDataParallel(make_model(device), find_unused_parameters=not hook)
        if hook:
            model.register_comm_hook(*hook)
        for _ in range(4):
            model.zero_grad()
            found = gradients(model, batch.chunk(size)[rank])
            assert_close(found, expected, rtol=0, atol=1e-3 if hook else 1e-6)


def test_ddp_and_its_hooks(run, device):
    run(2, data_parallel, device)


def on_a_mesh(rank, size, device):
    mesh, batch = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp")), make_batch(device)
    tensor = distribute_tensor(batch[:7], mesh, [Shard(0), Shard(1)])
    for places in ([Shard(1), Shard(0)], [Replicate(), Shard(1)], [Shard(0), Replicate()]):
        assert_close(tensor.redistribute(mesh, places).full_tensor(), batch[:7])
    partial = DTensor.from_local(batch, mesh, [Partial(), Partial("avg")])
    assert_close(partial.redistribute(mesh, [Shard(0), Replicate()]).full_tensor(), 2 * batch)
    # DTensor calls these two only on GPUs, and from C++.
    world = dist.group.WORLD
    columns = torch.ops._dtensor.shard_dim_alltoall(batch.chunk(size)[rank], 0, 1, world.group_name)
    assert_close(columns, batch.chunk(size, 1)[rank])
    assert_close(functional.broadcast(batch + rank, 3, world) + 0, batch + 3)

    expected = gradients(make_model(device), batch)
    own = batch.chunk(2)[mesh["dp"].get_local_rank()]
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(make_model(device), mesh["tp"], plan)
    assert_close(gradients(fully_shard(model, mesh=mesh["dp"]), own), expected)
    hybrid = fully_shard(make_model(device), mesh=mesh)
    checkpoint.save(hybrid.state_dict(), checkpoint_id="saved")
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    zeros = {name: 0 * it for name, it in make_model(device).state_dict().items() if rank == 0}
    state_dict.set_model_state_dict(hybrid, zeros, options=options)
    assert not any(it.full_tensor().any() for it in hybrid.parameters())
    checkpoint.load(hybrid.state_dict(), checkpoint_id="saved")
    assert_close(gradients(hybrid, batch.chunk(size)[rank]), expected)


def test_dtensor_and_fsdp2_on_a_mesh(run, device):
    run(4, on_a_mesh, device)


def pipelines(rank, size, device):
    # On a GPU even the shortest send waits for its receive.
    os.environ["FERROLANE_PROTO"] = "rndv_get"
    dist.destroy_process_group()
    dist.init_process_group(
        "ferrolane", store=dist.FileStore("again", size), rank=rank, world_size=size
    )
    batch, own = make_batch(device), [slice(2), slice(2, 3)][rank]
    expected = gradients(make_model(device), batch)[2 * rank :][:2]
    for kind in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        part = make_model(device)[own]
        stage = pipelining.PipelineStage(part, rank, size, torch.device(device))
        schedule = kind(stage, 4, loss_fn=nn.functional.mse_loss)
        schedule.step(batch) if rank == 0 else schedule.step(target=torch.zeros_like(batch))
        assert_close([it.grad for it in part.parameters()], expected)

    # Each rank has two stages, so it sends to the other and receives from it at the same time.
    whole = nn.Sequential(*make_model(device), nn.Linear(8, 8).to(device))
    expected, parts = gradients(copy.deepcopy(whole), batch), whole[rank::size]
    stages = [
        pipelining.PipelineStage(part, rank + number * size, 2 * size, torch.device(device))
        for number, part in enumerate(parts)
    ]
    schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, loss_fn=nn.functional.mse_loss)
    schedule.step(batch) if rank == 0 else schedule.step(target=torch.zeros_like(batch))
    assert_close([it.grad for it in parts.parameters()], [expected[:4], expected[4:]][rank])


def test_pipeline_schedules(run, device):
    run(2, pipelines, device)


def death(rank, size, device):
    """Rank 0 is in DDP with the dead rank, rank 2 waits for it, and rank 1 only for rank 2."""
    outer, upper, inner = (dist.new_group(it) for it in ([0, 3], [2, 3], [1, 2]))
    data = torch.ones(8, 8, device=device)
    if rank in (0, 3):
        model = DistributedDataParallel(make_model(device), process_group=outer)
        for _ in range(3):
            gradients(model, data)
    dist.barrier()
    if rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="rank 3 has died"):
        try:
            while rank == 0:
                gradients(model, data)
            dist.all_reduce(data, group=upper if rank == 2 else inner)
        finally:
            dist.destroy_process_group()


def test_a_killed_rank_is_named_by_all(run, device):
    run(4, death, device, statuses=[0, 0, 0, -signal.SIGKILL])


def absence(rank, size, device):
    hasty = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
    hasty.set_timeout(timedelta(milliseconds=200))
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="rank 1 did not take part .* 200ms"):
            dist.barrier(hasty)
    dist.barrier()
    if rank == 0:
        pending = dist.all_reduce(torch.ones(1), async_op=True)
        dist.distributed_c10d._abort_process_group()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            pending.wait()
    else:
        with pytest.raises(dist.DistBackendError, match="rank 0: it has aborted"):
            dist.recv(torch.ones(1), 0)


def test_a_time_out_and_an_abort(run):
    run(2, absence)


def exit_without_waiting(rank, size, device):
    time.sleep(0.3 * rank)
    work = dist.all_reduce(data := torch.ones(100_000, device=device), async_op=True)
    if rank == 1:
        assert work.wait() and (data == 2).all()
    sys.exit()


def test_a_rank_may_exit_without_waiting(run, device):
    run(2, exit_without_waiting, device)


def test_an_uncaught_exception_reaches_the_others(tmp_path):
    program = """
        import sys, torch, ferrolane.torch
        from torch import distributed as dist
        rank = int(sys.argv[1])
        dist.init_process_group("ferrolane", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        # Forked workers come and go.
        for batch in torch.utils.data.DataLoader(torch.ones(4), num_workers=1):
            dist.all_reduce(batch, async_op=True).wait()
        if rank == 1:
            raise ValueError(f"rank 7 has {batch.item()}")
        dist.barrier()
    """
    place, pipe = tmp_path / "store", {"stderr": subprocess.PIPE}
    with python(program, 0, place, **pipe) as first, python(program, 1, place, **pipe) as second:
        errors = first.communicate(timeout=3 * TIMEOUT)[1]
        assert "rank 1: it has ended with ValueError: rank 7 has 2.0" in errors
        assert first.returncode == second.wait(TIMEOUT) == 1
