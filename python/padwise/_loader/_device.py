"""Delivery to a device, in two halves: one on the building thread, one on the consumer's."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch


def delivery_to(device: torch.device) -> "Delivery":
    """Call this on the consumer's thread, since each thread has its own current GPU."""
    return CudaDelivery(device) if device.type == "cuda" else Delivery(device)


class Delivery:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def send(self, batch: Any) -> Any:
        return _map_tensors(batch, lambda tensor: tensor.to(self._device))

    def receive(self, sent: Any) -> Any:
        return sent


class CudaDelivery(Delivery):
    """Copies from pinned memory on a stream of its own, so that copying overlaps computing."""

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._stream = torch.cuda.Stream(self._device)

    def send(self, batch: Any) -> Any:
        copies: list[torch.Tensor] = []

        def start_copy(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:
                return tensor.to(self._device)
            # torch does not reuse pinned memory until the copy from it is done.
            with torch.cuda.stream(self._stream):
                copies.append(tensor.pin_memory().to(self._device, non_blocking=True))
            return copies[-1]

        with torch.cuda.device(self._device):
            return _map_tensors(batch, start_copy), copies, self._stream.record_event()

    def receive(self, sent: Any) -> Any:
        batch, copies, copied = sent
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(copied)
        for tensor in copies:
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
