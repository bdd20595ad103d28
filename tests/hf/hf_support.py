"""Tiny random models, random rows, and the comparison of batches."""

import numpy as np
import pytest
import torch
import transformers

VOCABULARY = 200
IS_VERSION_4 = transformers.__version__.startswith("4.")
CACHE = "past_key_values" if IS_VERSION_4 else "cache"


def needs_version_5(why):
    return pytest.mark.skipif(IS_VERSION_4, reason=f"in transformers 4, {why}")


needs_keywords = needs_version_5("most models refuse keywords that they do not know")


def sampling(strategy):
    """As training arguments."""
    if not IS_VERSION_4:
        return {"train_sampling_strategy": strategy}
    return {"group_by_length": True} if strategy == "group_by_length" else pytest.skip(strategy)


def trl():
    """It needs a later `datasets` than the oldest that padwise does."""
    return pytest.importorskip("trl")


def sft_collator(*arguments, **options):
    module = pytest.importorskip("trl.trainer.sft_trainer")
    return module.DataCollatorForLanguageModeling(*arguments, **options)


def preference_collator(*arguments, **options):
    module = pytest.importorskip("trl.trainer.dpo_trainer")
    return module.DataCollatorForPreference(*arguments, **options)


def tiny(model_type, auto_class, seed=0, attention=None, **overrides):
    """Weights are large, so that any token that a model sees moves its output."""
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "vocab_size": VOCABULARY,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if model_type == "t5":
        sizes |= {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    if hasattr(transformers.AutoConfig.for_model(model_type), "num_key_value_heads"):
        sizes["num_key_value_heads"] = 2
    config = transformers.AutoConfig.for_model(model_type, **(sizes | overrides))
    torch.manual_seed(seed)
    return getattr(transformers, auto_class).from_config(config, attn_implementation=attention)


class Recorder:
    """Keeps the keyword arguments and the output of each call of a model."""

    def __init__(self, model):
        self.batches, self.outputs = [], []
        model.register_forward_hook(self._record, with_kwargs=True)

    def _record(self, model, arguments, batch, output):
        self.batches.append(dict(batch))
        self.outputs.append(output)


def token_lists(rng, rows, longest=12, shortest=1, low=3):
    lengths = rng.integers(shortest, longest + 1, rows)
    return [rng.integers(low, VOCABULARY, length).tolist() for length in lengths]


def like(rng, lists, high=2):
    return [rng.integers(0, high, len(each)).tolist() for each in lists]


def assert_same_batch(got, expected):
    assert set(got) == set(expected)
    for key, value in expected.items():
        assert type(got[key]) is type(value), key
        if isinstance(value, np.ndarray | torch.Tensor):
            assert (got[key].dtype, got[key].shape) == (value.dtype, value.shape), key
            assert got[key].tolist() == value.tolist(), key
        else:
            assert got[key] == value, key


def with_cache_off(batch):
    """Returns a stock batch, plus the key that padwise adds to it if it is packed."""
    return {**batch, "use_cache": False}
