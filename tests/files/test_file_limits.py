"""The limits on text files hold exactly, and refuse without exhausting memory."""

import json
import subprocess
import sys

import pyarrow as pa
import pytest
from file_samples import both_readers, json_lines, write

from padwise import DataError, Dataset
from padwise._files.formats import csv_records, json_text, lines

# The cap comes after the imports and a first read, so that it bounds the reading alone.
CAPPED = """
import resource, sys
import padwise

padwise.Dataset(sys.argv[1])
used = int(open("/proc/self/status").read().partition("VmData:")[2].split()[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29, resource.RLIM_INFINITY))
for path in sys.argv[2:]:
    try:
        padwise.Dataset(path)
    except padwise.DataError as error:
        print(error)
"""


def new_keys(count, start=0, rows_a_key=5, place=lambda keyed: {"meta": keyed}):
    """Rows of 1 KB with a new key every few rows."""
    rows = range(start, start + count)
    return [{"text": "a" * 1000} | place({f"k{at // rows_a_key}": at}) for at in rows]


def endless(start, filler, times=2**23):
    """A small file that decompresses to `start` and then 16 GiB of `filler`."""
    frames = [pa.compress(text, "zstd", asbytes=True) for text in (start, filler * times)]
    return frames[0] + frames[1] * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
