"""Megatron's indexed files, as its own builder writes them, and flat files of tokens."""

import itertools
import json
import pickle
import struct

import numpy as np
import pyarrow as pa
import pytest
import torch
from file_samples import both_readers, parquet_bytes, write

from loading_samples import documents, plain
from megatron_peer import indexed_dataset
from padwise import DataError, Dataset, Loader, Stream
from padwise._cli.main import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = [*documents(50), [], [7]]
HEADER = 34


@pytest.fixture(scope="module")
def megatron():
    pytest.importorskip("megatron")
    return indexed_dataset()


@pytest.fixture
def build(megatron, tmp_path):
    def build(rows=ROWS, dtype=np.uint16, name="corpus", multimodal=False):
        prefix = tmp_path / name
        builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
        for number, row in enumerate(rows):
            builder.add_item(torch.tensor(row, dtype=torch.int64))
            if number % 3 == 0:
                builder.end_document()
        builder.finalize(f"{prefix}.idx")
        return prefix

    return build


def ids(rows):
    return [row["input_ids"] for row in rows]


@both_readers
@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64", "float32"])
def test_the_rows_are_those_that_megatron_reads(read, build, megatron, dtype, multimodal):
    rows = [[token % 127 for token in row] for row in ROWS]
    prefix = build(rows, getattr(np, dtype), multimodal=multimodal)
    theirs = megatron.IndexedDataset(str(prefix), multimodal)
    expected = [(theirs[at][0] if multimodal else theirs[at]).tolist() for at in range(len(theirs))]
    assert ids(read.rows(prefix)) == expected == rows


@both_readers
def test_every_name_of_a_pair_gives_its_rows_once(read, build):
    prefix = build(name="corpus.v1")
    both = [f"{prefix}.bin", f"{prefix}.idx"]
    for source in (prefix, *both, both, prefix.parent, f"{prefix}*", prefix.parent / "*.bin"):
        assert ids(read.rows(source)) == ROWS, source
    assert ids(read.rows([prefix, prefix])) == ROWS * 2


@both_readers
def test_in_a_folder_a_pair_counts_only_when_nothing_else_is_data(read, build, tmp_path):
    build()
    write(tmp_path / "rows.parquet", [{"input_ids": [1]}])
    with pytest.raises(DataError, match="several kinds"):
        read.rows(tmp_path)


def test_a_compressed_token_file_is_not_left_out(tmp_path):
    write(tmp_path / "a.bin", b"\1\2")
    write(tmp_path / "a.bin.gz", b"")
    assert len(Dataset.from_tokens(tmp_path, dtype="uint8", length=1)) == 2
    write(tmp_path / "b.bin.gz", b"")
    for source in (tmp_path, tmp_path / "*"):
        with pytest.raises(DataError, match="b.bin.gz.*unpack"):
            Dataset.from_tokens(source, dtype="uint8", length=1)


@both_readers
def test_other_content_with_those_names_is_read_as_what_it_is(read, tmp_path):
    for name, token in [("a.bin", 1), ("a.idx", 2), ("b.bin", 3)]:
        write(tmp_path / name, [{"input_ids": [token]}])
    assert ids(read.rows(tmp_path)) == [[1], [2], [3]]


@both_readers
def test_tokens_that_spell_the_start_of_a_format(read, build):
    rows = [list(b"\x1f\x8b\x08"), list(b"PAR1")]
    assert ids(read.rows(f"{build(rows, np.uint8)}.bin")) == rows


def test_pairs_without_tokens(build):
    assert ids(Dataset([build([], name="none"), build([[], []], name="empty"), build()])) == [
        *[[], []],
        *ROWS,
    ]


def test_tokens_are_mapped_and_pickled_as_paths(build, tmp_path):
    prefix = build([list(range(50_000))] * 10)
    before = pa.total_allocated_bytes()
    opened = [
        Dataset(prefix),
        Dataset(prefix, cache_dir=tmp_path / "cache"),
        Dataset.from_tokens(f"{prefix}.bin", dtype="uint16", length=50_000),
    ]
    assert pa.total_allocated_bytes() - before < 10_000
    assert not list(tmp_path.glob("cache/*"))
    pickles = list(map(pickle.dumps, opened))
    assert max(map(len, pickles)) < 3000
    assert all(ids(pickle.loads(each)) == [list(range(50_000))] * 10 for each in pickles)
    write(prefix.with_suffix(".bin"), bytes(10**6 + 2))
    for each in pickles:
        with pytest.raises(DataError, match="corpus.bin has changed"):
            pickle.loads(each)


