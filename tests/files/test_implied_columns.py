"""Columns that come from the names of partitions, and from a pandas index."""

import json
import pickle
import warnings

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from file_samples import arrow_bytes, both_readers, json_lines, parquet_bytes, write

import padwise
from padwise import Dataset, Stream
from padwise._cli import tokenizing
from padwise._cli.main import main
from web_server import rows_at

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NULL = "__HIVE_DEFAULT_PARTITION__"
TEXTS = [{"text": "a"}, {"text": "b"}]
CONTENTS = {
    "a.parquet": TEXTS,
    "a.arrow": arrow_bytes(pa.Table.from_pylist(TEXTS)),
    "a.feather": arrow_bytes(pa.Table.from_pylist(TEXTS), pa.ipc.new_file, compression="lz4"),
    "a.jsonl": json_lines(TEXTS),
    "a.csv": "text\na\nb\n",
    "a.txt": "a\nb\n",
}
LABELLED = [row | {"lang": "en", "label": label} for label in (0, 1) for row in TEXTS]


def partitioned(folder, name="a.parquet"):
    for label in (0, 1):
        write(folder / f"lang=en/label={label}" / name, CONTENTS[name])
    return folder


def only(rows, columns):
    return [{name: row[name] for name in columns or row} for row in rows]


@both_readers
@pytest.mark.parametrize(
    "values",
    [
        ["-1", "007"],
        ["1", "1.5"],
        ["1", "3000000000"],
        ["1", NULL],
        ["a", NULL],
        ["", "New%20York", "a+b=c"],
        ["true"],
    ],
)
def test_values_and_types_are_those_of_pyarrow(read, tmp_path, values):
    for number, value in enumerate(values):
        write(tmp_path / f"{number}/the%20key={value}/a.parquet", TEXTS)
    write(tmp_path / "outside.parquet", TEXTS)
    expected = pq.read_table(tmp_path)
    assert read.rows(tmp_path) == expected.to_pylist()
    assert Dataset(tmp_path)["the key"].type == expected["the key"].type.value_type


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("columns", [None, ["label", "text"], ["label"], ["text"]])
def test_every_way_to_read_a_partition(tmp_path, name, columns):
    folder, expected = partitioned(tmp_path / "run=1", name), only(LABELLED, columns)
    for data in (
        Dataset(folder, columns=columns),
        Dataset(folder, columns=columns, cache_dir=tmp_path / "cache"),
        Stream(folder, columns=columns),
    ):
        for rows in (data, pickle.loads(pickle.dumps(data))):
            assert [list(row.items()) for row in rows] == [list(row.items()) for row in expected]


def test_a_folder_that_the_source_spells_counts_if_it_varies(tmp_path):
    english, cache = partitioned(tmp_path / "rows") / "lang=en", tmp_path / "cache"
    for source, columns in [
        (english / "label=0", ["text"]),
        (english / "label=0/*.parquet", ["text"]),
        (english, ["text", "label"]),
        (sorted(english.glob("*/*")), ["text", "label"]),
        (tmp_path / "rows/lang=*/*", ["text", "lang", "label"]),
    ]:
        assert Dataset(source, cache_dir=cache).column_names == columns


def test_partitions_on_a_server(tmp_path, server):
    partitioned(tmp_path / "rows")
    assert rows_at(f"{server.url}/rows/") == LABELLED


@both_readers
def test_a_stored_column_comes_before_the_folders_name(read, tmp_path):
    rows = [{"code": "007", "text": "a"}, {"code": "008", "text": "b"}]
    for row in rows:
        write(tmp_path / f"code={row['code']}/a.parquet", [row])
    assert read.rows(tmp_path) == read.rows(tmp_path, columns=["code", "text"]) == rows
    with pytest.raises(padwise.DataError, match="no column 'other'"):
        read.rows(tmp_path, columns=["code", "other"])


def test_partitions_on_the_command_line(tmp_path, capsys, monkeypatch, gpt2):
    monkeypatch.setattr(tokenizing, "_load", lambda name: gpt2)
    source, saved = partitioned(tmp_path / "rows"), tmp_path / "saved/part=1"
    assert main(["tokenize", str(source), str(saved), "--tokenizer", "gpt2"]) == 0
    assert list(Dataset(saved, columns=["lang", "label"])) == only(LABELLED, ["lang", "label"])
    capsys.readouterr()
    assert main(["inspect", str(saved.parent), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["columns"]["part"] == "int32"
    packing = ["pack", str(saved.parent), str(tmp_path / "packs"), "--length", "4"]
    with warnings.catch_warnings(action="default"):
        assert main([*packing, "--columns", "input_ids", "part"]) == 0
    assert "leaves out 'part'" in capsys.readouterr().err


INDICES = {
    "text": pd.Index([f"row {row}" for row in range(90)], name="key"),
    "range": pd.RangeIndex(300, 30, -3, name="key"),
    "levels": pd.MultiIndex.from_product([range(9), range(10)], names=["key", None]),
}


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("columns", [None, ["key", "input_ids"], ["key"], ["input_ids"]])
def test_a_named_index_is_a_column(tmp_path, index, columns):
    frame = pd.DataFrame({"input_ids": [[row] for row in range(90)]}, INDICES[index])
    keys = frame.index.get_level_values("key")
    expected = only([{"input_ids": [row], "key": key} for row, key in enumerate(keys)], columns)
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=7)
    pa.feather.write_feather(frame, tmp_path / "a.feather", "lz4", chunksize=7)
    for source in (frame, tmp_path / "a.parquet", tmp_path / "a.feather"):
        for data in (
            Dataset(source, columns=columns),
            Dataset(source, columns=columns, cache_dir=tmp_path / "cache"),
            Stream(source, columns=columns),
        ):
            assert list(map(dict, data)) == expected
            assert list(map(dict, pickle.loads(pickle.dumps(data)))) == expected


def test_an_index_that_adds_nothing_is_left_out(tmp_path):
    frame = pd.DataFrame({"input_ids": [[1], [2], [3]], "key": list("abc")})
    assert Dataset(frame.set_index("key", drop=False)).column_names == ["input_ids", "key"]
    assert Dataset(frame.iloc[[2, 0, 1]]).column_names == ["input_ids", "key"]
    fewer_rows = pa.Table.from_pandas(frame.rename_axis("row"))[1:]
    path = write(tmp_path / "a.parquet", parquet_bytes(fewer_rows))
    assert Dataset(path).column_names == ["input_ids", "key"]
