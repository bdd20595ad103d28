import itertools
import json
import pickle
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import reference
from layouts import random_table
from padwise import Collator, DataError, Dataset, mix, pad_batch
from reference import lists

SEPARATOR = 120


def documents_in(packs):
    """Each document of each pack, as a tuple of (id, label, completion) tokens."""
    found = []
    for pack in packs:
        tokens = list(zip(pack["input_ids"], pack["labels"], pack["completion_mask"], strict=True))
        assert sum(pack["seq_lengths"]) == len(tokens)
        bounds = np.cumsum([0, *pack["seq_lengths"]])
        found.append([tokens[start:end] for start, end in itertools.pairwise(bounds)])
    return found


def random_case(rng):
    """A view, its documents as packing should see them, and the separator."""
    rows = []
    for _ in range(rng.randint(1, 25)):
        length = rng.choice([0, rng.randint(1, 6), rng.randint(1, 30)])
        choices = {"input_ids": range(90), "labels": [-100, 1, 2], "completion_mask": [0, 1]}
        rows.append({name: rng.choices(values, k=length) for name, values in choices.items()})
        if rng.random() < 0.5:
            rows[-1]["labels"][-1:] = rows[-1]["input_ids"][-1:]
    indices = rng.choices(range(len(rows)), k=len(rows))
    documents = [list(zip(*rows[index].values(), strict=True)) for index in indices]
    separator = rng.choice([None, SEPARATOR])
    for document in filter(None, documents) if separator else []:
        id, label, completion = document[-1]
        document.append((separator, separator if label == id else -100, completion))
    return Dataset(random_table(rng, rows)).select(indices), documents, separator


def check_report_and_views(rng, packed, documents, length):
    packs = packed.to_arrow().to_pylist()
    kept, tokens = sum(len(pack["input_ids"]) for pack in packs), sum(map(len, documents))
    report = packed.report
    assert (report.rows_in, report.rows_out) == (len(documents), len(packs))
    assert (report.tokens_in, report.tokens_dropped) == (tokens, tokens - kept)
    assert report.fill == (kept / (len(packs) * length) if packs else 0)
    if not packs:
        return
    indices = rng.choices(range(len(packs)), k=4)
    view, chosen = pickle.loads(pickle.dumps(packed.select(indices))), [packs[n] for n in indices]
    assert [view[n] for n in range(4)] == chosen
    assert view.lengths().tolist() == [len(pack["input_ids"]) for pack in chosen]
    options = {"objective": "causal", "padding_free": rng.random() < 0.3, "truncation": True}
    options |= {"max_length": rng.randint(1, 20), "truncation_side": rng.choice(["left", "right"])}
    batch = Collator(**options)(view.__getitems__(range(4)))
    assert lists(batch) == reference.collate(chosen, **options)


@pytest.mark.filterwarnings("ignore:truncation left a row")
@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
@pytest.mark.slow
def test_best_fit_against_the_reference(overflow):
    for seed in range(100):
        rng = random.Random(seed)
        (data, documents, separator), length = random_case(rng), rng.randint(1, 24)
        packed = data.pack(length, overflow=overflow, separator=separator, seed=seed)
        packs, expected = documents_in(packed), reference.pieces(documents, length, overflow)
        assert sorted(piece for pack in packs for piece in pack) == sorted(expected)
        assert all(sum(map(len, pack)) <= length for pack in packs)
        assert len(packs) <= reference.best_fit_decreasing(map(len, expected), length)
        check_report_and_views(rng, packed, documents, length)


@pytest.mark.filterwarnings("ignore:truncation left a row")
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.slow
def test_concat_against_the_reference(drop_last):
    for seed in range(100):
        rng = random.Random(seed)
        (data, documents, separator), length = random_case(rng), rng.randint(1, 24)
        options = {"strategy": "concat", "separator": separator, "drop_last": drop_last}
        packed = data.pack(length, boundaries=True, **options)
        assert documents_in(packed) == reference.concat(documents, length, drop_last)
        check_report_and_views(rng, packed, documents, length)
        check_report_and_views(rng, data.pack(length, **options), documents, length)


