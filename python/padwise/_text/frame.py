"""Cuts rows of ids to a length, and puts the special tokens around them.

The engine does both for a plain text. For words and targets it does neither, and their rows are
finished here.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from padwise._schema.types import list_array, offsets_of
from padwise._text.texts import EncodeOptions
from padwise._util import Integers


def unframed(options: EncodeOptions) -> EncodeOptions:
    """Returns `options` without the two steps that `Framing` takes over."""
    return replace(options, add_special_tokens=False, truncation=None)


class Frame(NamedTuple):
    """The special tokens before and after the tokens of a text, such as `[CLS]` and `[SEP]`."""

    leading: Sequence[int]
    trailing: Sequence[int]

    @classmethod
    def around(cls, inner: list[int], whole: list[int]) -> "Frame | None":
        """Returns the ids around `inner` in `whole`, or None unless it occurs exactly once."""
        starts = [at for at in range(len(whole) + 1) if whole[at : at + len(inner)] == inner]
        return (
            cls(whole[: starts[0]], whole[starts[0] + len(inner) :]) if len(starts) == 1 else None
        )


class Framing:
    """A plan that cuts and frames rows whose values lie end to end, with the given `lengths`."""

    def __init__(self, lengths: Integers, frame: Frame, truncation: dict[str, Any] | None) -> None:
        added, kept = len(frame.leading) + len(frame.trailing), lengths
        #: Whether each value stays, or None if all do.
        self._is_kept: NDArray[np.bool_] | None = None
        if truncation and lengths.max(initial=0) > (room := truncation["max_length"] - added):
            kept = lengths.clip(max=max(room, 0))
            runs, flags = np.stack([kept, lengths - kept], 1), np.array([True, False])
            if truncation["direction"] == "left":
                runs, flags = runs[:, ::-1], flags[::-1]
            self._is_kept = np.repeat(np.tile(flags, len(lengths)), runs.ravel())
        self.offsets = offsets_of(kept + added)
        self._before = self.offsets[:-1, None] + np.arange(len(frame.leading))
        self._after = self.offsets[1:, None] + np.arange(-len(frame.trailing), 0)
        self._is_inner = np.ones(self.offsets[-1], bool)
        self._is_inner[self._before] = self._is_inner[self._after] = False

    def apply(
        self, values: NDArray[Any], leading: Sequence[int] | int, trailing: Sequence[int] | int
    ) -> NDArray[Any]:
        """Returns the values of the finished rows, with `leading` and `trailing` around each."""
        framed = np.empty(self.offsets[-1], values.dtype)
        framed[self._is_inner] = values if self._is_kept is None else values[self._is_kept]
        framed[self._before], framed[self._after] = leading, trailing
        return framed

    def lists(self, framed: NDArray[Any]) -> pa.Array:
        values = pa.array(framed)
        return list_array(pa.list_(values.type), self.offsets, values)
