"""`skip_padding` under the heads and losses that read a backbone's outputs."""

import copy
import dataclasses
import functools
import random
import warnings
from types import MappingProxyType

import numpy as np
import pytest
import torch
import transformers
from hf_support import IS_VERSION_4, needs_keywords, needs_version_5
from skipping_support import (
    DEVICE,
    allows,
    assert_same_step,
    batch_of,
    gradient_error,
    gradients,
    model_of,
    pair_of,
    places_seen,
    step,
)

import padwise

pytestmark = pytest.mark.filterwarnings("error:padwise")


@pytest.mark.parametrize("layout", ["groups", "flat"])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "albert", "llama", "gpt2"])
def test_sequence_classification(model_type, layout, prefer):
    # ALBERT pools with code of its own, which cannot be called again on the rows.
    prefer(layout, allowed=allows(model_type, layout) and model_type != "albert")
    stock, fast = pair_of(model_of(model_type, "AutoModelForSequenceClassification"))
    assert assert_same_step(stock, fast, batch_of(stock, labels="classes")) < 0.5


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_a_classifier_that_reads_the_first_column_of_left_padding(model_type):
    stock, fast = pair_of(model_of(model_type, "AutoModelForSequenceClassification"))
    with pytest.warns(UserWarning, match="to their left|reads the outputs at padded places"):
        assert assert_same_step(stock, fast, batch_of(stock, "left", labels="classes")) >= 1


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_token_classification_scores_the_first_token_too(model_type, side):
    stock, fast = pair_of(model_of(model_type, "AutoModelForTokenClassification"))
    batch = batch_of(stock, side)
    batch["labels"] = (batch["input_ids"] % 2).masked_fill(batch["attention_mask"] == 0, -100)
    assert assert_same_step(stock, fast, batch) < 0.5


@pytest.mark.parametrize("seed", range(8))
def test_a_coarse_loss_is_not_mistaken_for_one_that_shifts_its_labels(seed):
    stock, fast = pair_of(model_of("distilbert").bfloat16())
    batch = batch_of(stock, lengths=(200, 3, 4, 5), seed=seed)
    fast(**batch)
    batch["labels"][:, 0], batch["labels"][:, 1:] = 7, -100
    torch.testing.assert_close(fast(**batch).loss, stock(**batch).loss, rtol=0.05, atol=0)


def test_multiple_choice():
    stock, fast = pair_of(model_of("bert", "AutoModelForMultipleChoice"))
    batch = {name: it.view(6, 2, -1) for name, it in batch_of(stock, labels=None).items()}
    batch["labels"] = torch.arange(6, device=DEVICE) % 2
    assert assert_same_step(stock, fast, batch) < 0.5


def test_a_model_of_images_and_text():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=model_of("llama", vocab_size=201).config,
        vision_config=transformers.CLIPVisionConfig(image_size=4, patch_size=4, **sizes),
        image_token_index=200,
    )
    stock, fast = pair_of(transformers.LlavaForConditionalGeneration(config).to(DEVICE))
    batch = batch_of(stock.model.language_model) | {
        "pixel_values": torch.randn(12, 3, 4, 4).to(DEVICE)
    }
    batch["input_ids"][:, 0] = 200
    for _ in range(2):
        assert_same_step(stock, fast, batch)


def test_question_answering_spreads_its_softmax_over_the_padding():
    stock, fast = pair_of(model_of("bert", "AutoModelForQuestionAnswering"))
    batch = batch_of(stock, labels="classes")
    batch["start_positions"] = batch["end_positions"] = batch.pop("labels")
    with pytest.warns(UserWarning, match="question answering"):
        assert_same_step(stock, fast, batch, tolerance=1e-9)
    assert assert_same_step(stock, fast, batch, tolerance=1e-9) == 1


