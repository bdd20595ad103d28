"""Packed documents never see each other: a model keeps them apart, or the call raises."""

import copy
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from hf_support import IS_VERSION_4, needs_keywords, needs_version_5, tiny, token_lists
from skipping_support import DEVICE, gradient_error, model_of, places_seen, step

import padwise
from padwise.hf import skip_padding

pytestmark = pytest.mark.filterwarnings("error:padwise")

DOCUMENTS = token_lists(np.random.default_rng(0), 7, shortest=2)
DATA = padwise.Dataset({"input_ids": DOCUMENTS})
FORMS = ["packs", "packed rows", "padding-free"]


def packed_batch(form="packs", **options):
    options = {"objective": "causal"} | options
    if form == "packs":
        return padwise.Collator(**options)(DATA.pack(25))
    if form == "packed rows":
        return padwise.Collator(pack_rows=True, **options)(DATA)
    return padwise.Collator(padding_free=True, pad_to_multiple_of=16, **options)(DATA)


@torch.no_grad()
def largest_error(model, batch, call=None):
    """How far the logits of any document are from those that it has alone."""
    logits = (call or model.eval())(**batch).logits.flatten(0, 1)
    ids = batch["input_ids"].flatten().tolist()
    errors = []
    for document in DOCUMENTS:
        start = next(at for at in range(len(ids)) if ids[at : at + len(document)] == document)
        alone = model(input_ids=torch.tensor([document])).logits[0]
        errors.append((logits[start : start + len(document)] - alone).abs().max())
    return float(max(errors))


def stays_apart(model, batch, call=None):
    error = largest_error(model, batch, call)
    assert not 1e-4 < error < 1e-2, "too close to call"
    return error <= 1e-4


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_documents_get_the_logits_they_have_alone(model_type, attention, form):
    model = tiny(model_type, "AutoModelForCausalLM", attention=attention)
    assert model.config.use_cache
    batch = packed_batch(form)
    assert stays_apart(model, batch)
    # Each of these would leak, which is why a packed batch is as it is.
    changed = [batch | {"attention_mask": torch.ones_like(batch["input_ids"])}]
    changed += [
        {key: batch[key] for key in batch if key != gone} for gone in ("use_cache", "position_ids")
    ]
    for other in changed:
        with pytest.raises(padwise.DataError, match="skip_padding"):
            model(**other)
    assert all(stays_apart(skip_padding(model), other) for other in changed)


@pytest.mark.parametrize("form", FORMS)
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
    batches = [packed_batch(), packed_batch("padding-free")]
    batches.append(packed_batch(return_flash_attn_kwargs=False, return_seq_idx=False))
    for batch in batches:
        if apart:
            assert stays_apart(model, batch)
            continue
        with pytest.raises(padwise.DataError, match=r"would let the documents.*skip_padding"):
            model(**batch)
    assert not stays_apart(model, {"input_ids": packed_batch()["input_ids"]})
    assert all(stays_apart(skip_padding(model), batch) for batch in batches)


@needs_version_5("it takes them")
def test_a_model_that_refuses_packs_takes_them_when_it_is_patched():
    model = tiny("lfm2", "AutoModelForCausalLM", layer_types=["conv", "full_attention"])
    with (
        pytest.warns(UserWarning, match="cannot check"),
        pytest.raises(ValueError, match="causal_conv1d"),
    ):
        model(**packed_batch())
    assert stays_apart(skip_padding(model), packed_batch())


@needs_keywords
@pytest.mark.parametrize(
    ("model_type", "start", "apart"),
    [
        ("bert", 0, True),
        ("roberta", 2, True),
        ("distilbert", 0, False),
        ("deberta-v2", 0, False),
        ("modernbert", 0, False),
        ("convbert", 0, False),
    ],
)
def test_encoders(model_type, start, apart):
    settings = {"roberta": {"pad_token_id": 1}, "convbert": {"embedding_size": 16}}
    model = tiny(model_type, "AutoModelForMaskedLM", **settings.get(model_type, {}))
    batch = packed_batch(objective=None, position_ids_start=start)
    if apart:
        assert stays_apart(model, batch)
    else:
        with pytest.raises(padwise.DataError, match="skip_padding"):
            model(**batch)
    assert stays_apart(skip_padding(model), batch)


