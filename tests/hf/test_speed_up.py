"""Real trainers must give the same losses with and without `speed_up`."""

import collections
import copy
import inspect
import pickle
import weakref

import datasets
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hf_support import (
    VOCABULARY,
    assert_same_batch,
    like,
    needs_keywords,
    needs_version_5,
    preference_collator,
    sampling,
    tiny,
    token_lists,
    trl,
)
from packaging.version import Version
from transformers import DataCollatorWithPadding, Trainer, TrainingArguments

import padwise
from padwise._data.source_view import SourceView
from padwise.hf import speed_up

ROWS = 16
ARGUMENTS = {
    "max_steps": 6,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 3,
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_steps": 3,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "disable_tqdm": True,
    "report_to": [],
}


@pytest.fixture(scope="module")
def words():
    """A tokenizer as small as the models, whose words are numbers."""
    names = ["[PAD]", "[MASK]", "[EOS]", *map(str, range(3, VOCABULARY))]
    model = tokenizers.models.WordLevel({name: id for id, name in enumerate(names)}, "[PAD]")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", mask_token="[MASK]", eos_token="[EOS]"
    )


@pytest.fixture
def python_rows(monkeypatch):
    """Counts the ways in which Python rows are built."""
    counts = collections.Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    for name in ("__getitem__", "__getitems__", "__iter__"):
        count(datasets.Dataset, name)
    count(padwise.Dataset, "__iter__")
    count(SourceView, "row")
    count(SourceView, "value")
    return counts


def split(columns):
    """Both halves are views, with leftover columns."""
    rows = len(next(iter(columns.values())))
    data = datasets.Dataset.from_dict({**columns, "note": ["a"] * rows, "idx": range(rows)})
    halves = data.train_test_split(7, seed=0)
    return {"train_dataset": halves["train"], "eval_dataset": halves["test"]}


def sentences(rng):
    return ["".join(f"{id} " for id in row) for row in token_lists(rng, ROWS + 7, shortest=2)]


def classifier(words, folder, kind=Trainer, columns=None, **arguments):
    rng = np.random.default_rng(0)
    ids = token_lists(rng, ROWS + 7)
    data = {
        "input_ids": ids,
        "token_type_ids": like(rng, ids),
        "label": rng.integers(0, 2, len(ids)),
    }
    return kind(
        tiny("bert", "AutoModelForSequenceClassification"),
        TrainingArguments(folder, **ARGUMENTS | arguments),
        processing_class=words,
        **split(data | (columns or {})),
    )


def causal(words, folder, collator=None):
    return Trainer(
        tiny("gpt2", "AutoModelForCausalLM"),
        TrainingArguments(folder, **ARGUMENTS),
        collator or transformers.DataCollatorForLanguageModeling(words, mlm=False),
        **split({"input_ids": token_lists(np.random.default_rng(0), ROWS + 7, shortest=2)}),
    )


def seq2seq(words, folder):
    rng, model = np.random.default_rng(0), tiny("t5", "AutoModelForSeq2SeqLM")
    return transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(
            folder, predict_with_generate=True, generation_max_length=4, **ARGUMENTS
        ),
        transformers.DataCollatorForSeq2Seq(words, model),
        processing_class=words,
        **split({name: token_lists(rng, ROWS + 7) for name in ("input_ids", "labels")}),
    )


def sft(words, folder, names=("text",), **arguments):
    rng = np.random.default_rng(0)
    return trl().SFTTrainer(
        tiny("llama", "AutoModelForCausalLM"),
        trl().SFTConfig(folder, **ARGUMENTS | {"max_length": 20} | arguments),
        processing_class=words,
        **split({name: sentences(rng) for name in names}),
    )


def dpo(words, folder, **arguments):
    rng = np.random.default_rng(0)
    return trl().DPOTrainer(
        tiny("llama", "AutoModelForCausalLM"),
        tiny("llama", "AutoModelForCausalLM", seed=1),
        args=trl().DPOConfig(folder, max_length=18, **ARGUMENTS | arguments),
        processing_class=words,
        **split({name: sentences(rng) for name in ("prompt", "chosen", "rejected")}),
    )


