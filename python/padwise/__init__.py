"""Padded tensors straight from Arrow lists."""

from padwise._errors import DataError

__all__ = ["DataError"]
