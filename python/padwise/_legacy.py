"""Opens older pickles: the names that they hold, and the attributes that have changed."""

import sys
from types import ModuleType
from typing import Any

from padwise import _files
from padwise._collate import _cost, _masking, _options
from padwise._data import _datasets, _packs, _source
from padwise._data._dataset import Dataset, view_of
from padwise._data.views import SourceView
from padwise._files.storage._retry import ReadFailed
from padwise._loader import _batching, _checkpoints
from padwise._loader._loader import Loader
from padwise._loader._sampler import BatchSampler
from padwise._schema import _types
from padwise._stream import _shards
from padwise._stream._node import Node, ShuffleOptions
from padwise._stream._pack import Pack, Tally
from padwise._stream._shuffle import Shuffle
from padwise._stream._source import StreamSource
from padwise._stream._stream import Stream
from padwise._util._pickles import UPGRADES


class _Attributes:
    """Stands in for an object that an upgrade takes apart or drops."""

    def __init__(self, *arguments: object) -> None:
        pass


#: By the module that they were in, what has moved under the same name.
_MOVED: dict[str, list[Any]] = {
    "_batching": [_batching.Batching],
    "_collator": [_cost.Cost],
    "_collate._recipe": [_cost.Cost],
    "_datasets": [_datasets._batches],
    "_files._retry": [ReadFailed],
    "_masking": [_masking.Seeds, _masking.Vocabulary],
    "_options": [_options.Options],
    "_packing": [_packs.PackOptions, _packs.PackReport, _packs.Packs],
    "_progress": [_checkpoints.Pass, _checkpoints.Progress],
    "_schema": [_types.Leaf],
    "_source": [_source.Source, _source._deserialize, _source._reopen, _source._select],
}
_RENAMED: dict[str, object] = {
    "_batching.Plan": _Attributes,
    "_columns.Column": _Attributes,
    "_data._view.View": SourceView,
    "_inputs._read_file": _files.read,
    "_native.RowMaker": _Attributes,
    "_schema._columns.Column": _Attributes,
    "_stream._pack._Tally": Tally,
    "_stream._sources.Files": _shards.ShardedFiles,
    "_stream._sources.Function": _shards.ShardedFunction,
    "_stream._sources.HuggingFaceStream": _shards.ShardedIterable,
    "_stream._sources.Rows": _Attributes,
    "_view.View": SourceView,
}


def _restore_names() -> None:
    moved = {f"{module}.{it.__name__}": it for module, own in _MOVED.items() for it in own}
    for path, value in (moved | _RENAMED).items():
        module, _, name = f"padwise.{path}".rpartition(".")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, value)


def _upgrade_stream(attributes: dict[str, Any]) -> None:
    """A source and a list of stages become a tree. The stages arrive with their old attributes."""
    data = attributes.pop("_source")
    if isinstance(data, _Attributes):
        data = _shards.ShardedView(view_of(vars(data)["data"]), vars(data)["batch_size"])
    settings = ("_columns", "_transform", "_batch_size", "_num_threads", "_lookahead")
    node: Node = StreamSource((), data, *map(attributes.pop, settings))
    tallies: dict[Node, Any] = {}
    for old in map(vars, attributes.pop("_stages")):
        if "buffer_size" in old:
            node = Shuffle((node,), ShuffleOptions(old["seed"], old["buffer_size"]))
        else:
            node = Pack((node,), old["_options"])
            tallies[node] = old["_tally"]
    attributes.update(_root=node, _tallies=tallies)


UPGRADES[Stream] = _upgrade_stream
UPGRADES[Dataset] = lambda attributes: attributes.pop("_row_maker")
UPGRADES[BatchSampler] = lambda attributes: attributes.pop("_planned")
UPGRADES[Loader] = lambda attributes: attributes.pop("_schedule")
Loader._cost = None  # type: ignore[attr-defined]  # That schedule holds it as a bound method.
_restore_names()
