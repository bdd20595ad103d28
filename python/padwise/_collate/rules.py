"""Applies a collator's options to a schema: which outputs there are, and what each is made of."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace

import numpy as np
import pyarrow as pa

from padwise._collate import checks, noted
from padwise._collate.builder import Builder, Group
from padwise._collate.masking import MaskedLM
from padwise._collate.objects import Objects, PerTokenObjects
from padwise._collate.options import ENCODERS_LEAK, CollateOptions, setting
from padwise._collate.recipe import NO_EVIDENCE, Evidence
from padwise._collate.spec import Copy, Padding, Words
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.choosing import columns_to_read, require_columns
from padwise._schema.classify import classify
from padwise._schema.names import (
    ATTENTION_MASK,
    IGNORED_LABEL,
    INDEX_COMPANIONS,
    INPUT_IDS,
    LABELS,
    LOSS_MASK,
    NO_WORD,
    OFFSET_MAPPING,
    POSITION_IDS,
    SEQ_LENGTHS,
    SPECIAL_TOKENS_MASK,
    TARGET_MASKS,
    check_tokenized,
)
from padwise._schema.notes import Note, notes_of, separator_ids
from padwise._schema.roles import Column, check_types, ids_for, main_column
from padwise._schema.types import Leaf, Path

#: The options for text, such as `padding_side`, do not apply to columns with these roles.
_NOT_TEXT = ("features", "concat")


@dataclass
class _Members:
    """A group with its columns, and the number of the input that each column became."""

    group: Group
    lead: Column
    columns: list[Column]
    inputs: dict[Path, int]

    def companion(self, name: str) -> int | None:
        """Returns the input number of the lead's companion `name`, such as its mask, or None."""
        own = (
            column.key
            for column in self.columns
            if (column.ids, column.companion) == (self.lead.key, name)
        )
        return self.inputs.get(next(own, self.lead.companion_key(name)))


