"""The public `mix`."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from padwise._data import _mixing
from padwise._data._dataset import Dataset, view_of
from padwise._data._mix_report import MixReport, Name
from padwise._data._mixing import MixOptions
from padwise._stream._mix import Mix
from padwise._stream._stream import Stream
from padwise._util import _arguments

Data = TypeVar("Data", Dataset, Stream)

#: The core numbers them in 16 bits.
_MOST_SOURCES = 2**16


def mix(
    sources: Sequence[Data] | Mapping[str, Data],
    weights: Iterable[float] | Mapping[str, float],
    *,
    by: Literal["tokens", "rows"] = "tokens",
    size: int | None = None,
    seed: int = 0,
    source_column: str | None = None,
    after: MixReport | None = None,
) -> Data:
    """The rows of several sources, in shares that hold in every prefix. See its `report`.

    Args:
        sources: A list or dict of `Dataset`s, which gives a view, or of `Stream`s.
        weights: One for each, in the same form. They need not add up to 1.
        by: Whether the weights, and `size`, count "tokens" or "rows".
        size: Over all ranks together. By default, the most that needs no source twice.
        seed: Fixes the order in which each `Dataset` is read, which is new each time round.
        source_column: The name of a column to add, with the number of each row's source.
        after: The report of an earlier mix of `Dataset`s, to go on where it stopped in each.

    Example:
        >>> web = padwise.Dataset({"input_ids": [[1] * 10] * 80})
        >>> books = padwise.Dataset({"input_ids": [[2] * 100] * 10})
        >>> mixed = padwise.mix({"web": web, "books": books}, {"web": 0.8, "books": 0.2})
        >>> mixed.report["web"].tokens, mixed.report["books"].tokens
        (800, 200)
    """
    named = _by_name("sources", sources)
    if not 0 < len(named) <= _MOST_SOURCES:
        raise ValueError(f"there must be 1 to {_MOST_SOURCES:,} sources, not {len(named):,}")
    if isinstance(weights, Mapping) != isinstance(sources, Mapping):
        raise TypeError("sources and weights must both be lists, or both be dicts")
    if not isinstance(source_column, str | None):
        raise TypeError(f"source_column must be a name, not {source_column!r}")
    options = MixOptions(
        tuple(named),
        _shares(_by_name("weights", weights), list(named)),
        _arguments.choice("by", by, ("tokens", "rows")),
        _arguments.optional_integer("size", _whole(size), 1),
        _arguments.random_seed(seed),
        source_column,
    )
    first, *others = named.values()
    if all(isinstance(each, Dataset) for each in named.values()):
        view, report = _mixing.mix(list(map(view_of, named.values())), options, after)
        mixed = first._of(view, next(filter(None, (it._cache_dir for it in named.values())), None))
        mixed._report = report
    elif all(isinstance(each, Stream) for each in named.values()):
        if after is not None:
            raise ValueError("after is for Datasets; a Stream goes on from a Loader's state")
        mixed = first._derive(Mix(tuple(it._root for it in named.values()), options), *others)
    else:
        kinds = ", ".join(sorted({type(each).__name__ for each in named.values()}))
        raise TypeError(
            f"the sources must all be padwise.Dataset or all padwise.Stream, but are {kinds}; "
            "wrap each in one of these"
        )
    return mixed  # type: ignore[no-any-return]


def _by_name(what: str, values: Any) -> dict[Name, Any]:
    if isinstance(values, Mapping):
        return dict(values)
    if not isinstance(values, Sequence) and not getattr(values, "ndim", 0):
        raise TypeError(f"{what} must be a list or a dict, not a {type(values).__name__}")
    return dict(enumerate(values.tolist() if hasattr(values, "tolist") else values))


def _shares(weights: dict[Name, Any], names: list[Name]) -> tuple[float, ...]:
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"source {missing[0]!r} has no weight")
    if len(weights) > len(names):
        raise ValueError(f"weight {next(it for it in weights if it not in names)!r} has no source")
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
            raise TypeError(f"the weight of source {name!r} must be a number, not {weight!r}")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of source {name!r} must be 0 or more, not {weight}")
    if not (total := math.fsum(weights.values())):
        raise ValueError("all weights are 0")
    return tuple(float(weights[name]) / total for name in names)


def _whole(size: Any) -> Any:
    """People write 1e9 for a billion tokens."""
    return int(size) if isinstance(size, float) and size.is_integer() else size
