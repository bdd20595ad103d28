"""Turns paths, folders, globs and URLs into the list of files that hold the rows."""

import errno
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, TypeVar

from padwise._errors import DataError, escaped
from padwise._files import filenames, manifest, paths
from padwise._files.datatrove import refuse_datatrove
from padwise._files.file import RETRIES, File, MissingFiles, TokenLayout, cut_off
from padwise._files.globs import WILDCARD, matching
from padwise._files.manifest import INFO, MANIFEST, SPLITS, STATE, SavedShard
from padwise._files.options import ReadOptions, read_option
from padwise._files.pairs import is_megatrons, merged_pairs, pair_of
from padwise._files.partitions import with_partitions
from padwise._files.paths import is_url
from padwise._files.route import is_http, routed
from padwise._files.split_names import splits_of
from padwise._files.splits import Found, choose, of_split
from padwise._files.storage.filesystems import HubCommits
from padwise._files.storage.remote import note_version
from padwise._files.storage.retry import Retry
from padwise._files.storage.store import Entry, Store
from padwise._files.tables import refuse_dead_files

T = TypeVar("T")
U = TypeVar("U")

_REQUESTS_AT_ONCE = 8
#: With more remote files than this, `find` does not ask for their versions, so that opening stays
#: quick. Each process then notes the version of a file when it first reads that file.
_MOST_VERSIONS_ASKED = 1000

# Folders whose presence means that the files beside them are not simply the table's rows.
_NOT_PLAIN_FILES = {
    "_delta_log": "is a Delta table, which keeps deleted rows in its files; export it to Parquet",
    "_temporary": "holds the output of an unfinished job; finish it, or remove _temporary",
}


def find(
    sources: Sequence[str | os.PathLike[str]],
    *,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    retries: int = RETRIES,
    options: ReadOptions | None = None,
) -> list[File]:
    """Returns the data files of all the sources, in order. Each source has at least one.

    Sources that are all files from an earlier call are not looked up again.
    """
    files = [source for source in sources if isinstance(source, File)]
    if len(files) < len(sources):
        format = options.format if options else None
        files = _search(sources, split, format, storage_options, retries)
    files = [replace(file, keeps_index=True, strict_csv=True) for file in files]
    if options and options.given() and files:
        files = [replace(file, options=options) for file in files]
        options.require_use({file.named_format for file in files}, files[0].name)
    return files


def _search(
    sources: Sequence[str | os.PathLike[str]],
    split: str | None,
    format: str | None,
    storage_options: Mapping[str, Any] | None,
    retries: int,
) -> list[File]:
    base = Store(dict(storage_options or {}), Retry(retries))
    names, commits = list(map(paths.resolved, sources)), HubCommits(base.options)
    remote = any(map(is_url, names))
    located = [_locate(base, commits, name) for name in names]

    def expand(source: tuple[Store, str]) -> list[tuple[Store, Entry, SavedShard | None]]:
        store, name = source
        found = _expand(store, name, split, format)
        if format is None:
            refuse_datatrove(store, name, (entry for entry, _ in found))
        return [(store, entry, shard) for entry, shard in found]

    groups = _map(expand, located, remote)
    files = _map(lambda found: _checked(*found), list(chain(*groups)), remote)
    found_by = [name for (_, name), group in zip(located, groups, strict=True) for _ in group]
    files = with_partitions(files, found_by)
    if any(filenames.partner(file.name) for file in files):
        files = merged_pairs(files, _map(pair_of, files, remote))
    if remote and len(files) <= _MOST_VERSIONS_ASKED:
        _map(note_version, files, remote)
    # Some shards may be empty, but if all of them are, an export has probably failed.
    if files and all(file.is_local and not file.size for file in files):
        raise cut_off(files[0], "it is empty")
    return files


