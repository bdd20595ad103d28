"""`speed_up(trainer, skip_padding=True)` against the same trainer without it."""

import contextlib
import copy
import functools
import pickle
import types

import numpy as np
import pytest
import torch
import transformers
from hf_support import IS_VERSION_4, needs_version_5, trl
from skipping_support import gradient_error, model_of, places_seen
from trainer_support import (
    BATCH_SIZE,
    answers,
    arguments,
    assert_trains_alike,
    classifier,
    dpo,
    fast,
    kto,
    language_model,
    online,
    reward,
    rows,
    sentences,
    seq2seq,
    sft,
    table,
    trained,
    word_tokenizer,
)

import padwise

pytestmark = pytest.mark.filterwarnings("error:padwise")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return word_tokenizer(tmp_path_factory.mktemp("words"))


def line_of(capsys):
    (said,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("padwise")]
    return said


RUNS = {
    "classifier": (classifier, {}),
    "causal": (language_model, {}),
    "masked": (language_model, {"mlm": True}),
    "accumulated": (language_model, {"gradient_accumulation_steps": 2}),
    "seq2seq": (seq2seq, {}),
    "sft": (sft, {}),
    "sft, accumulated": (sft, {"gradient_accumulation_steps": 2, "loss_type": "dft"}),
    "sft with lora": (sft, {"lora": True}),
    "sft of a mixture": (sft, {"model_type": "mixtral"}),
    "dpo": (dpo, {}),
    "kto": (kto, {}),
    "reward": (reward, {}),
    "sft on answers to one prompt": (answers, {}),
    "sft on all of one prompt": (answers, {"targets": "all"}),
    "answers to one prompt": (answers, {"kind": transformers.Trainer}),
    "all of one prompt": (answers, {"kind": transformers.Trainer, "targets": "all"}),
}


@pytest.mark.parametrize(("build", "options"), RUNS.values(), ids=RUNS)
def test_a_run_learns_and_logs_the_same(build, options, tokenizer, tmp_path, capsys):
    if build is answers and IS_VERSION_4:
        pytest.skip("in transformers 4, nothing is shared")
    stock, changed = (build(tokenizer, tmp_path, **options) for _ in range(2))
    assert assert_trains_alike(stock, fast(changed)) < 0.5
    said = line_of(capsys)
    assert "skips padding by" in said
    assert "% padding" in said


def test_the_reference_model_of_dpo_skips_it_too(tokenizer, tmp_path):
    trainer, seen = fast(dpo(tokenizer, tmp_path)), []
    embedding = trainer.ref_model.get_input_embeddings()
    trainer.evaluate()
    embedding.register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))
    trainer.evaluate()
    assert 0 < sum(seen) < len(rows()) * 70


def test_a_model_that_was_patched_before_trl_fused_its_head(tokenizer, tmp_path):
    stock, data = sft(tokenizer, tmp_path), table(input_ids=rows())
    model = padwise.hf.skip_padding(model_of("llama"))
    changed = trl().SFTTrainer(
        model, arguments(tmp_path, trl().SFTConfig), None, data, data, tokenizer
    )
    assert assert_trains_alike(stock, fast(changed)) < 0.5


@pytest.mark.parametrize(
    ("build", "options"),
    [(classifier, {}), (language_model, {}), (seq2seq, {"predict_with_generate": True})],
)
def test_predictions_keep_their_shape_and_order(build, options, tokenizer, tmp_path):
    stock, changed = (build(tokenizer, tmp_path, **options) for _ in range(2))
    expected, got = (it.predict(it.eval_dataset) for it in (stock, fast(changed)))
    assert got.predictions.shape == expected.predictions.shape
    assert np.array_equal(got.label_ids, expected.label_ids)
    real = expected.label_ids != -100 if got.predictions.ndim == 3 else slice(None)
    assert got.predictions[real] == pytest.approx(expected.predictions[real], abs=1e-4)


class Weighted(transformers.Trainer):
    """Weighs each row of the batch by its place, and notes what it sees."""

    ignores_padding = True

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.seen = [*getattr(self, "seen", []), {name: it.tolist() for name, it in inputs.items()}]
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        scores = outputs.logits.logsumexp(-1)
        if self.ignores_padding:
            scores = scores * inputs["attention_mask"]
        loss = (scores.mean(1) * torch.arange(len(scores), device=scores.device)).mean()
        return (loss, outputs) if return_outputs else loss


def test_a_subclass_sees_the_batches_that_it_saw_before(tokenizer, tmp_path):
    stock, changed = (language_model(tokenizer, tmp_path, Weighted) for _ in range(2))
    assert assert_trains_alike(stock, fast(changed)) < 0.7
    assert changed.seen == stock.seen


