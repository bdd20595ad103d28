"""Rows that begin alike are computed once, and the step stays that of the unchanged model."""

import copy
import gc
import pickle
import threading

import numpy as np
import peft
import pytest
import torch
from every_causal_model import is_right, tiny, tried
from hf_support import CACHE, VOCABULARY, needs_version_5
from skipping_support import (
    DEVICE,
    assert_same_step,
    batch_of,
    gradient_error,
    model_of,
    pair_of,
    places_seen,
    step,
)

import padwise
from padwise.hf._skipping import _flat, _probe

pytestmark = [pytest.mark.filterwarnings("error:padwise"), needs_version_5("no model is flat")]


def branching_rows(seed=0, rows=8):
    """Each row continues some prefix of an earlier one, which may be all of that."""
    rng = np.random.default_rng(seed)
    made = [rng.integers(3, VOCABULARY, 30).tolist()]
    while len(made) < rows:
        other = made[rng.integers(len(made))]
        own = rng.integers(3, VOCABULARY, rng.integers(0, 9)).tolist()
        made.append(other[: rng.integers(len(other) // 2, len(other) + 3)] + own)
    return made


def distinct(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def padded(rows, **options):
    return dict(padwise.pad_batch({"input_ids": rows}, objective="causal", **options).to(DEVICE))


def computed(stock, fast, batch, **options):
    """Checks the step, and returns how many tokens it computed."""
    return round(assert_same_step(stock, fast, batch, **options) * batch["input_ids"].numel())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    "model_type", ["llama", "gpt2", "mistral", "mixtral", "gemma3_text", "opt"]
)
def test_each_distinct_token_is_computed_once(model_type, attention):
    stock, fast = pair_of(model_of(model_type, attention=attention))
    for seed in range(4):
        rows = branching_rows(seed)
        batch = padded(rows)
        batch["labels"][seed::2, : 5 * seed] = -100
        assert computed(stock, fast, batch) == distinct(rows)
    assert computed(stock, fast, batch | {"num_items_in_batch": torch.tensor(77)}) == distinct(rows)


def test_sharing_by_ids_alone_would_be_wrong(monkeypatch):
    stock, fast = pair_of(model_of("gpt2"))
    batch = padded(branching_rows(), padding_side="left")
    assert_same_step(stock, fast, batch)
    tree = _flat.prefix_tree
    monkeypatch.setattr(_flat, "prefix_tree", lambda rows, rule, own: tree(rows, rule, 0 * own))
    assert gradient_error(step(fast, batch)[1], step(stock, batch)[1]) > 0.01


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral", "opt", "roberta", "mamba"])
def test_masks_with_padding_on_both_sides_holes_and_empty_rows(model_type):
    stock, fast = pair_of(model_of(model_type, "AutoModel"))
    rng = np.random.default_rng(0)
    for seed in range(6):
        ids = torch.from_numpy(rng.integers(3, VOCABULARY, (3, 40))).repeat(3, 1)
        ids[:, 25:] = torch.from_numpy(rng.integers(3, VOCABULARY, (9, 15)))
        columns = torch.arange(40)
        starts, ends = torch.tensor([[15], [20], [0]]).repeat(3, 1), rng.integers(23, 30, (9, 1))
        mask = (columns >= starts) & (columns < torch.from_numpy(ends))
        mask[seed, 21:23] = False
        mask[8] &= seed % 2 == 0 or model_type == "mamba"
        batch = {
            "input_ids": ids.masked_fill(~mask, stock.config.pad_token_id),
            "attention_mask": mask,
        }
        batch = {name: tensor.long().to(DEVICE) for name, tensor in batch.items()}
        stock.pooler = fast.pooler = None

        def loss(output, weights=batch["attention_mask"][..., None]):
            return (output.last_hidden_state * weights).sin().sum()

        with places_seen(fast) as shapes:
            error = gradient_error(step(fast, batch, loss)[1], step(stock, batch, loss)[1])
        assert error < 1e-4
        assert sum(map(np.prod, shapes)) <= (
            0.8 * mask.numel() if model_type == "mamba" else mask.sum()
        )


def test_rows_without_padding_or_a_mask():
    stock, fast = pair_of(model_of("llama"))
    rows = [[*range(3, 33), 40 + number] for number in range(6)]
    ids = torch.tensor(rows, device=DEVICE)
    with places_seen(fast) as shapes:
        got, expected = (step(model, {"input_ids": ids, "labels": ids}) for model in (fast, stock))
    torch.testing.assert_close(got[0].logits, expected[0].logits, rtol=1e-3, atol=1e-4)
    assert gradient_error(got[1], expected[1]) < 1e-4
    assert shapes == [(1, 36)]


@pytest.mark.parametrize("differing", ["token_type_ids", "position_ids", "inputs_embeds"])
def test_tokens_that_differ_in_something_else_are_not_shared(differing):
    stock, fast = pair_of(model_of("gpt2"))
    rows = branching_rows()
    batch = padded(rows, pad_to_multiple_of=64)
    numbers = torch.arange(len(rows), device=DEVICE)[:, None].expand_as(batch["input_ids"])
    changes = {
        "token_type_ids": {differing: numbers},
        "position_ids": {differing: numbers + torch.arange(64, device=DEVICE)},
        "inputs_embeds": {differing: torch.randn(len(rows), 64, 16).to(DEVICE), "input_ids": None},
    }
    assert assert_same_step(stock, fast, batch | changes[differing]) < 0.9
    assert not fast(**batch | changes[differing]).logits[:, -1].any()


@pytest.mark.parametrize("source", ["attention", "layer", "lora"])
def test_dropout_ends_sharing_unless_it_is_asked_for(source):
    model, rows = model_of("gpt2" if source == "layer" else "llama"), branching_rows()
    if source == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))

    def tokens(fast):
        with places_seen(fast) as shapes:
            fast(**padded(rows))
        return shapes[0][1]

    fast = padwise.hf.skip_padding(model)
    if source != "lora":
        assert tokens(fast) == distinct(rows)
    if source == "attention":
        model.model.layers[1].self_attn.attention_dropout = 0.1
    if source == "layer":
        model.transformer.h[1].mlp.dropout.p = 0.1
    assert tokens(fast) == sum(map(len, rows))
    assert tokens(fast.eval()) == distinct(rows)
    assert tokens(padwise.hf.skip_padding(fast, share_prefixes=False)) == sum(map(len, rows))
    forced = padwise.hf.skip_padding(fast.train(), share_prefixes=True)
    assert tokens(copy.deepcopy(forced)) == distinct(rows)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing_and_two_passes_before_one_backward(reentrant):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    stock, fast = pair_of(peft.get_peft_model(model_of("llama"), config))
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    first, second = padded(branching_rows(1)), padded(branching_rows(2))
    got, expected = (
        step(model, first, lambda output, own=model: output.loss + own(**second).loss)[1]
        for model in (fast, stock)
    )
    assert gradient_error(got, expected) < 1e-4
    gc.collect()
    assert fast.config._attn_implementation == "sdpa"


def test_logits_without_gradients_have_a_value_for_every_row():
    stock, fast = pair_of(model_of("llama", vocab_size=4000).eval())
    batch = padded(branching_rows())
    real = batch["attention_mask"][..., None]
    for arguments in batch, batch | {"labels": None}:
        with torch.no_grad():
            got, expected = fast(**arguments).logits, stock(**arguments).logits
        torch.testing.assert_close(got, expected * real, rtol=1e-3, atol=1e-4)


def test_bfloat16_and_autocast():
    stock, fast = pair_of(model_of("llama"))
    rows = branching_rows()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert computed(stock, fast, padded(rows), tolerance=0.08) == distinct(rows)
    stock, fast = pair_of(stock.bfloat16())
    assert computed(stock, fast, padded(rows), tolerance=0.08) == distinct(rows)


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForCausalLM"])
def test_float32_weights_with_a_forward_that_computes_in_bfloat16(auto_class):
    model = model_of("llama", auto_class)
    model.forward = torch.autocast(DEVICE, torch.bfloat16)(type(model).forward).__get__(model)
    with places_seen(padwise.hf.skip_padding(model)) as shapes:
        model(**batch_of(model, labels=None))
    assert len(shapes) == shapes[0][0] == 1


def test_a_hook_on_an_inner_layer_sees_the_rows_of_the_batch():
    stock, fast = pair_of(model_of("llama"))
    batch, seen = padded(branching_rows()), []
    assert assert_same_step(stock, fast, batch) < 0.5
    hooks = [
        model.model.layers[1].mlp.register_forward_hook(lambda _, __, own: seen.append(own[3, 2]))
        for model in (stock, fast)
    ]
    with pytest.warns(UserWarning, match="'layers.1.mlp' has a hook"):
        assert assert_same_step(stock, fast, batch) == 1
    assert torch.equal(*seen)
    hooks[1].remove()
    assert assert_same_step(stock, fast, batch) < 0.5


def test_hooks_on_the_backbone_and_on_the_head_see_the_rows_too():
    for name in "model", "lm_head":
        (stock, fast), shapes = pair_of(model_of("llama")), []
        fast.get_submodule(name).register_forward_hook(
            lambda _, __, output, own=shapes: own.append(output[0].shape[-2])
        )
        batch = batch_of(stock)
        assert assert_same_step(stock, fast, batch) < 0.5
        assert set(shapes) == {batch["input_ids"].shape[1]}


def test_a_late_cache_is_that_of_the_ids_as_they_were():
    results = []
    for model in pair_of(model_of("llama").eval()):
        batch = batch_of(model, "left", labels=None)
        cache, mask = model(**batch)[CACHE], batch["attention_mask"]
        batch["input_ids"].fill_(7)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        results.append(model(batch["input_ids"][:, :1], mask, **{CACHE: cache}).logits)
    assert torch.equal(*results)


def test_two_threads_use_one_model_in_training_mode():
    stock, fast = pair_of(model_of("llama"))
    batches = [
        padded(branching_rows(seed), padding_side=side)
        for seed, side in enumerate(["left", "right"])
    ]
    losses = [[], []]

    def run(number):
        for _ in range(10):
            losses[number].append(fast(**batches[number]).loss)
            losses[number].append(
                fast(**batches[number], output_attentions=False, use_cache=False).loss
            )

    threads = [threading.Thread(target=run, args=(number,)) for number in range(2)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    for batch, own in zip(batches, losses, strict=True):
        torch.testing.assert_close(own, [stock(**batch).loss] * 20)
    assert all(module.training for module in fast.modules())
    assert fast.config._attn_implementation == "sdpa"


def test_a_model_that_is_pickled_between_forward_and_backward():
    stock, fast = pair_of(model_of("llama"))
    fast.gradient_checkpointing_enable()
    fast.disable_input_require_grads()
    loss = fast(**padded(branching_rows())).loss
    opened = pickle.loads(pickle.dumps(fast))
    loss.backward()
    stock.config.use_cache = False
    assert assert_same_step(stock, opened, padded(branching_rows())) < 0.5


def test_a_fault_in_a_check_is_reported(monkeypatch):
    monkeypatch.setattr(_probe, "_FLAT_MASK", None)
    stock, fast = pair_of(model_of("llama"))
    with pytest.warns(UserWarning, match="failed to check it .TypeError"):
        assert_same_step(stock, fast, batch_of(stock))


@pytest.mark.parametrize("model_type", ["lfm2", "jamba", "recurrent_gemma"])
def test_mixing_is_found_when_every_weight_is_zero(model_type, prefer):
    prefer("flat", allowed=False)
    stock = tiny(model_type)
    weights, fast = stock.state_dict(), padwise.hf.skip_padding(copy.deepcopy(stock))
    for weight in fast.parameters():
        torch.nn.init.zeros_(weight)
    step(fast, batch_of(stock))
    fast.load_state_dict(weights)
    assert_same_step(stock, fast, batch_of(stock), tolerance=1e-3)


def test_a_fresh_recurrent_model_that_is_padded_on_the_left():
    config = tiny("recurrent_gemma").config
    stock, fast = pair_of(type(tiny("recurrent_gemma"))(config).to(DEVICE))
    with pytest.warns(UserWarning, match="pad on the right"):
        assert assert_same_step(stock, fast, batch_of(stock, "left")) == 1


def test_experts_whose_capacity_follows_the_size_of_a_call():
    sizes = {
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
        "num_experts": 4,
        "expert_capacity": None,
    }
    sizes |= {
        f"{side}_{size}": 2
        for side in ("encoder", "decoder")
        for size in ("layers", "attention_heads", "sparse_step")
    }
    sizes.pop("expert_capacity")
    stock, fast = pair_of(model_of("nllb-moe", "AutoModelForSeq2SeqLM", **sizes))
    with pytest.warns(UserWarning, match="then compete"):
        assert assert_same_step(stock, fast, batch_of(stock)) >= 1


def test_a_model_that_takes_only_some_widths():
    sizes = {
        "attn_layers": ["local"] * 2,
        "axial_pos_embds_dim": [8, 8],
        "axial_pos_shape": [8, 16],
    }
    sizes |= {"feed_forward_size": 32, "attention_head_size": 8, "is_decoder": True}
    stock, fast = pair_of(model_of("reformer", "AutoModelForCausalLM", **sizes))
    batch = batch_of(stock, lengths=(70, 3, 9, 20), pad_to_multiple_of=128)
    with pytest.warns(UserWarning, match="fails on that layout"):
        assert gradient_error(step(fast, batch)[1], step(stock, batch)[1]) < 1e-5


SAMPLE = {
    "shares": "cohere2 deepseek_v3 gemma4_text gpt_bigcode gpt_oss phi qwen3_moe roberta",
    "groups": "falcon_h1 gpt_neo qwen3_next minimax",
}


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [(name, own) for own, names in SAMPLE.items() for name in names.split()],
)
def test_a_sample_of_all_causal_models(model_type, layout):
    result = tried(tiny(model_type))
    assert is_right(result), result
    assert result.layout == layout
    assert result.pack_error is not None
