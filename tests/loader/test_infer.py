"""`unpad` and `infer`."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

from loading_samples import dataset, documents, threads_end
from padwise import Collator, Dataset, infer, pad_batch, unpad

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = documents(70)
DATA = dataset(70)


@pytest.mark.parametrize("features", [(), (3,), (2, 1), (0,)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float16, torch.bfloat16])
def test_unpad_keeps_the_places_of_the_mask(features, dtype):
    torch.manual_seed(0)
    values = (torch.rand(5, 4, *features) * 3).to(dtype).transpose(0, 1)
    mask = torch.tensor([[1, 1, 0, 0, 0], [0, 0, 0, 0, 0], [0, 2, 0, 1, 1], [1, 1, 1, 1, 1]])
    expected = [row[kept != 0].tolist() for row, kept in zip(values, mask, strict=True)]
    assert unpad(values, mask).to_pylist() == expected
    assert unpad(values.float().numpy(), mask.numpy() != 0).to_pylist() == expected


def test_unpad_undoes_pad_batch_and_takes_gradients():
    batch = pad_batch(DATA, padding_side="left")
    values = batch["input_ids"].float().requires_grad_()
    assert unpad(values, batch["attention_mask"]).to_pylist() == ROWS
    with pytest.raises(ValueError, match=r"\[70, 8\] do not fit a mask of shape \[70, 9\]"):
        unpad(values[:, 1:], batch["attention_mask"])


def model(batch):
    assert not torch.is_grad_enabled()
    ids = batch["input_ids"]
    return {"sum": ids.sum(1), "pair": ids.max(1).values[:, None].expand(-1, 2), "each": -ids}


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("limits", [{}, {"batch_size": 1}, {"max_tokens": 40}])
@pytest.mark.parametrize("data", [DATA.shuffle(0), DATA.pack(16)], ids=["rows", "packs"])
def test_outputs_come_back_in_order(data, limits, saved, tmp_path):
    path = tmp_path / "saved" if saved else None
    result = infer(data, model, per_token=["each"], path=path, progress=False, **limits)
    assert list(result) == [
        row | {"sum": sum(ids), "pair": [max(ids)] * 2, "each": [-it for it in ids]}
        for row, ids in zip(data, data["input_ids"].to_pylist(), strict=True)
    ]
    assert result.schema.field("pair").type == pa.list_(pa.int64(), 2)
    assert list(pickle.loads(pickle.dumps(result))) == list(result)
    assert [each.name for each in tmp_path.iterdir()] == ["saved"] * saved
    assert not saved or list(Dataset(path)) == list(result)


def test_the_longest_come_first_within_the_budget():
    shapes = []

    def record(batch):
        shapes.append(batch["input_ids"].shape)
        return {"first": batch["input_ids"][:, 0]}

    infer(DATA, record, max_tokens=40, progress=False)
    assert [width for _, width in shapes] == sorted((width for _, width in shapes), reverse=True)
    assert 35 < max(rows * width for rows, width in shapes) <= 40


def by_hand(rows):
    return dict(pad_batch([dict(row) for row in rows]))


@pytest.mark.parametrize(
    ("collate_fn", "kept"),
    [
        (Collator(padding_side="left", pad_to_multiple_of=8), 9),
        (Collator(padding_side="left", mask_names={"input_ids": None}, pad_to_multiple_of=8), 9),
        (Collator(mask_names={"input_ids": "real"}), 9),
        (Collator(max_length=4, truncation=True), 4),
        (Collator(max_length=5, truncation=True, pad_to_multiple_of=8, padding_free=True), 5),
        (Collator(return_tensors="np"), 9),
        (by_hand, 9),
    ],
)
def test_outputs_for_each_token_under_any_padding(collate_fn, kept):
    def function(batch):
        batch.pop("attention_mask", None)
        return {"out": batch["input_ids"][..., None]}

    result = infer(DATA, function, collate_fn, batch_size=9, per_token="out", progress=False)
    assert result["out"].to_pylist() == [[[token] for token in row[:kept]] for row in ROWS]


def test_a_function_may_fill_the_same_tensor_again():
    out = torch.zeros(10, dtype=torch.int64)
    result = infer(
        DATA, lambda it: {"out": out.copy_(it["input_ids"][:, 0])}, batch_size=10, progress=False
    )
    assert result["out"].to_pylist() == [row[0] for row in ROWS]


def test_no_rows():
    assert len(infer(DATA.select([]), model, progress=False)) == 0


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda it: it["input_ids"], {}, "must return a mapping"),
        (lambda it: {"out": it["input_ids"]}, {}, "name it in per_token"),
        (lambda it: {"loss": it["input_ids"].sum()}, {}, "'loss'.*one number"),
        (lambda it: {"out": it["input_ids"][1:, 0]}, {}, "31 rows, but the batch has 32"),
        (lambda it: {"input_ids": it["input_ids"][:, 0]}, {}, "another name"),
        (model, {"per_token": ["other"]}, "per_token names 'other'"),
        (model, {"per_token": ["sum"]}, "'sum'.*do not fit"),
        (model, {"collate_fn": Collator(pack_rows=True)}, "pack_rows"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing(function, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        infer(DATA, function, path=tmp_path / "saved", progress=False, **options)
    assert not list(tmp_path.iterdir())
    threads_end()


def test_a_taken_path_is_refused_before_the_work(tmp_path):
    DATA.save(tmp_path / "saved", progress=False)
    with pytest.raises(FileExistsError):
        infer(DATA, lambda _: pytest.fail("it ran"), path=tmp_path / "saved")


@pytest.mark.slow
def test_the_embeddings_of_sentence_transformers(texts):
    library = pytest.importorskip("sentence_transformers")
    encoder = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    data = Dataset({"text": texts[:40]}).tokenize(
        encoder.tokenizer, max_length=encoder.max_seq_length, progress=False
    )

    def embed(batch):
        return {"embedding": encoder(batch)["sentence_embedding"]}

    result = infer(data, embed, Collator(encoder.tokenizer), max_tokens=1024, progress=False)
    np.testing.assert_allclose(
        result["embedding"].to_pylist(), encoder.encode(texts[:40]), atol=1e-5
    )


TRANSLATIONS = Dataset({"input_ids": [[5, 6, 7], [8]], "labels": [[1], [2, 3]]})


def both_sides(batch):
    return {"source": batch["input_ids"], "target": batch["labels"]}


def test_an_output_that_two_columns_could_own_needs_its_mask_named():
    fixed = Collator(padding="max_length", max_length=4)
    with pytest.raises(ValueError, match="'target' may have.*{'target': 'labels'}"):
        infer(TRANSLATIONS, both_sides, fixed, per_token="target", progress=False)
    masks = {"source": "attention_mask", "target": "labels"}
    result = infer(TRANSLATIONS, both_sides, fixed, per_token=masks, progress=False)
    assert result["source"].to_pylist() == TRANSLATIONS["input_ids"].to_pylist()
    assert result["target"].to_pylist() == TRANSLATIONS["labels"].to_pylist()
    with pytest.raises(ValueError, match="names the mask 'absent'"):
        infer(TRANSLATIONS, both_sides, fixed, per_token={"target": "absent"}, progress=False)


@pytest.mark.parametrize("labels", [[[1], [2]], [[1, 2, 3], [4]]], ids=["other width", "alike"])
def test_an_output_that_only_the_ids_can_own(labels):
    data = TRANSLATIONS.remove_columns("labels").add_column("labels", labels)
    same = lambda batch: {"same": batch["input_ids"]}  # noqa: E731
    result = infer(data, same, batch_size=1, per_token="same", progress=False)
    assert result["same"].to_pylist() == data["input_ids"].to_pylist()


def test_a_budget_counts_every_token_column():
    sizes = []

    def measure(batch):
        sizes.append(batch["a"].numel() + batch["b"].numel())
        return {"first": batch["a"][:, 0]}

    infer(Dataset({"a": [[1]] * 9, "b": [[2] * 9] * 9}), measure, max_tokens=30, progress=False)
    assert sizes == [30, 30, 30]


def real_ids(batch):
    return unpad(batch["input_ids"], batch["attention_mask"]).to_pylist()


#: How a function makes an output of the rows of a batch, and what one row must then hold.
OUTPUTS = {
    "strings": (lambda rows: list(map(str, rows)), str),
    "an array of strings": (lambda rows: np.array(list(map(str, rows))), str),
    "lists": (lambda rows: [row[3:] for row in rows], lambda row: row[3:]),
    "tensors": (lambda rows: [torch.tensor(row[3:]) for row in rows], lambda row: row[3:]),
    "matrices": (
        lambda rows: tuple(torch.ones(len(row), 2) for row in rows),
        lambda row: [[1, 1]] * len(row),
    ),
    "single numbers": (lambda rows: [torch.tensor(len(row)) for row in rows], len),
    "lists of strings": (
        lambda rows: [["x"] * (len(row) // 4) for row in rows],
        lambda row: ["x"] * (len(row) // 4),
    ),
    "late values": (
        lambda rows: ["x" if len(row) < 3 else None for row in rows],
        lambda row: "x" if len(row) < 3 else None,
    ),
    "dicts": (lambda rows: [{"n": len(row)} for row in rows], lambda row: {"n": len(row)}),
    "Arrow": (lambda rows: pa.chunked_array([rows[:1], rows[1:]], pa.list_(pa.int32())), list),
}


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_outputs_that_are_no_tensors(kind, saved, tmp_path):
    make, expected = OUTPUTS[kind]
    path = tmp_path / "saved" if saved else None
    result = infer(
        DATA, lambda batch: {"out": make(real_ids(batch))}, batch_size=9, path=path, progress=False
    )
    assert result["out"].to_pylist() == list(map(expected, ROWS))
    assert kind != "tensors" or result.schema.field("out").type.value_type == pa.int64()


@pytest.mark.parametrize("features", [(), (2,)])
@pytest.mark.parametrize("saved", [False, True])
def test_tensors_whose_width_varies_give_lists(saved, features, tmp_path):
    given = {}

    def generate(batch):
        ids = batch["input_ids"]
        out = torch.cat([ids, ids[:, :1]], 1)
        out = out[..., None].expand(-1, -1, *features) if features else out
        given.update(zip(map(tuple, real_ids(batch)), out.tolist(), strict=True))
        return {"out": out}

    path = tmp_path / "saved" if saved else None
    result = infer(DATA, generate, batch_size=9, path=path, progress=False)
    assert result["out"].to_pylist() == [given[tuple(row)] for row in ROWS]
    assert list(pickle.loads(pickle.dumps(result))) == list(result)
    assert features or pad_batch(result)["out"].shape == (70, 10)
    with pytest.raises(ValueError, match="leave it out of per_token"):
        infer(DATA, generate, per_token="out", progress=False)


def test_padding_can_be_kept_but_kinds_cannot_change():
    kept = infer(DATA, lambda batch: {"out": list(batch["input_ids"])}, progress=False)
    assert [row["out"][: len(row["input_ids"])] for row in kept] == ROWS
    kinds = iter([["a"], [1]])
    with pytest.raises(ValueError, match="'out' had rows of string, and now of int64"):
        infer(DATA, lambda batch: {"out": next(kinds)}, batch_size=1, progress=False)
