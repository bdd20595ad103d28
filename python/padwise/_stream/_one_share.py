"""`Stream.shard`: one of several equal shares of a stream."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from padwise._stream._node import Context, Node, Stage, Window
from padwise._stream._shares import Share
from padwise._stream._source import StreamSource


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


def shares_made(node: Node) -> Iterator[int | None]:
    """For each source, of how many shares it is read as one. None if it has not been split."""
    for *stages, source in node.branches():
        assert isinstance(source, StreamSource)
        counts = [stage.share.count for stage in stages if isinstance(stage, OneShare)]
        counts += filter(None, [source.data.shares_made()])
        yield math.prod(counts) if counts else None
