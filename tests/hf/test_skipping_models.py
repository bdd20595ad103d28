"""`skip_padding` on many architectures, against the unchanged model."""

import numpy as np
import pytest
import torch
import transformers
from hf_support import IS_VERSION_4, needs_keywords, needs_version_5
from skipping_support import (
    LENGTHS,
    NEVER_FLAT,
    SETTINGS,
    allows,
    assert_same_step,
    batch_of,
    gradient_error,
    model_of,
    pair_of,
    places_seen,
    step,
)
from transformers.masking_utils import flash_attention_mask

import padwise
from padwise.hf._skipping import _probe

pytestmark = pytest.mark.filterwarnings("error:padwise")

# Their positions are their columns, and they take none.
CANNOT_PAD_LEFT = {"bart"}
if IS_VERSION_4:
    CANNOT_PAD_LEFT |= {"distilbert"}
LLAMA_4 = {"attention_chunk_size": 100, "head_dim": 8, "intermediate_size_mlp": 32}
WIDE = (150, 3, 17, 90, 2, 5, 23, 11, 4, 70, 6, 13)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("model_type", SETTINGS)
def test_the_gradient_is_the_same(model_type, side, prefer):
    if IS_VERSION_4 and model_type == "bart":
        stock = model_of(model_type)
        with pytest.warns(UserWarning, match="lets BartEncoder compute on padding"):
            assert assert_same_step(*pair_of(stock), batch_of(stock, side)) >= 1
        return
    # In transformers 4, T5's decoder calls the encoder's embedding.
    of_decoder = IS_VERSION_4 and model_type == "t5"
    stock, fast = pair_of(model_of(model_type))
    batch = batch_of(stock, side)
    if side == "left" and model_type in CANNOT_PAD_LEFT:
        with pytest.warns(UserWarning, match="pad on the right"):
            assert assert_same_step(stock, fast, batch) == 1
        return
    for layout in "groups", "flat":
        prefer(layout, allowed=allows(model_type, layout))
        with places_seen(fast) as shapes:
            assert assert_same_step(stock, fast, batch) - of_decoder < 0.5
        assert (len(shapes) == 1) == (layout == "flat" and model_type not in NEVER_FLAT)


class TakesNoPositions(transformers.DistilBertModel):
    def forward(self, input_ids, attention_mask, inputs_embeds=None, return_dict=None):
        return super().forward(input_ids, attention_mask, inputs_embeds=inputs_embeds)


def test_a_model_that_takes_no_positions_runs_in_groups():
    stock = TakesNoPositions(model_of("distilbert").config).eval()
    batch = padwise.pad_batch({"input_ids": [[5] * length for length in WIDE]})
    expected, is_real = stock(**batch).last_hidden_state, batch["attention_mask"].bool()
    with places_seen(padwise.hf.skip_padding(stock)) as shapes:
        got = stock(**batch).last_hidden_state
    assert len(shapes) > 1
    torch.testing.assert_close(got[is_real], expected[is_real])


@needs_version_5("no model is flat")
@pytest.mark.parametrize("model_type", ["lfm2", "roberta", "esm"])
def test_without_its_checks_the_flat_layout_would_be_wrong(model_type, prefer, monkeypatch):
    monkeypatch.setattr(_probe.FlatProbe, "run", lambda _: _probe.Verdict(positions="columns"))
    prefer("flat")
    settings = {
        "lfm2": {"layer_types": ["conv", "full_attention"]},
        "esm": {"pad_token_id": 1, "mask_token_id": 199, "token_dropout": True},
    }
    stock = model_of(model_type, "AutoModel", **settings.get(model_type, {}))
    batch = batch_of(stock, labels=None)
    batch["input_ids"][2, :9] = 199
    weights = torch.randn(*batch["input_ids"].shape, 16).to(stock.device)
    weights *= batch["attention_mask"][..., None]
    got, expected = (
        step(model, batch, lambda output: (output[0] * weights).sum())[1]
        for model in pair_of(stock)
    )
    assert gradient_error(got, expected) > 0.01


