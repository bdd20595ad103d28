"""Megatron keeps a dataset in two files, and either one stands for both."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from padwise._files import filenames
from padwise._files.file import File, MissingFiles
from padwise._files.formats.megatron import Megatron
from padwise._files.storage.content import opened
from padwise._files.storage.store import Store


def merged_pairs(files: Sequence[File], pairs: Sequence[File]) -> list[File]:
    """Returns `pairs`, which has the `pair_of` each file, with one entry for both files of a pair.

    So `["a.bin", "a.idx"]` gives the pair once, and `["a.bin", "a.bin"]` gives it twice.
    """
    named, seen, result = Counter(file.name for file in files), Counter[str](), []
    saved = {file.name: file for file in files if file.checksum}
    for file, pair in zip(files, pairs, strict=True):
        seen[file.name] += 1
        if pair.name == file.name or seen[file.name] > named[pair.name]:
            # A manifest may have given the token file a checksum.
            tokens = pair.sidecar and saved.get(pair.sidecar.name, pair.sidecar)
            result.append(replace(pair, sidecar=tokens))
    return result


def pair_of(file: File) -> File:
    """Returns the Megatron pair that `file` belongs to, or `file` itself if there is none.

    A pair is the index, with the token file as its sidecar. Names alone do not make one: the
    content of the index must show that it is Megatron's.
    """
    if (name := filenames.partner(file.name)) is None:
        return file
    store = Store.of(file)
    partner = store.file(entry) if (entry := store.entry(name)) else None
    index, tokens = (file, partner) if filenames.is_index(file.name) else (partner, file)
    if index is None or not is_megatrons(index):
        return file
    if tokens is None:
        raise MissingFiles(f"{name} is missing, and {index.name} cannot be read without it")
    return replace(index, sidecar=tokens, partition=file.partition)


def is_megatrons(index: File) -> bool:
    """Returns whether `index` starts with the magic bytes of a Megatron index."""
    with opened(index) as content:
        return Megatron().recognizes(content)
