"""Who the ranks are, and how they agree on when a stream ends."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

from padwise._stream._shares import Share
from padwise._util._distributed import initialized_distributed

T = TypeVar("T")

_FAILED, _ENDED, _READY = range(3)

_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def own_share(rank: int | None, world_size: int | None) -> Share:
    distributed = initialized_distributed()
    if world_size is None:
        world_size = distributed.get_world_size() if distributed else 1
    if rank is None and world_size > 1:
        if not distributed:
            raise ValueError(f"world_size is {world_size} and there is no process group; give rank")
        rank = distributed.get_rank()
    if (rank or 0) >= world_size:
        raise ValueError(f"rank must be less than world_size, {world_size}, not {rank}")
    return Share(rank or 0, world_size)


def require_process_group() -> None:
    if not initialized_distributed():
        raise ValueError(
            "ranks that read a Stream need a process group to stop together; call "
            "torch.distributed.init_process_group first, or set even_batches=False"
        )


def in_step(items: Iterator[T]) -> Iterator[T]:
    """`items`, for as long as every rank has one more."""
    group = _side_group()
    while True:
        try:
            item = next(items, None)
        except Exception:
            with suppress(RuntimeError):  # the others may be gone, and this error matters more
                _vote(group, _FAILED)
            raise
        worst, best = _vote(group, _ENDED if item is None else _READY)
        if worst == _FAILED:
            raise RuntimeError("another rank failed to load its batch; see its error")
        if item is None or worst == _ENDED:
            break
        yield item
    if best == _READY:
        warnings.warn(
            "one rank ran out of rows, so all stopped, and rows were left over on the others; "
            "even_batches=False gives every row",
            stacklevel=3,
        )


def _side_group() -> Any:
    """A group on the CPU, where a vote neither waits for the GPU nor falls among its messages."""
    distributed = initialized_distributed()
    world = distributed.group.WORLD
    if world not in _side_groups:
        _side_groups[world] = distributed.new_group(backend="gloo")
    return _side_groups[world]


def _vote(group: Any, status: int) -> tuple[int, int]:
    """The lowest and the highest status of any rank."""
    import torch

    votes = torch.tensor([status, -status], device="cpu")
    torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN, group)
    lowest, negated_highest = votes.tolist()
    return lowest, -negated_highest