def test_concat_has_one_remainder():
    chunks = pa.chunked_array([[[1], [2, 3, 4, 5, 6]], [[], [7]], [[8, 9, 10]]])
    packed = Dataset(chunks).pack(4, strategy="concat")
    assert list(packed) == [{"input_ids": ids} for ids in ([1, 2, 3, 4], [5, 6, 7, 8], [9, 10])]


def test_overflow():
    data = Dataset({"input_ids": [[1, 2, 3, 4, 5, 6]]})
    assert sorted(row["input_ids"] for row in data.pack(4, overflow="split")) == [
        [1, 2, 3, 4],
        [5, 6],
    ]
    assert data.pack(4, overflow="truncate").report.tokens_dropped == 2
    assert data.pack(4, overflow="drop").report.tokens_dropped == 6
    with pytest.raises(DataError, match="'input_ids', row 0: .*overflow="):
        data.pack(4)


def test_as_good_as_a_naive_best_fit_at_every_length():
    threes = Dataset({"input_ids": [[1] * 3] * 6})
    assert (len(threes.pack(8)), len(threes.pack(9))) == (3, 2)
    rng = random.Random(0)
    for length in range(1, 71):
        lengths = [rng.randint(1, length) for _ in range(60)]
        packed = Dataset({"input_ids": [[1] * each for each in lengths]}).pack(length)
        assert len(packed) <= reference.best_fit_decreasing(lengths, length)


def test_the_seed_decides_who_meets_and_in_what_order():
    data = Dataset({"input_ids": [[n] * (1 + n % 13) for n in range(2000)]})
    packs = [[tuple(row["input_ids"]) for row in data.pack(16, seed=seed)] for seed in (0, 0, 1)]
    assert packs[0] == packs[1]
    assert len(set(packs[0]) & set(packs[2])) < len(packs[0]) / 10
    longest = [max(Counter(pack).values()) for pack in packs[0]]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.1


def test_what_each_column_holds_at_a_separator():
    columns = {
        "input_ids": pa.array([[5, 6]], pa.list_(pa.uint8())),
        "attention_mask": [[1, 1]],
        "special_tokens_mask": [[0, 0]],
        "token_type_ids": [[0, 1]],
        "position_ids": [[0, 1]],
        "offset_mapping": [[[0, 1], [2, 3]]],
        "ner_labels": pa.array([[1, 2]], pa.list_(pa.uint8())),
        "weight": [[0.5, 0.25]],
    }
    (pack,) = Dataset(pa.table(columns)).pack(4, separator=300)
    assert {name: values[-1] for name, values in pack.items()} == {
        "input_ids": 300,
        "attention_mask": 1,
        "special_tokens_mask": 1,
        "token_type_ids": 1,
        "position_ids": 2,
        "offset_mapping": [0, 0],
        "ner_labels": -100,
        "weight": 0.25,
        "seq_lengths": 3,
    }


def test_separators_in_columns_of_unusual_names_and_types():
    ids = pa.ListArray.from_arrays([0, 2], pa.array(np.float16([1, 2])))
    (pack,) = Dataset({"input_ids": ids, "labels": [[1.0, 2.0]]}).pack(4, separator=50257)
    assert pack["input_ids"] == pack["labels"] == [1, 2, 50257]
    (pack,) = Dataset({"ids": [[1, 2]], "position_ids": [[0, 1]]}).pack(4, separator=9)
    assert pack["position_ids"] == [0, 1, 2]


def test_boundaries_are_never_lost_in_silence():
    batch = pad_batch(Dataset({"input_ids": [[1], [2]]}).pack(4), columns=["input_ids"])
    assert batch["cu_seq_lens_q"].tolist() == [0, 1, 2]
    packed_before = Dataset({"input_ids": [[1, 2, 3, 4]], "position_ids": [[0, 1, 0, 1]]})
    with pytest.raises(DataError, match="row 0: positions restart"):
        pad_batch(packed_before.pack(8))


def test_other_columns_are_left_out_with_one_warning():
    data = Dataset({"input_ids": [[1, 2]], "label": [0], "text": ["a"], "other": [[1]]})
    with pytest.warns(UserWarning, match="'label', 'text', 'other'") as caught:
        assert data.pack(4).column_names == ["input_ids", "seq_lengths"]
    assert len(caught) == 1


