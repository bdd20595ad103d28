"""megatron-core's own builder and reader."""

import importlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest.mock import patch


def indexed_dataset():
    """Only that module is loaded, since the rest of the package does not import on every torch."""
    core = importlib.util.module_from_spec(importlib.util.find_spec("megatron.core"))
    quiet = SimpleNamespace(log_single_rank=lambda *_: None)
    with patch.dict(sys.modules, {"megatron.core": core, "megatron.core.utils": quiet}):
        return importlib.import_module("megatron.core.datasets.indexed_dataset")
