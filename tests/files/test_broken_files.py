"""Broken or ambiguous input is refused with the file, the place and the way out."""

import gzip
import json
import lzma
import os
import random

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
from padwise import DataError, _files

LINES = json_lines().encode()
SMALL = TABLE.slice(0, 4)
WHOLE = {
    "parquet": parquet_bytes(SMALL, chunk=2),
    "arrow file": arrow_bytes(SMALL, pa.ipc.new_file, chunk=2),
    "arrow stream": arrow_bytes(SMALL, chunk=2),
    "old arrow stream": arrow_bytes(SMALL, chunk=2, use_legacy_format=True),
    "gzip": gzip.compress(LINES[: LINES.index(b"\n")]),
    "zstd": pa.compress(LINES[: LINES.index(b"\n")], "zstd", asbytes=True),
    "xz": lzma.compress(LINES[: LINES.index(b"\n")]),
    "array": json.dumps(ROWS[:3]).encode(),
}


def whole(file):
    return _files.read(file, None)


def in_parts(file):
    return [batch for part in _files.parts(file, None) for batch in _files.read_part(part, None)]


@pytest.mark.parametrize("reader", [whole, in_parts])
@pytest.mark.parametrize("kind", WHOLE)
@pytest.mark.slow
def test_a_file_cut_at_any_byte(tmp_path, kind, reader):
    path = write(tmp_path / "rows.data", WHOLE[kind])
    assert reader(*_files.find([path]))
    for size in reversed(range(len(WHOLE[kind]))):
        os.truncate(path, size)
        with pytest.raises(DataError, match="rows.data"):
            reader(*_files.find([path]))


@pytest.mark.parametrize("kind", ["parquet", "arrow file", "arrow stream", "array"])
def test_a_changed_byte_gives_an_error_or_sound_arrays(tmp_path, kind):
    rng = random.Random(0)
    refused = 0
    for attempt in range(300):
        content = bytearray(WHOLE[kind])
        content[rng.randrange(len(content))] = rng.choice([0, 1, 0x7F, 0xFF])
        try:
            batches = whole(*_files.find([write(tmp_path / f"{attempt}.data", content)]))
        except DataError:
            refused += 1
        else:
            for batch in batches:
                batch.column(0).validate(full=True)
    assert refused > 50


@both_readers
def test_a_stream_cut_between_batches(read, tmp_path):
    with pytest.raises(DataError, match="a.arrow is cut off.*no end mark.*write it again"):
        read.rows(write(tmp_path / "a.arrow", arrow_bytes()[:-8]))


@both_readers
def test_two_streams_in_one_file(read, tmp_path):
    with pytest.raises(DataError, match="a.arrow goes on after the end"):
        read.rows(write(tmp_path / "a.arrow", arrow_bytes() * 2))


@both_readers
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"input_ids": [1, 2', "is cut off"),
        (b'{"input_ids": [1], "text": "ab', "is cut off"),
        (b"{'input_ids': [1]}", "is not valid JSON"),
        (b'{"input_ids": [1]}{"input_ids": [2]}', "is not valid JSON"),
        (b"\0\0\0\0", "is not valid JSON"),
        (b"[1, 2]", "not an object"),
        (b"null", "not an object"),
        (b'{"input_ids": [1], "input_ids": [2]}', "the key 'input_ids' twice"),
        (b'{"input_ids": "[1, 2]"}', "column 'input_ids' mixes"),
        (b'{"input_ids": [1, true]}', "column 'input_ids' mixes"),
        (b'{"input_ids": [18446744073709551616]}', "beyond 64 bits"),
        (b'{"input_ids": [1.0, 9007199254740993]}', "9007199254740993"),
        (b'{"input_ids": [9007199254740993.0]}', "too large.*to be exact"),
        (b'{"input_ids": [1], "text": "caf\xe9"}', "column 'text'.*not UTF-8.*columns="),
        (b'{"input_ids": [1], "text": NaN}', "column 'text' mixes.*columns="),
    ],
)
def test_a_bad_line_is_named(read, tmp_path, line, message):
    before = b"\n" + json_lines(sample_rows(2000), end="\r\n").encode()  # more than one part
    path = write(tmp_path / "a.jsonl", before + line + b"\n" + LINES)
    with pytest.raises(DataError, match=f"a.jsonl, line 2002: .*{message}"):
        read.rows(path)


@both_readers
@pytest.mark.parametrize("end", ["\n", ""], ids=["in one block", "in the next block"])
def test_a_large_integer_is_not_rounded_after_floats(read, tmp_path, end):
    path = write(tmp_path / "a.jsonl", '{"x": [0.5]}\n' * 20 + '{"x": [9007199254740993]}' + end)
    with pytest.raises(DataError, match="column 'x'.*9007199254740993"):
        read.rows(path)


