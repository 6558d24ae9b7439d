"""The methods that `torch.distributed` calls, from Python and from C++."""

import atexit
import functools
import multiprocessing.util
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ReduceOp

from .. import Error
from ..groups import Group, Transfer
from . import _collectives as collectives
from . import _meeting
from ._errors import QUOTE, translate
from ._queue import Queue
from ._work import CombinedWork, TransferWork, Work

NAME = "ferrolane"
# How long a process that is ending waits for the collectives that it has called.
EXIT_TIMEOUT = 10.0

Tensors = list[Tensor]

# Those that have not been shut down, each with the process that has made it.
_open: dict["ProcessGroup", int] = {}


def _flat(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


def _op(options: Any) -> ReduceOp:
    """Callers of `allreduce` itself may give an operation, or nothing."""
    op = getattr(options, "reduceOp", options)
    return op if type(op) is ReduceOp else ReduceOp(ReduceOp.SUM if op is None else op)


class ProcessGroup(distributed.ProcessGroup):
    """What `init_process_group("ferrolane")` and `new_group` make."""

    # PyTorch asks these of the backend of a group.
    supports_splitting = True
    supports_coalescing = supports_time_estimate = False
    options = None

    def __init__(self, store: distributed.Store, group: Group, global_ranks: Sequence[int]) -> None:
        super().__init__(group.rank, group.size)
        self._store, self._ranks, self._queue = store, global_ranks, Queue(global_ranks)
        self._name = self._description = ""
        self._coalesced: list[Work] | None = None
        self._group: Group | None = group
        group._borrow_arrays()
        if not _open:
            # A child of `multiprocessing` may skip `atexit`.
            multiprocessing.util.Finalize(None, _leave_all, exitpriority=0)
        _open[self] = os.getpid()

    @classmethod
    def create(cls, given: Any, _options: object) -> "ProcessGroup":
        """The function that is registered with PyTorch."""
        try:
            group = _meeting.meet(given.store, given.group_rank, given.group_size, given.timeout)
        except Error as error:
            raise translate(error, given.global_ranks_in_group) from error
        return cls(given.store, group, given.global_ranks_in_group)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        """All ranks call it. One that joins no group lists the ranks of another's."""
        own, parts = self.rank(), []
        color, key = (ranks[0], ranks.index(own)) if own in ranks else (None, 0)
        self._queue.run(self.group, lambda group, _: parts.append(group.split(color, key)), [()])
        if not (part := parts[0]):
            return None
        store = distributed.PrefixStore(f"{group_name}/", self._store)
        global_ranks = [self._ranks[it] for it in ranks] if self._ranks else ranks
        split = ProcessGroup(store, part, global_ranks)
        split.setGroupName(group_name or "")
        split.setGroupDesc(group_desc or f"{self._description}:split")
        if timeout:
            split.set_timeout(timeout)
        return split

    def eager_connect_single_device(self, device: torch.device) -> None:
        """PyTorch tells a group that is written in Python of its `device_id` only here."""
        self.bound_device_id = device

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """`new_group` meets through the store, so the ranks that it leaves out have no part."""

    def _set_sequence_number_for_group(self) -> None:
        """The ranks compare their calls in place of numbering them."""

    @property
    def group(self) -> Group:
        """The group under it, whose `explain` gives the transports to a rank."""
        if self._group is None:
            raise distributed.DistBackendError("the process group has been destroyed")
        return self._group

    def _run(
        self,
        collective: Callable[..., None],
        calls: Iterable[tuple[object, ...]],
        inputs: Tensors,
        outputs: Tensors,
        options: Any,
    ) -> Work:
        """Calls the collective with each of these tuples of arguments, as one piece of work."""
        is_async = getattr(options, "asyncOp", True)
        return self._note(self._queue.run(self.group, collective, calls, inputs, outputs, is_async))

    def _note(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _start_coalescing(self, _device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, _device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return CombinedWork(works)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensors, op = tensors if isinstance(tensors, list) else [tensors], _op(opts)
        return self._run(collectives.all_reduce, [(it, op) for it in tensors], [], tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        calls = [(it, it, opts.rootRank, opts.reduceOp) for it in tensors]
        return self._run(collectives.reduce, calls, [], tensors, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        calls = [(*pair, _op(opts)) for pair in zip(inputs, outputs, strict=True)]
        return self._run(collectives.reduce_scatter_list, calls, _flat(inputs), outputs, opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        calls = [(*pair, _op(opts)) for pair in zip(inputs, outputs, strict=True)]
        return self._run(collectives.reduce_scatter, calls, inputs, outputs, opts)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> Work:
        tensors = tensors if isinstance(tensors, list) else [tensors]
        calls = [(it, getattr(opts, "rootRank", opts)) for it in tensors]
        return self._run(collectives.broadcast, calls, [], tensors, opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        calls = zip(inputs, outputs, strict=True)
        return self._run(collectives.all_gather_list, calls, inputs, _flat(outputs), opts)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """It has a list of outputs for each rank, and `allgather` one for each input."""
        return self.allgather([list(it) for it in zip(*outputs, strict=True)], inputs, opts)

    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        calls = zip(inputs, outputs, strict=True)
        return self._run(collectives.all_gather, calls, inputs, outputs, opts)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [input], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        (input,), parts = inputs, _flat(outputs)
        calls = [(input, parts, opts.rootRank)]
        return self._run(collectives.gather_list, calls, inputs, parts, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        calls = [(input, output, opts.rootRank)]
        return self._run(collectives.gather, calls, [input], [output], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        (output,), parts = outputs, _flat(inputs)
        calls = [(parts, output, opts.rootRank)]
        return self._run(collectives.scatter, calls, parts, outputs, opts)

    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        calls = [(input, list(input_rows), output, list(output_rows))]
        return self._run(collectives.all_to_all, calls, [input], [output], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        inputs, outputs = list(inputs), list(outputs)
        return self._run(collectives.all_to_all_list, [(inputs, outputs)], inputs, outputs, opts)

    def barrier(self, opts: Any = None) -> Work:
        """Once the group has used a GPU, it also waits for the current stream, as NCCL's does."""
        gpu = self._queue.gpu
        reached = torch.cuda.current_stream(gpu).record_event() if gpu else None

        def barrier(group: Group, _stream: None) -> None:
            if reached:
                reached.synchronize()
                group.synchronize()
            group.barrier()

        return self._run(barrier, [()], [], [], opts)

    def _transfer(self, start: Callable[[Tensor], Transfer], tensors: Tensors) -> Work:
        (tensor,) = tensors
        if tensor.is_cuda:
            self._queue.gpu = tensor.device
        try:
            return self._note(TransferWork(tensors, start(tensor), self._ranks))
        except Error as error:
            raise translate(error, self._ranks) from error

    def send(self, tensors: Tensors, rank: int, tag: int = 0) -> Work:
        return self._transfer(functools.partial(self.group.send, rank=rank, tag=tag), tensors)

    def recv(self, tensors: Tensors, rank: int | None, tag: int = 0) -> Work:
        return self._transfer(functools.partial(self.group.recv, rank=rank, tag=tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def shutdown(self) -> None:
        """Waits for the collectives that have been called, and leaves the group."""
        failure = sys.exception()
        self._leave(failure if isinstance(failure, RuntimeError) else None, None)

    def abort(self) -> None:
        """Fails the group's operations on all ranks."""
        if self._group:
            self._group.abort("it has aborted the process group")
            self._queue.gpu = None
        self._leave(None, EXIT_TIMEOUT)

    def _leave(self, failure: BaseException | None, timeout: float | None) -> None:
        group, self._group = self._group, None
        if group is None:
            return
        del _open[self]
        if not _open:
            _meeting.contexts.clear()
        if failure:
            # The others then learn of a death in a group that they are not in.
            group.abort(f"{QUOTE}{type(failure).__name__}: {str(failure)[:1000]}")
        if not self._queue.close(timeout):
            group.abort("it has left with collectives that were not waited for")
        try:
            group.synchronize()
        except Error as error:
            # On a GPU, the call that has failed may have been the last one, and have returned.
            if self._queue.gpu and not failure:
                warnings.warn(str(translate(error, self._ranks)), RuntimeWarning, stacklevel=1)

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.set_timeout(timeout.total_seconds())

    def get_group_store(self) -> distributed.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """While PyTorch sets a group up, any device makes it look for a backend in C++."""
        is_set_up = self in distributed.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if is_set_up else []

    def _get_backend(self, _device: torch.device) -> "ProcessGroup":
        return self

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # Their names in later releases of PyTorch.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base
    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing
    get_backend = _get_backend


@atexit.register
def _leave_all() -> None:
    """Programs often end without `destroy_process_group`."""
    for group, process in list(_open.items()):
        if process == os.getpid():
            group._leave(getattr(sys, "last_value", None), EXIT_TIMEOUT)