@pytest.mark.parametrize("model_type", ["bert", "llama", "distilbert"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_random_batches(model_type, side):
    if side == "left" and model_type in CANNOT_PAD_LEFT:
        pytest.skip("it computes on left padding")
    stock, fast = pair_of(model_of(model_type))
    rng = np.random.default_rng(0)
    for seed in range(12):
        lengths = [2, *rng.geometric(0.1, rng.integers(0, 20))]
        batch = batch_of(
            stock, side, lengths, seed=seed, pad_to_multiple_of=int(rng.choice([1, 64]))
        )
        assert_same_step(stock, fast, batch)


@pytest.mark.parametrize(
    ("model_type", "settings", "why"),
    [
        ("convbert", {"embedding_size": 16}, "depend on the padding"),
        ("mobilebert", {"embedding_size": 8, "intra_bottleneck_size": 16}, "depend on the padding"),
        ("big_bird", {"block_size": 8, "num_random_blocks": 2}, "changes its layers"),
    ],
)
def test_a_model_that_depends_on_its_padding_computes_as_before(model_type, settings, why):
    stock, fast = pair_of(model_of(model_type, "AutoModelForMaskedLM", **settings))
    with pytest.warns(UserWarning, match=why) as warned:
        assert assert_same_step(stock, fast, batch_of(stock, lengths=WIDE)) >= 1
    assert len(warned) == 1


@needs_version_5("no model is flat")
def test_rope_that_scales_with_the_width_sees_that_width():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    setting = {"rope_scaling" if IS_VERSION_4 else "rope_parameters": rope}
    stock, fast = pair_of(model_of("llama", max_position_embeddings=100, **setting))
    assert assert_same_step(stock, fast, batch_of(stock)) < 0.5
    for multiple in 1, 64:
        batch = batch_of(stock, lengths=WIDE, pad_to_multiple_of=multiple)
        assert assert_same_step(stock, fast, batch) < 0.5


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {"sliding_window": 80}),
        ("llama4_text", LLAMA_4),
        ("llama4_text", LLAMA_4 | {"no_rope_layer_interval": 2, "floor_scale": 200}),
    ],
)
def test_windows_wider_than_the_first_probe(model_type, settings, side, prefer):
    stock, fast = pair_of(model_of(model_type, "AutoModelForCausalLM", **settings))
    # A layer without RoPE scales its queries by their column, which it counts by itself.
    prefer("flat", allowed="floor_scale" not in settings and not IS_VERSION_4)
    assert assert_same_step(stock, fast, batch_of(stock, side, WIDE)) < 0.5


@needs_version_5("ESM depends on its padding")
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_model_that_counts_a_special_token_in_each_row(side, prefer):
    prefer("flat", allowed=False)
    settings = {"pad_token_id": 1, "mask_token_id": 199, "token_dropout": True}
    stock, fast = pair_of(model_of("esm", "AutoModelForMaskedLM", **settings))
    batch = batch_of(stock, side)
    batch["input_ids"][2].masked_fill_(batch["labels"][2] % 2 == 1, 199)
    assert assert_same_step(stock, fast, batch) < 0.5


@needs_version_5("a decoder cannot be")
@pytest.mark.parametrize("through", ["argument", "config"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_decoder_that_is_made_bidirectional_later(model_type, through, prefer):
    prefer("flat")
    stock, fast = pair_of(model_of(model_type))
    batch = batch_of(stock)
    batch["input_ids"][[2, 6], :9] = batch["input_ids"][0, :9]
    assert_same_step(stock, fast, batch)
    if through == "config":
        stock.config.is_causal = fast.config.is_causal = False
    else:
        batch["is_causal"] = False
    assert assert_same_step(stock, fast, batch) < 0.5


def test_left_padding_with_another_id_than_robertas(prefer):
    stock, fast = pair_of(model_of("roberta"))
    batch = batch_of(stock, "left")
    batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, 0)
    assert IS_VERSION_4 or assert_same_step(stock, fast, batch) < 0.5
    prefer("groups")
    with pytest.warns(UserWarning, match="pad_token_id"):
        assert assert_same_step(stock, fast, batch) == 1


def test_a_real_token_with_robertas_pad_id(prefer):
    stock, fast = pair_of(model_of("roberta"))
    prefer("flat", allowed=allows("roberta", "flat"))
    batch = batch_of(stock)
    batch["input_ids"][2, 4] = stock.config.pad_token_id
    assert assert_same_step(stock, fast, batch) < 0.5


@pytest.mark.parametrize("layout", ["groups", "flat"])
@pytest.mark.parametrize(
    "given",
    [
        "token_type_ids",
        "position_ids",
        "inputs_embeds",
        pytest.param("weights", marks=needs_keywords),
    ],
)
def test_other_inputs_move_with_their_tokens(given, layout, prefer):
    stock, fast = pair_of(model_of("bert"))
    prefer(layout, allowed=allows("bert", layout))
    batch = batch_of(stock)
    ids = batch["input_ids"]
    batch |= {
        "token_type_ids": {given: ids % 2},
        "position_ids": {given: torch.arange(ids.shape[1], device=ids.device).flip(0)[None]},
        "inputs_embeds": {given: torch.randn(*ids.shape, 16).to(ids.device), "input_ids": None},
        "weights": {given: torch.ones(len(ids))},
    }[given]
    assert assert_same_step(stock, fast, batch) < 0.5


@pytest.mark.parametrize("layout", ["groups", "flat"])
def test_every_output_keeps_its_shape_and_has_zeros_at_padding(layout, prefer):
    prefer(layout, allowed=allows("bert", layout))
    stock, fast = pair_of(model_of("bert", "AutoModel"))
    batch = batch_of(stock, labels=None) | {"output_hidden_states": True}
    real = batch["attention_mask"][..., None]
    expected, got = stock(**batch), fast(**batch)
    assert type(got) is type(expected)
    torch.testing.assert_close(got.pooler_output, expected.pooler_output)
    torch.testing.assert_close(got.last_hidden_state, expected.last_hidden_state * real)
    torch.testing.assert_close(got.hidden_states, [it * real for it in expected.hidden_states])
    by_position = fast(batch["input_ids"], batch["attention_mask"].bool(), return_dict=False)
    assert type(by_position) is tuple
    torch.testing.assert_close(by_position, (got.last_hidden_state, got.pooler_output))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda batch: batch.update(output_attentions=True), "attentions are asked for"),
        (lambda batch: batch.update(use_cache=True), "use_cache=True"),
        (lambda batch: batch.update(seq_idx=batch["input_ids"]), "'seq_idx'"),
    ],
)
def test_a_call_that_cannot_be_laid_out_runs_as_before_and_says_so_once(change, why):
    stock, fast = pair_of(model_of("llama", "AutoModel", attention="eager"))
    batch = batch_of(stock, labels=None)
    change(batch)
    with pytest.warns(UserWarning, match=why):
        assert torch.equal(fast(**batch)[0], stock(**batch)[0])
    assert torch.equal(fast(**batch)[0], stock(**batch)[0])