@pytest.mark.parametrize("model_type", ["llama", pytest.param("bert", marks=needs_keywords)])
def test_the_head_of_a_language_model_gets_only_real_tokens(model_type):
    stock, fast = pair_of(model_of(model_type))
    batch, seen = batch_of(stock), []
    batch["labels"][:, 0] = batch["input_ids"][:, 0]
    fast.get_output_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    assert_same_step(stock, fast, batch | {"num_items_in_batch": torch.tensor(77)})
    assert seen[-1].shape[:2] == (1, batch["attention_mask"].sum())
    assert not fast(**batch).logits[batch["attention_mask"] == 0].any()


@pytest.mark.parametrize("side", ["right", "left"])
def test_labels_that_involve_padding(side):
    stock, fast = pair_of(model_of("llama"))
    batch = batch_of(stock, side)
    assert assert_same_step(stock, fast, batch) < 0.5
    ids = batch["input_ids"]
    labels = ids if side == "right" else ids.masked_fill(batch["attention_mask"] == 0, -100)
    with pytest.warns(UserWarning, match="set those to -100"):
        assert assert_same_step(stock, fast, batch | {"labels": labels}) == 1
    assert assert_same_step(stock, fast, batch) < 0.5


class Pooled(torch.nn.Module):
    """A user's own model. It changes the dict that it is given."""

    def __init__(self, pool):
        super().__init__()
        self.encoder, self.pool = model_of("bert", "AutoModel"), pool
        self.norm = torch.nn.BatchNorm1d(16, device=DEVICE)

    def forward(self, batch):
        mask = batch.pop("attention_mask")
        hidden = self.encoder(batch["input_ids"], mask).last_hidden_state
        return self.norm(self.pool(hidden, mask[..., None])).pow(3).mean()


def own_step(model, batch):
    model.zero_grad()
    model(dict(batch)).backward()
    return gradients(model)


def test_a_module_that_pools_with_the_mask():
    stock, fast = pair_of(Pooled(lambda hidden, mask: (hidden * mask).sum(1) / mask.sum(1)))
    batch = batch_of(stock.encoder)
    with places_seen(fast.encoder) as shapes:
        assert gradient_error(own_step(fast, batch), own_step(stock, batch)) < 1e-4
    assert IS_VERSION_4 or (len(shapes) == 1 and shapes[0][0] < 6)  # There, BERT is not flat.
    torch.testing.assert_close(fast.norm.state_dict(), stock.norm.state_dict())


@pytest.mark.parametrize(
    "pool",
    [
        lambda hidden, _: hidden.mean(1),
        lambda hidden, _: hidden.amax(1),
        lambda hidden, _: hidden[:, -1],
    ],
)
def test_a_module_that_pools_without_it(pool):
    stock, fast = pair_of(Pooled(pool))
    batch = batch_of(stock.encoder)
    with pytest.warns(UserWarning, match="pooling without the mask"):
        assert gradient_error(own_step(fast, batch), own_step(stock, batch)) < 1e-6
    assert gradient_error(own_step(fast, batch), own_step(stock, batch)) < 1e-6


class Stateful(torch.nn.Module):
    """Changes its buffer, its attributes and its inputs, and draws random numbers."""

    def __init__(self, masks):
        super().__init__()
        self.encoder, self.masks = model_of("bert", "AutoModel"), masks
        self.average = torch.nn.Buffer(torch.ones(16, device=DEVICE))
        self.draws, self.calls = [], 0

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        pooled = (hidden * attention_mask[..., None] if self.masks else hidden).mean(1)
        labels -= 1
        self.calls += 1
        self.draws.append(random.random() + np.random.rand() + float(torch.rand(())))
        self.average.lerp_(pooled.detach().mean(0), 0.5)
        return (pooled * self.average * labels[:, None]).sum() * self.draws[-1]


@pytest.mark.parametrize("masks", [True, False])
def test_the_check_of_a_module_leaves_no_trace(masks):
    results = []
    for model in pair_of(Stateful(masks)):
        transformers.set_seed(0)
        batch, draws = batch_of(model.encoder, labels="classes"), model.draws
        with places_seen(model.encoder) as shapes, warnings.catch_warnings(action="ignore"):
            steps = [step(model, batch, lambda loss: loss) for _ in range(2)]
        results.append([steps, batch, draws, model.calls, model.average])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert (shapes[-1] != batch["input_ids"].shape) == masks