def find_tokens(sources: Sequence[str | os.PathLike[str]], layout: TokenLayout) -> list[File]:
    """Returns the flat token files of the sources. In a folder, they are known by extension."""
    store, files, found_by = Store({}, Retry(RETRIES)), [], []
    if not sources:
        raise ValueError("path is an empty list; give at least one")
    for name in map(paths.resolved, sources):
        if is_url(name):
            shown = routed(name)[0]
            raise ValueError(
                f"token files are mapped, so {escaped(shown)} must be downloaded first"
            )
        entries = _token_entries(store, name)
        if not entries:
            raise MissingFiles(f"{name} holds no .bin, .npy or .ds file; check the path")
        files += [replace(store.file(entry), layout=layout) for entry in entries]
        found_by += [name] * len(entries)
    return with_partitions(files, found_by)


def _token_entries(store: Store, name: str) -> list[Entry]:
    """Returns the token files that one path, folder or glob names, in natural order."""
    entry = store.entry(name)
    if entry is None and not WILDCARD.search(name):
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", name)
    if entry and not entry.is_folder:
        return [entry]
    if entry:
        below = [file for file, _ in _walk(store, name, store.children(name))]
        entries = [file for file in below if filenames.is_flat_tokens(file.base)]
        splits = set(splits_of([file.below(name) for file in entries]))
        if len(splits) > 1:
            listing = ", ".join(sorted({repr(split) for names in splits for split in names}))
            raise DataError(f"{name} holds several splits ({listing}); pass the files of one")
    else:
        below = [file for file in matching(store, name)[1] if not file.is_folder]
        entries = [file for file in below if filenames.is_flat_tokens(file.base)] or below
    names = {file.name for file in entries}
    for file in below:
        if filenames.is_unmappable_tokens(file.base) and file.name.rpartition(".")[0] not in names:
            raise DataError(
                f"{file.name} is compressed or incomplete, so its tokens cannot be mapped; unpack "
                "it, or pass the other files as a list"
            )
    _require_all_shards([(file, None) for file in entries], name, () if entry else entries)
    return sorted(entries, key=lambda file: filenames.natural_order(file.name))


def _map(function: Callable[[T], U], items: Sequence[T], remote: bool) -> list[U]:
    """Applies `function` to each item, on several threads if the calls make remote requests."""
    if not remote or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))


def _locate(base: Store, commits: HubCommits, source: str) -> tuple[Store, str]:
    """Returns the store that reaches `source`, and the name that the source has there."""
    if not is_url(source):
        return base, source
    name, route = routed(source)
    if name.startswith("hf://"):
        route = base.retry.run(name, lambda: commits.route(name))
    store = replace(base, route=route, listings={})
    if not route.may_be_glob or ((entry := store.entry(name)) and not entry.is_folder):
        return store, name
    pattern, route = routed(source, is_glob=True)
    store = replace(store, route=route)
    with suppress(MissingFiles):
        # That error would show the pattern, in which the text after "?" may be a secret query.
        matching(store, pattern)
        return store, pattern
    raise MissingFiles(f"no file is or matches {name}?...; check the URL")


def _expand(store: Store, name: str, split: str | None, format: str | None) -> list[Found]:
    """Returns the data files that one file name, folder or glob stands for."""
    if is_http(name) and "?" in name:  # A server would take the rest for a query.
        return _from_glob(store, name, split, format)
    # The name is first taken literally, since the name of a file may hold brackets.
    entry = store.entry(name)
    if entry is None and not filenames.partner(name):
        # Megatron names a pair by its common prefix, such as "a" for a.idx and a.bin.
        entry = store.entry(f"{name}.idx")
    if entry is None and WILDCARD.search(name):
        return _from_glob(store, name, split, format)
    if entry is None:
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", name)
    if entry.is_folder:
        return _from_folder(store, entry.name, split, format)
    return (
        [(entry, None)] if split is None else of_split(name, entry.parent, [(entry, None)], split)
    )


def _from_folder(store: Store, folder: str, split: str | None, format: str | None) -> list[Found]:
    children = store.children(folder)
    if any(child.base == SPLITS for child in children):
        listing = f"{folder}/{SPLITS}"
        splits = manifest.parse_splits(listing, store.contents(listing))
        chosen = choose(folder, splits, split, lambda name: f"{folder}/{name}")
        if not any(child.base == chosen for child in children):
            raise MissingFiles(f"{listing} lists the split {chosen!r}, whose folder is missing")
        return _from_folder(store, f"{folder}/{chosen}", None, format)
    found = _data_files(store, folder, folder, list(_walk(store, folder, children)), format)
    found = of_split(folder, folder, found, split)
    _require_one_kind(store, folder, found, format)
    _refuse_copies(folder, found)
    _require_all_shards(found, folder)
    return found


