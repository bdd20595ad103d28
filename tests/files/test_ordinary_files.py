"""Files as people really save them give the same rows as clean ones."""

import bz2
import gzip
import json
import lzma
import math

import numpy as np
import pyarrow as pa
import pytest
from file_samples import (
    ROWS,
    TABLE,
    arrow_bytes,
    both_readers,
    json_lines,
    parquet_bytes,
    sample_rows,
    write,
)

import padwise

pytestmark = both_readers

LINES = json_lines()
FIRST, REST = json_lines(ROWS[:20]), json_lines(ROWS[20:])
ENCODED = {
    "json lines": LINES,
    "byte-order mark": "\ufeff" + LINES,
    "joined files with marks": "\ufeff" + FIRST + "\ufeff" + REST,
    "CRLF": json_lines(end="\r\n"),
    "CR": json_lines(end="\r"),
    "blank lines": "\n \n" + json_lines(end="\n\n\t\r\n"),
    "no last newline": LINES.rstrip(),
    "utf-16": json_lines(end="\r\n").encode("utf-16"),
    "utf-16-be with a mark": ("\ufeff" + LINES).encode("utf-16-be"),
    "utf-16-le with no mark": LINES.encode("utf-16-le"),
    "utf-32": LINES.encode("utf-32"),
    "gzip": gzip.compress(LINES.encode()),
    "gzip in two members": gzip.compress(FIRST.encode()) + gzip.compress(REST.encode()),
    "gzip of utf-16": gzip.compress(LINES.encode("utf-16")),
    "zstd": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "zstd in two frames": b"".join(
        pa.compress(text.encode(), "zstd", asbytes=True) for text in (FIRST, REST)
    ),
    "lz4": pa.compress(LINES.encode(), "lz4", asbytes=True),
    "bz2": bz2.compress(LINES.encode()),
    "xz": lzma.compress(LINES.encode()),
    "xz in two padded streams": b"".join(
        lzma.compress(text.encode()) + bytes(4) for text in (FIRST, REST)
    ),
    "array": json.dumps(ROWS),
    "indented array in utf-16": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "array with a mark": "\ufeff" + json.dumps(ROWS),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "arrow stream": arrow_bytes(),
    "old arrow stream": arrow_bytes(
        use_legacy_format=True, metadata_version=pa.ipc.MetadataVersion.V4
    ),
    "compressed arrow stream": arrow_bytes(compression="zstd"),
    "gzip of an arrow stream": gzip.compress(arrow_bytes()),
    "arrow file": arrow_bytes(new=pa.ipc.new_file),
    "feather with lz4": arrow_bytes(new=pa.ipc.new_file, compression="lz4"),
    "parquet": parquet_bytes(),
    "gzip of parquet": gzip.compress(parquet_bytes()),
}


