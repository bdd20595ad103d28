"""Chats and tools in Arrow, where they are structs if that is exact, and else JSON text.

A template prints tools and their arguments as JSON, so the order of keys, a null, and `1` against
`1.0` all change the ids. A struct has one order and one type for all rows, and cannot tell a null
from a missing key. Where that would change a row, each item of its list is stored as JSON text.

The keys of a message itself are only looked up, so their order and their nulls do not count.
"""

import json
from collections.abc import Callable, Collection
from typing import Any

import pyarrow as pa

from padwise._schema.keys import MAX_KEYS, keys_within
from padwise._schema.names import CHAT_TEMPLATE_KWARGS
from padwise._schema.types import is_list


def _are_message_keys(keys: Collection[str]) -> bool:
    return "role" in keys or ("from" in keys and "value" in keys)


def _are_chat_keys(keys: Collection[str]) -> bool:
    """Returns whether these are the keys of a message or of a tool."""
    return _are_message_keys(keys) or "function" in keys or "parameters" in keys


def are_chat_values(name: str, values: list[Any]) -> bool:
    """Returns whether a column of Python values holds chats, tools or a template's variables."""
    filled = (value for value in values if not (value is None or _is_empty(value)))
    first: Any = next(filled, None)
    kind = dict if name == CHAT_TEMPLATE_KWARGS else list
    if type(first) is not kind:
        return False
    is_alike = kind is dict or (type(first[0]) is dict and _are_chat_keys(first[0]))
    return is_alike and all(value is None or type(value) is kind for value in values)


def _is_empty(value: object) -> bool:
    return isinstance(value, list | dict) and not value


def is_chat_struct(field: pa.Field) -> bool:
    """Returns whether a column holds chats, tools or a template's variables as structs."""
    if field.name == CHAT_TEMPLATE_KWARGS:
        return bool(pa.types.is_struct(field.type))
    item = field.type.value_type if is_list(field.type) else pa.null()
    return pa.types.is_struct(item) and _are_chat_keys([member.name for member in item])


def is_always_exact(type: pa.DataType) -> bool:
    """Returns whether `type` is that of messages without nested values."""
    members = type.value_type if is_list(type) else ()
    is_flat = not any(pa.types.is_nested(member.type) for member in members)
    return is_flat and _are_message_keys([member.name for member in members])


def text_type(name: str) -> pa.DataType:
    return pa.string() if name == CHAT_TEMPLATE_KWARGS else pa.list_(pa.string())


def chat_array(name: str, values: list[Any]) -> pa.Array:
    """Returns `values` as structs if those hold them exactly, and else as JSON text."""
    try:
        structs = pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        return as_json_text(name, values)
    if is_always_exact(structs.type):
        return structs
    is_exact = len(keys_within(structs.type)) <= MAX_KEYS and reads_as(structs, values)
    return structs if is_exact else as_json_text(name, values)


def reads_as(structs: pa.Array, values: list[Any]) -> bool:
    """Returns whether a template would see the same in `structs` as in `values`."""
    return list(map(_as_seen, as_written(structs))) == list(map(_as_seen, values))


def _as_seen(row: Any) -> object:
    if isinstance(row, list):
        return list(map(_as_seen, row))
    if isinstance(row, dict) and _are_message_keys(row):
        return {
            key: repr(value) if isinstance(value, list | dict) else value
            for key, value in without_nulls(row).items()
        }
    return repr(row)


def as_json_text(name: str, values: list[Any]) -> pa.Array:
    def text(value: Any) -> Any:
        return None if value is None else json.dumps(value, ensure_ascii=False)

    if name == CHAT_TEMPLATE_KWARGS:
        return pa.array(map(text, values), text_type(name))
    return pa.array([row and list(map(text, row)) for row in values], text_type(name))


def with_chats_as_text(schema: pa.Schema, other: pa.Schema) -> pa.Schema:
    """Returns `schema` with text for the chats that no struct holds together with `other`'s."""
    for index, field in enumerate(schema):
        at = other.get_field_index(field.name) if field.type.num_fields else -1
        if at >= 0 and need_text(field, other.field(at)):
            schema = schema.set(index, field.with_type(text_type(field.name)))
    return schema


def need_text(first: pa.Field, second: pa.Field) -> bool:
    """Returns whether two columns of one name hold chats that no single struct holds exactly."""
    if first.type == second.type or not (is_chat_struct(first) or is_chat_struct(second)):
        return False
    if text_type(first.name) in (first.type, second.type):
        return True
    if not (is_chat_struct(first) and is_chat_struct(second)):
        return False
    keys = {*keys_within(first.type), *keys_within(second.type)}
    return len(keys) > MAX_KEYS or not _merge_exactly(first.type, second.type, is_row=True)


def _merge_exactly(first: pa.DataType, second: pa.DataType, is_row: bool = False) -> bool:
    """Returns whether pyarrow's union of two types keeps the keys' order and the numbers' kind."""
    if pa.null() in (first, second) or first == second:
        return True
    if is_list(first) and is_list(second):
        return _merge_exactly(first.value_type, second.value_type, is_row)
    if not (pa.types.is_struct(first) and pa.types.is_struct(second)):
        texts = pa.string(), pa.large_string()
        is_text = first in texts and second in texts
        return is_text or all(map(pa.types.is_integer, (first, second)))
    own, others = ({member.name: member.type for member in type} for type in (first, second))
    is_message = is_row and _are_message_keys(own)
    if not is_message and [name for name in own | others if name in others] != list(others):
        return False
    return all(
        _merge_exactly(own[name], others[name])
        or (is_message and {own[name], others[name]} == {pa.int64(), pa.float64()})
        for name in own.keys() & others.keys()
    )


def as_written(array: pa.Array) -> list[Any]:
    """Returns the Python values of `array`, without the null members of its structs.

    Arrow gives every struct the keys of all rows, so `{"a": 1}` may be stored as
    `{"a": 1, "b": None}`. Values of Arrow's JSON type are parsed.
    """
    return list(map(_restorer(array.type), array.to_pylist()))


def _restorer(type: pa.DataType) -> Callable[[Any], Any]:
    if getattr(type, "extension_name", None) == "arrow.json":
        return lambda text: text and json.loads(text)
    if is_list(type):
        inner = _restorer(type.value_type)
        return lambda items: items and list(map(inner, items))
    if pa.types.is_struct(type):
        by_key = {field.name: _restorer(field.type) for field in type}
        return lambda struct: (
            struct and {key: by_key[key](value) for key, value in without_nulls(struct).items()}
        )
    return lambda value: value


def without_nulls(members: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}
