"""Checks `read_options`, in which each key replaces one guess about a file."""

import codecs
import io
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from padwise._util import arguments
from padwise._util.messages import option
from padwise._util.pickling import Picklable, Pickled

_FORMATS = ("arrow", "parquet", "json", "jsonl", "csv", "tsv", "text")
TABLES = ("csv", "tsv")
#: The formats that each key is for.
_FORMATS_OF_KEY = {
    **dict.fromkeys(["delimiter", "column_names", "skip_rows", "quoting", "column_types"], TABLES),
    **dict.fromkeys(["sample_by", "keep_linebreaks"], ("text",)),
    "encoding": (*TABLES, "text"),
}


@dataclass(frozen=True)
class ReadOptions(Picklable):
    """The checked keys of `read_options`. A key that is None is left to a guess."""

    _pickled = Pickled("read options", "format", *_FORMATS_OF_KEY)

    format: str | None = None
    delimiter: str | None = None
    column_names: tuple[str, ...] | None = None
    #: The number of lines above the header, or above the rows if `column_names` is given.
    skip_rows: int | None = None
    quoting: bool | None = None
    column_types: tuple[tuple[str, pa.DataType], ...] = ()
    sample_by: str | None = None
    keep_linebreaks: bool = False
    #: Python's name for the encoding, or None for UTF-8.
    encoding: str | None = None

    @classmethod
    def checked(cls, given: Mapping[str, Any] | None) -> "ReadOptions":
        if not isinstance(given, Mapping | None):
            raise TypeError(f"read_options must be a dict, not {given!r}")
        arguments.check_keywords(given or {}, _CHECKS)
        values = {key: value for key, value in (given or {}).items() if value is not None}
        return cls(**{key: _CHECKS[key](key, value) for key, value in values.items()})

    def given(self) -> dict[str, Any]:
        """Returns the keys that are set, as plain data for cache keys and states."""
        values = {key: getattr(self, key) for key in _CHECKS}
        values["column_types"] = tuple((name, str(type)) for name, type in self.column_types)
        return {key: value for key, value in values.items() if value != getattr(ReadOptions, key)}

    def require_use(self, formats: Collection[str | None], name: str) -> None:
        """Raises if a key applies to none of the files' `formats`. `name` is one of the files."""
        for key in self.given():
            if key != "format" and set(formats).isdisjoint(own := _FORMATS_OF_KEY[key]):
                choices = " or ".join(f'"format": "{format}"' for format in own)
                raise ValueError(
                    f"the read option {key!r} does not apply to {name!r}; leave it out, or if that "
                    f"file has such a format, also give {choices}"
                )


def read_option(**keys: object) -> str:
    """Returns the argument that sets `keys`, spelled for Python or for the command line."""
    as_json = json.dumps(keys)
    in_python = ", ".join(
        f'"{key}": {value if isinstance(value, bool) else json.dumps(value)}'
        for key, value in keys.items()
    )
    return option(f"read_options={{{in_python}}}", f"--read-options '{as_json}'")


def _delimiter(key: str, value: object) -> str:
    if not (isinstance(value, str) and len(value) == 1 and value.isascii()) or value in '"\r\n\0':
        raise ValueError(f'{key} must be one ASCII character, such as ";" or "\\t", not {value!r}')
    return value


def _column_names(key: str, value: Any) -> tuple[str, ...]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | set | frozenset)
    names = tuple(value) if is_list else ()
    if not names or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"{key} must be a list with a name for each column, not {value!r}")
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise ValueError(f"{key} has {name!r} twice")
    return names


def _column_types(key: str, value: object) -> tuple[tuple[str, pa.DataType], ...]:
    if isinstance(value, pa.Schema):
        value = {field.name: field.type for field in value}
    if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
        raise TypeError(f"{key} must be a dict of names and pyarrow types, not {value!r}")
    return tuple((name, _column_type(name, value[name])) for name in sorted(value))


def _column_type(name: str, given: Any) -> pa.DataType:
    try:
        type = given if isinstance(given, pa.DataType) else pa.type_for_alias(given)
        pa.array([], pa.string()).cast(type)
    except (TypeError, ValueError, AttributeError, pa.ArrowNotImplementedError):
        raise TypeError(
            f"column_types cannot read {name!r} as {given!r}; give a pyarrow type for single "
            'values or its name, such as pyarrow.string() or "float64"'
        ) from None
    return type


def _encoding(key: str, value: Any) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), value)  # This refuses codecs that give no text, such as hex.
        name = codecs.lookup(value).name
    except (TypeError, LookupError):
        raise ValueError(f'{key} must name an encoding, such as "cp1252", not {value!r}') from None
    return None if name in ("utf-8", "utf-8-sig") else name


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "format": lambda key, value: arguments.choice(key, value, _FORMATS),
    "delimiter": _delimiter,
    "column_names": _column_names,
    "skip_rows": arguments.integer,
    "quoting": arguments.flag,
    "column_types": _column_types,
    "sample_by": lambda key, value: arguments.choice(key, value, ("line", "paragraph", "document")),
    "keep_linebreaks": arguments.flag,
    "encoding": _encoding,
}