def test_ranks_share_a_pair_and_resume(build):
    stream = Stream(build(documents(50)))
    assert sorted(ids(row for at in range(3) for row in stream.shard(3, at))) == documents(50)
    first, second = (Loader(stream, batch_size=4, shuffle=True) for _ in range(2))
    expected = plain(first)
    first.set_epoch(0)
    list(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert plain(second) == expected[5:]


@both_readers
@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_cut_off_or_longer_file_is_refused(read, build, suffix):
    path = build().with_suffix(suffix)
    whole = path.read_bytes()
    for size in [0, 9, 20, HEADER, len(whole) // 2, len(whole) - 2, len(whole) - 1, len(whole) + 2]:
        write(path, (whole + bytes(2))[:size])
        with pytest.raises(DataError, match="corpus"):
            read.rows(path.with_suffix(""))


@both_readers
def test_every_wrong_length_or_pointer_is_refused(read, build):
    path = build(ROWS[:6]).with_suffix(".idx")
    whole = path.read_bytes()
    for at, flip in itertools.product(range(9, HEADER + 12 * 6), [1, 128]):
        write(path, whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :])
        with pytest.raises(DataError, match="corpus"):
            read.rows(path)


@both_readers
def test_half_a_pair_names_the_other_half(read, build):
    prefix = build()
    tokens = prefix.with_suffix(".bin").read_bytes()
    prefix.with_suffix(".bin").unlink()
    with pytest.raises(FileNotFoundError, match="corpus.bin is missing"):
        read.rows(prefix)
    with pytest.raises(DataError, match="from_tokens"):
        read.rows(write(prefix.with_name("alone.bin"), tokens))


FLAT = np.array([5, 6, 0, 7, 0, 0, 8, 9, 10, 11, 12], np.uint16)


def llm_c(magic, version, tokens):
    return struct.pack("<iii", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.tobytes()


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"separator": 0}, [[5, 6, 0], [7, 0], [0], [8, 9, 10, 11, 12]]),
        ({"separator": 12}, [FLAT.tolist()]),
        ({"length": 4}, [[5, 6, 0, 7], [0, 0, 8, 9], [10, 11, 12]]),
        ({"separator": 0, "length": 3}, [[5, 6, 0], [7, 0], [0], [8, 9, 10], [11, 12]]),
    ],
)
def test_each_flat_layout(tmp_path, options, rows):
    np.save(tmp_path / "numpy.npy", FLAT.astype(np.int64))
    for path, dtype in [
        (write(tmp_path / "nanogpt.bin", FLAT.tobytes()), np.uint16),
        (write(tmp_path / "olmo.npy", FLAT.astype(np.uint32).tobytes()), "uint32"),
        (write(tmp_path / "gpt2.bin", llm_c(20240520, 1, FLAT)), None),
        (write(tmp_path / "llama.bin", llm_c(20240801, 7, FLAT.astype(np.uint32))), torch.uint32),
        (tmp_path / "numpy.npy", None),
    ]:
        assert ids(Dataset.from_tokens(path, dtype=dtype, **options)) == rows, path


def test_folders_globs_empty_files_and_tables_of_tokens(tmp_path):
    for number in (10, 2):
        write(tmp_path / f"part-{number}.bin", np.full(3, number, np.uint16).tobytes())
    write(tmp_path / "part-3.bin", b"")
    write(tmp_path / "meta.pkl", b"other")
    for source in (tmp_path, tmp_path / "part-*"):
        rows = ids(Dataset.from_tokens(source, dtype="uint16", length=2))
        assert rows == [[2, 2], [2], [10, 10], [10]]
    np.save(tmp_path / "table.npy", np.arange(6).reshape(2, 3))
    assert ids(Dataset.from_tokens(tmp_path / "table.npy")) == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (FLAT.tobytes(), {"length": 2}, "no header, so give its dtype"),
        (FLAT.tobytes(), {"dtype": "uint16"}, "separator= or length="),
        (FLAT.tobytes(), {"dtype": "uint32", "length": 2}, "cut off, or dtype is wrong"),
        (FLAT.tobytes(), {"dtype": "float16", "length": 2}, "integer type"),
        (FLAT.tobytes(), {"dtype": "uint16", "separator": 100_257}, "does not fit"),
        (llm_c(20240520, 1, FLAT)[:-2], {"length": 2}, "cut off"),
        (llm_c(20240520, 1, FLAT), {"dtype": "uint32", "length": 2}, "holds uint16"),
        (llm_c(20240520, 9, FLAT), {"length": 2}, "version"),
        (b"\x93NUMPY\x01\x00\x40\x00{'descr", {"length": 2}, "cut off"),
        (parquet_bytes(), {"dtype": "uint8", "length": 2}, "is Parquet"),
    ],
    ids=range(10),
)
def test_a_bad_flat_file_or_option_is_named(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        Dataset.from_tokens(write(tmp_path / "tokens.bin", content), **options)


def test_a_separator_that_never_comes_warns(tmp_path):
    with pytest.warns(UserWarning, match="50256 is nowhere"):
        Dataset.from_tokens(write(tmp_path / "a.bin", FLAT.tobytes()), dtype="u2", separator=50256)


def test_the_commands_open_both_kinds(build, tmp_path, capsys):
    flat = write(tmp_path / "flat.bin", FLAT.tobytes())
    for number, (source, rows, tokens) in enumerate(
        [
            ([str(build())], len(ROWS), sorted(itertools.chain(*ROWS))),
            ([str(flat), "--dtype", "uint16", "--row-end", "0"], 4, sorted(FLAT)),
        ]
    ):
        assert main(["inspect", *source, "--json"]) == 0
        summary = json.loads(capsys.readouterr().out)
        assert (summary["rows"], summary["tokens"]) == (rows, len(tokens))
        packed = tmp_path / f"packed{number}"
        assert main(["pack", source[0], str(packed), *source[1:], "--length", "16"]) == 0
        assert sorted(itertools.chain(*ids(Dataset(packed)))) == tokens
        capsys.readouterr()


def test_a_gap_in_numbered_token_files_is_refused(tmp_path):
    for number in 0, 2:
        np.array([5, 0], np.uint16).tofile(tmp_path / f"d-{number:05}-of-00003.bin")
    for source in tmp_path, tmp_path / "*.bin":
        with pytest.raises(DataError, match="d-00001-of-00003.bin is missing"):
            Dataset.from_tokens(source, dtype="uint16", separator=0)
    assert len(Dataset.from_tokens(tmp_path / "d-0000[02]*", dtype="uint16", separator=0)) == 2


def test_token_files_in_partitions(build, tmp_path):
    (tmp_path / "part=3").mkdir()
    build(name="part=3/corpus")
    for data in (
        Dataset(tmp_path / "*/*.bin"),
        Dataset.from_tokens(tmp_path, dtype="uint8", length=1000),
    ):
        assert set(data["part"].to_pylist()) == {3}
