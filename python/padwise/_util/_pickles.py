"""A version on the pickles of the public classes."""

from collections.abc import Callable
from typing import Any, ClassVar

VERSION = 3

#: By class, what rewrites the attributes of a version 1 pickle. `padwise._legacy` fills it.
UPGRADES: dict[type, Callable[[dict[str, Any]], None]] = {}


class Versioned:
    #: Cached properties, which are made again and not stored.
    _not_pickled: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name not in self._not_pickled}
        return {**kept, "_pickle_version": VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = vars(self)
        attributes.update(state)
        version = attributes.pop("_pickle_version", 1)
        if version > VERSION:
            raise ValueError(
                f"the pickle has version {version}, but this padwise reads up to {VERSION}: "
                "upgrade padwise"
            )
        for kind, upgrade in UPGRADES.items():
            if version == 1 and isinstance(self, kind):
                upgrade(attributes)
