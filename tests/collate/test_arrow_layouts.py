"""Arrow data as real producers lay it out, and as broken ones do."""

import mmap

import numpy as np
import pyarrow as pa
import pytest
import torch

from layouts import raw_list
from padwise import DataError, Dataset, pad_batch
from reference import lists

ROWS = [[1], [2, 3], [4], [5, 6]]
PADDED = [[1, 0], [2, 3], [4, 0], [5, 6]]


def ids(data, *indices, **options):
    return pad_batch(data, *indices, **options)["input_ids"].tolist()


def test_slices():
    sliced = pa.array(ROWS).slice(2)
    assert ids(sliced) == [[4, 0], [5, 6]]
    assert ids(sliced, padding_free=True) == [[4, 5, 6]]
    assert list(Dataset(sliced).pack(8, strategy="concat")) == [{"input_ids": [4, 5, 6]}]


def test_slices_of_structs_within_structs():
    inner = pa.StructArray.from_arrays([pa.array([[9], *ROWS]).slice(1)], ["x"]).slice(1)
    outer = pa.StructArray.from_arrays([inner], ["inner"]).slice(1)
    assert pad_batch(pa.table({"outer": outer}))["outer"]["inner"]["x"].tolist() == PADDED[2:]
    assert pad_batch(outer)["inner"]["x"].tolist() == PADDED[2:]


def test_sliced_fixed_size_lists():
    pairs = pa.FixedSizeListArray.from_arrays(pa.array(range(9)).slice(1), 2).slice(2)
    assert ids(pairs, pad_to_multiple_of=3) == [[5, 6, 0], [7, 8, 0]]


@pytest.mark.parametrize("dtype", "bhilBHILefd")
def test_every_number_type(dtype):
    column = pa.ListArray.from_arrays([0, 1, 3, 4, 6], pa.array(np.arange(1, 7, dtype=dtype)))
    assert ids(column) == PADDED
    assert Dataset(column).to_arrow()["input_ids"].chunk(0) == column


def test_bools():
    flags = pa.array([[False] * 5, [True, False], [True]]).slice(1)
    batch = pad_batch(pa.table({"x": flags}))
    assert batch["x"].dtype == torch.bool
    assert lists(batch) == {"x": [[True, False], [True, False]], "x_mask": [[1, 1], [1, 0]]}


@pytest.mark.parametrize("type", [pa.int32(), pa.null()])
def test_only_empty_rows(type):
    empty = pa.array([[], []], pa.list_(type))
    batch = pad_batch(empty)
    assert (batch["input_ids"].shape, batch["input_ids"].dtype) == ((2, 0), torch.int64)
    assert len(Dataset(empty).pack(4)) == len(Dataset(empty).pack(4, strategy="concat")) == 0


def test_empty_arrays_without_offsets():
    values = pa.array([], pa.int32())
    bare = pa.Array.from_buffers(pa.list_(pa.int32()), 0, [None, None], children=[values])
    assert ids(pa.chunked_array([bare, pa.array(ROWS, bare.type)])) == PADDED
    assert pad_batch(bare)["input_ids"].shape == (0, 0)
    assert pad_batch(pa.ListArray.from_arrays([0, 0], bare))["input_ids"].shape == (1, 0, 0)


def test_unaligned_buffers():
    def unaligned(values):
        return pa.py_buffer(b"\0" + values.tobytes()).slice(1)

    values = pa.Array.from_buffers(pa.int64(), 6, [None, unaligned(np.arange(1, 7))])
    buffers = [None, unaligned(np.int32([0, 1, 3, 4, 6]))]
    assert ids(pa.Array.from_buffers(pa.list_(pa.int64()), 4, buffers, children=[values])) == PADDED


def test_bytes_under_nulls_never_appear():
    values = pa.array(np.array([1, 99, 99, 2, 99]), mask=np.array([0, 0, 0, 0, 1], bool))
    rows = pa.ListArray.from_arrays([0, 1, 3, 5], values, mask=pa.array([False, True, False]))
    assert lists(pad_batch(rows, nulls="pad", objective="causal")) == {
        "input_ids": [[1, 0], [0, 0], [2, 0]],
        "attention_mask": [[1, 0], [0, 0], [1, 0]],
        "labels": [[1, -100], [-100, -100], [2, -100]],
    }


def test_values_never_wrap():
    narrow = pa.array([[65535], [1, 2]], pa.list_(pa.uint16()))
    assert pad_batch(narrow, objective="causal")["labels"].tolist() == [[65535, -100], [1, 2]]
    with pytest.raises(DataError, match="row 0: the value 9223372036854775808 does not fit"):
        pad_batch(pa.array([[2**63]], pa.list_(pa.uint64())))
    with pytest.raises(DataError, match='row 1: .* does not fit int32; dtype="int64"'):
        pad_batch(pa.array([[1], [1] * 50 + [2**31]]), dtype="int32")


