"""`speed_up(trainer, skip_padding=True)` against the same trainer without it."""

import copy
import pickle

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
from hf_support import VOCABULARY, trl
from skipping_support import DEVICE, gradient_error, model_of, places_seen

import padwise

pytestmark = pytest.mark.filterwarnings("error:padwise")

BATCH_SIZE = 8


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    words = [
        "[PAD]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "[UNK]",
        *(f"w{it}" for it in range(5, VOCABULARY)),
    ]
    path = tmp_path_factory.mktemp("words") / "vocab.txt"
    path.write_text("\n".join(words))
    return transformers.BertTokenizerFast(str(path), eos_token="[SEP]", bos_token="[CLS]")


def rows(seed=0):
    rng = np.random.default_rng(seed)
    lengths = [70 if row % 4 == 0 else rng.integers(2, 9) for row in range(4 * BATCH_SIZE)]
    return [rng.integers(5, VOCABULARY, length).tolist() for length in lengths]


def table(**columns):
    return datasets.Dataset.from_dict(columns)


def arguments(folder, kind=transformers.TrainingArguments, **options):
    """SGD, because Adam would blow up the rounding of gradients that should be zero."""
    usual = {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "num_train_epochs": 1}
    usual |= {"per_device_train_batch_size": BATCH_SIZE, "per_device_eval_batch_size": BATCH_SIZE}
    usual |= {
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": DEVICE == "cpu",
    }
    return kind(str(folder), **usual | options)


def classifier(tokenizer, folder, kind=transformers.Trainer, **options):
    model = model_of("bert", "AutoModelForSequenceClassification")
    data = table(input_ids=rows(), label=[it[0] % 2 for it in rows()])
    return kind(model, arguments(folder, **options), None, data, data, tokenizer)


def language_model(tokenizer, folder, kind=transformers.Trainer, mlm=False, **options):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=mlm, mlm_probability=0.5)
    model, data = model_of("bert" if mlm else "llama"), table(input_ids=rows())
    return kind(model, arguments(folder, **options), collator, data, data)


def seq2seq(tokenizer, folder, **options):
    model, data = model_of("t5"), table(input_ids=rows(), labels=[it[:9] for it in rows(1)])
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    settings = arguments(folder, transformers.Seq2SeqTrainingArguments, **options)
    return transformers.Seq2SeqTrainer(model, settings, collator, data, data)


def sft(tokenizer, folder, model_type="llama", lora=False, **options):
    data, settings = table(input_ids=rows()), arguments(folder, trl().SFTConfig, **options)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False) if lora else None
    return trl().SFTTrainer(
        model_of(model_type), settings, None, data, data, tokenizer, peft_config=adapter
    )


def dpo(tokenizer, folder, **options):
    prompts, chosen, rejected = (tokenizer.batch_decode(rows(seed)) for seed in range(3))
    data = table(prompt=[f"{it.split()[0]} " for it in prompts], chosen=chosen, rejected=rejected)
    model, settings = model_of("llama"), arguments(folder, trl().DPOConfig, **options)
    return trl().DPOTrainer(model, copy.deepcopy(model), settings, None, data, data, tokenizer)


def trained(trainer, **options):
    """How the weights moved, the numbers that were logged, and the places computed on."""
    before = {name: it.detach().clone() for name, it in trainer.model.named_parameters()}
    transformers.set_seed(0)
    with places_seen(trainer.model) as shapes:
        trainer.train(**options)
    trainer.evaluate()
    moved = {name: it.detach() - before[name] for name, it in trainer.model.named_parameters()}
    logs = [
        {name: it for name, it in log.items() if "time" not in name and "second" not in name}
        for log in trainer.state.log_history
    ]
    return moved, logs, sum(map(np.prod, shapes))


def assert_trains_alike(stock, fast, **options):
    """Returns the share of places that `fast` computed on."""
    (expected, expected_logs, all_places), (got, logs, places) = (
        trained(stock),
        trained(fast, **options),
    )
    assert gradient_error(got, expected) < 1e-3
    for log, expected_log in zip(logs, expected_logs, strict=True):
        assert log == pytest.approx(expected_log, rel=1e-3, abs=1e-4)
    return places / all_places


def fast(trainer):
    return padwise.hf.speed_up(trainer, skip_padding=True)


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
}


@pytest.mark.parametrize(("build", "options"), RUNS.values(), ids=RUNS)
def test_a_run_learns_and_logs_the_same(build, options, tokenizer, tmp_path, capsys):
    stock, changed = (build(tokenizer, tmp_path, **options) for _ in range(2))
    assert assert_trains_alike(stock, fast(changed)) < 0.5
    (said,) = [line for line in capsys.readouterr().err.splitlines() if "padwise" in line]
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


def test_a_refused_trainer_keeps_its_model_as_it_was(tokenizer, tmp_path):
    trainer = classifier(tokenizer, tmp_path)
    trainer.data_collator = lambda rows: rows
    with pytest.raises(TypeError, match="skip_padding.trainer.model"):
        fast(trainer)
    assert b"padwise" not in pickle.dumps(trainer.model)