TRAINERS = {
    "classifier": (classifier, {}),
    "grouped": (classifier, sampling("group_by_length")),
    "causal": (causal, {}),
    "seq2seq": (seq2seq, {}),
    "sft": (sft, {}),
    "sft packed": (sft, {"packing": True, "per_device_train_batch_size": 2}),
    "sft wrapped": (sft, {"packing": True, "packing_strategy": "wrapped"}),
    "sft padding-free": (sft, {"padding_free": True, "max_length": None, "pad_to_multiple_of": 8}),
    "sft completion-only": (sft, {"names": ("prompt", "completion")}),
    "dpo": (dpo, {}),
    "dpo precomputed": (dpo, {"precompute_ref_log_probs": True}),
}


def losses(trainer, **options):
    trainer.train(**options)
    history = trainer.state.log_history
    logged = [(it["step"], it[key]) for it in history for key in ("loss", "eval_loss") if key in it]
    assert len({loss for _, loss in logged if np.isfinite(loss)}) == len(logged) == 8
    return logged


@pytest.mark.parametrize("name", TRAINERS)
def test_the_losses_are_the_same_without_python_rows(name, words, tmp_path, python_rows):
    build, options = TRAINERS[name]
    expected = losses(build(words, tmp_path / "stock", **options))
    assert python_rows["__getitems__"]
    for resume in None, str(tmp_path / "fast" / "checkpoint-3"):
        trainer = build(words, tmp_path / "fast", **options)
        python_rows.clear()
        assert speed_up(trainer) is trainer
        assert losses(trainer, resume_from_checkpoint=resume) == expected
        assert not python_rows


def test_workers(words, tmp_path):
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    expected = losses(classifier(words, tmp_path, **options))
    fast = classifier(words, tmp_path, **options)
    fast.get_eval_dataloader()  # The trainer keeps this one, for the sake of its workers.
    assert isinstance(speed_up(fast).get_eval_dataloader().dataset, padwise.Dataset)
    assert losses(fast) == expected
    loader = fast.get_train_dataloader()
    data, collate = pickle.loads(pickle.dumps((loader.dataset, loader.collate_fn)))
    assert_same_batch(
        collate(data.__getitems__([3, 1])), loader.collate_fn(loader.dataset.__getitems__([3, 1]))
    )


def test_a_trainer_can_be_copied_and_is_freed_at_once(words, tmp_path):
    trainer = speed_up(classifier(words, tmp_path))
    copied, alive = copy.deepcopy(trainer), weakref.ref(trainer)
    del trainer
    assert alive() is None
    assert isinstance(copied.get_train_dataloader().dataset, padwise.Dataset)


def test_a_shallow_copy_loads_by_its_own_settings(words, tmp_path):
    trainer = speed_up(classifier(words, tmp_path))
    copied = copy.copy(trainer)
    copied.data_collator = DataCollatorWithPadding(words, pad_to_multiple_of=32)
    assert next(iter(copied.get_train_dataloader()))["input_ids"].shape[1] == 32


def evaluations(trainer, other):
    trainer.eval_dataset = {"a": trainer.eval_dataset, "b": trainer.train_dataset}
    results = [trainer.evaluate(it) for it in (None, "b", other, {"c": other})]
    return [{key: it[key] for key in it if key.endswith("loss")} for it in results]


@pytest.mark.parametrize(
    ("build", "names"),
    [(causal, ()), (sft, ("text",)), (dpo, ("prompt", "chosen", "rejected"))],
)
def test_datasets_that_are_evaluated_later(build, names, words, tmp_path):
    rng = np.random.default_rng(1)
    columns = {name: sentences(rng) for name in names} or {"input_ids": token_lists(rng, 23, 9, 2)}
    other = split(columns)["eval_dataset"]
    expected = evaluations(build(words, tmp_path), other)
    assert list(expected[0]) == ["eval_a_loss", "eval_b_loss"]
    assert evaluations(speed_up(build(words, tmp_path)), other) == expected


