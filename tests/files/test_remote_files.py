"""Finding and reading files over HTTP, from a server on the loopback address."""

import functools
import threading

import numpy as np
import pyarrow as pa
import pytest
from file_samples import ROWS, arrow_bytes, json_lines, parquet_bytes, sample_rows, write

import padwise
from padwise import DataError, _files
from padwise._files.storage import remote, retry
from web_server import rows_at

MANY = pa.Table.from_pylist(sample_rows(3000))
FORMATS = {
    "parquet": parquet_bytes(MANY, chunk=1000),
    "arrow file": arrow_bytes(MANY, pa.ipc.new_file, chunk=1000),
    "arrow stream": arrow_bytes(MANY, chunk=1000),
    "json lines": json_lines(MANY.to_pylist()),
    "zstd": pa.compress(json_lines(MANY.to_pylist()).encode(), "zstd", asbytes=True),
}


def test_a_url_is_cached_until_its_content_changes(server, tmp_path):
    for word, entries in [("one", 1), ("one", 1), ("two", 2)]:
        write(tmp_path / "a.txt", word)
        data = padwise.Dataset(f"{server.url}/a.txt", cache_dir=tmp_path / "cache")
        assert list(data) == [{"text": word}]
        assert len(list(tmp_path.glob("cache/_*/"))) == entries


@pytest.mark.parametrize("kind", FORMATS)
def test_failures_at_every_stage_are_retried(server, tmp_path, kind):
    write(tmp_path / "a.data", FORMATS[kind])
    server.refuse = lambda request: server.requests % 11 in (1, 2) and 503
    server.drop = lambda: server.requests % 11 == 7
    assert rows_at(f"{server.url}/a.data", retries=4) == MANY.to_pylist()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_server_without_ranges(server, tmp_path, kind):
    write(tmp_path / "a.data", FORMATS[kind])
    server.ranges = False
    assert rows_at(f"{server.url}/a.data?signature=[*]") == MANY.to_pylist()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_lasting_failure_is_not_taken_for_damage_or_the_end(server, tmp_path, kind):
    write(tmp_path / "a.data", FORMATS[kind])
    part = _files.parts(*_files.find([f"{server.url}/a.data"], retries=2), None)[-1]
    server.drop = lambda: True
    with pytest.raises(OSError, match="could not read .*a.data in 3 attempt") as caught:
        list(_files.read_part(part, None))
    assert caught.value.__cause__ is not None


def test_a_retry_goes_on_from_where_it_stopped(server, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "LARGEST_REQUEST", 1000)
    size = write(tmp_path / "a.arrow", FORMATS["arrow stream"]).stat().st_size
    server.drop = lambda: server.requests % 20 == 0
    assert rows_at(f"{server.url}/a.arrow", retries=1) == MANY.to_pylist()
    assert server.sent < 1.3 * size


def test_cancelling_ends_the_back_off(server, tmp_path, monkeypatch):
    write(tmp_path / "a.parquet", ROWS)
    part = _files.parts(*_files.find([f"{server.url}/a.parquet"]), None)[0]
    monkeypatch.setattr(retry, "_FIRST_DELAY", 10**6)
    monkeypatch.setattr(retry, "_LONGEST_DELAY", 10**6)
    cancelled = threading.Event()
    server.refuse = lambda request: cancelled.set() or 503
    with pytest.raises(OSError, match="cancelled"):
        list(_files.read_part(part, None, cancelled=cancelled))


@pytest.mark.parametrize(
    "encode", [parquet_bytes, functools.partial(arrow_bytes, new=pa.ipc.new_file)]
)
def test_only_the_chosen_columns_are_fetched(server, tmp_path, encode):
    rng = np.random.default_rng(0)
    table = pa.table({"image": [rng.bytes(10**6) for _ in range(4)], "input_ids": [[1, 2]] * 4})
    write(tmp_path / "a.data", encode(table, chunk=2))
    assert rows_at(f"{server.url}/a.data", ["input_ids"]) == [{"input_ids": [1, 2]}] * 4
    assert server.sent < 400_000


def test_folders_globs_and_saved_datasets(server, tmp_path):
    import datasets

    write(tmp_path / "my files/a 1.parquet", ROWS[:20])
    write(tmp_path / "my files/deeper/b.jsonl", json_lines(ROWS[20:]))
    write(tmp_path / "my files/_SUCCESS", "")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    assert rows_at(f"{server.url}/my%20files/") == ROWS
    assert rows_at(f"{server.url}/my%20files/**/*.jsonl") == ROWS[20:]
    assert rows_at(f"{server.url}/saved") == ROWS
    with pytest.raises(DataError, match="no file matches"):
        rows_at(f"{server.url}/saved/*.parquet")

    server.refuse = lambda request: "deeper" in request.path and 500
    with pytest.raises(OSError, match="could not read .*deeper"):
        rows_at(f"{server.url}/my%20files/")


def test_storage_options_reach_the_server_and_stay_out_of_messages(server, tmp_path):
    write(tmp_path / "a.parquet", ROWS)
    url, options = f"{server.url}/a.parquet", {"headers": {"Authorization": "secret"}}
    server.refuse = lambda request: request.headers["Authorization"] != "secret" and 401
    assert rows_at(url, storage_options=options) == ROWS
    assert "secret" not in repr(_files.find([url], storage_options=options))
    with pytest.raises(PermissionError, match="storage_options"):
        rows_at(url, retries=5)


def test_a_missing_file_is_not_retried(server):
    with pytest.raises(FileNotFoundError, match="absent"):
        rows_at(f"{server.url}/absent.parquet", retries=5)
    # HEAD and GET ask for the name and for a Megatron index, and one GET asks for a folder.
    assert server.requests <= 5


def test_a_file_that_was_replaced(server, tmp_path):
    write(tmp_path / "a.jsonl", json_lines())
    (part,) = _files.parts(*_files.find([f"{server.url}/a.jsonl"]), None)
    write(tmp_path / "a.jsonl", json_lines() * 2)
    with pytest.raises(OSError, match="size has changed"):
        list(_files.read_part(part, None))
