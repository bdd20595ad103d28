"""Checks on arguments, so that a bad one fails where it was given, with consistent wording."""

import operator
import re
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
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
    """Checks the arguments of a `shard` method, and returns them as `(index, num_shards)`."""
    num_shards, index = integer("num_shards", num_shards, 1), integer("index", index, -INT64_MAX)
    if not 0 <= index < num_shards:
        raise IndexError(f"shard {index} is out of range for {num_shards} shards")
    return index, num_shards


def random_seed(value: Any) -> int:
    """Accepts any seed that torch does, and returns it as an unsigned 64-bit number."""
    return integer("seed", value, -(2**63), 2**64 - 1) % 2**64


def optional_flag(name: str, value: object) -> bool | None:
    return None if value is None else flag(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: T, allowed: tuple[Any, ...]) -> T:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def check_keywords(given: Mapping[str, object], known: Collection[str]) -> None:
    """Raises `TypeError` for any option in `given` that is not one of the `known` ones."""
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"there is no option {unknown[0]!r}; the options are: {', '.join(known)}")


def column_names(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct names in `value`, in order. A single string counts as one name."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(column, str) for column in names):
        raise TypeError(f"{name} must be a list of column names, not {value!r}")
    return tuple(dict.fromkeys(names))


_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str, name: str = "size") -> int:
    """Returns a number of bytes, given as a number or as text such as "500MB" or "1.5 GiB"."""
    if not isinstance(size, str):
        return integer(name, size, minimum=1)
    match = _SIZE.fullmatch(size)
    if not match:
        raise ValueError(f'{name} must be a number of bytes or such as "500MB", not {size!r}')
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return integer(name, int(Fraction(number) * (1024 if binary else 1000) ** power), minimum=1)
