"""`cache_dir`, for decoded files and for tokens."""

import json
import multiprocessing
import os
import pickle
import signal
import time

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from padwise import DataError, Dataset
from padwise._save import folder

TABLE = pa.table({"text": [f"Text number {row}." for row in range(3000)], "label": range(3000)})
WRITERS = {
    "a.parquet": lambda path: pq.write_table(TABLE, path, row_group_size=700),
    "a.feather": lambda path: pa.feather.write_feather(TABLE, path, "lz4"),
    "a.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, TABLE.to_pylist()))),
    "a.csv": lambda path: TABLE.to_pandas().to_csv(path, index=False),
}
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def source(tmp_path):
    WRITERS["a.parquet"](tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache):
    return {path.name: path.stat().st_ino for path in cache.glob("_*") if path.is_dir()}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_decoded_once_and_mapped(name, tmp_path, cache):
    WRITERS[name](tmp_path / name)
    first = Dataset(tmp_path / name, cache_dir=cache)
    made, held = entries(cache), pa.total_allocated_bytes()
    second = Dataset(tmp_path / name, cache_dir=cache)
    assert pa.total_allocated_bytes() - held < 1000
    assert (entries(cache), len(made)) == (made, 1)
    assert first.to_arrow() == second.to_arrow() == Dataset(tmp_path / name).to_arrow()


def test_what_can_be_mapped_is_not_copied(tmp_path, cache):
    Dataset(TABLE).save(tmp_path / "saved", progress=False)
    assert len(Dataset(tmp_path / "saved", cache_dir=cache)) == len(TABLE)
    assert not cache.exists()


def test_json_whose_types_and_keys_change_along_the_file(tmp_path, cache):
    rows = [{"x": 1, "pad": "p" * 500}] * 3000 + [{"x": 0.5, "late": [1]}] * 3
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cached = Dataset(tmp_path / "a.jsonl", cache_dir=cache)
    assert cached.to_arrow() == Dataset(tmp_path / "a.jsonl").to_arrow()


def test_a_file_without_rows_keeps_its_columns(tmp_path, cache, gpt2):
    pq.write_table(TABLE[:0], tmp_path / "a.parquet")
    data = Dataset(tmp_path / "a.parquet", cache_dir=cache).tokenize(gpt2, progress=False)
    assert (len(data), data.column_names) == (0, ["input_ids", "label"])


def test_a_changed_file_is_decoded_again_whatever_its_time_says(tmp_path, cache, gpt2):
    path = tmp_path / "a.txt"
    for word in ("one", "two"):
        path.write_text(word)
        os.utime(path, (1_700_000_000, 1_700_000_000))
        for data in (Dataset(path, cache_dir=cache), Dataset(path)):
            ids = data.tokenize(gpt2, cache_dir=cache, progress=False)
            assert ids[0]["input_ids"] == gpt2.encode(word)
        time.sleep(0.02)  # the kernel's clock for files is coarse


@pytest.mark.slow
def test_tokens_are_reused_only_for_the_same_rows_tokenizer_and_options(source, cache, gpt2, bert):
    data = Dataset(source, cache_dir=cache)
    calls = [
        (data, gpt2, {}),
        (data, bert, {}),
        (data, bert, {"max_length": 3}),
        (data, bert, {"add_special_tokens": False}),
        (data, gpt2, {"keep_text": True}),
        (data, gpt2, {"prefix": "a_"}),
        (data.shuffle(0), gpt2, {}),
        (data.select(range(5)), gpt2, {}),
        (Dataset(data, columns=["text"]), gpt2, {}),
        (Dataset(TABLE[:9], cache_dir=cache), gpt2, {}),
        (Dataset(TABLE[1:10], cache_dir=cache), gpt2, {}),
    ]
    for _ in range(2):
        for rows, tokenizer, options in calls:
            got = rows.tokenize(tokenizer, progress=False, **options)
            expected = Dataset(rows.to_arrow()).tokenize(tokenizer, progress=False, **options)
            assert got.to_arrow() == expected.to_arrow()
        assert len(entries(cache)) == 1 + len(calls)


def test_a_result_pickles_as_paths_and_outlives_its_source(source, cache, gpt2):
    data = Dataset(source, cache_dir=cache).tokenize(gpt2, progress=False)
    source.unlink()
    pickled = pickle.dumps(data)
    assert len(pickled) < 2000
    assert pickle.loads(pickled).to_arrow() == data.to_arrow()


def test_a_cache_within_its_source_is_no_data(source, cache):
    assert len(Dataset(source.parent, cache_dir=cache)) == len(Dataset(source.parent)) == len(TABLE)


def test_a_damaged_entry_is_named(source, cache):
    Dataset(source, cache_dir=cache)
    (shard,) = cache.glob("*/*.arrow")
    os.truncate(shard, 100)
    with pytest.raises(DataError, match=f"delete {shard.parent}"):
        Dataset(source, cache_dir=cache)


def test_a_bad_file_leaves_no_entry(tmp_path, cache):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 200_000 + "{")
    with pytest.raises(DataError, match="line 200001"):
        Dataset(tmp_path / "a.jsonl", cache_dir=cache)
    assert not [path for path in cache.iterdir() if path.is_dir()]


@pytest.mark.parametrize("entry", [1, 2], ids=["decoding", "tokenizing"])
def test_a_kill_while_caching_loses_nothing(source, cache, gpt2, entry):
    def run():
        return Dataset(source, cache_dir=cache).tokenize(gpt2, progress=False)

    def run_until_killed():
        real, calls = folder._list_shards, []

        def list_shards(*arguments):
            calls.append(real(*arguments))
            if len(calls) == entry:
                os.kill(os.getpid(), signal.SIGKILL)

        folder._list_shards = list_shards
        run()

    child = FORK.Process(target=run_until_killed)
    child.start()
    child.join()
    assert (child.exitcode, len(entries(cache))) == (-signal.SIGKILL, entry - 1)
    assert run().to_arrow() == Dataset(source).tokenize(gpt2, progress=False).to_arrow()
    assert not list(cache.glob(".*"))


def test_ranks_that_ask_at_once_do_the_work_once(source, cache, gpt2, monkeypatch):
    writes, barrier, real = FORK.Value("i"), FORK.Barrier(3), folder.write_shards
    expected = Dataset(source).tokenize(gpt2, progress=False).to_arrow()

    def write_slowly(*arguments):
        with writes.get_lock():
            writes.value += 1
        time.sleep(0.3)
        return real(*arguments)

    def rank():
        barrier.wait()
        data = Dataset(source, cache_dir=cache).tokenize(gpt2, progress=False)
        assert data.to_arrow() == expected

    monkeypatch.setattr(folder, "write_shards", write_slowly)
    ranks = [FORK.Process(target=rank) for _ in range(3)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    assert ([each.exitcode for each in ranks], writes.value) == ([0] * 3, 2)


def test_token_files_that_are_cut_differently_share_no_entry(tmp_path, cache, gpt2):
    (tmp_path / "a.bin").write_bytes(bytes([1, 0, 2, 3, 4, 0, 5, 200]))
    layouts = [
        {"dtype": "uint8", "length": 3},
        {"dtype": "uint8", "separator": 0},
        {"dtype": "int8", "separator": 0},
    ]
    for layout in layouts:
        tokens = Dataset.from_tokens(tmp_path / "a.bin", **layout).rename_columns(
            {"input_ids": "old"}
        )
        data = Dataset(tokens, cache_dir=cache).add_column("text", ["a", "b", "c"])
        assert data.tokenize(gpt2)["old"].to_pylist() == tokens["old"].to_pylist()
