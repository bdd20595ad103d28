"""Tries `skip_padding` on causal model types, each shrunk from its default config.

Run it for all types that build tiny, or name some. The tests take a sample.
"""

import copy
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import transformers
from skipping_support import DEVICE, gradient_error, places_seen, step, without_dropout
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import padwise

ALL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, MOST_WEIGHTS = 200, 3_000_000
#: For each size, the settings that get it.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim lru_width emb_dim "
    "attention_hidden_size input_embedding_size output_embedding_size",
    32: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim moe_intermediate_size dff d_ff "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp n_inner "
    "ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size expert_intermediate_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank",
    16: "head_dim v_head_dim qk_head_dim global_head_dim kv_channels index_head_dim mamba_d_head "
    "linear_key_head_dim linear_value_head_dim mamba_head_dim hidden_size_per_layer_input",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim state_size mamba_d_state ssm_state_size "
    "mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size",
    6: "sliding_window",
    4: "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads attention_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SETTINGS = {name: size for size, names in SIZES.items() for name in names.split()}
NEVER_NONE = ("pad_token_id", "head_dim", "num_key_value_heads", "num_experts_per_tok")
#: These give a hybrid of two layers one of each kind, and make its sizes fit together.
HYBRIDS = {
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "attn_layer_indices": [1],
    "block_types": ["recurrent", "attention"],
    "full_attn_idxs": [1],
    "mamba_d_ssm": 128,
    "num_heads": 8,
}


def shrunk(config):
    """Returns the settings of a small config like `config`."""
    settings, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in config.to_dict().items():
        if name in config.sub_configs and isinstance(value, dict):
            own = getattr(config, name)
            settings[name] = shrunk(own) | {"model_type": own.model_type}
        elif name in HYBRIDS:
            settings[name] = HYBRIDS[name]
        elif name in SETTINGS and (isinstance(value, int) or name in NEVER_NONE):
            settings[name] = SETTINGS[name]
        elif name.endswith("_token_id") and value is not None:
            settings[name] = 2
        elif isinstance(value, list) and len(value) == layers and not name.endswith("section"):
            others = [kind for kind in value if kind != value[0]]
            settings[name] = [value[0], (others or value)[0]]
    if {"qk_rope_head_dim", "head_dim"} <= settings.keys():
        settings["head_dim"] = 8
    if "full_attn_idxs" in settings:
        settings.pop("layer_types", None)
    return settings | ({"is_decoder": True} if hasattr(config, "is_decoder") else {})


def tiny(model_type):
    """Returns a model that trains, or None if the type does not build tiny."""
    try:
        settings = shrunk(transformers.AutoConfig.for_model(model_type))
        config = transformers.AutoConfig.for_model(model_type, **settings)
        with torch.device("meta"):
            if (
                transformers.AutoModelForCausalLM.from_config(config).num_parameters()
                > MOST_WEIGHTS
            ):
                return None
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for weight in model.parameters():
            if weight.dim() > 1:
                torch.nn.init.normal_(weight, std=0.1)
        model = without_dropout(model).to(DEVICE).train()
        loss = step(copy.deepcopy(model), batch("right"))[0].loss
    except Exception:
        return None
    return model if loss.isfinite() else None


def rows():
    """Four of them begin with one prompt."""
    rng = np.random.default_rng(0)
    prompt = rng.integers(3, VOCABULARY, 20).tolist()
    own = [rng.integers(3, VOCABULARY, length).tolist() for length in (20, 3, 3, 9, 2, 5, 4)]
    return [prompt * (number < 4) + ids for number, ids in enumerate(own)]


def batch(side):
    padded = padwise.pad_batch({"input_ids": rows()}, objective="causal", padding_side=side)
    return dict(padded.to(DEVICE))


class Result(NamedTuple):
    #: "shares", "flat", "groups" or "stock", for rows that are padded on the right.
    layout: str
    #: The largest error of a gradient, for padding on either side.
    error: float
    #: How far a packed document is from what it is alone, or None if the packs were refused.
    pack_error: float | None
    reasons: list[str]


def tried(stock):
    fast, errors, shapes = padwise.hf.skip_padding(copy.deepcopy(stock)), [], {}
    with warnings.catch_warnings(record=True, action="always") as warned:
        for side in "right", "left":
            torch.manual_seed(0)
            expected = step(stock, batch(side))[1]
            with places_seen(fast) as shapes[side]:
                torch.manual_seed(0)
                errors.append(gradient_error(step(fast, batch(side))[1], expected))
        pack_error = error_of_packs(stock.eval(), fast.eval())
    places, real = sum(map(np.prod, shapes["right"])), sum(map(len, rows()))
    layout = "shares" if 0 < places < real else "flat" if places == real else "groups"
    layout = "stock" if not 0 < places < len(rows()) * 40 else layout
    reasons = [str(own.message) for own in warned if "padwise" in str(own.message)]
    return Result(layout, max(errors), pack_error, reasons)


@torch.no_grad()
def error_of_packs(stock, fast):
    documents = [ids[-9:] for ids in rows()[3:]]
    start = 1 if "create_position_ids_from_input_ids" in str(list(map(dir, stock.modules()))) else 0
    packs = padwise.pad_batch({"input_ids": documents}, padding_free=True, position_ids_start=start)
    try:
        got = fast(**packs.to(DEVICE)).logits[0]
    except padwise.DataError:
        return None
    alone = [stock(input_ids=torch.tensor([ids], device=DEVICE)).logits[0] for ids in documents]
    return float((got - torch.cat(alone)).norm() / torch.cat(alone).norm())


def is_right(result):
    return result.error < 1e-3 and (result.pack_error or 0) < 1e-3


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts = Counter()
    for model_type in sys.argv[1:] or ALL:
        if (model := tiny(model_type)) is None:
            counts["does not build"] += 1
            continue
        try:
            result = tried(model)
        except Exception as error:
            result = Result("raises", np.inf, None, [repr(error)])
        counts.update([result.layout, *([] if is_right(result) else ["WRONG"])])
        counts["packs refused"] += result.pack_error is None
        print(model_type, "" if is_right(result) else "WRONG", *result, flush=True)
    print(dict(counts))
    sys.exit(counts["WRONG"] > 0)