def test_columns_that_are_chunked_differently():
    table = pa.table({"input_ids": pa.chunked_array([ROWS[:1], ROWS[1:]])})
    table = table.add_column(1, "n", pa.chunked_array([[0, 1, 2], [3]]))
    batch = pad_batch(table, [3, 0, 2])
    assert (
        batch["input_ids"].tolist() == [PADDED[n] for n in batch["n"]] == [[5, 6], [1, 0], [4, 0]]
    )


def test_thousands_of_chunks():
    chunks = [pa.array([[n, n]] * (n % 3), pa.list_(pa.int32())) for n in range(6000)]
    rows = [row for chunk in chunks for row in chunk.to_pylist()]
    order = np.random.default_rng(0).permutation(len(rows))
    assert ids(pa.chunked_array(chunks), order) == [rows[index] for index in order]


def test_tables_whose_types_differ():
    types = [pa.list_(pa.uint8()), pa.large_list(pa.int64()), pa.list_view(pa.int16())]
    tables = [pa.table({"input_ids": pa.array(ROWS, type), "n": range(4)}) for type in types]
    tables += [
        pa.table({"n": [None], "input_ids": [[]]}),
        pa.table({"n": [9], "input_ids": [None]}),
    ]
    assert ids(tables, nulls="pad") == PADDED * 3 + [[0, 0]] * 2
    assert Dataset(tables).to_arrow()["input_ids"].to_pylist() == ROWS * 3 + [[], None]


def test_integers_are_not_rounded_to_join_floats():
    mixed = Dataset([pa.table({"x": [[1.0]]}), pa.table({"x": [[2**53 + 1]]})])
    with pytest.raises(DataError, match="'x', row 1: .*does not fit float64"):
        mixed.to_arrow()


def test_more_values_than_int32_can_count():
    count = 2**31 + 8
    # Pages that are never touched take no memory.
    values = np.frombuffer(mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE), np.uint8)
    values[-8:] = range(1, 9)
    large = pa.LargeListArray.from_arrays([0, 2**31, 2**31 + 3, count], pa.array(values))
    assert ids(large, [2, 1]) == [[4, 5, 6, 7, 8], [1, 2, 3, 0, 0]]
    half = pa.ListArray.from_arrays([0, 2**30, 2**30 + 8], pa.array(values[2**30 :]))
    chunked = Dataset(pa.chunked_array([half] * 3))
    assert chunked.lengths().sum() > 2**31
    assert ids(chunked, [5, 1]) == [list(range(1, 9))] * 2
    assert chunked.select([5]).to_arrow().to_pylist() == [{"input_ids": list(range(1, 9))}]
    with pytest.raises(DataError, match="max_bytes"):
        pad_batch(large)


class Wrapped(pa.ExtensionType):
    def __init__(self, storage):
        super().__init__(storage, "test.wrapped")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, serialized):
        return cls(storage)


def test_extension_types_at_every_level():
    def wrap(array):
        return pa.ExtensionArray.from_storage(Wrapped(array.type), array)

    column = wrap(pa.ListArray.from_arrays([0, 1, 3, 4, 6], wrap(pa.array(range(1, 7)))))
    assert ids(column) == PADDED
    struct = wrap(pa.StructArray.from_arrays([column], ["x"]))
    assert pad_batch(pa.table({"s": struct}))["s"]["x"].tolist() == PADDED
    assert Dataset(column).select([1]).to_arrow().to_pylist() == [{"input_ids": [2, 3]}]
    assert list(Dataset(column).pack(8, strategy="concat")) == [{"input_ids": [1, 2, 3, 4, 5, 6]}]


def test_encoded_columns():
    table = pa.table(
        {
            "input_ids": pa.ListArray.from_arrays(
                [0, 1, 3], pa.array([7, 8, 7]).dictionary_encode()
            ),
            "label": pa.RunEndEncodedArray.from_arrays([2, 3], [4, 5]).slice(1),
            "name": pa.array(["a", "b"]).dictionary_encode(),
            "note": pa.array(["short", "longer than twelve bytes"], pa.string_view()),
        }
    )
    batch = lists(pad_batch(table, [1, 0]))
    assert batch["input_ids"] == [[8, 7], [7, 0]]
    assert (batch["labels"], batch["name"], batch["note"][1]) == ([5, 4], ["b", "a"], "short")
    assert Dataset(table).to_arrow().to_pylist() == table.to_pylist()


@pytest.mark.parametrize(
    "column",
    [
        pa.array([None, [[], [1.5]], None], pa.list_(pa.list_view(pa.float32()), 2)),
        pa.array([[("a", None), ("c", None)], [("b", None)], []], pa.map_(pa.string(), pa.null())),
        pa.array([["a"], ["b" * 20, None], []], pa.large_list(pa.string_view())),
        pa.RunEndEncodedArray.from_arrays([1, 3], ["a", "b"]),
    ],
    ids=lambda column: str(column.type),
)
def test_odd_types_are_copied_exactly(column):
    table = pa.table({"x": column}).slice(1)
    assert Dataset(table).select([1, 0]).to_arrow().to_pylist() == table.to_pylist()[::-1]


