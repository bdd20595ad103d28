"""An epoch goes on unchanged although partitions and a named pandas index now give columns."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from padwise import Collator, Dataset, Loader, Stream
from padwise._stream import stream as stream_module

IDS = [[row] * (1 + row % 3) for row in range(12)]
FRAME = pd.DataFrame({"input_ids": IDS}, pd.Index(list("abcdefghijkl"), name="key"))
#: The last release wrote this after one batch, for each of the sources below.
STATE = {
    "version": 2,
    "setup": {
        "data": "12 rows, 5308472c",
        "widths": None,
        "batch_size": 2,
        "max_tokens": None,
        "shuffle": True,
        "seed": 0,
        "group_by_length": False,
        "drop_last": False,
        "even_batches": True,
        "mask_seed": None,
    },
    "epoch": 0,
    "place": {"start": 0, "world_size": 1, "steps": 1},
    "drawn_seed": None,
}


@pytest.fixture(params=["partitions", "index.parquet", "range.parquet", "frame"])
def source(request, tmp_path):
    table = pa.table({"input_ids": IDS, "part": [0] * 6 + [1] * 6})
    pq.write_to_dataset(table, tmp_path / "partitions", partition_cols=["part"])
    FRAME.to_parquet(tmp_path / "index.parquet")
    FRAME.reset_index(drop=True).rename_axis("row").to_parquet(tmp_path / "range.parquet")
    return FRAME if request.param == "frame" else tmp_path / request.param


def test_a_state_from_before_those_columns_finishes_its_epoch(source):
    data = Dataset(source)
    assert len(data.column_names) == 2
    loader = Loader(data, Collator(return_tensors="np"), batch_size=2, shuffle=True)
    loader.load_state_dict(STATE)
    rows = [ids[0] for batch in loader for ids in batch["input_ids"].tolist()]
    assert rows == [9, 4, 8, 0, 5, 7, 6, 2, 1, 3]


def test_those_columns_do_not_count_against_a_shuffle_buffer(source, monkeypatch):
    monkeypatch.setattr(stream_module, "DEFAULT_BYTES", 100)
    whole, ids_only = (
        [row["input_ids"] for row in Stream(source, columns=columns).shuffle(0)]
        for columns in (None, ["input_ids"])
    )
    assert whole == ids_only