def _from_glob(store: Store, pattern: str, split: str | None, format: str | None) -> list[Found]:
    root, matches = matching(store, pattern)
    by_folder = defaultdict(list)
    for match in matches:
        by_folder[match.parent].append(match)
    found: list[Found] = []
    for folder, entries in by_folder.items():
        if any(entry.base.endswith(".arrow") for entry in entries):
            _refuse_stale_shards(store, pattern, folder, entries)
        for entry in entries:
            if entry.is_folder:
                found += _walk(store, entry.name, store.children(entry.name))
            elif entry.base != STATE or store.entry(f"{folder}/{INFO}") is None:
                found.append((entry, None))
    found = _data_files(store, pattern, root, dict(found).items(), format)
    if split is not None:
        found = of_split(pattern, root, found, split)
    _require_one_kind(store, pattern, found, format)
    _refuse_copies(pattern, found)
    _require_all_shards(found, pattern, matches)
    return found


def _walk(
    store: Store, folder: str, children: list[Entry], above: tuple[str, ...] = ()
) -> Iterator[Found]:
    """Yields every visible file below `folder`. In a saved dataset, only listed shards count.

    `above` holds the real paths of the folders that led here, so that a link cannot cause a loop.
    """
    present = {child.base: child for child in children}
    shards = _listed_shards(store, folder, present)
    if shards is not None:
        for shard in shards:
            if shard.name not in present:
                raise MissingFiles(
                    f"the shard {folder}/{shard.name} is missing; copy or save the dataset again"
                )
            yield present[shard.name], shard
        return
    above = (*above, os.path.realpath(folder))
    for child in children:
        if child.is_folder and child.base in _NOT_PLAIN_FILES:
            raise DataError(f"{folder} {_NOT_PLAIN_FILES[child.base]}")
        if filenames.is_hidden(child.base):
            continue
        if not child.is_folder:
            yield child, None
        elif os.path.realpath(child.name) not in above:
            # A link back to a folder above is skipped, because it adds no new file.
            yield from _walk(store, child.name, store.children(child.name), above)


def _listed_shards(
    store: Store, folder: str, present: Mapping[str, Entry]
) -> list[SavedShard] | None:
    """Returns the shards that a saved dataset lists, or None if `folder` is no saved dataset.

    The list comes from padwise's manifest (`ours`) or from the state file of `datasets` (`theirs`).
    """
    ours = theirs = None
    if MANIFEST in present:
        name = present[MANIFEST].name
        ours = manifest.parse_manifest(name, store.contents(name))
    if STATE in present:
        name = present[STATE].name
        theirs = manifest.parse_state(name, store.contents(name))
    elif ours is None and INFO in present and any(map(manifest.is_shard_name, present)):
        raise MissingFiles(f"{folder}/{STATE} is missing; copy or save the dataset again")
    if ours is None or theirs is None:
        return ours or theirs
    # Calling `save_to_disk` on a folder that padwise wrote leaves our manifest behind, out of date.
    return ours if [shard.name for shard in ours] == [shard.name for shard in theirs] else theirs


def _refuse_stale_shards(store: Store, pattern: str, folder: str, matches: list[Entry]) -> None:
    """Raises DataError if a glob matches an Arrow file that the saved dataset does not list."""
    state = store.entry(f"{folder}/{STATE}")
    if state is None:
        return
    listed = {shard.name for shard in manifest.parse_state(state.name, store.contents(state.name))}
    for match in matches:
        if match.base.endswith(".arrow") and match.base not in listed:
            raise DataError(
                f"{pattern} matches {match.base}, which is left over and no part of the dataset "
                f"saved there; pass the folder {folder} itself"
            )