def test_a_tensor_stored_in_another_order_is_not_reshaped():
    turned = np.arange(6.0).reshape(1, 2, 3).transpose(0, 2, 1)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(turned)
    assert pad_batch(pa.table({"x": column}))["x"].shape == (1, 6)


@pytest.mark.parametrize("offsets", [[0, 1, 1000, 3], [0, 1, -5, 3], [0, 2, 1, 3]])
def test_offsets_out_of_bounds(offsets):
    numbers = Dataset(raw_list(offsets, [1, 2, 3]))
    words = Dataset(pa.table({"x": [[1]] * 3, "words": raw_list(offsets, ["a", "b", "c"])}))
    uses = [pad_batch, Dataset.lengths, Dataset.to_arrow, lambda d: d[1], lambda d: d.pack(4)]
    for use in uses:
        with pytest.raises(DataError, match="'input_ids', row 1: .*corrupt"):
            use(numbers)
    for use in [pad_batch, Dataset.to_arrow, lambda d: d[1]]:
        with pytest.raises(DataError, match="'words', row 1: .*corrupt"):
            use(words)


def test_offsets_past_the_end():
    with pytest.raises(DataError, match="corrupt"):
        pad_batch(raw_list([0, 1, 1000], [1, 2, 3]))


def test_list_views_that_describe_too_much():
    nested = pa.array([1], pa.int8())
    for _ in range(6):
        nested = pa.ListViewArray.from_arrays([0] * 1000, [len(nested)] * 1000, nested)
    with pytest.raises(DataError, match="max_bytes"):
        pad_batch(nested)


def test_a_reader_whose_batches_are_not_of_its_schema():
    narrow = pa.record_batch({"input_ids": pa.array(ROWS, pa.list_(pa.int8()))})
    claimed = pa.schema({"input_ids": pa.list_(pa.int64())})
    assert ids(pa.RecordBatchReader.from_batches(claimed, [narrow])) == PADDED


@pytest.mark.parametrize("method", ["__arrow_c_array__", "__arrow_c_stream__"])
def test_any_producer_of_the_c_interface(method):
    export = getattr(pa.record_batch({"input_ids": ROWS}), method)
    producer = type("Producer", (), {method: lambda self, requested_schema=None: export()})()
    assert ids(producer) == PADDED


def test_polars():
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"input_ids": [[9], *ROWS], "name": list("zabcd")}).slice(1)
    frame = frame.with_columns(kind=polars.col("name").cast(polars.Categorical))
    batch = lists(pad_batch(frame))
    assert (batch["input_ids"], batch["name"], batch["kind"]) == (PADDED, *[list("abcd")] * 2)
    assert ids(frame["input_ids"]) == ids({"input_ids": frame["input_ids"]}) == PADDED
    assert polars.DataFrame(Dataset(frame).select([1]))["input_ids"].to_list() == [[2, 3]]


def test_pandas():
    pandas = pytest.importorskip("pandas")
    columns = {
        "input_ids": list(map(np.array, ROWS)),
        "score": [0.5, np.nan, 1, 2],
        "s": list("abcd"),
    }
    frame = pandas.DataFrame(columns, index=[7, 5, 3, 8])
    backed = pa.Table.from_pandas(frame.drop(columns="score")).to_pandas(
        types_mapper=pandas.ArrowDtype
    )
    named = pa.Table.from_pandas(frame.rename_axis("key").fillna(0))
    for data in (frame, backed, named):
        batch = pad_batch(data)
        assert (batch["input_ids"].tolist(), batch["s"]) == (PADDED, list("abcd"))
        assert batch.keys() - {"score", "key"} == {"input_ids", "attention_mask", "s"}
        assert ("key" in batch) == (data is named)
    assert pad_batch(Dataset(frame))["score"][1].isnan()
    holes = pandas.DataFrame({"input_ids": [[1], np.nan], "s": ["a", np.nan]}, dtype=object)
    assert lists(pad_batch(holes, nulls="pad"))["s"] == ["a", None]
    with pytest.raises(DataError, match="same name"):
        pad_batch(pandas.concat([frame, frame], axis=1))


def test_duckdb():
    duckdb = pytest.importorskip("duckdb")
    query = "select range(1, n) as input_ids, {'x': [n]} as s from range(2, 4) t(n)"
    for setting in ("false", "true"):
        connection = duckdb.connect(config={"arrow_output_version": "1.4"})
        connection.sql(f"set arrow_output_list_view = {setting}")
        batch = lists(pad_batch(connection.sql(query)))
        assert (batch["input_ids"], batch["s"]["x"]) == ([[1, 0], [1, 2]], [[2], [3]])


def test_the_remedy_for_a_mask_that_overflows_works():
    rows = {"input_ids": [[5]], "attention_mask": [[2**31]]}
    options = {"roles": {"attention_mask": "per_token"}}
    with pytest.raises(DataError, match='does not fit int32.* mask_dtype="int64"'):
        pad_batch(rows, mask_dtype="int32", **options)
    assert pad_batch(rows, mask_dtype="int64", **options)["attention_mask"].tolist() == [[2**31]]