@pytest.mark.parametrize("build", [classifier, seq2seq])
def test_predict(build, words, tmp_path, python_rows):
    trainer = build(words, tmp_path)
    unlabelled = trainer.eval_dataset.select_columns(["input_ids", "note"]).with_format("torch")
    # Seq2SeqTrainer cannot predict without labels.
    for data in [trainer.train_dataset, *([unlabelled] if build is classifier else [])]:
        expected = build(words, tmp_path).predict(data)
        python_rows.clear()
        got = speed_up(trainer).predict(data)
        assert not python_rows
        np.testing.assert_array_equal(got.predictions, expected.predictions)
        np.testing.assert_array_equal(got.label_ids, expected.label_ids)


@pytest.mark.parametrize("strategy", ["group_by_length", "batch_rebalance"])
@pytest.mark.parametrize("keeps_length", [False, True])
def test_length_grouping_keeps_its_order(strategy, keeps_length, words, tmp_path, python_rows):
    def batches(change):
        trainer = classifier(
            words,
            tmp_path,
            columns={"length": np.random.default_rng(2).permutation(ROWS + 7)},
            **sampling(strategy),
            remove_unused_columns=not keeps_length,
        )
        trainer.train_dataset = trainer.train_dataset.remove_columns("note")
        trainer.eval_dataset = trainer.eval_dataset.remove_columns("note")
        python_rows.clear()
        return [*change(trainer).get_train_dataloader(), *trainer.get_eval_dataloader()]

    for expected, got in zip(batches(lambda trainer: trainer), batches(speed_up), strict=True):
        assert_same_batch(got, expected)
        assert ("length" in got) == keeps_length
    assert not python_rows


def test_masks_differ_by_epoch_and_worker(words, tmp_path):
    trainer = Trainer(
        tiny("bert", "AutoModelForMaskedLM"),
        TrainingArguments(tmp_path, use_cpu=True, dataloader_num_workers=2),
        transformers.DataCollatorForLanguageModeling(words, seed=0),
        datasets.Dataset.from_dict({"input_ids": [list(range(3, 100))] * 16}),
    )
    loader = speed_up(trainer).get_train_dataloader()
    masks = {batch["labels"].numpy().tobytes() for _ in range(2) for batch in loader}
    assert len(masks) == 4


def test_seeded_masks_do_not_start_over_with_each_loader(words, tmp_path):
    def masks():
        stock = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.5, seed=0)
        trainer = speed_up(causal(words, tmp_path, stock))
        return [next(iter(trainer.get_eval_dataloader()))["labels"].tolist() for _ in range(2)]

    first, second = masks()
    assert first != second
    assert masks() == [first, second]


@pytest.mark.parametrize(
    ("build", "owner", "name", "value"),
    [
        (classifier, "processing_class", "padding_side", "left"),
        (seq2seq, "data_collator", "label_pad_token_id", 0),
        (causal, "data_collator", "pad_to_multiple_of", 32),
        (sft, "data_collator", "padding_free", True),
        (dpo, "data_collator", "max_length", 5),
    ],
)
def test_a_change_to_a_collator_in_use_is_followed(build, owner, name, value, words, tmp_path):
    trainer = build(copy.deepcopy(words), tmp_path)
    stock, fast = trainer.get_eval_dataloader(), speed_up(trainer).get_eval_dataloader()
    setattr(getattr(trainer, owner), name, value)
    with pytest.warns(UserWarning, match="changed while in use"):
        batches = list(fast)
    for got, expected in zip(batches, stock, strict=True):
        assert_same_batch(got, expected)


