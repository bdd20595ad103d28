"""Moves batches to a device in two steps: on the building thread, then on the consumer's."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from padwise._util.trees import map_tensors


def delivery_to(device: torch.device | None, is_foreign: bool) -> "Delivery":
    """Returns the delivery for `device`.

    Call this on the consumer's thread, since each thread has its own current GPU.

    `is_foreign` says that the `collate_fn` is the user's own code. Such a function may use a GPU
    itself, and may fill its tensors again for the next batch.
    """
    if device is not None and device.type == "cuda":
        return CudaDelivery(device)
    return Delivery(device, is_foreign)


class Delivery:
    """Copies on the consumer's thread, since torch allows only one thread on devices like MPS."""

    def __init__(self, device: torch.device | None, is_foreign: bool) -> None:
        self._device = device
        self._must_clone = is_foreign and device is not None and device.type != "cpu"
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def send(self, build: Callable[[], Any]) -> Any:
        with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
            batch = build()
        if self._must_clone:
            return map_tensors(lambda tensor: tensor.clone() if tensor.is_cpu else tensor, batch)
        return batch

    def receive(self, sent: Any) -> Any:
        if self._device is None:
            return sent
        return map_tensors(lambda tensor: tensor.to(self._device), sent)


class CudaDelivery(Delivery):
    """Copies from pinned memory on its own CUDA stream, so that copying overlaps computing."""

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device)

    def send(self, build: Callable[[], Any]) -> Any:
        tensors: list[torch.Tensor] = []
        streams = {self._stream}

        def start_copy(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:
                # The `collate_fn` may still be computing this tensor on the current stream.
                streams.add(torch.cuda.current_stream())
                tensors.append(tensor.to(self._device))
                return tensors[-1]
            # A tensor that is pinned already is cloned, because the `collate_fn` may refill it.
            # torch does not reuse memory that is pinned here until the copy from it is done.
            pinned = (tensor.clone() if tensor.is_pinned() else tensor).pin_memory()
            with torch.cuda.stream(self._stream):
                tensors.append(pinned.to(self._device, non_blocking=True))
            return tensors[-1]

        with torch.cuda.device(self._device):
            batch = map_tensors(start_copy, build())
            return batch, tensors, [stream.record_event() for stream in streams]

    def receive(self, sent: Any) -> Any:
        batch, tensors, events = sent
        consumer = torch.cuda.current_stream(self._device)
        for event in events:
            consumer.wait_event(event)
        for tensor in tensors:
            # Without this, a later copy could overwrite the tensor while it is in use.
            tensor.record_stream(consumer)
        return batch
