"""Pickles as plain versioned data, so that private names are free to change.

Each class that a pickle can hold declares the name of its *kind*, and the attributes to store:

    class Dataset(PublicObject):
        _pickled = Pickled("dataset", "_view", "_cache_dir", "_report")

An instance then pickles as the call `padwise._rebuild("dataset")`, followed by the state
`{"padwise": (VERSION, {"view": ..., "cache_dir": ..., "report": ...})}`. Only the kinds and the
keys are part of the stored format:

- A class may be renamed or moved.
- An attribute may be renamed, as in `Pickled("dataset", view="_rows")`.
- An attribute may be added if its class gives a default, which older pickles then get.
- Any other change needs a higher `VERSION`, and an upgrade in `padwise._compat.pickles`.
"""

import importlib
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any, ClassVar, Self

from padwise._util.cached import cached_property

VERSION = 4
#: The key of padwise's own part of a state. The other keys are attributes that the user added.
OWN_PART = "padwise"

State = dict[str, Any]

_classes: dict[str, type["Picklable"]] = {}


class Pickled:
    """Declares the kind of a class, and the attributes that it stores besides those of its bases.

    An attribute is stored under its name without the leading underscore, or under the keyword that
    it is passed with: `"_view"` and `view="_rows"` both give the key "view". The kind of a class in
    an optional module starts with that module's name, as in "ray.collator".
    """

    def __init__(self, kind: str, /, *attributes: str, **renamed: str) -> None:
        self.kind = kind
        self.attributes = {name.removeprefix("_"): name for name in attributes} | renamed

    def __set_name__(self, owner: type["Picklable"], name: str) -> None:
        if inherited := getattr(super(owner, owner), name, None):
            self.attributes = inherited.attributes | self.attributes
        _classes[self.kind] = owner


class MissingSecret(PermissionError):
    """Raised when an object needs a secret that its pickle has left out."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PermissionError, self.args


class HoldsSecrets:
    """An object that hands its secrets to copies and to workers, and to no other pickle.

    Workers get it through `multiprocessing`, which has a pickler of its own.
    """

    def __init_subclass__(cls) -> None:
        reduction.ForkingPickler.register(cls, cls._reduce_with_secrets)

    def _reduce_with_secrets(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _reduce_without_secrets(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        # Some libraries wrap a worker's arguments in a pickle of their own while it is started.
        if context.get_spawning_popen() is not None:
            return self._reduce_with_secrets()
        return self._reduce_without_secrets()

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Picklable:
    """An object that pickles as its kind and its data."""

    _pickled: ClassVar[Pickled]
    #: Brings an older state up to this version. `padwise._compat.pickles` sets it.
    _upgrade: ClassVar[Callable[["Picklable", State], State]]

    def _to_data(self) -> dict[str, Any]:
        """Returns the values to store, by their keys in the pickle."""
        return {key: getattr(self, name) for key, name in self._pickled.attributes.items()}

    def _from_data(self, data: dict[str, Any]) -> None:
        """Sets the attributes from `data`. One that `data` lacks keeps its class's default."""
        for key, name in self._pickled.attributes.items():
            if key in data:
                object.__setattr__(self, name, data[key])  # This works on frozen dataclasses too.

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (_kind_of(type(self)),), self.__getstate__()

    def __getstate__(self) -> State:
        return {OWN_PART: (VERSION, self._to_data())}

    def __setstate__(self, state: State) -> None:
        version, _ = state.get(OWN_PART, (0, None))
        if version > VERSION:
            raise _too_new(f"has version {version}, but this padwise reads up to {VERSION}")
        attributes = dict(state if version == VERSION else self._upgrade(state))
        _, data = attributes.pop(OWN_PART)
        vars(self).update(attributes)
        try:
            self._from_data(data)
        except MissingSecret as error:
            _refuse_use(self, state, str(error))


class PublicObject(Picklable):
    """An object that users may subclass or give attributes, which its pickle then keeps too."""

    def __getstate__(self) -> State:
        # A `__setstate__` of the user's expects all attributes, as it would of any other base.
        is_restored_by_user = type(self).__setstate__ is not Picklable.__setstate__
        own = [OWN_PART, *(() if is_restored_by_user else self._pickled.attributes.values())]
        added = {
            name: value
            for name, value in vars(self).items()
            if name not in own and not isinstance(getattr(type(self), name, None), cached_property)
        }
        return super().__getstate__() | added


def class_of(kind: str) -> type[Picklable]:
    """Returns the class that declares `kind`, first importing its module if that is optional."""
    optional_module, dot, _ = kind.partition(".")
    if dot:
        importlib.import_module(f"padwise.{optional_module}")
    if kind not in _classes:
        raise _too_new(f"holds a {kind!r}, which this padwise does not know")
    return _classes[kind]


def _kind_of(cls: type[Picklable]) -> str | type[Picklable]:
    """Returns the kind that `cls` declares. A user's subclass has none, and stands for itself."""
    return cls._pickled.kind if "_pickled" in vars(cls) else cls


def _rebuild(kind: str | type[Picklable]) -> Picklable:
    """Returns an empty object, to which pickle then gives its state."""
    cls = class_of(kind) if isinstance(kind, str) else kind
    return cls() if issubclass(cls, Exception) else cls.__new__(cls)


# Every pickle names this function, so it goes by a name that does not depend on this module's.
_rebuild.__module__ = "padwise"


def _refuse_use(instance: Picklable, state: State, message: str) -> None:
    """Makes every use of an object raise, which could not be rebuilt for lack of a secret.

    The rest of its pickle, such as the weights in a checkpoint, can then still be loaded.
    """
    cls = type(instance)
    reduced = _rebuild, (_kind_of(cls),), state

    def attribute(self: Picklable, name: str) -> Any:
        if not name.startswith("__"):
            raise MissingSecret(message)
        return object.__getattribute__(self, name)

    methods = {"__getattribute__": attribute, "__reduce__": lambda _: reduced}
    object.__setattr__(instance, "__class__", type(cls.__name__, (cls,), methods))


def _too_new(problem: str) -> ValueError:
    return ValueError(f"the pickle {problem}: upgrade padwise")
