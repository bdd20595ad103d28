"""`save(format="megatron")`, against Megatron's own reader and builder."""

import numpy as np
import pyarrow as pa
import pytest

from megatron_peer import indexed_dataset
from padwise import DataError, Dataset, Stream
from padwise._cli.main import main
from padwise._schema.notes import Note, with_notes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = [[row % 200] * (row * 7 % 23) for row in range(500)]


def table(kind, vocabulary=None, rows=ROWS):
    ids = pa.table({"input_ids": pa.array(rows, pa.list_(kind))})
    note = Note(vocabulary_size=frozenset([vocabulary] if vocabulary else []))
    return ids.cast(with_notes(ids.schema, {"input_ids": note}))


def save(data, path, **options):
    data.save(path, format="megatron", progress=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Dataset, Stream])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (table(pa.uint8()), np.uint16),
        (table(pa.int64(), 2**16), np.uint16),
        (table(pa.int64()), np.int32),
        (table(pa.int32(), 2**16 + 1), np.int32),
        (table(pa.int64(), 300, [*ROWS, [70_000]]), np.int32),
    ],
)
def test_the_files_are_those_of_megatrons_builder(tmp_path, kind, stored, dtype):
    pytest.importorskip("megatron")
    import torch

    megatron, rows = indexed_dataset(), stored["input_ids"].to_pylist()
    save(kind(stored), tmp_path / "saved", max_shard_size="4KB")
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "data.bin"), dtype)
    for row in rows:
        builder.add_item(torch.tensor(row, dtype=torch.int64))
        builder.end_document()
    builder.finalize(str(tmp_path / "data.idx"))
    for name in ("data.bin", "data.idx"):
        assert (tmp_path / "saved" / name).read_bytes() == (tmp_path / name).read_bytes()
    read = megatron.IndexedDataset(str(tmp_path / "saved/data"))
    assert [read[row].tolist() for row in range(len(read))] == rows


@pytest.mark.parametrize("rows", [ROWS, [[]], []], ids=len)
def test_padwise_opens_checks_and_overwrites_the_folder(tmp_path, rows):
    save(Dataset(table(pa.uint16(), rows=[[9]])), tmp_path / "a")
    save(Dataset(table(pa.uint16(), rows=rows)), tmp_path / "a", overwrite=True)
    assert Dataset(tmp_path / "a").to_arrow()["input_ids"].to_pylist() == rows
    flat = np.fromfile(tmp_path / "a/data.bin", np.uint16)
    assert flat.tolist() == [id for row in rows for id in row]
    if len(flat):
        assert main(["inspect", str(tmp_path / "a"), "--verify"]) == 0
        (flat + 1).tofile(tmp_path / "a/data.bin")
        assert main(["inspect", str(tmp_path / "a"), "--verify"]) != 0


def test_it_warns_once_of_the_columns_that_it_leaves_out(tmp_path):
    data = Stream({"text": ["a"] * 500, "tokens": ROWS}, batch_size=10, transform=lambda rows: rows)
    with pytest.warns(UserWarning, match="only 'tokens', so saving leaves out 'text'") as warned:
        save(data, tmp_path / "a")
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [([[1], None], "a null"), ([[1, None]], "a null"), ([[2**31]], "int32"), ([[[1]]], "one list")],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, rows, message):
    with pytest.raises(DataError, match=message):
        save(Dataset(pa.table({"input_ids": rows})), tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_it_has_no_shards(tmp_path):
    with pytest.raises(ValueError, match="leave num_shards out"):
        save(Dataset(table(pa.int32())), tmp_path / "a", num_shards=2)
