"""What the names of columns mean. No other module knows any of them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypedDict, final

import pyarrow as pa

from padwise._errors import DataError
from padwise._schema._types import MAX_DEPTH, Leaf, Path, leaves
from padwise._util._messages import columns_option, option

IGNORED_LABEL = -100

TEXT = "text"
INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
TOKEN_TYPE_IDS = "token_type_ids"
POSITION_IDS = "position_ids"
SPECIAL_TOKENS_MASK = "special_tokens_mask"
OFFSET_MAPPING = "offset_mapping"
LABELS = "labels"
LABEL_ALIASES = ("label", "label_ids")
SEQ_LENGTHS = "seq_lengths"
COMPLETION_MASK = "completion_mask"
ASSISTANT_MASKS = "assistant_masks"
#: Under a causal objective, a token is a target only where these are not 0.
TARGET_GATES = (COMPLETION_MASK, ASSISTANT_MASKS)
#: Models index with these, so whole-number floats in them are taken as integers.
INDEX_COMPANIONS = (TOKEN_TYPE_IDS, POSITION_IDS)

# What a packed batch adds.
CU_SEQ_LENS = ("cu_seq_lens_q", "cu_seq_lens_k")
MAX_LENGTHS = ("max_length_q", "max_length_k")
SEQ_IDX = "seq_idx"
USE_CACHE = "use_cache"

# What only the stock collators of transformers and TRL know.
DECODER_INPUT_IDS = "decoder_input_ids"
PROMPT_IDS = "prompt_ids"
COMPLETION_IDS = ("chosen_ids", "rejected_ids")
REFERENCE_LOGPS = ("ref_chosen_logps", "ref_rejected_logps")

_COMPANIONS = (
    ATTENTION_MASK,
    TOKEN_TYPE_IDS,
    POSITION_IDS,
    SPECIAL_TOKENS_MASK,
    OFFSET_MAPPING,
    *TARGET_GATES,
)
_USUAL_TEXT = re.compile(r"text|content|sentence\d?|document|prompt|question|messages")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")

Role = Literal[
    "tokens",  # padded with the pad id, with a mask
    "companion",  # padded and cut with its ids
    "labels",  # padded with IGNORED_LABEL
    "marks",  # padded with 0
    "values",  # padded with 0, with a mask
    "stacked",
    "objects",  # a Python list
]


@final
class Constant(TypedDict):
    value: int


@final
class Target(TypedDict):
    target: dict[Literal["value", "ignored"], int]


#: What a column holds where packing appends a separator: `Separator` in rust/core/src/recipe.rs.
AtSeparator = Literal["repeat", "increment"] | Constant | Target


@dataclass(frozen=True)
class Column:
    leaf: Leaf
    #: Where it goes in a batch.
    key: Path
    role: Role
    #: For a companion or labels: the key of its ids, if they exist.
    ids: Path | None = None
    #: For a companion: its name without the prefix.
    companion: str | None = None

    @property
    def name(self) -> str:
        return self.leaf.name

    @property
    def is_padded(self) -> bool:
        return self.role not in ("stacked", "objects")

    @property
    def is_labels(self) -> bool:
        return _is_labels(self.key[-1])

    @property
    def is_offsets(self) -> bool:
        return self.key[-1].endswith(OFFSET_MAPPING)

    @property
    def features(self) -> tuple[int, ...]:
        """The sizes of the innermost levels that belong to one token."""
        if not self.is_padded:
            return ()
        inner = list(self.leaf.sizes[1:])
        if inner and self.is_offsets:
            return (inner[-1] or 2,)
        sizes: list[int] = []
        while inner and (size := inner.pop()) is not None:
            sizes.insert(0, size)
        return tuple(sizes)

    @property
    def token_depth(self) -> int:
        """The level of lists whose members are tokens: 0 unless lists nest."""
        return self.leaf.depth - len(self.features) - 1

    @property
    def default_mask(self) -> str | None:
        name = self.key[-1]
        if self.role == "tokens" and name.endswith(INPUT_IDS):
            return name.removesuffix(INPUT_IDS) + ATTENTION_MASK
        return f"{name}_mask" if self.role in ("tokens", "values") else None

    def companion_key(self, name: str) -> Path:
        """The key of this token column's companion `name`."""
        own = self.key[-1]
        prefix = own.removesuffix(INPUT_IDS) if own.endswith(INPUT_IDS) else ""
        return (*self.key[:-1], prefix + name)

    def accompanied_by(self, other: "Column") -> bool:
        """Also true of `attention_mask` and the like, if the ids go by another name."""
        return other.key in map(self.companion_key, _COMPANIONS)

    def default_pad(self, token: int | None, token_type: int) -> int | None:
        if self.role == "tokens":
            return token
        if self.role == "labels" or (self.role == "stacked" and self.is_labels):
            return IGNORED_LABEL
        if self.key[-1].endswith(TOKEN_TYPE_IDS):
            return token_type if self.role == "companion" else 0
        return 1 if self.key[-1].endswith(SPECIAL_TOKENS_MASK) else 0

    def at_separator(self, separator: int | None, main: "Column") -> AtSeparator:
        if separator is None:
            return "repeat"
        if self.key == main.key:
            return {"value": separator}
        if self.is_labels and self.leaf.kind != "bool":
            # Other labels are classes, and the separator's id would be a wrong one.
            if self.key == (LABELS,) or self.ids == main.key:
                return {"target": {"value": separator, "ignored": IGNORED_LABEL}}
            return {"value": IGNORED_LABEL}
        by_name: dict[str, AtSeparator] = {
            ATTENTION_MASK: {"value": 1},
            SPECIAL_TOKENS_MASK: {"value": 1},
            OFFSET_MAPPING: {"value": 0},
            POSITION_IDS: "increment",
        }
        own = (name for name in by_name if self.key == main.companion_key(name))
        return by_name.get(next(own, self.companion or ""), "repeat")