@both_readers
def test_a_fractional_id(read, tmp_path):
    path = write(tmp_path / "a.jsonl", '{"input_ids": [1]}\n{"input_ids": [2.5]}')
    with pytest.raises(DataError, match="a.jsonl.*2.5|2.5.*a.jsonl"):
        read.batch(path)


@both_readers
def test_a_bad_row_of_an_array_is_named(read, tmp_path):
    text = "[\n" + json_lines(end=",\n") + '{"input_ids":\n[1,,2]}\n]'
    with pytest.raises(DataError, match="a.json, row 60, line 63: is not valid JSON"):
        read.rows(write(tmp_path / "a.json", text))
    with pytest.raises(DataError, match="b.json, row 60, line 1: column 'input_ids' mixes"):
        read.rows(write(tmp_path / "b.json", json.dumps([*ROWS, {"input_ids": "[1]"}])))


@both_readers
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        ('input_ids,label\n"[1, 2]",0\n', "CSV.*json.loads.*Parquet"),
        ('input_ids\n"[1, 2]"\n', "CSV"),
        ("input_ids;label\r\n[1, 2];0\r\n".encode("utf-16"), "CSV"),
        ("Once upon a time\n", "tokenize it"),
        ("<!DOCTYPE html><html>", "web page"),
        ("[1, 2]\n[3]\n", "not an object"),
        (b"PK\x03\x04", "zip"),
        (b"", "it is empty"),
    ],
)
def test_a_file_that_is_something_else(read, tmp_path, content, message):
    with pytest.raises(DataError, match=f"a.parquet.*{message}"):
        read.rows(write(tmp_path / "a.parquet", content))


@both_readers
def test_a_folder_of_csv(read, tmp_path):
    write(tmp_path / "a.csv", 'input_ids,label\n"[1, 2]",0\n')
    with pytest.raises(DataError, match="a.csv looks like CSV"):
        read.rows(tmp_path)


@both_readers
@pytest.mark.parametrize(
    ("row", "message"), [({"input_ids": "[1, 2]"}, "input_ids"), ({"text": "Hello"}, "tokeniz")]
)
def test_lists_as_strings_and_untokenized_text(read, tmp_path, row, message):
    with pytest.raises(DataError, match=message):
        read.batch(write(tmp_path / "a.parquet", [row]))


@both_readers
@pytest.mark.parametrize(
    "content",
    [parquet_bytes(), arrow_bytes(), arrow_bytes(new=pa.ipc.new_file), LINES, LINES * 50],
    ids=["parquet", "stream", "file", "json lines", "json lines in parts"],
)
def test_a_missing_column(read, tmp_path, content):
    with pytest.raises(DataError, match="a.data has no column 'ids'.*'input_ids', 'text'"):
        read.rows(write(tmp_path / "a.data", content), columns=["ids"])


