"""Parts share out a file's rows exactly once, and mapped files cost no memory or descriptor."""

import json
import pickle
import random
from dataclasses import replace

import psutil
import pyarrow as pa
import pytest
from file_samples import TABLE, arrow_bytes, json_lines, parquet_bytes, sample_rows, write

import padwise
from padwise import _files
from padwise._files.formats import json_text, lines
from padwise._util.arguments import parse_size

MANY = pa.Table.from_pylist(sample_rows(5000))


def rows_of(part, columns=None):
    return [row for batch in _files.read_part(part, columns) for row in batch.to_pylist()]


@pytest.mark.parametrize(
    "content",
    [
        parquet_bytes(MANY, chunk=70),
        arrow_bytes(MANY, chunk=70),
        arrow_bytes(MANY, pa.ipc.new_file, chunk=70),
        json_lines(MANY.to_pylist()),
    ],
    ids=["parquet", "arrow stream", "arrow file", "json lines"],
)
def test_one_file_has_many_parts(tmp_path, content):
    (file,) = _files.find([write(tmp_path / "a.data", content)])
    parts = pickle.loads(pickle.dumps(_files.parts(file, None)))
    assert 4 <= len(parts) <= 40
    seen = []
    for part in parts:
        rows = rows_of(part)
        assert part.first_row in (None, len(seen))
        assert part.rows in (None, len(rows))
        seen += rows
    assert seen == MANY.to_pylist()


@pytest.mark.parametrize("block_bytes", [5, 2**20])
def test_json_lines_cut_at_every_byte(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    rows = [{"x": "é" * size} for size in (0, 9, 1, 0)]
    text = "\ufeff" + json_lines(rows[:2], end="\r\n\n") + json_lines(rows[2:]).rstrip()
    (file,) = _files.find([write(tmp_path / "a.jsonl", text)])
    part = _files.Part(file, file.size, format="json lines")
    for step in range(1, file.size + 1):
        spans = [range(at, min(at + step, file.size)) for at in range(0, file.size, step)]
        assert [row for span in spans for row in rows_of(replace(part, span=span))] == rows


def test_a_json_array_in_chunks_of_any_size(tmp_path, monkeypatch):
    rows = [{"x": '],{"é\\', "y": [12345, -1.5e3]}] * 5
    path = write(tmp_path / "a.json", json.dumps(rows, indent=1, ensure_ascii=False))
    for size in range(1, 40):
        monkeypatch.setattr(lines, "BLOCK_BYTES", size)
        assert padwise.Dataset(path).to_arrow().to_pylist() == rows


@pytest.mark.parametrize("seed", range(30))
def test_json_lines_mean_what_python_reads(tmp_path, seed):
    rng = random.Random(seed)

    def values(depth):
        kind = rng.choice(["leaf", "list", "struct"][: 3 if depth else 1])
        if kind == "leaf":
            pool = rng.choice([[0, -7, 2**62], [1, 0.5, 1e-300], [True], ["", "2020-01-01", "\n"]])
            return lambda: None if rng.random() < 0.3 else rng.choice(pool)
        inner, other = values(depth - 1), values(depth - 1)
        if kind == "list":
            return lambda: (
                None if rng.random() < 0.1 else [inner() for _ in range(rng.randrange(3))]
            )
        return lambda: {"a": inner(), "b": other()}

    first, second = values(3), values(1)
    rows = [{"x": first(), "y": second()} for _ in range(40)]
    (file,) = _files.find([write(tmp_path / "a.jsonl", json_lines(rows))])
    assert rows_of(*_files.parts(file, None)) == rows
    assert rows_of(*_files.parts(file, None), ["x"]) == [{"x": row["x"]} for row in rows]


@pytest.mark.parametrize("columns", [None, ["input_ids"]])
def test_python_parses_only_a_sample_of_regular_lines(tmp_path, monkeypatch, columns):
    parsed = []
    monkeypatch.setattr(json_text, "_as_row", lambda row: parsed.append(row) or row)
    path = write(tmp_path / "a.jsonl", json_lines(MANY.to_pylist()))
    assert len(padwise.Dataset(path, columns=columns)) == len(MANY)
    assert 0 < len(parsed) < 20


def test_a_large_row_group_is_read_in_small_batches(tmp_path):
    table = pa.table({"input_ids": pa.repeat(list(range(1000)), 4000)})
    (file,) = _files.find([write(tmp_path / "a.parquet", parquet_bytes(table, chunk=4000))])
    sizes = [batch.nbytes for batch in _files.read_part(*_files.parts(file, None), None)]
    assert max(sizes) < 5 * 2**20 < table.nbytes < sum(sizes) * 1.01


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("columns", [None, ["input_ids"]])
def test_a_mapped_file_is_not_copied_and_holds_no_descriptor(tmp_path, new, columns):
    path = write(tmp_path / "a.arrow", arrow_bytes(TABLE, new))
    batches = _files.read(*_files.find([path]), columns)
    process = psutil.Process()
    assert str(path) not in [each.path for each in process.open_files()]
    # Only a mapping shows what is written to the file afterwards.
    tokens = batches[0]["input_ids"].values
    at = path.read_bytes().index(tokens.buffers()[1].to_pybytes())
    with path.open("r+b") as file:
        file.seek(at)
        file.write(b"\x63")
    assert tokens[0].as_py() == 0x63


@pytest.mark.parametrize(
    ("text", "size"),
    [("500MB", 500_000_000), ("1.5 GiB", 3 * 2**29), ("64kb", 64_000), ("12", 12), (7, 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "big", "-1MB", "0", "5 MiBs", 0, True, 1.5, None])
def test_bad_sizes(text):
    with pytest.raises((ValueError, TypeError), match="limit"):
        parse_size(text, "limit")
