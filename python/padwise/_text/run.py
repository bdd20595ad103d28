"""Runs a task of `tokenize` or `tokenize_chat`, and puts the new columns into the batches."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from padwise._errors import DataError, RowError
from padwise._schema.choosing import in_any_case
from padwise._schema.notes import Note, notes_of, with_notes
from padwise._text.chat import encoding
from padwise._text.chat.findings import NO_TARGET, ChatFindings, unknown_role
from padwise._text.chat.renderer import Renderer
from padwise._text.describe import settings_note
from padwise._text.encoder import Encoder, warn_of_refusal
from padwise._text.engine import load_engine
from padwise._text.targets import TargetEncoder
from padwise._text.task import Task
from padwise._text.texts import Flattened, Texts, require_text
from padwise._text.words import WordEncoder, require_labels, require_words, token_labels
from padwise._util.cached import cached_property


class TaskRun:
    """A task with its engine loaded. It may be called from several threads.

    `infers` is passed on to the `Renderer` of chats.
    """

    def __init__(self, task: Task, infers: bool = True) -> None:
        self._task, self._engine = task, load_engine(task.tokenizer)
        self._renderer = Renderer(task.tokenizer, task.chat, infers) if task.chat else None
        self._encoder = Encoder(task.tokenizer, self._engine, task.options)
        self._words: WordEncoder | None = None
        self._targets: TargetEncoder | None = None
        if task.splits_words:
            self._words = WordEncoder(task.tokenizer, self._engine, task.options)
        if task.target is not None:
            options = replace(task.options, truncation=task.target_truncation)
            self._targets = TargetEncoder(task.tokenizer, self._engine, options)

    @property
    def reads_clock(self) -> bool:
        """Whether the ids depend on the day on which the task was made."""
        return self._renderer is not None and self._renderer.reads_clock

    def warn_if_slow(self) -> None:
        own = self._words or self._targets
        if self._engine.refusal:
            warn_of_refusal(self._engine.refusal)
        elif own and own.frame is None:
            warn_of_refusal("it has rules of its own for words or targets")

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
            renderer and [renderer.sources, sorted(renderer.special_tokens.items())],
            *(task.chat.identity() if task.chat else ()),
        ]
        if self._words:
            spelled.append(["words", task.word_labels])
        if self._targets:
            cut = task.target_truncation
            limit = cut and [cut["max_length"], cut["direction"]]
            spelled.append([task.target, limit, self._targets.probe])
        return hashlib.sha256(json.dumps(spelled).encode()).hexdigest()[:32]

    def inputs(self, schema: pa.Schema) -> dict[str, str]:
        """Checks that the task fits `schema`, and returns the columns to read by what they hold."""
        task, names = self._task, self._columns(schema)
        if not self._renderer:
            checks = {"words": require_words, "word_labels": require_labels}
            for kind, name in names.items():
                checks.get(kind, require_text)(name, schema.field(name).type)
        for name in task.outputs:
            if name in schema.names and (task.keep_text or name not in names.values()):
                raise DataError(
                    f"there is a column {name!r} already; leave it out, or give the new ones a "
                    "prefix"
                )
        return names

    def _columns(self, schema: pa.Schema) -> dict[str, str]:
        if self._renderer:
            return self._renderer.inputs(schema.names, self._task.inputs[0])
        task = self._task
        kinds = ("words",) if task.splits_words else ("first", "second")
        named = dict(zip(kinds, task.inputs, strict=False))
        labels = {"word_labels": task.word_labels, "target": task.target}
        named |= {kind: name for kind, name in labels.items() if name is not None}
        return {kind: in_any_case(schema.names, name) for kind, name in named.items()}

    def encode(
        self,
        names: Mapping[str, str],
        columns: Mapping[str, pa.Array],
        describe: Callable[[int], str],
    ) -> tuple[list[pa.Array], ChatFindings]:
        """Returns the new columns for the `inputs`, and what is amiss with their rows.

        `describe` names a row for a message.
        """
        try:
            if self._renderer:
                return self._encode_chats(self._renderer, names, columns, describe)
            if self._words:
                return _encode_words(self._words, names, columns), ChatFindings()
            return self._encode_texts(names, columns), ChatFindings()
        except RowError as error:
            raise error.named(describe) from None

    def _encode_texts(
        self, names: Mapping[str, str], columns: Mapping[str, pa.Array]
    ) -> list[pa.Array]:
        def encode(kinds: list[str], call: Callable[..., Sequence[pa.Array]]) -> list[pa.Array]:
            """Applies `call` to the texts of some columns, whatever lists they are nested in."""
            flat = Flattened([names[kind] for kind in kinds], [columns[kind] for kind in kinds])
            try:
                return list(map(flat.nested, call(*flat.columns)))
            except RowError as error:
                raise flat.error(None, error.row, error.problem) from None

        targets = self._targets
        count = len(self._task.outputs) - (targets is not None)
        inputs = [kind for kind in names if kind != "target"]
        made = encode(inputs, lambda *texts: self._encoder.encode(Texts(*texts))[:count])
        if targets is not None:
            made += encode(["target"], lambda texts: [targets.encode(texts)])
        return made

    def _encode_chats(
        self,
        renderer: Renderer,
        names: Mapping[str, str],
        columns: Mapping[str, pa.Array],
        describe: Callable[[int], str],
    ) -> tuple[list[pa.Array], ChatFindings]:
        rows, roles = renderer.render(names, columns)
        problems: dict[str, Any] = {unknown_role(role): own for role, own in roles.items()}
        if len(self._task.outputs) == 1:
            made = encoding.encode_prompts(self._encoder, rows)
        else:
            has_completions = "completions" in names
            encode = encoding.encode_completions if has_completions else encoding.encode_chats
            made = encode(self._encoder, rows)
            problems[NO_TARGET] = encoding.rows_without_targets(made[1])
        return made, ChatFindings.of(len(rows), problems, describe)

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
        text = notes.get(next(iter(self._columns(schema).values())), Note())
        is_delimited = note.leading_ids or note.trailing_ids or task.options.end_of_text
        notes[task.outputs[0]] = replace(
            note, lost_line_breaks=text.lost_line_breaks and not is_delimited
        )
        if self._targets and (frame := self._targets.frame):
            notes[task.outputs[-1]] = replace(
                note,
                leading_ids=frozenset(frame.leading),
                trailing_ids=frozenset(frame.trailing),
                pair_separator=frozenset(),
            )
        return dict(with_notes(schema, notes).metadata)

    @cached_property
    def _note(self) -> Note:
        task, options = self._task, self._task.options
        is_pair = len(task.inputs) > 1 and not (task.chat or options.end_of_text)
        settings = settings_note(task.tokenizer, options.add_special_tokens, is_pair)
        return self._engine.vocabulary(task.tokenizer) | settings


def _encode_words(
    encoder: WordEncoder, names: Mapping[str, str], columns: Mapping[str, pa.Array]
) -> list[pa.Array]:
    ids, word_ids = encoder.encode(names["words"], columns["words"])
    if "word_labels" not in names:
        return [ids, word_ids]
    labels = token_labels(names["word_labels"], columns["word_labels"], columns["words"], word_ids)
    return [ids, word_ids, labels]