def assert_same_batch(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        np.testing.assert_array_equal(actual[name], value)


@pytest.mark.parametrize("kind", ENCODED)
def test_content_and_not_the_name_decides(read, tmp_path, kind):
    path = write(tmp_path / "rows.csv", ENCODED[kind])
    assert read.rows(path) == ROWS
    assert read.rows(path, columns=["text"]) == [{"text": row["text"]} for row in ROWS]
    assert list(read.rows(path, columns=["text", "input_ids"])[0]) == ["text", "input_ids"]


def test_a_line_of_many_megabytes(read, tmp_path):
    rows = [*ROWS[:9], {"input_ids": list(range(700_000)), "text": "long"}, *ROWS[9:]]
    assert read.rows(write(tmp_path / "a.jsonl", json_lines(rows))) == rows
    assert read.rows(write(tmp_path / "a.json", json.dumps(rows))) == rows


def test_a_first_block_of_empty_lists(read, tmp_path):
    ids = [[]] * 3000 + [[5, 6], [7]]
    path = write(tmp_path / "a.jsonl", json_lines({"input_ids": i, "x": " " * 500} for i in ids))
    batch = read.batch(path, columns=["input_ids"])
    assert_same_batch(batch, padwise.pad_batch({"input_ids": ids}, return_tensors="np"))


@pytest.mark.parametrize("floats", [slice(0, 1), slice(50, 51), slice(None)], ids=str)
def test_whole_floats_among_ids(read, tmp_path, floats):
    clean = [
        {
            "input_ids": ids,
            "attention_mask": [1] * len(ids),
            "labels": [-100, *ids[1:]],
            "decoder_input_ids": [2**24 + 1],
            "weight": [1.0] * len(ids),
            "score": 2.0,
        }
        for ids in (row["input_ids"] for row in ROWS)
    ]
    rows = list(clean)
    rows[floats] = json.loads(json.dumps(clean[floats]), parse_int=float)
    batch = read.batch(write(tmp_path / "a.jsonl", json_lines(rows)))
    assert_same_batch(batch, padwise.pad_batch(pa.Table.from_pylist(clean), return_tensors="np"))
    assert batch["weight"].dtype == batch["score"].dtype == np.float32


def test_a_stray_float_in_any_column_of_integers(read, tmp_path):
    rows = [{"tokens": [2**24 + 1], "label": 0}] * 20 + [{"tokens": [1.0], "label": 1.0}]
    for text in (json_lines(rows), json_lines(rows).rstrip()):  # the last line is its own block
        batch = read.batch(write(tmp_path / "a.jsonl", text))
        assert batch["tokens"].tolist() == [[2**24 + 1]] * 20 + [[1]]
        assert batch["labels"].dtype == np.int64


def test_multi_label_targets_stay_floats(read, tmp_path):
    rows = [{"input_ids": row["input_ids"], "labels": [0.0, 1.0]} for row in ROWS]
    assert read.batch(write(tmp_path / "a.jsonl", json_lines(rows)))["labels"].dtype == np.float32


def test_large_integers_stay_exact(read, tmp_path):
    rows = [{"input_ids": [2**53 + 1, 2**63 - 1]}] * 20
    assert read.rows(write(tmp_path / "a.jsonl", json_lines(rows))) == rows


@pytest.mark.parametrize("at", [0, 30])
@pytest.mark.parametrize(
    "odd",
    [b"NaN", b"-Infinity", b'"\\ud800"', b'"caf\xe9"', b'"a\tb\x00"', b"[1, {}]", b"1" * 30],
)
def test_odd_values_in_a_column_that_is_not_read(read, tmp_path, odd, at):
    lines = LINES.encode().splitlines()
    lines[at] = b'{"text": %s, "input_ids": %s}' % (odd, str(ROWS[at]["input_ids"]).encode())
    expected = [{"input_ids": row["input_ids"]} for row in ROWS]
    for content in (b"\n".join(lines), b"[" + b",".join(lines) + b"]"):
        assert read.rows(write(tmp_path / "a.json", content), columns=["input_ids"]) == expected


def test_values_are_what_the_text_says(read, tmp_path):
    rows = [{"day": "2020-01-02", "x": [None, 1], "meta": {"a": 1, "b": None}} for _ in range(30)]
    rows[20]["meta"] = {"a": 2, "b": "late\u2028"}
    path = write(tmp_path / "a.jsonl", json_lines(rows).replace(', "b": null', ""))
    assert read.rows(path) == rows
    assert read.rows(path, columns=["meta"]) == [{"meta": row["meta"]} for row in rows]
    (row,) = read.rows(write(tmp_path / "b.jsonl", '{"x": [NaN, Infinity]}'))
    assert math.isnan(row["x"][0])
    assert row["x"][1] == math.inf


def test_a_key_that_only_a_late_row_has(read, tmp_path):
    rows = [{"input_ids": [row], "pad": " " * 500} for row in range(3000)]
    rows[2900]["label"] = 1
    path = write(tmp_path / "a.jsonl", json_lines(rows))
    expected = [row.get("label") for row in rows]
    assert [row["label"] for row in read.rows(path, columns=["label"])] == expected
    assert padwise.Dataset(path).to_arrow()["label"].to_pylist() == expected


def test_dictionary_columns_in_an_arrow_stream(read, tmp_path):
    table = TABLE.set_column(1, "text", TABLE["text"].dictionary_encode())
    assert read.rows(write(tmp_path / "a.arrow", arrow_bytes(table))) == ROWS


def test_a_column_name_with_a_dot(read, tmp_path):
    path = write(tmp_path / "a.parquet", [{"a": {"b": 1}, "a.b": [2]}])
    assert read.rows(path, columns=["a.b"]) == [{"a.b": [2]}]


@pytest.mark.parametrize("folder", ["my data", "run [v2]", "данные 数据", "50% #1?"])
def test_odd_paths_and_upper_case_extensions(read, tmp_path, folder):
    first = write(tmp_path / folder / "a [1].PARQUET", ROWS[:20])
    write(tmp_path / folder / "b.JSONL", REST)
    assert read.rows(first) == ROWS[:20]
    assert read.rows(str(tmp_path / folder)) == ROWS
    assert read.rows(tmp_path / folder / "*.PARQUET") == ROWS[:20]


def test_a_folder_from_spark(read, tmp_path):
    write(tmp_path / "part-00000-a1.c000.json", FIRST)
    write(tmp_path / "part-00001-a1.c000.json", "")
    write(tmp_path / "part-00002-a1.c000.json.gz", gzip.compress(REST.encode()))
    for name in ("_SUCCESS", "._SUCCESS.crc", ".part-00000-a1.c000.json.crc", "README.md"):
        write(tmp_path / name, b"crc\0")
    assert read.rows(tmp_path) == ROWS
    assert read.rows(tmp_path / "*") == ROWS


def test_files_come_in_natural_order_through_subfolders_and_links(read, tmp_path):
    for at in range(12):
        write(tmp_path / f"all/day{at // 10}/{at}.parquet", sample_rows(5, 5 * at))
    (tmp_path / "all/day1").rename(tmp_path / "elsewhere")
    (tmp_path / "all/day1").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "all/day0/back").symlink_to(tmp_path / "all")
    assert read.rows(tmp_path / "all") == ROWS
    assert read.rows(tmp_path / "all/day*/*.parquet") == ROWS
    assert read.rows(tmp_path / "all/**/[01].parquet") == ROWS[:10]


