"""`padwise.hf.compare` measures rightly, and changes nothing."""

import copy
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from hf_support import IS_VERSION_4, needs_version_5, tiny
from skipping_support import DEVICE, batch_of, gradients, model_of, places_seen
from trainer_support import (
    answers,
    classifier,
    dpo,
    fast,
    language_model,
    online,
    rows,
    sentences,
    sft,
    word_tokenizer,
)

import padwise
from padwise.hf import compare
from padwise.hf._compare import measuring
from padwise.hf._skipping import _planner, _probe, _scope

pytestmark = pytest.mark.filterwarnings("error:padwise")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return word_tokenizer(tmp_path_factory.mktemp("words"))


@needs_version_5("there is no flat layout")
def test_it_counts_the_first_batches_and_prints_a_short_table():
    model = model_of("llama")
    batches = [batch_of(model, seed=seed) for seed in range(3)]
    comparison = compare(model, batches, steps=2)
    masks = [batch["attention_mask"] for batch in batches[:2]]
    assert comparison.places == sum(mask.numel() for mask in masks)
    assert comparison.real_tokens == comparison.computed_tokens == sum(mask.sum() for mask in masks)
    assert (comparison.layout, comparison.reasons) == ("flat", {})
    assert 0 < comparison.gradient_error < 1e-4
    assert (comparison.peak_bytes is None) == (comparison.stock_peak_bytes is None)
    assert (comparison.peak_bytes is None) == (DEVICE == "cpu")
    table = str(comparison)
    assert len(table.splitlines()) <= 7
    device = "CPU" if DEVICE == "cpu" else torch.cuda.get_device_name()
    for part in ("padwise 0.", transformers.__version__, "LlamaForCausalLM", device, "71% padding"):
        assert part in table


def test_the_times_are_warm_and_in_turns(monkeypatch):
    model, calls, spent = model_of("llama"), [], []
    monkeypatch.setattr(measuring, "time", types.SimpleNamespace(perf_counter=lambda: sum(spent)))

    def loss(model, batch):
        is_stock = _scope.current_scope().is_unpatched
        calls.append(is_stock)
        spent.append(100 if len(calls) <= 5 else 3 if is_stock else 1)
        return model(**batch).loss

    comparison = compare(model, [batch_of(model)] * 2, loss=loss)
    assert calls[5:9] == [False, True, True, False]
    assert (comparison.stock_seconds, comparison.seconds) == (6, 2)


def test_no_check_is_timed_under_a_loss_of_ones_own(monkeypatch):
    events, model = [], model_of("llama")
    for owner, name in (measuring.Meter, "start"), (_planner.Planner, "_check"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, n=name, f=real: (events.append(n), f(*a))[1])
    compare(model, [batch_of(model)], loss=lambda model, batch: model(**batch).loss)
    assert events == ["_check"] * (len(events) - 2) + ["start"] * 2
    assert "_check" in events


def test_stock_is_stock_in_the_threads_of_a_backward_pass_too():
    model, shapes = model_of("llama"), {True: set(), False: set()}

    def loss(model, batch):
        with places_seen(model) as seen, ThreadPoolExecutor(1) as thread:
            output = thread.submit(model, **batch).result()
        shapes[_scope.current_scope().is_unpatched].update(seen)
        return output.loss

    compare(model, [batch := batch_of(model)], loss=loss)
    assert shapes[True] == {batch["input_ids"].shape} != shapes[False]


def test_weights_that_only_the_loss_holds_keep_their_gradients():
    model, head = model_of("llama", "AutoModel"), torch.nn.Linear(16, 1, device=DEVICE)
    head.bias.grad = torch.ones_like(head.bias)
    batch = batch_of(model, labels=None)
    compare(model, [batch], loss=lambda model, batch: head(model(**batch)[0][:, 0]).sum())
    assert (head.weight.grad, head.bias.grad.item()) == (None, 1)


