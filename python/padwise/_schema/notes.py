"""Notes: what a column knows about itself, so that no later step has to be told again.

`tokenize` notes the vocabulary, the pad id and the sides, and `pack` notes its separator. The notes
lie in the schema's metadata, so they follow the rows through views, streams, saved folders and Ray.
A renamed column keeps its note (`projected_schema`), and joining merges the notes (`merged`).
"""

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import pyarrow as pa

from padwise._errors import DataError

VERSION = 1
_NOTES, _SEPARATORS, _REPEATS = b"padwise.notes", b"padwise.separator", b"padwise.repeats"


@dataclass(frozen=True)
class Note:
    """What is known of one column. The names of the fields are part of the saved format.

    A set is empty if nothing is known, and holds several values if joined sources differ.
    """

    #: A digest of the tokens and their ids, without the tokens that were added to the tokenizer.
    vocabulary: frozenset[str] = frozenset()
    #: One more than the highest id, with the added tokens.
    vocabulary_size: frozenset[int] = frozenset()
    pad_id: frozenset[int] = frozenset()
    eos_id: frozenset[int] = frozenset()
    padding_side: frozenset[str] = frozenset()
    truncation_side: frozenset[str] = frozenset()
    #: The special tokens before and after each text, such as `[CLS]` and `[SEP]`.
    leading_ids: frozenset[int] = frozenset()
    trailing_ids: frozenset[int] = frozenset()
    #: The token between the two texts of a pair.
    pair_separator: frozenset[int] = frozenset()
    #: Whether the tokenizer is of RoBERTa's kind, whose models mostly count positions from 2.
    offsets_positions: bool = False
    #: Whether the rows are lines of a file, and nothing stands where their line breaks were.
    lost_line_breaks: bool = False
    #: Whether the rows were packed without boundaries, so that they are no texts of their own, and
    #: restarting positions mark no documents.
    joins_documents: bool = False

    def __or__(self, other: "Note") -> "Note":
        return Note(**{name: value | vars(other)[name] for name, value in vars(self).items()})


def notes_of(schema: pa.Schema) -> dict[str, Note]:
    """Returns the note of each column of `schema` that has one."""
    stored = (schema.metadata or {}).get(_NOTES)
    if not stored:
        return {}
    names = set(schema.names)
    return {name: note for name, note in _parsed(stored).items() if name in names}


def note_of(schema: pa.Schema, name: str) -> Note:
    return notes_of(schema).get(name, Note())


def with_notes(schema: pa.Schema, notes: Mapping[str, Note]) -> pa.Schema:
    """Returns `schema` with `notes` in place of all that it had."""
    metadata = {key: value for key, value in (schema.metadata or {}).items() if key != _NOTES}
    if columns := {name: known for name, note in notes.items() if (known := _plain(note))}:
        stored = {"version": VERSION, "columns": columns}
        metadata[_NOTES] = json.dumps(stored, sort_keys=True, separators=(",", ":"))
    return pa.schema(schema, metadata) if metadata else schema.remove_metadata()


def _plain(note: Note) -> dict[str, Any]:
    known = ((name, value) for name, value in vars(note).items() if value)
    return {name: True if value is True else sorted(value) for name, value in known}


@functools.lru_cache(maxsize=64)
def _parsed(stored: bytes) -> dict[str, Note]:
    known = {field.name for field in fields(Note)}
    try:
        described = json.loads(stored)
        if described["version"] > VERSION:
            raise ValueError(f"it has version {described['version']}; upgrade padwise")
        return {
            column: Note(**{name: _value(plain[name]) for name in known & plain.keys()})
            for column, plain in described["columns"].items()
        }
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataError(
            f"the schema's metadata under {_NOTES.decode()!r} cannot be read ({error}), so remove "
            "it, as table.replace_schema_metadata() does"
        ) from None


def _value(plain: Any) -> Any:
    return plain if isinstance(plain, bool) else frozenset(plain)


def separator_ids(schema: pa.Schema) -> list[int]:
    """Returns the token ids that packing put between documents."""
    stored = (schema.metadata or {}).get(_SEPARATORS, b"")
    return [int(number) for number in stored.split(b",") if number.isdigit()]


def with_separators(schema: pa.Schema, more: Iterable[int]) -> pa.Schema:
    """Returns `schema` with the ids `more` added to its separators."""
    own = separator_ids(schema)
    ids = dict.fromkeys([*own, *more])
    if len(ids) == len(own):
        return schema
    return schema.with_metadata({**(schema.metadata or {}), _SEPARATORS: ",".join(map(str, ids))})


def is_marked_as_repeating(schema: pa.Schema) -> bool:
    """Returns whether several rows may hold copies or pieces of one document."""
    return _REPEATS in (schema.metadata or {})


def marked_as_repeating(schema: pa.Schema) -> pa.Schema:
    return schema.with_metadata({**(schema.metadata or {}), _REPEATS: "1"})


def merged(schema: pa.Schema, other: pa.Schema, origins: str) -> pa.Schema:
    """Returns `schema` with what `other` notes too, and refuses ids of different vocabularies.

    `origins` names the two sources in that error.
    """
    notes, others = notes_of(schema), notes_of(other)
    for name in {*notes, *others}:
        notes[name] = _of_both(notes.get(name, Note()), others.get(name, Note()))
        if len(notes[name].vocabulary) > 1:
            raise DataError(
                f"column {name!r} holds the ids of different vocabularies in {origins}; "
                "tokenize both with one tokenizer"
            )
    if is_marked_as_repeating(other):
        schema = marked_as_repeating(schema)
    return with_separators(with_notes(schema, notes), separator_ids(other))


def _of_both(first: Note, second: Note) -> Note:
    """Returns the note for the rows of two sources.

    It has a `vocabulary_size` only if both sources do, and `joins_documents` only if both do.
    """
    both = first | second
    knows_size = first.vocabulary_size and second.vocabulary_size
    return replace(
        both,
        vocabulary_size=both.vocabulary_size if knows_size else frozenset(),
        joins_documents=first.joins_documents and second.joins_documents,
    )


def own_metadata(schema: pa.Schema) -> dict[bytes, bytes]:
    """Returns the part of the schema's metadata that this module wrote."""
    metadata = schema.metadata or {}
    return {key: metadata[key] for key in (_NOTES, _SEPARATORS, _REPEATS) if key in metadata}


def merged_metadata(schemas: Iterable[pa.Schema], origins: str) -> dict[bytes, bytes]:
    """Returns the `own_metadata` for the rows of all `schemas`, of which there is at least one."""
    return own_metadata(functools.reduce(functools.partial(merged, origins=origins), schemas))


def is_same_schema(schema: pa.Schema, other: pa.Schema) -> bool:
    """Returns whether the schemas have equal fields, notes and separators."""
    return bool(schema == other) and own_metadata(schema) == own_metadata(other)
