"""Collectives, pencil transposes and halo exchanges among the ranks of a job.

>>> import numpy
>>> from ferrolane import groups
>>> group = groups.Group()  # the ranks of mpirun, torchrun or srun, or else this process
>>> grid = group.grid((4, 3, 2), axis_contiguous=True)
>>> x, y = grid.pencil("x", "float32"), grid.pencil("y", "float32")
>>> a, b = numpy.zeros(x.size, "float32"), numpy.zeros(y.size, "float32")
>>> x.view(a)[3, 2, 1] = 7
>>> routes = grid.transpose(x, a, y, b)
>>> float(y.view(b)[3, 2, 1]), y.memory_order
(7.0, 'yzx')
"""

import importlib
from typing import Any

from ._native import Context
from ._native.groups import (
    Grid,
    Group,
    Pencil,
    Timed,
    Transfer,
    all_to_all_workspace_nbytes,
    local_rank,
)

__all__ = [
    "Grid",
    "Group",
    "Pencil",
    "Timed",
    "Transfer",
    "all_to_all_workspace_nbytes",
    "from_mpi",
    "from_torch",
    "local_rank",
]


def from_mpi(comm: Any, context: Context | None = None) -> Group:
    """Joins the ranks of an mpi4py communicator, with the same numbers."""
    return Group.with_all_gather(comm.allgather, context)


def from_torch(process_group: Any = None, context: Context | None = None) -> Group:
    """Joins the ranks of a `torch.distributed` group or the world, with the same numbers."""
    distributed = importlib.import_module("torch.distributed")

    def all_gather(own: bytes) -> list[bytes]:
        parts = [b""] * distributed.get_world_size(process_group)
        distributed.all_gather_object(parts, own, process_group)
        return parts

    return Group.with_all_gather(all_gather, context)