@pytest.mark.slow
def test_oversized_input_is_refused_under_a_memory_cap(tmp_path):
    cases = [
        (endless(b'{"x": [1]}\n{"x": [', b"1,"), "line 2: is longer than 128 MiB"),
        (endless(b'[{"x": "', b"ab"), "longer than 128 MiB"),
        (endless(b'[{"x": "', "é".encode()), "longer than 128 MiB"),
        ('{"x": ' + "[" * 10**6 + "]" * 10**6 + "}", "line 1: is nested more than 32"),
        ('{"x": [1]}\n' * 20 + '{"x": ' * 10**6, "line 21: is nested more than 32"),
        ("[" * 10**6, "line 1: is nested more than 32"),
        (json_lines({f"k{at}": at} for at in range(50_000)), "line 1001: brings the number"),
        (json_lines({"x": {f"k{at}": at}} for at in range(50_000)), "more than 1,000 different"),
    ]
    paths = [write(tmp_path / f"{at}.json", content) for at, (content, _) in enumerate(cases)]
    others = {
        "row.csv.zst": (endless(b"text\na\n", b"ab"), "line 3: is longer than 128 MiB"),
        "quoted.csv.zst": (endless(b'text\na\n"', b"a" * 63 + b"\n", 2**18), "longer than 128 MiB"),
        "row.txt.zst": (endless(b"a\n", b"ab"), "line 2: is longer than 128 MiB"),
        "keys.jsonl": (json_lines(new_keys(30_000)), "more than 1,000 different"),
    }
    cases += others.values()
    paths += [write(tmp_path / name, content) for name, (content, _) in others.items()]
    command = [sys.executable, "-c", CAPPED, write(tmp_path / "a.jsonl", json_lines()), *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for line, (_, expected) in zip(result.stdout.splitlines(), cases, strict=True):
        assert expected in line


@both_readers
def test_nesting_up_to_the_limit_is_read(read, tmp_path):
    def nested(depth):
        return '{"input_ids": [1], "x": ' + '{"x": ' * depth + "1" + "}" * (depth + 1)

    assert read.rows(write(tmp_path / "a.jsonl", nested(32))) == [json.loads(nested(32))]
    with pytest.raises(DataError, match="line 1: column 'x' is nested more than 32"):
        read.rows(write(tmp_path / "b.jsonl", nested(33)))


@both_readers
@pytest.mark.parametrize("inmost", ["[1]", '["a"]', "[]", "{}"])
def test_exactly_32_nested_lists_are_read(read, tmp_path, inmost):
    def nested(depth):
        return '{"input_ids": [1], "x": ' + "[" * (depth - 1) + inmost + "]" * (depth - 1) + "}"

    assert read.rows(write(tmp_path / "a.jsonl", nested(32))) == [json.loads(nested(32))]
    with pytest.raises(DataError, match="column 'x' is nested more than 32"):
        read.rows(write(tmp_path / "b.jsonl", nested(33)))


@both_readers
@pytest.mark.parametrize("place", [lambda keyed: {"meta": keyed}, lambda keyed: {"meta": [keyed]}])
@pytest.mark.slow
def test_the_keys_of_a_column_count_over_all_blocks_and_files(read, tmp_path, place):
    whole = write(tmp_path / "a.jsonl", json_lines(new_keys(2002, 0, 2, place)))
    halves = [
        write(tmp_path / f"{start}.jsonl", json_lines(new_keys(501, start, 1, place)))
        for start in (0, 500)
    ]
    for source in (whole, halves):
        with pytest.raises(DataError, match="column 'meta' has more than 1,000 different keys"):
            read.rows(source)
    assert len(read.rows(whole, columns=["text"])) == 2002


def test_exactly_1000_keys_are_read(tmp_path):
    rows = [{"text": "a" * 2000, "meta": {f"k{at}": [at]}} for at in range(1000)]
    data = Dataset(write(tmp_path / "a.jsonl", json_lines(rows)))
    assert data[999]["meta"] == {f"k{at}": None for at in range(999)} | {"k999": [999]}


def test_keys_at_the_top_count_over_all_blocks(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines(new_keys(2000, 0, 2, dict)))
    with pytest.raises(DataError, match="a.jsonl has more than 1,000 different keys"):
        Dataset(path)
    assert len(Dataset(path, columns=["text", "k999"])) == 2000


def test_a_declared_struct_may_have_more_keys(tmp_path):
    paths = [
        write(tmp_path / f"{count}.parquet", [{"meta": {f"k{at}": at for at in range(count)}}])
        for count in (1500, 1501)
    ]
    assert Dataset(paths)[1]["meta"]["k1500"] == 1500


LIMIT = 3 * 2**20 + 5
#: Each kind of file: its name, what precedes the long row, the row around its text, and the rest.
LONG_ROWS = [
    ("a.txt", "", "%s", ""),
    ("a.txt", "\ufeff", "%s", "\r\nb"),
    ("a.txt", "a\r", "%s", "\rb\r"),
    ("a.csv", "text\n", "%s", ""),
    ("a.csv", "text,n\r\na,1\r\n", '"%s",2', "\r\nb,3\r\n"),
    ("a.tsv", "text\tn\n", "%s\t2", "\nb\t3\n"),
    ("a.jsonl", "\ufeff", '{"text": "%s"}', "\r\n"),
    ("a.jsonl", '{"text": "a"}\n', '{"text": "%s"}', ""),
    ("a.json", '[{"text": "a"},\n', '{"text": "%s"}', "]"),
]


@both_readers
@pytest.mark.parametrize("letter", ["a", "文"])
@pytest.mark.parametrize(("name", "before", "row", "after"), LONG_ROWS)
def test_the_limit_on_a_row_holds_to_the_byte(
    read, tmp_path, monkeypatch, letter, name, before, row, after
):
    for module in (lines, json_text, csv_records):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", LIMIT)
    letters, rest = divmod(LIMIT - len(row % ""), len(letter.encode()))
    text = letter * letters + "a" * rest
    rows = read.rows(write(tmp_path / name, before + row % text + after))
    assert text in [row["text"] for row in rows]
    with pytest.raises(DataError, match="is longer than"):
        read.rows(write(tmp_path / "longer" / name, before + row % (text + "a") + after))


def test_a_header_may_be_as_long_as_a_row(tmp_path):
    names = [f"{'column_' * 30}{at}" for at in range(1000)]
    path = write(tmp_path / "a.csv", ";".join(names) + "\n" + ";".join(["1"] * len(names)))
    assert list(Dataset(path)) == [dict.fromkeys(names, 1)]