@pytest.mark.parametrize(
    ("form", "name", "same", "same_from_5_22", "refused"),
    [
        ("torch", "label", [1, 0.5, True], [], [[1], [0.5], [True], [[1]]]),
        ("torch", "label_ids", [1, 0.5, [1], [0.5]], [], [True, [True], [[1]]]),
        ("numpy", "label", [0.5, [0.5]], [1, [1], [[1]]], [True, [True]]),
        ("numpy", "label_ids", [[0.5]], [[1], [[1]]], [[True]]),
    ],
)
def test_formatted_labels_are_the_same_or_refused(
    form, name, same, same_from_5_22, refused, tmp_path
):
    """The stock collator cannot read a NumPy scalar as `label_ids`, so no case has one."""
    arguments = TrainingArguments(tmp_path, use_cpu=True)
    model = tiny("bert", "AutoModelForSequenceClassification")

    def trainer_and_stock_batch(label):
        data = datasets.Dataset.from_dict({"input_ids": [[5]] * 2, name: [label] * 2})
        trainer = Trainer(model, arguments, eval_dataset=data.with_format(form))
        return trainer, next(iter(trainer.get_eval_dataloader()))

    # Before 5.22, transformers makes floats of NumPy's integers.
    if Version(transformers.__version__).release < (5, 22):
        refused = refused + same_from_5_22
    else:
        same = same + same_from_5_22
    for trainer, expected in map(trainer_and_stock_batch, same):
        assert_same_batch(next(iter(speed_up(trainer).get_eval_dataloader())), expected)
    for trainer, _ in map(trainer_and_stock_batch, refused):
        with pytest.raises(ValueError, match=rf"format \({form}, .* changes its rows"):
            speed_up(trainer).get_eval_dataloader()


def test_later_changes_to_the_trainer_are_followed(words, tmp_path):
    trainer = speed_up(speed_up(classifier(copy.deepcopy(words), tmp_path)))
    trainer.processing_class.padding_side = "left"
    trainer.eval_dataset = datasets.Dataset.from_dict({"input_ids": [[5], [6, 7]]})
    assert next(iter(trainer.get_eval_dataloader()))["input_ids"].tolist() == [[0, 5], [6, 7]]
    assert type(trainer.data_collator) is DataCollatorWithPadding


def test_a_later_dataset_that_needs_python_rows_warns_and_is_right(words, tmp_path):
    stock, fast = classifier(words, tmp_path), speed_up(classifier(words, tmp_path))
    flipped = stock.eval_dataset.with_transform(
        lambda rows: {"input_ids": [ids[::-1] for ids in rows["input_ids"]]}
    )
    for data in flipped, list(stock.eval_dataset):
        with pytest.warns(UserWarning, match="test set on the slow path"):
            got = fast.predict(data)
        np.testing.assert_array_equal(got.predictions, stock.predict(data).predictions)


