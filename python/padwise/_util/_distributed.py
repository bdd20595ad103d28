"""Finds a process group without importing torch."""

import sys
from typing import Any


def initialized_distributed() -> Any:
    """`torch.distributed`, if it has a process group."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
