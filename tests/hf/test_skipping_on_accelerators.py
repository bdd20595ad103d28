"""What `skip_padding` may cost on an accelerator. Without one, it is counted on the CPU."""

import copy

import numpy as np
import peft
import pytest
import torch
from counting import Events, LiveBytes
from hf_support import VOCABULARY, needs_version_5
from skipping_support import (
    DEVICE,
    assert_same_step,
    batch_of,
    gradient_error,
    model_of,
    pair_of,
    step,
)
from test_skipping_prefixes import branching_rows, padded

import padwise
from padwise.hf._skipping import _attention, _blocks, _head_calls, _token_head, _varlen

pytestmark = [pytest.mark.filterwarnings("error:padwise"), needs_version_5("no model is flat")]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    for module in _attention, _blocks:
        monkeypatch.setattr(module, "takes_any_shape", lambda device: False)
    for module in _head_calls, _token_head:
        monkeypatch.setattr(module, "zeros", lambda size, like: like.new_zeros(size))


def peak_of(model, batch, mode):
    with LiveBytes() as counted, torch.set_grad_enabled(mode == "training"):
        output = model(**batch | {"labels": None} if mode == "logits" else batch)
        if mode == "training":
            output.loss.backward()
    model.zero_grad()
    return counted.peak


MEMORY_CASES = {
    "mostly padding": [250, *range(5, 110, 15)],
    "an eighth of padding": [250, *[212] * 7],
    "hardly any": [250, *[245] * 7],
}


@pytest.mark.parametrize("mode", ["training", "loss", "logits"])
@pytest.mark.parametrize("model_type", ["llama", "bert", "bloom"])
def test_no_step_takes_more_memory_than_stock(model_type, mode):
    stock, fast = pair_of(
        model_of(model_type, vocab_size=4000 if mode == "logits" else 600, hidden_size=32)
    )
    # The first batch is narrow, so that the others also show what a new width costs.
    for lengths in [[100, *[20] * 7], *MEMORY_CASES.values()]:
        batch = batch_of(stock, lengths=lengths)
        assert peak_of(fast, batch, mode) <= 1.05 * peak_of(stock, batch, mode), lengths


@pytest.mark.parametrize("kind", ["shared", "packs", "classes"])
def test_nor_does_a_step_of_another_kind(kind):
    auto_class = "AutoModelForSequenceClassification" if kind == "classes" else None
    stock, fast = pair_of(model_of("llama", auto_class, hidden_size=32))
    rows = [[*range(3, 200), *[number] * 40] for number in range(3, 11)]
    batch = {
        "shared": lambda: padded(rows),
        "packs": lambda: padded([row[::-1][: 20 * row[-1]] for row in rows], padding_free=True),
        "classes": lambda: batch_of(
            stock, lengths=MEMORY_CASES["an eighth of padding"], labels="classes"
        ),
    }[kind]()
    assert peak_of(fast, batch, "training") <= 1.05 * peak_of(stock, batch, "training")


def events_of(model, batch):
    with Events() as events:
        model(**batch).loss.backward()
    return events


@pytest.mark.parametrize("kind", ["right", "left", "shared", "packs", "classes", "groups"])
def test_a_warm_step_waits_once_more_than_stock_and_before_the_first_layer(kind):
    auto_class = "AutoModelForSequenceClassification" if kind == "classes" else None
    stock, fast = pair_of(model_of("bloom" if kind == "groups" else "llama", auto_class))
    batch = {
        "shared": padded(branching_rows()),
        "packs": padded(branching_rows(), padding_free=True),
        "classes": batch_of(stock, labels="classes"),
        "left": batch_of(stock, "left"),
    }.get(kind) or batch_of(stock)
    names, stock_names = (
        [events_of(model, batch).names for _ in range(3)][-1] for model in (fast, stock)
    )
    assert names[:2] == ["wait", "embedding"]
    assert names.count("wait") <= stock_names.count("wait") + 1


@pytest.mark.parametrize("packs", [False, True])
def test_attention_has_few_shapes_and_the_checks_few_tokens(packs):
    rng, stock, fast = np.random.default_rng(0), *pair_of(model_of("llama", num_hidden_layers=1))
    counts = Events(), Events()
    for _ in range(40):
        rows = [rng.integers(3, VOCABULARY, 2 + rng.geometric(0.02)) for _ in range(8)]
        batch = padded(rows, pad_to_multiple_of=128, padding_free=packs)
        for model, events in zip((stock, fast), counts, strict=True):
            with events:
                model(**batch)
    assert counts[1].shapes <= counts[0].shapes or (packs and len(counts[1].shapes) <= 32)
    assert counts[1].places <= 2000


