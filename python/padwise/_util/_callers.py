"""Who is calling, for the few cases where a framework gives no other sign."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

ACCELERATE_LOADERS = "accelerate.data_loader"


def calls_from(*modules: str) -> Iterator[FrameType]:
    """The calls under way in `modules`, the latest first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame for frame in frames if frame.f_globals.get("__name__") in modules)