@both_readers
def test_a_missing_file_an_empty_glob_and_an_empty_folder(read, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.parquet"):
        read.rows(tmp_path / "absent.parquet")
    for pattern in ("*.parquet", "absent/*.parquet"):
        with pytest.raises(DataError, match="no file matches"):
            read.rows(tmp_path / pattern)
    with pytest.raises(DataError, match="holds no data"):
        read.rows(tmp_path)
    with pytest.raises(DataError, match="a.jsonl.*it is empty"):
        read.rows(write(tmp_path / "a.jsonl", ""))


@both_readers
def test_a_gap_in_numbered_shards(read, tmp_path):
    paths = [write(tmp_path / f"train-0000{at}-of-00003.parquet", ROWS) for at in (0, 2)]
    for source in (tmp_path, tmp_path / "train-*"):
        with pytest.raises(DataError, match="train-00001-of-00003.parquet is missing"):
            read.rows(source)
    assert read.rows(paths) == read.rows(tmp_path / "train-0000[02]*") == ROWS * 2


@both_readers
def test_a_gap_in_a_folder_that_a_glob_matches(read, tmp_path):
    write(tmp_path / "run1/c4-train.00000-of-00002.parquet", ROWS)
    with pytest.raises(DataError, match="c4-train.00001-of-00002.parquet is missing"):
        read.rows(tmp_path / "run*")


@both_readers
@pytest.mark.parametrize(
    "names",
    [
        ["a.jsonl", "a.jsonl.gz"],
        ["a.jsonl", "a.parquet"],
        ["a-00000-of-00001.parquet", "a-00000-of-00002.parquet", "a-00001-of-00002.parquet"],
        [f"a-00000-of-00001-{digit * 16}.parquet" for digit in "0f"],
    ],
)
def test_two_copies_of_the_same_rows(read, tmp_path, names):
    paths = [write(tmp_path / name, ROWS) for name in names]
    for source in (tmp_path, tmp_path / "a*"):
        with pytest.raises(DataError, match="same rows twice"):
            read.rows(source)
    assert read.rows(paths) == ROWS * len(paths)


@both_readers
def test_a_dataset_saved_beside_its_source(read, tmp_path):
    path = write(tmp_path / "a.parquet", ROWS)
    padwise.Dataset(tmp_path).save(tmp_path / "saved", progress=False)
    with pytest.raises(DataError, match="a.parquet and .*saved, which may be the same rows"):
        read.rows(tmp_path)
    assert read.rows([path, tmp_path / "saved"]) == ROWS * 2


@both_readers
@pytest.mark.parametrize(("name", "indent"), [("a.jsonl", None), ("a.json", 2)])
@pytest.mark.parametrize("copies", [1, 300])
def test_a_table_from_pandas_under_any_name(read, tmp_path, name, indent, copies):
    pa.concat_tables([TABLE] * copies).to_pandas()[1:].to_json(tmp_path / name, indent=indent)
    with pytest.raises(DataError, match='orient="records"'):
        read.rows(tmp_path / name)


@both_readers
@pytest.mark.parametrize("orient", ["columns", "index"])
def test_a_table_keyed_by_row_number(read, tmp_path, orient):
    TABLE.to_pandas().to_json(tmp_path / "a.json", orient=orient)
    with pytest.raises(DataError, match='a.json, line 1: .*orient="records"'):
        read.rows(tmp_path / "a.json")


@both_readers
def test_damage_in_a_later_xz_stream(read, tmp_path):
    stream = lzma.compress(json_lines().encode())
    for rest in (stream[:-3], stream[:40] + bytes(8) + stream[48:]):
        with pytest.raises(DataError, match="cut off or damaged"):
            read.rows(write(tmp_path / "a.jsonl.xz", stream + rest))


@both_readers
@pytest.mark.parametrize("name", ["data-00001-of-00002.arrow", "state.json"])
def test_a_file_missing_from_a_save_to_disk_folder(read, tmp_path, name):
    import datasets

    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path, num_shards=2)
    (tmp_path / name).unlink()
    with pytest.raises(DataError, match=f"{name} is missing"):
        read.rows(tmp_path)


@both_readers
@pytest.mark.parametrize("state", ['{"_data_fi', "[]", '{"_data_files": [{"filename": "../a"}]}'])
def test_a_damaged_list_of_shards(read, tmp_path, state):
    write(tmp_path / "state.json", state)
    with pytest.raises(DataError, match="state.json is not a sound list"):
        read.rows(tmp_path)


@both_readers
@pytest.mark.parametrize(
    ("name", "message"), [("_delta_log", "Delta"), ("_temporary", "unfinished")]
)
def test_a_folder_whose_files_are_not_simply_its_rows(read, tmp_path, name, message):
    write(tmp_path / "part-0.parquet", ROWS)
    (tmp_path / name).mkdir()
    with pytest.raises(DataError, match=message):
        read.rows(tmp_path)


@both_readers
def test_a_broken_link_is_not_skipped_and_a_pipe_does_not_hang(read, tmp_path):
    write(tmp_path / "a.parquet", ROWS)
    (tmp_path / "b.parquet").symlink_to(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match="b.parquet"):
        read.rows(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataError, match="is a pipe"):
        read.rows(tmp_path / "pipe")


def test_a_file_that_changed_after_it_was_found(tmp_path):
    (file,) = _files.find([write(tmp_path / "a.jsonl", '{"x": 1}')])
    write(tmp_path / "a.jsonl", '{"x": 2}')
    os.utime(file.name, ns=(0, file.modified + 1))
    for reader in (whole, in_parts):
        with pytest.raises(DataError, match="has changed"):
            reader(file)


def test_string_offsets_that_point_outside_the_file(tmp_path):
    content = arrow_bytes(pa.table({"text": ["abc", "defgh", "i"]}))
    sound, wild = (pa.array([0, 3, end, 9], pa.int32()).buffers()[1] for end in (8, 2**30))
    path = write(tmp_path / "a.arrow", content.replace(sound.to_pybytes(), wild.to_pybytes()))
    with pytest.raises(DataError, match="damaged"):
        padwise.Dataset(path)


@both_readers
@pytest.mark.parametrize("clean_rows", [1, 20])
@pytest.mark.parametrize("cell", ["%s", "[2.5, %s]", '{"b": [{"c": %s}, null]}'])
def test_json_booleans_do_not_pass_for_floats(tmp_path, read, clean_rows, cell):
    lines = [f'{{"a": {cell % value}}}' for value in ["1.5"] * clean_rows + ["true"]]
    with pytest.raises(DataError, match=f"line {clean_rows + 1}.*mixes values"):
        read.rows(write(tmp_path / "rows.jsonl", "\n".join(lines) + "\n"))
