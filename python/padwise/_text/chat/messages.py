"""Reads columns of chats, tools and variables as the Python values that a template takes."""

import json
from typing import Any

import pyarrow as pa

from padwise._errors import RowError
from padwise._schema.chats import as_written
from padwise._schema.types import is_list
from padwise._util.messages import option

Message = dict[str, Any]
Chat = list[Message]

ASSISTANT = "assistant"
_SHARE_GPT_KEYS = {"from": "role", "value": "content"}
_SHARE_GPT_ROLES = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT}


def is_target(message: Message) -> bool:
    return bool(message["role"] == ASSISTANT and message.get("weight") != 0)


def read_chats(name: str, column: pa.Array) -> list[Chat]:
    """Returns the chats of a column, in which every message has a role."""
    chats = _read(name, column, "it holds text, and not a list of messages or its JSON")
    for row, chat in enumerate(chats):
        if chat is None:
            raise RowError(name, row, "the chat is null; leave such rows out")
        if not (isinstance(chat, list) and chat):
            raise RowError(name, row, "a chat must be a list of one or more messages")
        for number, message in enumerate(chat):
            if isinstance(message, dict) and "role" not in message:
                chat[number] = message = {
                    _SHARE_GPT_KEYS.get(key, key): value for key, value in message.items()
                }
            if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
                raise RowError(name, row, "each message needs a 'role', and its text in 'content'")
    return chats


def rename_roles(chats: list[Chat]) -> None:
    """Gives the user and the assistant the names that templates know them by."""
    for chat in chats:
        for message in chat:
            if message["role"] in _SHARE_GPT_ROLES:
                message["role"] = _SHARE_GPT_ROLES[message["role"]]


def read_tools(name: str, column: pa.Array) -> list[list[Any] | None]:
    ignore = option("tools=False", "--no-tools")
    problem = f"it is no list of tools or its JSON; {ignore} ignores the column"
    rows = _read(name, column, problem)
    for row, tools in enumerate(rows):
        is_valid = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
        if not (tools is None or is_valid):
            raise RowError(name, row, problem)
    return rows


def read_variables(name: str, column: pa.Array) -> list[dict[str, Any] | None]:
    problem = "it is no dict of variables for the template, or its JSON"
    rows = _read(name, column, problem)
    for row, variables in enumerate(rows):
        if not isinstance(variables, dict | None):
            raise RowError(name, row, problem)
    return rows


def _read(name: str, column: pa.Array, problem: str) -> list[Any]:
    """Returns the values of a column. A whole row, or each of its items, may be JSON text."""
    if _are_whole_structs(column):
        return list(column.to_pylist())
    values = as_written(column)
    for row, value in enumerate(values):
        try:
            value = json.loads(value or "null") if isinstance(value, str) else value
            if isinstance(value, list):
                value = [json.loads(item) if isinstance(item, str) else item for item in value]
        except ValueError:
            raise RowError(name, row, problem) from None
        values[row] = value
    return values


def _are_whole_structs(column: pa.Array) -> bool:
    """Returns whether the column holds lists of structs whose members are all non-null strings.

    That is the usual case, and it has no JSON to parse and no nulls to drop.
    """
    if not (is_list(column.type) and pa.types.is_struct(column.type.value_type)):
        return False
    return all(
        member.type in (pa.string(), pa.large_string()) and not member.null_count
        for member in column.flatten().flatten()
    )
