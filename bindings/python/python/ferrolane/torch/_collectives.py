"""PyTorch's collectives in terms of a group's, which take one contiguous tensor for each side.

Each takes the handle of the current stream last, on which it also makes any copies.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..groups import Group

Stream = int | None

_OPS: dict[Any, Any] = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "average",
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}

# Copies must work on parameters and on inference tensors, whichever thread makes them.
_untracked = torch.inference_mode


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _densely(input: Tensor, output: Tensor, call: Callable[[Tensor, Tensor], object]) -> None:
    """Calls it with contiguous tensors."""
    if input.is_contiguous() and output.is_contiguous():
        call(input, output)
        return
    with _untracked():
        dense = output.contiguous()
        call(dense if input is output else input.contiguous(), dense)
        output.copy_(dense)


def _operand(tensor: Tensor, op: ReduceOp) -> tuple[Tensor, Any]:
    """What is to be reduced, and the group's name for the operation."""
    if name := _OPS.get(op.op):
        return tensor, name
    # It is `PREMUL_SUM`.
    with _untracked():
        return (tensor * op.__getstate__()[1]).to(tensor.dtype), "sum"


def _join(tensors: Sequence[Tensor]) -> Tensor:
    with _untracked():
        return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _room_for(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))


def _spread(joined: Tensor, tensors: Sequence[Tensor]) -> None:
    with _untracked():
        for tensor, part in zip(tensors, joined.split([it.numel() for it in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _require_one_type(group: Group, *tensors: Tensor) -> None:
    """A group moves bytes, and `torch.cat` would convert them."""
    if len(types := {tensor.dtype for tensor in tensors}) > 1:
        group.refuse(f"the tensors differ in type: {', '.join(sorted(map(str, types)))}")


def _is_even(group: Group, tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors, of which there must be one for each rank, have one size."""
    if len(tensors) != group.size:
        group.refuse(f"the list has {len(tensors)} tensors for {group.size} ranks")
    return len({tensor.numel() for tensor in tensors}) == 1


def _require_even(group: Group, tensors: Sequence[Tensor]) -> None:
    if not _is_even(group, tensors):
        group.refuse("the tensors of the list differ in size")


def all_reduce(group: Group, tensor: Tensor, op: ReduceOp, stream: Stream) -> None:
    if tensor.is_sparse:
        return _all_reduce_sparse(group, tensor, op, stream)
    input, name = _operand(tensor, op)
    if input is tensor and tensor.is_contiguous():
        return group.all_reduce(tensor, name, dtype=_name_of(tensor.dtype), stream=stream)
    _densely(input, tensor, lambda a, b: group.all_reduce(a, name, output=b, stream=stream))


def _all_reduce_sparse(group: Group, tensor: Tensor, op: ReduceOp, stream: Stream) -> None:
    if op.op != ReduceOp.SUM:
        group.refuse("sparse tensors can only be summed")
    with torch.no_grad():
        own = tensor.coalesce()
        counts = own.indices().new_empty(group.size)
        group.all_gather(counts.new_full([1], len(own.values())), counts, stream=stream)

        def of_all(rows: Tensor) -> Tensor:
            parts = [rows.new_empty(count, *rows.shape[1:]) for count in counts.tolist()]
            all_gather_list(group, rows, parts, stream)
            return torch.cat(parts)

        indices, values = of_all(own.indices().T).T, of_all(own.values())
        summed = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
        tensor.copy_(summed.coalesce())


def reduce(
    group: Group, input: Tensor, output: Tensor, root: int, op: ReduceOp, stream: Stream
) -> None:
    input, name = _operand(input, op)
    output = output if root == group.rank else input.new_empty(0)
    _densely(input, output, lambda a, b: group.reduce(a, root, name, output=b, stream=stream))


def reduce_scatter(
    group: Group, input: Tensor, output: Tensor, op: ReduceOp, stream: Stream
) -> None:
    input, name = _operand(input, op)
    _densely(input, output, lambda a, b: group.reduce_scatter(a, b, name, stream=stream))


def reduce_scatter_list(
    group: Group, inputs: list[Tensor], output: Tensor, op: ReduceOp, stream: Stream
) -> None:
    _require_one_type(group, output, *inputs)
    if _is_even(group, inputs):
        return reduce_scatter(group, _join(inputs), output, op, stream)
    for root, input in enumerate(inputs):
        reduce(group, input, output, root, op, stream)


def broadcast(group: Group, tensor: Tensor, root: int, stream: Stream) -> None:
    if root == group.rank:
        return group.broadcast(tensor.contiguous(), root, stream=stream)
    _densely(tensor, tensor, lambda a, _: group.broadcast(a, root, stream=stream))


def all_gather(group: Group, input: Tensor, output: Tensor, stream: Stream) -> None:
    _require_one_type(group, input, output)
    _densely(input, output, lambda a, b: group.all_gather(a, b, stream=stream))


def all_gather_list(group: Group, input: Tensor, outputs: list[Tensor], stream: Stream) -> None:
    _require_one_type(group, input, *outputs)
    is_even, own = _is_even(group, outputs), outputs[group.rank]
    if input.numel() != own.numel():
        group.refuse(f"the input has {input.numel()} elements, but its output {own.numel()}")
    if is_even:
        all_gather(group, input, joined := _room_for(outputs), stream)
        return _spread(joined, outputs)
    _spread(input.reshape(-1), [own])
    for root, output in enumerate(outputs):
        broadcast(group, output, root, stream)


def gather(group: Group, input: Tensor, output: Tensor, root: int, stream: Stream) -> None:
    if root == group.rank:
        _require_one_type(group, input, output)
    _densely(input, output, lambda a, b: group.gather(a, b, root, stream=stream))


def gather_list(
    group: Group, input: Tensor, outputs: list[Tensor], root: int, stream: Stream
) -> None:
    if root != group.rank:
        return gather(group, input, input.new_empty(0), root, stream)
    _require_even(group, outputs)
    _require_one_type(group, *outputs)
    gather(group, input, joined := _room_for(outputs), root, stream)
    _spread(joined, outputs)


def scatter(group: Group, inputs: list[Tensor], output: Tensor, root: int, stream: Stream) -> None:
    if root == group.rank:
        _require_even(group, inputs)
        _require_one_type(group, output, *inputs)
    input = _join(inputs) if root == group.rank else output
    _densely(input, output, lambda a, b: group.scatter(a, b, root, stream=stream))


def all_to_all(
    group: Group,
    input: Tensor,
    input_rows: list[int],
    output: Tensor,
    output_rows: list[int],
    stream: Stream,
) -> None:
    """Empty lists split the rows evenly."""

    def counts(tensor: Tensor, rows: list[int]) -> list[int]:
        total = len(tensor) if tensor.ndim else 1
        rows = rows or [total // group.size] * group.size
        if sum(rows) != total or min(rows) < 0:
            group.refuse(f"the splits {rows} do not add up to the tensor's {total} rows")
        return [count * tensor.shape[1:].numel() for count in rows]

    _require_one_type(group, input, output)
    sends, receives = counts(input, input_rows), counts(output, output_rows)
    if stream is None:
        # Its plan is kept for the next call on these tensors.
        return _densely(input, output, lambda a, b: group.all_to_all(a, sends, b, receives))
    # A tensor with no element is on no GPU.
    input = input if input.numel() else input.new_empty(1)
    _densely(input, output, lambda a, b: group.all_to_all_v(a, sends, b, receives, stream=stream))


def all_to_all_list(
    group: Group, inputs: list[Tensor], outputs: list[Tensor], stream: Stream
) -> None:
    if not len(inputs) == len(outputs) == group.size:
        group.refuse(f"the lists have {len(inputs)} and {len(outputs)} tensors, not {group.size}")
    _require_one_type(group, *inputs, *outputs)
    sends, receives = ([tensor.numel() for tensor in it] for it in (inputs, outputs))
    all_to_all(group, _join(inputs), sends, joined := _room_for(outputs), receives, stream)
    _spread(joined, outputs)
