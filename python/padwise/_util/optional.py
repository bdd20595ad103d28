"""Questions about optional libraries: what is loaded, in which version, and who is calling."""

import importlib
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def is_a(value: object, module: str, class_name: str) -> bool:
    """Works like `isinstance` without importing: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


#: These are the oldest supported versions, on which `make test-oldest` runs.
OLDEST = {"datasets": "3.2", "transformers": "4.57"}


def installed_version(library: str) -> str:
    return str(importlib.import_module(library).__version__)


def is_older_than(library: str, version: str) -> bool:
    """Returns whether `library` has a lower major and minor version than `version`."""
    return _release(installed_version(library)) < _release(version)


def require_version(library: str, feature: str) -> None:
    """Raises `TypeError` if `library` is older than the oldest version that padwise supports.

    The integrations raise `TypeError` for anything else that they do not know, too.
    """
    if is_older_than(library, OLDEST[library]):
        raise TypeError(
            f"{feature} has not been matched with {library} {installed_version(library)}; "
            f"upgrade it to {OLDEST[library]} or later"
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def initialized_distributed() -> Any:
    """Returns `torch.distributed` if it has a process group, and else None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def data_loader_worker() -> Any:
    """Returns torch's `WorkerInfo` if this process is a `DataLoader` worker, and else None."""
    module = sys.modules.get("torch.utils.data")
    return module.get_worker_info() if module else None


def model_parallel_peers() -> int:
    """Returns how many consecutive ranks must get the same batch, by `accelerate`'s device mesh.

    With tensor parallelism over 2 ranks and context parallelism over 3, that is 6.
    """
    state_class = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    state = getattr(state_class, "_shared_state", {})
    mesh = state.get("ds_device_mesh") or state.get("device_mesh")
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh else {}
    return int(sizes.get("tp", 1) * sizes.get("cp", 1))


ACCELERATE_LOADERS = "accelerate.data_loader"


def calls_from(*modules: str) -> Iterator[FrameType]:
    """Yields the frames on the current stack that belong to `modules`, the innermost first."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back