def test_packing_copies_no_tokens():
    values = np.arange(1, 7)
    packed = Dataset(pa.ListArray.from_arrays([0, 4, 6], values)).pack(6)
    values += 10
    assert pad_batch(packed)["input_ids"].tolist() == [[11, 12, 13, 14, 15, 16]]


def test_saved_packs_collate_as_the_view_does(tmp_path):
    data = Dataset({"input_ids": [[n] * (1 + n % 5) for n in range(40)]})
    packed = data.pack(8, separator=99).shuffle(0).shard(2, 1)
    packed.save(tmp_path / "packs", progress=False)
    saved = Dataset(tmp_path / "packs")
    assert lists(pad_batch(saved, objective="causal")) == lists(
        pad_batch(packed, objective="causal")
    )
    for again in (saved, packed):
        with pytest.raises(ValueError, match="packed already"):
            again.pack(16)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"input_ids": [[1], None]}, "'input_ids', row 1: found a null"),
        ({"input_ids": [[1], [2]], "labels": [[1], [2, 3]]}, "'labels', row 1: its length"),
        ({"input_ids": [[1], [2]], "attention_mask": [[], [1]]}, "'attention_mask', row 0"),
        ({"input_ids": [[[1]]]}, "nested"),
        ({"text": ["a"]}, "tokenize"),
    ],
)
def test_what_cannot_be_packed(columns, message):
    with pytest.raises(DataError, match=message):
        Dataset(columns).pack(4)


@pytest.mark.parametrize(
    "options", [{"length": 0}, {"strategy": "first_fit"}, {"overflow": "wrap"}, {"separator": -1}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Dataset({"input_ids": [[1]]}).pack(**{"length": 4, **options})


@pytest.mark.parametrize(("name", "most"), [("wikipedia", 8_138_483), ("squad", 40_631)])
def test_published_histograms(public_data, name, most):
    histograms = json.loads((public_data / "length-histograms.json").read_text())
    (histogram,) = (value for key, value in histograms.items() if key.startswith(name))
    lengths = np.repeat(np.arange(1, len(histogram["counts"]) + 1), histogram["counts"])
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    tokens = pa.Array.from_buffers(pa.null(), offsets[-1], [None])
    packed = Dataset(pa.LargeListArray.from_arrays(offsets, tokens)).pack(histogram["max_length"])
    assert len(packed) <= most
    assert packed.lengths().sum() == lengths.sum()
    assert packed.lengths().max() <= histogram["max_length"]


def test_packing_random_parts_gives_new_pack_mates():
    lengths = np.random.default_rng(0).permutation(np.arange(1, 1001))
    data = Dataset({"input_ids": [[length] * length for length in lengths]})

    def mates(parts):
        return {frozenset(pack["seq_lengths"]) for pack in Dataset(parts)}

    def regrouped(seed):
        return mates([data.shuffle(seed).shard(8, part).pack(1024) for part in range(8)])

    assert mates([data.pack(1024, seed=0)]) == mates([data.pack(1024, seed=1)])
    assert len(regrouped(0) & regrouped(1)) < len(regrouped(0)) / 5


DROPPING = {"strategy": "concat", "drop_last": True}


def test_dropped_tokens_do_not_turn_up_in_the_next_source():
    first = Dataset({"input_ids": [[1, 2, 3, 4], [5, 6]]}).pack(4, **DROPPING)
    second = Dataset({"input_ids": [[11, 12, 13, 14]]}).pack(4, **DROPPING)
    for both in (Dataset([first, second]), mix([first, second], [1, 1])):
        assert sorted(both["input_ids"].to_pylist()) == [[1, 2, 3, 4], [11, 12, 13, 14]]


def test_dropped_tokens_do_not_count_in_the_last_boundaries():
    packs = Dataset({"input_ids": [[1, 2], [3, 4], [5], [6]]}).pack(4, boundaries=True, **DROPPING)
    for derived in (
        packs.add_column("number", [0]),
        packs.select_columns(["seq_lengths", "input_ids"]),
        Dataset([packs, packs]),
    ):
        assert derived["seq_lengths"].to_pylist() == [[2, 2]] * len(derived)
