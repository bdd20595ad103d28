"""What a saved folder holds, and who can read it back."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import padwise
from padwise import DataError
from padwise._save.storable import parquet_takes_null_fixed_lists

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = [{"input_ids": list(range(row, row + row % 23)), "name": f"r{row}"} for row in range(500)]

both_formats = pytest.mark.parametrize("format", ["arrow", "parquet"])


@pytest.fixture
def data():
    table = pa.Table.from_pylist([ROWS[7]] * 3 + ROWS)
    return padwise.Dataset(pa.Table.from_batches(table.to_batches(37)).slice(3))


def read_back(path, format):
    """The rows as the format's usual reader has them, once padwise has agreed."""
    table = datasets.load_from_disk(path).data.table if format == "arrow" else pq.read_table(path)
    assert padwise.Dataset(path).to_arrow().to_pylist() == table.to_pylist()
    return table.to_pylist()


def shards(path):
    return json.loads((path / "_padwise.json").read_text())["shards"]


@both_formats
def test_just_the_rows_of_the_view_in_order(data, tmp_path, format):
    order = np.random.default_rng(0).integers(0, len(ROWS), 300)
    data.select(order).save(tmp_path / "new/folder", format=format, max_shard_size="8KB")
    assert read_back(tmp_path / "new/folder", format) == [ROWS[row] for row in order]
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["folder"]


@both_formats
def test_a_packed_view(data, tmp_path, format):
    packed = padwise.Dataset(data.to_arrow(), columns=["input_ids"]).pack(64).shuffle(1)
    packed.save(tmp_path, format=format, num_shards=3)
    assert read_back(tmp_path, format) == [packed[row] for row in range(len(packed))]


def test_shards_are_full_but_within_their_size(data, tmp_path):
    data.save(tmp_path, max_shard_size=6000)
    sizes = [(tmp_path / shard["name"]).stat().st_size for shard in shards(tmp_path)]
    assert len(sizes) > 5
    assert max(sizes) <= 6000
    assert min(sizes[:-1]) > 5000
    assert sizes == [shard["bytes"] for shard in shards(tmp_path)]


@both_formats
def test_a_row_larger_than_a_shard(tmp_path, format):
    rows = [{"input_ids": ids} for ids in ([1], list(range(5000)), [2], [3])]
    padwise.Dataset(pa.Table.from_pylist(rows)).save(tmp_path, format=format, max_shard_size="2KB")
    assert read_back(tmp_path, format) == rows
    assert [shard["rows"] for shard in shards(tmp_path)] == [1, 1, 2]


@both_formats
@pytest.mark.parametrize("source", [lambda data: data, padwise.Stream], ids=["Dataset", "Stream"])
@pytest.mark.parametrize(("rows", "asked", "counts"), [(500, 3, [167, 167, 166]), (2, 5, [1, 1])])
def test_num_shards(data, tmp_path, format, source, rows, asked, counts):
    source(data.select(range(rows))).save(tmp_path, format=format, num_shards=asked)
    assert [shard["rows"] for shard in shards(tmp_path)] == counts
    assert len(list(tmp_path.iterdir())) == len(counts) + (3 if format == "arrow" else 1)
    assert read_back(tmp_path, format) == ROWS[:rows]


@both_formats
@pytest.mark.parametrize("num_shards", [None, 3])
def test_no_rows(data, tmp_path, format, num_shards):
    data.select([]).save(tmp_path, format=format, num_shards=num_shards)
    assert read_back(tmp_path, format) == []
    assert padwise.Dataset(tmp_path).column_names == ["input_ids", "name"]


@both_formats
def test_a_stream_with_no_batches(tmp_path, format):
    padwise.Stream(lambda: iter(())).save(tmp_path, format=format)
    assert read_back(tmp_path, format) == []


@both_formats
def test_a_stream_whose_types_widen(tmp_path, format):
    batches = [
        pa.record_batch({"input_ids": [[], []], "name": [None, None]}),
        pa.record_batch({"name": ["a"], "input_ids": pa.array([[7]], pa.list_(pa.uint8()))}),
        pa.record_batch({"input_ids": [[2**40, -1]], "name": ["b"]}),
        pa.record_batch({"input_ids": [[]], "name": [None]}),
    ]
    padwise.Stream(lambda: iter(batches), batch_size=1).save(tmp_path, format=format)
    assert read_back(tmp_path, format) == [row for batch in batches for row in batch.to_pylist()]


