"""Copying a small view out looks at none of the other rows."""

import numpy as np
import pyarrow as pa
import pytest

from padwise import Dataset, _native
from padwise._data import export

ROWS = 200_000
NUMBERS = np.arange(ROWS)
TABLE = pa.table(
    {
        "input_ids": pa.ListArray.from_arrays(np.arange(ROWS + 1, dtype=np.int32), NUMBERS),
        "name": pa.array(NUMBERS).cast(pa.string()),
        "kind": pa.array(NUMBERS).cast(pa.string()).dictionary_encode(),
    }
)


@pytest.mark.parametrize("chunk_rows", [ROWS, 1000])
@pytest.mark.parametrize("rows", [range(10), range(995, 1005), [ROWS - 1, 0, 77_777], []])
def test_the_work_follows_the_view(monkeypatch, chunk_rows, rows):
    view = Dataset(pa.Table.from_batches(TABLE.to_batches(chunk_rows))).select(rows)
    measured, imported = [], []
    measure, column = export._bytes_of, _native.Column
    monkeypatch.setattr(export, "_bytes_of", lambda it: measured.append(len(it)) or measure(it))
    monkeypatch.setattr(
        _native, "Column", lambda name, chunks: imported.extend(chunks) or column(name, chunks)
    )
    assert view.to_arrow().to_pylist() == [TABLE.slice(row, 1).to_pylist()[0] for row in rows]
    assert sum(measured) <= 4 * len(rows)
    assert len(imported) <= 1