def test_a_loss_of_the_trainer_that_reads_padding_never_sees_zeros(tokenizer, tmp_path, capsys):
    stock, changed = (language_model(tokenizer, tmp_path, Weighted) for _ in range(2))
    stock.ignores_padding = changed.ignores_padding = False
    assert fast(changed).evaluate()["eval_loss"] == stock.evaluate()["eval_loss"]
    assert capsys.readouterr().err.count("until a training step shows") == 1
    with pytest.warns(UserWarning, match="the trainer's loss reads") as warned:
        assert assert_trains_alike(stock, changed) == 1
    assert sum("padwise" in str(it.message) for it in warned) == 1


def test_a_copy_of_such_a_trainer_never_sees_zeros_either(tokenizer, tmp_path):
    stock, changed = (language_model(tokenizer, tmp_path, Weighted, max_steps=1) for _ in range(2))
    stock.ignores_padding = changed.ignores_padding = False
    with pytest.warns(UserWarning, match="the trainer's loss reads"):
        assert assert_trains_alike(stock, copy.deepcopy(fast(changed))) == 1


class Caching(transformers.Trainer):
    """Calls the model without gradients and then again with the same dropout, as GradCache does."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        def scores(half, seed):
            torch.manual_seed(seed)
            output = model(inputs["input_ids"][half], inputs["attention_mask"][half])
            return output.logits if output.logits.dim() == 2 else output.logits[:, 1]

        model.train()
        halves = slice(0, None, 2), slice(1, None, 2)
        with torch.no_grad():
            cached = [scores(half, seed) for seed, half in enumerate(halves)]
        for seed, half in enumerate(halves):
            (again := scores(half, seed)).sum().backward()
            torch.testing.assert_close(again, cached[seed])
        return cached[0].sum()


@pytest.mark.parametrize("build", [classifier, functools.partial(language_model, mlm=True)])
def test_the_calls_of_one_step_draw_the_same_dropout(build, tokenizer, tmp_path):
    trainer = build(tokenizer, tmp_path, Caching, max_steps=2)
    trainer.model.base_model.embeddings.dropout.p = 0.5
    with places_seen(trainer.model) as shapes:
        fast(trainer).train()
    assert shapes[0][0] == BATCH_SIZE // 2 > min(shape[0] for shape in shapes)


def test_label_smoothing(tokenizer, tmp_path):
    options = {"label_smoothing_factor": 0.1}
    stock, changed = (language_model(tokenizer, tmp_path, **options) for _ in range(2))
    assert assert_trains_alike(stock, fast(changed)) < 0.7


def test_a_later_plain_speed_up_keeps_the_masks(tokenizer, tmp_path):
    stock, changed = (language_model(tokenizer, tmp_path, mlm=True) for _ in range(2))
    assert assert_trains_alike(stock, padwise.hf.speed_up(fast(changed))) < 0.5


def test_resuming(tokenizer, tmp_path):
    trained(fast(language_model(tokenizer, tmp_path, save_strategy="steps", save_steps=2)))
    stock, resumed = (language_model(tokenizer, tmp_path) for _ in range(2))
    expected = trained(stock)[0]
    got = trained(fast(resumed), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))[0]
    assert gradient_error(got, expected) < 1e-3


def test_each_model_of_model_init_skips_it(tokenizer, tmp_path):
    usual, shapes = classifier(tokenizer, tmp_path), []

    def model_init():
        model = copy.deepcopy(usual.model)
        model.get_input_embeddings().register_forward_pre_hook(
            lambda _, it: shapes.append(it[0].shape)
        )
        return model

    trainer = transformers.Trainer(
        None, usual.args, usual.data_collator, usual.train_dataset, model_init=model_init
    )
    fast(trainer).train()
    assert shapes[-1][0] < BATCH_SIZE


@pytest.mark.parametrize("is_cross_encoder", [False, True])
def test_sentence_transformers(is_cross_encoder, tokenizer, tmp_path, capsys):
    stock, changed = (sentences(tokenizer, tmp_path, is_cross_encoder) for _ in range(2))
    assert assert_trains_alike(stock, fast(changed)) < 0.7
    assert "It leaves the loading as it is" in line_of(capsys)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_all_models_of_an_online_trainer_skip_and_it_generates_as_before(name, tokenizer, tmp_path):
    stock, changed = (online(tokenizer, tmp_path, name) for _ in range(2))
    assert assert_trains_alike(stock, fast(changed)) < 0.5
    assert changed.completions == stock.completions != []

    def places_in_frozen_models(trainer):
        places = [0, 0]
        for number, model in enumerate([trainer.ref_model, trainer.reward_funcs[0]]):

            def count(_, args, number=number):
                places[number] += args[0].numel()

            model.get_input_embeddings().register_forward_pre_hook(count)
        trainer.evaluate()
        return np.array(places)

    assert (places_in_frozen_models(changed) < 0.7 * places_in_frozen_models(stock)).all()


@pytest.mark.parametrize("loading", ["collate_fn", "stream"])
def test_loading_that_cannot_be_taken_over_is_left_alone(loading, tokenizer, tmp_path, capsys):
    def build():
        trainer = language_model(tokenizer, tmp_path, max_steps=3)
        if loading == "stream":
            trainer.train_dataset = padwise.Stream(padwise.Dataset({"input_ids": rows()}))
            trainer.data_collator = padwise.Collator(tokenizer, objective="causal")
        else:
            collator = trainer.data_collator
            trainer.data_collator = lambda rows: collator(rows)
        return trainer

    changed = build()
    with pytest.raises(TypeError, match="With skip_padding=True"):
        padwise.hf.speed_up(changed)
    assert assert_trains_alike(build(), fast(changed)) < 0.5
    assert "It leaves the loading as it is" in line_of(capsys)


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, lambda _: torch.nn.Linear(1, 1)])
def test_nothing_changes_if_the_reference_model_is_refused(wrap, tokenizer, tmp_path):
    trainer = classifier(tokenizer, tmp_path)
    trainer.ref_model = wrap(copy.deepcopy(trainer.model))
    before = dict(vars(trainer)), list(trainer.callback_handler.callbacks)
    with pytest.raises(TypeError, match="skip_padding"):
        fast(trainer)
    assert b"padwise" not in pickle.dumps(trainer.model)
    assert (vars(trainer), trainer.callback_handler.callbacks) == before


def test_a_teacher_whose_padding_is_read_without_a_gradient_keeps_it(tokenizer, tmp_path):
    class Distilling(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            with torch.no_grad():
                states = self.teacher(inputs["input_ids"], inputs["attention_mask"])[0]
            loss = (outputs.logits - states.mean(1)[:, :2]).square().mean()
            return (loss, outputs) if return_outputs else loss

    stock, changed = (classifier(tokenizer, tmp_path, Distilling) for _ in range(2))
    stock.teacher, changed.teacher = (model_of("bert", "AutoModel") for _ in range(2))
    assert assert_trains_alike(stock, fast(changed)) < 0.7


def test_blocks_without_padding_are_told_what_would_help(tokenizer, tmp_path, capsys):
    trainer = language_model(tokenizer, tmp_path)
    blocks = np.arange(5, 165).reshape(8, 20).tolist()
    trainer.train_dataset = table(input_ids=blocks, attention_mask=[[1] * 20] * 8, labels=blocks)
    trainer.data_collator = transformers.default_data_collator
    fast(trainer).train()
    said = line_of(capsys)
    assert "nothing to skip" in said
    assert "tokenize and pack" in said


@needs_version_5("nothing is shared")
@pytest.mark.parametrize("share_prefixes", [None, True])
def test_the_line_says_that_dropout_is_in_the_way(share_prefixes, tokenizer, tmp_path, capsys):
    trainer = answers(tokenizer, tmp_path, transformers.Trainer, max_steps=1)
    trainer.model = trainer.model_wrapped = model_of("gpt2")
    trainer.model.transformer.drop.p = 0.1
    padwise.hf.speed_up(trainer, skip_padding=True, share_prefixes=share_prefixes).train()
    assert ("share_prefixes=True" in line_of(capsys)) == (share_prefixes is None)


@pytest.mark.parametrize("scores_padding", [False, True])
def test_a_forward_that_train_replaces_is_checked(scores_padding, tokenizer, tmp_path, monkeypatch):
    """Liger does so. Its `forward` has a loss of its own."""

    def forward(self, input_ids, attention_mask, labels, **_):
        states = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        labels = input_ids if scores_padding else labels
        logits = self.lm_head(states)[:, :-1].transpose(1, 2)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels[:, 1:])}

    def replace_forward(model, _):
        model.forward = types.MethodType(forward, model)

    if not hasattr(transformers.trainer, "apply_liger_kernel"):
        pytest.skip("this release applies Liger when the trainer is made")
    monkeypatch.setattr(transformers.trainer, "apply_liger_kernel", replace_forward)
    stock, changed = (language_model(tokenizer, tmp_path, use_liger_kernel=True) for _ in range(2))
    with pytest.warns(match="padwise lets") if scores_padding else contextlib.nullcontext():
        assert (assert_trains_alike(stock, fast(changed)) < 0.5) != scores_padding
