"""One pass over files, for the lengths of a column, its targets and the roles that fit."""

import numpy as np
import pyarrow as pa

from padwise import _files
from padwise._data import _targets
from padwise._data._source import Fragment, Source
from padwise._data.views import SourceView, View
from padwise._schema import _roles
from padwise._schema._columns import ATTENTION_MASK
from padwise._schema._roles import Column
from padwise._util import Integers


class Survey:
    def __init__(self, schema: pa.Schema, column: str | None) -> None:
        self._schema, self._columns = schema, _roles.classify(schema)
        roles = {it.role: it.name for it in reversed(self._columns.values())}
        # Speech has no tokens but those of its transcript.
        column = column or (None if "tokens" in roles else roles.get("labels"))
        self.column = _roles.named_or_main(self._columns, column)
        self._deciding = _targets.deciding(self._columns, self.column)
        self._tentative = [it for it in self._columns.values() if it.needs_lengths_of_ids]
        self._misfits: set[str] = set()
        self._lengths = [np.empty(0, np.int64)]
        self._targets = self._tokens = 0
        self._has_targets = False

    def read(self, file: _files.File) -> None:
        ids = (self._columns[it.ids] for it in self._tentative if it.ids)
        columns = (self.column, *self._deciding, *self._tentative, *ids)
        names, row = list(dict.fromkeys(column.leaf.path[0] for column in columns)), 0
        for part in _files.parts(file, names, retries=_files.RETRIES):
            for batch in _files.read_part(part, names, retries=_files.RETRIES):
                view = SourceView.of(Source([Fragment([batch], name=file.name, first_row=row)]))
                lengths = view.lengths(_roles.named_or_main(view.columns, self.column.name).leaf)
                self._lengths.append(lengths)
                self._find_misfits(view)
                self._count_targets(batch, lengths)
                row += len(batch)

    def _find_misfits(self, view: View) -> None:
        for column in self._tentative:
            # A block of JSON may have other types than the first.
            own, ids = view.columns.get(column.key), view.columns.get(column.ids or ())
            if not (
                own and ids and own.needs_lengths_of_ids and _have_equal_lengths(view, own, ids)
            ):
                self._misfits.add(column.name)

    def _count_targets(self, batch: pa.RecordBatch, lengths: Integers) -> None:
        self._tokens += int(lengths.sum())
        aligned = []
        for column in self._deciding:
            own = _targets.lengths_of(batch, column)
            if np.array_equal(own, lengths):
                aligned.append(column)
            elif column.is_labels and _targets.holds_token_ids(batch, column):
                # Those of an encoder-decoder are tokens of their own.
                self._tokens += int(own.sum())
                aligned = [column]
                break
        if any(column.companion != ATTENTION_MASK for column in aligned):
            self._has_targets = True
            self._targets += int(_targets.count(batch, aligned).sum())

    @property
    def lengths(self) -> Integers:
        return np.concatenate(self._lengths)

    @property
    def target_share(self) -> float | None:
        """None if no column says which tokens are targets."""
        return self._targets / self._tokens if self._has_targets and self._tokens else None

    @property
    def columns(self) -> list[Column]:
        return list(_roles.classify(self._schema, misfits=self._misfits).values())


def _have_equal_lengths(view: View, column: Column, ids: Column) -> bool:
    return np.array_equal(view.token_counts(column), view.token_counts(ids))
