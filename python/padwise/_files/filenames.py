"""What file names reveal: which files are data, which are copies, and which are missing."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

_FORMAT = r"\.(arrows?|feather|ipc|parquet|parq|pq|jsonl?|ndjson)"
_CODEC = r"\.(gz|zstd?|bz2|xz|lz4)"
_DATA = re.compile(rf"([^.]+|.*{_FORMAT})({_CODEC})?", re.IGNORECASE | re.DOTALL)
_TEXT = re.compile(rf"\.(csv|tsv|txt)({_CODEC})?(\?[^/]*)?$", re.IGNORECASE)
#: The end of a name that may differ between two copies of the same rows. It says how they were
#: sharded, stored and compressed.
_OF_A_COPY = re.compile(
    rf"(-of-\d{{3,6}}(-[0-9a-f]{{16}})?)?({_FORMAT})?({_CODEC})?$", re.IGNORECASE
)
#: This pattern matches the files in which `datasets` caches a result, such as that of `map`.
DATASETS_CACHE = r"cache-[0-9a-f]{8,}.*\.arrow"
_BESIDE_DATA = re.compile(
    rf"(readme|license|licence|notice|citation)((?!({_FORMAT}|\.[ct]sv)$)\.\w+)?"
    r"|dataset_(infos?|dict)\.json"
    rf"|{DATASETS_CACHE}|thumbs\.db|desktop\.ini|.*\.(crc|lock)"
    r"|.*_\$folder\$",  # Hadoop marks a folder in a bucket this way.
    re.IGNORECASE,
)
#: The extensions of documents and scripts, which hold rows only if they are to be read as text.
_DOCUMENT = re.compile(
    r".*\.(md|rst|tex|bib|cff|html?|css|py|ipynb|sh|js|sql|ya?ml|toml|cfg|ini)",
    re.IGNORECASE | re.DOTALL,
)
#: The extensions of other files that hold no rows, such as pictures and checksums.
_NO_ROWS = re.compile(
    r".*\.(png|jpe?g|gif|svg|webp|pdf|docx?|pptx?|pyc|md5|sha1|sha256|sha512|sig|asc)",
    re.IGNORECASE | re.DOTALL,
)
SHARD = re.compile(r"(?P<stem>.*[-._])(?P<index>\d{3,6})-of-(?P<total>\d{3,6})(?!\d)", re.DOTALL)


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
    return name.lower().endswith((".bin", ".npy", ".ds"))


def is_unmappable_tokens(name: str) -> bool:
    """Returns whether the name is that of a token file which is compressed or still arriving."""
    return re.search(rf"(?i)\.(bin|npy|ds)({_CODEC}|\.part)$", name) is not None


def is_index(name: str) -> bool:
    """Returns whether Megatron could have given an index this name."""
    return name.endswith((".idx", ".IDX"))


def partner(name: str) -> str | None:
    """Returns the other name of a Megatron pair, such as "a.bin" for "a.idx", or else None."""
    stem, _, extension = name.rpartition(".")
    other = {"idx": "bin", "bin": "idx", "IDX": "BIN", "BIN": "IDX"}.get(extension)
    return other and f"{stem}.{other}"


def has_data_extension(name: str) -> bool:
    """Returns whether the name has the extension of a format that `find` reads."""
    return "." in name and bool(is_data(name) or text_extension(name) or partner(name))


def is_beside_data(name: str, source: str) -> bool:
    """Returns whether the name is that of a file that accompanies data, such as a README.

    If `source` is a glob such as "*.txt", notice.txt is one of its texts, but NOTICE.txt is not.
    """
    stem = name.rpartition(".")[0]
    if source.lower().endswith(".txt") and not (stem.isupper() or stem.lower() == "readme"):
        return False
    return _BESIDE_DATA.fullmatch(name) is not None


def is_document(name: str) -> bool:
    return _DOCUMENT.fullmatch(name) is not None


def holds_no_rows(name: str) -> bool:
    return _NO_ROWS.fullmatch(name) is not None


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name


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
        shard = SHARD.match(name)
        if shard and "/" not in name[shard.end() :]:
            series[shard["stem"], shard["total"]][int(shard["index"])] = shard
    for (stem, total), shards in series.items():
        sample = next(iter(shards.values()))
        first = int(int(total) in shards)  # Some tools count from 1.
        for index in range(first, first + int(total)):
            if index not in shards:
                digits = len(sample["index"])
                yield f"{stem}{index:0{digits}}{sample.string[sample.end('index') :]}"
