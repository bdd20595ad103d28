"""Matches globs against local and remote folders."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from padwise._files import filenames, paths
from padwise._files.file import MissingFiles
from padwise._files.route import is_http, unquoted
from padwise._files.storage.store import Entry, Store

WILDCARD = re.compile(r"[*?[]")


def matching(store: Store, pattern: str) -> tuple[str, list[Entry]]:
    """Returns the folder in which a glob starts, and the entries that the glob matches.

    Raises MissingFiles if nothing matches.
    """
    pieces = paths.pieces(pattern)
    # Wildcards are not looked for in a drive or a host, because "?" starts a long Windows path and
    # "[" starts an IPv6 address.
    first = 3 if is_http(pattern) else 1
    fixed = next((at for at in range(first, len(pieces)) if WILDCARD.search(pieces[at])), None)
    root, rest = "/".join(pieces[:fixed]), [unquoted(pattern, piece) for piece in pieces[fixed:]]
    exists = fixed is not None and (not root or store.entry(root) is not None)
    matches = dict.fromkeys(_glob(store, root, rest) if exists else ())
    if not matches:
        raise MissingFiles(f"no file matches {pattern}; check the pattern and the working folder")
    return root, list(matches)


def _glob(store: Store, folder: str, pieces: list[str]) -> Iterator[Entry]:
    """Yields the entries below `folder` that match `pieces`, which is a glob split at "/"."""
    piece, *rest = pieces
    children = store.children(folder)
    if piece == "**" and rest:
        yield from _glob(store, folder, rest)
        for child in children:
            # As in a shell, ** follows no link, so it cannot go round in circles.
            if child.is_folder and not (
                filenames.is_hidden(child.base) or os.path.islink(child.name)
            ):
                yield from _glob(store, child.name, pieces)
        return
    matches = [child for child in children if child.base == piece] or [
        child
        for child in children
        if fnmatchcase(child.base, piece)
        and (filenames.is_hidden(piece) or not filenames.is_hidden(child.base))
    ]
    for match in matches:
        if not rest:
            yield match
        elif match.is_folder:
            yield from _glob(store, match.name, rest)
