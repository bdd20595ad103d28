"""Rows that were prepared for another trainer give the right batch, or a clear error."""

import random

import pyarrow as pa
import pytest

from padwise import Collator, DataError, Dataset, Loader, Stream, infer, pad_batch
from reference import lists

pytestmark = pytest.mark.filterwarnings("error")

PACKED = {"input_ids": [[11, 12, 13, 14, 21, 22, 23]], "position_ids": [[0, 1, 2, 3, 0, 1, 2]]}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "causal"},
        {"padding_free": True},
        {"pack_rows": True},
        {"padding_side": "left", "pad_to_multiple_of": 8},
        {"return_position_ids": True},
        {"max_length": 5, "truncation": True},
        {"max_length": 5, "truncation": True, "truncation_side": "left"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:truncation left a row", "ignore:a batch has no")
def test_positions_that_restart_give_the_batch_of_their_lengths(options):
    rng, collator = random.Random(0), Collator(**options)
    for _ in range(40):
        packs = [[rng.randint(1, 3) for _ in range(rng.randint(1, 4))] for _ in range(3)]
        packs[rng.randrange(3)] += [2, 2]
        ids = [[rng.randrange(1, 50) for _ in range(sum(pack))] for pack in packs]
        positions = [[at for length in pack for at in range(length)] for pack in packs]
        expected = lists(collator({"input_ids": ids, "seq_lengths": packs}))
        rows = {"input_ids": ids, "position_ids": positions}
        for data in (rows, pa.record_batch(rows), Dataset(rows).__getitems__([0, 1, 2])):
            assert lists(collator(data)) == expected


def test_only_a_batch_with_a_restart_is_packed():
    collator = Collator()
    plain = pa.record_batch({"input_ids": [[5, 6], [7]], "position_ids": [[3, 4], [0]]})
    for _ in range(2):
        assert lists(collator(plain))["position_ids"] == [[3, 4], [0, 0]]
        assert collator(pa.record_batch(PACKED))["cu_seq_lens_q"].tolist() == [0, 4, 7]


def test_documents_start_at_the_stored_position():
    rows = {"input_ids": [[5, 6, 7]], "position_ids": [[2, 3, 2]]}
    assert lists(pad_batch(rows))["position_ids"] == [[2, 3, 2]]
    assert lists(pad_batch(rows, position_ids_start=0))["position_ids"] == [[0, 1, 0]]


def test_the_positions_of_stored_padding_are_no_restart():
    rows = {
        "input_ids": [[0, 0, 5, 6], [7, 8, 0, 0]],
        "attention_mask": [[0, 0, 1, 1], [1, 1, 0, 0]],
        "position_ids": [[1, 1, 0, 1], [0, 1, 0, 0]],
    }
    assert lists(pad_batch(rows)) == rows


@pytest.mark.parametrize("through", [lambda data: data, Dataset.to_arrow, Stream])
def test_concat_keeps_its_documents_joined(through):
    documents = Dataset({"input_ids": [[5, 6], [7, 8]], "position_ids": [[0, 1], [0, 1]]})
    blocks = through(documents.pack(4, strategy="concat"))
    batch = pad_batch(list(blocks) if isinstance(blocks, Stream) else blocks)
    assert lists(batch)["attention_mask"] == [[1, 1, 1, 1]]


def test_infer_gives_a_value_for_each_token_of_such_rows():
    data, left = (
        Dataset([PACKED, {"input_ids": [[9]], "position_ids": [[0]]}]),
        Collator(padding_side="left"),
    )
    result = infer(data, lambda batch: {"same": batch["input_ids"]}, left, per_token="same")
    assert result["same"].to_pylist() == data["input_ids"].to_pylist()


IDS = [[11, 25, 13, 40, 15, 9]]


@pytest.mark.parametrize(
    ("column", "options", "remedy"),
    [
        ({"position_ids": [[0, 1, 2, 3, 2, 3]]}, {}, "per_token"),
        ({"attention_mask": [[1, 1, 2, 2, 2, 0]]}, {}, "per_token"),
        ({"attention_mask": [[0, 1, 1, 2, 3, 3]]}, {"objective": "causal"}, "per_token"),
        ({"response_mask": [[0, 0, 0, 1, 1, 1]]}, {"objective": "causal"}, "per_token"),
        ({"cu_seqlens": [[0, 2, 6]]}, {}, "features"),
        ({"seq_lens": [[2, 4]]}, {"objective": "causal"}, "features"),
    ],
    ids=str,
)
def test_marks_that_a_model_would_misread_are_refused(column, options, remedy):
    rows, ((name, cells),) = {"input_ids": IDS, **column}, column.items()
    with pytest.raises(DataError, match=f"""roles={{'{name}': "{remedy}"}}"""):
        pad_batch(rows, **options)
    assert pad_batch(rows, roles={name: remedy}, **options)[name].tolist() == cells


def test_restarts_beside_other_ids_are_refused():
    rows = {"input_ids": [[1]], "a_input_ids": [[5, 6]], "a_position_ids": [[0, 0]]}
    with pytest.raises(DataError, match="'a_position_ids', row 0: positions restart"):
        pad_batch(rows)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_labels_that_are_shifted_already_are_refused_under_the_objective(dtype):
    rows = {"input_ids": IDS, "labels": [[*IDS[0][1:], -100]]}
    with pytest.raises(DataError, match="shifted already"):
        pad_batch(rows, objective="causal", dtype=dtype)
    assert pad_batch(rows)["labels"].tolist() == rows["labels"]
    assert pad_batch(rows, objective="causal", columns=["input_ids"])["labels"].tolist() == IDS


def test_a_loss_mask_decides_the_targets():
    rows = {"input_ids": [[11, 12, 13]], "loss_mask": [[0, 0, 1]]}
    assert lists(pad_batch(rows, objective="causal")) == {
        "input_ids": [[11, 12, 13]],
        "attention_mask": [[1, 1, 1]],
        "labels": [[-100, -100, 13]],
    }
    weighted = lists(pad_batch(rows | {"loss_mask": [[0.0, 0.5, 1.0]]}, objective="causal"))
    assert (weighted["labels"], weighted["loss_mask"]) == ([[-100, 12, 13]], [[0, 0.5, 1]])


@pytest.mark.parametrize("header", ["Text,Label", "TEXT, LABELS", "text,label"])
def test_a_label_is_found_in_any_case(header, bert, tmp_path):
    (tmp_path / "a.csv").write_text(f"{header}\ngood,1\nvery bad,0\n")
    data = Dataset(tmp_path / "a.csv").tokenize(bert, progress=False)
    assert Collator(bert)(data)["labels"].tolist() == [1, 0]


def test_an_exact_name_comes_before_one_in_another_case():
    batch = lists(pad_batch({"Input_IDs": [[5], [6, 7]], "Label": [3, 4], "label": [1, 0]}))
    assert batch == {
        "input_ids": [[5, 0], [6, 7]],
        "attention_mask": [[1, 0], [1, 1]],
        "Label": [3, 4],
        "labels": [1, 0],
    }


@pytest.mark.parametrize("kind", [Dataset, Stream])
@pytest.mark.parametrize("options", [{}, {"strategy": "concat", "separator": 102}], ids=str)
def test_rows_that_are_stored_padded_are_not_packed(kind, options, bert):
    rows = pa.table(dict(bert(["a b c", "d"], padding=True)))
    with pytest.raises(DataError, match="row 1.*tokenize without padding"):
        list(kind(rows).pack(16, **options))
    assert list(kind(rows.slice(0, 1)).pack(16, **options))


def test_rows_from_a_tokenizer_that_returned_tensors_have_no_default_length(bert):
    data = Dataset({"input_ids": [bert("a b", return_tensors="np")["input_ids"]]})
    with pytest.raises(DataError, match="return_tensors"):
        data.lengths()
    assert data.lengths("input_ids").tolist() == [1]


@pytest.mark.parametrize("kind", [Dataset, Stream])
@pytest.mark.parametrize(
    "column",
    [
        {"pixel_values": [[[0.5, 0.5]]]},
        {"image": [{"bytes": b"", "path": "a.png"}]},
        {"decoder_input_ids": [[1]]},
        {"positive_ids": [[1]]},
        {"target_labels": [[1]]},
    ],
    ids=str,
)
def test_packing_does_not_leave_out_what_a_model_needs(kind, column):
    rows = pa.table({"input_ids": IDS, **column})
    with pytest.raises(DataError, match=f"'{next(iter(column))}' cannot be packed"):
        list(Loader(kind(rows).pack(8), batch_size=1))


def test_a_numbered_mask_is_found_in_any_row():
    rows = {"input_ids": [[5, 6, 7, 8]] * 9, "attention_mask": [[1] * 4] * 8 + [[1, 1, 2, 2]]}
    with pytest.raises(DataError, match="number packed documents"):
        pad_batch(rows)


def test_one_padded_row_among_many_is_not_packed():
    masks = [[1, 1]] * 601
    masks[301] = [1, 0]
    with pytest.raises(DataError, match="row 301: holds a 0"):
        Dataset({"input_ids": [[5, 6]] * 601, "attention_mask": masks}).pack(4, strategy="concat")


@pytest.mark.parametrize("name", ["cu_seqlens", "seq_lens", "response_mask"])
def test_packing_does_not_drop_what_marks_documents_or_targets(name):
    data = Dataset({"input_ids": [[1, 2, 3, 4]], name: [[0, 1, 4]]})
    with pytest.raises(DataError, match=f"{name!r} cannot be packed"):
        data.pack(8)
    assert len(Dataset(data, columns=["input_ids"]).pack(8)) == 1


def test_blocks_do_not_switch_off_the_boundaries_of_a_joined_source():
    rows = {"input_ids": [[1, 2, 3], [4, 5]], "position_ids": [[0, 1, 2], [0, 1]]}
    data = Dataset([Dataset(rows).pack(5, strategy="concat"), PACKED])
    assert pad_batch(data, [1])["cu_seq_lens_q"].tolist() == [0, 4, 7]


def test_rows_without_boundaries_are_single_documents_beside_packs(tmp_path):
    packs = Dataset({"input_ids": [[1], [2, 3]]}).pack(3)
    plain = {"input_ids": [[4, 5], []]}
    packs.save(tmp_path / "packs", progress=False)
    for first in (packs, tmp_path / "packs"):
        data = Dataset([first, plain], columns=["input_ids"])
        assert data["seq_lengths"].to_pylist() == [packs[0]["seq_lengths"], [2], []]
    with pytest.raises(DataError, match="'seq_lengths' is missing from row 0"):
        Collator(columns=["input_ids"])([{"input_ids": [4, 5]}, packs[0]])


def test_only_lists_of_lengths_come_along_and_only_with_ids():
    counted = {"input_ids": [[1, 2], [3]], "seq_lengths": [2, 1]}
    assert Dataset(counted, columns=["input_ids"]).column_names == ["input_ids"]
    assert list(pad_batch(counted, columns=["input_ids"])) == ["input_ids", "attention_mask"]
    packs = Dataset({"text": ["a b"], "ids": [[1, 2]], "seq_lengths": [[1, 1]]})
    assert packs.select_columns("text").column_names == ["text"]
    assert packs.select_columns("ids").column_names == ["ids", "seq_lengths"]


@pytest.mark.parametrize("source", [Dataset, Stream])
@pytest.mark.parametrize(
    ("labels", "rows"), [([3] * 30, 2), ([3, 4], 32), ([0, 1] * 15, 32)], ids=str
)
def test_labels_count_as_tokens_if_they_are_a_text_of_their_own(source, labels, rows):
    data = source({"input_ids": [[1, 2]] * 64, "labels": [labels] * 64})
    assert {len(batch["labels"]) for batch in Loader(data, max_tokens=64)} == {rows}


def test_padding_that_nothing_marks_is_refused(bert):
    row = bert("a b", padding="max_length", max_length=8)
    unmasked = {"input_ids": row["input_ids"]}
    assert Collator(bert)([row])["attention_mask"].sum() == 4
    with pytest.raises(DataError, match="padding that nothing marks"):
        Collator(bert)([unmasked])
    with pytest.raises(DataError, match="'labels' is stored with padding"):
        Collator(bert)([{**bert("a"), "labels": row["input_ids"]}])
    assert Collator(bert, roles={"input_ids": "tokens"})([unmasked])["attention_mask"].all()
