"""Turns the flags for tokenizing, which `tokenize` and `inspect` share, into a stream of ids."""

from argparse import Namespace
from typing import Any

import pyarrow as pa

from padwise import _files
from padwise._cli.sources import chosen_columns
from padwise._schema.names import CONVERSATIONS, MESSAGES, TEXT
from padwise._schema.types import Leaf
from padwise._stream.stream import Stream

_ROWS_READ_AT_ONCE = 16_384
_FOR_BOTH = ("max_length", "completion")
_FOR_TEXTS = ("target", "max_target_length", "is_split_into_words", "word_labels")
_FOR_CHATS = ("no_tools", "chat_template_kwargs", "add_generation_prompt")


def tokenized(files: list[_files.File], options: Namespace, is_chat: bool) -> Stream:
    rows = Stream(files, columns=chosen_columns(options), batch_size=_ROWS_READ_AT_ONCE)
    if flag := _first_flag(options, _FOR_TEXTS if is_chat else _FOR_CHATS):
        raise ValueError(f"{flag} is not for chats" if is_chat else f"{flag} needs --chat")
    tokenizer = _load(options.tokenizer)
    common = {name: getattr(options, name) for name in _FOR_BOTH}
    if not is_chat:
        own = {name: getattr(options, name) for name in _FOR_TEXTS}
        return rows.tokenize(tokenizer, options.column or TEXT, **common, **own)
    return rows.tokenize_chat(
        tokenizer,
        options.column or MESSAGES,
        tools=False if options.no_tools else None,
        chat_template_kwargs=options.chat_template_kwargs,
        add_generation_prompt=options.add_generation_prompt,
        **common,
    )


def refuse_flags(options: Namespace) -> None:
    """Raises if a flag for tokenizing was given. It is called when `--tokenizer` was not."""
    if flag := _first_flag(options, ("chat", *_FOR_BOTH, *_FOR_TEXTS, *_FOR_CHATS)):
        raise ValueError(f"{flag} needs --tokenizer")


def holds_chats(schema: pa.Schema, column: str | None) -> bool:
    """Returns whether `column` holds chats or, if it is None, the rows have chats and no text."""
    types = {field.name.strip().casefold(): field.type for field in schema}
    if column is None:
        return TEXT not in types and (MESSAGES in types or CONVERSATIONS in types)
    leaf = Leaf.of((column,), types.get(column.casefold(), pa.null()))
    return column.casefold() in (MESSAGES, CONVERSATIONS) or pa.types.is_struct(leaf.values)


def _first_flag(options: Namespace, names: tuple[str, ...]) -> str | None:
    return next((f"--{name.replace('_', '-')}" for name in names if getattr(options, name)), None)


def _load(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ImportError("--tokenizer needs transformers; install it with pip") from None
    return AutoTokenizer.from_pretrained(name)
