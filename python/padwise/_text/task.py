"""Checks the arguments of `tokenize` and `tokenize_chat`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from padwise._schema.names import (
    ASSISTANT_MASKS,
    COMPLETION_MASK,
    INPUT_IDS,
    TOKEN_TYPE_IDS,
)
from padwise._text.chat.options import ChatOptions, Tools, checked_tools, checked_variables
from padwise._text.texts import EncodeOptions
from padwise._text.tokenizer import Tokenizer
from padwise._util import arguments
from padwise._util.pickling import Picklable, Pickled


@dataclass(frozen=True)
class Task(Picklable):
    """The checked arguments of one call of `tokenize` or `tokenize_chat`."""

    _pickled = Pickled(
        "tokenize task",
        "tokenizer",
        "options",
        "inputs",
        "outputs",
        "keep_text",
        "chat",
    )

    tokenizer: Tokenizer
    options: EncodeOptions
    #: The columns that the user named: the text, then its pair, tools or completion.
    inputs: tuple[str, ...]
    #: The columns that are made: the ids, then the type ids or the target mask, if there is one.
    outputs: tuple[str, ...]
    keep_text: bool
    chat: ChatOptions | None = None


class TextKeywords(TypedDict, total=False):
    """The options of `tokenize` as users give them. `Dataset.tokenize` describes each."""

    pair: str | None
    completion: str | None
    prefix: str
    max_length: int | None
    add_special_tokens: bool
    keep_text: bool


class ChatKeywords(TypedDict, total=False):
    """The options of `tokenize_chat` as users give them. `Dataset.tokenize_chat` describes each."""

    tools: Tools
    completion: str | None
    chat_template: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    prefix: str
    max_length: int | None
    keep_text: bool


def text_task(given: Any, column: str, keywords: TextKeywords) -> Task:
    """Checks the arguments of `tokenize` and returns its task. `given` is the user's tokenizer."""
    arguments.check_keywords(keywords, TextKeywords.__annotations__)
    tokenizer = Tokenizer(given)
    pair, completion = keywords.get("pair"), keywords.get("completion")
    add_special_tokens = keywords.get("add_special_tokens", True)
    inputs = _inputs(column=column, pair=pair, completion=completion)
    if pair is not None and completion is not None:
        raise ValueError("give either pair or completion")
    max_length = arguments.optional_integer("max_length", keywords.get("max_length"), 1)
    truncation, end_of_text = tokenizer.truncation(max_length), None
    outputs = [INPUT_IDS]
    if completion is not None:
        end_of_text = getattr(given, "eos_token", None)
        if not end_of_text:
            raise ValueError("completion needs a transformers tokenizer that has an eos_token")
        # TRL cuts completions on the right, whichever side the tokenizer is set to.
        truncation = truncation and truncation | {"direction": "right"}
        outputs.append(COMPLETION_MASK)
    elif pair is not None and tokenizer.takes_type_ids():
        outputs.append(TOKEN_TYPE_IDS)
    if arguments.flag("add_special_tokens", add_special_tokens) and completion is None:
        added = tokenizer.special_token_count(pair is not None)
        if max_length is not None and max_length < added:
            raise ValueError(f"max_length must be at least the {added} special tokens of a row")
    options = EncodeOptions(
        add_special_tokens, tokenizer.splits_special_tokens, truncation, end_of_text
    )
    names = _prefixed(keywords.get("prefix", ""), outputs)
    keep_text = arguments.flag("keep_text", keywords.get("keep_text", False))
    return Task(tokenizer, options, inputs, names, keep_text)


def chat_task(given: Any, column: str, keywords: ChatKeywords) -> Task:
    """Checks the arguments of `tokenize_chat` and returns its task."""
    arguments.check_keywords(keywords, ChatKeywords.__annotations__)
    tokenizer = Tokenizer(given)
    max_length = arguments.optional_integer("max_length", keywords.get("max_length"), 1)
    truncation = tokenizer.truncation(max_length)
    chat = ChatOptions(
        keywords.get("chat_template"),
        checked_tools(keywords.get("tools")),
        keywords.get("completion"),
        checked_variables(keywords.get("chat_template_kwargs")),
        arguments.flag("add_generation_prompt", keywords.get("add_generation_prompt", False)),
    )
    tools = chat.tools if isinstance(chat.tools, str) else None
    masks = [] if chat.prompts else [ASSISTANT_MASKS]
    if chat.completion is not None:
        if chat.prompts:
            raise ValueError("give either completion or add_generation_prompt")
        truncation, masks = truncation and truncation | {"direction": "right"}, [COMPLETION_MASK]
    return Task(
        tokenizer,
        EncodeOptions(False, tokenizer.splits_special_tokens, truncation),
        _inputs(column=column, tools=tools, completion=chat.completion),
        _prefixed(keywords.get("prefix", ""), [INPUT_IDS, *masks]),
        arguments.flag("keep_text", keywords.get("keep_text", False)),
        chat,
    )


def _prefixed(prefix: str, names: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {prefix!r}")
    return tuple(prefix + name for name in names)


def _inputs(**names: str | None) -> tuple[str, ...]:
    """Returns the column names that were given. Only the argument `column` is required."""
    for argument, name in names.items():
        if not isinstance(name, str) and (name is not None or argument == "column"):
            raise TypeError(f"{argument} must be the name of a column, not {type(name).__name__}")
    return tuple(name for name in names.values() if name is not None)


def thread_count(num_threads: int | None) -> int:
    """Returns `num_threads`, or by default the number of CPUs that this process may use."""
    if num_threads is not None:
        return arguments.integer("num_threads", num_threads, 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
