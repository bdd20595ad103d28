"""Other releases of `transformers`, TRL and `datasets` give the stock batches, or are refused."""

import contextlib

import datasets
import numpy as np
import pytest
import transformers
from hf_support import assert_same_batch, preference_collator, sft_collator, tiny, with_cache_off

import padwise
from padwise._util import optional
from padwise.hf import convert

IDS = [[3, 4, 5], [6]]


@pytest.fixture
def pretend(monkeypatch):
    return lambda version: monkeypatch.setattr(
        optional, "installed_version", lambda library: version
    )


def test_releases_before_the_oldest_are_refused(pretend, bert, tmp_path):
    model = tiny("bert", "AutoModelForMaskedLM")
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path))
    iterable = datasets.Dataset.from_dict({"input_ids": IDS}).to_iterable_dataset()
    pretend("2.21.0.dev0")
    for function, argument, needed in [
        (convert, transformers.DataCollatorWithPadding(bert), "transformers.*4.57"),
        (padwise.hf.speed_up, trainer, "transformers.*4.57"),
        (padwise.hf.skip_padding, model, "transformers.*4.57"),
        (padwise.Stream, iterable, "datasets.*3.2"),
    ]:
        with pytest.raises(TypeError, match=f"not been matched with {needed} or later"):
            function(argument)


def quirks(bert):
    """What releases of `transformers` collate in different ways, and the first that we match."""
    tagging = transformers.DataCollatorForTokenClassification(bert, return_tensors="np")
    default = transformers.default_data_collator
    return [
        (tagging, [{"input_ids": [3], "labels": [1], "weight": 0.5}], "5.16"),
        (tagging, [{"input_ids": [3], "label": [1]}], "5.16"),
        (default, [{"input_ids": [3], "label": np.int64(1)}], "5.22"),
        (default, [{"input_ids": [3], "label_ids": np.array([1, 0])}], "5.22"),
        (
            transformers.DataCollatorWithFlattening(),
            [{"input_ids": it} for it in [[3], []]],
            "5.24",
        ),
    ]


def test_what_this_release_collates_is_the_same_or_refused(bert):
    for stock, rows, since in quirks(bert):
        if optional.is_older_than("transformers", since):
            with pytest.raises(padwise.DataError, match=f"before transformers {since}"):
                convert(stock)(rows)
        else:
            is_packed = isinstance(stock, transformers.DataCollatorWithFlattening)
            expected = with_cache_off(stock(rows)) if is_packed else stock(rows)
            assert_same_batch(convert(stock)(rows), expected)


def test_what_the_oldest_release_collates_differently_is_refused(pretend, bert):
    pretend("4.57.1")
    for stock, rows, since in quirks(bert):
        with pytest.raises(padwise.DataError, match=f"before transformers {since}"):
            convert(stock)(rows)


def change_batches(monkeypatch, stock, change):
    """As another release would, under the same options."""
    original = type(stock).torch_call
    monkeypatch.setattr(type(stock), "torch_call", lambda it, rows: change(original, it, rows))


def test_a_trl_that_builds_other_labels_is_refused(monkeypatch):
    def ignoring_padding(original, stock, rows):
        batch = original(stock, rows)
        batch["labels"][:, 1] = -100
        return batch

    stock = sft_collator(0, padding_free=True)
    change_batches(monkeypatch, stock, ignoring_padding)
    with pytest.raises(TypeError, match=r"TRL [\d.]+ builds other \['labels'\]"):
        convert(stock)


def test_a_trl_that_differs_for_one_column_is_refused_for_that_alone(monkeypatch):
    def without_boundaries(original, stock, rows):
        return original(stock, [{k: v for k, v in it.items() if k != "seq_lengths"} for it in rows])

    stock, rows = sft_collator(0), [{"input_ids": ids} for ids in IDS]
    change_batches(monkeypatch, stock, without_boundaries)
    converted = convert(stock)
    assert_same_batch(converted(rows), stock(rows))
    with pytest.raises(padwise.DataError, match="'seq_lengths', this release of TRL"):
        converted(padwise.Dataset({"input_ids": IDS}).pack(4))


def test_a_trl_with_other_columns_or_fewer_options_is_refused(monkeypatch):
    stock = preference_collator(0)
    change_batches(monkeypatch, stock, lambda original, stock, rows: rows[0]["prompt_input_ids"])
    with pytest.raises(TypeError, match="builds other"):
        convert(stock)
    monkeypatch.delattr(type(stock), "max_length")
    del stock.max_length
    with pytest.raises(TypeError, match="lacks the option 'max_length'; upgrade trl"):
        convert(stock)


@pytest.mark.parametrize(
    ("versions", "leaks"),
    [
        ({"transformers": "4.57.1", "torch": "2.5.1+cpu"}, True),
        ({"transformers": "4.53.0", "torch": "2.10.0"}, True),
        ({"transformers": "4.57.1", "torch": "2.6.0"}, False),
        ({"transformers": "5.0.0", "torch": "2.5.1"}, False),
    ],
)
def test_packs_that_would_leak_are_refused(versions, leaks, monkeypatch):
    packs = padwise.Dataset({"input_ids": IDS}).pack(4)
    padwise.Collator()(packs)  # The refusal must not depend on whether the recipe is new.
    monkeypatch.setattr(optional, "installed_version", versions.get)
    assert "attention_mask" in padwise.Collator()({"input_ids": IDS})
    with pytest.raises(padwise.DataError, match="attend") if leaks else contextlib.nullcontext():
        assert padwise.Collator()(packs)["use_cache"] is False
