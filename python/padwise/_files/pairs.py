"""Megatron keeps a dataset in two files, and either one stands for both."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from padwise._files import filenames
from padwise._files.file import File, MissingFiles
from padwise._files.formats.megatron import Megatron
from padwise._files.storage.content import opened
from padwise._files.storage.retry import Retry
from padwise._files.storage.store import Store

Map = Callable[[Callable[[File], File], Sequence[File]], list[File]]


def paired(retry: Retry, files: list[File], map: Map) -> list[File]:
    """Replaces each file of a Megatron pair by the index, with the token file as its sidecar.

    If both files of a pair are listed, the pair appears once. `map` applies a function to every
    file, and may do so in parallel.
    """
    if not any(filenames.partner(file.name) for file in files):
        return files
    named, seen, result = Counter(file.name for file in files), Counter[str](), []
    saved = {file.name: file for file in files if file.checksum}
    for file, pair in zip(
        files, map(lambda file: _pair(Store.of(file, retry), file), files), strict=True
    ):
        seen[file.name] += 1
        if pair.name == file.name or seen[file.name] > named[pair.name]:
            # A manifest may have given the token file a checksum.
            tokens = pair.sidecar and saved.get(pair.sidecar.name, pair.sidecar)
            result.append(replace(pair, sidecar=tokens))
    return result


def _pair(store: Store, file: File) -> File:
    """Returns the Megatron pair that `file` belongs to, or `file` itself if there is none.

    Names alone do not make a pair. The content of the index must show that it is Megatron's.
    """
    if (name := filenames.partner(file.name)) is None:
        return file
    partner = store.file(entry) if (entry := store.entry(name)) else None
    index, tokens = (file, partner) if filenames.is_index(file.name) else (partner, file)
    if index is None or not is_megatrons(store, index):
        return file
    if tokens is None:
        raise MissingFiles(f"{name} is missing, and {index.name} cannot be read without it")
    return replace(index, sidecar=tokens, partition=file.partition)


def is_megatrons(store: Store, index: File) -> bool:
    """Returns whether `index` starts with the magic bytes of a Megatron index."""
    with opened(index, store.retry) as content:
        return Megatron().recognizes(content)