def classify(
    schema: pa.Schema, stack: Iterable[str] = (), *, strict: bool = True
) -> dict[Path, Column]:
    """The columns of `schema`, struct members included, by their key in a batch.

    If `strict`, a column that its name claims but its type rules out is an error.
    """
    found = {leaf.path: leaf for leaf in leaves(schema)}
    columns = {}
    for key, leaf in zip(_keys(found), found.values(), strict=True):
        if leaf.is_numeric and not {leaf.name, leaf.path[-1], key[-1]}.isdisjoint(stack):
            columns[key] = Column(leaf, key, "stacked")
        else:
            columns[key] = _column(leaf, key, found)
        if strict:
            _check(columns[key], found)
    return columns


def _keys(found: Mapping[Path, Leaf]) -> list[Path]:
    keys = {path: path for path in found}
    taken = {path[:end] for path in found for end in range(1, len(path) + 1)}
    for alias in LABEL_ALIASES:
        for path in found:
            if path[-1] == alias and (renamed := (*path[:-1], LABELS)) not in taken:
                keys[path] = renamed
                taken.add(renamed)
    return list(keys.values())


def _is_labels(name: str) -> bool:
    return name == LABELS or name.endswith("_" + LABELS)


def _ids_of(key: Path, suffix: str, found: Mapping[Path, Leaf]) -> Path | None:
    ids = (*key[:-1], key[-1].removesuffix(suffix) + INPUT_IDS)
    return ids if key[-1].endswith(suffix) and ids in found else None


def _companion(key: Path, found: Mapping[Path, Leaf]) -> str | None:
    return next((suffix for suffix in _COMPANIONS if _ids_of(key, suffix, found)), None)


def _column(leaf: Leaf, key: Path, found: Mapping[Path, Leaf]) -> Column:
    name, companion = key[-1], _companion(key, found)
    if leaf.kind == "null" and (name.endswith(INPUT_IDS) or companion):
        leaf = Leaf.of(leaf.path, pa.list_(pa.null()))
    elif leaf.kind == "null" and _is_labels(name):
        return Column(leaf, key, "stacked")
    column = Column(leaf, key, "values")
    if not leaf.is_numeric:
        return replace(column, role="objects")
    if leaf.depth == 0 or (name == LABELS and leaf.kind == "float"):
        return replace(column, role="stacked")
    if name.endswith(INPUT_IDS):
        return replace(column, role="tokens")
    if companion:
        return Column(leaf, key, "companion", _ids_of(key, companion, found), companion)
    if _is_labels(name) and leaf.kind == "int":
        return Column(leaf, key, "labels", _ids_of(key, LABELS, found))
    if name.endswith(("_mask", "_masks", TOKEN_TYPE_IDS)):
        return replace(column, role="marks")
    if None not in leaf.sizes:
        return replace(column, role="stacked")
    return replace(column, role="tokens" if leaf.kind == "int" else "values")


def _check(column: Column, found: Mapping[Path, Leaf]) -> None:
    leaf = column.leaf
    if leaf.is_numeric and leaf.depth > MAX_DEPTH:
        raise DataError(
            f"column {leaf.name!r}: lists nest more than {MAX_DEPTH} deep; "
            f"{columns_option()} leaves a column out"
        )
    claimed = column.key[-1].endswith(INPUT_IDS) or _companion(column.key, found)
    if claimed and not (leaf.is_numeric and leaf.depth):
        advice = "each row needs a list of numbers"
        if leaf.kind == "text":
            advice = "parse lists that are stored as strings (json.loads), and tokenize text first"
        raise DataError(f"column {leaf.name!r} holds {leaf.type}, not lists of numbers; {advice}")


