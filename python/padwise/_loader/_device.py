"""Delivery to a device, in two halves: one on the building thread, one on the consumer's."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import nullcontext
from dataclasses import fields, is_dataclass
from typing import Any

import torch


def delivery_to(device: torch.device | None, is_foreign: bool) -> "Delivery":
    """Call this on the consumer's thread, since each thread has its own current GPU.

    A foreign `collate_fn` may use a GPU itself, and may fill its tensors again for the next batch.
    """
    if device is not None and device.type == "cuda":
        return CudaDelivery(device)
    return Delivery(device, is_foreign)


class Delivery:
    """Copies in the consumer, since torch allows some devices, such as MPS, only one thread."""

    def __init__(self, device: torch.device | None, is_foreign: bool) -> None:
        self._device = device
        self._must_clone = is_foreign and device is not None and device.type != "cpu"
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def send(self, build: Callable[[], Any]) -> Any:
        with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
            batch = build()
        if self._must_clone:
            return _map_tensors(batch, lambda tensor: tensor.clone() if tensor.is_cpu else tensor)
        return batch

    def receive(self, sent: Any) -> Any:
        return sent if self._device is None else _map_tensors(sent, lambda it: it.to(self._device))


class CudaDelivery(Delivery):
    """Copies from pinned memory on a stream of its own, so that copying overlaps computing."""

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device)

    def send(self, build: Callable[[], Any]) -> Any:
        tensors: list[torch.Tensor] = []
        streams = {self._stream}

        def start_copy(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:
                streams.add(torch.cuda.current_stream())  # where the `collate_fn` computes it
                tensors.append(tensor.to(self._device))
                return tensors[-1]
            # Its maker may refill a tensor that is pinned already. Memory that we pin ourselves,
            # torch does not reuse until the copy from it is done.
            pinned = (tensor.clone() if tensor.is_pinned() else tensor).pin_memory()
            with torch.cuda.stream(self._stream):
                tensors.append(pinned.to(self._device, non_blocking=True))
            return tensors[-1]

        with torch.cuda.device(self._device):
            batch = _map_tensors(build(), start_copy)
            return batch, tensors, [stream.record_event() for stream in streams]

    def receive(self, sent: Any) -> Any:
        batch, tensors, events = sent
        consumer = torch.cuda.current_stream(self._device)
        for event in events:
            consumer.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(consumer)  # or a later copy could overwrite it while in use
        return batch


def _map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, each in value.items():
            mapped[key] = _map_tensors(each, function)
        return mapped
    if isinstance(value, list | tuple):
        items = [_map_tensors(each, function) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_dataclass(value) and not isinstance(value, type):
        moved = copy.copy(value)
        for field in fields(value):
            object.__setattr__(
                moved, field.name, _map_tensors(getattr(value, field.name), function)
            )
        return moved
    return value
