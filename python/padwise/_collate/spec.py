"""The types of rust/core/src/recipe.rs as the core reads them from Python. It documents each."""

from typing import Literal, NotRequired, TypedDict

from padwise._schema.roles import Axis

Side = Literal["left", "right"]


class Padding(TypedDict, total=False):
    max_length: int | None
    to_max_length: bool
    truncation: Side | None
    side: Side
    multiple: int | None
    joined: bool
    flat: bool
    packed: bool


class Segment(TypedDict):
    column: int
    constant: int | None


class InputSpec(TypedDict):
    blocks: list[list[Segment]]
    features: NotRequired[tuple[Axis, ...]]
    separator: NotRequired[object]
    pad_nulls: NotRequired[bool]
    cut_whole: NotRequired[bool]


#: What an output can make of one input.
Copy = Literal["values", "stored_mask", "mask", "value_mask"]
Effect = Literal["padded", "cut", "widened", "moved", "slipped"]
Excuse = Literal["aligned", "not_multi_hot"]


class Change(TypedDict):
    input: int
    effects: list[Effect]
    texts: list[int]
    unless: Excuse | None


class Words(TypedDict):
    starts: list[bool]
    offsets_input: int | None
    split_overlaps: NotRequired[bool]


class GroupSpec(TypedDict):
    inputs: list[InputSpec]
    padding: Padding | None
    stored_mask: NotRequired[int | None]
    special_tokens: NotRequired[dict[str, object] | None]
    #: Only the methods of the builder write the rest.
    outputs: list[dict[str, object]]
    checks: list[dict[str, object]]
    documents: NotRequired[dict[str, object]]
    masking: NotRequired[dict[str, object]]
