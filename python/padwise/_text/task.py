"""Checks the arguments of `tokenize` and `tokenize_chat`, and makes their new columns."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import pyarrow as pa

from padwise._errors import DataError, RowError
from padwise._schema.names import (
    ASSISTANT_MASKS,
    COMPLETION_MASK,
    INPUT_IDS,
    TOKEN_TYPE_IDS,
    in_any_case,
)
from padwise._schema.notes import Note, notes_of, with_notes
from padwise._text.chats import Renderer
from padwise._text.describe import settings_note
from padwise._text.encoder import Encoder, warn_if_slow
from padwise._text.engine import load_engine
from padwise._text.texts import EncodeOptions, Flattened, Texts, require_text
from padwise._text.tokenizer import Tokenizer
from padwise._util import arguments
from padwise._util.cached import cached_property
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
        "is_chat",
        "chat_template",
    )

    tokenizer: Tokenizer
    options: EncodeOptions
    #: The columns that are read: the text, then its pair, completion or tools.
    inputs: tuple[str, ...]
    #: The columns that are made: the ids, then the type ids or the target mask, if there is one.
    outputs: tuple[str, ...]
    keep_text: bool
    is_chat: bool = False
    chat_template: str | None = None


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

    tools: str | None
    chat_template: str | None
    max_length: int | None
    keep_text: bool


def text_task(given: Any, column: str, keywords: TextKeywords) -> Task:
    """Checks the arguments of `tokenize` and returns its task. `given` is the user's tokenizer."""
    arguments.check_keywords(keywords, TextKeywords.__annotations__)
    tokenizer, prefix = Tokenizer(given), keywords.get("prefix", "")
    pair, completion = keywords.get("pair"), keywords.get("completion")
    add_special_tokens = keywords.get("add_special_tokens", True)
    inputs = _inputs(column=column, pair=pair, completion=completion)
    if pair is not None and completion is not None:
        raise ValueError("give either pair or completion")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {prefix!r}")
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
    names = tuple(prefix + name for name in outputs)
    keep_text = arguments.flag("keep_text", keywords.get("keep_text", False))
    return Task(tokenizer, options, inputs, names, keep_text)


def chat_task(given: Any, column: str, keywords: ChatKeywords) -> Task:
    """Checks the arguments of `tokenize_chat` and returns its task."""
    arguments.check_keywords(keywords, ChatKeywords.__annotations__)
    tokenizer = Tokenizer(given)
    max_length = arguments.optional_integer("max_length", keywords.get("max_length"), 1)
    truncation = tokenizer.truncation(max_length)
    return Task(
        tokenizer,
        EncodeOptions(False, tokenizer.splits_special_tokens, truncation),
        _inputs(column=column, tools=keywords.get("tools")),
        (INPUT_IDS, ASSISTANT_MASKS),
        arguments.flag("keep_text", keywords.get("keep_text", False)),
        is_chat=True,
        chat_template=keywords.get("chat_template"),
    )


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


class TaskRun:
    """A task with its engine loaded. It may be called from several threads."""

    def __init__(self, task: Task) -> None:
        self._task, self._engine = task, load_engine(task.tokenizer)
        self._renderer = Renderer(task.tokenizer, task.chat_template) if task.is_chat else None
        self._encoder = Encoder(task.tokenizer, self._engine, task.options)

    def warn_if_slow(self) -> None:
        warn_if_slow(self._engine)

    def identity(self) -> str:
        """Returns a digest of everything in the task that affects the result.

        Loader states store this digest, and it is part of the key of a cached result.
        """
        task, options, renderer = self._task, self._task.options, self._renderer
        cut = options.truncation
        spelled = [
            self._engine.fingerprint,
            [task.inputs, task.outputs, task.keep_text],
            [options.add_special_tokens, options.end_of_text],
            cut and [cut["max_length"], cut["direction"], cut["strategy"]],
            renderer and [renderer.templates, sorted(renderer.variables.items())],
        ]
        return hashlib.sha256(json.dumps(spelled).encode()).hexdigest()[:32]

    def inputs(self, schema: pa.Schema) -> list[str]:
        """Checks that the task fits `schema`, and returns the names of the columns to read."""
        names = [in_any_case(schema.names, name) for name in self._task.inputs]
        for name in () if self._renderer else names:
            require_text(name, schema.field(name).type)
        for name in self._task.outputs:
            if name in schema.names and (self._task.keep_text or name not in names):
                remedy = "" if self._renderer else ", or give the new ones a prefix"
                raise DataError(f"there is a column {name!r} already; leave it out{remedy}")
        return names

    def encode(self, names: Sequence[str], columns: Sequence[pa.Array]) -> list[pa.Array]:
        """Returns the new columns. A problem with a particular row raises a `RowError`."""
        if self._renderer:
            return list(self._encoder.encode(self._renderer.rows(names, columns)))
        flat = Flattened(names, columns)
        try:
            encoded = self._encoder.encode(Texts(*flat.columns))
        except RowError as error:
            raise flat.error(None, error.row, error.problem) from None
        return [flat.nested(lists) for lists in encoded[: len(self._task.outputs)]]

    def put_in(
        self, batch: pa.RecordBatch, names: Sequence[str], made: Sequence[pa.Array]
    ) -> pa.RecordBatch:
        """Returns `batch` with the new columns, `made`, where the first input column was.

        `names` are the input columns. They are dropped unless the task has `keep_text`, in which
        case the new columns follow the first of them.
        """
        fields, columns = [], []
        for field, column in zip(batch.schema, batch.columns, strict=True):
            if self._task.keep_text or field.name not in names:
                fields.append(field)
                columns.append(column)
            if field.name == names[0]:
                fields += map(pa.field, self._task.outputs, (array.type for array in made))
                columns += made
        schema = pa.schema(fields, self.metadata(batch.schema))
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def metadata(self, schema: pa.Schema) -> dict[bytes, bytes]:
        """Returns the metadata of the result for rows of `schema`, with a note for the new ids."""
        task, note, notes = self._task, self._note, notes_of(schema)
        text = notes.get(in_any_case(schema.names, task.inputs[0]), Note())
        is_delimited = note.leading_ids or note.trailing_ids or task.options.end_of_text
        notes[task.outputs[0]] = replace(
            note, lost_line_breaks=text.lost_line_breaks and not is_delimited
        )
        return dict(with_notes(schema, notes).metadata)

    @cached_property
    def _note(self) -> Note:
        task, options = self._task, self._task.options
        is_pair = len(task.inputs) > 1 and not (task.is_chat or options.end_of_text)
        settings = settings_note(task.tokenizer, options.add_special_tokens, is_pair)
        return self._engine.vocabulary(task.tokenizer) | settings
