"""A backend of `torch.distributed`, for CPU and CUDA tensors. Its ranks may share a GPU.

import ferrolane.torch
torch.distributed.init_process_group("ferrolane")
"""

from torch.distributed import Backend

from ._process_group import NAME, ProcessGroup

__all__ = ["ProcessGroup"]

Backend.register_backend(NAME, ProcessGroup.create, extended_api=True, devices=["cpu", "cuda"])
