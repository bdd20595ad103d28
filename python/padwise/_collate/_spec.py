"""The types of rust/core/src/recipe.rs as the core reads them from Python. It documents each."""

from typing import Literal, NotRequired, TypedDict

from padwise._schema._columns import AtSeparator

Side = Literal["left", "right"]


class Padding(TypedDict, total=False):
    max_length: int | None
    to_max_length: bool
    truncation: Side | None
    side: Side
    multiple: int | None
    joined: bool
    packed: bool


class Segment(TypedDict):
    column: int
    constant: int | None


class Input(TypedDict):
    blocks: list[list[Segment]]
    features: NotRequired[tuple[int, ...]]
    separator: NotRequired[AtSeparator]


#: What an output can make of one input.
Copy = Literal["values", "labels", "stored_mask", "mask"]


class Words(TypedDict):
    starts: list[bool]
    offsets_input: int | None
    split_overlaps: NotRequired[bool]


class Group(TypedDict):
    inputs: list[Input]
    padding: Padding | None
    stored_mask: NotRequired[int | None]
    #: Only the methods of the builder write these three.
    outputs: list[dict[str, object]]
    documents: NotRequired[dict[str, object]]
    masking: NotRequired[dict[str, object]]
