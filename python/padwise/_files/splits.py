"""Chooses one split of the files that were found, or says how the user can."""

from collections import defaultdict
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from typing import TypeVar

from padwise._errors import DataError
from padwise._files.manifest import SavedShard
from padwise._files.split_names import splits_of
from padwise._files.storage.store import Entry
from padwise._util.messages import option

SplitName = TypeVar("SplitName", bound=str | None)
#: A file to read, and its entry in a manifest if it has one.
Found = tuple[Entry, SavedShard | None]


def of_split(source: str, root: str, found: list[Found], split: str | None) -> list[Found]:
    """Returns the files of `split`. If `split` is None, all files must be in the same split."""
    splits = splits_of([entry.below(root) for entry, _ in found])
    by_split: dict[str | None, list[Found]] = defaultdict(list)
    for names, file in zip(splits, found, strict=True):
        if len(names) > 1 and (split in names or (split is None and len(set(splits)) > 1)):
            raise DataError(
                f"{source} holds several splits, and the path of {file[0].name} names "
                f"{' and '.join(map(repr, names))}; pass the files that you want as a list, or "
                "rename it"
            )
        by_split["_".join(names) or None].append(file)
    if split is not None and list(by_split) == [None]:
        given = option(f"split={split!r}", f"--split {split}")
        raise DataError(f"{source} has no splits; leave out {given}")
    chosen = choose(source, by_split, split, lambda name: _pattern(name, by_split[name], found))
    return by_split[chosen]


def _pattern(split: str, own: list[Found], found: list[Found]) -> str | None:
    """Returns a simple path or glob that picks exactly the split's files, `own`, or else None."""
    folder = own[0][0].parent
    while not all(entry.name.startswith(folder + "/") for entry, _ in own):
        folder = folder.rpartition("/")[0]
    below = [file for file in found if file[0].name.startswith(folder + "/")]
    if below == own:
        return folder
    depth = None if any(entry.parent != folder for entry, _ in own) else 1

    def picks(pattern: str, file: Entry) -> bool:
        """Returns whether the file's name, or that of a folder on its path, matches `pattern`."""
        names = file.below(folder).split("/")
        return any(fnmatchcase(name, pattern) for name in names[:depth])

    for pattern in (f"{split}*", f"{split}.*", f"{split}-*", f"*{split}*"):
        if [file for file in below if picks(pattern, file[0])] == own:
            return f"{folder}/{pattern}" if depth else f"{folder}/**/{pattern}"
    return own[0][0].name if len(own) == 1 and own[0][1] is None else None


def choose(
    source: str,
    names: Collection[SplitName],
    split: str | None,
    path_of: Callable[[str], str | None],
) -> SplitName:
    """Returns `split` if it is among `names`, or the only name if `split` is None.

    Otherwise it raises a DataError that lists the splits. `path_of` gives the path of a split's
    files, which that message offers as an example.
    """
    for name in names:
        if len(names) == 1 if split is None else name == split:
            return name
    named = sorted((str(name) for name in names if name), key=lambda name: (name != "train", name))
    listing = ", ".join(map(repr, named)) + ("" if len(named) == len(names) else " and other files")
    if split is not None:
        raise DataError(f"{source} has no split {split!r}, only {listing}")
    example = f" as in {path!r}," if (path := path_of(named[0])) else ""
    wanted = option(f"Dataset split={named[0]!r}", f"--split {named[0]}")
    raise DataError(
        f"{source} holds several splits: {listing}; pass the files of one,{example} "
        f"or give {wanted}"
    )