def is_named_as_text(name: str) -> bool:
    return _USUAL_TEXT.fullmatch(name.lower()) is not None


def is_named_as_tokens(name: str) -> bool:
    return name.lower().endswith(("_ids", "tokens")) or name.lower() == "ids"


def check_tokenized(columns: Iterable[Column], expects_tokens: bool) -> None:
    """Refuses data that holds text but nothing to pad."""
    leaves = [column.leaf for column in columns]
    if any(leaf.is_numeric and leaf.depth for leaf in leaves):
        return
    expects_tokens = expects_tokens or not any(leaf.is_numeric for leaf in leaves)
    for leaf in leaves:
        looks_like_text = not leaf.is_numeric and _USUAL_TEXT.fullmatch(leaf.name)
        if looks_like_text or (expects_tokens and leaf.kind == "text" and not leaf.depth):
            raise DataError(
                f"column {leaf.name!r} holds text, and no column holds token ids; tokenize it "
                f"first, with {_how_to_tokenize(leaf)}"
            )


def _how_to_tokenize(leaf: Leaf) -> str:
    name = leaf.path[0]
    if name == "messages":
        return option("padwise.Dataset(...).tokenize_chat(tokenizer)", "padwise tokenize --chat")
    return option(
        f"padwise.Dataset(...).tokenize(tokenizer, {name!r})", f"padwise tokenize --column {name}"
    )


def check_not_rows(columns: Iterable[Column]) -> None:
    """Refuses what a list of row dicts turns into when each is read as a dict of columns."""
    columns = list(columns)
    flat = [it for it in columns if it.key[-1].endswith(INPUT_IDS) and not it.leaf.depth]
    if flat or not any(column.leaf.depth for column in columns):
        raise DataError(
            "Dataset reads a list of dicts as dicts of columns, and these look like rows; "
            "pass pyarrow.Table.from_pylist(rows)"
        )


def check_not_row(schema: pa.Schema) -> None:
    """Read as a dict of columns, a row would turn into one row for each of its tokens."""
    for field in schema:
        if field.name.endswith(INPUT_IDS) and pa.types.is_integer(field.type):
            raise DataError(
                f"column {field.name!r} holds numbers, not lists, so the source function seems to "
                "give rows; give batches, such as pyarrow.Table.from_pylist(rows)"
            )


def check_objects(column: Column, values: list[object]) -> None:
    """Refuses labels that are lists written out as strings, which would pass for class names."""
    first = values[0] if values and column.is_labels else None
    if isinstance(first, str) and re.match(r"\[\s*-?\d+[\s,\]]", first):
        raise DataError(
            f"column {column.name!r} holds lists stored as strings; parse them (json.loads) first"
        )


def main_column(columns: Mapping[Path, Column]) -> Column:
    """`input_ids`, else the first token column."""
    tokens = [
        column
        for key, column in columns.items()
        if column.role == "tokens" and key != (SEQ_LENGTHS,)
    ]
    if not tokens:
        for column in columns.values():
            _check(column, {})
        check_tokenized(columns.values(), expects_tokens=True)
        names = ", ".join(repr(column.name) for column in columns.values()) or "none"
        raise DataError(f"no column holds lists of token ids; the columns are: {names}")
    return min(tokens, key=lambda column: (column.key != (INPUT_IDS,), len(column.key)))


def named_or_main(columns: Mapping[Path, Column], name: str | None) -> Column:
    if name is None:
        return main_column(columns)
    by_name = {column.name: column for column in columns.values()}
    require(by_name, [name])
    return by_name[name]


def choose(schema: pa.Schema, wanted: Iterable[str] | None) -> list[str]:
    """The names to read: `wanted`, or all but those that pandas made of a frame's index."""
    if wanted is not None:
        return require(schema.names, wanted)
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in schema.names if not (name in index or _PANDAS_INDEX.fullmatch(name))]


def chosen(batch: pa.RecordBatch, wanted: Iterable[str] | None) -> pa.RecordBatch:
    names = choose(batch.schema, wanted)
    return batch if names == batch.schema.names else batch.select(names)


def in_any_case(present: list[str], name: str) -> str:
    """`name` as the data spells it, where only one column can be meant."""
    alike = [each for each in present if each.strip().casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 and name not in present else require(present, [name])[0]


def require(present: Iterable[str], wanted: Iterable[str]) -> list[str]:
    present, wanted = list(present), list(wanted)
    for name in wanted:
        if name not in present:
            raise DataError(
                f"there is no column {name!r}; "
                f"the columns are: {', '.join(map(repr, present)) or 'none'}"
            )
    return wanted