def _data_files(
    store: Store, source: str, root: str, found: Collection[Found], format: str | None
) -> list[Found]:
    """Returns the files among `found` that may hold rows, in order. All lie below `root`.

    With a `format`, a glob that names an extension, such as "*.md", keeps all that it matches.
    """
    extension = os.path.splitext(source)[1] if format and source != root else None

    def may_hold_rows(name: str) -> bool:
        if extension and fnmatchcase(name, f"*{extension}") and extension != ".*":
            return True
        is_other = filenames.is_beside_data(name, source) or filenames.holds_no_rows(name)
        return not is_other and (format == "text" or not filenames.is_document(name))

    data = [(entry, shard) for entry, shard in found if shard or may_hold_rows(entry.base)]
    if not data:
        has_documents = any(filenames.is_document(entry.base) for entry, _ in found)
        as_text = read_option(format="text", sample_by="document")
        raise MissingFiles(
            f"{source} holds no data; expected Arrow, Parquet, JSON, CSV or text"
            + (f". To read each document as a row, pass {as_text}" if has_documents else "")
        )
    refuse_dead_files(store, root, (entry for entry, shard in data if not shard))
    # Listed shards keep their listed order, since the sort is stable.
    return sorted(
        data,
        key=lambda file: filenames.natural_order(file[0].parent + "/" if file[1] else file[0].name),
    )


def _require_one_kind(store: Store, source: str, found: list[Found], format: str | None) -> None:
    """Raises DataError if only some of the files are named as Arrow, Parquet, JSON or Megatron's.

    The others may be more rows, or something else, such as a list of labels. With a `format`, a
    name without an extension says nothing.
    """
    named = (file for file in found if format is None or "." in file[0].base)
    data = {entry.name for entry, shard in named if shard or filenames.is_data(entry.base)}
    index = next((entry for entry, _ in found if filenames.is_index(entry.name)), None)
    if not data and index and is_megatrons(store.file(index)):
        names = {entry.name for entry, _ in found}
        data = {name for name in names if filenames.partner(name) in names}
    if data and (other := next((entry for entry, _ in found if entry.name not in data), None)):
        raise DataError(
            f"{source} holds files of several kinds, such as {min(data)} and {other.name}; "
            "choose with a path or glob, or pass a list to read both"
        )


def _refuse_copies(source: str, found: list[Found]) -> None:
    """Raises DataError if two of the files may hold the same rows.

    Data is often unpacked, converted or packed right beside the files that it was made from.
    """
    loose = [entry.name for entry, shard in found if shard is None]
    saved = ((name, entry.parent) for name in loose[:1] for entry, shard in found if shard)
    for first, second in chain(filenames.copies(loose), saved):
        raise DataError(
            f"{source} holds both {first} and {second}, which may be the same rows twice; "
            "pass a path or glob that picks one, or a list to read both"
        )


def _require_all_shards(found: list[Found], source: str, matches: Iterable[Entry] = ()) -> None:
    """Raises MissingFiles if a numbered series of shards has a gap.

    If `source` is a glob, `matches` holds its matches. A shard that the glob leaves out on purpose
    does not count as missing.
    """
    globbed, pattern = {match.parent for match in matches}, Entry(source, False).base
    for name in filenames.missing_shards(entry.name for entry, shard in found if shard is None):
        missing = Entry(name, False)
        if missing.parent not in globbed or fnmatchcase(missing.base, pattern):
            raise MissingFiles(
                f"the shard {name} is missing; fetch it, or pass the files that are there as a list"
            )


def _checked(store: Store, entry: Entry, shard: SavedShard | None) -> File:
    """Returns the file for `entry`, after checking its size against the manifest, if any."""
    file = store.file(entry, shard.bytes if shard else None)
    if shard is None or shard.bytes is None:
        return file
    if file.size != shard.bytes:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, but was saved with {shard.bytes:,}: it is cut "
            f"off or was replaced; copy or save the dataset again, or remove {MANIFEST} if the "
            "change was meant"
        )
    return replace(file, rows=shard.rows, checksum=shard.xxh3_64)
