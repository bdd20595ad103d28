"""Puts local paths in the form that the readers expect: absolute, with "/" on every system."""

import os
import re
from urllib.request import url2pathname

_FILE_URI = re.compile(r"file:(//(localhost(?=/))?|(?=/))")


def is_url(name: str) -> bool:
    return "://" in name and not (name.startswith("/") or os.path.isabs(name))


def resolved(source: str | os.PathLike[str]) -> str:
    """Returns a path or a file URI as an absolute path with "/". Other URLs stay as they are."""
    name = os.fsdecode(source)
    if scheme := _FILE_URI.match(name):
        name = url2pathname(name[scheme.end() :])
    elif is_url(name):
        return name
    elif not isinstance(source, str) and re.match(r"https?:/", _with_slashes(name)):
        raise ValueError("a Path turns the // of a URL into /; pass the URL as a str")
    if not name:
        raise FileNotFoundError("the path is empty")
    name = _with_slashes(os.path.expanduser(name))
    # After a symbolic link, ".." cannot be resolved from the text alone.
    absolute = os.path.realpath if ".." in name.split("/") else os.path.abspath
    return _with_slashes(absolute(name))


def pieces(name: str) -> list[str]:
    """Splits a path into its root and the names below the root.

    A Windows drive or network share belongs to the root, even if it holds slashes. For example,
    "//host/share/a" gives `["//host/share", "a"]` on Windows.
    """
    drive, rest = os.path.splitdrive(name)
    first, *others = rest.split("/")
    return [drive + first, *others]


def _with_slashes(name: str) -> str:
    return name.replace(os.path.sep, "/")
