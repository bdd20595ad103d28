"""Sample rows, ways to write them, and the two ways to read them back."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import padwise


def sample_rows(count=60, start=0):
    return [
        {"input_ids": [row + 1 + at for at in range(row % 7 + 1)], "text": f"naïve 文 {row} 🙂"}
        for row in range(start, start + count)
    ]


ROWS = sample_rows()
TABLE = pa.Table.from_pylist(ROWS)


def json_lines(rows=ROWS, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def arrow_bytes(table=TABLE, new=pa.ipc.new_stream, chunk=16, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=chunk)
    return sink.getvalue().to_pybytes()


def parquet_bytes(table=TABLE, chunk=16, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=chunk, **options)
    return sink.getvalue().to_pybytes()


def write(path, content):
    """Writes text, bytes, or rows as Parquet."""
    if isinstance(content, list):
        content = parquet_bytes(pa.Table.from_pylist(content))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


class ThroughDataset:
    @staticmethod
    def rows(source, **options):
        return padwise.Dataset(source, **options).to_arrow().to_pylist()

    @staticmethod
    def batch(source, columns=None, **options):
        data = padwise.Dataset(source, columns=columns)
        return padwise.pad_batch(data, return_tensors="np", **options)


class ThroughStream:
    @staticmethod
    def rows(source, **options):
        batches = padwise.Stream(source, **options).batches()
        return [row for batch in batches for row in batch.to_pylist()]

    @staticmethod
    def batch(source, columns=None, **options):
        collate = padwise.Collator(return_tensors="np", **options)
        (batch,) = padwise.Loader(
            padwise.Stream(source, columns=columns), collate, batch_size=10**6
        )
        return batch


both_readers = pytest.mark.parametrize(
    "read", [ThroughDataset, ThroughStream], ids=["Dataset", "Stream"]
)
