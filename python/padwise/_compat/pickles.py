"""Opens the pickles of versions 1 and 3. No release wrote version 2.

Those pickles name private classes and functions by module, and hold each object's attributes as
they were. `install` makes the old names resolve, and `_upgrade` turns the attributes into data.
The modules that are listed here can never again be the names of real ones.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from padwise._data.dataset import view_of
from padwise._data.fragment import Projection
from padwise._files.secrets import StorageOptions
from padwise._stream.inputs import ShardedView
from padwise._stream.node import Node, ShuffleOptions
from padwise._stream.pack import Pack
from padwise._stream.shuffle import Shuffle
from padwise._stream.source import StreamSource
from padwise._text.chat.options import ChatOptions
from padwise._util.pickling import OWN_PART, VERSION, Picklable, State, _rebuild, class_of


class _Attributes:
    """Stands in for an object that an upgrade takes apart or drops."""

    def __init__(self, *arguments: object) -> None:
        pass


class _Fields(tuple[Any, ...]):
    """Stands in for a named tuple that an upgrade takes apart."""

    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


def _named_tuple(kind: str) -> type:
    """Returns a stand-in for a named tuple that has since become a dataclass of this kind."""
    return type("NamedTuple", (), {"__new__": lambda _, *fields: class_of(kind)(*fields)})


def _made(kind: str, **data: Any) -> Picklable:
    made = _rebuild(kind)
    made._from_data(data)
    return made


# A fragment was pickled with a `functools.partial` that read its batches. The names of those
# functions now resolve to the classes of origins, so that calling the partial gives an origin.


def _reopen(
    origin: Callable[[], Any], rows: int, name: str | None, first_row: int, stamp: Any = None
) -> Picklable:
    data = {"rows": rows, "name": name, "first_row": first_row, "stamp": stamp}
    return _made("fragment", origin=origin(), **data)


def _deserialize(batches: list[Any], name: str | None, first_row: int) -> Picklable:
    return _made("fragment", batches=batches, name=name, first_row=first_row)


def _project(origin: Callable[[], Any], names: dict[str, str]) -> Projection:
    return Projection(origin(), names)


def _select(origin: Callable[[], Any], names: list[str]) -> Projection:
    return Projection(origin(), {name: name for name in names})


def _restore(given: Any, splits: bool, unigram: bytes | None) -> Picklable:
    return _made("tokenizer", given=given, splits_special_tokens=splits, unigram=unigram)


_SOURCES = {
    "Source": "source",
    "_deserialize": _deserialize,
    "_project": _project,
    "_reopen": _reopen,
    "_select": _select,
}
_PACKS = {"PackOptions": "pack options", "PackReport": "pack report", "Packs": "packs"}
_MASKING = {"Seeds": "seeds", "Vocabulary": "vocabulary"}
_PROGRESS = {"Pass": "pass", "Progress": "progress"}

#: By module and name, what each old symbol is now: the name of a kind, or a stand-in.
_OLD_NAMES: dict[str, dict[str, Any]] = {
    # Only version 1 has these modules.
    "_batching": {"Batching": "batching", "Plan": _Attributes},
    "_collator": {"Cost": _Fields},
    "_columns": {"Column": _Attributes},
    "_datasets": {"_batches": "table origin"},
    "_files._retry": {"ReadFailed": "failed read"},
    "_inputs": {"_read_file": "file origin"},
    "_loader._schedules": {"DatasetSchedule": _Attributes, "StreamSchedule": _Attributes},
    "_masking": _MASKING,
    "_options": {"Options": "collate options"},
    "_packing": _PACKS,
    "_progress": _PROGRESS,
    "_source": _SOURCES,
    "_stream._sources": {
        "Files": "streamed files",
        "Function": "streamed function",
        "HuggingFaceStream": "streamed iterable",
        "Rows": _Attributes,
    },
    "_view": {"View": "source view"},
    # Version 3 has these.
    "_collate._cost": {"Cost": _Fields},
    "_collate._decoding": {"Run": _named_tuple("token run")},
    "_collate._masking": _MASKING,
    "_collate._options": {"Options": "collate options"},
    "_collate._show": {"_Row": "shown row"},
    "_collate._special_tokens": {"SpecialTokens": "special tokens"},
    "_data._cache": {"read": "cache origin"},
    "_data._datasets": {"_batches": "table origin"},
    "_data._mix_report": {"Bookmark": _named_tuple("bookmark")},
    "_data._mixing": {"MixOptions": "mix options"},
    "_data._packs": _PACKS,
    "_data._source": _SOURCES,
    "_data._view": {"View": "source view"},
    "_data.views._source_view": {"SourceView": "source view"},
    "_data.views._zipped": {"Zipped": "zipped views"},
    "_files._file": {
        "File": "file",
        "MissingFiles": "missing files",
        "Part": _Attributes,
        "TokenLayout": "token layout",
    },
    "_files._read": {"read": "file origin"},
    "_files._route": {"Route": "route"},
    "_files.storage._retry": {"ReadFailed": "failed read"},
    "_loader._batching": {"Batching": "batching"},
    "_loader._checkpoints": _PROGRESS,
    "_stream._epoch": {"SharedEpoch": "shared epoch"},
    "_stream._mix": {"Mix": "mix stage", "_Tally": "mix tally"},
    "_stream._node": {"ShuffleOptions": "shuffle options"},
    "_stream._one_share": {"OneShare": "shard stage"},
    "_stream._pack": {"Pack": "pack stage", "Tally": "pack tally", "_Tally": "pack tally"},
    "_stream._shards": {
        "ShardedFiles": "streamed files",
        "ShardedFunction": "streamed function",
        "ShardedIterable": "streamed iterable",
        "ShardedView": "streamed view",
    },
    "_stream._shares": {"Share": "share"},
    "_stream._shuffle": {"Shuffle": "shuffle stage"},
    "_stream._source": {"StreamSource": "stream source"},
    "_stream._tokenize": {"Tokenize": "tokenize stage"},
    "_text._rows": {"Options": "encode options"},
    "_text._task": {"Task": "tokenize task"},
    "_text._tokenizer": {"_restore": _restore},
    "hf._padded": {
        "ForLanguageModeling": "hf.language modeling",
        "ForMultipleChoice": "hf.multiple choice",
        "ForSeq2Seq": "hf.seq2seq",
        "ForTokenClassification": "hf.token classification",
        "WithPadding": "hf.with padding",
    },
    "hf._trainer": {"_Replacement": "hf.loader maker"},
    "hf._trl": {"ForPreference": "hf.preference", "ForSupervision": "hf.supervision"},
    "hf._unpadded": {"Default": "hf.default", "WithFlattening": "hf.flattening"},
}


def install() -> None:
    for name, symbols in _OLD_NAMES.items():
        module = ModuleType(f"padwise.{name}")
        vars(module)["__getattr__"] = functools.partial(_resolve, symbols)
        sys.modules[module.__name__] = module
    # Version 1 names these in modules that still exist.
    vars(sys.modules["padwise._native"])["RowMaker"] = _Attributes
    vars(sys.modules["padwise._schema"])["Leaf"] = _Attributes
    # The schedule of a version 1 loader, which is dropped, holds a bound method of this name.
    class_of("loader")._cost = None  # type: ignore[attr-defined]
    Picklable._upgrade = _upgrade


def _resolve(symbols: dict[str, Any], name: str) -> Any:
    """Looks a kind up only when a pickle asks for it, so that `padwise.hf` is not imported."""
    if name not in symbols:
        raise AttributeError(name)
    symbol = symbols[name]
    return class_of(symbol) if isinstance(symbol, str) else symbol


def _upgrade(instance: Picklable, state: State) -> State:
    """Each key of today's data was an attribute of that name, perhaps with a leading underscore."""
    attributes, kind = dict(state), instance._pickled.kind
    for name in ("_pickle_version", *_DERIVED.get(kind, ())):
        attributes.pop(name, None)
    if isinstance(instance, class_of("collator")):
        attributes.pop("_token", None)
        attributes.pop("_recipes", None)
    if change := _CHANGES.get(kind):
        change(attributes)
    data = {}
    for key in instance._pickled.attributes:
        name = f"_{key}" if f"_{key}" in attributes else key
        if name in attributes:
            data[key] = attributes.pop(name)
    return {OWN_PART: (VERSION, data), **attributes}