LISTS = [[1], None, [], [2, None]]
LAYOUTS = {
    "list": pa.array(LISTS),
    "large list": pa.array(LISTS, pa.large_list(pa.uint16())),
    "list view": pa.ListViewArray.from_arrays([3, 0, 1, 0], [2, 2, 0, 1], [1, 2, 3, 4, 5]),
    "list of null": pa.array([[], [], None, []]),
    "fixed-size list": pa.array([[1, 2], [3, 4], None, [7, 8]], pa.list_(pa.int8(), 2)),
    "dictionary": pa.array(["a", "b", None, "a"]).dictionary_encode(),
    "string view": pa.array(["a" * 20, None, "b", ""], pa.string_view()),
    "struct": pa.array(
        [{"a": [1]}, None, {"a": None}, {"a": [2, 3]}], pa.struct({"a": pa.list_view(pa.int32())})
    ),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(4, 2)),
}


@both_formats
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_nulls_survive(tmp_path, format, layout):
    table = pa.table({"input_ids": [[1]] * 4, "x": LAYOUTS[layout]}).slice(1)
    if (layout, format) == ("fixed-size list", "parquet") and not parquet_takes_null_fixed_lists():
        with pytest.raises(DataError, match="column 'x'.*upgrade"):
            padwise.Dataset(table).save(tmp_path, format=format)
    else:
        padwise.Dataset(table).save(tmp_path, format=format)
        assert read_back(tmp_path, format) == table.to_pylist()


def test_a_type_that_datasets_cannot_open_is_refused(tmp_path):
    table = pa.table({"x": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))})
    with pytest.raises(DataError, match="column 'x'.*parquet"):
        padwise.Dataset(table).save(tmp_path)
    padwise.Dataset(table).save(tmp_path, format="parquet")
    assert read_back(tmp_path, "parquet") == table.to_pylist()


@both_formats
def test_features_are_kept(tmp_path, format):
    names = datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features(
        label=names, tags=datasets.Sequence(names), grid=datasets.Array2D((1, 2), "int32")
    )
    columns = {"label": [0, 1], "tags": [[0], [1, 1]], "grid": [[[1, 2]], [[3, 4]]]}
    source = datasets.Dataset.from_dict(columns, features)
    padwise.Dataset(source).shuffle(0).save(tmp_path / "a", format=format)
    padwise.Stream(tmp_path / "a").save(tmp_path / "b", num_shards=2)
    assert datasets.load_from_disk(tmp_path / "b").features == features


def test_datasets_does_not_reuse_its_cache_for_other_rows(data, tmp_path):
    data.select([1]).save(tmp_path / "a")
    data.select([2]).save(tmp_path / "b")
    first, second = (json.loads((tmp_path / name / "state.json").read_text()) for name in "ab")
    assert first["_fingerprint"] != second["_fingerprint"]


@both_formats
@pytest.mark.parametrize(
    "reader", [padwise.Dataset, lambda path: [*padwise.Stream(path).batches()]]
)
def test_a_missing_or_shortened_shard_is_noticed(data, tmp_path, format, reader):
    data.save(tmp_path, format=format, num_shards=2)
    manifest = tmp_path / "_padwise.json"
    text = manifest.read_text()
    manifest.write_text(text.replace('"rows": 250', '"rows": 251'))
    with pytest.raises(DataError, match="250 rows were read where 251"):
        reader(tmp_path)
    manifest.write_text(text)
    shard = tmp_path / f"data-00001-of-00002.{format}"
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(DataError, match=f"{shard.name} has .* but was saved with"):
        reader(tmp_path)
    shard.unlink()
    with pytest.raises(DataError, match=f"{shard.name} is missing"):
        reader(tmp_path)


def test_save_to_disk_into_our_folder_wins(data, tmp_path):
    data.save(tmp_path, num_shards=2)
    datasets.Dataset.from_list(ROWS[:5]).save_to_disk(tmp_path)
    assert read_back(tmp_path, "arrow") == ROWS[:5]


@both_formats
def test_version_1_still_opens(format):
    assert read_back(FIXTURES / f"saved-v1-{format}", format) == [
        {"input_ids": [1, 2, 3], "label": 1},
        {"input_ids": [], "label": 0},
        {"input_ids": [4], "label": 1},
    ]


def test_a_newer_version_is_refused(data, tmp_path):
    folder = shutil.copytree(FIXTURES / "saved-v1-arrow", tmp_path / "saved")
    (folder / "_padwise.json").write_text('{"version": 2}')
    with pytest.raises(DataError, match="version 2.*upgrade padwise"):
        padwise.Dataset(folder)


def test_the_progress_bar(data, tmp_path, capsys):
    data.save(tmp_path / "quiet", progress=False)
    assert capsys.readouterr() == ("", "")
    data.save(tmp_path / "shown")
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    "option",
    [{"format": "csv"}, {"max_shard_size": "big"}, {"num_shards": 0}, {"overwrite": "no"}],
    ids=str,
)
def test_a_bad_option_leaves_nothing_behind(data, tmp_path, option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        data.save(tmp_path / "a/b", **option)
    assert not any(tmp_path.iterdir())


def test_a_url_is_not_taken_for_a_local_path(data):
    with pytest.raises(ValueError, match="local folder"):
        data.save("memory://bucket/folder")