@dataclasses.dataclass
class Embedded:
    embedding: torch.Tensor


@dataclasses.dataclass(slots=True)
class Slotted:
    embedding: torch.Tensor


class Beside(torch.nn.Module):
    """Returns a harmless tensor, and in a container one that reads the padding."""

    def __init__(self, container):
        super().__init__()
        self.encoder, self.container = model_of("bert", "AutoModel"), container

    @torch.no_grad()
    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        return hidden[:, 0], self.container(hidden.mean(1))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Slotted, lambda it: it.embedding),
        (lambda it: MappingProxyType({"embedding": it}), lambda it: it["embedding"]),
    ],
)
def test_tensors_are_checked_in_any_container(wrap, unwrap):
    stock, fast = pair_of(Beside(wrap))
    batch = batch_of(stock.encoder)
    inputs = batch["input_ids"], batch["attention_mask"]
    with pytest.warns(UserWarning, match="reads the outputs"):
        got = fast(*inputs)
    torch.testing.assert_close(unwrap(got[1]), unwrap(stock(*inputs)[1]), rtol=0, atol=0)


def test_a_cache_may_be_passed_by_position():
    results = []
    models = pair_of(model_of("gpt2", "AutoModel").eval())
    batch = batch_of(models[0])
    for model in models:
        with torch.no_grad():
            output = model(
                batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=True
            )
            mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
            following = model(
                batch["input_ids"][:, :1], output.past_key_values, attention_mask=mask
            )
        results.append(following.last_hidden_state)
    torch.testing.assert_close(*results)


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = model_of("bert", "AutoModel")

    @torch.no_grad()
    def forward(self, batch, task):
        hidden = self.encoder(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        if task == "in place":
            batch["embedding"] = hidden.mean(1)
            return None
        results = {"first": hidden[:, 0], "scores": hidden.sum(2), "mean": hidden.mean(1)}
        results |= {"dataclass": Embedded(hidden.mean(1)), "list": hidden.mean(1).tolist()}
        return results[task]


@pytest.mark.parametrize("task", ["mean", "dataclass", "in place", "list"])
def test_each_task_of_a_module_is_checked_however_it_answers(task):
    stock, fast = pair_of(Embedder())
    batches = [batch_of(stock.encoder) for _ in range(2)]
    for harmless in "first", "scores":
        fast(batches[1], harmless)
    expected = stock(batches[0], task)
    with pytest.warns(UserWarning, match="reads the outputs|found no tensor"):
        got = fast(batches[1], task)
    got, expected = (getattr(it, "embedding", it) for it in (got, expected))
    torch.testing.assert_close([got, batches[1]], [expected, batches[0]], rtol=0, atol=0)


def unmasked(output, mask):
    return output[0].mean(1).square().sum()


def normalized(output, mask):
    return (
        (output[0] / output[0].norm(dim=-1, keepdim=True) * mask[..., None]).sum(1).square().sum()
    )


def masked(output, mask):
    return (output[0] * mask[..., None]).square().sum()


@pytest.mark.parametrize("loss", [unmasked, normalized])
@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForCausalLM"])
def test_a_loss_outside_the_model_that_reads_padding_raises(auto_class, loss):
    stock, fast = pair_of(model_of("llama", auto_class))
    batch, later = batch_of(stock, labels=None), copy.deepcopy(fast)
    loss, harmless = (
        functools.partial(own, mask=batch["attention_mask"]) for own in (loss, masked)
    )
    with pytest.raises(
        padwise.DataError, match=r"This step is wrong.*skip_padding\(model, False\)"
    ):
        step(fast, batch, loss)
    assert gradient_error(step(fast, batch, loss)[1], step(stock, batch, loss)[1]) < 1e-6
    for own in harmless, harmless, loss:
        step(later, batch, own)
    with pytest.raises(padwise.DataError, match="The last step was wrong"):
        later(**batch)


def test_a_float16_step_that_overflows_is_not_taken_for_such_a_loss():
    fast = padwise.hf.skip_padding(model_of("llama", "AutoModel").half())
    batch = batch_of(fast, labels=None)
    found = step(fast, batch, lambda output: masked(output, batch["attention_mask"]) * torch.inf)[1]
    assert not all(gradient.isfinite().all() for gradient in found.values())


def test_a_classifier_that_looks_for_another_pad_id():
    model = model_of("gpt2", "AutoModelForSequenceClassification", pad_token_id=99).eval()
    stock, fast = pair_of(model)
    batch = batch_of(stock, labels=None)
    with torch.no_grad():
        torch.testing.assert_close(fast(**batch).logits, stock(**batch).logits)
        batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, 0)
        with pytest.warns(UserWarning, match="reads the outputs at padded places"):
            assert torch.equal(fast(**batch).logits, stock(**batch).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loss_function_that_is_set_later_gets_the_rows(dtype):
    def by_rows(logits, labels, **_):
        losses = torch.nn.functional.cross_entropy(
            logits[:, :-1].float().mT, labels[:, 1:], reduction="none"
        )
        return (losses.sum(1) / (labels[:, 1:] != -100).sum(1)).mean()

    stock, fast = pair_of(model_of("llama").to(dtype))
    batch, tolerance = batch_of(stock), 1e-4 if dtype == torch.float32 else 0.05
    step(fast, batch)
    stock.loss_function = fast.loss_function = by_rows
    assert assert_same_step(stock, fast, batch, tolerance) < 0.5


def test_a_head_whose_weights_are_still_zero():
    model = Pooled(lambda hidden, _: hidden.mean(1))
    torch.nn.init.zeros_(model.norm.weight)
    torch.nn.init.ones_(model.norm.bias)
    stock, fast = pair_of(model)
    batch = batch_of(stock.encoder)
    with pytest.warns(UserWarning, match="pooling without the mask"):
        assert gradient_error(own_step(fast, batch), own_step(stock, batch)) < 1e-6


@needs_version_5("the model is another")
def test_a_model_of_images_that_makes_its_own_masks_says_so():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=model_of("gemma3_text").config,
        vision_config=transformers.SiglipVisionConfig(image_size=4, patch_size=2, **sizes),
        mm_tokens_per_image=1,
    )
    stock, fast = pair_of(transformers.Gemma3ForConditionalGeneration(config).to(DEVICE))
    batch = batch_of(stock.model.language_model)
    batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    with pytest.warns(UserWarning, match="text-only class"):
        assert_same_step(stock, fast, batch)
    assert_same_step(stock, fast, batch)


def test_a_contrastive_loss_under_sentence_transformers(bert, tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model_of("bert", "AutoModel", vocab_size=len(bert)).save_pretrained(tmp_path)
    bert.save_pretrained(tmp_path)
    stock = sentence_transformers.SentenceTransformer(str(tmp_path), device=DEVICE)
    fast = padwise.hf.skip_padding(copy.deepcopy(stock))
    texts = [" ".join(["word", "other"] * length) for length in (30, 1, 2, 9, 4, 3, 5, 6)]
    for model in stock, fast:
        sides = [model.preprocess(it) for it in (texts, [f"{it} more" for it in texts])]
        sides = [sentence_transformers.util.batch_to_device(it, DEVICE) for it in sides]
        encoder = next(it for it in model.modules() if isinstance(it, transformers.BertModel))
        with places_seen(encoder) as shapes:
            MultipleNegativesRankingLoss(model.train())(sides, None).backward()
    assert sum(rows * width for rows, width in shapes) < len(texts) * 62
    assert gradient_error(gradients(fast), gradients(stock)) < 1e-3
    assert fast.encode(texts) == pytest.approx(stock.encode(texts), abs=1e-4)
