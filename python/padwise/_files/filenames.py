"""What file names reveal: which files are data, which split each is in, and which are missing."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

_FORMAT = r"\.(arrows?|feather|ipc|parquet|parq|pq|jsonl?|ndjson)"
_CODEC = r"\.(gz|zstd?|bz2|xz|lz4)"
_DATA = re.compile(rf"([^.]+|.*{_FORMAT})({_CODEC})?", re.IGNORECASE | re.DOTALL)
_TEXT = re.compile(rf"\.(csv|tsv|txt)({_CODEC})?(\?[^/]*)?$", re.IGNORECASE)
#: The end of a name that may differ between two copies of the same rows. It says how they were
#: sharded, stored and compressed.
_OF_A_COPY = re.compile(
    rf"(-of-\d{{3,6}}(-[0-9a-f]{{16}})?)?({_FORMAT})?({_CODEC})?$", re.IGNORECASE
)
_BESIDE_DATA = re.compile(
    rf"(readme|license|licence|notice|citation)((?!{_FORMAT}$)\.\w+)?|dataset_(infos?|dict)\.json"
    r"|cache-[0-9a-f]{8,}.*\.arrow|thumbs\.db|desktop\.ini|.*\.(md|crc|lock|py|ya?ml)"
    r"|.*_\$folder\$",  # Hadoop marks a folder in a bucket this way.
    re.IGNORECASE,
)
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])", re.IGNORECASE
)
_SHARD = re.compile(r"(?P<stem>.*[-._])(?P<index>\d{3,6})-of-(?P<total>\d{3,6})(?!\d)", re.DOTALL)


def is_hidden(name: str) -> bool:
    """Returns whether the name is one that Spark, Hadoop, pyarrow and `datasets` all skip."""
    return name.startswith((".", "_"))


def is_data(name: str) -> bool:
    """Returns whether the name has the extension of Arrow, Parquet or JSON, or has none.

    The extension of a compression format may follow, as in "a.jsonl.gz".
    """
    return _DATA.fullmatch(name) is not None


def text_extension(*spellings: str) -> str | None:
    """Returns "csv", "tsv" or "txt" if a spelling of a file's name has that extension, else None.

    A URL may have the extension before its query ("a.csv?v=1") or at the end of the query
    ("get?file=a.csv").
    """
    return next((found[1].lower() for name in spellings if (found := _TEXT.search(name))), None)


def is_flat_tokens(name: str) -> bool:
    return name.lower().endswith((".bin", ".npy"))


def is_index(name: str) -> bool:
    """Returns whether Megatron could have given an index this name."""
    return name.endswith((".idx", ".IDX"))


def partner(name: str) -> str | None:
    """Returns the other name of a Megatron pair, such as "a.bin" for "a.idx", or else None."""
    stem, _, extension = name.rpartition(".")
    other = {"idx": "bin", "bin": "idx", "IDX": "BIN", "BIN": "IDX"}.get(extension)
    return other and f"{stem}.{other}"


def is_beside_data(name: str) -> bool:
    """Returns whether the name is that of a file that accompanies data, such as a README."""
    return _BESIDE_DATA.fullmatch(name) is not None


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name


def splits_of(paths: Sequence[str]) -> list[str | None]:
    """Returns the split that each path names, or None for a path that names none.

    The paths are relative to a dataset's folder, and are understood as on the Hugging Face Hub.
    """
    splits = list(map(_split_of, paths))
    if len(set(splits)) == 1 and splits[0]:
        # A folder such as training_data may hold train and test files.
        for depth in range(1, 1 + max(path.count("/") for path in paths)):
            within = [_split_of(path.split("/", depth)[-1]) for path in paths]
            if len(set(within) - {None}) > 1:
                return within
    return splits


def _split_of(path: str) -> str | None:
    *folders, base = path.split("/")
    for folder in folders:
        if word := _SPLIT_WORD.search(folder):
            return word[0].lower()
    word = _SPLIT_WORD.search(base)
    shard = _SHARD.match(base)
    if shard and (word or folders == ["data"]) and shard["stem"][:-1].isidentifier():
        # The whole stem names the split, as "train_sft" does in train_sft-00000-of-00002.
        return shard["stem"][:-1]
    return word[0].lower() if word else None


def copies(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields the pairs of names that may hold the same rows.

    Examples are a.jsonl and a.jsonl.gz, or a-00000-of-00002 and a-00000-of-00003.
    """
    seen: dict[str, str] = {}
    for name in names:
        first = seen.setdefault(_OF_A_COPY.sub("", name), name)
        if first != name:
            yield first, name


def missing_shards(names: Iterable[str]) -> Iterator[str]:
    """Yields the names that numbering such as train-00002-of-00004 implies but `names` lacks."""
    series: dict[tuple[str, str], dict[int, re.Match[str]]] = defaultdict(dict)
    for name in names:
        shard = _SHARD.match(name)
        if shard and "/" not in name[shard.end() :]:
            series[shard["stem"], shard["total"]][int(shard["index"])] = shard
    for (stem, total), shards in series.items():
        sample = next(iter(shards.values()))
        first = int(int(total) in shards)  # Some tools count from 1.
        for index in range(first, first + int(total)):
            if index not in shards:
                digits = len(sample["index"])
                yield f"{stem}{index:0{digits}}{sample.string[sample.end('index') :]}"
