"""Questions about optional libraries: what is loaded, in which version, and who is calling."""

import importlib
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any


def is_a(value: object, module: str, class_name: str) -> bool:
    """Like `isinstance`, but imports nothing: a module that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


#: `make test-oldest` runs on these.
OLDEST = {"datasets": "3.2", "transformers": "4.57"}


def installed_version(library: str) -> str:
    return str(importlib.import_module(library).__version__)


def is_older_than(library: str, version: str) -> bool:
    return _release(installed_version(library)) < _release(version)


def require_version(library: str, feature: str) -> None:
    """A TypeError, as for anything else that an integration does not know."""
    if is_older_than(library, OLDEST[library]):
        raise TypeError(
            f"{feature} has not been matched with {library} {installed_version(library)}; "
            f"upgrade it to {OLDEST[library]} or later"
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def initialized_distributed() -> Any:
    """`torch.distributed`, if it has a process group."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


ACCELERATE_LOADERS = "accelerate.data_loader"


def calls_from(*modules: str) -> Iterator[FrameType]:
    """The calls under way in `modules`, the latest first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame for frame in frames if frame.f_globals.get("__name__") in modules)
