"""Checks on arguments, so that a bad one fails where it was given and in the same words."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")

INT64_MAX = 2**63 - 1


def integer(name: str, value: Any, minimum: int = 0, maximum: int = INT64_MAX) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {number}")
    return number


def optional_integer(name: str, value: Any, minimum: int = 0) -> int | None:
    return None if value is None else integer(name, value, minimum)


def shard(num_shards: Any, index: Any) -> tuple[int, int]:
    """The index, and the number of shards that it is one of."""
    num_shards, index = integer("num_shards", num_shards, 1), integer("index", index, -INT64_MAX)
    if not 0 <= index < num_shards:
        raise IndexError(f"shard {index} is out of range for {num_shards} shards")
    return index, num_shards


def random_seed(value: Any) -> int:
    """Any seed that torch accepts, as an unsigned 64-bit number."""
    return integer("seed", value, -(2**63), 2**64 - 1) % 2**64


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: T, allowed: tuple[Any, ...]) -> T:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def column_names(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """The distinct names in order. One string is one name."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(each, str) for each in names):
        raise TypeError(f"{name} must be a list of column names, not {value!r}")
    return tuple(dict.fromkeys(names))
