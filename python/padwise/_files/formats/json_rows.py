"""Turns JSON rows into Arrow columns.

Python's parser decides what a file means: it is exact about integers, takes NaN and odd text, and
says where a fault is. pyarrow's parser, which needs no GIL, does the work wherever the rest of a
block has the types of its first lines.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from padwise._errors import DataError
from padwise._files.formats.json_ids import has_inexact_floats, with_integer_ids
from padwise._files.formats.json_text import MAX_DEPTH, TOO_DEEP, JsonRow, each_line, parse_lines
from padwise._files.formats.lines import BadLine
from padwise._schema.chats import are_chat_values, chat_array, is_always_exact, is_chat_struct
from padwise._schema.choosing import with_boundaries
from padwise._schema.keys import MAX_KEYS, TOO_MANY_KEYS, KeyCount, keys_within
from padwise._schema.names import SEQ_LENGTHS
from padwise._schema.types import inner_types
from padwise._util.messages import columns_option

_SAMPLE_ROWS = 8


class _Unfit(Exception):
    """Raised when values cannot form one Arrow column. The message says why."""


def from_lines(first: int, lines: pa.Array, columns: Sequence[str] | None) -> pa.RecordBatch:
    """Returns the batch for a block of JSON Lines. `first` is the number of its first line."""
    rows = parse_lines(first, lines)
    sample = list(islice(rows, _SAMPLE_ROWS))
    if len(lines) > len(sample) == _SAMPLE_ROWS:
        batch = _parse_as(from_rows(sample, columns).schema, lines, chosen=columns is not None)
        if batch is not None:
            return batch
    return from_rows([*sample, *rows], columns)


def from_rows(rows: list[JsonRow], columns: Sequence[str] | None) -> pa.RecordBatch:
    if columns is None:
        names = _keys(rows)
    else:
        names = with_boundaries(next((row for _, row in rows if SEQ_LENGTHS in row), {}), columns)
    return with_integer_ids(pa.record_batch({name: _column(name, rows) for name in names}), rows)


def limiting_keys(
    batches: Iterable[pa.RecordBatch], file: str, chosen: bool
) -> Iterator[pa.RecordBatch]:
    """Yields the batches of `file`, until together they have too many different keys.

    `chosen` says that the user chose the columns, so that there may be any number of them.
    """
    names: set[str] = set()
    keys = KeyCount()
    for batch in batches:
        names.update(batch.schema.names)
        if len(names) > MAX_KEYS and not chosen:
            raise DataError(
                f"{file} has more than {MAX_KEYS:,} different keys; "
                f"choose some with {columns_option()}"
            )
        keys.add(file, batch.schema)
        yield batch


def guess_schema(rows: list[JsonRow], columns: Sequence[str] | None) -> pa.Schema:
    types = dict.fromkeys(columns or _keys(rows), pa.null())
    for name in types:
        with suppress(BadLine):
            types[name] = _column(name, rows).type
    return pa.schema(types)


def _parse_as(schema: pa.Schema, lines: pa.Array, chosen: bool) -> pa.RecordBatch | None:
    """Parses `lines` with pyarrow, or returns None if Python's parser might give another result.

    `chosen` says that the user chose the columns, so that other keys may be ignored.
    """
    if any(is_chat_struct(field) and not is_always_exact(field.type) for field in schema):
        return None
    # pyarrow cannot ignore the other columns without also ignoring new keys within a struct.
    has_struct = any(
        pa.types.is_struct(kind) for field in schema for kind, _ in inner_types(field.type)
    )
    text = lines.buffers()[2]
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(
                explicit_schema=schema,
                unexpected_field_behavior="ignore" if chosen and not has_struct else "error",
            ),
        )
        table.validate(full=True)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    # pyarrow also accepts several objects on a line, and its older versions accept a bare null.
    # Each row must come from a line of its own that starts an object.
    starts = pc.binary_slice(lines, 0, 1).buffers()[2].to_pybytes()
    if starts.strip(b"{"):
        starts = b"".join(line.lstrip()[:1] for line in each_line(lines))
    if starts != b"{" * table.num_rows:
        return None
    batch = table.combine_chunks().to_batches()[0]
    return None if any(map(has_inexact_floats, batch.columns)) else batch


def _keys(rows: list[JsonRow]) -> list[str]:
    """Returns the keys of all rows, in the order in which they first appear."""
    keys: dict[str, Any] = {}
    for line, row in rows:
        if not row.keys() <= keys.keys():
            keys.update(row)
            if len(keys) > MAX_KEYS:
                problem = f"brings the number of different keys above {MAX_KEYS:,}"
                raise BadLine(line, f"{problem}; choose some with {columns_option()}")
            if not all(key == key.encode(errors="replace").decode() for key in row):
                raise BadLine(line, "has a key that is not UTF-8; save the file as UTF-8")
    if rows and not keys:
        raise BadLine(rows[0][0], "is an empty object; remove such rows")
    return list(keys)


def _column(name: str, rows: list[JsonRow]) -> pa.Array:
    """Returns one column of `rows`, or raises BadLine for the first row that does not fit it."""
    values = [row.get(name) for _, row in rows]
    if are_chat_values(name, values):
        # For text that is not UTF-8, the search below finds the row.
        with suppress(UnicodeError):
            return chat_array(name, values)
    try:
        return _convert(values)
    except _Unfit as error:
        problem = error
    # A binary search finds the first row that does not go with those before it.
    fits, fails = 0, len(values)
    while fails - fits > 1:
        middle = (fits + fails) // 2
        try:
            _convert(values[:middle])
            fits = middle
        except _Unfit as error:
            fails, problem = middle, error
    advice = f"or leave it out with {columns_option()}"
    raise BadLine(rows[fits][0], f"column {name!r} {problem}, {advice}")


def _convert(values: list[Any]) -> pa.Array:
    try:
        kind = pa.infer_type(values)
        if any(depth + pa.types.is_nested(inner) > MAX_DEPTH for inner, depth in inner_types(kind)):
            raise _Unfit(TOO_DEEP)
        if len(keys_within(kind)) > MAX_KEYS:
            raise _Unfit(TOO_MANY_KEYS)
        array = pa.array(values, kind)
        if _has_bool_among_floats(values, kind):
            raise _Unfit("mixes values that are numbers with true or false; write them all alike")
        return array
    except UnicodeError:
        raise _Unfit("holds text that is not UTF-8; save the file as UTF-8") from None
    except OverflowError:
        raise _Unfit("holds an integer beyond 64 bits; write it as a string") from None
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        problem = f"mixes values that no one type holds ({str(error)[:200]})"
        raise _Unfit(f"{problem}; write them all alike") from None


def _has_bool_among_floats(values: list[Any], kind: pa.DataType) -> bool:
    """Returns whether true or false occurs where `kind` has floats.

    pyarrow would silently turn a boolean that follows a float into 1.0 or 0.0.
    """
    if not any(pa.types.is_floating(inner) for inner, _ in inner_types(kind)):
        return False
    if pa.types.is_floating(kind):
        return bool in map(type, values)
    present = [value for value in values if value is not None]
    if pa.types.is_list(kind):
        return _has_bool_among_floats(list(chain.from_iterable(present)), kind.value_type)
    return any(
        _has_bool_among_floats([value.get(field.name) for value in present], field.type)
        for field in kind
    )
