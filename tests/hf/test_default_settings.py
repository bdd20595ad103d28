"""With the default settings of the real libraries, a batch is right or it is refused."""

import datasets
import pytest
import torch
import transformers
from hf_support import Recorder, needs_keywords, tiny

import padwise
from padwise import Collator, Dataset, Stream
from padwise.hf import speed_up

DOCUMENTS = [[3, 4, 5, 6], [7, 8, 9], [10, 11, 12, 13], [14, 15, 16]]


def trainer_of(data, collator, folder, model=None, **arguments):
    defaults = {"max_steps": 1, "per_device_train_batch_size": 2, "save_strategy": "no"}
    return transformers.Trainer(
        model or tiny("llama", "AutoModelForCausalLM"),
        transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **defaults | arguments),
        collator,
        data,
    )


def trained_on(trainer):
    """Trains, and returns the batches that the model got."""
    recorder = Recorder(trainer.model)
    assert trainer.train().training_loss > 0
    return recorder.batches


def as_a_plain_dict(rows):
    return dict(Collator(objective="causal")(rows))


def assert_whole_boundaries(batches):
    assert batches
    for batch in batches:
        assert batch["input_ids"].numel() == 14
        assert batch["cu_seq_lens_q"].tolist() == [0, 4, 7, 11, 14]
        assert batch["cu_seq_lens_k"].tolist() == [0, 4, 7, 11, 14]
        assert batch["use_cache"] is False


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "collator", [Collator(objective="causal"), as_a_plain_dict], ids=["Collator", "wrapped"]
)
def test_a_trainer_does_not_cut_the_boundaries_of_a_packed_stream(collator, workers, tmp_path):
    packs = Stream(Dataset({"input_ids": DOCUMENTS})).pack(7)
    trainer = trainer_of(packs, collator, tmp_path, max_steps=2, dataloader_num_workers=workers)
    assert_whole_boundaries(trained_on(trainer))


@pytest.mark.parametrize(("is_wrapped", "workers"), [(False, 0), (False, 1), (True, 0)])
def test_a_trainer_does_not_cut_a_padding_free_batch(is_wrapped, workers, tmp_path):
    rows = datasets.Dataset.from_dict({"input_ids": DOCUMENTS}).to_iterable_dataset()
    collator = Collator(objective="causal", padding_free=True)
    trainer = trainer_of(
        rows,
        (lambda rows: dict(collator(rows))) if is_wrapped else collator,
        tmp_path,
        per_device_train_batch_size=4,
        dataloader_num_workers=workers,
    )
    assert_whole_boundaries(trained_on(trainer))


def test_a_trainer_takes_a_stream_whose_first_column_holds_strings(gpt2, tmp_path):
    texts = ["one two three", "four"]
    rows = Stream(Dataset({"id": ["a", "b"], "text": texts})).tokenize(gpt2)
    assert next(iter(next(iter(rows)))) == "id"
    model = tiny("llama", "AutoModelForCausalLM", vocab_size=len(gpt2))
    (batch,) = trained_on(trainer_of(rows, Collator(objective="causal"), tmp_path, model))
    first, second = gpt2(texts)["input_ids"]
    assert batch["labels"].tolist() == [first, [*second, -100, -100]]


#: By the column that a trainer would remove, its one row and the labels that follow from that.
NEEDED = {
    "seq_lengths": ([2, 2], [-100, 4, -100, 6]),
    "assistant_masks": ([0, 0, 1, 1], [-100, -100, 5, 6]),
}


def with_column(name):
    return datasets.Dataset.from_dict({"input_ids": DOCUMENTS[:1], name: [NEEDED[name][0]]})


