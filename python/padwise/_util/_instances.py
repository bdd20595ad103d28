"""Recognizing the objects of optional libraries."""

import sys


def is_a(value: object, module: str, class_name: str) -> bool:
    """Like `isinstance`, but imports nothing: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
