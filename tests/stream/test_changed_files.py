"""A local file that changes under a stream, or is something else, gives none of its new rows."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loading_samples import run_python
from padwise import DataError, Dataset, Stream

ROWS = 100_000


def contents(kind, word):
    text = word * 40
    if kind == "csv":
        return b"text\n" + f"{text}\n".encode() * ROWS
    if kind == "txt":
        return f"{text}\n".encode() * ROWS
    if kind in ("json", "jsonl"):
        rows = [f'{{"text": "{text}"}}'] * ROWS
        return ("\n".join(rows) if kind == "jsonl" else f"[{','.join(rows)}]").encode()
    table, sink = pa.table({"text": np.full(ROWS, text)}), pa.BufferOutputStream()
    if kind == "parquet":
        pq.write_table(table, sink, compression="none", use_dictionary=False)
    else:
        with (pa.ipc.new_file if kind == "feather" else pa.ipc.new_stream)(sink, table.schema) as w:
            w.write_table(table, 1000)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("kind", ["csv", "txt", "json", "jsonl", "parquet", "arrow", "feather"])
def test_a_file_that_is_rewritten_gives_no_new_row(tmp_path, kind):
    path, new, seen = tmp_path / f"a.{kind}", contents(kind, "new"), set()
    path.write_bytes(contents(kind, "old"))
    os.utime(path, (0, 0))
    batches = Stream(path, lookahead=1).batches()
    next(batches)
    with path.open("r+b") as file:
        file.write(new)
    with pytest.raises(DataError, match="has changed"):
        seen.update(text for batch in batches for text in batch["text"].unique().to_pylist())
    assert seen <= {"old" * 40}


@pytest.mark.slow
def test_an_arrow_file_that_is_cut_raises(tmp_path):
    code = """
        import os, sys, padwise
        for path in sys.argv[1:]:
            rows = iter(padwise.Stream(path, lookahead=1).shuffle(0, 1000))
            next(rows)
            os.truncate(path, 100)
            try:
                assert all(row["text"] == "old" * 40 for row in rows)
            except padwise.DataError as error:
                print(error)
    """
    paths = [tmp_path / "a.arrow", tmp_path / "a.feather"]
    for path in paths:
        path.write_bytes(contents(path.suffix[1:], "old"))
    assert run_python(code, *map(str, paths)).count("has changed") == 2


def test_a_web_page_that_was_saved_as_csv(tmp_path):
    (tmp_path / "a.csv").write_text("<!DOCTYPE html>\n<html>\n<p>Sign in</p>\n</html>\n")
    with pytest.raises(DataError, match="is a web page"):
        Dataset(tmp_path / "a.csv")
