"""Applies a collator's options to a schema: which outputs there are, and what each is made of."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from padwise._collate import _spec
from padwise._collate._builder import Builder, Group
from padwise._collate._masking import MaskedLM
from padwise._collate._options import ENCODERS_LEAK, Options
from padwise._data._packs import separator_ids
from padwise._data._view import View
from padwise._errors import DataError
from padwise._schema import _columns
from padwise._schema._columns import (
    ATTENTION_MASK,
    IGNORED_LABEL,
    INPUT_IDS,
    LABELS,
    OFFSET_MAPPING,
    POSITION_IDS,
    SEQ_LENGTHS,
    SPECIAL_TOKENS_MASK,
    TARGET_GATES,
    Column,
)
from padwise._schema._types import Leaf, Path

T = TypeVar("T")


@dataclass
class _Members:
    """A group, and the inputs that its columns became."""

    group: Group
    lead: Column
    inputs: dict[Path, int]

    def companion(self, name: str) -> int | None:
        return self.inputs.get(self.lead.companion_key(name))


class Rules:
    def __init__(self, options: Options, view: View) -> None:
        self.options, self.packs = options, view.packs
        self.separator_ids = separator_ids(view.schema)
        names = _columns.choose(view.schema, options.columns)
        schema = pa.schema(field for field in view.schema if field.name in names)
        columns = _columns.classify(schema, options.stack)
        if options.columns is None:
            _columns.check_tokenized(columns.values(), options.has_tokenizer)
        else:
            columns = dict(sorted(columns.items(), key=lambda it: names.index(it[1].leaf.path[0])))
        if SEQ_LENGTHS in view.fields and SEQ_LENGTHS not in names:
            warnings.warn(
                f"columns leaves out {SEQ_LENGTHS!r}, so the documents of a pack attend to each "
                "other; add it, or pack with boundaries=False",
                stacklevel=2,
            )
        self.columns = columns
        self.stored_masks = {it.ids for it in columns.values() if it.companion == ATTENTION_MASK}
        self._check_named_columns()
        self.seq_lengths = columns.pop((SEQ_LENGTHS,), None)
        self.is_packed = options.shares_rows or self.seq_lengths is not None
        needs_main = self.is_packed or options.objective or options.return_position_ids
        self.main = self._find_main() if needs_main else None
        self.builder = Builder(view, options)

    def _check_named_columns(self) -> None:
        """A misspelt name would leave its column with the defaults, unnoticed."""
        options = self.options
        known = [name for column in self.columns.values() for name in _spellings(column)]
        known += [LABELS] if options.objective else []
        by_column = (*options.pad_values, *options.max_lengths, *options.mask_names)
        _columns.require(dict.fromkeys(known), [*options.stack, *(name for name, _ in by_column)])

    def _find_main(self) -> Column:
        main = _columns.main_column(self.columns)
        rivals = [it.name for it in self.columns.values() if it.role == "tokens" and it is not main]
        if self.options.objective and main.key != (INPUT_IDS,) and rivals:
            raise DataError(
                f"an objective needs one column of ids, but there are {main.name!r} and "
                f"{rivals[0]!r}; name it {INPUT_IDS!r}, or choose it with columns=[...]"
            )
        if (self.is_packed and main.token_depth) or (self.options.objective and main.features):
            raise DataError(f"column {main.name!r} must hold plain lists for these options")
        labels = self.columns.get((LABELS,))
        if labels and labels.role != "labels" and self.options.objective:
            if labels.leaf.values == pa.null():
                labels = replace(labels, leaf=Leaf.of(labels.leaf.path, pa.list_(pa.null())))
            if not (labels.leaf.is_numeric and labels.leaf.depth):
                raise DataError(
                    f"column {labels.name!r} is no list of token labels, but the objective needs "
                    f"the name {LABELS!r}; columns=[...] leaves it out"
                )
            self.columns[labels.key] = replace(labels, role="labels")
        for column in self.columns.values():
            is_targets = self.options.objective and column.key == (LABELS,)
            if (is_targets or main.accompanied_by(column)) and not column.is_offsets:
                self._check_per_token(column, main)
        return main

    def _check_per_token(self, column: Column, main: Column) -> None:
        if column.features or not column.is_padded or column.name in self.options.stack:
            raise DataError(
                f"column {column.name!r} must hold one number for each token of {main.name!r}, "
                "and cannot be stacked, with these options"
            )

    def lead_of(self, column: Column) -> Column:
        """The column that decides the grid of `column`."""
        main, options = self.main, self.options
        ids = self.columns.get(column.ids or ())
        ids = ids if ids and ids.is_padded else None
        if not column.is_padded:
            return column
        if main and options.shares_rows and not column.token_depth:
            return main
        if column.role == "companion":
            return ids or column
        if main and (options.objective or self.is_packed) and main.accompanied_by(column):
            return main
        if main and column.role == "labels" and (options.objective or self.is_packed):
            return ids or (main if len(column.key) == len(main.key) else column)
        return column

    def max_length(self, lead: Column) -> int | None:
        return _setting(self.options.max_lengths, lead, self.options.max_length)

    def build(self) -> Builder:
        followers: dict[Path, list[Column]] = {}
        for column in self.columns.values():
            followers.setdefault(self.lead_of(column).key, []).append(column)
        for key, columns in followers.items():
            lead = self.columns[key]
            if lead.role == "objects":
                self.builder.entry(key, lead)
            elif self.options.pack_rows and lead is not self.main:
                raise DataError(
                    f"column {lead.name!r} has values for whole rows, which pack_rows=True "
                    "reorders and joins; columns=[...] leaves it out, and "
                    "padwise.hf.skip_padding(model) saves the padding without moving rows"
                )
            else:
                self._add_group(lead, [lead, *(it for it in columns if it is not lead)])
        if self.is_packed and self.options.objective == "causal":
            # With the cache on, transformers ignores the positions when it builds its mask.
            self.builder.entry((_columns.USE_CACHE,), False)
        return self.builder

    def _add_group(self, lead: Column, columns: list[Column]) -> None:
        group = self.builder.group(self._padding(lead) if lead.is_padded else None)
        members = _Members(
            group, lead, {it.key: self._add_input(group, it, lead) for it in columns}
        )
        if lead.role == "tokens":
            group.spec["stored_mask"] = members.companion(ATTENTION_MASK)
        is_main = lead is self.main
        consumed = self._consumed(members) if is_main else set()
        for column in columns:
            if members.inputs[column.key] not in consumed:
                self._add_values(members, column)
        if is_main and self.options.objective:
            self._add_objective(members)
        if is_main and (self.is_packed or self.options.return_position_ids):
            key, start = lead.companion_key(POSITION_IDS), self.options.position_ids_start or 0
            group.add_positions(key, start)
        if is_main and self.is_packed:
            self._add_documents(members)

    def _padding(self, lead: Column) -> _spec.Padding:
        options = self.options
        return {
            "max_length": self.max_length(lead),
            "to_max_length": options.to_max_length,
            "truncation": options.truncation,
            "side": "right" if self.is_packed else options.padding_side,
            "multiple": options.pad_to_multiple_of,
            "joined": options.padding_free and lead is self.main,
            "packed": options.pack_rows,
        }

    def _add_input(self, group: Group, column: Column, lead: Column) -> int:
        limit = self.max_length(lead)
        if _setting(self.options.max_lengths, column, limit) != limit:
            raise ValueError(
                f"column {column.name!r} is cut with {lead.name!r}, so it cannot have a "
                "max_length of its own"
            )
        return group.read(column.leaf, column.features)

    def _consumed(self, members: _Members) -> set[int | None]:
        """The inputs of the main group that are no outputs as they are."""
        objective, names = self.options.objective, []
        if self.is_packed:
            names += [ATTENTION_MASK]
        if self.is_packed or self.options.return_position_ids:
            names += [POSITION_IDS]
        if objective:
            names += (
                TARGET_GATES if objective == "causal" else (SPECIAL_TOKENS_MASK, OFFSET_MAPPING)
            )
        labels = members.inputs.get((LABELS,)) if objective else None
        return {labels, *map(members.companion, names)}

    def _add_values(self, members: _Members, column: Column) -> None:
        group, index, options = members.group, members.inputs[column.key], self.options
        key, dtype, stored_mask = column.key, self._dtype(column), group.spec.get("stored_mask")
        content: _spec.Copy = "values"
        if index == stored_mask:
            renamed = _setting(options.mask_names, members.lead, None) or key[-1]
            key, content, dtype = (*key[:-1], renamed), "stored_mask", options.mask_dtype
        elif column.companion == ATTENTION_MASK:
            dtype = options.mask_dtype
        elif column.role == "labels":
            content = "labels"
        group.add(key, content, index, dtype, self._pad(column, dtype))
        if column.role == "stacked" and (shape := column.leaf.tensor_shape):
            self.builder.assembly.shapes[key] = shape

        mask = _setting(options.mask_names, column, column.default_mask)
        has_stored = column.key in self.stored_masks
        has_stored |= column is members.lead and stored_mask is not None
        hides_documents = self.is_packed and column is self.main
        if mask and column.is_padded and not has_stored and not hides_documents:
            group.add((*key[:-1], mask), "mask", index, options.mask_dtype)

    def _dtype(self, column: Column) -> str:
        kind = column.leaf.kind
        if kind in ("int", "null") or column.role in ("tokens", "labels"):
            return self.options.dtype
        if kind == "float" and column.companion in _columns.INDEX_COMPANIONS:
            return self.options.dtype
        if kind == "bool" and column.is_labels and not column.leaf.depth and self.options.pad_nulls:
            return self.options.dtype  # A null label is -100, which no bool can say.
        return "float32" if kind == "float" else "bool"

    def _pad(self, column: Column, dtype: str) -> float:
        default = column.default_pad(self.options.pad_id, self.options.pad_token_type)
        if dtype == "bool" and default == IGNORED_LABEL:
            default = 0
        pad = _setting(self.options.pad_values, column, default)
        if pad is None:
            raise ValueError(f"the tokenizer has no id to pad {column.name!r} with; pass pad_value")
        if not _fits(pad, dtype):
            raise ValueError(f"pad_value {pad} does not fit column {column.name!r}, of {dtype}")
        return pad

    def _add_objective(self, members: _Members) -> None:
        options, group = self.options, members.group
        stored = self.columns.get((LABELS,))
        pad = dict(options.pad_values).get(LABELS, IGNORED_LABEL)
        pad = self._pad(stored, options.dtype) if stored else pad
        if not isinstance(options.objective, MaskedLM):
            gates = [gate for gate in map(members.companion, TARGET_GATES) if gate is not None]
            group.add_causal_labels(members.inputs.get((LABELS,), 0), pad, gates)
            return
        if self.is_packed and options.position_ids_start is None:
            raise DataError(ENCODERS_LEAK)
        vocabulary = options.vocabulary
        assert vocabulary is not None
        words: _spec.Words | None = None
        if options.objective.whole_word:
            offsets = members.companion(OFFSET_MAPPING)
            if offsets is not None and group.spec["inputs"][offsets]["features"] != (2,):
                offsets = None
            starts = vocabulary.word_starts(has_offsets=offsets is not None)
            words = {"starts": starts, "offsets_input": offsets}
        special_ids = [*vocabulary.special_ids, *self.separator_ids]
        group.add_masked_labels(pad, special_ids, members.companion(SPECIAL_TOKENS_MASK), words)

    def _add_documents(self, members: _Members) -> None:
        # Packs without boundaries join documents on purpose.
        is_joined = self.packs and not self.seq_lengths
        members.group.add_documents(
            self.seq_lengths.leaf if self.seq_lengths else None,
            flash_attn_kwargs=self.options.return_flash_attn_kwargs,
            seq_idx=self.options.return_seq_idx,
            stored_positions=None if is_joined else members.companion(POSITION_IDS),
        )


def _spellings(column: Column) -> tuple[str, ...]:
    """The names by which an option can refer to a column, the most exact first."""
    return column.name, ".".join(column.key), column.leaf.path[-1], column.key[-1]


def _setting(by_column: Iterable[tuple[str, T]], column: Column, default: T) -> T:
    values: Mapping[str, T] = dict(by_column)
    return next((values[name] for name in _spellings(column) if name in values), default)


def _fits(value: float, dtype: str) -> bool:
    if dtype == "float32":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)
