"""Batches that are not only text: the loss of tiny real models, and the inputs of many more."""

import re
import types

import numpy as np
import pytest
import torch
import transformers as hf
from hf_support import needs_keywords
from torch.nn.utils.rnn import pad_sequence

from padwise import Collator, DataError, Dataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LENGTHS = (6, 3)
TOKENIZER = types.SimpleNamespace(pad_token_id=1)


def padded(rows, value=0, width=None, dtype=None):
    rows = [torch.as_tensor(row, dtype=dtype)[:width] for row in rows]
    widest = rows[0].new_zeros(width or 0, *rows[0].shape[1:])
    return pad_sequence([*rows, widest], batch_first=True, padding_value=value)[:-1]


def mask_of(rows, width=None):
    return padded([[1] * len(row) for row in rows], 0, width)


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


def collated(columns, **options):
    return Collator(TOKENIZER, **options)(Dataset(columns))


def assert_same_loss(model, batch, by_hand, **arguments):
    model.eval()
    torch.testing.assert_close(model(**batch, **arguments).loss, model(**by_hand, **arguments).loss)


def test_layoutlm(rng):
    ids = [rng.integers(2, 50, n) for n in LENGTHS]
    boxes = [np.sort(rng.integers(0, 1000, (n, 4))) for n in LENGTHS]
    labels = [rng.integers(0, 2, n) for n in LENGTHS]
    batch = collated(
        {"input_ids": ids, "bbox": boxes, "labels": labels},
        pad_to_multiple_of=8,
        mask_names={"bbox": None},
    )
    by_hand = {
        "input_ids": padded(ids, 1, 8),
        "attention_mask": mask_of(ids, 8),
        "bbox": padded(boxes, 0, 8),
        "labels": padded(labels, -100, 8),
    }
    model = hf.LayoutLMForTokenClassification(hf.LayoutLMConfig(vocab_size=50, **SMALL))
    assert_same_loss(model, batch, by_hand)


@needs_keywords
def test_whisper(rng):
    features, labels = rng.normal(size=(2, 8, 20)), [rng.integers(3, 50, n) for n in LENGTHS]
    batch = collated({"input_features": features, "labels": labels}, max_length=4, truncation=True)
    by_hand = {"input_features": torch.tensor(features).float(), "labels": padded(labels, -100, 4)}
    sizes = {
        f"{side}_{it}": 1 for side in ("encoder", "decoder") for it in ("layers", "attention_heads")
    }
    ids = {f"{kind}_token_id": 1 for kind in ("pad", "bos", "eos", "decoder_start")}
    config = hf.WhisperConfig(
        vocab_size=50, d_model=16, num_mel_bins=8, max_source_positions=10, **sizes, **ids
    )
    assert_same_loss(hf.WhisperForConditionalGeneration(config), batch, by_hand)


def test_wav2vec2(rng):
    audio, labels = [rng.normal(size=n) for n in (4000, 2000)], [[3, 4, 5], [6]]
    columns = {"input_values": audio, "labels": labels}
    with pytest.raises(DataError, match="mask_names"):
        collated(columns)
    by_hand = {
        "input_values": padded(audio, dtype=torch.float32),
        "attention_mask": mask_of(audio),
        "labels": padded(labels, -100),
    }
    config = hf.Wav2Vec2Config(vocab_size=10, conv_dim=[8] * 7, feat_extract_norm="layer", **SMALL)
    batch = collated(columns, mask_names={"input_values": "attention_mask"})
    assert_same_loss(hf.Wav2Vec2ForCTC(config), batch, by_hand)


