"""Folders as other tools leave them, and sound files that meet a limit of the machine."""

import shutil
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from file_samples import ROWS, arrow_bytes, json_lines, write

import padwise
from loading_samples import run_python
from padwise import DataError
from web_server import rows_at

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="sets the limits of Linux")

TABLES = {
    "Delta": (["_delta_log/0.json"], "year=1"),
    "Hudi": ([".hoodie/hoodie.properties"], "year=1"),
    "Iceberg": (["metadata/00001-a.metadata.json"], "data/year=1"),
    "Paimon": (["snapshot/LATEST", "manifest/manifest-0", "schema/schema-0"], "year=1/bucket-0"),
    "Spark": (["_spark_metadata/0"], "year=1"),
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("source", ["table/{}", "table/{}/*.parquet", "*/**/*.parquet"])
def test_files_that_may_be_dead_are_refused(tmp_path, server, kind, source):
    marks, folder = TABLES[kind]
    for mark in marks:
        write(tmp_path / "table" / mark, "{}")
    live = write(tmp_path / "table" / folder / "a.parquet", ROWS)
    for root in (tmp_path, server.url):
        with pytest.raises(DataError, match=f"table is .*{kind}.*live files"):
            rows_at(f"{root}/{source.format(folder)}")
    assert list(padwise.Dataset([live])) == ROWS


@pytest.mark.parametrize("folder", ["", "Xy", "2020/01"])
def test_a_glob_beside_the_log(tmp_path, folder):
    write(tmp_path / "_delta_log/0.json", "{}")
    write(tmp_path / folder / "a.parquet", ROWS)
    with pytest.raises(DataError, match="Delta"):
        padwise.Stream(tmp_path / folder / "*.parquet")


def test_a_file_within_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a.jsonl", json_lines())
    assert rows_at(f"zip://in/a.jsonl::{tmp_path}/a.zip") == ROWS


def test_ordinary_folders_are_no_tables(tmp_path):
    write(tmp_path / "metadata/notes.json", "{}")
    write(tmp_path / "data/a.parquet", ROWS)
    assert list(padwise.Dataset(tmp_path / "data")) == ROWS


def test_hadoops_folder_markers_are_passed_over(tmp_path):
    write(tmp_path / "day/a.parquet", ROWS)
    write(tmp_path / "day_$folder$", "")
    assert list(padwise.Dataset(tmp_path)) == list(padwise.Dataset(tmp_path / "*")) == ROWS


def test_a_file_uri_is_decoded(tmp_path):
    path = write(tmp_path / "a b=é.parquet", ROWS)
    spark = write(tmp_path / "city=New%20York/a.parquet", ROWS)
    uri = path.as_uri()
    for source in (uri, uri.replace("//", "//localhost"), uri.replace("//", ""), spark.as_uri()):
        assert list(padwise.Dataset(source)) == ROWS
    assert list(padwise.Dataset(f"{spark.parent.as_uri()}/*.parquet")) == ROWS


def test_a_long_zstd_window_is_named(tmp_path):
    text = json_lines().encode()
    # A frame with a window of 2 GiB, as from `zstd --long=31` on a pipe, and one raw block.
    frame = b"\x28\xb5\x2f\xfd\x00\xa8" + (len(text) << 3 | 1).to_bytes(3, "little") + text
    with pytest.raises(DataError, match="a.jsonl.zst was compressed.*--long=31"):
        padwise.Dataset(write(tmp_path / "a.jsonl.zst", frame))
    small_window = frame[:5] + b"\x50" + frame[6:]
    assert list(padwise.Dataset(write(tmp_path / "a.jsonl.zst", small_window))) == ROWS


@on_linux
def test_more_shards_than_can_be_mapped(tmp_path):
    code = """
        import mmap, sys, padwise
        from padwise._files.storage.failures import most_mappings
        padwise.Dataset(sys.argv[1] + "/0.arrow")
        free = most_mappings() - len(open("/proc/self/maps").readlines())
        held = [mmap.mmap(-1, 1) for _ in range(free - 300)]
        try:
            padwise.Dataset(sys.argv[1])
        except OSError as error:
            print(error)
        print(sum(1 for row in padwise.Stream(sys.argv[1])))
    """
    from padwise._files.storage.failures import most_mappings

    if (most_mappings() or 2**31) > 2**21:
        pytest.skip("this system allows too many mappings to use them up")
    first = write(tmp_path / "0.arrow", arrow_bytes(pa.Table.from_pylist(ROWS[:1])))
    for number in range(1, 600):
        shutil.copy(first, tmp_path / f"{number}.arrow")
    message, rows = run_python(code, str(tmp_path)).splitlines()
    assert "vm.max_map_count" in message
    assert "Stream" in message
    assert rows == "600"


@on_linux
@pytest.mark.slow
def test_parquet_larger_than_memory(tmp_path):
    code = """
        import resource, sys, psutil, padwise
        padwise.Dataset(sys.argv[1], columns=["row"])
        limit = psutil.Process().memory_info().vms + 200 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            padwise.Dataset(sys.argv[1])
        except MemoryError as error:
            print(error)
    """
    ids = pa.ListArray.from_arrays(np.arange(1001, dtype=np.int32) * 1000, np.ones(10**6, np.int64))
    table = pa.table({"input_ids": ids, "row": np.arange(1000)})
    pq.write_table(pa.concat_tables([table] * 60), tmp_path / "a.parquet", row_group_size=1000)
    message = run_python(code, str(tmp_path / "a.parquet"), ARROW_DEFAULT_MEMORY_POOL="system")
    assert "not enough memory to read" in message
    assert "cache_dir" in message
    assert "damaged" not in message
