"""Tiny trainers of each kind, and the comparison of their runs."""

import copy

import datasets
import numpy as np
import peft
import pytest
import transformers
from hf_support import VOCABULARY, trl
from skipping_support import DEVICE, gradient_error, model_of, places_seen

import padwise

BATCH_SIZE = 8


def word_tokenizer(folder):
    words = [
        "[PAD]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "[UNK]",
        *(f"w{it}" for it in range(5, VOCABULARY)),
    ]
    path = folder / "vocab.txt"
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


def texts(tokenizer, seed=0):
    return tokenizer.batch_decode(rows(seed))


def reward(tokenizer, folder, **options):
    data = table(chosen=texts(tokenizer), rejected=texts(tokenizer, 1))
    model = model_of("llama", "AutoModelForSequenceClassification", num_labels=1)
    settings = arguments(folder, trl().RewardConfig, **options)
    return trl().RewardTrainer(model, settings, None, data, data, tokenizer)


def kto(tokenizer, folder, **options):
    prompts = [f"{text.split()[0]} " for text in texts(tokenizer)]
    data = table(prompt=prompts, completion=texts(tokenizer, 1), label=[True, False] * 16)
    model, settings = model_of("llama"), arguments(folder, trl().KTOConfig, **options)
    return trl().KTOTrainer(
        model,
        copy.deepcopy(model),
        settings,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
    )


def online(tokenizer, folder, name="GRPO", **options):
    """It has a reference model, a reward model, and a reward function that notes completions."""
    policy, prompts = folder / "policy", texts(tokenizer)[:6]
    model_of("llama").save_pretrained(policy)
    judge = model_of("llama", "AutoModelForSequenceClassification", num_labels=1)
    seen = []

    def first_id(completion_ids, **_):
        seen.append(completion_ids)
        return [ids[0] / VOCABULARY for ids in completion_ids]

    options = {"num_generations": 4, "max_completion_length": 5, "beta": 0.1} | options
    trainer = getattr(trl(), f"{name}Trainer")(
        str(policy),
        [judge, first_id],
        arguments(folder, getattr(trl(), f"{name}Config"), **options),
        table(prompt=prompts),
        table(prompt=prompts[:2]),
        copy.deepcopy(tokenizer),
        [copy.deepcopy(tokenizer), None],
    )
    trainer.completions = seen
    return trainer


def sentences(tokenizer, folder, is_cross_encoder=False, **options):
    st, saved = pytest.importorskip("sentence_transformers"), str(folder / "encoder")
    model_of("bert", "AutoModelForSequenceClassification", num_labels=1).save_pretrained(saved)
    tokenizer.save_pretrained(saved)
    pairs = {"anchor": texts(tokenizer), "positive": texts(tokenizer, 1)}
    if is_cross_encoder:
        data, model = table(**pairs, label=[0.0, 1.0] * 16), st.CrossEncoder(saved, device=DEVICE)
        settings = arguments(folder, st.CrossEncoderTrainingArguments, **options)
        return st.CrossEncoderTrainer(model, settings, data, data)
    data, model = table(**pairs), st.SentenceTransformer(saved, device=DEVICE)
    loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
    settings = arguments(folder, st.SentenceTransformerTrainingArguments, **options)
    return st.SentenceTransformerTrainer(model, settings, data, data, loss)


def answers(tokenizer, folder, kind=None, targets="answers", **options):
    """Its rows begin with one prompt of 40 tokens. By default, it is an `SFTTrainer`."""
    prompt = rows()[0][:40]
    ids = [prompt + row[:12] for row in rows(1)]
    labels = ids if targets == "all" else [[-100] * 40 + row[40:] for row in ids]
    data, model = table(input_ids=ids, labels=labels), model_of("llama")
    if kind is None:
        settings = arguments(folder, trl().SFTConfig, **options)
        return trl().SFTTrainer(model, settings, None, data, data, tokenizer)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return kind(model, arguments(folder, **options), collator, data, data)


def language_part(model):
    parts = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return next(parts)


def trained(trainer, **options):
    """How the weights moved, the numbers that were logged, and the places computed on."""
    before = {name: it.detach().clone() for name, it in trainer.model.named_parameters()}
    transformers.set_seed(0)
    with places_seen(language_part(trainer.model)) as shapes:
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
