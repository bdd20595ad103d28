"""A model that skips padding, with the other things that people do to a model."""

import copy
import inspect
import pickle
from pathlib import Path
from types import SimpleNamespace

import accelerate
import peft
import pytest
import torch
import transformers
from hf_support import CACHE, IS_VERSION_4, needs_version_5
from skipping_support import (
    DEVICE,
    assert_same_step,
    batch_of,
    gradient_error,
    model_of,
    pair_of,
    step,
)

import padwise
from padwise._models.observer import _allows_tf32
from real_ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("error:padwise")


@pytest.mark.parametrize("patched_first", [False, True])
def test_lora(patched_first):
    def with_lora(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock, fast = with_lora(model_of("llama")), model_of("llama")
    skip = padwise.hf.skip_padding
    fast = with_lora(skip(fast)) if patched_first else skip(with_lora(fast))
    assert assert_same_step(stock, fast, batch_of(stock)) < 0.5


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "distilbert"])
def test_gradient_checkpointing(model_type, reentrant):
    stock, fast = pair_of(model_of(model_type))
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    stock.config.use_cache = False
    assert assert_same_step(stock, fast, batch_of(stock)) < 0.5


def test_autocast_as_accelerate_adds_and_removes_it():
    stock, fast = pair_of(model_of("llama"))
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    try:
        stock, fast = accelerator.prepare(stock, fast)
        assert inspect.signature(fast.forward) == inspect.signature(stock.forward)
        assert assert_same_step(stock, fast, batch_of(stock), tolerance=0.05) < 0.5
        stock, fast = (
            accelerator.unwrap_model(it, keep_fp32_wrapper=False) for it in (stock, fast)
        )
        assert assert_same_step(stock, fast, batch_of(stock)) < 0.5
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize(
    ("model_type", "auto_class", "labels"),
    [("llama", None, "tokens"), ("bert", "AutoModelForSequenceClassification", "classes")],
)
def test_torch_compile_compiles_the_layers_a_few_times(model_type, auto_class, labels):
    stock, fast = pair_of(model_of(model_type, auto_class, num_hidden_layers=1))
    graphs = []

    def backend(graph, _):
        graphs.extend([graph] if "scaled_dot_product_attention" in graph.code else [])
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(fast, backend=backend)
    for longest in range(30, 42):
        batch = batch_of(stock, lengths=(longest, *range(2, longest // 2)), labels=labels)
        expected = step(stock, batch)[1]
        step(compiled, batch)
        got = {name: it.grad for name, it in fast.named_parameters()}
        assert gradient_error(got, expected) < 1e-4
    assert 1 <= len(graphs) <= 4
    if not IS_VERSION_4:  # whose Llama cannot collect them when it is compiled
        assert not compiled(**batch, output_hidden_states=True).hidden_states[0][1, -1].any()


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(
    ("model_type", "side"), [("llama", "left"), ("gpt2", "left"), ("t5", "right")]
)
def test_generating_after_training(model_type, side, use_cache):
    models = pair_of(model_of(model_type))
    for model in models:
        step(model, batch_of(model))
        torch.optim.SGD(model.parameters(), 0.1).step()
    prompts = batch_of(model, side, labels=None) | {"max_new_tokens": 5, "use_cache": use_cache}
    assert torch.equal(*(model.eval().generate(**prompts) for model in models))


def test_a_cache_is_computed_only_when_it_is_asked_for_or_passed_back():
    stock, fast = pair_of(model_of("llama").eval())
    batch = batch_of(stock, "left", labels=None)
    got, expected = (model(**batch, use_cache=True)[CACHE] for model in (fast, stock))
    assert torch.equal(got.layers[1].keys, expected.layers[1].keys)
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    got, expected = (
        it(batch["input_ids"][:, -1:], mask, **{CACHE: it(**batch)[CACHE]}).logits
        for it in (fast, stock)
    )
    assert torch.equal(got, expected)
    with pytest.raises(AttributeError, match="use_cache=True"):
        fast(**batch)[CACHE].get_seq_length()


@pytest.mark.parametrize(
    ("model_type", "task"),
    [
        ("llama", "CAUSAL_LM"),
        pytest.param("t5", "SEQ_2_SEQ_LM", marks=needs_version_5("PEFT fails on T5")),
    ],
)
def test_prefix_tuning_is_not_idle_in_silence(model_type, task):
    config = peft.PrefixTuningConfig(task_type=task, num_virtual_tokens=3)
    stock, fast = pair_of(peft.get_peft_model(model_of(model_type), config))
    with pytest.warns(UserWarning, match="prefix tuning"):
        assert gradient_error(*(step(it, batch_of(stock))[1] for it in (fast, stock))) < 1e-6


def test_an_adapter_for_each_row():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    stock, fast = pair_of(peft.get_peft_model(model_of("llama"), config).eval())
    batch = batch_of(stock) | {"adapter_names": ["default", "__base__"] * 6}
    with pytest.warns(UserWarning, match="from row to row"):
        torch.testing.assert_close(fast(**batch).loss, stock(**batch).loss)


@pytest.mark.skipif(not hasattr(torch.compiler, "is_exporting"), reason="needs torch 2.7")
def test_export_sees_the_model_as_it_was():
    stock, fast = pair_of(model_of("bert", "AutoModelForSequenceClassification").eval())
    batch = batch_of(stock, labels=None)
    exported = torch.export.export(fast, (), batch).module()
    other = {name: it.flip(0) for name, it in batch.items()}
    torch.testing.assert_close(exported(**other).logits, stock(**other).logits)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_skips_padding_with_its_own_weights(clone):
    stock, original = pair_of(model_of("llama"))
    step(original, batch_of(stock))
    fast = clone(original)
    for weight in original.parameters():
        weight.data.zero_()
    assert assert_same_step(stock, fast, batch_of(stock)) < 0.5


def test_a_stored_pickle_of_the_patches():
    """It holds what `skip_padding` added to each module, and each module as its name."""
    stock, fast = model_of("llama"), model_of("llama")
    with (Path(__file__).parents[1] / "fixtures" / "skip-padding-v1.pickle").open("rb") as file:

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(fast.get_submodule)

        for name, attributes in Unpickler(file).load().items():
            vars(fast.get_submodule(name)).update(attributes)
    assert assert_same_step(stock, fast, batch_of(stock)) < 0.5
    assert assert_same_step(stock, padwise.hf.skip_padding(fast, False), batch_of(stock)) == 1


def test_saving(tmp_path):
    stock, fast = pair_of(model_of("llama"))
    torch.testing.assert_close(fast.state_dict(), stock.state_dict(), rtol=0, atol=0)
    fast.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert assert_same_step(stock, loaded, batch_of(stock)) == 1


def test_twice_is_once_and_undoing_leaves_no_trace():
    stock = model_of("llama")
    attributes = [set(vars(it)) for it in stock.modules()]
    fast = padwise.hf.skip_padding(pair_of(stock)[1])
    assert padwise.hf.skip_padding(fast, False) is fast
    assert [set(vars(it)) for it in fast.modules()] == attributes
    assert assert_same_step(stock, fast, batch_of(stock)) == 1


def test_the_checks_draw_no_random_numbers_and_keep_the_mode():
    model = model_of("bert", "AutoModelForSequenceClassification")
    model.bert.embeddings.eval()
    modes, state = [it.training for it in model.modules()], torch.get_rng_state()
    padwise.hf.skip_padding(model)(**batch_of(model, lengths=(100, 3, 4, 5), labels="classes"))
    assert torch.equal(torch.get_rng_state(), state)
    assert [it.training for it in model.modules()] == modes


def test_inference_mode_and_then_training():
    stock, fast = pair_of(model_of("llama"))
    batch = batch_of(stock, lengths=(100, 3, 4, 5))
    with torch.inference_mode():
        torch.testing.assert_close(fast(**batch).loss, stock(**batch).loss)
    assert assert_same_step(stock, fast, batch) < 0.6


@needs_version_5("only the trainer can switch NEFTune on")
def test_neftune_draws_the_same_noise():
    from transformers.integrations.neftune import activate_neftune

    stock, fast = pair_of(model_of("llama"))
    results = []
    for model in stock, fast:
        activate_neftune(model, 5.0)
        torch.manual_seed(0)
        results.append(step(model, batch_of(model, pad_to_multiple_of=64)))
    assert gradient_error(results[1][1], results[0][1]) < 1e-4
    assert not results[1][0].logits[:, -1].any()


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), "bert"])
def test_what_holds_no_model_is_refused(model):
    with pytest.raises(TypeError, match="skip_padding needs"):
        padwise.hf.skip_padding(model)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="fully_shard needs a GPU there")
def test_two_ranks_whose_batches_differ(tmp_path):
    results = run_on_ranks(Path(__file__).with_name("skip_on_ranks.py"), tmp_path)
    own_modules = "a module that communicates", "late padding", "repeated calls"
    for name in *own_modules, "a check that fails", "packs":
        assert max(results.pop(name)) < 1e-4, name
    assert len(results) == 9
    for name, ranks in results.items():
        assert max(rank["error"] for rank in ranks) < 1e-4, name
        is_refused = name in ("fully_shard bloom", "reentrant bloom")
        assert [rank["share"] < 0.7 for rank in ranks] == [not is_refused] * 2, name
        assert [len(rank["warnings"]) for rank in ranks] == [is_refused] * 2, name


@pytest.mark.parametrize(
    ("name", "on", "off"), [("fp32_precision", "tf32", "ieee"), ("allow_tf32", True, False)]
)
def test_tf32_widens_the_tolerance_under_its_new_and_its_old_name(monkeypatch, name, on, off):
    for value in (on, off):
        monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(**{name: value}))
        assert _allows_tf32() == (value == on)