def test_a_subclass_that_leaves_loading_alone(words, tmp_path):
    class Doubled(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            outputs = model(**inputs)
            return (2 * outputs.loss, outputs) if return_outputs else 2 * outputs.loss

    expected = 2 * classifier(words, tmp_path).evaluate()["eval_loss"]
    assert speed_up(classifier(words, tmp_path, Doubled)).evaluate()["eval_loss"] == expected


class OwnCollator(DataCollatorWithPadding):
    pass


class OwnDataset(datasets.Dataset):
    pass


def fixed_width(trainer):
    return DataCollatorWithPadding(trainer.processing_class, padding="max_length", max_length=5)


@pytest.mark.parametrize(
    ("attribute", "change", "error", "message"),
    [
        (
            "train_dataset",
            lambda it: it.train_dataset.with_transform(dict),
            ValueError,
            "transform",
        ),
        (
            "eval_dataset",
            lambda it: {"a": it.eval_dataset, "b": it.eval_dataset.with_transform(dict)},
            ValueError,
            "transform",
        ),
        (
            "train_dataset",
            lambda it: it.train_dataset.with_format("torch", dtype=torch.int32),
            ValueError,
            "format",
        ),
        ("train_dataset", lambda it: it.train_dataset.to_iterable_dataset(), TypeError, "Iterable"),
        ("eval_dataset", lambda it: list(it.eval_dataset), TypeError, "not list"),
        ("eval_dataset", lambda it: OwnDataset(it.eval_dataset.data), TypeError, "not OwnDataset"),
        ("data_collator", lambda it: OwnCollator(it.processing_class), TypeError, "subclass"),
        ("data_collator", fixed_width, ValueError, "exceed max_length=5"),
        (
            "data_collator",
            lambda _: preference_collator(0),
            ValueError,
            "prompt_ids",
        ),
        ("get_train_dataloader", lambda _: list, TypeError, "own get_train_dataloader"),
    ],
)
def test_a_refusal_changes_nothing(attribute, change, error, message, words, tmp_path):
    trainer = classifier(words, tmp_path)
    setattr(trainer, attribute, change(trainer))
    before = dict(vars(trainer))
    with pytest.raises(error, match=message):
        speed_up(trainer)
    assert vars(trainer).keys() == before.keys()
    assert all(getattr(trainer, name) is value for name, value in before.items())


def test_unknown_trainers_are_refused(words, tmp_path):
    class OwnOrder(Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return range(len(train_dataset))

    with pytest.raises(TypeError, match="OwnOrder, which loads data with its own _get_train_samp"):
        speed_up(classifier(words, tmp_path, OwnOrder))
    with pytest.raises(TypeError, match="needs a transformers.Trainer, not object"):
        speed_up(object())


def test_the_private_method_that_is_replaced_has_not_moved():
    names = list(inspect.signature(Trainer._get_dataloader).parameters)
    assert names[:5] == ["self", "dataset", "description", "batch_size", "sampler_fn"]


@pytest.mark.parametrize("build", [pytest.param(classifier, marks=needs_keywords), causal])
def test_a_plain_trainer_takes_a_dataset_and_a_collator(build, words, tmp_path, python_rows):
    stock = build(words, tmp_path)
    expected = losses(stock), stock.predict(stock.eval_dataset)
    stock = build(words, tmp_path)
    trainer = Trainer(
        stock.model,
        stock.args,
        padwise.Collator(words, objective="causal" if build is causal else None),
        train_dataset=padwise.Dataset(stock.train_dataset),
        eval_dataset=padwise.Dataset(stock.eval_dataset),
    )
    assert {"note", "idx"} < set(trainer.train_dataset.column_names)
    python_rows.clear()
    assert losses(trainer) == expected[0]
    predicted = trainer.predict(trainer.eval_dataset)
    np.testing.assert_array_equal(predicted.predictions, expected[1].predictions)
    assert not python_rows
    assert (tmp_path / "checkpoint-3" / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [
        ("llama", "AutoModelForCausalLM"),
        pytest.param("t5", "AutoModelForSeq2SeqLM", marks=needs_keywords),
    ],
)
def test_leftover_columns_do_not_change_the_loss(model_type, auto_class, tmp_path):
    ids = token_lists(np.random.default_rng(0), 5, shortest=2)
    needed = {"input_ids": ids, "labels": ids}
    leftovers = {"text": ["a"] * 5, "tags": [["a"]] * 5, "meta": [{"id": 1, "url": None}] * 5}
    trainer = Trainer(tiny(model_type, auto_class), TrainingArguments(tmp_path), padwise.Collator())
    plain, untidy = (trainer.evaluate(padwise.Dataset(it)) for it in (needed, needed | leftovers))
    assert untidy["eval_loss"] == plain["eval_loss"]


@needs_version_5("evaluation counts each row's first label, which packs leave out")
def test_a_plain_trainer_keeps_packed_documents_apart(tmp_path, python_rows):
    documents = padwise.Dataset({"input_ids": token_lists(np.random.default_rng(0), 9, shortest=2)})
    trainer = Trainer(
        tiny("llama", "AutoModelForCausalLM"),
        TrainingArguments(
            tmp_path,
            use_cpu=True,
            per_device_eval_batch_size=9,
            **sampling("group_by_length"),
        ),
        padwise.Collator(objective="causal"),
    )
    expected = trainer.evaluate(documents)["eval_loss"]
    assert trainer.evaluate(documents.pack(30))["eval_loss"] == pytest.approx(expected, rel=1e-5)
    python_rows.clear()
    packed = speed_up(trainer).evaluate(documents.pack(30))["eval_loss"]
    assert packed == pytest.approx(expected, rel=1e-5)
    assert not python_rows


@pytest.mark.filterwarnings("error:.*seq_lengths")
def test_a_column_that_the_collator_needs_is_kept(words, tmp_path):
    trainer = causal(words, tmp_path, padwise.Collator(words, objective="causal"))
    trainer.train_dataset = datasets.Dataset.from_dict(
        {"input_ids": [[5, 6, 7]], "seq_lengths": [[1, 2]], "idx": [0]}
    )
    (batch,) = speed_up(trainer).get_train_dataloader()
    assert batch["cu_seq_lens_q"].tolist() == [0, 1, 3]
    assert "idx" not in batch
