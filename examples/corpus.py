"""Real text that every machine with Python has: the standard library's docstrings."""

import ast
import functools
import sysconfig
import warnings
from pathlib import Path


@functools.cache
def docstrings() -> tuple[str, ...]:
    """A few thousand texts, from a few words to a few thousand, in a fixed order."""
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    texts: list[str] = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
        found = (ast.get_docstring(node) for node in ast.walk(tree) if isinstance(node, documented))
        texts.extend(filter(None, found))
    return tuple(texts)
