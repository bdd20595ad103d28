"""A call of `tokenize` or `tokenize_chat`: its checked arguments, and the columns it makes."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from padwise._errors import DataError, RowError
from padwise._schema import _columns
from padwise._text import _engine, _texts
from padwise._text._chats import Renderer
from padwise._text._encoder import Encoder, warn_if_slow
from padwise._text._rows import Options, Rows
from padwise._text._tokenizer import Tokenizer
from padwise._util import _arguments


@dataclass(frozen=True)
class Task:
    """Pickled streams hold it."""

    tokenizer: Tokenizer
    options: Options
    #: The columns that are read: the text, then its pair, completion or tools.
    inputs: tuple[str, ...]
    #: The columns that are made: the ids, then perhaps their marks.
    outputs: tuple[str, ...]
    keep_text: bool
    is_chat: bool = False
    chat_template: str | None = None


def text_task(
    given: Any,
    column: str,
    pair: str | None,
    completion: str | None,
    prefix: str,
    max_length: int | None,
    add_special_tokens: bool,
    keep_text: bool,
) -> Task:
    tokenizer = Tokenizer(given)
    inputs = _inputs(column=column, pair=pair, completion=completion)
    if pair is not None and completion is not None:
        raise ValueError("give either pair or completion")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {prefix!r}")
    max_length = _arguments.optional_integer("max_length", max_length, 1)
    truncation, end_of_text = tokenizer.truncation(max_length), None
    outputs = [_columns.INPUT_IDS]
    if completion is not None:
        end_of_text = getattr(given, "eos_token", None)
        if not end_of_text:
            raise ValueError("completion needs a transformers tokenizer that has an eos_token")
        truncation = truncation and truncation | {"direction": "right"}  # as in TRL
        outputs.append(_columns.COMPLETION_MASK)
    elif pair is not None and tokenizer.takes_type_ids():
        outputs.append(_columns.TOKEN_TYPE_IDS)
    if _arguments.flag("add_special_tokens", add_special_tokens) and completion is None:
        added = tokenizer.special_token_count(pair is not None)
        if max_length is not None and max_length < added:
            raise ValueError(f"max_length must be at least the {added} special tokens of a row")
    options = Options(add_special_tokens, tokenizer.splits_special_tokens, truncation, end_of_text)
    names = tuple(prefix + name for name in outputs)
    return Task(tokenizer, options, inputs, names, _arguments.flag("keep_text", keep_text))


def chat_task(
    given: Any,
    column: str,
    tools: str | None,
    chat_template: str | None,
    max_length: int | None,
    keep_text: bool,
) -> Task:
    tokenizer = Tokenizer(given)
    truncation = tokenizer.truncation(_arguments.optional_integer("max_length", max_length, 1))
    return Task(
        tokenizer,
        Options(False, tokenizer.splits_special_tokens, truncation),
        _inputs(column=column, tools=tools),
        (_columns.INPUT_IDS, _columns.ASSISTANT_MASKS),
        _arguments.flag("keep_text", keep_text),
        is_chat=True,
        chat_template=chat_template,
    )


def _inputs(**names: str | None) -> tuple[str, ...]:
    for argument, name in names.items():
        if not isinstance(name, str) and (name is not None or argument == "column"):
            raise TypeError(f"{argument} must be the name of a column, not {type(name).__name__}")
    return tuple(name for name in names.values() if name is not None)


def thread_count(num_threads: int | None) -> int:
    if num_threads is not None:
        return _arguments.integer("num_threads", num_threads, 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class TaskRun:
    """A task with its engine loaded. It may be called from several threads."""

    def __init__(self, task: Task) -> None:
        self._task, self._engine = task, _engine.load(task.tokenizer)
        self._renderer = Renderer(task.tokenizer, task.chat_template) if task.is_chat else None
        self._encoder = Encoder(task.tokenizer, self._engine, task.options)

    def warn_if_slow(self) -> None:
        warn_if_slow(self._engine)

    def identity(self) -> str:
        """A digest of all that decides the result. Loader states store it."""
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
        """The names of the columns to read, once it is clear that the task fits `schema`."""
        names = [_columns.in_any_case(schema.names, name) for name in self._task.inputs]
        for name in () if self._renderer else names:
            _texts.require_text(name, schema.field(name).type)
        for name in self._task.outputs:
            if name in schema.names and (self._task.keep_text or name not in names):
                way_out = "" if self._renderer else ", or give the new ones a prefix"
                raise DataError(f"there is a column {name!r} already; leave it out{way_out}")
        return names

    def encode(self, names: Sequence[str], columns: Sequence[pa.Array]) -> list[pa.Array]:
        """The new columns. An error about a row is a `RowError`."""
        if self._renderer:
            return list(self._encoder.encode(self._renderer.rows(names, columns)))
        flat = _texts.Flattened(names, columns)
        try:
            encoded = self._encoder.encode(Rows(*flat.columns))
        except RowError as error:
            raise flat.error(None, error.row, error.problem) from None
        return [flat.nested(lists) for lists in encoded[: len(self._task.outputs)]]

    def put_in(
        self, batch: pa.RecordBatch, names: Sequence[str], made: Sequence[pa.Array]
    ) -> pa.RecordBatch:
        """`batch`, with the new columns where the text was."""
        fields, columns = [], []
        for field, column in zip(batch.schema, batch.columns, strict=True):
            if self._task.keep_text or field.name not in names:
                fields.append(field)
                columns.append(column)
            if field.name == names[0]:
                fields += map(pa.field, self._task.outputs, (it.type for it in made))
                columns += made
        return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields, batch.schema.metadata))
