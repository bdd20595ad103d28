"""By every way in, a change to one packed document moves no logit of the next one.

No batch here has an objective, and every model has its cache on, as it has by default.
"""

import datasets
import pytest
import torch
import transformers
from hf_support import Recorder, needs_keywords, tiny

import padwise
from padwise import Collator, Dataset, Loader, Stream, pad_batch
from padwise.hf import convert, speed_up

#: Each pack holds a document of four ids, and then one of these.
NEXT = [[21, 22, 23], [31, 32, 33]]


def documents(first):
    return Dataset({"input_ids": [[first, 5, 6, 7], NEXT[0], [first, 8, 9, 10], NEXT[1]]})


def packs(data):
    return data.pack(7)


def stored_positions(data):
    return [
        {"input_ids": list(row["input_ids"]), "position_ids": [0, 1, 2, 3, 0, 1, 2]}
        for row in packs(data)
    ]


def only_ids(data):
    return Dataset(packs(data), columns=["input_ids"])


def reloaded(data, folder):
    packs(data).save(folder / "packs")
    return datasets.load_from_disk(folder / "packs")


def flattening(rows):
    return convert(transformers.DataCollatorWithFlattening())(rows)


class Trainer(transformers.Trainer):
    """Its loss needs no labels."""

    def __init__(self, model, data, folder):
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=1,
            per_device_train_batch_size=2,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
        )
        super().__init__(model, arguments, Collator(), data)
        # A trainer may turn the cache off, which would hide a batch that does not.
        model.config.use_cache = True

    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits.mean()


def by_batch(make):
    return lambda model, data, folder: model(**make(data))


def by_trainer(make, change=lambda trainer: trainer):
    return lambda model, data, folder: change(Trainer(model, make(data, folder), folder)).train()


def by_infer(model, data, folder):
    padwise.infer(packs(data), lambda batch: {"logits": model(**batch).logits}, progress=False)


WAYS = {
    "pad_batch": by_batch(lambda data: pad_batch(packs(data))),
    "pad_batch of a table": by_batch(lambda data: pad_batch(packs(data).to_arrow())),
    "Collator": by_batch(lambda data: Collator()(packs(data))),
    "Collator on Python rows": by_batch(lambda data: Collator()(list(packs(data)))),
    "padding-free": by_batch(Collator(padding_free=True)),
    "stored positions": by_batch(lambda data: Collator()(stored_positions(data))),
    "Dataset of the ids": by_batch(lambda data: Collator()(only_ids(data))),
    "Collator of the ids": by_batch(lambda data: Collator(columns=["input_ids"])(packs(data))),
    "convert on documents": by_batch(flattening),
    "convert on packs": by_batch(lambda data: flattening(packs(data))),
    "convert on stored positions": by_batch(lambda data: flattening(stored_positions(data))),
    "Loader": by_batch(lambda data: next(iter(Loader(packs(data), batch_size=2)))),
    "Loader of a Stream": by_batch(
        lambda data: next(iter(Loader(packs(Stream(data)), batch_size=2)))
    ),
    "infer": by_infer,
    "Trainer over a Dataset": by_trainer(lambda data, _: packs(data)),
    "Trainer over a Stream": by_trainer(lambda data, _: packs(Stream(data))),
    "speed_up": by_trainer(reloaded, speed_up),
}


def build(model_type):
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = tiny(model_type, "AutoModelForCausalLM", **no_dropout if model_type == "gpt2" else {})
    assert model.config.use_cache
    return model


def logits_of_next(batch, logits):
    ids = batch["input_ids"].flatten().tolist()
    starts = [ids.index(document[0]) for document in NEXT]
    return torch.stack([logits.flatten(0, 1)[start : start + 3] for start in starts])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_no_logit_of_the_next_document_moves(model_type, way, tmp_path):
    def run(first):
        model, folder = build(model_type), tmp_path / str(first)
        recorder = Recorder(model)
        WAYS[way](model, documents(first), folder)
        (batch,), (output,) = recorder.batches, recorder.outputs
        # The control is the same batch with the cache on, and nothing that shows it to be packed.
        control = build(model_type)(batch["input_ids"], position_ids=batch["position_ids"])
        return logits_of_next(batch, output.logits), logits_of_next(batch, control.logits)

    (before, control_before), (after, control_after) = run(3), run(4)
    assert torch.equal(before, after)
    assert (control_before - control_after).abs().amax((1, 2)).min() > 1e-2


@needs_keywords
def test_roberta_gets_its_own_positions_or_an_error():
    tokenizer = transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    model = tiny("roberta", "AutoModelForMaskedLM", pad_token_id=1).eval()
    data, alone = packs(documents(3)), model(input_ids=torch.tensor(NEXT)).logits

    def error(**options):
        batch = Collator(tokenizer, **options)(data)
        return (logits_of_next(batch, model(**batch).logits) - alone).abs().max()

    with pytest.raises(padwise.DataError, match="position_ids_start=2"):
        error()
    assert error(position_ids_start=2) < 1e-4
    assert error(position_ids_start=0) > 1e-2
