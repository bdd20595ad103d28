"""A head gets only the tokens that predict a target, where nothing reads its other outputs."""

import numpy as np
import peft
import pytest
import torch
import transformers
from hf_support import IS_VERSION_4, VOCABULARY, needs_keywords, trl
from skipping_support import DEVICE, gradient_error, gradients, model_of, pair_of
from trainer_support import arguments

import padwise

pytestmark = pytest.mark.filterwarnings("error:padwise")


def batch_of(kind, share=0.2, seed=0):
    """About `share` of its tokens are targets, some of them within a prefix that rows share."""
    rng = np.random.default_rng(seed)
    prefix = rng.integers(3, VOCABULARY, 30 if kind == "shared" else 0).tolist()
    lengths = [30] * 6 if kind == "equal" else [60, 3, 9, 20, 2, 14]
    ids = [[*prefix, 3 + row, *rng.integers(3, VOCABULARY, n)] for row, n in enumerate(lengths)]
    masks = [(rng.random(len(row)) < share).astype(int).tolist() for row in ids]
    options = {"packed": {"padding_free": True}, "left": {"padding_side": "left"}}.get(kind, {})
    rows = {"input_ids": ids, "completion_mask": masks}
    return dict(padwise.pad_batch(rows, objective="causal", **options).to(DEVICE))


def tokens_in_head(model, call):
    """Returns what `call` does, and how many tokens the output layer got with gradients on."""
    sizes = []

    def note(_, args):
        sizes.append(args[0].shape[:-1].numel() * torch.is_grad_enabled())

    with model.get_output_embeddings().register_forward_pre_hook(note):
        return call(), sum(sizes)


def step_under(kind, model, batch, folder, **options):
    trainer = kind(model, arguments(folder, **options))
    model.zero_grad()
    loss, tokens = tokens_in_head(model, lambda: trainer.compute_loss(model, dict(batch)))
    loss.backward()
    return float(loss.detach()), gradients(model), tokens


def assert_same_step(model, batch, folder, kind=transformers.Trainer, **options):
    """Returns how many tokens the patched head got."""
    expected, got = (step_under(kind, own, batch, folder, **options) for own in pair_of(model))
    assert got[0] == pytest.approx(expected[0], rel=1e-4)
    assert gradient_error(got[1], expected[1]) < 1e-4
    return got[2]


KINDS = ["right", "left", "equal", "shared", pytest.param("packed", marks=needs_keywords)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "bloom", "bert"])
def test_a_stock_loss_gets_only_its_targets(model_type, kind, tmp_path):
    if model_type in ("bloom", "bert") and kind == "packed":
        pytest.skip("the stock model is no reference for packs")
    batch = batch_of(kind)
    targets = int((batch["labels"] != -100).sum())
    # A causal head may also get each target itself, so that it can shift the labels.
    most = (1 if model_type == "bert" else 2) * targets + 2
    assert 0 < assert_same_step(model_of(model_type), batch, tmp_path) <= most


def test_under_lora_too(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    batch, model = batch_of("equal"), peft.get_peft_model(model_of("llama"), config)
    assert assert_same_step(model, batch, tmp_path) < batch["labels"].numel() / 2


@pytest.mark.parametrize("kind", ["right", "shared"])
def test_a_batch_without_targets_adds_nothing(kind, tmp_path):
    model, batch = padwise.hf.skip_padding(model_of("llama")), batch_of(kind, share=0)
    trainer = transformers.Trainer(model, arguments(tmp_path))
    loss = trainer.compute_loss(model, batch, num_items_in_batch=torch.tensor(7))
    loss.backward()
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients(model).values())


class Penalizing(transformers.Trainer):
    def compute_loss(self, model, inputs):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        return loss + outputs.logits.square().mean()


class Penalized(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.get_output_embeddings = model, model.get_output_embeddings

    def forward(self, **batch):
        outputs = self.model(**batch)
        return {"loss": outputs.loss + outputs.logits.square().mean()}


def penalize(model, args, outputs):
    return {"loss": outputs.loss + outputs.logits.square().mean()}


@pytest.mark.parametrize("reader", ["subclass", "wrapper", "hook", "smoothing"])
def test_any_other_reader_gets_all_logits(reader, tmp_path):
    model, batch = model_of("llama"), batch_of("equal")
    if reader == "hook":
        model.register_forward_hook(penalize)
    tokens = assert_same_step(
        Penalized(model) if reader == "wrapper" else model,
        batch,
        tmp_path,
        Penalizing if reader == "subclass" else transformers.Trainer,
        label_smoothing_factor=0.1 * (reader == "smoothing"),
    )
    assert tokens == batch["labels"].numel()


@pytest.mark.parametrize("share", [0, 0.2, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_the_fused_head_of_trl_scores_each_target_once(kind, share, monkeypatch):
    utils, batch = trl().trainer.utils, batch_of(kind, share)
    stock, changed = model_of("llama"), model_of("llama")
    for model in stock, changed:
        utils.add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    padwise.hf.skip_padding(changed)
    score, sizes = utils._ChunkedLogProbFunction.apply, []

    def counted(states, *others):
        sizes.append(len(states))
        return score(states, *others)

    monkeypatch.setattr(utils._ChunkedLogProbFunction, "apply", counted)
    weights = torch.rand(batch["labels"][:, 1:].shape, device=DEVICE)
    expected, got = (model(**batch, fused_lm_head=True) for model in (stock, changed))
    torch.testing.assert_close(dict(got), dict(expected), rtol=1e-4, atol=1e-4)
    targets = int(expected.label_mask.sum())
    assert sizes[-1] <= 2 * targets + 1
    if kind == "shared" and share == 1 and not IS_VERSION_4:
        assert sizes[-1] < targets - 4 * 29
    if share:
        for output in expected, got:
            (output.loss + (output.log_probs * weights).mean()).backward()
        assert gradient_error(gradients(changed), gradients(stock)) < 1e-4
