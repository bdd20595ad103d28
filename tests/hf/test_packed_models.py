"""Which models keep the documents of a packed batch apart. docs/hugging-face.md lists them."""

import numpy as np
import pytest
import torch
from hf_support import IS_VERSION_4, needs_keywords, needs_version_5, tiny, token_lists

import padwise

DOCUMENTS = token_lists(np.random.default_rng(0), 7, shortest=2)
DATA = padwise.Dataset({"input_ids": DOCUMENTS})


def packed_batch(form="packs", **options):
    options = {"objective": "causal"} | options
    if form == "packs":
        return padwise.Collator(**options)(DATA.pack(25))
    if form == "packed rows":
        return padwise.Collator(pack_rows=True, **options)(DATA)
    return padwise.Collator(padding_free=True, pad_to_multiple_of=16, **options)(DATA)


@torch.no_grad()
def largest_error(model, batch):
    """How far the logits of any document are from those that it has alone."""
    logits = model.eval()(**batch).logits.flatten(0, 1)
    ids = batch["input_ids"].flatten().tolist()
    errors = []
    for document in DOCUMENTS:
        start = next(at for at in range(len(ids)) if ids[at : at + len(document)] == document)
        alone = model(input_ids=torch.tensor([document])).logits[0]
        errors.append((logits[start : start + len(document)] - alone).abs().max())
    return float(max(errors))


def stays_apart(model, batch):
    error = largest_error(model, batch)
    assert not 1e-4 < error < 1e-2, "too close to call"
    return error <= 1e-4


@pytest.mark.parametrize("form", ["packs", "packed rows", "padding-free"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_documents_get_the_logits_they_have_alone(model_type, attention, form):
    model = tiny(model_type, "AutoModelForCausalLM", attention=attention)
    assert model.config.use_cache
    batch = packed_batch(form)
    assert stays_apart(model, batch)
    # Each of these leaks, which is why a packed batch is as it is.
    assert not stays_apart(model, batch | {"attention_mask": torch.ones_like(batch["input_ids"])})
    for needed in "use_cache", "position_ids":
        assert not stays_apart(model, {key: batch[key] for key in batch if key != needed})


@pytest.mark.parametrize("form", ["packs", "packed rows", "padding-free"])
def test_the_loss_is_that_of_a_padded_batch(form):
    model = tiny("llama", "AutoModelForCausalLM").eval()
    padded = model(**padwise.pad_batch(DATA, objective="causal")).loss
    torch.testing.assert_close(model(**packed_batch(form)).loss, padded)


CAUSAL = [
    ("mistral", {}, True),
    ("qwen2", {}, True),
    ("qwen3", {"head_dim": 8}, True),
    ("gemma2", {"head_dim": 8}, True),
    ("gemma3_text", {"head_dim": 8}, True),
    ("phi3", {}, True),
    ("olmo2", {}, True),
    ("gpt_neox", {}, True),
    ("mixtral", {}, True),
    ("falcon", {}, not IS_VERSION_4),
    ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16, "init_std": 0.2}, not IS_VERSION_4),
    pytest.param("bloom", {}, False, marks=needs_keywords),
    ("mpt", {}, False),
    ("mamba", {}, False),
]


@pytest.mark.parametrize(("model_type", "settings", "apart"), CAUSAL)
def test_other_causal_models(model_type, settings, apart):
    model = tiny(model_type, "AutoModelForCausalLM", **settings)
    assert [stays_apart(model, packed_batch(it)) for it in ("packs", "padding-free")] == [apart] * 2
    assert not stays_apart(model, {"input_ids": packed_batch()["input_ids"]})


@needs_version_5("it takes them")
def test_lfm2_refuses_packs_without_its_kernel():
    model = tiny("lfm2", "AutoModelForCausalLM", layer_types=["conv", "full_attention"])
    with pytest.raises(ValueError, match="causal_conv1d"):
        model(**packed_batch())


@needs_keywords
@pytest.mark.parametrize(
    ("model_type", "start", "apart"),
    [
        ("bert", 0, True),
        ("roberta", 2, True),
        ("distilbert", 0, False),
        ("deberta-v2", 0, False),
        ("modernbert", 0, False),
    ],
)
def test_encoders(model_type, start, apart):
    settings = {"pad_token_id": 1} if model_type == "roberta" else {}
    model = tiny(model_type, "AutoModelForMaskedLM", **settings)
    if model_type == "modernbert":
        for weight in model.parameters():
            torch.nn.init.normal_(weight, std=0.5)
    assert stays_apart(model, packed_batch(objective=None, position_ids_start=start)) == apart
