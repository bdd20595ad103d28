"""Sizes as people write them."""

import re
from fractions import Fraction

from padwise._util._arguments import integer

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str, name: str = "size") -> int:
    """Bytes, from a number or from text such as "500MB" or "1.5 GiB"."""
    if not isinstance(size, str):
        return integer(name, size, minimum=1)
    match = _SIZE.fullmatch(size)
    if not match:
        raise ValueError(f'{name} must be a number of bytes or such as "500MB", not {size!r}')
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return integer(name, int(Fraction(number) * (1024 if binary else 1000) ** power), minimum=1)
