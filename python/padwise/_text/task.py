"""Checks the arguments of `tokenize` and `tokenize_chat`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from padwise._schema.names import (
    ASSISTANT_MASKS,
    COMPLETION_MASK,
    INPUT_IDS,
    LABELS,
    TOKEN_TYPE_IDS,
    WORD_IDS,
)
from padwise._text.chat.options import ChatOptions, Tools, checked_tools, checked_variables
from padwise._text.texts import EncodeOptions
from padwise._text.tokenizer import Tokenizer
from padwise._util import arguments
from padwise._util.messages import option
from padwise._util.pickling import Picklable, Pickled

#: The options of `tokenize` that do not go together.
_EXCLUSIVE = (
    ("pair", "completion"),
    ("target", "completion"),
    *((other, "is_split_into_words") for other in ("pair", "completion", "target")),
)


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
        "splits_words",
        "word_labels",
        "target",
        "target_truncation",
    )

    tokenizer: Tokenizer
    options: EncodeOptions
    #: The columns that the user named: the text, then its pair, tools or completion.
    inputs: tuple[str, ...]
    #: The columns that are made: the ids, then any type ids, mask or word ids, and then any labels.
    outputs: tuple[str, ...]
    keep_text: bool
    chat: ChatOptions | None = None
    #: Whether each row is a list of words, and the column that has a label for each.
    splits_words: bool = False
    word_labels: str | None = None
    #: The column of the texts that become labels, and the settings for truncating those.
    target: str | None = None
    target_truncation: dict[str, Any] | None = None


class TextKeywords(TypedDict, total=False):
    """The options of `tokenize` as users give them. `Dataset.tokenize` describes each."""

    pair: str | None
    completion: str | None
    target: str | None
    is_split_into_words: bool
    word_labels: str | None
    prefix: str
    max_length: int | None
    max_target_length: int | None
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
    target, word_labels = keywords.get("target"), keywords.get("word_labels")
    _inputs(target=target, word_labels=word_labels)
    splits_words = arguments.flag("is_split_into_words", keywords.get("is_split_into_words", False))
    _check_combination(tokenizer, keywords)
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
    elif splits_words:
        outputs.append(WORD_IDS)
    if target is not None or word_labels is not None:
        outputs.append(LABELS)
    # As in transformers, `max_length` also cuts a target that has no limit of its own.
    own_limit = arguments.optional_integer(
        "max_target_length", keywords.get("max_target_length"), 1
    )
    target_truncation = None if target is None else tokenizer.truncation(own_limit or max_length)
    if arguments.flag("add_special_tokens", add_special_tokens) and completion is None:
        added = tokenizer.special_token_count(pair is not None)
        if max_length is not None and max_length < added:
            raise ValueError(f"max_length must be at least the {added} special tokens of a row")
        if own_limit is not None and own_limit < (added := tokenizer.special_token_count(False)):
            raise ValueError(f"max_target_length must be at least the {added} special tokens")
    options = EncodeOptions(
        add_special_tokens, tokenizer.splits_special_tokens, truncation, end_of_text
    )
    names = _prefixed(keywords.get("prefix", ""), outputs)
    keep_text = arguments.flag("keep_text", keywords.get("keep_text", False))
    return Task(
        tokenizer,
        options,
        inputs,
        names,
        keep_text,
        splits_words=splits_words,
        word_labels=word_labels,
        target=target,
        target_truncation=target_truncation,
    )


def _check_combination(tokenizer: Tokenizer, keywords: TextKeywords) -> None:
    given = [name for name, value in keywords.items() if value is not None and value is not False]
    for first, second in _EXCLUSIVE:
        if first in given and second in given:
            raise ValueError(f"give either {_spelled(first)} or {_spelled(second)}")
    for name, needed in (("word_labels", "is_split_into_words"), ("max_target_length", "target")):
        if name in given and needed not in given:
            raise ValueError(f"{_spelled(name)} needs {_spelled(needed)} too")
    if "is_split_into_words" in given and tokenizer.backend is None:
        raise TypeError(
            f"{type(tokenizer.given).__name__} is not backed by the tokenizers library, so it "
            "cannot say which word a token belongs to; use a tokenizer that is, or call this one "
            "in map_batches"
        )


def _spelled(keyword: str) -> str:
    return option(keyword, "--" + keyword.replace("_", "-"))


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
