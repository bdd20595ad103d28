"""Writes Megatron's pair of files, with one sequence and one document for each row."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from padwise._errors import DataError
from padwise._files.formats.megatron import DTYPES, HEADER, MAGIC
from padwise._files.manifest import SavedShard
from padwise._schema.classify import classify
from padwise._schema.names import INPUT_IDS
from padwise._schema.notes import note_of
from padwise._schema.roles import main_column
from padwise._schema.types import list_lengths, offsets_of, storage_array
from padwise._util.messages import Warnings

_INDEX, _TOKENS = "data.idx", "data.bin"


def main_ids(batch: pa.RecordBatch, first_row: int, warnings: Warnings) -> pa.RecordBatch:
    """Returns only the main column of `batch`, as lists of uint16 or of int32."""
    main = main_column(classify(batch.schema))
    if main.leaf.depth != 1 or len(main.key) > 1 or main.leaf.kind not in ("int", "null"):
        raise DataError(
            f"column {main.name!r} holds {main.leaf.type}, but Megatron's files hold one list of "
            "integers for each row; save it as Arrow or Parquet"
        )
    if others := [name for name in batch.schema.names if name != main.name]:
        warnings.once(
            f"Megatron's files hold only {main.name!r}, so saving leaves out "
            f"{', '.join(map(repr, others))}; remove those columns to end this warning"
        )
    rows = storage_array(batch[main.name])
    lengths, ids = list_lengths(rows), rows.flatten()
    described = f"column {main.name!r}, rows {first_row} to {first_row + len(batch) - 1}"
    if rows.null_count or ids.null_count:
        raise DataError(f"{described}: a null cannot be saved for Megatron; filter such rows out")

    sizes = note_of(batch.schema, main.name).vocabulary_size
    is_small = max(sizes) <= 2**16 if sizes else ids.type in (pa.uint8(), pa.uint16(), pa.null())
    # Ids beyond the noted vocabulary, such as those of tokens added later, widen the type.
    for kind in (pa.uint16(), pa.int32()) if is_small else (pa.int32(),):
        with suppress(pa.ArrowInvalid):
            lists = pa.LargeListArray.from_arrays(offsets_of(lengths), ids.cast(kind))
            return pa.record_batch({INPUT_IDS: lists})
    raise DataError(f"{described}: an id does not fit in int32; save it as Arrow or Parquet")


def write_pair(
    batches: Iterable[pa.RecordBatch], folder: Path, schema: pa.Schema | None, rows: int
) -> list[SavedShard]:
    """Writes the `rows` rows that `main_ids` made, which all have `schema`."""
    is_small = schema is not None and schema.field(0).type.value_type == pa.uint16()
    dtype = np.dtype("<u2" if is_small else "<i4")
    code = next(code for code, name in DTYPES.items() if np.dtype(name) == dtype)
    digest, done = xxhash.xxh3_64(), 0
    with open(folder / _INDEX, "w+b") as index, open(folder / _TOKENS, "wb") as tokens:

        def put(bytes_a_row_before: int, values: np.ndarray) -> None:
            """Writes the entries from row `done` on, into one of the index's three arrays."""
            index.seek(HEADER.size + bytes_a_row_before * rows + values.itemsize * done)
            index.write(values.data)

        index.write(HEADER.pack(MAGIC, 1, code, rows, rows + 1))
        for batch in batches:
            lengths = list_lengths(batch[INPUT_IDS])
            pointers = tokens.tell() + (lengths.cumsum() - lengths) * dtype.itemsize
            put(0, lengths.astype("<i4"))
            put(4, pointers.astype("<i8"))
            put(12, np.arange(done, done + len(batch), dtype="<i8"))
            ids = batch[INPUT_IDS].flatten().to_numpy().astype(dtype, copy=False)
            digest.update(ids.data)
            tokens.write(ids.data)
            done += len(batch)
        put(12, np.array([rows], "<i8"))
        index.seek(0)
        checksum = hashlib.file_digest(index, xxhash.xxh3_64).hexdigest()
        return [
            SavedShard(_INDEX, rows, index.tell(), checksum),
            SavedShard(_TOKENS, rows, tokens.tell(), digest.hexdigest()),
        ]
