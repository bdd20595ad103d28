"""Delivery to devices. Without a GPU, mocks stand in for torch's CUDA calls."""

import collections
import contextlib
import dataclasses
import threading

import pytest
import torch

from loading_samples import dataset, plain
from padwise import Collator, Loader

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def refilling(buffer):
    def collate(rows):
        return {"first": buffer.fill_(rows[0]["input_ids"][0])}

    return collate


def test_a_device_other_than_cuda_is_copied_to_by_the_caller(monkeypatch):
    copied = []

    def to(tensor, device):
        copied.append((threading.current_thread(), device.type, tensor.item()))
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", to)
    list(Loader(dataset(6), refilling(torch.zeros(1)), batch_size=1, device="mps", prefetch=4))
    assert copied == [(threading.current_thread(), "mps", 100 * row) for row in range(1, 7)]


def test_a_collate_fn_runs_with_the_gpu_of_its_caller(monkeypatch):
    current = threading.local()
    current.gpu = 3

    @contextlib.contextmanager
    def device(index):
        current.gpu = index
        yield

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "gpu", 0))
    monkeypatch.setattr(torch.cuda, "device", device)
    assert list(Loader(dataset(2), lambda _: torch.cuda.current_device(), batch_size=1)) == [3, 3]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_every_tensor_is_delivered_to_the_device(prefetch):
    Pair = collections.namedtuple("Pair", "batch name")
    Box = dataclasses.make_dataclass("Box", ["tensor"], frozen=True)

    def collate(rows):
        return [Pair(Collator()(rows), "a"), collections.UserDict(box=Box(torch.ones(1)))]

    loader = Loader(dataset(3), collate, batch_size=3, device="meta", prefetch=prefetch)
    [[pair, boxes]] = loader
    assert (type(pair.batch), pair.name) == (type(Collator()(dataset(1))), "a")
    assert pair.batch["input_ids"].is_meta
    assert boxes["box"].tensor.is_meta


@needs_cuda
@pytest.mark.parametrize("prefetch", [0, 2])
def test_cuda_batches_are_not_overwritten_while_the_gpu_is_behind(prefetch):
    data, busy = dataset(2000), torch.ones(2048, 2048, device="cuda")
    copies = []
    for batch in Loader(data, batch_size=16, device="cuda", prefetch=prefetch):
        torch.mm(busy, busy)
        copies.append({key: value.clone() for key, value in batch.items()})
    assert all(value.is_cuda for batch in copies for value in batch.values())
    assert plain(copies) == plain(Loader(data, batch_size=16))


@needs_cuda
def test_a_pinned_buffer_may_be_filled_again():
    collate = refilling(torch.zeros(1 << 22).pin_memory())
    batches = list(Loader(dataset(40), collate, batch_size=1, device="cuda", prefetch=8))
    assert [it["first"].unique().tolist() for it in batches] == [[100 * n] for n in range(1, 41)]


@needs_cuda
def test_a_collate_fn_that_calls_cuda_gets_the_loader_s_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)

    def collate(rows):
        ids = Collator()(rows)["input_ids"].cuda()
        assert ids.device == device
        return {"input_ids": ids + 0}

    expected = [{"input_ids": it["input_ids"]} for it in Loader(dataset(40), batch_size=4)]
    assert plain(Loader(dataset(40), collate, batch_size=4, device=device)) == plain(expected)