@pytest.mark.parametrize("lengths", [[9] * 8, [40, 39, 38, 40]])
def test_a_batch_with_little_padding_is_left_alone(lengths):
    stock, fast = pair_of(model_of("llama"))
    batch = batch_of(stock, lengths=lengths)
    assert torch.equal(fast(**batch).logits, stock(**batch).logits)


@pytest.mark.parametrize("model_type", ["bert", "llama", "distilbert", "bloom"])
def test_bfloat16(model_type, prefer):
    prefer("flat", allowed=allows(model_type, "flat"))
    stock, fast = pair_of(model_of(model_type).bfloat16())
    batch = batch_of(stock)
    rounded = step(stock, batch)[1]
    exact = step(stock.float(), batch)[1]
    with places_seen(fast) as shapes:
        assert gradient_error(step(fast, batch)[1], exact) < 2 * gradient_error(rounded, exact)
    assert sum(map(np.prod, shapes)) < batch["input_ids"].numel() / 2
    assert (len(shapes) == 1) == (model_type not in NEVER_FLAT)


@pytest.mark.parametrize(("scale", "dtype"), [(0, torch.float32), (1e-4, torch.bfloat16)])
def test_a_leak_that_does_not_reach_the_outputs_yet_is_found(scale, dtype, prefer):
    prefer("flat", allowed=False)
    model = model_of("bloom")
    for layer in model.transformer.h:
        layer.self_attention.dense.weight.data *= scale
    fast = padwise.hf.skip_padding(model.to(dtype))
    with places_seen(fast) as shapes:
        fast(**batch_of(fast))
    assert len(shapes) > 1


@needs_version_5("no model is flat")
def test_flash_attention_gets_one_row_with_its_bounds(prefer):
    def by_bounds(module, query, key, value, mask, cu_seq_lens_q=None, **_):
        """Tells documents apart as FlashAttention does."""
        assert module.config._attn_implementation == "like_flash"
        sees = torch.ones(query.shape[2], query.shape[2], device=query.device).tril().bool()
        if mask is not None:
            sees = (sees & mask[:, None, None]) | sees.triu()
        if cu_seq_lens_q is not None:
            documents = torch.repeat_interleave(cu_seq_lens_q.diff())
            sees &= documents[:, None] == documents
        attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, sees)
        return attended.transpose(1, 2), None

    prefer("flat")
    transformers.AttentionInterface.register("like_flash", by_bounds)
    transformers.AttentionMaskInterface.register("like_flash", flash_attention_mask)
    model = model_of("llama")
    model.config._attn_implementation = "like_flash"
    stock, fast = pair_of(model)
    with places_seen(fast) as shapes:
        assert_same_step(stock, fast, batch_of(stock))
        shared = batch_of(stock)
        shared["input_ids"][2, :10] = shared["input_ids"][0, :10]
        assert_same_step(stock, fast, shared)
    assert shapes == [(1, sum(LENGTHS)), (1, sum(LENGTHS) - 10)]
