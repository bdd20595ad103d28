"""Finds this process's rank, and combines a number from each of the ranks."""

import weakref
from collections.abc import Iterator
from typing import Any

from padwise._stream.node import Share
from padwise._util.optional import initialized_distributed, model_parallel_peers

_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def checked_group(group: Any) -> Any:
    distributed = initialized_distributed()
    if group is None or (distributed and isinstance(group, distributed.ProcessGroup)):
        return group
    if distributed and group == distributed.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is no member of process_group; pass the group that it is in")
    raise TypeError(f"process_group must be a torch.distributed.ProcessGroup, not {group!r}")


def own_share(rank: int | None, world_size: int | None, group: Any) -> Share:
    """Returns this process's share. The process group supplies any argument that is None."""
    distributed, peers = initialized_distributed(), peers_in(group, world_size)
    if world_size is None:
        world_size = distributed.get_world_size(group) // peers if distributed else 1
    if rank is None and world_size > 1:
        if not distributed:
            raise ValueError(f"world_size is {world_size} and there is no process group; give rank")
        rank = distributed.get_rank(group) // peers
    if (rank or 0) >= world_size:
        raise ValueError(f"rank must be less than world_size, {world_size}, not {rank}")
    return Share(rank or 0, world_size)


def peers_in(group: Any, world_size: int | None) -> int:
    """Returns how many ranks take each share, unless the user's arguments lay them out."""
    distributed, peers = initialized_distributed(), model_parallel_peers()
    if group is None and distributed and world_size in (None, group_size(None) // peers):
        return peers
    return 1


def group_size(group: Any) -> int:
    return int(initialized_distributed().get_world_size(group))


def require_process_group() -> None:
    if not initialized_distributed():
        raise ValueError(
            "ranks that read a Stream need a process group to stop together; call "
            "torch.distributed.init_process_group first, or set even_batches=False"
        )


def totals(group: Any, *numbers: float) -> list[float]:
    """Returns the sum of each of `numbers` over the ranks."""
    return _reduce(group, numbers, "SUM")


def extremes(group: Any, number: float) -> tuple[float, float]:
    """Returns the lowest and the highest of every rank's `number`."""
    lowest, negated_highest = _reduce(group, (number, -number), "MIN")
    return lowest, -negated_highest


def _side_group(group: Any) -> Any:
    """Returns a CPU process group with the same ranks as `group`, for voting.

    There a vote neither waits for the GPU nor gets mixed up with the messages of `group`.
    """
    distributed = initialized_distributed()
    group = group or distributed.group.WORLD
    if group not in _side_groups:
        timeout = _timeout(group) or distributed.constants.default_pg_timeout
        if group is distributed.group.WORLD:
            _side_groups[group] = distributed.new_group(backend="gloo", timeout=timeout)
        else:
            # `new_group` names a group by counting its own calls, so even the processes outside
            # `group` would have to call it. The group is built directly instead.
            own_store = distributed.distributed_c10d._get_process_group_store(group)
            store = distributed.PrefixStore("padwise", own_store)
            side = distributed.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
            _side_groups[group] = side
    return _side_groups[group]


def _timeout(group: Any) -> Any:
    """Returns the longest timeout of the group's backends, or None if none has one.

    This reads private attributes, because torch has no public way to ask.
    """
    options: Iterator[Any] = (
        getattr(group._get_backend(device), "options", None) for device in group._device_types
    )
    return max((option._timeout for option in options if hasattr(option, "_timeout")), default=None)


def _reduce(group: Any, numbers: tuple[float, ...], operation: str) -> list[float]:
    import torch

    values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    _side_group(group).allreduce([values], getattr(torch.distributed.ReduceOp, operation)).wait()
    return values.tolist()