def _change_file(attributes: State) -> None:
    attributes["storage_options"] = StorageOptions(attributes.get("storage_options", {}))


def _change_packs(attributes: State) -> None:
    if "columns" in attributes:  # Version 1 held the rules for each column, and not its name.
        attributes["names"] = tuple(attributes.pop("columns"))
    # Both versions also held the pieces of a pack that `drop_last` had dropped.
    kept = slice(attributes["offsets"][-1])
    attributes["rows"] = attributes["rows"][kept]
    if attributes["starts"] is not None:
        attributes["starts"] = attributes["starts"][kept]


def _change_streamed_files(attributes: State) -> None:
    retries = attributes.pop("retries")
    attributes["files"] = [replace(file, retries=retries) for file in attributes["files"]]


def _change_stream(attributes: State) -> None:
    """In version 1, a stream was a source and a list of stages. Those become a tree."""
    if "_stages" not in attributes:
        return
    data = attributes.pop("_source")
    if isinstance(data, _Attributes):
        data = ShardedView(view_of(vars(data)["data"]), vars(data)["batch_size"])
    settings = ("_columns", "_transform", "_batch_size", "_num_threads", "_lookahead")
    node: Node = StreamSource((), data, *map(attributes.pop, settings))
    tallies: dict[Node, Any] = {}
    for stage in map(vars, attributes.pop("_stages")):
        if "buffer_size" in stage:
            node = Shuffle((node,), ShuffleOptions(stage["seed"], stage["buffer_size"]))
        else:
            node = Pack((node,), stage["options"])
            tallies[node] = stage["_tally"]
    attributes.update(_root=node, _tallies=tallies)


def _change_sampler(attributes: State) -> None:
    attributes["_lengths"], *_ = attributes.pop("_cost")


def _change_pass(attributes: State) -> None:
    attributes.setdefault("version", 1)


def _change_task(attributes: State) -> None:
    """A task for chats held its template, and the column of its tools as a second input."""
    template, (_, *tools) = attributes.pop("chat_template"), attributes["inputs"]
    if attributes.pop("is_chat"):
        attributes["chat"] = ChatOptions(template, next(iter(tools), None))


#: By kind, the attributes that are now computed when they are needed.
_DERIVED = {
    "batch sampler": ("_planned", "_setup"),
    "dataset": ("_row_maker",),
    "loader": ("_schedule",),
    "streamed files": ("_counts", "_few_parts"),
}
#: By kind, a function that rewrites the attributes in place.
_CHANGES = {
    "batch sampler": _change_sampler,
    "file": _change_file,
    "packs": _change_packs,
    "pass": _change_pass,
    "stream": _change_stream,
    "streamed files": _change_streamed_files,
    "tokenize task": _change_task,
}