@pytest.mark.parametrize(
    "model_type",
    ["llama", "mistral", "mixtral", pytest.param("bloom", marks=needs_keywords), "mamba"],
)
def test_the_gradient_of_packs_is_that_of_their_documents(model_type):
    stock = model_of(
        model_type, **({"output_router_logits": False} if model_type == "mixtral" else {})
    )
    expected = step(stock, padwise.pad_batch(DATA, objective="causal").to(DEVICE))[1]
    fast = skip_padding(copy.deepcopy(stock))
    for form in FORMS:
        assert gradient_error(step(fast, packed_batch(form).to(DEVICE))[1], expected) < 1e-4


@needs_version_5("no model is flat")
def test_packed_documents_that_begin_alike_share_that():
    documents = {"input_ids": [[*range(3, 23), 30 + number] for number in range(6)]}
    stock = model_of("llama")
    expected = step(stock, padwise.pad_batch(documents, objective="causal").to(DEVICE))[1]
    with places_seen(skip_padding(stock)) as shapes:
        batch = padwise.pad_batch(documents, objective="causal", padding_free=True).to(DEVICE)
        assert gradient_error(step(stock, batch)[1], expected) < 1e-4
    assert shapes == [(1, 26)]


@needs_keywords
def test_a_leak_is_found_behind_weights_that_are_still_zero():
    model = tiny("mpt", "AutoModelForSequenceClassification")
    for block in model.transformer.blocks:
        torch.nn.init.zeros_(block.attn.out_proj.weight)
    with pytest.raises(padwise.DataError, match="skip_padding"):
        model(**packed_batch(objective=None))


def test_rows_of_one_document_each_are_let_through():
    model = tiny("mamba", "AutoModelForCausalLM")
    batch = padwise.pad_batch(DATA, [0], padding_free=True)
    assert torch.equal(model(**batch).logits, model(batch["input_ids"]).logits)


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
@pytest.mark.filterwarnings("ignore:Position ids are not supported", "ignore:padwise lets")
def test_virtual_tokens_are_refused(kind, is_patched):
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny("llama", "AutoModelForCausalLM"), config)
    with pytest.raises(padwise.DataError, match="skip_padding"):
        (skip_padding(model) if is_patched else model)(**packed_batch())


@needs_keywords
def test_lora_on_a_model_that_leaks():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny("bloom", "AutoModelForCausalLM"), config)
    with pytest.raises(padwise.DataError, match="skip_padding"):
        model(**packed_batch())
    assert stays_apart(skip_padding(model), packed_batch())
    with pytest.raises(padwise.DataError, match="skip_padding"):
        skip_padding(model, False)(**packed_batch())


def test_a_patched_model_that_cannot_lay_packs_out():
    models = [skip_padding(tiny(name, "AutoModelForCausalLM")) for name in ("llama", "mpt")]
    for model in models:
        next(
            part for part in model.modules() if "MLP" in type(part).__name__
        ).register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="has a hook"):
        assert stays_apart(models[0], packed_batch())
    with pytest.raises(padwise.DataError, match=r"cannot keep .* has a hook"):
        models[1](**packed_batch())


@needs_keywords
def test_an_encoder_decoder_is_refused():
    model = tiny("t5", "AutoModelForSeq2SeqLM")
    for _ in range(2):
        with pytest.raises(padwise.DataError, match="skip_padding"):
            model(**packed_batch())
        skip_padding(model)


@needs_version_5("its masks cannot be compiled whole")
def test_the_check_leaves_a_compiled_graph_whole():
    batch = packed_batch()
    torch.compiler.reset()
    model, leaky = (
        tiny(name, "AutoModelForCausalLM", num_hidden_layers=1).eval() for name in ("llama", "mpt")
    )
    assert stays_apart(model, batch, torch.compile(model, backend="eager", fullgraph=True))
    with pytest.raises(padwise.DataError, match="skip_padding"):
        torch.compile(leaky, backend="eager")(**batch)


FROM_A_WORKER = """
import padwise, torch
assert not torch.nn.modules.module._global_forward_pre_hooks
packs = padwise.Dataset({"input_ids": [[5, 6], [7]]}).pack(3)
loader = torch.utils.data.DataLoader(packs, collate_fn=padwise.Collator(), num_workers=1)
[batch] = loader
from transformers import MptConfig, MptForCausalLM
MptForCausalLM(MptConfig(d_model=8, n_heads=1, n_layers=1, vocab_size=9))(**batch)
"""


@pytest.mark.slow
def test_packs_from_a_worker_meet_a_model_that_is_imported_later():
    ran = subprocess.run([sys.executable, "-c", FROM_A_WORKER], capture_output=True, text=True)
    assert "DataError: MptForCausalLM would let the documents" in ran.stderr