def test_data_that_is_named_like_what_lies_beside_data(read, tmp_path):
    for at, name in enumerate(["citation.json", "license.jsonl", "readme.json", "state.json"]):
        write(tmp_path / name, json_lines(sample_rows(15, 15 * at)))
    write(tmp_path / "LICENSE.txt", "Apache")
    assert read.rows(tmp_path / "*") == ROWS


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("reviews.csv", "dataset-metadata.json"),
        ("a.parquet", "b.parquet.part"),
        ("a.jsonl", "deep/b.tsv.gz"),
        ("a.jsonl", "citation.csv"),
        ("a.jsonl", "more.zip"),
    ],
)
def test_files_of_several_kinds_are_refused(read, tmp_path, first, second):
    write(tmp_path / first, "text\nfirst\n")
    write(tmp_path / second, "{}")
    for source in (tmp_path, tmp_path / "*"):
        with pytest.raises(padwise.DataError, match="several kinds.*path or glob") as caught:
            read.rows(source)
        assert first in str(caught.value)
        assert second in str(caught.value)


@pytest.mark.filterwarnings("error")
def test_pictures_and_scripts_are_passed_over(read, tmp_path):
    write(tmp_path / "a.csv", "text\nfirst\n")
    for name in ("plot.PNG", "paper.pdf", "make.sh", "a.csv.sha256", "CITATION.cff"):
        write(tmp_path / name, b"\0")
    assert read.rows(tmp_path) == [{"text": "first"}]


def test_tables_and_texts_that_are_named_like_what_lies_beside_data(read, tmp_path):
    for name in ("a", "citation", "license"):
        write(tmp_path / f"tables/{name}.csv", f"text\n{name}\n")
        write(tmp_path / f"texts/{name}.txt", f"{name}\n")
    write(tmp_path / "texts/README.txt", "About")
    for source in ("tables", "tables/*.csv", "texts/*.txt"):
        assert [row["text"] for row in read.rows(tmp_path / source)] == ["a", "citation", "license"]


def test_shards_whose_column_order_and_widths_differ(read, tmp_path):
    narrow = pa.schema([("text", pa.string()), ("input_ids", pa.list_(pa.uint8()))])
    wide = pa.schema([("input_ids", pa.large_list(pa.int32())), ("text", pa.large_string())])
    rows = sample_rows(5) + sample_rows(5, 70_000) + sample_rows(5, 2**40)
    write(tmp_path / "0.arrow", arrow_bytes(pa.Table.from_pylist(rows[:5], narrow)))
    write(tmp_path / "1.parquet", parquet_bytes(pa.Table.from_pylist(rows[5:10], wide)))
    write(tmp_path / "2.jsonl", json_lines(rows[10:]))
    assert read.rows(tmp_path) == rows
    expected = padwise.pad_batch(rows, return_tensors="np")
    np.testing.assert_array_equal(read.batch(tmp_path)["input_ids"], expected["input_ids"])


def test_a_save_to_disk_folder_with_stale_shards_and_cache_files(read, tmp_path):
    import datasets

    datasets.Dataset.from_list(sample_rows(9, 500)).save_to_disk(tmp_path, num_shards=3)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "cached"})
    assert len(list(tmp_path.glob("*.arrow"))) == 6
    assert read.rows(tmp_path) == ROWS
    with pytest.raises(padwise.DataError, match="left over.*pass the folder"):
        read.rows(tmp_path / "*.arrow")


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("a.jsonl", "{row}\n", 1),
        ("a.jsonl", "{row}", 1),
        ("a.NDJSON", "{compact}\r\n", 1),
        ("a.jsonl", "{compact}\n{compact}", 2),
        ("a.json", "{row}\n{row}\n", 2),
        ("a.json", "[{row}]", 1),
    ],
)
@pytest.mark.parametrize(
    "row", [{"scores": {"1": 0.5}}, {"0": {"score": 0.5}, "1": {"score": 1.5}}]
)
def test_keys_that_are_numbers_do_not_make_a_row_a_table(read, tmp_path, name, text, count, row):
    text = text.format(row=json.dumps(row), compact=json.dumps(row, separators=(",", ":")))
    assert read.rows(write(tmp_path / name, text)) == [row] * count