def test_the_clock_waits_for_every_device(monkeypatch):
    events = []
    backend = types.SimpleNamespace(
        synchronize=lambda device: events.append(f"wait for {device.index}"),
        reset_peak_memory_stats=lambda device: None,
        max_memory_allocated=lambda device: 100 + device.index,
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    clock = types.SimpleNamespace(perf_counter=lambda: events.append("clock") or 0)
    monkeypatch.setattr(measuring, "time", clock)
    weights = [types.SimpleNamespace(device=torch.device("cuda", index)) for index in (0, 1, 0)]
    meter = measuring.Meter([types.SimpleNamespace(parameters=lambda: weights)])
    meter.start()
    meter.seconds()
    assert events == ["wait for 0", "wait for 1", "clock"] * 2
    assert meter.peak_bytes() == 201


def test_the_gradient_error_is_without_dropout_and_shows_a_difference():
    model = tiny("bert", "AutoModelForMaskedLM").to(DEVICE)
    batches, weights = [batch_of(model)], iter([1] * 6 + [1.5])
    assert compare(model, batches).gradient_error < 1e-4
    assert model.bert.embeddings.dropout.p == model.config.hidden_dropout_prob == 0.1
    differing = compare(model, batches, loss=lambda own, batch: own(**batch).loss * next(weights))
    assert differing.gradient_error == pytest.approx(0.5, rel=1e-3)


def test_reasons_for_groups_and_for_no_gain():
    model = model_of("mamba")
    grouped = compare(model, [batch_of(model)])
    assert (grouped.layout, list(grouped.reasons)) == ("groups", ["flat"])
    assert grouped.real_tokens <= grouped.computed_tokens < grouped.places
    equal = compare(model, [batch_of(model, lengths=[9] * 4)])
    assert (equal.layout, equal.computed_tokens) == ("stock", 36)
    assert "would not save a tenth" in equal.reasons["groups"]


def test_a_loss_that_reads_padding_is_a_reason():
    model = model_of("llama")
    comparison = compare(model, [batch_of(model)], loss=lambda own, batch: own(**batch)[1].mean())
    assert (comparison.layout, comparison.gradient_error) == ("stock", 0)
    assert "reads outputs at padded places" in comparison.reasons["groups"]


def test_an_exception_in_a_check_is_a_reason(monkeypatch):
    monkeypatch.setattr(_probe.FlatProbe, "run", lambda _: {}["lost"])
    model = model_of("llama")
    assert "KeyError('lost')" in str(compare(model, [batch_of(model)]))


@pytest.mark.skipif(IS_VERSION_4, reason="in transformers 4, nothing is shared")
def test_dropout_is_a_reason_unless_the_model_was_told_to_share(tokenizer, tmp_path):
    trainer = answers(tokenizer, tmp_path, transformers.Trainer)
    trainer.model = model_of("gpt2")
    trainer.model.transformer.drop.p = 0.1
    assert "share_prefixes=True" in compare(trainer, steps=1).reasons["shared prefixes"]
    padwise.hf.skip_padding(trainer.model, share_prefixes=True)
    shared = compare(trainer, steps=1)
    assert not shared.reasons
    assert shared.computed_tokens < shared.real_tokens / 3


def draws():
    return random.random(), np.random.random(), float(torch.rand((), device=DEVICE))


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_a_model_and_its_loader_are_left_as_they_were(is_patched, fails):
    model = tiny("bert", "AutoModelForMaskedLM").to(DEVICE).eval()
    model.cls.norm = torch.nn.BatchNorm1d(1).to(DEVICE)
    padwise.hf.skip_padding(model, is_patched).cls.train()
    model(**batch_of(model)).loss.backward()
    data = padwise.Dataset({"input_ids": rows()})
    loader = padwise.Loader(data, padwise.Collator(objective="causal"), batch_size=4, shuffle=True)

    def loss(model, batch):
        own = model(**batch).loss
        model.cls.norm(torch.rand(3, 1, device=DEVICE) + sum(draws()))
        return None if fails else own

    def state():
        modes = [part.training for part in model.modules()]
        forwards = [vars(part).get("forward") for part in model.modules()]
        return modes, forwards, b"padwise" in pickle.dumps(model.bert), loader.state_dict()

    transformers.set_seed(0)
    expected_draws, before = draws(), state()
    tensors = copy.deepcopy(model.state_dict()), gradients(model)
    transformers.set_seed(0)
    if fails:
        with pytest.raises(ValueError, match="needs a loss that has a gradient"):
            compare(model, loader, loss=loss, steps=2)
    else:
        comparison = compare(model, loader, loss=loss, steps=2)
        assert comparison.computed_tokens < comparison.places
    assert (draws(), state()) == (expected_draws, before)
    torch.testing.assert_close((model.state_dict(), gradients(model)), tensors, rtol=0, atol=0)


def seeded_masks(tokenizer, folder, is_stock):
    trainer = language_model(tokenizer, folder, mlm=True)
    if is_stock:
        trainer.data_collator = transformers.DataCollatorForLanguageModeling(tokenizer, seed=3)
    else:
        trainer.data_collator = padwise.Collator(tokenizer, objective=padwise.MaskedLM(seed=3))
    return trainer


TRAINERS = {
    "stock masks": lambda *given: seeded_masks(*given, is_stock=True),
    "own masks, sped up": lambda *given: fast(seeded_masks(*given, is_stock=False)),
    "bfloat16": lambda *given: classifier(*given, bf16=True),
    "sft with lora": lambda *given: sft(*given, lora=True),
    "dpo, sped up": lambda *given: fast(dpo(*given)),
    "grpo": online,
    "sentences": sentences,
}


@pytest.mark.parametrize("build", TRAINERS.values(), ids=TRAINERS)
def test_a_run_after_it_equals_a_run_without_it(build, tokenizer, tmp_path, capsys):
    def run(is_compared):
        transformers.set_seed(0)
        trainer = build(tokenizer, tmp_path)
        if is_compared:
            comparison = compare(trainer, steps=2)
            assert comparison.computed_tokens < comparison.places / 2
            assert comparison.gradient_error < (0.05 if trainer.args.bf16 else 1e-3)
        trainer.train()
        logs = [
            {
                name: value
                for name, value in log.items()
                if "time" not in name and "second" not in name
            }
            for log in trainer.state.log_history
        ]
        said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("padwise")]
        return trainer.model.state_dict(), logs, said

    (expected, *expected_logs), (got, *logs) = run(False), run(True)
    exact = {"rtol": 0, "atol": 0} if DEVICE == "cpu" else {}
    torch.testing.assert_close(got, expected, **exact)
    assert logs == expected_logs or DEVICE != "cpu"


def test_after_a_run_it_measures_as_before(tokenizer, tmp_path):
    trainer = fast(sft(tokenizer, tmp_path, bf16=True))
    before = compare(trainer, steps=2)
    trainer.train()
    after = compare(trainer, steps=2)
    assert (after.layout, after.reasons) == (before.layout, before.reasons)
    assert after.computed_tokens < after.places / 2


def test_bad_arguments(tokenizer, tmp_path):
    trainer = classifier(tokenizer, tmp_path)
    batch = batch_of(trainer.model, labels="classes")
    with pytest.raises(TypeError, match="pass its model"):
        compare(trainer, [batch])
    for batches in (None, batch):
        with pytest.raises(TypeError, match=r"\[batch\]"):
            compare(trainer.model, batches)
    with pytest.raises(ValueError, match="no batches"):
        compare(trainer.model, [])
    with pytest.raises(ValueError, match="steps must be at least 1"):
        compare(trainer, steps=0)
    trainer.is_fsdp_enabled = True
    with pytest.raises(ValueError, match="uses neither"):
        compare(trainer)
