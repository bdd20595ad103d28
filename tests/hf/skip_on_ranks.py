"""Run by torchrun: steps with and without `skip_padding`, on batches that differ between ranks."""

import contextlib
import copy
import json
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
from skipping_support import LENGTHS, batch_of, gradient_error, model_of, pair_of, places_seen, step
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer

import padwise
from padwise.hf._skipping import _probe

#: For each step, the lengths on either rank. One has no padding at first, and one gets wider.
STEPS = [([5] * 4, LENGTHS), (LENGTHS, (90, 2, 3, 4, 5, 6)), ((70, 9, 8, 7, 6, 5, 4), [7] * 2)]
MODELS = {
    "llama": (None, "tokens"),
    "bert": ("AutoModelForSequenceClassification", "classes"),
    "bloom": (None, "tokens"),
}


def sharded(model):
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            fully_shard(module)
    return fully_shard(model)


def reentrant(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return DistributedDataParallel(model)


def whole(gradients):
    return {name: getattr(it, "full_tensor", it.clone)() for name, it in gradients.items()}


def compare(wrap, model_type):
    auto_class, labels = MODELS[model_type]
    stock, fast = pair_of(model_of(model_type, auto_class))
    wrapped, errors, places = (wrap(stock), wrap(fast)), [], 0
    with places_seen(fast) as shapes, warnings.catch_warnings(record=True) as warned:
        for lengths in STEPS:
            batch = batch_of(stock, lengths=lengths[distributed.get_rank()], labels=labels)
            errors.append(gradient_error(*(whole(step(it, batch)[1]) for it in wrapped)))
            places += batch["input_ids"].numel()
    return {
        "error": max(errors),
        "share": sum(rows * width for rows, width in shapes) / places,
        "warnings": [str(it.message) for it in warned if "padwise" in str(it.message)],
    }


def compare_with_a_failing_check():
    """Rank 1 gets its weights only after sharding, and its checks raise."""
    stock, rank = model_of("llama"), distributed.get_rank()
    fast = padwise.hf.skip_padding(copy.deepcopy(stock).to("meta" if rank else "cpu"))
    sharded(fast).to_empty(device="cpu")
    fast.load_state_dict(sharded(stock).state_dict())
    for own, other in zip(fast.buffers(), stock.buffers(), strict=True):
        own.copy_(other)
    errors = []
    failing = mock.patch.object(_probe, "_FLAT_MASK", None) if rank else contextlib.nullcontext()
    with failing, warnings.catch_warnings(action="ignore"):
        for lengths in STEPS:
            batch = batch_of(stock, lengths=lengths[rank])
            errors.append(gradient_error(*(whole(step(it, batch)[1]) for it in (fast, stock))))
            with torch.no_grad():
                fast.eval()(**batch)
            fast.train().state_dict()
    return max(errors)


def compare_packs():
    """The ranks have other numbers of documents, and Bloom takes them in a single call."""
    errors = []
    for model_type in "llama", "bloom":
        stock, fast = map(sharded, pair_of(model_of(model_type)))
        lengths = STEPS[1][distributed.get_rank()]
        packs, rows = (batch_of(stock, lengths=lengths, padding_free=it) for it in (True, False))
        errors.append(gradient_error(whole(step(fast, packs)[1]), whole(step(stock, rows)[1])))
    return max(errors)


class Communicating(torch.nn.Module):
    """Pools without the mask, which only a rank with padding can find out."""

    def __init__(self):
        super().__init__()
        self.encoder = model_of("llama", "AutoModel")

    def forward(self, input_ids, attention_mask):
        distributed.all_reduce(tokens := attention_mask.sum())
        return self.encoder(input_ids, attention_mask)[0].mean(1).pow(3).sum() / tokens


def compare_communicating():
    models = [DistributedDataParallel(it) for it in pair_of(Communicating())]
    batch = batch_of(
        models[0].module.encoder, lengths=STEPS[0][distributed.get_rank()], labels=None
    )
    with warnings.catch_warnings(action="ignore"):
        return gradient_error(*(step(it, batch, lambda loss: loss)[1] for it in models))


def compare_late_padding():
    """Rank 0 meets its first padding in the second call, when it cannot check the module alone."""
    stock, fast = pair_of(Communicating().eval())
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for lengths in STEPS[0][distributed.get_rank()], LENGTHS:
            batch = batch_of(stock.encoder, lengths=lengths, labels=None)
            error = abs(float(fast(**batch) / stock(**batch)) - 1)
    return error


class Embedding(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = model_of("bert", "AutoModel")
        self.encoder.embeddings.dropout.p = 0.5

    def forward(self, input_ids, attention_mask):
        return self.encoder(input_ids, attention_mask)[0][:, 0]


def compare_repeated_calls():
    """As GradCache does, it embeds two batches without gradients, and then again with them."""
    model, passes = padwise.hf.skip_padding(Embedding()), []
    for has_gradients in False, True:
        torch.manual_seed(0)
        with torch.set_grad_enabled(has_gradients):
            batches = [batch_of(model.encoder, labels=None, seed=seed) for seed in range(2)]
            passes.append(torch.cat([model(**batch).detach() for batch in batches]))
    return float((passes[0] - passes[1]).abs().max())


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    wraps = {"ddp": DistributedDataParallel, "reentrant": reentrant, "fully_shard": sharded}
    results = {f"{name} {it}": compare(wrap, it) for name, wrap in wraps.items() for it in MODELS}
    results["a check that fails"] = compare_with_a_failing_check()
    results["packs"] = compare_packs()
    results["late padding"] = compare_late_padding()
    results["repeated calls"] = compare_repeated_calls()
    results["a module that communicates"] = compare_communicating()
    Path(sys.argv[1], f"{distributed.get_rank()}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()