@pytest.mark.parametrize("name", NEEDED)
def test_a_trainer_that_removes_a_needed_column_is_refused(name, tmp_path):
    data = with_column(name)
    trainer = trainer_of(data, Collator(objective="causal"), tmp_path)
    message = rf"removes the column '{name}'.*padwise.Dataset\(.*remove_unused_columns=False"
    with pytest.raises(padwise.DataError, match=message):
        trainer.train()
    trainer.train_dataset = None
    for run in trainer.evaluate, trainer.predict:
        with pytest.raises(padwise.DataError, match=message):
            run(data)


def test_a_worker_refuses_a_removed_column_too(tmp_path):
    data, collator = with_column("seq_lengths"), Collator(objective="causal")
    with pytest.raises(padwise.DataError, match="removes the column 'seq_lengths'"):
        trainer_of(data, collator, tmp_path, dataloader_num_workers=1).train()


@pytest.mark.parametrize("remedy", ["padwise.Dataset", "remove_unused_columns", "speed_up"])
@pytest.mark.parametrize("name", NEEDED)
def test_each_remedy_keeps_the_needed_column(name, remedy, tmp_path):
    trainer = trainer_of(
        Dataset(with_column(name)) if remedy == "padwise.Dataset" else with_column(name),
        Collator(objective="causal"),
        tmp_path,
        remove_unused_columns=remedy != "remove_unused_columns",
    )
    (batch,) = trained_on(speed_up(trainer) if remedy == "speed_up" else trainer)
    assert batch["labels"].tolist() == [NEEDED[name][1]]


def test_each_of_several_datasets_is_checked_for_its_own_columns(tmp_path):
    plain = datasets.Dataset.from_dict({"input_ids": DOCUMENTS})
    trainer = trainer_of(with_column("seq_lengths"), Collator(objective="causal"), tmp_path)
    assert trainer.evaluate(plain)["eval_loss"] > 0
    trainer.eval_dataset = {"plain": plain, "packed": with_column("seq_lengths")}
    assert trainer.evaluate("plain")["eval_loss"] > 0
    for chosen in None, "packed":
        with pytest.raises(padwise.DataError, match="removes the column 'seq_lengths'"):
            trainer.evaluate(chosen)


def test_bart_with_label_smoothing_gets_its_decoder_inputs_or_an_error(bert, tmp_path):
    # Both sides are padded to one width, so nothing fails if the decoder is fed the source.
    data = datasets.Dataset.from_dict({"input_ids": DOCUMENTS, "labels": DOCUMENTS[::-1]})
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.2}

    def trainer(is_stock):
        model = tiny("bart", "AutoModelForSeq2SeqLM", **sizes)
        stock = transformers.DataCollatorForSeq2Seq(bert, model, pad_to_multiple_of=8)
        collator = stock if is_stock else Collator(bert, pad_to_multiple_of=8)
        return trainer_of(data, collator, tmp_path, model, label_smoothing_factor=0.1, max_steps=2)

    def losses(trainer):
        return trainer.train().training_loss, trainer.evaluate(data)["eval_loss"]

    assert losses(speed_up(trainer(is_stock=False))) == losses(trainer(is_stock=True))
    with pytest.raises(padwise.DataError, match="'decoder_input_ids'.*speed_up"):
        trainer(is_stock=False).train()


@needs_keywords
def test_infer_pads_as_a_gpt2_classifier_expects(gpt2):
    texts = ["One two three four five", "Six", "Seven eight"]
    settings = {"vocab_size": len(gpt2), "pad_token_id": gpt2.eos_token_id}
    model = tiny("gpt2", "AutoModelForSequenceClassification", **settings).eval()
    alone = torch.cat([model(**gpt2(text, return_tensors="pt")).logits for text in texts])
    data = Dataset({"text": texts}).tokenize(gpt2, progress=False)

    def error(*collator):
        result = padwise.infer(
            data, lambda batch: {"logits": model(**batch).logits}, *collator, progress=False
        )
        return (torch.tensor([row["logits"] for row in result]) - alone).abs().max()

    assert error() < 1e-4
    assert error(Collator(pad_value=0)) > 1e-2
