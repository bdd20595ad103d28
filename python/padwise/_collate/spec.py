"""The dicts that describe a recipe to the core.

They mirror the types in rust/core/src/recipe.rs, where each field is documented.
"""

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
    must_rise: NotRequired[bool]


#: The kinds of output that are made from a single input.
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
    #: The fields from here on are written only by the methods of `Group` in builder.py.
    outputs: list[dict[str, object]]
    checks: list[dict[str, object]]
    documents: NotRequired[object]
    masking: NotRequired[dict[str, object]]