def test_patching_calls_nothing_and_groups_are_checked_at_doubling_widths():
    with Events() as events:
        fast = padwise.hf.skip_padding(model_of("bloom"))
    assert "embedding" not in events.names
    checked = []
    for width in range(40, 400, 12):
        with Events() as events:
            fast(**batch_of(fast, lengths=(width, 3)))
        checked += [width] * bool(events.places)
    assert len(checked) <= 5


@pytest.mark.parametrize("model_type", ["llama", "mistral", "bert", "modernbert"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_attention_in_the_shape_of_the_batch(model_type, side):
    stock, fast = pair_of(model_of(model_type))
    assert assert_same_step(stock, fast, batch_of(stock, side)) < 0.5
    if model_type in ("llama", "mistral"):
        assert assert_same_step(stock, fast, padded(branching_rows(), padding_side=side)) < 0.8


def test_a_model_whose_layers_have_hooks_that_move_their_inputs():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    stock = model_of("llama")
    fast = copy.deepcopy(stock)
    for module in fast, fast.model.embed_tokens, *fast.model.layers, fast.lm_head:
        add_hook_to_module(module, AlignDevicesHook(DEVICE, io_same_device=module is fast))
    assert assert_same_step(stock, padwise.hf.skip_padding(fast), batch_of(stock)) < 0.5


def packs_and_rows():
    rng = np.random.default_rng(0)
    rows = [rng.integers(3, VOCABULARY, length) for length in (300, 5, 129, 40, 7, 128, 2)]
    return padded(rows, padding_free=True), padded(rows)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_packs_in_buckets(model_type, monkeypatch):
    monkeypatch.setattr(_blocks, "_BUCKET_PLACES", 256)
    (stock, fast), (packs, rows) = pair_of(model_of(model_type)), packs_and_rows()
    fast.gradient_checkpointing_enable()
    assert gradient_error(step(fast, packs)[1], step(stock, rows)[1]) < 1e-4


@pytest.mark.parametrize("is_right", [True, False])
def test_the_variable_length_kernel_is_used_only_if_it_agrees(is_right, monkeypatch):
    calls = []

    def kernel(query, key, value, bounds, longest, scale):
        calls.append(len(query))
        documents = torch.repeat_interleave(bounds.diff())
        sees = ((documents[:, None] == documents) | (not is_right)).tril()
        by_head = (tensor.transpose(0, 1) for tensor in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(
            *by_head, sees, scale=scale
        ).transpose(0, 1)

    monkeypatch.setattr(_varlen, "is_allowed", lambda query: True)
    monkeypatch.setattr(_varlen, "_attend", kernel)
    monkeypatch.setattr(_varlen, "_verdicts", {})
    (stock, fast), (packs, rows) = pair_of(model_of("llama")), packs_and_rows()
    assert gradient_error(step(fast, packs)[1], step(stock, rows)[1]) < 1e-4
    assert (max(calls) > 500) == is_right


@needs_cuda
def test_cuda_takes_the_variable_length_kernel_for_packs_in_bfloat16(monkeypatch):
    monkeypatch.setattr(_varlen, "_verdicts", {})
    stock, fast = pair_of(model_of("llama", hidden_size=128))
    packs, rows = packs_and_rows()
    exact = step(stock, rows)[1]
    with torch.autocast("cuda", torch.bfloat16):
        got, rounded = step(fast, packs)[1], step(stock, rows)[1]
    assert gradient_error(got, exact) < 2 * gradient_error(rounded, exact)
    assert list(_varlen._verdicts.values()) == [True]


@needs_cuda
def test_cuda_counts_the_memory_and_the_waits_as_the_cpu_does():
    config = peft.LoraConfig(task_type="CAUSAL_LM")
    stock, fast = pair_of(
        peft.get_peft_model(model_of("llama", vocab_size=8000, hidden_size=128), config)
    )
    batch, peaks = batch_of(stock, lengths=MEMORY_CASES["an eighth of padding"]), []
    for model in stock, stock, fast:
        torch.cuda.reset_peak_memory_stats()
        step(model, batch)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] <= 1.05 * peaks[1]
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            fast(**batch).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) <= 2
