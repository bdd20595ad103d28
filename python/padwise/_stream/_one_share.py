"""`Stream.shard`: one of several equal shares of a stream."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from padwise._stream._node import Context, Stage, Window
from padwise._stream._shares import Share


@dataclass(frozen=True, eq=False)
class OneShare(Stage):
    """It drops no row, but has its source read only the share."""

    share: Share

    def describe(self, version: int) -> str:
        return f"shard({self.share.count}, {self.share.index})"

    def windows(self, context: Context, place: Any) -> Iterator[Window]:
        own, within = self.share, context.share
        share = Share(own.index * within.count + within.index, own.count * within.count)
        return self.inputs[0].windows(replace(context, share=share, by_rows=True), place)
