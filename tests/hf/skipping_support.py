"""Models with and without `skip_padding`, and what each computes."""

import contextlib
import copy

import numpy as np
import torch
from hf_support import CACHE, IS_VERSION_4, VOCABULARY, tiny

import padwise

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTHS = (40, 3, 17, 9, 2, 5, 23, 11, 4, 7, 6, 13)
WINDOW = 6

#: What each needs beside the sizes of `tiny`.
ENCODERS = {
    "bert": {},
    "roberta": {"pad_token_id": 1},
    "xlm-roberta": {"pad_token_id": 1},
    "electra": {"embedding_size": 16},
    "distilbert": {"hidden_dim": 32},
    "deberta-v2": {"relative_attention": True, "pooler_hidden_size": 16},
    "modernbert": {"local_attention": WINDOW},
    "mpnet": {"pad_token_id": 1},
    "albert": {"embedding_size": 8},
}
DECODERS = {
    "gpt2": {},
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"sliding_window": WINDOW, "num_local_experts": 4, "output_router_logits": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": WINDOW},
    "gemma3_text": {"head_dim": 8, "sliding_window": WINDOW},
    "phi3": {"sliding_window": WINDOW},
    "olmo2": {},
    "gpt_neox": {},
    "falcon": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "bloom": {},
    "mpt": {},
    "mamba": {},
}
_BART = {
    f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")
}
ENCODER_DECODERS = {"t5": {}, "bart": _BART | {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}}
SETTINGS = ENCODERS | DECODERS | ENCODER_DECODERS
#: These mix tokens outside the attention that `transformers` lets others replace.
NEVER_FLAT = {"deberta-v2", "mpnet", "bloom", "mpt", "mamba", "t5", "bart"}
if IS_VERSION_4:
    NEVER_FLAT = set(SETTINGS)


def allows(model_type, layout):
    return layout == "groups" or model_type not in NEVER_FLAT


def model_of(model_type, auto_class=None, **overrides):
    """In training mode without dropout, with weights large enough for any leak to show."""
    usual = (
        "MaskedLM"
        if model_type in ENCODERS
        else "CausalLM"
        if model_type in DECODERS
        else "Seq2SeqLM"
    )
    auto_class = auto_class or f"AutoModelFor{usual}"
    model = tiny(model_type, auto_class, **SETTINGS.get(model_type, {}) | overrides)
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=0.3)
    return without_dropout(model).to(DEVICE).train()


def without_dropout(model):
    for module in model.modules():
        for holder in (module, getattr(module, "config", module)):
            for name, value in vars(holder).items():
                if isinstance(value, float) and (name == "p" or "drop" in name):
                    setattr(holder, name, 0.0)
    return model


def pair_of(model):
    """The model, and a copy that skips padding."""
    return model, padwise.hf.skip_padding(copy.deepcopy(model))


def batch_of(model, side="right", lengths=LENGTHS, labels="tokens", seed=0, **options):
    rng = np.random.default_rng(seed)
    rows = {"input_ids": [rng.integers(3, VOCABULARY, length) for length in lengths]}
    options |= {"pad_value": model.config.pad_token_id, "padding_side": side}
    for number, ids in enumerate(rows["input_ids"]):
        ids[:1] = 3 + number  # No two rows begin alike by chance.
    batch = padwise.pad_batch(rows, objective="causal" if labels == "tokens" else None, **options)
    if labels == "classes":
        batch["labels"] = torch.arange(len(lengths)) % 2
    return dict(batch.to(DEVICE))


@contextlib.contextmanager
def places_seen(model):
    """The shape of the ids in each call of the first embedding, while gradients are on."""
    shapes = []
    has_encoder = model.config.is_encoder_decoder and hasattr(model, "get_encoder")
    backbone = model.get_encoder() if has_encoder else model

    def note(module, args):
        if torch.is_grad_enabled():
            shapes.append(tuple(args[0].shape))

    with backbone.get_input_embeddings().register_forward_pre_hook(note):
        yield shapes


def step(model, batch, loss_of=lambda output: output.loss):
    """The output, and the gradient of the loss by parameter."""
    model.zero_grad()
    output = model(**batch)
    loss_of(output).backward()
    return output, gradients(model)


def gradients(model):
    return {name: it.grad.clone() for name, it in model.named_parameters() if it.grad is not None}


def gradient_error(got, expected):
    assert got.keys() == expected.keys()
    got, expected = (
        torch.cat([it.flatten().float() for it in each.values()]) for each in (got, expected)
    )
    return float((got - expected).norm() / expected.norm())


def assert_same_step(stock, fast, batch, tolerance=1e-4):
    """Returns the share of the batch's places that `fast` computed on."""
    expected, expected_gradients = step(stock, batch)
    with places_seen(fast) as shapes:
        got, got_gradients = step(fast, batch)
    assert [*got] in ([*expected], [*expected, CACHE])
    torch.testing.assert_close(got.loss, expected.loss, rtol=tolerance, atol=0)
    assert gradient_error(got_gradients, expected_gradients) < tolerance
    if "logits" in expected:
        assert got.logits.shape == expected.logits.shape
        real = batch["attention_mask"].bool() if got.logits.dim() == 3 else slice(None)
        scale = float(expected.logits.detach().abs().max())
        torch.testing.assert_close(
            got.logits[real], expected.logits[real], rtol=0, atol=tolerance * scale
        )
    return sum(map(np.prod, shapes)) / batch["attention_mask"].numel()
