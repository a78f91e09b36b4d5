"""Joins this process to a job of `python -m paddle.distributed.launch`."""

from __future__ import annotations

import os
from dataclasses import replace

import paddle.distributed as dist

from ..base import _checks
from ..base._devices import Place, find_place, is_cpu
from . import _collectives, _core
from ._split import WHOLE, Split

# Below about this many tokens a pass is bound by reading the weights, and every micro-batch would
# read them again.
_MICRO_BATCH = {"cpu": 16, "gpu": 128}


def join() -> tuple[int, int]:
    """Returns the rank and the world size. Initialises the process group if the caller has not."""
    if dist.get_world_size() > 1:
        if not dist.is_initialized():
            dist.init_parallel_env()
        _collectives.connect_barrier()  # This must precede anything that can fail on one machine.
        # Ranks on one machine share its cores.
        share = int(_core.describe()["threads"]) // int(os.environ.get("PADDLE_LOCAL_SIZE", 1))
        os.environ.setdefault("PADDLE_FAST_THREADS", str(max(share, 1)))
    return dist.get_rank(), dist.get_world_size()


def find_split(**sizes: int) -> Split:
    """Takes the numbers of tensor ranks and of stages, under the names that errors should use."""
    tensor, stages = (_checks.integer(name, size, 1) for name, size in sizes.items())
    if tensor * stages == 1:
        return WHOLE
    if (world := dist.get_world_size()) != tensor * stages:
        asked = " and ".join(f"{name}={size}" for name, size in sizes.items())
        raise ValueError(
            f"{asked} need {tensor * stages} processes, but this job has {world}; start it with "
            f"python -m paddle.distributed.launch --nproc_per_node {tensor * stages}"
        )
    return Split(tensor, stages, join()[0])


def own_place(device: str | None) -> Place:
    """Finds the device. With several ranks, "gpu" is the GPU that the launcher gave this rank."""
    own = device == "gpu" and dist.get_world_size() > 1
    return find_place(f"gpu:{dist.ParallelEnv().device_id}" if own else device)


def connect(split: Split, place: Place, **facts: object) -> Split:
    """Checks that the ranks agree on the split and on `facts`, and makes their groups.

    Returns the split with the micro-batch size that suits the device.
    """
    if split.world == 1:
        return split
    on_cpu = is_cpu(place)
    # Every rank runs the search, and they stay in step only if they round alike.
    arithmetic = _core.describe()["isa"] if on_cpu else "gpu"
    sizes = {"the number of tensor ranks": split.tensor, "the instruction set": arithmetic}
    _collectives.agree({**sizes, **facts})
    _collectives.connect(split.groups(), place)
    return replace(split, micro_batch=_MICRO_BATCH["cpu" if on_cpu else "gpu"])