@needs_keywords
def test_clip(rng):
    ids, images = [rng.integers(3, 50, n) for n in LENGTHS], rng.normal(size=(2, 3, 16, 16))
    batch = collated({"input_ids": ids, "pixel_values": images}, max_length=5, truncation=True)
    by_hand = {
        "input_ids": padded(ids, 1, 5),
        "attention_mask": mask_of(ids, 5),
        "pixel_values": torch.tensor(images).float(),
    }
    config = hf.CLIPConfig(
        text_config={"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 2, **SMALL},
        vision_config={"image_size": 16, "patch_size": 8, **SMALL},
    )
    assert_same_loss(hf.CLIPModel(config), batch, by_hand, return_loss=True)


def test_reward_pairs(rng):
    columns, by_hand = {}, {}
    for side, lengths in (("chosen", LENGTHS), ("rejected", (2, 5))):
        ids = [rng.integers(2, 50, n) for n in lengths]
        columns |= {f"input_ids_{side}": ids, f"attention_mask_{side}": [[1] * n for n in lengths]}
        by_hand |= {f"input_ids_{side}": padded(ids, 1), f"attention_mask_{side}": mask_of(ids)}
    config = hf.RobertaConfig(vocab_size=50, num_labels=1, initializer_range=1.0, **SMALL)
    model = hf.RobertaForSequenceClassification(config).eval()

    def loss(batch):
        chosen, rejected = (
            model(batch[f"input_ids_{side}"], batch[f"attention_mask_{side}"]).logits
            for side in ("chosen", "rejected")
        )
        return -torch.nn.functional.logsigmoid(chosen - rejected).mean()

    torch.testing.assert_close(loss(collated(columns)), loss(by_hand))


#: The shape of a row's value in each column. "L" is the length of its text.
INPUTS = {
    "LayoutLMv3": {"bbox": ("L", 4), "pixel_values": (3, 12, 12)},
    "LayoutLMv2": {"bbox": ("L", 4), "image": (3, 12, 12)},
    "TAPAS": {"token_type_ids": ("L", 7), "numeric_values": ("L",)},
    "MarkupLM": {"xpath_tags_seq": ("L", 10), "xpath_subs_seq": ("L", 10)},
    "LUKE": {"entity_ids": (3,), "entity_attention_mask": (3,), "entity_position_ids": (3, 10)},
    "Longformer": {"global_attention_mask": ("L",)},
    "ViLT": {"pixel_values": (3, 12, 12), "pixel_mask": (12, 12)},
    "LLaVA-NeXT": {"pixel_values": (2, 3, 12, 12), "image_sizes": (2,)},
    "Idefics3": {"pixel_values": (2, 3, 12, 12), "pixel_attention_mask": (2, 12, 12)},
    "Gemma 3": {"token_type_ids": ("L",), "pixel_values": (3, 12, 12)},
    "Qwen2-VL": {"pixel_values": (4, 12), "image_grid_thw": (3,), "mm_token_type_ids": ("L",)},
    "Mllama": {
        "aspect_ratio_ids": (1,),
        "aspect_ratio_mask": (1, 4),
        "cross_attention_mask": ("L", 1, 4),
    },
    "Qwen2-Audio": {"input_features": (8, 20), "feature_attention_mask": (20,)},
    "VisualBERT": {"visual_embeds": (3, 12), "visual_attention_mask": (3,)},
    "CLAP": {"input_features": (1, 20, 8), "is_longer": (1,)},
    "TRL SFT": {"completion_mask": ("L",), "assistant_masks": ("L",)},
    "TRL GRPO": {"old_per_token_logps": ("L",), "tool_mask": ("L",), "advantages": ()},
    "TRL reward": {"input_ids_j": ("L",), "attention_mask_j": ("L",), "margin": ()},
    "TRL DPO": {"prompt_ids": ("L",), "chosen_ids": (5,), "ref_chosen_logps": ()},
    "TRL KTO": {"answer_input_ids": ("L",), "answer_attention_mask": ("L",), "kl": ()},
}


@pytest.mark.parametrize("model", INPUTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"max_length": 5, "truncation": True}, {"padding_side": "left", "pad_to_multiple_of": 8}],
    ids=["plain", "cut", "moved"],
)
def test_each_input_comes_out_right_or_is_refused_until_it_has_a_role(model, options, rng):
    shapes = {"input_ids": ("L",), **INPUTS[model]}
    columns = {
        name: [rng.integers(2, 9, [n if size == "L" else size for size in shape]) for n in LENGTHS]
        for name, shape in shapes.items()
    }
    # Larger numbers in the mask of a text would number its documents.
    for name in columns.keys() & {"attention_mask_j", "answer_attention_mask"}:
        columns[name] = list(map(np.ones_like, columns[name]))
    roles, batch = {}, None
    while batch is None:
        try:
            batch = collated(columns, roles=roles, **options)
        except DataError as error:
            (name,) = re.findall(r"column '(\w+)' has no known role", str(error))
            roles = with_role(roles, name, shapes[name])
    is_real = batch["attention_mask"].bool()
    for name, rows in columns.items():
        if shapes[name][:1] == ("L",):
            kept = np.concatenate([row[: options.get("max_length")] for row in rows])
            assert np.array_equal(batch[name][is_real], kept), name
            assert "input_ids" in name or not batch[name][~is_real].any(), name
        else:
            assert np.array_equal(batch[name], np.stack(rows)), name


def with_role(roles, name, shape):
    assert name not in (*roles, "bbox", "pixel_values", "input_features", "token_type_ids")
    return roles | {name: "per_token" if shape[:1] == ("L",) else "features"}
