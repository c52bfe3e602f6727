"""Importing this adds the backend "rankwire" to `torch.distributed`, for CPU and CUDA tensors."""

from typing import Any

import torch.distributed as dist

from ._process_group import ProcessGroup
from ._world import World

__all__ = ["ProcessGroup"]

# That of the default group, if this is its backend.
_default: World | None = None


def _create(options: Any, _backend_options: object) -> ProcessGroup:
    global _default
    ranks, timeout = list(options.global_ranks_in_group), options.timeout
    if ranks and _default and _default.is_open:
        return ProcessGroup(_default, ranks, timeout, owns_world=False)
    world = World(options.store, options.group_rank, options.group_size, timeout)
    if not ranks:
        _default = world
    return ProcessGroup(world, list(range(options.group_size)), timeout, owns_world=True)


dist.Backend.register_backend("rankwire", _create, extended_api=True, devices=["cpu", "cuda"])