class Rules:
    """Writes the recipe that a collator's options call for, given the schema of a view."""

    def __init__(
        self, options: CollateOptions, view: View, evidence: Evidence = NO_EVIDENCE
    ) -> None:
        self.options, self.packs, self.misfits = options, view.packs, evidence.misfits
        self.separator_ids, self.notes = separator_ids(view.schema), notes_of(view.schema)
        self.columns = columns = self._classify(view.schema)
        self.options = options = noted.completed(options, map(self._note, columns.values()))
        checks.check_foreign_names(options, columns)
        masks = (column for column in columns.values() if column.companion == ATTENTION_MASK)
        self.stored_masks = {mask.ids: mask.key for mask in masks}
        self.placed: dict[Path, checks.Placed] = {}
        self._check_named_columns()
        self.seq_lengths = columns.pop((SEQ_LENGTHS,), None)
        #: Whether each row holds several documents. Rows that are joined make a packed batch too.
        self.has_packed_rows = self.seq_lengths is not None or evidence.has_restarts
        self.is_packed = options.shares_rows or self.has_packed_rows
        needs_main = self.is_packed or options.objective or options.return_position_ids
        self.main = self._find_main() if needs_main else None
        self.builder = Builder(view, options, evidence)

    def _note(self, column: Column) -> Note:
        return self.notes.get(column.name, Note())

    def _classify(self, schema: pa.Schema) -> dict[Path, Column]:
        options, names = self.options, columns_to_read(schema, self.options.columns)
        schema = pa.schema((field for field in schema if field.name in names), schema.metadata)
        columns = self._with_roles(schema, self.misfits)
        # A column's own `max_length` always applies. If that differs from the limit of its ids, the
        # two cannot be cut together, so the column is classified again as a misfit.
        if apart := [
            column.name
            for column in columns.values()
            if column.needs_lengths_of_ids
            and column.ids
            and self._has_own_limit(column, columns[column.ids])
        ]:
            columns = self._with_roles(schema, [*self.misfits, *apart])
        check_types(columns)
        if options.columns is None:
            check_tokenized([column.leaf for column in columns.values()], options.has_tokenizer)
            return columns
        return dict(sorted(columns.items(), key=lambda item: names.index(item[1].leaf.path[0])))

    def _with_roles(self, schema: pa.Schema, misfits: Collection[str]) -> dict[Path, Column]:
        roles, stack = dict(self.options.roles), self.options.stack
        return classify(schema, roles=roles, stack=stack, misfits=misfits)

    def _check_named_columns(self) -> None:
        """Raises if an option names a column that does not exist.

        A misspelt name would otherwise leave the intended column with the defaults, unnoticed.
        """
        options = self.options
        known = [name for column in self.columns.values() for name in column.spellings]
        known += [LABELS] if options.objective else []
        by_column = (*options.roles, *options.pad_values, *options.max_lengths, *options.mask_names)
        require_columns(dict.fromkeys(known), [*options.stack, *(name for name, _ in by_column)])

    def _find_main(self) -> Column:
        """Returns the main column of ids, after checking that the other columns suit the options.

        With an objective, it also gives a stored `labels` column the role "labels".
        """
        main = main_column(self.columns)
        rivals = [
            column.name
            for column in self.columns.values()
            if column.role == "tokens" and column is not main
        ]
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
            if labels.basis == "option" and labels.role != "stacked":
                raise ValueError(f'the objective needs {labels.name!r} to have the role "labels"')
            self.columns[labels.key] = replace(labels, role="labels", basis="name")
        for column in self.columns.values():
            is_own_labels = column.role == "labels" and column.ids == main.key and not labels
            is_targets = self.options.objective and (column.key == (LABELS,) or is_own_labels)
            if (is_targets or main.accompanied_by(column)) and not column.is_offsets:
                self._check_per_token(column, main)
        return main

    def _check_per_token(self, column: Column, main: Column) -> None:
        if column.features or not column.is_padded or column.name in self.options.stack:
            raise DataError(
                f"column {column.name!r} must hold one number for each token of {main.name!r}, "
                "and cannot be stacked, with these options"
            )

    def _lead_of(self, column: Column) -> Column:
        """Returns the column that decides the grid of `column`, which may be `column` itself."""
        main, options = self.main, self.options
        ids = self.columns.get(column.ids or ())
        ids = ids if ids and ids.role == "tokens" else None
        if not column.is_padded or column.role in _NOT_TEXT:
            return column
        if main and options.shares_rows and not column.token_depth:
            return main
        if column.role == "per_token":
            return ids or column
        if main and (options.objective or self.is_packed) and main.accompanied_by(column):
            return main
        if main and column.role == "labels" and (options.objective or self.is_packed):
            return ids or (main if len(column.key) == len(main.key) else column)
        if text := self._text_to_follow(column):
            self.builder.tentative.add(column.name)
            return text
        return column

    def _text_to_follow(self, column: Column) -> Column | None:
        """Returns the token column that `column` should be cut together with, or None.

        When truncation keeps the special tokens at the end of a text, a column with the same
        lengths must lose the same positions to stay aligned with the text.
        """
        if not self.options.special_tokens or column.is_text or column is self.main:
            return None
        text = ids_for(column, self.columns)
        if text is None or text is column or column.name in self.misfits:
            return None
        is_alike = column.token_depth == text.token_depth
        # If both columns are only guessed to hold tokens, neither follows the other.
        is_alike &= text.is_text or column.role != "tokens"
        return text if is_alike and self._max_length(column) == self._max_length(text) else None

    def _max_length(self, lead: Column) -> int | None:
        shared = None if lead.role in _NOT_TEXT else self.options.max_length
        return setting(self.options.max_lengths, lead, shared)

    def _has_own_limit(self, column: Column, lead: Column) -> bool:
        limit = self._max_length(lead)
        return setting(self.options.max_lengths, column, limit) != limit

    def build(self) -> Builder:
        followers: dict[Path, list[Column]] = {}
        for column in self.columns.values():
            followers.setdefault(self._lead_of(column).key, []).append(column)
        for key, columns in followers.items():
            lead = self.columns[key]
            if lead.role == "objects":
                self.builder.entry(key, Objects(lead, self._cut_texts()))
            elif lead.role == "per_token" and not lead.leaf.is_numeric:
                continue
            elif self.options.pack_rows and lead is not self.main:
                raise DataError(
                    f"column {lead.name!r} has values for whole rows, which pack_rows=True "
                    "reorders and joins; columns=[...] leaves it out, and "
                    "padwise.hf.skip_padding(model) saves the padding without moving rows"
                )
            else:
                self._add_group(lead, [lead, *(column for column in columns if column is not lead)])
        for column in self.columns.values():
            if column.role == "per_token" and not column.leaf.is_numeric:
                ids = self.placed[column.ids or ()]
                kept = ids.group.add_kept()
                self.builder.entry(column.key, PerTokenObjects(column, ids.column, kept))
        checks.add_checks(self.options, self.placed)
        return self.builder

    def _cut_texts(self) -> list[tuple[Column, int]]:
        """Returns the token columns of plain lists that truncation may cut, with their limits."""
        texts = (
            column for column in self.columns.values() if column.is_text and not column.token_depth
        )
        limits = ((text, self._max_length(text)) for text in texts)
        return [(text, limit) for text, limit in limits if limit and self.options.truncation]

    def _add_group(self, lead: Column, columns: list[Column]) -> None:
        group = self.builder.group(self._padding(lead) if lead.is_padded else None)
        inputs = {column.key: self._add_input(group, column, lead) for column in columns}
        members = _Members(group, lead, columns, inputs)
        group.spec["special_tokens"] = self._special_tokens(lead)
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
            self._add_positions(members)
        if is_main and self.is_packed:
            self._add_documents(members)
        if lead.role == "tokens":
            self._watch_for_documents(members)
            self._watch_stored_padding(members)
        if lead.role in ("tokens", "labels"):
            self._watch_unmasked_padding(members)

    def _add_positions(self, members: _Members) -> None:
        main, start = members.lead, self.options.position_ids_start
        is_offset = self.options.offsets_positions or self._note(main).offsets_positions
        if start is None and is_offset and not self.builder.evidence.has_restarts:
            raise DataError(checks.unknown_first_position(main.name))
        members.group.add_positions(main.companion_key(POSITION_IDS), start)

    def _watch_for_documents(self, members: _Members) -> None:
        """Has the core look for the packed documents that stored positions or a mask may reveal.

        A role that the user gave to such a column says that it marks no documents.
        """
        lead, group = members.lead, members.group
        positions, mask = map(members.companion, (POSITION_IDS, ATTENTION_MASK))
        # Packs without boundaries join their documents on purpose.
        is_joined = self._note(lead).joins_documents and not self.seq_lengths
        for column in members.columns:
            input = members.inputs[column.key]
            if column.basis == "option" or column.features:
                continue
            if input == positions and not is_joined:
                is_plain_main = lead is main_column(self.columns) and not lead.token_depth
                group.watch_positions(input, column.leaf, is_plain_main and not self.seq_lengths)
            elif input == mask and not self.is_packed:
                group.refuse({"numbered_mask": input}, checks.numbered_mask(column.name))

    def _watch_stored_padding(self, members: _Members) -> None:
        """Refuses to cut a text at one end while its tokenizer's padding stays at the other."""
        options, mask = self.options, members.companion(ATTENTION_MASK)
        knows_pad = options.has_tokenizer and options.pad_id is not None
        is_plain = not (self.is_packed or members.lead.features)
        if options.truncation and knows_pad and is_plain and mask is not None:
            check = {"mask": mask, "pad": options.pad_id}
            members.group.refuse({"kept_padding": check}, checks.kept_padding(members.lead.name))

    def _watch_unmasked_padding(self, members: _Members) -> None:
        """Refuses ids or labels that a tokenizer has padded, if nothing marks that padding."""
        lead, ending = members.lead, self.options.padded_ending
        is_masked = lead.role == "tokens" and lead.key in self.stored_masks
        is_masked |= members.group.spec.get("stored_mask") is not None
        is_known = lead.basis in ("name", "fit") and not lead.features
        if ending and is_known and not is_masked:
            check = {"last": ending[0], "pad": ending[1]}
            members.group.refuse({"unmasked_padding": check}, checks.unmasked_padding(lead))

    def _special_tokens(self, lead: Column) -> dict[str, object] | None:
        """Returns the special tokens that truncation keeps in the group of `lead`, or None."""
        special = self.options.special_tokens
        # Packs keep none, because the tokens at the end of a pack belong to its last document, and
        # not to the document that is cut.
        is_pack = self.packs or self.has_packed_rows or self._note(lead).joins_documents
        if not special or lead.features or is_pack:
            return None
        if lead.role == "labels":
            return asdict(replace(special, pad_id=IGNORED_LABEL))
        return asdict(special) if lead.role == "tokens" else None

    def _padding(self, lead: Column) -> Padding:
        options = self.options
        padding: Padding = {
            "max_length": self._max_length(lead),
            "to_max_length": options.to_max_length,
            "truncation": options.truncation,
        }
        if lead.role in _NOT_TEXT:
            return {**padding, "joined": lead.role == "concat", "flat": lead.role == "concat"}
        return {
            **padding,
            "side": "right" if self.is_packed else options.padding_side,
            "multiple": options.pad_to_multiple_of,
            "joined": options.padding_free and lead is self.main,
            "packed": options.pack_rows,
        }

    def _add_input(self, group: Group, column: Column, lead: Column) -> int:
        if self._has_own_limit(column, lead):
            raise ValueError(
                f"column {column.name!r} is cut with {lead.name!r}, so it cannot have a "
                "max_length of its own"
            )
        index = group.read(column.leaf, column.features)
        spec = group.spec["inputs"][index]
        spec["pad_nulls"] = spec.get("pad_nulls") or column.null is not None
        spec["cut_whole"] = column.companion == POSITION_IDS
        self.placed[column.key] = checks.Placed(column, lead, group, index)
        self.builder.columns.append(column)
        if column.needs_lengths_of_ids:
            self.builder.tentative.add(column.name)
        return index

    def _consumed(self, members: _Members) -> set[int | None]:
        """Returns the inputs of the main group that are not copied to the batch.

        The objective, the packing or the new position ids use or replace them.
        """
        objective, names = self.options.objective, []
        if self.is_packed:
            names += [ATTENTION_MASK]
        if self.is_packed or self.options.return_position_ids:
            names += [POSITION_IDS]
        if objective:
            names += (
                TARGET_MASKS if objective == "causal" else (SPECIAL_TOKENS_MASK, OFFSET_MAPPING)
            )
        labels = members.inputs.get((LABELS,)) if objective else None
        # A model would not misread a suffixed name such as `attention_mask_a`, so a column with
        # such a name stays in the batch. So does a `loss_mask` of floats, which may hold weights.
        staying = {
            members.inputs[column.key]
            for column in members.columns
            if column.basis == "fit" or (column.companion, column.leaf.kind) == (LOSS_MASK, "float")
        }
        return {labels, *map(members.companion, names)} - staying

    def _add_values(self, members: _Members, column: Column) -> None:
        """Adds the output that holds the values of `column`, and its mask if it needs one."""
        group, index, options = members.group, members.inputs[column.key], self.options
        key, dtype, stored_mask = column.key, self._dtype(column), group.spec.get("stored_mask")
        content: Copy = "values"
        if column.basis == "fit":
            is_mask = column.companion == ATTENTION_MASK and options.mask_dtype != "int64"
            dtype = options.mask_dtype if is_mask else dtype
        elif index == stored_mask:
            renamed = setting(options.mask_names, members.lead, None) or key[-1]
            key, content, dtype = (*key[:-1], renamed), "stored_mask", options.mask_dtype
        elif column.companion == ATTENTION_MASK:
            dtype = options.mask_dtype
        output = group.add(key, content, index, dtype, self._pad(column, dtype))
        if column.role == "labels" and options.truncation:
            group.warn({"cut_targets": output}, checks.cut_targets(column.name))
        if dtype == "float32":
            group.refuse({"rounding": output}, checks.rounding(column.name))

        mask = setting(options.mask_names, column, column.mask)
        hides_documents = self.is_packed and column is self.main
        if mask and column.is_padded and not hides_documents:
            mask_key = (*key[:-1], mask)
            if not self._has_stored_mask(members, column, mask_key):
                kind: Copy = "value_mask" if column.masks_features else "mask"
                group.add(mask_key, kind, index, options.mask_dtype)

    def _has_stored_mask(self, members: _Members, column: Column, mask: Path) -> bool:
        """Returns whether the data has a mask for `column` already, so that none is to be made."""
        stored = self.stored_masks.get(column.key)
        if stored and self.columns[stored].basis == "fit":
            return stored == mask
        leads_one = column is members.lead and members.group.spec.get("stored_mask") is not None
        return stored is not None or leads_one

    def _dtype(self, column: Column) -> str:
        kind = column.leaf.kind
        if kind == "float" and column.role == "labels" and column.basis == "option":
            return self.options.float_dtype
        if kind in ("int", "null") or column.role in ("tokens", "labels"):
            return self.options.dtype
        if kind == "float" and column.companion in INDEX_COMPANIONS:
            return self.options.dtype
        if kind == "bool" and column.is_labels and not column.leaf.depth and self.options.pad_nulls:
            return self.options.dtype  # A null label becomes -100, which a bool cannot hold.
        return self.options.float_dtype if kind == "float" else "bool"

    def _pad(self, column: Column, dtype: str) -> float:
        has_own = setting(self.options.pad_values, column, None) is not None
        pad_id = None if has_own else noted.pad_id(self.options, self._note(column))
        default = column.default_pad(pad_id, self.options.pad_token_type)
        if dtype == "bool" and default in (IGNORED_LABEL, NO_WORD):
            default = 0
        pad = setting(self.options.pad_values, column, default)
        if pad is None:
            raise ValueError(
                f"the tokenizer has no id to pad {column.name!r} with; "
                f"pass pad_value={{{column.name!r}: ...}}"
            )
        if not _fits(pad, dtype):
            raise ValueError(f"pad_value {pad} does not fit column {column.name!r}, of {dtype}")
        return pad

    def _add_objective(self, members: _Members) -> None:
        options, stored = self.options, self.columns.get((LABELS,))
        pad = dict(options.pad_values).get(LABELS, IGNORED_LABEL)
        pad = self._pad(stored, options.dtype) if stored else pad
        if isinstance(options.objective, MaskedLM):
            self._add_masked_labels(members, options.objective, pad)
        else:
            self._add_causal_labels(members, stored, pad)

    def _add_causal_labels(self, members: _Members, stored: Column | None, pad: float) -> None:
        """Adds labels from the `stored` ones, else from the lead's own, or else from its ids."""
        group, lead = members.group, members.lead
        own = (
            column
            for column in members.columns
            if column.role == "labels" and column.ids == lead.key
        )
        targets = stored or next(own, lead)
        gates = [gate for gate in map(members.companion, TARGET_MASKS) if gate is not None]
        labels = group.add_causal_labels(members.inputs[targets.key], pad, gates)
        if self.options.truncation:
            group.warn({"cut_targets": labels}, checks.cut_targets(targets.name))
        if targets is not lead:
            group.refuse({"shifted": {"labels": labels, "ids": 0}}, checks.shifted(targets.name))
        group.warn({"no_target": {"output": labels, "shifted": True}}, checks.NO_CAUSAL_TARGET)

    def _add_masked_labels(self, members: _Members, objective: MaskedLM, pad: float) -> None:
        options, group = self.options, members.group
        if self.is_packed and options.position_ids_start is None:
            raise DataError(ENCODERS_LEAK)
        vocabulary = options.vocabulary
        assert vocabulary is not None
        words: Words | None = None
        if objective.whole_word:
            offsets = members.companion(OFFSET_MAPPING)
            if offsets is not None and group.spec["inputs"][offsets]["features"] != (2,):
                offsets = None
            starts = vocabulary.word_starts(has_offsets=offsets is not None)
            words = {"starts": starts, "offsets_input": offsets}
        special_ids = [*vocabulary.special_ids, *self.separator_ids]
        special_input = members.companion(SPECIAL_TOKENS_MASK)
        labels = group.add_masked_labels(pad, special_ids, special_input, words)
        group.warn({"no_target": {"output": labels, "shifted": False}}, checks.NO_MASKED_TARGET)

    def _add_documents(self, members: _Members) -> None:
        members.group.add_documents(
            self.seq_lengths.leaf if self.seq_lengths else None,
            flash_attn_kwargs=self.options.return_flash_attn_kwargs,
            seq_idx=self.options.return_seq_idx,
            stored_positions=members.companion(POSITION_IDS),
        )


def _fits(value: float, dtype: str) -> bool:
    if dtype.startswith("float"):
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)
