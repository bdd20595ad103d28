"""Encodes rendered chats into ids and their mask of targets."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from padwise._schema.types import offsets_of
from padwise._text.chat.renderer import Rendered
from padwise._text.encoder import Encoder
from padwise._text.texts import Texts
from padwise._util import Integers


def encode_prompts(encoder: Encoder, rows: Sequence[Rendered]) -> list[pa.ListArray]:
    return [encoder.encode(Texts.of([row.text for row in rows])).ids]


def encode_chats(encoder: Encoder, rows: Sequence[Rendered]) -> list[pa.ListArray]:
    texts = Texts.of([row.text for row in rows], [row.targets for row in rows])
    return list(encoder.encode(texts))


def encode_completions(encoder: Encoder, rows: Sequence[Rendered]) -> list[pa.ListArray]:
    """Returns ids and masks. As in TRL, targets start where the ids depart from the prompt's."""
    ids, masks = encode_chats(encoder, rows)
    prompts = encoder.encode(Texts.of([row.prompt for row in rows])).ids
    targets = masks.values.to_numpy().copy()
    for start, own, prompt in zip(masks.offsets.to_numpy(), ids, prompts, strict=False):
        targets[start : start + _shared_length(own.values.to_numpy(), prompt.values.to_numpy())] = 0
    return [ids, pa.ListArray.from_arrays(masks.offsets, pa.array(targets))]


def _shared_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def rows_without_targets(masks: pa.ListArray) -> Integers:
    targets_before = offsets_of(masks.values.to_numpy())
    return np.flatnonzero(np.diff(targets_before[masks.offsets.to_numpy()]) == 0)
